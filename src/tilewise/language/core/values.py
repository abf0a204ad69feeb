"""Symbolic values: a pixel in a stencil, or a whole image in a fused function."""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import EllipsisType
from typing import Any, NoReturn

import numpy as np

from tilewise.dtypes import F64, DType, as_dtype
from tilewise.errors import LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.language.core import arithmetic, hooks, metadata
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.context import (
    ACTIVE,
    ITERATION,
    PIXEL,
    SHAPE,
    ChannelsMix,
    LoopIndex,
    NeedsUnrolling,
    NeedsValues,
    current,
)
from tilewise.language.core.protocols import ADVICE_FOR_IMAGES, ArrayMethods, Operators
from tilewise.language.core.ufuncs import UFUNCS

_METHODS_OF_ARRAYS = frozenset("argmax argmin argsort cumsum dot prod trace".split())


class Symbolic(Operators, ArrayMethods):
    """The base class of `Value` and `Vector`."""

    stated: DType | None = None
    """The type in which a result is stored, if that is not the type of its arithmetic."""

    def _apply(self, ufunc: str, *operands: Any) -> Any:
        return _noting(ufunc, operands, elementwise(UFUNCS[ufunc], *hooks.lined_up(*operands)))

    def _in_place(self, result: Any) -> Any:
        return hooks.in_place(self, result) if self.is_whole else result

    @property
    def is_whole(self) -> bool:
        return is_whole(self)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of a pixel's channels, or the spatial size of a whole image."""
        return hooks.spatial_shape(self) if self.is_whole else as_objects(self).shape

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, list | tuple) and _is_count(self):
            count: Any = self
            return other * operator.index(count)  # as in [0] * size
        product = elementwise(arithmetic.multiply, *hooks.lined_up(self, other))
        return _noting("multiply", (self, other), product)

    __rmul__ = __mul__

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if modulus is not None:
            raise LanguageError("pow() with a modulus cannot be compiled; write value**n % modulus")
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return power(base, self)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return elementwise(arithmetic.to_integer("rint"), self)
        if isinstance(digits, int) and not unified(self)[0].expr.dtype.is_float:
            return elementwise(arithmetic.nearest_multiple, self, 10 ** max(-digits, 0))
        return elementwise(UFUNCS["rint"], self * 10.0**digits) / 10.0**digits

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that this value has if it is returned."""
        return result_type(self).numpy

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        """Converts as NumPy does: floats are truncated and integers wrap. `tw.cast` rounds."""
        target = as_dtype(dtype)
        return stating(converted(lambda x: arithmetic.astype(x, target), self), target)

    def view(self, dtype: Any) -> Any:
        """Reinterprets the bits as another type of 32 or 64 bits, as NumPy does."""
        source, target = result_type(self), as_dtype(dtype)
        return stating(elementwise(lambda x: arithmetic.view(x, source, target), self), target)


class Value(Symbolic):
    """One number."""

    origin: tuple[str, tuple[Any, ...]] | None = None
    """The operator and operands that gave a number which is the same for every pixel."""

    def __init__(self, scalar: Scalar, deps: frozenset[object] = frozenset()) -> None:
        self.scalar = scalar
        self.expr: Expr = scalar.expr
        self.deps = deps
        """Any of `PIXEL`, `SHAPE`, `ITERATION`, `LoopIndex`es, arguments by name, and the arrays
        that give the value a size."""

    def __repr__(self) -> str:
        return f"<run-time {self.dtype}>"

    def __deepcopy__(self, memo: Any) -> "Value":
        return self

    @property
    def varies(self) -> bool:
        return PIXEL in self.deps

    def concrete(self, complaint: str) -> Any:
        """The value as a Python number. Restarts the trace if pinning or unrolling gives it."""
        if self.varies:
            raise LanguageError(complaint)
        if ITERATION in self.deps:
            raise LanguageError(
                "this needs a number that is known while compiling, but tw.iteration() changes "
                "from step to step; use it in arithmetic, comparisons, offsets and tables' indices"
            )
        if names := frozenset(each for each in self.deps if isinstance(each, str)):
            raise NeedsValues(names)
        for dep in self.deps:
            assert isinstance(dep, LoopIndex)
            raise NeedsUnrolling(dep.site)
        if self.expr.op != "const":
            raise LanguageError(complaint)
        return self.expr.attr

    def __bool__(self) -> bool:
        return bool(
            self.concrete(
                "this branches on a pixel's value where tilewise cannot follow (without the "
                "function's source, or in a library, an operator's method or a list's filter); "
                "write tw.where(condition, a, b), with & and | for `and` and `or`"
            )
        )

    def __hash__(self) -> int:
        return hash(
            self.concrete(
                "a set's item or a dict's key cannot depend on the pixel; "
                "use a list, a tw.Table, or mapping.get(key, default)"
            )
        )

    def __index__(self) -> int:
        return operator.index(
            self.concrete(
                "this needs a Python integer, but the value depends on the pixel; use arithmetic, "
                "an index into a list, or a `while` loop"
            )
        )

    def __float__(self) -> float:
        return float(
            self.concrete(
                "this needs a Python number, but the value depends on the pixel; use arithmetic "
                "and NumPy's ufuncs, such as np.sqrt, and for a complex number keep two real ones"
            )
        )

    def _no_channels(self, *_: Any) -> NoReturn:
        if not self.varies:
            raise LanguageError("this is a number, not an image or a table; pass an array for it")
        if current().launch:
            raise LanguageError(
                "this is one number, and cannot be indexed or unpacked; positions are tuples "
                "only where kernel[groups, threads] is given tuples"
            )
        raise LanguageError(
            "this is a single value, with no channels to index or unpack; to read neighbours, "
            "index an image argument of a @tw.stencil, as in img[0, 1]"
        )

    def __getitem__(self, index: Any) -> Any:
        return hooks.get_item(self, index) if self.is_whole else self._no_channels()

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.is_whole:
            self._no_channels()
        hooks.set_item(self, index, value)

    def __iter__(self) -> Iterator[Any]:
        if not self.is_whole:
            self._no_channels()
        return iter(list(hooks.first_axis(self)))

    def __len__(self) -> int:
        return len([*iter(self)])

    def item(self) -> "Value":
        return self


class Vector(Symbolic):
    """A pixel's channels. Items are values, numbers or, for a matrix, vectors."""

    precedence = 0
    """Of two operands, the one with the higher precedence sets the result's class."""
    listed = False
    """Whether a stage computed this whole image from a list, so that it unpacks like a list."""

    def __init__(self, items: Iterable[Any], alike: bool = False) -> None:
        self.held = list(items)
        self.alike = alike
        """Whether the one item stands for every channel, however many there are."""

    def __repr__(self) -> str:
        return f"Vector({self.held})"

    def __getattr__(self, name: str) -> Any:
        if (hasattr(np.ndarray, name) or name in ADVICE_FOR_IMAGES) and self.is_whole:
            return super().__getattr__(name)
        if name in _METHODS_OF_ARRAYS:
            return functools.partial(getattr(np, name), self)
        raise AttributeError(
            f"a vector of run-time values has no attribute {name!r}; its channels are v[0], v[:3] "
            "or v[[2, 1, 0]], and np.array(v) makes an array of it"
        )

    @property
    def storage(self) -> list[Any]:
        """The list that holds the mutable items, for snapshots. Empty if there are none."""
        return self.held if type(self) is Vector else []

    @property
    def depth(self) -> int:
        return depth_of(self.held) if type(self) is Vector else self.ndim

    def with_storage(self, storage: list[Any]) -> "Vector":
        other = copy.copy(self)
        vars(other).update({k: storage for k, held in vars(self).items() if held is self.storage})
        return other

    def like(self, items: Iterable[Any]) -> "Vector":
        return Vector(items)

    def tolist(self) -> list[Any]:
        return [each.tolist() if isinstance(each, Vector) else each for each in self]

    def _as_array(self) -> Any:
        return hooks.from_objects(as_objects(self))

    @property
    def items(self) -> list[Any]:
        if self.alike:
            raise ChannelsMix
        return self.held

    def __len__(self) -> int:
        return len(hooks.first_axis(self) if self.is_whole else self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(hooks.first_axis(self) if self.is_whole else self.items)

    def __bool__(self) -> bool:
        if len(items_of(self)) == 1:
            return bool(self.items[0])
        raise LanguageError(
            "a vector of channels is neither true nor false; use any(...) or all(...), "
            "or tw.where(condition, a, b) to choose for each channel"
        )

    def __getitem__(self, index: Any) -> Any:
        if self.is_whole:
            return hooks.get_item(self, index)
        if is_whole(index):
            indices = index if isinstance(index, tuple) else (index,)
            return hooks.look_up(self._element_at, self.depth, indices)
        in_stencil = current().in_stencil
        if isinstance(index, Vector) or (
            isinstance(index, tuple) and (self.depth > 1 or not in_stencil)
        ):
            found = self._as_array()[index]
            return found if in_stencil or not is_sequence(found) else as_vector(found.tolist())
        index = _channel_index(index)
        if isinstance(index, Value):
            return hooks.select_item(self.items, index)
        if isinstance(index, list):
            return Vector(self.items[each] for each in index)
        found = self.items[index]
        if isinstance(index, slice):
            return stating(Vector(found), self.stated)
        return stating(found, self.stated) if self.stated else found

    def _element_at(self, *indices: Any) -> Any:
        with current().having(in_stencil=True):
            return self._as_array()[indices]

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.is_whole:
            hooks.set_item(self, index, value)
            return
        if current().in_stencil and isinstance(index, Vector | slice | tuple | EllipsisType):
            changed = self._as_array()
            changed[index] = value
            self.items[:] = changed
        elif isinstance(index := _channel_index(index), Value):
            hooks.assign_item(self.items, index, value)
        else:
            self.items[index] = value
        self.stated = None

    def copy(self) -> Any:
        return hooks.copy_of(self) if self.is_whole else Vector(self.held, self.alike)


class MemoryRef(Vector):
    """A vector that stands for memory, which is read only when its items are asked for."""


def _channel_index(index: Any) -> Any:
    """The channel part of an index, so that a pixel takes `[..., 0]` as a whole image does."""
    if not isinstance(index, tuple):
        return index
    whole = [each is ... or (isinstance(each, slice) and each == slice(None)) for each in index]
    channels_last = current().layout.find("C") in (-1, len(current().layout) - 1)
    if len(index) > 1 and all(whole[:-1]) and channels_last:
        return index[-1]
    raise LanguageError(
        "only channels can be indexed here, as in pixel[0] or img[..., 0]; "
        "neighbours are read from the image arguments of a @tw.stencil"
    )


def is_whole(operand: Any) -> bool:
    """Whether `operand` is or holds a whole image, which operators treat as a NumPy array."""
    trace = ACTIVE.get()
    in_fused = trace is not None and not trace.in_stencil
    return in_fused and any(each.varies for each in values_in(operand))


def items_of(operand: Any) -> list[Any]:
    """The items of a sequence, or the channels of a whole image, whichever axis holds them."""
    return operand.items if type(operand) is Vector else list(operand)


def as_vector(items: Any) -> Any:
    if isinstance(items, list | tuple):
        return Vector(map(as_vector, items))
    return items.copy() if type(items) is Vector else items


def values_in(operand: Any) -> list[Value]:
    """The values that `operand` holds, however nested, without reading any memory."""
    if isinstance(operand, Vector):
        operand = operand.storage
    if isinstance(operand, list | tuple):
        return [value for item in operand for value in values_in(item)]
    return [operand] if isinstance(operand, Value) else []


def _is_count(operand: Any) -> bool:
    """Whether `operand` is a run-time integer that is the same for every pixel."""
    return isinstance(operand, Value) and not operand.varies and not operand.expr.dtype.is_float


def is_sequence(operand: Any) -> bool:
    return isinstance(operand, Vector | list | tuple) or (
        isinstance(operand, np.ndarray) and operand.ndim > 0
    )


def leaves(operand: Any) -> list[Any]:
    """The scalars in `operand`, however nested."""
    if not is_sequence(operand):
        return [operand]
    items = operand.held if type(operand) is Vector else operand
    return [leaf for item in items for leaf in leaves(item)]


def is_symbolic(operand: Any) -> bool:
    if isinstance(operand, list | tuple):
        return any(map(is_symbolic, operand))
    return isinstance(operand, Symbolic)


class WholeArray:
    """A traced array that NumPy can have in full, at the price of compiling for its contents."""


def concrete(value: Any, complaint: str) -> Any:
    """`value` with a Python number for each symbolic one."""
    if isinstance(value, Value):
        return value.concrete(complaint)
    if isinstance(value, WholeArray):
        return np.asarray(value)
    if not is_symbolic(value) or not is_sequence(value):
        return value
    items = [
        concrete(item, complaint) for item in (value.held if isinstance(value, Vector) else value)
    ]
    return tuple(items) if isinstance(value, tuple) else items


def depth_of(operand: Any) -> int:
    """The number of axes of `operand`, not counting an image's spatial and batch axes."""
    if isinstance(operand, list | tuple):
        return 1 + max(map(depth_of, operand), default=0)
    if isinstance(operand, Vector):
        return operand.depth
    return operand.ndim if isinstance(operand, np.ndarray) else 0


def broadcast(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of scalars, applied to each channel where an operand has channels."""
    vectors = [each for each in operands if is_sequence(each)]
    if not vectors:
        return function(*operands)
    if all(isinstance(each, Vector) and each.alike for each in vectors):
        alike = (each.held[0] if is_sequence(each) else each for each in operands)
        return Vector([function(*alike)], alike=True)
    depths = list(map(depth_of, operands))  # as in NumPy, the last axes go together
    columns = [
        items_of(each) if depth == max(depths) else [each]
        for each, depth in zip(operands, depths, strict=True)
    ]
    lengths = sorted({len(column) for column in columns} - {1})
    if len(lengths) > 1:
        raise LanguageError(f"cannot combine vectors of {lengths[0]} and {lengths[1]} channels")
    model = max(vectors, key=lambda each: getattr(each, "precedence", -1))
    return (model.like if isinstance(model, Vector) else Vector)(
        broadcast(function, *(column[channel % len(column)] for column in columns))
        for channel in range(lengths[0] if lengths else 1)
    )


def as_number(operand: Any) -> arithmetic.Number:
    if isinstance(operand, Value):
        return operand.scalar
    if isinstance(operand, np.generic | np.ndarray):
        operand = operand.item()
    if isinstance(operand, bool | int | float):
        return operand
    if isinstance(operand, complex):
        raise LanguageError("there are no complex numbers; keep the two parts as real ones")
    hint = getattr(operand, "hint_for_arithmetic", "")
    raise LanguageError(hint or f"expected a number or a pixel's value, not {operand!r}")


def as_value(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    return Value(arithmetic.as_scalar(as_number(operand)))


def deps_of(operands: Iterable[Any]) -> frozenset[object]:
    deps: frozenset[object] = frozenset()
    for operand in operands:
        if isinstance(operand, Value) and not operand.deps <= deps:
            deps |= operand.deps
    return deps


def elementwise(rule: Callable[..., Scalar], *operands: Any) -> Any:
    return converted(functools.partial(metadata.propagate, rule), *operands)


def converted(rule: Callable[..., Scalar], *operands: Any) -> Any:
    """Like `elementwise`, for a rule that sets a type and so propagates metadata itself."""

    def on_scalars(*scalars: Any) -> Value:
        current().count_nodes()
        return Value(rule(*map(as_number, scalars)), deps_of(scalars))

    return broadcast(on_scalars, *operands)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return elementwise(arithmetic.where, condition, if_true, if_false)


def power(base: Any, exponent: Any) -> Any:
    base, exponent = hooks.lined_up(base, exponent)

    def rule(*numbers: arithmetic.Number) -> Scalar:
        result = arithmetic.power(*numbers)
        inexact = arithmetic.is_float(result) and not any(map(arithmetic.is_float, numbers))
        if inexact and _is_count(exponent) and not {SHAPE, ITERATION} & exponent.deps:
            exponent.concrete("")  # with that known, the power of an integer is exact
        return result

    return _noting("power", (base, exponent), elementwise(rule, base, exponent))


def _noting(ufunc: str, operands: tuple[Any, ...], result: Any) -> Any:
    if isinstance(result, Value) and not result.varies:
        result.origin = ufunc, operands
    return result


def stating(operand: Any, dtype: DType | None) -> Any:
    """The same value, to be stored as `dtype` if it is a result."""

    def typed(each: Any) -> Any:
        if isinstance(each, Value):
            return Value(metadata.stated_as(each.scalar, dtype), each.deps)
        return each

    if is_sequence(operand):
        held = operand.held if type(operand) is Vector else operand
        held = map(typed, held) if dtype else held  # otherwise each keeps the type it states
        result: Symbolic = Vector(held, getattr(operand, "alike", False))
    else:
        result = typed(as_value(operand))
    result.stated = dtype
    return result


def as_index(operand: Any) -> Value:
    """`operand` where only an integer will do. A true float stays one, for the caller to refuse."""
    return Value(arithmetic.as_index(as_number(operand)), deps_of([operand]))


def as_stored(operand: Any) -> Any:
    """`operand` without the fractions that its stages kept."""
    if not any(each.scalar.rounded for each in values_in(operand)):
        return operand
    whole = elementwise(lambda each: arithmetic.as_scalar(arithmetic.as_stored(each)), operand)
    return stating(whole, getattr(operand, "stated", None))


def unwrapped(operand: Any) -> Any:
    """`operand` in a type whose sums and differences do not wrap."""
    if not any(each.scalar.wraps for each in values_in(operand)):
        return operand
    return elementwise(lambda each: arithmetic.as_scalar(arithmetic.unwrapped(each)), operand)


def unified(operand: Any) -> list[Value]:
    """The channels of `operand`, all in the one type that holds them."""
    channels = [as_value(each) for each in leaves(operand)]
    joined = functools.reduce(metadata.join, (each.scalar for each in channels))
    dtype = F64 if joined.low_bits else joined.expr.dtype
    return [
        Value(metadata.like(joined, build.cast(each.expr, dtype)), each.deps) for each in channels
    ]


def stated_type(operand: Any) -> DType | None:
    """The type that `operand`, or each of its channels, states."""
    stated = {getattr(each, "stated", None) for each in leaves(operand)}
    overall: DType | None = getattr(operand, "stated", None)
    return overall or (stated.pop() if len(stated) == 1 else None)


def result_type(operand: Any) -> DType:
    return stated_type(operand) or unified(operand)[0].expr.dtype


def lossless_type(operand: Any) -> DType:
    """The result type if that is an integer which holds the values, or else their own type."""
    stated, exprs = result_type(operand), [each.expr for each in unified(operand)]
    if exprs[0].dtype.is_float or stated.is_float:
        return exprs[0].dtype
    return stated if all(stated.holds(each.bounds) for each in exprs) else exprs[0].dtype


Objects = np.ndarray[Any, Any]


def as_objects(operand: Any) -> Objects:
    """An array of Python objects, which NumPy can rearrange without looking at them."""
    if isinstance(operand, np.ndarray):
        return operand.astype(object)
    if not is_sequence(operand):
        holder = np.empty((), object)
        holder[()] = operand
        return holder
    rows = [as_objects(item) for item in operand]
    if len({row.shape for row in rows}) > 1:
        raise LanguageError("the rows of an array must all have one shape")
    return np.stack(rows) if rows else np.empty(0, object)
