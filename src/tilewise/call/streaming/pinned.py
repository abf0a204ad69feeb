"""Carrying a stream of like arrays to a device and back, through page-locked host memory."""

import ctypes
import functools
import queue
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from tilewise.call import transfers
from tilewise.runtime.array import Array
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cuda import driver
from tilewise.runtime.cuda.device import CudaDevice
from tilewise.runtime.cuda.driver import Handle
from tilewise.runtime.device import Device, HostArray
from tilewise.runtime.devices import find_device


class Ferry:
    """Locking memory is slow, so buffers are reused. Any thread may call either method."""

    def __init__(self, device: Any) -> None:
        self.device = find_device(device)
        self._idle: dict[int, queue.SimpleQueue[HostArray]] = defaultdict(queue.SimpleQueue)

    def send(self, source: HostArray) -> Any:
        """`source` as an array on the device."""
        if self.device is CPU:
            return source
        staged = self._borrow(source.shape, source.dtype)
        np.copyto(staged, source)
        return Array.from_host(self.device, staged)

    def fetch(self, result: Any) -> HostArray:
        """`result` on the host. Its buffer is reused once the last view of it is gone."""
        if not isinstance(result, Array) or not transfers.is_contiguous(transfers.view_of(result)):
            return transfers.to_host(result)
        staged = self._borrow(result.shape, result.dtype)
        result.device.read(result.memory.address, staged)
        return staged

    def _borrow(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        size = int(np.prod(shape)) * dtype.itemsize
        idle = self._idle[size]
        try:
            buffer = idle.get_nowait()
        except queue.Empty:
            buffer = _locked_bytes(self.device, size)
        # Every view of the array that we give out keeps this, rather than that array, alive.
        lease: Any = (ctypes.c_char * size).from_buffer(buffer.data)
        weakref.finalize(lease, idle.put, buffer).atexit = False
        return np.frombuffer(lease, dtype).reshape(shape)


def _locked_bytes(device: Device, size: int) -> HostArray:
    if not isinstance(device, CudaDevice):  # the other back ends stage their own copies
        return np.empty(size, np.uint8)
    with device.current():
        address = driver.fetch("cuMemHostAlloc", Handle(max(size, 1)), 0)
    memory: Any = (ctypes.c_char * size).from_address(address)
    unlock = functools.partial(driver.call, "cuMemFreeHost", Handle(address))
    weakref.finalize(memory, device.pool.later, unlock).atexit = False
    return np.frombuffer(memory, np.uint8)
