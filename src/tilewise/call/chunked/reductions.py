"""Calls with operations on Dask arrays: stencils chunk by chunk, with operations between them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np

from tilewise.call.chunked.chunk_sizes import in_whole_tiles
from tilewise.call.chunked.dask_regions import LazyArray, map_regions
from tilewise.call.chunked.frames import is_gather
from tilewise.call.chunked.regions import grouped_by_shape
from tilewise.call.chunked.runner import pickle_trace, unpickled_function
from tilewise.call.chunked.scatter import Binning, scattered
from tilewise.call.layouts import Arrangement
from tilewise.call.specialize import Specialization
from tilewise.call.transfers import host_view
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import ArgumentError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import AXES, BATCH, CHANNEL, Graph, Image, Operation, copy_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import Reduction, Scan, Scatter, TileMap, TileSizes
from tilewise.ir.shapes import axes_of
from tilewise.ir.traverse import redirected, rewrite, walk
from tilewise.runtime.cpu.threads import as_a_task
from tilewise.schedule.fusion import storage_type


class StagedCall:
    """Computes a graph's images as Dask arrays, with all the call's batch and spatial axes."""

    def __init__(
        self,
        spec: Specialization,
        images: Mapping[str, Any],
        run: Callable[[Specialization, Mapping[str, Any]], list[Any]],
        keywords: Mapping[str, Any],
    ) -> None:
        """`run` maps a call that `is_local` over chunks."""
        self.spec, self.graph, self.shapes = spec, spec.traced.graph, spec.shapes()
        self.run, self.keywords, self.layout = run, keywords, spec.arrangement.layout
        sources = spec.traced.sources.items()
        self.arguments = {each: images[name] for each, name in sources if isinstance(each, Image)}
        self.arrays: dict[Image, Any] = {}

    def _axes(self, image: Image) -> tuple[int, ...]:
        return axes_of(self.layout, image.channels is not None)

    def _shape(self, image: Image) -> tuple[int, ...]:
        return tuple(self.shapes(image)[axis] for axis in self._axes(image))

    def outputs(self) -> list[Any]:
        return [
            self._array(each)[
                tuple(0 if a in each.dropped else slice(None) for a in self._axes(each))
            ]
            for each in self.graph.outputs
        ]

    def _array(self, image: Image) -> Any:
        if image in self.arguments:
            return self.arguments[image].reshape(self._shape(image))
        if image not in self.arrays:
            ways: dict[type, Callable[[Image], Any]] = {
                Reduction: self._reduced,
                Scan: self._scanned,
                Scatter: self._scattered,
                TileMap: self._tiled,
            }
            self.arrays[image] = ways.get(type(image.producer), self._mapped)(image)
        return self.arrays[image]

    def _mapped(self, image: Image) -> Any:
        """Maps a stage over chunks. Operands of another size are computed first, and broadcast."""
        size = self.shapes(image)
        inputs: dict[Image, Image] = {}

        @functools.cache
        def rebuilt(stage: Image) -> Image:
            if stage.values and self.shapes(stage)[:CHANNEL] == size[:CHANNEL]:
                values = rewrite(stage.values, rule)
                return Image(stage.name, stage.dtype, stage.channels, values)
            dtype = as_dtype(self._array(stage).dtype)
            inputs[stage] = Image(f"image{len(inputs)}", dtype, stage.channels)
            return inputs[stage]

        def rule(expr: Expr) -> Expr:
            if expr.op == "extent" and expr.attr.like:
                return build.const(self.shapes.like(expr.attr.like)[expr.attr.number], expr.dtype)
            return redirected(expr, rebuilt(expr.attr.image)) if expr.is_read else expr

        output = rebuilt(image)
        for each in image.like:  # which give it its size, though it may not read them
            rebuilt(each)
        if image not in self.graph.outputs:
            output = dataclasses.replace(output, dtype=storage_type(image.dtype, image.values))
        arrays = {}
        for stage, argument in inputs.items():
            pairs = zip(self._axes(stage), self._shape(stage), strict=True)
            shape = [extent if axis == CHANNEL else size[axis] for axis, extent in pairs]
            arrays[argument.name] = da.broadcast_to(self._array(stage), shape)
        return self._run(self._traced(output, [*inputs.values()], ()), arrays)

    def _tiled(self, result: Image) -> Any:
        assert isinstance(result.producer, TileMap)
        operand, *captured = result.producer.operands
        array = self._array(operand)
        source = Image("pixels", as_dtype(array.dtype), operand.channels)
        captured = [dataclasses.replace(each, like=frozenset([source])) for each in captured]
        if any(map(_needs_other_images, walk(v for each in captured for v in each.values))):
            raise ArgumentError(
                f"{self.graph.name} cannot be run in chunks, because the function of its "
                "tw.map_tiles captures another image or its size; call tw.map_tiles on its own"
            )
        operation = dataclasses.replace(result.producer, operands=(source, *captured))
        output = copy_of(operation.add_result(result.name, result.dtype, result.channels))
        return self._run(self._traced(output, [source], (operation,)), {source.name: array})

    def _run(self, traced: Any, arrays: Mapping[str, Any]) -> Any:
        views = {name: host_view(each.shape, as_dtype(each.dtype)) for name, each in arrays.items()}
        arrangement = Arrangement.of(views, self.layout)
        spec = Specialization.of(
            traced, self.spec.guard, frozenset(), arrangement, views, self.spec.numbers
        )
        return self.run(spec, arrays)[0]

    def _traced(
        self, output: Image, inputs: Sequence[Image], operations: tuple[Operation, ...]
    ) -> Any:
        traced = self.spec.traced
        reduces = any(isinstance(each, Reduction | Scan) for each in operations)
        others: dict[Any, str] = {
            s: n for s, n in traced.sources.items() if not (isinstance(s, Image) or reduces)
        }
        graph = Graph(
            self.graph.name, self.graph.rank, (output,), self.graph.channels_alike, {}, operations
        )
        sources = others | {each: each.name for each in inputs}
        return dataclasses.replace(traced, graph=graph, sources=sources, several=False)

    def _task(
        self, model: Reduction, tiles: TileSizes, types: tuple[DType, DType], mean: int
    ) -> "_Task":
        """Builds a task that reduces a chunk with `model`'s monoid, from and to these `types`."""
        source = Image("values", types[0], model.operands[0].channels)
        operation = Reduction((source,), model.monoid, tiles, mean)
        return self._alone(operation, types[1])

    def _alone(self, operation: Operation, dtype: DType) -> "_Task":
        """Builds a task that runs only `operation`, whose operand is the chunk."""
        (source,) = operation.operands
        output = copy_of(operation.add_result("totals", dtype, source.channels))
        packed = pickle_trace(self._traced(output, [source], (operation,)), {})
        return _Task(packed, self.layout, self.keywords)

    def _scanned(self, result: Image) -> Any:
        operation = result.producer
        assert isinstance(operation, Scan)
        (operand,) = operation.operands
        axes = self._axes(operand)
        whole = {dim: -1 for dim, axis in enumerate(axes) if axis in (operation.axis, CHANNEL)}
        array = self._array(operand).rechunk(whole)
        source = Image("values", as_dtype(array.dtype), operand.channels)
        task = self._alone(dataclasses.replace(operation, operands=(source,)), result.dtype)
        return array.map_blocks(task, meta=_meta(array, result.dtype))

    def _scattered(self, result: Image) -> Any:
        operation = result.producer
        assert isinstance(operation, Scatter)
        index, number = operation.operands[0], operation.results.index(result)
        has_channels = bool(index.channels) or result.channels == 1  # one channel is no plane
        axes = axes_of(self.shapes.layout, has_channels, index.dropped, index.order)
        values, own = operation.operands[1 + number], self.shapes.axes_of(result)
        tiles = tuple(operation.tiles.get(axis, 1) for axis in axes)
        lengths, kept = self.shapes.in_order(result), sum(map(bool, tiles))
        if 0 in lengths:
            return da.empty(self._shape(result), dtype=result.dtype.host)
        letters = iter("DHW"[-sum(axis in AXES for axis in axes) :])
        layout = "".join(next(letters) if axis in AXES else "N" for axis in axes)
        layout = layout if set(layout) != {"N"} else layout[1:] + "W"
        op, count = operation.ops[number], math.prod(lengths[kept:])
        first, *others = {*values.values}
        is_constant = first.op == "const" and not others
        bins = scattered(
            _with_axes(self._array(index), self._axes(index), axes),
            first.attr
            if is_constant
            else _with_axes(self._array(values), self._axes(values), axes),
            Binning(op, result.dtype.host, count, tiles, layout),
            self.keywords,
        )
        bins = bins[tuple(slice(None) if tile else 0 for tile in tiles)]
        return _with_axes(bins.reshape(lengths), own, self._axes(result))

    def _reduced(self, result: Image) -> Any:
        operation = result.producer
        assert isinstance(operation, Reduction)
        (operand,), tiles = operation.operands, operation.tiles
        array, axes = self._array(operand), self._axes(operand)
        sides = {axes.index(axis): tile for axis, tile in tiles.items()}
        if any(sides.values()) or 0 in array.shape:
            array = array.rechunk(
                {p: in_whole_tiles(array.chunks[p], tile) for p, tile in sides.items()}
            )
            chunks = [
                tuple(ceiling(n, tile) if (tile := sides.get(dim, 1)) else 1 for n in sizes)
                for dim, sizes in enumerate(array.chunks)
            ]
            types = as_dtype(array.dtype), result.dtype
            task = self._task(operation, tiles, types, operation.averages)
            array = array.map_blocks(task, chunks=chunks, meta=_meta(array, result.dtype))
        else:
            array = self._whole(operation, array, axes)
        return array[
            tuple(0 if a == CHANNEL and not result.channels else slice(None) for a in axes)
        ]

    def _whole(self, operation: Reduction, array: Any, axes: Sequence[int]) -> Any:
        """Reduces whole axes one at a time, last first, so that values combine in array order."""
        result = operation.results[0]
        count = math.prod(array.shape[axes.index(a)] for a in operation.tiles)
        held = operation.monoid.dtype if operation.averages else result.dtype
        for axis in reversed([*operation.tiles]):
            first, later = (
                self._task(operation, {axis: None}, (dtype, held), 0)
                for dtype in (as_dtype(array.dtype), held)
            )
            dim, meta = axes.index(axis), _meta(array, held)
            array = da.reduction(array, first, later, dim, True, held.host, meta=meta)
        if operation.averages:
            mean = array.astype(np.float64) / (count * operation.averages)
            return mean.astype(result.dtype.host)
        return array


