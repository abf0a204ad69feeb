"""How the CPU computes maths functions in vectors. Those not here come from the C library."""

import functools
from fractions import Fraction

from tilewise.codegen import maths
from tilewise.codegen.formula import Formula, Term, apply, where
from tilewise.dtypes import F32, F64, I32

_QUARTER_TURN = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539")
LARGEST_ANGLE = {F32: 1e5, F64: 1e9}
"""Past this, the C library's longer reduction takes over."""
OF_ANGLES = ("sin", "cos", "tan")
_LESS_ACCURATE = ("erf", "erfc", "lgamma", "tgamma")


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
FORMULAS: dict[str, Formula] = {
    **{op: each for op, each in maths.FORMULAS.items() if op not in _LESS_ACCURATE},
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: _sin(x) / _cos(x),
}
