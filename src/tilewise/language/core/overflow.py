"""Integers that may pass 64 bits, such as a factorial from a run-time loop.

Each step is done in 64 bits and checked. Until one overflows the value is exact; from then on
it is the widest float that the device has.
"""

import math
from collections.abc import Callable

from tilewise.dtypes import BOOL, I64, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.language.core import arithmetic
from tilewise.language.core.arithmetic import Number, Scalar
from tilewise.language.core.context import current, widest_float

Rule = Callable[..., Scalar]
KEEPING_INTEGERS = (arithmetic.floor_divide, arithmetic.minimum, arithmetic.maximum)
"""The rules that do not propagate low bits themselves, and so are checked outside loops too."""
_OF_BITS = (
    arithmetic.bitwise_and, arithmetic.bitwise_or, arithmetic.bitwise_xor, arithmetic.bit_count,
)  # fmt: skip
_SHRINKING = (*KEEPING_INTEGERS, arithmetic.right_shift, arithmetic.absolute)
_TOO_LARGE = 2.0**63


def _scaled(number: Number, amount: Number) -> Scalar:
    return arithmetic.multiply(number, arithmetic.maths("exp2")(amount))


def _floored(dividend: Number, divisor: Number) -> Scalar:
    return arithmetic.maths("floor")(arithmetic.divide(dividend, divisor))


_FLOAT_RULES: dict[Rule, Rule] = {
    arithmetic.left_shift: _scaled,
    arithmetic.right_shift: lambda x, n: arithmetic.maths("floor")(
        _scaled(x, arithmetic.negative(n))
    ),
    arithmetic.invert: lambda x: arithmetic.subtract(-1, x),
    arithmetic.floor_divide: _floored,
    arithmetic.remainder: lambda x, y: arithmetic.subtract(
        x, arithmetic.multiply(_floored(x, y), y)
    ),
}


def types() -> tuple[DType, DType, DType]:
    """The types of the three `parts`."""
    return widest_float(), I64, BOOL


def parts(number: Number) -> tuple[Expr, Expr, Expr]:
    """An integer as a float, its low bits, and whether it has overflowed."""
    scalar = arithmetic.as_scalar(arithmetic.as_stored(number))
    value = build.cast(scalar.expr, widest_float())
    low = scalar.low_bits or build.cast(scalar.expr, I64)
    fits = scalar.low_bits is None and I64.holds(scalar.expr.bounds)
    return value, low, scalar.overflowed or (build.FALSE if fits else _differ(value, low))


def from_parts(value: Expr, low: Expr, overflowed: Expr) -> Scalar:
    return Scalar(value, low_bits=low, overflowed=overflowed)


def _differ(value: Expr, low: Expr) -> Expr:
    """Whether `low` has overflowed, in which case it misses `value` by a multiple of 2**64."""
    error = build.absolute(build.sub(value, build.cast(low, value.dtype)))
    return build.invert(build.lt(error, _TOO_LARGE))


def _is_integer(number: Number) -> bool:
    if not isinstance(number, Scalar) or number.expr.dtype is BOOL:
        return False
    return number.expr.dtype.is_integer or bool(number.low_bits or number.rounded)


def checked(rule: Rule, *numbers: Number) -> Scalar:
    """Applies `rule` with an overflow check, to numbers of which at least one has low bits."""
    if rule in _OF_BITS or (
        rule is arithmetic.remainder and arithmetic.is_power_of_two(numbers[1])
    ):
        return rule(*numbers)
    split = [parts(each) if _is_integer(each) else None for each in numbers]
    pairs = list(zip(numbers, split, strict=True))
    exact = rule(*(Scalar(part[1], wraps=True) if part else each for each, part in pairs))
    is_converted = exact.nominal and not rule(*numbers).low_bits
    if is_converted:
        return exact
    with current().having(working=widest_float()):
        value = _FLOAT_RULES.get(rule, rule)(
            *(Scalar(part[0]) if part else n for n, part in pairs)
        ).expr
    if exact.expr.dtype.is_float:
        return Scalar(value)
    overflowed = build.any_of(part[2] for part in split if part)
    if exact.expr.dtype is BOOL:
        return Scalar(build.select(overflowed, value, exact.expr))
    value, low = build.cast(value, widest_float()), build.cast(exact.expr, I64)
    if rule is arithmetic.where:
        sides = (part[2] if part else build.FALSE for part in split[1:])
        return from_parts(value, low, build.select(arithmetic.truth(numbers[0]).expr, *sides))
    if any(isinstance(each, Scalar) and each.wraps for each in numbers):
        return exact
    if rule is arithmetic.remainder:  # a float has lost the digits that tell it
        value = build.select(split[0][2] if split[0] else build.FALSE, math.nan, value)
    elif rule not in _SHRINKING:
        overflowed = build.bit_or(overflowed, _differ(value, low))
    value = build.select(overflowed, value, build.cast(low, value.dtype))
    return from_parts(value, low, overflowed)
