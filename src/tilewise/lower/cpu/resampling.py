"""Lowers a resampling kernel for the CPU.

A task walks down a strip of a column of tiles, a few rows at a time. Each phase takes its rows from
left to right: in vectors where its strided reads need no border, and singly at the two ends. What
depends only on the column, such as a filter's weights, is computed once for the whole strip.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from tilewise.dtypes import BOOL, I64
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import COLUMN
from tilewise.ir.index_maps import instance_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Buffer, Prefetch, Statement, Store
from tilewise.ir.traverse import walk
from tilewise.lower.blocks import Planes, enter_layer
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.cpu.resampling_loads import WORD, VectorBlock
from tilewise.lower.cpu.shuffles import interleave
from tilewise.lower.cpu.stencil import STRIP_ROWS
from tilewise.lower.resampling import (
    MappedBlock,
    Tile,
    before_test,
    depending_on,
    hoisted,
    in_variables,
)
from tilewise.lower.signature import Signature, stored_type
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.interior import SCALE, WIDTH, Reads
from tilewise.schedule.resampling import (
    WIDEST_CPU_TILE,
    ResamplingSchedule,
    Window,
    period_of,
    strided,
)
from tilewise.targets.limits import CACHE_LINE, CpuLimits

_PERMUTED_LANES = 16
_BLOCKS_AHEAD = 6


def lower(
    group: Group, schedule: ResamplingSchedule, signature: Signature, limits: CpuLimits
) -> KernelBody:
    builder, (rows, columns), index = Builder(), schedule.tile, signature.index
    across, down, layer = task_position(index)
    pitch = (
        columns + (schedule.window.vectors + 1) * schedule.threads
    )  # a window may overrun its row
    tile = Tile(builder, signature, enter_layer(builder, signature, layer), across, rows, pitch)
    if tile.buffers:
        tile.find_footprint(1)
    walks = [_RowWalk(tile, phase, schedule, limits) for phase in group.phases]
    strip = build.cast(STRIP_ROWS, index)
    top = builder.let("top", build.mul(down, strip))
    step: list[Statement] = []
    y = build.variable("y", index, bounds=(0, signature.height.bounds[1]))
    for each in walks:
        each.emit(y, step)
    with builder.loop(
        "first", top, build.minimum(build.add(top, strip), signature.height), rows
    ) as first:
        builder.add(kernel.Let(y, build.minimum(first, build.sub(signature.height, rows))))
        builder.body += step
    scratch = (*tile.buffers.values(), *(buffer for each in walks for buffer in each.scratch))
    return KernelBody(builder.body, scratch)


class _RowWalk:
    """The code that takes one phase along a step's rows."""

    def __init__(
        self, tile: Tile, phase: Phase, schedule: ResamplingSchedule, limits: CpuLimits
    ) -> None:
        self.tile, self.phase, self.schedule = tile, phase, schedule
        self.is_last = phase is tile.group.phases[-1]
        self.lanes, self.scratch = schedule.threads, list[Buffer]()
        self.can_permute = bool(limits.narrowest_permuted) and self.lanes == _PERMUTED_LANES
        builder, interleave_ = tile.builder, tile.signature.variant.interleave
        has_interior = schedule.has_interior or not self.is_last
        self.reads = strided(phase, has_interior, interleave_)
        self.period = period = period_of(self.reads, interleave_)
        self.width = math.lcm(self.lanes, period)
        self.start, self.stop = (tile.left, tile.right) if self.is_last else (tile.origin, tile.end)
        low, high = self.start, self.stop
        if has_interior and (ends := Reads(phase).interior(COLUMN).ends):
            first, last = map(tile.value_of, ends)
            low = build.maximum(low, build.mul(first, interleave_))
            high = build.minimum(high, build.mul(build.add(last, 1), interleave_))
        # In periods, where the first and the last vector block start.
        self.first = builder.let("first", build.floor_divmod(build.add(low, period - 1), period)[0])
        self.last = builder.let("last", build.floor_divmod(build.sub(high, self.width), period)[0])
        stride = self.width // period
        blocks = build.add(
            build.quot(build.add(build.sub(self.last, self.first), stride - 1), stride), 1
        )
        too_short = [build.lt(self.last, self.first)]
        for read in self.reads.phase.reads:
            array = tile.signature.arrays.get(read.attr.image)
            if array and array.pattern.step and len(read.args) <= SCALE:
                size = interleave_ * array.pattern.step * array.buffer.dtype.size
                too_short.append(build.lt(tile.value_of(read.args[WIDTH]), ceiling(WORD, size)))
        self.blocks = builder.let("blocks", build.select(build.any_of(too_short), 0, blocks))

    def _place_of(self, block: Expr) -> Expr:
        return build.minimum(
            build.add(self.first, build.mul(block, self.width // self.period)), self.last
        )

    def emit(self, y: Expr, step: list[Statement]) -> None:
        """Appends the code of one step to `step`, and to the task's start what that loads."""
        builder, index = self.tile.builder, self.tile.signature.index
        bounds = (0, index.limits[1] // 2 // self.period) if self.is_last else None
        count, block = build.variable("place", index, bounds=bounds), build.variable("block", index)
        rows = self.schedule.tile.rows
        positions = [(r, c) for r in range(rows) for c in range(0, self.width, self.lanes)]
        speculation = self.reads.speculated()
        quick = VectorBlock(
            self.tile, speculation.reads.phase, self.schedule, y, count, self.period
        )
        quick.runs = speculation.runs
        quick.window = self.schedule.window if self.can_permute else Window()
        quick.permutes = self.can_permute and not self.reads.gathers
        *values, holds = quick.values(
            positions, [*speculation.reads.phase.values, speculation.holds]
        )
        test = _in_all_lanes(build.all_of([*dict.fromkeys([*holds, *quick.fits])]))
        ahead = [*quick.ahead, *self._next_stores(quick)]
        planes = self._once_a_strip([[test], [at for _, at in ahead], *values], count, block, y)
        with builder.inside(step):
            varying = depending_on(planes, lambda e: e in (count, block) or self._is_of_pixels(e))
            (test,), lines, *values = hoisted(
                planes, lambda e: e not in varying, lambda v: in_variables(builder, v)
            )
            with builder.loop("n", 0, self.blocks) as number:
                builder.add(kernel.Let(block, number), kernel.Let(count, self._place_of(number)))
                builder.add(*(Prefetch(e[0], at) for e, at in zip(ahead, lines, strict=True)))
                test, values = before_test(builder, test, values)
                with builder.when(test) as otherwise:
                    builder.add(*self._next_gathers(values))
                    builder.add(*self._stores(quick, values, positions))
                if test is not build.TRUE:
                    with builder.inside(otherwise):
                        self._with_borders(y, count, positions)
            self._ends(y)

    def _with_borders(self, y: Expr, count: Expr, positions: Sequence[tuple[int, int]]) -> None:
        """Computes a vector block that may read anywhere. Gathers are slow, even under a mask."""
        builder, phase = self.tile.builder, self.reads.phase
        block = VectorBlock(self.tile, phase, self.schedule, y, count, self.period)
        outside, is_outside = self.reads.without_gathers()
        *values, holds = block.values(positions, [*phase.values, *outside.phase.values, is_outside])
        test, values = before_test(builder, _in_all_lanes(build.all_of(holds)), values)
        with builder.when(build.invert(test)) as otherwise:
            builder.add(*self._stores(block, values[: len(phase.values)], positions))
        if test is not build.FALSE:
            with builder.inside(otherwise):
                builder.add(*self._stores(block, values[len(phase.values) :], positions))

    def _next_stores(self, at: VectorBlock) -> Iterator[tuple[Buffer, Expr]]:
        """The cache lines of the outputs that lie one step below a block."""
        tile, rows = self.tile, self.schedule.tile.rows
        for image in tile.group.destinations if self.is_last else ():
            array = tile.signature.arrays[image]
            step = array.pattern.step or 0
            lines = range(0, self.width * step, CACHE_LINE // image.dtype.size)
            for channel, row, line in itertools.product(
                range(image.planes // max(step, 1)), range(rows), lines
            ):
                start = at.plane_start(image, channel, tile.layer.depth)
                zero = build.const(0, at.x.dtype)
                yield (
                    array.buffer,
                    build.add(array.index(start, zero, at.row_at(rows + row), at.x), line),
                )

    def _next_gathers(self, values: Planes) -> Iterator[Prefetch]:
        """Where the last row's gathers will be some blocks on, if they keep their direction."""
        if not self.reads.gathers:
            return
        nodes = walk(plane[-1] for plane in values)
        gathers = [
            e for e in nodes if self._is_of_pixels(e) and e.args[0].lanes > 1 and not e.scopes
        ]
        for each in dict.fromkeys(gathers[:1] + gathers[-1:]):
            lanes = dict.fromkeys(third * (each.lanes - 1) // 3 for third in range(4))
            places = [build.cast(kernel.lane(each.args[0], lane), I64) for lane in lanes]
            way = build.mul(build.sub(places[-1], places[0]), _BLOCKS_AHEAD)
            yield from (Prefetch(each.attr, build.add(at, way)) for at in places)

    def _is_of_pixels(self, expr: Expr) -> bool:
        return expr.op == "load" and expr.attr not in self.tile.signature.tables.values()

    def _once_a_strip(self, planes: Planes, count: Expr, block: Expr, y: Expr) -> Planes:
        """Replaces the costly values that are the same down a column by loads."""
        builder = self.tile.builder
        by_row = depending_on(planes, lambda e: e is y or self._is_of_pixels(e))
        by_column = depending_on(planes, lambda e: e is count)
        costly = depending_on(
            planes,
            lambda e: (
                e in by_column
                and e.op in ("load", "quot", "rem", "lane", "result", "div", "fma", "saturate")
            ),
        )
        most_blocks = ceiling(self._widest, self.width) + 1

        def is_early(expr: Expr) -> bool:
            is_mask = expr.dtype is BOOL and expr.lanes > 1
            is_shift = expr.op == "add" and expr.args[1].op == "const" and expr.dtype.is_integer
            return expr in costly and expr not in by_row and not (is_mask or is_shift)

        def hold(values: list[Expr]) -> list[Expr]:
            if not values:
                return []
            buffers = [
                Buffer("column", stored_type(e.dtype), "threadgroup", most_blocks * e.lanes)
                for e in values
            ]
            self.scratch += buffers
            with builder.loop("n", 0, self.blocks) as number:
                place = builder.let("place", self._place_of(number))
                found = _substituted(values, {count: place})
                pairs = zip(buffers, found, strict=True)
                builder.add(
                    *(
                        Store(b, build.mul(number, v.lanes), build.cast(v, b.dtype))
                        for b, v in pairs
                    )
                )
            pairs = zip(buffers, values, strict=True)
            return [
                build.cast(kernel.load(b, build.mul(block, v.lanes), v.lanes), v.dtype)
                for b, v in pairs
            ]

        return hoisted(planes, is_early, hold)

    @property
    def _widest(self) -> int:
        """The most elements in a row of this phase's tile."""
        is_staged_for = self.is_last and self.tile.buffers
        return WIDEST_CPU_TILE if is_staged_for else self.schedule.tile.columns

    def _ends(self, y: Expr) -> None:
        """Computes, one at a time, the elements before and after the vector blocks."""
        builder = self.tile.builder
        has_none = build.eq(self.blocks, 0)
        low = builder.let(
            "low", build.select(has_none, self.stop, build.mul(self.first, self.period))
        )
        high = build.select(
            has_none, self.stop, build.add(build.mul(self.last, self.period), self.width)
        )
        skipped = builder.let("skipped", build.sub(high, low))
        with builder.loop("at", self.start, build.sub(self.stop, skipped)) as at:
            x = builder.let("x", build.select(build.lt(at, low), at, build.add(at, skipped)))
            with builder.loop("row", build.const(0, x.dtype), self.schedule.tile.rows) as row:
                single = MappedBlock(
                    self.tile, self.phase, builder.let("y", build.add(y, row)), x, row
                )
                builder.add(*self._stores(single, single.evaluate([(0, 0)]), [(0, 0)]))

    def _stores(
        self, at: MappedBlock, values: Planes, positions: Sequence[tuple[int, int]]
    ) -> list[Store]:
        tile, lanes, remaining = self.tile, at.lanes, iter(values)
        stores = []
        for image in tile.group.destinations if self.is_last else self.phase.images:
            array = tile.signature.arrays.get(image)
            buffer = array.buffer if array else tile.buffers[image]
            planes = [
                [build.spread(build.cast(v, buffer.dtype), lanes) for v in next(remaining)]
                for _ in range(image.planes)
            ]
            for (row, column), pixel in zip(positions, zip(*planes, strict=True), strict=True):
                x = build.add(at.x, column)
                if array is None:
                    start = build.mul(build.add(at.row, row), tile.pitch)
                    stores.append(
                        Store(buffer, build.add(start, build.sub(x, tile.origin)), pixel[0])
                    )
                    continue
                step = array.pattern.step if lanes > 1 else 1
                x = x if step else at.element_at(column)
                for channel, together in enumerate([pixel] if (step or 1) > 1 else zip(pixel)):
                    start = at.plane_start(image, channel, tile.layer.depth)
                    start = build.add(start, build.mul(at.row_at(row), array.row))
                    start = build.add(start, build.mul(x, array.column))
                    runs = enumerate(interleave(together))
                    stores += [Store(buffer, build.add(start, n * lanes), run) for n, run in runs]
        return stores


def _in_all_lanes(condition: Expr) -> Expr:
    if condition.lanes == 1:
        return condition
    return build.invert(node("any", BOOL, (build.invert(condition),), lanes=1))


def _substituted(values: Sequence[Expr], became: dict[Expr, Expr]) -> list[Expr]:
    return [*instance_of(values, lambda expr: expr, became)]
