"""Reassociates minima, maxima and integer sums, so that overlapping windows share their work.

An associative chain of these operations gives the same answer in any order. So the terms that all
of a register block's windows have in common are combined once, then those that each half of the
windows has, and so on.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from tilewise.ir import bounds
from tilewise.ir.expr import Expr

BlockPosition = tuple[int, int]
"""A row and an element within a register block."""
_Cut = tuple[list[BlockPosition], list[BlockPosition]]
_Term = tuple[Expr, int]
_FEWEST_TERMS = 4


def find_chains(
    nodes: Sequence[Expr], roots: Sequence[Expr]
) -> tuple[dict[Expr, list[Expr]], set[Expr]]:
    """Each chain's terms by its root, and the chains' partial results. `nodes` is a `walk`."""
    uses = Counter([*roots, *(arg for expr in nodes for arg in expr.args)])
    reading: set[Expr] = set()
    for expr in nodes:
        if expr.is_read or not reading.isdisjoint(expr.args):
            reading.add(expr)
    chains: dict[Expr, list[Expr]] = {}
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
            chains[expr] = terms
            partial.update(inner)
    return chains, partial


def shared_chains(
    terms: Sequence[Sequence[Expr]],
    positions: Sequence[BlockPosition],
    combine: Callable[[Expr, Expr], Expr],
) -> list[Expr]:
    """For each position, its `terms` combined, sharing partial results with the other positions."""
    results: dict[BlockPosition, Expr] = {}

    def split(pending: dict[BlockPosition, list[_Term]], so_far: list[Expr]) -> None:
        common = set.intersection(*map(set, pending.values()))
        shared = [term[0] for term in next(iter(pending.values())) if term in common]
        if shared:
            so_far = [functools.reduce(combine, [*so_far, functools.reduce(combine, shared)])]
        if len(pending) == 1:
            results[next(iter(pending))] = so_far[0]
            return
        rest = {
            position: [t for t in each if t not in common] for position, each in pending.items()
        }
        for half in min(_cuts(list(rest)), key=lambda cut: -_overlap(cut, rest)):
            split({position: rest[position] for position in half}, so_far)

    split({position: _numbered(each) for position, each in zip(positions, terms, strict=True)}, [])
    return [results[position] for position in positions]


def _numbered(terms: Sequence[Expr]) -> list[_Term]:
    """Numbers the repeats of each term, so that sets of terms count them all."""
    seen: Counter[Expr] = Counter()
    numbered = []
    for term in terms:
        seen[term] += 1
        numbered.append((term, seen[term]))
    return numbered


def _cuts(positions: list[BlockPosition]) -> list[_Cut]:
    """The ways to split a block: upper and lower, left and right, or every nth column apart."""
    cuts = []
    for axis in (0, 1):
        lines = sorted({position[axis] for position in positions})
        for chosen in (lines[: len(lines) // 2], *(lines[::step] for step in (2, 3, 4) if axis)):
            inside = [position for position in positions if position[axis] in chosen]
            outside = [position for position in positions if position[axis] not in chosen]
            if inside and outside:
                cuts.append((inside, outside))
    return cuts


def _overlap(cut: _Cut, terms: dict[BlockPosition, list[_Term]]) -> int:
    """The operations saved by combining, just once, what each side has in common."""
    return sum(
        (len(side) - 1) * len(set.intersection(*(set(terms[position]) for position in side)))
        for side in cut
    )
