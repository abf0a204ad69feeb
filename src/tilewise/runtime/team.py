"""The CPU's helper threads. One launch has them at a time, and the others run alone meanwhile."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from tilewise.runtime import cache, llvm
from tilewise.runtime.host_memory import Scratch
from tilewise.runtime.team_board import MOST_SEATS, Board

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class _Code:
    def __init__(self) -> None:
        def compile_it() -> bytes:
            from tilewise.runtime.team_code import module

            return llvm.compile_object(str(module()), target)

        target = llvm.host()
        stored = cache.fetch(f"{llvm.version()} {target}\nteam", compile_it)
        engine: Any = llvm.load_object(stored, target, "team_serve")[1]
        _python("Py_IncRef", None, ctypes.py_object)(engine)  # helpers outlive the interpreter

        def function(name: str, *arguments: Any) -> Callable[..., None]:
            return ctypes.CFUNCTYPE(None, _POINTER, *arguments)(engine.get_function_address(name))

        self.serve = function("team_serve", _COUNT)
        self.open = function("team_open", _POINTER, _POINTER, _POINTER, _POINTER, _COUNT, _COUNT)
        self.close = function("team_close")


_code = functools.cache(_Code)


class Team:
    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._holder: dict[None, object] = {}
        """A lock that tells who has it, in the one step that takes it: the launch's counter."""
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
            self._board.acquire = ctypes.cast(ctypes.pythonapi.PyThread_acquire_lock, _POINTER)
            self._board.release = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, _POINTER)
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
        counter: ctypes.c_int64,
        kernel: int,
        parameters: bytes,
        scratch_bytes: int,
        seats: int,
    ) -> bool:
        """Whether the helpers were free. Either way, `dismiss(counter)` must follow."""
        if self._holder.setdefault(None, counter) is not counter:
            return False
        if self._seats < seats:
            self._start_threads(seats)
        seats, pitch = min(seats, self._seats), Scratch.padded(scratch_bytes)
        scratch = self._scratch.address(pitch * (seats - 1))
        _code().open(
            self._address, kernel, parameters, ctypes.addressof(counter), scratch, pitch, seats
        )
        return True

    def dismiss(self, counter: ctypes.c_int64) -> None:
        """Returns once no helper is at work: they write to the launch's arrays."""
        if self._holder.get(None) is counter:
            if self._address:
                _code().close(self._address)
            self._scratch.trim()
            del self._holder[None]


TEAM = Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TEAM.forget_threads)
