"""A kernel's arrays, in device, threadgroup or private memory, and atomics on their elements."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewise.dtypes import I32, U32, DType, as_dtype
from tilewise.errors import LanguageError, LimitError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Space
from tilewise.ir.routine import Element, Read, RoutineArray, Update, Write
from tilewise.ir.traverse import rewrite, walk
from tilewise.language.core import arithmetic, hooks, limits
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import current, launch
from tilewise.language.core.values import (
    MemoryRef,
    Value,
    as_index,
    as_number,
    as_value,
    is_sequence,
    stating,
)
from tilewise.language.explicit.threads import per_thread

_MOST_AT_ONCE = 1024
"""The most elements that one expression may take from an array."""
_ALL = slice(None)


class ArrayView(MemoryRef):
    """An array, or what is left of one after its first indices: a live view, as in NumPy."""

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
    def dtype(self) -> np.dtype[Any]:
        return self.element.array.dtype.numpy

    def __len__(self) -> int:
        return int(self._shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in self._positions())

    def _positions(self) -> range:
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
        return stating(per_thread(variable, arithmetic.stored(variable, dtype).wraps), dtype)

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
        for position in part._positions():
            part[position] = items[position % len(items)]

    def writable_part(self, index: Any) -> "ArrayView":
        if self._is_table:
            raise LanguageError(f"the table {self.name} is read-only")
        return self.part(index)

    def part(self, index: Any) -> "ArrayView":
        keys = index if isinstance(index, tuple) else (index,)
        while keys and (keys[-1] is ... or (type(keys[-1]) is slice and keys[-1] == _ALL)):
            keys = keys[:-1]
        if len(keys) > self.ndim:
            raise LanguageError(f"{self.name} has {self.ndim} axes, and got {len(keys)} indices")
        indices = [self._index(*each) for each in zip(keys, self._shape, strict=False)]
        element = Element(self.element.array, (*self.element.indices, *indices))
        return type(self)(element, self._shape[len(keys) :], self._is_table)

    def _index(self, key: Any, extent: Any) -> Expr:
        if isinstance(key, slice) or key is None or key is ... or is_sequence(key):
            raise LanguageError(
                f"{self.name} takes one integer for each axis, and no slices but a last `:`; "
                "to copy a tile into threadgroup memory, use tw.load_tile"
            )
        index = as_index(key)
        if index.expr.dtype.is_float:
            raise LanguageError("an index must be an integer; use int(...), round(...) or //")
        if self._is_table:
            index = call_ufunc("minimum", call_ufunc("maximum", index, 0), extent - 1)
        elif not isinstance(key, Value):
            if isinstance(extent, int) and not -extent <= key < extent:
                raise IndexError(
                    f"index {key} is out of range for {self.name}: that axis is {extent} long"
                )
            index = as_value(extent + key if key < 0 else key)
        return (index + 0).expr if index.dtype == np.bool_ else index.expr


def _folds_to_constant(expr: Expr) -> bool:
    """Whether `expr` becomes a constant once its variables do."""
    ones = {each: build.const(1, each.dtype) for each in walk([expr]) if each.op == "var"}
    return rewrite([expr], replacements=ones)[0].op == "const"


def _extent(size: Any, space: Space) -> Any:
    """An axis's length: a Python integer, or a value that the host can evaluate at each launch."""
    value = as_value(size)
    if value.expr.dtype.is_float:
        raise LanguageError(f"the shape of an array is made of integers, not {size!r}")
    of_arguments = value.deps and all(isinstance(each, str) for each in value.deps)
    if space == "threadgroup" and of_arguments and _folds_to_constant(value.expr):
        return value
    extent = value.concrete(f"the shape of a {space} array must be the same for every thread")
    if extent < 1:
        raise LanguageError(f"each axis of an array must be at least 1 long, not {extent}")
    return int(extent)


def extents_of(shape: Any, space: Space) -> tuple[Any, ...]:
    sizes: Sequence[Any] = shape if isinstance(shape, tuple | list) else (shape,)
    if not sizes:
        raise LanguageError("an array needs at least one axis; for one element, use the shape 1")
    return tuple(_extent(each, space) for each in sizes)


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
    return ArrayView(Element(RoutineArray("", element, space, exprs, tuple(strides))), extents)


def threadgroup(shape: Any, dtype: Any = float) -> Any:
    """An array that the threads of one threadgroup share. It starts unset.

    A shape made of the kernel's integer arguments or of arrays' shapes is sized at launch.
    """
    return allocate(shape, dtype, "threadgroup")


def local(shape: Any, dtype: Any = float) -> Any:
    """An array for indices known only at run time. It starts unset.

    In a kernel it is the thread's own. In a function that `tw.map_tiles` runs, it is the tile's.
    """
    if current().tile == "parallel":
        raise LanguageError("make tw.local arrays before the tw.parallel loop, with an axis for it")
    if current().tile:
        return hooks.tile_array(extents_of(shape, "thread"), element_type(dtype))
    return allocate(shape, dtype, "thread")


_COMPARING = ("min", "max", "exchange")


def _atomic(operation: str, summary: str) -> Callable[[Any, Any, Any], Any]:
    name = f"atomic_{operation}"

    def atomic(array: Any, index: Any, value: Any) -> Any:
        if not current().tile:
            launch()
        if not isinstance(array, ArrayView) or array.element.array.space == "thread":
            raise LanguageError(
                f"tw.{name} takes a device or threadgroup array, an index and a value, "
                f"as in tw.{name}(counts, i, 1)"
            )
        part, dtype = array.writable_part(index), array.element.array.dtype
        number = arithmetic.as_stored(as_number(value))
        if part.ndim:
            raise LanguageError(f"tw.{name} needs an index for each axis of {array.name}")
        if dtype not in (I32, U32):
            raise LanguageError(
                f"atomics work on int32 and uint32, which every GPU has; {array.name} is {dtype}"
            )
        if arithmetic.is_fractional(number):
            raise LanguageError(f"tw.{name} takes an integer; use int(...) or round(...)")
        # Sums and bits wrap, so that adding -1 to a uint32 counts down. The rest store as usual.
        narrow = arithmetic.convert if operation in _COMPARING else arithmetic.astype
        narrowed = narrow(number, dtype)
        old = build.variable("$old", dtype)
        current().record(Update(old, operation, part.element, narrowed.expr))
        return per_thread(old)

    atomic.__name__ = atomic.__qualname__ = name
    atomic.__doc__ = f"{summary} in one indivisible step, and returns what it held before."
    return atomic


atomic_add = _atomic("add", "Adds `value` to `array[index]`")
atomic_min = _atomic("min", "Lowers `array[index]` to at most `value`")
atomic_max = _atomic("max", "Raises `array[index]` to at least `value`")
atomic_and = _atomic("and", "Does `array[index] &= value`")
atomic_or = _atomic("or", "Does `array[index] |= value`")
atomic_xor = _atomic("xor", "Does `array[index] ^= value`")
atomic_exchange = _atomic("exchange", "Stores `value` in `array[index]`")
