"""Reporting how far a call's loops of launches have come, for `tw.progress`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from tilewise.ir.int_math import ceiling
from tilewise.plan.steps import HostLoop, KernelLaunch, launches
from tilewise.runtime.device import Device, Stream

ProgressCallback = Callable[[float], object]
LoopReporter = Callable[[Stream], Iterable[int]]
"""Yields a loop's iteration numbers, and reports progress between them."""

_MOST_REPORTS = 100
_REPORT: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def reporting(report: ProgressCallback | None, part: tuple[float, float]) -> Iterator[None]:
    """Maps the progress of the calls inside to `part`, for `report` or the enclosing block's."""
    outer, (start, stop), told = report or _REPORT.get(), part, [0.0]

    def tell(done: float) -> None:
        if outer and done > told[0]:
            told[0] = done
            with _reporting_to(None):  # it may make calls of its own
                outer(stop if done == 1 else start + done * (stop - start))

    with _reporting_to(tell if outer else None):
        yield
    tell(1.0)


@contextlib.contextmanager
def _reporting_to(report: ProgressCallback | None) -> Iterator[None]:
    token = _REPORT.set(report)
    try:
        yield
    finally:
        _REPORT.reset(token)


def is_reporting() -> bool:
    return _REPORT.get() is not None


def loop_reporters(
    steps: Sequence[KernelLaunch | HostLoop], device: Device
) -> dict[HostLoop, LoopReporter]:
    """Gives each outermost loop of known length a reporter, and a share for its launches."""
    loops = (each for each in steps if isinstance(each, HostLoop) and not each.until)
    sizes = {loop: sum(n for _, n in launches([loop])) for loop in loops}
    total, before = sum(sizes.values()), 0
    reporters: dict[HostLoop, LoopReporter] = {}
    for loop, size in sizes.items():
        reporters[loop] = functools.partial(_iterations, device, loop.count, before, size, total)
        before += size
    return reporters


def _iterations(
    device: Device, count: int, before: int, size: int, total: int, stream: Stream
) -> Iterable[int]:
    def with_reports(report: ProgressCallback) -> Iterator[int]:
        stride = ceiling(count * total, size * _MOST_REPORTS)
        for start in range(0, count, stride):
            stop = min(start + stride, count)
            yield from range(start, stop)
            device.wait(stream)
            report((before + size * stop // count) / total)

    report = _REPORT.get()
    return with_reports(report) if report else range(count)
