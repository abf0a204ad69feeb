"""A reduction as launches: each combines cells of what is left, until one pixel a tile remains.

The first is the kernel of the stencils that compute the operand, if there are any. The others
each take one axis, or several that lie together in memory.
"""

import dataclasses
import math
from collections.abc import Sequence

from tilewise.errors import ArgumentError
from tilewise.ir import bounds, build
from tilewise.ir.graph import BATCH, CHANNEL, COLUMN, DEPTH, ROW, Image, copy_of
from tilewise.ir.operations import Reduction, TileSizes, reduced
from tilewise.ir.shapes import changed
from tilewise.ir.symbolic_int import Formula
from tilewise.ir.traverse import walk
from tilewise.ops.reduce.plan_epilogue import Ending
from tilewise.ops.reduce.plan_pass import Pass, launch_on_the_cpu, with_cell
from tilewise.plan.merge_axes import for_vectors
from tilewise.plan.placements import geometry_of
from tilewise.plan.planner import Planner
from tilewise.schedule import reductions
from tilewise.schedule.bindings import usage_of_arrays
from tilewise.schedule.cost import work_of
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.groups import FusedReduction, Group, Phase
from tilewise.schedule.halos import stages_behind
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits, GpuLimits

_MOST_RECOMPUTED = 48
"""Operations a pixel. A dearer operand is stored as it is reduced, if later work needs it too."""
_MOST_EXPORTED = 1 << 30


def plan_reduction(planner: Planner, operation: Reduction) -> None:
    (operand,) = operation.operands
    grid = planner.shapes.grid(operand)
    name, whole = operation.monoid.name, [a for a, tile in operation.tiles.items() if not tile]
    if name in ("min", "max") and any(grid[axis] == 0 for axis in whole):
        shape = planner.shapes.in_order(operand)
        raise ArgumentError(f"reduce: an empty axis has no {name}, and the array has shape {shape}")
    if 0 in grid:
        Ending(planner, operation).fill()
    else:
        _Passes(planner, operation).run()


def _bound(count: int) -> int:
    return _MOST_EXPORTED if isinstance(count, Formula) else count


def _is_dear(stage: Image) -> bool:
    stages = stages_behind([stage])
    sorts = any(each.op == "rank" for each in walk(v for image in stages for v in image.values))
    work = sum(work_of(Phase((each,), False)).operations / each.planes for each in stages)
    return sorts or work > _MOST_RECOMPUTED


