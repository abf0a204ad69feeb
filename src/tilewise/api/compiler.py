"""The passes, in order: stage graph, groups, schedules, kernels, source, programs."""

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewise.api import remembered
from tilewise.api.keywords import Request
from tilewise.api.layouts import temporary_strides
from tilewise.api.memo import remember
from tilewise.codegen.names import entry_name
from tilewise.ir.kernel import Kernel
from tilewise.ir.limits import CpuLimits, GpuLimits, Limits
from tilewise.ir.packing import scratch_offsets
from tilewise.ir.stages import Graph, Image
from tilewise.lower.cpu import stencil as cpu_stencil
from tilewise.lower.gpu import stencil as gpu_stencil
from tilewise.lower.signature import Signature
from tilewise.runtime.device import Device, Dispatch, Program, Source
from tilewise.runtime.workers import thread_count
from tilewise.schedule import cpu, gpu
from tilewise.schedule.fusion import fuse
from tilewise.schedule.geometry import Geometry, variant_of
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import Halo
from tilewise.schedule.schedules import CpuSchedule, GpuSchedule, KernelSchedule, Schedule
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
    schedule: KernelSchedule
    signature: Signature
    dispatch: Dispatch
    limits: Limits
    geometry: Geometry
    alternatives: Callable[[], Sequence[KernelSchedule]]
    """Gives the other schedules worth trying, the most promising first."""

    @property
    def key(self) -> str:
        """Equal for steps that lower to the same kernel."""
        return f"{self.schedule!r}\n{self.limits}\n{self.signature.variant}\n{self.group.text}"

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
    schedule: Schedule
    key: str
    """Equal for the calls that one tuned schedule serves."""


def groups_of(graph: Graph, limits: Limits, interleave: int, fused: bool = True) -> list[Group]:
    return _groups_of(graph, limits, interleave, fused)  # one cache entry however it is called


@functools.lru_cache(maxsize=256)
def _groups_of(graph: Graph, limits: Limits, interleave: int, fused: bool) -> list[Group]:
    top, bottom, left, right = (cpu if isinstance(limits, CpuLimits) else gpu).WIDEST_MARGIN
    widest = Halo(top, bottom, left // interleave, right // interleave) if fused else Halo()
    if isinstance(limits, CpuLimits):
        return fuse(graph, widest, lambda group: True)
    return fuse(graph, widest, lambda group: gpu.fits(group, interleave, limits))


def plan(graph: Graph, geometry: Geometry, limits: Limits, request: Request = None) -> Plan:
    """`geometry` holds the strides of the graph's inputs and outputs."""
    groups = groups_of(graph, limits, geometry.interleave)
    key = _tuning_key(groups, _with_targets(groups, graph, geometry)[0], limits)
    request = remembered.tuned(key) if request is None else request
    pinned = Schedule(request) if isinstance(request, KernelSchedule) else request
    pinned = pinned if isinstance(pinned, Schedule) else Schedule()
    groups = groups_of(graph, limits, geometry.interleave, pinned.fused)
    geometry, temporaries = _with_targets(groups, graph, geometry)
    steps = []
    for group, wanted in itertools.zip_longest(groups, pinned.kernels[: len(groups)]):
        on_its_side = turned(group)
        arranged = (on_its_side, geometry.turned()) if on_its_side else (group, geometry)
        if isinstance(limits, CpuLimits):
            steps.append(_cpu_step(*arranged, limits, wanted))
        else:
            steps.append(
                _gpu_step(*arranged, limits, request if isinstance(request, str) else wanted)
            )
    # As a user could write it, without what follows from the image's size.
    schedule = Schedule(*(str(step.schedule) for step in steps), fused=pinned.fused)
    return Plan(tuple(steps), temporaries, groups[-1].targets, schedule, key)


def _with_targets(
    groups: list[Group], graph: Graph, geometry: Geometry
) -> tuple[Geometry, dict[Image, int]]:
    """`geometry` with the strides of what the groups write, and the temporaries' sizes."""
    strides = dict(geometry.strides)
    strides.update(
        {t: strides[each] for t, each in zip(groups[-1].targets, graph.outputs, strict=True)}
    )
    temporaries = {}
    for target in (target for group in groups[:-1] for target in group.targets):
        strides[target], temporaries[target] = temporary_strides(target, geometry)
    return dataclasses.replace(geometry, strides=strides), temporaries


def _tuning_key(groups: list[Group], geometry: Geometry, limits: Limits) -> str:
    kernels = (
        f"{variant_of(g, geometry, isinstance(limits, GpuLimits))}\n{g.text}" for g in groups
    )
    return "\n".join((f"{limits} {gpu.size_class(geometry)}", *kernels))


def _cpu_step(group: Group, geometry: Geometry, limits: CpuLimits, request: Request) -> Step:
    group = cpu.prepare(group)
    alternatives = functools.partial(cpu.candidates, group, geometry, limits)
    suits = isinstance(request, CpuSchedule) and request in alternatives()
    schedule = (
        request
        if suits and isinstance(request, CpuSchedule)
        else cpu.choose(group, geometry, limits)
    )
    signature = Signature(group, variant_of(group, geometry, wants_alignment=False))
    rows, tasks, threads = cpu.split_work(group, schedule, geometry, thread_count())
    parameters = (*signature.parameters, cpu_stencil.STRIP_ROWS)
    dispatch = Dispatch(parameters, (*signature.sizes_for(geometry), rows), tasks, threads)
    return Step(group, schedule, signature, dispatch, limits, geometry, alternatives)


def _gpu_step(group: Group, geometry: Geometry, limits: GpuLimits, request: Request) -> Step:
    problem = (
        group,
        gpu.size_class(geometry),
        variant_of(group, geometry, wants_alignment=True),
        limits,
    )
    if isinstance(request, GpuSchedule) and gpu.suits(request, group, geometry.interleave, limits):
        schedule = request
    else:
        schedule = remembered.modelled(
            *problem, request == "staged" if isinstance(request, str) else None
        )
    group = gpu.prepare(group, schedule.stage_inputs, schedule.stage_outputs)
    schedule = dataclasses.replace(schedule, folds_often=group.folds_often(geometry.extents))
    signature = Signature(group, variant_of(group, geometry, wants_alignment=True))
    rows, columns = schedule.tile
    grid = -(-geometry.row_length // columns), -(-geometry.height // rows), geometry.layers
    parameters = (*signature.parameters, *gpu_stencil.FIRST_GROUP)
    dispatch = Dispatch(parameters, signature.sizes_for(geometry), grid, schedule.threads)
    alternatives = functools.partial(gpu.varied, *problem)
    return Step(group, schedule, signature, dispatch, limits, geometry, alternatives)
