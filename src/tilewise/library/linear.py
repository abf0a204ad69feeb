"""Linear filters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import (
    along,
    as_weighted_sum_of,
    check_radius,
    check_tables,
    check_window,
    per_axis,
    spatial_axes,
    whole_per_axis,
)
from tilewise.library.precision import (
    as_integer_average,
    exact_average,
    fixed_point_average,
    linear_in,
    needs_fixed_point,
    settled,
    summing_to_one,
)


def _add_tap(total: Any, weights: Any, taps: Any, pixel: Any) -> Any:
    """Adds one weighted pixel. A zero weight is outside the window, so NaN under it is ignored."""
    weight = float(weights[taps])
    if pixel.dtype.kind == "f" and weights.may_hold_zeros:
        return tw.where(weight != 0, total + weight * pixel, total)
    return total + weight * pixel


def _sum_along(img: Any, weights: Any, axis: int) -> Any:
    total = 0.0
    for tap in range(len(weights)):
        total = _add_tap(total, weights, tap, img[along(img, axis, tap - len(weights) // 2)])
    return total


@tw.stencil
def _correlate_along(img: Any, weights: tw.Table, axis: tw.Const) -> Any:
    return _sum_along(img, weights, axis)


def _roundings(taps: int) -> float:
    """The error of a weighted mean of equal values, in roundings, given that they mostly cancel."""
    return 3 * math.sqrt(taps)


@tw.stencil
def _blur_along(img: Any, weights: tw.Table, axis: tw.Const) -> Any:
    mean = _sum_along(img, weights, axis)
    return settled(mean, img[along(img, axis, 0)], _roundings(len(weights)))


def _add_window(total: Any, img: Any, weights: Any, anchor: Any, flip: bool, taps: Any) -> Any:
    """Adds the part of the window whose first indices are `taps`."""
    if len(taps) == img.ndim:
        offset = tuple(tap - centre for tap, centre in zip(taps, anchor, strict=True))
        if flip:
            taps = tuple(size - 1 - tap for tap, size in zip(taps, weights.shape, strict=True))
        return _add_tap(total, weights, taps, img[offset])
    for tap in range(weights.shape[len(taps)]):
        total = _add_window(total, img, weights, anchor, flip, (*taps, tap))
    return total


@tw.stencil
def _correlate(img: Any, weights: tw.Table, anchor: tw.Const, flip: tw.Const) -> Any:
    return _add_window(0.0, img, weights, anchor, flip, ())


def _anchor(img: Any, weights: Any, origin: Any) -> list[int]:
    rank = len(spatial_axes(img))
    check_tables(weights=weights)
    if weights.ndim != rank:
        raise tw.ArgumentError(
            f"an image of layout {img.layout} takes weights with {rank} axes, one for each "
            f"spatial axis, not of shape {weights.shape}"
        )
    sizes = [int(size) for size in weights.shape]
    check_radius("the weights' shape", max(sizes) // 2)
    check_window(sizes)
    shifts = whole_per_axis("origin", origin, img)
    anchor = [size // 2 + shift for size, shift in zip(sizes, shifts, strict=True)]
    if not all(0 <= centre < size for centre, size in zip(anchor, sizes, strict=True)):
        raise tw.ArgumentError(f"origin {origin} lies outside weights of shape {tuple(sizes)}")
    return anchor


@tw.fuse
def correlate(img: Any, weights: tw.Table, origin: tw.Const = 0) -> Any:
    """The weighted sum of each pixel's window, anchored at `size // 2 + origin`.

    >>> correlate([0, 0, 1, 0, 0], [1, 2, 3])
    array([0., 3., 2., 1., 0.])
    """
    anchor = _anchor(img, weights, origin)
    (sums,) = linear_in(img, lambda part: _correlate(part, weights, anchor, flip=False))
    return as_weighted_sum_of(img, *sums)


@tw.fuse
def convolve(img: Any, weights: tw.Table, origin: tw.Const = 0) -> Any:
    """`correlate` with the weights reversed on every axis.

    >>> convolve([0, 0, 1, 0, 0], [1, 2, 3])
    array([0., 1., 2., 3., 0.])
    """
    centres = zip(_anchor(img, weights, origin), weights.shape, strict=True)
    anchor = [size - 1 - centre for centre, size in centres]
    (sums,) = linear_in(img, lambda part: _correlate(part, weights, anchor, flip=True))
    return as_weighted_sum_of(img, *sums)


def filter_axes(img: Any, weights: Sequence[Any]) -> Any:
    """Correlates along each axis that has weights, rows last: only that pass needs a tile."""
    for axis, taps in enumerate(weights):
        if taps is not None:
            img = _correlate_along(img, taps, axis)
    return img


@tw.fuse
def separable(img: Any, column: tw.Table, row: tw.Table) -> Any:
    """Correlates down each column with `column`, then along each row with `row`.

    >>> separable([[0, 0, 0], [0, 1, 0]], [1], [1, 2, 1])
    array([[0., 0., 0.],
           [1., 2., 1.]])
    """
    rank = len(spatial_axes(img))
    check_tables(column=column, row=row)
    if rank < 2 or column.ndim != 1 or row.ndim != 1:
        raise tw.ArgumentError(
            "separable takes an image with rows and columns, and two 1-D arrays of weights; got "
            f"layout {img.layout} and weights of shapes {column.shape} and {row.shape}"
        )
    check_radius("the weights' length", max(len(column), len(row)) // 2)
    (sums,) = linear_in(img, lambda part: filter_axes(part, [None] * (rank - 2) + [column, row]))
    return as_weighted_sum_of(img, *sums)


def _bell(sigma: float, truncate: float) -> Any:
    if sigma < 0 or truncate < 0:
        raise tw.ArgumentError(f"sigma and truncate cannot be negative; got {sigma} and {truncate}")
    check_radius(f"sigma {sigma}", truncate * sigma - 0.5)
    radius = int(truncate * sigma + 0.5)
    if radius == 0:
        return None
    with np.errstate(over="ignore"):
        return np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)


def _bells(img: Any, sigma: Any, truncate: Any) -> list[Any]:
    axes = zip(per_axis("sigma", sigma, img), per_axis("truncate", truncate, img), strict=True)
    return [_bell(float(s), float(t)) for s, t in axes]


def _blur(img: Any, bells: list[Any]) -> Any:
    return filter_axes(img, [each if each is None else summing_to_one(each) for each in bells])


def _exact_blur(img: Any, bells: list[Any]) -> tuple[Any, Any]:
    return exact_average(
        img, lambda part: fixed_point_average(part, bells), lambda part: _blur(part, bells)
    )


@tw.fuse
def gaussian(img: Any, sigma: tw.Const, truncate: tw.Const = 4.0) -> Any:
    """A Gaussian blur of radius `int(truncate * sigma + 0.5)`, in the input's type.

    `sigma` is a number, or one for each spatial axis; 0 skips an axis.

    >>> gaussian(np.array([0, 0, 100, 0, 0], np.uint8), 1)
    array([ 6, 24, 40, 24,  6], dtype=uint8)
    """
    bells = _bells(img, sigma, truncate)
    if not (taps := sum(len(each) for each in bells if each is not None)):
        return tw.stored_as(img, img.dtype)
    if img.dtype.kind == "f":  # pass by pass, as each has its pixel at hand
        blurred = img
        for axis, bell in enumerate(bells):
            blurred = blurred if bell is None else _blur_along(blurred, summing_to_one(bell), axis)
        return tw.stored_as(blurred, img.dtype)
    rounded = _exact_blur(img, bells)[0] if needs_fixed_point(img) else None
    return as_integer_average(_blur(img, bells), img, _roundings(taps), rounded)


@tw.fuse
def unsharp(img: Any, sigma: tw.Const, amount: Any = 1.0) -> Any:
    """Sharpens: `img + amount * (img - gaussian(img, sigma))`, in the input's type.

    >>> unsharp(np.array([50, 50, 200, 200], np.uint8), 1)
    array([ 41,   5, 245, 209], dtype=uint8)
    """
    bells, amount = _bells(img, sigma, 4.0), tw.finite("amount", amount)
    rounded = None
    if needs_fixed_point(img):
        whole, fraction = _exact_blur(img, bells)
        rounded = img + tw.cast(amount * (img - whole - fraction), np.int64)
    return tw.stored_as(img + amount * (img - _blur(img, bells)), img.dtype, rounded)
