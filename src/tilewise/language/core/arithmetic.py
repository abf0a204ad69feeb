"""The type rules: what each arithmetic operator means on one number.

An integer is exact, and takes the 32 or 64 bits that its range needs, unless it comes from a 64-bit
array or from `astype`: those wrap as in NumPy. An exact one that outgrows 64 bits carries on as a
float, with its low bits kept beside it for bitwise operations.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tilewise.dtypes import BOOL, F32, F64, I32, I64, U32, U64, DType, Interval, promoted
from tilewise.errors import LanguageError
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, Op, node
from tilewise.ir.passes.expansions import low_word
from tilewise.language.core.context import current, widest_float, working_float


class Scalar(NamedTuple):
    expr: Expr
    wraps: bool = False
    low_bits: Expr | None = None
    overflowed: Expr | None = None
    """Whether the integer has passed 64 bits, where each step is checked for that."""
    rounded: "Scalar | None" = None
    """For a float computed from integer stages, its value had those stages been stored."""
    nominal: DType | None = None
    """The integer type that NumPy would give. None for a Python integer, which is weakly typed."""


Number = Scalar | bool | int | float
_LONGEST_PRODUCT = 64
_MOST_IN_FLOAT32 = 1 << 20
_SAFELY_BELOW_INT64 = 2.0**63 * (1 - 2.0**-20)


def stored(expr: Expr, dtype: DType) -> Scalar:
    """An element of an array of `dtype`."""
    if not expr.dtype.is_integer:
        return Scalar(expr)
    return Scalar(expr, wraps=dtype.size == 8, nominal=dtype)


def as_scalar(number: Number) -> Scalar:
    if isinstance(number, Scalar):
        return number
    if isinstance(number, bool):
        return Scalar(build.const(number, BOOL))
    if isinstance(number, float):
        return Scalar(build.const(number, working_float()))
    for dtype in (I32, I64, U64):
        if dtype.holds((number, number)):
            return Scalar(build.const(number, dtype), wraps=dtype is U64)
    return Scalar(build.const(number, widest_float()), low_bits=build.const(number, I64))


def is_float(number: Number) -> bool:
    return number.expr.dtype.is_float if isinstance(number, Scalar) else isinstance(number, float)


def is_fractional(number: Number) -> bool:
    """Whether `number` is a true float, and not an integer that outgrew 64 bits."""
    return is_float(number) and not (isinstance(number, Scalar) and number.low_bits)


def as_floats(*numbers: Number) -> list[Expr]:
    wide = any(isinstance(each, Scalar) and each.expr.dtype is F64 for each in numbers)
    dtype = F64 if wide else working_float()
    return [
        build.cast(each.expr, dtype) if isinstance(each, Scalar) else build.const(each, dtype)
        for each in numbers
    ]


def to_float(number: Number) -> Scalar:
    return Scalar(as_floats(number)[0])


def fits_float(expr: Expr) -> bool:
    """Whether the working float holds `expr` with bits to spare for a fraction."""
    is_small = bounds.magnitude(expr.bounds) <= _MOST_IN_FLOAT32
    return is_small or expr.dtype.is_float or working_float() is F64


def exact_type(*intervals: Interval) -> DType | None:
    return type_for((), *intervals)


def type_for(operands: tuple[Expr, ...], *results: Interval) -> DType | None:
    """The integer type that holds operands and results: unsigned only if an operand is."""
    whole = bounds.hull(*results, *(each.bounds for each in operands))
    is_unsigned = any(each.dtype.kind == "u" for each in operands)
    choices = (U32, I32, I64, U64) if is_unsigned else (I32, I64)
    return next((each for each in choices if each.holds(whole)), None)


def exact(expr: Expr) -> Scalar:
    if expr.dtype is U32:
        return Scalar(expr)
    return Scalar(build.cast(expr, type_for((expr,)) or expr.dtype))


def as_stored(number: Number) -> Number:
    """`number` without the fractions that its stages kept."""
    return (number.rounded or number) if isinstance(number, Scalar) else number


def as_index(number: Number) -> Scalar:
    """`number` where only an integer will do. A true float stays one, for the caller to refuse."""
    scalar = as_scalar(as_stored(number))
    return convert(scalar, I64) if scalar.low_bits else scalar


def unwrapped(number: Number) -> Number:
    """`number` in a type whose sums and differences do not wrap."""
    if not (isinstance(number, Scalar) and number.wraps):
        return number
    return to_float(number) if number.expr.dtype.size == 8 else Scalar(number.expr)


def _wrapping_type(*operands: Scalar) -> DType | None:
    """NumPy's result type, if an operand wraps. Exact operands that fit are weakly typed."""
    wide = [each.expr.dtype for each in operands if each.wraps]
    if not wide:
        return None
    others = [each.expr.dtype for each in operands if not wide[0].holds(each.expr.bounds)]
    return promoted(*wide, *others)


