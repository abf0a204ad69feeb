"""Tracing `tw.reduce` and `tw.tile_reduce`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import BOOL, I64, U32, U64, DType
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.ir import bounds, build
from tilewise.ir.graph import AXES, CHANNEL
from tilewise.ir.monoids import Monoid, built_in
from tilewise.ir.operations import Reduction, TileSizes
from tilewise.language.arithmetic import Scalar, fits_float, nearest_quotient, stored
from tilewise.language.axes import axis_numbers
from tilewise.language.context import ChannelsMix, current
from tilewise.language.extents import array_axes
from tilewise.language.images import channels_of, image_of, value_of
from tilewise.language.monoids import closed_type, monoid_of, operand_for
from tilewise.language.operations import record, require_image
from tilewise.language.values import (
    Value,
    Vector,
    elementwise,
    leaves,
    result_type,
    sources_of,
    stating,
    unified,
)

_NAMES = ("sum", "mean", "min", "max", "or", "and", "xor")


class _Types(NamedTuple):
    combined: DType
    """That the pixels are combined in."""
    result: DType
    stored: DType
    """Of the result, if a function returns it."""


def tile_reduce(image: Any, tile: Any, op: Any, identity: Any) -> Any:
    _check("tile_reduce", image, op)
    axes = [axis for axis in array_axes(image) if axis in AXES]
    sizes = list(tile) if np.iterable(tile) and not isinstance(tile, str) else [tile] * len(axes)
    if len(sizes) != len(axes):
        raise ArgumentError(
            f"tile_reduce: tile is a number, or one for each of the {len(axes)} spatial axes of "
            f"layout {image.layout}, not {tile!r}"
        )
    if any(isinstance(each, bool) or not isinstance(each, numbers.Integral) for each in sizes):
        raise ArgumentTypeError(f"tile_reduce: a tile's sizes are integers, not {tile!r}")
    if min(sizes, default=1) < 1:
        raise ArgumentError(f"tile_reduce: a tile's sizes are at least 1, not {tile!r}")
    longest = current().longest_axis
    tiles = {a: min(int(n), longest) for a, n in zip(axes, sizes, strict=True) if n > 1}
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
    own, reach = values[0].expr.dtype, bounds.hull(*(each.expr.bounds for each in values))
    if own.is_float:
        held = max(own, working, key=lambda dtype: dtype.size)
        return _Types(held, held, stated if stated.is_float or op in ("min", "max") else held)
    if op == "mean":  # exactly, unless the sum could wrap
        return _Types(
            I64 if bounds.magnitude(reach) <= U32.limits[1] else working, working, working
        )
    if op == "sum":
        held = U64 if own is U64 else I64
        return _Types(held, held, U64 if stated.kind == "u" else I64)
    held = stated if own is not BOOL and stated.is_integer and stated.holds(reach) else own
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
        averages, values = len(values), [_folded(monoid, values)]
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
    """Whether its sum is exact, and its mean has more digits than the working float."""
    exprs = [each.expr for each in unified(image)]
    is_summed = all(bounds.magnitude(each.bounds) <= U32.limits[1] for each in exprs)
    return is_summed and not all(map(fits_float, exprs))


def _as(value: Value, dtype: DType) -> Value:
    """In a type that holds it."""
    return Value(stored(build.cast(value.expr, dtype.arithmetic), dtype), value.sources)


def _folded(monoid: Monoid, planes: Sequence[Value]) -> Value:
    own = planes[0].expr.dtype
    if monoid.name == "sum" and not own.is_float:
        low, high = bounds.hull(*(each.expr.bounds for each in planes))
        fits = own is not BOOL and own.holds((low * len(planes), high * len(planes)))
        monoid = built_in("sum", own if fits else monoid.dtype, 1)
    (value,) = monoid.tree([[build.cast(each.expr, monoid.dtype)] for each in planes])
    return Value(Scalar(value, planes[0].scalar.wraps), sources_of(planes))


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
