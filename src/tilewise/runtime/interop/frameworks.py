"""The array libraries whose arrays kernels read directly, and how to tell an array.

A call is refused where a library is differentiating or tracing. Such a library does not see a
kernel's work, so it would give a wrong gradient or replay garbage.
"""

import abc
import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewise import bfloat16
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import ArgumentError, ArgumentTypeError, DeviceError, OutOfMemoryError
from tilewise.runtime.array import Array, c_strides, reach
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cpu.memory import address_of, host_allocator
from tilewise.runtime.device import Device, Stream
from tilewise.runtime.devices import find_device

Allocator = Callable[[], tuple[Any, Any]]
"""Gives a new array and its address."""
_NO_STORAGE = "this tensor has no storage to read, as when it is on meta or has been freed"
_NO_DERIVATIVE = "tilewise does not differentiate"
LOST_MASK = "a mask would be lost; pass array.filled(value), with NaN for floats"


class View(NamedTuple):
    device: Device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: DType
    skew: int
    """How many bytes past a 16-byte boundary the array starts."""
    writable: bool = True
    has_format: bool = False
    """Whether results keep the array's memory format, as a tensor's do in PyTorch."""

    @property
    def byte_range(self) -> tuple[int, int]:
        """Where the array's memory starts and ends, relative to its address."""
        start, stop = reach(self.shape, self.strides)
        return start * self.dtype.size, stop * self.dtype.size


class Framework(abc.ABC):
    @abc.abstractmethod
    def probe(self, array: Any) -> tuple[Hashable, Any]:
        """Returns, quickly, a key that is equal only for equal views, and the address."""

    @abc.abstractmethod
    def view(self, array: Any) -> View: ...

    @abc.abstractmethod
    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Allocator:
        """Returns an allocator of C-ordered arrays on the device of `like`."""

    def stream_getter(self, device: Device) -> Callable[[], Stream]:
        return int

    def written(self, array: Any) -> None:  # noqa: B027
        """Notes that `array` is being changed in place."""


def _in_elements(array: Any) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


def require_aligned(dtype: DType, *offsets: int) -> None:
    if any(each % dtype.size for each in offsets):
        raise ArgumentError("this array on a GPU is not aligned to its element size")


class _NumPy(Framework):
    def probe(self, array: Any) -> tuple[Hashable, Any]:
        address = address_of(array)
        return (
            array.dtype,
            array.shape,
            array.strides,
            address & 7,
            array.flags.writeable,
        ), address

    def view(self, array: Any) -> View:
        dtype = as_dtype(array.dtype)
        return View(CPU, array.shape, _in_elements(array), dtype, 0, array.flags.writeable)

    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Allocator:
        if like.dtype != bfloat16.OPAQUE:  # which stands in for another library's array
            bfloat16.require_in_numpy(dtype.host)
        return host_allocator(shape, dtype.host)


def _key_of(device: Device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> str:
    """Returns a `tw.Array`'s key as a string, since that caches its hash."""
    return f"{id(device)} {shape} {strides} {dtype}"


class _Tilewise(Framework):
    def probe(self, array: Array) -> tuple[Hashable, Any]:
        address = array.memory.address
        if not array.key:
            array.key = _key_of(array.device, array.shape, array.strides, array.element)
        return (array.key, array.writable, isinstance(address, int) and address & 15), address

    def view(self, array: Array) -> View:
        address = array.memory.address
        skew = address & 15 if isinstance(address, int) else 0
        return View(array.device, array.shape, array.strides, array.element, skew, array.writable)

    def allocator(
        self, like: Array, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] = ()
    ) -> Allocator:
        device, size = like.device, math.prod(shape) * dtype.size
        strides = strides or c_strides(shape)
        key = _key_of(device, shape, strides, dtype)

        def allocate() -> tuple[Any, Any]:
            memory = device.allocate(size)
            array = Array(device, memory, shape, dtype, strides)
            array.key = key
            return array, memory.address

        return allocate

    def written(self, array: Array) -> None:
        owner = array.memory.owner
        if type(owner) in FRAMEWORKS:
            FRAMEWORKS[type(owner)].written(owner)


@functools.cache
def _mps() -> Any:
    return importlib.import_module("tilewise.runtime.apple.mps")


