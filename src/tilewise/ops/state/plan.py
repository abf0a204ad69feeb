"""Plans a stencil with state as one launch, which updates the state in place."""

import dataclasses
import functools
import math

from tilewise.ir import routine
from tilewise.ir.graph import copy_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import StateUpdate
from tilewise.lower.signature import Signature
from tilewise.ops.state import cpu, gpu
from tilewise.plan.planner import Planner
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule.bindings import usage_of_arrays
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits

_GPU_TILES = Block(2, 128), Block(8, 32), Block(2, 64), Block(4, 128), Block(4, 32), Block(1, 256)
_GPU_ROWS = Block(1, 256), Block(1, 128), Block(1, 512)
"""The first of each is the default."""
_TASK_PIXELS = 1 << 15
_CPU_LANES = 32
"""Several vectors share each branch, as those that depend on pixels are often mispredicted."""


def plan_state_update(planner: Planner, update: StateUpdate) -> None:
    inputs, *states = update.operands
    grid, limits = planner.shapes.grid(inputs), planner.limits
    written = routine.written(update.body)
    destinations = tuple(image for array, image in update.arrays.items() if array in written)
    for result in update.results:
        planner.allocate(result)
    if 0 in grid:
        return
    budget = planner.budget.less(
        usage_of_arrays(len(update.arrays) - len(destinations), len(destinations))
    )
    group = planner.fuse([inputs], grid, budget=budget, single_phase=True)
    outputs = (*group.outputs, *(copy_of(each) for each in states if each not in destinations))
    group = dataclasses.replace(group, outputs=outputs, destinations=destinations)
    geometry = planner.geometry((*group.inputs, *destinations), grid)
    signature = Signature(group, planner.target.variant(group, geometry))
    arguments, width, height = signature.arguments(geometry), geometry.width, geometry.height
    if isinstance(limits, GpuLimits):
        usual, *others = _GPU_TILES if group.rank > 1 else _GPU_ROWS
        others = [each for each in others if math.prod(each) <= limits.threads]
        tile = planner.choices.choose("state", usual, lambda: others, "tile {}".format)
        groups = ceiling(width, tile.columns), ceiling(height, tile.rows), geometry.layers
        threads = math.prod(tile)
        lower = functools.partial(
            gpu.lower, update, group, signature, tile, planner.target.is_export
        )
        facts = {"tile": f"{tile.rows} x {tile.columns} pixels, one to a thread"}
    else:
        one = limits.vector_bytes // 4
        widths = dict.fromkeys((min(_CPU_LANES, 4 * one), 2 * one, one, one // 2, 1))
        lanes, *narrower = (each for each in widths if each <= width)
        lanes = planner.choices.choose("state", lanes, lambda: narrower[:-1], "{} lanes".format)
        rows = ceiling(_TASK_PIXELS, width)
        groups = max(width // cpu.TILE_WIDTH, 1), ceiling(height, rows), geometry.layers
        threads = min(thread_count(), ceiling(width * height * geometry.layers, _TASK_PIXELS))
        arguments[cpu.TASK_ROWS] = rows
        lower = functools.partial(cpu.lower, update, group, signature, lanes)
        facts = {"vector": f"{lanes} pixel(s), skipping the branches that none of them takes"}
    names = ", ".join(each.name for each in states)
    facts["state"] = f"{names}: {sum(each.planes for each in states)} values a pixel, in place"
    planner.launch(update.name, lower, arguments, groups, threads, facts)
