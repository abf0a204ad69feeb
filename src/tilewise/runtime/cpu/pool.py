"""The CPU's helper threads. One launch has them at a time, and the others run alone meanwhile."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from tilewise.ir.loop_limits import overrun_error
from tilewise.runtime import cache
from tilewise.runtime.cpu import llvm
from tilewise.runtime.cpu.memory import Scratch
from tilewise.runtime.cpu.pool_state import ERROR, MOST_SEATS, PYTHON_FUNCTIONS, Board, Progress

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_PATIENCE, _FOR_EVER = 20_000, -1
"""In microseconds."""


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _address_in_python(name: str) -> ctypes.c_void_p:
    return ctypes.cast(getattr(ctypes.pythonapi, name), _POINTER)


class _Code:
    def __init__(self) -> None:
        def compile_it() -> bytes:
            from tilewise.runtime.cpu.pool_code import module

            return llvm.compile_object(str(module()), target)

        target = llvm.host()
        stored = cache.fetch(f"{llvm.version()} {target}\nteam", compile_it)
        engine: Any = llvm.load_object(stored, target, "team_serve")[1]
        _python("Py_IncRef", None, ctypes.py_object)(engine)  # helpers outlive the interpreter

        def function(name: str, *arguments: Any) -> Callable[..., int]:
            kind = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, *arguments)
            return kind(engine.get_function_address(name))

        self.serve = function("team_serve", _COUNT)
        self.open = function("team_open", _POINTER, _POINTER, _POINTER, _POINTER, _COUNT, _COUNT)
        self.close = function("team_close", _COUNT)
        self.should_stop = engine.get_function_address("team_should_stop")


_code = functools.cache(_Code)


def stoppable_progress() -> Progress:
    """For a kernel whose loops may run long. `raise_if_stopped` must follow the launch."""
    functions = {name: _address_in_python(name) for name in PYTHON_FUNCTIONS}
    main_thread = threading.main_thread().ident
    return Progress(should_stop=_code().should_stop, main_thread=main_thread, **functions)


def raise_if_stopped(progress: Progress) -> None:
    if progress.error_type:  # what a signal handler raised
        _python("PyErr_Restore", None, *[_POINTER] * 3)(*(getattr(progress, e) for e in ERROR))
    if progress.has_overrun:
        raise overrun_error()


class Team:
    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._holder: dict[None, object] = {}
        """A lock that tells who has it, in the one step that takes it: the launch's progress."""
        self._scratch = Scratch()
        self._address = self._seats = 0

    def load(self) -> None:
        """Beforehand, since a launch does not hold the lock under which things are compiled."""
        _code()

    def _start_threads(self, seats: int) -> None:
        if not self._address:
            size = ctypes.sizeof(Board)
            address = _python("PyMem_RawCalloc", _POINTER, *[ctypes.c_size_t] * 2)(size, 1)
            self._board = Board.from_address(address)  # never freed, as helpers outlive Python
            self._board.acquire = _address_in_python("PyThread_acquire_lock_timed")
            self._board.release = _address_in_python("PyThread_release_lock")
            self._address = address
        while self._seats < min(seats, MOST_SEATS):
            seat, bell = self._seats, _python("PyThread_allocate_lock", _POINTER)()
            _python("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)(bell, 1)
            self._board.seats[seat].bell = bell
            serve = functools.partial(_code().serve, self._address, seat)
            self._seats += 1  # first, so that no interruption leads to two threads in one seat
            try:
                if seat:
                    threading.Thread(target=serve, name="tilewise", daemon=True).start()
            except RuntimeError:  # no more threads are to be had; those there are do the work
                self._seats -= 1
                return

    def invite(
        self,
        progress: Progress,
        kernel: int,
        parameters: bytes,
        scratch_bytes: int,
        seats: int,
    ) -> bool:
        """Whether the helpers were free. Either way, `dismiss(progress)` must follow."""
        if self._holder.setdefault(None, progress) is not progress:
            return False
        if self._seats < seats:
            self._start_threads(seats)
        seats, pitch = min(seats, self._seats), Scratch.padded(scratch_bytes)
        scratch = self._scratch.address(pitch * (seats - 1))
        _code().open(
            self._address, kernel, parameters, ctypes.addressof(progress), scratch, pitch, seats
        )
        return True

    def dismiss(self, progress: Progress) -> None:
        """Returns once no helper is at work: they write to the launch's arrays.

        Ctrl-C can end the wait, unless the launch has been stopped.
        """
        if self._holder.get(None) is progress:
            timeout = _FOR_EVER if progress.is_stopped else _PATIENCE
            while self._address and _code().close(self._address, timeout):
                pass
            self._scratch.trim()
            del self._holder[None]


TEAM = Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TEAM.forget_threads)
