"""How many threads a call on the CPU may use."""

import os
import sys
from contextvars import ContextVar

from tilewise.errors import ArgumentError

THREAD_CAP: ContextVar[int | None] = ContextVar("thread_cap", default=None)
"""For calls that are planned inside another scheduler's task."""


def thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cap = os.environ.get("TILEWISE_THREADS", "").strip()
    if cap and not (cap.isdecimal() and int(cap) > 0):
        raise ArgumentError(f"TILEWISE_THREADS must be a positive whole number, not {cap!r}")
    caps = usable or 1, int(cap or 0), THREAD_CAP.get(), int(_is_in_dask_worker_process())
    return min(each for each in caps if each)


def _is_in_dask_worker_process() -> bool:
    """Such a cluster already runs a task on each core."""
    try:
        return bool(sys.modules["distributed"].get_worker().nanny)
    except (KeyError, AttributeError, ValueError):  # not imported, half imported, or not in a task
        return False
