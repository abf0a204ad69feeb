"""Arrays and working memory on the host."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import OutOfMemoryError
from tilewise.ir.limits import CACHE_LINE
from tilewise.runtime.device import HostArray, Memory

_pointer_at, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def address_of(array: HostArray) -> int:
    """As `PyArray_DATA` reads it. `array.ctypes.data` takes a seventh of a small call's time."""
    return _pointer_at(id(array) + _OBJECT_HEADER).value


def host_empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], make: Callable[..., HostArray] = np.empty
) -> HostArray:
    try:
        return make(shape, dtype)
    except (MemoryError, ValueError) as error:  # the second for a size that overflows
        raise OutOfMemoryError(str(error)) from None


def aligned(size: int, make: Callable[..., HostArray] = np.empty) -> Memory:
    """So that no vector straddles two cache lines."""
    array = host_empty((size + CACHE_LINE,), np.dtype(np.uint8), make)
    return Memory(-(-array.ctypes.data // CACHE_LINE) * CACHE_LINE, array)


class Scratch:
    """Line buffers, kept from one launch to the next."""

    MOST_KEPT = 1 << 26

    def __init__(self) -> None:
        self._size, self._memory = -1, Memory(0, None)

    @staticmethod
    def padded(size: int) -> int:
        """The room for one thread's, such that prefetching does not reach into the next one's."""
        return (size // CACHE_LINE + 4) * CACHE_LINE

    def address(self, size: int) -> int:
        if size > self._size:
            # Zeroed, because stray subnormals in a margin would slow the arithmetic.
            self._size, self._memory = size, aligned(size, np.zeros)
        address: int = self._memory.address
        return address

    def trim(self) -> None:
        if self._size > self.MOST_KEPT:
            self._size, self._memory = -1, Memory(0, None)


class _Lease:
    """Gives its block back when it is dropped."""

    def __init__(self, block: Memory, size: int) -> None:
        self.block, self.size, self._spare = block, size, _spare

    def __del__(self) -> None:
        if self.size <= Scratch.MOST_KEPT:
            self._spare.append((self.block, self.size))


_spare: deque[tuple[Memory, int]] = deque(maxlen=1)


def lease(size: int) -> tuple[object, int]:
    """An owner and an address. The last block is kept: new pages cost more than filling them."""
    block, room = Memory(0, None), -1
    with contextlib.suppress(IndexError):
        block, room = _spare.pop()
    held = _Lease(block, room) if room >= size else _Lease(aligned(size), size)
    return held, held.block.address
