"""A reduction as launches: each combines cells of what is left, until one pixel a tile remains.

The first is the kernel of the stencils that compute the operand, if there are any. The others
each take one axis, or several that lie together in memory.
"""

import dataclasses
import math
from collections.abc import Sequence

from tilewise.api.plans.placements import Placement, geometry_of
from tilewise.api.plans.planner import Planner
from tilewise.api.plans.reading import copy_of
from tilewise.api.plans.reduction_ending import Ending
from tilewise.api.plans.reduction_steps import Pass, with_column_stride
from tilewise.api.plans.reduction_steps import step_for as direct_step
from tilewise.errors import ArgumentError
from tilewise.ir import bounds, build
from tilewise.ir.formulas import Formula
from tilewise.ir.limits import CpuLimits, GpuLimits
from tilewise.ir.monoids import Monoid
from tilewise.ir.reductions import Reduction, Sink, Tiles, reduced
from tilewise.ir.shapes import changed
from tilewise.ir.stages import BATCH, CHANNEL, COLUMN, DEPTH, ROW, Image
from tilewise.ir.traverse import walk
from tilewise.schedule import reductions
from tilewise.schedule.cost import work_of
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import stages_behind
from tilewise.schedule.schedules import Block

_MOST_RECOMPUTED = 48
"""Operations a pixel. A dearer operand is stored as it is reduced, if later work needs it too."""
_MOST_EXPORTED = 1 << 30


def plan(planner: Planner, operation: Reduction) -> None:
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


def _is_pointwise(group: Group) -> bool:
    """Whether it has no use for the image's axes, so that they can be merged and reordered."""
    nodes = walk(group.phases[-1].values)
    spatial = (
        each.op in ("position", "extent", "read_at") or (each.op == "read" and each.attr.border)
        for each in nodes
    )
    return len(group.phases) == 1 and not any(spatial)


def _is_dear(stage: Image) -> bool:
    stages = tuple(stages_behind([stage])) if stage.values else ()
    sorts = any(each.op == "rank" for each in walk(v for image in stages for v in image.values))
    work = sum(work_of(Phase((each,), False)).operations / each.planes for each in stages)
    return sorts or work > _MOST_RECOMPUTED


