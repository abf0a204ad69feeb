"""Tables: arrays that a stencil reads by absolute index.

A table is an argument, a constant, or any whole image, of which each
sample of a batch reads its own part.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from tilewise.dtypes import F64, I32, I64, DType, as_dtype, narrowest
from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import BATCH, CHANNEL, Image, Table, Uniform
from tilewise.language.core import arithmetic
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.axes import array_axes, spatial_value
from tilewise.language.core.context import (
    PIXEL,
    SHAPE,
    ChannelsMix,
    NeedsValues,
    current,
    need_symbolic_arrays,
    zeros_of,
)
from tilewise.language.core.domains import position_on, samples_like
from tilewise.language.core.images import image_of, require_named_method
from tilewise.language.core.sampling import interpolate
from tilewise.language.core.small_arrays import SmallArray, refuse_masks
from tilewise.language.core.values import (
    Value,
    Vector,
    WholeArray,
    as_index,
    broadcast,
    deps_of,
    is_sequence,
    is_whole,
)
from tilewise.language.core.whole_images import look_up

BY_VALUE_BYTES = 1024
"""A host table up to this size travels with the kernel's parameters."""
INDEXED = "indexed values"
"""The name of the table that a list or an array becomes when a run-time value indexes it."""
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
    """A table of known contents. They are passed as data, so other contents share the code."""
    data = np.asarray(contents)
    if data.ndim == 0 or data.size == 0:
        raise ArgumentError(f"the table {name} must be an array with at least one element")
    dtype = host_type(as_dtype(data.dtype))
    if dtype is I64 and not isinstance(contents, np.ndarray):
        dtype = narrowest((int(data.min()), int(data.max())))  # Python's integers have no type
    data = np.array(data, dtype.numpy, order="C")
    table = make_table(name, dtype, data.shape, on_host=True, data=data)
    return TableView(current().memo.setdefault((name, dtype, data.shape, data.tobytes()), table))


class TableView(Vector, WholeArray):
    """A table, or what is left of one after its first indices."""

    alike = False

    def __init__(
        self, table: Table, argument: str | None = None, indices: tuple[Value, ...] = ()
    ) -> None:
        self.table = table
        self._deps: frozenset[object] = frozenset([argument] if argument else [])
        self._argument, self._indices = argument, indices

    def __repr__(self) -> str:
        return f"<table {self.table.name}>"

    @property
    def held(self) -> list[Any]:  # type: ignore[override]
        return [self[index] for index in range(len(self))]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(
            extent.attr if extent.op == "const" else Value(_positive(extent), self._deps)
            for extent in self.table.shape[len(self._indices) :]
        )

    @property
    def ndim(self) -> int:
        return len(self.table.shape) - len(self._indices)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype.numpy

    @property
    def may_hold_zeros(self) -> bool:
        """Whether an element may be zero. A function that asks compiles once for each answer."""
        if self.table.data is not None:
            return not self.table.data.all()
        if self._argument is None or self._argument not in current().zeros:
            return True
        if (answer := current().zeros[self._argument]) is None:
            raise NeedsValues(frozenset([zeros_of(self._argument)]))
        return answer

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        if self.table.image:
            raise LanguageError(
                f"the table {self.table.name} is computed on the device, and can only be indexed"
            )
        if self.table.data is None:
            raise NeedsValues(frozenset([self._argument or ""]))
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
            return look_up(self._element, self.ndim, indices)
        refuse_masks(indices, SmallArray)  # a pixel's bools are 0 and 1 in each channel
        return broadcast(self._element, *indices)

    def sample(self, *position: Any, method: str = "linear") -> Any:
        """The value between elements, by a `method` of `img.sample`. Taps are clamped.

        As in indexing, fewer positions than axes give a vector of the rest.
        """
        require_named_method(position)
        if not 0 < len(position) <= self.ndim:
            raise LanguageError(
                f"the table {self.table.name} has {self.ndim} axes, and .sample takes a position "
                f"on each, or on the first few; not {len(position)}"
            )

        def between(*scalars: Any) -> Any:
            with current().having(in_stencil=True):
                return interpolate(lambda *indices: self[indices], scalars, method, is_table=True)

        if is_whole(position):
            return look_up(between, self.ndim, position)
        return broadcast(between, *position)

    def _element(self, *more: Any) -> Any:
        indices = (*self._indices, *map(as_index, more))
        if any(each.expr.dtype.is_float for each in indices):
            raise LanguageError("a table's indices are integers; use int(...) or round(...)")
        table, trace = self.table, current()
        if len(indices) < len(table.shape):
            return TableView(table, self._argument, indices)
        trace.count_nodes()
        dtype = trace.working if table.dtype.is_float else table.dtype.arithmetic
        exprs = tuple(build.convert(each.expr, table.shape[0].dtype) for each in indices)
        element = arithmetic.stored(node("table", dtype, exprs, table), table.dtype)
        return Value(element, deps_of(indices) | ({PIXEL} if table.image else self._deps))


