"""Finding a function's overload, and the overloads of the built-ins and of `math`."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewise import bfloat16, dtypes
from tilewise.errors import LanguageError
from tilewise.language.core import arithmetic, hooks
from tilewise.language.core.broadcasting import call_ufunc, lined_up
from tilewise.language.core.context import current
from tilewise.language.core.iterators import Replayable, RuntimeRange
from tilewise.language.core.protocols import refusal
from tilewise.language.core.selection import choose, is_per_pixel
from tilewise.language.core.ufuncs import UFUNCS
from tilewise.language.core.values import (
    MemoryRef,
    Symbolic,
    Value,
    WholeArray,
    as_index,
    concrete,
    elementwise,
    is_symbolic,
    is_whole,
    values_in,
)
from tilewise.language.numpy import moving, on_images, on_pixels, sorting
from tilewise.language.numpy.on_pixels import Overload


def _ufunc(name: str) -> Overload:
    return functools.partial(call_ufunc, name)


def _extreme(builtin: Overload, name: str) -> Overload:
    def extreme(*args: Any, key: Overload | None = None, **default: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else list(args)
        keys = [key(item) for item in items] if key else items
        if not is_symbolic(keys):
            best = builtin(range(len(keys)), key=keys.__getitem__, default=None)
            return builtin((), **default) if best is None else items[best]
        if key is None and not isinstance(items[0], tuple | list):
            return functools.reduce(_ufunc(name), items)
        winner = keys[0], items[0]
        for rival in zip(keys[1:], items[1:], strict=True):
            ordered = (rival[0], winner[0]) if builtin is min else (winner[0], rival[0])
            winner = choose(sorting.precedes(*ordered), rival, winner)
        return winner[1]

    return extreme


def _sorted(items: Any, *, key: Overload | None = None, reverse: bool = False) -> list[Any]:
    items = list(items)
    symbolic = is_symbolic([key(item) for item in items] if key else items)
    return (sorting.sort if symbolic else sorted)(items, key=key, reverse=reverse)


def _is_number(thing: Any) -> bool:
    """Whether `thing` is one run-time number, and not an image."""
    return isinstance(thing, Value) and not is_per_pixel(thing)


def _quantifier(builtin: Overload, name: str) -> Overload:
    def quantify(items: Any) -> Any:
        items = [items] if _is_number(items) else list(items)
        if not is_symbolic(items):
            return builtin(items)
        return functools.reduce(_ufunc(name), on_pixels.every_number(items), builtin(()))

    return quantify


def _range(*ends: Any) -> RuntimeRange:
    start, stop, step = (0, ends[0], 1) if len(ends) == 1 else (*ends, 1)[:3]
    start, stop, step = (as_index(n) if isinstance(n, Value) else n for n in (start, stop, step))
    if isinstance(step, Value) and current().effects:
        if step.expr.bounds[0] > 0:
            return RuntimeRange(start, stop, step)
        step = step.concrete("a range's step must be known to be positive; write max(step, 1)")
    return RuntimeRange(start, stop, range(0, 0, operator.index(step)).step)


def _next(iterator: Iterator[Any], *default: Any) -> Any:
    if (current().conditions or current().loop_depth) and not isinstance(iterator, Replayable):
        raise LanguageError("next() cannot depend on a run-time condition; index a list instead")
    return next(iterator, *default)


def _isinstance(thing: Any, kinds: Any) -> bool:
    """A run-time value passes for the Python number and for the NumPy scalar that it stands for."""
    if _is_number(thing):
        examples = [thing.dtype.type(0), thing.dtype.type(0).item()]
    else:
        examples = [np.zeros(1)] if isinstance(thing, Symbolic) else []
    return any(isinstance(each, kinds) for each in (thing, *examples))


def _issubdtype(arg1: Any, arg2: Any) -> bool:
    if arg1 is dtypes.BF16.numpy:
        return bool(arg1 == arg2 or np.issubdtype(np.floating, arg2))
    return np.issubdtype(arg1, arg2)


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    slack = _max(rel_tol * _max(abs(a), abs(b)), abs_tol)
    return (a == b) | ((abs(a - b) <= slack) & call_ufunc("isfinite", a - b))


def _log(value: Any, base: Any = None) -> Any:
    natural = call_ufunc("log", value)
    if base is None:
        return natural
    return natural / (call_ufunc("log", base) if is_symbolic(base) else math.log(base))


def _rule(rule: Overload) -> Overload:
    return functools.partial(elementwise, rule)


def _conversion(dtype: dtypes.DType) -> Overload:
    return lambda value: Symbolic.astype(lined_up(value)[0], dtype)


_min, _max = _extreme(min, "minimum"), _extreme(max, "maximum")
_MATH_SPELLINGS = {
    "pow": "float_power", "lgamma": "gammaln",
    **{name: "arc" + name[1:] for name in ("asin", "acos", "atan", "atan2")},
    **{name: "arc" + name[1:] for name in ("asinh", "acosh", "atanh")},
    **{name: name for name in UFUNCS.keys() & set(dir(math)) - {"remainder"}},
}  # fmt: skip

_FOR_ANY_ARGUMENTS: dict[Any, Overload] = {
    min: _min,
    max: _max,
    sorted: _sorted,
    any: _quantifier(any, "logical_or"),
    all: _quantifier(all, "logical_and"),
    next: _next,
    isinstance: _isinstance,
    np.issubdtype: _issubdtype,
    math.fsum: lambda items: (
        sum(items, 0.0) if is_symbolic(items := list(items)) else math.fsum(items)
    ),
}
_FOR_NUMBERS: dict[Any, Overload] = {
    range: _range,
    len: lambda items: items.shape[0] if isinstance(items, MemoryRef) else len(items),
    bool: _rule(arithmetic.truth),
    int: _rule(arithmetic.to_integer("trunc")),
    float: _rule(arithmetic.to_float),
    **{getattr(math, name): _ufunc(ufunc) for name, ufunc in _MATH_SPELLINGS.items()},
    math.floor: _rule(arithmetic.to_integer("floor")),
    math.ceil: _rule(arithmetic.to_integer("ceil")),
    math.trunc: _rule(arithmetic.to_integer("trunc")),
    math.log: _log,
    math.isclose: _is_close,
    math.modf: lambda value: (value - call_ufunc("trunc", value), call_ufunc("trunc", value)),
    np.isscalar: _is_number,
    type: lambda thing: type(thing.dtype.type(0).item() if isinstance(thing, Value) else thing),
    math.hypot: lambda *sides: functools.reduce(_ufunc("hypot"), sides, 0),
    math.dist: lambda a, b: on_pixels.norm([x - y for x, y in zip(a, b, strict=True)]),
    **{each.numpy.type: _conversion(each) for each in dtypes.ALL},
    **{getattr(np, name): _ufunc(name) for name in UFUNCS if hasattr(np, name)},
}
_FOR_SYMBOLIC_ARGUMENTS = _FOR_NUMBERS | on_pixels.ON_SYMBOLIC_ARGUMENTS | on_pixels.CREATING


def overload_of(function: Any) -> Overload | None:
    """What to call in place of `function` while tracing, if not itself."""
    try:
        if overload := _FOR_ANY_ARGUMENTS.get(function):
            return overload
    except TypeError:  # unhashable
        return None
    if isinstance(function, type) and bfloat16.is_meant_by(function):
        return lambda x: _conversion(dtypes.BF16)(x) if is_symbolic(x) else function(x)
    has_overload = function in _FOR_SYMBOLIC_ARGUMENTS or function in on_images.ON_WHOLE_IMAGES
    if has_overload or type(function) is type(np.sum):
        return lambda *args, **options: _dispatch(function, *args, **options)
    return None


def call_numpy(function: Any, args: Any, options: Any) -> Any:
    """Calls `function`'s overload, or else `function` itself with its arguments made concrete."""
    if function in _FOR_SYMBOLIC_ARGUMENTS or is_whole([*args, *options.values()]):
        return _dispatch(function, *args, **options)
    complaint = str(on_pixels.refusal(function))
    named = {name: concrete(value, complaint) for name, value in options.items()}
    return function(*concrete(args, complaint), **named)


