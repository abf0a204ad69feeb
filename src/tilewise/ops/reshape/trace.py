"""Tracing `tw.crop`, `tw.extend` and `tw.transpose`."""

from typing import Any, Literal

from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.ir.graph import AXES
from tilewise.ir.operations import Reframing
from tilewise.language.core.axes import array_axes, size_of
from tilewise.language.core.context import NeedsAnyShapes, current
from tilewise.language.core.images import image_of, record, value_of
from tilewise.language.core.values import result_type, stating, values_in
from tilewise.schedule.fusion import storage_type


def reframe(how: Literal["crop", "extend", "transpose"], img: Any, shape: Any) -> Any:
    axes = AXES[-current().rank :]
    if not any(each.varies for each in values_in(img)) or not set(axes) <= set(array_axes(img)):
        raise ArgumentTypeError(f"{how} takes an image with all the call's spatial axes")
    if not isinstance(shape, tuple) or len(shape) != len(axes):
        raise ArgumentError(
            f"{how} takes a tuple with a size, or None, for each of the {len(axes)} spatial axes"
        )
    trace = current()
    if trace.applied and not trace.any_shapes:  # the stencils so far may yet be broadcast
        raise NeedsAnyShapes
    trace.any_shapes = True
    sizes = {a: size_of("a size", n) for a, n in zip(axes, shape, strict=True) if n is not None}
    image = image_of("img", img)
    dtype = storage_type(image.dtype, image.values) if image.values else image.dtype
    operation = record(Reframing((image,), how, sizes, trace.longest_axis))
    result = operation.add_result(image.name, dtype, image.channels, image.dropped)
    return stating(value_of(result), result_type(img))


def transpose(img: Any) -> Any:
    if current().rank < 2:
        raise ArgumentError("transpose needs two spatial axes")
    return reframe("transpose", img, (None,) * current().rank)
