"""The CUDA back end. It works in each GPU's primary context, as PyTorch, CuPy and JAX do."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import itertools
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewise.errors import DeviceError
from tilewise.ir.counts import round_up
from tilewise.ir.limits import GpuLimits
from tilewise.ir.packing import packing
from tilewise.runtime import cache, nvrtc
from tilewise.runtime import cuda_driver as driver
from tilewise.runtime.cuda_driver import Handle
from tilewise.runtime.cuda_memory import Pool
from tilewise.runtime.device import (
    Device,
    Dispatch,
    Generate,
    HostArray,
    Launch,
    Memory,
    Program,
    Stream,
)

LIMITS = GpuLimits(
    threadgroup_bytes=48 << 10,
    threads=1024,
    simd_width=32,
    cores=132,
    has_paired_extremes=True,
    least_simd_width=32,
    started_groups_progress=True,
)
"""An H100's."""

_MOST_GROUPS = ((1 << 31) - 1, 65535, 65535)
_CORES, _CORE_THREADS, _MAJOR, _MINOR = 16, 39, 75, 76  # CUdevice_attribute
_LOCAL_BYTES, _REGISTERS = 3, 4  # CUfunction_attribute
_FILLER_BYTES = 96 << 20
_NO_TIMING = 2
_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
"""The CUlaunchAttribute that allows programmatic stream serialization."""
# After a CUlaunchConfig (grid, block, shared bytes, stream, attributes) and their own size.
_ARGUMENTS_AT = struct.calcsize("7IPPI0PN")
_MOST_ARGUMENT_BYTES = 32764


