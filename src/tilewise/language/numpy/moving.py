"""NumPy's functions that move the pixels of one whole image: flips, pads, splits and the like."""

import functools
from typing import Any

import numpy as np

from tilewise import bfloat16
from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir.graph import CHANNEL, Border, Mode
from tilewise.language.core import limits
from tilewise.language.core.axes import array_axes, describe, like_of
from tilewise.language.core.domains import domain_like, position_on
from tilewise.language.core.lengths import (
    are_equal,
    as_size,
    compiled_in,
    in_this_call,
    is_exactly,
    least,
    length_of,
    require,
    shape_in_this_call,
)
from tilewise.language.core.movement import as_image, moved, pixel_of
from tilewise.language.core.protocols import refusal
from tilewise.language.core.rearranging import Run
from tilewise.language.core.values import (
    Symbolic,
    Value,
    Vector,
    as_objects,
    as_value,
    broadcast,
    concrete,
    is_sequence,
    is_symbolic,
    is_whole,
    stated_type,
    stating,
    where,
)
from tilewise.language.core.whole_images import channels, copy_of, get_item, view_of, viewed
from tilewise.language.numpy import on_images
from tilewise.language.numpy.axis_arguments import (
    axes_named,
    axis_named,
    expanded,
    new_places,
    permuted,
    with_rank,
)
from tilewise.language.numpy.joining import concatenate
from tilewise.language.numpy.on_images import along_channels, moving_channels
from tilewise.language.numpy.on_pixels import Overload

_BORDERS: dict[str, Mode] = {
    "constant": "constant",
    "edge": "nearest",
    "reflect": "mirror",
    "symmetric": "reflect",
    "wrap": "wrap",
}
"""The border that each mode of `np.pad` is."""


def _image(function: Any, a: Any, axis: Any = None) -> Any:
    if not is_whole(a):
        raise refusal(f"np.{function.__name__} with these arguments")
    return on_images.as_image(a, axis)


def _listed(value: Any) -> list[Any]:
    return list(value) if is_sequence(value) else [value]


def _known(name: str, value: Any) -> Any:
    return as_size(name, concrete(value, f"{name} cannot depend on the pixels"))


def _count(name: str, value: Any) -> Any:
    """`value` as a size that is not negative."""
    size = as_size(name, value)
    require(size >= 0, lambda: ArgumentError(f"{name} cannot be negative: {in_this_call(size)}"))
    return size


def _along(image: Any, axis: int, part: Any) -> Any:
    """`image` indexed by `part` on one axis."""
    return get_item(image, (*[slice(None)] * array_axes(image).index(axis), part))


def _transpose(a: Any, axes: Any = None) -> Any:
    image = _image(np.transpose, a)
    own = array_axes(image)
    order = own[::-1] if axes is None else axes_named(np.transpose, image, _as_axes(axes))
    if len(order) != len(own):
        raise LanguageError(f"np.transpose: the axes {axes!r} do not match {describe(image)}")
    return permuted(image, order)


def _as_axes(axes: Any) -> Any:
    return axes.tolist() if isinstance(axes, np.ndarray) else axes


def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    image = _image(np.swapaxes, a)
    named = [axes_named(np.swapaxes, image, each) for each in (axis1, axis2)]
    if any(len(each) != 1 for each in named):
        raise LanguageError(f"np.swapaxes takes two axes of {describe(image)}")
    (first,), (second,) = named
    swaps = {first: second, second: first}
    return permuted(image, [swaps.get(axis, axis) for axis in array_axes(image)])


def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    image = _image(np.moveaxis, a)
    own = array_axes(image)
    taken, places = (axes_named(np.moveaxis, image, _as_axes(e)) for e in (source, destination))
    if len(taken) != len(places):
        raise LanguageError(
            f"np.moveaxis: source and destination must name as many axes of {describe(image)}"
        )
    order = [axis for axis in own if axis not in taken]
    for place, axis in sorted(zip(map(own.index, places), taken, strict=True)):
        order.insert(place, axis)
    return permuted(image, order)


def _expand_dims(a: Any, axis: Any) -> Any:
    image = _image(np.expand_dims, a)
    return expanded(image, new_places(np.expand_dims, image, axis))


