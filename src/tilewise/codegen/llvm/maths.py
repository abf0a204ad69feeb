"""How the CPU computes maths functions in vectors. Those not here come from the C library."""

import functools
import math
from fractions import Fraction

from tilewise.codegen import maths
from tilewise.codegen.terms import Term, TermFunction, apply, polynomial, where
from tilewise.dtypes import F32, F64, I32
from tilewise.ir.passes.expansions import ROUNDER

_QUARTER_TURN = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539")
LARGEST_ANGLE = {F32: 1e5, F64: 1e9}
"""Past this, the C library's longer reduction takes over."""
OF_ANGLES = ("sin", "cos", "tan")
INLINE = ("exp", "exp2", "log", "log2", "log10")
"""For float32, these are short enough to write out at each use."""
_LESS_ACCURATE = ("erf", "erfc", "lgamma", "tgamma")
_EXP2_SERIES = (
    1,
    0.6931472029,
    0.2402264791,
    0.05550332471,
    0.009618437359,
    0.001339887459,
    0.0001535336206,
)
"""Of least relative error between -1/2 and 1/2."""


def scale(value: Term, power: Term) -> Term:
    """In two factors, so that the result may be subnormal or infinite though neither factor is."""
    value = where(abs(power).equals(math.inf), 1, value)
    whole = (_keeping_nan(power, -152, 130) + ROUNDER).bits - power.constant(ROUNDER).bits
    for part in (whole >> 1, whole - (whole >> 1)):
        value = value * ((part + 127) << 23).reinterpreted(F32)
    return value


def _keeping_nan(x: Term, low: float, high: float) -> Term:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _exp(x: Term) -> Term:
    if x.dtype is not F32:
        return maths.exp(x)
    x = _keeping_nan(x, -104.5, 89)
    whole = apply("fma", x, 1 / math.log(2), ROUNDER) - ROUNDER
    rest = apply("fma", whole, -maths.LN2_LOW, apply("fma", whole, -maths.LN2_HIGH, x))
    series = [term / math.log(2) ** power for power, term in enumerate(_EXP2_SERIES)]
    return apply("scale", polynomial(rest, series), whole)


def _exp2(x: Term) -> Term:
    if x.dtype is not F32:
        return maths.exp2(x)
    whole = apply("rint", x)
    return apply("scale", polynomial(x - whole, _EXP2_SERIES), whole)


def _quarter_turns(x: Term) -> tuple[Term, Term]:
    """Each step is exact or nearly, as the CPU's `fma` rounds once."""
    is_near = abs(x) < LARGEST_ANGLE[x.dtype]
    turns = where(is_near, apply("rint", x * float(1 / _QUARTER_TURN)), 0)
    rest, missing = x, _QUARTER_TURN
    for _ in range(3):
        part = float(x.dtype.numpy.type(float(missing)))
        rest, missing = apply("fma", turns, -part, rest), missing - Fraction(part)
    return turns.to(I32), where(turns.equals(0), x, rest)  # which keeps the sign of -0


_sin, _cos = (
    functools.partial(maths.sine, ahead, quarter_turns=_quarter_turns) for ahead in (0, 1)
)
FORMULAS: dict[str, TermFunction] = {
    **{op: each for op, each in maths.FORMULAS.items() if op not in _LESS_ACCURATE},
    "exp": _exp,
    "exp2": _exp2,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: _sin(x) / _cos(x),
}
