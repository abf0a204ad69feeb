"""Indexing a whole image and changing it in place, with NumPy's views and copies.

A view holds the very `Value`s of its image, and a change in place rewrites those. So whatever is
not a view must have separate values, which `copy_of` gives.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.ir.graph import CHANNEL
from tilewise.language.core import hooks
from tilewise.language.core.axes import (
    array_axes,
    axes_with_channels,
    channel_index,
    describe,
    require_channels_first,
)
from tilewise.language.core.broadcasting import lined_up
from tilewise.language.core.context import current
from tilewise.language.core.selection import forget_aliases_of, is_per_pixel, merge, select_item
from tilewise.language.core.values import (
    Symbolic,
    Value,
    Vector,
    as_value,
    broadcast,
    concrete,
    deps_of,
    depth_of,
    is_sequence,
    is_whole,
    leaves,
    values_in,
    where,
)


def copy_of(image: Any, *models: Any) -> Any:
    """An image, or a list of channels, as a new image with at least the extents of `models`."""
    deps = deps_of(values_in([image, *models]))

    def copied(channel: Any) -> Value:
        value = copy.copy(as_value(channel))
        value.deps |= deps
        return value

    if not is_sequence(image):
        return copied(image)
    if depth_of(image) > 1:
        raise LanguageError("the channels of an image are one axis, so this cannot be compiled")
    result = Vector(map(copied, leaves(image)), getattr(image, "alike", False))
    stated, *others = {each.stated for each in result.held} or {None}
    result.stated = getattr(image, "stated", None) or (None if others else stated)
    return result


def on_pixels(function: Callable[..., Any], images: Any, *args: Any, **options: Any) -> Any:
    """The image of what `function` gives for each pixel of `images`."""
    with current().having(in_stencil=True):
        return copy_of(function(images, *args, **options), images)


def channels(image: Any) -> list[Any]:
    """A view of each channel. A grey image is its one channel."""
    if not isinstance(image, Vector):
        return [image]
    if not all(map(is_whole, image.items)):  # it was made of numbers, and one has been replaced
        image.items[:] = copy_of(image).items
    for each in image.items:
        each.stated = image.stated or each.stated
    return list(image.items)


def view_of(image: Any, indices: Any) -> Any:
    """A view of the channel at one index, or of the channels at an array of indices."""
    held = channels(image)
    if not np.ndim(indices):
        return held[indices]
    if np.ndim(indices) > 1 or not len(indices):
        raise LanguageError("an image has one axis of channels, and at least one channel on it")
    view = Vector(held[each] for each in indices)
    view.stated = image.stated
    return view


def first_axis(image: Any) -> list[Any]:
    """What iterating over `image` gives."""
    if not getattr(image, "listed", False):
        require_channels_first(image)
    return [each if array_axes(each) else copy_of(each) for each in channels(image)]


def get_item(image: Any, index: Any) -> Any:
    if getattr(image, "listed", False) and isinstance(index, int):
        return first_axis(image)[index]
    part = _part_of_channels(image, index)
    if isinstance(part, Value):
        return copy_of(select_item(channels(image), part))
    view = _view(image, part)
    return view if array_axes(view) and not is_sequence(part) else copy_of(view)


def _part_of_channels(image: Any, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if any(is_whole(each) and array_axes(each) for each in parts):
        raise LanguageError(
            "an image cannot be indexed by another; write np.where(mask, img, 0) for a mask, "
            'np.unstack(img, axis="C")[index] to pick channels, or img.at(y, x) in a @tw.stencil'
        )
    part = channel_index(image, index)
    if isinstance(part, Value) and not all(isinstance(each, str) for each in part.deps):
        return part
    return concrete(part, "a list of channels cannot depend on the pixels")


def _view(image: Any, part: Any) -> Any:
    if part is ...:
        return image
    count = len(channels(image))
    return view_of(image, [0] if part is None else np.arange(count)[part])


def look_up(lookup: Callable[..., Any], rank: int, indices: Sequence[Any]) -> Any:
    """`lookup(*indices)` in a constant array of that rank, where the indices are whole images."""
    if any(is_whole(each) and as_value(leaves(each)[0]).dtype == np.bool_ for each in indices):
        raise LanguageError(
            "a mask as an index would set the result's length; write np.where(mask, a, b), or "
            "index by mask.astype(int)"
        )
    indices = lined_up(*indices)
    can_add_axis = not any(map(is_sequence, indices)) and axes_with_channels(indices)[-1] == CHANNEL
    if rank > len(indices) + can_add_axis:
        raise LanguageError(
            "the rest of this table would become the result's last axes, which are not its "
            "channels; give an index for each of the table's axes, or use tw.lookup"
        )
    return copy_of(broadcast(lookup, *indices), *indices)


def set_item(image: Any, index: Any, value: Any) -> None:
    if isinstance(value, Symbolic) and value.is_whole:
        value = copy_of(value)  # after `img[..., 0] += 1` it is a view, whose type is its own
    if is_whole(index) and not isinstance(index, list | tuple) and index.dtype == np.bool_:
        _set_where(image, index, value)
    elif isinstance(part := _part_of_channels(image, index), Value):
        count = len(channels(image))
        for position, channel in enumerate(channels(image)):
            chosen = (part == position) | (part == position - count)
            assign(channel, where(chosen, _stored_in(channel, value), channel))
    else:
        assign(_view(image, part), value)
    forget_aliases_of(image)


def _set_where(image: Any, mask: Any, value: Any) -> None:
    """`image[mask] = value`. The mask lines up with the first axes, and `value` with the rest."""
    axes, masked = array_axes(image), array_axes(mask)
    rest = axes[len(masked) :]
    value_axes = array_axes(value) if is_whole(value) else (CHANNEL,) * depth_of(value)
    if axes[: len(masked)] != masked or (value_axes and not value_axes == rest == (CHANNEL,)):
        raise LanguageError(
            f"a mask can set {describe(image)} only along its first axes, and to one number or "
            "one colour; write img = np.where(mask, value, img)"
        )
    _rewrite(image, where(mask, _stored_in(image, value), image), image.dtype)


def assign(target: Any, value: Any) -> None:
    """`target[...] = value`."""
    value = lined_up(target, value)[1]
    if not _fits(target, value):
        raise LanguageError(
            f"this has more axes or channels than what it is assigned to, {describe(target)}"
        )
    _rewrite(target, value, target.dtype)


def _stored_in(target: Any, value: Any) -> Any:
    """`value`, converted as NumPy converts what is assigned to an array of `target`'s type."""
    image = copy_of(value)
    return image if image.dtype == target.dtype else image.astype(target.dtype)


