"""A step that is applied again and again to its own results."""

from collections.abc import Callable
from dataclasses import dataclass

from tilewise.dtypes import I32
from tilewise.errors import ArgumentError, LimitError
from tilewise.ir.expr import Expr
from tilewise.ir.formulas import Formula, most
from tilewise.ir.shapes import ShapeMismatch, Shapes
from tilewise.ir.sizes import evaluate
from tilewise.ir.stages import Image, Operation, Shape, Uniform

MOST_TURNS = I32.limits[1] // 2


def new_counter(name: str = "turn") -> Uniform:
    return Uniform(name, I32, (0, MOST_TURNS))


@dataclass(frozen=True, eq=False)
class Iteration(Operation):
    """Its results are the state after the last step."""

    form = "iterate"

    name: str
    """The step's."""
    count: Expr
    turn: Uniform
    initial: tuple[Image, ...]
    state: tuple[Image, ...]
    """The arrays that stand for the state before a step."""
    updates: tuple[Image, ...]
    """The state after it."""
    fixed: tuple[Image, ...]
    inner: tuple[Operation, ...]
    """The step's own operations."""

    def turns(self, shapes: Shapes) -> int:
        count = evaluate(self.count, shapes.like)
        if count < 0:
            raise ArgumentError(f"n counts steps, and cannot be {count}")
        if count > MOST_TURNS:
            raise LimitError(f"n is {count:,}; the limit is {MOST_TURNS:,} steps")
        return most(count, 0) if isinstance(count, Formula) else count

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        place = self.results.index(result)
        before, after = shapes(self.state[place]), shapes(self.updates[place])
        for own, other in zip(before, after, strict=True):
            if own != other:
                raise ShapeMismatch(
                    f"{self.name} must keep the shape of {result.name}, but makes an axis of "
                    f"length {own} into one of {other}",
                    own,
                    other,
                )
        return before
