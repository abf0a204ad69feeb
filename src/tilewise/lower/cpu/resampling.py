"""Lowers a resampling kernel for the CPU.

A task walks down a strip of a column of tiles, a few rows at a time. Each phase takes its rows from
left to right: in vectors where its strided reads need no border, and singly at the two ends. What
depends only on the column, such as a filter's weights, is computed once for the whole strip.
"""

import math
from collections.abc import Sequence

from tilewise.dtypes import BOOL, I32, U32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import COLUMN
from tilewise.ir.index_maps import instance_of
from tilewise.ir.int_math import ceiling, power_below
from tilewise.ir.kernel import Buffer, Statement, Store
from tilewise.lower.blocks import Planes, enter_layer
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.cpu.shuffles import interleave, ramp, shuffle
from tilewise.lower.cpu.stencil import STRIP_ROWS
from tilewise.lower.resampling import (
    MappedBlock,
    Row,
    Tile,
    before_test,
    depending_on,
    hoisted,
    in_variables,
)
from tilewise.lower.signature import Signature, stored_type
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.interior import Reads
from tilewise.schedule.resampling import WIDEST_CPU_TILE, ResamplingSchedule, period_of, strided
from tilewise.targets.limits import CpuLimits

_ARRAY_WINDOW = 4
"""From how many vectors of an array's row a permutation may pick."""
_WIDEST_STEP = 16
_PERMUTED_LANES = 16


def lower(
    group: Group, schedule: ResamplingSchedule, signature: Signature, limits: CpuLimits
) -> KernelBody:
    builder, (rows, columns), index = Builder(), schedule.tile, signature.index
    across, down, layer = task_position(index)
    pitch = columns + (schedule.window + 1) * schedule.threads  # a window may overrun its row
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


