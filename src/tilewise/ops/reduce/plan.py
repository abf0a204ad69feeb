"""Plans a reduction as passes, each of which combines cells, until one pixel a tile remains.

The first pass is fused into the stencils that compute the operand, if there are any. The others
each take one axis, or several that are contiguous in memory. The epilogue joins the last pass if it
can.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from tilewise.dtypes import F32, F64, I32, I64, DType
from tilewise.errors import ArgumentError
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import BATCH, CHANNEL, COLUMN, DEPTH, ROW, Axis, Image, Uniform, copy_of
from tilewise.ir.monoids import built_in
from tilewise.ir.operations import Reduction, TileSizes, reduced
from tilewise.ir.shapes import changed
from tilewise.ir.symbolic_int import Formula
from tilewise.ir.traverse import rewrite, walk
from tilewise.ops.reduce.plan_pass import ReductionPass, launch_on_the_cpu, with_cell
from tilewise.plan.materialize import variables_for
from tilewise.plan.placements import for_vectors, geometry_of
from tilewise.plan.planner import Planner
from tilewise.plan.transpose import SHORTEST_SIDE, copy_transposed, row_major_temporary
from tilewise.schedule import reductions
from tilewise.schedule.bindings import usage_of_arrays
from tilewise.schedule.cost import work_of
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.groups import FusedReduction, Group, Phase
from tilewise.schedule.halos import stages_behind
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits, GpuLimits

_MOST_RECOMPUTED = 48
"""In operations a pixel. A more expensive operand is also stored, if later work needs it."""
_MOST_EXPORTED = 1 << 30
_NEEDS_A_GRID = ("read", "read_at", "table", "position", "extent", "loop")
_WHOLE_FLOATS = 1 << 24
_WORTH_TRANSPOSING = 1 << 15


def plan_reduction(planner: Planner, operation: Reduction) -> None:
    (operand,) = operation.operands
    grid = planner.shapes.grid(operand)
    name, whole = operation.monoid.name, [a for a, tile in operation.tiles.items() if not tile]
    if name in ("min", "max") and any(grid[axis] == 0 for axis in whole):
        shape = planner.shapes.in_order(operand)
        raise ArgumentError(f"reduce: an empty axis has no {name}, and the array has shape {shape}")
    if 0 in grid:
        _Epilogue(planner, operation).fill()
    else:
        _Passes(planner, operation).run()


def _bound(count: int) -> int:
    return _MOST_EXPORTED if isinstance(count, Formula) else count


def _is_expensive(stage: Image) -> bool:
    stages = stages_behind([stage])
    sorts = any(each.op == "rank" for each in walk(v for image in stages for v in image.values))
    work = sum(work_of(Phase((each,))).operations / each.planes for each in stages)
    return sorts or work > _MOST_RECOMPUTED


class _Passes:
    """Plans a reduction's passes. `grid` and `tiles` are what is left to reduce."""

    def __init__(self, planner: Planner, operation: Reduction) -> None:
        self.planner, self.operation, self.limits = planner, operation, planner.limits
        self.operand = operation.operands[0]
        self.grid = planner.shapes.grid(self.operand)
        self.tiles = self._needed(operation.tiles)
        self.epilogue = _Epilogue(planner, operation)
        self.is_first, self.is_done = True, False

    def run(self) -> None:
        group = self._first_pass()
        while not self.is_done:
            group = self._separate_pass(group)

    def _needed(self, tiles: TileSizes) -> dict[int, int | None]:
        """Drops the axes that need no work, and puts None for a tile that covers its axis."""
        return {
            axis: tile if tile and tile < _bound(self.grid[axis]) else None
            for axis, tile in tiles.items()
            if self.grid[axis] != 1 and tile != 1
        }

    def _order_to_keep(self) -> list[int]:
        """The remaining axes in the order in which they must be combined; none if any will do."""
        axes = self.planner.shapes.axes_of(self.operand)
        return [] if self.operation.monoid.commutes else [a for a in axes if a in self.tiles]

    def _reduction(self, image: Image, cell: Block) -> FusedReduction:
        """Returns a fused reduction without an epilogue, which stores its raw totals."""
        limits, count = self.limits, _bound(math.prod(cell))
        reach = bounds.hull(*(each.bounds for each in image.values))
        monoid = reductions.accumulator_for(
            self.operation.monoid, image.dtype, reach, count, limits
        )
        totals = tuple(build.variable("total", monoid.dtype) for _ in monoid.identity)
        return FusedReduction(
            monoid,
            *cell,
            totals,
            finished=totals,
            interleave=self.planner.interleave,
            lanes=limits.sure_lanes if isinstance(limits, GpuLimits) else 1,
            is_atomic=self.planner.target.fragment,
        )

    def _advance(
        self, group: Group, reduction: FusedReduction, cells: TileSizes, order: Sequence[int]
    ) -> Group:
        """Accounts for a pass over `cells`. Returns `group` with its reduction and destination."""
        self.grid, left = reduced(self.grid, cells), dict(self.tiles)
        for axis, cell in cells.items():
            tile = left[axis]
            left[axis] = 1 if cell is None else tile and tile // cell
        self.tiles = self._needed(left)
        is_only, self.is_first, self.is_done = self.is_first, False, not self.tiles
        if self.is_done and (last := self.epilogue.fuse_into(reduction, is_only, order)):
            destination, reduction = last
        else:
            name, channels = f"{self.operation.results[0].name}_parts", group.outputs[-1].channels
            destination = self.planner.temporary(
                name, reduction.monoid.dtype, channels, self.grid, order
            )
        destinations = *group.destinations[:-1], destination
        return dataclasses.replace(group, destinations=destinations, reduction=reduction)

    def _reading_totals(self, group: Group) -> Group:
        """Returns the group that reads the totals of `group`. Runs the epilogue after the last."""
        graph, destination = self.planner.graph, group.destinations[-1]
        if self.is_done:
            self.epilogue.finish(destination)
        return Group(
            f"{graph.name}_totals", graph.rank, (copy_of(destination),), (destination,), {}
        )

    def _memory_order(self, group: Group) -> list[int]:
        """Returns the grid's axes, outermost first in the largest array that `group` reads."""
        present = self.planner.shapes.axes_of(self.operand)
        axes = [*(axis for axis in range(len(self.grid)) if axis not in present), *present]
        placements = map(self.planner.placement, group.inputs)
        lead = max(placements, key=lambda each: math.prod(each.shape), default=None)
        return sorted(axes, key=lambda a: -abs(lead.strides[a] or math.inf)) if lead else axes

    def _separate_pass(self, group: Group) -> Group:
        """Launches a pass in a kernel of its own, and returns the group for the next pass."""
        planner = self.planner
        arrays = planner.placements(group.inputs)
        order = for_vectors(self.grid, self._memory_order(group), self.tiles, arrays, self.limits)
        kept_order = self._order_to_keep()
        step = ReductionPass(self.grid, self.tiles, arrays, order, kept_order, self.limits)
        may_choose = planner.choices if self.operation.monoid.is_exact else None
        is_first = self.is_first
        step.cut(may_choose, may_grow=is_first)
        # The first of its axes stands for them all.
        self.grid = changed(self.grid, {a: 1 if n else step.extent for n, a in enumerate(step.run)})
        cells = dict.fromkeys(step.run[:1], step.length if step.is_cut else None)
        reduction = self._reduction(group.outputs[-1], Block(1, step.length))
        group = self._advance(group, reduction, cells, order)
        step.launch(planner, group, is_first)
        return self._reading_totals(group)

    def _first_pass(self) -> Group:
        """Fuses the operand's stages, and returns the group for the next pass that stands alone."""
        planner, operand, grid = self.planner, self.operand, self.grid
        stage = copy_of(operand)
        if operand.values:
            stage = dataclasses.replace(operand, dtype=storage_type(operand.dtype, operand.values))
        cell = self._cell(stage)
        images = arrays = planner.claim_outputs(grid) if cell != (1, 1) else []
        is_kept = (
            bool(operand.values)
            and operand not in planner.materialized
            and (
                _is_expensive(planner.remaining_work(operand))
                or planner.materialized.extends_a_chain(operand)
            )
            and planner.has_other_consumers(operand)
        )
        if is_kept:
            array = planner.temporary(stage.name, stage.dtype, stage.channels, grid)
            images, arrays = [*images, dataclasses.replace(stage)], [*arrays, array]
        reduction = self._reduction(stage, cell)
        budget = planner.budget.less(usage_of_arrays(written=1))
        images = [*images, stage]
        group = planner.fuse(images, grid, into=arrays, budget=budget, reduction=reduction)
        if is_kept:
            planner.materialized.add(operand, arrays[-1])
        is_plain = len(group.outputs) == 1 and not planner.target.textures and group.is_pointwise
        if is_plain and not self._is_planar(group):
            return group
        return self._fused_pass(group, reduction, is_plain)

    def _cell(self, stage: Image) -> Block:
        """Chooses the cell of the pass that is fused into the stencils."""
        # If the order matters, only the last axis can go first.
        axes = self._order_to_keep()[-1:] or self.tiles
        # A small tile is one cell even if it covers its axis, as on a larger image.
        small = {
            a: n for a, n in self.operation.tiles.items() if n and n <= min(reductions.GPU_CELL)
        }
        rows, columns = (small.get(a, self.tiles[a]) if a in axes else 1 for a in (ROW, COLUMN))
        if self.planner.target.fragment:
            return Block(rows or _MOST_EXPORTED, columns or _MOST_EXPORTED)
        widest, interleave = (
            self._reduction(stage, reductions.GPU_CELL).monoid,
            self.planner.interleave,
        )
        in_pixels = (
            self.planner.target.whole_pixels and 1 < stage.planes <= self.limits.most_interleaved
        )
        if in_pixels and widest.name == "sum" and not widest.is_exact:
            # The cell sets the rounding, so it is that of a call, which flattens the channels.
            widest, interleave = built_in("sum", widest.dtype, 1), stage.planes
        return reductions.cell_for(widest, rows, columns, interleave, self.limits)

    def _is_planar(self, group: Group) -> bool:
        """Whether tiles span rows and columns that are laid out as such, and so take one pass."""
        sides = [self.tiles.get(axis, 1) for axis in (ROW, COLUMN)]
        order = self._memory_order(group)
        is_tiled = 1 not in sides and any(sides) and self.operation.monoid.commutes
        return is_tiled and order.index(ROW) < order.index(COLUMN)

    def _fused_pass(self, group: Group, reduction: FusedReduction, is_plain: bool) -> Group:
        planner, grid, cell = self.planner, self.grid, Block(reduction.rows, reduction.columns)
        cells = {a: size for a, size in zip((ROW, COLUMN), cell, strict=True) if a in self.tiles}
        order = [*range(BATCH, len(grid)), DEPTH, ROW, COLUMN]
        in_pixels = planner.target.whole_pixels and not planner.graph.channels_alike
        order.insert(len(order) if planner.interleave > 1 or in_pixels else -3, CHANNEL)
        tiles = self.tiles if planner.target.fragment else cells
        group = self._advance(group, reduction, tiles, order)
        placed = planner.placements((*group.inputs, *group.destinations))
        destination = placed[group.destinations[-1]]
        if destination.shape[COLUMN] == 1:  # one column of results still lies as flattened rows do
            strides = changed(destination.strides, {COLUMN: grid[CHANNEL]})
            placed[group.destinations[-1]] = destination._replace(strides=strides)
        centred = () if planner.target.textures else group.centred
        geometry = geometry_of(grid, placed, planner.interleave > 1, centred)
        group = with_cell(group, cell, geometry)
        if is_plain and isinstance(self.limits, CpuLimits):
            launch_on_the_cpu(planner, group, geometry, cell)
        else:
            planner.launch_group(group, grid, geometry)
        return self._reading_totals(group)


