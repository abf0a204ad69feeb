"""A number's metadata, and how it propagates through arithmetic.

A stage of an integer type keeps its fraction, so the integer that it would have been stored as is
computed beside it. So is the type that NumPy would give. Metadata that nothing uses costs nothing.
"""

import functools
from collections.abc import Callable, Sequence

from tilewise.dtypes import BOOL, F64, I64, DType, narrowest, promoted
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.language.core import arithmetic, overflow
from tilewise.language.core.arithmetic import Number, Scalar
from tilewise.language.core.context import working_float

_EITHER = Scalar(build.variable("either", BOOL))


def propagate(rule: Callable[..., Scalar], *numbers: Number) -> Scalar:
    scalars = [each for each in numbers if isinstance(each, Scalar)]
    if any(each.low_bits for each in scalars):
        return _outgrown(rule, numbers, scalars)
    result = rule(*numbers)
    if not result.expr.dtype.is_float:
        if result.nominal or result.expr.dtype is BOOL:
            return result
        types = (arithmetic.as_scalar(arithmetic.as_stored(each)).nominal for each in scalars)
        return result._replace(nominal=_promoted(frozenset(filter(None, types))))
    if any(each.rounded for each in scalars):
        stored = propagate(rule, *map(arithmetic.as_stored, numbers))
        if not stored.expr.dtype.is_float:
            return result._replace(rounded=stored)
    return result._replace(rounded=None)


def _outgrown(rule: overflow.Rule, numbers: Sequence[Number], scalars: list[Scalar]) -> Scalar:
    result = None if any(each.overflowed for each in scalars) else rule(*numbers)
    if result is None or result.expr.dtype is BOOL or rule in overflow.KEEPING_INTEGERS:
        result = overflow.checked(rule, *numbers)
    has_float64 = any(each.expr.dtype is F64 and not each.low_bits for each in scalars)
    if arithmetic.is_fractional(result) and not has_float64:  # as any other integer would give
        return Scalar(build.cast(result.expr, working_float()))
    return result


def join(a: Number, b: Number) -> Scalar:
    """A number whose type and range hold both `a` and `b`."""
    return propagate(arithmetic.where, _EITHER, a, b)


@functools.cache
def _promoted(types: frozenset[DType]) -> DType | None:
    if not types:
        return None
    common = promoted(*types)
    return common if common.is_integer else I64


def like(model: Scalar, expr: Expr) -> Scalar:
    """`expr`, which is one of the values that `model` can take, with `model`'s metadata."""
    if not expr.dtype.is_float:
        return Scalar(expr, model.wraps and expr.dtype.is_integer, nominal=model.nominal)
    if model.rounded is None:
        return Scalar(expr)
    low, high = model.rounded.expr.bounds
    whole = build.convert(expr, narrowest((low, high)))
    whole = build.clamp(whole, low, high)
    return Scalar(expr, rounded=arithmetic.exact(whole)._replace(nominal=model.rounded.nominal))


def stated_as(scalar: Scalar, dtype: DType | None) -> Scalar:
    """`scalar` with the metadata of a pixel in an image of `dtype`."""
    if dtype is None or not dtype.is_integer or scalar.low_bits:
        return scalar
    if not scalar.expr.dtype.is_float:
        return scalar._replace(nominal=dtype)
    rounded = scalar.rounded or arithmetic.convert(scalar, dtype)
    return scalar._replace(rounded=rounded._replace(nominal=dtype))


def saturated(number: Number, dtype: DType) -> Scalar:
    """`number`, clamped to the range of an integer type."""
    scalar = arithmetic.as_scalar(number)
    whole = arithmetic.convert(arithmetic.as_stored(scalar), dtype)
    if not scalar.rounded:
        fits = not scalar.low_bits and dtype.holds(scalar.expr.bounds)
        return scalar._replace(wraps=scalar.wraps and dtype.size == 8) if fits else whole
    value, (low, high) = scalar.expr, dtype.limits
    if low:
        value = build.select(build.isnan(value), 0, value)
    value = build.select(build.lt(low, value), value, low)
    return Scalar(build.select(build.lt(value, high), value, high), rounded=whole)