class _VectorBlock(MappedBlock):
    window = 0
    """If not 0, looked-up columns of the tile are picked from so many vectors."""
    permutes = False
    """Whether those of arrays are picked too, on the conditions that `fits` collects."""

    def __init__(self, walk_: "_RowWalk", phase: Phase, y: Expr, count: Expr) -> None:
        x = build.mul(count, walk_.period)
        super().__init__(walk_.tile, phase, y, x, build.const(0, x.dtype))
        self.lanes, self.fits = walk_.lanes, list[Expr]()
        self.periods = (count, walk_.period) if walk_.period % self.interleave == 0 else None

    def element_at(self, offset: Expr | int) -> Expr:
        return build.add(super().element_at(offset), ramp(self.lanes, self.signature.index))

    def load_picks(self, row: Row, base: Expr, picks: Sequence[int]) -> Expr:
        lanes = self.lanes
        if row.step.op != "const" or abs(row.step.attr) > _WIDEST_STEP:
            offsets = kernel.vector(*(build.const(each, base.dtype) for each in picks))
            return self.load(row, build.add(base, offsets))
        step, start = row.step.attr, build.add(row.start, build.mul(base, row.step))
        elements = [each * step + row.channel for each in picks]
        # Whole pixels are loaded, so that channels share them, but nothing outside those read.
        planes = row.array.pattern.step or 1 if row.array else 1
        low, high = min(elements) - row.channel, max(elements) - row.channel + planes
        length = min(lanes, power_below(high - low))
        firsts = [min(each - (each - low) % length, high - length) for each in elements]
        used = sorted(set(firsts))
        runs = [kernel.load(row.buffer, build.add(start, each), length) for each in used]
        chosen = [
            used.index(first) * length + e - first
            for e, first in zip(elements, firsts, strict=True)
        ]
        if length == 1:
            runs, chosen = [build.spread(each, 2) for each in runs], [2 * each for each in chosen]
        return runs[0] if chosen == [*range(length)] and length == lanes else shuffle(runs, chosen)

    def load_looked_up(self, row: Row, pixel: Expr, channel: Expr) -> Expr:
        step = row.step.attr if row.step.op == "const" else 0
        count = (
            self.window if row.array is None else _ARRAY_WINDOW * self.permutes * (0 < step <= 4)
        )
        is_one_row = row.start.lanes == 1 and pixel.lanes > 1 and not (row.array and pixel.scopes)
        if not (count and is_one_row and row.buffer.dtype.size <= 4):
            return super().load_looked_up(row, pixel, channel)
        # Taps that are a constant apart share their permutation.
        varying, constant = build.split_constant(pixel)
        assert varying is not None
        ends = kernel.lane(varying, 0), kernel.lane(varying, self.lanes - 1)
        lowest = build.minimum(*ends)
        picks = build.cast(build.mul(build.add(build.sub(varying, lowest), channel), step), I32)
        picks = build.add(picks, row.channel)
        start = build.add(row.start, build.mul(build.add(lowest, constant), step))
        length = None
        if row.array:  # positions may not be in order, and nothing past the last may be touched
            pixels = build.add(build.sub(build.maximum(*ends), lowest), self.interleave)
            length = build.add(build.mul(build.sub(pixels, 1), step), row.array.pattern.step or 1)
            length = build.cast(build.minimum(length, count * self.lanes), I32)
            self.fits.append(build.within(build.sub(varying, lowest), 0, pixels))
            self.fits.append(build.lt(build.mul(pixels, step), count * self.lanes + 1))
        return self._permuted(row.buffer, start, picks, count, length)

    def _permuted(
        self, buffer: Buffer, start: Expr, picks: Expr, count: int, length: Expr | None
    ) -> Expr:
        lanes, dtype = self.lanes, buffer.dtype
        words = []
        for first in range(0, count * lanes, lanes):
            mask = length and build.lt(build.add(ramp(lanes), first), length)
            run = kernel.load(buffer, build.add(start, first), lanes, mask=mask)
            words.append(build.cast(build.bitcast(run, dtype.unsigned), U32))
        picked = None
        for pair in range(0, count, 2):
            own = node("permute", U32, (words[pair], words[pair + 1], build.bitcast(picks, U32)))
            picked = build.select(build.lt(picks, pair * lanes), picked, own) if picked else own
        assert picked is not None
        return build.bitcast(build.cast(picked, dtype.unsigned), dtype)

    def load_from_run(self, row: Row, first: Expr, offset: int, count: int) -> Expr:
        dtype = row.buffer.dtype
        word, slot = divmod(offset, 4 // dtype.size)
        loaded = kernel.load(row.buffer, build.add(first, word * 4 // dtype.size), dtype=U32)
        return build.bitcast(
            build.cast(build.shr(loaded, slot * dtype.bits), dtype.unsigned), dtype
        )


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
        self.blocks = builder.let(
            "blocks", build.select(build.lt(self.last, self.first), 0, blocks)
        )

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
        quick = _VectorBlock(self, speculation.reads.phase, y, count)
        quick.runs, quick.window = speculation.runs, self.schedule.window * self.can_permute
        quick.permutes = self.can_permute and not self.reads.gathers
        *values, holds = quick.values(
            positions, [*speculation.reads.phase.values, speculation.holds]
        )
        test = _in_all_lanes(build.all_of([*dict.fromkeys([*holds, *quick.fits])]))
        planes = self._once_a_strip([[test], *values], count, block, y)
        with builder.inside(step):
            varying = depending_on(planes, lambda e: e in (count, block) or self._is_of_pixels(e))
            (test,), *values = hoisted(
                planes, lambda e: e not in varying, lambda v: in_variables(builder, v)
            )
            with builder.loop("n", 0, self.blocks) as number:
                builder.add(kernel.Let(block, number), kernel.Let(count, self._place_of(number)))
                test, values = before_test(builder, test, values)
                with builder.when(test) as otherwise:
                    builder.add(*self._stores(quick, values, positions))
                if test is not build.TRUE:
                    with builder.inside(otherwise):
                        careful = _VectorBlock(self, self.reads.phase, y, count)
                        builder.add(*self._stores(careful, careful.evaluate(positions), positions))
            self._ends(y)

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
