"""Interpolating between the elements of an image or a table."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewise.language.core import arithmetic
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.values import elementwise, where


def interpolate(element_at: Callable[..., Any], position: Sequence[Any]) -> Any:
    """The linear interpolation at `position`, with the elements' centres at integers."""
    cells = [elementwise(arithmetic.to_integer("floor"), each) for each in position]
    fractions = [each - call_ufunc("floor", each) for each in position]

    def blend(corner: tuple[Any, ...]) -> Any:
        axis = len(corner)
        if axis == len(cells):
            return element_at(*corner) * 1.0
        near, far = blend((*corner, cells[axis])), blend((*corner, cells[axis] + 1))
        weight = fractions[axis]
        # A NaN or infinity with no weight must not spread.
        return where(weight == 0, near, near * (1 - weight) + far * weight)

    return blend(())
