"""The `tw.` functions of the language. On plain numbers and arrays they are NumPy's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.dtypes import BOOL, as_dtype
from tilewise.errors import ArgumentError
from tilewise.ir.bounds import hull
from tilewise.language.core import arithmetic, metadata
from tilewise.language.core.arithmetic import Number, Scalar
from tilewise.language.core.axes import pixel_position
from tilewise.language.core.context import current, widest_float, working_float
from tilewise.language.core.domains import sample_number
from tilewise.language.core.tables import TableView
from tilewise.language.core.values import Value, converted, result_type, stating, unified, unwrapped
from tilewise.language.explicit.threads import grid_position
from tilewise.language.numpy.overloads import overload_of


def _from_numpy(function: Any) -> Callable[..., Any]:
    overload = overload_of(function)
    assert overload is not None
    overload.__name__ = overload.__qualname__ = function.__name__
    overload.__doc__ = f"`numpy.{function.__name__}`, for pixels, channel vectors and whole images."
    return overload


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
    start, end = unwrapped(start), unwrapped(end)
    return start + (end - start) * fraction


def cast(value: Any, dtype: Any) -> Any:
    """What storing `value` as `dtype` gives: rounded to nearest even and saturated."""
    target, stated = as_dtype(dtype), getattr(value, "stated", None)
    if target is BOOL is stated and unified(value)[0].expr.dtype.is_float:
        return value > 0.5  # an average of bools is rounded, like one of integers

    def stored(number: Number) -> Scalar:
        number = arithmetic.as_stored(number) if target is stated else number
        return arithmetic.convert(number, target)

    return stating(converted(stored, value), target)


def stored_as(value: Any, dtype: Any, rounded: Any = None) -> Any:
    """States the type of a function's result, which keeps its fraction as a stage.

    `rounded` is the integer to store, if it can be computed better than by rounding `value`. If
    it has more digits than the float can hold and the result is an integer, it replaces `value`.
    """
    stated = as_dtype(dtype)
    wants_integer = all((each or stated).is_integer for each in current().asked)
    if rounded is not None and wants_integer and not fits_float(rounded):
        return stating(rounded, stated)

    def paired(number: Number, whole: Number) -> Scalar:
        scalar = arithmetic.as_scalar(number)
        if not arithmetic.is_fractional(scalar):
            return scalar
        has_rounded = rounded is not None and stated.is_integer
        return scalar._replace(rounded=arithmetic.as_scalar(whole) if has_rounded else None)

    return stating(converted(paired, value, 0 if rounded is None else rounded), stated)


def as_stage(value: Any) -> Any:
    """A function's result as the next stage sees it: as if stored, but for its fraction."""
    dtype, stated = result_type(value), getattr(value, "stated", None)
    if dtype is BOOL:
        return cast(stating(value, BOOL), BOOL)
    if dtype.is_float:
        return value
    saturated = converted(lambda number: metadata.saturated(number, dtype), stating(value, dtype))
    return stating(saturated, stated or (dtype if result_type(saturated) is not dtype else None))


def bounds(value: Any) -> tuple[float, float]:
    """The least and the greatest that `value` can be, as far as is known while compiling."""
    exprs = [each.expr for each in unified(value)]
    if exprs[0].dtype.is_float:
        return -math.inf, math.inf
    return hull(*(each.bounds for each in exprs))


def fits_float(value: Any) -> bool:
    """Whether the working float holds `value` with bits to spare for a fraction."""
    return all(arithmetic.fits_float(each.expr) for each in unified(value))


def finite(name: str, number: Any) -> Any:
    """Returns `number`. A call that passes NaN or infinity is refused; others do not recompile.

    It may be a table, which is checked if it is a list or a NumPy array.
    """
    if isinstance(number, Value) and number.expr.op == "uniform":
        current().finite.add(number.expr.attr)
    elif isinstance(number, TableView):
        table: Any = number.table
        current().finite.add(table)
        require_finite(name, table.data)
    elif isinstance(number, float | np.floating):
        require_finite(name, number)
    return number


def require_finite(name: str, number: Any) -> None:
    if isinstance(number, np.ndarray | list | tuple):
        values = np.ravel(number)
        # Python is the quicker for a few values.
        if not (values.size <= 32 and math.isfinite(sum(values.tolist()))):
            for each in values[~np.isfinite(values)][:1]:
                raise ArgumentError(f"{name} must be finite, and cannot hold {each}")
    elif isinstance(number, float | np.floating) and not math.isfinite(number):
        raise ArgumentError(f"{name} must be finite, not {number}")


def border() -> tuple[str | tuple[str, ...], Any]:
    """The `mode` and `cval` in force in the function being compiled.

    Where the axes differ, `mode` is a tuple with one for each. `"constant" in mode` suits both.
    """
    in_force = current().border.for_rank(current().rank)
    return in_force.mode, in_force.cval


def float_type(*, widest: bool = False) -> np.dtype[Any]:
    """The working float type of the function being compiled, or the `widest` of its device."""
    return (widest_float() if widest else working_float()).numpy


def position(axis: str | None = None) -> Any:
    """This pixel's position: one integer for each spatial axis, y before x.

    `position("N")` is the sample's number in the batch, and 0 without one. In a kernel,
    `position()` is this thread's position among all threads of the launch.
    """
    if axis is not None:
        if not isinstance(axis, str) or axis != "N":
            raise ArgumentError(f'tw.position takes "N", for the batch, or nothing; not {axis!r}')
        return sample_number()
    return grid_position() if current().launch else pixel_position()
