"""Reading the `axis=` of NumPy's functions, and the views that only add or permute axes."""

import numbers
from collections.abc import Sequence
from typing import Any

from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir.graph import CHANNEL
from tilewise.language.core.axes import array_axes, axes_with_channels, axis_numbers, describe
from tilewise.language.core.rearranging import Run
from tilewise.language.core.values import concrete
from tilewise.language.core.whole_images import viewed

_COMPLAINT = "an axis cannot depend on the pixels"


def axes_named(function: Any, image: Any, axis: Any) -> tuple[int, ...]:
    try:
        return axis_numbers(f"np.{function.__name__}", image, concrete(axis, _COMPLAINT))
    except (ArgumentError, ArgumentTypeError) as error:  # here it is the code that is at fault
        raise LanguageError(str(error)) from None


def axis_named(function: Any, image: Any, axis: Any) -> int:
    """The one axis that `axis` names. With "C", a grey image is its one channel."""
    axes = axes_named(function, image, axis)
    if not axes and axis in ("C", ("C",)):
        return CHANNEL
    if len(axes) != 1:
        raise LanguageError(
            f"np.{function.__name__} would flatten {describe(image)}; say which axis with axis="
            if axis is None
            else f"np.{function.__name__} takes one axis, but {axis!r} names {len(axes)} of "
            f"{describe(image)}"
        )
    return axes[0]


def new_places(function: Any, image: Any, axis: Any) -> list[int]:
    """Where the axes that `axis` adds to `image` lie among the result's."""
    axis, own = concrete(axis, _COMPLAINT), array_axes(image)
    asked = list(axis) if isinstance(axis, tuple | list) else [axis]
    rank, name = len(own) + len(asked), f"np.{function.__name__}"
    if asked == ["C"] and CHANNEL not in own:
        return [axes_with_channels(image).index(CHANNEL)]
    if asked == ["N"]:
        return [0]
    if any(isinstance(each, bool) or not isinstance(each, numbers.Integral) for each in asked):
        raise LanguageError(
            f'{name} takes a position for the new axis, "N" for the first, or "C" to give channels '
            f"to an image without any; not {axis!r} for {describe(image)}"
        )
    places = [int(each) % rank for each in asked if -rank <= each < rank]
    if len(set(places)) < len(asked):
        raise LanguageError(
            f"{name}: axis {axis} is out of bounds, or repeated, for a result with {rank} axes"
        )
    return places


def expanded(image: Any, places: Sequence[int]) -> Any:
    """A view with a new axis of length 1 at each of `places`."""
    runs = [Run(axis) for axis in array_axes(image)]
    for place in sorted(places):
        runs.insert(place, Run(None))
    return viewed("expanded", image, runs)


def with_rank(image: Any, rank: int) -> Any:
    """A view with new first axes, if `image` has fewer than `rank`."""
    return expanded(image, range(rank - len(array_axes(image))))


def permuted(image: Any, axes: Sequence[int]) -> Any:
    """A view with the axes of those numbers, in that order."""
    return viewed("transposed", image, [*map(Run, axes)])
