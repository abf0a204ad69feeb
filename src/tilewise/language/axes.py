"""The axes of a whole image as NumPy counts them: what an `axis=` or an index names.

An image is held as one value for each channel, wherever its layout puts them. Every `axis=`, index
and iteration on a whole image is read here, so that none is taken for the channels by mistake.
"""

import numbers
from typing import Any

import numpy as np

from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir.graph import CHANNEL
from tilewise.ir.shapes import axes_of
from tilewise.language.context import current
from tilewise.language.extents import array_axes, dropped_by, layout_of, like_of

_OPTIONAL = "NC"
"""The letters that name nothing, rather than being a mistake, where an image lacks them."""


def describe(image: Any) -> str:
    layout = layout_of(image)
    return f"an image of layout {layout}" if layout else "a single value"


def has_letters(axis: Any) -> bool:
    return any(isinstance(each, str) for each in _listed(axis))


def _listed(axis: Any) -> list[Any]:
    return list(axis) if isinstance(axis, tuple | list) else [axis]


def axis_numbers(caller: str, image: Any, axis: Any) -> tuple[int, ...]:
    """The graph's numbers for `axis`: None for all, an integer, layout letters, or a tuple."""
    if axis is None:
        return array_axes(image)
    found = [number for each in _listed(axis) for number in _named_by(caller, image, each)]
    if len(set(found)) < len(found):
        raise ArgumentError(f"{caller}: axis={axis!r} names an axis twice")
    return tuple(found)


def axis_number(caller: str, image: Any, axis: Any) -> int:
    """The graph's number for the one axis that an integer or a layout letter names."""
    found = _named_by(caller, image, axis)
    if len(found) != 1:
        raise ArgumentError(
            f"{caller} takes one axis, but {axis!r} names {len(found)} of {describe(image)}"
        )
    return found[0]


def _named_by(caller: str, image: Any, axis: Any) -> list[int]:
    axes, layout = array_axes(image), layout_of(image)
    if isinstance(axis, str):
        if not axis or not set(axis) <= set(layout + _OPTIONAL):
            raise ArgumentError(f"{caller}: {describe(image)} has no axis {axis!r}")
        lettered = list(zip(axes, layout, strict=True))
        return [number for wanted in axis for number, letter in lettered if letter == wanted]
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise ArgumentTypeError(
            f"{caller}: axis must be an integer or a layout letter, not {axis!r}"
        )
    if not -len(axes) <= int(axis) < len(axes):
        raise ArgumentError(
            f'{caller}: an array with {len(axes)} axes has no axis {axis}; axis="C" is the '
            "channels, if it has any"
        )
    return [axes[int(axis)]]


def axes_with_channels(image: Any) -> tuple[int, ...]:
    """The axes that `image` has if it is given channels."""
    return axes_of(current().layout, True, dropped_by(like_of(image)))


def is_place_of_channels(image: Any, axis: Any) -> bool:
    """Whether a new axis at `axis`, as in `np.stack`, lies where the layout has its channels."""
    axes = axes_with_channels(image)
    place = axes.index(CHANNEL)
    return CHANNEL not in array_axes(image) and axis in ("C", place, place - len(axes))


def spelled_for_channels(image: Any, part: str, others: str = ":") -> str:
    """The index that has `part` at the place of the channels, such as `[..., 0]`."""
    axes = axes_with_channels(image)
    place = axes.index(CHANNEL)
    if others != ":":
        return f"[{', '.join([part, *[others] * (len(axes) - place - 1)])}]"
    before = ["..."] if 0 < place == len(axes) - 1 else [others] * place
    return f"[{', '.join([*before, part])}]"


def channel_index(image: Any, index: Any) -> Any:
    """What `index` does to the channel axis: `...` for nothing, and None if it makes one.

    It must leave every other axis whole.
    """
    axes, parts = array_axes(image), list(index) if isinstance(index, tuple) else [index]
    named = sum(part is not None and part is not ... for part in parts)
    gaps = [place for place, part in enumerate(parts) if part is ...]
    if named > len(axes) or gaps[1:]:
        raise LanguageError(f"these are too many indices for {describe(image)}")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (len(axes) - named)
    changes = [(place, part) for place, part in enumerate(parts) if not _is_full(part)]
    if not changes:
        return ...
    (place, part), *others = changes
    if any(each is None for each in parts):
        if others or not is_place_of_channels(image, place):
            raise LanguageError(
                f"None can only add channels to an image without any, as in "
                f"grey{spelled_for_channels(image, 'None')}; a reduction keeps its axes with "
                "keepdims=True"
            )
    elif others or axes[place] != CHANNEL or isinstance(part, bool | np.bool_):
        example = spelled_for_channels(image, "0")
        raise LanguageError(
            f"{describe(image)} "
            + (f"can be indexed only by channel, as in img{example}" if CHANNEL in axes else
               "has no channels to index")
            + "; take other slices before the call, and read neighbours in a @tw.stencil"
        )  # fmt: skip
    return part


def _is_full(part: Any) -> bool:
    if not isinstance(part, slice):
        return False
    ends = (part.start, 0), (part.stop, None), (part.step, 1)
    return all(end is None or (type(end) is int and end == usual) for end, usual in ends)


def require_channels_first(image: Any) -> None:
    """`len`, iteration and unpacking go along an array's first axis."""
    if array_axes(image)[:1] != (CHANNEL,):
        raise LanguageError(
            f"len(), loops and unpacking take an array's first axis, which is not the channels "
            f'for {describe(image)}; np.unstack(img, axis="C") gives the channels, img.shape the '
            "spatial size, and img.sum() and its kin combine pixels"
        )
