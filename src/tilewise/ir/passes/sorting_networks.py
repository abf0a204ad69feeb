"""Expands `rank` nodes into sorting networks of `min` and `max`, which need no branches.

The values of each row of a window are sorted, then rows are merged in pairs, pairs in fours, and so
on. Those steps are the same one row down, so neighbouring pixels share them.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewise.dtypes import F32, I32, I64
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.int_math import power_below
from tilewise.ir.traverse import rewrite, walk

Sortable = TypeVar("Sortable")
_FEW_RANKS = 2
_FEWEST_FOR_KEYS = 6


def expand_ranks(roots: Sequence[Expr], became: dict[Expr, Expr] | None = None) -> tuple[Expr, ...]:
    """`roots` without `rank` nodes. `became` is as `rewrite`'s `replacements`."""
    wanted = Counter(expr.args for expr in walk(roots) if expr.op == "rank")
    few = max(wanted.values(), default=0) <= _FEW_RANKS
    selector = functools.cache(functools.partial(_selector, few=few))
    return rewrite(roots, lambda e: selector(e.args)(e.attr) if e.op == "rank" else e, became)


def _selector(values: tuple[Expr, ...], few: bool) -> Callable[[int], Expr]:
    rows = _by_row(values)
    if not values[0].dtype.is_float or len(values) < _FEWEST_FOR_KEYS:
        return _integer_selector(rows, few)
    # Floats are ordered as integers: a `min` that passes NaN on takes most machines three steps.
    dtype = values[0].dtype
    keys = [[_flip(build.bitcast(v, I32 if dtype is F32 else I64)) for v in row] for row in rows]
    has_nan = build.any_of(build.any_of(map(build.isnan, row)) for row in rows)
    select = _integer_selector(keys, few)
    return lambda rank: build.select(
        has_nan, float("nan"), build.bitcast(_flip(select(rank)), dtype)
    )


def _flip(bits: Expr) -> Expr:
    """Maps a float's bits to an integer that sorts in the same order, and back."""
    return build.bit_xor(
        bits, build.bit_and(build.shr(bits, bits.dtype.bits - 1), bits.dtype.limits[1])
    )


def _by_row(values: Sequence[Expr]) -> list[list[Expr]]:
    """Groups values by the last row that each reads, from left to right within a row."""

    def last_read(value: Expr) -> tuple[int, ...]:
        reads = (expr for expr in walk([value]) if expr.op == "read")
        return max((tuple(arg.bounds[1] for arg in read.args) for read in reads), default=(0, 0, 0))

    rows: dict[tuple[int, ...], list[Expr]] = {}
    for offsets, value in sorted(
        zip(map(last_read, values), values, strict=True), key=lambda p: p[0]
    ):
        rows.setdefault(offsets[:2], []).append(value)
    return list(rows.values())


def _integer_selector(rows: list[list[Expr]], few: bool) -> Callable[[int], Expr]:
    singles = [[[value] for value in row] for row in rows]
    runs = [*map(_merge_all, singles)] if rows[1:] else singles[0]
    if not few or len(runs) == 1:
        return _merge_all(runs).__getitem__
    shared = {value for run in runs for value in run}

    def select(rank: int) -> Expr:
        networks = [_from_two_halves(runs, rank)]
        if len(runs[0]) > 1 and all(len(run) == len(runs[0]) for run in runs):
            networks.append(_from_sorted_grid(runs, rank))
        return min(networks, key=lambda network: len(walk([network], shared)))

    return select


def _from_two_halves(runs: list[list[Expr]], rank: int) -> Expr:
    """Selects a rank from two sorted halves, by trying every split of the `rank + 1` least."""
    if len(runs) == 1:
        return runs[0][rank]
    first, second = map(_merge_all, _halves(runs))
    candidates = []
    for taken in range(max(0, rank + 1 - len(second)), min(rank + 1, len(first)) + 1):
        ends = first[:taken][-1:] + second[: rank + 1 - taken][-1:]
        candidates.append(functools.reduce(build.maximum, ends))
    return functools.reduce(build.minimum, candidates)


def _from_sorted_grid(rows: list[list[Expr]], rank: int) -> Expr:
    """Selects a rank after sorting the columns too, which rules out most of the grid."""
    height, width = len(rows), len(rows[0])
    candidates, below = [], 0
    for x, column in enumerate(zip(*rows, strict=True)):
        for y, value in enumerate(_merge_all([[each] for each in column])):
            if (height - y) * (width - x) > height * width - rank:
                below += 1
            elif (y + 1) * (x + 1) <= rank + 1:
                candidates.append([value])
    return _from_two_halves(candidates, rank - below)


def _halves(runs: list[list[Expr]]) -> tuple[list[list[Expr]], list[list[Expr]]]:
    """Splits at a power of two, so that equal parts recur."""
    split = power_below(len(runs) - 1)
    return runs[:split], runs[split:]


def _merge_all(runs: list[list[Expr]]) -> list[Expr]:
    if len(runs) == 1:
        return runs[0]
    first, second = map(_merge_all, _halves(runs))
    return merge(first, second, _exchange)


def _exchange(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return build.minimum(a, b), build.maximum(a, b)


def merge(
    first: list[Sortable],
    second: list[Sortable],
    exchange: Callable[[Sortable, Sortable], tuple[Sortable, Sortable]],
) -> list[Sortable]:
    """Batcher's odd-even merge of two sorted runs. `exchange` puts two items in order."""
    if not first or not second:
        return first + second
    if len(first) == len(second) == 1:
        return list(exchange(first[0], second[0]))
    even, odd = (merge(first[start::2], second[start::2], exchange) for start in (0, 1))
    pairs = min(len(odd), len(even) - 1)
    middle = [each for index in range(pairs) for each in exchange(odd[index], even[index + 1])]
    return [even[0], *middle, *odd[pairs:], *even[pairs + 1 :]]
