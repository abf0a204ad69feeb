"""An export's fused reduction: a team of threads computes each cell's pixels, and combines them.

Where the order matters it is that of any other schedule: pairwise along rows, then down columns.
"""

import dataclasses
import itertools
from collections.abc import Callable

from tilewise.dtypes import U32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Atomic
from tilewise.ir.monoids import MonoidElement
from tilewise.lower.builder import KernelBody, task_position
from tilewise.lower.gpu.plain import Place, PlainTiling
from tilewise.lower.gpu.team import Elements, Team, Total, count_of, doubling, side_by_side
from tilewise.lower.reduce import ReductionDestination, real_pixels, to_element
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group
from tilewise.schedule.reductions import CellTeams, slots_of
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits

_LINE = 32
"""The threads side by side that fill a staged tile."""
_MOST_WRITTEN_OUT = 4
_ONE = Block(1, 1)


def _compute(tiling: PlainTiling, y: Place, x: Place) -> MonoidElement:
    """Computes a pixel inside the image, and stores its other outputs. Returns the reduced one."""
    group = tiling.group
    assert group.reduction is not None
    pixel = tiling.pixel(group.phases[-1], y, x)
    *stored, reduced = pixel.values()
    pixel.store(group.stored, stored)
    return to_element(group.reduction.monoid, reduced)


def _row_and_column(number: Expr, columns: Expr, rows: int) -> tuple[Expr, Expr]:
    if rows == 1:
        return build.const(0), number
    return build.quot(number, columns), build.rem(number, columns)


def lower(group: Group, teams: CellTeams, signature: Signature, limits: GpuLimits) -> KernelBody:
    return _Cells(group, teams, signature, limits).kernel()


