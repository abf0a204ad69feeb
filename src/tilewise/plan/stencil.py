"""A group of stencils as a launch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.ir.graph import Graph
from tilewise.ir.int_math import ceiling
from tilewise.lower.cpu import stencil as cpu_stencil
from tilewise.lower.gpu import stencil as gpu_stencil
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.lower.signature import Signature
from tilewise.plan import choices
from tilewise.plan.steps import Step
from tilewise.runtime.cpu.threads import thread_count
from tilewise.runtime.device import Dispatch
from tilewise.schedule import cpu, gpu
from tilewise.schedule.bindings import Room
from tilewise.schedule.fusion import Bounds, Partition, fuse
from tilewise.schedule.geometry import Geometry, Variant, variant_of
from tilewise.schedule.groups import Group, Sink
from tilewise.schedule.halos import Halo
from tilewise.schedule.reductions import cell_facts
from tilewise.schedule.schedules import Block, CpuSchedule, GpuSchedule, KernelSchedule
from tilewise.targets.limits import CpuLimits, GpuLimits, Limits


@dataclass(frozen=True, eq=False)
class StencilStep(Step):
    group: Group
    schedule: KernelSchedule
    signature: Signature
    geometry: Geometry
    alternatives: Callable[[], Sequence[KernelSchedule]]
    """Gives the other schedules worth trying, the most promising first."""


class LastKernel(NamedTuple):
    """What a caller will make of the last kernel of a graph."""

    outputs: int
    """How many outputs, counting from the last, it takes over."""
    room: Room
    """What it leaves for the kernel's other arguments."""
    sink: Sink | None = None


@functools.lru_cache(maxsize=256)
def partition_of(
    graph: Graph, limits: Limits, interleave: int, fused: bool, last: LastKernel | None = None, /
) -> Partition:
    top, bottom, left, right = (cpu if isinstance(limits, CpuLimits) else gpu).WIDEST_MARGIN
    widest = Halo(top, bottom, left // interleave, right // interleave) if fused else Halo()
    room = Room.of(limits)
    outputs, last_room, sink = last or LastKernel(0, room)

    def fits(group: Group, is_last: bool) -> bool:
        if is_last and sink and not sink.is_atomic:
            group = dataclasses.replace(group, sink=sink)
        return isinstance(limits, CpuLimits) or gpu.fits(group, interleave, limits)

    return fuse(graph, Bounds(widest, fits, room, last_room), outputs)


def step_for(
    group: Group, geometry: Geometry, limits: Limits, wanted: KernelSchedule | str | None
) -> StencilStep:
    """With the schedule `wanted` if that suits it."""
    if isinstance(limits, CpuLimits):
        return _on_the_cpu(cpu.prepare(group, geometry, limits), geometry, limits, wanted)
    problem = group, gpu.size_class(geometry), variant_of(group, geometry, True), limits
    if isinstance(wanted, GpuSchedule) and gpu.suits(wanted, group, geometry.interleave, limits):
        schedule = wanted
    else:
        staging = wanted == "staged" if isinstance(wanted, str) else None
        schedule = choices.modelled(*problem, staging)
    group = gpu.prepare(group, schedule.stage_inputs, schedule.stage_outputs)
    schedule = dataclasses.replace(schedule, folds_often=group.folds_often(geometry.extents))
    step = on_a_gpu(group, geometry, limits, schedule, variant_of(group, geometry, True))
    return dataclasses.replace(step, alternatives=functools.partial(gpu.varied, *problem))


def _facts(group: Group) -> dict[str, str]:
    return cell_facts(Block(group.sink.rows, group.sink.columns)) if group.sink else {}


def _on_the_cpu(group: Group, geometry: Geometry, limits: CpuLimits, wanted: object) -> StencilStep:
    alternatives = functools.partial(cpu.candidates, group, geometry, limits)
    if isinstance(wanted, CpuSchedule) and wanted in alternatives():
        schedule = wanted
    else:
        schedule = cpu.choose(group, geometry, limits)
    signature = Signature(group, variant_of(group, geometry, wants_alignment=False))
    rows, tasks, threads = cpu.split_work(group, schedule, geometry, thread_count())
    parameters = (*signature.parameters, cpu_stencil.STRIP_ROWS)
    return StencilStep(
        group.name,
        f"{schedule!r}\n{signature.variant}\n{group.text}",
        functools.partial(cpu_stencil.lower, group, schedule, signature, limits),
        tuple(signature.sources.values()),
        Dispatch(parameters, (*signature.sizes_for(geometry), rows), tasks, threads),
        limits,
        group,
        schedule,
        signature,
        geometry,
        alternatives,
        facts=_facts(group),
    )


def on_a_gpu(
    group: Group, geometry: Geometry, limits: GpuLimits, schedule: GpuSchedule, variant: Variant
) -> StencilStep:
    """`group` has been prepared for `schedule`."""
    signature = Signature(group, variant)
    rows, columns = schedule.tile
    grid = ceiling(geometry.row_length, columns), ceiling(geometry.height, rows), geometry.layers
    parameters = (*signature.parameters, *FIRST_GROUP)
    return StencilStep(
        group.name,
        f"{schedule!r}\n{variant}\n{group.text}",
        functools.partial(gpu_stencil.lower, group, schedule, signature, limits),
        tuple(signature.sources.values()),
        Dispatch(parameters, signature.sizes_for(geometry), grid, schedule.threads),
        limits,
        group,
        schedule,
        signature,
        geometry,
        tuple,
        facts=_facts(group),
    )
