"""Moving a whole image's pixels. Each movement is a stage that reads through index maps."""

from collections.abc import Callable, Mapping
from typing import Any

from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir.graph import AXES, BATCH, COLUMN, ROW, Border, Image
from tilewise.language.core.axes import array_axes, dropped_by, like_of
from tilewise.language.core.context import PIXEL, current
from tilewise.language.core.domains import domain_like, extent_like, position_on, require_any_shapes
from tilewise.language.core.images import Window, channels_of, source_of
from tilewise.language.core.values import (
    Value,
    as_stored,
    as_value,
    broadcast,
    is_sequence,
    result_type,
    stated_type,
    stating,
    unified,
    values_in,
)


def pixel_of(image: Any, positions: Mapping[int, Any], border: Border | None = None) -> Any:
    """The pixel of a whole image at `positions` by axis, and at its own position on the others.

    Without a `border`, the positions must lie inside the image.
    """
    require_any_shapes()
    if current().stencil_depth:
        raise LanguageError("a stencil sees one pixel; move whole images in a @tw.fuse function")
    own = {axis: position_on(axis) for axis in array_axes(image) if axis in AXES}
    current().has_samples |= any(axis >= BATCH for axis in positions)

    def gathered(each: Any) -> Any:
        source = source_of("img", each, border or Border("nearest"))
        return source.gather({**own, **positions}, is_inside=border is None)

    return _keeping_type(gathered, image)


def as_image(name: str, pixel: Any, like: frozenset[Image]) -> Any:
    """The whole image, with the shape of `like`, whose pixels are `pixel`."""

    def stage_of(each: Any) -> Any:
        sized = broadcast(lambda value: Value(as_value(value).scalar, like | {PIXEL}), each)
        return _centre(source_of(name, sized, Border()))

    return _keeping_type(stage_of, pixel)


def staged(name: str, image: Any) -> Any:
    """`image` as a stage of its own size, in the type that it would be stored in."""
    if current().any_shapes and unified(image)[0].scalar.rounded:
        return stating(as_image(name, image, like_of(image)), result_type(image))
    return source_of(name, image, Border()).whole()


def relaid(name: str, image: Any, like: frozenset[Image]) -> Any:
    """`image` with the order and dropped axes of `like`, which has the same extents."""
    require_any_shapes()

    def stage_of(each: Any) -> Any:
        values = unified(_centre(source_of(name, each, Border())))
        exprs, channels = tuple(value.expr for value in values), channels_of(each)
        stage = Image(name, exprs[0].dtype, channels, exprs, like, dropped_by(like))
        stage = current().memo.setdefault((exprs, channels, like), stage)
        return _centre(Window(name, stage, Border(), result_type(each), values[0].scalar))

    return _keeping_type(stage_of, image)


def _centre(window: Window) -> Any:
    return window[(0,) * current().rank]


def _keeping_type(move: Callable[[Any], Any], image: Any) -> Any:
    """`move(image)`, of the same type. The integers beside any fractions are moved as well."""

    def paired(value: Value, whole: Value) -> Value:
        rounded = None if whole.expr.dtype.is_float else whole.scalar
        return Value(value.scalar._replace(rounded=rounded), value.deps)

    result = move(image)
    if unified(image)[0].scalar.rounded:
        result = broadcast(paired, result, move(as_stored(image)))
    return stating(result, stated_type(image))


def moved(
    name: str,
    image: Any,
    extents: Mapping[int, Any],
    positions: Mapping[int, Any],
    border: Border | None = None,
) -> Any:
    """`image` with new `extents` on some axes, each pixel being `pixel_of` it at `positions`."""
    pixel = pixel_of(image, positions, border)
    return as_image(name, pixel, domain_like(name, like_of(image), extents))


def _spatial_extents(name: str, image: Any) -> dict[int, Any]:
    axes = AXES[-current().rank :]
    if not any(each.varies for each in values_in(image)) or not set(axes) <= set(array_axes(image)):
        raise ArgumentTypeError(f"{name} takes an image with all the call's spatial axes")
    return {axis: extent_like(like_of(image), axis) for axis in axes}


def reframed(name: str, image: Any, shape: Any, choose: Any, border: Border | None) -> Any:
    """The top left of `image`, with the sizes that `choose` picks from its own and `shape`'s."""
    own = _spatial_extents(name, image)
    if not is_sequence(shape) or len(shape) != len(own):
        raise ArgumentError(
            f"{name} takes a tuple with a size, or None, for each of the {len(own)} spatial axes"
        )
    asked = {axis: size for axis, size in zip(own, shape, strict=True) if size is not None}
    domain_like(name, like_of(image), asked)  # which checks the sizes
    return moved(name, image, {axis: choose(own[axis], n) for axis, n in asked.items()}, {}, border)


def transposed(image: Any) -> Any:
    if current().rank < 2:
        raise ArgumentError("transpose needs two spatial axes")
    extents, swaps = _spatial_extents("transpose", image), {ROW: COLUMN, COLUMN: ROW}
    positions = {axis: position_on(other) for axis, other in swaps.items()}
    return moved("transpose", image, {a: extents[other] for a, other in swaps.items()}, positions)
