"""Maths functions for the CPU's vectors, and for shaders whose own are missing or inaccurate.

Each works in float32 and float64. None relies on `fma` rounding once or on subnormal arithmetic,
because GPUs do not guarantee those.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from tilewise.codegen.terms import Term, apply, hidden, native, polynomial, where
from tilewise.dtypes import F32, I32
from tilewise.ir import build

_LN2, _LOG2_E = math.log(2), 1 / math.log(2)
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4
_PI_REST = 1.2246467991473532e-16
"""What `math.pi` leaves out."""
_ERFC_VANISHES = 27.3


def _clamp(x: Term, low: float, high: float) -> Term:
    return native("min", native("max", x, x.constant(low)), x.constant(high))


def _less_multiple(x: Term, count: Term, *parts: float) -> Term:
    """`x - count * sum(parts)`, one part at a time so that nothing is lost in cancelling."""
    for part in parts[:-1]:
        x = Term(hidden(apply("fma", count, -part, x).expr))
    return apply("fma", count, -parts[-1], x)


def _with_sign_of(magnitude: Term, x: Term) -> Term:
    return where(x.bits < 0, -magnitude, magnitude)


def _is_subnormal(x: Term) -> Term:
    """Whether `x` is a positive subnormal or +0, by its bits: arithmetic may flush those to 0."""
    return (x.bits >= 0) & (x.bits < 1 << x.info.nmant)


def _is_whole(x: Term) -> Term:
    return apply("floor", x).equals(x)


def _is_odd(x: Term) -> Term:
    return _is_whole(x) & ~_is_whole(x * 0.5)


def _power_of_two(whole: Term) -> Term:
    biased = whole.to(whole.bits.dtype) + (whole.info.maxexp - 1)
    return (biased << whole.info.nmant).reinterpreted(whole.dtype)


def _exp_series(x: Term) -> Term:
    """`(exp(x) - 1) / x`, for |x| up to 1/2."""
    return polynomial(x, [1 / math.factorial(n) for n in range(1, x.by_width(9, 16))])


def _exponential(x: Term, per_unit: float, rest: Callable[[Term, Term], Term]) -> Term:
    """`2 ** (x * per_unit)`; `rest(x, n)` is the natural logarithm of that over `2 ** n`."""
    if x.dtype is F32:
        whole = apply("rint", _clamp(x * per_unit, -126, 127))
        part = native("exp", rest(x, whole))
        subnormal = apply("rint", part * 2.0**23).to(I32).reinterpreted(F32)
        return where(x < -126 / per_unit, subnormal, part * _power_of_two(whole))
    near = _clamp(x, -1080 / per_unit, 1030 / per_unit)
    whole = apply("rint", near * per_unit)
    half, small = apply("floor", whole * 0.5), rest(near, whole)
    part = apply("fma", small, _exp_series(small), 1).bits + (half.to(x.bits.dtype) << 52)
    return where(x.is_nan, x, part.reinterpreted(x.dtype) * _power_of_two(whole - half))


def exp(x: Term) -> Term:
    return _exponential(x, _LOG2_E, lambda x, n: _less_multiple(x, n, LN2_HIGH, LN2_LOW))


def exp2(x: Term) -> Term:
    return _exponential(x, 1, lambda x, whole: (x - whole) * _LN2)


def expm1(x: Term) -> Term:
    return where(abs(x) < 0.5, x * _exp_series(x), apply("exp", x) - 1)


def _log1p_series(x: Term) -> Term:
    """`log(1 + x)`, for x from sqrt(1/2) - 1 to sqrt(2) - 1."""
    ratio = native("div", x, x + 2)
    square = ratio * ratio
    series = square * polynomial(square, [2 / n for n in range(3, x.by_width(11, 25), 2)])
    return apply("fma", ratio, series - x, x)


def _log_parts(x: Term) -> tuple[Term, Term]:
    """A whole power of two, and the natural logarithm of what is left."""
    info, tiny = x.info, _is_subnormal(x)
    bits = where(tiny, x.bits.to(x.dtype), x).bits
    # x = 2 ** power * fraction, with the fraction between sqrt(1/2) and sqrt(2)
    root_half = x.dtype.numpy.type(math.sqrt(0.5)).view(bits.dtype.numpy)
    power = (bits - int(root_half)) >> info.nmant
    fraction = (bits - (power << info.nmant)).reinterpreted(x.dtype)
    whole = where(tiny, power + (info.minexp - info.nmant), power).to(x.dtype)
    return whole, _log1p_series(fraction - 1)


def _logarithm(base: float, x: Term) -> Term:
    info, (whole, natural) = x.info, _log_parts(x)
    result = apply("fma", whole, math.log(2, base), natural * (1 / math.log(base)))
    result = where(x.bits < 0, math.nan, where(x.is_nan | (x > float(info.max)), x, result))
    return where((x.bits << 1).equals(0), -math.inf, result)


def log1p(x: Term) -> Term:
    return where((x > -0.29) & (x < 0.41), _log1p_series(x), apply("log", x + 1))


def rint(x: Term) -> Term:
    """Rounds to the nearest integer. Mesa's `round` is wrong for float64 at a SIMD width of 16."""
    whole = 2.0**x.info.nmant
    rounded = Term(hidden((abs(x) + whole).expr)) - whole
    return where(abs(x) < whole, _with_sign_of(rounded, x), x)


