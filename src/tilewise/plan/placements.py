"""Memory layouts, and the geometry that a kernel gets from the layouts of its arrays.

Pointwise work does not care which axis is which, so axes are sorted by stride, and merged where
they are contiguous in every array.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from tilewise.ir.graph import BATCH, CHANNEL, COLUMN, DEPTH, ROW, Image, Shape
from tilewise.ir.int_math import round_up
from tilewise.ir.shapes import permuted
from tilewise.ir.symbolic_int import Formula
from tilewise.schedule.geometry import Geometry, Strides
from tilewise.targets.limits import CpuLimits, Limits

_ROW_ALIGNMENT = 16
SHORT_ROW = 256
"""Rows of fewer elements leave lanes or threads idle, and are worth merging."""
_WORTH_GATHERING = 32


class Placement(NamedTuple):
    """Where an array's elements lie in its buffer."""

    shape: Shape
    strides: tuple[int, ...]
    """In elements, by axis number."""
    skew: int = 0
    """How many elements past a 16-byte boundary the array starts."""
    start: int = 0
    """For a view, the index of its first element. `skew` is then that of the buffer."""

    @classmethod
    def of(cls, shape: Shape, strides: Sequence[int], skew: int = 0) -> "Placement":
        """An axis of length 1 broadcasts, whatever stride it happens to have."""
        return cls(
            shape, tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)), skew
        )

    def cut_to(self, shape: Shape) -> "Placement":
        return Placement.of(shape, self.strides, self.skew)._replace(start=self.start)

    def permuted(self, order: Sequence[int]) -> "Placement":
        return self._replace(
            shape=permuted(self.shape, order), strides=permuted(self.strides, order)
        )

    def flattens(self, grid: Shape) -> bool:
        """Whether each row holds all the grid's columns and channels contiguously."""
        return self.strides[CHANNEL] == 1 and (
            self.strides[COLUMN] == grid[CHANNEL] or grid[COLUMN] == 1 == self.shape[COLUMN]
        )

    @property
    def span(self) -> int:
        """A bound on the indices of the elements."""
        steps = zip(self.shape, self.strides, strict=True)
        return abs(int(self.start)) + sum((int(n) - 1) * abs(int(stride)) for n, stride in steps)


def packed(shape: Shape, axes: Sequence[int], padded: int | None = None) -> tuple[Placement, int]:
    """Lays out `axes` in C order, aligning the stride of `padded`. Also returns the length."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(axes):
        if axis == padded:
            step = round_up(step, _ROW_ALIGNMENT)
        strides[axis], step = step, step * shape[axis]
    return Placement.of(shape, strides), step


def order_in_rows(shape: Shape, alike: bool, interleaved: bool) -> tuple[int, ...]:
    """The axes of a materialized stage, outermost first."""
    axes = [DEPTH, ROW, COLUMN]
    axes.insert(3 if interleaved else 0 if alike else 1, CHANNEL)
    return *range(BATCH, len(shape)), *axes


def in_rows(shape: Shape, alike: bool, interleaved: bool) -> tuple[Placement, int]:
    """Lays out a materialized stage in aligned rows. Also returns the length."""
    padded = None if shape[:CHANNEL] == (1, 1, 1) else ROW
    return packed(shape, order_in_rows(shape, alike, interleaved), padded)


class JointAxis(NamedTuple):
    """One axis of several arrays."""

    extent: int
    strides: tuple[int, ...]
    """The axis's stride in each array."""

    def continues(self, inner: "JointAxis") -> bool:
        return self.strides == tuple(stride * inner.extent for stride in inner.strides)


def axes_in(grid: Sequence[int], arrays: Collection[Placement]) -> list[JointAxis]:
    return [JointAxis(n, tuple(a.strides[axis] for a in arrays)) for axis, n in enumerate(grid)]


def runs_of(axes: Sequence[JointAxis], order: Iterable[int]) -> list[list[int]]:
    """Splits `order`, outermost first, into runs of axes that are contiguous in every array."""
    runs: list[list[int]] = []
    for number in (each for each in order if axes[each].extent != 1):
        if runs and axes[runs[-1][-1]].continues(axes[number]):
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


def merged(axes: Sequence[JointAxis], order: Iterable[int]) -> list[JointAxis]:
    return [
        JointAxis(math.prod(axes[number].extent for number in run), axes[run[-1]].strides)
        for run in runs_of(axes, order)
    ]


