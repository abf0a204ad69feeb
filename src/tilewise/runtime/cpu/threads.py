"""How many threads a call on the CPU may use, and holding NumPy's BLAS to that number."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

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
    """Whether this is a worker process of a Dask cluster, which runs a task on each core."""
    try:
        return bool(sys.modules["distributed"].get_worker().nanny)
    except (KeyError, AttributeError, ValueError):  # not imported, half imported, or not in a task
        return False


class _BlasLibraries:
    """The loaded BLAS libraries. Their thread counts are global, so the last call restores them."""

    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController  # slow to import

        self._found = ThreadpoolController().select(user_api="blas").lib_controllers
        self._before: list[tuple[Any, int]] = []
        self._forget_calls()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_calls)

    def _forget_calls(self) -> None:
        self._lock, self._calls = threading.Lock(), 0

    def run(self, most: int, function: Callable[..., object], *args: Any) -> None:
        try:
            with self._lock:
                self._calls += 1
                for library in self._found:
                    if (threads := library.num_threads) > most:
                        self._before.append((library, threads))
                        library.set_num_threads(most)
            function(*args)
        finally:
            with self._lock:
                self._calls -= 1
                while self._before and not self._calls:
                    library, threads = self._before.pop()
                    library.set_num_threads(threads)


_blas_libraries = functools.cache(_BlasLibraries)


def capped(function: Callable[..., object], most: int) -> Callable[..., None]:
    return functools.partial(_blas_libraries().run, most, function)