def _squeeze(a: Any, axis: Any = None) -> Any:
    image = _image(np.squeeze, a, axis)
    own = array_axes(image)
    named = axes_named(np.squeeze, image, axis)
    lengths = {n: len(channels(image)) if n == CHANNEL else length_of(image, n) for n in named}
    ones = [each for each in named if are_equal(lengths[each], 1)]
    require(
        axis is None or len(ones) == len(named),
        lambda: ArgumentError(
            f"np.squeeze cannot drop axis {axis!r} of shape {shape_in_this_call(image)}: its "
            "length is not 1"
        ),
    )
    image = channels(image)[0] if CHANNEL in ones else image
    runs = [Run(each) for each in own if each not in ones]
    return viewed("squeezed", image, runs, {each: 0 for each in ones if each != CHANNEL})


def _broadcast_to(array: Any, shape: Any) -> Any:
    image = _image(np.broadcast_to, array)
    sizes, own = [_count("np.broadcast_to: a size", n) for n in _listed(shape)], array_axes(image)

    def error() -> ArgumentError:
        return ArgumentError(
            f"np.broadcast_to cannot broadcast shape {shape_in_this_call(image)} to "
            f"{tuple(map(in_this_call, sizes))}"
        )

    require((added := len(sizes) - len(own)) >= 0, error)
    runs = [Run(None, size) for size in sizes[:added]]
    for axis, size in zip(own, sizes[added:], strict=True):
        is_kept = are_equal(length := length_of(image, axis), size)
        require(is_kept or are_equal(length, 1), error)
        runs.append(Run(axis) if is_kept else Run(axis, size, step=0))
    return viewed("broadcast", image, runs)


def _flip(m: Any, axis: Any = None) -> Any:
    image = _image(np.flip, m, axis)
    flipped = axes_named(np.flip, image, axis)
    steps = (-1 if each in flipped else 1 for each in array_axes(image))
    return get_item(image, tuple(slice(None, None, step) for step in steps))


def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    image = _image(np.rot90, m)
    plane = [*map(array_axes(image).index, axes_named(np.rot90, image, _as_axes(axes)))]
    if len(plane) != 2:
        raise LanguageError(f"np.rot90 takes two axes of {describe(image)}, not {axes!r}")
    turns = _known("np.rot90: k", k) % 4
    flipped = _flip(image, [[], plane[1:], plane, plane[:1]][turns])
    return _swapaxes(flipped, *plane) if turns % 2 else flipped


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    image = _image(np.roll, a, axis)
    named = list(axis) if isinstance(axis, str) else _listed(_as_axes(axis))
    axes, shifts = [axis_named(np.roll, image, each) for each in named], _listed(shift)
    if len(axes) != len(shifts) and 1 not in (len(axes), len(shifts)):
        raise LanguageError("np.roll takes one shift, or one for each axis")
    totals: dict[int, Any] = {}
    for index in range(max(len(axes), len(shifts)) if axes and shifts else 0):
        number = axes[index % len(axes)]
        totals[number] = totals.get(number, 0) + _shift(shifts[index % len(shifts)])
    if CHANNEL in totals:
        image = moving_channels(np.roll)(image, totals.pop(CHANNEL), axis="C")
    positions = {each: position_on(each) - total for each, total in totals.items()}
    return moved("rolled", image, {}, positions, Border("wrap")) if totals else copy_of(image)


def _shift(shift: Any) -> Any:
    """No size depends on a shift, so any run-time integer that all pixels share will do."""
    if isinstance(shift, Value) and not shift.varies and shift.expr.dtype.is_integer:
        return shift
    return as_size("np.roll: a shift", shift)


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    image = _image(np.repeat, a, axis)
    if (number := axis_named(np.repeat, image, axis)) == CHANNEL:
        return moving_channels(np.repeat)(image, repeats, axis="C")
    if len(counts := _listed(repeats)) != 1:
        raise LanguageError(
            "np.repeat takes one count for all the pixels of an axis; for others, read "
            "img.at(y, x) in a @tw.stencil"
        )
    count = _count("np.repeat: repeats", _known("np.repeat: repeats", counts[0]))
    position = position_on(number) // max(count, 1)
    return moved("repeated", image, {number: length_of(image, number) * count}, {number: position})


def _tile(A: Any, reps: Any) -> Any:
    counts = [_count("np.tile: reps", each) for each in _listed(reps)]
    image = with_rank(_image(np.tile, A), len(counts))
    pairs = zip(array_axes(image)[::-1], counts[::-1], strict=False)
    tiled = {axis: count for axis, count in pairs if not is_exactly(count, 1)}
    if CHANNEL in tiled:
        limits.CHANNELS.check(count := compiled_in(tiled.pop(CHANNEL)))
        image = view_of(image, np.tile(np.arange(len(channels(image))), count))
    lengths = {axis: length_of(image, axis) * count for axis, count in tiled.items()}
    positions = {axis: position_on(axis) for axis in tiled}
    return moved("tiled", image, lengths, positions, Border("wrap")) if tiled else copy_of(image)


