"""`tw.explain`: how a function runs, how long it takes, and why."""

from collections.abc import Iterator
from typing import Any

from tilewise.ir.graph import CHANNEL
from tilewise.plan.stencil import GroupLaunch, StencilLaunch
from tilewise.plan.steps import Plan, launches, tested_loops
from tilewise.schedule import gpu
from tilewise.schedule.cost import work_of
from tilewise.schedule.schedules import GpuSchedule
from tilewise.targets.limits import GpuLimits
from tilewise.tools.bench import Bench, amount, duration
from tilewise.tools.explain import resampling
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
    "launches": "Memory traffic between its launches limits it. Each says under 'not fused' why "
    "it starts where it does.",
    "order": "Work that is not a stencil limits it: each result depends on many pixels, so threads "
    "must combine their shares or take turns.",
    "strides": "Strided access limits it: neighbours in a row lie far apart in memory. Make the "
    "array contiguous.",
    "irregular": "Gathers, or loops that differ from pixel to pixel, limit it: neighbours cannot "
    "share their work.",
    "gathers": "Gathers limit it: neighbours read from different rows, so each tap is a load of "
    "its own. Take fewer taps, or resample an axis at a time where the map allows.",
    "taps": "Reading its taps limits it: at another size, neighbours share few of their loads. A "
    "shorter filter, or a whole ratio between the sizes, helps.",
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
    layout = bench.specialization.arrangement.layout
    device = f"{bench.device} ({bench.device.model})"
    title = f"{bench.function.definition.name} of {_sizes(bench)} pixels ({layout}) on {device}"
    verdict = _VERDICTS[_bottleneck(bench, plan, seconds / floor)]
    verdict += " [measured]" if seconds < _NEAR_THE_FLOOR * floor else " [modelled]"
    return Explanation(title, tuple(sections), verdict, _launch_count(plan), seconds, floor)


def _sizes(bench: Bench) -> str:
    """The call's size, and after it any other that its images and results are given."""
    call = bench.specialization
    graph, arrangement = call.traced.graph, call.arrangement
    sizes = [(*arrangement.batch, *arrangement.spatial)]
    if graph.any_shapes:
        shapes = call.shapes()
        sizes = [
            tuple(shapes(image)[axis] for axis in call.axes_of(image) if axis != CHANNEL)
            for image in call.views
        ]
    return " and ".join(" x ".join(map(str, each)) for each in dict.fromkeys(sizes) if each)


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
    graph = bench.specialization.traced.graph
    stages = max(stages, len(resampling.stages_of(graph)) * graph.any_shapes, 1)
    yield counted("launches", f"{_launch_count(plan)}, fused from {stages} stage(s)")
    yield from _tested_loops(plan)
    if graph.any_shapes and (names := resampling.inlined(graph, plan)):
        yield counted("inlined", f"{names}, wherever read")
    stored = (
        f", and {amount(2 * _temporary_bytes(plan))} between launches" if plan.temporaries else ""
    )
    yield counted("bytes moved", f"{amount(bench.bytes_moved)} in and out{stored}")
    yield Figure("time", f"{duration(seconds)}, {seconds / floor:.2f} times the floor", "measured")
    yield Figure("copy floor", f"{duration(floor)} to copy as many bytes", "measured")
    if all(map(resampling.resamples, plan.kernels)):
        yield Figure("direct or staged", "a choice for stencils; resampling makes its own")
    elif not isinstance(bench.device.limits, GpuLimits):
        yield Figure("direct or staged", "a choice for GPUs; the CPU always uses line buffers")
    elif bench.plan("direct").schedule == bench.plan("staged").schedule:
        yield Figure("direct or staged", "the same: there is no halo to stage, or no room for it")
    else:
        for request in ("direct", "staged"):
            yield Figure(request, duration(bench.seconds(request, rounds=5)), "measured")
    yield Figure("schedule", repr(plan.schedule))


def _tested_loops(plan: Plan) -> Iterator[Figure]:
    numbers = {step: number for number, step in enumerate(plan.kernels, 1)}
    for loop in tested_loops(plan.steps):
        assert loop.until is not None
        inside = [numbers[step] for step, _ in launches(loop.steps)]
        which = f"launches {inside[0]} to {inside[-1]}" if inside[1:] else f"launch {inside[0]}"
        rounds = "round" if loop.until.every == 1 else f"{loop.until.every} rounds"
        yield counted(
            "until",
            f"a round is {which}, counted once; the host waits for the test every {rounds}",
        )


def _operations(step: GroupLaunch) -> int:
    values = step.geometry.layers * step.geometry.height * step.geometry.row_length
    return values * sum(work_of(phase).operations for phase in step.group.phases)


def _bottleneck(bench: Bench, plan: Plan, over_floor: float) -> str:
    if bench.bytes_moved < _TOO_SMALL and over_floor < 2 * _NEAR_THE_FLOOR:
        return "small"
    if over_floor < _NEAR_THE_FLOOR:
        return "memory"
    if 2 * _temporary_bytes(plan) > bench.bytes_moved * (over_floor / _NEAR_THE_FLOOR - 1):
        return "launches"
    steps = [e for e in plan.kernels if isinstance(e, StencilLaunch) or resampling.resamples(e)]
    if len(steps) < len(plan.kernels):
        return "order"
    step = max(steps, key=_operations)
    if not isinstance(step, StencilLaunch):
        return resampling.bottleneck(step)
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
