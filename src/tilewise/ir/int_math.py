"""Rounding sizes and counts, which may be symbolic unless a power of two is asked for."""


def ceiling(count: int, each: int) -> int:
    """How many parts of size `each` it takes to hold `count`."""
    return (count + each - 1) // each


def round_up(value: int, multiple: int) -> int:
    return ceiling(value, multiple) * multiple


def power_below(most: int) -> int:
    """The largest power of two up to `most`, or 1."""
    return 1 << max(int(most), 1).bit_length() - 1


def power_above(least: int) -> int:
    """The smallest power of two from `least` on."""
    return 1 << max(int(least) - 1, 0).bit_length()
