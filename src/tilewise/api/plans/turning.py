"""Renaming a group's axes, so that a kernel which goes down the rows can go along any axis."""

import dataclasses
from collections.abc import Sequence

from tilewise.api.plans.placements import Placement, geometry_of
from tilewise.api.plans.planner import Planner
from tilewise.ir.expr import Expr, node
from tilewise.ir.stages import AXES, CHANNEL, ROW, Shape
from tilewise.lower.signature import Signature
from tilewise.schedule.geometry import Geometry
from tilewise.schedule.groups import Group
from tilewise.schedule.staging import rewritten


class Turning:
    """`along` becomes the axis that rows are numbered on, and `across` that of the columns."""

    def __init__(self, planner: Planner, grid: Shape, along: int, across: int) -> None:
        self._planner = planner
        spare = (axis for axis in AXES if axis not in (along, across))
        depth, rest = next(spare), range(CHANNEL, len(grid))
        others = [next(spare) if axis in (along, across) else axis for axis in rest]
        self._order = (depth, along, across, *others)
        self.grid = self._turned(grid)

    def _turned(self, by_axis: Sequence[int]) -> Shape:
        return tuple(by_axis[axis] for axis in self._order)

    def group(self, group: Group) -> Group:
        """Of one phase."""

        def rule(expr: Expr) -> Expr:
            if expr.op in ("read", "read_at"):  # a batch axis stands in for rows that it lacks
                args = tuple(expr.args[a if a in AXES else ROW] for a in self._order[:CHANNEL])
                return node(expr.op, expr.dtype, args, expr.attr)
            if expr.op in ("position", "extent"):
                number = expr.attr.number
                number = self._order.index(number) if number in self._order[:CHANNEL] else 0
                return node(expr.op, expr.dtype, attr=expr.attr._replace(number=number))
            return expr

        return dataclasses.replace(rewritten(group, rule), rank=max(group.rank, 2))

    def signature(self, group: Group, may_flatten: bool = True) -> tuple[Signature, Geometry]:
        """For a turned group whose arrays have homes."""
        planner = self._planner
        placed = {}
        for array in (*group.inputs, *group.targets):
            shape, strides, skew = planner.placement(array)
            placed[array] = Placement(self._turned(shape), self._turned(strides), skew)
        may_flatten &= planner.interleave > 1
        geometry = geometry_of(self.grid, placed, may_flatten)
        return planner.signature(group, geometry), geometry