class _LaunchBuffer(threading.local):
    """A launch's configuration, its arguments' size, and its arguments: filled by one `pack`."""

    def __init__(self) -> None:
        memory = (ctypes.c_uint64 * ((_ARGUMENTS_AT + _MOST_ARGUMENT_BYTES) // 8 + 1))()
        start = ctypes.addressof(memory)
        self.parts = memory, (Handle * 5)(1, start + _ARGUMENTS_AT, 2, start + _ARGUMENTS_AT - 8, 0)


_buffer = _LaunchBuffer()
_forked: list[bool] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forked.append(True) if driver.is_forked() else None)


class _Program(Program):
    def __init__(self, device: "CudaDevice", stored: bytes, entry: str) -> None:
        # Modules stay loaded: a user's captured graph may outlive every reference of ours.
        self.device, self.starts_early, cubin = device, stored[0], stored[1:]
        with device.current():
            module = Handle(driver.fetch("cuModuleLoadData", cubin))
            self.function = Handle(driver.fetch("cuModuleGetFunction", module, entry.encode()))

    def usage(self, threads: int) -> tuple[int, int, float]:
        """Registers a thread, bytes spilled, and the share of a core's threads kept in flight."""
        ask = functools.partial(driver.fetch, kind=ctypes.c_int)
        with self.device.current():
            registers, spilled = (
                ask("cuFuncGetAttribute", each, self.function)
                for each in (_REGISTERS, _LOCAL_BYTES)
            )
            groups = ask(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor", self.function, threads, Handle(0)
            )
        return registers, spilled, groups * threads / self.device.attribute(_CORE_THREADS)

    def bind(self, dispatch: Dispatch) -> Launch:
        starts = (range(0, n, most) for n, most in zip(dispatch.groups, _MOST_GROUPS, strict=True))
        pieces = [self._bind_piece(dispatch, first) for first in itertools.product(*starts)]

        def in_pieces(stream: Stream, values: Sequence[Any]) -> None:
            for piece in pieces:
                piece(stream, values)

        return pieces[0] if len(pieces) == 1 else in_pieces

    def _bind_piece(self, dispatch: Dispatch, first: tuple[int, ...]) -> Launch:
        rooms = (round_up(size, 16) for size in dispatch.scratch_bytes)
        *offsets, shared = itertools.accumulate(rooms, initial=0)
        arguments = packing(dispatch.parameters)[0] + "i" * len(offsets)
        fixed = (*dispatch.fixed, *first, *offsets)
        grid = (
            min(n - at, most)
            for n, at, most in zip(dispatch.groups, first, _MOST_GROUPS, strict=True)
        )
        # What does not change is packed now, since each item costs time at every launch.
        leading = packing(
            dispatch.parameters[: len(dispatch.parameters) + len(offsets) - len(fixed)]
        )[0]
        trailing = arguments[len(leading) :]
        whole = struct.pack(f"{struct.calcsize(leading)}x{trailing}", *fixed)
        before = struct.pack("7I", *grid, dispatch.threads, 1, 1, shared)
        attributes = ctypes.addressof(_EARLY_START), self.starts_early
        between = struct.pack("PI0PN", *attributes, len(whole))
        after = whole[struct.calcsize(leading) :]
        pack = struct.Struct(f"{len(before)}sP{len(between)}s{leading}{len(after)}s").pack_into
        function, launch_kernel = self.function, driver.library().cuLaunchKernelEx

        def launch(stream: Stream, values: Sequence[Any]) -> None:
            memory, extra = _buffer.parts
            pack(memory, 0, before, stream, between, *values, after)
            # Our context is nearly always current already, so that is tried rather than checked.
            if _forked or launch_kernel(memory, function, None, extra):
                with self.device.current():
                    driver.call("cuLaunchKernelEx", memory, function, None, extra)

        return launch


def compiled(key: str, architecture: str, generate: Generate) -> bytes:
    """A byte that says whether it starts early, and then the cubin."""

    def compile_it() -> bytes:
        source = generate()
        return bytes([source.starts_early]) + nvrtc.compile_cubin(source.text, architecture)

    return cache.fetch(f"{nvrtc.version()} {architecture}\n{key}", compile_it)


class CudaDevice(Device):
    language = "cuda"

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self._handle = driver.fetch("cuDeviceGet", index, kind=ctypes.c_int)
        model = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", model, len(model), self._handle)
        self.model = model.value.decode()
        cores, major, minor = map(self.attribute, (_CORES, _MAJOR, _MINOR))
        self.pool = Pool(self._handle, index, self.current)
        self._constants: dict[bytes, Memory] = {}
        self.architecture = f"sm_{major}{minor}"
        self.limits = dataclasses.replace(
            LIMITS, cores=cores, has_paired_extremes=major == 9, has_early_starts=major >= 9
        )

    def attribute(self, which: int) -> int:
        return driver.fetch("cuDeviceGetAttribute", which, self._handle, kind=ctypes.c_int)

    @functools.cached_property
    def _context(self) -> Handle:
        return Handle(driver.fetch("cuDevicePrimaryCtxRetain", self._handle))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Enters our context. What is done there does not disturb another stream's capture."""
        before, mode = driver.fetch("cuCtxGetCurrent"), ctypes.c_int(_RELAXED_CAPTURE)
        if is_other := before != self._context.value:
            driver.call("cuCtxSetCurrent", self._context)
        driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            if before and is_other:  # a thread that had none keeps ours, as with CUDA's runtime
                driver.call("cuCtxSetCurrent", Handle(before))

    def load(self, key: str, entry: str, generate: Generate) -> Program:
        return _Program(self, compiled(key, self.architecture, generate), entry)

    def allocate(self, size: int, stream: Stream = 0) -> Memory:
        return self.pool.allocate(size, stream)

    def zeros(self, size: int) -> Memory:
        memory = self.allocate(size)
        with self.current():
            driver.call("cuMemsetD8Async", Handle(memory.address), 0, Handle(size), None)
        self.wait()
        return memory

    @functools.cached_property
    def _side_stream(self) -> Stream:
        """It waits for no other, so it can be used while any is being captured."""
        with self.current():
            return driver.fetch("cuStreamCreate", _NON_BLOCKING)

    def constant(self, source: HostArray) -> Memory:
        # Never freed: a user's captured graph may outlive every reference of ours.
        key = hashlib.sha256(source.data).digest()
        if key not in self._constants:
            self._constants.setdefault(key, self.copy_of(source, self._side_stream))
        return self._constants[key]

    def is_capturing(self, stream: Stream) -> bool:
        if not stream:  # the default stream cannot be, and asking may fail
            return False
        with self.current():
            return driver.is_capturing(stream)

    def hold_until_idle(self, memory: Memory) -> None:
        self.pool.outside_captures(functools.partial(super().hold_until_idle, memory))

    def write(self, address: int, source: HostArray, stream: Stream = 0) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", address, source.ctypes.data, source.nbytes, stream)

    def read(self, address: int, target: HostArray, stream: Stream = 0) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", target.ctypes.data, address, target.nbytes, stream)

    def _copy(self, name: str, target: int, source: int, size: int, stream: Stream) -> None:
        if size:
            with self.current():
                driver.call(name, Handle(target), Handle(source), Handle(size), Handle(stream))
            self.wait(stream)

    def order(self, first: Stream, then: Stream) -> None:
        if first == then:
            return
        with self.current():
            event = Handle(driver.fetch("cuEventCreate", _NO_TIMING))
            driver.call("cuEventRecord", event, Handle(first))
            driver.call("cuStreamWaitEvent", Handle(then), event, 0)
            driver.call("cuEventDestroy_v2", event)

    def seconds_taken(self, queue: Callable[[], None], launches: int) -> float:
        """The device time of what `queue` puts on the default stream."""
        filler = self.allocate(_FILLER_BYTES)
        with self.current():
            start, end = (Handle(driver.fetch("cuEventCreate", 0)) for _ in range(2))
            try:
                # Idle work for the device meanwhile, so that it never waits for the host.
                for _ in range(2 * launches + 4):
                    driver.call(
                        "cuMemsetD8Async", Handle(filler.address), 0, Handle(_FILLER_BYTES), None
                    )
                driver.call("cuEventRecord", start, None)
                queue()
                driver.call("cuEventRecord", end, None)
                driver.call("cuEventSynchronize", end)
                return driver.fetch("cuEventElapsedTime", start, end, kind=ctypes.c_float) / 1e3
            finally:
                for event in (start, end):
                    driver.call("cuEventDestroy_v2", event)

    def wait(self, stream: Stream = 0) -> None:
        with self.current():
            driver.call("cuStreamSynchronize", Handle(stream))


@functools.cache
def cuda_devices() -> tuple[CudaDevice, ...]:
    """Raises `DeviceError`, naming what to install, if CUDA cannot be used."""
    driver.start()
    if (found := driver.fetch("cuDriverGetVersion", kind=ctypes.c_int)) < 13000:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {found // 1000}; install version 580 or later"
        )
    nvrtc.version()
    return tuple(map(CudaDevice, range(driver.fetch("cuDeviceGetCount", kind=ctypes.c_int))))