def trunc(x: Term) -> Term:
    """Mesa's own is wrong where its `round` is."""
    return where(x < 0, apply("ceil", x), apply("floor", x))


def sqrt(x: Term, has_fma: bool) -> Term:
    """The square root of a float32, subnormal ones included."""
    tiny = _is_subnormal(x)
    scaled = where(tiny, x.bits.to(F32) * 2, x)
    root = native("sqrt", scaled)
    if has_fma:
        error = apply("fma", -root, root, scaled)
        better = apply("fma", error, native("div", x.constant(0.5), root), root)
        root = where(better.is_nan, root, better)
    return where(tiny, root * 2.0**-75, root)


def divide(x: Term, y: Term) -> Term:
    """Corrects the hardware's quotient, which may be 2.5 ulp off: 6 / 3 must be 2."""
    rough = Term(hidden(native("div", x, y).expr))  # or a driver may cancel it against `y`
    better = apply("fma", apply("fma", -rough, y, x), native("div", x.constant(1), y), rough)
    return where(better.is_nan | rough.equals(0), rough, better)


def power(x: Term, y: Term) -> Term:
    base, count = abs(x), abs(y)
    # Small whole exponents multiply out, so that 10 ** 2 is 100.
    steps, product, square = _clamp(count, 0, 15).to(I32), x.constant(1), base
    for bit in (1, 2, 4, 8):
        product, square = where((steps & bit).equals(0), product, product * square), square * square
    # The exponent's whole part is taken out before it is rounded, or its error would grow with it.
    (power_of_two, natural), rough = _log_parts(base), y * _logarithm(2, base)
    is_ordinary = abs(rough) < x.info.maxexp - 3
    whole = where(is_ordinary, apply("rint", rough), 0)
    left = Term(hidden(apply("fma", y, power_of_two, -whole).expr))
    rest = apply("fma", y, natural * _LOG2_E, left)
    general = apply("exp2", where(is_ordinary, rest, rough)) * _power_of_two(whole)
    general = where(base.equals(1), 1, general)
    result = where(_is_whole(y) & (count < 16), where(y < 0, 1 / product, product), general)
    result = where(_is_odd(y), _with_sign_of(result, x), result)
    return where((x < 0) & (x > -math.inf) & ~_is_whole(y), math.nan, result)


def cbrt(x: Term) -> Term:
    size = abs(x)
    rough = apply("exp2", apply("log2", size) * (1 / 3))
    better = apply("fma", size / (rough * rough) - rough, 1 / 3, rough)
    return _with_sign_of(where(better.is_nan, rough, better), x)


def _reduce_angle(x: Term) -> tuple[Term, Term]:
    """Range reduction: the nearest multiple of a right angle, and the angle left over."""
    quarter = float(x.dtype.numpy.type(math.pi / 2))
    missing = (math.pi / 2 - quarter) + _PI_REST / 2
    coarse = round(quarter * 1024) / 1024
    near = apply("fmod", x, 4 * quarter)  # exact, however large x is
    drift = (x - near) * (missing / quarter)
    quadrant = apply("rint", (near - drift) * (1 / quarter))
    rest = _less_multiple(near, quadrant, coarse, quarter - coarse, missing) - drift
    return _clamp(quadrant, -1e9, 1e9).to(I32), where(rest.is_nan, rest, _clamp(rest, -1, 1))


def sine(
    ahead: int, x: Term, reduce_angle: Callable[[Term], tuple[Term, Term]] = _reduce_angle
) -> Term:
    """The sine of `x` plus `ahead` right angles."""
    quadrant, rest = reduce_angle(x)
    quadrant, square = quadrant + ahead, rest * rest
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(x.by_width(11, 19))]
    odd, even = rest * polynomial(square, terms[1::2]), polynomial(square, terms[::2])
    value = where((quadrant & 1).equals(0), odd, even)
    return where((quadrant & 2).equals(0), value, -value)


def atan2(y: Term, x: Term) -> Term:
    steep = abs(x) < abs(y)
    small, large = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    slope = where(small.equals(large), where(large.equals(0), 0, x.constant(1)), small / large)
    past_eighth = slope > math.tan(math.pi / 8)
    z = where(past_eighth, (slope - 1) / (slope + 1), slope)
    angle = z * polynomial(z * z, [(-1) ** n / (2 * n + 1) for n in range(x.by_width(9, 21))])
    angle = where(past_eighth, angle + math.pi / 4, angle)
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = _with_sign_of(where(x.bits < 0, math.pi - angle, angle), y)
    return where(x.is_nan | y.is_nan, math.nan, angle)


