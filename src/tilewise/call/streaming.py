"""Keeping a device busy with a stream of host arrays: a video's frames, or a large image's blocks.

This is all that `media` uses of `call`.
"""

import contextlib
import ctypes
import functools
import math
import queue
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from tilewise.call import transfers
from tilewise.call.function import Function
from tilewise.call.operands import Operands
from tilewise.ir.graph import AXES
from tilewise.language.core.context import SHAPE
from tilewise.runtime.array import Array
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cpu.threads import as_a_task
from tilewise.runtime.cuda import driver
from tilewise.runtime.cuda.device import CudaDevice
from tilewise.runtime.cuda.driver import Handle
from tilewise.runtime.device import Device, HostArray
from tilewise.runtime.devices import find_device

__all__ = ["BlockHalo", "PinnedCopier", "as_a_task", "halo_of", "run_pipeline"]

_END = object()
_AT_ONCE = 3


class BlockHalo(NamedTuple):
    """The pixels that a block needs around it, along each spatial axis."""

    widths: tuple[int, ...]
    multiple: int
    """A widened block must start at a multiple of this, where the function's tiles do."""
    wraps: bool


def halo_of(
    function: Function, args: Sequence[Any], options: Mapping[str, Any]
) -> BlockHalo | None:
    """Returns the halo with which a call can run on blocks, each as an image of its own.

    It returns None if a pixel's result depends on where it is, on pixels at any distance, or on
    images of other sizes.
    """
    from tilewise.call.chunked.reach import expressions_in, has_one_size, is_local, reach_of

    arguments, keywords = function.bind(args, options)
    spec = function.specialize(Operands(function.definition, arguments, keywords))
    graph = spec.traced.graph
    if SHAPE in spec.pinned or not (has_one_size(graph) and is_local(graph)):
        return None
    if any(each.op in ("position", "extent", "read_at") for each in expressions_in(graph)):
        return None
    reaches = [reach_of(graph, axis, {}) for axis in AXES[-graph.rank :]]
    return BlockHalo(
        tuple(each.distance for each in reaches),
        math.lcm(*(each.multiple for each in reaches)),
        any(each.wraps for each in reaches),
    )


class PinnedCopier:
    """Copies arrays to a device and back through pinned host memory, from any thread.

    Pinning is slow, so buffers are reused.
    """

    def __init__(self, device: Any) -> None:
        self.device = find_device(device)
        self._idle: dict[int, queue.SimpleQueue[HostArray]] = defaultdict(queue.SimpleQueue)

    def send(self, source: HostArray) -> Any:
        """Copies `source` to the device."""
        if self.device is CPU:
            return source
        staged = self._take_buffer(source.shape, source.dtype)
        np.copyto(staged, source)
        return Array.from_host(self.device, staged)

    def fetch(self, result: Any) -> HostArray:
        """Copies `result` to the host. Its buffer is reused once the last view of it is gone."""
        if not isinstance(result, Array) or not transfers.is_contiguous(transfers.view_of(result)):
            return transfers.to_host(result)
        staged = self._take_buffer(result.shape, result.dtype)
        result.device.read(result.memory.address, staged)
        return staged

    def _take_buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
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


def run_pipeline(
    items: Iterator[Any],
    stages: Sequence[Callable[[Any], Any]],
    depth: int,
    done: Callable[[Any], object] = lambda result: None,
    unordered: Collection[Callable[[Any], Any]] = (),
) -> None:
    """Passes each item through `stages`, and then to `done` on the calling thread.

    `items` and each stage have a thread of their own, and see the items in order; but a stage that
    is `unordered` takes several at once, each on one core. At most `depth` items exist at once. On
    an error or Ctrl-C, every thread has stopped before it is raised.
    """
    with contextlib.ExitStack() as stack:
        counts = [1, *(_AT_ONCE if stage in unordered else 1 for stage in stages)]
        workers = [ThreadPoolExecutor(count, "tilewise-stage") for count in counts]
        for worker in reversed(workers):
            stack.callback(worker.shutdown, cancel_futures=True)
        stopping: list[bool] = []
        stack.callback(stopping.append, True)

        def run(stage: Callable[[Any], Any], before: Future[Any]) -> Any:
            item = before.result()
            with as_a_task() if stage in unordered else contextlib.nullcontext():
                return _END if item is _END or stopping else stage(item)

        def start() -> Future[Any]:
            future = workers[0].submit(next, items, _END)
            for worker, stage in zip(workers[1:], stages, strict=True):
                future = worker.submit(run, stage, future)
            return future

        under_way = deque(start() for _ in range(depth))
        while (result := under_way.popleft().result()) is not _END:
            done(result)
            under_way.append(start())
