"""`img.mean()`, `np.max(img)` and their kin across pixels, in terms of `tw.reduce`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.language.arithmetic import fits_float
from tilewise.language.numpy.ufunc_calls import call_ufunc
from tilewise.language.values import unwrapped, values_in, where


def across_pixels(function: Any, image: Any, axis: Any, keepdims: bool, **options: Any) -> Any:
    """NumPy's `function`, which is one of `STATISTICS`, over any axes of a whole image."""
    if others := options.keys() - ({"ddof"} if function in (np.var, np.std) else set()):
        raise LanguageError(
            f"np.{function.__name__} across pixels cannot be compiled with {min(others)}="
        )

    def over(value: Any, op: str, keep: bool = keepdims) -> Any:
        from tilewise.ops.reduce.trace import reduce  # which needs the evaluator, and so this

        return reduce(value, op, axis, keep, None)

    return STATISTICS[function](image, over, **options)


def _variance(image: Any, over: Callable[..., Any], ddof: int = 0) -> Any:
    if not all(fits_float(each.expr) for each in values_in(image)):
        image = unwrapped(image) - over(image, "min", True)  # exactly, before a float rounds it
    squares = (image - over(image, "mean", True)) ** 2
    if not ddof:
        return over(squares, "mean")
    return over(squares, "sum") / (over(where(squares > 0, 1, 1), "sum") - ddof)


def _plainly(op: str) -> Callable[..., Any]:
    return lambda image, over: over(image, op)


STATISTICS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, op): _plainly(op) for op in ("sum", "mean", "min", "max")},
    np.amin: _plainly("min"),
    np.amax: _plainly("max"),
    np.average: _plainly("mean"),
    np.any: lambda image, over: over(image != 0, "or"),
    np.all: lambda image, over: over(image != 0, "and"),
    np.count_nonzero: lambda image, over: over(image != 0, "sum"),
    np.ptp: lambda image, over: over(image, "max") - over(image, "min"),
    np.var: _variance,
    np.std: lambda *given, **options: call_ufunc("sqrt", _variance(*given, **options)),
    np.linalg.norm: lambda image, over: call_ufunc("sqrt", over((image * 1.0) ** 2, "sum")),
}
