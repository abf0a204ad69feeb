"""Filters that pick one of a window's values: the median, the least and the greatest.

The extreme under a large footprint comes from those of runs along the rows. Runs of 3, 9, 27...
pixels are each found from three shorter ones. A few overlapping runs then cover each of the
footprint's row runs: the chords of Urbach and Wilkinson (2008).
"""

import functools
import math
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import along
from tilewise.library.keys import value_of
from tilewise.library.omitting import of_filled, of_present, omits
from tilewise.library.runs import reduce_along, window_total
from tilewise.library.selection import can_select, median_by_selection
from tilewise.library.windows import FilterWindow, window_of

_LONGEST_NETWORK = 125
"""Past this many values, a sorting network takes too long to compile and too many registers."""
_MOST_BYTES = 168
"""Up to this many 8-bit values, eight counts of a flat window are quicker than sorting tiles."""
Cover = tuple[tuple[int, tuple[int, ...]], ...]
"""Runs, each as its level and the offset of its centre. A run of level n is 3 ** n long."""
_MOST_RUNS = 4096
_LEAST_SAVING = 3


@tw.stencil
def _median_by_sorting(img: Any, offsets: tw.Const, counts: Any = None) -> Any:
    """With `counts`, this is the median of only so many of the least values."""
    ordered = sorted(img[offset] for offset in offsets)
    if counts is None:
        return ordered[len(offsets) // 2]
    middle = ordered[0]
    for rank in list(range(1, len(offsets) // 2 + 1)):  # a list is unrolled
        middle = tw.where(counts[along(img, 0, 0)] >= 2 * rank, ordered[rank], middle)
    return middle


def _type_of_values(img: Any, window: FilterWindow) -> Any:
    """The narrowest type that holds the pixels and the border."""
    computed = img[tuple(max(span, key=abs) for span in window.spans)].dtype
    stored = np.dtype(np.uint8) if img.dtype == np.bool_ else img.dtype
    mode, cval = tw.border()
    if "f" in (computed.kind, stored.kind):
        return computed
    fits = "constant" not in mode or np.iinfo(stored).min <= cval <= np.iinfo(stored).max
    return stored if fits else computed


@tw.stencil
def _median_by_bisection(img: Any, window: tw.Const, counts: Any = None) -> Any:
    """Settles the median one bit at a time, by counting the values below a guess."""
    kind = _type_of_values(img, window)
    rank = (window.size if counts is None else counts[along(img, 0, 0)]) // 2
    bits, unsigned = 8 * kind.itemsize, np.dtype(f"u{kind.itemsize}")
    key = tw.cast(0, unsigned)
    for bit in range(bits):
        tried = key | (tw.cast(1, unsigned) << (bits - 1 - bit))
        guess = value_of(tried, kind)
        below = window.accumulate(lambda count, offset: count + (img[offset] < guess), 0)  # noqa: B023
        # Past infinity lie NaNs, which nothing is below.
        too_high = tw.isnan(guess) & (tried >= 1 << (bits - 1))
        key = tw.where((below > rank) | too_high, key, tried)
    if kind.kind != "f" or counts is not None:
        return value_of(key, kind)
    has_nan = window.accumulate(lambda seen, offset: seen | tw.isnan(img[offset]), False)
    return tw.where(has_nan, np.nan, value_of(key, kind))


@tw.fuse
def median(
    img: Any,
    size: tw.Const = None,
    *,
    footprint: tw.Const = None,
    origin: tw.Const = 0,
    nan: tw.Const = "propagate",
) -> Any:
    """The middle value of each window; of an even count, the upper of the two.

    The window is anchored at `size // 2 + origin`, as `correlate`'s is. With `nan="omit"` the
    result is the middle of its other values, by the same rule, or NaN if it has none.

    >>> median(np.array([1, 90, 3, 4, 5], np.uint8), 3)
    array([1, 3, 4, 4, 5], dtype=uint8)
    """
    pick = _median_of_others if omits(nan, img) else functools.partial(_picked, _median)
    return pick(img, window_of(img, size, footprint, origin))


def _picked(pick: Any, img: Any, window: FilterWindow) -> Any:
    """Applies `pick`. If a float would lose the pixels' bits, the border is cast to their type."""
    mode, cval = tw.border()
    if "constant" not in mode or tw.fits_float(img) or math.isnan(cval):
        return pick(img, window)
    limits = np.iinfo(img.dtype)
    stored = round(min(max(cval, limits.min), limits.max))
    return tw.fuse(lambda same: pick(same, window))(img, cval=stored)


def _median(img: Any, window: FilterWindow) -> Any:
    if window.size <= _LONGEST_NETWORK:
        return tw.stored_as(_median_by_sorting(img, window.offsets), img.dtype)
    is_cheap = img.dtype.itemsize == 1 and len(window.spans) < 3 and window.size <= _MOST_BYTES
    if can_select(window) and not is_cheap:
        return tw.stored_as(median_by_selection(img, window), img.dtype)
    return tw.stored_as(_median_by_bisection(img, window), img.dtype)


def _limits(img: Any) -> tuple[Any, Any]:
    """The least and the greatest value of the image's type."""
    if img.dtype.kind in "iu":
        return np.iinfo(img.dtype).min, np.iinfo(img.dtype).max
    return (-math.inf, math.inf) if img.dtype.kind == "f" else (0, 1)


def _unless_none(count: Any, value: Any, img: Any) -> Any:
    return tw.stored_as(
        tw.where(count > 0, value, math.nan if img.dtype.kind == "f" else 0), img.dtype
    )


@tw.stencil
def _total_of_footprint(img: Any, window: tw.Const) -> Any:
    return window.accumulate(lambda total, offset: total + img[offset], 0)


def _median_of_others(img: Any, window: FilterWindow) -> Any:
    """Makes each NaN the greatest value, and takes a lower rank for it."""
    is_small = window.size <= _LONGEST_NETWORK
    if not is_small and can_select(window) and tw.fits_float(img):
        return tw.stored_as(median_by_selection(img, window, omits_nan=True), img.dtype)

    def count(present: Any) -> Any:
        if window.footprint is None:
            return window_total(present, window.spans)
        return _total_of_footprint(present, window)

    def middle(filled: Any) -> Any:
        if is_small:
            return _median_by_sorting(filled, window.offsets, counts)
        return _median_by_bisection(filled, window, counts)

    counts = of_present(count, img, np.uint8)
    return _unless_none(counts, of_filled(middle, img, _limits(img)[1]), img)


@tw.stencil
def _extreme_of_footprint(img: Any, extreme: tw.Const, window: tw.Const) -> Any:
    return window.accumulate(
        lambda best, offset: extreme(best, img[offset]), img[window.offsets[0]]
    )


def _extreme(extreme: Any, img: Any, window: FilterWindow) -> Any:
    result = img
    if window.footprint is not None and (cover := cover_of(window)):
        result = extreme_under(img, extreme, cover)
    elif window.footprint is not None:
        result = _extreme_of_footprint(img, extreme, window)
    else:
        for axis, span in enumerate(window.spans):
            result = reduce_along(result, extreme, span, axis)
    return tw.stored_as(result, img.dtype)


def _picked_extreme(extreme: Any, img: Any, window: FilterWindow, nan: Any) -> Any:
    if not omits(nan, img):
        return _picked(functools.partial(_extreme, extreme), img, window)
    loser = _limits(img)[extreme is min]
    result = of_filled(lambda filled: _extreme(extreme, filled, window), img, loser)
    has_any = of_present(lambda present: _extreme(max, present, window), img, np.uint8)
    return _unless_none(has_any, result, img)


@tw.fuse
def erode(
    img: Any,
    size: tw.Const = None,
    *,
    footprint: tw.Const = None,
    origin: tw.Const = 0,
    nan: tw.Const = "propagate",
) -> Any:
    """The least value of each window, anchored at `size // 2 + origin`.

    With `nan="omit"` it is the least of the other values, or NaN if there are none.

    >>> erode(np.array([5, 5, 1, 5, 5], np.uint8), 3)
    array([5, 1, 1, 1, 5], dtype=uint8)
    >>> erode(np.array([5, 5, 1, 5, 5], np.uint8), 3, origin=1)
    array([5, 5, 1, 1, 1], dtype=uint8)
    """
    return _picked_extreme(min, img, window_of(img, size, footprint, origin), nan)


@tw.fuse
def dilate(
    img: Any,
    size: tw.Const = None,
    *,
    footprint: tw.Const = None,
    origin: tw.Const = 0,
    nan: tw.Const = "propagate",
) -> Any:
    """The greatest value of each window, mirrored so that `dilate(erode(img))` is an opening.

    That holds for any `origin` that the two share. With `nan="omit"` the result is the greatest of
    the other values, or NaN if there are none.

    >>> dilate([False, False, True, False, False], 3)
    array([False,  True,  True,  True, False])
    """
    window = window_of(img, size, footprint, origin).flipped()
    return _picked_extreme(max, img, window, nan)


def _cover(others: tuple[int, ...], span: range, longest: int) -> Cover:
    """Covers one row run with runs whose lengths are powers of 3.

    Past the edge, a run is whatever the border makes of the runs inside. That is the true run under
    a border that mirrors or wraps. Under `nearest` it is the run at the edge, which the row run
    must hold. Under `constant` its pixels are lost, so the runs overlap by half, starting from one
    at the pixel itself.
    """
    mode, level = tw.border()[0], 0
    if "nearest" in mode or "constant" in mode:
        longest = min(longest, 2 * min(-span[0], span[-1]) + 1)
    while 3 ** (level + 1) <= longest:
        level += 1
    half = 3**level // 2
    first, last = span[0] + half, span[-1] - half
    centres = {*range(first, last, 3**level), last}
    if "constant" in mode and level:
        centres = {*range(0, first, -half - 1), *range(0, last, half + 1), first, last}
    return tuple((level, (*others, centre)) for centre in sorted(centres))


def cover_of(window: FilterWindow) -> Cover | None:
    """Covers a footprint with runs; None unless that takes far fewer reads than it has pixels."""
    row_runs = window.row_runs
    if len(row_runs) > _MOST_RUNS:
        return None
    cover = tuple(run for others, span in row_runs for run in _cover(others, span, len(span)))
    return cover if len(cover) <= min(window.size // _LEAST_SAVING, _MOST_RUNS) else None


@tw.stencil
def _extreme_of_runs(extreme: tw.Const, cover: tw.Const, *runs: Any) -> Any:
    return functools.reduce(extreme, [runs[level][offset] for level, offset in cover])


def extreme_under(img: Any, extreme: Any, cover: Cover) -> Any:
    runs, here = [img], (0,) * (len(cover[0][1]) - 1)
    for level in range(1, 1 + max(level for level, _ in cover)):
        span = range(-(3**level // 2), 3**level // 2 + 1)
        runs.append(_extreme_of_runs(extreme, _cover(here, span, len(span) - 1), *runs))
    return _extreme_of_runs(extreme, cover, *runs)
