"""Python's lists, tuples and dicts with run-time values as their items, indices or keys."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import SYMBOLIC_ARRAYS, current, need_symbolic_arrays
from tilewise.language.core.selection import assign_item, choose, forget_aliases_of, negation
from tilewise.language.core.small_arrays import index_list, refuse_masks
from tilewise.language.core.tables import INDEXED, fixed_table
from tilewise.language.core.values import (
    Symbolic,
    Value,
    Vector,
    broadcast,
    is_symbolic,
    is_whole,
    leaves,
    values_in,
    where,
)
from tilewise.language.numpy import sorting
from tilewise.language.numpy.sorting import equal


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
        otherwise = choose(equal(candidate, wanted), answer, otherwise)
    return otherwise


def _index(items: Any, item: Any) -> Any:
    """`items.index(item)`, which gives -1 where Python would raise."""
    return _first_match(zip(items, range(len(items)), strict=True), item, -1)


def _remove(items: list[Any], item: Any) -> None:
    """`items.remove(item)`, which removes the last item where Python would raise."""
    found, kept = False, []
    for here, following in itertools.pairwise(items):
        found = found | equal(here, item)
        kept.append(choose(found, following, here))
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


def method_overload_of(method: Any) -> Callable[..., Any] | None:
    overload, owner = _METHODS.get(method.__qualname__), method.__self__
    if overload is None:
        return None
    return lambda *args: overload(owner, *args) if is_symbolic([owner, *args]) else method(*args)


def indexable(container: Any) -> Any:
    if isinstance(container, list | tuple | range | np.ndarray):
        return _Sequence(container)
    return _Mapping(container) if type(container) is dict else container


def assignable(container: Any) -> Any:
    """Like `indexable`, for a container that is about to change, or whose item is."""
    forget_aliases_of(container)
    return _Mutated(container) if isinstance(container, list | tuple) else indexable(container)


class _Indexable:
    def __init__(self, container: Any) -> None:
        self.container = container

    def __delitem__(self, index: Any) -> None:
        del self.container[index]


class _Sequence(_Indexable):
    def __getitem__(self, index: Any) -> Any:
        if not is_symbolic(index):
            return self.container[index]
        contents: Any = (
            self.container if isinstance(self.container, np.ndarray) else list(self.container)
        )
        if not _is_table(contents):
            return broadcast(lambda each: index_list(contents, each), index)
        table = fixed_table(INDEXED, contents)
        indices = index if isinstance(index, tuple) else (index,)
        if isinstance(contents, np.ndarray):
            refuse_masks(indices, Symbolic if is_whole(indices) else Vector)
        return table[
            tuple(
                where(each < 0, each + extent, each) if not isinstance(each, slice) else each
                for each, extent in zip(indices, (*table.shape, *indices), strict=False)
            )
        ]

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, Value) and isinstance(self.container, list):
            assign_item(self.container, index, value)
        elif isinstance(self.container, np.ndarray) and is_whole([index, value]):
            raise LanguageError(
                "a NumPy array cannot hold a whole image; start from np.zeros_like(img), or join "
                'channels with np.stack(images, axis="C")'
            )
        elif isinstance(self.container, np.ndarray) and is_symbolic([index, value]):
            for each in values_in([index, value]):
                if not each.varies:
                    each.concrete("")
            need_symbolic_arrays()
        else:
            self.container[index] = value


class _Mutated(_Sequence):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Value) and is_whole(self.container) and not index.varies:
            index = index.concrete("")  # it is the image itself that changes, and not a choice
        return (
            index_list(self.container, index) if isinstance(index, Value) else self.container[index]
        )


def _is_table(contents: Any) -> bool:
    if isinstance(contents, np.ndarray):
        return not contents.dtype.hasobject
    if SYMBOLIC_ARRAYS in current().unrolled and any(isinstance(row, list) for row in contents):
        return False  # a row may be assigned to
    numbers = all(isinstance(each, int | float | np.number | np.bool_) for each in leaves(contents))
    return numbers and len({np.shape(row) for row in contents}) == 1


class _Mapping(_Indexable):
    def __getitem__(self, key: Any) -> Any:
        return self.container[_concrete(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.container[_concrete(key)] = value


def _concrete(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_concrete, key))
    if isinstance(key, Value):
        return key.concrete(
            "a dict's key cannot depend on the pixel; use a list, a tw.Table or .get(key, default)"
        )
    if is_symbolic(key):
        raise LanguageError("a dict's key cannot be a vector of channels")
    return key
