"""A tile reduction in a fragment shader: each pixel is drawn, and ORs itself into its tile."""

import dataclasses

from tilewise.call.specialize import Specialization
from tilewise.dtypes import BOOL
from tilewise.ir import build
from tilewise.ir.graph import COLUMN, ROW, Image, copy_of
from tilewise.ir.operations import Reduction
from tilewise.plan.target import not_a_tile_or
from tilewise.schedule.fusion import storage_type


def is_reduced(image: Image) -> bool:
    """Whether it has the size of a reduction's result. Such an image is a buffer, not a texture."""
    return bool(image.like) and all(isinstance(each.maker, Reduction) for each in image.like)


def with_a_target(made: Specialization) -> Specialization:
    """A draw needs a target. If only tiles are returned, the pixels in them become one."""
    graph = made.traced.graph
    reductions = [each for each in graph.operations if isinstance(each, Reduction)]
    for each in reductions:
        ors = each.monoid.name == "or" or (each.monoid.name, each.monoid.dtype) == ("max", BOOL)
        if not (ors and each.tiles.keys() <= {ROW, COLUMN} and len(reductions) == 1):
            raise not_a_tile_or(graph.name)
    if not reductions or not all(map(is_reduced, graph.outputs)):
        return made
    (operand,) = reductions[0].operands
    drawn = operand if operand.values else copy_of(operand)
    dtype = storage_type(drawn.dtype, drawn.values)
    values = tuple(build.convert(each, dtype) for each in drawn.values)
    drawn = dataclasses.replace(drawn, name="drawn", dtype=dtype, values=values)
    graph = dataclasses.replace(graph, outputs=(*graph.outputs, drawn))
    views = {made.traced.sources[i]: v for i, v in made.views.items() if i in made.traced.sources}
    traced = dataclasses.replace(made.traced, graph=graph)
    return Specialization.of(traced, made.guard, made.pinned, made.arrangement, views)
