"""NumPy's functions of arrays on whole images. Any that is not registered here is refused.

Work along the channels uses the overload in `on_pixels.py`, run as it is in a stencil.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.ir.graph import AXES, CHANNEL
from tilewise.language.core.axes import array_axes, describe, dropped_by, like_of
from tilewise.language.core.broadcasting import lined_up
from tilewise.language.core.lengths import length_of
from tilewise.language.core.protocols import refusal
from tilewise.language.core.values import (
    Symbolic,
    Vector,
    concrete,
    is_sequence,
    is_whole,
    items_of,
)
from tilewise.language.core.whole_images import channels, copy_of, on_pixels, view_of
from tilewise.language.numpy.axis_arguments import axes_named
from tilewise.language.numpy.joining import JOINING, stack
from tilewise.language.numpy.on_pixels import ON_SYMBOLIC_ARGUMENTS as ON_PIXELS
from tilewise.language.numpy.on_pixels import Overload


def _require_channels(function: Any, image: Any, axis: Any) -> None:
    """Refuses any axis but the channels. With `axis="C"`, a grey image is its one channel."""
    if axes_named(function, image, axis) != (CHANNEL,) and axis not in ("C", ("C",)):
        raise LanguageError(
            f"on a whole image np.{function.__name__} takes channels only, and here it would "
            f"work across the pixels of {describe(image)}; apply it before the call and pass the "
            "result in, or after the call"
        )


def taking_axis(overload: Overload) -> Callable[[Any], Overload]:
    """Calls `overload(function, image, axis, **others)`, with NumPy's default for the axis."""

    def call(function: Any, /, *args: Any, **options: Any) -> Any:
        signature = inspect.signature(function)
        arguments = signature.bind(*args, **options).arguments
        image = arguments.pop(next(iter(signature.parameters)))
        if not is_whole(image):
            raise refusal(f"np.{function.__name__} with these arguments")
        axis = arguments.pop("axis", signature.parameters["axis"].default)
        complaint = f"only the first argument of np.{function.__name__} can depend on the pixels"
        if is_whole(list(arguments.values())) and function is not np.average:
            raise LanguageError(complaint)
        others = {name: value for name, value in arguments.items() if value is not None}
        return overload(function, image, concrete(axis, complaint), **others)

    return lambda function: functools.partial(call, function)


def as_image(image: Any, axis: Any = None) -> Any:
    """Stacks a list of images as NumPy would, with its items on the first axis."""
    return image if isinstance(image, Symbolic) else stack(image, "C" if axis == "C" else 0)


@taking_axis
def _reducing(
    function: Any, image: Any, axis: Any, keepdims: Any = False, dtype: Any = None, **options: Any
) -> Any:
    if dtype is not None:
        convert = functools.partial(Symbolic.astype, dtype=dtype)
        image = convert(image) if isinstance(image, Symbolic) else [*map(convert, image)]
        return convert(_reducing(function)(image, axis=axis, keepdims=keepdims, **options))
    if is_whole(weights := options.get("weights")) and _has_pixels(weights):
        raise LanguageError("write (img * weights).sum(axis) / weights.sum(axis) instead")
    if isinstance(image, list | tuple) and axis == 0 and not keepdims:
        return on_pixels(ON_PIXELS[function], lined_up(*image), axis=0, **options)
    image, keepdims = as_image(image, axis), bool(keepdims)
    axes = axes_named(function, image, axis)
    is_pointwise = axes == (CHANNEL,) and not (keepdims or dropped_by(like_of(image)) & set(AXES))
    is_several = is_sequence(options.get("q"))
    is_pointwise = is_pointwise and not is_several
    needs_pixel_overload = axes == (CHANNEL,) and options.keys() - {"ddof"} and not is_several
    across_pixels = _ACROSS_PIXELS.get(function)
    if across_pixels and not (is_pointwise or needs_pixel_overload or (not axes and axis == "C")):
        return across_pixels(function, image, axis, keepdims, **options)
    _require_channels(function, image, axis)
    result = on_pixels(ON_PIXELS[function], Vector(channels(image)), axis=0, **options)
    return Vector([result]) if keepdims and axes else result


@taking_axis
def along_channels(function: Any, image: Any, axis: Any, **options: Any) -> Any:
    image = as_image(image, axis)
    _require_channels(function, image, axis)
    result = on_pixels(ON_PIXELS[function], Vector(channels(copy_of(image))), axis=0, **options)
    return _with_axes_of(image, result)


def _with_axes_of(image: Any, result: Any) -> Any:
    """`result`, made grey again if `image` was a grey image that stood for its one channel."""
    if is_sequence(result) and not items_of(result):
        raise LanguageError("this leaves no channels, and an image has at least one")
    stays_grey = not is_sequence(image) and is_sequence(result) and len(items_of(result)) == 1
    return channels(result)[0] if stays_grey else result


