"""Holding BLAS to a number of threads during a call."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from threadpoolctl import ThreadpoolController


class _Libraries:
    """Their settings are the whole process's, so the last call to leave puts them back."""

    def __init__(self) -> None:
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


_libraries = functools.cache(_Libraries)


def capped(function: Callable[..., object], most: int) -> Callable[..., None]:
    return functools.partial(_libraries().run, most, function)
