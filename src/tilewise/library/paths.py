"""Shortest paths between pixels, by relaxation.

Values only ever fall towards one answer, so any order of updates finds it. In each round, sweeps
carry values across the whole image, and then some steps of a stencil take them round corners.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewise import api as tw
from tilewise.library.common import along, spatial_axes

FAR = (1 << 31) - 1
"""The count of steps to a pixel that no path reaches."""
_REACH = 2
"""How far a sweep carries a value sideways in each row."""
_STEPS = 24
"""The stencil's steps in a round, which on a GPU cost less than the sweeps do."""

Offset = tuple[int, ...]


def neighbours(rank: int, connectivity: int) -> list[Offset]:
    """The nearest first, and otherwise in C order."""
    offsets = sorted(itertools.product((-1, 0, 1), repeat=rank), key=np.count_nonzero)
    return [each for each in offsets if 0 < np.count_nonzero(each) <= connectivity]


def centre_of(img: Any) -> Offset:
    return along(img, 0, 0)


def top_of(img: Any) -> int:
    return int(np.iinfo(img.dtype).max)


def lowest_around(levels: Any, connectivity: int) -> Any:
    return min(levels[each] for each in neighbours(levels.ndim, connectivity))


def level_from(level: Any, ground: Any, offset: Offset, connectivity: int) -> Any:
    """A path's length is its highest ground."""
    return max(level, ground)


def steps_from(steps: Any, ways: Any, offset: Offset, connectivity: int) -> Any:
    """A path's length is its steps. `ways` has a bit for each neighbour that may lead here."""
    bit = 1 << neighbours(len(offset), connectivity).index(offset)
    return tw.where(ways & bit != 0, min(steps, FAR - 1) + 1, FAR)


@tw.stencil(mode="nearest")
def _spread(values: Any, ground: Any, arriving: tw.Const, connectivity: tw.Const) -> Any:
    here, offsets = centre_of(values), neighbours(values.ndim, connectivity)
    if arriving is level_from:  # which is the same from every side
        return max(ground[here], min(values[here], lowest_around(values, connectivity)))
    offers = (arriving(values[each], ground[here], each, connectivity) for each in offsets)
    return min(values[here], *offers)


@tw.sweep(mode="nearest")
def _swept(
    before: Any,
    values: Any,
    ground: Any,
    arriving: tw.Const,
    back: tw.Const,
    connectivity: tw.Const,
) -> Any:
    """Takes values from the row that lies at `back`: straight on, or from a little to the side."""
    arrives = functools.partial(arriving, connectivity=connectivity)
    here, others = centre_of(values), [axis for axis, each in enumerate(back) if not each]
    least = min(values[here], arrives(before[0], ground[here], back))
    for across, side in itertools.product(others[-1:], (-1, 1)):
        beside = along(values, across, side)
        diagonal = tuple(a + b for a, b in zip(beside, back, strict=True))
        value = arrives(before[side * _REACH], ground[along(values, across, side * _REACH)], back)
        for offset in range(side * (_REACH - 1), -side, -side):  # along this row, to this pixel
            own = ground[along(values, across, offset)]
            value = min(arrives(value, own, beside), arrives(before[offset], own, back))
            if connectivity > 1:
                value = min(value, arrives(before[offset + side], own, diagonal))
        least = min(least, value)
    return least


class Paths(NamedTuple):
    """`arriving` gives the value of the neighbour at an offset, as a pixel would receive it."""

    arriving: Callable[[Any, Any, Offset, int], Any]
    connectivity: int

    def round(self, values: Any, ground: Any, count: tw.Const) -> Any:
        """Sweeps both ways along the first `count` axes, and then spreads."""
        top, axes = top_of(values), spatial_axes(values)
        for number, sign in itertools.product(range(count), (-1, 1)):
            back = tuple(sign * (each == number) for each in range(len(axes)))
            arguments = values, ground, self.arriving, back, self.connectivity
            options = {"axis": axes[number], "reverse": sign > 0, "dtype": values.dtype}
            values = _swept(*arguments, first=top, outside=top, **options)
        return tw.iterate(_spread, _STEPS, values, ground, *self)

    def is_solved(self, ground: Any, values: Any) -> Any:
        return (_spread(values, ground, *self) == values).all()

    def solved(self, values: Any, ground: Any, quick_rounds: int = 0) -> Any:
        """The quick rounds sweep only along the first axis, which needs no transposed copy."""
        is_solved = functools.partial(self.is_solved, ground)
        if quick_rounds:
            values = tw.iterate(
                self.round, quick_rounds, values, ground, 1, until=lambda _, new: is_solved(new)
            )
        return tw.iterate(self.round, None, values, ground, len(values.shape), until=is_solved)
