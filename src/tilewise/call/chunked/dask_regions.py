"""Dask graphs for calls whose images differ in size. A task gets only the pixels that it needs."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import concatenate3
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.utils import parse_bytes

from tilewise.call.chunked.chunk_sizes import Chunks, result_chunks
from tilewise.call.chunked.regions import Part, RegionRunner, RegionTask
from tilewise.call.specialize import Specialization
from tilewise.ir.graph import CHANNEL, Image
from tilewise.runtime.cpu.threads import as_a_task

LazyArray = tuple[Any, tuple[int, ...]]
"""A Dask array, and the numbers of its axes."""


def map_regions(
    spec: Specialization,
    outputs: Sequence[Image],
    array_of: Callable[[Image], LazyArray],
    others: Mapping[str, Any],
    keywords: Mapping[str, Any],
    halo: Any,
) -> list[Any]:
    """Returns `outputs`, which have one shape, as Dask arrays."""
    shapes = spec.shapes()
    if 0 in shapes(outputs[0]):
        return [da.empty(shapes.in_order(each), dtype=each.dtype.host) for each in outputs]

    def chunks_of(image: Image) -> dict[int, Chunks]:
        array, axes = array_of(image)
        return dict(zip(axes, array.chunks, strict=True))

    def is_cut(image: Image, axis: int) -> bool:
        return len(chunks_of(image).get(axis, ())) > 1

    runner = RegionRunner(spec, outputs, others, lambda each: array_of(each)[1], is_cut, halo)
    arrays = {each: array_of(each)[0] for frame in runner.frames for each in frame.arrays}
    grid = result_chunks(runner.frames, chunks_of, _most_pixels(spec, outputs, arrays))
    runs = ([*itertools.starmap(range, itertools.pairwise(_edges(each)))] for each in grid.values())
    boxes = [dict(zip(grid, each, strict=True)) for each in itertools.product(*runs)]
    footprints = [*map(runner.footprint_of, boxes)]
    # An origin costs little, so chunks that happen to need a whole axis share the others' kernels.
    cut = frozenset().union(*(each.form.cut for each in footprints))
    footprints = [each._replace(form=each.form._replace(cut=cut)) for each in footprints]
    tasks = [*map(runner.task, boxes, footprints)]
    traces = [*dict.fromkeys(each.packed for each in tasks)]
    names = [each.name for each in arrays.values()]
    token = tokenize(traces, names, grid, dict(others), dict(keywords), halo)
    name, layer = f"{spec.traced.graph.name}-{token}", dict[Any, Any]()
    pieces = _Pieces(f"{spec.traced.graph.name}-part-{token}", arrays, layer)
    shared = f"{spec.traced.graph.name}-tables-{token}"  # so that a worker is sent them once
    layer[shared] = DataNode(shared, dict(others))
    run = functools.partial(_run, keywords)
    for number, (task, footprint) in enumerate(zip(tasks, footprints, strict=True)):
        parts = map(pieces.joined, runner.parts(footprint))
        layer[name, number] = Task((name, number), run, task, TaskRef(shared), *parts)
    graph = HighLevelGraph.from_collections(name, layer, [*arrays.values()])
    lead = max(arrays.values(), key=lambda each: each.npartitions, default=np.empty(0))
    results = []
    for index, output in enumerate(outputs):
        axes, own = shapes.axes_of(output), f"{spec.traced.graph.name}-result{index}-{token}"
        picks: dict[Any, Any] = {}
        for number, block in enumerate(np.ndindex(*map(len, grid.values()))):
            by_axis = dict(zip(grid, block, strict=True))
            key = (own, *(by_axis.get(axis, 0) for axis in axes))
            picks[key] = Task(key, operator.getitem, TaskRef((name, number)), index)
        layers = HighLevelGraph({**graph.layers, own: picks}, {**graph.dependencies, own: {name}})
        chunks = tuple(grid.get(axis, (shapes(output)[axis],)) for axis in axes)
        meta = meta_from_array(lead, len(axes), output.dtype.host)
        results.append(da.Array(layers, own, chunks, meta=meta))
    return results


def _most_pixels(
    spec: Specialization, outputs: Sequence[Image], arrays: Mapping[Image, Any]
) -> int:
    """The most in a chunk of a result: what Dask aims at, unless the inputs' chunks are larger."""
    shapes = spec.shapes()
    pixel = max(each.dtype.size * shapes(each)[CHANNEL] for each in outputs)
    usual = int(parse_bytes(dask.config.get("array.chunk-size"))) // pixel
    return max(usual, 1, *(math.prod(each.chunksize) for each in arrays.values()))


def _edges(chunks: Chunks) -> list[int]:
    return [0, *itertools.accumulate(chunks)]


def _run(
    keywords: Mapping[str, Any], task: RegionTask, others: Mapping[str, Any], *parts: Any
) -> list[Any]:
    with as_a_task():
        return task(parts, others, **keywords)


class _Pieces:
    """Cuts parts out of chunks. Each piece is a task, so that only it travels between workers."""

    def __init__(self, name: str, arrays: Mapping[Image, Any], layer: dict[Any, Any]) -> None:
        self._name, self._arrays, self._layer = name, arrays, layer
        self._edges = {image: [*map(_edges, each.chunks)] for image, each in arrays.items()}
        self._keys: dict[Any, Any] = {}

    def joined(self, part: Part) -> Any:
        array = self._arrays[part.image]
        if not part.is_needed:
            shape = tuple(each.length for each in part.spans)
            return Task(None, np.zeros_like, meta_from_array(array), shape=shape)
        by_axis = [
            [each for run in span.runs for each in _in_chunks(run, edges)]
            for span, edges in zip(part.spans, self._edges[part.image], strict=True)
        ]
        if all(len(each) == 1 for each in by_axis):
            return self._piece(array, tuple(each[0] for each in by_axis))

        def nested(chosen: tuple[tuple[int, range], ...]) -> Any:
            if len(chosen) == len(by_axis):
                return self._piece(array, chosen)
            return List(*(nested((*chosen, each)) for each in by_axis[len(chosen)]))

        return Task(None, concatenate3, nested(()))

    def _piece(self, array: Any, place: tuple[tuple[int, range], ...]) -> Any:
        chunk = TaskRef((array.name, *(block for block, _ in place)))
        sizes = zip(place, array.chunks, strict=True)
        if all(len(run) == chunks[block] for (block, run), chunks in sizes):
            return chunk
        key = self._keys.setdefault((array.name, place), (self._name, len(self._keys)))
        where = tuple(slice(run.start, run.stop) for _, run in place)
        self._layer[key] = Task(key, functools.partial(_copied, where), chunk)
        return TaskRef(key)


def _copied(where: tuple[slice, ...], chunk: Any) -> Any:
    """A piece of a chunk. A small one is copied, so that the chunk can be freed."""
    piece = chunk[where]
    return piece.copy() if 2 * piece.size <= chunk.size else piece


def _in_chunks(run: range, edges: Sequence[int]) -> list[tuple[int, range]]:
    """Each chunk that `run` meets, with the part of it that does."""
    blocks = range(bisect.bisect(edges, run.start) - 1, bisect.bisect_left(edges, run.stop))
    return [
        (n, range(max(run.start - edges[n], 0), min(run.stop, edges[n + 1]) - edges[n]))
        for n in blocks
    ]
