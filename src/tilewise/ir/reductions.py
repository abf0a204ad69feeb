"""Reductions: the operation, and what one kernel does towards it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewise.ir.counts import ceiling
from tilewise.ir.expr import Expr
from tilewise.ir.monoids import Element, Monoid
from tilewise.ir.shapes import changed
from tilewise.ir.stages import Image, Operation, Shape

Tiles = Mapping[int, int | None]
"""For each axis that is reduced, how many pixels along it are combined; None for all of them."""


def reduced(shape: Shape, tiles: Tiles) -> Shape:
    return changed(shape, {a: ceiling(shape[a], tile) if tile else 1 for a, tile in tiles.items()})


@dataclass(frozen=True, eq=False)
class Reduction(Operation):
    form = "reduction"

    monoid: Monoid
    tiles: Tiles
    averages: int = 0
    """For a mean, how many values each pixel of the operand is already the sum of."""

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        return reduced(shapes(self.operands[0]), self.tiles)


@dataclass(frozen=True, eq=False)
class Sink:
    """What becomes of a group's last output: each cell of it gives one pixel of the last target.

    The order in which a cell's pixels are combined follows from the cell, never from a schedule.
    """

    monoid: Monoid
    rows: int
    columns: int
    """In pixels."""
    totals: Element = ()
    count: Expr | None = None
    """Stands for the number of the image's pixels in the cell."""
    finished: Element = ()
    """The target's pixel, in terms of `totals`, `count` and uniforms."""
    interleave: int = 1
    lanes: int = 1
    """How many GPU threads side by side can combine their values without memory."""
    is_sized_at_launch: bool = False
    """If so, `rows` and `columns` are only bounds, or 0 for none."""
    is_atomic: bool = False
    """Whether each pixel ORs itself into the target, which starts as zeros."""

    @property
    def elements(self) -> int:
        """The least run of a row that is whole cells."""
        return self.columns * self.channels

    @property
    def channels(self) -> int:
        """The elements of a row that belong to one pixel, as far as combining them goes."""
        return self.interleave if self.columns > 1 else 1

    @cached_property
    def is_exact(self) -> bool:
        """Whether every order gives the same result."""
        return self.monoid.commutes and self.monoid.is_exact

    @cached_property
    def text(self) -> str:
        """All but the finish, which shares its uniforms with the group."""
        cell = self.rows, self.columns, self.interleave, self.lanes, self.is_sized_at_launch
        return f"{cell} {self.is_atomic}\n{self.monoid.text}"
