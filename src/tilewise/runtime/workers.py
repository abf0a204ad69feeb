"""How many threads a call on the CPU may use."""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from tilewise.errors import ArgumentError

_IS_A_TASK = ContextVar("is_a_task", default=False)


@contextlib.contextmanager
def as_a_task() -> Iterator[None]:
    """Calls that are planned inside take one thread: another scheduler has a task on each core."""
    token = _IS_A_TASK.set(True)
    try:
        yield
    finally:
        _IS_A_TASK.reset(token)


def thread_cap() -> int | None:
    cap = os.environ.get("TILEWISE_THREADS", "").strip()
    if cap and not (cap.isdecimal() and int(cap) > 0):
        raise ArgumentError(f"TILEWISE_THREADS must be a positive whole number, not {cap!r}")
    return 1 if _IS_A_TASK.get() or _is_in_dask_worker_process() else int(cap) if cap else None


def thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, thread_cap() or sys.maxsize)


def _is_in_dask_worker_process() -> bool:
    """Such a cluster already runs a task on each core."""
    try:
        return bool(sys.modules["distributed"].get_worker().nanny)
    except (KeyError, AttributeError, ValueError):  # not imported, half imported, or not in a task
        return False
