"""Calls on Dask arrays. Dask supplies each chunk with its overlap, and does the scheduling."""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.array.overlap import ensure_minimum_chunksize, overlap
from dask.array.utils import meta_from_array

from tilewise.call import transfers
from tilewise.call.arguments import Keywords, as_scalar, holds_pixels
from tilewise.call.chunked.chunk_sizes import Chunks
from tilewise.call.chunked.reach import UnknownReach, is_local
from tilewise.call.chunked.reductions import StagedCall, StagedRegions
from tilewise.call.chunked.runner import ChunkRunner, is_cut_alike
from tilewise.call.function import Function
from tilewise.call.specialize import Specialization
from tilewise.dtypes import as_dtype
from tilewise.errors import ArgumentError
from tilewise.ir.graph import Image, Operation
from tilewise.ir.operations import Reduction, Scan, Scatter, TileMap
from tilewise.ir.traverse import in_post_order
from tilewise.language.intrinsics import require_finite
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cpu.threads import as_a_task
from tilewise.runtime.interop.frameworks import View
from tilewise.runtime.interop.importing import import_array
from tilewise.schedule.dependency_graph import images_needed_by


def call_lazily(
    function: Function, arguments: Mapping[str, Any], keywords: Keywords, halo: Any
) -> Any:
    if keywords.out is not None:
        raise ArgumentError(
            "out= cannot be used with Dask arrays, whose result is lazy; "
            "store it with result.to_zarr(...) or dask.array.store"
        )
    images, others, views = sort_arguments(function, arguments)
    spec = function.specialize_for({**arguments, **others}, views, keywords)
    for operation in (each for each in spec.traced.graph.operations if not _can_be_split(each)):
        kind = "union or scatter with repeats" if isinstance(operation, Scatter) else operation.kind
        raise ArgumentError(
            f"{function.definition.name} cannot be run in chunks, because its {kind} "
            "cannot be split by a halo; call it on the whole array, as .compute() gives it"
        )
    if str(keywords.device or CPU) == str(CPU) and all(map(_has_numpy_chunks, images.values())):
        by_fft = function.specialize_for({**arguments, **others}, views, keywords, device=CPU)
        spec = by_fft if is_local(by_fft.traced.graph) and is_cut_alike(by_fft) else spec
    used = {name: others[name] for name in spec.traced.sources.values() if name in others}
    for source in spec.traced.finite & spec.traced.sources.keys():
        require_finite(
            source.name, used[spec.traced.sources[source]]
        )  # here, rather than in a task
    worker_keywords = {
        "device": keywords.device and str(keywords.device),
        "schedule": keywords.schedule,
    }
    run = functools.partial(_map, others=used, keywords=worker_keywords, halo=halo)
    results = None
    if is_cut_alike(spec):
        with contextlib.suppress(UnknownReach):  # which regions may yet bound
            staged = StagedCall(spec, images, run, worker_keywords)
            results = run(spec, images) if is_local(spec.traced.graph) else staged.outputs()
    if results is None:
        results = StagedRegions(spec, images, run, worker_keywords, used, halo).outputs()
    return tuple(results) if spec.traced.several else results[0]


def _can_be_split(operation: Operation) -> bool:
    if isinstance(operation, Scan):  # a task takes a whole axis, so it must be one of bins
        behind = in_post_order(operation.operands, _made_from)
        return all(each.values or each.producer for each in behind)
    if isinstance(operation, Scatter):
        repeats = len(operation.operands) > 1 + len(operation.ops)
        return not (repeats or "union" in operation.ops)
    return isinstance(operation, Reduction | TileMap)


def _made_from(image: Image) -> Sequence[Image]:
    """What `image` is computed from, as far back as any scatter."""
    if image.producer:
        return () if isinstance(image.producer, Scatter) else image.producer.operands
    return images_needed_by(image) if image.values else ()


def sort_arguments(
    function: Function, arguments: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], dict[str, View]]:
    """Returns the images as Dask arrays, a snapshot of the other arguments, and the views."""
    images, others, views = {}, {}, {}
    for name, value in arguments.items():
        role, is_lazy = function.definition.role(name), isinstance(value, da.Array)
        if is_lazy and (role != "any" or not value.ndim):
            value, is_lazy = value.compute(), False  # compiling can depend on it
        value = as_scalar(value)
        if not holds_pixels(value, role):
            others[name] = value
        elif role == "table":
            others[name] = np.array(_as_numpy(value))
            views[name] = transfers.view_of(others[name])
        else:
            image = value if is_lazy else da.from_array(_as_numpy(value), -1)
            if np.isnan(image.shape).any():
                raise ArgumentError(f"the size of {name} is unknown; call compute_chunk_sizes()")
            images[name] = _without_empty_chunks(image)
            views[name] = transfers.host_view(image.shape, as_dtype(image.dtype))
    return images, others, views


def _has_numpy_chunks(image: Any) -> bool:
    return isinstance(meta_from_array(image), np.ndarray)


def _as_numpy(value: Any) -> Any:
    return transfers.to_host(import_array(value).array)


