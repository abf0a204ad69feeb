"""One pass of a reduction as a kernel of its own: which axes it takes, and how it sees memory."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence

from tilewise.api.plans.placements import Placement, geometry_of
from tilewise.api.plans.steps import Step
from tilewise.dtypes import I32
from tilewise.ir.formulas import Formula, ceiling
from tilewise.ir.limits import CpuLimits, GpuLimits, Limits
from tilewise.ir.reductions import Tiles
from tilewise.ir.shapes import changed
from tilewise.ir.stages import CHANNEL, COLUMN, Image, Shape
from tilewise.lower.cpu import reduction as cpu_reduction
from tilewise.lower.cpu.cells import factors_to_shuffle
from tilewise.lower.gpu import reduction as gpu_reduction
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.lower.signature import Signature
from tilewise.runtime.device import Dispatch
from tilewise.runtime.workers import thread_count
from tilewise.schedule import cpu, reductions
from tilewise.schedule.geometry import CHUNK, Geometry, variant_of
from tilewise.schedule.groups import Group
from tilewise.schedule.reductions import divisor_of, power_of_two
from tilewise.schedule.schedules import Block

Axes = list[int]
_CPU_RUN_CLASSES = (8, 16, 32, 64, 512, reductions.CPU_RUN)
"""Bounds on a cell's width, for each of which there is one kernel."""


def with_column_stride(target: Placement, grid: Shape) -> Placement:
    """One column of results still lies as flattened rows do."""
    if target.shape[COLUMN] != 1:
        return target
    return target._replace(strides=changed(target.strides, {COLUMN: grid[CHANNEL]}))


