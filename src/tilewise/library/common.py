"""What the library shares: checks of arguments, offsets along one axis, and result types."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise import api as tw

CHANNELS: Any = "C"
"""The axis of the channels. NumPy's annotations allow no letter."""
WIDEST_RADIUS = 4096
LARGEST_WINDOW = 1 << 22
"""The most values in a window that is visited whole, rather than in a pass along each axis."""


def spatial_axes(img: Any) -> list[int]:
    """Which of the array's axes are filtered."""
    if not hasattr(img, "layout"):
        raise tw.ArgumentTypeError(f"expected an image, not {img!r}")
    return [axis for axis, letter in enumerate(img.layout) if letter in "DHW"]


def one_for_each_axis(name: str, value: Any, img: Any) -> list[Any]:
    """Repeats one value for each spatial axis, or checks that a sequence has one for each."""
    rank = len(spatial_axes(img))
    is_one = getattr(value, "ndim", None) == 0 or isinstance(value, str) or not np.iterable(value)
    values = [value] * rank if is_one else list(value)
    if len(values) != rank:
        raise tw.ArgumentError(
            f"{name} takes a number, or one for each of the {rank} spatial axes of layout "
            f"{img.layout}, not {value!r}"
        )
    return values


def check_numbers(name: str, values: Sequence[Any], value: Any) -> None:
    """Requires finite `values`, which come from the argument `value`."""
    if not all(isinstance(each, numbers.Real) for each in values):
        raise tw.ArgumentTypeError(f"{name} must be a number, not {value!r}")
    if not all(map(math.isfinite, values)):
        raise tw.ArgumentError(f"{name} must be finite, not {value!r}")


def per_axis(name: str, value: Any, img: Any) -> list[Any]:
    """Expands a number, or checks a sequence, to one finite number for each spatial axis."""
    values = one_for_each_axis(name, value, img)
    check_numbers(name, values, value)
    return values


def whole_per_axis(name: str, value: Any, img: Any, least: int = -WIDEST_RADIUS) -> list[int]:
    values = per_axis(name, value, img)
    if any(each != int(each) or each < least for each in values):
        floor = f" of at least {least}" if least >= 0 else ""
        raise tw.ArgumentError(f"{name} must be a whole number{floor}, not {value!r}")
    check_radius(name, max(values) // 2)
    return [int(each) for each in values]


def check_tables(**tables: Any) -> None:
    """Refuses None, which a `tw.Table` may be but the library's tables may not."""
    for name, table in tables.items():
        if table is None:
            raise tw.ArgumentTypeError(f"{name} must be an array, not None")


def check_radius(name: str, radius: float) -> None:
    if radius > WIDEST_RADIUS:
        raise tw.LimitError(
            f"{name} asks for a radius of {radius:,.10g} pixels; the limit is {WIDEST_RADIUS:,}"
        )


def check_window(sizes: Sequence[int]) -> None:
    if math.prod(sizes) > LARGEST_WINDOW:
        raise tw.LimitError(
            f"this filter visits its whole window, and takes one of at most {LARGEST_WINDOW:,} "
            f"values, not {' x '.join(map(str, sizes))}"
        )


def is_image(value: Any) -> bool:
    """Whether `value` is a whole image, and so computed from pixels that the host cannot know."""
    return bool(getattr(value, "is_whole", False))


def along(img: Any, axis: int, distance: Any) -> tuple[Any, ...]:
    """The offset that is `distance` along one spatial axis."""
    return tuple(distance if each == axis else 0 for each in range(img.ndim))


def as_weighted_sum_of(img: Any, value: Any, rounded: Any = None) -> Any:
    """Stores a sum that can be negative or large as floats: the input's, if it has floats."""
    value = value * 1.0
    return tw.stored_as(value, img.dtype if img.dtype.kind == "f" else value.dtype, rounded)


def checked_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, whole: bool = False
) -> Any:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real)
    if not is_number:
        raise tw.ArgumentTypeError(f"{name} must be a{' whole' * whole} number, not {value!r}")
    number = value if isinstance(value, int) else float(value)  # an int may be too long for one
    if not (low <= number <= high and abs(number) <= sys.float_info.max):
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise tw.ArgumentError(f"{name} must be finite and {span}, not {value!r}")
    return int(value) if whole else float(value)


def checked_connectivity(img: Any, connectivity: Any) -> int:
    rank = len(spatial_axes(img))
    if isinstance(connectivity, numbers.Integral) and int(connectivity) > max(rank, 3):
        raise tw.ArgumentError(
            f"connectivity counts the axes on which neighbours may differ, from 1 to {rank}, and "
            f"cannot be {connectivity}; in a plane, 1 gives four neighbours and 2 gives eight"
        )
    return int(checked_number("connectivity", connectivity, 1, whole=True))


def on_each_channel(function: Callable[..., Any], *images: Any) -> Any:
    """`function`, which takes images without channels and returns a tuple of such."""
    if "C" not in images[0].layout:
        return function(*images)
    results = zip(
        *map(function, *(np.unstack(each, axis=CHANNELS) for each in images)), strict=True
    )
    return tuple(np.stack(each, axis=CHANNELS) for each in results)
