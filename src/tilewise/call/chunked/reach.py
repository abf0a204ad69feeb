"""How far from a pixel its value can depend on the inputs, and so which pixels a chunk needs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewise.call.chunked.spans import Span
from tilewise.errors import ArgumentError
from tilewise.ir.bounds import magnitude
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Graph, Image
from tilewise.ir.operations import Correlation, TileMap
from tilewise.ir.traverse import walk
from tilewise.schedule.halos import stages_behind


class Reach(NamedTuple):
    distance: int = 0
    """In pixels, and the same both ways, since a border can reflect a read to the other side."""
    wraps: bool = False
    multiple: int = 1
    """Tiles lie at multiples of this, and so must a chunk. `distance` allows for the rounding."""


class UnknownReach(ArgumentError):
    """A read by position could need any pixel of an image that is cut into chunks."""

    @classmethod
    def of(cls, function: str, image: str, takes_halo: bool = True) -> "UnknownReach":
        return cls(
            f"{function} cannot be run in chunks, because it reads {image} at a computed position, "
            "which could be anywhere; "
            + "say how many pixels away it can be with halo=, or " * takes_halo
            + "keep each image that it reads so in one chunk"
        )


def has_one_size(graph: Graph) -> bool:
    """Whether every stage can be cut as the call's images are, and does not know its sample."""
    return dataclasses.replace(graph, operations=()).is_plain


def is_local(graph: Graph) -> bool:
    """Whether a chunk of a result can be computed from chunks of the arguments in one step."""
    if not has_one_size(graph):
        return not graph.operations
    return all(
        isinstance(each, TileMap | Correlation)
        and not (each.operands[0].values or each.operands[0].producer)
        and not (isinstance(each, TileMap) and any(leaf.op == "extent" for leaf in each.leaves))
        for each in graph.operations
    )


def expressions_in(graph: Graph) -> list[Expr]:
    """The nodes of the stages behind the graph's outputs, operands first."""
    return walk(value for stage in stages_behind(graph.outputs) for value in stage.values)


def gathers_along(read: Expr, axis: int) -> bool:
    index = read.args[axis]
    return read.op == "read_at" and not (index.op == "position" and index.attr.number == axis)


def reach_of(graph: Graph, axis: int, halos: Mapping[int, int]) -> Reach:
    """The graph's reach along `axis`. `halos` bounds each gather, on the user's word."""
    distances: dict[Image, int] = {}
    wraps, multiple = False, 1
    for each in (each for each in graph.operations if isinstance(each, TileMap)):
        distance = distances[each.results[0]] = each.tile[axis] - 1 + max(each.halo[axis])
        wraps |= bool(distance) and each.border.along(axis) == "wrap"
        multiple = math.lcm(multiple, each.tile[axis])
    for wide in (each for each in graph.operations if isinstance(each, Correlation)):
        before = wide.anchor[axis]
        distance = distances[wide.results[0]] = max(before, wide.problem.window[axis] - 1 - before)
        wraps |= bool(distance) and wide.border.along(axis) == "wrap"
    for stage, reads in stages_behind(graph.outputs).items():
        distances[stage] = 0
        for read in reads:
            if read.op == "read":
                step = magnitude(read.args[axis].bounds)
            elif not gathers_along(read, axis):
                step = 0
            elif axis in halos:
                step = halos[axis]
            else:
                raise UnknownReach.of(graph.name, read.attr.image.name)
            distances[stage] = max(distances[stage], step + distances.get(read.attr.image, 0))
            wraps |= bool(step and read.attr.border and read.attr.border.along(axis) == "wrap")
    furthest = max(distances[output] for output in graph.outputs)
    return Reach(furthest + multiple - 1, wraps, multiple)


class ChunkSpan(NamedTuple):
    """The pixels within reach of a chunk, in the image's order.

    Under `wrap`, a chunk near one edge needs pixels from the other. It then gets the image with
    its middle cut out: both its ends are real edges, where any mixture of borders comes out right.
    """

    chunk: range
    pixels: Span

    @classmethod
    def around(cls, chunk: range, extent: int, reach: Reach) -> "ChunkSpan":
        start, stop = chunk.start - reach.distance, chunk.stop + reach.distance
        if not reach.wraps or (start >= 0 and stop <= extent):
            return cls(
                chunk, Span(range(max(start + -start % reach.multiple, 0), min(stop, extent)))
            )
        if stop - start >= extent:
            return cls(chunk, Span(range(extent)))
        start, stop = start % extent, stop % extent
        return cls(chunk, Span(range(stop), range(start + (stop - start) % reach.multiple, extent)))

    @property
    def core(self) -> slice:
        """Where the chunk itself lies among the span's pixels."""
        return self.pixels.place_of(self.chunk)

    def taken_from(self, array: Any, axis: int, origin: int, extent: int) -> Any:
        """Takes the span from `array`, which starts at `origin` and wraps past the edges."""
        first, second = self.pixels
        start, stop = first.start - origin, first.stop - origin
        if not second and start >= 0 and stop <= array.shape[axis]:
            return array[(slice(None),) * axis + (slice(start, stop),)]
        pixels = np.concatenate([np.arange(each.start, each.stop) for each in self.pixels])
        return array.take((pixels - origin) % extent, axis)