def _common(left: Number, right: Number) -> tuple[Expr, Expr, bool]:
    """Both operands in one type that holds them, and whether that type wraps."""
    if is_float(left) or is_float(right):
        x, y = as_floats(left, right)
        return x, y, False
    a, b = as_scalar(left), as_scalar(right)
    wrapping = _wrapping_type(a, b)
    dtype = a.expr.dtype
    if a.low_bits or b.low_bits:
        dtype = widest_float()
    elif wrapping or b.expr.dtype is not dtype:
        dtype = wrapping or type_for((a.expr, b.expr)) or widest_float()
    wraps = wrapping is not None and dtype.is_integer
    return build.cast(a.expr, dtype), build.cast(b.expr, dtype), wraps


def _weakly_typed(number: Number, other: Number) -> Number:
    """An integer argument in `other`'s wrapping unsigned type, as NumPy takes a Python int."""
    if not isinstance(number, Scalar) or number.expr.op != "uniform" or is_float(number):
        return number
    if not (isinstance(other, Scalar) and other.wraps and other.expr.dtype.kind == "u"):
        return number
    return Scalar(build.cast(number.expr, other.expr.dtype), wraps=True)


def _typed(expr: Expr, wraps: bool) -> Scalar:
    return exact(expr) if expr.dtype.is_integer and not wraps else Scalar(expr, wraps)


def _wrapped(op: Op, a: Expr, b: Expr) -> Expr:
    """`op` modulo the type's range; unsigned, since signed overflow is undefined in C."""
    interval = bounds.of(op, (a.bounds, b.bounds))
    if interval is not None and a.dtype.holds(interval):
        return build.operation(op, a, b)
    unsigned = a.dtype.unsigned
    result = build.operation(op, build.cast(a, unsigned), build.cast(b, unsigned))
    return build.cast(result, a.dtype)


def _low_bits(number: Number) -> Expr | None:
    scalar = as_scalar(number)
    return scalar.low_bits if scalar.expr.dtype.is_float else build.cast(scalar.expr, I64)


def _contracted(op: Op, a: Expr, b: Expr) -> Expr:
    """Contracts multiply-adds. No back end does, so every device and schedule rounds alike."""
    if op == "add" and b.op == "mul":
        return build.call("fma", *b.args, a)
    if op == "add" and a.op == "mul":
        return build.call("fma", *a.args, b)
    # A difference of two products stays as written: it is then 0 where they are equal.
    if op == "sub" and b.op == "mul" and a.op != "mul":
        return build.call("fma", build.neg(b.args[0]), b.args[1], a)
    return build.operation(op, a, b)


def _ring(op: Op, left: Number, right: Number) -> Scalar:
    """`+`, `-` or `*`."""
    if op == "add" and not isinstance(left, Scalar) and left == 0 and is_float(right):
        return as_scalar(right)
    a, b, wraps = _common(_weakly_typed(left, right), _weakly_typed(right, left))
    if wraps:
        return Scalar(_wrapped(op, a, b), wraps=True)
    if not a.dtype.is_float:
        squared = op == "mul" and a is b
        interval = bounds.square(a.bounds) if squared else bounds.of(op, (a.bounds, b.bounds))
        assert interval is not None
        dtype = type_for((as_scalar(left).expr, as_scalar(right).expr), interval)
        if dtype is None and squared and U64.holds(interval):  # as of two 32-bit pixels' difference
            size = build.cast(build.absolute(a), U64)
            return Scalar(build.mul(size, size))
        if dtype is not None:
            return exact(build.operation(op, build.cast(a, dtype), build.cast(b, dtype)))
        a, b = build.cast(a, widest_float()), build.cast(b, widest_float())
    result = _contracted(op, a, b)
    if (x := _low_bits(left)) and (y := _low_bits(right)):
        return Scalar(result, low_bits=_wrapped(op, x, y))
    return Scalar(result)


