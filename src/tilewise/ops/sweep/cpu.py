"""Sweeps and backtracking on the CPU.

A task takes one tile of one band, row by row, between two line buffers. Vectors cover the columns
whose reads stay inside the image, and the few at its edges are computed one at a time. Backtracking
is serial.
"""

import copy
from collections.abc import Iterator, Sequence

from tilewise.dtypes import DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import ROW, Access, Image, Mode
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Assign, Buffer, Prefetch, Store
from tilewise.lower.blocks import Planes
from tilewise.lower.borders import map_border, map_if_outside
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.pointwise import CpuSinglePhase, GpuSinglePhase, SinglePhaseBlock
from tilewise.lower.signature import Signature
from tilewise.ops.sweep.common import Backtracker, Band, Recurrence, let_planes
from tilewise.ops.sweep.schedule import CPU_SPAN
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block

_ROWS_AHEAD = 2
_Rows = dict[tuple[Expr, Mode], Expr]
"""For an offset and a border, the row that it leads to."""


class _Vector(CpuSinglePhase):
    """A vector whose columns are inside the image, though the rows that it reads need not be."""

    rows: _Rows

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        if row.bounds == (0, 0):
            return super().read(access, dtype, depth, row, element)
        y, height, mode = self.row_at(row), self.signature.height, self.mode_of(access, ROW)
        there = copy.copy(self)
        there.y = self.rows.get((row, mode)) or map_border(y, height, mode)
        value = there.read(access, dtype, depth, build.const(0), element)
        return self.padded(access, value, {ROW: build.within(y, 0, height)})


def lower(recurrence: Recurrence, signature: Signature, lanes: int) -> KernelBody:
    return _Lowering(recurrence, signature, lanes).kernel()