@taking_axis
def moving_channels(function: Any, image: Any, axis: Any, **options: Any) -> Any:
    """Runs `function` on the channels' indices, which also shows whether it returns a view."""
    image = as_image(image, axis)
    _require_channels(function, image, axis)
    numbers = np.arange(len(channels(image)))
    known = {name: concrete(value, "") for name, value in options.items()}

    def taken(indices: Any) -> Any:
        view = _with_axes_of(image, view_of(image, indices))
        is_view = function is np.unstack or np.shares_memory(indices, numbers)
        return view if is_view and array_axes(view) else copy_of(view)

    moved = function(numbers, axis=0, **known)
    return type(moved)(map(taken, moved)) if isinstance(moved, list | tuple) else taken(moved)


def _array(object: Any, dtype: Any = None) -> Any:
    image = as_image(object)
    return copy_of(image) if dtype is None else image.astype(dtype)


def _asarray(a: Any, dtype: Any = None) -> Any:
    is_as_asked = isinstance(a, Symbolic) and (dtype is None or a.dtype == dtype)
    return a if is_as_asked else _array(a, dtype)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    if not is_whole(a):
        raise refusal("np.full_like of a constant")
    return ON_PIXELS[np.full_like](*lined_up(as_image(a), fill_value), dtype)


def _size(a: Any, axis: Any = None) -> Any:
    if axis is None:
        raise LanguageError("np.size cannot take a whole image; use img.shape or img.layout")
    axes = axes_named(np.size, image := as_image(a, axis), axis)
    return math.prod(len(channels(image)) if n == CHANNEL else length_of(image, n) for n in axes)


def _elementwise(function: Any) -> Overload:
    def call(*args: Any, **options: Any) -> Any:
        def overload(lined: Any) -> Any:
            named = dict(zip(options, lined[len(args) :], strict=True))
            return ON_PIXELS[function](*lined[: len(args)], **named)

        return on_pixels(overload, lined_up(*args, *options.values()))

    return call


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, count = list(condlist), len(condlist)
    lined = lined_up(default, *conditions, *choicelist)
    return copy_of(ON_PIXELS[np.select](lined[1 : count + 1], lined[count + 1 :], lined[0]))


def _of_one_image(function: Any, index: int = 0) -> Overload:
    """Overloads a function whose argument at `index` is its only image."""

    def call(*args: Any, **options: Any) -> Any:
        others = [*args[:index], *args[index + 1 :], *options.values()]
        if len(args) <= index or any(is_whole(each) and _has_pixels(each) for each in others):
            raise refusal(f"np.{function.__name__} with these arguments")
        image = as_image(args[index]) if is_whole(args[index]) else args[index]
        return copy_of(ON_PIXELS[function](*args[:index], image, *args[index + 1 :], **options))

    return call


def _has_pixels(image: Any) -> bool:
    return bool(set(array_axes(image)) - {CHANNEL})


_REDUCTIONS = (
    np.prod, np.median, np.quantile, np.percentile, np.argmin, np.argmax, np.nanmin, np.nanmax,
    np.nansum, np.nanmean, np.nanprod, np.nanvar, np.nanstd, np.nanmedian, np.nanquantile,
    np.nanpercentile, np.nanargmin, np.nanargmax,
)  # fmt: skip

ON_WHOLE_IMAGES: dict[Any, Overload] = {
    **{each: _reducing(each) for each in _REDUCTIONS},
    **{each: along_channels(each) for each in (np.sort, np.argsort, np.cumprod)},
    **{each: along_channels(each) for each in (np.nancumsum, np.nancumprod)},
    np.delete: moving_channels(np.delete),
    **{each: _elementwise(each) for each in (np.where, np.clip, np.isclose)},
    **{each: _of_one_image(each) for each in (np.round, np.around, np.nan_to_num)},
    **{each: _of_one_image(each) for each in (np.zeros_like, np.ones_like, np.empty_like)},
    **{each: _of_one_image(each) for each in (np.interp, np.digitize)},
    **{each: _of_one_image(each, 1) for each in (np.searchsorted, np.polyval)},
    np.unravel_index: lambda indices, shape: ON_PIXELS[np.unravel_index](as_image(indices), shape),
    np.select: _select,
    np.allclose: lambda *args, **options: np.all(np.isclose(*args, **options)),
    np.full_like: _full_like,
    np.array: _array,
    np.copy: lambda a: _array(a),
    **dict.fromkeys((np.asarray, np.asanyarray), _asarray),
    **JOINING,
    np.ndim: lambda a: len(array_axes(as_image(a))),
    np.size: _size,
}
"""The overloads by NumPy function. Operations add theirs, such as `np.cumsum` and `np.dot`."""
_ACROSS_PIXELS: dict[Any, Overload] = {}


def register_reduction(function: Any, across_pixels: Overload) -> None:
    """Adds a reduction that works along any axes, and not only along the channels.

    `across_pixels` is called as `(function, image, axis, keepdims, **options)`.
    """
    ON_WHOLE_IMAGES[function], _ACROSS_PIXELS[function] = _reducing(function), across_pixels
