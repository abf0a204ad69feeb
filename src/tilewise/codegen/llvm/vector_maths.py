"""How the CPU computes maths functions in vectors. Those not here come from the C library."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from tilewise.codegen import maths
from tilewise.codegen.llvm.writer import ModuleWriter, constant, suffix_of, type_of
from tilewise.codegen.terms import Term, TermFunction, apply, polynomial, where
from tilewise.dtypes import BOOL, F32, F64, I32
from tilewise.ir import build
from tilewise.ir.expr import Expr, Op, node
from tilewise.ir.passes.expansions import ROUNDER

_RIGHT_ANGLE = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539")
_LARGEST_ANGLE = {F32: 1e5, F64: 1e9}
"""Past this, the C library's longer reduction takes over."""
_OF_ANGLES = ("sin", "cos", "tan")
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
"""The minimax polynomial for `2 ** x` between -1/2 and 1/2."""


def scale(value: Term, power: Term) -> Term:
    """`value * 2 ** power`, in two factors so that the result may be subnormal or infinite."""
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


def _reduce_angle(x: Term) -> tuple[Term, Term]:
    """Range reduction. Each step is exact or nearly, as the CPU's `fma` rounds once."""
    is_near = abs(x) < _LARGEST_ANGLE[x.dtype]
    quadrant = where(is_near, apply("rint", x * float(1 / _RIGHT_ANGLE)), 0)
    rest, missing = x, _RIGHT_ANGLE
    for _ in range(3):
        part = float(x.dtype.numpy.type(float(missing)))
        rest, missing = apply("fma", quadrant, -part, rest), missing - Fraction(part)
    return quadrant.to(I32), where(quadrant.equals(0), x, rest)  # which keeps the sign of -0


_sin, _cos = (functools.partial(maths.sine, ahead, reduce_angle=_reduce_angle) for ahead in (0, 1))
FORMULAS: dict[str, TermFunction] = {
    **{op: each for op, each in maths.FORMULAS.items() if op not in _LESS_ACCURATE},
    "exp": _exp,
    "exp2": _exp2,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: _sin(x) / _cos(x),
}


def _call_internal(
    out: ModuleWriter,
    name: str,
    expr: Expr,
    operands: Sequence[Expr],
    body: Callable[[list[str]], str],
) -> str:
    """Calls a function of this LLVM module, which `body` writes at its first use."""
    kind = type_of(expr.dtype, expr.lanes)
    typed = [out.typed(arg, expr.lanes) for arg in operands]
    if name not in out.declarations:
        outer, out.lines, out.values = (out.lines, out.values), [], {}
        names = [f"%operand{n}" for n in range(len(typed))]
        result = body(names)
        parameters = ", ".join(f"{kind} {each}" for each in names)
        heading = f"define internal {kind} @{name}({parameters}) #0 {{"
        out.declarations[name] = "\n".join((heading, *out.lines, f"  ret {kind} {result}\n}}"))
        out.lines, out.values = outer
    return out.call(name, kind, *typed)


def call_formula(out: ModuleWriter, expr: Expr) -> str:
    """Calls a function for `expr`, specialized for constant operands such as an exponent."""
    args = [e if e.op == "const" else build.variable("x", e.dtype, expr.lanes) for e in expr.args]

    def body(names: list[str]) -> str:
        out.named.update(zip((each for each in args if each.op == "var"), names, strict=True))
        value = out.value(FORMULAS[expr.op](*map(Term, args)).expr, expr.lanes)
        return _mend_far_angles(out, expr.op, args[0], value) if expr.op in _OF_ANGLES else value

    constants = (constant(each) if each.op == "const" else "x" for each in expr.args)
    name = ".".join((expr.op, suffix_of(expr.dtype, expr.lanes), *constants))
    return _call_internal(out, name, expr, [each for each in expr.args if each.op != "const"], body)


def _mend_far_angles(out: ModuleWriter, op: Op, angle: Expr, value: str) -> str:
    kind = type_of(angle.dtype, angle.lanes)
    near = build.variable("near", angle.dtype, angle.lanes)
    out.named[near] = value
    is_far = build.le(_LARGEST_ANGLE[angle.dtype], build.absolute(angle))
    any_far = node("any", BOOL, (is_far,), lanes=1) if angle.lanes > 1 else is_far
    usual, rare = out.labels("near", "far")
    out.branch(out.value(build.invert(any_far)), usual, rare)
    out.lines.append(f"  ret {kind} {value}\n{rare}:")
    return out.value(build.select(is_far, node(op, angle.dtype, (angle,), "native"), near))


def call_c_library(out: ModuleWriter, expr: Expr) -> str:
    scalar, kind = type_of(expr.dtype), type_of(expr.dtype, expr.lanes)
    function = expr.op + "f" * (expr.dtype is F32)
    if expr.lanes == 1:
        return out.call(function, scalar, *map(out.typed, expr.args))

    def lane_by_lane(names: list[str]) -> str:
        result = "poison"
        for lane in range(expr.lanes):
            typed = [out.emit(f"extractelement {kind} {name}, i32 {lane}") for name in names]
            one = out.call(function, scalar, *(f"{scalar} {each}" for each in typed))
            result = out.emit(f"insertelement {kind} {result}, {scalar} {one}, i32 {lane}")
        return result

    return _call_internal(out, f"{function}.{expr.lanes}", expr, expr.args, lane_by_lane)
