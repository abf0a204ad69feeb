"""Plans a sweep as a wavefront, with a launch for each band of rows; and plans backtracking."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import graph
from tilewise.ir.expr import Expr
from tilewise.ir.graph import BATCH, CHANNEL, Access, Image, Shape, copy_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import Backtrack, Sweep, new_counter
from tilewise.ir.shapes import changed
from tilewise.ir.traverse import walk
from tilewise.lower.builder import KernelBody
from tilewise.lower.signature import Signature
from tilewise.ops.sweep import cpu, gpu, gpu_backtrack, plain, schedule
from tilewise.ops.sweep.common import BAND, SIZES, Recurrence
from tilewise.ops.sweep.schedule import Bands, GpuOption, PlainSweep
from tilewise.ops.sweep.trace import name_of
from tilewise.plan.planner import Planner
from tilewise.plan.transpose import (
    SHORTEST_SIDE,
    AxisPermutation,
    copy_transposed,
    row_major_temporary,
)
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule.bindings import usage_of_arrays
from tilewise.schedule.cost import work_of
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.geometry import Geometry
from tilewise.schedule.groups import Group
from tilewise.schedule.narrowing import narrowed
from tilewise.schedule.staging import rewritten
from tilewise.targets.limits import CpuLimits, GpuLimits

_MOST_FEEDS = 4
"""The most feeds to materialize, since each is an array to write and to read again."""
_STEPS_WORTH_A_THREAD = 20_000


def plan_sweep(planner: Planner, sweep: Sweep) -> None:
    grid, count = planner.shapes.grid(sweep.outputs[0]), len(sweep.outputs)
    wanted = [number for number, result in enumerate(sweep.outputs) if planner.is_live(result)]
    results = [planner.allocate(sweep.outputs[number]) for number in wanted]
    edges = [_edge_for(planner, sweep, row) for row in sweep.last_rows]
    if 0 in grid:
        return
    images = [*(sweep.operands[number] for number in wanted), *sweep.operands[count:]]
    budget = planner.budget.less(usage_of_arrays(written=len(results) + len(edges)))
    group = planner.fuse(images, grid, budget=budget, single_phase=True)
    group = dataclasses.replace(group, name=sweep.name, destinations=(*results, *edges))
    recurrence = Recurrence(group, sweep.carries, sweep.previous_row, sweep.direction.reverse)
    recurrence = _with_feeds_materialized(planner, recurrence, grid)
    along, across = sweep.direction.along, _across(sweep, recurrence, grid)
    recurrence, stand_ins = _in_rows(planner, recurrence, along, across)
    permutation = AxisPermutation(planner, grid, along, across)
    group = permutation.group(recurrence.group)
    recurrence = dataclasses.replace(recurrence, group=group)
    if planner.target.is_export:
        _export(planner, recurrence, permutation, any(map(planner.is_live, sweep.last_rows)))
    else:
        _launch(planner, recurrence, permutation)
    for result in (each for each in results if each in stand_ins):
        copy_transposed(planner, stand_ins[result], result, across, along)


def _in_rows(
    planner: Planner, recurrence: Recurrence, along: int, across: int
) -> tuple[Recurrence, dict[Image, Image]]:
    """Replaces transposed arrays with row-major stand-ins, and fills those of the inputs."""
    group, stand_ins = recurrence.group, {}
    for array in (*group.inputs, *recurrence.body.destinations):
        shape, strides, *_ = planner.placement(array)
        is_large = min(shape[along], shape[across]) >= SHORTEST_SIDE
        if (
            is_large
            and not planner.is_texture(array)
            and abs(strides[along]) < abs(strides[across])
        ):
            grid = shape if planner.graph.channels_alike else changed(shape, {CHANNEL: 1})
            planner.shapes.note(array, shape)
            stand_ins[array] = row_major_temporary(planner, array, grid, along, across)
            if array in group.inputs:
                copy_transposed(planner, array, stand_ins[array], along, across)
    return dataclasses.replace(recurrence, group=rewritten(group, arrays=stand_ins)), stand_ins


def _edge_for(planner: Planner, sweep: Sweep, last_row: Image) -> Image:
    """Allocates the two rows through which a band hands on to the next. `last_row` is the first."""
    grid, (along, across, _) = planner.shapes.grid(last_row), sweep.direction
    edge = row_major_temporary(planner, last_row, changed(grid, {along: 2}), along, across)
    planner.view(last_row, edge, planner.placement(edge).cut_to(planner.shapes(last_row)))
    return edge


def _across(sweep: Sweep, recurrence: Recurrence, grid: Shape) -> int:
    """Returns the axis that runs across the sweep. For a batch of signals, it is the batch."""
    gathers = any(read.op == "read_at" for read in recurrence.group.phases[0].reads)
    is_signal = recurrence.group.rank == 1 and not recurrence.reach.columns and not gathers
    return len(grid) - 1 if is_signal and len(grid) > BATCH else sweep.direction.across


def _feeds(recurrence: Recurrence) -> list[Expr]:
    """Returns the body's largest parts that read images but not the previous row.

    These *feeds* can be computed for all rows in parallel. Plain reads of a pixel are left out.
    """
    values = recurrence.body.phases[0].values
    waiting = set(recurrence.above)
    reading: set[Expr] = set()
    for expr in (nodes := walk(values)):
        if not waiting.isdisjoint(expr.args):
            waiting.add(expr)
        if expr.is_read or not reading.isdisjoint(expr.args):
            reading.add(expr)
    used = (*values, *(arg for expr in nodes if expr in waiting for arg in expr.args))
    return [
        each
        for each in dict.fromkeys(used)
        if each in reading
        and each not in waiting
        and not each.scopes
        and not (each.op == "read" and each.attr.border is None)
    ]


def _with_feeds_materialized(planner: Planner, recurrence: Recurrence, grid: Shape) -> Recurrence:
    feeds, group = _feeds(recurrence), recurrence.group
    added = usage_of_arrays(written=len(feeds) + len(group.destinations))
    if not (0 < len(feeds) <= _MOST_FEEDS and planner.budget.after(group).holds(added)):
        return recurrence
    images = [
        Image(name_of(each, group.names) or "feed", storage_type(each.dtype, [each]), None, (each,))
        for each in feeds
    ]
    work = work_of(recurrence.part(images).phases[0])
    if not schedule.is_worth_storing(work, recurrence.reach, isinstance(planner.limits, GpuLimits)):
        return recurrence
    channels = 1 if planner.graph.channels_alike and recurrence.edges[0].channels else None
    arrays = [planner.temporary(each.name, each.dtype, channels, grid) for each in images]
    feeding = dataclasses.replace(recurrence.part(images, arrays), name=f"{group.name}_feed")
    planner.launch_group(feeding, grid)
    became = {
        feed: graph.read(Access(array, 0, None), feed.dtype)
        for feed, array in zip(feeds, arrays, strict=True)
    }
    return dataclasses.replace(recurrence, group=rewritten(group, replacements=became))


class _Kernel(NamedTuple):
    lowering: functools.partial[KernelBody]
    bands: Bands
    threads: int
    method: str
    """What `tw.explain` says of it."""


def _launch(planner: Planner, recurrence: Recurrence, permutation: AxisPermutation) -> None:
    limits = planner.limits
    if isinstance(limits, CpuLimits):
        recurrence = dataclasses.replace(recurrence, group=narrowed(recurrence.group))
    may_flatten = recurrence.reach.columns * planner.interleave <= schedule.widest_reach(limits)
    signature, geometry = permutation.signature(recurrence.group, may_flatten)
    choose = _on_the_cpu if isinstance(limits, CpuLimits) else _on_a_gpu
    lowering, bands, threads, method = choose(planner, recurrence, signature, geometry)
    tiles = ceiling(geometry.row_length, bands.tile), 1, geometry.layers
    facts = {"sweep": f"bands of up to {bands.rows:,} rows in tiles {bands.tile:,} wide; {method}"}
    with planner.host_loop(ceiling(geometry.height, bands.rows)) as (body, band):
        arguments = signature.arguments(geometry) | {BAND: band}
        arguments.update(zip(SIZES, bands, strict=True))
        body.launch(recurrence.group.name, lowering, arguments, tiles, threads, facts)


def _on_the_cpu(
    planner: Planner, recurrence: Recurrence, signature: Signature, geometry: Geometry
) -> _Kernel:
    assert isinstance(planner.limits, CpuLimits)
    reach = recurrence.reach.in_elements(geometry.interleave)
    work = work_of(recurrence.body.phases[0])
    usual = schedule.cpu_lanes(geometry, reach, work, planner.limits)
    lanes = planner.choices.choose(
        "sweep", usual, lambda: [n for n in (16, 8, 4) if n < usual], "{} lanes".format
    )
    bands, threads = schedule.on_the_cpu(geometry, reach, work, thread_count())
    lowering = functools.partial(cpu.lower, recurrence, signature, lanes)
    return _Kernel(lowering, bands, threads, f"{lanes} values at a time")


def _on_a_gpu(
    planner: Planner, recurrence: Recurrence, signature: Signature, geometry: Geometry
) -> _Kernel:
    limits, reach = planner.limits, recurrence.reach.in_elements(geometry.interleave)
    assert isinstance(limits, GpuLimits)
    narrow = any(each.dtype.size < 4 for each in recurrence.group.destinations)
    usual = schedule.for_a_gpu(reach, len(recurrence.loads), narrow)
    carried = sum(max(each.dtype.size, 4) * each.planes for each in recurrence.edges)

    def others() -> Iterator[GpuOption]:
        yield from schedule.gpu_alternatives(geometry, reach, usual, carried, limits)
        if option := schedule.plain_for(reach, len(recurrence.loads), carried, limits):
            yield option

    default: GpuOption = usual, schedule.gpu_bands(geometry, reach, usual)
    layout, bands = planner.choices.choose("sweep", default, others, schedule.gpu_in_words)
    if isinstance(layout, PlainSweep):
        form = plain.Form(is_readable=False, is_whole=False, keeps_last_row=True)
        lowering = functools.partial(plain.lower, recurrence, signature, layout, form)
        return _Kernel(lowering, bands, layout.threads, "a thread to a column")
    lowering = functools.partial(gpu.lower, recurrence, signature, layout)
    method = f"{layout.columns} column(s) to a thread, loaded {layout.rows_ahead} rows ahead"
    return _Kernel(lowering, bands, layout.threads, method)


def _export(
    planner: Planner, recurrence: Recurrence, permutation: AxisPermutation, wants_last_row: bool
) -> None:
    """Launches the plain form. Independent columns need no bands, as an export's axes are short."""
    assert isinstance(planner.limits, GpuLimits)
    has_bands = bool(recurrence.reach.columns)
    # Flattened channels would widen the halo, and so shorten the bands.
    signature, geometry = permutation.signature(recurrence.group, may_flatten=not has_bands)
    carried = sum(max(e.dtype.size, 4) * (e.planes + (e.planes == 3)) for e in recurrence.edges)
    option = schedule.plain_for(recurrence.reach, len(recurrence.loads), carried, planner.limits)
    assert option, "a threadgroup spans the widest reach that can be traced"
    layout, bands = option
    form = plain.Form(True, not has_bands, has_bands or wants_last_row)
    lowering = functools.partial(plain.lower, recurrence, signature, layout, form)
    name, arguments = recurrence.group.name, signature.arguments(geometry)
    tiles = ceiling(geometry.row_length, bands.tile), 1, geometry.layers
    if has_bands:
        count = ceiling(geometry.height, bands.rows)
        with planner.host_loop(count, new_counter("band")) as (body, band):
            body.launch(name, lowering, arguments | {BAND: band}, tiles, layout.threads)
        return
    for edge in () if wants_last_row else recurrence.edges:
        del arguments[signature.arrays[edge].buffer]
    planner.launch(name, lowering, arguments, tiles, layout.threads)