def _without_empty_chunks(image: Any) -> Any:
    """Drops the empty chunks that slicing and masking leave, since they have no minimum."""
    return image.rechunk([tuple(filter(None, sizes)) or (0,) for sizes in image.chunks])


def _map(
    spec: Specialization,
    images: Mapping[str, Any],
    others: Mapping[str, Any],
    keywords: Mapping[str, Any],
    halo: Any,
) -> list[Any]:
    outputs = [spec.views[each] for each in spec.traced.graph.outputs]
    if any(0 in view.shape for view in outputs):
        return [da.empty(view.shape, dtype=view.dtype.host) for view in outputs]
    lead = max(images.values(), key=lambda image: (image.npartitions, image.ndim))
    runner = ChunkRunner.of(spec, (), None)
    asked = [(extent,) for extent in runner.extents]
    for image in (*images.values(), lead):  # the last one wins
        for axis, chunks in zip(runner.axes_of(image.ndim), image.chunks, strict=True):
            if axis is not None and len(chunks) > 1 and sum(chunks) == runner.extents[axis]:
                asked[axis] = chunks
    runner = ChunkRunner.of(spec, [axis for axis, each in enumerate(asked) if each[1:]], halo)
    grid = [
        ensure_minimum_chunksize(min(max(reach.distance, 1), sum(chunks)), chunks)
        for chunks, reach in zip(asked, runner.reaches, strict=True)
    ]
    image_axes = {name: runner.axes_of(image.ndim) for name, image in images.items()}
    task = _Task(runner, tuple(grid), image_axes, others, keywords)
    widened = [_widened(image, image_axes[name], runner, grid) for name, image in images.items()]
    name = spec.traced.graph.name
    together = da.map_blocks(
        task,
        *widened,
        chunks=(*grid, (1,)),
        meta=np.empty((0,) * (len(grid) + 1), object),
        token=name,
    )
    results = []
    for index, view in enumerate(outputs):
        axes = runner.axes_of(len(view.shape))
        channels = view.shape[axes.index(None)] if None in axes else 1
        meta = meta_from_array(lead, len(grid) + 1, view.dtype.host)
        result = together.map_blocks(
            operator.getitem, index, chunks=(*grid, (channels,)), meta=meta, token=f"{name}-result"
        )
        # Every chunk of the batch computes the whole of a result that has only one sample.
        single = [a not in axes or view.shape[axes.index(a)] == 1 for a in range(len(grid))]
        result = result[tuple(slice(1 if is_single else None) for is_single in single)]
        chunks = (1 if is_single else each for is_single, each in zip(single, asked, strict=True))
        results.append(_as_laid_out(result.rechunk((*chunks, -1)), axes))
    return results


def _widened(
    image: Any, axes: Sequence[int | None], runner: ChunkRunner, grid: Sequence[Chunks]
) -> Any:
    image = _in_common_order(image, axes, len(grid))
    sizes = zip(grid, image.shape, strict=False)
    image = image.rechunk((*(chunks if sum(chunks) == size else -1 for chunks, size in sizes), -1))
    reaches = {
        axis: each for axis, each in enumerate(runner.reaches) if each.distance and grid[axis][1:]
    }
    depth = {axis: reaches[axis].distance if axis in reaches else 0 for axis in range(image.ndim)}
    borders = {
        axis: "periodic" if axis in reaches and reaches[axis].wraps else "none" for axis in depth
    }
    return overlap(image, depth, borders) if reaches else image


def _in_common_order(array: Any, axes: Sequence[int | None], rank: int) -> Any:
    """Gives `array` every axis, with channels last, since Dask matches axes by their order."""
    array = np.moveaxis(array, axes.index(None), -1) if None in axes else array
    return array[tuple(slice(None) if axis in axes else None for axis in (*range(rank), None))]


def _as_laid_out(array: Any, axes: Sequence[int | None]) -> Any:
    """The inverse of `_in_common_order`."""
    array = array[tuple(slice(None) if a in axes else 0 for a in (*range(array.ndim - 1), None))]
    return np.moveaxis(array, -1, axes.index(None)) if None in axes else array


@dataclass(frozen=True)
class _Task:
    runner: ChunkRunner
    grid: tuple[Chunks, ...]
    axes: Mapping[str, Sequence[int | None]]
    others: Mapping[str, Any]
    keywords: Mapping[str, Any]

    def __call__(self, *blocks: Any, block_id: tuple[int, ...]) -> list[Any]:
        runner, chunks, origins = self.runner, [], []
        for sizes, index, reach in zip(self.grid, block_id, runner.reaches, strict=False):
            start = sum(sizes[:index])
            chunks.append(range(start, start + sizes[index]))
            is_widened = index or (reach.wraps and sizes[1:])
            origins.append(start - reach.distance if is_widened else start)
        spans = runner.spans(chunks)
        images = {
            name: runner.cut(_as_laid_out(block, axes), spans, origins)
            for (name, axes), block in zip(self.axes.items(), blocks, strict=True)
        }
        with as_a_task():
            results = runner.run({**images, **self.others}, spans, **self.keywords)
        return [_in_common_order(each, runner.axes_of(each.ndim), len(spans)) for each in results]
