"""Exact quantiles along any axes, by radix selection: a histogram for each digit of a sort key.

Where each result has few values, they are sorted instead.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library import binning, doubles, keys
from tilewise.library.common import checked_number

_MOST_SORTED = 32
_DIGIT_BITS = {1 << 13: 11, 1 << 10: 8, 0: 4}
"""By how many values each result has at least, so that its bins take no more memory than those."""
_MOST_VALUES = 1 << 35

_Selector = Callable[[Any, Any], tuple[Any, Any]]
"""Gives the keys at some ranks, and at the same or the next. Ranks have an axis before the kept."""


def parts_of_each(whole: int, *shares: Any) -> np.ndarray[Any, Any]:
    """On the host, the quantiles as doubles."""
    checked = [checked_number("q", each, 0, whole) / whole for each in shares]
    return np.stack([*map(doubles.parts_of, checked)])


@tw.stencil
def _fields(parts: tw.Table) -> Any:
    return parts[tw.position()[-1], 0], parts[tw.position()[-1], 1]


def _shares(parts: Any, kept: int) -> doubles.Double:
    rows = _fields(parts, shape=binning.row_of(len(parts)), dtype=np.int64)
    return doubles.Double(*(binning.first_row(each)[(..., *[None] * kept)] for each in rows))


def _exactly(size: Any) -> int:
    """A small size as a Python integer. Unlike `int`, it leaves the other sizes open."""
    return next(n for n in itertools.count() if tw.decide(size == n))


def _by_sorting(x: Any, bits: int, axes: tuple[int, ...]) -> tuple[Any, _Selector]:
    """Returns how many NaNs each result has, and what selects among the other values."""
    spans = [
        range(_exactly(np.size(x, axis))) if axis in axes else [slice(None)]
        for axis in range(np.ndim(x))
    ]
    values, last = [x[each] for each in itertools.product(*spans)], (1 << bits) - 1
    ordered = sorted([tw.where(tw.isnan(v), last, keys.key_of(v, x.dtype)) for v in values])

    def at(rank: Any) -> Any:
        found = ordered[0]
        for number, each in enumerate(ordered):
            found = tw.where(rank >= number, each, found)
        return found

    return sum(map(tw.isnan, values)), lambda low, high: (at(low), at(high))


def _by_digits(x: Any, bits: int, axes: tuple[int, ...]) -> tuple[Any, _Selector]:
    key, size = keys.key_of(x, x.dtype), np.size(x, axes)
    widest = next(width for least, width in _DIGIT_BITS.items() if tw.decide(size >= least))
    passes = -(-bits // widest)
    shifts = [bits * each // passes for each in range(passes, -1, -1)]
    digits = 1 << (bits - shifts[1])
    leading = tw.where(tw.isnan(x), digits, (key >> shifts[1]).astype(np.uint16))
    first = tw.scatter(1, leading, digits + 1, axis=axes)
    later = tuple(axis + 1 for axis in axes)

    def narrowed(totals: Any, prefix: Any, rank: Any) -> tuple[Any, Any]:
        """`prefix` with the digit at `rank`, and the rank among the values that begin so.

        Each comes straight from a reduction, so that no pass repeats the work of the ones before.
        """
        rest = rank[..., None] - totals
        longer = tw.reduce(prefix + (rest >= 0), "sum", axis=-1)  # a bin for each digit
        rank = tw.reduce(tw.where(rest >= 0, rest, rank[..., None]), "min", axis=-1)
        return longer.astype(f"u{max(bits // 8, 4)}"), rank

    def select(low: Any, high: Any) -> tuple[Any, Any]:
        totals, prefix, rank = tw.scan(first[None], axis=-1), 0, low
        each = keys.key_of(x[None], x.dtype)
        for above, below in itertools.pairwise(shifts[1:]):
            prefix, rank = narrowed(totals, prefix, rank)
            count = 1 << (above - below)
            digit = (each >> below & (count - 1)).astype(np.uint16)
            index = tw.where(each >> above == np.expand_dims(prefix, later), digit, -1)
            totals = tw.scan(tw.scatter(1, index, count, axis=later), axis=-1)
            prefix = prefix[..., None].astype(np.uint64)
        found, upper = (narrowed(totals, prefix, rank + step)[0] for step in (0, high - low))
        if passes == 1:
            return found, upper
        greater = tw.where(each > np.expand_dims(found, later), each, (1 << bits) - 1)
        is_near = (found ^ upper) >> shifts[-2] == 0  # or else it was not in the last histogram
        return found, tw.where(is_near, upper, binning.extreme(greater, "min", 0, axis=later))

    return first[..., -1], select


def _between(low: Any, high: Any, share: doubles.Double, kind: np.dtype[Any]) -> Any:
    """NumPy's interpolation, which starts from the nearer value, and rounds at each step."""
    is_late = share.mantissa >> (share.shift - 1) > 0
    rest = doubles.power_of_two(share.shift) - share.mantissa
    weight = share._replace(mantissa=tw.where(is_late, rest, share.mantissa)).as_float()
    gap = (high - low).astype(kind)
    step = (gap * tw.where(is_late, -weight, weight).astype(kind)).astype(kind)
    return doubles.plus(tw.where(is_late, high, low) * 1.0, step)


@tw.fuse
def quantiles(x: Any, parts: tw.Table, axes: tw.Const, method: tw.Const, omits: tw.Const) -> Any:
    """One for each row of `parts`, along a first axis. The others are those not among `axes`.

    `method` is "linear"; or "median" or "lower", as NumPy does not interpolate a median or a whole
    q, and so keeps an infinity there. If it `omits` NaNs, they are not counted.
    """
    x = binning.whole_image("quantile", x)
    is_float, size = x.dtype.kind == "f", np.size(x, axes)
    if tw.decide(size > _MOST_VALUES):
        raise tw.LimitError(f"a quantile takes at most {_MOST_VALUES:,} values for each result")
    bits = 8 * max(x.dtype.itemsize, 4 * is_float)
    is_few = tw.decide(size <= _MOST_SORTED) and tw.decide(size > 0)
    nans, select = (_by_sorting if is_few else _by_digits)(x, bits, axes)
    last = size - 1 - nans if omits and is_float else size - 1
    place = doubles.product(_shares(parts, np.ndim(x) - len(axes)), tw.maximum(last, 0))
    rank, share = place.whole(), place.fraction()
    following = tw.minimum(rank + (1 if method == "linear" else share.mantissa > 0), last)
    low, high = (keys.value_of(each, x.dtype) for each in select(rank, following))
    if x.dtype.itemsize == 8:  # whose differences would wrap
        low, high = low * 1.0, high * 1.0
    kind = x.dtype if is_float else tw.float_type()
    if method == "linear":
        found = _between(low, high, share, binning.numpy_type(x) if is_float else kind)
    else:
        found = tw.where(rank == following, low, (low + high) / 2)
    is_void = (last < 0) if omits else (last < 0) | (nans > 0)
    return tw.stored_as(tw.where(is_void, math.nan, found), kind)
