"""Arrays as a kernel sees them: in device, threadgroup or a thread's own memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilewise.dtypes import I32, DType, as_dtype
from tilewise.errors import LanguageError, LimitError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Space
from tilewise.ir.routine import Array, Element, Read, Write
from tilewise.ir.traverse import rewrite, walk
from tilewise.language import arithmetic, limits
from tilewise.language.context import current, launch
from tilewise.language.explicit.threads import of_thread
from tilewise.language.numpy.ufunc_calls import call_ufunc
from tilewise.language.values import (
    Reference,
    Value,
    as_index,
    as_number,
    as_value,
    is_sequence,
    stating,
)

_MOST_AT_ONCE = 1024
"""The most elements that one expression may take from an array."""
_ALL = slice(None)


class ArrayView(Reference):
    """An array, or what is left of one after its first indices. Like NumPy's views, it is live."""

    alike = False

    def __init__(self, element: Element, shape: tuple[Any, ...], is_table: bool = False) -> None:
        self.element, self._shape, self._is_table = element, shape, is_table

    def __repr__(self) -> str:
        return f"<array {self.name}>"

    @property
    def name(self) -> str:
        return self.element.array.name or f"this {self.element.array.space} array"

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Any:
        return math.prod(self._shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element.array.dtype.numpy

    def __len__(self) -> int:
        return int(self._shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in self._places())

    def _places(self) -> range:
        if math.prod(map(int, self._shape)) > _MOST_AT_ONCE:
            raise LimitError(
                f"this has one thread go through all of {self.name} at once; index it with "
                "a thread's position, or loop with `for i in range(n)`"
            )
        return range(len(self))

    @property
    def held(self) -> list[Any]:  # type: ignore[override]
        return [each.copy() if isinstance(each, ArrayView) else each for each in self]

    def __getitem__(self, index: Any) -> Any:
        part = self.part(index)
        if part.ndim:
            return part
        dtype = part.element.array.dtype
        bounds = dtype.limits if dtype.is_integer else None
        variable = build.variable(f"${part.element.array.name}_value", dtype.arithmetic, 1, bounds)
        current().record(Read(variable, part.element))
        return stating(of_thread(variable, arithmetic.stored(variable, dtype).wraps), dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        part = self.writable_part(index)
        if not part.ndim:
            if is_sequence(value):
                raise LanguageError(f"an element of {self.name} holds one number, not several")
            stored = arithmetic.convert(as_number(value), part.element.array.dtype)
            current().record(Write(part.element, stored.expr))
            return
        value = value.copy() if isinstance(value, ArrayView) else value  # the two may overlap
        items = list(value) if is_sequence(value) else [value]
        if len(items) not in (1, len(part)):
            raise LanguageError(
                f"this part of {self.name} has {len(part)} elements, not {len(items)}"
            )
        for place in part._places():
            part[place] = items[place % len(items)]

    def writable_part(self, index: Any) -> "ArrayView":
        if self._is_table:
            raise LanguageError(f"the table {self.name} is read-only")
        return self.part(index)

    def part(self, index: Any) -> "ArrayView":
        given = index if isinstance(index, tuple) else (index,)
        while given and (given[-1] is ... or (type(given[-1]) is slice and given[-1] == _ALL)):
            given = given[:-1]
        if len(given) > self.ndim:
            raise LanguageError(f"{self.name} has {self.ndim} axes, and got {len(given)} indices")
        indices = [self._index(*each) for each in zip(given, self._shape, strict=False)]
        element = Element(self.element.array, (*self.element.indices, *indices))
        return type(self)(element, self._shape[len(given) :], self._is_table)

    def _index(self, given: Any, extent: Any) -> Expr:
        if isinstance(given, slice) or given is None or given is ... or is_sequence(given):
            raise LanguageError(
                f"{self.name} takes one integer for each axis, and no slices but a last `:`; "
                "to copy a tile into threadgroup memory, use tw.load_tile"
            )
        index = as_index(given)
        if index.expr.dtype.is_float:
            raise LanguageError("an index must be an integer; use int(...), round(...) or //")
        if self._is_table:
            index = call_ufunc("minimum", call_ufunc("maximum", index, 0), extent - 1)
        elif not isinstance(given, Value):
            if isinstance(extent, int) and not -extent <= given < extent:
                raise IndexError(
                    f"index {given} is out of range for {self.name}: that axis is {extent} long"
                )
            index = as_value(extent + given if given < 0 else given)
        return (index + 0).expr if index.dtype == np.bool_ else index.expr


def _folds(expr: Expr) -> bool:
    """Whether `expr` becomes a constant once its variables do."""
    ones = {each: build.const(1, each.dtype) for each in walk([expr]) if each.op == "var"}
    return rewrite([expr], replacements=ones)[0].op == "const"


def _extent(given: Any, space: Space) -> Any:
    """A Python integer, or a value that the host can work out at each launch."""
    value = as_value(given)
    if value.expr.dtype.is_float:
        raise LanguageError(f"the shape of an array is made of integers, not {given!r}")
    given_at_launch = value.sources and all(isinstance(each, str) for each in value.sources)
    if space == "threadgroup" and given_at_launch and _folds(value.expr):
        return value
    extent = value.concrete(f"the shape of a {space} array must be the same for every thread")
    if extent < 1:
        raise LanguageError(f"each axis of an array must be at least 1 long, not {extent}")
    return int(extent)


def extents_of(shape: Any, space: Space) -> tuple[Any, ...]:
    given: Sequence[Any] = shape if isinstance(shape, tuple | list) else (shape,)
    if not given:
        raise LanguageError("an array needs at least one axis; for one element, use the shape 1")
    return tuple(_extent(each, space) for each in given)


def element_type(dtype: Any) -> DType:
    return current().working if dtype is float else I32 if dtype is int else as_dtype(dtype)


def allocate(shape: Any, dtype: Any, space: Space) -> ArrayView:
    launch()
    extents = extents_of(shape, space)
    if space == "thread":
        limits.LOCAL_ELEMENTS.check(math.prod(extents))
    exprs = tuple(as_value(each).expr for each in extents)
    strides = [build.const(1)]
    for extent in reversed(exprs[1:]):
        strides.insert(0, build.mul(strides[0], build.cast(extent, I32)))
    element = element_type(dtype)
    return ArrayView(Element(Array("", element, space, exprs, tuple(strides))), extents)


def threadgroup(shape: Any, dtype: Any = float) -> Any:
    """An array that the threads of one threadgroup share. It starts unset.

    A shape made of the kernel's integer arguments or of arrays' shapes is sized at launch.
    """
    return allocate(shape, dtype, "threadgroup")
