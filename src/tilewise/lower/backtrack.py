"""What the CPU's and the GPU's walks back share."""

from collections.abc import Sequence

from tilewise.dtypes import I32, I64
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Store
from tilewise.ir.stages import Image
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder
from tilewise.lower.signature import Signature


class Walk:
    """Rows are counted from the one at which the path ends."""

    def __init__(self, builder: Builder, signature: Signature, layer: Expr, reverse: bool) -> None:
        self.builder, self.signature, self._reverse = builder, signature, reverse
        self.layer = enter_layer(builder, signature, layer)

    def index(self, image: Image, y: Expr, x: Expr | int) -> Expr:
        array = self.signature.arrays[image]
        start = build.add(self.layer.starts[image], build.mul(self.layer.depth, array.depth))
        return build.add(build.add(start, build.mul(y, array.row)), build.mul(array.column, x))

    def load(self, image: Image, y: Expr, x: Expr) -> Expr:
        element = kernel.load(self.signature.arrays[image].buffer, self.index(image, y, x))
        return build.cast(element, element.dtype.arithmetic)

    def store(self, image: Image, y: Expr, x: Expr | int, column: Expr) -> None:
        buffer = self.signature.arrays[image].buffer
        self.builder.add(Store(buffer, self.index(image, y, x), build.cast(column, buffer.dtype)))

    def _row(self, number: Expr | int) -> Expr:
        last = build.sub(self.signature.height, 1)
        return build.as_expr(number, last.dtype) if self._reverse else build.sub(last, number)

    def candidate(self, costs: Sequence[Image], x: Expr) -> list[Expr]:
        """What the path's end is chosen by: the costs, and then the column."""
        return [*(self.load(cost, self._row(0), x) for cost in costs), x]

    def keep_least(self, best: Sequence[Expr], other: Sequence[Expr]) -> None:
        """As tuples compare, with NaN after every number."""
        other = [self.builder.let("other", each) for each in other]
        is_less = build.FALSE
        for a, b in reversed(list(zip(other, best, strict=True))):
            is_less = build.bit_or(
                _precedes(a, b), build.bit_and(build.invert(_precedes(b, a)), is_less)
            )
        with self.builder.when(is_less):
            self.builder.add(*map(Assign, best, other))

    def least(self, costs: Sequence[Image], start: Expr, stride: int) -> list[Expr]:
        """Of every `stride`th column from `start` on; of the last column, if there are none."""
        builder, width = self.builder, self.signature.width
        first = self.candidate(costs, build.minimum(start, build.sub(width, 1)))
        best = [builder.mutable("best", each) for each in first]
        with builder.loop("x", build.add(start, stride), width, stride) as x:
            self.keep_least(best, self.candidate(costs, x))
        return best

    def follow(
        self, steps: Image, column: Expr, start: Expr, stop: Expr, path: Image | None = None
    ) -> None:
        """Moves the variable `column` through those rows, and notes in `path` where it goes."""
        builder, last = self.builder, build.sub(self.signature.width, 1)
        with builder.loop("row", start, stop) as row:
            y = builder.let("y", self._row(row))
            if path is not None:
                self.store(path, y, 0, column)
            step = self.load(steps, y, column)
            # Bounded first, so that the sum cannot overflow.
            far = (I32 if column.dtype is I32 or step.dtype.size == 4 else I64).limits[1] // 2
            step = build.cast(build.clamp(step, max(-far, step.dtype.limits[0]), far), column.dtype)
            builder.add(Assign(column, build.clamp(build.add(column, step), 0, last)))


def _precedes(a: Expr, b: Expr) -> Expr:
    return build.bit_or(build.lt(a, b), build.bit_and(build.isnan(b), build.invert(build.isnan(a))))