add = functools.partial(_ring, "add")
subtract = functools.partial(_ring, "sub")
multiply = functools.partial(_ring, "mul")


def negative(number: Number) -> Scalar:
    scalar = as_scalar(number)
    if is_fractional(scalar):
        return Scalar(build.neg(scalar.expr))
    return subtract(0, scalar)


def absolute(number: Number) -> Scalar:
    scalar = as_scalar(number)
    expr = scalar.expr
    if scalar.low_bits or (expr.dtype.kind == "i" and expr.bounds[0] == expr.dtype.limits[0]):
        return where(less(scalar, 0), negative(scalar), scalar)
    return Scalar(build.absolute(expr), scalar.wraps)


def divide(left: Number, right: Number) -> Scalar:
    a, b = as_floats(left, right)
    if b.op == "const" and abs(math.frexp(b.attr)[0]) == 0.5 and 1e-30 < abs(b.attr) < 1e30:
        return Scalar(build.mul(a, 1 / b.attr))
    return Scalar(build.call("div", a, b))


def is_power_of_two(number: Number) -> bool:
    return type(number) is int and number > 0 and number.bit_count() == 1


def floor_divide_and_remainder(left: Number, right: Number) -> tuple[Scalar, Scalar]:
    left, right = as_stored(left), as_stored(right)
    a, b, wraps = _common(left, right)
    if a.dtype.is_float:
        truncated = build.call("fmod", a, b)
        signs_differ = build.ne(build.lt(truncated, 0), build.lt(b, 0))
        adjust = build.bit_and(build.ne(truncated, 0), signs_differ)
        whole = build.call("rint", build.call("div", build.sub(a, truncated), b))
        quotient = build.select(adjust, build.sub(whole, 1), whole)
        quotient = build.select(build.eq(b, 0), build.call("div", a, b), quotient)
        remainder = Scalar(build.select(adjust, build.add(truncated, b), truncated))
        if isinstance(right, int) and is_power_of_two(right) and _low_bits(left):
            remainder = bitwise_and(left, right - 1)
        return Scalar(quotient), remainder
    if a.dtype is BOOL:
        a, b = build.cast(a, I32), build.cast(b, I32)
    # In C both of these are undefined, even if the result goes unused, so they divide by 1.
    by_zero, overflows = build.eq(b, 0), build.FALSE
    if a.dtype.kind == "i":
        overflows = build.bit_and(build.eq(a, a.dtype.limits[0]), build.eq(b, -1))
    floored, modulo = build.floor_divmod(a, build.select(build.bit_or(by_zero, overflows), 1, b))
    floored = build.select(by_zero, 0, floored)
    if wraps:
        return Scalar(floored, wraps=True), Scalar(modulo, wraps=True)
    if overflows is not build.FALSE and a.dtype is I32:
        floored = build.select(overflows, -I32.limits[0], build.cast(floored, I64))
    if b.bounds[0] < 0:  # changes nothing but the known range
        modulo = build.clamp(modulo, b.bounds[0] + 1, max(b.bounds[1] - 1, 0))
    return exact(floored), exact(modulo)


def floor_divide(left: Number, right: Number) -> Scalar:
    return floor_divide_and_remainder(left, right)[0]


def remainder(left: Number, right: Number) -> Scalar:
    if as_scalar(left).low_bits and not is_float(right) and not is_power_of_two(right):
        raise LanguageError(
            "this integer can outgrow 64 bits, and so has no exact remainder; take the remainder "
            "or a mask at each step, as in (h * k) & 0xFFFFFFFF"
        )
    return floor_divide_and_remainder(left, right)[1]


def nearest_quotient(dividend: Number, divisor: Number) -> Scalar:
    """An integer divided by a positive integer, rounded to nearest with ties to even."""
    below, rest = floor_divide_and_remainder(dividend, divisor)
    return add(below, less(divisor, add(add(rest, rest), bitwise_and(below, 1))))


def nearest_multiple(number: Number, step: Number) -> Scalar:
    """The multiple of `step` nearest to an integer. A tie goes to the even multiple."""
    return multiply(nearest_quotient(number, step), step)