class _PyTorch(Framework):
    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self._forward = torch.autograd.forward_ad
        self._is_tracing = torch._C._is_tracing
        self._is_transforming = torch._C._are_functorch_transforms_active
        self._increment_version = torch.autograd.graph.increment_version
        self._is_in_a_mode = torch.utils._python_dispatch.is_in_torch_dispatch_mode

    def probe(self, array: Any) -> tuple[Hashable, Any]:
        if (
            (array.requires_grad and self.torch.is_grad_enabled())
            or self._forward._current_level >= 0
            or self._is_tracing()
            or self._is_transforming()
            or self._is_in_a_mode()
        ):
            _check_tensor(array)
        try:
            if array.is_cuda:
                device, address = array.get_device(), array.data_ptr()
            elif array.is_mps:
                device, address = "mps", _mps().Address(array)
            else:
                device, address = array.is_cpu and "cpu", array.data_ptr()
            key = array.dtype, array.shape, array.stride(), device, address & 15, array.is_neg()
        except RuntimeError as error:
            raise ArgumentTypeError(f"only dense tensors are supported ({error})") from None
        if address <= 8 * array.storage_offset() and array.numel():  # an offset from null
            raise ArgumentTypeError(_NO_STORAGE)
        return key, address

    def view(self, array: Any) -> View:
        if array.device.type not in ("cpu", "cuda", "mps", "meta") or (
            self.torch.version.hip and array.is_cuda
        ):
            raise DeviceError(f"tensors on {array.device} are not supported; pass tensor.cpu()")
        # `import_array` has probed it, so it has storage and is not being traced.
        skew = (_mps().Address(array) if array.is_mps else array.data_ptr()) & 15
        device = _mps().mps_device() if array.is_mps else find_device(array.device)
        shape, strides, dtype = tuple(array.shape), array.stride(), as_dtype(array.dtype)
        return View(device, shape, strides, dtype, skew, has_format=True)

    def allocator(
        self, like: Any, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] = ()
    ) -> Allocator:
        torch = self.torch
        # Taking the type and device from a tensor is quicker than parsing them.
        pattern = torch.empty(0, dtype=getattr(torch, dtype.name), device=like.device)
        empty = pattern.new_empty_strided if strides else pattern.new_empty
        sizes: Sequence[Any] = (shape, strides) if strides else shape or [()]
        address_of = _mps().Address if like.is_mps else torch.Tensor.data_ptr

        def allocate() -> tuple[Any, Any]:
            try:
                array = empty(*sizes)
            except RuntimeError as error:  # only for CUDA has it a type of its own
                raise OutOfMemoryError(str(error)) from None
            return array, address_of(array)

        return allocate

    def stream_getter(self, device: Device) -> Callable[[], Stream]:
        if device.language != "cuda":
            return int
        index = device.index  # type: ignore[attr-defined]
        # The public call builds a Stream object, which takes as long as the launch.
        raw = getattr(self.torch._C, "_cuda_getCurrentRawStream", None)
        if raw is None:
            return lambda: self.torch.cuda.current_stream(index).cuda_stream
        return functools.partial(raw, index)

    def written(self, array: Any) -> None:
        if not array.is_inference():
            self._increment_version(array)


class _Wrapper(_PyTorch):
    """A subclass of tensor that carries out its own operations. Only it knows what it holds."""

    def probe(self, array: Any) -> tuple[Hashable, Any]:
        _check_tensor(array)
        raise ArgumentTypeError(
            f"a {type(array).__name__} has no storage that tilewise can read; pass a plain tensor"
        )


class _CuPy(Framework):
    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def probe(self, array: Any) -> tuple[Hashable, Any]:
        memory = array.data
        return (
            array.dtype,
            array.shape,
            array.strides,
            memory.device_id,
            memory.ptr & 15,
        ), memory.ptr

    def view(self, array: Any) -> View:
        device, dtype = find_device(f"cuda:{array.data.device_id}"), as_dtype(array.dtype)
        require_aligned(dtype, array.data.ptr, *array.strides)
        return View(device, array.shape, _in_elements(array), dtype, array.data.ptr & 15)

    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Allocator:
        cupy, index, kind = self.cupy, like.data.device_id, dtype.numpy

        def allocate() -> tuple[Any, Any]:
            try:
                if cupy.cuda.runtime.getDevice() == index:
                    array = cupy.ndarray(shape, kind)
                else:
                    with cupy.cuda.Device(index):
                        array = cupy.ndarray(shape, kind)
            except MemoryError as error:
                raise OutOfMemoryError(str(error)) from None
            return array, array.data.ptr

        return allocate

    def stream_getter(self, device: Device) -> Callable[[], Stream]:
        current, index = self.cupy.cuda.get_current_stream, device.index  # type: ignore[attr-defined]
        return lambda: current(index).ptr


NUMPY, TILEWISE = _NumPy(), _Tilewise()
FRAMEWORKS: dict[type, Framework] = {np.ndarray: NUMPY, Array: TILEWISE}
"""The framework for each exact type of array. It grows as other types are met."""


