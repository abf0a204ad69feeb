"""Schedules kept on disk: the model's choices, and those that tuning found."""

import functools
import json

from tilewise.ir.limits import GpuLimits
from tilewise.runtime import cache
from tilewise.schedule import gpu
from tilewise.schedule.geometry import Variant
from tilewise.schedule.gpu_model import Size
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import GpuSchedule, Schedule, parse


@functools.lru_cache(maxsize=256)
def modelled(
    group: Group, size: Size, variant: Variant, limits: GpuLimits, staging: bool | None
) -> GpuSchedule:
    """Kept because the search takes longer than loading the kernel."""
    text = cache.fetch(
        f"modelled {size} {variant} {limits} {staging}\n{group.text}",
        lambda: str(gpu.choose(group, size, variant, limits, staging)).encode(),
    )
    schedule = parse(text.decode())
    assert isinstance(schedule, GpuSchedule)
    return schedule


def tuned(key: str) -> Schedule | None:
    stored = cache.read(f"tuned {key}")
    if stored is None:
        return None
    fused, *kernels = json.loads(stored)
    return Schedule(*kernels, fused=fused)


def save_tuned(key: str, schedule: Schedule) -> None:
    cache.write(f"tuned {key}", json.dumps([schedule.fused, *map(str, schedule.kernels)]).encode())