class _Lowering:
    def __init__(self, recurrence: Recurrence, signature: Signature, lanes: int) -> None:
        self.recurrence, self.signature, self.lanes = recurrence, signature, lanes
        self.interleave = signature.variant.interleave
        self.reach = recurrence.reach.in_elements(self.interleave)
        self.builder = builder = Builder()
        tile, _, layer = task_position(signature.index)
        self.band = Band(builder, signature, recurrence.reverse, tile, layer)
        self.reads, self.writes = self.band.edge_rows(builder)
        self.pad = round_up(max(self.reach), 64)
        # Not a multiple of 4 KiB, or loads from one line would wait for stores to the other.
        self.pitch = CPU_SPAN + 2 * self.pad + 512
        self.lines = [
            Buffer("lines", edge.dtype, "threadgroup", 2 * self.pitch)
            for edge in recurrence.edges
            for _ in range(edge.planes)
        ]

    def kernel(self) -> KernelBody:
        builder, band, recurrence = self.builder, self.band, self.recurrence
        self._fill_outside()
        start, stop = self._columns(band.rows)
        with builder.when(band.is_first) as otherwise:
            self._begin(recurrence.firsts, band.row(0), start, stop)
        with builder.inside(otherwise):
            self._begin(recurrence.handed_on, self.reads, start, stop)
        if self.lanes == 1:
            self._down_each_column()
        else:
            with builder.loop("row", 0, band.rows) as row:
                self._advance(row)
        line = self._line(band.rows)
        storing = recurrence.storing(recurrence.edges)
        for block in self._blocks(storing, self.writes, band.left, band.right):
            index = build.add(line, block.x)
            builder.add(*block.stores([[kernel.load(e, index, block.lanes)] for e in self.lines]))
        return KernelBody(builder.body, tuple(self.lines))

    def _line(self, row: Expr | int) -> Expr:
        """Where column 0 would lie in the line that the band's `row` reads."""
        half = build.mul(build.bit_and(build.as_expr(row, self.signature.index), 1), self.pitch)
        return self.builder.let("line", build.sub(build.add(half, self.pad), self.band.origin))

    def _columns(self, rows_after: Expr) -> tuple[Expr, Expr]:
        """Returns the columns of the tile and its shrinking halo, with `rows_after` rows to go."""
        start = build.sub(self.band.left, build.mul(rows_after, self.reach.left))
        stop = build.add(self.band.right, build.mul(rows_after, self.reach.right))
        return (
            self.builder.let("start", build.maximum(start, 0)),
            self.builder.let("stop", build.minimum(stop, self.signature.row_length)),
        )

    def _blocks(self, group: Group, y: Expr, start: Expr, stop: Expr) -> Iterator[SinglePhaseBlock]:
        """Yields a vector and then a single element, each inside the loop that moves it."""
        builder, lanes, y = self.builder, self.lanes, self.builder.let("y", y)
        halo, length = group.phases[0].halo.in_elements(self.interleave), self.signature.row_length
        begin = builder.let("begin", build.maximum(start, halo.left))
        end = builder.let("end", build.minimum(stop, build.sub(length, halo.right)))
        fits_a_vector = build.FALSE
        if lanes > 1:
            fits_a_vector = builder.let("has_room", build.le(build.add(begin, lanes), end))
            with builder.when(fits_a_vector):
                yield from self._vectors(group, y, begin, end)
        before = builder.let("before", build.select(fits_a_vector, begin, stop))
        skipped = builder.let("skipped", build.select(fits_a_vector, build.sub(end, begin), 0))
        with builder.loop("x", start, build.sub(stop, skipped)) as x:
            x = builder.let("x", build.select(build.lt(x, before), x, build.add(x, skipped)))
            yield self._single(group, y, x)

    def _vectors(self, group: Group, y: Expr, begin: Expr, end: Expr) -> Iterator[SinglePhaseBlock]:
        builder, signature, lanes = self.builder, self.signature, self.lanes
        rows: _Rows = {}
        for read in group.phases[0].array_reads:
            offset, border = read.args[ROW], read.attr.border
            if offset.op == "const" and offset.attr and (offset, border.along(ROW)) not in rows:
                mode = border.along(ROW)
                there = map_if_outside(build.add(y, offset.attr), signature.height, mode)
                rows[offset, mode] = builder.let("row", there)
        # The first and last vectors overlap their neighbours, so that the others are aligned.
        with builder.loop("x", build.bit_and(begin, -lanes), end, lanes) as x:
            x = builder.let("x", build.clamp(x, begin, build.sub(end, lanes)))
            vector = _Vector(group, signature, self.band.layer, y, x, Block(1, 1), lanes)
            vector.rows = rows
            yield vector.known_inside()

    def _single(self, group: Group, y: Expr, x: Expr) -> SinglePhaseBlock:
        single = GpuSinglePhase(group, self.signature, self.band.layer, y, x, Block(1, 1))
        return single if any(single.reach) else single.known_inside()

    def _keep(self, line: Expr, x: Expr, values: Planes) -> list[Store]:
        return [
            Store(buffer, build.add(line, x), build.cast(value, buffer.dtype))
            for buffer, (value,) in zip(self.lines, values, strict=True)
        ]

    def _fill_outside(self) -> None:
        builder, band, length = self.builder, self.band, self.signature.row_length
        if not self.reach.columns:
            return
        zero = build.const(0, self.signature.index)
        values = self._single(self.recurrence.outsides, zero, zero).values()
        lines = self._line(0), self._line(1)
        start, stop = self._columns(band.rows)
        for first, is_near in (
            (build.sub(zero, self.pad), build.eq(start, 0)),
            (length, build.eq(stop, length)),
        ):
            with builder.when(is_near), builder.loop("x", first, build.add(first, self.pad)) as x:
                builder.add(*(store for line in lines for store in self._keep(line, x, values)))

    def _begin(self, group: Group, y: Expr, start: Expr, stop: Expr) -> None:
        line = self._line(0)
        for block in self._blocks(group, y, start, stop):
            self.builder.add(*self._keep(line, block.x, block.values()))

    def _advance(self, row: Expr) -> None:
        builder, band, recurrence = self.builder, self.band, self.recurrence
        above, here = self._line(row), self._line(build.add(row, 1))
        start, stop = self._columns(build.sub(build.sub(band.rows, 1), row))
        for block in self._blocks(recurrence.body, band.row(row), start, stop):
            index = build.add(above, block.x)
            bindings = {
                variable: [
                    kernel.load(
                        self.lines[plane], build.add(index, offset * self.interleave), block.lanes
                    )
                ]
                for variable, (plane, offset) in recurrence.neighbours.items()
            }
            values = let_planes(builder, block.values(bindings), block.names)
            builder.add(*self._keep(here, block.x, values[-len(self.lines) :]))
            builder.add(*self._prefetches(block))
            # A vector that straddles two tiles is stored by both, with the same values.
            is_owned = build.within(block.x, build.sub(band.left, block.lanes - 1), band.right)
            with builder.when(is_owned if self.reach.columns else build.TRUE):
                builder.add(*block.known_inside().stores(values))

    def _prefetches(self, block: SinglePhaseBlock) -> Iterator[Prefetch]:
        """Prefetches later rows. A tile's rows are too short to train the hardware prefetcher."""
        body, halo = self.recurrence.body, block.phase.halo
        ahead = -_ROWS_AHEAD - halo.top if self.recurrence.reverse else _ROWS_AHEAD + halo.bottom
        for image in (*body.inputs, *body.destinations) if block.lanes > 1 else ():
            array = self.signature.arrays[image]
            start = block.start_of(image, 0, block.layer.depth, block.row_at(ahead))
            for offset in range(0, block.lanes * (array.pattern.step or 0), 64 // image.dtype.size):
                yield Prefetch(array.buffer, build.add(start, offset))

    def _down_each_column(self) -> None:
        """Sweeps a few independent columns one by one, with the carried values in registers."""
        builder, band, recurrence = self.builder, self.band, self.recurrence
        first, last = self._line(0), self._line(band.rows)
        with builder.loop("x", band.left, band.right) as x:
            held = [
                builder.mutable("above", kernel.load(e, build.add(first, x))) for e in self.lines
            ]
            bindings = {
                variable: [held[each.plane]] for variable, each in recurrence.neighbours.items()
            }
            with builder.loop("row", 0, band.rows) as row:
                y = builder.let("y", band.row(row))
                block = self._single(recurrence.body, y, x)
                values = let_planes(builder, block.values(bindings), block.names)
                builder.add(*block.known_inside().stores(values))
                for variable, (value,) in zip(held, values[-len(held) :], strict=True):
                    builder.add(Assign(variable, build.cast(value, variable.dtype)))
            builder.add(*self._keep(last, x, [[each] for each in held]))


def lower_backtrack(
    signature: Signature, inputs: Sequence[Image], path: Image, reverse: bool
) -> KernelBody:
    steps, *costs = inputs
    builder, zero = Builder(), build.const(0, signature.index)
    walk = Backtracker(builder, signature, task_position(signature.index)[2], reverse)
    walk.follow(
        steps, walk.least(costs, zero, build.add(zero, 1))[-1], zero, signature.height, path
    )
    return KernelBody(builder.body)
