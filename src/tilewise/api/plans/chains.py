"""Seeing any axis of any arrays as the rows or the columns of a geometry.

Pointwise work does not care which axis is which, so axes are sorted and merged as memory suggests.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from tilewise.api.plans.placements import Placement
from tilewise.ir.formulas import Formula
from tilewise.ir.stages import CHANNEL, Image, Shape
from tilewise.schedule.geometry import Geometry, Strides

MOST_INTERLEAVED = 4
"""With more values than this to a position, a scan runs down columns."""


class Arranged(NamedTuple):
    geometry: Geometry
    down: bool
    joined: Geometry | None = None
    """The rows laid end to end, if that is how they lie."""


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """One for each array."""

    def continues(self, inner: "Axis") -> bool:
        return self.strides == tuple(stride * inner.extent for stride in inner.strides)


def geometry_from(
    arrays: Mapping[Image, Placement], column: Axis, interleave: int, row: Axis, *batch: Axis
) -> Geometry:
    """The axes come innermost first."""
    batch, strides = batch[::-1] or (Axis(1, (0,) * len(arrays)),), {}
    for place, (image, placement) in enumerate(arrays.items()):
        channel = placement.strides[CHANNEL] if image.planes > 1 else 0
        step = column.strides[place] if column.extent != 1 and interleave == 1 else 1
        steps = tuple(each.strides[place] for each in batch)
        strides[image] = Strides(steps, 0, row.strides[place], step, channel, placement.skew)
    extents = tuple(each.extent for each in batch)
    return Geometry(extents, 1, row.extent, column.extent, interleave, strides)


def arrange(grid: Shape, axis: int, arrays: Mapping[Image, Placement]) -> Arranged:
    """The last of `arrays` is the one whose order is followed."""
    axes = [Axis(n, tuple(p.strides[a] for p in arrays.values())) for a, n in enumerate(grid)]
    scanned, unit = axes.pop(axis), Axis(1, (0,) * len(arrays))
    others: list[Axis] = []
    for each in sorted(axes, key=lambda each: abs(each.strides[-1])):
        if others and each.continues(others[-1]):
            others[-1] = others[-1]._replace(extent=others[-1].extent * each.extent)
        elif each.extent != 1:
            others.append(each)

    geometry = functools.partial(geometry_from, arrays)
    interleave = 1
    if others and (scanned.extent == 1 or abs(others[0].strides[-1]) < abs(scanned.strides[-1])):
        inner = others.pop(0)
        is_few = not isinstance(inner.extent, Formula) and inner.extent <= MOST_INTERLEAVED
        if not (is_few and set(inner.strides) == {1} and scanned.continues(inner)):
            return Arranged(geometry(inner, 1, scanned, *others), True)
        interleave = inner.extent
    rows, *batch = others or [unit]
    whole = scanned._replace(extent=scanned.extent * rows.extent)
    joined = (
        geometry(whole, interleave, unit, *batch) if others and rows.continues(scanned) else None
    )
    return Arranged(geometry(scanned, interleave, rows, *batch), False, joined)
