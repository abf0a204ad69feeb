"""The steps of a Gaussian pyramid: halving and doubling, with the filter 1, 4, 6, 4, 1.

Each sum adds parts that are equal where the image is flat, and so is exact there in floats too.
"""

import math
from collections.abc import Callable
from operator import index
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import spatial_axes
from tilewise.library.precision import exact_average
from tilewise.library.resampling import checked_shape, replaced

_DOWN_BITS, _UP_BITS = 4, 3
"""The weights of one pass add up to 2 to this power."""
_HALF_BITS = 32


@tw.stencil
def _halve_along(img: Any, axis: tw.Const, scale: tw.Const) -> Any:
    here = tw.position()
    a, b, c, d, e = (img.at(*replaced(here, axis, 2 * here[axis] + tap)) for tap in range(-2, 3))
    if scale == 1:
        return a + e + 4 * (b + d) + 6 * c
    even = a * scale + e * scale + c * (2 * scale) + c * (4 * scale)
    return even + (b * (4 * scale) + d * (4 * scale))


@tw.stencil
def _double_along(
    img: Any, axis: tw.Const, scale: tw.Const, mirrors: tw.Const, overhangs: tw.Const
) -> Any:
    """Weights of 1, 3, 3, 1 on these taps are 1, 6, 1 at an even position and 4, 4 at an odd."""
    here = tw.position()
    at = tw.where(here[axis] == 2 * img.shape[axis], here[axis] - 2, here[axis])
    at = at if overhangs else here[axis]
    a, b, c, d = (img.at(*replaced(here, axis, (at + tap) // 2)) for tap in range(-1, 3))
    if mirrors:
        a = tw.where(at == 0, d, a)
    if scale == 1:
        return a + d + 3 * (b + c)
    inner = b * scale + c * scale
    return a * scale + d * scale + inner + 2 * inner


def _filtered(img: Any, sizes: Any, bits: int, one_pass: Callable[..., Any]) -> Any:
    """Applies `one_pass` along each axis. Integers are summed exactly, and their ties round up."""
    shift = bits * len(sizes)

    def summed(part: Any, cval: Any, scale: float = 1) -> Any:
        for axis, size in enumerate(sizes):
            part = one_pass(part, axis, scale, shape=replaced(part.shape, axis, size), cval=cval)
            cval = cval * (1 << bits) if scale == 1 else cval
        return part

    def in_floats(part: Any) -> Any:
        return summed(part, tw.border()[1], 0.5**bits)

    def nearest(total: Any) -> Any:
        return (total + (1 << shift - 1)) >> shift

    def in_integers(part: Any) -> tuple[Any, Any]:
        mode, cval = tw.border()
        if part.dtype.itemsize < 8:
            low, whole = summed(part, cval), 0
        else:  # in halves, whose sums cannot overflow
            high_cval, cval = divmod(int(cval) if "constant" in mode else 0, 1 << _HALF_BITS)
            high = summed((part >> _HALF_BITS).astype(np.int64), high_cval)
            low = summed(part.astype(np.uint32), cval)
            whole = high.astype(part.dtype) << _HALF_BITS - shift
        rounded = nearest(low)
        rest = (low - (rounded << shift)) / (1 << shift)
        return whole + (rounded if part.dtype.itemsize < 8 else rounded.astype(part.dtype)), rest

    if img.dtype.kind not in "iu" or math.isinf(tw.bounds(img)[1]):  # a stage may have a fraction
        return tw.stored_as(in_floats(img), img.dtype)
    if img.dtype.itemsize > 2:
        whole, rest = exact_average(img, in_integers, in_floats)
        return tw.stored_as(whole + rest, img.dtype, tw.cast(whole, img.dtype))
    total = summed(img, tw.border()[1])
    is_whole = math.isfinite(tw.bounds(total)[1])  # as it is unless the border has a fraction
    return tw.stored_as(total / (1 << shift), img.dtype, nearest(total) if is_whole else None)


@tw.fuse(mode="mirror")
def pyr_down(img: Any) -> Any:
    """Blurs and keeps every other pixel, from the first, in the input's type: OpenCV's `pyrDown`.

    >>> pyr_down(np.array([0, 0, 160, 0, 0], np.uint8))
    array([20, 60, 20], dtype=uint8)
    """
    spatial_axes(img)
    return _filtered(img, [(n + 1) // 2 for n in img.shape], _DOWN_BITS, _halve_along)


@tw.fuse(mode="mirror")
def pyr_up(img: Any, shape: tw.Shape = None) -> Any:
    """Doubles the size and blurs, in the input's type: OpenCV's `pyrUp`.

    `shape` may differ from twice the size by 1, as it does for the level above an odd one. Under
    "mirror" it is the doubled image that is mirrored, so the far edge repeats its pixel.

    >>> pyr_up(np.array([0, 80, 0], np.uint8))
    array([20, 40, 60, 40, 10,  0], dtype=uint8)
    """
    rank, mode = len(spatial_axes(img)), tw.border()[0]
    sizes = [2 * n for n in img.shape] if shape is None else checked_shape(img, shape)
    for n, size in () if shape is None else zip(img.shape, sizes, strict=True):
        if tw.decide(size < 2 * n - 1) or tw.decide(size > 2 * n + 1):
            raise tw.ArgumentError(
                f"pyr_up's shape must be within 1 of twice the size, and {index(n)} pixels "
                f"cannot become {index(size)}; tw.resize gives any size"
            )

    def one_pass(part: Any, axis: int, scale: float, **keywords: Any) -> Any:
        own = mode if isinstance(mode, str) else mode[axis]
        mirrors = own == "mirror"
        # Past the doubled image, OpenCV repeats the last column but mirrors the rows.
        is_rows = mirrors and axis == rank - 2 and shape is not None
        overhangs = is_rows and tw.decide(sizes[axis] > 2 * img.shape[axis])
        own = "nearest" if mirrors else own
        return _double_along(part, axis, scale, mirrors, overhangs, mode=own, **keywords)

    return _filtered(img, sizes, _UP_BITS, one_pass)
