"""One pass of a reduction in a kernel of its own: which axes it takes, and how it sees memory."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from tilewise.ir.graph import CHANNEL, Image, Shape
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import TileSizes
from tilewise.ir.symbolic_int import Formula
from tilewise.lower.signature import Signature
from tilewise.ops.reduce import cpu, gpu, plain
from tilewise.plan.choices import Choices
from tilewise.plan.placements import SHORT_ROW, Placement, axes_in, geometry_of, runs_of
from tilewise.plan.planner import Planner
from tilewise.plan.target import Target
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule import reductions
from tilewise.schedule.cpu import split_cells
from tilewise.schedule.geometry import CHUNK, Geometry, variant_of
from tilewise.schedule.groups import Group
from tilewise.schedule.narrowing import narrowed
from tilewise.schedule.reductions import cell_facts
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits, GpuLimits, Limits

_AxisNumbers = list[int]


def with_cell(group: Group, cell: Block, geometry: Geometry, is_bound: bool = False) -> Group:
    assert group.reduction is not None
    reduction = dataclasses.replace(
        group.reduction,
        rows=cell.rows,
        columns=cell.columns,
        interleave=geometry.interleave,
        is_sized_at_launch=is_bound,
    )
    return dataclasses.replace(group, reduction=reduction)


def launch_on_the_cpu(
    planner: Planner, group: Group, geometry: Geometry, cell: Block, may_vary: bool = False
) -> None:
    """Launches a pass. With `may_vary` the cell is an argument, so one kernel serves many sizes."""
    limits = planner.limits
    assert isinstance(limits, CpuLimits)
    bound = reductions.cpu_bound(cell, geometry.interleave) if may_vary else None
    group = narrowed(with_cell(group, bound or cell, geometry, bound is not None))
    signature = Signature(group, variant_of(group, geometry, wants_alignment=False))
    task, tasks, threads = split_cells(group, cell, geometry, limits, thread_count())
    sizes = cpu.sizes(signature)
    arguments = signature.arguments(geometry)
    arguments.update(zip(sizes, (*task, *cell), strict=True))
    lowering = functools.partial(cpu.lower, group, signature, limits, sizes)
    planner.launch(group.name, lowering, arguments, tasks, threads, cell_facts(cell))


def _shares(
    group: Group, geometry: Geometry, length: int, downwards: bool, target: Target
) -> reductions.Shares:
    limits = target.limits
    assert group.reduction is not None and isinstance(limits, GpuLimits)
    is_cut = length != (geometry.height if downwards else geometry.width)
    inputs = zip(group.inputs, variant_of(group, geometry, True).patterns, strict=False)
    wide = all(p.aligned or p.period or (p.step and each.dtype.size < 4) for each, p in inputs)
    if downwards:
        wide = wide and geometry.row_length >= CHUNK
    else:
        wide = wide and length >= CHUNK and not (is_cut and length % CHUNK)
    beside = geometry.row_length if downwards else None
    typical = reductions.usual_extent(geometry, length)
    is_small = False
    if not any(isinstance(each, Formula) for each in (geometry.layers, *geometry.extents)):
        is_small = geometry.layers * geometry.height * geometry.row_length <= reductions.GPU_SMALL
        wide = wide and not target.is_export
    else:
        is_alone = not isinstance(geometry.layers * (beside or 1), Formula)
        is_open = is_alone and isinstance(length, Formula)
        wide, typical = False, reductions.EXPORTED_LENGTH if is_open else typical
    beside = beside and reductions.usual_extent(geometry, beside)
    shares = reductions.shares_for(
        group.reduction.monoid, typical, beside, geometry.interleave, wide, is_small, limits
    )
    is_long = shares.is_long or isinstance(length, Formula)
    return dataclasses.replace(shares, is_long=is_long, is_cut=is_cut)


def _launch_on_a_gpu(
    planner: Planner, group: Group, geometry: Geometry, cell: Block, downwards: bool, is_first: bool
) -> None:
    limits = planner.limits
    assert isinstance(limits, GpuLimits)
    length, extent = (cell.rows, geometry.height) if downwards else (cell.columns, geometry.width)
    group = with_cell(group, Block(0, 0), geometry, is_bound=True)
    assert group.reduction is not None
    usual = _shares(group, geometry, length, downwards, planner.target)
    if planner.target.is_export:
        _export(planner, group, geometry, usual, length, is_first)
        return
    others = functools.partial(
        reductions.other_shares, usual, group.reduction.monoid, geometry.interleave, limits
    )
    shares = planner.choices.choose("reduce", usual, others, reductions.Shares.in_words)
    signature = Signature(group, planner.target.variant(group, geometry))
    sizes = gpu.CellParameters.of(signature)
    in_a_layer = ceiling(extent, length) if shares.is_cut else 1
    cells = in_a_layer * geometry.layers
    groups = ceiling(cells, shares.cells)
    across = ceiling(geometry.row_length, shares.beside * shares.width)
    arguments = signature.arguments(geometry)
    arguments.update(zip(sizes, (length, in_a_layer, cells), strict=True))
    grid = (across, groups, 1) if downwards else (groups, 1, 1)
    sharing = f"{shares.along} thread(s) to a cell, {shares.width} value(s) to a load"
    facts = {**cell_facts(cell), "sharing": sharing}
    lowering = functools.partial(gpu.lower, group, signature, shares, limits, sizes)
    planner.launch(group.name, lowering, arguments, grid, shares.threads, facts)


def _export(
    planner: Planner,
    group: Group,
    geometry: Geometry,
    shares: reductions.Shares,
    length: int,
    is_first: bool,
) -> None:
    limits, columns = planner.limits, geometry.row_length if shares.downwards else 1
    assert group.reduction is not None and isinstance(limits, GpuLimits)
    extent = geometry.height if shares.downwards else geometry.width
    count = geometry.layers * columns * (ceiling(extent, length) if shares.is_cut else 1)
    if count == 1 or (shares.along > limits.simd_width and not shares.downwards):
        shares = dataclasses.replace(shares, cells=1)
    if not is_first and (count == 1 or group.reduction.monoid.is_exact):  # the totals are few
        shares = dataclasses.replace(shares, loads=1, is_long=False)
    signature = Signature(group, planner.target.plain_variant(group, geometry))
    (layers,) = signature.counts("layers")
    cells = plain.Cells(length if shares.is_cut else 0, columns != 1, geometry.layers != 1)
    lowering = functools.partial(plain.lower, group, signature, shares, cells, limits, layers)
    arguments = {**signature.arguments(geometry), layers: geometry.layers}
    groups = ceiling(count, shares.cells * shares.beside), 1, 1
    planner.launch(group.name, lowering, arguments, groups, shares.threads)


class ReductionPass:
    """A pass that combines `length` values at a time along `run`, a run of contiguous axes.

    If no axis lies inside the run, or only a few channels, the kernel sees it as a row's pixels.
    Otherwise it sees it as rows, and combines down the columns.
    """

    def __init__(
        self,
        grid: Shape,
        tiles: TileSizes,
        arrays: Mapping[Image, Placement],
        order: Sequence[int],
        kept_order: _AxisNumbers,
        limits: Limits,
    ) -> None:
        """`order` has the axes as they lie in memory; `kept_order`, as they must be combined."""
        self.grid, self.arrays, self.limits = grid, arrays, limits
        self._axes = axes_in(grid, arrays.values())
        axes = [axis for axis in order if grid[axis] != 1]
        runs: list[_AxisNumbers] = []
        for axis in (each for each in axes if each in tiles):
            before = runs[-1][-1] if runs else axis
            follows = not kept_order or kept_order.index(axis) == kept_order.index(before) + 1
            both_whole = runs and tiles[before] is tiles[axis] is None
            if both_whole and follows and self._axes[before].continues(self._axes[axis]):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if kept_order:
            self.run = next(run for run in runs if kept_order[-1] in run)
        else:  # the run that leaves least for later
            self.run = max(runs[::-1], key=lambda r: tiles[r[0]] or self._size(r), default=[])
        self.extent, self.tile = self._size(self.run), tiles[self.run[0]] if self.run else None
        self.length = self.tile or self.extent
        self.kept = [axis for axis in axes if axis not in self.run]
        self.inner = axes[axes.index(self.run[-1]) + 1 :] if self.run else axes
        self.channels = self._channels()

    @property
    def is_cut(self) -> bool:
        return bool(self.tile) or self.length != self.extent

    def _size(self, axes: _AxisNumbers) -> int:
        return math.prod(self.grid[axis] for axis in axes)

    def _last_joined(self, order: _AxisNumbers, destination: Placement) -> _AxisNumbers:
        axes = axes_in(self.grid, (*self.arrays.values(), destination))
        return runs_of(axes, order)[-1] if order else []

    def _channels(self) -> int:
        """Returns 1 if the run is innermost, the count of a few interleaved channels, or else 0."""
        if not self.inner:
            return 1
        count = self.grid[self.inner[0]]
        if not self.run or self.inner[1:] or isinstance(count, Formula):
            return 0
        steps = {(a.strides[self.run[-1]], a.strides[self.inner[0]]) for a in self.arrays.values()}
        is_flat = steps - {(0, 1), (0, 0)} == {(count, 1)}
        is_flat &= all(each.planes == 1 for each in self.arrays)
        return count if is_flat and count <= self.limits.most_interleaved else 0

    def cut(self, choices: Choices | None, may_grow: bool) -> None:
        """Shortens the cells if that keeps more cores busy. `choices` may set their length.

        With `may_grow`, an exported axis that gives only a few results is taken to be long.
        """
        limits = self.limits
        length, results = int(self.length), self._size(self.kept)
        if may_grow and isinstance(self.length, Formula) and not isinstance(results, Formula):
            length = reductions.EXPORTED_LENGTH
        cells = int(results) * ceiling(int(self.extent), int(self.length))
        part = reductions.part_of(length, cells, self.channels, int(self._size(self.inner)), limits)
        if part and choices and isinstance(limits, GpuLimits):
            others = [each for each in (2 * part, part // 2, 4 * part) if each < length]
            part = choices.choose("cut", part, lambda: others, "parts of {}".format)
        if part and self.tile:
            part = reductions.divisor_of(self.tile, part)
        self.length = part if part and part > 1 else self.length

    def launch(self, planner: Planner, group: Group, is_first: bool) -> None:
        limits, channels, inner, extent = self.limits, self.channels, self.inner, self.extent
        destination, on_a_gpu = (
            planner.placement(group.destinations[-1]),
            isinstance(limits, GpuLimits),
        )
        apart = destination.strides[self.run[0]] if self.is_cut else None
        if channels > 1 and (destination.strides[inner[0]] != 1 or apart not in (None, channels)):
            # The channels are not stored together. A CPU's lanes are then better along the run.
            channels, inner = (0, inner) if on_a_gpu or self.length < SHORT_ROW else (1, [])
        beside = inner if channels else self._last_joined(inner, destination)
        outer = [axis for axis in self.kept if axis not in beside]
        lines = self._last_joined(outer, destination)
        is_tiled = self._lie_end_to_end(lines, channels, destination, planner.target.is_export)
        if is_tiled:
            outer, apart = outer[: -len(lines)], destination.strides[lines[-1]]
            extent = extent * self._size(lines)
        # A GPU thread finds its own index in the batch. The CPU is better off with a loop.
        lines = lines if channels and not (is_tiled or on_a_gpu) else []
        batch = [axis for axis in outer if axis not in lines]
        sides = (
            (self._size(lines), extent, channels) if channels else (extent, self._size(beside), 1)
        )
        shape = 1, *sides, *(self.grid[axis] for axis in batch)

        def seen(array: Placement, along: int | None = None) -> Placement:
            sideways, down, run_step = (
                array.strides[a[-1]] if a else 0 for a in (beside, lines, self.run)
            )
            along, planes = run_step if along is None else along, array.strides[CHANNEL]
            steps = (
                (down, along, sideways if beside else planes)
                if channels
                else (along, sideways, planes)
            )
            return array._replace(
                shape=shape, strides=(0, *steps, *(array.strides[a] for a in batch))
            )

        placed = {image: seen(each) for image, each in self.arrays.items()}
        (result,) = group.destinations
        pixel = max(channels, result.planes if destination.strides[CHANNEL] == 1 else 1)
        placed[result] = seen(destination, pixel if apart is None else apart)
        geometry = geometry_of(shape, placed, channels > 1, group.inputs)
        cell = Block(1, self.length) if channels else Block(self.length, 1)
        group = dataclasses.replace(group, rank=1 if on_a_gpu and channels else 2)
        if not isinstance(limits, GpuLimits):
            launch_on_the_cpu(planner, group, geometry, cell, may_vary=True)
        elif is_tiled:  # a stencil's kernel gives each thread several cells
            planner.launch_group(with_cell(group, cell, geometry), shape, geometry)
        else:
            _launch_on_a_gpu(planner, group, geometry, cell, not channels, is_first)

    def _lie_end_to_end(
        self, lines: _AxisNumbers, channels: int, destination: Placement, is_export: bool
    ) -> bool:
        """Whether the cells of `lines` are short and contiguous, like tiles of one long axis."""
        if not (lines and self.run) or self.is_cut or is_export:
            return False
        if isinstance(self.limits, GpuLimits):
            pixel = sum(each.dtype.size * each.planes for each in self.arrays)
            is_short = 0 < self.length * channels * pixel <= reductions.GPU_SHORT_CELL
        else:
            factors = reductions.factors_to_shuffle(self.length, channels)
            is_short = not channels or factors is not None
        line, run = lines[-1], self.run[-1]
        in_a_row = self._axes[line].continues(self._axes[run]._replace(extent=self.extent))
        return is_short and in_a_row and (channels <= 1 or destination.strides[line] == channels)
