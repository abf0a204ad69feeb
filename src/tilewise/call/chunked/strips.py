"""Streaming host arrays through a device that has no room for them whole."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.call import transfers
from tilewise.call.arguments import out_name
from tilewise.call.chunked.pieces import Pieces
from tilewise.call.function import copy
from tilewise.call.operands import Operands
from tilewise.call.specialize import Specialization
from tilewise.errors import ArgumentError, OutOfMemoryError
from tilewise.ir.graph import Image
from tilewise.runtime.cpu.memory import host_empty
from tilewise.runtime.device import Device, HostArray

_STRIP_BYTES = 1 << 28
"""Enough to keep a GPU busy. Each strip passes through a host buffer of its own."""


def call_in_strips(made: Specialization, operands: Operands, device: Device, halo: Any) -> Any:
    results = _run(made, operands, device, halo)
    return operands.hand_back(results if made.traced.several else results[0], made.layouts, copy)


def _run(
    made: Specialization, operands: Operands, device: Device, halo: Any
) -> tuple[HostArray, ...]:
    sources = made.traced.sources
    arguments = {name: operands.named[name] for name in sources.values()}
    images = {
        name: transfers.to_host(arguments[name])
        for source, name in sources.items()
        if isinstance(source, Image)
    }
    results = _results(made, operands, [*images.values()])
    whole = [range(extent) for extent in made.arrangement.shape_of_result(None)]
    pixel_bytes = sum(each.nbytes for each in (*images.values(), *results)) / _size(whole)
    plan = functools.cache(lambda cut: Pieces.of(made, cut, halo))

    def cut_axes(chunk: Sequence[range]) -> frozenset[int]:
        return frozenset(axis for axis, each in enumerate(chunk) if each != whole[axis])

    def halves(chunk: list[range]) -> list[list[range]]:
        """Along the outermost axis where that saves much, so that strips are contiguous."""
        for axis, each in enumerate(chunk):
            if len(each) > 1 and len(each) > plan(cut_axes(chunk) | {axis}).reaches[axis].distance:
                parts = each[len(each) // 2 :], each[: len(each) // 2]
                return [[*chunk[:axis], part, *chunk[axis + 1 :]] for part in parts]
        return []

    def run(chunk: list[range]) -> None:
        pieces = plan(cut_axes(chunk))
        spans = pieces.spans(chunk)
        cut = {name: pieces.cut(each, spans, [0] * len(spans)) for name, each in images.items()}
        parts = pieces.run(
            arguments | cut, spans, device=device, schedule=operands.keywords.schedule
        )
        for result, part in zip(results, parts, strict=True):
            where = {axis: slice(each.start, each.stop) for axis, each in enumerate(chunk)}
            axes = pieces.axes_of(result.ndim)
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
    return results


def _size(chunk: Sequence[range]) -> int:
    return math.prod(map(len, chunk))


def _results(made: Specialization, operands: Operands, images: list[Any]) -> tuple[HostArray, ...]:
    """`out=` is written directly, unless a later strip would read what an earlier one wrote."""
    results: list[Any] = []
    inputs = [*images, *(transfers.to_host(operands.arrays[name]) for name in operands.tables)]
    for place, output in enumerate(made.traced.graph.outputs):
        out = operands.outs.get(out_name(place))
        is_apart = isinstance(out, np.ndarray) and not any(
            transfers.share_memory(np.asarray(out), np.asarray(each), cautious=True)
            for each in (*inputs, *results)
        )
        view = made.views[output]
        results.append(out if is_apart else host_empty(view.shape, view.dtype.numpy))
    return tuple(results)
