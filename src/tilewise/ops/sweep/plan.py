"""A sweep as a loop of launches, one for each band of rows.

The walk back along a sweep's choices, as launches.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from tilewise.dtypes import I32
from tilewise.ir import graph
from tilewise.ir.expr import Expr
from tilewise.ir.graph import BATCH, CHANNEL, Access, Image, Shape, copy_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import Backtrack, Sweep
from tilewise.ir.shapes import changed
from tilewise.ir.traverse import walk
from tilewise.lower.builder import KernelBody
from tilewise.ops.sweep import cpu, gpu
from tilewise.ops.sweep import schedule as schedules
from tilewise.ops.sweep.common import BAND, SIZES, Recurrence
from tilewise.ops.sweep.schedule import GPU_WALK_THREADS, hop_rows
from tilewise.plan.planner import Planner
from tilewise.plan.transpose import SHORTEST_SIDE, AxisPermutation, copy_across, laid_out
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule.bindings import usage_of_arrays
from tilewise.schedule.cost import work_of
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.groups import Group
from tilewise.schedule.narrowing import narrowed
from tilewise.schedule.staging import rewritten
from tilewise.targets.limits import CpuLimits, GpuLimits

_MOST_FEEDS = 4
"""Each is an array to write, and to read again."""


def plan_sweep(planner: Planner, sweep: Sweep) -> None:
    grid, count = planner.shapes.grid(sweep.outputs[0]), len(sweep.outputs)
    wanted = [place for place, result in enumerate(sweep.outputs) if planner.is_read(result)]
    results = [planner.place(sweep.outputs[place]) for place in wanted]
    edges = [_edge_for(planner, sweep, row) for row in sweep.last_rows]
    if 0 in grid:
        return
    images = [*(sweep.operands[place] for place in wanted), *sweep.operands[count:]]
    room = planner.budget.less(usage_of_arrays(written=len(results) + len(edges)))
    group = planner.group(images, grid, budget=room, direct=True)
    group = dataclasses.replace(group, name=sweep.name, targets=(*results, *edges))
    recurrence = Recurrence(group, sweep.carries, sweep.above, sweep.course.reverse)
    recurrence = _with_feeds_stored(planner, recurrence, grid)
    along, across = sweep.course.along, _across(sweep, recurrence, grid)
    recurrence, stand_ins = _in_rows(planner, recurrence, along, across)
    permutation = AxisPermutation(planner, grid, along, across)
    _launch(
        planner,
        dataclasses.replace(recurrence, group=permutation.group(recurrence.group)),
        permutation,
    )
    for result in (each for each in results if each in stand_ins):
        copy_across(planner, stand_ins[result], result, across, along)


def _in_rows(
    planner: Planner, recurrence: Recurrence, along: int, across: int
) -> tuple[Recurrence, dict[Image, Image]]:
    """Gives stand-ins to the arrays that run the other way in memory, and fills the inputs'."""
    group, stand_ins = recurrence.group, {}
    for array in (*group.inputs, *recurrence.body.targets):
        shape, strides, _ = planner.placement(array)
        is_large = min(shape[along], shape[across]) >= SHORTEST_SIDE
        if is_large and abs(strides[along]) < abs(strides[across]):
            grid = shape if planner.graph.alike else changed(shape, {CHANNEL: 1})
            planner.shapes.note(array, shape)
            stand_ins[array] = laid_out(planner, array, grid, along, across)
            if array in group.inputs:
                copy_across(planner, array, stand_ins[array], along, across)
    return dataclasses.replace(recurrence, group=rewritten(group, arrays=stand_ins)), stand_ins


def _edge_for(planner: Planner, sweep: Sweep, last_row: Image) -> Image:
    """Two rows, through which each band hands on to the next. The first ends as `last_row`."""
    grid, (along, across, _) = planner.shapes.grid(last_row), sweep.course
    edge = laid_out(planner, last_row, changed(grid, {along: 2}), along, across)
    planner.view(last_row, edge, planner.placement(edge).cut_to(planner.shapes(last_row)))
    return edge


def _across(sweep: Sweep, recurrence: Recurrence, grid: Shape) -> int:
    """A signal has no width, so those of a batch are taken side by side."""
    gathers = any(read.op == "read_at" for read in recurrence.group.phases[0].reads)
    is_signal = recurrence.group.rank == 1 and not recurrence.reach.columns and not gathers
    return len(grid) - 1 if is_signal and len(grid) > BATCH else sweep.course.across


def _feeds(recurrence: Recurrence) -> list[Expr]:
    """The body's largest parts that read images but not the row before, other than pixels."""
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