def allocator_of(view: View, like: Any) -> Allocator:
    """Returns an allocator of results, of the same kind as `like` and on its device."""
    framework = FRAMEWORKS[type(like)]
    if view.has_format:
        assert isinstance(framework, _PyTorch | _Tilewise)
        return framework.allocator(like, view.shape, view.dtype, view.strides)
    return framework.allocator(like, view.shape, view.dtype)


def is_instance(thing: Any, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def framework_of(thing: Any) -> Framework | None:
    kind = type(thing)
    if kind not in FRAMEWORKS and (framework_type := _kind_of_framework(thing)):
        same = (each for each in FRAMEWORKS.values() if type(each) is framework_type)
        FRAMEWORKS[kind] = next(same, None) or framework_type()
    return FRAMEWORKS.get(kind)


def _kind_of_framework(thing: Any) -> type[Framework] | None:
    if is_instance(thing, "torch", "Tensor"):
        plain = sys.modules["torch"].Tensor.__torch_dispatch__
        return _PyTorch if type(thing).__torch_dispatch__ is plain else _Wrapper
    return _CuPy if is_instance(thing, "cupy", "ndarray") else None


def require_plain(thing: Any) -> None:
    """Raises if reading only the numbers of `thing` would lose a mask, a gradient or a trace."""
    if isinstance(thing, list | tuple):
        items, kinds = thing, {*map(type, thing)}
        while kinds and kinds <= {list, tuple}:  # a level at a time is much the quickest
            items = [*itertools.chain.from_iterable(items)]
            kinds = {*map(type, items)}
        for each in () if kinds <= {bool, int, float} else items:
            require_plain(each)
    elif is_instance(thing, "numpy.ma", "MaskedArray") and np.ma.is_masked(thing):
        raise ArgumentError(LOST_MASK)
    elif is_instance(thing, "mlx.core", "array"):
        _check_mlx(thing)
    elif not isinstance(thing, np.ndarray) and (framework := framework_of(thing)):
        framework.probe(thing)


def _has_any(thing: Any, *protocols: str) -> bool:
    attributes = () if isinstance(thing, type) else getattr(thing, "__dict__", ())
    return any(name in attributes or hasattr(type(thing), name) for name in protocols)


def exposes_memory(thing: Any) -> bool:
    """Whether `thing` is an array that can be read where it lies, and so perhaps be written."""
    return _has_any(thing, "__dlpack__", "__cuda_array_interface__")


def is_array(thing: Any) -> bool:
    if isinstance(thing, list | np.ndarray):
        return True
    return _has_any(
        thing, "__dlpack__", "__cuda_array_interface__", "__array_interface__", "__array__"
    )


def _check_tensor(tensor: Any) -> None:
    """Raises if PyTorch is following what is done with `tensor`."""
    torch = sys.modules["torch"]
    if torch._C._are_functorch_transforms_active():
        _refuse_inside("a torch.func transform")
    if torch._C._is_tracing():
        _refuse_inside("torch.jit.trace")
    if torch.utils._python_dispatch.is_in_torch_dispatch_mode():
        if importlib.import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode():
            _refuse_inside("make_fx or torch.export")
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            _refuse_inside("FakeTensorMode, whose tensors have no storage")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"this tensor requires grad, and {_NO_DERIVATIVE}; "
            "pass tensor.detach(), or call under torch.no_grad()"
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(
            f"this tensor has a forward-mode tangent, and {_NO_DERIVATIVE}; pass tensor.detach()"
        )


def _refuse_inside(tracer: str) -> NoReturn:
    raise ArgumentTypeError(
        f"tilewise cannot run inside {tracer}; call it outside, or wrap the call in a "
        "torch.autograd.Function or a torch.library.custom_op"
    )


def _check_mlx(array: Any) -> None:
    """Raises if MLX is following what is done with `array`."""
    mx = sys.modules["mlx.core"]
    try:  # MLX has no flag for this, but it will not evaluate such an array in the background
        mx.async_eval(mx.stop_gradient(array))
    except ValueError:
        refuse_mlx()


def refuse_mlx(*_: object) -> NoReturn:
    raise ArgumentTypeError(
        "tilewise cannot take an array that mx.grad, jvp, vmap or compile is tracing; "
        "call it outside them"
    ) from None


def tied_to(result: Any, sources: Sequence[Any]) -> Any:
    """Makes an MLX result refuse a gradient to `sources`, which would otherwise be zero."""
    return _tie()(result, *sources)


@functools.cache
def _tie() -> Any:
    tie = sys.modules["mlx.core"].custom_function(lambda result, *sources: result)
    for rule in (tie.vjp, tie.jvp, tie.vmap):
        rule(refuse_mlx)
    return tie
