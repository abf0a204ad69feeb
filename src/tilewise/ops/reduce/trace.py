"""Tracing `tw.reduce` and `tw.tile_reduce`, and `img.mean()`, `np.max(img)` and their kin."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import BOOL, I64, U32, U64, DType
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import bounds, build
from tilewise.ir.graph import AXES, CHANNEL
from tilewise.ir.monoids import Monoid, built_in
from tilewise.ir.operations import Reduction, TileSizes
from tilewise.language.core.arithmetic import Scalar, fits_float, nearest_quotient, stored
from tilewise.language.core.axes import array_axes, axis_numbers, tile_sizes
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import ChannelsMix, current
from tilewise.language.core.images import channels_of, image_of, record, require_image, value_of
from tilewise.language.core.values import (
    Value,
    Vector,
    deps_of,
    elementwise,
    leaves,
    result_type,
    stating,
    unified,
    unwrapped,
    values_in,
    where,
)
from tilewise.language.monoid_tracing import closed_type, monoid_of, operand_for
from tilewise.language.numpy.on_images import register_reduction

_NAMES = ("sum", "mean", "min", "max", "or", "and", "xor")


class _Types(NamedTuple):
    combined: DType
    """The type in which pixels are combined."""
    result: DType
    stored: DType
    """The type in which the result is stored, if a function returns it."""


def tile_reduce(image: Any, tile: Any, op: Any, identity: Any) -> Any:
    _check("tile_reduce", image, op)
    tiles = tile_sizes("tile_reduce", image, tile)
    return _reduced("tile_reduce", image, op, identity, tiles, keepdims=True)


def reduce(image: Any, op: Any, axis: Any, keepdims: Any, identity: Any) -> Any:
    _check("reduce", image, op)
    if not isinstance(keepdims, bool | np.bool_ | numbers.Integral):
        raise ArgumentTypeError(f"reduce: keepdims is True or False, not {keepdims!r}")
    order, axes = array_axes(image), axis_numbers("reduce", image, axis)
    tiles = {each: None for each in order if each in axes}
    return _reduced("reduce", image, op, identity, tiles, bool(keepdims))


def _check(caller: str, image: Any, op: Any) -> None:
    require_image(caller, image)
    if not (callable(op) or (isinstance(op, str) and op in _NAMES)):
        raise ArgumentError(f"{caller}: op must be {', '.join(_NAMES)} or a function, not {op!r}")


def _types(image: Any, op: Any, identity: Any, channels: int | None) -> _Types:
    values, stated, working = unified(image), result_type(image), current().working
    pixel, reach = values[0].expr.dtype, bounds.hull(*(each.expr.bounds for each in values))
    if pixel.is_float:
        held = max(pixel, working, key=lambda dtype: dtype.size)
        return _Types(held, held, stated if stated.is_float or op in ("min", "max") else held)
    if op == "mean":  # exactly, unless the sum could wrap
        return _Types(
            I64 if bounds.magnitude(reach) <= U32.limits[1] else working, working, working
        )
    if op == "sum":
        held = U64 if pixel is U64 else I64
        return _Types(held, held, U64 if stated.kind == "u" else I64)
    held = stated if pixel is not BOOL and stated.is_integer and stated.holds(reach) else pixel
    closed = closed_type(op, identity, held, channels) if callable(op) else held
    return _Types(closed, closed, stated if closed is held else closed)


def _reduced(
    caller: str, image: Any, op: Any, identity: Any, tiles: TileSizes, keepdims: bool
) -> Any:
    trace = current()
    if CHANNEL in tiles and trace.alike and not tiles.keys() & set(AXES):
        raise ChannelsMix  # as planes they are combined pixel by pixel, in any kernel
    sizes = [
        len(leaves(image)) if a == CHANNEL and not trace.alike else n for a, n in tiles.items()
    ]
    image = operand_for(op, image, math.prod(each or 0 for each in sizes))
    asked = trace.asked[0] if trace.asked else None
    if op == "mean" and identity is None and asked and asked.is_integer and _is_wide(image):
        total = _reduced(caller, image, "sum", None, tiles, keepdims)
        count = _reduced(caller, image * 0 + 1, "sum", None, tiles, keepdims)
        return elementwise(nearest_quotient, total, count)
    channels = None if CHANNEL in tiles else channels_of(image)
    types = _types(image, op, identity, channels)
    is_mean = op == "mean"
    if is_mean and identity is not None:
        raise ArgumentError(f'{caller}: identity= goes with a function, not with "mean"')
    monoid = monoid_of(caller, "sum" if is_mean else op, identity, types.combined, channels)
    if monoid.name == "sum" and not types.combined.is_float:
        values = unified(image)  # each kernel widens them only as far as it must
    else:
        values = [_as(value, types.combined) for value in unified(image)]
    axes, averages = dict(tiles), 1
    if CHANNEL in tiles and not trace.alike:
        # The planes are combined here, after any axes that follow them if the order matters.
        later = [*tiles][[*tiles].index(CHANNEL) + 1 :] * (not monoid.commutes)
        if later:
            first = {axis: axes.pop(axis) for axis in later}
            values = [
                _recorded(caller, plane, monoid, first, types.combined, keepdims)
                for plane in values
            ]
        averages, values = len(values), [_combine_planes(monoid, values)]
        del axes[CHANNEL]
    result = values[0] if channels is None and CHANNEL not in axes else Vector(values, trace.alike)
    if axes:
        result = _recorded(caller, result, monoid, axes, types.result, keepdims, averages * is_mean)
    elif is_mean:
        result = result / averages
    else:
        result = result.astype(types.result.numpy)
    if CHANNEL in tiles:
        (value,) = leaves(result)
        result = Vector([value], trace.alike) if keepdims else value
    return stating(result, types.stored)


def _is_wide(image: Any) -> bool:
    """Whether the sum of `image` is exact, and its mean has more digits than the working float."""
    exprs = [each.expr for each in unified(image)]
    is_summed = all(bounds.magnitude(each.bounds) <= U32.limits[1] for each in exprs)
    return is_summed and not all(map(fits_float, exprs))


def _as(value: Value, dtype: DType) -> Value:
    """`value`, cast to a type that holds it."""
    return Value(stored(build.cast(value.expr, dtype.arithmetic), dtype), value.deps)


def _combine_planes(monoid: Monoid, planes: Sequence[Value]) -> Value:
    pixel = planes[0].expr.dtype
    if monoid.name == "sum" and not pixel.is_float:
        low, high = bounds.hull(*(each.expr.bounds for each in planes))
        fits = pixel is not BOOL and pixel.holds((low * len(planes), high * len(planes)))
        monoid = built_in("sum", pixel if fits else monoid.dtype, 1)
    (value,) = monoid.tree([[build.cast(each.expr, monoid.dtype)] for each in planes])
    return Value(Scalar(value, planes[0].scalar.wraps), deps_of(planes))


def _recorded(
    caller: str,
    image: Any,
    monoid: Monoid,
    tiles: TileSizes,
    dtype: DType,
    keepdims: bool,
    averages: int = 0,
) -> Any:
    operand = image_of("values", image)
    operation = record(Reduction((operand,), monoid, tiles, averages))
    dropped = operand.dropped | (set() if keepdims else tiles.keys() - {CHANNEL})
    channels = None if CHANNEL in tiles else operand.channels
    return value_of(operation.add_result(f"{caller}d", dtype, channels, dropped))


def _across_pixels(function: Any, image: Any, axis: Any, keepdims: bool, **options: Any) -> Any:
    """NumPy's `function`, which is one of `_STATISTICS`, over any axes of a whole image."""
    if others := options.keys() - ({"ddof"} if function in (np.var, np.std) else set()):
        raise LanguageError(
            f"np.{function.__name__} across pixels cannot be compiled with {min(others)}="
        )

    def over(value: Any, op: str, keep: bool = keepdims) -> Any:
        return reduce(value, op, axis, keep, None)

    return _STATISTICS[function](image, over, **options)


