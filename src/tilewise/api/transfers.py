"""Moving arrays between devices and libraries."""

from typing import Any

import numpy as np

from tilewise.errors import ArgumentError
from tilewise.runtime.array import Array, c_strides
from tilewise.runtime.cpu import CPU
from tilewise.runtime.device import Device, HostArray, Memory
from tilewise.runtime.devices import find_device
from tilewise.runtime.frameworks import FRAMEWORKS, View, borrow


def view_of(array: Any) -> View:
    return FRAMEWORKS[type(array)].view(array)


def has_strides(view: View, strides: tuple[int, ...]) -> bool:
    axes = zip(view.shape, view.strides, strides, strict=True)
    return all(extent == 1 or stride == wanted for extent, stride, wanted in axes)


def is_contiguous(view: View) -> bool:
    return has_strides(view, c_strides(view.shape))


def check_writable(view: View) -> None:
    if not view.writable:
        raise ArgumentError("out= is read-only")
    span = 1
    for stride, extent in sorted(
        (abs(s), e) for s, e in zip(view.strides, view.shape, strict=True)
    ):
        if extent > 1 and stride < span and 0 not in view.shape:
            raise ArgumentError("out= has elements that share memory, as a broadcast array does")
        span += stride * (extent - 1)


def _alias(array: Any) -> tuple[Array, int]:
    """The same memory as a `tw.Array`, and the stream on which it is up to date."""
    framework = FRAMEWORKS[type(array)]
    view, address = framework.view(array), framework.probe(array)[1]
    alias = Array(view.device, Memory(address, array), view.shape, view.dtype, view.strides)
    return alias, framework.stream_getter(view.device)()


def to_host(array: Any) -> HostArray:
    """Shares the memory if it is the host's already."""
    if isinstance(array, np.ndarray):
        return array
    alias, stream = _alias(array)
    return np.asarray(alias) if alias.device is CPU else alias.to_host(stream)


def to_device(array: Any, device: Device) -> Any:
    if view_of(array).device is device:
        return array
    return to_host(array) if device is CPU else Array.from_host(device, to_host(array))


def like(result: Any, model: Any) -> Any:
    """`result` as the same kind of array as `model`, on its device."""
    framework, view, device = FRAMEWORKS[type(model)], view_of(result), view_of(model).device
    if FRAMEWORKS[type(result)] is framework and view.device is device:
        return result
    if isinstance(model, np.ndarray):
        return to_host(result)
    array = framework.allocator(model, view.shape, view.dtype)()[0]
    write(result, array)
    return array


def write(source: Any, target: Any) -> None:
    """Into a contiguous array, by way of the host."""
    framework, device = FRAMEWORKS[type(target)], view_of(target).device
    contents, stream = np.ascontiguousarray(to_host(source)), framework.stream_getter(device)()
    device.write(framework.probe(target)[1], contents, stream)
    framework.written(target)


def asarray(source: Any, device: Any = None) -> Array:
    """`source` as a `tw.Array`, which stays on `device` between calls.

    It shares the memory of `source` if that is on the device already.
    """
    array = borrow(source).array
    target = view_of(array).device if device in (None, "auto") else find_device(device)
    array = to_device(array, target)
    if isinstance(array, Array):
        return array
    alias, stream = _alias(array)
    target.order(stream, 0)
    alias.writable = view_of(array).writable
    return alias
