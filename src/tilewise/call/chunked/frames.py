"""Frames: the parts of a graph that a chunk computes over one region each.

A stage and all that it reads by offset share a frame, so their reads stay as they are. Whatever is
read by position starts another. An image can be in several, as `img` is in `img + np.flip(img)`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewise.call.chunked.intervals import Knowns
from tilewise.call.chunked.reach import Reach
from tilewise.dtypes import I32, I64
from tilewise.ir import build
from tilewise.ir.bounds import magnitude
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import AXES, BATCH, CHANNEL, Axis, Image, Mode, Shape
from tilewise.ir.traverse import in_post_order, walk
from tilewise.plan.inlining import positions_of
from tilewise.schedule.dependency_graph import images_needed_by

Conditions = frozenset[tuple[Expr, bool]]
"""Conditions on one position each, with the outcome that each must have."""
Promises = Mapping[tuple[Expr, int], int]
"""By a read's position and its axis: how far from the reader's own it is, on the user's word."""


class Index(NamedTuple):
    """Where a gather reads, on one axis of its source."""

    axis: int
    position: Expr
    mode: Mode
    slack: int = 0
    """How far from `position` the read may be."""


class Gather(NamedTuple):
    """A read by position, of an image or of a computed table."""

    source: "Frame"
    indices: tuple[Index, ...]
    """For each axis on which the source is longer than 1."""
    broadcast: frozenset[int]
    """The axes of its frame on which the stage that reads is 1 long."""
    conditions: Conditions
    """The value is discarded unless these hold."""


@dataclass(eq=False)
class Frame:
    roots: tuple[Image, ...]
    shape: Shape
    images: list[Image] = field(default_factory=list)
    """The roots and all that they read by offset, producers first."""
    reaches: dict[int, Reach] = field(default_factory=dict)
    gathers: dict[Gather, None] = field(default_factory=dict)

    @property
    def axes(self) -> list[int]:
        """The axes that can be cut."""
        return [a for a, extent in enumerate(self.shape) if extent > 1 and a != CHANNEL]

    @property
    def arrays(self) -> list[Image]:
        return [each for each in self.images if not each.values]


def is_gather(expr: Expr) -> bool:
    return expr.op == "read_at" or (expr.op == "table" and expr.attr.image is not None)


def mode_of(gather: Expr, axis: int) -> Mode:
    return "nearest" if gather.op == "table" else gather.attr.border.along(axis)


def position_on(axis: int, extent: int) -> Expr:
    longest = max(extent, 1 << 20)
    return node("position", I32 if longest < 1 << 29 else I64, attr=Axis(axis, (0, longest)))


class Frames:
    """The frames behind outputs of one shape. Iteration gives readers before their sources."""

    def __init__(self, outputs: Sequence[Image], knowns: Knowns, promises: Promises) -> None:
        self.knowns, self._promises = knowns, promises
        images = in_post_order(outputs, lambda each: images_needed_by(each) if each.values else ())
        self._nodes = {each: walk(each.values) for each in images}
        self.expressions = walk(value for each in images for value in each.values)
        knowns.note_loops(self.expressions)
        loops = (each for each in self.expressions if each.op == "loop")
        self.needs_real_pixels = any(each.args[1] is not build.TRUE for each in loops)
        """Whether a loop might never end on made-up pixels, even where its value is discarded."""
        self.result = Frame(tuple(outputs), knowns.shapes(outputs[0]))
        sources = {each.attr.image for each in self.expressions if is_gather(each)}
        self.sources = {i: Frame((i,), knowns.shapes(i)) for i in reversed(images) if i in sources}
        for frame in self:
            self._fill(frame)

    def __iter__(self) -> Iterator[Frame]:
        return iter([self.result, *self.sources.values()])

    def broadcast_axes(self, frame: Frame, image: Image) -> frozenset[int]:
        return frozenset(axis for axis in frame.axes if self.knowns.shapes(image)[axis] == 1)

    def _fill(self, frame: Frame) -> None:
        def reads_of(image: Image) -> list[Expr]:
            return [each for each in self._nodes[image] if each.op == "read"]

        frame.images = in_post_order(frame.roots, lambda i: [e.attr.image for e in reads_of(i)])
        for axis in set(AXES) & set(frame.axes):
            distances, wraps = dict.fromkeys(frame.images, 0), False
            for image in frame.images:
                for read in reads_of(image):
                    step = magnitude(read.args[axis].bounds)
                    distances[image] = max(distances[image], step + distances[read.attr.image])
                    wraps |= bool(step) and read.attr.border.along(axis) == "wrap"
            frame.reaches[axis] = Reach(max(distances.values()), wraps)
        for image in frame.images:
            broadcast = self.broadcast_axes(frame, image)
            for expr, conditions in self._gathers_in(image).items():
                source = self.sources[expr.attr.image]
                indices = tuple(self._index(expr, axis, frame) for axis in source.axes)
                frame.gathers[Gather(source, indices, broadcast, conditions)] = None

    def _index(self, gather: Expr, axis: int, reader: Frame) -> Index:
        own = position_on(axis, reader.shape[axis])
        position = positions_of(gather).get(axis, own if axis >= BATCH else build.const(0))
        if (position, axis) in self._promises:
            return Index(axis, own, mode_of(gather, axis), self._promises[position, axis])
        return Index(axis, position, mode_of(gather, axis))

    def _gathers_in(self, stage: Image) -> dict[Expr, Conditions]:
        """Each gather with the conditions that all its uses stand under, as in a concatenation."""
        gathers = [*filter(is_gather, self._nodes[stage])]
        if self.needs_real_pixels or not gathers:
            return dict.fromkeys(gathers, frozenset())
        needed: dict[Expr, Conditions] = dict.fromkeys(stage.values, frozenset())
        for expr in reversed(self._nodes[stage]):
            for at, arg in enumerate(expr.args):
                under = needed[expr] | self._conditions_of(expr, at)
                needed[arg] = needed.get(arg, under) & under
        return {each: needed[each] for each in gathers}

    def _conditions_of(self, expr: Expr, at: int) -> Conditions:
        """The known conditions under which `expr` uses its operand `at`."""
        if expr.op == "select" and at:
            condition, outcome = expr.args[0], at == 1
        elif expr.op == "loop" and at >= len(expr.args) - len(expr.attr.carried):
            condition, outcome = build.lt(0, expr.args[0]), True
        else:
            return frozenset()
        axes = self.knowns.axes_of(condition)
        return frozenset([] if axes is None or len(axes) > 1 else [(condition, outcome)])

    def unbounded(self) -> dict[tuple[Frame, int], set[tuple[Image, Index]]]:
        """The axes that a chunk may need all of, each with the reads by pixel that cause it."""
        causes: dict[tuple[Frame, int], set[tuple[Image, Index]]] = {}
        for frame in self:
            for gather in frame.gathers:
                for index in gather.indices:
                    axes = self.knowns.axes_of(index.position)
                    found = {(gather.source.roots[0], index)} if axes is None else set()
                    for axis in (axes or frozenset()) - gather.broadcast:
                        found |= causes.get((frame, axis), set())
                    if found:
                        causes.setdefault((gather.source, index.axis), set()).update(found)
        return causes
