"""The same pixels in a frame of another shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from tilewise.errors import ArgumentError, LimitError
from tilewise.ir.expr import Expr
from tilewise.ir.formulas import least, most
from tilewise.ir.shapes import Shapes, changed
from tilewise.ir.sizes import evaluate
from tilewise.ir.stages import COLUMN, ROW, Image, Operation, Shape


@dataclass(frozen=True, eq=False)
class Reframing(Operation):
    form = "frame"

    how: Literal["crop", "extend", "transpose"]
    sizes: Mapping[int, Expr]
    """By axis, where they are given."""
    longest: int
    """The bound on positions that the trace assumes."""

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        assert isinstance(shapes, Shapes)
        shape = shapes(self.operands[0])
        if self.how == "transpose":
            return transposed(shape)
        sizes = {axis: evaluate(size, shapes.like) for axis, size in self.sizes.items()}
        if any(size < 0 for size in sizes.values()):
            raise ArgumentError(f"{self.how}: a size cannot be {min(sizes.values())}")
        if self.how == "extend" and any(size > self.longest for size in sizes.values()):
            raise LimitError(f"an image can be extended to {self.longest:,} pixels on an axis")
        choose = least if self.how == "crop" else most
        return changed(shape, {axis: choose(shape[axis], size) for axis, size in sizes.items()})


def transposed(by_axis: Shape) -> Shape:
    return changed(by_axis, {ROW: by_axis[COLUMN], COLUMN: by_axis[ROW]})