def _terms_of_quotient(expr: Expr) -> tuple[Scalar, int] | None:
    """The dividend and divisor, if `expr` divides a wide integer by a count, as a mean does."""
    if expr.op not in ("div", "mul") or expr.args[0].op != "cast" or expr.args[1].op != "const":
        return None
    (dividend,), factor = expr.args[0].args, expr.args[1].attr
    divisor = factor if expr.op == "div" else 1 / (factor or math.inf)
    is_count = 1 <= divisor < 1 << 24 and divisor.is_integer()
    if not is_count or fits_float(dividend) or not I64.holds(dividend.bounds):
        return None
    if bounds.magnitude(dividend.bounds) <= _MOST_IN_FLOAT32 * divisor:
        return None
    return Scalar(dividend), int(divisor)


def _integer_power(base: Number, exponent: Scalar) -> Scalar | None:
    """The exact power, if every result that the ranges allow is an integer of at most 64 bits."""
    (low, high), reach = exponent.expr.bounds, bounds.magnitude(as_scalar(base).expr.bounds)
    if is_float(base) or is_float(exponent) or low < 0 or (reach > 1 and high > 62):
        return None
    most = max(reach, 1) ** high
    if (dtype := exact_type((-most, most))) is None:
        return None
    result, factor = build.const(1, dtype), build.cast(as_scalar(base).expr, dtype)
    for bit in range(high.bit_length()):
        is_set = truth(bitwise_and(exponent, 1 << bit)).expr
        result = _wrapped("mul", result, build.select(is_set, factor, 1))
        factor = _wrapped("mul", factor, factor)
    return exact(build.clamp(result, -most, most))  # changes nothing but the known range


def power(base: Number, exponent: Number) -> Scalar:
    if isinstance(exponent, Scalar) and (whole := _integer_power(base, exponent)):
        return whole
    if isinstance(exponent, Scalar) or not abs(exponent) <= _LONGEST_PRODUCT:
        return maths("pow")(base, exponent)
    if exponent == 0.5:
        return maths("sqrt")(base)
    if exponent != int(exponent):
        return maths("pow")(base, exponent)
    if isinstance(exponent, float) or exponent < 0:
        base = to_float(base)
    result = as_scalar(1.0 if is_fractional(base) else 1)
    for bit in f"{abs(int(exponent)):b}":
        result = multiply(result, result)
        result = multiply(result, base) if bit == "1" else result
    return divide(1, result) if exponent < 0 else result


def _bits(number: Number) -> Scalar:
    scalar = as_scalar(as_stored(number))
    if scalar.low_bits:
        return Scalar(scalar.low_bits)
    if scalar.expr.dtype.is_float:
        raise LanguageError("bitwise operators need integers or bools; convert with int(value)")
    return scalar


def _bitwise(op: Op, left: Number, right: Number) -> Scalar:
    x, y = _bits(_weakly_typed(left, right)), _bits(_weakly_typed(right, left))
    if op == "and" and U64 in (x.expr.dtype, y.expr.dtype):  # whatever the other's sign, it fits
        x, y = (Scalar(build.cast(each.expr, U64), x.wraps or y.wraps) for each in (x, y))
    a, b, wraps = _common(x, y)
    if a.dtype.is_float:
        raise LanguageError("uint64 and a signed integer share no type; convert with np.uint64()")
    result = build.operation(op, a, b)
    if op == "and" and result.dtype.size == 8 and U32.holds(result.bounds):
        result = build.cast(build.bit_and(low_word(a), low_word(b)), result.dtype)
    return _typed(result, wraps)


bitwise_and = functools.partial(_bitwise, "and")
bitwise_or = functools.partial(_bitwise, "or")
bitwise_xor = functools.partial(_bitwise, "xor")


def invert(number: Number) -> Scalar:
    scalar = _bits(number)
    if scalar.wraps or scalar.expr.dtype is BOOL:
        return Scalar(build.invert(scalar.expr), scalar.wraps)
    if current().in_stencil or not (scalar.nominal and scalar.nominal.kind == "u"):
        return subtract(-1, as_stored(number))
    if not scalar.nominal.holds(scalar.expr.bounds):
        raise LanguageError(
            f"NumPy's ~ flips the bits of a {scalar.nominal}, and this value may need more; "
            f"write ~value.astype(np.{scalar.nominal}), or -1 - value"
        )
    return subtract(scalar.nominal.limits[1], scalar)


