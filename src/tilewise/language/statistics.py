"""`img.mean()`, `np.max(img)` and their kin in a fused function, in terms of `tw.reduce`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.ir.stages import AXES
from tilewise.language.channels import means_channels
from tilewise.language.context import current
from tilewise.language.extents import dropped_by, like_of
from tilewise.language.ufunc_calls import call_ufunc
from tilewise.language.values import Symbolic, where


def as_numpy_does(function: Any, image: Any, axis: Any, **options: Any) -> Any:
    """NumPy's `function` over a whole image's pixels. None if it is not that, or has no twin."""
    trace, keepdims = current(), options.pop("keepdims", False)
    is_image = isinstance(image, Symbolic) and not (trace.in_stencil or trace.launch)
    if not (is_image and like_of(image) and function in _NUMPY):
        if keepdims:
            raise LanguageError("keepdims=True can be compiled only for a whole image")
        return None
    if means_channels(axis) and not (keepdims or dropped_by(like_of(image)) & set(AXES)):
        return None
    if options.keys() - ({"ddof"} if function in (np.var, np.std) else set()):
        raise LanguageError(f"np.{function.__name__} of a whole image cannot take {[*options]}")

    def over(value: Any, op: str, keep: bool = keepdims) -> Any:
        from tilewise.language.reductions import reduce  # which needs the evaluator, and so this

        return reduce(value, op, axis, keep, None)

    return _NUMPY[function](image, over, **options)


def _variance(image: Any, over: Callable[..., Any], ddof: int = 0) -> Any:
    squares = (image - over(image, "mean", True)) ** 2
    if not ddof:
        return over(squares, "mean")
    return over(squares, "sum") / (over(where(squares > 0, 1, 1), "sum") - ddof)


def _plainly(op: str) -> Callable[..., Any]:
    return lambda image, over: over(image, op)


_NUMPY: dict[Any, Callable[..., Any]] = {
    **{getattr(np, op): _plainly(op) for op in ("sum", "mean", "min", "max")},
    np.amin: _plainly("min"),
    np.amax: _plainly("max"),
    np.any: lambda image, over: over(image != 0, "or"),
    np.all: lambda image, over: over(image != 0, "and"),
    np.count_nonzero: lambda image, over: over(image != 0, "sum"),
    np.ptp: lambda image, over: over(image, "max") - over(image, "min"),
    np.var: _variance,
    np.std: lambda *given, **options: call_ufunc("sqrt", _variance(*given, **options)),
}