def _with_feeds_stored(planner: Planner, recurrence: Recurrence, grid: Shape) -> Recurrence:
    feeds, group = _feeds(recurrence), recurrence.group
    added = usage_of_arrays(written=len(feeds) + len(group.targets))
    if not (0 < len(feeds) <= _MOST_FEEDS and planner.budget.after(group).holds(added)):
        return recurrence
    images = [Image("feed", storage_type(each.dtype, [each]), None, (each,)) for each in feeds]
    work, on_a_gpu = (
        work_of(recurrence.part(images).phases[0]),
        isinstance(planner.limits, GpuLimits),
    )
    if not schedules.is_worth_storing(work, recurrence.reach, on_a_gpu):
        return recurrence
    channels = 1 if planner.graph.alike and recurrence.edges[0].channels else None
    arrays = [planner.temporary("feed", each.dtype, channels, grid) for each in images]
    feeding = dataclasses.replace(recurrence.part(images, arrays), name=f"{group.name}_feed")
    planner.run(feeding, grid)
    became = {
        feed: graph.read(Access(array, 0, None), feed.dtype)
        for feed, array in zip(feeds, arrays, strict=True)
    }
    return dataclasses.replace(recurrence, group=rewritten(group, replacements=became))


def _launch(planner: Planner, recurrence: Recurrence, permutation: AxisPermutation) -> None:
    limits = planner.limits
    if isinstance(limits, CpuLimits):
        recurrence = dataclasses.replace(recurrence, group=narrowed(recurrence.group))
    may_flatten = recurrence.reach.columns * planner.interleave <= schedules.widest_reach(limits)
    signature, geometry = permutation.signature(recurrence.group, may_flatten)
    reach = recurrence.reach.in_elements(geometry.interleave)
    if isinstance(limits, CpuLimits):
        work = work_of(recurrence.body.phases[0])
        usual = schedules.cpu_lanes(geometry, reach, work, limits)
        lanes = planner.choices.choose(
            "sweep", usual, lambda: [n for n in (16, 8, 4) if n < usual], "{} lanes".format
        )
        bands, threads = schedules.on_the_cpu(geometry, reach, work, thread_count())
        lower = functools.partial(cpu.lower, recurrence, signature, lanes)
        method = f"{lanes} values at a time"
    else:
        narrow = any(each.dtype.size < 4 for each in recurrence.group.targets)
        layout = schedules.for_a_gpu(reach, len(gpu.loads_of(recurrence)), narrow)
        carried = sum(max(each.dtype.size, 4) * each.planes for each in recurrence.edges)
        layout, bands = planner.choices.choose(
            "sweep",
            (layout, schedules.gpu_bands(geometry, reach, layout)),
            functools.partial(schedules.gpu_alternatives, geometry, reach, layout, carried, limits),
            schedules.gpu_in_words,
        )
        threads = layout.threads
        lower = functools.partial(gpu.lower, recurrence, signature, layout)
        method = f"{layout.columns} column(s) to a thread, loaded {layout.rows_ahead} rows ahead"
    tiles = ceiling(geometry.row_length, bands.tile), 1, geometry.layers
    facts = {"sweep": f"bands of up to {bands.rows:,} rows in tiles {bands.tile:,} wide; {method}"}
    with planner.repeating(ceiling(geometry.height, bands.rows)) as (body, band):
        arguments = signature.arguments(geometry) | {BAND: band}
        arguments.update(zip(SIZES, bands, strict=True))
        body.launch(recurrence.group.name, lower, arguments, tiles, threads, facts)


_STEPS_WORTH_A_THREAD = 20_000


def plan_backtrack(planner: Planner, operation: Backtrack) -> None:
    steps, *costs = map(planner.array, operation.operands)
    path, grid = planner.place(operation.results[0]), planner.shapes.grid(steps)
    if 0 in grid:
        return
    along, across, reverse = operation.course
    permutation, limits = AxisPermutation(planner, grid, along, across), planner.limits
    height, width = grid[along], grid[across]
    rows = hop_rows(height)

    def launch(
        name: str,
        lower: Callable[..., KernelBody],
        inputs: Sequence[Image],
        target: Image,
        groups: tuple[int, int],
    ) -> None:
        group = Group(name, max(planner.graph.rank, 2), tuple(map(copy_of, inputs)), (target,), {})
        signature, geometry = permutation.signature(group)
        arguments, threads = signature.arguments(geometry), GPU_WALK_THREADS
        if isinstance(limits, CpuLimits):
            worth = 1 + (height + width) * (geometry.layers - 1) // _STEPS_WORTH_A_THREAD
            threads = min(worth, thread_count())
        else:
            arguments[gpu.HOP_ROWS] = rows
        lowering = functools.partial(lower, signature, inputs, target, reverse)
        planner.launch(name, lowering, arguments, (*groups, geometry.layers), threads)

    if isinstance(limits, CpuLimits):
        launch("backtrack", cpu.lower_backtrack, (steps, *costs), path, (1, 1))
        return
    others = rows // 2, 2 * rows, 4 * rows
    rows = planner.choices.choose("backtrack", rows, lambda: others, "hops of {} rows".format)
    bands = ceiling(height, rows)
    hops = planner.temporary("hops", I32, None, changed(grid, {along: bands}))
    tiles, walkers = ceiling(width, GPU_WALK_THREADS), ceiling(bands, GPU_WALK_THREADS)
    launch("backtrack_hops", gpu.lower_hops, (steps,), hops, (tiles, bands))
    launch("backtrack", gpu.lower_path, (steps, hops, *costs), path, (walkers, 1))
