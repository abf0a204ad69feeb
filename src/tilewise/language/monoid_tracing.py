"""Tracing the `op` of a reduction or a scan to a monoid."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.dtypes import BOOL, F32, I32, I64, DType
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import build
from tilewise.ir.bounds import magnitude
from tilewise.ir.expr import Expr
from tilewise.ir.monoids import Monoid, identity_of
from tilewise.ir.traverse import walk
from tilewise.language.core.arithmetic import is_fractional, stored
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import PIXEL, ChannelsMix, NeedsValues, current
from tilewise.language.core.values import (
    Value,
    Vector,
    as_stored,
    as_value,
    concrete,
    is_sequence,
    leaves,
    unified,
)
from tilewise.language.python.evaluator import traceable

_SAME_IDENTITY = "identity= is the same for every pixel"
_MANY = 1 << 7
"""A sum that this many terms could take past 64 bits is a float, as that of int32 squares."""
_BITWISE = ("or", "and", "xor")
_BUILT_IN: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "min": lambda a, b: call_ufunc("minimum", a, b),
    "max": lambda a, b: call_ufunc("maximum", a, b),
    "or": operator.or_,
    "and": operator.and_,
    "xor": operator.xor,
}


def operand_for(op: Any, image: Any, count: int | None = None) -> Any:
    """`image`, rounded where `op` needs integers, or as floats if a few could sum past 64 bits."""
    asked = current().asked[0] if current().asked else None
    if not isinstance(op, str):
        return image
    if op in _BITWISE or (op == "sum" and asked and asked.is_integer):
        return as_stored(image)
    if op != "sum":
        return image
    exact = [v.expr for v in unified(image) if v.expr.dtype.is_integer and not v.scalar.wraps]
    largest = max((magnitude(each.bounds) for each in exact), default=0)
    if largest * min(count or _MANY, _MANY) <= I64.limits[1]:
        return image
    return image.astype(np.float32 if asked is F32 else np.float64)


def monoid_of(caller: str, op: Any, identity: Any, dtype: DType, channels: int | None) -> Monoid:
    """The monoid on pixels stored as `dtype`. It computes in `dtype.arithmetic`, and wraps."""
    if callable(op):
        if identity is None:
            raise ArgumentError(
                f"{caller} needs identity= with a function: the value that changes nothing"
            )
        name, combine = "custom", traceable(op)
    elif isinstance(op, str) and op in _BUILT_IN:
        if op in _BITWISE and dtype.is_float:
            raise ArgumentTypeError(f'{caller}: "{op}" is bitwise, and cannot take {dtype}')
        if identity is not None:
            raise ArgumentError(f'{caller}: identity= goes with a function, not with "{op}"')
        name, combine, identity = op, _BUILT_IN[op], identity_of(op, dtype)
    else:
        raise ArgumentError(
            f"{caller}: op must be {', '.join(_BUILT_IN)} or a function, not {op!r}"
        )
    planes = range(channels or 1)
    left, right, pixel = _traced(combine, dtype, channels)
    combined = _channels(caller, pixel, dtype, len(planes))
    if any(each.op in ("read", "read_at", "position", "table") for each in walk(combined)):
        raise LanguageError(f"{caller}: the function may depend only on its two arguments")
    identity = concrete(identity, _SAME_IDENTITY)
    if dtype.is_integer and not all(dtype.holds((each, each)) for each in leaves(identity)):
        raise ArgumentError(f"{caller}: the identity {identity!r} is no value of {dtype}")
    first, second = (tuple(each.expr for each in side) for side in (left, right))
    return Monoid(name, first, second, combined, _channels(caller, identity, dtype, len(planes)))


def closed_type(op: Callable[..., Any], identity: Any, dtype: DType, channels: int | None) -> DType:
    """The type for a user's `op` on pixels of `dtype`: the first that holds all it can give."""
    trace = current()
    if dtype.is_float:
        return dtype
    neutral = leaves(concrete(identity, _SAME_IDENTITY)) if identity is not None else []
    for held in dict.fromkeys((dtype, I32 if dtype is BOOL else dtype, I64)):
        pixel = _traced(traceable(op), held, channels)[2]
        values = [as_value(each).scalar for each in leaves(pixel)]
        has_floats = any(map(is_fractional, values))
        if has_floats or not all(map(_is_whole, neutral)):
            break
        ranges = *(each.expr.bounds for each in values), *((each, each) for each in neutral)
        if held.size == 8 or all(map(held.holds, ranges)):
            return held
    return trace.working


def _is_whole(number: Any) -> bool:
    return not isinstance(number, float | np.floating) or float(number).is_integer()


def _traced(
    combine: Callable[..., Any], dtype: DType, channels: int | None
) -> tuple[list[Value], list[Value], Any]:
    """Two symbolic pixels' channels, and the result of `combine` on them."""
    planes = range(channels or 1)
    left, right = ([_variable(side, dtype) for _ in planes] for side in ("left", "right"))
    pixels = [
        each[0] if channels is None else Vector(each, current().alike) for each in (left, right)
    ]
    with current().having(in_stencil=True, stencil_depth=1):
        return left, right, combine(*pixels)


def _variable(name: str, dtype: DType) -> Value:
    bounds = None if dtype.is_float else dtype.limits
    variable = build.variable(name, dtype.arithmetic, bounds=bounds)
    return Value(stored(variable, dtype), frozenset([PIXEL]))


def _channels(caller: str, pixel: Any, dtype: DType, count: int) -> tuple[Expr, ...]:
    if is_sequence(pixel) and not getattr(pixel, "alike", False) and current().alike:
        raise ChannelsMix
    values = [as_value(each) for each in leaves(pixel)]
    if len(values) not in (1, count):
        raise LanguageError(f"{caller} combines {count} channel(s), but was given {len(values)}")
    for value in values:  # numbers from outside are compiled in
        if names := frozenset(each for each in value.deps if isinstance(each, str)):
            raise NeedsValues(names)
    held = dtype.arithmetic if dtype.is_float else dtype
    exprs = tuple(build.cast(each.astype(held.numpy).expr, dtype.arithmetic) for each in values)
    return exprs * (count // len(values))
