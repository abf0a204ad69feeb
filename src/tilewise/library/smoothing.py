"""The box and bilateral averages."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import along, check_window, per_axis, spatial_axes, whole_per_axis
from tilewise.library.omitting import mean_of_others, omits
from tilewise.library.precision import as_integer_average, exact_average, needs_fixed_point, settled
from tilewise.library.runs import reduce_along, roundings_in_sum, window_total
from tilewise.library.windows import FilterWindow, spans_of, window_of


@tw.stencil
def _mean_of(total: Any, img: Any, span: tw.Const, roundings: tw.Const) -> Any:
    here = along(img, 0, 0)
    return settled(total[here] * (1 / len(span)), img[here], roundings)


def _mean(img: Any, spans: Sequence[range]) -> Any:
    for axis, span in enumerate(spans):
        total = reduce_along(img, sum, span, axis)
        img = _mean_of(total, img, span, roundings_in_sum(img, span, axis))
    return img


def _roundings(img: Any, spans: Sequence[range]) -> float:
    return sum(roundings_in_sum(img, span, axis) for axis, span in enumerate(spans))


@tw.fuse
def box(img: Any, size: tw.Const, origin: tw.Const = 0, *, nan: tw.Const = "propagate") -> Any:
    """The mean of each window, in the input's type. `size` is a number, or one for each axis.

    The window is anchored at `size // 2 + origin`, as `correlate`'s is. With `nan="omit"` the
    result is the mean of its other values, or NaN if it has none.

    >>> box(np.array([0, 0, 90, 0, 0], np.uint8), 3)
    array([ 0, 30, 30, 30,  0], dtype=uint8)
    >>> box([1, np.nan, 3, 5], 3, nan="omit", mode="nearest").round(2)
    array([1.  , 2.  , 4.  , 4.33])
    """
    spans = window_of(img, size, origin=origin).spans
    if omits(nan, img):
        return mean_of_others(lambda part: window_total(part, spans), img, _roundings(img, spans))
    if img.dtype.kind == "f":
        return tw.stored_as(_mean(img, spans), img.dtype)
    count = math.prod(map(len, spans))
    # Sums of up to 32 bits are exact.
    total = window_total(img * 1.0 if img.dtype.itemsize == 8 else img, spans)
    is_exact = tw.bounds(total)[1] < math.inf
    if is_exact and tw.fits_float(total):
        return tw.stored_as(total / count, img.dtype)

    def quotient(part: Any) -> tuple[Any, Any]:
        own = window_total(part, spans)
        whole = tw.cast(own / count, np.int64)
        return whole, (own - whole * count) / count

    rounded = None
    if needs_fixed_point(img):
        rounded = exact_average(img, quotient, lambda part: _mean(part, spans))[0]
    roundings = 3 if is_exact else _roundings(img, spans)
    return as_integer_average(total / count, img, roundings, rounded)


@tw.stencil
def _shifted(img: Any, offset: tw.Const) -> Any:
    return img[offset]


@tw.stencil
def _bilateral(img: Any, ball: tw.Const, middle: tw.Const, falloff: tw.Table) -> Any:
    """The bilateral average less the middle pixel, which is exactly 0 if the others equal it.

    `falloff` has a weight's logarithm for a difference of 1, and then for each squared distance.
    """
    exactly = 1.0 if tw.fits_float(img[middle]) else 1
    centre, is_grey, contrast = img[middle] * exactly, np.size(img[middle]) == 1, falloff[0]

    def add_neighbour(sums: Any, offset: Any) -> Any:
        neighbour = img[tuple(map(operator.add, offset, middle))] * exactly
        # Two pixels take their difference the same way round, so that they can share its weight.
        least, most = zip(*map(tw.bounds, offset), strict=True)
        is_before = least == most and most < (0,) * len(offset)
        step = (centre - neighbour if is_before else neighbour - centre) * 1.0
        difference = (step if is_grey else abs(step)).sum()
        nearness = falloff[sum(each * each for each in offset)]
        # A weight that cannot be subnormal is quicker to compute.
        weight = tw.exp2(max(nearness + contrast * difference * difference, -126))
        return sums[0] - weight * step if is_before else sums[0] + weight * step, sums[1] + weight

    total, weights = ball.accumulate(add_neighbour, (0.0, 1.0))
    return total / weights


@tw.fuse
def bilateral(
    img: Any, radius: tw.Const, sigma_color: tw.Const, sigma_space: tw.Const, origin: tw.Const = 0
) -> Any:
    """A blur that keeps edges: neighbours within `radius` count less the more they differ.

    As in OpenCV, colours differ by the sum of their channels' absolute differences. `origin`
    shifts the window as for `correlate`, and with it the middle pixel that others are compared to.

    >>> bilateral(np.array([10, 14, 10, 200, 200], np.uint8), 1, 20, 5)
    array([ 11,  11,  12, 200, 200], dtype=uint8)
    """
    if any(map(np.iterable, (radius, sigma_color, sigma_space))):
        raise tw.ArgumentError("bilateral's radius and sigmas are single numbers")
    radius = whole_per_axis("radius", radius, img, least=0)[0]
    sigmas = (
        per_axis("sigma_color", sigma_color, img)[0],
        per_axis("sigma_space", sigma_space, img)[0],
    )
    if min(sigmas) <= 0:
        raise tw.ArgumentError(f"sigma_color and sigma_space must be positive, not {sigmas}")
    spans = (range(-radius, radius + 1),) * len(spatial_axes(img))
    check_window([len(span) for span in spans])
    middle = tuple(span[radius] for span in spans_of(img, [len(span) for span in spans], origin))
    distances = sum(np.square(each) for each in np.ix_(*spans))
    ball = FilterWindow(spans, (distances > 0) & (distances <= radius**2))
    # Bounded, so that a tiny sigma times a difference of 0 is not NaN.
    colour, space = (-0.5 * math.log2(math.e) / min(max(s, 1e-18), 1e18) ** 2 for s in sigmas)
    falloff = np.append(colour, np.maximum(space * np.arange(1, radius**2 + 1), -1e30))
    change = _bilateral(img, ball, middle, falloff)
    centre = _shifted(img, middle) if any(middle) else img
    rounded = None if tw.fits_float(centre) else centre + tw.cast(change, np.int64)
    return tw.stored_as(centre + change, img.dtype, rounded)
