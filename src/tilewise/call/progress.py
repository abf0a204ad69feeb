"""`tw.progress`: hearing how far a call's loops of launches have come."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.ir.int_math import ceiling
from tilewise.plan.steps import HostLoop, KernelLaunch, launches
from tilewise.runtime.device import Device, Stream

Report = Callable[[float], object]
Watcher = Callable[[Stream], Iterable[int]]
"""Gives a loop's turns, and reports between them."""

_MOST_REPORTS = 100
_REPORT: ContextVar[Report | None] = ContextVar("progress", default=None)


def _is_share(number: object) -> bool:
    return isinstance(number, numbers.Real) and 0 <= float(number) <= 1


@contextlib.contextmanager
def progress(
    report: Report | None = None, part: tuple[float, float] = (0.0, 1.0)
) -> Iterator[None]:
    """Inside it, a call that loops tells `report` how much it has done, up to 1.

    Before each report the call waits for its device. An exception from `report` ends the call.
    Without `report`, that of the enclosing block is told; `part` is this block's share of the work.

    >>> import numpy as np, tilewise as tw
    >>> with tw.progress(print):
    ...     _ = tw.iterate(lambda x: tw.transpose(x), 2, np.eye(2))
    0.5
    1.0
    """
    if report is not None and not callable(report):
        raise ArgumentTypeError(f"progress takes a function of one number, not {report!r}")
    if not (isinstance(part, tuple | list) and [*map(_is_share, part)] == [True, True]):
        raise ArgumentError(f"part= takes two numbers from 0 to 1, not {part!r}")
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


def watchers_of(
    steps: Sequence[KernelLaunch | HostLoop], device: Device
) -> dict[HostLoop, Watcher]:
    """For the outermost loops, whose shares go by their launches."""
    sizes = {s: sum(n for _, n in launches([s])) for s in steps if isinstance(s, HostLoop)}
    total, before = sum(sizes.values()), 0
    watchers: dict[HostLoop, Watcher] = {}
    for loop, size in sizes.items():
        watchers[loop] = functools.partial(_turns, device, loop.count, before, size, total)
        before += size
    return watchers


def _turns(
    device: Device, count: int, before: int, size: int, total: int, stream: Stream
) -> Iterable[int]:
    def reporting(report: Report) -> Iterator[int]:
        stride = ceiling(count * total, size * _MOST_REPORTS)
        for start in range(0, count, stride):
            stop = min(start + stride, count)
            yield from range(start, stop)
            device.wait(stream)
            report((before + size * stop // count) / total)

    report = _REPORT.get()
    return reporting(report) if report else range(count)
