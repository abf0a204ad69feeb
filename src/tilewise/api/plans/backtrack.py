"""The walk back along a sweep's choices, as launches."""

import functools
from collections.abc import Callable, Sequence

from tilewise.api.plans.planner import Planner
from tilewise.api.plans.reading import copy_of
from tilewise.api.plans.steps import Step
from tilewise.api.plans.turning import Turning
from tilewise.dtypes import I32
from tilewise.ir.counts import ceiling
from tilewise.ir.kernel import Kernel
from tilewise.ir.limits import CpuLimits
from tilewise.ir.shapes import changed
from tilewise.ir.stages import Image
from tilewise.ir.sweeps import Backtrack
from tilewise.lower.cpu import backtrack as cpu_backtrack
from tilewise.lower.gpu import backtrack as gpu_backtrack
from tilewise.runtime.device import Dispatch
from tilewise.runtime.workers import thread_count
from tilewise.schedule.groups import Group
from tilewise.schedule.sweep import GPU_WALK_THREADS, hop_rows

_STEPS_WORTH_A_THREAD = 20_000


def plan(planner: Planner, operation: Backtrack) -> None:
    steps, *costs = map(planner.array, operation.operands)
    path, grid = planner.place(operation.results[0]), planner.shapes.grid(steps)
    if 0 in grid:
        return
    along, across, reverse = operation.course
    turning, limits = Turning(planner, grid, along, across), planner.limits
    height, width = grid[along], grid[across]
    rows = hop_rows(height)

    def launch(
        name: str,
        lower: Callable[..., Kernel],
        inputs: Sequence[Image],
        target: Image,
        groups: tuple[int, int],
    ) -> None:
        group = Group(name, max(planner.graph.rank, 2), tuple(map(copy_of, inputs)), (target,), {})
        signature, geometry = turning.signature(group)
        sizes, tasks = signature.sizes_for(geometry), (*groups, geometry.layers)
        if isinstance(limits, CpuLimits):
            worth = 1 + (height + width) * (geometry.layers - 1) // _STEPS_WORTH_A_THREAD
            dispatch = Dispatch(signature.parameters, sizes, tasks, min(worth, thread_count()))
        else:
            parameters = gpu_backtrack.parameters_of(signature)
            dispatch = Dispatch(parameters, (*sizes, rows), tasks, GPU_WALK_THREADS)
        key = f"{reverse} {signature.variant}\n{group.text}"
        build = functools.partial(lower, signature, inputs, target, reverse)
        planner.add(Step(name, key, build, tuple(signature.sources.values()), dispatch, limits))

    if isinstance(limits, CpuLimits):
        launch("backtrack", cpu_backtrack.lower, (steps, *costs), path, (1, 1))
        return
    others = rows // 2, 2 * rows, 4 * rows
    rows = planner.choices.choose("backtrack", rows, lambda: others, "hops of {} rows".format)
    bands = ceiling(height, rows)
    hops = planner.temporary("hops", I32, None, changed(grid, {along: bands}))
    tiles, walkers = ceiling(width, GPU_WALK_THREADS), ceiling(bands, GPU_WALK_THREADS)
    launch("backtrack_hops", gpu_backtrack.lower_hops, (steps,), hops, (tiles, bands))
    launch("backtrack", gpu_backtrack.lower_path, (steps, hops, *costs), path, (walkers, 1))