def _pairs(name: str, value: Any, rank: int) -> list[list[Any]]:
    """An argument of `np.pad`, as a pair for each axis."""
    if is_whole(value) and any(array_axes(each) for each in _listed(value) if is_whole(each)):
        raise LanguageError(f"np.pad: {name} takes numbers, not images")
    try:
        pairs: list[list[Any]] = np.broadcast_to(as_objects(value), (rank, 2)).tolist()
    except ValueError:
        raise LanguageError(
            f"np.pad: {name} is a number, a pair, or a pair for each of the {rank} axes, the "
            "channels included"
        ) from None
    return pairs


def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    image = _image(np.pad, array)
    axes = array_axes(image)
    if not isinstance(mode, str) or mode not in _BORDERS:
        raise LanguageError(f"np.pad compiles the modes {', '.join(_BORDERS)}, not {mode!r}")
    values = options.pop("constant_values", 0) if mode == "constant" else 0
    if mode in ("reflect", "symmetric") and options.get("reflect_type") == "even":
        del options["reflect_type"]
    for keyword, value in options.items():
        raise LanguageError(f"np.pad cannot be compiled with mode={mode!r} and {keyword}={value!r}")
    if isinstance(pad_width, dict):
        given = {n: w for key, w in pad_width.items() for n in axes_named(np.pad, image, key)}
        pad_width = [_pairs("pad_width", given.get(axis, 0), 1)[0] for axis in axes]
    widths = {
        axis: [_count("np.pad: a width", each) for each in pair]
        for axis, pair in zip(axes, _pairs("pad_width", pad_width, len(axes)), strict=True)
    }
    widths = {a: pair for a, pair in widths.items() if not all(is_exactly(n, 0) for n in pair)}
    fills = {
        axis: [_fill_for(image, each) for each in pair]
        for axis, pair in zip(axes, _pairs("constant_values", values, len(axes)), strict=True)
        if axis in widths
    }
    first, *others = [each for pair in fills.values() for each in pair] or [0]
    if is_symbolic([first, *others]) or any(repr(each) != repr(first) for each in others):
        for axis, pair in widths.items():  # a later axis fills the corners
            image = _padded_with(image, axis, pair, fills[axis])
        return image
    if CHANNEL in widths and mode == "constant":
        image = _padded_with(image, CHANNEL, widths.pop(CHANNEL), fills[CHANNEL])
    elif CHANNEL in widths:
        counts = [*map(compiled_in, widths.pop(CHANNEL))]
        image = view_of(image, np.pad(np.arange(len(channels(image))), counts, mode))  # type: ignore
    if not widths:
        return copy_of(image)
    lengths = {axis: length_of(image, axis) + sum(pair) for axis, pair in widths.items()}
    positions = {axis: position_on(axis) - before for axis, (before, _) in widths.items()}
    return moved("padded", image, lengths, positions, Border(_BORDERS[mode], first))


def _fill_for(image: Any, value: Any) -> Any:
    """`value` as an array of `image`'s type would hold it."""
    if isinstance(value, Symbolic):
        return value.astype(image.dtype)
    if bfloat16.is_meant_by(image.dtype):
        return bfloat16.nearest(float(value))
    number = np.asarray(value).astype(image.dtype).item()
    return int(number) if isinstance(number, bool) else number


def _padded_with(image: Any, axis: int, widths: list[Any], fills: list[Any]) -> Any:
    """`image` with other constants before and after one axis."""
    low, high = (as_value(each).astype(image.dtype) for each in fills)
    if axis == CHANNEL:
        before, after = map(compiled_in, widths)
        limits.CHANNELS.check(before + after)
        padded = Vector([*[low] * before, *channels(image), *[high] * after])
        return stating(copy_of(padded, image), stated_type(image))
    length, position = length_of(image, axis), position_on(axis) - widths[0]
    like = domain_like("padded", like_of(image), {axis: length + sum(widths)})
    low, high = (_filled(each) for each in (low, high))
    pixel = pixel_of(image, {axis: position}, Border("constant"))
    pixel = where(position < 0, low, where(position < length, pixel, high))
    return as_image("padded", stating(pixel, stated_type(image)), like)


def _filled(value: Any) -> Any:
    """A number, or an image's single value, as a pixel of an image of any shape."""
    return pixel_of(value, {}) if is_whole(value) else value


