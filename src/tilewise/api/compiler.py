"""The passes, in order: stage graph, groups, schedules, kernels, source, programs."""

import dataclasses
import functools
import importlib
import json
from dataclasses import dataclass

from tilewise.api.keywords import Request
from tilewise.api.layouts import temporary_strides
from tilewise.api.memo import remember
from tilewise.codegen.clike import entry_name
from tilewise.errors import ArgumentError
from tilewise.ir.kernel import Kernel
from tilewise.ir.limits import CpuLimits, GpuLimits, Limits
from tilewise.ir.packing import scratch_offsets
from tilewise.ir.stages import Graph, Image
from tilewise.lower.cpu import stencil as cpu_stencil
from tilewise.lower.gpu import stencil as gpu_stencil
from tilewise.lower.signature import Signature
from tilewise.runtime import cache
from tilewise.runtime.device import Device, Dispatch, Program, Source
from tilewise.runtime.workers import thread_count
from tilewise.schedule import cpu, gpu
from tilewise.schedule.fusion import fuse
from tilewise.schedule.geometry import Geometry, Variant, variant_of
from tilewise.schedule.gpu_model import Size
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import Halo
from tilewise.schedule.schedules import CpuSchedule, GpuSchedule
from tilewise.schedule.staging import turned

_MOST_PROGRAMS = 2048
_programs: dict[tuple[Device, str], Program] = {}


def source_of(kernel: Kernel, language: str, limits: Limits) -> Source:
    """A language is a module of `codegen`, imported only when something must be compiled."""
    printer = importlib.import_module(f"tilewise.codegen.{language}")
    if isinstance(limits, CpuLimits):
        return Source(printer.source(kernel, limits), scratch_offsets(kernel.scratch)[-1])
    # On a GPU: the room for one element of any array that is sized at launch.
    sizes = (each.dtype.size for each in kernel.scratch if not each.length)
    return Source(printer.source(kernel, limits), max(sizes, default=0))


@dataclass(frozen=True, eq=False)
class Step:
    """One kernel launch."""

    group: Group
    schedule: CpuSchedule | GpuSchedule
    signature: Signature
    dispatch: Dispatch
    limits: Limits

    @property
    def key(self) -> str:
        """Equal for steps that lower to the same kernel."""
        return f"{self.schedule}\n{self.limits}\n{self.signature.variant}\n{self.group.text}"

    def lower(self) -> Kernel:
        if isinstance(self.schedule, CpuSchedule):
            return cpu_stencil.lower(self.group, self.schedule, self.signature)
        assert isinstance(self.limits, GpuLimits)
        return gpu_stencil.lower(self.group, self.schedule, self.signature, self.limits)

    def source(self, language: str, limits: Limits | None = None) -> Source:
        return source_of(self.lower(), language, limits or self.limits)

    def load(self, device: Device) -> Program:
        key = self.key
        if (device, key) not in _programs:
            entry = entry_name(self.group.name)
            program = device.load(key, entry, functools.partial(self.source, device.language))
            remember(_programs, (device, key), program, _MOST_PROGRAMS)
        return _programs[device, key]


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Step, ...]
    temporaries: dict[Image, int]
    """The stored stages, with the elements that each takes."""
    results: tuple[Image, ...]
    """The arrays that stand for the graph's outputs."""


@functools.lru_cache(maxsize=256)
def groups_of(graph: Graph, limits: Limits, interleave: int) -> list[Group]:
    top, bottom, left, right = (cpu if isinstance(limits, CpuLimits) else gpu).WIDEST_MARGIN
    widest = Halo(top, bottom, left // interleave, right // interleave)
    if isinstance(limits, CpuLimits):
        return fuse(graph, widest, lambda group: True)
    return fuse(graph, widest, lambda group: gpu.fits(group, interleave, limits))


def plan(graph: Graph, geometry: Geometry, limits: Limits, request: Request = None) -> Plan:
    """`geometry` holds the strides of the graph's inputs and outputs."""
    groups = groups_of(graph, limits, geometry.interleave)
    results = groups[-1].targets
    strides = dict(geometry.strides)
    strides.update({t: strides[each] for t, each in zip(results, graph.outputs, strict=True)})
    temporaries = {}
    for target in (target for group in groups[:-1] for target in group.targets):
        strides[target], temporaries[target] = temporary_strides(target, geometry)
    geometry = dataclasses.replace(geometry, strides=strides)
    steps = []
    for group in groups:
        on_its_side = turned(group)
        arranged = (on_its_side, geometry.turned()) if on_its_side else (group, geometry)
        if isinstance(limits, CpuLimits):
            steps.append(_cpu_step(*arranged, limits, request))
        else:
            steps.append(_gpu_step(*arranged, limits, request))
    return Plan(tuple(steps), temporaries, results)


def _cpu_step(group: Group, geometry: Geometry, limits: CpuLimits, request: Request) -> Step:
    group = cpu.prepare(group)
    schedule = request if isinstance(request, CpuSchedule) else cpu.choose(group, geometry, limits)
    _check(schedule, group)
    signature = Signature(group, variant_of(group, geometry, wants_alignment=False))
    rows, tasks, threads = cpu.split_work(group, schedule, geometry, thread_count())
    parameters = (*signature.parameters, cpu_stencil.STRIP_ROWS)
    dispatch = Dispatch(parameters, (*signature.sizes_for(geometry), rows), tasks, threads)
    return Step(group, schedule, signature, dispatch, limits)


def _gpu_step(group: Group, geometry: Geometry, limits: GpuLimits, request: Request) -> Step:
    if isinstance(request, GpuSchedule):
        schedule = request
    else:
        staging = request == "staged" if isinstance(request, str) else None
        variant = variant_of(group, geometry, wants_alignment=True)
        schedule = _default_schedule(group, gpu.size_class(geometry), variant, limits, staging)
    group = gpu.prepare(group, schedule.stage_inputs, schedule.stage_outputs)
    _check(schedule, group)
    schedule = dataclasses.replace(schedule, folds_often=group.folds_often(geometry.extents))
    signature = Signature(group, variant_of(group, geometry, wants_alignment=True))
    rows, columns = schedule.tile
    grid = -(-geometry.row_length // columns), -(-geometry.height // rows), geometry.layers
    parameters = (*signature.parameters, *gpu_stencil.FIRST_GROUP)
    dispatch = Dispatch(parameters, signature.sizes_for(geometry), grid, schedule.threads)
    return Step(group, schedule, signature, dispatch, limits)


@functools.lru_cache(maxsize=256)
def _default_schedule(
    group: Group, size: Size, variant: Variant, limits: GpuLimits, staging: bool | None
) -> GpuSchedule:
    """Kept on disk, since the search takes longer than loading the kernel."""

    def search() -> bytes:
        return json.dumps(
            dataclasses.astuple(gpu.choose(group, size, variant, limits, staging))
        ).encode()

    return GpuSchedule(
        *json.loads(cache.fetch(f"{size} {variant} {limits} {staging}\n{group.text}", search))
    )


def _check(schedule: CpuSchedule | GpuSchedule, group: Group) -> None:
    counts = [len(group.phases)]
    if isinstance(schedule, GpuSchedule) and gpu.can_inline(group) and not schedule.stage_inputs:
        counts.append(1 + schedule.stage_outputs)
    if len(schedule.blocks) not in counts:
        raise ArgumentError(f"this schedule was made for another function than {group.name}")
