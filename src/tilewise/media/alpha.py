"""Filtering pictures that have transparency, so that the colours of unseen pixels stay unseen.

Each treatment takes a filter and pixels whose last channel is alpha, and gives the filtered pixels
and whether they end in alpha too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media.picture import Pixels, full_scale

Filter = Callable[[Pixels], Pixels]
Treatment = Callable[[Filter, Pixels], tuple[Pixels, bool]]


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


def multiplied(pixels: Pixels) -> Pixels:
    """As floats, since faint pixels would lose their colour to rounding."""
    return np.asarray(_multiplied(pixels, full_scale(pixels.dtype)))


def divided(pixels: Pixels, dtype: np.dtype[Any]) -> Pixels:
    return np.asarray(_divided(pixels, full_scale(dtype), dtype=dtype))


def is_opaque(pixels: Pixels) -> bool:
    return bool(pixels[..., -1].min() >= full_scale(pixels.dtype))


def colours_of(pixels: Pixels) -> Pixels:
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[-1] == 2 else pixels[..., :-1])


def filtered(apply: Filter, pixels: Pixels) -> tuple[Pixels, bool]:
    """Alpha is filtered along with the premultiplied colours."""
    if is_opaque(pixels):
        return kept(apply, pixels)
    result = apply(multiplied(pixels))
    return (
        (divided(result, pixels.dtype), True) if result.shape == pixels.shape else (result, False)
    )


def kept(apply: Filter, pixels: Pixels) -> tuple[Pixels, bool]:
    """Only the colours are filtered."""
    colours = colours_of(pixels)
    result = apply(colours)
    if result.shape != colours.shape and is_opaque(pixels):
        return result, False
    if result.dtype == np.bool_:
        result = result * pixels.dtype.type(full_scale(pixels.dtype))
    return np.dstack([result, pixels[..., -1]]), True


def kept_over_black(apply: Filter, pixels: Pixels) -> tuple[Pixels, bool]:
    """Only the colours are filtered, as they look against black."""
    return kept(
        apply, np.asarray(_multiplied(pixels, full_scale(pixels.dtype), dtype=pixels.dtype))
    )
