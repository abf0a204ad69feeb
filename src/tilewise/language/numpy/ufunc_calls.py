"""Calling a ufunc as NumPy does: on any operands, with its keywords, and `@`."""

import functools
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.language.broadcasting import lined_up
from tilewise.language.context import current, need_symbolic_arrays
from tilewise.language.numpy.ufuncs import UFUNCS
from tilewise.language.values import Vector, elementwise, is_sequence, is_whole, power


def call_ufunc(
    name: str, *operands: Any, dtype: Any = None, out: Any = None, **options: Any
) -> Any:
    for keyword in options:
        advice = "write tw.where(condition, result, other)" if keyword == "where" else "omit it"
        raise LanguageError(f"np.{name} cannot be compiled with {keyword}=; {advice}")
    if out is not None:
        return _into(out[0] if isinstance(out, tuple) else out, call_ufunc(name, *operands))
    if name == "matmul" and is_whole(operands):
        from tilewise.ops.matmul.trace import product  # which builds on this module

        return product(*operands)
    if name == "matmul":
        return dot(*operands)
    if name == "divmod":
        return call_ufunc("floor_divide", *operands), call_ufunc("remainder", *operands)
    if name not in UFUNCS:
        raise LanguageError(f"{name} cannot be compiled; these can: {', '.join(sorted(UFUNCS))}")
    result = (
        power(*operands) if name == "power" else elementwise(UFUNCS[name], *lined_up(*operands))
    )
    return result if dtype is None else result.astype(dtype)


def _into(target: Any, result: Any) -> Any:
    """A ufunc's `out=`, which is also how NumPy does `array += value`."""
    if is_whole(target):
        target[...] = result
        return target
    if is_whole(result):
        raise LanguageError(
            "a NumPy array cannot take a whole image in place; write total = total + img, or "
            "start from np.zeros_like(img)"
        )
    if isinstance(target, np.ndarray) and not current().in_stencil:
        return result  # in a fused function, the array becomes a run-time value
    if isinstance(target, np.ndarray):
        need_symbolic_arrays()
    if not isinstance(target, Vector) or type(target) is Vector:
        raise LanguageError("out= needs an array made with np.zeros or np.array; assign instead")
    target[...] = result
    return target


def dot(left: Any, right: Any) -> Any:
    """The product of vectors and matrices. Of two scalars, it is their product."""
    if is_sequence(left) and is_sequence(next(iter(left))):
        return Vector(dot(row, right) for row in left)
    if not is_sequence(left) and not is_sequence(right):
        return call_ufunc("multiply", left, right)
    a, b = (list(each) if is_sequence(each) else [each] for each in (left, right))
    if len(a) != len(b):
        raise LanguageError(f"a dot product needs equal lengths, not {len(a)} and {len(b)}")
    terms = map(functools.partial(call_ufunc, "multiply"), a, b)
    return functools.reduce(functools.partial(call_ufunc, "add"), terms)
