"""How far from a pixel its value can depend on the inputs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tilewise.errors import ArgumentError
from tilewise.ir.bounds import magnitude
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Graph, Image
from tilewise.ir.operations import TileMap
from tilewise.schedule.halos import stages_behind


class Reach(NamedTuple):
    distance: int = 0
    """In pixels, and the same both ways, since a border can reflect a read to the other side."""
    wraps: bool = False
    multiple: int = 1
    """Tiles lie at multiples of this, and so must a chunk. `distance` allows for the rounding."""


def is_local(graph: Graph) -> bool:
    """Whether `reach_of` knows all that a pixel depends on."""
    return all(
        isinstance(each, TileMap) and not (each.operands[0].values or each.operands[0].maker)
        for each in graph.operations
    )


def gathers_along(read: Expr, axis: int) -> bool:
    index = read.args[axis]
    return read.op == "read_at" and not (index.op == "position" and index.attr.number == axis)


def reach_of(graph: Graph, axis: int, halos: Mapping[int, int]) -> Reach:
    """The graph's reach along `axis`. `halos` bounds each gather, on the user's word."""
    distances: dict[Image, int] = {}
    wraps, multiple = False, 1
    for each in (each for each in graph.operations if isinstance(each, TileMap)):
        distance = distances[each.results[0]] = each.tile[axis] - 1 + max(each.halo[axis])
        wraps |= bool(distance) and each.border.mode == "wrap"
        multiple = math.lcm(multiple, each.tile[axis])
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
                raise ArgumentError(
                    f"{graph.name} cannot be run in chunks, because it reads "
                    f"{read.attr.image.name} at a computed position, which could be anywhere; "
                    "say how many pixels away it can be with halo=, or keep each image in one chunk"
                )
            distances[stage] = max(distances[stage], step + distances.get(read.attr.image, 0))
            wraps |= bool(step and read.attr.border and read.attr.border.mode == "wrap")
    furthest = max(distances[output] for output in graph.outputs)
    return Reach(furthest + multiple - 1, wraps, multiple)
