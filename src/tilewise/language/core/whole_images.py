"""Indexing a whole image and changing it in place, with NumPy's views and copies.

A view of channels holds the very `Value`s of its image, and a change in place rewrites those. So
whatever is not a view must have separate values, which `copy_of` gives. `views.py` has the rest.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir.graph import CHANNEL
from tilewise.language.core import hooks
from tilewise.language.core.axes import (
    array_axes,
    axes_with_channels,
    describe,
    require_channels_first,
)
from tilewise.language.core.broadcasting import goes_by_position, lined_up
from tilewise.language.core.context import current
from tilewise.language.core.indexing import parse_index
from tilewise.language.core.lengths import (
    are_equal,
    is_exactly,
    length_of,
    require,
    shape_in_this_call,
)
from tilewise.language.core.rearranging import (
    Arrangement,
    Run,
    rearranged,
    renumbered,
    written_back,
)
from tilewise.language.core.selection import forget_aliases_of, is_per_pixel, merge, select_item
from tilewise.language.core.values import (
    Symbolic,
    Value,
    Vector,
    as_value,
    broadcast,
    deps_of,
    depth_of,
    is_sequence,
    is_whole,
    leaves,
    values_in,
    where,
)
from tilewise.language.core.views import is_linked, new_view, pass_on_change, require_changeable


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
    return Vector(held[each] for each in indices)


def first_axis(image: Any) -> list[Any]:
    """What iterating over `image` gives."""
    if not getattr(image, "listed", False):
        axes, trace = array_axes(image), current()
        is_moved = axes and axes[0] != CHANNEL and trace.any_shapes and not trace.shapes
        if is_moved and isinstance(count := length_of(image, axes[0]), int):  # as after np.stack
            return [get_item(image, each) for each in range(count)]
        require_channels_first(image)
    return [each if array_axes(each) else copy_of(each) for each in channels(image)]


def get_item(image: Any, index: Any) -> Any:
    if getattr(image, "listed", False) and isinstance(index, int):
        return first_axis(image)[index]
    part, runs, fixed = parse_index(image, index)
    taken = select_item(channels(image), part) if isinstance(part, Value) else _view(image, part)
    view = viewed("sliced", taken, runs, fixed)
    is_copy = isinstance(part, Value) or is_sequence(part) or not array_axes(view)
    return copy_of(view) if is_copy else view


def _view(image: Any, part: Any) -> Any:
    return image if part is ... else view_of(image, np.arange(len(channels(image)))[part])


def viewed(
    name: str, image: Any, runs: Sequence[Run], fixed: Mapping[int, Any] | None = None
) -> Any:
    """A view of `image` with `runs` as its axes, at `fixed` positions on the others."""
    arrangement = Arrangement.of(image, runs, fixed)
    if not arrangement.moves_pixels:
        if tuple(arrangement.runs) == array_axes(image):
            return image
        if tuple(arrangement.runs) == axes_with_channels(image):
            return view_of(image, [0])

    def write(base: Any, part: Any) -> Any:
        return written_back("assigned", base, arrangement, _stored_in(base, part))

    repeats = any(not run.step or (run.source is None and not run.is_whole) for run in runs)
    return new_view(
        image, lambda base: rearranged(name, base, arrangement), None if repeats else write
    )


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
    else:
        part, runs, fixed = parse_index(image, index)
        if not isinstance(part, Value):
            assign(viewed("sliced", _view(image, part), runs, fixed), value)
        else:
            count = len(channels(image))
            for position, channel in enumerate(channels(image)):
                chosen = (part == position) | (part == position - count)
                view = viewed("sliced", channel, runs, fixed)
                assign(view, where(chosen, *lined_up(_stored_in(view, value), view)))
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
    value = _on_axes_of(target, value)
    fits = not goes_by_position([target, value])
    if not (fits and _fits(target, value := lined_up(target, value)[1])):
        raise LanguageError(
            f"this has more axes or channels than what it is assigned to, {describe(target)}"
        )
    _require_lengths(target, value)
    _rewrite(target, value, target.dtype)


def _on_axes_of(target: Any, value: Any) -> Any:
    """`value`, with the numbers of the axes of `target` that NumPy lines its own up with."""
    if not (isinstance(value, Symbolic) and goes_by_position([target, value])):
        return value
    axes = array_axes(target)
    return renumbered(value, axes) if len(array_axes(value)) <= len(axes) else value


def _require_lengths(target: Any, value: Any) -> None:
    """Refuses a `value` that would make `target` grow, or does not broadcast to it."""
    if not (current().any_shapes and is_whole(value)):
        return
    for axis in sorted(set(array_axes(value)) - {CHANNEL}):
        given = length_of(value, axis)
        require(
            is_exactly(given, 1)
            or are_equal(given, length_of(target, axis))
            or are_equal(given, 1),
            lambda: ArgumentError(
                f"could not broadcast input array from shape {shape_in_this_call(value)} into "
                f"shape {shape_in_this_call(target)}"
            ),
        )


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
    if is_linked(target):
        require_changeable(target)
        per_pixel = per_pixel and not trace.loop_depth
    if per_pixel or not array_axes(target):
        return result
    if len(array_axes(target)) == len(array_axes(result)):
        result = _on_axes_of(target, result)
    if array_axes(target) != array_axes(result) or not _fits(target, result):
        return result
    if is_linked(target):
        _require_lengths(target, result)
    _rewrite(target, result)
    forget_aliases_of(target)
    return target


def _rewrite(target: Any, value: Any, dtype: Any = None) -> None:
    """Overwrites `target`'s values, under the run-time conditions: no snapshot restores them."""
    trace = current()
    if trace.loop_depth:
        raise LanguageError("an image cannot change in a run-time loop; make a new one instead")
    require_changeable(target)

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
    pass_on_change(target)


hooks.get_item, hooks.set_item, hooks.first_axis = get_item, set_item, first_axis
hooks.in_place, hooks.copy_of, hooks.look_up = in_place, copy_of, look_up