def _is_inverted(expr: Expr, dtype: DType) -> bool:
    """Whether `expr` lies outside an unsigned type only because Python's `~` is negative."""
    pending = [expr]
    for each in pending:
        inverts = each.op == "sub" and each.args[0].bounds == (-1, -1)
        if inverts or each.op in ("and", "or", "xor", "cast"):
            operands = each.args[inverts:]
            pending += [a for a in operands if not dtype.holds(a.bounds) and a not in pending]
        else:
            return False
    return True


def _shift_count(count: Number, dtype: DType) -> tuple[Expr, Expr]:
    """The count, clamped to what hardware defines, and whether it was already within that."""
    amount = _bits(count).expr
    amount = build.cast(amount, I32) if amount.dtype is BOOL else amount
    return build.cast(build.clamp(amount, 0, dtype.bits - 1), dtype), build.lt(amount, dtype.bits)


def left_shift(number: Number, count: Number) -> Scalar:
    number, scalar = as_stored(number), _bits(number)
    interval = bounds.of("shl", (scalar.expr.bounds, _bits(count).expr.bounds))
    assert interval is not None
    fitting = None if is_float(number) else type_for((scalar.expr,), interval)
    dtype = scalar.expr.dtype if scalar.wraps else fitting or I64
    amount, in_range = _shift_count(count, dtype)
    shifted = build.select(in_range, _wrapped("shl", build.cast(scalar.expr, dtype), amount), 0)
    if scalar.wraps or fitting:
        return _typed(shifted, scalar.wraps)
    value, exponent = (build.cast(as_scalar(each).expr, widest_float()) for each in (number, count))
    return Scalar(build.mul(value, build.call("exp2", exponent)), low_bits=shifted)


def right_shift(number: Number, count: Number) -> Scalar:
    number, scalar = as_stored(number), _bits(number)
    value = build.cast(scalar.expr, I32) if scalar.expr.dtype is BOOL else scalar.expr
    amount, in_range = _shift_count(count, value.dtype)
    shifted = build.shr(value, amount)
    if value.dtype.kind == "u":
        shifted = build.select(in_range, shifted, 0)
    if is_float(number):
        scale = build.call("exp2", build.neg(build.cast(as_scalar(count).expr, widest_float())))
        whole = build.call("floor", build.mul(as_scalar(number).expr, scale))
        return Scalar(whole, low_bits=shifted)
    return _typed(shifted, scalar.wraps)


def bit_count(number: Number) -> Scalar:
    magnitude = absolute(add(_bits(number), 0)).expr
    return Scalar(build.cast(node("popcount", magnitude.dtype, (magnitude,)), I32))


def _as_threshold(number: Number, other: Number, upwards: bool) -> Number:
    """A float constant as the equivalent integer bound, if `other` is too wide for a float."""
    is_wide = isinstance(other, Scalar) and not fits_float(other.expr)
    if not (is_wide and isinstance(number, float) and abs(number) < 2**62):
        return number
    return math.ceil(number) if upwards else math.floor(number)


def _compare(op: Op, left: Number, right: Number) -> Scalar:
    if op in ("eq", "ne"):
        left, right = as_stored(left), as_stored(right)
    if op in ("lt", "le") or all(n % 1 == 0 for n in (left, right) if isinstance(n, float)):
        left, right = _as_threshold(left, right, op == "le"), _as_threshold(right, left, op == "lt")
    a, b, _ = _common(left, right)
    if a.dtype is BOOL:
        a, b = build.cast(a, I32), build.cast(b, I32)
    if not a.dtype.is_float or is_float(left) or is_float(right):
        return Scalar(build.operation(op, a, b))
    # uint64 against a signed integer. Floats order them rightly if one is negative.
    x, y = as_scalar(left).expr, as_scalar(right).expr
    unsigned = build.operation(op, build.cast(x, U64), build.cast(y, U64))
    negative = build.bit_or(build.lt(x, 0), build.lt(y, 0))
    return Scalar(build.select(negative, build.operation(op, a, b), unsigned))


less = functools.partial(_compare, "lt")
less_equal = functools.partial(_compare, "le")
equal = functools.partial(_compare, "eq")
not_equal = functools.partial(_compare, "ne")


