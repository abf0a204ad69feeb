"""Whether a call can be made on blocks of an image, as if each were an image of its own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewise.call.function import Function
from tilewise.call.operands import Operands
from tilewise.ir.graph import AXES
from tilewise.ir.traverse import walk
from tilewise.language.dependencies import SHAPE
from tilewise.schedule.halos import stages_behind


class Halo(NamedTuple):
    """What a block needs around it, along each spatial axis."""

    widths: tuple[int, ...]
    multiple: int
    """A widened block must start at a multiple of this, where the function's tiles do."""
    wraps: bool


def halo_of(function: Function, args: Sequence[Any], options: Mapping[str, Any]) -> Halo | None:
    """None if a pixel's result depends on where it is, or on pixels at any distance."""
    from tilewise.call.chunked.reach import is_local, reach_of

    given, keywords = function.bind(args, options)
    made = function.specialize(Operands(function.definition, given, keywords))
    graph = made.traced.graph
    if SHAPE in made.pinned or not is_local(graph):
        return None
    values = (value for stage in stages_behind(graph.outputs) for value in stage.values)
    if any(each.op in ("position", "extent", "read_at") for each in walk(values)):
        return None
    rank = sum(letter in "DHW" for letter in made.arrangement.layout)
    reaches = [reach_of(graph, axis, {}) for axis in AXES[-rank:]]
    return Halo(
        tuple(each.distance for each in reaches),
        math.lcm(*(each.multiple for each in reaches)),
        any(each.wraps for each in reaches),
    )
