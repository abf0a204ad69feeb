"""Expressions with Python's operators, for writing numerical functions legibly."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewise.dtypes import F32, I32, I64, U32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, Op, node
from tilewise.ir.kernel import Let, Statement

ZERO = build.variable("zero", U32)
"""A uniform that is always 0. A shader compiler cannot see through what is combined with it."""


def _operator(op: Op, swapped: bool = False) -> Callable[["Term", "Term | float"], "Term"]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Term:
    def __init__(self, expr: Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    equals = _operator("eq")

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)

    def __invert__(self) -> "Term":
        return apply("not", self)

    def constant(self, value: float) -> "Term":
        return Term(build.const(value, self.dtype))

    def to(self, dtype: DType) -> "Term":
        """Converts to `dtype`. A float must be in the range of an integer `dtype`."""
        return Term(node("cast", dtype, (self.expr,)))

    def reinterpreted(self, dtype: DType) -> "Term":
        return Term(build.bitcast(self.expr, dtype))

    @property
    def bits(self) -> "Term":
        return self.reinterpreted(I32 if self.dtype is F32 else I64)

    @property
    def is_nan(self) -> "Term":
        return Term(build.isnan(self.expr))

    @property
    def info(self) -> "np.finfo[np.float64]":
        return np.finfo(self.dtype.numpy)

    def by_width(self, single: int, double: int) -> int:
        return single if self.dtype is F32 else double


TermFunction = Callable[..., Term]


class Procedure(Term):
    """A formula's value, with the statements that must run before it."""

    def __init__(self, body: list[Statement], value: Term) -> None:
        super().__init__(value.expr)
        self.body = body


def declare(body: list[Statement], name: str, value: Term, mutable: bool = False) -> Term:
    """Appends a variable to `body`."""
    variable = build.variable(name, value.dtype)
    body.append(Let(variable, value.expr, mutable))
    return Term(variable)


def _operand(value: Term | float) -> build.Operand:
    return value.expr if isinstance(value, Term) else value


def apply(op: Op, *operands: Term | float) -> Term:
    return Term(build.operation(op, *map(_operand, operands)))


def native(op: Op, *operands: Term) -> Term:
    """The language's own function, even where it is otherwise replaced."""
    return Term(node(op, operands[0].dtype, tuple(each.expr for each in operands), "native"))


def where(condition: Term, if_true: Term | float, if_false: Term | float) -> Term:
    return apply("select", condition, if_true, if_false)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Evaluates by Horner's rule. `coefficients` start with the constant term."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = apply("fma", total, x, coefficient)
    return total


def hidden(value: Expr, combine: Callable[[Expr, Expr], Expr] = build.bit_xor) -> Expr:
    """The same float, hidden from the compiler so that it is not merged with later arithmetic."""
    bits = build.bitcast(value, value.dtype.unsigned)
    return build.bitcast(combine(bits, build.cast(ZERO, bits.dtype)), value.dtype)
