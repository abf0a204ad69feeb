"""What `nan="omit"` shares: an image as its values and where it has them, and means of those."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.precision import is_flat, settled

Filter = Callable[[Any], Any]


def is_omitting(nan: Any) -> bool:
    if not isinstance(nan, str) or nan not in ("propagate", "omit"):
        raise tw.ArgumentError(f"nan must be 'propagate' or 'omit', not {nan!r}")
    return nan == "omit"


def _is_border_nan() -> bool:
    mode, cval = tw.border()
    return "constant" in mode and math.isnan(cval)


def omits(nan: Any, img: Any) -> bool:
    """Whether NaN is to be left out, and a window can hold one. Among integers, the border can."""
    return is_omitting(nan) and (img.dtype.kind == "f" or _is_border_nan())


def of_filled(apply: Filter, img: Any, filler: Any) -> Any:
    """`apply` to `img`, with `filler` for each NaN in it and in its border."""
    filled = tw.where(tw.isnan(img), filler, img) if img.dtype.kind == "f" else img
    return tw.fuse(apply)(filled, cval=filler) if _is_border_nan() else apply(filled)


def of_present(apply: Filter, img: Any, dtype: Any) -> Any:
    """`apply` to an image that is 0 for each NaN in `img` and in its border, and otherwise 1."""
    return tw.fuse(apply)((~tw.isnan(img)).astype(dtype), cval=int(not _is_border_nan()))


def quotient(total: Any, weight: Any) -> Any:
    """A weighted mean. A subnormal weight has too few digits to divide by, and counts as none."""
    return tw.where(weight >= float(np.finfo(tw.float_type()).tiny), total / weight, math.nan)


def mean_of_others(weighted_sum: Filter, img: Any, roundings: float) -> Any:
    """Normalized convolution, in the image's type. `roundings` is the error of one sum."""
    total = of_filled(weighted_sum, img * 1.0, 0)
    mean = quotient(total, of_present(weighted_sum, img, tw.float_type()))
    rounded = None
    if img.dtype.kind in "iu":
        own, others = tw.cast(img, img.dtype), tw.cast(mean, img.dtype)
        rounded = (
            others
            if tw.fits_float(img)
            else tw.where(is_flat(mean, img, 2 * roundings), own, others)
        )
    return tw.stored_as(settled(mean, img, 2 * roundings), img.dtype, rounded)