def geometry_from(
    arrays: Mapping[Image, Placement],
    column: JointAxis,
    inner: JointAxis | None,
    row: JointAxis,
    *batch: JointAxis,
    depth: JointAxis | None = None,
    centred: Collection[Image] | None = None,
    steps_by_pixel: bool = False,
) -> Geometry:
    """Builds a geometry from axes, innermost first. `inner` is interleaved with `column`.

    The arrays in `centred`, by default all, are read only at the pixel being computed, and so may
    broadcast cheaply. A row that is interleaved, or one column wide, steps by one element, or with
    `steps_by_pixel` over all of a pixel's adjacent planes.
    """
    unit, interleave = JointAxis(1, (0,) * len(arrays)), inner.extent if inner else 1
    depth, batch = depth or unit, batch[::-1] or (unit,)  # at least one, to share kernels
    strides = {}
    for number, (image, placement) in enumerate(arrays.items()):
        channel = placement.strides[CHANNEL] if image.planes > 1 else 0
        step, period = column.strides[number], 0
        if step == 0 and column.extent != 1 and (centred is None or image in centred):
            period = interleave if inner and inner.strides[number] else 1
        elif inner or (column.extent == 1 and not (steps_by_pixel and step)):
            step = image.planes if steps_by_pixel and channel == 1 else 1
        outer = tuple(each.strides[number] for each in batch), depth.strides[number]
        strides[image] = Strides(
            *outer,
            row.strides[number],
            step,
            channel,
            placement.skew,
            period,
            placement.start,
            placement.span,
        )
    extents = tuple(each.extent for each in batch)
    return Geometry(extents, depth.extent, row.extent, column.extent, interleave, strides)


def geometry_of(
    grid: Shape,
    arrays: Mapping[Image, Placement],
    may_flatten: bool,
    centred: Collection[Image] = (),
) -> Geometry:
    """Builds a geometry without permuting axes. Channels flatten into rows, or join the batch."""
    axes = axes_in(grid, arrays.values())
    repeated = [i for i in centred if arrays[i].strides[COLUMN] == 0 and grid[COLUMN] != 1]
    flat = (
        each.strides[CHANNEL] in (0, 1) if image in repeated else each.flattens(grid)
        for image, each in arrays.items()
    )
    inner = axes[CHANNEL] if grid[CHANNEL] != 1 and may_flatten and all(flat) else None
    batch = merged(axes, [*range(BATCH, len(grid)), *([] if inner else [CHANNEL])])[::-1]
    geometry = geometry_from(
        arrays,
        axes[COLUMN],
        inner,
        axes[ROW],
        *batch,
        depth=axes[DEPTH],
        centred=centred,
        steps_by_pixel=True,
    )
    return geometry if inner else dataclasses.replace(geometry, planes=grid[CHANNEL])


class Arranged(NamedTuple):
    """A geometry in which the scanned axis runs `down` the columns, or else along the rows."""

    geometry: Geometry
    down: bool
    joined: Geometry | None = None
    """The same with all rows as one, if they are contiguous."""


def _in_order(axes: Sequence[JointAxis]) -> list[JointAxis]:
    """Sorts `axes` by the last array's strides, innermost first, and merges them."""
    order = sorted(range(len(axes)), key=lambda number: abs(axes[number].strides[-1]))
    return merged(axes, order[::-1])[::-1]


def arrange(grid: Shape, axis: int, arrays: Mapping[Image, Placement], limits: Limits) -> Arranged:
    """Arranges axes for a scan along `axis`, in the memory order of the last of `arrays`."""
    axes = axes_in(grid, arrays.values())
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
    """Merges axes for pointwise work, in the memory order of the last of `arrays`."""
    unit = JointAxis(1, (0,) * len(arrays))
    axes = _in_order(axes_in(grid, arrays.values()))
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
    """Returns `order`, outermost first, with a last axis too short for vectors moved outwards."""
    axes = axes_in(grid, arrays.values())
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
    """Whether each array either is packed or broadcasts along `outer`."""
    is_few = not isinstance(inner.extent, Formula) and inner.extent <= limits.most_interleaved
    patterns = (1, inner.extent), (1, 0), (0, 0)
    pairs = zip(inner.strides, outer.strides, strict=True)
    return is_few and outer.extent != 1 and all(pair in patterns for pair in pairs)
