"""64-bit integers as pairs of words, the low one first, for the shaders that have none."""

from tilewise.codegen.bits import power_of_two, signed_quotient
from tilewise.codegen.terms import Procedure, Term, TermFunction, apply, declare, where
from tilewise.dtypes import F32, I32, I64, U32, U64, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Assign, For, If, Statement

WIDE = (I64, U64)


def _words(x: Term) -> tuple[Term, Term]:
    low, high = (Term(node("unpack", U32, (x.expr,), (U32, which))) for which in range(2))
    return low, high


def _pair(low: Term, high: Term, dtype: DType) -> Term:
    return Term(node("pack", dtype, (low.expr, high.expr), U32))


def _add(x: Term, y: Term) -> Term:
    (x_low, x_high), (y_low, y_high) = _words(x), _words(y)
    low = x_low + y_low
    return _pair(low, x_high + y_high + (low < x_low).to(U32), x.dtype)


def _subtract(x: Term, y: Term) -> Term:
    (x_low, x_high), (y_low, y_high) = _words(x), _words(y)
    return _pair(x_low - y_low, x_high - y_high - (x_low < y_low).to(U32), x.dtype)


def _multiply(x: Term, y: Term) -> Term:
    (x_low, x_high), (y_low, y_high) = _words(x), _words(y)
    (a, b), (c, d) = ((each & 0xFFFF, each >> 16) for each in (x_low, y_low))
    first = b * c + ((a * c) >> 16)
    second = a * d + (first & 0xFFFF)
    carry = b * d + (first >> 16) + (second >> 16)
    return _pair(x_low * y_low, carry + x_low * y_high + x_high * y_low, x.dtype)


def _shift_left(x: Term, count: Term) -> Term:
    (low, high), places = _words(x), _words(count)[0]
    near, is_near = places & 31, places < 32
    carried = (high << near) | ((low >> 1) >> (31 - near))
    return _pair(where(is_near, low << near, 0), where(is_near, carried, low << near), x.dtype)


def _shift_right(x: Term, count: Term) -> Term:
    (low, high), places = _words(x), _words(count)[0]
    if x.dtype is I64:
        sign = (high.to(I32) >> 31).to(U32)
        flip = _pair(sign, sign, I64)
        return ((x ^ flip).to(U64) >> count.to(U64)).to(I64) ^ flip
    near, is_near = places & 31, places < 32
    carried = (low >> near) | ((high << 1) << (31 - near))
    return _pair(where(is_near, carried, high >> near), where(is_near, high >> near, 0), U64)


def _is_less(x: Term, y: Term) -> Term:
    (x_low, x_high), (y_low, y_high) = _words(x), _words(y)
    by_high = x_high.to(I32) < y_high.to(I32) if x.dtype is I64 else x_high < y_high
    return where(x_high.equals(y_high), x_low < y_low, by_high)


def _is_equal(x: Term, y: Term) -> Term:
    (x_low, x_high), (y_low, y_high) = _words(x), _words(y)
    return x_low.equals(y_low) & x_high.equals(y_high)


def _quotient(x: Term, y: Term) -> Term:
    """Long division, unless both fit in a word."""
    if x.dtype is I64:
        return signed_quotient(x, y)
    body: list[Statement] = []
    (x_low, x_high), (y_low, y_high) = _words(x), _words(y)
    rest = declare(body, "rest", x, mutable=True)
    quotient = declare(body, "quotient", x.constant(0), mutable=True)
    digit = build.variable("digit", I32)
    step: list[Statement] = []
    place = declare(step, "place", (63 - Term(digit)).to(U32).to(U64))
    taken: list[Statement] = [
        Assign(rest.expr, (rest - (y << place)).expr),
        Assign(quotient.expr, (quotient | (x.constant(1) << place)).expr),
    ]
    step.append(If((y <= rest >> place).expr, taken))
    short = Assign(quotient.expr, apply("quot", x_low, y_low).to(U64).expr)
    long = For(digit, build.const(0), build.const(64), build.const(1), step)
    body.append(If((x_high | y_high).equals(0).expr, [short], [long]))
    return Procedure(body, quotient)


def _popcount(x: Term) -> Term:
    return (apply("popcount", x.to(U32)) + apply("popcount", (x >> 32).to(U32))).to(x.dtype)


def _to_float(x: Term) -> Term:
    """Takes the top word's worth of bits, made odd if any below is set, so as to round once."""
    length = apply("max", (_words(x)[1].to(F32).bits >> 23) - 126, 0)
    extra = length.to(U32).to(U64)
    top = x >> extra
    odd = (~(top << extra).equals(x)).to(U32)
    return (_words(top)[0] | odd).to(F32) * power_of_two(length)


def _from_float(x: Term) -> Term:
    high = apply("floor", x * 2.0**-32)
    return _pair((x - high * 2.0**32).to(U32), high.to(U32), U64)


def _through_unsigned(target: DType, x: Term) -> Term:
    size = abs(x).to(U64).to(target)
    return where(x < 0, -size, size)


def _sign_extended(target: DType, x: Term) -> Term:
    word = x if x.dtype is I32 else x.to(I32)
    return _pair(word.to(U32), (word >> 31).to(U32), target)


_FORMULAS: dict[str, TermFunction] = {
    "add": _add, "sub": _subtract, "mul": _multiply, "quot": _quotient,
    "shl": _shift_left, "shr": _shift_right, "popcount": _popcount,
    "lt": _is_less, "eq": _is_equal,
    "le": lambda x, y: ~(y < x),
    "ne": lambda x, y: ~x.equals(y),
    "neg": lambda x: _subtract(x.constant(0), x),
    "abs": lambda x: where(x < 0, -x, x),
    "rem": lambda x, y: x - apply("quot", x, y) * y,
    "min": lambda x, y: where(x < y, x, y),
    "max": lambda x, y: where(x < y, y, x),
}  # fmt: skip


def formula(expr: Expr) -> TermFunction | None:
    """For an operation that takes or gives a pair, where the same one on a vector will not do."""
    source, target = expr.args[0].dtype, expr.dtype
    if expr.op != "cast":
        return _FORMULAS.get(expr.op) if source in WIDE else None
    if {source, target} == {I64, F32}:
        return lambda x: _through_unsigned(target, x)
    if {source, target} == {U64, F32}:
        return _to_float if target is F32 else _from_float
    if target in WIDE and source not in WIDE and expr.args[0].bounds[0] < 0:
        return lambda x: _sign_extended(target, x)
    return None
