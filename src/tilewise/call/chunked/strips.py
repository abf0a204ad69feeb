"""Streaming host arrays through a device that cannot hold them whole."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.call import transfers
from tilewise.call.arguments import out_name
from tilewise.call.chunked.runner import ChunkRunner
from tilewise.call.function import copy
from tilewise.call.operands import Operands
from tilewise.call.specialize import Specialization
from tilewise.errors import ArgumentError, OutOfMemoryError
from tilewise.ir.graph import Image
from tilewise.runtime.cpu.memory import host_empty
from tilewise.runtime.device import Device, HostArray

_STRIP_BYTES = 1 << 28
"""The most in a strip: enough to keep a GPU busy. Each has a host buffer of its own."""


def call_in_strips(spec: Specialization, operands: Operands, device: Device, halo: Any) -> Any:
    sources = spec.traced.sources
    arguments = {name: operands.named[name] for name in sources.values()}
    images = {
        name: transfers.to_host(arguments[name])
        for source, name in sources.items()
        if isinstance(source, Image)
    }
    results = _results(spec, operands, [*images.values()])
    whole = [range(extent) for extent in spec.arrangement.shape_of_result(None)]
    pixel_bytes = sum(each.nbytes for each in (*images.values(), *results)) / _size(whole)
    runner_for = functools.cache(lambda cut: ChunkRunner.of(spec, cut, halo))

    def cut_axes(chunk: Sequence[range]) -> frozenset[int]:
        return frozenset(axis for axis, each in enumerate(chunk) if each != whole[axis])

    def halves(chunk: list[range]) -> list[list[range]]:
        """Splits along the outermost axis where that saves much, so strips are contiguous."""
        for axis, each in enumerate(chunk):
            cut = cut_axes(chunk) | {axis}
            if len(each) > 1 and len(each) > runner_for(cut).reaches[axis].distance:
                parts = each[len(each) // 2 :], each[: len(each) // 2]
                return [[*chunk[:axis], part, *chunk[axis + 1 :]] for part in parts]
        return []

    def run(chunk: list[range]) -> None:
        runner = runner_for(cut_axes(chunk))
        spans = runner.spans(chunk)
        cut = {name: runner.cut(each, spans, [0] * len(spans)) for name, each in images.items()}
        parts = runner.run(
            arguments | cut, spans, device=device, schedule=operands.keywords.schedule
        )
        for result, part in zip(results, parts, strict=True):
            where = {axis: slice(each.start, each.stop) for axis, each in enumerate(chunk)}
            axes = runner.axes_of(result.ndim)
            result[tuple(slice(None) if axis is None else where[axis] for axis in axes)] = part

    pending, too_large = [whole], min(_size(whole), _STRIP_BYTES / pixel_bytes)
    try:
        while pending:
            chunk = pending.pop()
            if _size(chunk) >= too_large and (smaller := halves(chunk)):
                pending += smaller
                continue
            try:
                run(chunk)
            except OutOfMemoryError:
                if _size(chunk) >= too_large:
                    raise
                pending.append(chunk)
                too_large = _size(chunk)
    except ArgumentError as error:
        raise OutOfMemoryError(f"{device} has no room for the whole image, and {error}") from None
    returned = results if spec.traced.several else results[0]
    return operands.hand_back(returned, spec.layouts, copy)


def _size(chunk: Sequence[range]) -> int:
    return math.prod(map(len, chunk))


def _results(spec: Specialization, operands: Operands, images: list[Any]) -> tuple[HostArray, ...]:
    """Allocates the results, or uses `out=` if no strip would read what another wrote there."""
    results: list[Any] = []
    inputs = [*images, *(transfers.to_host(operands.arrays[name]) for name in operands.tables)]
    for index, output in enumerate(spec.traced.graph.outputs):
        out = operands.outs.get(out_name(index))
        is_apart = isinstance(out, np.ndarray) and not any(
            transfers.share_memory(np.asarray(out), np.asarray(each), cautious=True)
            for each in (*inputs, *results)
        )
        view = spec.views[output]
        results.append(out if is_apart else host_empty(view.shape, view.dtype.numpy))
    return tuple(results)
