"""Equalizing a picture's brightness. Holes and unseen pixels are not counted."""

import math
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media import alpha
from tilewise.media.picture import Pixels, cast, full_scale

_LUMA = 0.299, 0.587, 0.114
_CHANNELS: Any = "C"


def _black_and_white(img: Any, is_counted: Any) -> tuple[Any, Any]:
    """Those of the type. Signed and wide integers have their own, and floats may go beyond."""
    if img.dtype.kind == "u" and img.dtype.itemsize <= 2:
        return 0, full_scale(img.dtype)
    each = {"axis": "".join(letter for letter in img.layout if letter != "N"), "keepdims": True}
    low = tw.reduce(tw.where(is_counted, img * 1.0, math.inf), "min", **each)
    high = tw.reduce(tw.where(is_counted, img * 1.0, -math.inf), "max", **each)
    if img.dtype.kind == "f":
        return tw.minimum(low, 0), tw.maximum(high, 1)
    return low, tw.maximum(high, low + 1)


def _with_luma(colours: Any, old: Any, new: Any) -> Any:
    """Chroma shrinks only as far as keeps each channel from 0 to 1, so no hue changes."""
    chroma = colours - old
    room = tw.where(chroma > 0, 1 - new, new)
    shares = tw.where(abs(chroma) > room, room / abs(chroma), 1)
    return tw.clip(new + chroma * shares.min(axis=_CHANNELS, keepdims=True), 0, 1)


@tw.fuse
def equalized(img: Any, holes: Any = False, *, tiles: tw.Const) -> Any:
    """`tiles` is CLAHE's limit and grid, or None. Three channels are a colour; others are apart."""
    if img.dtype.kind == "b":
        return img
    is_counted = tw.isfinite(img) & (holes == 0)
    black, white = _black_and_white(img, is_counted)
    shades = tw.where(is_counted, (img - black) / (white - black), math.nan)
    is_colour = np.size(img, _CHANNELS) == 3
    old = shades
    if is_colour:
        parts = zip(np.unstack(shades, axis=_CHANNELS), _LUMA, strict=True)
        old = np.stack([sum(channel * weight for channel, weight in parts)], axis=_CHANNELS)
    new = tw.clahe(old, *tiles) if tiles else tw.equalize(old)
    new = _with_luma(shades, old, new) if is_colour else new
    return tw.stored_as(tw.where(tw.isnan(new), img, black + new * (white - black)), img.dtype)


def around_holes(pixels: Pixels, holes: Pixels, **keywords: Any) -> tuple[Pixels, Pixels]:
    return np.asarray(equalized(pixels, holes, **keywords)), holes


def without_unseen(apply: alpha.PixelFunction, pixels: Pixels) -> alpha.Split:
    """Keeps alpha, and the colours of wholly transparent pixels, which NaN hides from `apply`."""
    colours, opacity = alpha.colours_of(pixels), pixels[..., -1]
    is_seen = (opacity if colours.ndim < pixels.ndim else opacity[..., None]) > 0
    white = np.float32(full_scale(pixels.dtype))
    result = apply(np.where(is_seen, colours / white, np.float32(math.nan)))
    return cast(np.where(is_seen, result * white, colours), pixels.dtype), opacity
