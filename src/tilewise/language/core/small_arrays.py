"""NumPy arrays created inside a stencil or kernel, whose elements are run-time values."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tilewise import bfloat16
from tilewise.dtypes import BF16, as_dtype
from tilewise.errors import LanguageError
from tilewise.language.core import arithmetic, hooks
from tilewise.language.core.selection import assign_item, select_item
from tilewise.language.core.values import (
    MemoryRef,
    Objects,
    Symbolic,
    Value,
    Vector,
    as_number,
    as_objects,
    broadcast,
    depth_of,
    elementwise,
    is_sequence,
    is_symbolic,
    leaves,
    where,
)

LARGEST = 1024


def from_objects(objects: Any, dtype: Any = None) -> Any:
    if isinstance(objects, list | tuple):
        return type(objects)(map(from_objects, objects))
    if not isinstance(objects, np.ndarray):
        return objects
    if bfloat16.is_meant_by(dtype):
        element: np.dtype[Any] | None = BF16.numpy
    else:
        element = None if dtype is None else np.dtype(dtype)
    items = [_converted(each, element) for each in objects.flat]
    offsets = np.arange(objects.size).reshape(objects.shape)
    return SmallArray(items, offsets, element) if objects.ndim else items[0]


def _converted(value: Any, dtype: np.dtype[Any] | None) -> Any:
    """Converts as NumPy stores `value`, but with the language's types for NumPy's defaults."""
    if dtype is None:
        return value
    if not isinstance(value, Value):
        return (dtype.type(value) if dtype is BF16.numpy else np.array(value).astype(dtype)).item()
    if dtype == np.float64:
        return elementwise(arithmetic.to_float, value)
    if dtype == np.int64:
        return elementwise(arithmetic.to_integer("trunc"), value)
    return value.astype(dtype)


def refuse_masks(indices: Iterable[Any], kind: type[Symbolic]) -> None:
    if any(isinstance(each, kind) and each.dtype == np.bool_ for each in indices):
        raise LanguageError(
            "an array cannot be indexed by a run-time mask, as that would set its length; "
            "use np.where(mask, values, 0)"
        )


def _viewing(name: str) -> Callable[..., "SmallArray"]:
    return lambda array, *args, **options: array._at(getattr(array.offsets, name)(*args, **options))


class _Live(Vector):
    """A vector that shares its items with others, so that `+=` changes it in place."""

    alike = False

    def _in_place(self, result: Any) -> Any:
        has_floats = any(arithmetic.is_fractional(as_number(each)) for each in leaves(result))
        if getattr(self, "holds_integers", False) and has_floats:
            raise LanguageError(
                "as in NumPy, an array of integers cannot take a float result in place; "
                "make it with dtype=float, or write a = a / b"
            )
        self[...] = result
        return self

    def __imatmul__(self, other: Any) -> Any:
        product = self @ other
        if not isinstance(product, Vector) or product.shape != self.shape:
            raise LanguageError("as in NumPy, `@=` cannot change an array's shape; write a = a @ b")
        return self._in_place(product)


class SmallArray(_Live):
    """An array whose views share one flat list, which branches and loops merge like any other."""

    precedence = 1

    def __init__(self, items: list[Any], offsets: Objects, element: np.dtype[Any] | None) -> None:
        self._items, self.offsets, self._element = items, offsets, element

    @property
    def storage(self) -> list[Any]:
        return self._items

    @property
    def held(self) -> list[Any]:  # type: ignore[override]
        return [self._at(each) for each in self.offsets]

    def like(self, items: Iterable[Any]) -> Vector:
        result: Vector = from_objects(as_objects(list(items)))
        return result

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.offsets.shape)

    @property
    def ndim(self) -> int:
        return self.offsets.ndim

    @property
    def size(self) -> int:
        return self.offsets.size

    @property
    def holds_integers(self) -> bool:
        return self._element is not None and self._element.kind in "iu"

    @property
    def flat(self) -> "SmallArray":
        return self.ravel()

    def __len__(self) -> int:
        return len(self.offsets)

    def _at(self, offsets: Any) -> Any:
        if not np.ndim(offsets):
            return self._items[offsets]
        view = SmallArray(self._items, offsets, self._element)
        return view if np.may_share_memory(offsets, self.offsets) else view.copy()

    def copy(self) -> Vector:
        items = [self._items[each] for each in self.offsets.flat]
        return SmallArray(items, np.arange(self.size).reshape(self.shape), self._element)

    reshape, ravel, flatten = map(_viewing, ("reshape", "ravel", "flatten"))
    transpose, swapaxes, squeeze = map(_viewing, ("transpose", "swapaxes", "squeeze"))
    T = property(transpose)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        target = as_dtype(dtype)
        converted = from_objects(as_objects(super().astype(target)), target.numpy)
        converted.stated = target
        return converted

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1) -> None:
        self[...] = np.sort(self, axis)

    def _alternatives(self, index: Any) -> tuple[Value, list[tuple[Any, ...]]] | None:
        """The first run-time integer in `index`, and `index` with each value it can have."""
        parts = index if isinstance(index, tuple) else (index,)
        for axis, part in enumerate(parts):
            if isinstance(part, Value):
                if any(each is None or each is ... for each in parts[:axis]) or axis >= self.ndim:
                    raise LanguageError("give one index or slice for each axis of the array")
                before, after = parts[:axis], parts[axis + 1 :]
                return part, [(*before, each, *after) for each in range(self.shape[axis])]
        if is_symbolic(index):
            refuse_masks(parts, Vector)
            raise LanguageError("a run-time array must be the only index; take one at a time")
        return None

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Vector) and index.dtype != np.bool_:
            return broadcast(self.__getitem__, index)
        if found := self._alternatives(index):
            return index_list([self[each] for each in found[1]], found[0])
        return self._at(self.offsets[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, Vector) and index.dtype == np.bool_:
            if is_sequence(value) or as_objects(index).shape != self.shape:
                raise LanguageError("a run-time mask has the array's shape, and sets one number")
            self[...] = where(index, value, self)
        elif found := self._alternatives(index):
            chosen, value = select_item(range(len(found[1])), found[0]), _detached(value)
            for position, each in enumerate(found[1]):
                self[each] = where(chosen == position, value, self[each])
        else:
            offsets = np.asarray(self.offsets[index])
            values = np.broadcast_to(as_objects(value), offsets.shape)
            for position, each in zip(offsets.flat, values.flat, strict=True):
                self._items[position] = _converted(each, self._element)
        self.stated = None


class SelectedRow(_Live):
    """`rows[index]` for a run-time index. As in Python, assigning to an item changes that row."""

    def __init__(self, rows: list[Any], index: Value) -> None:
        self._rows, self._index = rows, index

    @property
    def storage(self) -> list[Any]:
        return self._rows

    @property
    def held(self) -> list[Any]:  # type: ignore[override]
        return [self[at] for at in range(len(self))]

    @property
    def ndim(self) -> int:
        return depth_of(self._rows[0])

    def __len__(self) -> int:
        return len(self._rows[0])

    def _in_place(self, result: Any) -> Any:
        # A pixel is a value, whether or not it has channels.
        are_live = all(isinstance(row, _Live) for row in self._rows)
        return super()._in_place(result) if are_live else result

    def __getitem__(self, index: Any) -> Any:
        return index_list([_item(row, index) for row in self._rows], self._index)

    def __setitem__(self, index: Any, value: Any) -> None:
        chosen, value = select_item(range(len(self._rows)), self._index), _detached(value)
        for position, row in enumerate(self._rows):
            new = where(chosen == position, value, _item(row, index))
            if isinstance(row, list) and isinstance(index, Value):
                assign_item(row, index, new)
            else:
                row[slice(None) if index is ... else index] = new


def _item(row: Any, index: Any) -> Any:
    if index is ...:
        return row
    is_selected = isinstance(row, list) and isinstance(index, Value)
    return index_list(row, index) if is_selected else row[index]


def _detached(value: Any) -> Any:
    return from_objects(as_objects(value)) if isinstance(value, Vector) else value


def index_list(items: list[Any], index: Value) -> Any:
    """`items[index]` for a run-time index, as a live view if the items are mutable rows."""
    result = select_item(items, index)
    can_change = all(
        isinstance(each, list | Vector) and not isinstance(each, MemoryRef) for each in items
    )
    alike = isinstance(result, Vector) and result.alike
    are_images = any(isinstance(each, Vector) and each.is_whole for each in items)
    return SelectedRow(list(items), index) if can_change and not (alike or are_images) else result


hooks.from_objects = from_objects
