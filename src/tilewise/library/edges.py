"""Canny's edges. Hysteresis is a choice among connected components, and so takes no iteration."""

import functools
import itertools
import operator
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import spatial_axes
from tilewise.library.derivatives import sobel
from tilewise.library.labels import seeded_components
from tilewise.library.linear import gaussian

_SHALLOW = 13573 / (1 << 15)
_STEEP = _SHALLOW + 2
"""The tangents of 22.5 and 67.5 degrees, as OpenCV rounds them."""
_WEAK, _STRONG = 1, 2


@tw.stencil
def _steepest(*gradient: Any) -> Any:
    """The squared magnitude of the first channel that has the greatest, and then its slopes."""
    channels = zip(*(np.ravel(each[(0,) * each.ndim]) for each in gradient), strict=True)
    best, *others = [(sum(each * each for each in slopes), *slopes) for slopes in channels]
    for other in others:
        best = tuple(tw.where(other[0] > best[0], *pair) for pair in zip(other, best, strict=True))
    return best


def _directions(rank: int) -> list[tuple[int, ...]]:
    """One of each two opposite steps to a neighbour."""
    return [each for each in itertools.product((-1, 0, 1), repeat=rank) if each > (0,) * rank]


@tw.stencil(mode="constant", cval=0)
def _ridges(magnitude: Any, low: Any, high: Any, *gradient: Any) -> Any:
    """Keeps the pixels that are steeper than both neighbours along the gradient."""
    centre = (0,) * magnitude.ndim
    own, slopes = magnitude[centre], [each[centre] for each in gradient]
    low, high = (each[centre] if hasattr(each, "at") else each for each in (low, high))
    moves = [
        not (
            any(abs(slope) < _SHALLOW * abs(later) for later in slopes[axis + 1 :])
            or any(abs(earlier) > _STEEP * abs(slope) for earlier in slopes[:axis])
        )
        for axis, slope in enumerate(slopes)
    ]
    is_ridge = False
    for step in _directions(magnitude.ndim):
        signs = [(slope < 0) == (n < 0) for slope, n in zip(slopes, step, strict=True) if n]
        agrees = [each == signs[0] for each in signs[1:]]
        agrees += [move == (n != 0) for move, n in zip(moves, step, strict=True)]
        before, after = magnitude[tuple(map(operator.neg, step))], magnitude[step]
        is_peak = (own > before) & ((own > after) if signs[1:] else (own >= after))
        is_ridge = is_ridge | functools.reduce(operator.and_, agrees, is_peak)
    passed = sum(own > level * abs(level) for level in (low * 1.0, high * 1.0))
    return tw.cast(tw.where(is_ridge, passed, 0), np.uint8)


@tw.fuse
def canny(img: Any, low: Any, high: Any, sigma: float | tw.Table = 0) -> Any:
    """Thin edges, as a mask: OpenCV's `Canny` with `L2gradient=True`, after a Gaussian blur.

    An edge is a ridge of the Sobel magnitude above `low`, that rises above `high` somewhere. In a
    colour image, each pixel takes the gradient of its steepest channel.

    >>> canny(np.array([[0, 0, 90, 90, 90]] * 2, np.uint8), 100, 200).astype(int)
    array([[0, 1, 0, 0, 0],
           [0, 1, 0, 0, 0]])
    """
    if any(each is None or isinstance(each, str | tuple) for each in (low, high)):
        raise tw.ArgumentTypeError(f"low and high must be numbers, not {low!r} and {high!r}")
    axes = spatial_axes(img)
    smooth = gaussian(img, sigma, dtype=img.dtype) * 1.0
    magnitude, *gradient = _steepest(*(sobel(smooth, axis) for axis in axes))
    ridges = _ridges(magnitude, low, high, *gradient)
    return seeded_components(ridges >= _WEAK, ridges >= _STRONG, len(axes))
