"""`tw.explain`: how a function runs, how long it takes, and why."""

from collections.abc import Iterator
from typing import Any

from tilewise.plan.stencil import StencilLaunch
from tilewise.plan.steps import Plan, launches
from tilewise.schedule import gpu
from tilewise.schedule.cost import work_of
from tilewise.schedule.schedules import GpuSchedule
from tilewise.targets.limits import GpuLimits
from tilewise.tools.bench import Bench, amount, duration
from tilewise.tools.explain.explanation import Explanation, Figure, Section, counted
from tilewise.tools.explain.figures import describe

__all__ = ["Explanation", "explain"]

_NEAR_THE_FLOOR = 1.35
_TOO_SMALL = 1 << 20
"""Bytes that any device moves in less time than a launch takes."""
_VERDICTS = {
    "small": "The image is so small that starting the work takes most of the time. Batch such "
    "images.",
    "memory": "Memory bandwidth limits it: it takes about as long as a copy. Fuse more work into "
    "it, or use narrower types.",
    "launches": "Memory traffic between its launches limits it. A gather, a very wide halo, or "
    "borders that differ keep its stages apart.",
    "order": "Work that is not a stencil limits it: each result depends on many pixels, so threads "
    "must combine their shares or take turns.",
    "strides": "Strided access limits it: neighbours in a row lie far apart in memory. Make the "
    "array contiguous.",
    "irregular": "Gathers, or loops that differ from pixel to pixel, limit it: neighbours cannot "
    "share their work.",
    "instructions": "Arithmetic limits it. Do less for each pixel, for instance in separable "
    "passes.",
    "cache": "Reads of threadgroup memory and the nearest cache limit it: each value loaded feeds "
    "few results.",
    "rereading": "Halos read again, and stores that fill cache lines poorly, limit it. Rows that "
    "are a multiple of four values long help.",
    "waiting": "Waiting limits it: too few threadgroups fit on a core to hide their loads.",
}


def explain(function: Any, /, *args: Any, **options: Any) -> Explanation:
    """Runs `function(*args, **options)` on copies, and reports on it. Print the result.

    >>> import numpy as np, tilewise as tw
    >>> tw.explain(tw.harris, np.ones((256, 256), np.float32)).launches
    1
    """
    bench = Bench(function, args, options)
    plan = bench.plan(bench.request)
    seconds, floor = bench.seconds(bench.request, rounds=5), bench.copy_seconds()
    steps = enumerate(launches(plan.steps), 1)
    sections = [describe(number, step, times, bench.device) for number, (step, times) in steps]
    sections.append(
        Section("The whole call", tuple(_whole_call_figures(bench, plan, seconds, floor)))
    )
    arrangement = bench.specialization.arrangement
    size = " x ".join(map(str, (*arrangement.batch, *arrangement.spatial)))
    device = f"{bench.device} ({bench.device.model})"
    title = f"{bench.function.definition.name} of {size} pixels ({arrangement.layout}) on {device}"
    verdict = _VERDICTS[_bottleneck(bench, plan, seconds / floor)]
    verdict += " [measured]" if seconds < _NEAR_THE_FLOOR * floor else " [modelled]"
    return Explanation(title, tuple(sections), verdict, _launch_count(plan), seconds, floor)


def _launch_count(plan: Plan) -> int:
    return sum(times for _, times in launches(plan.steps))


def _temporary_bytes(plan: Plan) -> int:
    return sum(size * image.dtype.size for image, size in plan.temporaries.items())


def _whole_call_figures(bench: Bench, plan: Plan, seconds: float, floor: float) -> Iterator[Figure]:
    stages = sum(
        times * sum(not phase.is_copy for phase in step.group.phases)
        if isinstance(step, StencilLaunch)
        else times
        for step, times in launches(plan.steps)
    )
    yield counted("launches", f"{_launch_count(plan)}, fused from {max(stages, 1)} stage(s)")
    stored = (
        f", and {amount(2 * _temporary_bytes(plan))} between launches" if plan.temporaries else ""
    )
    yield counted("bytes moved", f"{amount(bench.bytes_moved)} in and out{stored}")
    yield Figure("time", f"{duration(seconds)}, {seconds / floor:.2f} times the floor", "measured")
    yield Figure("copy floor", f"{duration(floor)} to copy as many bytes", "measured")
    if not isinstance(bench.device.limits, GpuLimits):
        yield Figure("direct or staged", "a choice for GPUs; the CPU always uses line buffers")
    elif bench.plan("direct").schedule == bench.plan("staged").schedule:
        yield Figure("direct or staged", "the same: there is no halo to stage, or no room for it")
    else:
        for request in ("direct", "staged"):
            yield Figure(request, duration(bench.seconds(request, rounds=5)), "measured")
    yield Figure("schedule", repr(plan.schedule))


def _bottleneck(bench: Bench, plan: Plan, over_floor: float) -> str:
    if bench.bytes_moved < _TOO_SMALL and over_floor < 2 * _NEAR_THE_FLOOR:
        return "small"
    if over_floor < _NEAR_THE_FLOOR:
        return "memory"
    if 2 * _temporary_bytes(plan) > bench.bytes_moved * (over_floor / _NEAR_THE_FLOOR - 1):
        return "launches"
    stencils = [step for step in plan.kernels if isinstance(step, StencilLaunch)]
    if len(stencils) < len(plan.kernels):
        return "order"
    step = max(stencils, key=lambda each: sum(work_of(p).operations for p in each.group.phases))
    if any(
        pattern.step is None and not pattern.period for pattern in step.signature.variant.patterns
    ):
        return "strides"
    if any(work_of(phase).irregular for phase in step.group.phases):
        return "irregular"
    if not (isinstance(step.schedule, GpuSchedule) and isinstance(step.limits, GpuLimits)):
        return "instructions"
    size, variant = gpu.size_class(step.geometry), step.signature.variant
    limits = gpu.estimate_of(step.group, step.schedule, size, variant, step.limits).limits()
    del limits["memory"]  # which the measurement has ruled out
    return max(limits, key=limits.__getitem__)
