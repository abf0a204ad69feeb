"""Symbolic twins of the built-ins and of the `math` and NumPy functions that a stencil may call."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilewise import dtypes
from tilewise.errors import LanguageError
from tilewise.language import arithmetic, sorting
from tilewise.language.context import current
from tilewise.language.loops import RuntimeRange
from tilewise.language.ufuncs import UFUNCS
from tilewise.language.values import (
    Reference,
    Symbolic,
    Value,
    Vector,
    call_ufunc,
    dot,
    elementwise,
    is_sequence,
    is_symbolic,
    leaves,
    where,
)

Function = Callable[..., Any]


def _ufunc(name: str) -> Function:
    return functools.partial(call_ufunc, name)


def _extreme(builtin: Function, name: str) -> Function:
    def extreme(*args: Any, key: Function | None = None, **default: Any) -> Any:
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
            winner = sorting.choose(sorting.precedes(*ordered), rival, winner)
        return winner[1]

    return extreme


def _sorted(items: Any, *, key: Function | None = None, reverse: bool = False) -> list[Any]:
    items = list(items)
    symbolic = is_symbolic([key(item) for item in items] if key else items)
    return (sorting.sort if symbolic else sorted)(items, key=key, reverse=reverse)


def _quantifier(builtin: Function, name: str) -> Function:
    def quantify(items: Any) -> Any:
        items = [items] if isinstance(items, Value) else list(items)
        if not is_symbolic(items):
            return builtin(items)
        return functools.reduce(_ufunc(name), leaves(items), builtin(()))

    return quantify


def _range(*ends: Any) -> RuntimeRange:
    start, stop, step = (0, ends[0], 1) if len(ends) == 1 else (*ends, 1)[:3]
    if isinstance(step, Value) and current().launch:
        if step.expr.bounds[0] > 0:
            return RuntimeRange(start, stop, step)
        step = step.concrete("a range's step must be known to be positive; write max(step, 1)")
    return RuntimeRange(start, stop, range(0, 0, operator.index(step)).step)


def _next(iterator: Iterator[Any], *default: Any) -> Any:
    if current().conditions or current().rolling:
        raise LanguageError("next() cannot depend on a run-time condition; index a list instead")
    return next(iterator, *default)


def _as_vector(items: Any, dtype: Any = None, axis: int = -1, **_: Any) -> Any:
    if isinstance(items, list | tuple):
        items = Vector(_as_vector(item) if is_sequence(item) else item for item in items)
    return items if dtype is None else items.astype(dtype)


def _stack(images: Any, axis: int = 0) -> Vector:
    trace = current()
    if axis not in (-1, 0 if trace.in_stencil else len(trace.layout.replace("C", ""))):
        raise LanguageError("images can be stacked only as channels: use axis=-1, or a list")
    return Vector(images)


def _over_items(reduce: Callable[[list[Any]], Any]) -> Function:
    """A NumPy reduction: of a pixel's channels, or of a list of pixels."""

    def reduction(items: Any, axis: int | None = None) -> Any:
        if isinstance(items, Symbolic):
            Value.sum(items, axis)  # type: ignore[arg-type]  # checks the axis
        elif axis == 0:
            return reduce(list(items))
        elif axis is not None and is_sequence(items[0]):
            return Vector(reduction(item, axis - (axis > 0)) for item in items)
        return reduce(leaves(list(items) if is_sequence(items) else items))

    return reduction


def _folding(name: str) -> Function:
    return _over_items(lambda items: functools.reduce(_ufunc(name), items))


def _mean(items: list[Any]) -> Any:
    return sum(items) / len(items)


def _variance(items: list[Any]) -> Any:
    mean = _mean(items)
    return _mean([(item - mean) ** 2 for item in items])