class _Passes:
    def __init__(self, planner: Planner, operation: Reduction) -> None:
        self.planner, self.operation, self.limits = planner, operation, planner.limits
        self.operand = operation.operands[0]
        self.grid = planner.shapes.grid(self.operand)
        self.tiles = self._needed(operation.tiles)
        self.ending = Ending(planner, operation)
        self.is_first, self.is_done = True, False

    def _needed(self, tiles: Tiles) -> dict[int, int | None]:
        """Without the axes that need no work, and with None for a tile that covers its axis."""
        needed: dict[int, int | None] = {}
        for axis, tile in tiles.items():
            extent = self.grid[axis]
            if extent != 1 and tile != 1:
                needed[axis] = tile if tile and tile < _bound(extent) else None
        return needed

    def run(self) -> None:
        group = self._first()
        while not self.is_done:
            group = self._alone(group)

    def _monoid(self, image: Image, count: int) -> Monoid:
        reach = bounds.hull(*(each.bounds for each in image.values))
        return reductions.accumulating(
            self.operation.monoid, image.dtype, reach, count, self.limits
        )

    def _sink(self, monoid: Monoid, cell: Block, interleave: int) -> Sink:
        lanes = self.limits.sure_lanes if isinstance(self.limits, GpuLimits) else 1
        return Sink(
            monoid, *cell, interleave=interleave, lanes=lanes, is_atomic=self.planner.fragment
        )

    def _target(
        self, group: Group, monoid: Monoid, cells: Tiles, order: Sequence[int]
    ) -> tuple[Image, dict[str, object]]:
        """Moves on to what is left after a pass. Gives its array, and the finish of its sink."""
        self.grid = reduced(self.grid, cells)
        left = {a: t // c if t and (c := cells.get(a)) else t for a, t in self.tiles.items()}
        self.tiles = self._needed({a: t for a, t in left.items() if cells.get(a, 0) is not None})
        is_only, self.is_first, self.is_done = self.is_first, False, not self.tiles
        if self.is_done and (taken := self.ending.within(monoid, is_only)):
            return taken
        name, channels = f"{self.operation.results[0].name}_parts", group.outputs[-1].channels
        totals = tuple(build.variable("total", monoid.dtype) for _ in monoid.identity)
        target = self.planner.temporary(name, monoid.dtype, channels, self.grid, order)
        return target, {"totals": totals, "finished": totals}

    def _after(self, target: Image) -> Group:
        """The group that reads what a pass has left."""
        if self.is_done:
            self.ending.apart(target)
        graph = self.planner.graph
        return Group(f"{graph.name}_totals", graph.rank, (copy_of(target),), (target,), {})

    # In the kernel of the stencils.

    def _cell(self, stage: Image) -> Block:
        tiles, monoid = self.tiles, self.operation.monoid
        order = [axis for axis in self.planner.shapes.axes_of(self.operand) if axis in tiles]
        rows, columns = tiles.get(ROW, 1), tiles.get(COLUMN, 1)
        if not monoid.commutes:  # only the last axis can go first
            rows = rows if order[-1:] == [ROW] else 1
            columns = columns if order[-1:] == [COLUMN] else 1
        if self.planner.fragment:
            return Block(rows or _MOST_EXPORTED, columns or _MOST_EXPORTED)
        widest = self._monoid(stage, math.prod(reductions.GPU_CELL))
        return reductions.cell_for(widest, rows, columns, self.planner.interleave, self.limits)

    def _first(self) -> Group:
        planner, operand, grid = self.planner, self.operand, self.grid
        stage = operand if operand.values else copy_of(operand)
        if operand.values:
            stage = dataclasses.replace(stage, dtype=storage_type(stage.dtype, stage.values))
        cell = self._cell(stage)
        monoid = self._monoid(stage, math.prod(cell))
        images = homes = planner.claim(grid) if cell != (1, 1) else []
        is_kept = (
            operand not in planner.stored and _is_dear(operand) and planner.is_wanted_again(operand)
        )
        if is_kept:
            room = planner.temporary(stage.name, stage.dtype, stage.channels, grid)
            images, homes = [*images, dataclasses.replace(stage)], [*homes, room]
        sink = self._sink(monoid, cell, planner.interleave)
        group = planner.group([*images, stage], grid, sink=sink)
        for target, home in zip(group.targets, homes, strict=False):
            planner.keep_in(target, home)
        if not (images or planner.textures) and _is_pointwise(group) and not self._is_planar(group):
            return group
        cells: Tiles = {
            a: size for a, size in zip((ROW, COLUMN), cell, strict=True) if a in self.tiles
        }
        cells = dict(self.tiles) if planner.fragment else cells
        order = [*range(BATCH, len(grid)), DEPTH, ROW, COLUMN]
        order.insert(len(order) if planner.interleave > 1 else -3, CHANNEL)
        target, finish = self._target(group, monoid, cells, order)
        placed = {each: planner.placement(each) for each in (*group.inputs, *group.targets[:-1])}
        own = dataclasses.replace(target)
        planner.keep_in(own, target)
        placed[own] = with_column_stride(planner.placement(target), grid)
        geometry = geometry_of(
            grid, placed, planner.interleave > 1, () if planner.textures else group.centred
        )
        sink = dataclasses.replace(self._sink(monoid, cell, geometry.interleave), **finish)  # type: ignore[arg-type]
        group = dataclasses.replace(group, targets=(*group.targets[:-1], own), sink=sink)
        if isinstance(self.limits, CpuLimits) and not images and _is_pointwise(group):
            planner.add(direct_step(group, geometry, cell, self.limits))
        else:
            planner.run(group, grid, geometry)
        if is_kept:
            planner.stored[operand] = homes[-1]
        return self._after(target)

    def _is_planar(self, group: Group) -> bool:
        """Whether tiles span rows and columns that are laid out as such, and so take one pass."""
        rows, columns = (self.tiles.get(axis, 1) for axis in (ROW, COLUMN))
        order = self._in_memory(group)
        tiled = 1 not in (rows, columns) and (rows or columns) and self.operation.monoid.commutes
        return bool(tiled) and order.index(ROW) < order.index(COLUMN)

    # In kernels of their own.

    def _placements(self, group: Group) -> dict[Image, Placement]:
        return {each: self.planner.placement(each) for each in group.inputs}

    def _in_memory(self, group: Group) -> list[int]:
        """The grid's axes, from the slowest to the quickest in the largest array that is read."""
        own = self.planner.shapes.axes_of(self.operand)
        axes = [*(axis for axis in range(len(self.grid)) if axis not in own), *own]
        placements = self._placements(group).values()
        lead = max(placements, key=lambda each: math.prod(each.shape), default=None)
        return sorted(axes, key=lambda a: -abs(lead.strides[a] or math.inf)) if lead else axes

    def _alone(self, group: Group) -> Group:
        planner, order = self.planner, self._in_memory(group)
        logical = [a for a in planner.shapes.axes_of(self.operand) if a in self.tiles]
        ordered = None if self.operation.monoid.commutes else logical
        one = Pass(self.grid, self.tiles, self._placements(group), order, ordered, self.limits)
        if len(one.run) > 1:  # the first of the axes stands for them all
            merged = {**dict.fromkeys(one.run, 1), one.run[0]: one.extent}
            self.grid = changed(self.grid, merged)
        cells = dict.fromkeys(one.run[:1], one.length if one.is_cut else None)
        monoid = self._monoid(group.outputs[-1], _bound(one.length))
        target, finish = self._target(group, monoid, cells, order)
        own = dataclasses.replace(target)
        planner.keep_in(own, target)
        sink = dataclasses.replace(self._sink(monoid, Block(1, 1), 1), **finish)  # type: ignore[arg-type]
        group = dataclasses.replace(group, targets=(own,), sink=sink)
        planner.add(one.step(group, planner.placement(own)))
        return self._after(target)