class Pass:
    """It combines `length` values at a time along the axes `run`, which are as one in memory."""

    def __init__(
        self,
        grid: Shape,
        tiles: Tiles,
        arrays: Mapping[Image, Placement],
        order: Sequence[int],
        ordered: Axes | None,
        limits: Limits,
    ) -> None:
        """`order` has the axes as they lie in memory; `ordered`, any order to reduce them in."""
        self.grid, self.arrays, self.limits = grid, arrays, limits
        axes = [axis for axis in order if grid[axis] != 1]
        runs: list[Axes] = []
        for axis in (each for each in axes if each in tiles):
            before = runs[-1][-1] if runs else axis
            follows = not ordered or ordered.index(axis) == ordered.index(before) + 1
            both_whole = runs and tiles[before] is tiles[axis] is None
            if both_whole and follows and self._join(before, axis, arrays.values()):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if ordered:
            self.run = next(run for run in runs if ordered[-1] in run)
        else:  # the one that leaves least for later
            self.run = max(runs[::-1], key=lambda r: tiles[r[0]] or self._size(r), default=[])
        self.extent = self._size(self.run)
        self.kept = [axis for axis in axes if axis not in self.run]
        self.inner = [
            a for a in self.kept if not self.run or axes.index(a) > axes.index(self.run[-1])
        ]
        self.channels = self._channels()
        tile = tiles[self.run[0]] if self.run else None
        self.length = self._length(tile)
        self.is_cut = bool(tile) or self.length != self.extent

    def _size(self, axes: Axes) -> int:
        return math.prod(self.grid[axis] for axis in axes)

    def _join(self, outer: int, inner: int, arrays: Collection[Placement]) -> bool:
        return all(a.strides[outer] == a.strides[inner] * self.grid[inner] for a in arrays)

    def _last_joined(self, axes: Axes, arrays: Collection[Placement]) -> Axes:
        first = len(axes) - 1
        while first > 0 and self._join(axes[first - 1], axes[first], arrays):
            first -= 1
        return axes[max(first, 0) :]

    def _channels(self) -> int:
        """1 if the run is innermost; or the few values that follow each of its; or else 0."""
        if not self.inner:
            return 1
        count = self.grid[self.inner[0]]
        if not self.run or self.inner[1:] or isinstance(count, Formula):
            return 0
        steps = {(a.strides[self.run[-1]], a.strides[self.inner[0]]) for a in self.arrays.values()}
        alike = all(image.planes == 1 for image in self.arrays)
        return (
            count
            if count <= reductions.MOST_INTERLEAVED
            and alike
            and steps - {(0, 1), (0, 0)} == {(count, 1)}
            else 0
        )

    def _length(self, tile: int | None) -> int:
        """Shorter than the tile where that is needed to keep every core busy."""
        length, limits = tile or self.extent, self.limits
        if isinstance(limits, CpuLimits):
            part = reductions.CPU_RUN if self.channels else reductions.CPU_BAND
            is_long = length > part
        else:
            beside = (
                1
                if self.channels
                else min(
                    power_of_two(ceiling(int(self._size(self.inner)), CHUNK)), reductions.GPU_BESIDE
                )
            )
            turns = reductions.GPU_SHARE * reductions.GPU_THREADS // beside
            part = turns * CHUNK // power_of_two(self.channels) if self.channels else turns
            per_group = beside * CHUNK if not self.channels else self.channels
            groups = int(self._size(self.kept)) * ceiling(int(self.extent), int(length)) / per_group
            is_long = length > 2 * part and groups < reductions.GPU_GROUPS_A_CORE * limits.cores
        if not is_long:
            return length
        if tile is None:
            return part
        divisor = divisor_of(tile, part)
        return divisor if divisor > 1 else tile

    def step(self, group: Group, target: Placement) -> Step:
        """`group` has its sink, but for the cell; `target` is where its results lie."""
        on_cpu, inner = isinstance(self.limits, CpuLimits), self.inner
        arrays = [*self.arrays.values(), target]
        cells = target.strides[self.run[0]] if self.is_cut else None
        channels = self.channels
        if channels > 1 and (target.strides[inner[0]] != 1 or cells not in (None, channels)):
            channels = 0
        beside = inner if channels else self._last_joined(inner, arrays)
        outer = [axis for axis in self.kept if axis not in beside]
        lines, extent = self._last_joined(outer, arrays) if on_cpu else [], self.extent
        is_short = not channels or factors_to_shuffle(self.length, channels) is not None
        if lines and self.run and not self.is_cut and is_short:
            # Short cells that lie end to end are the tiles of one long axis.
            first = self.run[-1]
            in_a_row = all(a.strides[lines[-1]] == a.strides[first] * extent for a in arrays[:-1])
            if in_a_row and (channels <= 1 or target.strides[lines[-1]] == channels):
                outer, cells = outer[: -len(lines)], target.strides[lines[-1]]
                extent, lines = extent * self._size(lines), []
        lines = lines if channels else []
        batch = [axis for axis in outer if axis not in lines]

        def seen(placement: Placement, along: int) -> Placement:
            sideways, down = (placement.strides[a[-1]] if a else 0 for a in (beside, lines))
            planes = placement.strides[CHANNEL]
            steps = (
                (down, along, sideways if beside else planes)
                if channels
                else (along, sideways, planes)
            )
            strides = 0, *steps, *(placement.strides[axis] for axis in batch)
            return Placement(shape, strides, placement.skew)

        sides = (
            (self._size(lines), extent, channels) if channels else (extent, self._size(beside), 1)
        )
        shape = 1, *sides, *(self.grid[axis] for axis in batch)
        placed = {
            image: seen(each, each.strides[self.run[-1]] if self.run else 0)
            for image, each in self.arrays.items()
        }
        together = group.targets[0].planes if target.strides[CHANNEL] == 1 else 1
        placed[group.targets[0]] = seen(target, max(channels, together) if cells is None else cells)
        geometry = geometry_of(shape, placed, channels > 1, group.inputs)
        cell = Block(1, self.length) if channels else Block(self.length, 1)
        rank = 1 if channels and not on_cpu else 2
        group = dataclasses.replace(group, rank=rank)
        if isinstance(self.limits, GpuLimits):
            return _on_a_gpu(group, geometry, self.length, not channels, self.limits)
        return step_for(group, geometry, cell, self.limits)


