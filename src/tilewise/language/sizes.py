"""Arguments that set the size of a result or the length of a loop of launches."""

import numbers
from typing import Any

from tilewise.dtypes import I64
from tilewise.errors import ArgumentTypeError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.sizes import is_size
from tilewise.language.values import SHAPE, Value, concrete


def size_of(name: str, value: Any) -> Expr:
    """For `ir.sizes.evaluate`. It may follow from images' sizes without fixing them."""
    if isinstance(value, Value) and not value.varies:
        if others := value.sources - {SHAPE}:
            Value(value.scalar, others).concrete("")
        if is_size(value.expr):
            return value.expr
    number = concrete(value, f"{name} must be known before the launch, and cannot depend on pixels")
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {number!r}")
    return build.const(int(number), I64)
