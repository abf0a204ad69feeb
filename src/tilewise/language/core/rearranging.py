"""Giving a whole image other axes: strided runs of its own, in any order, and new ones.

NumPy knows an axis by its position, and the graph by its number. Spatial axes always lie in the
order of their numbers, so permuting them moves pixels. Any other order is only `Image.order`.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir.graph import AXES, BATCH, CHANNEL, SPARE_AXES, Border, Image, order_of
from tilewise.ir.shapes import axes_of
from tilewise.ir.traverse import walk
from tilewise.language.core import hooks, limits
from tilewise.language.core.axes import array_axes, is_in_order, is_true_of_sizes, like_of
from tilewise.language.core.context import ChannelsMix, current
from tilewise.language.core.domains import domain_like, position_on
from tilewise.language.core.lengths import compiled_in, is_exactly, length_of, shape_in_this_call
from tilewise.language.core.movement import as_image, pixel_of, relaid
from tilewise.language.core.selection import select_item
from tilewise.language.core.values import (
    Value,
    Vector,
    broadcast,
    is_sequence,
    is_whole,
    items_of,
    stated_type,
    stating,
    values_in,
    where,
)

_MOST_SEPARATE_CHANNELS = 8
"""Up to this many channels are computed together when they change places with another axis."""


class Run(NamedTuple):
    """An axis of a result, which is `start + step * position` on an axis of its source."""

    source: int | None
    """None for a new axis."""
    length: Any = None
    """None for the source's, or 1 on a new axis."""
    start: Any = 0
    step: int = 1

    @property
    def is_whole(self) -> bool:
        return self.length is None and self.step == 1

    def at(self, position: Any) -> Any:
        return position * self.step + self.start if self.step else 0


class Arrangement(NamedTuple):
    """How a result's axes follow from its source's."""

    runs: Mapping[int, Run]
    """By the number of the result's axis, in the result's order."""
    fixed: Mapping[int, Any] = {}
    """The position on each axis that the result lacks."""

    @classmethod
    def of(
        cls, image: Any, runs: Sequence[Run], fixed: Mapping[int, Any] | None = None
    ) -> "Arrangement":
        axes = numbered(like_of(image), [each.source for each in runs])
        return cls(dict(zip(axes, runs, strict=True)), fixed or {})

    @property
    def moves_pixels(self) -> bool:
        stay = (run.is_whole and run.source in (axis, None) for axis, run in self.runs.items())
        return bool(self.fixed) or not all(stay)


def numbered(
    like: frozenset[Image], sources: Sequence[int | None], may_add_channels: bool = True
) -> tuple[int, ...]:
    """Numbers for axes that come from `sources`. A new one gets the number that fits its place."""
    layout = current().layout
    usual = axes_of(layout, True, (), order_of(like))
    batch = range(BATCH, BATCH + layout.count("N") + SPARE_AXES)
    spare = [axis for axis in batch if axis not in usual]
    channel = [CHANNEL] * may_add_channels
    others = [axis for axis in usual[::-1] if axis != CHANNEL]
    count = sources.count(None)
    prefers_channels = count == 1 and not any(each.domain for each in like)
    free = [*channel, *others, *spare] if prefers_channels else [*others, *channel, *spare]

    def filled(new: Iterable[int]) -> list[int]:
        numbers = iter(new)
        return [next(numbers) if each is None else each for each in sources]

    def cost(axes: list[int]) -> tuple[bool, bool]:
        spatial = [axis for axis in axes if axis in AXES]
        return not is_in_order(axes, [*spare[::-1], *usual]), spatial != sorted(spatial)

    choices = itertools.permutations([axis for axis in free if axis not in sources], count)
    axes = min(map(filled, choices), key=cost, default=None)
    if axes is None:
        raise LanguageError(
            f"this would have {len(sources)} axes, but an image has at most those of its call's "
            f"layout, {layout}, one of channels and {SPARE_AXES} more; add the rest after the call"
        )
    spatial = iter(sorted(axis for axis in axes if axis in AXES))
    return tuple(next(spatial) if axis in AXES else axis for axis in axes)


def order_for(axes: Sequence[int]) -> tuple[int, ...]:
    """The `Image.order` of an image that has `axes`."""
    usual = axes_of(current().layout, True)
    if is_in_order(axes, usual):
        return ()
    order = list(axes)
    for index, axis in enumerate(usual):
        if axis not in order:
            after = order.index(usual[index - 1]) + 1 if index else 0
            order.insert(len(order) if axis == usual[-1] else after, axis)
    return tuple(order)