def _facts(cell: Block) -> dict[str, str]:
    return {"reduction": f"cells of {int(cell.rows):,} x {int(cell.columns):,} pixels"}


def step_for(group: Group, geometry: Geometry, cell: Block, limits: CpuLimits) -> Step:
    """On the CPU, for a pointwise group with a sink."""
    assert group.sink is not None
    interleave, bound = geometry.interleave, cell
    at_launch = group.sink.rows * group.sink.columns == 1 and cell != (1, 1)
    if at_launch and cell.rows > 1:
        bound = Block(max(reductions.CPU_BAND, cell.rows), 1)
    elif at_launch and factors_to_shuffle(cell.columns, interleave) is None:
        bound = Block(1, next((n for n in _CPU_RUN_CLASSES if n >= cell.columns), cell.columns))
    else:
        at_launch = False
    sink = dataclasses.replace(
        group.sink,
        rows=bound.rows,
        columns=bound.columns,
        interleave=interleave,
        is_sized_at_launch=at_launch,
    )
    group = cpu.prepare(dataclasses.replace(group, sink=sink))
    signature = Signature(group, variant_of(group, geometry, wants_alignment=False))
    task, tasks, threads = cpu.split_cells(group, cell, geometry, limits, thread_count())
    sizes = cpu_reduction.sizes(signature)
    fixed = *signature.sizes_for(geometry), *task, *cell
    return Step(
        group.name,
        f"reduction {signature.variant}\n{group.text}",
        functools.partial(cpu_reduction.lower, group, signature, limits, sizes),
        tuple(signature.sources.values()),
        Dispatch((*signature.parameters, *sizes), fixed, tasks, threads),
        limits,
        facts=_facts(cell),
    )


def _on_a_gpu(
    group: Group, geometry: Geometry, length: int, downwards: bool, limits: GpuLimits
) -> Step:
    assert group.sink is not None
    variant = variant_of(group, geometry, wants_alignment=True)
    extent = geometry.height if downwards else geometry.width
    inputs = zip(group.inputs, variant.forms, strict=False)
    wide = all(
        form.aligned or form.period or (form.step and each.dtype.size < 4) for each, form in inputs
    )
    wide = wide and (downwards or length == extent or length % CHUNK == 0)
    wide = wide and (geometry.row_length if downwards else length) >= CHUNK
    if any(isinstance(each, Formula) for each in (geometry.layers, *geometry.extents)):
        variant, wide = variant._replace(index_type=I32), False
    beside = geometry.row_length if downwards else None
    shares = reductions.shares_for(
        group.sink.monoid, length, beside, geometry.interleave, wide, limits
    )
    shares = dataclasses.replace(shares, is_long=shares.is_long or isinstance(length, Formula))
    signature = Signature(group, variant)
    sizes, in_a_layer = (
        gpu_reduction.Sizes.of(signature),
        1 if length == extent else ceiling(extent, length),
    )
    cells = in_a_layer * geometry.layers
    groups = ceiling(cells, shares.cells)
    across = ceiling(geometry.row_length, shares.beside * shares.width)
    fixed = *signature.sizes_for(geometry), length, in_a_layer, cells
    grid = (across, groups, 1) if downwards else (groups, 1, 1)
    return Step(
        group.name,
        f"reduction {shares} {variant}\n{group.text}",
        functools.partial(gpu_reduction.lower, group, signature, shares, limits, sizes),
        tuple(signature.sources.values()),
        Dispatch((*signature.parameters, *sizes, *FIRST_GROUP), fixed, grid, shares.threads),
        limits,
        facts={
            **_facts(Block(length, 1) if downwards else Block(1, length)),
            "sharing": f"{shares.along} thread(s) along each, {shares.width} value(s) a load",
        },
    )
