"""`tw.Array`: an array that stays on its device between calls."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise import bfloat16
from tilewise.dtypes import BF16, DType, as_dtype
from tilewise.errors import ArgumentError, error_like
from tilewise.runtime import dlpack
from tilewise.runtime.cpu.device import CPU, CpuDevice
from tilewise.runtime.cpu.memory import contiguous, host_empty
from tilewise.runtime.cuda.device import CudaDevice
from tilewise.runtime.device import Device, HostArray, Memory, Stream
from tilewise.runtime.devices import find_device


def c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """The lowest offset of any element, and one past the highest."""
    if 0 in shape:
        return 0, 0
    steps = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + 1


def viewer(axes: Sequence[tuple[int, int]], dtype: DType) -> Callable[[int], HostArray]:
    """Returns a function that views a host address as an array with these extents and strides."""
    shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
    start, stop = (each * dtype.size for each in reach(shape, strides))
    memory: Any = ctypes.c_char * (stop - start)
    kind, steps = dtype.numpy, [stride * dtype.size for stride in strides]
    return lambda at: np.ndarray(shape, kind, memory.from_address(at + start), -start, steps)


class Array:
    """Make one with `tw.asarray`; read it with `np.asarray`, or hand it on through DLPack."""

    __slots__ = (
        "__weakref__",
        "device",
        "element",
        "key",
        "memory",
        "shape",
        "strides",
        "writable",
    )

    def __init__(
        self,
        device: Device,
        memory: Memory,
        shape: tuple[int, ...],
        element: DType,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.device, self.memory, self.shape, self.element = device, memory, shape, element
        self.strides = strides or c_strides(shape)
        """The strides in elements."""
        self.writable = True
        self.key = ""
        """The device, shape, strides and type as one string, once a call has needed that."""

    @classmethod
    def empty(
        cls,
        device: Device,
        shape: tuple[int, ...],
        element: DType,
        stream: Stream = 0,
        strides: tuple[int, ...] | None = None,
    ) -> "Array":
        """Allocates an uninitialised array. `strides` must not be negative."""
        length = reach(shape, strides)[1] if strides else math.prod(shape)
        return cls(device, device.allocate(length * element.size, stream), shape, element, strides)

    @classmethod
    def from_host(cls, device: Device, source: HostArray, stream: Stream = 0) -> "Array":
        element = as_dtype(source.dtype)
        memory = device.copy_of(contiguous(source, element.host), stream)
        return cls(device, memory, source.shape, element)

    @property
    def dtype(self) -> np.dtype[Any]:
        host = self.element.host
        return self.element.numpy if host is bfloat16.OPAQUE else host

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.element.size

    def __repr__(self) -> str:
        return f"tw.Array(shape={self.shape}, dtype={self.element}, device={self.device.name!r})"

    def __reduce__(self) -> Any:
        """A copy or a pickle has the contents, never the address."""
        return _restored, (self.to_host(), self.device.name)

    def to_host(self, stream: Stream = 0) -> HostArray:
        """Copies the array into a new NumPy array."""
        size = self.element.size
        start, stop = reach(self.shape, self.strides)
        spanned = host_empty((stop - start,), self.element.host)
        address = self.memory.address + start * size if start else self.memory.address
        self.device.read(address, spanned, stream)
        if self.strides == c_strides(self.shape) or not spanned.size:
            return spanned.reshape(self.shape)
        strides = [each * size for each in self.strides]
        return np.ndarray(self.shape, spanned.dtype, spanned, -start * size, strides).copy()

    def cropped(self, shape: Sequence[int]) -> "Array":
        """A view of the first elements along each axis, at most `shape` in size."""
        if len(shape) != self.ndim or min(shape, default=0) < 0:
            raise ArgumentError(f"an array of shape {self.shape} cannot be cropped to {shape}")
        sizes = tuple(map(min, shape, self.shape))
        view = Array(self.device, self.memory, sizes, self.element, self.strides)
        view.writable = self.writable
        return view

    def item(self) -> Any:
        """Its one value, such as a reduction's, as a Python number. It waits for the device."""
        if self.size != 1:
            raise ArgumentError(f"an array of shape {self.shape} is not one number")
        return bfloat16.as_numbers(self.to_host()).item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def on_host(self, stream: Stream = 0) -> HostArray:
        """A NumPy array of the contents, which shares the memory if that is the host's."""
        is_here = isinstance(self.device, CpuDevice)
        return dlpack.view(self._contents, self) if is_here else self.to_host(stream)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        is_here = isinstance(self.device, CpuDevice)
        if copy is False and not is_here:
            raise ArgumentError(f"an array on {self.device} cannot be read without a copy")
        contents = self.on_host() if dtype is None else bfloat16.as_numbers(self.on_host())
        bfloat16.require_in_numpy(contents.dtype)
        return np.array(contents, dtype, copy=copy if is_here else None)

    @property
    def _contents(self) -> dlpack.Contents:
        address = self.memory.address
        return dlpack.Contents(address, self.shape, self.strides, self.element, self.writable)

    def __dlpack_device__(self) -> tuple[int, int]:
        if isinstance(self.device, CudaDevice):
            return dlpack.CUDA, self.device.index
        if isinstance(self.device, CpuDevice):
            return dlpack.HOST, 0
        raise error_like(BufferError)(
            f"DLPack cannot share an array on {self.device}; use np.asarray"
        )

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        current = self.__dlpack_device__()
        wanted = current if dl_device is None else tuple(dl_device)
        if wanted != current and (wanted != (dlpack.HOST, 0) or copy is False):
            raise error_like(BufferError)(f"an array on {self.device} is shared only there")
        is_copy = bool(copy) or wanted != current
        array = self._copy_on(self.device if wanted == current else CPU) if is_copy else self
        if wanted[0] == dlpack.CUDA:
            if stream not in (None, -1, dlpack.LEGACY_STREAM):
                self.device.order(0, stream)
            array._note_shared()
        return dlpack.capsule(array._contents, array, (wanted[0], wanted[1]), max_version, is_copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not isinstance(self.device, CudaDevice):
            raise AttributeError(f"an array on {self.device} has no __cuda_array_interface__")
        if self.element is BF16:
            raise AttributeError("__cuda_array_interface__ cannot spell bfloat16; use DLPack")
        self.device.wait()  # rather than name our stream, which some consumers ignore
        self._note_shared()
        return dlpack.interface(self._contents._replace(address=self.size and self.memory.address))

    def _note_shared(self) -> None:
        if hasattr(self.memory.owner, "shared"):
            self.memory.owner.shared = True

    def _copy_on(self, device: Device) -> "Array":
        if isinstance(device, CudaDevice) and self.strides == c_strides(self.shape):
            memory = device.duplicate(self.memory.address, self.nbytes)
            return Array(device, memory, self.shape, self.element)
        contents = self.to_host()
        if isinstance(device, CpuDevice):
            return Array(device, Memory(contents.ctypes.data, contents), self.shape, self.element)
        return Array.from_host(device, contents)


def _restored(contents: HostArray, device: str) -> Array:
    return Array.from_host(find_device(device), contents)
