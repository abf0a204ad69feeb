"""`sorted`. Plain values become `rank` nodes, so that only the ranks used are ever computed."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from tilewise.ir.expr import node
from tilewise.ir.passes.sorting_networks import merge as merge_runs
from tilewise.language.core import limits, metadata
from tilewise.language.core.context import current
from tilewise.language.core.selection import choose
from tilewise.language.core.values import Value, Vector, broadcast, deps_of, is_symbolic, unified


def precedes(left: Any, right: Any) -> Any:
    """`left < right`, comparing tuples and lists item by item as Python does."""
    if not isinstance(left, tuple | list):
        return left < right
    earlier: Any = len(left) < len(right)
    for a, b in reversed(list(zip(left, right, strict=False))):
        earlier = precedes(a, b) | (equal(a, b) & earlier)
    return earlier


def equal(left: Any, right: Any) -> Any:
    """`left == right`, of numbers or of lists and tuples of them."""
    if not is_symbolic([left, right]) or isinstance(left, Vector) or isinstance(right, Vector):
        return left == right
    kinds = [[isinstance(each, kind) for kind in (list, tuple)] for each in (left, right)]
    if kinds[0] != kinds[1] or not any(kinds[0]):
        return kinds[0] == kinds[1] and left == right
    if len(left) != len(right):
        return False
    return functools.reduce(operator.and_, map(equal, left, right), True)


def _exchange(a: Any, b: Any) -> tuple[Any, Any]:
    swap = precedes(b[0], a[0])
    return choose(swap, b, a), choose(swap, a, b)


def _rank(rank: int, *items: Any) -> Value:
    values, trace = _unified(items), current()
    trace.count_nodes(len(values).bit_length())
    expr = node("rank", values[0].expr.dtype, tuple(value.expr for value in values), rank)
    return Value(metadata.like(values[0].scalar, expr), deps_of(values))


def _unified(items: tuple[Any, ...]) -> list[Value]:
    """`unified(items)`, computed once for all the ranks of one sort."""
    contents = [getattr(each, "scalar", each) for each in items]  # an image can change in place
    memo, key = current().memo, ("sorted", *map(id, items), *map(id, contents))
    if key not in memo:
        memo[key] = (items, contents), unified(list(items))
    values: list[Value] = memo[key][1]
    return values


def sort(
    items: Iterable[Any], key: Callable[[Any], Any] | None = None, reverse: bool = False
) -> list[Any]:
    values = list(items)
    limits.SORTED.check(len(values))
    if key is None and not any(isinstance(value, tuple | list) for value in values):
        ordered = [
            broadcast(functools.partial(_rank, rank), *values) for rank in range(len(values))
        ]
        return ordered[::-1] if reverse else ordered
    # A network is not stable by itself, so each item's position breaks ties.
    ranked = [
        ((key(value) if key else value, -position if reverse else position), value)
        for position, value in enumerate(values)
    ]
    runs = [[each] for each in ranked]
    while runs[1:]:
        runs = [*runs[2:], merge_runs(runs[0], runs[1], _exchange)]
    ranked = runs[0]
    return [value for _, value in (reversed(ranked) if reverse else ranked)]
