"""Maths that is too long to write out at each use, as functions of the module."""

from collections.abc import Callable, Sequence

from tilewise.codegen.llvm import maths
from tilewise.codegen.llvm.writer import ModuleWriter, constant, suffix_of, type_of
from tilewise.codegen.terms import Term
from tilewise.dtypes import BOOL, F32
from tilewise.ir import build
from tilewise.ir.expr import Expr, Op, node


def _call_own(
    out: ModuleWriter,
    name: str,
    expr: Expr,
    operands: Sequence[Expr],
    body: Callable[[list[str]], str],
) -> str:
    """A function of this module, so that each use is a single call. `body` writes it."""
    kind = type_of(expr.dtype, expr.lanes)
    given = [out.typed(arg, expr.lanes) for arg in operands]
    if name not in out.declarations:
        outer, out.lines, out.values = (out.lines, out.values), [], {}
        names = [f"%operand{n}" for n in range(len(given))]
        result = body(names)
        parameters = ", ".join(f"{kind} {each}" for each in names)
        heading = f"define internal {kind} @{name}({parameters}) #0 {{"
        out.declarations[name] = "\n".join((heading, *out.lines, f"  ret {kind} {result}\n}}"))
        out.lines, out.values = outer
    return out.call(name, kind, *given)


def call_formula(out: ModuleWriter, expr: Expr) -> str:
    """Constant operands, such as an exponent, are folded into it."""
    args = [e if e.op == "const" else build.variable("x", e.dtype, expr.lanes) for e in expr.args]

    def body(names: list[str]) -> str:
        out.named.update(zip((each for each in args if each.op == "var"), names, strict=True))
        value = out.value(maths.FORMULAS[expr.op](*map(Term, args)).expr, expr.lanes)
        return (
            _mend_far_angles(out, expr.op, args[0], value) if expr.op in maths.OF_ANGLES else value
        )

    constants = (constant(each) if each.op == "const" else "x" for each in expr.args)
    name = ".".join((expr.op, suffix_of(expr.dtype, expr.lanes), *constants))
    return _call_own(out, name, expr, [each for each in expr.args if each.op != "const"], body)


def _mend_far_angles(out: ModuleWriter, op: Op, angle: Expr, value: str) -> str:
    kind, near = (
        type_of(angle.dtype, angle.lanes),
        build.variable("near", angle.dtype, angle.lanes),
    )
    out.named[near] = value
    is_far = build.le(maths.LARGEST_ANGLE[angle.dtype], build.absolute(angle))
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
            given = [out.emit(f"extractelement {kind} {name}, i32 {lane}") for name in names]
            one = out.call(function, scalar, *(f"{scalar} {each}" for each in given))
            result = out.emit(f"insertelement {kind} {result}, {scalar} {one}, i32 {lane}")
        return result

    return _call_own(out, f"{function}.{expr.lanes}", expr, expr.args, lane_by_lane)
