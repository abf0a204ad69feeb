"""NumPy's ufuncs on one number each, by name. Operators and `math` functions go through them."""

import math
from collections.abc import Callable

from tilewise.dtypes import F32, I32, I64
from tilewise.ir import build
from tilewise.language.core import arithmetic as rules
from tilewise.language.core.arithmetic import Number, Scalar, maths, where


def _isnan(x: Number) -> Scalar:
    return Scalar(build.isnan(rules.as_scalar(x).expr))


def _fabs(x: Number) -> Scalar:
    return rules.absolute(rules.to_float(x))


def _signbit(x: Number) -> Scalar:
    value = rules.to_float(x).expr
    return Scalar(build.lt(build.bitcast(value, I32 if value.dtype is F32 else I64), 0))


def _sign(x: Number) -> Scalar:
    if rules.is_float(x):
        return where(rules.less(0, x), 1, where(rules.less(x, 0), -1, x))
    return rules.subtract(rules.less(0, x), rules.less(x, 0))


def _hypot(x: Number, y: Number) -> Scalar:
    # Scaling by a power of two is exact, and keeps the squares from overflowing or vanishing.
    a, b = _fabs(x), _fabs(y)
    larger = rules.maximum(a, b)
    step = 2.0 ** (80 if larger.expr.dtype is F32 else 600)
    huge, tiny = rules.less(step**0.75, larger), rules.less(larger, step**-0.75)

    def factor(if_huge: float) -> Scalar:
        one = Scalar(build.const(1, larger.expr.dtype))
        return where(huge, if_huge, where(tiny, 1 / if_huge, one))

    a, b = rules.multiply(a, factor(1 / step)), rules.multiply(b, factor(1 / step))
    length = maths("sqrt")(rules.add(rules.multiply(a, a), rules.multiply(b, b)))
    return rules.multiply(length, factor(step))


def _fmod(x: Number, y: Number) -> Scalar:
    x, y = rules.as_stored(x), rules.as_stored(y)
    if rules.is_float(x) or rules.is_float(y):
        return maths("fmod")(x, y)
    return rules.multiply(_sign(x), rules.remainder(rules.absolute(x), rules.absolute(y)))


def _ignoring_nan(extreme: Callable[[Number, Number], Scalar]) -> Callable[..., Scalar]:
    return lambda x, y: where(_isnan(x), y, where(_isnan(y), x, extreme(x, y)))


def _logical(bitwise: Callable[[Number, Number], Scalar]) -> Callable[..., Scalar]:
    return lambda x, y: bitwise(rules.truth(x), rules.truth(y))


def _logaddexp(x: Number, y: Number) -> Scalar:
    gap = where(rules.equal(x, y), 0, rules.negative(_fabs(rules.subtract(x, y))))
    return rules.add(rules.maximum(x, y), maths("log1p")(maths("exp")(gap)))


UFUNCS: dict[str, Callable[..., Scalar]] = {
    "add": rules.add,
    "subtract": rules.subtract,
    "multiply": rules.multiply,
    "divide": rules.divide,
    "floor_divide": rules.floor_divide,
    "remainder": rules.remainder,
    "fmod": _fmod,
    "power": rules.power,
    "float_power": lambda x, y: rules.power(rules.to_float(x), y),
    "square": lambda x: rules.multiply(x, x),
    "reciprocal": lambda x: rules.divide(1, x),
    "negative": rules.negative,
    "positive": rules.as_scalar,
    "absolute": rules.absolute,
    "fabs": _fabs,
    "sign": _sign,
    "signbit": _signbit,
    "copysign": lambda x, y: where(_signbit(y), rules.negative(_fabs(x)), _fabs(x)),
    "heaviside": lambda x, y: where(
        rules.equal(x, 0), y, rules.maximum(_sign(rules.to_float(x)), 0)
    ),
    "minimum": rules.minimum,
    "maximum": rules.maximum,
    "fmin": _ignoring_nan(rules.minimum),
    "fmax": _ignoring_nan(rules.maximum),
    "less": rules.less,
    "less_equal": rules.less_equal,
    "greater": lambda x, y: rules.less(y, x),
    "greater_equal": lambda x, y: rules.less_equal(y, x),
    "equal": rules.equal,
    "not_equal": rules.not_equal,
    "bitwise_and": rules.bitwise_and,
    "bitwise_or": rules.bitwise_or,
    "bitwise_xor": rules.bitwise_xor,
    "bitwise_count": rules.bit_count,
    "invert": rules.invert,
    "left_shift": rules.left_shift,
    "right_shift": rules.right_shift,
    "logical_and": _logical(rules.bitwise_and),
    "logical_or": _logical(rules.bitwise_or),
    "logical_xor": _logical(rules.bitwise_xor),
    "logical_not": lambda x: rules.invert(rules.truth(x)),
    "isnan": _isnan,
    "isinf": lambda x: rules.equal(_fabs(x), math.inf),
    "isfinite": lambda x: rules.less(_fabs(x), math.inf),
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "ldexp": lambda x, n: rules.multiply(x, maths("exp2")(n)),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: rules.multiply(x, 180 / math.pi)),
    **dict.fromkeys(("radians", "deg2rad"), lambda x: rules.multiply(x, math.pi / 180)),
    **{op: rules.rounding(op) for op in ("floor", "ceil", "trunc", "rint")},
    **{op: maths(op) for op in ("sqrt", "cbrt", "exp", "exp2", "expm1", "erf", "erfc")},
    **{op: maths(op) for op in ("log", "log2", "log10", "log1p")},
    **{op: maths(op) for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{op[1:]}": maths(op) for op in ("asin", "acos", "atan", "atan2")},
    **{f"arc{op[1:]}": maths(op) for op in ("asinh", "acosh", "atanh")},
    "gamma": maths("tgamma"),
    "gammaln": maths("lgamma"),
}
