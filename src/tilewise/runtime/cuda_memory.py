"""Memory on a CUDA device: the driver's pool, and before it the blocks that were just dropped."""

import contextlib
import ctypes
import functools
import sys
from collections import deque
from collections.abc import Callable

from tilewise.errors import DeviceError, OutOfMemoryError
from tilewise.ir.counts import round_up
from tilewise.runtime import cuda_driver as driver
from tilewise.runtime.cuda_driver import Handle
from tilewise.runtime.device import Memory, Stream

_RELEASE_THRESHOLD = 4  # CUmemPool_attribute
_KEPT_IN_POOL = 1 << 30
_SPARE_BYTES, _MOST_SPARES = 256 << 20, 32


class _Allocation:
    shared = False
    """Whether another library has seen it, and may be using it on a stream of its own."""

    def __init__(self, pool: "Pool", size: int, address: int, stream: Stream) -> None:
        self.pool, self.size, self.address, self.stream = pool, size, address, stream

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.pool.release(self)


class Pool:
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
        self._put_off: deque[Callable[[], None]] = deque()

    @functools.cached_property
    def _pool(self) -> Handle:
        properties = (ctypes.c_int * 22)(1, 0, 1, self._device)  # pinned, on this device
        pool = Handle(driver.fetch("cuMemPoolCreate", properties))
        kept = ctypes.c_uint64(_KEPT_IN_POOL)
        driver.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(kept))
        return pool

    def allocate(self, size: int, stream: Stream) -> Memory:
        size = max(round_up(size, 16), 16)
        address = (0 if stream else self.spare.pop(size, 0)) or self._from_driver(size, stream)
        return Memory(address, _Allocation(self, size, address, stream))

    def _from_driver(self, size: int, stream: Stream) -> int:
        if self._put_off:
            self.outside_captures()
        while size <= self._total_bytes:  # `ctypes` would wrap a size that is past 64 bits
            with self._current(), contextlib.suppress(OutOfMemoryError):
                return driver.fetch(
                    "cuMemAllocFromPoolAsync", Handle(size), self._pool, Handle(stream)
                )
            if not self._drop_spare():
                break
        raise OutOfMemoryError(f"cuda:{self._index} has no room for {size:,} more bytes")

    def release(self, block: _Allocation) -> None:
        # A loop of calls takes back what it has just dropped, with no call to the driver.
        spare, address = self.spare, block.address
        reusable = not block.shared and block.stream == 0 and block.size <= _SPARE_BYTES
        if not (reusable and spare.setdefault(block.size, address) == address):
            self.outside_captures(functools.partial(_free, address, block.stream, block.shared))
        while len(spare) > _MOST_SPARES or sum(spare) > _SPARE_BYTES:
            self._drop_spare()

    def _drop_spare(self) -> bool:
        """Frees the oldest, if there is one."""
        for size in [*self.spare][:1]:
            if address := self.spare.pop(size, 0):  # another thread may have taken it
                self.outside_captures(functools.partial(_free, address, 0, False))
            return True
        return False

    def outside_captures(self, *actions: Callable[[], None]) -> None:
        """Runs them now, unless that would spoil a graph that this thread is capturing.

        An array may be dropped at any moment, by the garbage collector if not by the user.
        """
        self._put_off.extend(actions)
        with contextlib.suppress(DeviceError, IndexError), self._current():
            if not any(map(driver.is_capturing, filter(None, _current_streams(self._index)))):
                while self._put_off:
                    self._put_off.popleft()()


def _free(address: int, stream: Stream, is_shared: bool) -> None:
    if is_shared:
        driver.call("cuCtxSynchronize")
    driver.call("cuMemFreeAsync", Handle(address), Handle(stream))


def _current_streams(index: int) -> list[Stream]:
    """Of the libraries that are in use and can capture."""
    streams = []
    with contextlib.suppress(KeyError, AttributeError):  # not imported, or half imported
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            streams.append(cuda.current_stream(index).cuda_stream)
    with contextlib.suppress(KeyError, AttributeError):
        streams.append(sys.modules["cupy"].cuda.get_current_stream(index).ptr)
    return streams
