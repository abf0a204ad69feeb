"""`sorted` as a sorting network. Comparisons whose results go unused are never emitted."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilewise.errors import LimitError
from tilewise.language.branches import merge, truth
from tilewise.language.values import Value, call_ufunc

LONGEST_SORT = 1024


def network(length: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange: the pairs of places to put in order, one after another."""
    top = 1 << max(length - 1, 1).bit_length() - 1
    block = top
    while block:
        gap, step, phase = block, top, 0
        while True:
            yield from ((i, i + gap) for i in range(length - gap) if i & block == phase)
            if step == block:
                break
            gap, step, phase = step - block, step // 2, block
        block //= 2


def precedes(left: Any, right: Any) -> Any:
    """`left < right`, comparing tuples and lists item by item as Python does."""
    if not isinstance(left, tuple | list):
        return left < right
    earlier: Any = len(left) < len(right)
    for a, b in reversed(list(zip(left, right, strict=False))):
        earlier = precedes(a, b) | (_equal(a, b) & earlier)
    return earlier


def _equal(left: Any, right: Any) -> Any:
    if not isinstance(left, tuple | list):
        return left == right
    same: Any = len(left) == len(right)
    for a, b in zip(left, right, strict=False):
        same = same & _equal(a, b)
    return same


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    decided = truth(condition)
    if isinstance(decided, Value):
        return merge(decided, if_true, if_false)
    return if_true if decided else if_false


def sort(
    items: Iterable[Any], key: Callable[[Any], Any] | None = None, reverse: bool = False
) -> list[Any]:
    values = list(items)
    if len(values) > LONGEST_SORT:
        raise LimitError(f"sorted() takes at most {LONGEST_SORT} run-time values")
    if key is None and not any(isinstance(value, tuple | list) for value in values):
        for i, j in network(len(values)):
            pair = values[i], values[j]
            values[i], values[j] = call_ufunc("minimum", *pair), call_ufunc("maximum", *pair)
        return values[::-1] if reverse else values
    # A network is not stable by itself, so each item's place breaks ties.
    ranked = [
        ((key(value) if key else value, -place if reverse else place), value)
        for place, value in enumerate(values)
    ]
    for i, j in network(len(ranked)):
        a, b = ranked[i], ranked[j]
        swap = precedes(b[0], a[0])
        ranked[i], ranked[j] = choose(swap, b, a), choose(swap, a, b)
    return [value for _, value in (reversed(ranked) if reverse else ranked)]
