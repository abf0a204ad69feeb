"""`tw.progress`: hearing how far a call's loops of launches have come."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from tilewise.ir.int_math import ceiling
from tilewise.plan.steps import Repeat, Step, launches
from tilewise.runtime.device import Device, Stream

Report = Callable[[float], object]
Watcher = Callable[[Stream], Iterable[int]]
"""Gives a loop's turns, and reports between them."""

_MOST_REPORTS = 100
_REPORT: ContextVar[Report | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def reporting(report: Report | None, part: tuple[float, float]) -> Iterator[None]:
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
def _reporting_to(report: Report | None) -> Iterator[None]:
    token = _REPORT.set(report)
    try:
        yield
    finally:
        _REPORT.reset(token)


def watchers_of(steps: Sequence[Step | Repeat], device: Device) -> dict[Repeat, Watcher]:
    """For the outermost loops, whose shares go by their launches."""
    sizes = {s: sum(n for _, n in launches([s])) for s in steps if isinstance(s, Repeat)}
    total, before = sum(sizes.values()), 0
    watchers: dict[Repeat, Watcher] = {}
    for loop, size in sizes.items():
        watchers[loop] = functools.partial(_turns, device, loop.count, before, size, total)
        before += size
    return watchers


def _turns(
    device: Device, count: int, before: int, size: int, total: int, stream: Stream
) -> Iterable[int]:
    def with_reports(report: Report) -> Iterator[int]:
        stride = ceiling(count * total, size * _MOST_REPORTS)
        for start in range(0, count, stride):
            stop = min(start + stride, count)
            yield from range(start, stop)
            device.wait(stream)
            report((before + size * stop // count) / total)

    report = _REPORT.get()
    return with_reports(report) if report else range(count)
