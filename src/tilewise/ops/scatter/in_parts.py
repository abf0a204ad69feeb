"""The 64-bit totals that a device with 32-bit atomics combines in parts, in two passes.

An integer's high half goes first, as only the winners' low halves count. A float's sum first finds
each bin's greatest exponent, and then adds in fixed point, 60 bits below that.
"""

import math
from collections.abc import Sequence

from tilewise.dtypes import F64, I32, I64, U32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.monoids import identity_of
from tilewise.ops.scatter.accumulators import from_halves, halves_of

Part = tuple[str, DType, Expr]
"""An operation, the type of its total, and what a pixel contributes to it."""

_LIMB_BITS = 30
_FRACTION_BITS, _BIAS, _NOT_FINITE = 52, 1023, 2047


def takes_parts(op: str, dtype: DType) -> bool:
    return dtype is F64 or (dtype is I64 and op != "sum")


def first_part(op: str, value: Expr) -> Part:
    if value.dtype is F64:
        exponent = build.shr(build.bitcast(value, I64), _FRACTION_BITS)
        return "max", I32, build.bit_and(build.cast(exponent, I32), _NOT_FINITE)
    return op, I32, halves_of(value)[1]


def later_parts(op: str, value: Expr, first: Expr) -> list[Part]:
    """`first` is the total of the first part, in the bin that `value` goes to."""
    if value.dtype is not F64:
        low, high = halves_of(value)
        counts = build.eq(high, first) if op in ("min", "max") else build.TRUE
        return [(op, U32, build.select(counts, low, identity_of(op, U32)))]
    scaled = _times_power_of_two(value, _shift(first))
    high = build.call("trunc", scaled)
    low = build.mul(build.sub(scaled, high), 1 << _LIMB_BITS)
    # A bin that is not finite counts its infinities of each sign instead. A NaN is both.
    infinite = build.lt(value, math.inf), build.lt(-math.inf, value)
    return [
        ("sum", I64, build.select(_is_finite(first), build.convert(limb, I32), _unless(finite)))
        for limb, finite in zip((high, low), infinite, strict=True)
    ]


def whole_of(totals: Sequence[Expr]) -> Expr:
    """Joins the totals of the parts, which are in order."""
    first, *later = totals
    if len(later) == 1:
        return from_halves(later[0], first)
    high, low = (build.cast(each, F64) for each in later)
    fixed = build.add(high, build.mul(low, 0.5**_LIMB_BITS))
    above, below = (
        build.select(build.ne(count, 0), build.const(infinity, F64), 0)
        for count, infinity in zip(later, (math.inf, -math.inf), strict=True)
    )
    finite = _times_power_of_two(fixed, build.neg(_shift(first)))
    return build.select(_is_finite(first), finite, build.add(above, below))


def _is_finite(exponent: Expr) -> Expr:
    return build.lt(exponent, _NOT_FINITE)


def _unless(condition: Expr) -> Expr:
    return build.cast(build.invert(condition), I32)


def _shift(exponent: Expr) -> Expr:
    return build.sub(_BIAS - 1 + _LIMB_BITS, build.maximum(exponent, 0))


def _times_power_of_two(value: Expr, power: Expr) -> Expr:
    half = build.shr(power, 1)  # the whole power may be past a float's range
    for each in (half, build.sub(power, half)):
        bits = build.shl(build.cast(build.add(each, _BIAS), I64), _FRACTION_BITS)
        value = build.mul(value, build.bitcast(bits, F64))
    return value
