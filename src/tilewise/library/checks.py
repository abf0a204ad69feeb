"""Checking the numbers that the library's classes are given."""

import math
import numbers
import sys
from typing import Any

from tilewise import api as tw


def checked_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, whole: bool = False
) -> Any:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real)
    if not is_number:
        raise tw.ArgumentTypeError(f"{name} must be a{' whole' * whole} number, not {value!r}")
    number = value if isinstance(value, int) else float(value)  # an int may be too long for one
    if not (low <= number <= high and abs(number) <= sys.float_info.max):
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise tw.ArgumentError(f"{name} must be finite and {span}, not {value!r}")
    return int(value) if whole else float(value)
