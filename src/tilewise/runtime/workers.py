"""The CPU's worker threads. They spend their time in compiled code, without the GIL."""

import os
import queue
import sys
import threading
from collections.abc import Callable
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


class Job:
    """Work that any number of threads may join until it is closed."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._busy: list[threading.Lock] = []

    def join_in(self) -> None:
        lock = threading.Lock()
        with lock:
            # Listed before looking, so that `close` either waits for us or has been seen.
            self._busy.append(lock)
            if (work := self._work) is not None:
                work()

    def close(self) -> None:
        """Returns once no thread is in the work, even if interrupted: it writes to our arrays."""
        self._work = None
        interruption = None
        while True:
            try:
                for lock in self._busy:
                    with lock:
                        pass
                break
            except KeyboardInterrupt as caught:
                interruption = caught
        if interruption:
            raise interruption


class _Pool:
    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._threads = 0

    def invite(self, job: Job, helpers: int) -> None:
        while self._threads < helpers:
            self._threads += 1
            try:
                threading.Thread(target=self._serve, name="tilewise", daemon=True).start()
            except RuntimeError:  # no more threads are to be had; the caller does the work
                self._threads -= 1
                helpers = self._threads
        for _ in range(helpers):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get().join_in()


POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.forget_threads)
