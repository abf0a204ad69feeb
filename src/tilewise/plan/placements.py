"""An axis as it lies in several arrays at once, and the merging of those that lie end to end.

Where an array's elements lie, and from that, the geometry of a kernel.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tilewise.ir.graph import BATCH, CHANNEL, COLUMN, DEPTH, ROW, Image, Shape
from tilewise.ir.int_math import round_up
from tilewise.ir.shapes import permuted
from tilewise.schedule.geometry import Geometry, Strides


class JointAxis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """One for each array."""

    def continues(self, inner: "JointAxis") -> bool:
        return self.strides == tuple(stride * inner.extent for stride in inner.strides)


def axes_in(grid: Sequence[int], strides: Iterable[Sequence[int]]) -> list[JointAxis]:
    """`strides` has those of each array."""
    arrays = [*strides]
    return [JointAxis(n, tuple(each[axis] for each in arrays)) for axis, n in enumerate(grid)]


def runs_of(axes: Sequence[JointAxis], order: Iterable[int]) -> list[list[int]]:
    """The numbers in `order`, outermost first, in runs that are as one axis in every array."""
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


_ROW_ALIGNMENT = 16


class Placement(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    """In elements, by axis number."""
    skew: int = 0
    """How many elements past a 16-byte boundary the array starts."""

    @classmethod
    def of(cls, shape: Shape, strides: Sequence[int], skew: int = 0) -> "Placement":
        """An axis of length 1 broadcasts, whatever stride it happens to have."""
        return cls(
            shape, tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)), skew
        )

    def cut_to(self, shape: Shape) -> "Placement":
        return Placement.of(shape, self.strides, self.skew)

    def permuted(self, order: Sequence[int]) -> "Placement":
        return Placement(permuted(self.shape, order), permuted(self.strides, order), self.skew)

    def flattens(self, grid: Shape) -> bool:
        """Whether its rows are runs of all the grid's columns and channels."""
        return self.strides[CHANNEL] == 1 and (
            self.strides[COLUMN] == grid[CHANNEL] or grid[COLUMN] == 1
        )


def packed(shape: Shape, axes: Sequence[int], padded: int | None = None) -> tuple[Placement, int]:
    """With `axes` in C order, and the stride of `padded` aligned; and its length."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(axes):
        if axis == padded:
            step = round_up(step, _ROW_ALIGNMENT)
        strides[axis], step = step, step * shape[axis]
    return Placement.of(shape, strides), step


def in_rows(shape: Shape, alike: bool, interleaved: bool) -> tuple[Placement, int]:
    """Aligned rows, for a stored stage."""
    place = 3 if interleaved else 0 if alike else 1
    axes = [DEPTH, ROW, COLUMN]
    axes.insert(place, CHANNEL)
    padded = None if shape[:CHANNEL] == (1, 1, 1) else ROW
    return packed(shape, (*range(BATCH, len(shape)), *axes), padded)


def geometry_from(
    arrays: Mapping[Image, Placement],
    column: JointAxis,
    inner: JointAxis | None,
    row: JointAxis,
    *batch: JointAxis,
    depth: JointAxis | None = None,
    centred: Collection[Image] | None = None,
) -> Geometry:
    """Gives each axis its role. They come innermost first; `inner` is interleaved with `column`.

    The arrays in `centred`, by default all, are read only at the pixel being computed, and so may
    broadcast cheaply.
    """
    unit, interleave = JointAxis(1, (0,) * len(arrays)), inner.extent if inner else 1
    depth, batch = depth or unit, batch[::-1] or (unit,)  # at least one, to share kernels
    strides = {}
    for place, (image, placement) in enumerate(arrays.items()):
        channel = placement.strides[CHANNEL] if image.planes > 1 else 0
        step, period = column.strides[place], 0
        if step == 0 and column.extent != 1 and (centred is None or image in centred):
            period = interleave if inner and inner.strides[place] else 1
        elif column.extent == 1 or inner:
            step = image.planes if channel == 1 else 1
        outer = tuple(each.strides[place] for each in batch), depth.strides[place]
        strides[image] = Strides(*outer, row.strides[place], step, channel, placement.skew, period)
    extents = tuple(each.extent for each in batch)
    return Geometry(extents, depth.extent, row.extent, column.extent, interleave, strides)


def geometry_of(
    grid: Shape,
    arrays: Mapping[Image, Placement],
    may_flatten: bool,
    centred: Collection[Image] = (),
) -> Geometry:
    """Keeps each axis in its own role. Channels flatten into rows, or else join the batch."""
    axes = axes_in(grid, (each.strides for each in arrays.values()))
    repeated = [i for i in centred if arrays[i].strides[COLUMN] == 0 and grid[COLUMN] != 1]
    flat = (
        each.strides[CHANNEL] in (0, 1) if image in repeated else each.flattens(grid)
        for image, each in arrays.items()
    )
    inner = axes[CHANNEL] if grid[CHANNEL] != 1 and may_flatten and all(flat) else None
    batch = merged(axes, [*range(BATCH, len(grid)), *([] if inner else [CHANNEL])])[::-1]
    return geometry_from(
        arrays, axes[COLUMN], inner, axes[ROW], *batch, depth=axes[DEPTH], centred=centred
    )
