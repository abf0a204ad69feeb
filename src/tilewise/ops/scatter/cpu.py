"""A scatter on the CPU. Bins and values are computed as vectors, and combined one by one.

A task has bins of its own: those of its tiles or samples, or else a copy of them all. So it needs
no atomics, but for a union.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Break, Buffer, Store
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.cpu.shuffles import shuffle
from tilewise.lower.pointwise import CpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.scatter import union_find
from tilewise.ops.scatter.common import Field, any_lane, repeating
from tilewise.ops.scatter.schedule import PIECE, CpuScatter
from tilewise.schedule.schedules import Block


class Bands(NamedTuple):
    """The parameters that say which pixels a task takes. See `schedule.CpuShares`."""

    layers: Expr
    rows: Expr
    all_layers: Expr
    parts: Expr
    pitch: Expr
    """From one copy of the bins to the next."""

    @classmethod
    def of(cls, signature: Signature, schedule: CpuScatter) -> "Bands":
        counts = signature.counts("band_layers", "band_rows", "layers", "parts")
        return cls._make([*counts, build.variable("pitch", schedule.address)])


def lower(
    signature: Signature, fields: Sequence[Field], schedule: CpuScatter, bands: Bands
) -> KernelBody:
    builder, lanes, index = Builder(), schedule.lanes, signature.index
    part, down, deep = task_position(index)
    copy = build.mul(build.cast(part, schedule.address), schedule.ways)
    copies = (build.mul(build.add(copy, way), bands.pitch) for way in range(schedule.ways))
    combiner = _Combiner(builder, fields, schedule, [builder.let("copy", each) for each in copies])
    first = builder.let("first_layer", build.mul(deep, bands.layers))
    layers = build.minimum(bands.layers, build.sub(bands.all_layers, first))
    top = builder.let("top", build.mul(down, bands.rows))
    rows = builder.let("rows", build.minimum(bands.rows, build.sub(signature.height, top)))
    pieces = builder.let("pieces", build.quot(build.add(signature.row_length, PIECE - 1), PIECE))
    count = builder.let("count", build.mul(build.mul(layers, rows), pieces))
    share = builder.let("share", build.add(build.quot(build.sub(count, 1), bands.parts), 1))
    begin = builder.let("begin", build.mul(part, share))
    with builder.loop("item", begin, build.minimum(build.add(begin, share), count)) as item:
        line = builder.let("line", build.quot(item, pieces))
        layer = enter_layer(builder, signature, build.add(first, build.quot(line, rows)))
        y = builder.let("y", build.add(top, build.rem(line, rows)))
        left = builder.let("left", build.mul(build.rem(item, pieces), PIECE))
        right = build.minimum(build.add(left, PIECE), signature.row_length)
        x = builder.mutable("x", left)
        block = CpuSinglePhase(signature.group, signature, layer, y, x, Block(1, 1), lanes)
        stop = build.minimum(build.sub(signature.row_length, block.reach.right + lanes - 1), right)
        right, stop = builder.let("right", right), builder.let("stop", stop)
        with builder.forever():  # the interior has a loop of its own, which tests nothing
            with builder.when(block.is_inside), builder.forever():
                with builder.when(build.le(stop, x)):
                    builder.add(Break())
                combiner.take(block.known_inside())
                builder.add(Assign(x, build.add(x, lanes)))
            with builder.when(build.le(right, x)):
                builder.add(Break())
            combiner.take(block)
            builder.add(Assign(x, build.add(x, lanes)))
    return KernelBody(builder.body, tuple(combiner.spilled.values()))


def _across_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    while half := vector.lanes // 4 * 2:
        vector = combine(shuffle([vector], range(half)), shuffle([vector], range(half, 2 * half)))
    return combine(kernel.lane(vector, 0), kernel.lane(vector, 1))


def _in_memory(vector: Expr) -> Expr | None:
    """The plain load that `vector` only converts, if there is one. Its lanes need no spilling."""
    loaded = vector.args[0] if vector.op == "cast" else vector
    is_plain = loaded.op == "load" and len(loaded.args) == 1 == loaded.args[0].lanes
    return loaded if is_plain and loaded.lanes == vector.lanes else None


class _Combiner:
    def __init__(
        self,
        builder: Builder,
        fields: Sequence[Field],
        schedule: CpuScatter,
        starts: Sequence[Expr],
    ) -> None:
        """`starts` are those of the task's copies of the bins."""
        self.builder, self.fields, self.schedule, self.starts = builder, fields, schedule, starts
        self.spilled: dict[object, Buffer] = {}

    def take(self, block: CpuSinglePhase) -> None:
        builder, needed = self.builder, block.is_needed((0, 0))
        vectors = [vector for (vector,) in block.values()]
        if len(block.group.outputs) == 1 + len(self.fields):
            self._take(block, vectors, needed)
            return
        counts = builder.let("counts", build.select(needed, vectors.pop(), 0))
        with repeating(builder, block.group, _across_lanes(build.maximum, counts)) as number:
            self._take(block, vectors, build.lt(number, counts))

    def _take(self, block: CpuSinglePhase, vectors: Sequence[Expr], needed: Expr) -> None:
        builder, planes, stated = self.builder, block.group.outputs[0].planes, block.phase.values
        for plane in range(planes):
            numbers = self._held("bins", build.select(needed, vectors[plane], -1))
            values = vectors[planes + plane :: planes]
            if needed is build.TRUE and stated[plane].bounds[0] >= 0 and not self.schedule.is_union:
                self._combine(numbers, kernel.lane(numbers, 0), values, build.TRUE, True)
                continue
            are_kept = builder.let("are_kept", build.le(0, numbers))
            with builder.when(any_lane(are_kept)):
                if self.schedule.is_union:
                    self._join(numbers, values[0])
                else:
                    last = builder.let("last", _across_lanes(build.maximum, numbers))
                    self._combine(numbers, last, values, are_kept, block.inside)

    def _held(self, name: str, vector: Expr) -> Expr:
        return vector if _in_memory(vector) else self.builder.let(name, vector)

    def _spill(self, *vectors: Expr) -> list[Callable[[Expr], Expr]]:
        """Stores vectors, and returns what reads a lane of each."""

        def reader(number: int, vector: Expr) -> Callable[[Expr], Expr]:
            if vector.op == "splat":
                return lambda lane: vector.args[0]
            if loaded := _in_memory(vector):
                buffer, (start,) = loaded.attr, loaded.args
                return lambda lane: build.cast(
                    kernel.load(buffer, build.add(start, build.cast(lane, start.dtype))),
                    vector.dtype,
                )
            new = Buffer("lanes", vector.dtype, "threadgroup", vector.lanes, True)
            buffer = self.spilled.setdefault((number, vector.dtype), new)
            self.builder.add(Store(buffer, build.const(0), vector))
            return lambda lane: kernel.load(buffer, lane)

        return [reader(*each) for each in enumerate(vectors)]

    def _join(self, numbers: Expr, partners: Expr) -> None:
        builder = self.builder
        number_at, partner_at = self._spill(numbers, partners)
        queue = self.spilled.setdefault(
            "queue", Buffer("queue", I32, "threadgroup", numbers.lanes, True)
        )
        length = build.const(0)
        for lane in map(build.const, range(numbers.lanes)):  # without branches, which would miss
            builder.add(Store(queue, length, lane))
            is_kept = build.cast(build.le(0, number_at(lane)), I32)
            length = builder.let("length", build.add(length, is_kept))
        with builder.loop("queued", 0, length) as queued:
            lane = builder.let("lane", kernel.load(queue, queued))
            number = builder.let("node", number_at(lane))
            union_find.join(builder, self.fields[0].buffer, number, partner_at(lane))

    def _combine(
        self, numbers: Expr, one: Expr, values: Sequence[Expr], are_kept: Expr, unrolled: bool
    ) -> None:
        """A lane that is not kept gives nothing to `one`, a kept lane's bin, so none branches."""
        builder, lanes = self.builder, numbers.lanes
        numbers = self._held("bins", build.select(are_kept, numbers, one))
        terms = []
        for (accumulator, _), value in zip(self.fields, values, strict=True):
            if value.op == "splat":
                term = build.spread(build.cast(value.args[0], accumulator.dtype), lanes)
            else:
                term = builder.let("terms", build.cast(value, accumulator.dtype))
            terms.append(build.select(are_kept, term, accumulator.identity))
        readers = self._spill(numbers, *terms)
        with builder.when(any_lane(build.ne(numbers, one))) as otherwise:
            if unrolled:
                for each in range(lanes):
                    self._update(*(read(build.const(each, I32)) for read in readers), way=each)
            else:
                with builder.loop("lane", 0, lanes) as lane:
                    self._update(*(read(lane) for read in readers))
        with builder.inside(otherwise):
            combines = (each.accumulator.combine for each in self.fields)
            self._update(one, *map(_across_lanes, combines, terms))

    def _update(self, number: Expr, *values: Expr, way: int = 0) -> None:
        number = self.builder.let("bin", number)
        start = self.starts[way % len(self.starts)]
        at = build.add(start, build.cast(number, start.dtype))
        for (accumulator, buffer), value in zip(self.fields, values, strict=True):
            self.builder.add(Store(buffer, at, accumulator.combine(kernel.load(buffer, at), value)))
