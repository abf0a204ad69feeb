"""A CUDA GPU as a device. It works in the primary context, as PyTorch, CuPy and JAX do."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import itertools
import os
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tilewise.errors import ArgumentError, DeviceError
from tilewise.ir.int_math import round_up
from tilewise.runtime import cache
from tilewise.runtime.cuda import driver, graphs, nvrtc
from tilewise.runtime.cuda.driver import Handle
from tilewise.runtime.cuda.graphs import Configuration
from tilewise.runtime.cuda.memory import MemoryPool
from tilewise.runtime.device import (
    Batch,
    Device,
    Dispatch,
    Generate,
    HostArray,
    Launch,
    Loadable,
    Memory,
    Program,
    RunAll,
    Stream,
)
from tilewise.targets.abi import prepacked
from tilewise.targets.limits import H100

_LARGE_PARAMETERS = 12010
"""The first driver version that takes more than 4 KiB of parameters."""
_MOST_GROUPS = ((1 << 31) - 1, 65535, 65535)
_CORES, _CORE_THREADS, _MAJOR, _MINOR = 16, 39, 75, 76  # CUdevice_attribute
_LOCAL_BYTES, _REGISTERS = 3, 4  # CUfunction_attribute
_DEVICE_ORDINAL = 9  # CUpointer_attribute
_FILLER_BYTES = 96 << 20
_NO_TIMING = 2
_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
"""The CUlaunchAttribute that allows programmatic stream serialization."""
# After a CUlaunchConfig (grid, block, shared bytes, stream, attributes) and their own size.
_ARGUMENTS_AT = struct.calcsize("7IPPI0PN")
_MOST_ARGUMENT_BYTES = 32764
_Context = Handle * 1
Result = TypeVar("Result")


class _LaunchBuffer(threading.local):
    """A launch's configuration, its arguments' size, and its arguments: filled by one `pack`."""

    def __init__(self) -> None:
        memory = (ctypes.c_uint64 * ((_ARGUMENTS_AT + _MOST_ARGUMENT_BYTES) // 8 + 1))()
        self.parts = memory, driver.extra_for(ctypes.addressof(memory) + _ARGUMENTS_AT)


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

    def configurations(self, dispatch: Dispatch) -> list[Configuration]:
        """One for each part of the grid that the GPU can take at once."""
        sizes = (round_up(size, 16) for size in dispatch.scratch_bytes)
        *offsets, shared = itertools.accumulate(sizes, initial=0)
        threads, codes = (dispatch.threads, 1, 1), "i" * len(offsets)
        return [
            Configuration(
                self.function,
                (*grid, *threads, shared),
                bool(self.starts_early),
                *prepacked(dispatch.parameters, (*dispatch.fixed, *first), codes, offsets),
            )
            for first, grid in dispatch.subgrids(_MOST_GROUPS)
        ]

    def bind(self, dispatch: Dispatch) -> Launch:
        launches = [*map(self._launcher, self.configurations(dispatch))]

        def launch_all(stream: Stream, values: Sequence[Any]) -> None:
            for launch in launches:
                launch(stream, values)

        return launches[0] if len(launches) == 1 else launch_all

    def _launcher(self, configuration: Configuration) -> Launch:
        function, sizes, starts_early, leading, after = configuration
        before, attribute = struct.pack("7I", *sizes), ctypes.addressof(_EARLY_START)
        between = struct.pack("PI0PN", attribute, starts_early, configuration.argument_bytes)
        pack = struct.Struct(f"{len(before)}sP{len(between)}s{leading}{len(after)}s").pack_into
        launch_kernel = driver.library().cuLaunchKernelEx
        device, dropped = self.device, self.device.pool.dropped

        def launch(stream: Stream, values: Sequence[Any]) -> None:
            if dropped:
                device.pool.collect(stream)
            memory, extra = _buffer.parts
            pack(memory, 0, before, stream, between, *values, after)
            # Our context is nearly always current already, so that is tried rather than checked.
            if _forked or launch_kernel(memory, function, None, extra):
                device.call("cuLaunchKernelEx", memory, function, None, extra)

        return launch


def compiled(
    kernels: Mapping[str, Generate], architecture: str, release: int, threads: int = 1
) -> list[bytes]:
    """For each key, a byte that says whether its kernel starts early, and then the machine code."""

    def prepare(generate: Generate) -> Callable[[], bytes]:
        source = generate()
        header = bytes([source.starts_early])
        return lambda: header + nvrtc.compile_cubin(source.text, architecture, release)

    target = f"{nvrtc.choose(architecture, release).version} {architecture}"
    makers = {f"{target}\n{key}": functools.partial(prepare, each) for key, each in kernels.items()}
    return cache.fetch_all(makers, threads)


class CudaDevice(Device):
    language = "cuda"

    def __init__(self, index: int, version: int) -> None:
        """`version` is the driver's, as `driver.start` returns it."""
        self.index, self.name, self.release = index, f"cuda:{index}", version // 1000
        self._handle = driver.fetch("cuDeviceGet", index, kind=ctypes.c_int)
        model = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", model, len(model), self._handle)
        self.model = model.value.decode()
        cores, major, minor = map(self.attribute, (_CORES, _MAJOR, _MINOR))
        self.pool = MemoryPool(self._handle, index, self.current)
        self._constants: dict[bytes, Memory] = {}
        self._has_graphs = version >= graphs.OLDEST_DRIVER
        self.unshared_bytes = graphs.UNSHARED_BYTES * self._has_graphs
        self.architecture = f"sm_{major}{minor}"
        self.limits = dataclasses.replace(
            H100,
            cores=cores,
            has_paired_extremes=major == 9,
            has_early_starts=major >= 9,
            parameter_bytes=H100.parameter_bytes if version >= _LARGE_PARAMETERS else 4096,
        )
        try:
            nvrtc.choose(self.architecture, self.release)
        except DeviceError as error:
            self.defect = str(error)

    def attribute(self, which: int) -> int:
        return driver.fetch("cuDeviceGetAttribute", which, self._handle, kind=ctypes.c_int)

    @functools.cached_property
    def _context(self) -> Handle:
        return Handle(driver.fetch("cuDevicePrimaryCtxRetain", self._handle))

    def _enter(self) -> Handle | None:
        """Makes our context current. Returns the context to restore, if any."""
        current = _Context()  # not through `driver.fetch`, as every replay of a graph comes here
        if _forked or driver.library().cuCtxGetCurrent(current):
            driver.call("cuCtxGetCurrent", current)
        if (before := current[0]) == self._context.value:
            return None
        driver.call("cuCtxSetCurrent", self._context)
        # CUDA's runtime takes a thread with no context to be on the first GPU, so that may stay.
        return Handle(before) if before or self.index else None

    def call(self, name: str, *args: Any) -> None:
        """Calls the driver in our context."""
        self.within(driver.call, name, *args)

    def within(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls a function in our context."""
        before = self._enter()
        try:
            return function(*args)
        finally:
            if before is not None:
                driver.call("cuCtxSetCurrent", before)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Enters our context. What is done there does not disturb another stream's capture."""
        before, mode = self._enter(), ctypes.c_int(_RELAXED_CAPTURE)
        driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            if before is not None:
                driver.call("cuCtxSetCurrent", before)

    def load_all(self, kernels: Sequence[Loadable], threads: int) -> list[Program]:
        by_key = {each.key: each.generate for each in kernels}
        stored = compiled(by_key, self.architecture, self.release, threads)
        return [_Program(self, code, k.entry) for code, k in zip(stored, kernels, strict=True)]

    def joined(self, batch: Batch) -> RunAll | None:
        pays = graphs.FEWEST_LAUNCHES <= batch.length <= graphs.MOST_LAUNCHES
        return graphs.Replay(self, batch) if pays and self._has_graphs else None

    def allocate(self, size: int, stream: Stream = 0) -> Memory:
        return self.pool.allocate(size, stream)

    def zeros(self, size: int) -> Memory:
        memory = self.allocate(size)
        self._do_now(0, "making a tw.Array", "cuMemsetD8Async", memory.address, 0, size)
        return memory

    @functools.cached_property
    def _side_stream(self) -> Stream:
        """A stream that waits for no other, so it can be used while any is being captured."""
        with self.current():
            return driver.fetch("cuStreamCreate", _NON_BLOCKING)

    def constant(self, source: HostArray) -> Memory:
        # Never freed: a user's captured graph may outlive every reference of ours.
        key = hashlib.sha256(source.data).digest()
        if key not in self._constants:
            self._constants.setdefault(key, self.copy_of(source, self._side_stream))
        return self._constants[key]

    def is_capturing(self, stream: Stream) -> bool:
        if not stream:  # the default stream cannot be
            return False
        with self.current():
            return driver.is_capturing(stream)

    def hold_until_idle(self, memory: Memory) -> None:
        """Keeps imported memory alive until the default stream is done with it."""

        def let_go(memory: Memory) -> None:
            self.wait()

        self.pool.later(functools.partial(let_go, memory), when_idle=False)

    def collect(self) -> None:
        if self.pool.dropped:
            self.pool.collect()

    def write(self, address: int, source: HostArray, stream: Stream = 0) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", address, source.ctypes.data, source.nbytes, stream)

    def read(self, address: int, target: HostArray, stream: Stream = 0) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", target.ctypes.data, address, target.nbytes, stream)

    def duplicate(self, address: int, size: int) -> Memory:
        """Copies `size` bytes of this GPU's memory into a new allocation."""
        memory = self.allocate(size)
        self._copy("cuMemcpyDtoDAsync_v2", memory.address, address, size, 0)
        return memory

    def _copy(self, name: str, target: int, source: int, size: int, stream: Stream) -> None:
        if size:
            self._do_now(stream, "copying an array", name, target, source, size)

    def _do_now(self, stream: Stream, doing: str, name: str, *args: int) -> None:
        with self.current():
            driver.refuse_capture(stream, doing)
            driver.call(name, *map(Handle, args), Handle(stream))
            driver.call("cuStreamSynchronize", Handle(stream))

    def order(self, first: Stream, then: Stream) -> bool:
        if first == then:
            return False
        with self.current():
            if then and driver.is_capturing(then) and not (first and driver.is_capturing(first)):
                # A graph cannot wait for work outside it, so that is finished now; but a stream
                # that keeps in step with the default one waits for it at each replay.
                if not driver.is_capturing(first):
                    driver.call("cuStreamSynchronize", Handle(first))
                return False
            if not then and driver.is_capturing(first):
                raise DeviceError(
                    "this array's stream is being captured in a CUDA graph, which work on the "
                    "default stream cannot join; pass only arrays of the library that captures"
                )
            event = Handle(driver.fetch("cuEventCreate", _NO_TIMING))
            driver.call("cuEventRecord", event, Handle(first))
            driver.call("cuStreamWaitEvent", Handle(then), event, 0)
            driver.call("cuEventDestroy_v2", event)
        return True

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
            driver.refuse_capture(stream, "waiting for the GPU")
            driver.call("cuStreamSynchronize", Handle(stream))


@functools.cache
def cuda_devices() -> tuple[CudaDevice, ...]:
    """Raises `DeviceError`, naming what to install, if there is no usable driver."""
    version = driver.start()
    count = driver.fetch("cuDeviceGetCount", kind=ctypes.c_int)
    return tuple(CudaDevice(index, version) for index in range(count))


def gpu_holding(address: int) -> int:
    """The number of the GPU whose memory that is."""
    driver.start()
    try:
        return driver.fetch(
            "cuPointerGetAttribute", _DEVICE_ORDINAL, Handle(address), kind=ctypes.c_int
        )
    except DeviceError as error:
        raise ArgumentError(f"this array is not in a GPU's memory ({error})") from None
