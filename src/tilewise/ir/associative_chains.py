"""Finding the folds whose order is free: minima, maxima and integer sums of many terms."""

from collections import Counter
from collections.abc import Sequence

from tilewise.ir import bounds
from tilewise.ir.expr import Expr

_FEWEST_TERMS = 4


def find_chains(
    nodes: Sequence[Expr], roots: Sequence[Expr]
) -> tuple[dict[Expr, list[Expr]], set[Expr]]:
    """Each fold's terms, and the partial results that only lead to one. `nodes` is a `walk`."""
    uses = Counter([*roots, *(arg for expr in nodes for arg in expr.args)])
    reading: set[Expr] = set()
    for expr in nodes:
        if expr.is_read or not reading.isdisjoint(expr.args):
            reading.add(expr)
    folds: dict[Expr, list[Expr]] = {}
    partial: set[Expr] = set()
    for expr in reversed(nodes):
        exact = expr.op in ("min", "max") or (expr.op == "add" and expr.dtype.is_integer)
        if not exact or expr in partial or expr not in reading:
            continue
        terms, inner, pending = [], [], list(reversed(expr.args))
        while pending:
            term = pending.pop()
            if term.op == expr.op and uses[term] == 1:
                inner.append(term)
                pending.extend(reversed(term.args))
            else:
                terms.append(term)
        largest = sum(bounds.magnitude(term.bounds) for term in terms)
        may_overflow = (
            expr.op == "add" and expr.dtype.kind == "i" and largest > expr.dtype.limits[1]
        )
        if len(terms) >= _FEWEST_TERMS and not may_overflow:
            folds[expr] = terms
            partial.update(inner)
    return folds, partial
