"""What Python's lists, tuples and dicts do by comparing their items, on run-time values."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from tilewise.language.numpy import sorting
from tilewise.language.numpy.sorting import equal
from tilewise.language.numpy.ufunc_calls import call_ufunc
from tilewise.language.python.branches import negation
from tilewise.language.values import Symbolic, Vector, is_symbolic


def _comparison(native: Any, symbolic: Callable[[Any, Any], Any]) -> Any:
    def compare(self: "_Comparable", other: Any) -> Any:
        lexical = isinstance(other, list | tuple) and is_symbolic([self.items, other])
        return (symbolic if lexical else native)(self.items, other)

    return compare


def _no_later(left: Any, right: Any) -> Any:
    return sorting.precedes(left, right) | equal(left, right)


class _Comparable:
    def __init__(self, items: Any) -> None:
        self.items = items

    __eq__ = _comparison(operator.eq, equal)
    __ne__ = _comparison(operator.ne, lambda a, b: negation(equal(a, b)))
    __lt__ = _comparison(operator.lt, sorting.precedes)
    __gt__ = _comparison(operator.gt, lambda a, b: sorting.precedes(b, a))
    __le__ = _comparison(operator.le, _no_later)
    __ge__ = _comparison(operator.ge, lambda a, b: _no_later(b, a))


def comparable(operand: Any) -> Any:
    return _Comparable(operand) if isinstance(operand, list | tuple) else operand


def contains(item: Any, container: Any) -> Any:
    if not is_symbolic(item) and not is_symbolic(container):
        return item in container
    if isinstance(container, Symbolic) and container.is_whole:
        return (container == item).any()
    matches = [equal(item, each) for each in container]
    flat = [leaf for match in matches for leaf in (match if isinstance(match, Vector) else [match])]
    return functools.reduce(functools.partial(call_ufunc, "logical_or"), flat, False)


def _count(items: Any, item: Any) -> Any:
    return sum(equal(each, item) for each in items)


def _first_match(pairs: Any, wanted: Any, otherwise: Any) -> Any:
    for candidate, answer in reversed(list(pairs)):
        otherwise = sorting.choose(equal(candidate, wanted), answer, otherwise)
    return otherwise


def _index(items: Any, item: Any) -> Any:
    """Where Python would raise, -1."""
    return _first_match(zip(items, range(len(items)), strict=True), item, -1)


def _remove(items: list[Any], item: Any) -> None:
    """Where Python would raise, it removes the last."""
    found, kept = False, []
    for here, following in itertools.pairwise(items):
        found = found | equal(here, item)
        kept.append(sorting.choose(found, following, here))
    items.pop()
    items[:] = kept


def _get(mapping: Any, key: Any, default: Any = None) -> Any:
    if default is None or not is_symbolic(key):
        return mapping.get(key, default)
    return _first_match(mapping.items(), key, default)


_METHODS: dict[str, Callable[..., Any]] = {
    "list.count": _count, "tuple.count": _count, "list.index": _index, "tuple.index": _index,
    "list.remove": _remove, "dict.get": _get,
}  # fmt: skip


def twin_of_method(method: Any) -> Callable[..., Any] | None:
    twin, owner = _METHODS.get(method.__qualname__), method.__self__
    if twin is None:
        return None
    return lambda *args: twin(owner, *args) if is_symbolic([owner, *args]) else method(*args)