class _Epilogue:
    """Takes a reduction's totals to its result, and on to the outputs that only that feeds."""

    def __init__(self, planner: Planner, operation: Reduction) -> None:
        self.planner, self.operation, self.result = planner, operation, operation.results[0]
        self.extents = planner.shapes.grid(operation.operands[0])
        self.variables = variables_for(self.result)
        self.is_written = False
        self.transposed_axes: tuple[int, int] | None = None

    @functools.cached_property
    def group(self) -> Group:
        return self.planner.fuse_epilogue(self.result, self.variables)

    def _number(self, name: str, value: int) -> Expr:
        dtype = I32 if value <= I32.limits[1] else I64
        return self.planner.add_uniform(Uniform(name, dtype), value)

    def _count_by_position(self) -> Expr:
        """Returns the number of pixels in the tile of the result's pixel."""
        tiles = self.operation.tiles
        whole = [self.extents[axis] for axis, tile in tiles.items() if not tile]
        factors = [self._number("count", math.prod(whole))] if whole else []
        for axis, tile in tiles.items():
            if tile:
                extent = self._number("extent", self.extents[axis])
                position = node("position", extent.dtype, attr=Axis(axis, (0, extent.bounds[1])))
                tile = min(tile, extent.bounds[1])
                factors.append(build.minimum(build.sub(extent, build.mul(position, tile)), tile))
        small = math.prod(self.extents) <= I32.limits[1]
        return functools.reduce(build.mul, (build.cast(f, I32 if small else I64) for f in factors))

    def _mean(self, total: Expr, count: Expr) -> Expr:
        """Divides `total` by `count`, with a single rounding wherever the device allows."""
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
        bindings = {v: build.cast(t, v.dtype) for v, t in zip(self.variables, totals, strict=True)}
        return tuple(
            dataclasses.replace(each, values=rewrite(each.values, replacements=bindings))
            for each in self.group.outputs
        )

    def _axes_to_transpose(self, order: Sequence[int]) -> tuple[int, int] | None:
        """Returns the innermost axis of `order` and of the outputs, if a CPU should transpose."""
        placement = self.planner.placement(self.group.destinations[0])
        is_small = math.prod(placement.shape) < _WORTH_TRANSPOSING
        if is_small or isinstance(self.planner.limits, GpuLimits):
            return None
        axes = [axis for axis in order if placement.shape[axis] != 1]
        along, across = axes[-1], min(axes, key=lambda axis: abs(placement.strides[axis]))
        is_large = min(placement.shape[along], placement.shape[across]) >= SHORTEST_SIDE
        return (along, across) if along != across and is_large and CHANNEL not in axes else None

    def fuse_into(
        self, reduction: FusedReduction, is_only: bool, order: Sequence[int]
    ) -> tuple[Image, FusedReduction] | None:
        """Fuses the epilogue into the last pass if it can. Returns its destination and reduction.

        The pass takes the axes in `order`, outermost first.
        """
        self.transposed_axes = self._axes_to_transpose(order)
        group, is_tiled = self.group, any(self.operation.tiles.values())
        plain = not any(each.op in _NEEDS_A_GRID for each in walk(group.phases[0].values))
        counts_later = self.operation.averages and is_tiled and not is_only
        if len(group.destinations) > 1 or not plain or counts_later or self.transposed_axes:
            return None
        variable = build.variable("count", I32 if math.prod(self.extents) <= I32.limits[1] else I64)
        count = self._count_by_position() if self.operation.averages and not is_only else variable
        self.is_written = True
        (output,) = self._outputs(reduction.totals, count)
        finished = dataclasses.replace(reduction, count=variable, finished=output.values)
        return group.destinations[0], finished

    def finish(self, totals: Image) -> None:
        """Launches the epilogue by itself, unless it was fused into the last pass."""
        if self.transposed_axes:
            grid = self.planner.shapes.grid(totals)
            transposed = row_major_temporary(self.planner, totals, grid, *self.transposed_axes)
            copy_transposed(self.planner, totals, transposed, *self.transposed_axes)
            totals = transposed
        if not self.is_written:
            self._launch(copy_of(totals).values, self._count_by_position())

    def fill(self) -> None:
        """Writes the result for an empty operand."""
        totals = self.operation.monoid.identity
        if self.operation.averages:
            totals = (build.const(math.nan, self.result.dtype.arithmetic),) * len(totals)
        self._launch(totals, build.const(1))

    def _launch(self, totals: Sequence[Expr], count: Expr) -> None:
        group = dataclasses.replace(self.group, outputs=self._outputs(totals, count))
        self.planner.launch_group(group, self.planner.shapes.grid(self.result))


def _ratio(top: Expr, bottom: Expr, dtype: DType) -> Expr:
    return build.call("div", build.cast(top, dtype), build.cast(bottom, dtype))
