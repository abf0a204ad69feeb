"""Filtering pictures that have transparency, so that the colours of unseen pixels stay unseen.

Each treatment takes a filter, pixels whose last channel is alpha, and the file's store. It gives
the filtered pixels and whether they end in alpha too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media.picture import Pixels, full_scale
from tilewise.media.storing import Store

Filter = Callable[[Pixels], Pixels]
Treatment = Callable[[Filter, Pixels, Store], tuple[Pixels, bool]]


@tw.stencil(layout="HWC")
def _multiplied(img: Any, opaque: tw.Const) -> Any:
    *colours, alpha = img[0, 0]
    return [colour * (alpha / opaque) for colour in colours] + [alpha * 1.0]


@tw.stencil(layout="HWC")
def _divided(img: Any, opaque: tw.Const) -> Any:
    *colours, alpha = img[0, 0]
    return [tw.where(alpha > 0, colour / alpha * opaque, 0.0) for colour in colours] + [
        tw.clip(alpha * 1.0, 0, opaque)
    ]


@tw.stencil
def _scaled(opacity: Any, scale: float) -> Any:
    return opacity[0, 0] * scale


def multiplied(pixels: Pixels) -> Pixels:
    """As floats, since faint pixels would lose their colour to rounding."""
    return np.asarray(_multiplied(pixels, full_scale(pixels.dtype)))


def divided(pixels: Pixels, like: np.dtype[Any], dtype: np.dtype[Any] | None = None) -> Pixels:
    """`pixels` are in the range of the type `like`."""
    return np.asarray(_divided(pixels, full_scale(like), dtype=dtype))


def is_opaque(pixels: Pixels) -> bool:
    return bool(pixels[..., -1].min() >= full_scale(pixels.dtype))


def colours_of(pixels: Pixels) -> Pixels:
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[-1] == 2 else pixels[..., :-1])


def filtered(apply: Filter, pixels: Pixels, store: Store) -> tuple[Pixels, bool]:
    """Alpha is filtered along with the premultiplied colours."""
    if is_opaque(pixels):
        return kept(apply, pixels, store)
    result = apply(multiplied(pixels))
    if result.shape[2:] != pixels.shape[2:]:
        return store.fitted(result, pixels.dtype), False
    if result.dtype == pixels.dtype:  # a filter that asks for the input's type means to saturate
        result = divided(result, pixels.dtype, pixels.dtype)
    elif result.dtype != np.bool_:
        result = divided(result, pixels.dtype)
    return store.converted(result, pixels.dtype), True


def kept(apply: Filter, pixels: Pixels, store: Store) -> tuple[Pixels, bool]:
    """Only the colours are filtered."""
    colours = colours_of(pixels)
    result = store.fitted(apply(colours), pixels.dtype)
    if result.shape != colours.shape and is_opaque(pixels):
        return result, False
    if result.shape[:2] != pixels.shape[:2] or result.ndim > 3:
        raise tw.ArgumentError("the result has another size, so the transparency cannot be kept")
    if result.dtype == np.bool_:
        result = store.converted(result, pixels.dtype)
    opacity = pixels[..., -1]
    if result.dtype != pixels.dtype:
        scale = full_scale(result.dtype) / full_scale(pixels.dtype)
        opacity = _scaled(opacity.astype(np.float64), scale, dtype=result.dtype)
    return np.dstack([result, opacity]), True


def kept_over_black(apply: Filter, pixels: Pixels, store: Store) -> tuple[Pixels, bool]:
    """Only the colours are filtered, as they look against black."""
    darkened = _multiplied(pixels, full_scale(pixels.dtype), dtype=pixels.dtype)
    return kept(apply, np.asarray(darkened), store)