def _dispatch(function: Any, /, *args: Any, **options: Any) -> Any:
    has_overload = function in _FOR_SYMBOLIC_ARGUMENTS and function not in on_pixels.CREATING
    # A fused function prepares weights on the host, but len() does not need their contents.
    tables = any(isinstance(each, WholeArray) for each in args)
    if tables and has_overload and function is not len and not current().in_stencil:
        args = tuple(np.asarray(a) if isinstance(a, WholeArray) else a for a in args)
    overload = _overload_for(function, [*args, *options.values()])
    if overload is None:
        return function(*args, **options)
    try:
        return overload(*args, **options)
    except TypeError as error:
        for keyword in options:
            if str(error).endswith(f"unexpected keyword argument {keyword!r}"):
                raise LanguageError(
                    f"{function.__name__}() cannot be compiled with {keyword}=; write it without"
                ) from None
        raise


def _overload_for(function: Any, arguments: list[Any]) -> Overload | None:
    """The overload to call on `arguments`, or None to call `function` itself."""
    if is_whole(arguments):
        if overload := on_images.ON_WHOLE_IMAGES.get(function) or _FOR_NUMBERS.get(function):
            return overload
        raise refusal(f"np.{function.__name__}")
    if function in on_pixels.CREATING or is_symbolic(arguments):
        if overload := _FOR_SYMBOLIC_ARGUMENTS.get(function):
            return overload
        # NumPy would take a list of pixel values for mere objects, and might not even notice.
        if any(each.varies for each in values_in(arguments)):
            raise on_pixels.refusal(function)
    return None


on_images.ON_WHOLE_IMAGES.update(moving.MOVING)
hooks.call_numpy = call_numpy
