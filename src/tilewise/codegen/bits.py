"""Operations built from a value's bits, for languages that lack them or leave them vague."""

import math

from tilewise.codegen.terms import Procedure, Term, apply, declare, where
from tilewise.dtypes import F16, F32, I32, U32
from tilewise.ir import build
from tilewise.ir.kernel import Assign, For, Statement


def _magnitude(x: Term) -> Term:
    return x.reinterpreted(x.dtype.unsigned) & (1 << x.dtype.bits - 1) - 1


def _infinity(x: Term) -> int:
    return int(((1 << x.info.nexp) - 1) << x.info.nmant)


def is_nan(x: Term) -> Term:
    """By its bits: a shader compiler may assume that no float is NaN."""
    return _magnitude(x) > _infinity(x)


def fmod(x: Term, y: Term) -> Term:
    """Exact, unlike the language's own: long division. A subnormal divisor counts as 0."""
    body: list[Statement] = []
    places, infinity = int(x.info.nmant), _infinity(x)
    fraction = (1 << places) - 1
    dividend = declare(body, "dividend", _magnitude(x))
    divisor = declare(body, "divisor", _magnitude(y))
    is_undefined = (dividend >= infinity) | (divisor > infinity) | (divisor <= fraction)
    undefined = declare(body, "undefined", is_undefined)
    gap = (dividend >> places).to(I32) - (divisor >> places).to(I32)
    digits = declare(body, "digits", where(undefined, 0, gap + 1))
    rest = declare(body, "rest", abs(x), mutable=True)
    aligned = ((dividend & infinity) | (divisor & fraction)).reinterpreted(x.dtype)
    part = declare(body, "part", aligned, mutable=True)
    step: list[Statement] = [
        Assign(rest.expr, where(part <= rest, rest - part, rest).expr),
        Assign(part.expr, (part * 0.5).expr),
    ]
    body.append(
        For(build.variable("digit", I32), build.const(0), digits.expr, build.const(1), step)
    )
    return Procedure(body, where(undefined, math.nan, where(x < 0, -rest, rest)))


def to_half(x: Term) -> Procedure:
    """Rounds to nearest even and overflows to infinity, which the languages' own do not promise."""
    body: list[Statement] = []
    size = declare(body, "size", _magnitude(x))
    rounded = (size + ((size >> 13) & 1) - (0x38000000 - 0xFFF)) >> 13
    normal = declare(body, "normal", apply("min", rounded, 0x7C00))
    subnormal = declare(body, "subnormal", apply("rint", abs(x) * 2.0**24).to(U32))
    finite = declare(body, "finite", where(size < 0x38800000, subnormal, normal))
    sign = declare(body, "sign_bit", (x.reinterpreted(U32) >> 16) & 0x8000)
    bits = where(size > _infinity(x), 0x7E00, finite)
    return Procedure(body, (bits | sign).reinterpreted(F16))


def popcount(x: Term) -> Term:
    """Adds neighbouring bits, then pairs, then nibbles; the product sums the four bytes."""
    word = x.to(U32) if x.dtype is I32 else x
    pairs = word - ((word >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    count = (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
    return count.to(I32) if x.dtype is I32 else count


def signed_quotient(x: Term, y: Term) -> Term:
    """Rounds towards zero, by dividing magnitudes."""
    unsigned = x.dtype.unsigned
    size = apply("quot", abs(x).to(unsigned), abs(y).to(unsigned)).to(x.dtype)
    return where((x ^ y) < 0, -size, size)


def power_of_two(exponent: Term) -> Term:
    return ((exponent + 127) << 23).reinterpreted(F32)
