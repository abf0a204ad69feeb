"""Float64 products and quotients, rounded in integers, so that devices without float64 agree.

Which bin or which rank NumPy chooses can turn on the last bit of one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tilewise import api as tw

_DIGITS, _LOW_DIGITS, _WORD = 53, 26, 62
_VANISHING = 2000


class Double(NamedTuple):
    """The number `mantissa / 2**shift`, which is not negative. Both are int64."""

    mantissa: Any
    shift: Any

    def whole(self) -> Any:
        return self.mantissa >> self.shift

    def fraction(self) -> "Double":
        return Double(self.mantissa & (power_of_two(self.shift) - 1), self.shift)

    def as_float(self) -> Any:
        """In the working float. It is 0 if the shift is beyond that type's exponents."""
        kind = np.finfo(tw.float_type())
        exponent = tw.maximum(kind.maxexp - 1 - self.shift, 0)
        scale = (exponent << kind.nmant).astype(f"i{kind.bits // 8}").view(kind.dtype)
        return self.mantissa.astype(kind.dtype) * scale


def power_of_two(exponent: Any) -> Any:
    """With the exponent clamped to what an int64 holds."""
    return np.int64(exponent * 0 + 1) << tw.clip(exponent, 0, _WORD)


def bit_length(value: Any) -> Any:
    for distance in (1, 2, 4, 8, 16, 32):
        value = value | value >> distance
    return np.bitwise_count(value).astype(np.int64)


def parts_of(number: float) -> np.ndarray[Any, Any]:
    """On the host, the fields of a number below 2**52. Neither is 0, which would be compiled in."""
    fraction, exponent = math.frexp(number) if number else (0.5, -_VANISHING)
    return np.array([math.ldexp(fraction, _DIGITS), _DIGITS - exponent], np.int64)


def _rounded(digits: Any, is_inexact: Any, shift: Any) -> Double:
    """To nearest even. `digits` are more than a float64's, unless they are exact."""
    excess = tw.maximum(bit_length(digits) - _DIGITS, 0)
    kept, unit = digits >> excess, power_of_two(excess)
    rest = 2 * (digits & (unit - 1)) + (is_inexact | (kept & 1 == 1))
    return Double(kept + (rest > unit), shift - excess)


def product(factor: Double, count: Any) -> Double:
    """`factor * count`, for a count below 2**35 and a product below 2**52."""
    count, mask = np.int64(count), (1 << _LOW_DIGITS) - 1
    low = (factor.mantissa & mask) * count
    high = (factor.mantissa >> _LOW_DIGITS) * count + (low >> _LOW_DIGITS)
    dropped = tw.maximum(bit_length(high) + _LOW_DIGITS - _WORD, 0)
    digits = high << (_LOW_DIGITS - dropped) | (low & mask) >> dropped
    return _rounded(digits, low & (power_of_two(dropped) - 1) != 0, factor.shift - dropped)


def quotient(dividend: Any, divisor: Any) -> Double:
    """`dividend / divisor`, for positive integers below 2**33 and 2**31."""
    dividend, divisor = np.int64(dividend), np.int64(divisor)
    first, second = _WORD - bit_length(dividend), bit_length(divisor) - 1
    high, rest = divmod(dividend << first, divisor)
    low, rest = divmod(rest << second, divisor)
    return _rounded(high << second | low, rest != 0, first + second)


def ceiling_of_sum(integer: Any, term: Double) -> Any:
    """`ceil(integer + term)`, where rounding the sum may lose a small fraction."""
    whole = integer + term.whole()
    half_unit = term.shift + bit_length(tw.maximum(whole, -1 - whole)) - _DIGITS - 1
    lost = tw.where((whole == 0) | (half_unit < 0), 0, power_of_two(half_unit))
    return whole + (term.fraction().mantissa > lost)


def plus(value: Any, product: Any) -> Any:
    """A sum in which `product` is rounded first, as in NumPy: `+` would fuse the two."""
    return value - np.negative(product)
