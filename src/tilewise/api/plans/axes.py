"""An axis as it lies in several arrays at once, and the merging of those that lie end to end."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """One for each array."""

    def continues(self, inner: "Axis") -> bool:
        return self.strides == tuple(stride * inner.extent for stride in inner.strides)


def axes_in(grid: Sequence[int], strides: Iterable[Sequence[int]]) -> list[Axis]:
    """`strides` has those of each array."""
    arrays = [*strides]
    return [Axis(n, tuple(each[axis] for each in arrays)) for axis, n in enumerate(grid)]


def runs_of(axes: Sequence[Axis], order: Iterable[int]) -> list[list[int]]:
    """The numbers in `order`, outermost first, in runs that are as one axis in every array."""
    runs: list[list[int]] = []
    for number in (each for each in order if axes[each].extent != 1):
        if runs and axes[runs[-1][-1]].continues(axes[number]):
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


def merged(axes: Sequence[Axis], order: Iterable[int]) -> list[Axis]:
    return [
        Axis(math.prod(axes[number].extent for number in run), axes[run[-1]].strides)
        for run in runs_of(axes, order)
    ]
