"""Sharing a minimum, maximum or integer sum between the overlapping windows of a block.

Such a fold gives the same answer in any order. So what all of the block's windows have in common
is folded once, then what each half of them has, and so on.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from tilewise.ir.expr import Expr

Place = tuple[int, int]
"""A row and an element within a block."""
_Term = tuple[Expr, int]


def shared_chains(
    terms: Sequence[Sequence[Expr]], places: Sequence[Place], combine: Callable[[Expr, Expr], Expr]
) -> list[Expr]:
    """For each place, the fold of its `terms`."""
    results: dict[Place, Expr] = {}

    def split(pending: dict[Place, list[_Term]], so_far: list[Expr]) -> None:
        common = set.intersection(*map(set, pending.values()))
        own = [term[0] for term in next(iter(pending.values())) if term in common]
        if own:
            so_far = [functools.reduce(combine, [*so_far, functools.reduce(combine, own)])]
        if len(pending) == 1:
            results[next(iter(pending))] = so_far[0]
            return
        rest = {place: [t for t in each if t not in common] for place, each in pending.items()}
        for half in min(_cuts(list(rest)), key=lambda cut: -_overlap(cut, rest)):
            split({place: rest[place] for place in half}, so_far)

    split({place: _numbered(each) for place, each in zip(places, terms, strict=True)}, [])
    return [results[place] for place in places]


def _numbered(terms: Sequence[Expr]) -> list[_Term]:
    """A term that occurs twice counts twice."""
    seen: Counter[Expr] = Counter()
    numbered = []
    for term in terms:
        seen[term] += 1
        numbered.append((term, seen[term]))
    return numbered


def _cuts(places: list[Place]) -> list[tuple[list[Place], list[Place]]]:
    """Into upper and lower, left and right, or every third column and the rest."""
    cuts = []
    for axis in (0, 1):
        lines = sorted({place[axis] for place in places})
        for chosen in (lines[: len(lines) // 2], *(lines[::step] for step in (2, 3, 4) if axis)):
            inside = [place for place in places if place[axis] in chosen]
            if 0 < len(inside) < len(places):
                cuts.append((inside, [place for place in places if place[axis] not in chosen]))
    return cuts


def _overlap(cut: tuple[list[Place], list[Place]], terms: dict[Place, list[_Term]]) -> int:
    """The operations saved by folding what each side has in common."""
    return sum(
        (len(side) - 1) * len(set.intersection(*(set(terms[place]) for place in side)))
        for side in cut
    )
