"""Indexing Python's own containers with a value that is known only at run time."""

from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.language.tables import fixed_table
from tilewise.language.values import Value, broadcast, is_symbolic, leaves, pick, put, where


def indexable(container: Any) -> Any:
    if isinstance(container, list | tuple | range | np.ndarray):
        return _Sequence(container)
    return _Mapping(container) if type(container) is dict else container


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
            return broadcast(lambda each: pick(contents, each), index)
        table = fixed_table("values", contents)
        indices = index if isinstance(index, tuple) else (index,)
        return table[
            tuple(
                where(each < 0, each + extent, each) if not isinstance(each, slice) else each
                for each, extent in zip(indices, (*table.shape, *indices), strict=False)
            )
        ]

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, Value) and isinstance(self.container, list):
            put(self.container, index, value)
        elif isinstance(self.container, np.ndarray) and is_symbolic([index, value]):
            for each in leaves([index, value]):
                if isinstance(each, Value):
                    each.concrete(
                        "a NumPy array cannot hold run-time values; use a list, such as [0.0] * 9"
                    )
        else:
            self.container[index] = value


def _is_table(contents: Any) -> bool:
    if isinstance(contents, np.ndarray):
        return not contents.dtype.hasobject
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
        return key.concrete("a dict's key cannot depend on the pixel; use a list or a tw.Table")
    if is_symbolic(key):
        raise LanguageError("a dict's key cannot be a vector of channels")
    return key
