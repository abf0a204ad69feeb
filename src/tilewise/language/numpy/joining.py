"""`np.concatenate`, `np.stack` and their kin on whole images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.dtypes import DType, promoted
from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir.graph import CHANNEL, Border
from tilewise.language.core.axes import array_axes, like_of
from tilewise.language.core.broadcasting import lined_up
from tilewise.language.core.context import current
from tilewise.language.core.domains import domain_like, position_on
from tilewise.language.core.lengths import are_equal, length_of, require, shape_in_this_call
from tilewise.language.core.movement import as_image, pixel_of
from tilewise.language.core.protocols import refusal
from tilewise.language.core.rearranging import renumbered, shared_axes
from tilewise.language.core.values import (
    Symbolic,
    is_sequence,
    is_whole,
    stated_type,
    stating,
    where,
)
from tilewise.language.core.whole_images import channels, copy_of
from tilewise.language.numpy.axis_arguments import (
    axis_named,
    expanded,
    new_places,
    permuted,
    with_rank,
)
from tilewise.language.numpy.on_pixels import Overload


def _images(name: str, arrays: Any) -> list[Any]:
    images = list(arrays)
    if not all(is_whole(each) and isinstance(each, Symbolic) for each in images):
        raise LanguageError(
            f"np.{name} cannot be compiled with a list or a constant among whole images; pass it "
            "as an argument, or use np.pad or np.full_like"
        )
    return images


def _require_same_shape(name: str, images: Sequence[Any], but: int | None = None) -> None:
    """Refuses images that differ in rank, or in length anywhere `but` at that place."""

    def error() -> ArgumentError:
        shapes = ", ".join(str(shape_in_this_call(each)) for each in images)
        rule = "the same shape" + ("" if but is None else f" except along axis {but}")
        return ArgumentError(f"np.{name}: all the input arrays must have {rule}, not {shapes}")

    first, *others = images
    for other in others:
        require(len(array_axes(first)) == len(array_axes(other)), error)
        for place, (a, b) in enumerate(zip(array_axes(first), array_axes(other), strict=True)):
            require(place == but or are_equal(length_of(first, a), length_of(other, b)), error)


def _common_type(images: Sequence[Any]) -> DType | None:
    """NumPy's type for a join, unless that is wider than the type of the arithmetic."""
    stated = {stated_type(each) for each in images}
    types = [each for each in stated if each]
    if len(stated) == 1 or len(types) < len(stated):
        return stated.pop() if len(stated) == 1 else None
    common = promoted(*types)
    return common if common.is_integer or common in stated else None


def _as_channels(name: str, planes: Sequence[Any]) -> Any:
    """The image whose channels are `planes`. A number, or a single value, fills its channel."""
    if current().any_shapes and (images := [e for e in planes if is_whole(e) and array_axes(e)]):
        _require_same_shape(name, images)
    return copy_of(list(lined_up(*planes)))


def _with_channels_at(image: Any, place: int) -> Any:
    axes = [axis for axis in array_axes(image) if axis != CHANNEL]
    return permuted(image, [*axes[:place], CHANNEL, *axes[place:]])


def _joined(name: str, images: Sequence[Any], place: int) -> Any:
    """`images` end to end along the axis at `place`."""
    _require_same_shape(name, images, but=place)
    if len({array_axes(each) for each in images}) > 1:
        axes = shared_axes(images)
        images = [renumbered(each, axes) for each in images]
    axis = array_axes(images[0])[place]
    if axis == CHANNEL:
        planes = [channel for each in images for channel in channels(each)]
        return _with_channels_at(_as_channels(name, planes), place)
    here, end, pixel = position_on(axis), 0, None
    for image in images:
        start, length = end, length_of(image, axis)
        if are_equal(length, 0):  # it has no pixel to read, but has a say in the type
            part = _zero_like(image)
        else:
            part = pixel_of(image, {axis: here - start}, Border("nearest"))
        pixel, end = part if pixel is None else where(here < start, pixel, part), start + length
    like = domain_like(name, like_of(images[0]), {axis: end})
    return as_image(name, stating(pixel, _common_type(images)), like)


def _zero_like(image: Any) -> Any:
    return pixel_of(image, {}, Border("constant"))


def concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> Any:
    images = _images("concatenate", arrays)
    if dtype is not None:
        images = [each.astype(dtype) for each in images]
    number = axis_named(np.concatenate, images[0], axis)
    if isinstance(axis, str) and number == CHANNEL:
        return _as_channels("concatenate", [plane for each in images for plane in channels(each)])
    return _joined("concatenate", images, array_axes(images[0]).index(number))


def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    images = [stack(e) if isinstance(e, list | tuple) and is_whole(e) else e for e in arrays]
    if any(map(is_sequence, images)):
        images = _images("stack", images)
        _require_same_shape("stack", images)
        (place,) = new_places(np.stack, images[0], axis)
        result = _joined("stack", [expanded(each, [place]) for each in images], place)
    elif is_whole(images):
        result = _as_channels("stack", images)
        (place,) = new_places(np.stack, channels(result)[0], axis)
        result = _with_channels_at(result, place)
    else:
        raise refusal("np.stack with these arguments")
    return result if dtype is None else result.astype(dtype)


def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    images = [with_rank(each, 1) for each in _images("hstack", tup)]
    return concatenate(images, min(len(array_axes(images[0])) - 1, 1), dtype=dtype)


def _vstack(tup: Any, *, dtype: Any = None) -> Any:
    return concatenate([with_rank(each, 2) for each in _images("vstack", tup)], dtype=dtype)


def _dstack(tup: Any) -> Any:
    images = [with_rank(each, 2) for each in _images("dstack", tup)]
    return concatenate([e if len(array_axes(e)) > 2 else expanded(e, [2]) for e in images], 2)


JOINING: dict[Any, Overload] = {
    np.concatenate: concatenate,
    np.stack: stack,
    np.hstack: _hstack,
    np.vstack: _vstack,
    np.dstack: _dstack,
}
