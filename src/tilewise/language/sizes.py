"""Arguments that set the size of a result or the length of a loop of launches."""

import numbers
from typing import Any

from tilewise.dtypes import I64
from tilewise.errors import ArgumentTypeError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.shapes import COMPARISONS, holds, is_size
from tilewise.language.context import current
from tilewise.language.dependencies import SHAPE
from tilewise.language.values import Value, concrete


def size_of(name: str, value: Any) -> Expr:
    """For `ir.sizes.evaluate`. It may follow from images' sizes without fixing them."""
    if isinstance(value, Value) and not value.varies:
        _pin_numbers(value)
        if is_size(value.expr):
            return value.expr
    number = concrete(value, f"{name} must be known before the launch, and cannot depend on pixels")
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {number!r}")
    return build.const(int(number), I64)


def _pin_numbers(value: Value) -> None:
    if others := value.sources - {SHAPE}:
        Value(value.scalar, others).concrete("")


def decide(condition: Any) -> bool:
    """A comparison of sizes as a Python bool, for an `if` or `while` round whole operations.

    The function is traced once for each outcome, and the sizes stay run-time values.

    >>> import numpy as np, tilewise as tw
    >>> @tw.fuse
    ... def upright(img):
    ...     height, width = img.shape
    ...     return tw.transpose(img) if tw.decide(width > height) else img
    >>> upright(np.zeros((2, 5))).shape, upright(np.zeros((4, 3))).shape
    ((5, 2), (4, 3))
    """
    if isinstance(condition, Value) and not condition.varies:
        _pin_numbers(condition)
        trace, expr = current(), condition.expr
        if expr.op == "const":
            return bool(expr.attr)
        if trace.example and expr.op in COMPARISONS and all(map(is_size, expr.args)):
            return trace.decisions.setdefault(expr, holds(expr, trace.example.like))
    return bool(concrete(condition, "tw.decide compares sizes, not pixels; use `if` or tw.where"))
