"""Proves that one integer is at most another, so that bounds checks can be eliminated.

The proof combines value ranges with the linear inequalities that enclosing branches and loops
imply.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tilewise.dtypes import BOOL
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr
from tilewise.ir.traverse import in_post_order

_Sum = dict[Expr, int]
"""A linear form that cannot overflow: each term's factor. A constant is a multiple of `_ONE`."""
_ONE = build.const(1)
_MOST_STEPS, _MOST_TERMS = 4, 6
"""Limits past which the search gives up."""


@dataclass(frozen=True)
class Facts:
    """The inequalities that are known to hold at one point of a program."""

    sums: tuple[_Sum, ...] = ()
    """Linear forms that are each at most 0."""

    def given(self, condition: Expr, holds: bool = True) -> "Facts":
        return Facts((*self.sums, *_implied(condition, holds)))

    def with_at_most(self, left: Expr, right: Expr, less: int = 0) -> "Facts":
        return Facts((*self.sums, _excess(left, right, less)))

    def prove_at_most(self, left: Expr, right: Expr, less: int = 0) -> bool:
        """Whether `left <= right - less` for certain."""
        return self._prove(_excess(left, right, less), _MOST_STEPS)

    def _prove(self, total: _Sum, steps: int) -> bool:
        """Whether `total <= 0` is provable. Each step replaces one term with a bound on it."""
        if sum(factor * term.bounds[factor > 0] for term, factor in total.items()) <= 0:
            return True
        if not steps or len(total) > _MOST_TERMS:
            return False
        for term, factor in total.items():
            for known in () if term is _ONE else (*self.sums, *_always(term)):
                if known.get(term, 0) * factor > 0 and self._prove(
                    _combined((abs(known[term]), total), (-abs(factor), known)), steps - 1
                ):
                    return True
            cases = self._cases(term)
            if cases and all(
                facts._prove(_combined((1, total), (factor, change)), steps - 1)
                for facts, change in cases
            ):
                return True
        return False

    def _cases(self, term: Expr) -> list[tuple["Facts", _Sum]]:
        """For a choice among operands: what is known in each case, and the operand less `term`."""
        if term.op == "select":
            condition, *values = term.args
            known = self.given(condition), self.given(condition, False)
        elif term.op in ("min", "max"):
            values, known = [*term.args], (self, self)
        else:
            return []
        changes = (_combined((1, _sum_of(each)), (-1, {term: 1})) for each in values)
        return [*zip(known, changes, strict=True)]


def _implied(condition: Expr, holds: bool) -> Iterator[_Sum]:
    op, args = condition.op, condition.args
    if op == "not":
        yield from _implied(args[0], not holds)
    elif op == ("and" if holds else "or"):
        for each in args:
            yield from _implied(each, holds)
    elif op in ("lt", "le") and args[0].dtype.is_integer:
        left, right = args if holds else args[::-1]
        yield _excess(left, right, int((op == "lt") == holds))
    elif op == ("eq" if holds else "ne") and args[0].dtype.is_integer:
        yield from (_excess(args[0], args[1]), _excess(args[1], args[0]))


def _always(term: Expr) -> list[_Sum]:
    if term.op == "min":
        return [_excess(term, each) for each in term.args]
    if term.op == "max":
        return [_excess(each, term) for each in term.args]
    if term.op == "rem" and term.args[1].bounds[0] > 0:
        divisor = _sum_of(term.args[1])
        return [_combined((1, {term: sign, _ONE: 1}), (-1, divisor)) for sign in (1, -1)]
    return []


def _excess(left: Expr, right: Expr, less: int = 0) -> _Sum:
    return _combined((1, _sum_of(left)), (-1, _sum_of(right)), (less, {_ONE: 1}))


def _combined(*parts: tuple[int, _Sum]) -> _Sum:
    total: _Sum = defaultdict(int)
    for scale, part in parts:
        for term, factor in part.items():
            total[term] += scale * factor
    return {term: factor for term, factor in total.items() if factor}


def _sum_of(expr: Expr) -> _Sum:
    sums: dict[Expr, _Sum] = {}
    for each in in_post_order([expr], lambda part: part.args if _factors(part) else ()):
        factors = _factors(each)
        if factors:
            sums[each] = _combined(*zip(factors, map(sums.__getitem__, each.args), strict=True))
        else:
            sums[each] = {_ONE: each.bounds[0]} if each.op == "const" else {each: 1}
    return sums[expr]


def _factors(expr: Expr) -> tuple[int, ...]:
    """The coefficients of the operands, if `expr` is linear in them and cannot wrap."""
    factors = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}.get(expr.op, ())
    if expr.op == "mul" and expr.args[1].op == "const":
        factors = expr.args[1].attr, 0
    if not factors or expr.dtype is BOOL or any(e.dtype.is_float for e in (expr, *expr.args)):
        return ()
    reach = bounds.of(expr.op, [each.bounds for each in expr.args])
    return factors if reach and expr.dtype.holds(reach) else ()