def _cosine_from_sine(x: Term) -> Term:
    return apply("sqrt", (1 - x) * (1 + x))


def _half_exp(x: Term) -> Term:
    """`exp(x) / 2`, which is finite a little further than `exp` is."""
    return where(x < 20, apply("exp", x) * 0.5, apply("exp", x - 1) * (math.e / 2))


def sinh(x: Term) -> Term:
    grown = apply("expm1", abs(x))
    return _with_sign_of(
        where(abs(x) < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(abs(x))), x
    )


def cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Term) -> Term:
    grown = apply("expm1", abs(x) * 2)
    return _with_sign_of(where(abs(x) > 20, 1, grown / (grown + 2)), x)


def asinh(x: Term) -> Term:
    size, square = abs(x), x * x
    near = apply("log1p", size + square / (apply("sqrt", square + 1) + 1))
    return _with_sign_of(where(size > 1e9, apply("log", size) + _LN2, near), x)


def acosh(x: Term) -> Term:
    near = apply("log1p", (x - 1) + apply("sqrt", (x - 1) * (x + 1)))
    return where(x < 1, math.nan, where(x > 1e9, apply("log", x) + _LN2, near))


def atanh(x: Term) -> Term:
    return _with_sign_of(apply("log1p", abs(x) * 2 / (1 - abs(x))) * 0.5, x)


@functools.cache
def _erfc_terms(degree: int) -> list[float]:
    """`erfc(x) * exp(x * x) * (x + 3)` as a polynomial in `(x - 3) / (x + 3)`."""
    places = np.cos(np.linspace(0, np.pi, 400)) * 0.895 - 0.105
    points = 3 * (1 + places) / (1 - places)
    values = [math.erfc(x) * math.exp(x * x) * (x + 3) for x in points]
    fit = np.polynomial.Chebyshev.fit(places, values, degree)
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def erfc(x: Term) -> Term:
    size = _clamp(abs(x), 0, _ERFC_VANISHES)
    fit = polynomial((size - 3) / (size + 3), _erfc_terms(x.by_width(10, 22)))
    tail = apply("exp", -(size * size)) * fit / (size + 3)
    return where(x.is_nan, x, where(x < 0, 2 - tail, tail))


def erf(x: Term) -> Term:
    scale, count = 2 / math.sqrt(math.pi), x.by_width(7, 13)
    terms = [scale * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(count)]
    far = _with_sign_of(1 - apply("erfc", abs(x)), x)
    return where(abs(x) < 0.5, x * polynomial(x * x, terms), far)


def _log_gamma_of_positive(x: Term) -> Term:
    """Stirling's series, a few steps further on if x is small."""
    steps = x.by_width(3, 10)
    product = functools.reduce(lambda total, step: total * (x + step), range(1, steps), x)
    is_small = x < steps
    far = where(is_small, x + steps, x)
    terms = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
    series = polynomial(1 / (far * far), terms[: x.by_width(5, 7)]) / far
    stirling = (far - 0.5) * (apply("log", far) - 1) + (series + (math.log(2 * math.pi) - 1) / 2)
    return where(x.equals(1) | x.equals(2), 0, stirling - apply("log", where(is_small, product, 1)))


def _sinpi(x: Term) -> Term:
    whole = apply("rint", x)
    value = apply("sin", (x - whole) * math.pi)
    return where(_is_odd(whole), -value, value)


def lgamma(x: Term) -> Term:
    positive = _log_gamma_of_positive(where(x < 0, 1 - x, abs(x)))
    reflected = apply("log", math.pi / abs(_sinpi(x))) - positive
    return where(abs(x).equals(math.inf), math.inf, where(x < 0, reflected, positive))


def tgamma(x: Term) -> Term:
    size = apply("exp", apply("lgamma", x))
    negative = where(_is_whole(x), math.nan, _with_sign_of(size, _sinpi(x)))
    return where(x < 0, negative, _with_sign_of(where(_is_whole(x), apply("rint", size), size), x))


def opaque(x: Term) -> Term:
    """Adds the zero, as a second exclusive or would undo the first."""
    return Term(hidden(x.expr, build.add))


FORMULAS: dict[str, Callable[..., Term]] = {
    "exp": exp, "exp2": exp2, "expm1": expm1, "log1p": log1p, "pow": power, "cbrt": cbrt,
    "log": functools.partial(_logarithm, math.e),
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "sin": functools.partial(sine, 0),
    "cos": functools.partial(sine, 1),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "asin": lambda x: apply("atan2", x, _cosine_from_sine(x)),
    "acos": lambda x: apply("atan2", _cosine_from_sine(x), x),
    "atan": lambda x: apply("atan2", x, 1),
    "atan2": atan2, "sinh": sinh, "cosh": cosh, "tanh": tanh,
    "asinh": asinh, "acosh": acosh, "atanh": atanh,
    "erf": erf, "erfc": erfc, "lgamma": lgamma, "tgamma": tgamma, "opaque": opaque,
}  # fmt: skip
