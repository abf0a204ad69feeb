"""Expands operations into simpler ones, for targets that lack them or do them slowly."""

import math

import numpy as np

from tilewise.dtypes import F16, F32, F64, I32, I64, U32
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, node
from tilewise.ir.traverse import in_post_order

ROUNDER = 1.5 * 2**23
"""Adding this to a small float32 leaves it, rounded to nearest even, in the low bits."""
_MODULAR = frozenset(("add", "sub", "mul", "and", "or", "xor"))
"""The operations whose results' low bits depend only on their operands' low bits."""


def _at_least(value: Expr, low: float) -> Expr:
    """Clamps from below. NaN gives `low`."""
    return build.select(build.lt(low, value), value, low)


def _at_most(value: Expr, high: float) -> Expr:
    return build.select(build.lt(value, high), value, high)


def saturate(expr: Expr) -> Expr:
    """Expands a `saturate` node into clamps and rounding."""
    value, target = expr.args[0], expr.dtype
    low, high = target.limits
    if low:
        value = build.select(build.isnan(value), 0, value)
    if target.size <= 2 and value.dtype is F32:
        clamped = _at_most(_at_least(value, low), high)
        return node("cast", target, (build.bitcast(build.add(clamped, ROUNDER), I32),))
    # The greatest integer may not be exact as a float, so clamp below it and patch.
    below = float(np.nextafter(value.dtype.numpy.type(high + 1), 0))
    whole = build.call("rint", value)
    truncated = node("cast", target, (_at_most(_at_least(whole, low), below),))
    return build.select(build.lt(below, whole), high, truncated)


def double_to_half(expr: Expr) -> Expr:
    """Converts through a float32 rounded to odd, so that rounding twice equals rounding once."""
    return build.cast(double_to_odd_single(expr.args[0]), F16)


def double_to_odd_single(value: Expr) -> Expr:
    """A float64 as a float32 whose last bit is set if any were lost."""
    single = build.cast(value, F32)
    back = node("cast", value.dtype, (single,))
    overshot = build.lt(build.absolute(value), build.absolute(back))
    bits = build.sub(build.bitcast(single, U32), build.cast(overshot, U32))
    odd = build.bit_or(bits, build.cast(build.ne(back, value), U32))
    return build.bitcast(odd, F32)


def integer_to_odd_single(value: Expr) -> Expr:
    """An integer as a float32, rounded to odd at no fewer than 11 bits, where 24 are too few."""
    whole = value
    for dropped in (14, 28, 42):
        if bounds.magnitude(value.bounds) > (least := 1 << (dropped + 10)):
            is_large = build.le(least, value)
            if value.bounds[0] < 0:
                is_large = build.bit_or(is_large, build.le(value, -least))
            mask = (1 << dropped) - 1
            lost = build.add(build.bit_and(whole, mask), mask)  # carries if any bit is set
            whole = build.select(is_large, build.bit_and(build.bit_or(whole, lost), ~mask), whole)
    return build.cast(whole, F32)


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


def _is_modular(expr: Expr) -> bool:
    if not (expr.dtype.is_integer and expr.dtype.size == 8):
        return False
    if expr.op == "shl":
        return expr.args[1].bounds[1] < U32.bits
    return expr.op in _MODULAR or (expr.op == "cast" and expr.args[0].dtype.is_integer)


def low_word(value: Expr) -> Expr:
    """An integer modulo 2**32, as a uint32. 64-bit arithmetic is done in 32 bits if it can be."""
    words: dict[Expr, Expr] = {}
    for expr in in_post_order([value], lambda each: each.args if _is_modular(each) else ()):
        if not _is_modular(expr):
            words[expr] = build.cast(expr, U32)
        elif expr.op == "cast":
            words[expr] = words[expr.args[0]]
        else:
            words[expr] = build.operation(expr.op, *(words[arg] for arg in expr.args))
    return words[value]