def _variance(image: Any, over: Callable[..., Any], ddof: int = 0) -> Any:
    if not all(fits_float(each.expr) for each in values_in(image)):
        image = unwrapped(image) - over(image, "min", True)  # exactly, before a float rounds it
    squares = (image - over(image, "mean", True)) ** 2
    if not ddof:
        return over(squares, "mean")
    return over(squares, "sum") / (over(where(squares > 0, 1, 1), "sum") - ddof)


def _plainly(op: str) -> Callable[..., Any]:
    return lambda image, over: over(image, op)


_STATISTICS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, op): _plainly(op) for op in ("sum", "mean", "min", "max")},
    np.amin: _plainly("min"),
    np.amax: _plainly("max"),
    np.average: _plainly("mean"),
    np.any: lambda image, over: over(image != 0, "or"),
    np.all: lambda image, over: over(image != 0, "and"),
    np.count_nonzero: lambda image, over: over(image != 0, "sum"),
    np.ptp: lambda image, over: over(image, "max") - over(image, "min"),
    np.var: _variance,
    np.std: lambda *args, **options: call_ufunc("sqrt", _variance(*args, **options)),
    np.linalg.norm: lambda image, over: call_ufunc("sqrt", over((image * 1.0) ** 2, "sum")),
}
for _function in _STATISTICS:
    register_reduction(_function, _across_pixels)