class _Cells:
    def __init__(
        self, group: Group, teams: CellTeams, signature: Signature, limits: GpuLimits
    ) -> None:
        self.results = ReductionDestination(group, signature)
        self.reduction = reduction = self.results.reduction
        self.signature, self.teams = signature, teams
        line = teams.threads if group.rank == 1 else min(teams.threads, _LINE)
        threads, tile = Block(teams.threads // line, line), teams.tile(reduction)
        self.tiling = tiling = PlainTiling(group, signature, limits, threads, tile)
        self.builder = builder = tiling.builder
        self.monoid = side_by_side(reduction.monoid, reduction.channels)
        shape = teams.size, teams.cells.rows * teams.cells.columns
        self.team = team = Team(builder, self.monoid, limits, shape, "CELLS")
        thread = build.add(build.mul(team.number, team.size), team.member)
        tiling.local = (
            build.quot(thread, line) if threads.rows > 1 else build.const(0),
            build.rem(thread, line) if threads.rows > 1 else thread,
        )
        self.rows, self.columns = (
            size if whole == n else count_of(builder, name, n)
            for name, n, size, whole in zip(
                ("CELL_H", "CELL_W"),
                (reduction.rows, reduction.columns),
                tiling.size,
                tile,
                strict=True,
            )
        )
        self._locate()

    def _locate(self) -> None:
        """Finds this team's cell, among the threadgroup's and among the image's."""
        builder, cells = self.builder, self.teams.cells
        across = count_of(builder, "CELLS_ACROSS", cells.columns)
        across = across if cells.rows > 1 else self.team.count
        self.in_tile = _row_and_column(self.team.number, across, cells.rows)
        group_x, group_y, _ = task_position(self.signature.index)
        self.cell_x = builder.let("cell_x", build.add(build.mul(group_x, across), self.in_tile[1]))
        row = build.mul(group_y, count_of(builder, "CELLS_DOWN", cells.rows))
        row = build.add(row, self.in_tile[0]) if self.signature.rank > 1 else build.const(0)
        self.cell_y = builder.let("cell_y", row)

    def kernel(self) -> KernelBody:
        builder, team = self.builder, self.team
        self.tiling.stage()
        scratch = [*self.tiling.body().scratch]
        whose = "tile" if self.teams.cells == _ONE else "cell"
        share = "a cell" if team.threads == 1 else f"its share of the {whose}"
        builder.comment(f"Each thread combines {share}, as far as that is inside the image.")
        if self.reduction.is_exact:
            total = self._in_any_order()
        else:
            total, values = self._pairwise()
            scratch += values.buffers
        element = team.reduce(total)
        self._write(element)
        return KernelBody(builder.body, (*scratch, *team.scratch), threadgroup=team.threadgroup)

    @property
    def _items(self) -> Expr:
        return count_of(self.builder, "ITEMS", self.teams.items(self.reduction))

    def _in_any_order(self) -> Total:
        builder, team = self.builder, self.team
        total = Total(builder, self.monoid, "total")
        with builder.loop("i", 0, self._items, unrolled=self.tiling.group.is_pointwise) as item:
            slot = builder.let("slot", build.add(build.mul(item, team.size), team.member))
            self._visit(slot, self.columns, total.append)
        return total

    def _pairwise(self) -> tuple[Total, Elements]:
        """Each thread takes a run of the cell, whose sides are padded to powers of two."""
        builder, monoid, items = self.builder, self.monoid, self._items
        count, padded = self.teams.items(self.reduction), slots_of(self.reduction).columns
        is_padded = padded != self.reduction.columns
        columns = builder.constant("PADDED_W", padded) if is_padded else self.columns
        values = Elements(builder, monoid, "values", "thread", [items])
        with builder.loop("i", 0, items, unrolled=True) as item:
            slot = builder.let("slot", build.add(build.mul(self.team.member, items), item))
            values.store(item, monoid.identity)
            self._visit(slot, columns, lambda element: values.store(item, element))
        if count <= _MOST_WRITTEN_OUT:
            whole = monoid.tree([values[each] for each in range(count)])
            return Total(builder, monoid, "total", whole), values
        builder.comment("Combine neighbours, then neighbouring pairs, and so on.")
        with (
            doubling(builder, count, unrolled=True) as distance,
            builder.loop("i", 0, items, build.mul(distance, 2), unrolled=True) as item,
        ):
            values.store(item, monoid(values[item], values[build.add(item, distance)]))
        return Total(builder, monoid, "total", values[0]), values

    def _visit(self, slot: Expr, columns: Expr, take: Callable[[MonoidElement], None]) -> None:
        """Has `take` take the pixel at `slot`, counting in rows of `columns`, if there is one."""
        builder, tiling, reduction = self.builder, self.tiling, self.reduction
        dy, dx = _row_and_column(slot, columns, reduction.rows)
        if build.all_of(self._is_in_cell(dy, dx)) is not build.TRUE:
            dx, dy = builder.let("dx", dx), builder.let("dy", dy)

        def offsets(cell_y: Expr, cell_x: Expr) -> tuple[Expr, Expr]:
            along = build.mul(build.add(build.mul(cell_x, self.columns), dx), reduction.channels)
            return build.add(build.mul(cell_y, self.rows), dy), along

        (row, column), (y, x) = offsets(*self.in_tile), offsets(self.cell_y, self.cell_x)
        if tiling.arrays:
            column, row = builder.let("column", column), builder.let("row", row)
            y, x = build.add(tiling.top, row), build.add(tiling.left, column)
        x, y = builder.let("x", x), builder.let("y", y)
        is_inside = build.lt(x, self.signature.row_length), build.lt(y, self.signature.height)
        with builder.when(build.all_of((*self._is_in_cell(dy, dx), *is_inside))):
            places = (
                Place(build.add(x, each), build.add(column, each), True)
                for each in range(reduction.channels)
            )
            channels = [_compute(tiling, Place(y, row, True), each) for each in places]
            take(tuple(itertools.chain(*channels)))

    def _is_in_cell(self, dy: Expr, dx: Expr) -> tuple[Expr, Expr]:
        return build.lt(dx, self.columns), build.lt(dy, self.rows)

    def _write(self, element: MonoidElement) -> None:
        builder, signature, reduction = self.builder, self.signature, self.reduction
        row, column = self.cell_y, self.cell_x
        length = signature.width if reduction.columns > 1 else signature.row_length
        wanted = [self.team.is_first]
        if self.teams.cells.columns > 1:
            wanted.append(build.lt(build.mul(column, self.columns), length))
        if self.teams.cells.rows > 1:
            wanted.append(build.lt(build.mul(row, self.rows), signature.height))
        with builder.when(build.all_of(wanted)):
            rows = builder.let("rows", real_pixels(row, self.rows, signature.height))
            count = build.mul(
                rows, builder.let("columns", real_pixels(column, self.columns, length))
            )
            first = build.mul(column, reduction.channels)
            builder.add(*self.results.pixel_stores(self.tiling.layer, row, first, element, count))


def lower_drawn(group: Group, signature: Signature, limits: GpuLimits) -> KernelBody:
    """A fragment shader's OR of each tile, into words that start as zeros."""
    tiling = PlainTiling(group, signature, limits, _ONE, _ONE)
    builder, results = tiling.builder, ReductionDestination(group, signature)
    y, x = tiling.first_of_run(_ONE)
    element, destination = _compute(tiling, y, x), results.array.buffer
    words = dataclasses.replace(destination, dtype=U32, atomic=True)
    row = build.quot(y.position, count_of(builder, "CELL_H", results.reduction.rows))
    column = build.quot(x.position, count_of(builder, "CELL_W", results.reduction.columns))
    builder.comment("OR the pixel into its tile. Once the bits are set, no atomic is needed.")
    for channel, value in enumerate(element):
        word = index = builder.let("cell", results.index(tiling.layer, row, column, channel))
        bits, dtype = build.cast(value, U32), destination.dtype
        if dtype.size < 4:
            word, slot = build.floor_divmod(index, 4 // dtype.size)
            bits = build.bit_and(bits, dtype.unsigned.limits[1])
            bits = build.shl(bits, build.cast(build.mul(slot, dtype.bits), U32))
        bits = builder.let("bits", bits)
        missing = build.bit_and(bits, build.invert(kernel.load(words, word)))
        with builder.when(build.bit_and(build.ne(bits, 0), build.ne(missing, 0))):
            builder.add(Atomic("or", words, word, bits))
    return tiling.body()._replace(replaced={destination: words})
