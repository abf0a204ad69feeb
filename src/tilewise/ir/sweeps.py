"""Row-by-row recurrences, and the walk back along the choices that one made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.ir.expr import Expr
from tilewise.ir.shapes import ShapeMismatch, changed
from tilewise.ir.stages import Image, Operation, Shape


class Course(NamedTuple):
    """Which way the rows follow one another. Axes are by number."""

    along: int
    across: int
    reverse: bool


class Neighbour(NamedTuple):
    """A value in the row before."""

    plane: int
    """Counting every channel of every carried output."""
    offset: int


@dataclass(frozen=True, eq=False)
class Sweep(Operation):
    """Its results are its outputs, and then the last row of each that is carried.

    Its operands are the outputs as they are stored; the carried ones as the next row sees them;
    then, for each of those, the row before the first; and what lies past a row's ends.
    """

    form = "sweep"

    name: str
    course: Course
    carries: int
    above: dict[Expr, Neighbour]
    """The variables that stand, in the operands, for the row before."""
    first_lengths: tuple[int, ...]
    """Of any rows that were given as the row before the first."""

    @property
    def outputs(self) -> list[Image]:
        return self.results[: -self.carries]

    @property
    def last_rows(self) -> list[Image]:
        return self.results[-self.carries :]

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        shape = shapes(self.operands[self.results.index(result)])
        width = shape[self.course.across]
        for length in (each for each in self.first_lengths if each != width):
            message = f"{self.name}: first= has {length} values, but a row has {width}"
            raise ShapeMismatch(message, length, width)
        return changed(shape, {self.course.along: 1}) if result in self.last_rows else shape


@dataclass(frozen=True, eq=False)
class Backtrack(Operation):
    """Its operands are the steps, then the costs, of which only the last row is read."""

    form = "backtrack"

    course: Course

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        steps, *costs = map(shapes, self.operands)
        for cost in costs:
            for axis, (own, wanted) in enumerate(zip(cost, steps, strict=True)):
                if own != wanted and not (own == 1 and axis == self.course.along):
                    message = f"backtrack: cost and step differ in size, with {own} and {wanted}"
                    raise ShapeMismatch(message, own, wanted)
        if steps[self.course.across] == 0:
            raise ShapeMismatch("backtrack: there is no path through empty rows", 0, 1)
        return changed(steps, {self.course.across: 1})
