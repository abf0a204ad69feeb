"""NumPy's functions of arrays, on a pixel's channels, a list of pixels or a small array."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise import bfloat16
from tilewise.errors import LanguageError
from tilewise.language.core import arithmetic
from tilewise.language.core.broadcasting import call_ufunc, dot
from tilewise.language.core.context import SYMBOLIC_ARRAYS, ChannelsMix, current
from tilewise.language.core.small_arrays import LARGEST, from_objects
from tilewise.language.core.values import (
    Symbolic,
    Vector,
    as_objects,
    as_value,
    as_vector,
    broadcast,
    depth_of,
    is_sequence,
    is_symbolic,
    leaves,
    unwrapped,
    values_in,
    where,
)
from tilewise.language.numpy import sorting

Overload = Callable[..., Any]


def refusal(function: Any) -> LanguageError:
    return LanguageError(
        f"np.{function.__name__} cannot be compiled; write it with arithmetic, "
        "NumPy's ufuncs and tw.where"
    )


def _holds_alike(items: Any) -> bool:
    if isinstance(items, list | tuple) or type(items) is Vector:
        return getattr(items, "alike", False) or any(map(_holds_alike, items))
    return False


def _array(items: Any, dtype: Any = None, **_: Any) -> Any:
    if current().in_stencil and is_sequence(items) and not _holds_alike(items):
        objects = as_objects(items)
        is_whole = objects.size and all(as_value(e).expr.dtype.is_integer for e in objects.flat)
        return from_objects(objects, int if dtype is None and is_whole else dtype)
    return as_vector(items) if dtype is None else as_vector(items).astype(dtype)


def _asarray(items: Any, dtype: Any = None, **_: Any) -> Any:
    return items if isinstance(items, Symbolic) and dtype is None else _array(items, dtype)


def _creating(function: Overload) -> Overload:
    """Overloads `np.zeros` and its kin: they give real arrays until one is seen to hold pixels."""

    def create(*args: Any, **options: Any) -> Any:
        if function is np.array and is_symbolic(args[:1]):
            return _array(*args, **options)
        array, trace = function(*args, **options), current()
        if SYMBOLIC_ARRAYS not in trace.unrolled or not trace.in_stencil or array.size > LARGEST:
            return array
        return from_objects(np.zeros_like(array) if function is np.empty else array, array.dtype)

    return create


def _filled(model: Any, value: Any, dtype: Any = None) -> Any:
    filled = where(False, model, value)
    return _array(filled, dtype or (model.dtype if isinstance(model, Symbolic) else None))


def _rearranging(function: Overload) -> Overload:
    """Overloads a function that only moves, adds and multiplies, by running it on objects."""

    def prepared(argument: Any) -> Any:
        return as_objects(argument) if is_symbolic(argument) and is_sequence(argument) else argument

    def rearrange(*args: Any, **options: Any) -> Any:
        if not current().in_stencil:
            raise refusal(function)
        if function in _OF_SEVERAL:
            return from_objects(function([*map(as_objects, args[0])], *args[1:], **options))
        first, *others = args
        first = as_objects(first) if is_symbolic(first) else first  # one value too is an array
        return from_objects(function(first, *map(prepared, others), **options))

    return rearrange


def _stack(images: Any, axis: int = 0) -> Any:
    are_numbers = not current().in_stencil and axis == -1 and depth_of(images) == 1
    return _array(images) if axis == 0 or are_numbers else _rearranging(np.stack)(images, axis)


def _along(items: Any, axis: int, function: Overload) -> Any:
    """Applies `function` to each list of items along `axis`."""
    depth = depth_of(items)
    if not -depth <= axis < depth:
        raise LanguageError(f"this array has {depth} axes, and so no axis {axis}")
    if axis % depth == 0:
        return function([as_vector(item) for item in items])
    return _array([_along(item, axis % depth - 1, function) for item in items])


def every_number(items: Any) -> list[Any]:
    """Every number in `items`, including each channel of each pixel."""
    if _holds_alike(items):
        raise ChannelsMix
    return leaves(items)


def _reducing(reduce: Overload) -> Overload:
    def reduction(items: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        if dtype is not None:
            return Symbolic.astype(reduction(Symbolic.astype(items, dtype), axis, **options), dtype)
        if current().in_stencil and options.pop("keepdims", False):
            shape = np.zeros(as_objects(items).shape).sum(axis, keepdims=True).shape
            return from_objects(as_objects(reduction(items, axis, **options)).reshape(shape))
        if isinstance(items, Symbolic) and depth_of(items) < 2:
            if axis not in (None, 0, -1, "C"):
                raise LanguageError(f"a pixel has one axis, its channels, and so no axis {axis}")
        elif axis is not None:
            if isinstance(axis, tuple):
                items, axis = _with_axes_joined(items, axis), 0
            return _along(
                items, axis, lambda line: broadcast(lambda *xs: reduce([*xs], **options), *line)
            )
        return reduce(every_number(items), **options)

    return reduction


def _with_axes_joined(items: Any, axes: tuple[int, ...]) -> Any:
    """An array in which `axes` have become one, which comes first."""
    moved = np.moveaxis(as_objects(items), axes, range(len(axes)))
    return from_objects(moved.reshape(-1, *moved.shape[len(axes) :]))


def _combined(name: str) -> Overload:
    return lambda items: functools.reduce(functools.partial(call_ufunc, name), items)


def _mean(items: list[Any]) -> Any:
    return sum(map(unwrapped, items)) / len(items)


def _average(items: Any, axis: int | None = None, weights: Any = None) -> Any:
    if weights is None:
        return _reducing(_mean)(items, axis)
    if axis is not None and depth_of(weights) > 1:
        raise LanguageError("np.average along an axis can be compiled for one row of weights")
    flat = every_number(weights)
    return _reducing(lambda line: dot([*map(unwrapped, line)], flat) / sum(flat))(items, axis)


def _measuring(name: str) -> Overload:
    return lambda items: getattr(items if isinstance(items, Symbolic) else as_objects(items), name)


def _same_shape(a: Any, b: Any) -> bool:
    return bool(as_objects(a).shape == as_objects(b).shape)


def _variance(items: list[Any], ddof: int = 0) -> Any:
    items = [*map(unwrapped, items)]
    if not all(arithmetic.fits_float(each.expr) for each in values_in(items)):
        items = [item - items[0] for item in items]  # exactly, before a float rounds them
    mean = _mean(items)
    return sum((item - mean) ** 2 for item in items) / (len(items) - ddof)


def _deviation(items: list[Any], ddof: int = 0) -> Any:
    return call_ufunc("sqrt", _variance(items, ddof))


def _median(items: list[Any]) -> Any:
    ordered = sorting.sort(items)
    return _mean([ordered[len(items) // 2], ordered[(len(items) - 1) // 2]])


def _place_of(q: float, count: int) -> float:
    if not 0 <= q <= 1:
        raise LanguageError("a quantile is from 0 to 1, and a percentile from 0 to 100")
    return float(q) * (count - 1)


def _quantile(items: list[Any], q: float) -> Any:
    position, ordered = _place_of(q, len(items)), sorting.sort(items)
    low, high = (unwrapped(ordered[whole(position)]) for whole in (math.floor, math.ceil))
    return low + (high - low) * (position % 1) if position % 1 else low * 1.0


def _arg(name: str) -> Overload:
    def first_extreme(items: list[Any]) -> Any:
        best, position = items[0], 0
        for at, item in enumerate(items[1:], 1):
            # The first NaN wins, as in NumPy.
            better = ~call_ufunc("isnan", best) & ~call_ufunc(name, best, item)
            best, position = where(better, item, best), where(better, at, position)
        return position

    return first_extreme


def _filling(filler: Any, items: Any) -> Any:
    """`items`, with `filler` for each NaN."""

    def filled(item: Any) -> Any:
        is_float = as_value(item).expr.dtype.is_float
        return where(call_ufunc("isnan", item), filler, item) if is_float else item

    return [*map(filled, items)] if isinstance(items, list) else broadcast(filled, items)


def _are_whole(items: list[Any]) -> bool:
    return not any(as_value(item).expr.dtype.is_float for item in items)


def _count(items: list[Any]) -> Any:
    return sum(~call_ufunc("isnan", item) for item in items)


def _nansum(items: list[Any]) -> Any:
    return sum(where(call_ufunc("isnan", item), 0, item) for item in items)


def _nanmean(items: list[Any]) -> Any:
    return _nansum([*map(unwrapped, items)]) / _count(items)


def _nanvar(items: list[Any], ddof: int = 0) -> Any:
    if _are_whole(items):
        return _variance(items, ddof)
    mean, freedom = _nanmean(items), _count(items) - ddof
    squares = (where(call_ufunc("isnan", item), 0, unwrapped(item) - mean) ** 2 for item in items)
    return where(freedom > 0, sum(squares) / freedom, math.nan)


def _nanstd(items: list[Any], ddof: int = 0) -> Any:
    return call_ufunc("sqrt", _nanvar(items, ddof))


def _by_count(count: Any, choices: list[Any]) -> Any:
    """`choices[count - 1]`, or the first for a count of 0. Neighbours are often the same."""
    chosen = choices[0]
    for least, (before, choice) in enumerate(itertools.pairwise(choices), 2):
        chosen = chosen if choice is before else where(count >= least, choice, chosen)
    return chosen


def _around_quantile(items: list[Any], q: float) -> tuple[Any, Any, Any]:
    """The two values that are not NaN on either side of a quantile, and its share of their gap."""
    ordered, count = [*map(unwrapped, sorting.sort(_filling(math.inf, items)))], _count(items)
    places = [_place_of(q, each + 1) for each in range(len(items))]
    low, high = (
        _by_count(count, [ordered[whole(each)] for each in places])
        for whole in (math.floor, math.ceil)
    )
    return where(count > 0, low, math.nan), high, _by_count(count, [each % 1 for each in places])


def _nanmedian(items: list[Any]) -> Any:
    if _are_whole(items):
        return _median(items)
    return _mean([*_around_quantile(items, 0.5)[:2]])


def _nanquantile(items: list[Any], q: float) -> Any:
    if _are_whole(items):
        return _quantile(items, q)
    low, high, share = _around_quantile(items, q)
    return where(share > 0, low + (high - low) * share, low)


def _at_quantile(reduce: Overload, whole: int) -> Overload:
    def reduction(items: Any, q: Any, axis: Any = None) -> Any:
        return _reducing(reduce)(items, axis, q=q if whole == 1 else q / whole)

    return reduction


def _running(function: Overload, filler: int) -> Overload:
    """Overloads `np.nancumsum` or `np.nancumprod`, given the function that does not omit NaN."""
    return lambda items, *args, **options: _rearranging(function)(
        _filling(filler, as_vector(items)), *args, **options
    )


def norm(items: list[Any]) -> Any:
    items = [*map(unwrapped, items)]
    return call_ufunc("sqrt", dot(items, items))


def _norm(items: Any, ord: Any = None, axis: int | None = None) -> Any:
    if ord is not None and ((axis is None and depth_of(items) > 1) or ord not in (1, 2, math.inf)):
        raise LanguageError("np.linalg.norm can be compiled for vectors, with ord 1, 2 or inf")
    if ord in (None, 2):
        return _reducing(norm)(items, axis)
    combine = _combined("add" if ord == 1 else "maximum")
    return _reducing(combine)(call_ufunc("absolute", items), axis)


def _sort(items: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if axis is None:
        items, axis = every_number(items), 0
    return _along(items, axis, lambda line: _array(sorting.sort(line)))


def _argsort(items: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if depth_of(items) != 1:
        raise LanguageError("np.argsort can be compiled for one axis only")
    return _array(sorting.sort(range(len(items)), key=list(items).__getitem__))


def _round(value: Any, decimals: int = 0) -> Any:
    return round(as_vector(value), decimals)


def _clip(value: Any, low: Any = None, high: Any = None, **named: Any) -> Any:
    low = named.pop("a_min", named.pop("min", low))
    high = named.pop("a_max", named.pop("max", high))
    if named:
        raise LanguageError(f"np.clip cannot be compiled with {next(iter(named))}=")
    value = value if low is None else call_ufunc("maximum", value, low)
    return value if high is None else call_ufunc("minimum", value, high)


def _select(conditions: Any, choices: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = where(condition, choice, default)
    return default


def _difference(before: Any, after: Any) -> Any:
    are_bools = all(as_value(each).dtype == np.bool_ for each in (before, after))
    return before != after if are_bools else after - before


def _searchsorted(ordered: Any, value: Any, side: str = "left") -> Any:
    """A NaN goes last."""
    beyond = "greater_equal" if side == "left" else "greater"
    return sum(~call_ufunc(beyond, each, value) for each in ordered)


def _digitize(value: Any, bins: Any, right: bool = False) -> Any:
    if bins[0] > bins[-1]:
        return len(bins) - _digitize(value, bins[::-1], right)
    return _searchsorted(bins, value, "left" if right else "right")


def _unravel_index(index: Any, shape: Any) -> tuple[Any, ...]:
    return tuple(index // math.prod(shape[at + 1 :]) % extent for at, extent in enumerate(shape))


def _polyval(terms: Any, x: Any) -> Any:
    return functools.reduce(lambda total, term: total * x + term, terms, 0)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    points = list(zip(xp, fp, strict=True))
    result = where(call_ufunc("isnan", x), math.nan, points[0][1] if left is None else left)
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        result = where(x >= x0, y0 + (x - x0) * call_ufunc("divide", y1 - y0, x1 - x0), result)
    result = where(x >= points[-1][0], points[-1][1], result)
    return result if right is None else where(x > points[-1][0], right, result)


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    def finite(each: Any) -> Any:
        each = as_value(each)
        if each.dtype.kind != "f":
            return each
        is_bfloat16 = bfloat16.is_meant_by(each.dtype)
        most = bfloat16.LARGEST if is_bfloat16 else float(np.finfo(each.dtype).max)
        bounded = where(each == math.inf, most if posinf is None else posinf, each)
        bounded = where(each == -math.inf, -most if neginf is None else neginf, bounded)
        return where(call_ufunc("isnan", each), nan, bounded)

    return broadcast(finite, x)


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    near = abs(call_ufunc("subtract", a, b)) <= atol + rtol * call_ufunc("absolute", b)
    return (near & call_ufunc("isfinite", b)) | call_ufunc("equal", a, b)


_OF_SEVERAL = (np.concatenate, np.stack, np.hstack, np.vstack)
_REARRANGING = (
    *_OF_SEVERAL, np.append, np.flip, np.flipud, np.fliplr, np.roll, np.rot90, np.reshape, np.ravel,
    np.transpose, np.tile, np.repeat, np.diag, np.trace, np.cumsum, np.cumprod, np.cross,
    np.outer, np.inner, np.tensordot, np.einsum, np.convolve, np.correlate, np.delete, np.swapaxes,
)  # fmt: skip
_REDUCTIONS: dict[Any, Overload] = {
    **dict.fromkeys((np.min, np.amin), _combined("minimum")),
    **dict.fromkeys((np.max, np.amax), _combined("maximum")),
    np.sum: _combined("add"),
    np.prod: _combined("multiply"),
    np.any: lambda items: _combined("logical_or")([False, *items]),
    np.all: lambda items: _combined("logical_and")([True, *items]),
    np.count_nonzero: lambda items: sum(item != 0 for item in items),
    np.ptp: lambda items: _combined("maximum")(items) - _combined("minimum")(items),
    np.mean: _mean,
    np.var: _variance,
    np.std: _deviation,
    np.median: _median,
    np.argmin: _arg("less_equal"),
    np.argmax: _arg("greater_equal"),
    np.nanmin: _combined("fmin"),
    np.nanmax: _combined("fmax"),
    np.nansum: _nansum,
    np.nanmean: _nanmean,
    np.nanprod: lambda items: _combined("multiply")(_filling(1, items)),
    np.nanvar: _nanvar,
    np.nanstd: _nanstd,
    np.nanmedian: _nanmedian,
    np.nanargmin: lambda items: _arg("less_equal")(_filling(math.inf, items)),
    np.nanargmax: lambda items: _arg("greater_equal")(_filling(-math.inf, items)),
}

CREATING: dict[Any, Overload] = {
    each: _creating(each) for each in (np.array, np.zeros, np.ones, np.empty, np.full, np.eye)
}
ON_SYMBOLIC_ARGUMENTS: dict[Any, Overload] = {
    **{each: _rearranging(each) for each in _REARRANGING},
    **{each: _reducing(reduce) for each, reduce in _REDUCTIONS.items()},
    np.dot: dot,
    np.matmul: functools.partial(call_ufunc, "matmul"),
    **dict.fromkeys((np.round, np.around), _round),
    np.zeros_like: lambda model, dtype=None: _filled(model, 0, dtype),
    np.empty_like: lambda model, dtype=None: _filled(model, 0, dtype),
    np.ones_like: lambda model, dtype=None: _filled(model, 1, dtype),
    np.full_like: _filled,
    np.asarray: _asarray,
    np.copy: _array,
    np.stack: _stack,
    np.dstack: Vector,
    np.where: where,
    np.clip: _clip,
    np.select: _select,
    np.interp: _interp,
    np.isclose: _isclose,
    np.nan_to_num: _nan_to_num,
    np.searchsorted: _searchsorted,
    np.digitize: _digitize,
    np.polyval: _polyval,
    np.unravel_index: _unravel_index,
    np.diff: lambda items, axis=-1: _along(
        items, axis, lambda line: _array([_difference(a, b) for a, b in itertools.pairwise(line)])
    ),
    np.average: _average,
    **{getattr(np, name): _measuring(name) for name in ("shape", "ndim", "size")},
    np.array_equal: lambda a, b: _same_shape(a, b) and np.all(call_ufunc("equal", a, b)),
    np.allclose: lambda *args, **options: np.all(_isclose(*args, **options)),
    np.quantile: _at_quantile(_quantile, 1),
    np.percentile: _at_quantile(_quantile, 100),
    np.nanquantile: _at_quantile(_nanquantile, 1),
    np.nanpercentile: _at_quantile(_nanquantile, 100),
    np.nancumsum: _running(np.cumsum, 0),
    np.nancumprod: _running(np.cumprod, 1),
    np.linalg.norm: _norm,
    np.sort: _sort,
    np.partition: lambda items, kth, axis=-1: _sort(items, axis),
    np.argsort: _argsort,
}