def _positive(extent: Expr) -> Scalar:
    return arithmetic.stored(build.maximum(extent, 1), extent.dtype)


def samplable(owner: Any) -> Any:
    """`owner`, or the table of its contents if it is a NumPy array, which has no `.sample`."""
    return fixed_table(INDEXED, owner) if isinstance(owner, np.ndarray) else owner


class _OneEntry(Value):
    """A table without axes: a single number, which every index reads."""

    def __getitem__(self, index: Any) -> Value:
        return Value(self.scalar, self.deps)

    def sample(self, *position: Any, method: str = "linear") -> Any:
        return interpolate(lambda *indices: self[indices], [0] * len(position), method)


class _SampleTable(TableView):
    """One sample's part of a table, whose batch axes come first."""

    def __init__(self, table: Table, sample: tuple[Value, ...], order: tuple[int, ...]) -> None:
        """`order` lists the axes in the image's order."""
        super().__init__(table, SHAPE, sample)
        self._order, self._axes = order, table.axes[len(sample) :]
        self._uses: set[str] = set()

    @property
    def shape(self) -> tuple[Any, ...]:
        self._use("shape")
        return super().shape

    def _use(self, how: str) -> None:
        self._uses.add(how)
        if len(self._uses) > 1:
            raise LanguageError(
                f"the shape of {self.table.name} has its channels before its spatial axes, and so "
                "does not go with an index that leaves them out; index the channel too, or pass "
                "the result's .shape from the fused function"
            )

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) == len(self._order):
            by_axis = dict(zip(self._order, indices, strict=True))
            return TableView(self.table, SHAPE)[tuple(by_axis[each] for each in self.table.axes)]
        is_position = len(indices) == len(self._axes) - 1 and not any(map(is_sequence, indices))
        is_rearranged = self.table.image and self.table.image.order  # it indexes as in NumPy
        if is_position and not is_rearranged and CHANNEL in self._axes[:-1]:  # a planar pixel
            at, pixel = self._axes.index(CHANNEL), super().__getitem__
            channels = range(super().shape[at])
            self._use("position")
            return Vector(pixel((*indices[:at], each, *indices[at:])) for each in channels)
        return super().__getitem__(index)


def computed_table(name: str, operand: Any) -> TableView | Value:
    trace, image, order = current(), image_of(name, operand), array_axes(operand)
    if trace.alike and CHANNEL in order:
        raise ChannelsMix
    if not order:
        return _OneEntry(operand.scalar, operand.deps)
    axes = tuple(sorted(order, key=lambda axis: axis < BATCH))
    if (image, axes) not in trace.memo:
        known = dict(enumerate(trace.shapes(image))) if trace.shapes else {CHANNEL: image.planes}
        table = make_table(name, image.dtype, tuple(map(known.get, axes)), on_host=False)
        trace.memo[image, axes] = dataclasses.replace(table, image=image, axes=axes)
        like = image.like or frozenset([image])
        for axis, extent in zip(axes, table.shape, strict=True):
            if extent.op == "uniform":
                own = spatial_value("extent", axis, SHAPE, like).expr
                trace.table_extents[extent] = build.cast(own, extent.dtype)
    sample = tuple(_own_sample(image, axis) for axis in axes if axis >= BATCH)
    view = _SampleTable(trace.memo[image, axes], sample, order)
    if not view.ndim:
        entry = view[()]
        return _OneEntry(entry.scalar, entry.deps)
    return view


def _own_sample(image: Image, axis: int) -> Value:
    """The position on a batch axis, which gives whatever depends on it the batch of `image`."""
    current().has_samples = True
    # The order of the table's own axes is nothing to its reader.
    like = samples_like(image.like or frozenset([image]), order=())
    return Value(position_on(axis).scalar, like | {PIXEL})
