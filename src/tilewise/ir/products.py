"""The product of matrices."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.ir.shapes import ShapeMismatch, changed
from tilewise.ir.stages import Image, Operation, Shape


class Matrices(NamedTuple):
    """Which of an image's axes make it a stack of matrices. A vector lacks rows or columns."""

    batch: tuple[int, ...]
    rows: int | None
    columns: int | None

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in (*self.batch, self.rows, self.columns) if axis is not None)


@dataclass(frozen=True, eq=False)
class Product(Operation):
    """Its two operands are cast to its result's type, in which it multiplies and adds."""

    form = "matmul"
    takes_any_shapes = True
    left: Matrices
    right: Matrices
    product: Matrices

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        a, b = map(shapes, self.operands)
        left, right = tuple(a[n] for n in self.left.axes), tuple(b[n] for n in self.right.axes)
        complaint = f"matmul: shapes {left} and {right} do not fit"
        inner = left[-1], right[len(self.right.batch)]
        if inner[0] != inner[1]:
            raise ShapeMismatch(
                f"{complaint}: the first has {inner[0]} columns, and the second {inner[1]} rows",
                *inner,
            )
        stacks = left[: len(self.left.batch)][::-1], right[: len(self.right.batch)][::-1]
        extents: list[int] = []
        for m, n in itertools.zip_longest(*stacks, fillvalue=1):
            if 1 != m != n != 1:
                raise ShapeMismatch(f"{complaint}: batches of {m} and {n} do not broadcast", m, n)
            extents.insert(0, n if m == 1 else m)
        extents += [
            s[n] for s, n in ((a, self.left.rows), (b, self.right.columns)) if n is not None
        ]
        return changed((1,) * len(a), dict(zip(self.product.axes, extents, strict=True)))
