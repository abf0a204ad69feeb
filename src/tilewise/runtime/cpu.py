"""The CPU back end."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise.errors import OutOfMemoryError
from tilewise.ir.limits import CpuLimits
from tilewise.ir.packing import packing
from tilewise.runtime import cache, llvm
from tilewise.runtime.device import (
    Device,
    Dispatch,
    HostArray,
    Launch,
    Memory,
    Program,
    Source,
    Stream,
)
from tilewise.runtime.workers import POOL, Job

_ENTRY_TYPE = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
)
_ALL_TASKS = 1 << 62
_TURNS = 64
"""How often at most the calling thread comes back to Python, where it can be interrupted."""
_HEADER = struct.Struct("<Q")
_ALIGNMENT = 64


def host_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    try:
        return np.empty(shape, dtype)
    except MemoryError as error:
        raise OutOfMemoryError(str(error)) from None


class _ThreadMemory(threading.local):
    """Each thread's line buffers and task counter."""

    size = -1

    def __init__(self) -> None:
        self.counter = ctypes.c_int64()
        self.counter_address = ctypes.addressof(self.counter)

    def scratch(self, size: int) -> int:
        if size > self.size:
            # Zeroed, because stray subnormals in a margin would slow the arithmetic.
            self.array = np.zeros(size + _ALIGNMENT, np.uint8)
            self.size, self.address = size, -(-self.array.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        return self.address


_memory = _ThreadMemory()


class _Program(Program):
    def __init__(self, stored: bytes, target: llvm.Target, entry: str) -> None:
        (self.scratch_bytes,) = _HEADER.unpack_from(stored)
        address, self._engine = llvm.load_object(stored[_HEADER.size :], target, entry)
        self.run = _ENTRY_TYPE(address)

    def bind(self, dispatch: Dispatch) -> Launch:
        pack = struct.Struct(packing(dispatch.parameters)[0] + "qqq").pack
        fixed, helpers = (*dispatch.fixed, *dispatch.groups), dispatch.threads - 1
        across, down, layers = dispatch.groups
        turn = (
            max(1, across * down * layers // _TURNS) if across * down * layers > 8 or helpers else 8
        )

        def alone(stream: Stream, values: Sequence[Any]) -> None:
            parameters, scratch = pack(*values, *fixed), _memory.scratch(self.scratch_bytes)
            _memory.counter.value = 0
            while self.run(parameters, scratch, _memory.counter_address, turn):
                pass

        def together(stream: Stream, values: Sequence[Any]) -> None:
            parameters, counter = pack(*values, *fixed), ctypes.c_int64()

            def take(most: int) -> int:
                scratch = _memory.scratch(self.scratch_bytes)
                more: int = self.run(parameters, scratch, ctypes.addressof(counter), most)
                return more

            job = Job(functools.partial(take, _ALL_TASKS))
            try:
                POOL.invite(job, helpers)
                while take(turn):
                    pass
            finally:
                counter.value = _ALL_TASKS  # after an interruption, the helpers stop too
                job.close()

        return together if helpers else alone


class CpuDevice(Device):
    name, language = "cpu", "llvm"

    def __init__(self, target: llvm.Target | None = None) -> None:
        """`target` is the host's by default; a narrower instruction set also runs."""
        self._target = target

    @property
    def target(self) -> llvm.Target:
        return self._target or llvm.host()

    @property
    def limits(self) -> CpuLimits:  # type: ignore[override]
        return self.target.limits

    @property
    def model(self) -> str:  # type: ignore[override]
        return f"{self.target.cpu}, {8 * self.limits.vector_bytes}-bit vectors"

    def load(self, key: str, entry: str, generate: Callable[[], Source]) -> Program:
        def compile_it() -> bytes:
            source = generate()
            return _HEADER.pack(source.scratch_bytes) + llvm.compile_object(
                source.text, self.target
            )

        stored = cache.fetch(f"{llvm.version()} {self.target}\n{key}", compile_it)
        return _Program(stored, self.target, entry)

    def allocate(self, size: int, stream: Stream = 0) -> Memory:
        array = host_empty((size,), np.dtype(np.uint8))
        return Memory(array.ctypes.data, array)

    def write(self, address: int, source: HostArray, stream: Stream = 0) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def read(self, address: int, target: HostArray, stream: Stream = 0) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)


CPU = CpuDevice()
