"""Importing any array as one that kernels can read, and converting results back to its type."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import BF16, F64, as_dtype
from tilewise.errors import ArgumentError, ArgumentTypeError, DeviceError
from tilewise.runtime import dlpack
from tilewise.runtime.array import Array
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cuda.device import gpu_holding
from tilewise.runtime.device import Device, Memory
from tilewise.runtime.devices import find_device
from tilewise.runtime.interop.frameworks import (
    LOST_MASK,
    framework_of,
    is_instance,
    refuse_mlx,
    require_aligned,
    require_plain,
)


class ImportedArray(NamedTuple):
    array: Any
    """The array that kernels read. Its type has a `Framework`."""
    hand_back: Callable[[Any], Any] | None = None
    """Converts a result to the original's type of array."""
    must_outlive: bool = False
    """Whether the producer may reuse the memory once we drop it, though a kernel is queued."""
    assign: Callable[[Any], None] | None = None
    """Gives the original new contents, if kernels cannot write to it."""
    traceable: Any = None
    """The original, if its library may be tracing it without a sign."""


def import_array(thing: Any) -> ImportedArray:
    """Makes `thing` an array that kernels can read, with no copy where that is possible."""
    if type(thing) is list:
        return ImportedArray(_as_numpy(thing))
    if not isinstance(thing, np.ndarray) and (framework := framework_of(thing)):
        framework.probe(thing)
        if is_instance(thing, "torch", "Tensor") and thing.is_neg():
            return import_array(thing.resolve_neg())._replace(assign=thing.copy_)
        return ImportedArray(thing)
    if is_instance(thing, "jax.core", "Tracer"):
        raise ArgumentTypeError("tilewise cannot run inside jax.jit, grad or vmap; call it outside")
    if is_instance(thing, "jax", "Array"):
        if not hasattr(thing, "__dlpack_device__"):
            raise ArgumentTypeError(f"a JAX array of {thing.dtype} does not hold numbers")
        if len(thing.devices()) > 1:
            raise ArgumentError("this JAX array is spread over several devices; put it on one")
        imported = _from_dlpack(thing)
        imported.array.writable = False
        return imported._replace(hand_back=_to_jax)
    if is_instance(thing, "mlx.core", "array"):
        return _from_mlx(thing)
    if hasattr(thing, "__dlpack__") and not isinstance(thing, np.ndarray):
        return _from_dlpack(thing)
    if interface := getattr(thing, "__cuda_array_interface__", None):
        return _from_cuda_interface(interface, thing)
    return ImportedArray(_as_numpy(thing))


def _as_numpy(thing: Any) -> Any:
    if is_instance(thing, "PIL.Image", "Image") and thing.mode in ("P", "PA"):
        thing = thing.convert("RGBA" if thing.has_transparency_data else "RGB")
    try:
        array = np.asarray(thing)
    except ValueError as error:
        are_images = isinstance(thing, list) and all(getattr(each, "ndim", 0) for each in thing)
        advice = " Pass images of different sizes apart, as f(*images) to def f(*images)."
        message = f"this is not a rectangular array: {error}{advice * are_images}"
        raise ArgumentError(message) from None
    except (TypeError, RuntimeError) as error:  # a list of arrays on a GPU, say
        raise ArgumentTypeError(f"this cannot be read as one array: {error}") from None
    require_plain(thing)
    dtype = as_dtype(array.dtype).host
    whole_steps = all(stride % array.itemsize == 0 for stride in array.strides)
    if array.dtype.isnative and array.flags.aligned and whole_steps:
        return array
    return array.astype(dtype, order="C")


def _from_dlpack(thing: Any) -> ImportedArray:
    kind, index = thing.__dlpack_device__()
    if kind not in (dlpack.HOST, dlpack.PINNED, dlpack.CUDA, dlpack.MANAGED):
        raise DeviceError(f"arrays on DLPack device type {int(kind)} are not supported")
    on_host = kind in (dlpack.HOST, dlpack.PINNED)
    device = CPU if on_host else find_device(f"cuda:{index}")
    options = {} if on_host else {"stream": dlpack.LEGACY_STREAM}
    capsule = None
    with contextlib.suppress(TypeError):  # a producer from before DLPack 1.0
        capsule = thing.__dlpack__(max_version=dlpack.VERSION, **options)
    capsule = capsule or thing.__dlpack__(**options)
    return _wrapped(device, dlpack.contents(capsule), capsule)


def _from_cuda_interface(interface: dict[str, Any], owner: object) -> ImportedArray:
    if interface.get("mask") is not None:
        raise ArgumentError(LOST_MASK)
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    dtype, strides = as_dtype(interface["typestr"]), interface.get("strides")
    if not np.dtype(interface["typestr"]).isnative:
        raise ArgumentTypeError("an array on a GPU must have the machine's byte order")
    require_aligned(dtype, *strides or ())
    steps = strides and tuple(each // dtype.size for each in strides)
    device = find_device(f"cuda:{gpu_holding(address) if math.prod(shape) else 0}")
    if (stream := interface.get("stream")) not in (None, dlpack.LEGACY_STREAM):
        device.order(stream, 0)
    return _wrapped(device, dlpack.Contents(address, shape, steps, dtype, not is_read_only), owner)


def _wrapped(device: Device, held: dlpack.Contents, owner: object) -> ImportedArray:
    if device is not CPU:
        require_aligned(held.dtype, held.address)
    array = Array(device, Memory(held.address, owner), held.shape, held.dtype, held.strides)
    array.writable = held.writable
    return ImportedArray(array, must_outlive=device is not CPU)


def _from_mlx(thing: Any) -> ImportedArray:
    from tilewise.runtime.apple.mlx import mlx_device

    mx, assign = sys.modules["mlx.core"], functools.partial(thing.__setitem__, ...)
    if as_dtype(thing.dtype) is not F64 and mx.metal.is_available():
        return ImportedArray(mlx_device().wrap(thing), mlx_device().hand_back, False, assign, thing)

    def hand_back(result: Any) -> Any:
        if as_dtype(result.dtype) is BF16:
            return mx.array(result.view(np.uint16)).view(mx.bfloat16)
        # Without the type, MLX would narrow float64.
        return mx.array(result, mx.float64) if result.dtype == np.float64 else mx.array(result)

    try:
        mx.eval(thing)
    except ValueError:  # it stands for any array, and has no values
        refuse_mlx()
    if thing.dtype == mx.bfloat16:  # which the buffer protocol cannot spell
        on_host = np.asarray(thing.view(mx.uint16)).view(BF16.host)
    else:
        on_host = np.asarray(thing)
    on_host.flags.writeable = False
    return ImportedArray(on_host, hand_back, False, assign, thing)


def _to_jax(result: Array) -> Any:
    jax = sys.modules["jax"]
    if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
        raise ArgumentTypeError(
            f"the result is {result.dtype}, which JAX would narrow; ask for another dtype=, "
            'or set jax.config.update("jax_enable_x64", True)'
        )
    return jax.numpy.from_dlpack(result)
