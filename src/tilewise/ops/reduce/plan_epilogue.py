"""From a reduction's totals to its result, and on to the outputs that only that feeds."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from tilewise.dtypes import F32, F64, I32, I64, DType
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import CHANNEL, Axis, Image, Uniform, copy_of
from tilewise.ir.operations import Reduction
from tilewise.ir.traverse import rewrite, walk
from tilewise.plan.planner import Planner
from tilewise.plan.transpose import SHORTEST_SIDE, copy_across, laid_out
from tilewise.schedule.groups import FusedReduction, Group
from tilewise.targets.limits import GpuLimits

_NEEDS_A_GRID = ("read", "read_at", "table", "position", "extent", "loop")
_WHOLE_FLOATS = 1 << 24
_WORTH_TURNING = 1 << 15


class Ending:
    def __init__(self, planner: Planner, operation: Reduction) -> None:
        self.planner, self.operation, self.result = planner, operation, operation.results[0]
        self.extents = planner.shapes.grid(operation.operands[0])
        dtype = self.result.dtype
        reach = None if dtype.is_float else dtype.limits
        self.variables = [
            build.variable(self.result.name, dtype.arithmetic, bounds=reach)
            for _ in range(self.result.planes)
        ]
        self.is_written = False
        self.turn: tuple[int, int] | None = None

    @functools.cached_property
    def epilogue(self) -> Group:
        return self.planner.epilogue(self.result, self.variables)

    def _number(self, name: str, value: int) -> Expr:
        return self.planner.number(Uniform(name, I32 if value <= I32.limits[1] else I64), value)

    def _count_by_position(self) -> Expr:
        """The pixels in the tile of the result's pixel."""
        tiles = self.operation.tiles
        whole = [self.extents[axis] for axis, tile in tiles.items() if not tile]
        factors = [self._number("count", math.prod(whole))] if whole else []
        for axis, tile in tiles.items():
            if tile:
                extent = self._number("extent", self.extents[axis])
                place = node("position", extent.dtype, attr=Axis(axis, (0, extent.bounds[1])))
                tile = min(tile, extent.bounds[1])
                factors.append(build.minimum(build.sub(extent, build.mul(place, tile)), tile))
        small = math.prod(self.extents) <= I32.limits[1]
        return functools.reduce(build.mul, (build.cast(f, I32 if small else I64) for f in factors))

    def _mean(self, total: Expr, count: Expr) -> Expr:
        """Rounded once wherever the device allows."""
        dtype, limits, operation = self.result.dtype, self.planner.limits, self.operation
        if not total.dtype.is_float and dtype is F32 and not self._sums_fit_floats():
            if not isinstance(limits, GpuLimits) or limits.has_float64:
                dtype = F64
            else:
                total, count = build.cast(total, I64), build.cast(count, I64)
                count = build.mul(count, operation.averages)
                whole, rest = build.quot(total, count), build.rem(total, count)
                return build.add(build.cast(whole, F32), _ratio(rest, count, F32))
        dtype = F64 if total.dtype is F64 else dtype
        return _ratio(total, build.mul(build.cast(count, dtype), operation.averages), dtype)

    def _sums_fit_floats(self) -> bool:
        operand, tiles = self.operation.operands[0], self.operation.tiles.values()
        values = operand.values or copy_of(operand).values
        largest = max(bounds.magnitude(each.bounds) for each in values)
        return largest * math.prod(tile or math.inf for tile in tiles) <= _WHOLE_FLOATS

    def _outputs(self, totals: Sequence[Expr], count: Expr) -> tuple[Image, ...]:
        if self.operation.averages:
            totals = [self._mean(each, count) for each in totals]
        given = {v: build.cast(t, v.dtype) for v, t in zip(self.variables, totals, strict=True)}
        return tuple(
            dataclasses.replace(each, values=rewrite(each.values, replacements=given))
            for each in self.epilogue.outputs
        )

    def _turn(self, order: Sequence[int]) -> tuple[int, int] | None:
        """The quickest axis in `order` and in the outputs, if a CPU had better transpose them."""
        place = self.planner.placement(self.epilogue.targets[0])
        if isinstance(self.planner.limits, GpuLimits) or math.prod(place.shape) < _WORTH_TURNING:
            return None
        axes = [axis for axis in order if place.shape[axis] != 1]
        along, across = axes[-1], min(axes, key=lambda axis: abs(place.strides[axis]))
        is_large = min(place.shape[along], place.shape[across]) >= SHORTEST_SIDE
        return (along, across) if along != across and is_large and CHANNEL not in axes else None

    def within(
        self, reduction: FusedReduction, is_only: bool, order: Sequence[int]
    ) -> tuple[Image, FusedReduction] | None:
        """The last pass's target and finished sink, if that can do all that is left.

        The pass takes the axes in `order`, slowest first.
        """
        self.turn = self._turn(order)
        epilogue, is_tiled = self.epilogue, any(self.operation.tiles.values())
        plain = not any(each.op in _NEEDS_A_GRID for each in walk(epilogue.phases[0].values))
        counts_later = self.operation.averages and is_tiled and not is_only
        if len(epilogue.targets) > 1 or not plain or counts_later or self.turn:
            return None
        own = build.variable("count", I32 if math.prod(self.extents) <= I32.limits[1] else I64)
        count = self._count_by_position() if self.operation.averages and not is_only else own
        self.is_written = True
        (output,) = self._outputs(reduction.totals, count)
        return epilogue.targets[0], dataclasses.replace(
            reduction, count=own, finished=output.values
        )

    def apart(self, totals: Image) -> None:
        """In a launch of its own, unless the last pass has done it."""
        if self.turn:
            turned = laid_out(self.planner, totals, self.planner.shapes.grid(totals), *self.turn)
            copy_across(self.planner, totals, turned, *self.turn)
            totals = turned
        if not self.is_written:
            self._launch(copy_of(totals).values, self._count_by_position())

    def fill(self) -> None:
        """For an empty operand."""
        operation, identity = self.operation, self.operation.monoid.identity
        nothing = [
            build.const(math.nan, self.result.dtype.arithmetic)
            for _ in identity
            if operation.averages
        ]
        self._launch(nothing or identity, build.const(1))

    def _launch(self, totals: Sequence[Expr], count: Expr) -> None:
        group = dataclasses.replace(self.epilogue, outputs=self._outputs(totals, count))
        self.planner.run(group, self.planner.shapes.grid(self.result))


def _ratio(top: Expr, bottom: Expr, dtype: DType) -> Expr:
    return build.call("div", build.cast(top, dtype), build.cast(bottom, dtype))
