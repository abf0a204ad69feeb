"""Moving arrays between devices and libraries."""

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from tilewise import bfloat16
from tilewise.dtypes import DType
from tilewise.errors import ArgumentError
from tilewise.runtime import dlpack, mapped_files
from tilewise.runtime.array import Array, c_strides
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cpu.memory import contiguous
from tilewise.runtime.cuda.device import CudaDevice
from tilewise.runtime.device import Device, HostArray, Memory
from tilewise.runtime.devices import find_device
from tilewise.runtime.interop.frameworks import (
    FRAMEWORKS,
    View,
    allocator_of,
    exposes_memory,
    require_plain,
    tied_to,
)
from tilewise.runtime.interop.importing import ImportedArray, import_array
from tilewise.targets.limits import CACHE_LINE

Copy = Callable[..., Any]
"""The type of the identity as a fused function, which copies within a device."""
_ALIASING, _CACHE_WAYS = 512, 4
"""Planes a multiple of this many bytes apart, as video's are, compete for a few sets of a cache."""


def view_of(array: Any) -> View:
    return FRAMEWORKS[type(array)].view(array)


def host_view(shape: tuple[int, ...], dtype: DType) -> View:
    """The view of a contiguous host array that does not exist yet."""
    return View(CPU, shape, c_strides(shape), dtype, 0)


def result_view(shape: tuple[int, ...], dtype: DType, layout: str, lead: View | None) -> View:
    """The view of a new result: channels-last if the `lead` image is and their axes agree."""
    view = host_view(shape, dtype)
    if not (lead and len(shape) == len(lead.shape) and _is_channels_last(lead)):
        return view
    if layout.startswith("...") or (layout[1] != "C" and shape != lead.shape):
        return view
    batch, *spatial, channel = c_strides((shape[0], *shape[2:], shape[1]))
    return view._replace(strides=(batch, channel, *spatial), has_format=True)


def _is_channels_last(view: View) -> bool:
    """Goes by the order of the strides, as PyTorch does, so that a crop keeps its format."""
    shape, strides = view.shape, view.strides
    if not (view.has_format and len(shape) in (4, 5) and 0 < strides[1] < strides[2]):
        return False
    outwards = [1, *(axis for axis in (*range(len(shape) - 1, 1, -1), 0) if shape[axis] > 1)]
    return all(strides[a] * shape[a] <= strides[b] for a, b in itertools.pairwise(outwards))


def has_strides(view: View, strides: tuple[int, ...]) -> bool:
    axes = zip(view.shape, view.strides, strides, strict=True)
    return all(extent == 1 or stride == wanted for extent, stride, wanted in axes)


def address_of(array: Any) -> Any:
    return FRAMEWORKS[type(array)].probe(array)[1]


def is_contiguous(view: View) -> bool:
    return has_strides(view, c_strides(view.shape))


def share_memory(written: Any, other: Any, cautious: bool = False) -> bool:
    """Whether a write to one may change the other, at the same address or through a file.

    A `cautious` answer is quick, and may be yes in error.
    """
    one, two = view_of(written), view_of(other)
    start, other_start = address_of(written), address_of(other)
    if one.device is not two.device or 0 in (*one.shape, *two.shape):
        return False
    if not isinstance(start, int) or not isinstance(other_start, int):
        return start is other_start
    test = np.may_share_memory if cautious else np.shares_memory
    if test(_outline(one, start), _outline(two, other_start)):
        return True
    if one.device is not CPU:
        return False
    apart = mapped_files.distance(written, start, other, other_start, cautious)
    return apart is not None and test(_outline(one, start), _outline(two, start - apart))


def _outline(view: View, address: int) -> HostArray:
    """A NumPy array at those addresses, to be compared and never read."""
    return dlpack.view(dlpack.Contents(address, view.shape, view.strides, view.dtype, False), None)


def check_writable(original: Any, imported: ImportedArray, subject: str) -> None:
    """Raises unless results can be written to an array. `subject` starts the message."""
    view = view_of(imported.array)
    if imported.assign:
        return
    if not (original.flags.writeable if isinstance(original, np.ndarray) else view.writable):
        raise ArgumentError(f"{subject} is read-only")
    span = 1
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and stride < span and 0 not in view.shape:
            raise ArgumentError(f"{subject} has elements that share memory, as in a broadcast")
        span += stride * (extent - 1)


def _alias(array: Any) -> tuple[Array, int]:
    """Returns a `tw.Array` of the same memory, and the stream on which it is up to date."""
    view, address = view_of(array), address_of(array)
    alias = Array(view.device, Memory(address, array), view.shape, view.dtype, view.strides)
    alias.writable = view.writable
    return alias, FRAMEWORKS[type(array)].stream_getter(view.device)()