def plan_backtrack(planner: Planner, operation: Backtrack) -> None:
    steps, *costs = map(planner.materialize, operation.operands)
    path, grid = planner.allocate(operation.results[0]), planner.shapes.grid(steps)
    if 0 in grid:
        return
    along, across, reverse = operation.direction
    permutation, limits = AxisPermutation(planner, grid, along, across), planner.limits
    height, width = grid[along], grid[across]
    is_export = planner.target.is_export
    rows = schedule.GPU_HOP_ROWS if is_export else schedule.hop_rows(height)

    def launch(
        name: str,
        lower: Callable[..., KernelBody],
        inputs: Sequence[Image],
        destination: Image,
        groups: tuple[int, int],
    ) -> None:
        group = Group(
            name, max(planner.graph.rank, 2), tuple(map(copy_of, inputs)), (destination,), {}
        )
        signature, geometry = permutation.signature(group)
        arguments, threads = signature.arguments(geometry), schedule.GPU_WALK_THREADS
        lowering = functools.partial(lower, signature, inputs, destination, reverse)
        if isinstance(limits, CpuLimits):
            worth = 1 + (height + width) * (geometry.layers - 1) // _STEPS_WORTH_A_THREAD
            threads = min(worth, thread_count())
        else:
            arguments[gpu_backtrack.HOP_ROWS] = rows
            lowering = functools.partial(lower, *lowering.args, is_export)
        planner.launch(name, lowering, arguments, (*groups, geometry.layers), threads)

    if isinstance(limits, CpuLimits):
        launch("backtrack", cpu.lower_backtrack, (steps, *costs), path, (1, 1))
        return
    others = rows // 2, 2 * rows, 4 * rows
    rows = planner.choices.choose("backtrack", rows, lambda: others, "hops of {} rows".format)
    bands = ceiling(height, rows)
    hops = planner.temporary("hops", I32, None, changed(grid, {along: bands}))
    tiles, walkers = (ceiling(each, schedule.GPU_WALK_THREADS) for each in (width, bands))
    launch("backtrack_hops", gpu_backtrack.lower_hops, (steps,), hops, (tiles, bands))
    launch("backtrack", gpu_backtrack.lower_path, (steps, hops, *costs), path, (walkers, 1))
