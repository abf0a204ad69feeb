"""Filtering pictures that have transparency, so that the colours of unseen pixels stay unseen.

A `Treatment` takes a function, and pixels whose last channel is alpha. It returns the filtered
colours, and their alpha in the range of the pixels' type, or None if the result has none.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media.picture import Pixels, cast, full_scale

Split = tuple[Pixels, Pixels | None]
PixelFunction = Callable[[Pixels], Pixels]
Treatment = Callable[[PixelFunction, Pixels], Split]

_FLATNESS = 0.002


@tw.stencil(layout="...HWC")
def _multiplied(img: Any, opaque: tw.Const) -> Any:
    *colours, alpha = img[0, 0]
    return [colour * (alpha / opaque) for colour in colours] + [alpha * 1.0]


@tw.stencil(layout="...HWC")
def _divided(img: Any, opaque: tw.Const) -> Any:
    *colours, alpha = img[0, 0]
    return [tw.where(alpha > 0, colour / alpha * opaque, 0.0) for colour in colours] + [
        tw.clip(alpha * 1.0, 0, opaque)
    ]


def premultiplied(pixels: Pixels) -> Pixels:
    """Multiplies colours by alpha, in floats: rounding would cost faint pixels their colour."""
    return np.asarray(_multiplied(pixels, full_scale(pixels.dtype)))


def unpremultiplied(
    pixels: Pixels, like: np.dtype[Any], dtype: np.dtype[Any] | None = None
) -> Pixels:
    """Divides colours by alpha. `pixels` are in the range of the type `like`."""
    return np.asarray(_divided(pixels, full_scale(like), dtype=dtype))


def is_opaque(pixels: Pixels) -> bool:
    return bool(pixels[..., -1].min() >= full_scale(pixels.dtype))


def colours_of(pixels: Pixels) -> Pixels:
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[-1] == 2 else pixels[..., :-1])


def split(pixels: Pixels) -> Split:
    return colours_of(pixels), pixels[..., -1]


def joined(colours: Pixels, opacity: Pixels, like: np.dtype[Any], rank: int) -> Pixels:
    """Appends `opacity`, in the range of the type `like`, to make an array of `rank` axes."""
    if (opacity.dtype, like) != (colours.dtype, colours.dtype):
        scaled = opacity * np.float64(full_scale(colours.dtype) / full_scale(like))
        opacity = cast(scaled, colours.dtype)
    colours = colours if colours.ndim == rank else colours[..., None]
    return np.concatenate([colours, opacity[..., None]], axis=-1)


def filtered(apply: PixelFunction, pixels: Pixels, saturates: bool = True) -> Split:
    """Filters alpha along with the premultiplied colours."""
    result = apply(premultiplied(pixels))
    if result.shape[pixels.ndim - 1 :] != pixels.shape[-1:]:
        return result, None
    if result.dtype == np.bool_:
        result = result * pixels.dtype.type(full_scale(pixels.dtype))
    dtype = pixels.dtype if saturates or result.dtype == pixels.dtype else None
    return split(unpremultiplied(result, pixels.dtype, dtype))


def kept(apply: PixelFunction, pixels: Pixels) -> Split:
    """Filters the colours, and leaves alpha unchanged."""
    result, spatial = apply(colours_of(pixels)), pixels.shape[:-1]
    if result.shape[: len(spatial)] != spatial or result.ndim > pixels.ndim:
        raise tw.ArgumentError(
            "the result has another size, so the transparency cannot be kept; "
            "--filter-alpha gives it to the function too"
        )
    return result, pixels[..., -1]


def opaque(apply: PixelFunction, pixels: Pixels) -> Split:
    """Filters the colours of wholly opaque pixels. A result of another shape gets no alpha."""
    colours = colours_of(pixels)
    result = apply(colours)
    return result, pixels[..., -1] if result.shape == colours.shape else None


def kept_over_black(apply: PixelFunction, pixels: Pixels) -> Split:
    """Filters the colours as they look against black, and leaves alpha unchanged."""
    darkened = _multiplied(pixels, full_scale(pixels.dtype), dtype=pixels.dtype)
    return kept(apply, np.asarray(darkened))


def _kept_without_unseen(apply: PixelFunction, pixels: Pixels) -> Split:
    return kept(apply, pixels * (pixels[..., -1:] > 0))


def suited_to(apply: PixelFunction, pixels: Pixels) -> Treatment:
    """Chooses the treatment for an unknown function, by trying it on a flat picture.

    A function that leaves that picture unchanged only averages or moves pixels, so alpha goes with
    them. Any other, such as a gradient or a curve, would make nonsense of alpha.
    """
    shades = [*np.linspace(0.3, 0.9, pixels.shape[-1] - 1), 1]
    shade = (np.array(shades) * full_scale(pixels.dtype)).astype(pixels.dtype)
    flat = np.ascontiguousarray(np.broadcast_to(shade, pixels.shape))
    try:
        result = apply(flat)
    except tw.Error:  # it is written for colours alone
        return _kept_without_unseen
    along = functools.partial(filtered, saturates=result.dtype == pixels.dtype)
    is_alike = result.shape[pixels.ndim - 1 :] == shade.shape
    if is_alike and np.isclose(result, shade, rtol=_FLATNESS).all(axis=-1).mean() > 0.5:
        return along
    try:
        apply(colours_of(flat))
    except tw.Error:  # it names the fourth channel
        return along
    return _kept_without_unseen
