"""What resizing, warps and pyramids share: checks of arguments, filters, and result types."""

import math
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import is_image, spatial_axes
from tilewise.library.precision import settled

LOBES = {"linear": 1, "cubic": 2, "lanczos": 3}
"""How far each filter reaches, in pixels."""
ROUNDINGS = 16
"""The error of an interpolation between equal values."""


def check_method(method: Any, methods: tuple[str, ...]) -> None:
    if not isinstance(method, str) or method not in methods:
        raise tw.ArgumentError(
            f"method must be one of {', '.join(map(repr, methods))}, not {method!r}"
        )


def _is_float(size: Any) -> bool:
    return isinstance(size, float) or getattr(size, "dtype", np.dtype(int)).kind == "f"


def checked_shape(img: Any, shape: Any) -> tuple[Any, ...]:
    """A size for each spatial axis. None stands for the image's own."""
    rank = len(spatial_axes(img))
    if is_image(shape):
        raise tw.ArgumentTypeError(
            "shape takes sizes, not an image, which is what a list or an array becomes as the "
            "argument of a fused function; pass a tuple, or annotate the parameter as tw.Shape"
        )
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if shape is None or len(sizes) != rank:
        raise tw.ArgumentError(
            f"shape takes a size for each of the {rank} spatial axes of layout {img.layout}, and "
            f"none for channels or a batch; got {'None' if shape is None else len(sizes)}"
        )
    if any(map(_is_float, sizes)):
        raise tw.ArgumentTypeError("shape takes integers, not floats; divide with //, or use int()")
    return tuple(n if size is None else size for n, size in zip(img.shape, sizes, strict=True))


def replaced(items: Any, axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def filter_weight(method: str, distance: Any, unit: Any = 1) -> Any:
    """A filter of `LOBES` at `distance / unit`. It is exactly 0 at every whole number but 0."""
    distance = abs(distance)
    x, to_one = distance / unit, (unit - distance) / unit
    if method == "linear":
        weight = to_one
    elif method == "cubic":
        weight = to_one * tw.where(distance < unit, 1 + x - 1.5 * x * x, 0.5 * (2 - x) * (2 - x))
    else:
        angle = math.pi * x
        weight = 3 * (tw.sin(angle) / angle) * (tw.sin(angle / 3) / angle)
        weight = tw.where((distance == unit) | (distance == 2 * unit), 0.0, weight)
        weight = tw.where(x < 1e-9, 1.0, weight)
    return tw.where(distance < LOBES[method] * unit, weight, 0.0)


def as_narrow_integer(mean: Any, dtype: Any, roundings: Any = ROUNDINGS) -> Any:
    """Stores an interpolation of integers that a float holds. As a stage, flat parts stay whole."""
    rounded = None if dtype == np.bool_ else tw.cast(mean, dtype)
    return tw.stored_as(settled(mean, tw.rint(mean), roundings), dtype, rounded)


def as_wide_integer(whole: Any, rest: Any, dtype: Any) -> Any:
    """Stores the sum of an integer and a float, with all of the integer's digits."""
    odd = whole & 1  # so that ties go to even
    step = tw.cast(tw.clip(rest + odd, -(2.0**62), 2.0**62), np.int64)
    return tw.stored_as(whole + rest, dtype, whole - odd + step)