def rearranged(
    name: str, image: Any, arrangement: Arrangement, order: tuple[int, ...] | None = None
) -> Any:
    """A new image, with the axes that `arrangement` takes from `image`."""
    trace, (runs, fixed), own = current(), arrangement, array_axes(image)
    if trace.alike and CHANNEL in own and CHANNEL in runs:
        has_moved = (own[-1] == CHANNEL) != ([*runs][-1] == CHANNEL)
        if has_moved and trace.example and trace.example.call[CHANNEL] <= _MOST_SEPARATE_CHANNELS:
            raise ChannelsMix
    lengths = {axis: 1 for axis in own if axis not in runs and axis != CHANNEL}
    positions = dict(fixed)
    for axis, run in runs.items():
        if axis == CHANNEL or (run.source == axis and run.is_whole):
            continue
        if run.length is not None or run.source != axis:
            lengths[axis] = _length(image, run)
        if run.source is not None:
            positions[run.source] = run.at(position_on(axis))
    order = order_for([*runs]) if order is None else order
    dropped = set(axes_of(trace.layout, False, (), order)) - runs.keys()
    like = domain_like(name, like_of(image), dict(sorted(lengths.items())), dropped, order)
    channel = runs.get(CHANNEL, Run(CHANNEL))
    if not arrangement.moves_pixels:
        result = relaid(name, image, like)
        return result if channel.source == CHANNEL else _as_channels([result], image)

    def pixel_at(where: Mapping[int, Any]) -> Any:
        pixel = pixel_of(image, {axis: each for axis, each in where.items() if axis != CHANNEL})
        if CHANNEL not in where:
            return pixel
        return stating(select_item(items_of(pixel), where[CHANNEL]), stated_type(image))

    if channel.source == CHANNEL and channel.is_whole:
        return as_image(name, pixel_at(positions), like)
    count = compiled_in(_length(image, channel))
    limits.CHANNELS.check(count)
    if channel.source is None:
        pixels = [pixel_at(positions)] * count
    elif channel.source == CHANNEL:
        pixels = [items_of(pixel_at(positions))[channel.at(each)] for each in range(count)]
    else:
        pixels = [pixel_at({**positions, channel.source: channel.at(n)}) for n in range(count)]
    return as_image(name, _as_channels(pixels, image), like)


def _length(image: Any, run: Run) -> Any:
    if run.length is not None:
        return run.length
    if run.source == CHANNEL:
        return len(items_of(image))
    return 1 if run.source is None else length_of(image, run.source)


def _as_channels(pixels: Sequence[Any], model: Any) -> Any:
    if not pixels:
        raise LanguageError("this leaves no channels, and an image has at least one")
    return stating(Vector(pixels), stated_type(model))


def written_back(name: str, image: Any, arrangement: Arrangement, part: Any) -> Any:
    """`image`, with the pixels of `part` in place of those that `arrangement` takes."""
    positions, tests = {}, [position_on(axis) == at for axis, at in arrangement.fixed.items()]
    nodes = walk(value.expr for value in values_in(part))
    is_uniform = not any(each.is_read or each.op in ("position", "extent") for each in nodes)
    for axis, run in arrangement.runs.items():
        if axis == CHANNEL:
            part = items_of(part)[0] if run.source is None else part
        elif run.source is None:
            positions[axis] = 0
        elif run.source != axis or not run.is_whole:
            here, stride = position_on(run.source), abs(run.step)
            offset = here - run.start if run.step > 0 else run.start - here
            positions[axis] = offset // stride
            if run.length is not None:
                if not is_uniform and is_true_of_sizes(run.length == 0):
                    return image
                tests += [offset >= 0, offset < run.length * stride, offset % stride == 0]
    if is_uniform:
        pixel = broadcast(lambda each: Value(each.scalar), part)
    else:
        pixel = pixel_of(part, positions, Border("nearest") if tests else None)
    if tests:
        pixel = where(functools.reduce(operator.and_, tests), pixel, image)
    return as_image(name, stating(pixel, stated_type(image)), like_of(image))


def renumbered(image: Any, axes: Sequence[int]) -> Any:
    """The same array, with the last of `axes` as the numbers of its own."""
    own, order = array_axes(image), order_for(axes)
    wanted = tuple(axes[len(axes) - len(own) :])
    if own == wanted and order_of(like_of(image)) in ((), order):
        return image
    runs = dict(zip(wanted, map(Run, own), strict=True))
    return rearranged("aligned", image, Arrangement(runs), order)


def in_usual_order(image: Any) -> Any:
    """`image` without an order that only places axes that it lacks."""
    if not order_of(like_of(image)) or order_for(axes := array_axes(image)):
        return image
    return renumbered(image, axes)


def shared_axes(images: Sequence[Any]) -> tuple[int, ...]:
    """Numbers for the axes of `images` when NumPy lines them up from the last."""

    def merit(image: Any) -> tuple[int, int]:
        axes = array_axes(image)
        return len(axes), sum(axis in AXES for axis in axes)

    model = max(images, key=merit)
    axes = array_axes(model)
    if is_sequence(model) and is_exactly(length_of(model, CHANNEL), 1):
        place = axes.index(CHANNEL) - len(axes)
        met = {own[place] for own in map(array_axes, images) if len(own) >= -place}
        if met != {CHANNEL}:  # it was only a new axis, and any length may meet it
            sources = [None if axis == CHANNEL else axis for axis in axes]
            return numbered(like_of(model), sources, may_add_channels=False)
    return axes


def by_position(operands: Sequence[Any]) -> list[Any]:
    """`operands`, with the same number for the axes that NumPy lines up."""
    images = [each for each in operands if is_whole(each)]
    if any(isinstance(each, list | tuple) for each in images):
        raise LanguageError("make this list of images an array first, with np.stack")
    axes = shared_axes(images)
    shapes = [*map(shape_in_this_call, images)]
    for place in range(-len(axes), 0):
        if len({each[place] for each in shapes if len(each) >= -place} - {1}) > 1:
            raise ArgumentError(  # shape inference finds it in a call that reuses a trace
                f"operands could not be broadcast together with shapes {' '.join(map(str, shapes))}"
                "; they line up by their last axes, so add one with None, or use keepdims=True"
            )
    return [renumbered(each, axes) if is_whole(each) else each for each in operands]


hooks.by_position, hooks.in_usual_order = by_position, in_usual_order
