"""Seeing any axis of any arrays as the rows or the columns of a geometry.

Pointwise work does not care which axis is which, so axes are sorted and merged as memory suggests.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from tilewise.ir.graph import Image, Shape
from tilewise.ir.symbolic_int import Formula
from tilewise.plan.placements import JointAxis, Placement, axes_in, geometry_from, merged, runs_of
from tilewise.schedule.geometry import Geometry
from tilewise.targets.limits import CpuLimits, Limits

SHORT_ROW = 256
"""Rows of fewer elements leave lanes or threads idle, and are worth joining."""
_WORTH_GATHERING = 32


class Arranged(NamedTuple):
    geometry: Geometry
    down: bool
    joined: Geometry | None = None
    """The rows laid end to end, if that is how they lie."""


def _in_order(axes: Sequence[JointAxis]) -> list[JointAxis]:
    """Merged, with the last array's innermost first."""
    order = sorted(range(len(axes)), key=lambda number: abs(axes[number].strides[-1]))
    return merged(axes, order[::-1])[::-1]


def arrange(grid: Shape, axis: int, arrays: Mapping[Image, Placement], limits: Limits) -> Arranged:
    """For a scan along `axis`. The last of `arrays` is the one whose order is followed."""
    axes = axes_in(grid, (each.strides for each in arrays.values()))
    scanned, unit = axes.pop(axis), JointAxis(1, (0,) * len(arrays))
    others, geometry = _in_order(axes), functools.partial(geometry_from, arrays)
    inner = None
    if others and (scanned.extent == 1 or abs(others[0].strides[-1]) < abs(scanned.strides[-1])):
        inner = others.pop(0)
        if _is_better_outside(inner, scanned, limits):
            return Arranged(geometry(scanned, None, inner, *others), False)
        if not _interleaves(inner, scanned, limits):
            return Arranged(geometry(inner, None, scanned, *others), True)
    rows, *batch = others or [unit]
    whole = scanned._replace(extent=scanned.extent * rows.extent)
    joined = geometry(whole, inner, unit, *batch) if others and rows.continues(scanned) else None
    return Arranged(geometry(scanned, inner, rows, *batch), False, joined)


def in_long_rows(grid: Shape, arrays: Mapping[Image, Placement], limits: Limits) -> Geometry:
    """For pointwise work. The last of `arrays` is the one whose order is followed."""
    unit = JointAxis(1, (0,) * len(arrays))
    axes = _in_order(axes_in(grid, (each.strides for each in arrays.values())))
    first, second, third, *_ = *axes, unit, unit, unit
    if _interleaves(first, second, limits):
        return geometry_from(arrays, second, first, third, *axes[3:])
    if _is_better_outside(first, second, limits):
        first, second = second, first
    return geometry_from(arrays, first, None, second, *axes[2:])


def for_vectors(
    grid: Shape,
    order: Sequence[int],
    reduced: Collection[int],
    arrays: Mapping[Image, Placement],
    limits: Limits,
) -> list[int]:
    """`order`, slowest first, unless its last axis is better moved before the next ones."""
    axes = axes_in(grid, (each.strides for each in arrays.values()))
    runs, sizes = runs_of(axes, order), merged(axes, order)
    if len(runs) < 2:
        return [*order]
    is_reduced = runs[-2][-1] in reduced
    beside = [*takewhile(lambda number: (number in reduced) == is_reduced, runs[-2][::-1])][::-1]
    if not _is_better_outside(sizes[-1], merged(axes, beside)[0], limits):
        return [*order]
    moved = (*runs[-1], *beside)
    return [*(number for number in order if number not in moved), *moved]


def _is_better_outside(inner: JointAxis, outer: JointAxis, limits: Limits) -> bool:
    """Whether a CPU's lanes should lie along `outer`, as few of them could lie along `inner`."""
    return (
        isinstance(limits, CpuLimits)
        and inner.extent <= limits.most_interleaved
        and outer.extent >= _WORTH_GATHERING
        and not _interleaves(inner, outer, limits)
    )


def _interleaves(inner: JointAxis, outer: JointAxis, limits: Limits) -> bool:
    """Whether each array is packed, or else is the same all along `outer`."""
    is_few = not isinstance(inner.extent, Formula) and inner.extent <= limits.most_interleaved
    ways = (1, inner.extent), (1, 0), (0, 0)
    pairs = zip(inner.strides, outer.strides, strict=True)
    return is_few and outer.extent != 1 and all(pair in ways for pair in pairs)
