"""Interval arithmetic on unbounded integers: the range that an operation's result can have."""

from collections.abc import Sequence

from tilewise.dtypes import Interval

_WIDEST_SHIFT = 128


def hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def magnitude(interval: Interval) -> int:
    return max(-interval[0], interval[1])


def absolute(interval: Interval) -> Interval:
    return max(interval[0], -interval[1], 0), magnitude(interval)


def square(interval: Interval) -> Interval:
    low, high = absolute(interval)
    return low * low, high * high


def of(op: str, operands: Sequence[Interval]) -> Interval | None:
    """The range of `op`'s result, or None where nothing is known."""
    if len(operands) == 2:
        return _binary(op, operands[0], operands[1])
    low, high = operands[0]
    match op:
        case "cast" | "splat" | "lane":
            return low, high
        case "neg":
            return -high, -low
        case "abs":
            return absolute((low, high))
        case "popcount":
            return 0, high.bit_length() if low >= 0 else 64
        case "select":
            return hull(operands[1], operands[2])
        case "vector" | "shuffle":
            return hull(*operands)
    return None


def _binary(op: str, left: Interval, right: Interval) -> Interval | None:
    (a, b), (c, d) = left, right
    match op:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            corners = a * c, a * d, b * c, b * d
            return min(corners), max(corners)
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "quot" if a >= 0 and c > 0:
            return a // d, b // c
        case "quot":
            return (0, b) if a >= 0 and c >= 0 else (-magnitude(left), magnitude(left))
        case "rem":
            most = max(magnitude(right) - 1, 0)
            return min(max(a, -most), 0), max(min(b, most), 0)
        case "shl":
            factors = 1 << min(max(c, 0), _WIDEST_SHIFT), 1 << min(max(d, 0), _WIDEST_SHIFT)
            return _binary("mul", left, factors)
        case "shr":
            least, most = max(c, 0), max(d, 0)
            return min(a >> least, a >> most), max(b >> least, b >> most)
        case "and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in (left, right) if low >= 0)
        case "and" | "or" | "xor":
            span = 1 << max(b, d, ~a, ~c, 0).bit_length()
            return -span if a < 0 or c < 0 else 0, span - 1
    return None
