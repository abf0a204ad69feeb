"""An exported reduction along one axis, with its loops kept as loops.

A team of threads takes each cell. They add floats in the order that `gpu.py` does when it loads
one element at a time.
"""

from typing import NamedTuple

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.monoids import MonoidElement
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu.team import Elements, Team, Total, named_size, pixel_element, side_by_side
from tilewise.lower.gpu.tiling import group_position
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.reduce import ReductionDestination
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group
from tilewise.schedule.reductions import ITERATIONS_A_SUM, Shares
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits


class Cells(NamedTuple):
    """What tells the cells apart, as far as that is known at every size."""

    length: int
    """The length of a cell, or 0 if it is the whole axis."""
    has_columns: bool
    is_layered: bool


def lower(
    group: Group,
    signature: Signature,
    shares: Shares,
    cells: Cells,
    limits: GpuLimits,
    layers: Expr,
) -> KernelBody:
    return _Lowering(group, signature, shares, cells, limits, layers).kernel()


class _Lowering:
    def __init__(
        self,
        group: Group,
        signature: Signature,
        shares: Shares,
        cells: Cells,
        limits: GpuLimits,
        layers: Expr,
    ) -> None:
        self.group, self.signature, self.shares = group, signature, shares
        self.builder = builder = Builder(is_readable=True)
        self.results, self.interleave = ReductionDestination(group, signature), shares.width
        self.monoid = side_by_side(self.results.reduction.monoid, self.interleave)
        self.team = Team(
            builder,
            self.monoid,
            limits,
            (shares.along, shares.cells * shares.beside),
            "COLUMNS" if shares.downwards else "CELLS",
            "y" if shares.downwards else "x",
        )
        self.place = "row" if shares.downwards else "at"
        self.scratch = self.team.scratch
        self._locate(cells, layers)

    def _locate(self, cells: Cells, layers: Expr) -> None:
        """Finds this team's cell, from its number among them all."""
        builder, signature, zero = self.builder, self.signature, build.const(0)
        name, extent = (
            ("rows", signature.height) if self.shares.downwards else ("count", signature.width)
        )
        extent = named_size(builder, name, extent)
        counts = {"column": signature.width} if cells.has_columns else {}
        self.length = builder.constant("PART", cells.length) if cells.length else extent
        if cells.length:
            parts = build.add(build.quot(build.sub(extent, 1), self.length), 1)
            counts["part"] = builder.let("parts", parts)
        if cells.is_layered:
            counts["layer"] = layers
        number, count, found = zero, build.const(1), dict[str, Expr]()
        if counts:
            first = build.mul(group_position(signature.index)[0], self.team.count)
            name = next(iter(counts)) if len(counts) == 1 else "cell"
            number = builder.let(name, build.add(first, self.team.number))
        rest = number
        for name, each in counts.items():
            is_last = len(found) + 1 == len(counts)
            found[name] = builder.let(name, rest if is_last else build.rem(rest, each))
            rest, count = build.quot(rest, each), build.mul(count, each)
        self.is_real = build.lt(number, count) if self.team.count.bounds[0] > 1 else build.TRUE
        self.column, self.part = found.get("column", zero), found.get("part", zero)
        self.layer = enter_layer(builder, signature, found.get("layer", zero))
        self.start, self.end = builder.let("start", build.mul(self.part, self.length)), extent
        if cells.length:
            self.end = builder.let("end", build.minimum(build.add(self.start, self.length), extent))

    def _load(self, at: Expr) -> MonoidElement:
        y, x = (at, self.column) if self.shares.downwards else (build.const(0), at)
        x, shape = build.mul(x, self.interleave), Block(1, self.interleave)
        pixel = GpuSinglePhase(self.group, self.signature, self.layer, y, x, shape).known_inside()
        return pixel_element(self.monoid, pixel.values())

    def kernel(self) -> KernelBody:
        builder, team = self.builder, self.team
        with builder.when(self.is_real if team.threads == 1 else build.TRUE):
            is_real = build.TRUE if team.threads == 1 else self.is_real
            if team.threads > 1:
                builder.comment("Each thread combines its share of the values.")
            total = Total(builder, self.monoid, "total")
            with builder.when(is_real):
                self._accumulate(total, *team.share_of(self.start, self.end, self.length))
            element = team.reduce(total)
            with builder.when(build.bit_and(is_real, team.is_first)):
                self._write(element)
        return KernelBody(builder.body, tuple(self.scratch), threadgroup=team.threadgroup)

    def _accumulate(self, total: Total, first: Expr, stop: Expr, apart: Expr) -> None:
        builder, shares = self.builder, self.shares
        loads = builder.constant("LOADS", shares.loads) if shares.loads > 1 else build.const(1)
        if not shares.is_long or self.monoid.is_exact:
            self._add_range(total, first, stop, apart, loads)
            return
        builder.comment("A long sum is made of short ones, which keeps its rounding errors small.")
        span = builder.constant("STRETCH", build.mul(build.mul(apart, loads), ITERATIONS_A_SUM))
        with builder.loop("stretch", first, stop, span) as start:
            subtotal = Total(builder, self.monoid, "subtotal")
            end = builder.let("stretch_end", build.minimum(build.add(start, span), stop))
            self._add_range(subtotal, start, end, apart, loads)
            total.append(subtotal.value)

    def _add_range(self, total: Total, first: Expr, stop: Expr, apart: Expr, loads: Expr) -> None:
        builder, count = self.builder, self.shares.loads

        def one_by_one(start: Expr) -> None:
            with builder.loop(self.place, start, stop, apart) as at:
                total.append(self._load(at))

        if count == 1:
            one_by_one(first)
            return
        values = Elements(builder, self.monoid, "values", "thread", [loads])
        self.scratch += values.buffers
        with builder.loop("first", first, stop, build.mul(loads, apart)) as start:
            last = build.add(start, build.mul(build.sub(loads, 1), apart))
            with builder.when(build.lt(last, stop)) as otherwise:
                builder.comment("Several loads are in flight at once.")
                with builder.loop("i", 0, loads, unrolled=True) as each:
                    values.store(each, self._load(build.add(start, build.mul(each, apart))))
                total.append(self.monoid.tree([values[each] for each in range(count)]))
            with builder.inside(otherwise):
                one_by_one(start)

    def _write(self, element: MonoidElement) -> None:
        row, column, count = self.part, self.column, build.sub(self.end, self.start)
        if not self.shares.downwards:
            row, column = build.const(0), build.mul(self.part, self.interleave)
        self.builder.add(*self.results.pixel_stores(self.layer, row, column, element, count))
