"""Keeping a float's rounding out of the filters' results.

An average of equal values is that value, and 32-bit integers keep the bits that a float32 lacks.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import along

_HALF = 1 << 16
_FRACTION_BITS, _WEIGHT_BITS = 8, 22
"""With a pixel's 32 bits and a sign, a weighted sum takes 63."""


def is_flat(mean: Any, img: Any, roundings: float) -> Any:
    """Whether `mean` differs from `img` by no more than about `roundings` rounding errors."""
    return tw.lerp(img * 1.0, mean, 1 / roundings) == img * 1.0


def settled(mean: Any, img: Any, roundings: float) -> Any:
    """An average of `img`, or the pixel itself where the two differ by only `roundings`."""
    return tw.where(is_flat(mean, img, roundings), img, mean)


def as_integer_average(mean: Any, img: Any, roundings: float, rounded: Any = None) -> Any:
    """Stores an integer image's average. Only the unrounded value needs `settled`."""
    if rounded is None and img.dtype.kind in "iu":
        if img.dtype.itemsize == 8:
            own = tw.cast(img, img.dtype)
            rounded = tw.where(is_flat(mean, img, roundings), own, tw.cast(mean, img.dtype))
        elif img.dtype.itemsize < 4:
            rounded = tw.cast(mean, img.dtype)
    return tw.stored_as(settled(mean, img, roundings), img.dtype, rounded)


def summing_to_one(weights: Any) -> Any:
    """Normalizes weights so that their running float sum, and a blur of 0 to 1, stay within 1."""
    weights = (weights / weights.sum()).astype(tw.float_type())
    while (excess := np.cumsum(weights)[-1] - 1) > 0:
        weights[len(weights) // 2] -= excess
    return weights


def linear_in(img: Any, apply: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
    """Each result of a linear filter as a float, and as an integer where that has more digits.

    Wide integers are filtered in two halves, so that a small difference of large ones is right.
    """

    def each(results: Any) -> Any:
        return results if isinstance(results, tuple) else (results,)

    if tw.fits_float(img):
        return [(result, None) for result in each(apply(img))]
    cval, filtered = tw.border()[1], tw.fuse(apply)
    high_cval = round(cval / _HALF) if math.isfinite(cval) else 0
    highs = each(filtered((img >> 16) + (img >> 15 & 1), cval=high_cval))
    lows = each(filtered(img.astype(np.int16), cval=cval - high_cval * _HALF))
    results = []
    for high, low in zip(highs, lows, strict=True):
        whole = tw.floor(high * _HALF)
        rounded = tw.cast(whole, np.int64) + tw.cast(high * _HALF - whole + low, np.int64)
        results.append((high * _HALF + low, rounded))
    return results


def needs_fixed_point(img: Any) -> bool:
    """Whether averages have more digits than the working float, and few enough for 64 bits."""
    return not tw.fits_float(img) and all(abs(each) <= 1 << 32 for each in tw.bounds(img))


def exact_average(
    img: Any, in_integers: Callable[[Any], Any], in_floats: Callable[[Any], Any]
) -> tuple[Any, Any]:
    """An average as its nearest integer and the rest. A non-integer border is added apart."""
    mode, cval = tw.border()
    if "constant" not in mode or (float(cval).is_integer() and abs(cval) <= 1 << 32):
        whole, rest = in_integers(img)
        return whole, rest
    whole, rest = tw.fuse(in_integers)(img, cval=0)
    rest = rest + in_floats(img * 0.0)
    carry = tw.cast(tw.clip(rest, -(2.0**62), 2.0**62), np.int64)
    return tw.where(tw.isnan(rest), 0, whole + carry), rest - tw.rint(rest)


@tw.stencil
def _average_along(img: Any, coarse: tw.Table, fine: tw.Table, axis: tw.Const) -> Any:
    total, rest = 0, 0.0
    for tap in range(len(coarse)):
        pixel = img[along(img, axis, tap - len(coarse) // 2)]
        total, rest = total + coarse[tap] * pixel.astype(np.int64), rest + fine[tap] * pixel
    whole, fraction = divmod(total, 1 << _WEIGHT_BITS)
    return whole + round(rest + tw.cast(fraction, np.int32) / (1 << _WEIGHT_BITS))


def _coarse(weights: Any) -> Any:
    return np.rint(weights / weights.sum() * (1 << _WEIGHT_BITS)).astype(np.int32)


def _fine(weights: Any) -> Any:
    return weights / weights.sum() - _coarse(weights) / (1 << _WEIGHT_BITS)


def fixed_point_average(img: Any, weights: list[Any]) -> tuple[Any, Any]:
    """Averages along each axis that has weights. Returns the nearest integer and the rest."""
    one = 1 << _FRACTION_BITS
    mode, cval = tw.border()
    scaled, cval = img.astype(np.int64) * one, round(cval * one) if "constant" in mode else 0
    for axis, taps in enumerate(weights):
        if taps is not None:
            coarse = tw.precompute(_coarse, taps, name="coarse")
            fine = tw.precompute(_fine, taps, name="fine")
            scaled = _average_along(scaled, coarse, fine, axis, cval=cval)
    whole = (scaled + one // 2) >> _FRACTION_BITS
    return whole, (scaled - whole * one).astype(np.int32) / one
