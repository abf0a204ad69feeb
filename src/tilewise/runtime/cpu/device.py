"""The CPU as a device: loading kernels, and running their tasks."""

import ctypes
import functools
import math
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from tilewise.runtime import cache
from tilewise.runtime.cpu import llvm
from tilewise.runtime.cpu.memory import Scratch, aligned, zeroed
from tilewise.runtime.cpu.pool import THREAD_POOL, raise_if_stopped, stoppable_state
from tilewise.runtime.cpu.pool_state import LaunchState
from tilewise.runtime.device import (
    Device,
    Dispatch,
    Generate,
    HostArray,
    Launch,
    Loadable,
    Memory,
    Program,
    Stream,
)
from tilewise.targets.abi import SHOULD_STOP, prepacked
from tilewise.targets.limits import CpuLimits

_ENTRY_TYPE = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
)
_UNCHECKED_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int32)
"""It takes arguments that are converted already, which halves the time of a call."""
_ONE_TASK = ctypes.c_int64.from_param(1)
_HEADER = struct.Struct("<Q?")
_Counter = ctypes.c_int64 * 1
_FEW_TASKS = 8
_SHORT_BATCH = 0.005
"""In seconds. Between batches of tasks the caller is in Python, where Ctrl-C can reach it."""


class _ThreadMemory(threading.local):
    """Each calling thread's line buffers."""

    def __init__(self) -> None:
        self.scratch = Scratch()


_memory = _ThreadMemory()
_spare: list[tuple[LaunchState, Scratch]] = []
"""Memory for kernels that run signal handlers. Those may make calls, so each takes its own."""
if hasattr(os, "register_at_fork"):  # the child may have another main thread
    os.register_at_fork(after_in_child=_spare.clear)


class _Program(Program):
    def __init__(self, stored: bytes, target: llvm.Machine, entry: str) -> None:
        self.scratch_bytes, self.may_run_long = _HEADER.unpack_from(stored)
        self.address, self._engine = llvm.load_object(stored[_HEADER.size :], target, entry)
        self.run = _ENTRY_TYPE(self.address)
        self.run_unchecked = _UNCHECKED_ENTRY_TYPE(self.address)

    def bind(self, dispatch: Dispatch) -> Launch:
        leading, fixed = prepacked(dispatch.parameters, dispatch.fixed, "qqq", dispatch.groups)
        pack, threads = struct.Struct(leading).pack, dispatch.threads
        size, every_task = self.scratch_bytes, range(math.prod(dispatch.groups))

        def one_by_one(stream: Stream, values: Sequence[Any]) -> None:
            parameters, counter = pack(*values) + fixed, _Counter()
            for _ in every_task:
                self.run_unchecked(parameters, _memory.scratch.argument(size), counter, _ONE_TASK)

        def in_batches(stream: Stream, values: Sequence[Any]) -> None:
            self._run_batches(pack(*values) + fixed, threads, LaunchState(), _memory.scratch)

        def stoppably(stream: Stream, values: Sequence[Any]) -> None:
            try:
                launch, scratch = spare = _spare.pop()
            except IndexError:
                launch, scratch = spare = stoppable_state(), Scratch()
            parameters, launch.next_task = pack(*values) + fixed, 0
            if is_small:
                self.run(parameters, scratch.address(size), ctypes.addressof(launch), _FEW_TASKS)
            else:
                self._run_batches(parameters, threads, launch, scratch)
            if launch.is_stopped:
                raise_if_stopped(launch)
            _spare.append(spare)

        if threads > 1 or self.may_run_long:
            THREAD_POOL.load()
        is_small = len(every_task) <= _FEW_TASKS and size <= Scratch.MOST_KEPT and threads <= 1
        return stoppably if self.may_run_long else one_by_one if is_small else in_batches

    def _run_batches(
        self, parameters: bytes, threads: int, launch: LaunchState, scratch: Scratch
    ) -> None:
        size, counter = self.scratch_bytes, ctypes.addressof(launch)
        tasks, is_started = 1, threads <= 1
        try:
            while True:
                is_started = is_started or THREAD_POOL.start(
                    launch, self.address, parameters, size, threads
                )
                start = time.perf_counter()
                if not self.run(parameters, scratch.address(size), counter, tasks):
                    break
                tasks *= 16 if time.perf_counter() - start < _SHORT_BATCH else 1
            THREAD_POOL.join(launch)
        except BaseException:
            launch.is_stopped = True
            THREAD_POOL.join(launch)
            raise
        finally:
            scratch.trim()


class CpuDevice(Device):
    name, language = "cpu", "llvm"

    def __init__(self, target: llvm.Machine | None = None) -> None:
        """`target` is the host's by default; a narrower instruction set also runs."""
        self._target = target

    @property
    def target(self) -> llvm.Machine:
        return self._target or llvm.host()

    @property
    def limits(self) -> CpuLimits:  # type: ignore[override]
        return self.target.limits

    @property
    def model(self) -> str:  # type: ignore[override]
        return f"{self.target.cpu}, {8 * self.limits.vector_bytes}-bit vectors"

    def load_all(self, kernels: Sequence[Loadable], threads: int) -> list[Program]:
        def prepare(generate: Generate) -> Callable[[], bytes]:
            source = generate()
            header = _HEADER.pack(source.scratch_bytes, SHOULD_STOP in source.text)
            emit = llvm.prepare_object(source.text, target)
            return lambda: header + emit()

        target = self.target
        prefix = f"{llvm.version()} {target}\n"
        makers = {prefix + k.key: functools.partial(prepare, k.generate) for k in kernels}
        # llvmlite lets one thread into LLVM at a time, so that overlaps only with lowering.
        stored = cache.fetch_all(makers, threads)
        return [_Program(code, target, k.entry) for code, k in zip(stored, kernels, strict=True)]

    def allocate(self, size: int, stream: Stream = 0) -> Memory:
        return aligned(size)

    def zeros(self, size: int) -> Memory:
        return zeroed(size)

    def write(self, address: int, source: HostArray, stream: Stream = 0) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def read(self, address: int, target: HostArray, stream: Stream = 0) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)


CPU = CpuDevice()
