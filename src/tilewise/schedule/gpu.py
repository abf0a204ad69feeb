"""The default schedule on a GPU."""

import functools

from tilewise.ir.limits import GpuLimits
from tilewise.schedule.cost import work_of
from tilewise.schedule.geometry import Geometry, Variant
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import Halo, halo_of
from tilewise.schedule.regions import regions_of, threadgroup_bytes
from tilewise.schedule.schedules import Block, GpuSchedule
from tilewise.schedule.staging import stage_inputs, stage_outputs

WIDEST_MARGIN = Halo(12, 12, 160, 160)


@functools.lru_cache(maxsize=256)
def prepare(group: Group, inputs: bool, outputs: bool) -> Group:
    if inputs:
        group = stage_inputs(group, lambda read: any(halo_of(read)))
    return stage_outputs(group) if outputs else group


def fits(group: Group, interleave: int, limits: GpuLimits) -> bool:
    regions = regions_of(group, Block(8, 64), (Block(1, 4),) * len(group.phases), interleave)
    return threadgroup_bytes(group, regions) <= limits.threadgroup_bytes


def choose(
    group: Group, geometry: Geometry, variant: Variant, limits: GpuLimits, staging: bool | None
) -> GpuSchedule:
    staged = bool(staging) and fits(prepare(group, True, False), variant.interleave, limits)
    group = prepare(group, staged, False)
    blocks = tuple(Block(1, 1) if work_of(p).irregular else Block(2, 4) for p in group.phases)
    return GpuSchedule(128, Block(8, 64), blocks, staged)
