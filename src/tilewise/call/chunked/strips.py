"""Streaming host arrays through a device that cannot hold them whole."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.call import transfers
from tilewise.call.arguments import out_name
from tilewise.call.chunked.reach import UnknownReach
from tilewise.call.chunked.regions import Part, RegionRunner, grouped_by_shape
from tilewise.call.chunked.runner import ChunkRunner, is_cut_alike
from tilewise.call.function import copy
from tilewise.call.operands import Operands
from tilewise.call.specialize import Specialization
from tilewise.errors import ArgumentError, OutOfMemoryError
from tilewise.ir.graph import AXES, Image
from tilewise.runtime.cpu.memory import host_empty
from tilewise.runtime.device import Device, HostArray

_STRIP_BYTES = 1 << 28
"""The most in a strip: enough to keep a GPU busy. Each has a host buffer of its own."""

_Chunk = list[range]


def call_in_strips(spec: Specialization, operands: Operands, device: Device, halo: Any) -> Any:
    strips = _Strips(spec, operands, device, halo)
    try:
        strips.fill()
    except ArgumentError as error:
        raise OutOfMemoryError(f"{device} has no room for the whole image, and {error}") from None
    results = tuple(strips.results.values())
    return operands.hand_back(results if spec.traced.several else results[0], spec.layouts, copy)


class _Strips:
    def __init__(self, spec: Specialization, operands: Operands, device: Device, halo: Any) -> None:
        self._spec, self._halo, sources = spec, halo, spec.traced.sources
        self._keywords = {"device": device, "schedule": operands.keywords.schedule}
        self._images = {
            source: transfers.to_host(operands.named[name])
            for source, name in sources.items()
            if isinstance(source, Image)
        }
        self._others = {n: operands.named[n] for s, n in sources.items() if s not in self._images}
        self._tables = {name: operands.arrays[name] for name in operands.tables}
        results = _results(spec, operands, [*self._images.values()])
        self.results = dict(zip(spec.traced.graph.outputs, results, strict=True))

    def fill(self) -> None:
        if is_cut_alike(self._spec):
            try:
                self._fill_alike()
                return
            except UnknownReach:
                if self._spec.traced.graph.operations:
                    raise
        for outputs in grouped_by_shape(self._spec):
            if self.results[outputs[0]].size:
                self._fill_by_regions(outputs)

    def _fill_alike(self) -> None:
        whole = [range(extent) for extent in self._spec.arrangement.shape_of_result(None)]
        runner_for = functools.cache(lambda cut: ChunkRunner.of(self._spec, cut, self._halo))
        names = self._spec.traced.sources

        def cut_axes(chunk: Sequence[range]) -> frozenset[int]:
            return frozenset(axis for axis, each in enumerate(chunk) if each != whole[axis])

        def saves_much(chunk: _Chunk, axis: int) -> bool:
            return len(chunk[axis]) > runner_for(cut_axes(chunk) | {axis}).reaches[axis].distance

        def run(chunk: _Chunk) -> None:
            runner = runner_for(cut_axes(chunk))
            spans, origins = runner.spans(chunk), [0] * len(chunk)
            cut = {names[i]: runner.cut(each, spans, origins) for i, each in self._images.items()}
            parts = runner.run(self._others | cut, spans, **self._keywords)
            for result, part in zip(self.results.values(), parts, strict=True):
                result[_index(dict(enumerate(chunk)), runner.axes_of(result.ndim))] = part

        self._in_halves(whole, saves_much, run)

    def _fill_by_regions(self, outputs: Sequence[Image]) -> None:
        tables = {name: transfers.to_host(each) for name, each in self._tables.items()}
        spec, others = self._spec, self._others | tables

        def is_cut(image: Image, axis: int) -> bool:
            return self._halo is not None and axis in AXES

        try:
            runner = RegionRunner(spec, outputs, others, spec.axes_of, is_cut, self._halo)
        except UnknownReach:  # the halo cannot bound it, so what it reads must fit
            runner = RegionRunner(spec, outputs, others, spec.axes_of, lambda *_: False, None)
        frame = runner.frames.result
        axes = [axis for axis in spec.axes_of(outputs[0]) if axis in frame.axes]

        def pixels_needed(chunk: _Chunk) -> int:
            regions = runner.footprint_of(dict(zip(axes, chunk, strict=True))).regions
            return sum(math.prod(s.length for s in each.values()) for each in regions.values())

        def saves_much(chunk: _Chunk, axis: int) -> bool:
            smaller = min(map(pixels_needed, _halves(chunk, axis)))
            return 8 * smaller <= 7 * pixels_needed(chunk)

        def run(chunk: _Chunk) -> None:
            box = dict(zip(axes, chunk, strict=True))
            footprint = runner.footprint_of(box)
            parts = [_taken(self._images[each.image], each) for each in runner.parts(footprint)]
            found = runner.task(box, footprint)(parts, others, **self._keywords)
            for output, part in zip(outputs, found, strict=True):
                self.results[output][_index(box, spec.axes_of(output))] = part

        try:
            self._in_halves([range(frame.shape[axis]) for axis in axes], saves_much, run)
        except OutOfMemoryError:  # which is put down to a read by pixel, if there is one
            RegionRunner(spec, outputs, others, spec.axes_of, lambda *_: True, self._halo)
            raise

    def _in_halves(
        self,
        whole: _Chunk,
        saves_much: Callable[[_Chunk, int], bool],
        run: Callable[[_Chunk], None],
    ) -> None:
        """Splits along the outermost axis where that saves much, so strips are contiguous."""
        size = sum(each.nbytes for each in (*self._images.values(), *self.results.values()))
        pending, too_large = [whole], _size(whole) * min(1, _STRIP_BYTES / size)
        while pending:
            chunk = pending.pop()
            axes = (a for a, each in enumerate(chunk) if len(each) > 1 and saves_much(chunk, a))
            if _size(chunk) >= too_large and (axis := next(axes, None)) is not None:
                pending += _halves(chunk, axis)
                continue
            try:
                run(chunk)
            except OutOfMemoryError:
                if _size(chunk) >= too_large:
                    raise
                pending.append(chunk)
                too_large = _size(chunk)


def _halves(chunk: _Chunk, axis: int) -> list[_Chunk]:
    run, middle = chunk[axis], len(chunk[axis]) // 2
    return [[*chunk[:axis], part, *chunk[axis + 1 :]] for part in (run[middle:], run[:middle])]


def _index(box: Mapping[int, range], axes: Iterable[int | None]) -> tuple[slice, ...]:
    slices: dict[int | None, slice] = {a: slice(run.start, run.stop) for a, run in box.items()}
    return tuple(slices.get(axis, slice(None)) for axis in axes)


def _taken(array: HostArray, part: Part) -> HostArray:
    hull = (slice(span.first.start, (span.second or span.first).stop) for span in part.spans)
    array = array[tuple(hull)]
    for axis, span in enumerate(part.spans):
        if span.gap:
            array = np.delete(array, slice(len(span.first), len(span.first) + span.gap), axis)
    return array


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
        results.append(out if is_apart else host_empty(view.shape, view.dtype.host))
    return tuple(results)
