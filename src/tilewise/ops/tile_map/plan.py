"""Plans `tw.map_tiles` as one launch, or as several if its arrays spill to device memory."""

import dataclasses
import functools
import math

from tilewise.ir.graph import copy_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import TileMap
from tilewise.lower.signature import Signature
from tilewise.ops.tile_map import cpu, gpu, schedule
from tilewise.ops.tile_map.plain import PlainTileLowering
from tilewise.plan.placements import geometry_of
from tilewise.plan.planner import Planner
from tilewise.plan.target import not_a_fragment
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule.bindings import BindingBudget
from tilewise.targets.limits import GpuLimits

_ELEMENTS_A_THREAD = 1 << 12
"""Fewer elements are not worth waking a CPU thread for."""


def plan_tile_map(planner: Planner, operation: TileMap) -> None:
    if planner.target.fragment:
        raise not_a_fragment(planner.graph.name, "shares work between the pixels of a tile")
    image, *captured = operation.operands
    grid, limits, result = planner.shapes.grid(image), planner.limits, operation.results[0]
    planner.allocate(result)
    if 0 in grid:
        return
    source = planner.materialize(image)
    # The function reads its tables itself, so no earlier kernel can take any of them over.
    images = [copy_of(source), *captured]
    group = planner.fuse(images, grid, budget=BindingBudget(), single_phase=True)
    group = dataclasses.replace(group, destinations=(result,))
    # Channels join the batch: each has tiles of its own.
    geometry = geometry_of(grid, planner.placements((source, result)), False)
    signature = Signature(group, planner.target.variant(group, geometry))
    arguments = signature.arguments(geometry)
    tiles = math.prod((*geometry.batch, *map(ceiling, geometry.extents, operation.tile)))
    tile, padded = (
        " x ".join(map(str, e[-group.rank :])) for e in (operation.tile, operation.padded)
    )
    facts = {"tile": f"{tile} pixels, from {padded}"}
    if not isinstance(limits, GpuLimits):
        worth = tiles * math.prod(operation.padded) // _ELEMENTS_A_THREAD
        threads = min(thread_count(), tiles, worth)
        lanes = limits.vector_bytes // 4
        lower = functools.partial(cpu.lower, operation, source, signature, lanes)
        planner.launch(operation.name, lower, arguments, (tiles, 1, 1), max(threads, 1), facts)
        return
    usual, *others = (min(each, limits.threads) for each in schedule.THREADS)
    threads = planner.choices.choose("tiles", usual, lambda: others, "{} threads".format)
    problem = operation, source, signature, limits, threads, planner.target.is_export
    if planner.target.is_export and (plain := PlainTileLowering(*problem)).fits:
        deep, down, across = map(ceiling, geometry.extents, operation.tile)
        lying = across, down, deep * math.prod(geometry.batch)
        lower = functools.partial(gpu.lower, plain)
        planner.launch(operation.name, lower, arguments, lying, threads, facts)
        return
    lowering = gpu.GpuTileLowering(*problem)
    layout = lowering.layout
    launches, groups = schedule.share_out(layout, tiles, limits)
    for pool, buffer in reversed(lowering.spilled.items()):
        spilled = planner.flat_temporary("spilled", pool.dtype, groups * layout.lengths[pool])
        arguments = {buffer: spilled, **arguments}
    facts["arrays"] = (
        f"{layout.bytes_in(False):,} bytes of threadgroup memory, and "
        f"{layout.bytes_in(True):,} of device memory for each threadgroup"
    )
    with planner.host_loop(launches) as (body, launch):
        arguments.update(zip(lowering.counts, (launch, tiles, groups), strict=True))
        lower = functools.partial(gpu.lower, lowering)
        body.launch(operation.name, lower, arguments, (groups, 1, 1), threads, facts)
