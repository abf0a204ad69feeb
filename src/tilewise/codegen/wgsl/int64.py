"""64-bit integers as pairs of words, for the WebGPU devices that have none."""

from tilewise.codegen.clike import Printer
from tilewise.codegen.terms import Term, TermFunction, apply, where
from tilewise.dtypes import F32, I64, U32, U64, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr

WIDE = (I64, U64)
PAIR = "vec2<u32>"


def _signed_quotient(x: Term, y: Term) -> Term:
    size = apply("quot", abs(x).to(U64), abs(y).to(U64)).to(I64)
    return where((x ^ y) < 0, -size, size)


def _through_unsigned(target: DType, x: Term) -> Term:
    size = abs(x).to(U64).to(target)
    return where(x < 0, -size, size)


_FORMULAS: dict[str, TermFunction] = {
    "abs": lambda x: where(x < 0, -x, x),
    "rem": lambda x, y: x - apply("quot", x, y) * y,
    "min": lambda x, y: where(x < y, x, y),
    "max": lambda x, y: where(x < y, y, x),
    "popcount": lambda x: (apply("popcount", x.to(U32)) + apply("popcount", (x >> 32).to(U32))).to(
        x.dtype
    ),
}


def formula(expr: Expr) -> TermFunction | None:
    if expr.op == "cast" and {expr.dtype, expr.args[0].dtype} == {I64, F32}:
        return lambda x: _through_unsigned(expr.dtype, x)
    if expr.op == "quot" and expr.dtype is I64:
        return _signed_quotient
    return _FORMULAS.get(expr.op) if expr.dtype in WIDE else None


def literal(value: int) -> str:
    return f"{PAIR}({value & 0xFFFFFFFF}u, {value >> 32 & 0xFFFFFFFF}u)"


def special(printer: Printer, expr: Expr) -> str | None:
    """An operation that takes or gives a pair, where the same one on a vector will not do."""
    args, source = expr.args, expr.args[0].dtype
    match expr.op:
        case "add" | "sub" | "mul" | "shl":
            return printer.call(f"{expr.op}64", *args)
        case "shr" | "lt" | "quot":
            return printer.call(expr.op + source.name.capitalize(), *args)
        case "neg":
            return printer.call("sub64", literal(0), *args)
        case "le":
            return f"(!{printer.call('lt' + source.name.capitalize(), *args[::-1])})"
        case "eq" | "ne":
            equal = f"all({printer.atom(args[0])} == {printer.atom(args[1])})"
            return equal if expr.op == "eq" else f"(!{equal})"
        case "lane":
            return f"{printer.atom(args[0])}[{expr.attr}]"
        case "cast" | "bitcast":
            return _cast(printer, args[0], expr.dtype)
    return None


def _cast(printer: Printer, value: Expr, target: DType) -> str:
    if value.dtype in WIDE and target in WIDE:
        return printer.atom(value)
    if F32 in (value.dtype, target):
        return printer.call("floatFromUint64" if target is F32 else "uint64FromFloat", value)
    if target not in WIDE:
        return printer.call(printer.type(target), f"{printer.atom(value)}.x")
    if value.dtype.kind == "i":
        return printer.call("widen64", value)
    return printer.call(PAIR, build.cast(value, U32), "0u")
