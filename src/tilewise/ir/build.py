"""Expression constructors, with constant folding and algebraic simplification.

No simplification changes a float result by even one bit.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tilewise.dtypes import BOOL, F32, I32, I64, DType, Interval
from tilewise.ir import bounds
from tilewise.ir.expr import Expr, Op, Variable, node

Operand = Expr | int | float
"""An operand of a constructor. A Python number takes the type of the expression beside it."""


def const(value: float, dtype: DType = I32) -> Expr:
    if dtype is BOOL:
        return node("const", BOOL, attr=bool(value))
    if not dtype.is_float:
        return node("const", dtype, attr=dtype.wrap(int(value)))
    with np.errstate(over="ignore"):
        return node("const", dtype, attr=float(dtype.numpy.type(value)))


TRUE = const(True, BOOL)
FALSE = const(False, BOOL)


def variable(
    name: str, dtype: DType, lanes: int = 1, bounds: Interval | None = None, scope: object = None
) -> Expr:
    return node("var", dtype, attr=Variable(name, bounds, scope), lanes=lanes)


def as_expr(value: Operand, dtype: DType = I32) -> Expr:
    return value if isinstance(value, Expr) else const(value, dtype)


def _pair(left: Operand, right: Operand) -> tuple[Expr, Expr]:
    if not isinstance(left, Expr):
        right = as_expr(right)
        return const(left, right.dtype), right
    right = as_expr(right, left.dtype)
    assert left.dtype is right.dtype, f"{left} and {right} differ in type"
    return left, right


def split_constant(expr: Expr) -> tuple[Expr | None, int]:
    """An integer expression as (the part that varies, the constant added to it)."""
    if expr.op == "const":
        return None, expr.attr
    if expr.op == "add" and expr.args[1].op == "const":
        return expr.args[0], expr.args[1].attr
    return expr, 0


def is_multiple(expr: Expr, factor: int) -> bool:
    """Whether `expr` is provably a multiple of `factor`."""
    if expr.op == "const":
        return bool(expr.attr % factor == 0)
    if expr.op == "mul":
        return any(is_multiple(arg, factor) for arg in expr.args)
    if expr.op in ("add", "sub", "neg", "cast"):
        return all(is_multiple(arg, factor) for arg in expr.args)
    return factor == 1


def _fits(op: Op, left: Expr, right: Expr) -> bool:
    interval = bounds.of(op, (left.bounds, right.bounds))
    return interval is not None and left.dtype.holds(interval)


def coordinates(*parts: Operand) -> Expr:
    """An index or a stride as x, y, slice and channel. `add` and `mul` work on each."""
    return node("coordinates", I32, tuple(map(as_expr, parts)))


def coordinates_of(index: Expr) -> tuple[Expr, ...]:
    """Beside coordinates, a plain number counts slices."""
    return index.args if index.op == "coordinates" else coordinates(0, 0, index, 0).args


def add(left: Operand, right: Operand) -> Expr:
    a, b = _pair(left, right)
    if a.op == "coordinates" or b.op == "coordinates":
        return coordinates(*map(add, coordinates_of(a), coordinates_of(b)))
    if a.dtype.is_float:
        return node("add", a.dtype, (a, b))
    # Constants move outwards, so that addresses a constant apart share their base.
    (a_part, a_constant), (b_part, b_constant) = split_constant(a), split_constant(b)
    constant = a_constant + b_constant
    if a_part is None or b_part is None:
        part = a_part or b_part
        if part is None:
            return const(constant, a.dtype)
    else:
        part = node("add", a.dtype, (a_part, b_part))
        if _fits("add", a, b) and not _fits("add", a_part, b_part):
            return node("add", a.dtype, (a, b))
    return node("add", a.dtype, (part, const(constant, a.dtype))) if constant else part


def sub(left: Operand, right: Operand) -> Expr:
    a, b = _pair(left, right)
    if b.op == "const" and (b.attr == 0 or a.dtype.kind == "i") and not a.dtype.is_float:
        return add(a, -b.attr)
    if a.op == "const" and b.op == "const" and a.dtype.is_integer:
        return const(a.attr - b.attr, a.dtype)
    if a is b and a.dtype.is_integer:
        return const(0, a.dtype)
    return node("sub", a.dtype, (a, b))


def mul(left: Operand, right: Operand) -> Expr:
    a, b = _pair(left, right)
    if a.op == "const" or b.op == "coordinates":
        a, b = b, a
    if a.op == "coordinates":
        return coordinates(*(mul(each, b) for each in a.args))
    if b.op == "const":
        if b.attr == 1:
            return a
        if a.dtype.is_integer:
            part, constant = split_constant(a)
            if part is None or b.attr == 0:
                return const(constant * b.attr, a.dtype)
            if constant and (_fits("mul", part, b) or not _fits("mul", a, b)):
                return add(mul(part, b), constant * b.attr)
    return node("mul", a.dtype, (a, b))


def _truncated_quotient(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_CONSTANT_FOLDS: dict[Op, Callable[[Any, Any], Any]] = {
    "quot": _truncated_quotient,
    "rem": lambda a, b: a - b * _truncated_quotient(a, b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


def _integer(op: Op, left: Operand, right: Operand) -> Expr:
    a, b = _pair(left, right)
    if op in ("and", "or", "xor") and a.op == "const":
        a, b = b, a
    if b.op == "const":
        if a.op == "const":
            return const(_CONSTANT_FOLDS[op](a.attr, b.attr), a.dtype)
        if b.attr == 0 and op in ("or", "xor", "shl", "shr"):
            return a
        if b.attr == 0 and op == "and":
            return b
        if b.attr == 1 and op in ("quot", "rem"):
            return a if op == "quot" else const(0, a.dtype)
        if b is TRUE and op != "xor":
            return a if op == "and" else b
    if a is b and op in ("and", "or"):
        return a
    return node(op, a.dtype, (a, b))


quot = functools.partial(_integer, "quot")
rem = functools.partial(_integer, "rem")
bit_and = functools.partial(_integer, "and")
bit_or = functools.partial(_integer, "or")
bit_xor = functools.partial(_integer, "xor")
shl = functools.partial(_integer, "shl")
shr = functools.partial(_integer, "shr")


def floor_divmod(dividend: Operand, divisor: Operand) -> tuple[Expr, Expr]:
    """Integer `//` and `%` as Python has them. The divisor is not 0."""
    a, b = _pair(dividend, divisor)
    if b.op == "const" and b.attr > 0 and b.attr.bit_count() == 1:
        return shr(a, b.attr.bit_length() - 1), bit_and(a, b.attr - 1)
    quotient, remainder = quot(a, b), rem(a, b)
    if a.bounds[0] >= 0 and b.bounds[0] >= 0:
        return quotient, remainder
    rounded_up = select(lt(b, 0), lt(0, remainder), lt(remainder, 0))
    modulo = select(rounded_up, add(remainder, b), remainder)
    if b.op == "const" and b.attr > 0:
        modulo = clamp(modulo, 0, b.attr - 1)  # changes nothing but the known range
    return sub(quotient, cast(rounded_up, a.dtype)), modulo


def _extreme(op: Op, left: Operand, right: Operand) -> Expr:
    a, b = _pair(left, right)
    if a is b:
        return a
    if a.dtype is BOOL:
        return _integer("and" if op == "min" else "or", a, b)
    if not a.dtype.is_float:
        if a.bounds[1] <= b.bounds[0]:
            return a if op == "min" else b
        if b.bounds[1] <= a.bounds[0]:
            return b if op == "min" else a
    return node(op, a.dtype, (a, b))


minimum = functools.partial(_extreme, "min")
maximum = functools.partial(_extreme, "max")


def clamp(value: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(value, low), high)


def _compare(op: Op, left: Operand, right: Operand) -> Expr:
    a, b = _pair(left, right)
    if not a.dtype.is_float:
        least, most = a.bounds[0] - b.bounds[1], a.bounds[1] - b.bounds[0]
        holds = getattr(operator, op)
        outcomes = {holds(least, 0), holds(most, 0), holds(min(max(0, least), most), 0)}
        if len(outcomes) == 1:
            return const(outcomes.pop(), BOOL)
    return node(op, BOOL, (a, b))


lt = functools.partial(_compare, "lt")
le = functools.partial(_compare, "le")
eq = functools.partial(_compare, "eq")
ne = functools.partial(_compare, "ne")


def invert(value: Expr) -> Expr:
    if value.op == "const":
        return const(not value.attr if value.dtype is BOOL else ~value.attr, value.dtype)
    return value.args[0] if value.op == "not" else node("not", value.dtype, (value,))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(bit_and, conditions, TRUE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(bit_or, conditions, FALSE)


def within(value: Expr, start: Operand, stop: Operand) -> Expr:
    return bit_and(le(start, value), lt(value, stop))


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    a, b = _pair(if_true, if_false)
    if condition.op == "const":
        return a if condition.attr else b
    if condition.op == "not":
        return select(condition.args[0], b, a)
    if a.op == "select" and a.args[0] is condition:
        a = a.args[1]
    if b.op == "select" and b.args[0] is condition:
        b = b.args[2]
    if a is b:
        return a
    if a.dtype is BOOL and a.op == "const":
        return bit_or(condition, b) if a.attr else bit_and(invert(condition), b)
    if b.dtype is BOOL and b.op == "const":
        return bit_or(invert(condition), a) if b.attr else bit_and(condition, a)
    return node("select", a.dtype, (condition, a, b))


def cast(value: Expr, dtype: DType) -> Expr:
    """`value` in another type. Integers wrap; a float needs `convert` to become an integer."""
    if value.dtype is dtype:
        return value
    if dtype is BOOL:
        return ne(value, 0)
    assert dtype.is_float or not value.dtype.is_float
    if value.op == "const":
        return const(value.attr, dtype)
    if value.op == "cast":
        inner = value.args[0]
        if value.dtype.is_integer and not inner.dtype.is_float and value.dtype.holds(inner.bounds):
            return cast(inner, dtype)
        if inner.dtype is dtype and dtype.is_float and value.dtype.size > dtype.size:
            return inner
    return node("cast", dtype, (value,))


def convert(value: Expr, dtype: DType) -> Expr:
    """What `value` becomes when stored as `dtype`, in that type's arithmetic type.

    Storing to an integer type rounds to nearest even and saturates, and NaN gives 0.
    """
    if not dtype.is_integer:
        return cast(cast(value, dtype), dtype.arithmetic)
    if value.dtype.is_float:
        return cast(node("saturate", dtype, (value,)), dtype.arithmetic)
    part, constant = split_constant(value)
    is_widened = value.dtype is I64 and dtype.size == 4 and 0 < abs(constant) < 1 << 31
    if is_widened and part and part.op == "cast" and part.args[0].dtype is dtype:
        # Clamping before the constant is added saturates without the wider type.
        low, high = dtype.limits
        clamped = clamp(part.args[0], low - min(constant, 0), high - max(constant, 0))
        return add(clamped, constant) if constant > 0 else sub(clamped, -constant)
    if value.dtype is not BOOL:
        (low, high), (value_low, value_high) = dtype.limits, value.dtype.limits
        value = clamp(value, max(low, value_low), min(high, value_high))
    return cast(value, dtype.arithmetic)


def bitcast(value: Expr, dtype: DType) -> Expr:
    if value.op == "bitcast":
        value = value.args[0]
    return value if value.dtype is dtype else node("bitcast", dtype, (value,))


def _unary(op: Op, value: Expr) -> Expr:
    if value.op == "const":
        return const(-value.attr if op == "neg" else abs(value.attr), value.dtype)
    if op == "abs" and not value.dtype.is_float and value.bounds[0] >= 0:
        return value
    return node(op, value.dtype, (value,))


neg = functools.partial(_unary, "neg")
absolute = functools.partial(_unary, "abs")


def call(op: Op, *operands: Operand) -> Expr:
    """An operation whose operands and result share one type, such as `fma` or `sqrt`."""
    dtype = next((each.dtype for each in operands if isinstance(each, Expr)), F32)
    return node(op, dtype, tuple(as_expr(each, dtype) for each in operands))


def spread(value: Expr, lanes: int) -> Expr:
    """Broadcasts a scalar to a vector of `lanes`. A vector is returned unchanged."""
    return node("splat", value.dtype, (value,), lanes=lanes) if value.lanes < lanes else value


def isnan(value: Expr) -> Expr:
    return node("isnan", BOOL, (value,)) if value.dtype.is_float else FALSE


_SIMPLIFYING: dict[Op, Callable[..., Expr]] = {
    "add": add, "sub": sub, "mul": mul, "quot": quot, "rem": rem, "neg": neg, "abs": absolute,
    "and": bit_and, "or": bit_or, "xor": bit_xor, "not": invert, "shl": shl, "shr": shr,
    "min": minimum, "max": maximum, "lt": lt, "le": le, "eq": eq, "ne": ne, "select": select,
}  # fmt: skip
_SETS_OWN_LANES = frozenset("load lane swizzle vector shuffle splat any loop result".split())


def operation(op: Op, *operands: Operand) -> Expr:
    """The operation named `op`, simplified."""
    constructor = _SIMPLIFYING.get(op)
    return constructor(*operands) if constructor else call(op, *operands)


def rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """`expr` with other operands of the same types, simplified again."""
    if args == expr.args:
        return expr
    if expr.op in _SIMPLIFYING:
        return _SIMPLIFYING[expr.op](*args)
    if expr.op == "cast":
        return cast(args[0], expr.dtype)
    return with_args(expr, args)


def with_args(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """`expr` with other operands, and no simplification."""
    lanes = expr.lanes if expr.op in _SETS_OWN_LANES else 0
    return node(expr.op, expr.dtype, args, expr.attr, lanes)