def _extreme(op: Op, left: Number, right: Number) -> Scalar:
    a, b, wraps = _common(left, right)
    return _typed(build.operation(op, a, b), wraps)


minimum = functools.partial(_extreme, "min")
maximum = functools.partial(_extreme, "max")


def truth(number: Number) -> Scalar:
    return Scalar(build.cast(as_scalar(as_stored(number)).expr, BOOL))


def where(condition: Number, if_true: Number, if_false: Number) -> Scalar:
    chosen = truth(condition).expr
    a, b, wraps = _common(if_true, if_false)
    result = build.select(chosen, a, b)
    if result.dtype.is_float and (x := _low_bits(if_true)) and (y := _low_bits(if_false)):
        return Scalar(result, low_bits=build.select(chosen, x, y))
    return _typed(result, wraps)


def maths(op: Op) -> Callable[..., Scalar]:
    return lambda *numbers: Scalar(build.call(op, *as_floats(*numbers)))


def rounding(op: Op) -> Callable[[Number], Scalar]:
    """`floor` and its kin, which leave integers alone."""

    def whole(number: Number) -> Scalar:
        scalar = as_scalar(as_stored(number))
        return maths(op)(number) if is_float(scalar) else scalar

    return whole


def convert(number: Number, dtype: DType) -> Scalar:
    """What storing as `dtype` gives: rounded to nearest even and saturated."""
    if isinstance(number, float):
        return stored(build.convert(build.const(number, F64), dtype), dtype)
    scalar = as_scalar(number)
    if dtype.is_integer and (terms := _terms_of_quotient(scalar.expr)):
        return convert(nearest_quotient(*terms), dtype)
    is_negative = dtype.kind == "u" and scalar.nominal is dtype and scalar.expr.bounds[0] < 0
    if is_negative and _is_inverted(scalar.expr, dtype):
        return stored(astype(scalar, dtype).expr, dtype)
    converted = build.convert(scalar.expr, dtype)
    if scalar.low_bits and dtype.is_integer:  # while it fits, they have the bits that a float lacks
        fits = build.lt(build.absolute(scalar.expr), _SAFELY_BELOW_INT64)
        fits = build.invert(scalar.overflowed) if scalar.overflowed else fits
        converted = build.select(fits, build.convert(scalar.low_bits, dtype), converted)
    return stored(converted, dtype)


def astype(number: Number, dtype: DType) -> Scalar:
    """NumPy's conversion: floats are truncated (and saturated), integers wrap."""
    if not dtype.is_integer:
        return convert(number, dtype)
    scalar = as_scalar(as_stored(number))
    if is_fractional(scalar):
        expr = convert(rounding("trunc")(scalar), dtype).expr
    else:
        expr = _bits(scalar).expr
        if not dtype.holds(expr.bounds) and dtype.size < expr.dtype.size == 8:
            expr = low_word(expr)
        if not dtype.holds(expr.bounds) and dtype.size < 4:
            low = dtype.limits[0]
            shifted = _wrapped("sub", build.cast(expr, I32), build.const(low))
            expr = build.add(build.bit_and(shifted, (1 << dtype.bits) - 1), low)
    return Scalar(build.cast(expr, dtype.arithmetic), wraps=dtype.size >= 4, nominal=dtype)


def view(number: Number, source: DType, target: DType) -> Scalar:
    """The bits that `number` has as a `source`, taken as a `target`."""
    if source.size != target.size or (source.size < 4 and (source.is_float or target.is_float)):
        raise LanguageError(
            f"{source} cannot be viewed as {target}: the sizes must be equal, and a float's "
            "32 or 64 bits; convert with .astype() first"
        )
    if source.is_float == target.is_float or source.size < 4:
        return astype(number, target)
    bits = build.bitcast(build.cast(as_scalar(as_stored(number)).expr, source), target)
    return astype(Scalar(bits), target)


def to_integer(op: Op) -> Callable[[Number], Scalar]:
    """`int`, `round`, `math.floor` and `math.ceil`."""

    def integer(number: Number) -> Scalar:
        scalar = as_scalar(as_stored(number))
        if not is_fractional(scalar):
            return add(scalar, 0)._replace(nominal=I64)
        return convert(maths(op)(scalar), I32 if scalar.expr.dtype is F32 else I64)

    return integer
