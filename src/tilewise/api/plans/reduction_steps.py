"""A pointwise group with a sink, as a launch."""

import dataclasses
import functools

from tilewise.api.plans.choices import Choices
from tilewise.api.plans.steps import Step
from tilewise.dtypes import I32
from tilewise.ir.counts import ceiling
from tilewise.ir.formulas import Formula
from tilewise.ir.limits import CpuLimits, GpuLimits
from tilewise.lower.cpu import reduction as cpu_reduction
from tilewise.lower.gpu import reduction as gpu_reduction
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.lower.signature import Signature
from tilewise.runtime.device import Dispatch
from tilewise.runtime.workers import thread_count
from tilewise.schedule import cpu, reductions
from tilewise.schedule.geometry import CHUNK, Geometry, variant_of
from tilewise.schedule.groups import Group
from tilewise.schedule.narrowing import narrowed
from tilewise.schedule.schedules import Block


def with_cell(group: Group, cell: Block, geometry: Geometry, is_bound: bool = False) -> Group:
    assert group.sink is not None
    sink = dataclasses.replace(
        group.sink,
        rows=cell.rows,
        columns=cell.columns,
        interleave=geometry.interleave,
        is_sized_at_launch=is_bound,
    )
    return dataclasses.replace(group, sink=sink)


def cell_facts(cell: Block) -> dict[str, str]:
    return {"reduction": f"cells of {int(cell.rows):,} x {int(cell.columns):,} pixels"}


def cpu_step(
    group: Group, geometry: Geometry, cell: Block, limits: CpuLimits, may_vary: bool = False
) -> Step:
    """With `may_vary` the cell follows the image's size, and one kernel serves many."""
    bound = reductions.cpu_bound(cell, geometry.interleave) if may_vary else None
    group = narrowed(with_cell(group, bound or cell, geometry, bound is not None))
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
        facts=cell_facts(cell),
    )


def _shares(
    group: Group, geometry: Geometry, length: int, downwards: bool, limits: GpuLimits
) -> reductions.Shares:
    assert group.sink is not None
    is_cut = length != (geometry.height if downwards else geometry.width)
    inputs = zip(group.inputs, variant_of(group, geometry, True).forms, strict=False)
    wide = all(f.aligned or f.period or (f.step and each.dtype.size < 4) for each, f in inputs)
    if downwards:
        wide = wide and geometry.row_length >= CHUNK
    else:
        wide = wide and length >= CHUNK and not (is_cut and length % CHUNK)
    beside, typical = geometry.row_length if downwards else None, int(length)
    is_small = False
    if not _is_general(geometry):
        is_small = geometry.layers * geometry.height * geometry.row_length <= reductions.GPU_SMALL
    else:
        is_alone = not isinstance(geometry.layers * (beside or 1), Formula)
        is_open = is_alone and isinstance(length, Formula)
        wide, typical = False, reductions.EXPORTED_LENGTH if is_open else typical
    shares = reductions.shares_for(
        group.sink.monoid, typical, beside, geometry.interleave, wide, is_small, limits
    )
    is_long = shares.is_long or isinstance(length, Formula)
    return dataclasses.replace(shares, is_long=is_long, is_cut=is_cut)


def _is_general(geometry: Geometry) -> bool:
    return any(isinstance(each, Formula) for each in (geometry.layers, *geometry.extents))


def gpu_step(
    group: Group,
    geometry: Geometry,
    cell: Block,
    downwards: bool,
    limits: GpuLimits,
    choices: Choices,
) -> Step:
    length, extent = (cell.rows, geometry.height) if downwards else (cell.columns, geometry.width)
    group = with_cell(group, Block(0, 0), geometry, is_bound=True)
    assert group.sink is not None
    usual = _shares(group, geometry, length, downwards, limits)
    others = functools.partial(
        reductions.other_shares, usual, group.sink.monoid, geometry.interleave, limits
    )
    shares = choices.choose("reduce", usual, others, reductions.Shares.in_words)
    variant = variant_of(group, geometry, True)
    signature = Signature(
        group, variant._replace(index_type=I32) if _is_general(geometry) else variant
    )
    sizes, in_a_layer = (
        gpu_reduction.Sizes.of(signature),
        ceiling(extent, length) if shares.is_cut else 1,
    )
    cells = in_a_layer * geometry.layers
    groups = ceiling(cells, shares.cells)
    across = ceiling(geometry.row_length, shares.beside * shares.width)
    fixed = *signature.sizes_for(geometry), length, in_a_layer, cells
    grid = (across, groups, 1) if downwards else (groups, 1, 1)
    sharing = f"{shares.along} thread(s) to a cell, {shares.width} value(s) to a load"
    return Step(
        group.name,
        f"reduction {shares} {signature.variant}\n{group.text}",
        functools.partial(gpu_reduction.lower, group, signature, shares, limits, sizes),
        tuple(signature.sources.values()),
        Dispatch((*signature.parameters, *sizes, *FIRST_GROUP), fixed, grid, shares.threads),
        limits,
        facts={**cell_facts(cell), "sharing": sharing},
    )