class _Passes:
    """`grid` and `tiles` are what is left to reduce."""

    def __init__(self, planner: Planner, operation: Reduction) -> None:
        self.planner, self.operation, self.limits = planner, operation, planner.limits
        self.operand = operation.operands[0]
        self.grid = planner.shapes.grid(self.operand)
        self.tiles = self._needed(operation.tiles)
        self.ending = Ending(planner, operation)
        self.is_first, self.is_done = True, False

    def run(self) -> None:
        group = self._first()
        while not self.is_done:
            group = self._alone(group)

    def _needed(self, tiles: TileSizes) -> dict[int, int | None]:
        """Without the axes that need no work, and with None for a tile that covers its axis."""
        return {
            axis: tile if tile and tile < _bound(self.grid[axis]) else None
            for axis, tile in tiles.items()
            if self.grid[axis] != 1 and tile != 1
        }

    def _order_to_keep(self) -> list[int]:
        """The axes that are left, in the array's order, unless any order will do."""
        axes = self.planner.shapes.axes_of(self.operand)
        return [] if self.operation.monoid.commutes else [a for a in axes if a in self.tiles]

    def _reduction(self, image: Image, cell: Block) -> FusedReduction:
        """One that stores its totals as they are."""
        limits, count = self.limits, _bound(math.prod(cell))
        reach = bounds.hull(*(each.bounds for each in image.values))
        monoid = reductions.accumulating(self.operation.monoid, image.dtype, reach, count, limits)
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
        """Moves on past a pass over `cells`. Gives `group` with its sink and that sink's target."""
        self.grid, left = reduced(self.grid, cells), dict(self.tiles)
        for axis, cell in cells.items():
            tile = left[axis]
            left[axis] = 1 if cell is None else tile and tile // cell
        self.tiles = self._needed(left)
        is_only, self.is_first, self.is_done = self.is_first, False, not self.tiles
        if self.is_done and (last := self.ending.within(reduction, is_only, order)):
            target, reduction = last
        else:
            name, channels = f"{self.operation.results[0].name}_parts", group.outputs[-1].channels
            target = self.planner.temporary(
                name, reduction.monoid.dtype, channels, self.grid, order
            )
        return dataclasses.replace(
            group, targets=(*group.targets[:-1], target), reduction=reduction
        )

    def _after(self, group: Group) -> Group:
        """The group that reads what `group` has left."""
        graph, target = self.planner.graph, group.targets[-1]
        if self.is_done:
            self.ending.apart(target)
        return Group(f"{graph.name}_totals", graph.rank, (copy_of(target),), (target,), {})

    def _in_memory(self, group: Group) -> list[int]:
        """The grid's axes, from the slowest to the quickest in the largest array that is read."""
        own = self.planner.shapes.axes_of(self.operand)
        axes = [*(axis for axis in range(len(self.grid)) if axis not in own), *own]
        placements = map(self.planner.placement, group.inputs)
        lead = max(placements, key=lambda each: math.prod(each.shape), default=None)
        return sorted(axes, key=lambda a: -abs(lead.strides[a] or math.inf)) if lead else axes

    def _alone(self, group: Group) -> Group:
        """A pass in a kernel of its own."""
        planner = self.planner
        arrays = {each: planner.placement(each) for each in group.inputs}
        order = for_vectors(self.grid, self._in_memory(group), self.tiles, arrays, self.limits)
        one = Pass(self.grid, self.tiles, arrays, order, self._order_to_keep(), self.limits)
        may_choose = planner.choices if self.operation.monoid.is_exact else None
        one.cut(may_choose, may_grow=self.is_first)
        # The first of its axes stands for them all.
        self.grid = changed(self.grid, {a: 1 if n else one.extent for n, a in enumerate(one.run)})
        cells = dict.fromkeys(one.run[:1], one.length if one.is_cut else None)
        group = self._advance(
            group, self._reduction(group.outputs[-1], Block(1, one.length)), cells, order
        )
        one.launch(planner, group)
        return self._after(group)

    def _first(self) -> Group:
        """Computes the operand, and gives the group for the next pass, which may be the same."""
        planner, operand, grid = self.planner, self.operand, self.grid
        stage = copy_of(operand)
        if operand.values:
            stage = dataclasses.replace(operand, dtype=storage_type(operand.dtype, operand.values))
        cell = self._cell(stage)
        images = homes = planner.claim(grid) if cell != (1, 1) else []
        is_kept = (
            bool(operand.values)
            and operand not in planner.stored
            and (_is_dear(planner.remainder(operand)) or planner.stored.extends_a_chain(operand))
            and planner.is_wanted_again(operand)
        )
        if is_kept:
            room = planner.temporary(stage.name, stage.dtype, stage.channels, grid)
            images, homes = [*images, dataclasses.replace(stage)], [*homes, room]
        reduction = self._reduction(stage, cell)
        left = planner.budget.less(usage_of_arrays(written=1))
        group = planner.group([*images, stage], grid, homes=homes, budget=left, reduction=reduction)
        if is_kept:
            planner.stored.add(operand, homes[-1])
        is_plain = len(group.outputs) == 1 and not planner.target.textures and group.is_pointwise
        if is_plain and not self._is_planar(group):
            return group
        return self._with_stencils(group, reduction, is_plain)

    def _cell(self, stage: Image) -> Block:
        """For the kernel of the stencils."""
        # If the order matters, only the last axis can go first.
        axes = self._order_to_keep()[-1:] or self.tiles
        # A small tile is one cell even if it covers its axis, as on a larger image.
        small = {
            a: n for a, n in self.operation.tiles.items() if n and n <= min(reductions.GPU_CELL)
        }
        rows, columns = (small.get(a, self.tiles[a]) if a in axes else 1 for a in (ROW, COLUMN))
        if self.planner.target.fragment:
            return Block(rows or _MOST_EXPORTED, columns or _MOST_EXPORTED)
        widest = self._reduction(stage, reductions.GPU_CELL).monoid
        return reductions.cell_for(widest, rows, columns, self.planner.interleave, self.limits)

    def _is_planar(self, group: Group) -> bool:
        """Whether tiles span rows and columns that are laid out as such, and so take one pass."""
        sides, order = [self.tiles.get(axis, 1) for axis in (ROW, COLUMN)], self._in_memory(group)
        is_tiled = 1 not in sides and any(sides) and self.operation.monoid.commutes
        return is_tiled and order.index(ROW) < order.index(COLUMN)

    def _with_stencils(self, group: Group, reduction: FusedReduction, is_plain: bool) -> Group:
        planner, grid, cell = self.planner, self.grid, Block(reduction.rows, reduction.columns)
        cells = {a: size for a, size in zip((ROW, COLUMN), cell, strict=True) if a in self.tiles}
        order = [*range(BATCH, len(grid)), DEPTH, ROW, COLUMN]
        order.insert(len(order) if planner.interleave > 1 else -3, CHANNEL)
        group = self._advance(
            group, reduction, self.tiles if planner.target.fragment else cells, order
        )
        placed = {each: planner.placement(each) for each in (*group.inputs, *group.targets)}
        target = placed[group.targets[-1]]
        if target.shape[COLUMN] == 1:  # one column of results still lies as flattened rows do
            strides = changed(target.strides, {COLUMN: grid[CHANNEL]})
            placed[group.targets[-1]] = target._replace(strides=strides)
        centred = () if planner.target.textures else group.centred
        geometry = geometry_of(grid, placed, planner.interleave > 1, centred)
        group = with_cell(group, cell, geometry)
        if is_plain and isinstance(self.limits, CpuLimits):
            launch_on_the_cpu(planner, group, geometry, cell)
        else:
            planner.run(group, grid, geometry)
        return self._after(group)