def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    image = _image(np.diff, a, axis)
    number, order = axis_named(np.diff, image, axis), _known("np.diff: n", n)
    if not _count("np.diff: n", order):
        return image
    if prepend is not None or append is not None:
        ends = [[] if each is None else [_end(image, number, each)] for each in (prepend, append)]
        image = concatenate([*ends[0], image, *ends[1]], axis)
    if number == CHANNEL:
        for _ in range(order):
            image = along_channels(np.diff)(image, axis="C")
        return image
    for _ in range(order):
        later, earlier = (_along(image, number, each) for each in (slice(1, None), slice(-1)))
        image = later != earlier if image.dtype == np.bool_ else later - earlier
    return image


def _end(image: Any, axis: int, end: Any) -> Any:
    """What `np.diff` joins to `image`. A single value fills one row."""
    if is_sequence(end) or (is_whole(end) and array_axes(end)):
        return end
    if axis == CHANNEL:
        row = copy_of(end, image)
        return view_of(row, [0]) if is_sequence(image) else row
    like = domain_like("diff", like_of(image), {axis: 1})
    pixel = _filled(end)
    return as_image("diff", broadcast(lambda _: as_value(pixel), image), like)


def _take(a: Any, indices: Any, axis: Any = None, **options: Any) -> Any:
    image = _image(np.take, a, axis)
    if (number := axis_named(np.take, image, axis)) == CHANNEL:
        return moving_channels(np.take)(image, indices, axis="C", **options)
    for keyword in options:
        raise LanguageError(f"np.take across pixels cannot be compiled with {keyword}=")
    return copy_of(_along(image, number, indices))


def _split(function: Any, ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    """The parts are a tuple, since a function that returned a list would make them channels."""
    image = _image(function, ary, axis)
    if (number := axis_named(function, image, axis)) == CHANNEL:
        return moving_channels(function)(image, indices_or_sections, axis="C")
    if is_sequence(indices_or_sections):
        cuts = list(indices_or_sections)
        spans = map(slice, [None, *cuts], [*cuts, None])
        return tuple(_along(image, number, each) for each in spans)
    name, length = f"np.{function.__name__}", length_of(image, number)
    if (count := _known(f"{name}: the number of sections", indices_or_sections)) < 1:
        raise ArgumentError(f"{name}: the number of sections must be larger than 0")
    size = length // count
    extra = length - size * count
    if function is np.split:
        require(
            extra == 0,
            lambda: ArgumentError(
                f"np.split of {in_this_call(length)} into {count} does not result in an equal "
                "division; use np.array_split"
            ),
        )
        extra = 0

    def section(index: int) -> Any:
        before, after = (least(extra, each) for each in (index, index + 1))
        run = Run(number, size + (after - before), size * index + before)
        return viewed("split", image, [run if n == number else Run(n) for n in array_axes(image)])

    return tuple(map(section, range(count)))


def _unstack(x: Any, /, *, axis: Any = 0) -> Any:
    image = _image(np.unstack, x, axis)
    if (number := axis_named(np.unstack, image, axis)) == CHANNEL:
        return moving_channels(np.unstack)(image, axis="C")
    limits.OUTPUTS.check(count := compiled_in(length_of(image, number)))
    runs = [Run(each) for each in array_axes(image) if each != number]
    views = (viewed("unstacked", image, runs, {number: index}) for index in range(count))
    return tuple(each if runs else copy_of(each) for each in views)


MOVING: dict[Any, Overload] = {
    np.transpose: _transpose,
    np.matrix_transpose: lambda x: _swapaxes(x, -1, -2),
    np.swapaxes: _swapaxes,
    np.moveaxis: _moveaxis,
    np.expand_dims: _expand_dims,
    np.squeeze: _squeeze,
    np.broadcast_to: _broadcast_to,
    np.flip: _flip,
    np.flipud: lambda m: _flip(m, 0),
    np.fliplr: lambda m: _flip(m, 1),
    np.rot90: _rot90,
    np.roll: _roll,
    np.repeat: _repeat,
    np.tile: _tile,
    np.pad: _pad,
    np.diff: _diff,
    np.take: _take,
    **{each: functools.partial(_split, each) for each in (np.split, np.array_split)},
    np.vsplit: lambda ary, indices_or_sections: _split(np.split, ary, indices_or_sections, 0),
    np.hsplit: lambda ary, indices_or_sections: _split(
        np.split, ary, indices_or_sections, min(np.ndim(ary) - 1, 1)
    ),
    np.dsplit: lambda ary, indices_or_sections: _split(np.split, ary, indices_or_sections, 2),
    np.unstack: _unstack,
}
