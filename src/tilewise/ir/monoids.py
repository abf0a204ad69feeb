"""What reductions and scans combine values with."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewise.ir.expr import Expr
from tilewise.ir.stages import Image
from tilewise.ir.text import describe
from tilewise.ir.traverse import rewrite


@dataclass(frozen=True, eq=False)
class Monoid:
    """An associative operation on elements of one or more numbers each."""

    name: str
    """`sum`, `min`, `max`, `or`, `and` or `xor`, which commute; or else `custom`, which may not."""
    left: tuple[Expr, ...]
    right: tuple[Expr, ...]
    combined: tuple[Expr, ...]
    """In terms of the variables `left` and `right`."""
    identity: tuple[Expr, ...]

    def __call__(self, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
        given = dict(zip((*self.left, *self.right), (*left, *right), strict=True))
        return rewrite(self.combined, replacements=given)

    @cached_property
    def text(self) -> str:
        values = *self.left, *self.right, *self.combined, *self.identity
        return describe([Image(self.name, values[0].dtype, None, values)])
