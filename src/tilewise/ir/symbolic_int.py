"""Symbolic sizes, which record how they follow from an image's, so that a plan can be exported.

Planning is ordinary integer arithmetic. On a `Formula`, `+`, `-`, `*`, `//`, `%`, `least` and
`most` give a `Formula`, and `==` means equal at every size. `<`, `<=`, `>` and `>=` see only the
example's value, so they may choose a speed but never a result.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from tilewise.dtypes import Interval
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr
from tilewise.ir.traverse import walk

Terms = Mapping[tuple[Expr, ...], int]
"""A polynomial: the coefficient of each product."""


class Formula(int):
    """An integer that has the example's value, and a polynomial for its value at any size."""

    terms: Terms

    @staticmethod
    def of(expr: Expr, example: int) -> int:
        return expr.attr if expr.op == "const" else _polynomial([((expr,), 1)], example)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: Any) -> int:
        if not isinstance(other, int):
            return NotImplemented
        return _polynomial([*self.terms.items(), *_terms(other).items()], int(self) + int(other))

    def __mul__(self, other: Any) -> int:
        if not isinstance(other, int):
            return NotImplemented
        products = [(a + b, m * n) for a, m in self.terms.items() for b, n in _terms(other).items()]
        return _polynomial(products, int(self) * int(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self


def _terms(number: int) -> Terms:
    return number.terms if isinstance(number, Formula) else {(): number}


def _spelling(factor: Expr) -> list[str]:
    return [f"{each.op} {getattr(each.attr, 'name', each.attr)}" for each in walk([factor])]


def _polynomial(terms: Iterable[tuple[tuple[Expr, ...], int]], example: int) -> int:
    summed: dict[tuple[Expr, ...], int] = {}
    for factors, coefficient in terms:
        key = tuple(sorted(factors, key=_spelling, reverse=True))
        summed[key] = summed.get(key, 0) + coefficient
    summed = {factors: coefficient for factors, coefficient in summed.items() if coefficient}
    if not any(summed):
        return summed.get((), 0)
    formula = Formula(example)
    formula.terms = summed
    return formula


def _quotient(dividend: int, divisor: int) -> int:
    """Floor division by a positive divisor."""
    terms, example = _terms(dividend), int(dividend) // int(divisor)
    if not isinstance(divisor, Formula) and not any(n % divisor for f, n in terms.items() if f):
        return _polynomial([(factors, n // divisor) for factors, n in terms.items()], example)
    if all(coefficient < 0 for coefficient in terms.values()):  # as in -(-a // b)
        return -((divisor - 1 - dividend) // divisor)
    top, bottom = formula_of(dividend), formula_of(divisor)
    if range_of(top)[0] >= 0:
        return Formula.of(build.quot(top, bottom), example)
    return Formula.of(build.floor_divmod(top, bottom)[0], example)


def formula_of(number: int) -> Expr:
    terms = sorted(_terms(number).items(), key=lambda term: not term[0])
    products = (functools.reduce(build.mul, (*f, build.const(n))) for f, n in terms)
    return functools.reduce(build.add, products)


def range_of(formula: Expr, ranges: Mapping[Expr, Interval] | None = None) -> Interval:
    """The values that a formula can have, given that no size overflows, and any `ranges`."""
    found = dict(ranges or {})
    for each in walk([formula], found):
        operands = [found[arg] for arg in each.args]
        found[each] = (bounds.of(each.op, operands) if operands else None) or each.bounds
    return found[formula]


def least(a: int, b: int) -> int:
    if isinstance(a, Formula) or isinstance(b, Formula):
        return Formula.of(build.minimum(formula_of(a), formula_of(b)), int(min(a, b)))
    return min(a, b)


def most(a: int, b: int) -> int:
    if isinstance(a, Formula) or isinstance(b, Formula):
        return Formula.of(build.maximum(formula_of(a), formula_of(b)), int(max(a, b)))
    return max(a, b)
