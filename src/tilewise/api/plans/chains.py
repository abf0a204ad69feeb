"""Seeing any axis of any arrays as the rows or the columns of a geometry.

Pointwise work does not care which axis is which, so axes are sorted and merged as memory suggests.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from tilewise.api.plans.axes import Axis, axes_in, merged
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


def geometry_from(
    arrays: Mapping[Image, Placement], column: Axis, inner: Axis | None, row: Axis, *batch: Axis
) -> Geometry:
    """The axes come innermost first, but `inner` is interleaved with the columns."""
    interleave = inner.extent if inner else 1
    batch, strides = batch[::-1] or (Axis(1, (0,) * len(arrays)),), {}
    for place, (image, placement) in enumerate(arrays.items()):
        channel = placement.strides[CHANNEL] if image.planes > 1 else 0
        step, period = column.strides[place], 0
        if step == 0 and column.extent != 1:
            period = interleave if inner and inner.strides[place] else 1
        elif column.extent == 1 or inner:
            step = 1
        steps = tuple(each.strides[place] for each in batch)
        strides[image] = Strides(
            steps, 0, row.strides[place], step, channel, placement.skew, period
        )
    extents = tuple(each.extent for each in batch)
    return Geometry(extents, 1, row.extent, column.extent, interleave, strides)


def arrange(grid: Shape, axis: int, arrays: Mapping[Image, Placement]) -> Arranged:
    """The last of `arrays` is the one whose order is followed."""
    axes = axes_in(grid, (each.strides for each in arrays.values()))
    scanned, unit = axes.pop(axis), Axis(1, (0,) * len(arrays))
    order = sorted(range(len(axes)), key=lambda number: abs(axes[number].strides[-1]))
    others = merged(axes, order[::-1])[::-1]
    geometry = functools.partial(geometry_from, arrays)
    inner = None
    if others and (scanned.extent == 1 or abs(others[0].strides[-1]) < abs(scanned.strides[-1])):
        inner = others.pop(0)
        if not _interleaves(inner, scanned):
            return Arranged(geometry(inner, None, scanned, *others), True)
    rows, *batch = others or [unit]
    whole = scanned._replace(extent=scanned.extent * rows.extent)
    joined = geometry(whole, inner, unit, *batch) if others and rows.continues(scanned) else None
    return Arranged(geometry(scanned, inner, rows, *batch), False, joined)


def _interleaves(inner: Axis, outer: Axis) -> bool:
    """Whether each array is packed, or else is the same all along `outer`."""
    is_few = not isinstance(inner.extent, Formula) and inner.extent <= MOST_INTERLEAVED
    ways = (1, inner.extent), (1, 0), (0, 0)
    pairs = zip(inner.strides, outer.strides, strict=True)
    return is_few and outer.extent != 1 and all(pair in ways for pair in pairs)
