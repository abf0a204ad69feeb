"""Indexing Python's own containers with a value that is known only at run time."""

from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.language.context import SYMBOLIC_ARRAYS, current, need_symbolic_arrays
from tilewise.language.numpy.small_arrays import picked, refuse_masks
from tilewise.language.python.list_select import put
from tilewise.language.python.snapshots import forget_aliases_of
from tilewise.language.tables import INDEXED, fixed_table
from tilewise.language.values import (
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


def indexable(container: Any) -> Any:
    if isinstance(container, list | tuple | range | np.ndarray):
        return _Sequence(container)
    return _Mapping(container) if type(container) is dict else container


def assignable(container: Any) -> Any:
    """`indexable`, for a container that is about to change, or whose item is."""
    forget_aliases_of(container)
    return _Changing(container) if isinstance(container, list | tuple) else indexable(container)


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
            return broadcast(lambda each: picked(contents, each), index)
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
            put(self.container, index, value)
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


class _Changing(_Sequence):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Value) and is_whole(self.container) and not index.varies:
            index = index.concrete("")  # it is the image itself that changes, and not a choice
        return picked(self.container, index) if isinstance(index, Value) else self.container[index]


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
