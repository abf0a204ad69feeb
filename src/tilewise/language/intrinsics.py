"""The `tw.` functions of the language. On plain numbers and arrays they are NumPy's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.dtypes import BOOL, as_dtype
from tilewise.errors import ArgumentError
from tilewise.language import arithmetic
from tilewise.language.context import current, working_float
from tilewise.language.twins import twin_of
from tilewise.language.values import Value, elementwise, stating, unified


def _from_numpy(function: Any) -> Callable[..., Any]:
    twin = twin_of(function)
    assert twin is not None
    twin.__name__ = twin.__qualname__ = function.__name__
    twin.__doc__ = f"`numpy.{function.__name__}`, for pixels, channel vectors and whole images."
    return twin


abs, sign, sqrt, hypot = map(_from_numpy, (np.abs, np.sign, np.sqrt, np.hypot))
exp, exp2, log, log2, log10 = map(_from_numpy, (np.exp, np.exp2, np.log, np.log2, np.log10))
sin, cos, tan, tanh = map(_from_numpy, (np.sin, np.cos, np.tan, np.tanh))
asin, acos, atan, atan2 = map(_from_numpy, (np.arcsin, np.arccos, np.arctan, np.arctan2))
floor, ceil, trunc, rint = map(_from_numpy, (np.floor, np.ceil, np.trunc, np.rint))
isnan, isinf, isfinite = map(_from_numpy, (np.isnan, np.isinf, np.isfinite))
minimum, maximum, power = map(_from_numpy, (np.minimum, np.maximum, np.power))
where, clip, dot = map(_from_numpy, (np.where, np.clip, np.dot))


def lerp(start: Any, end: Any, fraction: Any) -> Any:
    """`start` at 0, `end` at 1, and the straight line through them."""
    return start + (end - start) * fraction


def cast(value: Any, dtype: Any) -> Any:
    """What storing `value` as `dtype` gives: rounded to nearest even and saturated."""
    target = as_dtype(dtype)
    if target is BOOL is getattr(value, "stated", None) and unified(value)[0].expr.dtype.is_float:
        return value > 0.5  # an average of bools is rounded, like one of integers
    return stating(elementwise(lambda number: arithmetic.convert(number, target), value), target)


def stored_as(value: Any, dtype: Any) -> Any:
    """`value`, to be stored as `dtype` if it is the result and left unrounded if it is not."""
    return stating(value, as_dtype(dtype))


def finite(name: str, number: Any) -> Any:
    """`number`. A call that passes NaN or infinity for it is refused; others do not recompile."""
    if isinstance(number, Value) and number.expr.op == "uniform":
        current().finite.add(number.expr.attr)
    elif isinstance(number, float | np.floating):
        require_finite(name, number)
    return number


def require_finite(name: str, number: Any) -> None:
    if not math.isfinite(number):
        raise ArgumentError(f"{name} must be finite, not {number}")


def border() -> tuple[str, float]:
    """The `mode` and `cval` in force in the function being compiled."""
    return current().border.mode, current().border.cval


def float_type() -> np.dtype[Any]:
    """The working float type of the function being compiled."""
    return working_float().numpy
