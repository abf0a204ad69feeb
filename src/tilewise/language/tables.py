"""Tables: arrays that a stencil reads by absolute index."""

import math
from typing import Any

import numpy as np

from tilewise.dtypes import F64, I32, I64, DType, as_dtype, narrowest
from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Table, Uniform
from tilewise.language import arithmetic
from tilewise.language.arithmetic import Scalar
from tilewise.language.context import NeedsValues, current, need_symbolic_arrays
from tilewise.language.dependencies import PIXEL, zeros_of
from tilewise.language.numpy.small_arrays import SmallArray, refuse_masks
from tilewise.language.values import (
    Value,
    Vector,
    WholeArray,
    as_index,
    broadcast,
    is_whole,
    sources_of,
)
from tilewise.language.whole_images import looked_up

BY_VALUE_BYTES = 1024
"""A host table up to this size travels with the kernel's parameters."""
INDEXED = "indexed values"
"""The name of a table made from a list or an array, since a run-time value indexed it."""
_STATIC_ELEMENTS = 16384
_STATIC_ROW = 16


def static_shape(shape: tuple[int, ...]) -> tuple[int | None, ...]:
    """The extents that code is compiled for: all of a small table, only a short row otherwise."""
    if math.prod(shape) <= _STATIC_ELEMENTS:
        return shape
    return (*[None] * (len(shape) - 1), shape[-1] if shape[-1] <= _STATIC_ROW else None)


def make_table(
    name: str,
    dtype: DType,
    shape: tuple[int | None, ...],
    on_host: bool,
    index_type: DType = I32,
    data: np.ndarray[Any, Any] | None = None,
) -> Table:
    """A table in C order; extents that are None become uniforms."""
    extents = [
        node("uniform", index_type, attr=Uniform(f"{name}_extent{axis}", index_type))
        if extent is None
        else build.const(extent, index_type)
        for axis, extent in enumerate(shape)
    ]
    size = math.prod(extent or BY_VALUE_BYTES + 1 for extent in shape) * dtype.size
    return Table(name, dtype, tuple(extents), on_host and size <= BY_VALUE_BYTES, data)


def host_type(dtype: DType) -> DType:
    """The type in which a host table of `dtype` reaches the device."""
    return current().working if dtype is F64 else dtype


def fixed_table(name: str, contents: Any) -> "TableView":
    """A table whose contents are known now. They are still data: other contents share the code."""
    data = np.asarray(contents)
    if data.ndim == 0 or data.size == 0:
        raise ArgumentError(f"the table {name} must be an array with at least one element")
    dtype = host_type(as_dtype(data.dtype))
    if dtype is I64 and not isinstance(contents, np.ndarray):
        dtype = narrowest((int(data.min()), int(data.max())))  # Python's integers have no type
    data = np.array(data, dtype.numpy, order="C")
    table = make_table(name, dtype, data.shape, on_host=True, data=data)
    return TableView(current().made.setdefault((name, dtype, data.shape, data.tobytes()), table))


class TableView(Vector, WholeArray):
    """A table, or what is left of one after its first indices."""

    alike = False

    def __init__(
        self, table: Table, source: str | None = None, indices: tuple[Value, ...] = ()
    ) -> None:
        self.table = table
        self._sources: frozenset[object] = frozenset([source] if source else [])
        self._source, self._indices = source, indices

    def __repr__(self) -> str:
        return f"<table {self.table.name}>"

    @property
    def held(self) -> list[Any]:  # type: ignore[override]
        return [self[index] for index in range(len(self))]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(
            extent.attr if extent.op == "const" else Value(_positive(extent), self._sources)
            for extent in self.table.shape[len(self._indices) :]
        )

    @property
    def ndim(self) -> int:
        return len(self.table.shape) - len(self._indices)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype.numpy

    @property
    def may_hold_zeros(self) -> bool:
        """False if it is known to have none. A function that asks compiles once for each answer."""
        if self.table.data is not None:
            return not self.table.data.all()
        if self._source is None or self._source not in current().zeros:
            return True
        if (answer := current().zeros[self._source]) is None:
            raise NeedsValues(frozenset([zeros_of(self._source)]))
        return answer

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        if self.table.image:
            raise LanguageError(
                f"the table {self.table.name} is computed on the device, and can only be indexed"
            )
        if self.table.data is None:
            raise NeedsValues(frozenset([self._source or ""]))
        return np.array(self.table.data[tuple(map(int, self._indices))], dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.table.name == INDEXED:
            need_symbolic_arrays()
        raise LanguageError(f"the table {self.table.name} is read-only")

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        if any(isinstance(each, slice) or each is None or each is ... for each in indices):
            return np.asarray(self)[index]
        if len(indices) > self.ndim:
            raise LanguageError(
                f"the table {self.table.name} has {self.ndim} axes, not {len(indices)}"
            )
        if is_whole(indices):
            return looked_up(self._element, self.ndim, indices)
        refuse_masks(indices, SmallArray)  # a pixel's bools are 0 and 1 in each channel
        return broadcast(self._element, *indices)

    def _element(self, *given: Any) -> Any:
        indices = (*self._indices, *map(as_index, given))
        if any(each.expr.dtype.is_float for each in indices):
            raise LanguageError("a table's indices are integers; use int(...) or round(...)")
        table, trace = self.table, current()
        if len(indices) < len(table.shape):
            return TableView(table, self._source, indices)
        trace.count_operations()
        dtype = trace.working if table.dtype.is_float else table.dtype.arithmetic
        exprs = tuple(build.convert(each.expr, table.shape[0].dtype) for each in indices)
        element = arithmetic.stored(node("table", dtype, exprs, table), table.dtype)
        return Value(element, sources_of(indices) | ({PIXEL} if table.image else self._sources))


def _positive(extent: Expr) -> Scalar:
    return arithmetic.stored(build.maximum(extent, 1), extent.dtype)
