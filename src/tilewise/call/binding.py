"""Binding a plan's steps to a device, so that they take their arguments from a call's values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.call.progress import LoopReporter, is_reporting, loop_reporters
from tilewise.errors import DeviceError, LimitError
from tilewise.ir.operations import MOST_ITERATIONS
from tilewise.plan.steps import HostLoop, KernelLaunch, LibraryCall, Plan, launches, load_all
from tilewise.runtime.device import Batch, BatchedLaunch, Device, Stream, picker

Bound = tuple[Callable[[Stream, Any], None], Callable[[list[Any]], Sequence[Any]]]
"""A launch, and the function that picks its arguments from the call's values."""


class _Exit(NamedTuple):
    """A `LoopExit` in terms of slots."""

    device: Device
    flag: int
    every: int
    has_cap: bool
    at_first: bool


class _Loop(NamedTuple):
    """A `HostLoop` in terms of slots."""

    iterations: int
    counter: int
    body: list["BatchedLaunch | _Loop"]
    swaps: list[tuple[int, int]]
    reporter: LoopReporter | None
    until: _Exit | None


def bind_steps(
    plan: Plan,
    device: Device,
    slots: dict[Any, int],
    slot_for: Callable[[Any], int],
    varying: list[int],
    arena: dict[int, range],
) -> list[Bound]:
    """`slots` places each source among the values, and `slot_for` adds one. See also `Batch`."""
    reporters, programs = loop_reporters(plan.steps, device), load_all(plan.kernels, device)

    def placed(step: KernelLaunch | HostLoop) -> BatchedLaunch | _Loop:
        if isinstance(step, HostLoop):
            slots[step.counter] = counter = slot_for(0)
            swaps = [(slots[a], slots[b]) for a, b in step.swaps]
            body = [*map(placed, step.steps)]
            until = _Exit(device, slots[step.until.flag], *step.until[1:]) if step.until else None
            return _Loop(step.count, counter, body, swaps, reporters.get(step), until)
        return BatchedLaunch(programs[step], step.dispatch, [slots[each] for each in step.sources])

    def one_by_one(stream: Stream, values: list[Any]) -> None:
        for launch, pick in separate:
            launch(stream, pick(values))

    def refuse_capture(stream: Stream, _: list[Any]) -> None:
        if device.is_capturing(stream):
            raise DeviceError(
                "tw.iterate with until= waits for the GPU to learn when to stop, which is not "
                "possible while a CUDA graph is being captured; make this call outside the "
                "capture, or give a fixed n and no until="
            )

    steps = [*map(placed, plan.steps)]
    separate, length = [*map(_bound, steps)], sum(times for _, times in launches(plan.steps))
    if plan.waits:
        return [(refuse_capture, _all), *separate]
    batch = Batch(one_by_one, length, lambda: _unrolled(steps, {}, {}), varying, arena)
    only_kernels = not any(isinstance(each, LibraryCall) for each in programs)
    joined = device.joined(batch) if length > 1 and only_kernels else None
    if joined is None:
        return separate

    def unless_reporting(stream: Stream, values: list[Any]) -> None:
        (one_by_one if is_reporting() else joined)(stream, values)

    return [(unless_reporting if reporters else joined, _all)]


def _all(values: list[Any]) -> list[Any]:
    return values


def _bound(step: BatchedLaunch | _Loop) -> Bound:
    if not isinstance(step, _Loop):
        return step.program.bind(step.dispatch), picker(step.slots)
    count, counter, _, swaps, reporter, until = step
    body = [*map(_bound, step.body)]

    def run(stream: Stream, values: list[Any]) -> None:
        if until:
            numbers: Iterable[int] = _until_flagged(count, until, stream, values)
        else:
            numbers = reporter(stream) if reporter else range(count)
        for values[counter] in numbers:
            for launch, pick in body:
                launch(stream, pick(values))
            for a, b in swaps:
                values[a], values[b] = values[b], values[a]

    return run, _all


def _until_flagged(count: int, until: _Exit, stream: Stream, values: list[Any]) -> Iterator[int]:
    """Yields a loop's iteration numbers, and reads its flag between them."""
    device, flag, every, has_cap, at_first = until
    found = np.empty(1, np.int32)

    def is_set() -> bool:
        device.read(values[flag], found, stream)
        return bool(found[0])

    if at_first and is_set():
        return
    for start in range(0, count, every):
        yield from range(start, min(start + every, count))
        if is_set():
            return
    if not has_cap:
        raise LimitError(f"until has not held after {MOST_ITERATIONS:,} steps, which is the limit")


def _unrolled(
    steps: list[BatchedLaunch | _Loop], swapped: dict[int, int], counters: dict[int, int]
) -> Iterator[BatchedLaunch]:
    """Runs the loops on slots rather than on values, which it notes in the two dictionaries."""
    for step in steps:
        if not isinstance(step, _Loop):
            slots = [swapped.get(each, each) for each in step.slots]
            yield step._replace(slots=slots, counters=(*counters.items(),))
            continue
        for number in range(step.iterations):
            counters[step.counter] = number
            yield from _unrolled(step.body, swapped, counters)
            for a, b in step.swaps:
                swapped[a], swapped[b] = swapped.get(b, b), swapped.get(a, a)
