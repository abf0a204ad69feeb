"""Tracing `tw.scan`, `np.cumsum` and `tw.integral`, and their type rules."""

import itertools
from typing import Any

import numpy as np

from tilewise.dtypes import BOOL, F64, I64, U64, DType
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.ir import bounds
from tilewise.ir.graph import CHANNEL, Image
from tilewise.ir.monoids import Monoid
from tilewise.ir.operations import Integral, Scan
from tilewise.language.core import arithmetic
from tilewise.language.core.axes import array_axes, axis_number
from tilewise.language.core.context import current
from tilewise.language.core.images import image_of, record, require_image, value_of, window_on
from tilewise.language.core.values import (
    Value,
    Vector,
    deps_of,
    is_sequence,
    lossless_type,
    result_type,
    stating,
    unified,
)
from tilewise.language.definition import require_layout
from tilewise.language.monoid_tracing import closed_type, monoid_of, operand_for
from tilewise.language.numpy.axis_arguments import axes_named
from tilewise.language.numpy.on_images import ON_WHOLE_IMAGES, along_channels, as_image, taking_axis


def scan(x: Any, op: Any, axis: Any, exclusive: Any, identity: Any) -> Any:
    require_image("scan", x)
    if exclusive not in (False, True):
        raise ArgumentTypeError(f"scan: exclusive must be True or False, not {exclusive!r}")
    if (
        is_sequence(identity)
        and not is_sequence(x)
        and x.ndim > 1
        and not current().layout_confirmed
    ):
        require_layout("HW".rjust(x.ndim - 1, "N")[1 - x.ndim :] + "C")
    if isinstance(axis, str) and axis == "C" and not is_sequence(x):  # it is its one channel
        totals = scan(Vector([x]), op, axis, exclusive, identity)
        return stating(totals.items[0], totals.stated)
    if axis is None and x.ndim - (is_sequence(identity) and is_sequence(x)) > 1:
        raise ArgumentError(f"scan: the array has {x.ndim} axes, so say which with axis=")
    first = int(array_axes(x)[:1] == (CHANNEL,))
    number = axis_number("scan", x, first if axis is None else axis)
    x = operand_for(op, x)
    image = image_of("values", x)
    channels = None if number == CHANNEL else image.channels
    held, stated = _types(x, op, identity, channels)
    monoid = monoid_of("scan", op, identity, held, channels)
    if number == CHANNEL and not current().alike:
        return stating(_over_channels(x, monoid, held, exclusive), stated)
    operation = record(Scan((image,), monoid, number, bool(exclusive)))
    return stating(_result(operation, held), stated)


def integral(img: Any) -> Any:
    require_image("integral", img)
    window_on("img", img, current().border)  # refuses what lacks a spatial axis
    img = operand_for("sum", img)
    image, pixel, asked = image_of("img", img), lossless_type(img), current().asked[0]
    held = default = F64 if pixel.is_float else _wide_type(pixel)
    guarded = None
    if asked is not None and not asked.is_float and asked is not default:
        if pixel.is_float:
            raise ArgumentError(
                f"integral: a sum of floats could overflow {asked}; ask for a float type, or "
                "convert the image first"
            )
        guarded = asked.name, asked.limits, bounds.hull(*(v.expr.bounds for v in unified(img)))
        held = asked if asked.size >= 4 else default
    elif asked is not None and asked.is_float and (pixel.is_float or pixel.size == 8):
        held = max(
            asked.arithmetic, pixel.arithmetic if pixel.is_float else F64, key=lambda t: t.size
        )
    monoid = monoid_of("integral", "sum", None, held, image.channels)
    return _result(record(Integral((image,), monoid, guarded)), held)


def _result(operation: Scan | Integral, dtype: DType) -> Any:
    operand: Image = operation.operands[0]
    return value_of(operation.add_result(operation.kind, dtype, operand.channels, operand.dropped))


def _wide_type(pixel: DType) -> DType:
    return U64 if pixel.kind == "u" else I64


def _types(x: Any, op: Any, identity: Any, channels: int | None) -> tuple[DType, DType]:
    """The type to compute in, and the type to store in."""
    pixel, stated, asked = lossless_type(x), result_type(x), current().asked[0]
    is_sum = isinstance(op, str) and op == "sum"
    if not (is_sum or callable(op)):
        return pixel, stated
    if asked is F64 or (asked and asked.is_float and not pixel.is_float and pixel.size == 8):
        return F64, F64
    if pixel.is_float:
        return pixel, stated if stated.is_float else pixel
    if asked is not None and asked.size >= 4 and asked.is_integer:
        pixel = asked
    elif is_sum:
        pixel = _wide_type(pixel)
    elif asked is not None and asked.is_float:
        pixel = asked.arithmetic
    held = pixel if is_sum else closed_type(op, identity, pixel, channels)
    return held, held


def _over_channels(x: Any, monoid: Monoid, dtype: DType, exclusive: bool) -> Vector:
    """Scans along the channels. Those that mix are separate values, so this is pointwise."""
    values = unified(x)
    held = BOOL if dtype is BOOL else monoid.dtype
    elements = [(arithmetic.astype(each.scalar, held).expr,) for each in values]
    totals = [*itertools.accumulate(elements, monoid)]
    totals = [monoid.identity, *totals[:-1]] if exclusive else totals
    return Vector(Value(arithmetic.stored(each, dtype), deps_of(values)) for (each,) in totals)


@taking_axis
def _cumsum(function: Any, image: Any, axis: Any, **options: Any) -> Any:
    image = as_image(image, axis)
    if options or len(axes := axes_named(function, image, axis)) != 1 or axes == (CHANNEL,):
        return along_channels(function)(image, axis=axis, **options)
    with current().having(asked=(None,)):
        return scan(image, "sum", array_axes(image).index(axes[0]), False, None)


ON_WHOLE_IMAGES[np.cumsum] = _cumsum(np.cumsum)
