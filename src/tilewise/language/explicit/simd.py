"""Operations across the lanes of a SIMD group. Every lane of the group must reach them.

The width differs from device to device, so it is a run-time value.
"""

import math
from collections.abc import Callable
from typing import Any

from tilewise.dtypes import BOOL, F64, I32, I64, Interval
from tilewise.errors import LanguageError
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr
from tilewise.ir.routine import Exchange
from tilewise.language.core import arithmetic
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import current, launch
from tilewise.language.core.values import Value, as_value, broadcast, where
from tilewise.language.explicit.threads import per_thread


def simd_width() -> Any:
    """The lanes in a SIMD group: a power of two. A threadgroup's last may have fewer threads."""
    return per_thread(launch().positions.simd_width)


def simd_lane() -> Any:
    """This thread's position in its SIMD group."""
    return per_thread(launch().positions.simd_lane)


def simd_group() -> Any:
    """The number of this thread's SIMD group within its threadgroup."""
    return per_thread(launch().positions.simd_group)


def _exchange(operation: str, *operands: Expr, within: Interval | None = None) -> Expr:
    launch()
    variable = build.variable(f"${operation}", operands[0].dtype, bounds=within)
    current().record(Exchange(variable, operation, operands))
    return variable


def _choosing(operation: str, value: Value, *lane: Expr) -> Any:
    """Records an exchange whose result needs no more bits than its operand has."""
    expr = value.expr
    if expr.dtype is BOOL:
        return per_thread(build.ne(_exchange(operation, build.cast(expr, I32), *lane), 0))
    within: Interval | None = None if expr.dtype.is_float else expr.bounds
    if operation in ("or", "and", "xor"):
        within = bounds.of("xor", (expr.bounds, expr.bounds))
    return per_thread(_exchange(operation, expr, *lane, within=within), value.scalar.wraps)


def _adding(operation: str, value: Value) -> Any:
    expr = value.expr
    if expr.dtype.is_float:
        return per_thread(_exchange(operation, expr))
    if value.scalar.wraps:  # unsigned, since signed overflow is undefined in C
        total = _exchange(operation, build.cast(expr, expr.dtype.unsigned))
        return per_thread(build.cast(total, expr.dtype), wraps=True)
    lanes = launch().positions.thread.bounds[1] + 1
    within = bounds.of("mul", (expr.bounds, (0, lanes)))
    assert within is not None
    dtype = arithmetic.exact_type(within) or F64
    return per_thread(
        _exchange(operation, build.cast(expr, dtype), within=None if dtype is F64 else within)
    )


def _extreme(operation: str, value: Value) -> Any:
    if not value.expr.dtype.is_float:
        return _choosing(operation, value)
    # Hardware skips NaN, where the language passes it on.
    any_nan = _choosing("or", call_ufunc("isnan", value))
    return where(any_nan, math.nan, _choosing(operation, value))


def _bitwise(operation: str, value: Value) -> Any:
    if value.scalar.low_bits:
        value = Value(Scalar(build.cast(value.scalar.low_bits, I64), wraps=True))
    if value.expr.dtype.is_float:
        raise LanguageError(f"tw.simd_{operation} needs integers or bools; convert with int(value)")
    return _choosing(operation, value)


def _over_lanes(
    operation: str, rule: Callable[[str, Value], Any], gives: str
) -> Callable[[Any], Any]:
    def combine(value: Any) -> Any:
        return broadcast(lambda each: rule(operation, as_value(each)), value)

    combine.__name__ = combine.__qualname__ = f"simd_{operation}"
    combine.__doc__ = gives
    return combine


simd_sum = _over_lanes("sum", _adding, "The sum of `value` over this SIMD group.")
simd_prefix_sum = _over_lanes("prefix_sum", _adding, "The sum over the lanes before this one.")
simd_min = _over_lanes("min", _extreme, "The least `value` in this SIMD group, or NaN if any is.")
simd_max = _over_lanes("max", _extreme, "The greatest in this SIMD group, or NaN if any is.")
simd_or = _over_lanes("or", _bitwise, "The bitwise OR over this SIMD group; of bools, `any`.")
simd_and = _over_lanes("and", _bitwise, "The bitwise AND over this SIMD group; of bools, `all`.")
simd_xor = _over_lanes("xor", _bitwise, "The bitwise XOR of `value` over this SIMD group.")


def simd_shuffle(value: Any, lane: Any) -> Any:
    """The `value` of the thread in `lane`, which is taken modulo the width."""
    if as_value(lane).expr.dtype.is_float:
        raise LanguageError("a lane is an integer; use int(...) or //")
    source = build.cast((as_value(lane) & (simd_width() - 1)).expr, I32)
    return broadcast(lambda each: _choosing("shuffle", as_value(each), source), value)