def _fits(target: Any, value: Any) -> bool:
    if is_whole(value) and not set(array_axes(value)) <= set(array_axes(target)):
        return False
    return len(leaves(value)) in (1, len(leaves(target)))


def in_place(target: Any, result: Any) -> Any:
    """What `target += ...` gives, where `result` is the sum.

    A single value never changes, as in NumPy. Nor does an image where NumPy would have refused:
    if it would grow, or under a condition on each pixel.
    """
    trace = current()
    per_pixel = trace.loop_depth or any(map(is_per_pixel, trace.conditions))
    if per_pixel or not array_axes(target) or array_axes(target) != array_axes(result):
        return result
    if not _fits(target, result):
        return result
    _rewrite(target, result)
    forget_aliases_of(target)
    return target


def _rewrite(target: Any, value: Any, dtype: Any = None) -> None:
    """Overwrites `target`'s values, under the run-time conditions: no snapshot restores them."""
    trace = current()
    if trace.loop_depth:
        raise LanguageError("an image cannot change in a run-time loop; make a new one instead")

    def updated(old: Value, new: Any) -> Any:
        new = copy_of(new if dtype is None else _stored_in(target, new), old)
        for condition in trace.conditions:
            new = merge(condition, new, old)
        return new

    news = leaves(broadcast(updated, target, value))
    for old, new in zip(leaves(target), news, strict=True):
        old.__dict__ = vars(new)
    if dtype is None and isinstance(target, Vector):
        target.stated = None


hooks.get_item, hooks.set_item, hooks.first_axis = get_item, set_item, first_axis
hooks.in_place, hooks.copy_of, hooks.look_up = in_place, copy_of, look_up
