"""The figures of a resampling kernel, and of a call whose images differ in size."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeGuard

from tilewise.ir.graph import COLUMN, ROW, Graph, Image, copy_of
from tilewise.ir.index_maps import DATA, Dependencies
from tilewise.ir.traverse import in_post_order, walk
from tilewise.plan.stencil import GroupLaunch
from tilewise.plan.steps import KernelLaunch, Plan
from tilewise.schedule.cost import weight_of
from tilewise.schedule.dependency_graph import images_needed_by
from tilewise.schedule.groups import Phase
from tilewise.schedule.interior import Reads
from tilewise.targets.limits import GpuLimits
from tilewise.tools.bench import amount
from tilewise.tools.explain.explanation import Figure, counted

_FEW_OPERATIONS = 8
"""With no more operations than this for each read, it is the reads that take the time."""


def resamples(step: KernelLaunch) -> TypeGuard[GroupLaunch]:
    return isinstance(step, GroupLaunch) and "resampling" in step.facts


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _operations(phase: Phase) -> int:
    """The operations in a phase's code that no row or column of pixels can share."""
    depends = Dependencies(phase.values)
    own = (e for e in walk(phase.values) if DATA in depends(e) or {ROW, COLUMN} <= depends(e))
    return round(sum(map(weight_of, own)))


def figures_of(step: GroupLaunch) -> Iterator[Figure]:
    group = step.group
    size = " x ".join(map(str, step.geometry.extents[-group.rank :]))
    sources = _listed(each.name for each in group.inputs)
    yield counted("computes", f"{size} pixels, from {sources}")
    tile = "threadgroup memory" if isinstance(step.limits, GpuLimits) else "a tile"
    for number, phase in enumerate(group.phases, 1):
        names, reads = _listed(each.name for each in phase.images), len(phase.reads)
        looped = ", some in loops" * any(each.scopes for each in phase.reads)
        work = f"{_operations(phase):,} operations and {reads} read(s){looped}"
        where = "stored" if phase is group.phases[-1] else f"staged in {tile}"
        yield counted(f"phase {number}", f"{names}: {work}, {where}")
    tables = [(each.name, each.data) for each in group.tables if each.is_by_position]
    sizes = [f"{name} ({amount(data.nbytes)})" for name, data in tables if data is not None]
    if sizes:
        yield counted("tabulated", f"{', '.join(sizes)}, once for these sizes")


def bottleneck(step: GroupLaunch) -> str:
    phases = step.group.phases
    if any(Reads(phase).gathers for phase in phases):
        return "gathers"
    reads = sum(len(phase.reads) for phase in phases)
    operations = sum(_operations(phase) for phase in phases)
    return "taps" if operations <= _FEW_OPERATIONS * reads else "instructions"


def stages_of(graph: Graph) -> list[Image]:
    """The stages that do more than copy another."""

    def is_copy(stage: Image) -> bool:
        reads = (each for each in walk(stage.values) if each.is_read)
        return any(stage.values == copy_of(each.attr.image).values for each in reads)

    images = in_post_order(graph.outputs, images_needed_by)
    return [each for each in images if each.values and not is_copy(each)]


def inlined(graph: Graph, plan: Plan) -> str:
    """The names of the stages that are neither stored nor staged."""
    groups = (step.group for step in plan.kernels if isinstance(step, GroupLaunch))
    held = (n for g in groups for phase in g.phases for n in {e.name for e in phase.images})
    stages = (each.name for each in stages_of(graph) if each not in graph.outputs)
    return _listed((Counter(stages) - Counter(held)).keys())