def _median(items: list[Any]) -> Any:
    ordered = sorting.sort(items)
    return (ordered[len(items) // 2] + ordered[(len(items) - 1) // 2]) / 2


def _arg(extreme: Function) -> Function:
    return _over_items(lambda items: extreme(range(len(items)), key=items.__getitem__))


def _clip(value: Any, low: Any = None, high: Any = None, **named: Any) -> Any:
    low = named.get("a_min", named.get("min", low))
    high = named.get("a_max", named.get("max", high))
    value = value if low is None else call_ufunc("maximum", value, low)
    return value if high is None else call_ufunc("minimum", value, high)


def _norm(items: list[Any]) -> Any:
    return call_ufunc("sqrt", dot(items, items))


def _log(value: Any, base: Any = None) -> Any:
    natural = call_ufunc("log", value)
    if base is None:
        return natural
    return natural / (call_ufunc("log", base) if is_symbolic(base) else math.log(base))


def _rule(rule: Function) -> Function:
    return functools.partial(elementwise, rule)


_min, _max = _extreme(min, "minimum"), _extreme(max, "maximum")
_MATH_SPELLINGS = {
    "pow": "float_power", "lgamma": "gammaln",
    **{name: "arc" + name[1:] for name in ("asin", "acos", "atan", "atan2")},
    **{name: "arc" + name[1:] for name in ("asinh", "acosh", "atanh")},
    **{name: name for name in UFUNCS.keys() & set(dir(math)) - {"remainder"}},
}  # fmt: skip

_FOR_ANY_ARGUMENTS: dict[Any, Function] = {
    min: _min,
    max: _max,
    sorted: _sorted,
    any: _quantifier(any, "logical_or"),
    all: _quantifier(all, "logical_and"),
    next: _next,
    math.fsum: lambda items: (
        sum(items, 0.0) if is_symbolic(items := list(items)) else math.fsum(items)
    ),
}
_FOR_SYMBOLIC_ARGUMENTS: dict[Any, Function] = {
    range: _range,
    len: lambda items: items.shape[0] if isinstance(items, Reference) else len(items),
    bool: _rule(arithmetic.truth),
    int: _rule(arithmetic.to_integer("trunc")),
    float: _rule(arithmetic.to_float),
    **{getattr(math, name): _ufunc(ufunc) for name, ufunc in _MATH_SPELLINGS.items()},
    math.floor: _rule(arithmetic.to_integer("floor")),
    math.ceil: _rule(arithmetic.to_integer("ceil")),
    math.trunc: _rule(arithmetic.to_integer("trunc")),
    math.log: _log,
    math.hypot: lambda *sides: functools.reduce(_ufunc("hypot"), sides, 0),
    math.dist: lambda a, b: _norm([x - y for x, y in zip(a, b, strict=True)]),
    **{each.numpy.type: functools.partial(Symbolic.astype, dtype=each) for each in dtypes.ALL},
    **{getattr(np, name): _ufunc(name) for name in UFUNCS if hasattr(np, name)},
    **dict.fromkeys((np.array, np.asarray), _as_vector),
    **dict.fromkeys((np.dot, np.matmul), dot),
    **dict.fromkeys((np.min, np.amin), _folding("minimum")),
    **dict.fromkeys((np.max, np.amax), _folding("maximum")),
    **dict.fromkeys((np.round, np.around), lambda value, decimals=0: round(value, decimals)),
    np.stack: _stack,
    np.dstack: Vector,
    np.where: where,
    np.clip: _clip,
    np.sum: _folding("add"),
    np.prod: _folding("multiply"),
    np.any: _folding("logical_or"),
    np.all: _folding("logical_and"),
    np.mean: _over_items(_mean),
    np.var: _over_items(_variance),
    np.std: _over_items(lambda items: call_ufunc("sqrt", _variance(items))),
    np.median: _over_items(_median),
    np.argmin: _arg(_min),
    np.argmax: _arg(_max),
    np.linalg.norm: _over_items(_norm),
    np.sort: lambda items: Vector(sorting.sort(items)),
}


def twin_of(function: Any) -> Function | None:
    """What to call in place of `function` while tracing, if not itself."""
    try:
        return _FOR_ANY_ARGUMENTS.get(function) or _dispatching(function)
    except TypeError:  # unhashable
        return None


def _dispatching(function: Any) -> Function | None:
    twin = _FOR_SYMBOLIC_ARGUMENTS.get(function)
    if twin is None:
        return None

    def dispatch(*args: Any, **options: Any) -> Any:
        tables = [each for each in args if hasattr(each, "table")]
        if tables and not current().in_stencil:  # a fused function prepares weights on the host
            args = tuple(np.asarray(each) if hasattr(each, "table") else each for each in args)
        symbolic = is_symbolic([*args, *options.values()])
        return (twin if symbolic else function)(*args, **options)

    return dispatch