class StagedRegions(StagedCall):
    """The same for images that differ in size. Only operands and results have every axis."""

    def __init__(
        self,
        spec: Specialization,
        images: Mapping[str, Any],
        run: Callable[[Specialization, Mapping[str, Any]], list[Any]],
        keywords: Mapping[str, Any],
        others: Mapping[str, Any],
        halo: Any,
    ) -> None:
        super().__init__(spec, images, run, keywords)
        spare_axes = len(self.shapes.call) - BATCH - self.layout.count("N")
        self.layout += "C" * ("C" not in self.layout) + "N" * spare_axes
        self._map = functools.partial(
            map_regions, spec, array_of=self._lazy, others=others, keywords=keywords, halo=halo
        )

    def outputs(self) -> list[Any]:
        results: dict[Image, Any] = {}
        for outputs in grouped_by_shape(self.spec):
            results.update(zip(outputs, self._map(outputs), strict=True))
        return [results[each] for each in self.graph.outputs]

    def _lazy(self, array: Image) -> LazyArray:
        if array in self.arguments:
            return self.arguments[array], self.spec.axes_of(array)
        return self._array(array), self._axes(array)

    def _mapped(self, image: Image) -> Any:
        dtype, order = storage_type(image.dtype, image.values), axes_of(self.layout, True)
        stored = dataclasses.replace(image, dtype=dtype, dropped=frozenset(), order=order)
        return self._map([stored])[0]


def _with_axes(array: Any, axes: Sequence[int], wanted: Sequence[int]) -> Any:
    """Transposes `array` from `axes` to `wanted`. An axis that only one of them has is 1 long."""
    array = array[tuple(slice(None) if axis in wanted else 0 for axis in axes)]
    shared = [axis for axis in axes if axis in wanted]
    array = array.transpose([shared.index(axis) for axis in wanted if axis in shared])
    return array[tuple(slice(None) if axis in shared else None for axis in wanted)]


def _needs_other_images(expr: Expr) -> bool:
    return is_gather(expr) or expr.op == "extent"


def _meta(array: Any, dtype: DType) -> Any:
    return da.utils.meta_from_array(array, dtype=dtype.host)


@dataclasses.dataclass(frozen=True)
class _Task:
    packed: bytes
    layout: str
    keywords: Mapping[str, Any]

    def __call__(self, block: Any, **_: Any) -> Any:
        with as_a_task():
            return unpickled_function(self.packed, self.layout)(values=block, **self.keywords)
