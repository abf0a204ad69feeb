"""A stencil with state: a routine that runs once for each pixel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewise.dtypes import BOOL
from tilewise.ir.expr import Expr
from tilewise.ir.routine import Array, Step, expressions, outline
from tilewise.ir.stages import Image, Operation, Shape
from tilewise.ir.text import describe


@dataclass(frozen=True, eq=False)
class StateUpdate(Operation):
    """Its first operand has a value for each of `leaves`; the others are its states."""

    form = "state"
    has_effects = True

    name: str
    body: list[Step]
    leaves: Mapping[Expr, Expr]
    """The nodes of `body` that only a stage can have, such as reads of images. Each maps to itself
    with variables for its run-time operands."""
    arrays: dict[Array, Image]
    """Its states and results. Each array is one pixel's channels."""

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        return shapes(self.operands[0])

    @cached_property
    def text(self) -> str:
        """Equal texts mean equal routines, in any process."""
        labels = {
            array: f"{number}{[each.attr for each in array.shape]}{image.dtype}"
            for number, (array, image) in enumerate(self.arrays.items())
        }
        values = (*self.leaves, *expressions(self.body))
        return f"{outline(self.body, labels)}\n{describe([Image(self.name, BOOL, None, values)])}"
