"""`tw.map_tiles` as a launch."""

import dataclasses
import functools
import math

from tilewise.errors import ArgumentError
from tilewise.ir.graph import COLUMN, copy_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import TileMap
from tilewise.ir.shapes import changed
from tilewise.ops.tile_map import cpu as on_cpu
from tilewise.ops.tile_map.gpu import GpuTiles
from tilewise.ops.tile_map.schedule import THREADS, share_out
from tilewise.plan.placements import geometry_of
from tilewise.plan.planner import Planner
from tilewise.plan.steps import Step
from tilewise.runtime.cpu.threads import thread_count
from tilewise.runtime.device import Dispatch
from tilewise.schedule.bindings import Room
from tilewise.targets.limits import GpuLimits

_CELLS_A_THREAD = 1 << 12
"""Fewer are not worth waking a CPU thread for."""


def plan_tile_map(planner: Planner, operation: TileMap) -> None:
    if planner.fragment:
        raise ArgumentError(
            f"{planner.graph.name} shares work between the pixels of a tile, which a fragment "
            'shader cannot; use stage="compute"'
        )
    image, *captured = operation.operands
    grid, limits, result = planner.shapes.grid(image), planner.limits, operation.results[0]
    if 0 in grid:
        planner.place(result)
        return
    if planner.textures:  # which only stencils can read and write
        planner.keep_in(result, planner.temporary("tiles", result.dtype, result.channels, grid))
        image = image if image.values else copy_of(image)
    else:
        planner.place(result)
    source = planner.array(image)
    # The function reads its tables itself, so no earlier kernel can take any of them over.
    group = planner.group([copy_of(source), *captured], grid, room=Room(), direct=True)
    group = dataclasses.replace(group, targets=(result,))
    # Channels join the batch: each has tiles of its own.
    geometry = geometry_of(
        grid, {each: planner.placement(each) for each in (source, result)}, False
    )
    signature = planner.signature(group, geometry)
    sizes, sources = signature.sizes_for(geometry), tuple(signature.sources.values())
    tiles = math.prod((*geometry.batch, *map(ceiling, geometry.extents, operation.tile)))
    tile, padded = (
        " x ".join(map(str, e[-group.rank :])) for e in (operation.tile, operation.padded)
    )
    facts = {"tile": f"{tile} pixels, from {padded}"}
    key = f"{signature.variant} {result.dtype}\n{group.text}\n{operation.text}"
    if not isinstance(limits, GpuLimits):
        threads = min(thread_count(), tiles, tiles * math.prod(operation.padded) // _CELLS_A_THREAD)
        dispatch = Dispatch(signature.parameters, sizes, (tiles, 1, 1), max(threads, 1))
        lanes = limits.vector_bytes // 4
        lower = functools.partial(on_cpu.lower, operation, source, signature, lanes)
        planner.add(Step(operation.name, key, lower, sources, dispatch, limits, facts=facts))
        return
    usual, *others = (min(each, limits.threads) for each in THREADS)
    threads = planner.choices.choose("tiles", usual, lambda: others, "{} threads".format)
    lowering, key = GpuTiles(operation, source, signature, limits, threads), f"{threads} {key}"
    layout, build = lowering.layout, functools.cache(lowering.lower)
    launches, groups = share_out(layout, tiles, limits)
    for pool in reversed(lowering.spilled):
        shape = changed((1,) * len(grid), {COLUMN: groups * layout.lengths[pool]})
        sources = (planner.temporary("spilled", pool.dtype, None, shape, (COLUMN,)), *sources)
    fixed = (*sizes, tiles, groups)
    dispatch = Dispatch(lowering.parameters, fixed, (groups, 1, 1), lowering.threads)
    facts["arrays"] = (
        f"{layout.bytes_in(False):,} bytes of threadgroup memory, and "
        f"{layout.bytes_in(True):,} of device memory for each threadgroup"
    )
    with planner.repeating(launches) as (body, turn):
        body.add(Step(operation.name, key, build, (*sources, turn), dispatch, limits, facts=facts))
