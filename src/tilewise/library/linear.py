"""Linear filters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.bells import bells_of, is_per_sample, sample_bells
from tilewise.library.common import (
    along,
    as_weighted_sum_of,
    check_radius,
    check_tables,
    check_window,
    spatial_axes,
    whole_per_axis,
)
from tilewise.library.omitting import mean_of_others, omits
from tilewise.library.precision import (
    as_integer_average,
    exact_average,
    fixed_point_average,
    linear_in,
    needs_fixed_point,
    settled,
    summing_to_one,
)
from tilewise.library.windows import spans_of

_SAMPLED_COLUMNS = 16
"""About how many taps of a row `_magnitude` takes, which keeps its code short."""


def _add_tap(total: Any, weights: Any, taps: Any, pixel: Any) -> Any:
    """Adds one weighted pixel. A zero weight is outside the window, so NaN under it is ignored."""
    weight = float(weights[taps])
    if pixel.dtype.kind == "f" and weights.may_hold_zeros:
        return tw.where(weight != 0, total + weight * pixel, total)
    return total + weight * pixel


def _sum_along(img: Any, weights: Any, axis: int, span: range) -> Any:
    """`weights` has one axis, or is an image with one row."""
    total, row, anchor = 0.0, (0,) * (weights.ndim - 1), -span.start
    for tap in range(len(span)):
        total = _add_tap(total, weights, (*row, tap), img[along(img, axis, tap - anchor)])
    return total


@tw.stencil
def _filtered(img: Any, weights: tw.Table, axis: tw.Const, span: tw.Const) -> Any:
    return _sum_along(img, weights, axis, span)


def _roundings(taps: int) -> float:
    """The error of a weighted mean of equal values, in roundings, given that they mostly cancel."""
    return 3 * math.sqrt(taps)


@tw.stencil
def _blur_along(img: Any, weights: tw.Table, axis: tw.Const, span: tw.Const) -> Any:
    mean = _sum_along(img, weights, axis, span)
    return settled(mean, img[along(img, axis, span[len(span) // 2])], _roundings(len(span)))


def _term(img: Any, weights: Any, anchor: Any, flip: bool, taps: Any) -> tuple[Any, Any]:
    """The index of the weight at a position in the window, and the pixel under it."""
    offset = tuple(tap - centre for tap, centre in zip(taps, anchor, strict=True))
    if flip:
        taps = tuple(size - 1 - tap for tap, size in zip(taps, weights.shape, strict=True))
    return taps, img[offset]


def _add_window(total: Any, img: Any, weights: Any, anchor: Any, flip: bool, taps: Any) -> Any:
    """Adds the part of the window whose first indices are `taps`."""
    if len(taps) == img.ndim:
        return _add_tap(total, weights, *_term(img, weights, anchor, flip, taps))
    for tap in range(weights.shape[len(taps)]):
        total = _add_window(total, img, weights, anchor, flip, (*taps, tap))
    return total


@tw.stencil
def _correlate(img: Any, weights: tw.Table, anchor: tw.Const, flip: tw.Const) -> Any:
    return _add_window(0.0, img, weights, anchor, flip, ())


def _magnitude(img: Any, weights: Any, anchor: Any, flip: bool, share: float) -> Any:
    """The sum of the terms' magnitudes, over about `share` of the window, from its middle row."""
    *outer, width = map(int, weights.shape)
    rows, total = math.prod(outer), 0.0
    wanted = math.ceil(rows * width * share)
    columns = range(0, width, width // max(_SAMPLED_COLUMNS, 2 * wanted // rows) | 1)
    for row in range(rows // 2, min(rows // 2 + math.ceil(wanted / len(columns)), rows)):
        leading = divmod(row, outer[1]) if len(outer) == 2 else (row,) * len(outer)
        for column in columns:
            taps, pixel = _term(img, weights, anchor, flip, (*leading, column))
            total = total + abs(float(weights[taps])) * abs(pixel * 1.0)
    return total


@tw.stencil
def _checked(
    img: Any, weights: tw.Table, estimate: Any, threshold: Any, anchor: tw.Const, flip: tw.Const
) -> Any:
    """An FFT's estimate where the window's terms reach its threshold, and elsewhere their sum.

    Mostly the estimate itself shows that they do. Where they cancel, a few of them will.
    """
    here = (0,) * img.ndim
    needed, reached = threshold[here], abs(estimate[here])
    are_bytes = img.dtype.itemsize == 1 and img[here].dtype.kind != "f"  # which never drown
    for share in () if are_bytes else (1 / 128, 1 / 16):
        reached = tw.rarely(
            reached < needed, _magnitude(img, weights, anchor, flip, share), reached
        )
    direct = _add_window(0.0, img, weights, anchor, flip, ())
    return tw.rarely(~(reached >= needed), direct, estimate[here])


def _window_sum(img: Any, weights: Any, anchor: Sequence[int], flip: bool) -> Any:
    def check(estimate: Any, threshold: Any) -> Any:
        return _checked(img, weights, estimate, threshold, anchor, flip)

    by_fft = tw.fft_correlation(img, weights, anchor, flip, check)
    return _correlate(img, weights, anchor, flip) if by_fft is None else by_fft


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
    (sums,) = linear_in(img, lambda part: _window_sum(part, weights, anchor, flip=False))
    return as_weighted_sum_of(img, *sums)


@tw.fuse
def convolve(img: Any, weights: tw.Table, origin: tw.Const = 0) -> Any:
    """`correlate` with the weights reversed on every axis.

    >>> convolve([0, 0, 1, 0, 0], [1, 2, 3])
    array([0., 1., 2., 3., 0.])
    """
    centres = zip(_anchor(img, weights, origin), weights.shape, strict=True)
    anchor = [size - 1 - centre for centre, size in centres]
    (sums,) = linear_in(img, lambda part: _window_sum(part, weights, anchor, flip=True))
    return as_weighted_sum_of(img, *sums)


def filter_axes(img: Any, weights: Sequence[Any], spans: Sequence[range] = ()) -> Any:
    """Correlates along each axis that has weights, rows last: only that pass needs a tile."""
    spans = spans or _spans(img, weights, 0)
    for axis, taps in enumerate(weights):
        if taps is not None:
            img = _filtered(img, taps, axis, spans[axis])
    return img


@tw.fuse
def separable(img: Any, column: tw.Table, row: tw.Table, origin: tw.Const = 0) -> Any:
    """Correlates down each column with `column`, then along each row with `row`.

    `origin` shifts the window as for `correlate`: it is a number, or one for each of the two.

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
    shifts = [*origin] if np.iterable(origin) else [origin] * 2
    weights = [None] * (rank - 2) + [column, row]
    spans = _spans(img, weights, [0] * (rank - 2) + shifts if len(shifts) == 2 else origin)
    (sums,) = linear_in(img, lambda part: filter_axes(part, weights, spans))
    return as_weighted_sum_of(img, *sums)


def _spans(img: Any, weights: Sequence[Any], origin: Any) -> tuple[range, ...]:
    return spans_of(img, [1 if each is None else len(each) for each in weights], origin)


def _normalized(bells: list[Any]) -> list[Any]:
    return [
        each if each is None else tw.precompute(summing_to_one, each, name="weights")
        for each in bells
    ]


def _blur(img: Any, weights: Sequence[Any], spans: Sequence[range]) -> Any:
    """Like `filter_axes`, but settles each pass, as that has its pixel at hand."""
    blurred = img
    for axis, taps in enumerate(weights):
        blurred = blurred if taps is None else _blur_along(blurred, taps, axis, spans[axis])
    return blurred


def _centred(bell: Any, span: range) -> Any:
    """Pads weights with zeros, so that the anchor is in their middle."""
    reach = max(-span[0], span[-1])
    return np.pad(bell, (reach + span[0], reach - span[-1]))


def _exact_blur(img: Any, bells: list[Any], spans: Sequence[range]) -> tuple[Any, Any]:
    centred = [
        bell if span[0] == -span[-1] else tw.precompute(_centred, bell, span)
        for bell, span in zip(bells, spans, strict=True)
    ]
    return exact_average(
        img,
        lambda part: fixed_point_average(part, centred),
        lambda part: filter_axes(part, _normalized(bells), spans),
    )


@tw.fuse
def gaussian(
    img: Any,
    sigma: float | tw.Table,
    truncate: tw.Const = 4.0,
    order: tw.Const = 0,
    radius: tw.Const = None,
    origin: tw.Const = 0,
    *,
    nan: tw.Const = "propagate",
) -> Any:
    """A Gaussian blur in the input's type, or its derivative of some `order`, in floats.

    The `radius` is `int(truncate * sigma + 0.5)` unless given, and `origin` shifts the window as
    for `correlate`. Each is a number, or one for each spatial axis. A sigma of 0 skips an axis.

    With `radius` and a batch, an array of sigmas has one for each sample, and a tuple or a list
    still has one for each axis. A sample whose sigma is 0 or less is left as it is.

    With `nan="omit"`, a blur is the weighted mean of the window's other values, or NaN if it has
    none. A derivative cannot omit them.

    >>> gaussian(np.array([0, 0, 100, 0, 0], np.uint8), 1)
    array([ 6, 24, 40, 24,  6], dtype=uint8)
    >>> gaussian(np.array([[0, 90, 0]] * 2, np.uint8), np.array([0, 99]), radius=1, layout="NW")
    array([[ 0, 90,  0],
           [30, 30, 30]], dtype=uint8)
    """
    orders = whole_per_axis("order", order, img, least=0)
    if per_sample := is_per_sample(img, sigma, radius):
        weights, sizes = sample_bells(img, sigma, radius, orders)
        spans = spans_of(img, sizes, origin)
    else:
        bells = bells_of(img, sigma, truncate, radius, orders, origin)
        spans = _spans(img, bells, origin)
        weights = [
            bell if n else _normalized([bell])[0] for bell, n in zip(bells, orders, strict=True)
        ]
    is_omitted = omits(nan, img)
    if any(orders) and is_omitted:
        raise tw.ArgumentError(
            "a derivative's weights add up to 0, so it has no mean that could omit NaN; blur with "
            "nan='omit' first, and take the derivative of that"
        )
    if any(orders):
        (sums,) = linear_in(img, lambda part: filter_axes(part, weights, spans))
        return as_weighted_sum_of(img, *sums)
    if not (taps := sum(len(s) for s, w in zip(spans, weights, strict=True) if w is not None)):
        return tw.stored_as(img, img.dtype)
    if is_omitted:
        return mean_of_others(lambda part: filter_axes(part, weights, spans), img, _roundings(taps))
    if img.dtype.kind == "f":
        return tw.stored_as(_blur(img, weights, spans), img.dtype)
    if per_sample and needs_fixed_point(img):  # whose weights only the host can split
        ((mean, rounded),) = linear_in(img, lambda part: _blur(part, weights, spans))
        return tw.stored_as(mean, img.dtype, rounded)
    rounded = _exact_blur(img, bells, spans)[0] if needs_fixed_point(img) else None
    return as_integer_average(filter_axes(img, weights, spans), img, _roundings(taps), rounded)


@tw.fuse
def unsharp(img: Any, sigma: float | tw.Table, amount: Any = 1.0, origin: tw.Const = 0) -> Any:
    """Sharpens: `img + amount * (img - gaussian(img, sigma, origin=origin))`, in its type.

    >>> unsharp(np.array([50, 50, 200, 200], np.uint8), 1)
    array([ 41,   5, 245, 209], dtype=uint8)
    """
    bells = bells_of(img, sigma, 4.0, None, [0] * len(spatial_axes(img)), origin)
    spans, amount, rounded = _spans(img, bells, origin), tw.finite("amount", amount), None
    if needs_fixed_point(img):
        whole, fraction = _exact_blur(img, bells, spans)
        rounded = img + tw.cast(amount * (img - whole - fraction), np.int64)
    blurred = filter_axes(img, _normalized(bells), spans)
    return tw.stored_as(img + amount * (img - blurred), img.dtype, rounded)
