"""Sizes and counts that a function works out from its images' extents."""

import operator
from collections.abc import Callable, Iterable

from tilewise.ir.expr import Expr
from tilewise.ir.formulas import least, most
from tilewise.ir.stages import Image, Shape
from tilewise.ir.traverse import walk

_OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": least,
    "max": most,
    "quot": operator.floordiv,
    "shr": lambda number, bits: number // (1 << bits),
    "cast": lambda number: number,
}
COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def is_size(expr: Expr) -> bool:
    """Whether `evaluate` can work it out."""

    def is_followed(each: Expr) -> bool:
        if each.op in ("quot", "shr"):
            dividend, divisor = each.args
            return divisor.op == "const" and (each.op == "shr" or dividend.bounds[0] >= 0)
        return each.op in (*_OPERATIONS, "const", "extent")

    return all(each.dtype.is_integer and is_followed(each) for each in walk([expr]))


def evaluate(size: Expr, shape_like: Callable[[Iterable[Image]], Shape]) -> int:
    """A `Formula` if the extents are. `shape_like` is `Shapes.like`."""
    values: dict[Expr, int] = {}
    for each in walk([size]):
        if each.op == "const":
            values[each] = each.attr
        elif each.op == "extent":
            values[each] = shape_like(each.attr.like)[each.attr.number]
        else:
            values[each] = _OPERATIONS[each.op](*(values[arg] for arg in each.args))
    return values[size]


def holds(comparison: Expr, shape_like: Callable[[Iterable[Image]], Shape]) -> bool:
    """Of two sizes."""
    left, right = (evaluate(each, shape_like) for each in comparison.args)
    return bool(getattr(operator, comparison.op)(left, right))
