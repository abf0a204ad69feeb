"""A tile reduction in a fragment shader: each pixel is drawn, and ORs itself into its tile."""

import dataclasses

from tilewise.call.specialize import Specialization
from tilewise.dtypes import BOOL
from tilewise.errors import ArgumentError
from tilewise.ir import build
from tilewise.ir.graph import COLUMN, ROW, Image, copy_of
from tilewise.ir.operations import Reduction
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.groups import Group


def is_reduced(image: Image) -> bool:
    """Whether it has the size of a reduction's result. Such an image is a buffer, not a texture."""
    return bool(image.like) and all(isinstance(each.maker, Reduction) for each in image.like)


def _refusal(name: str) -> ArgumentError:
    return ArgumentError(
        f'a fragment shader can only take the "or" of each tile, for {name} to return as it is, '
        'in at most 32 bits; use stage="compute"'
    )


def with_a_target(made: Specialization) -> Specialization:
    """A draw needs a target. If only tiles are returned, the pixels in them become one."""
    graph = made.traced.graph
    reductions = [each for each in graph.operations if isinstance(each, Reduction)]
    for each in reductions:
        ors = each.monoid.name == "or" or (each.monoid.name, each.monoid.dtype) == ("max", BOOL)
        if not (ors and each.tiles.keys() <= {ROW, COLUMN} and len(reductions) == 1):
            raise _refusal(graph.name)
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


def check_sink(group: Group) -> None:
    sink = group.sink
    assert sink is not None
    # Anything but a change of type would have to wait for the whole tile.
    dtype = group.targets[-1].dtype
    held = (build.cast(build.cast(each, dtype), dtype.arithmetic) for each in sink.totals)
    as_they_are = sink.totals, tuple(held)
    if dtype.size > 4 or dtype.is_float or sink.finished not in as_they_are:
        raise _refusal(group.name)