def to_host(array: Any) -> HostArray:
    """Converts to a NumPy array, which shares the memory if that is the host's already."""
    if isinstance(array, np.ndarray):
        return array
    alias, stream = _alias(array)
    return alias.on_host(stream)


def on_host(thing: Any) -> Any:
    """Converts another library's array, on any device, to NumPy's. Leaves anything else."""
    if not isinstance(thing, list | tuple):
        require_plain(thing)
    is_foreign = exposes_memory(thing) and not isinstance(thing, np.ndarray)
    return bfloat16.as_numbers(to_host(import_array(thing).array)) if is_foreign else thing


def to_device(array: Any, device: Device) -> Any:
    if view_of(array).device is device:
        return array
    return to_host(array) if device is CPU else Array.from_host(device, to_host(array))


def like(result: Any, model: Any, layout: str = "...W") -> Any:
    """Converts `result`, which has `layout`, to the kind of array of `model`, on its device."""
    framework, view, device = FRAMEWORKS[type(model)], view_of(result), view_of(model).device
    if FRAMEWORKS[type(result)] is framework and view.device is device:
        return result
    if isinstance(model, np.ndarray):
        if view_of(model).dtype is not view.dtype:
            bfloat16.require_in_numpy(view.dtype.host)
        return to_host(result)
    view = result_view(view.shape, view.dtype, layout, view_of(model))
    array = allocator_of(view, model)()[0]
    write(np.moveaxis(to_host(result), 1, -1) if view.has_format else result, array)
    return array


def write(source: Any, target: Any) -> None:
    """Copies `source` in C order into the dense memory of `target`, by way of the host."""
    framework, device = FRAMEWORKS[type(target)], view_of(target).device
    contents, stream = contiguous(to_host(source)), framework.stream_getter(device)()
    device.write(address_of(target), contents, stream)
    framework.written(target)


def deliver(result: Any, original: Any, imported: ImportedArray, layout: str, copy: Copy) -> None:
    """Copies `result` into the caller's array, unless it was written there already."""
    target, hand_back, assign = imported.array, imported.hand_back, imported.assign
    device = view_of(target).device
    if assign:
        assign(hand_back(like(result, target)) if hand_back else like(result, target))
    elif result is target:
        return
    elif device is CPU:
        FRAMEWORKS[type(target)].written(target)
        host = original if isinstance(original, np.ndarray) else to_host(target)
        np.copyto(host, to_host(result))
    elif not view_of(target).shape:  # which `copy` would take for a number
        write(result, target)
    else:
        copy(to_device(result, device), out=target, layout=layout)


def result_converter(
    lead: ImportedArray | None, imported: Iterable[ImportedArray]
) -> Callable[[Any], Any]:
    """Returns a function that gives a result the array type of `lead`, tied to its sources.

    If the library of `lead` cannot record sources, it raises where a source is being traced.
    """
    sources = [each.traceable for each in imported if each.traceable is not None]
    convert = (lead and lead.hand_back) or (lambda result: result)
    if lead and lead.traceable is not None:
        return lambda result: tied_to(convert(result), sources)
    for each in sources:
        require_plain(each)
    return convert


def release(imported: Collection[ImportedArray], used: Iterable[Any] = ()) -> None:
    """Waits until the imported memory may be reused, and frees the copies among `used`."""
    for each in imported:
        if each.must_outlive:
            each.array.device.wait()
    for array in used:
        is_ours = isinstance(array, Array) and all(array is not each.array for each in imported)
        if is_ours and isinstance(array.device, CudaDevice):  # where it would await the next call
            array.memory = Memory(0, None)
            array.device.collect()


def asarray(source: Any, device: Any = None) -> Array:
    imported = import_array(source)
    require_plain(imported.traceable)
    target = view_of(imported.array).device if device in (None, "auto") else find_device(device)
    array, stream = to_device(imported.array, target), 0
    may_be_reused = imported.must_outlive and array is imported.array
    if not isinstance(array, Array):
        array, stream = _alias(array)
        target.order(stream, 0)
    if isinstance(target, CudaDevice) and (may_be_reused or stream):
        # Its producer may reuse the memory while a kernel of ours is still queued.
        weakref.finalize(array, target.hold_until_idle, array.memory).atexit = False
    return array


def zeroed_state(
    device: Device, values: tuple[int, ...], pixels: tuple[int, ...], dtype: DType
) -> Array:
    """Allocates a plane of shape `pixels` for each of a pixel's values, whose shape is `values`."""
    planes, pitch = math.prod(values), math.prod(pixels)
    if device is CPU and pitch * dtype.size % _ALIASING == 0 and planes > _CACHE_WAYS:
        pitch += 3 * CACHE_LINE // dtype.size
    strides = *(each * pitch for each in c_strides(values)), *c_strides(pixels)
    memory = device.zeros(planes * pitch * dtype.size)
    return Array(device, memory, (*values, *pixels), dtype, strides)
