"""Rewriting a graph so that a chunk of an image sees the whole image's positions and size."""

import dataclasses
from collections.abc import Mapping

from tilewise.call.chunked.halo_check import offset_within
from tilewise.call.chunked.reach import gathers_along
from tilewise.call.chunked.spans import Span
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Graph, Image, Uniform
from tilewise.ir.traverse import redirected, renamed, walk
from tilewise.schedule.halos import stages_behind


def span_uniforms(axis: int, span: Span, extent: int) -> dict[str, int]:
    """The values of the uniforms that `Relocation` adds. No parameter can have these names."""
    numbers = {"origin": span.first.start, "seam": len(span.first), "gap": span.gap, "size": extent}
    return {f"#{name}{axis}": number for name, number in numbers.items()}


class Relocation:
    def __init__(
        self, graph: Graph, positions: Mapping[int, Expr], halos: Mapping[int, int]
    ) -> None:
        """`positions` has the position along each axis that is cut."""
        self._positions, self._halos = positions, halos
        self.uniforms: dict[str, Uniform] = {}
        """By their names in `span_uniforms`."""
        self._stages: dict[Image, Image] = {}
        became: dict[Expr, Expr] = {}
        for stage in stages_behind(graph.outputs):
            for expr in walk(stage.values, became):
                became[expr] = self._moved(expr, tuple(became[each] for each in expr.args))
            values = tuple(became[each] for each in stage.values)
            self._stages[stage] = dataclasses.replace(stage, values=values)
        self.graph = dataclasses.replace(
            graph,
            outputs=tuple(self._stages[each] for each in graph.outputs),
            names=renamed(graph.names, became),
        )

    def _moved(self, expr: Expr, args: tuple[Expr, ...]) -> Expr:
        if expr.op in ("position", "extent") and expr.attr.number in self._positions:
            axis = expr.attr.number
            return self._in_whole(axis) if expr.op == "position" else self._number("size", axis)
        if not expr.is_read:
            return build.rebuild(expr, args)
        indices = list(args)
        for axis, position in self._positions.items() if expr.op == "read_at" else ():
            is_free = gathers_along(expr, axis)
            indices[axis] = self._in_chunk(args[axis], axis) if is_free else position
        moved = node(expr.op, expr.dtype, tuple(indices), expr.attr)
        return redirected(moved, self._stages.get(expr.attr.image, expr.attr.image))

    def _number(self, name: str, axis: int) -> Expr:
        like = self._positions[axis]
        fresh = Uniform(f"{name}{axis}", like.dtype, (int(name == "size"), like.bounds[1]))
        return node("uniform", like.dtype, attr=self.uniforms.setdefault(f"#{fresh.name}", fresh))

    def _in_whole(self, axis: int) -> Expr:
        position = self._positions[axis]
        before_seam = build.lt(position, self._number("seam", axis))
        skipped = build.select(before_seam, 0, self._number("gap", axis))
        moved = build.add(build.add(position, self._number("origin", axis)), skipped)
        return build.minimum(moved, position.bounds[1])  # the range that types were chosen for

    def _in_chunk(self, index: Expr, axis: int) -> Expr:
        offset, _ = offset_within(index, self._in_whole(axis), self._halos[axis])
        return build.add(self._positions[axis], offset)
