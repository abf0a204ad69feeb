"""Operations written in terms of simpler ones, for targets that lack them or do them slowly."""

import math
from collections.abc import Sequence

import numpy as np

from tilewise.dtypes import F16, F32, F64, I32, I64, U32
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, node

_ROUNDER = 1.5 * 2**23
"""Adding this to a small float32 leaves it, rounded to nearest even, in the low bits."""
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
_EXP_TERMS = [1 / math.factorial(power) for power in range(7, -1, -1)]


def _at_least(value: Expr, low: float) -> Expr:
    """NaN gives `low`."""
    return build.select(build.lt(low, value), value, low)


def _at_most(value: Expr, high: float) -> Expr:
    return build.select(build.lt(value, high), value, high)


def saturate(expr: Expr) -> Expr:
    value, target = expr.args[0], expr.dtype
    low, high = target.limits
    if low:
        value = build.select(build.isnan(value), 0, value)
    if target.size <= 2 and value.dtype is F32:
        clamped = _at_most(_at_least(value, low), high)
        return node("cast", target, (build.bitcast(build.add(clamped, _ROUNDER), I32),))
    # The greatest integer may have no float of its own, so clamp below it and patch.
    below = float(np.nextafter(value.dtype.numpy.type(high + 1), 0))
    whole = build.call("rint", value)
    truncated = node("cast", target, (_at_most(_at_least(whole, low), below),))
    return build.select(build.lt(below, whole), high, truncated)


def double_to_half(expr: Expr) -> Expr:
    """Through a float32 rounded to odd, so that rounding twice equals rounding once."""
    value = expr.args[0]
    single = build.cast(value, F32)
    back = node("cast", value.dtype, (single,))
    overshot = build.lt(build.absolute(value), build.absolute(back))
    bits = build.sub(build.bitcast(single, U32), build.cast(overshot, U32))
    odd = build.bit_or(bits, build.cast(build.ne(back, value), U32))
    return build.cast(build.bitcast(odd, F32), F16)


def _polynomial(value: Expr, terms: Sequence[float]) -> Expr:
    total = build.const(terms[0], value.dtype)
    for term in terms[1:]:
        total = build.call("fma", total, value, term)
    return total


def _scaled_exp(shifted: Expr, rest: Expr) -> Expr:
    """`2 ** n * exp(rest)`, where `shifted` is `n + _ROUNDER`."""
    power = build.sub(build.bitcast(shifted, I32), int(np.float32(_ROUNDER).view(np.int32)))
    # In two factors, so that the result may be subnormal or infinite though neither factor is.
    half = build.shr(power, 1)
    result = _polynomial(rest, _EXP_TERMS)
    for part in (half, build.sub(power, half)):
        result = build.mul(result, build.bitcast(build.shl(build.add(part, 127), 23), F32))
    return result


def _keeping_nan(value: Expr, low: float, high: float) -> Expr:
    value = build.select(build.lt(value, low), low, value)
    return build.select(build.lt(high, value), high, value)


def exp(expr: Expr) -> Expr:
    """Of a float32, within 1 ulp or so."""
    value = _keeping_nan(expr.args[0], -104.5, 89.0)
    shifted = build.call("fma", value, 1 / math.log(2), _ROUNDER)
    whole = build.sub(shifted, _ROUNDER)
    rest = build.call("fma", whole, -_LN2_LOW, build.call("fma", whole, -_LN2_HIGH, value))
    return _scaled_exp(shifted, rest)


def exp2(expr: Expr) -> Expr:
    value = _keeping_nan(expr.args[0], -151.0, 129.0)
    shifted = build.add(value, _ROUNDER)
    return _scaled_exp(
        shifted, build.mul(build.sub(value, build.sub(shifted, _ROUNDER)), math.log(2))
    )


def log(expr: Expr) -> Expr:
    """`log`, `log2` or `log10` of a float32, within 2 ulp or so."""
    value = expr.args[0]
    tiny = build.lt(value, 2.0**-126)
    bits = build.bitcast(build.select(tiny, build.mul(value, 2.0**24), value), I32)
    # value = 2 ** power * fraction, with the fraction between sqrt(1/2) and sqrt(2)
    power = build.shr(build.sub(bits, int(np.float32(math.sqrt(0.5)).view(np.int32))), 23)
    fraction = build.sub(build.bitcast(build.sub(bits, build.shl(power, 23)), F32), 1)
    whole = build.cast(build.sub(power, build.select(tiny, 24, 0)), F32)
    ratio = build.call("div", fraction, build.add(fraction, 2))
    squared = build.mul(ratio, ratio)
    series = build.mul(_polynomial(squared, [2 / 9, 2 / 7, 2 / 5, 2 / 3]), squared)
    natural = build.call("fma", ratio, build.sub(series, fraction), fraction)
    base = {"log": math.e, "log2": 2, "log10": 10}[expr.op]
    result = build.call("fma", whole, math.log(2, base), build.mul(natural, 1 / math.log(base)))
    result = build.select(build.lt(value, math.inf), result, value)
    at_zero = build.select(build.eq(value, 0), build.const(-math.inf, F32), math.nan)
    return build.select(build.le(value, 0), at_zero, result)


def float_extreme(expr: Expr) -> Expr:
    """`min` or `max` that passes NaN on, in the shape of x86's own instructions."""
    is_native = expr.attr == "native"  # a formula's clamp, where NaN gives the bound
    a, b = expr.args if is_native or expr.args[1].op != "const" else expr.args[::-1]
    chosen = build.select(build.lt(a, b) if expr.op == "min" else build.lt(b, a), a, b)
    if is_native or (a.op == "const" and not math.isnan(a.attr)):
        return chosen
    return build.select(build.isnan(a), a, chosen)


def safe_division(expr: Expr) -> Expr:
    """`quot` or `rem` that cannot trap. 32-bit ones go through floats, which have vectors."""
    a, b = expr.args
    if expr.lanes > 1 and expr.dtype.size == 4:
        wide, whole = (F32, I32) if bounds.magnitude(a.bounds) < 1 << 23 else (F64, I64)
        divisor = build.select(build.eq(b, 0), 1, b)
        ratio = build.call("div", build.cast(a, wide), build.cast(divisor, wide))
        quotient = build.cast(node("cast", whole, (ratio,)), expr.dtype)
    else:
        by_minus_one = build.eq(b, -1) if expr.dtype.kind == "i" else build.FALSE
        divisor = build.select(build.bit_or(build.eq(b, 0), by_minus_one), 1, b)
        quotient = build.select(
            by_minus_one, build.neg(a), node("quot", a.dtype, (a, divisor), "safe")
        )
    return quotient if expr.op == "quot" else build.sub(a, build.mul(quotient, b))
