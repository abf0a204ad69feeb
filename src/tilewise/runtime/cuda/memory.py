"""Memory on a CUDA device: the driver's pool, and before it the blocks that were just dropped.

An array may be dropped on any thread at any moment, even while a graph is being captured, which
freeing memory would spoil. So finalisers only queue, and the next call on that GPU frees.
"""

import contextlib
import ctypes
import functools
import sys
from collections import deque
from collections.abc import Callable

from tilewise.errors import OutOfMemoryError
from tilewise.ir.int_math import round_up
from tilewise.runtime.cuda import driver
from tilewise.runtime.cuda.driver import Handle
from tilewise.runtime.device import Memory, Stream

_HAS_POOLS = 115  # CUdevice_attribute
_RELEASE_THRESHOLD = 4  # CUmemPool_attribute
_KEPT_IN_POOL = 1 << 30
_SPARE_BYTES, _MOST_SPARES = 256 << 20, 32


class _Allocation:
    shared = False
    """Whether another library has seen the block, and may be using it on a stream of its own."""

    def __init__(self, pool: "MemoryPool", size: int, address: int, stream: Stream) -> None:
        self.pool, self.size, self.address, self.stream = pool, size, address, stream

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.pool.release(self)


class MemoryPool:
    def __init__(
        self,
        handle: int,
        index: int,
        current: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`current` enters the context of the device, which has that handle and that number."""
        self._device, self._index, self._current = handle, index, current
        self._total_bytes = driver.fetch("cuDeviceTotalMem_v2", handle)
        self.spare: dict[int, int] = {}
        """By size, the addresses of blocks that the default stream has dropped."""
        self.dropped: deque[tuple[Callable[[], object], bool]] = deque()
        """What frees each thing, and whether all of the GPU's work must end before that."""
        self._has_pools = driver.fetch(
            "cuDeviceGetAttribute", _HAS_POOLS, handle, kind=ctypes.c_int
        )

    @functools.cached_property
    def _pool(self) -> Handle:
        properties = (ctypes.c_int * 22)(1, 0, 1, self._device)  # pinned, on this device
        pool = Handle(driver.fetch("cuMemPoolCreate", properties))
        kept = ctypes.c_uint64(_KEPT_IN_POOL)
        driver.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(kept))
        return pool

    def allocate(self, size: int, stream: Stream) -> Memory:
        size = max(round_up(size, 16), 16)
        if self.dropped:
            self.collect(stream)
        address = (0 if stream else self.spare.pop(size, 0)) or self._from_driver(size, stream)
        return Memory(address, _Allocation(self, size, address, stream))

    def _from_driver(self, size: int, stream: Stream) -> int:
        while size <= self._total_bytes:  # `ctypes` would wrap a size that is past 64 bits
            with self._current(), contextlib.suppress(OutOfMemoryError):
                driver.refuse_capture(stream, "making a tw.Array")
                if not self._has_pools:
                    return driver.fetch("cuMemAlloc_v2", Handle(size))
                return driver.fetch(
                    "cuMemAllocFromPoolAsync", Handle(size), self._pool, Handle(stream)
                )
            if not self._drop_spare():
                break
            self.collect(stream)
        raise OutOfMemoryError(f"cuda:{self._index} has no room for {size:,} more bytes")

    def release(self, block: _Allocation) -> None:
        # A loop of calls takes back what it has just dropped, with no call to the driver.
        spare, address = self.spare, block.address
        reusable = not block.shared and block.stream == 0 and block.size <= _SPARE_BYTES
        if not (reusable and spare.setdefault(block.size, address) == address):
            self._drop(address, block.stream, block.shared)
        while len(spare) > _MOST_SPARES or sum(spare) > _SPARE_BYTES:
            self._drop_spare()

    def _drop_spare(self) -> bool:
        """Frees the oldest spare block. Returns whether there was one."""
        for size in [*self.spare][:1]:
            if address := self.spare.pop(size, 0):  # another thread may have taken it
                self._drop(address, 0, is_shared=False)
            return True
        return False

    def _drop(self, address: int, stream: Stream, is_shared: bool) -> None:
        if not self._has_pools:
            self.later(functools.partial(driver.call, "cuMemFree_v2", Handle(address)))
            return
        free = functools.partial(driver.call, "cuMemFreeAsync", Handle(address), None)
        # The stream of a block may be gone by the time that it is freed.
        self.later(free, when_idle=is_shared or stream != 0)

    def later(self, free: Callable[[], object], when_idle: bool = True) -> None:
        """Queues `free`, by default for when the GPU has done all the work that it has now."""
        self.dropped.append((free, when_idle))

    def collect(self, stream: Stream = 0) -> None:
        """Frees what was dropped, unless `stream` or a library's current one is being captured."""
        with self._current():
            if any(map(driver.is_capturing, {0, stream, *_current_streams(self._index)})):
                return
            taken = []
            with contextlib.suppress(IndexError):
                while True:
                    taken.append(self.dropped.popleft())
            if any(when_idle for _, when_idle in taken):
                driver.call("cuCtxSynchronize")
            for free, _ in taken:
                free()


def _current_streams(index: int) -> list[Stream]:
    """The current streams of the libraries that are in use and can capture."""
    streams = []
    with contextlib.suppress(KeyError, AttributeError):  # not imported, or half imported
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            streams.append(cuda.current_stream(index).cuda_stream)
    with contextlib.suppress(KeyError, AttributeError):
        streams.append(sys.modules["cupy"].cuda.get_current_stream(index).ptr)
    return streams
