"""Which of a histogram's bins each value falls in, exactly as in NumPy. -1 is none of them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewise import api as tw
from tilewise.library import doubles
from tilewise.library.common import is_image

_Array = np.ndarray[Any, Any]
_MOST_ESTIMATED = 1 << 20
"""With no more bins than this, a float32 finds the nearest edge."""


class Bins(NamedTuple):
    """Bins whose edges the host knows, in terms of the values of one type."""

    method: str
    """The cheapest that is always right: "identity", "scale", "estimate" or "search"."""
    length: int
    starts: Any
    """The least value in each bin or a later one, up to the last bin that a value can reach."""
    ends: Any
    """The least and the greatest value in any bin."""
    line: Any
    """What to subtract from a value, and what to multiply that by, to estimate its bin."""


def whole_image(caller: str, img: Any) -> Any:
    """`img` without the fraction that a stage keeps, and with bools as bytes."""
    if not is_image(img):
        raise tw.ArgumentTypeError(f"{caller} takes a whole image or array, not {img!r}")
    kind = img.dtype
    return img.astype(np.uint8 if kind.kind == "b" else kind)


def numpy_type(img: Any) -> np.dtype[Any]:
    """The type that NumPy would take `img` in. It cannot compute in bfloat16."""
    kind: np.dtype[Any] = img.dtype
    return kind if kind.kind in "iu" or kind.name.startswith("float") else np.dtype(np.float32)


def edges_for(kind: np.dtype[Any], bins: Any, low: Any, high: Any) -> _Array:
    """On the host, NumPy's edges."""
    try:
        span = None if low is None else (low, high)
        with np.errstate(all="ignore"):
            edges = np.histogram_bin_edges(np.empty(0, kind), bins, span)
    except (ValueError, OverflowError) as error:
        raise tw.ArgumentError(f"histogram: {error}") from None
    if edges.dtype.kind not in "iuf" or len(edges) < 2 or np.isnan(edges).any():
        raise tw.ArgumentError(f"histogram: the edges must be two or more numbers, not {edges}")
    return edges


def _least(kind: np.dtype[Any], passes: Callable[[_Array], Any], count: int) -> _Array:
    """For each of `count` rising tests, the least value that passes; or else the greatest."""
    unsigned = np.dtype(f"u{kind.itemsize}")
    sign = unsigned.type(1 << (8 * kind.itemsize - 1))

    def value(key: _Array) -> Any:
        if kind.kind != "f":
            return (key ^ sign if kind.kind == "i" else key).view(kind)
        found = np.where(key >= sign, key ^ sign, ~key).view(kind)
        return np.where(np.isnan(found), np.copysign(kind.type(math.inf), found), found)

    keys = np.zeros(count, unsigned)
    for bit in reversed(range(8 * kind.itemsize)):
        keys[~passes(value(keys | ((1 << bit) - 1)))] |= 1 << bit
    return np.asarray(value(keys))


def _before(values: _Array) -> Any:
    return np.nextafter(values, -math.inf) if values.dtype.kind == "f" else values - 1


def bins_for(kind: np.dtype[Any], working: np.dtype[Any], bins: Any, low: Any, high: Any) -> Bins:
    """On the host, the bins that `np.histogram` has for these arguments."""
    edges = edges_for(kind, bins, low, high)
    low, high = edges[[0, -1]] if low == high else (low, high)
    with np.errstate(all="ignore"):
        first, beyond = _least(kind, lambda x: np.append(x[:1] >= low, x[1:] > high), 2)[:, None]
        last = _before(beyond) if beyond > high else beyond
        reached = edges[1:-1][edges[1:-1] <= last]
        is_held = reached.dtype == kind
        inner = reached if is_held else _least(kind, lambda x: x >= reached, len(reached))
        starts, ends = np.append(first, inner), np.append(first, last)
        width = np.float64(edges[-1]) - np.float64(edges[0])
        line = np.array([edges[0], (len(edges) - 1) / width], working)
        if (first >= low) & (last <= high) & (first <= last):
            method = _method(starts, last, line, len(edges) - 1)
        else:
            method, ends = "search", np.array([1, 0], kind)
    held = np.promote_types(kind, np.float32) if kind.kind == "f" else kind
    return Bins(method, len(edges) - 1, starts.astype(held), ends.astype(held), line)


def _method(starts: _Array, last: _Array, line: _Array, count: int) -> str:
    """Tries each on both ends of every bin. That is enough, as none ever falls as a value rises."""
    (used,) = np.append(starts[:-1] < starts[1:], True).nonzero()
    values, top = np.stack([starts, np.append(_before(starts[1:]), last)])[:, used], len(starts) - 1
    is_integer = starts.dtype.kind != "f" and starts[0] == 0 and (values == used).all()
    if is_integer and top == min(count - 1, np.iinfo(starts.dtype).max):
        return "identity"
    places = np.clip((values.astype(line.dtype) - line[0]) * line[1], 0, top)
    if (np.floor(places) == used).all():
        return "scale"
    return "estimate" if np.isin(np.rint(places) - used, (0, 1)).all() else "search"


def _within(place: Any, top: Any) -> Any:
    return tw.clip(int(place), 0, top)


def _corrected(x: Any, place: Any, starts: Any, top: Any) -> Any:
    """The bin on one side or the other of the edge that is nearest to an estimated place."""
    edge = _within(tw.rint(place), top)
    return edge - (x < starts[edge])


def _searched(x: Any, starts: Any, top: int) -> Any:
    found = 0
    for bit in reversed(range(top.bit_length())):
        further = found + (1 << bit)
        found = tw.where(starts[further] <= x, further, found)
    return tw.minimum(found, top)


@tw.fuse
def in_known_bins(
    x: Any, method: tw.Const, starts: tw.Table, ends: tw.Table, line: tw.Table
) -> Any:
    if method == "identity":
        return x
    place, top = (x - line[0]) * line[1], starts.shape[0] - 1
    if method == "scale":
        found = _within(place, top)
    elif method == "estimate":
        found = _corrected(x, place, starts, top)
    else:
        found = _searched(x, starts, int(top))
    return tw.where((ends[0] <= x) & (x <= ends[1]), found, -1)


@tw.fuse
def between_edges(x: Any, edges: tw.Table) -> Any:
    """For edges that only the device knows."""
    count = len(edges) - 1
    return tw.where((edges[0] <= x) & (x <= edges[count]), _searched(x, edges, count - 1), -1)


def extreme(x: Any, op: str, identity: Any, **axes: Any) -> Any:
    """The "min" or "max" of `x`, or `identity` if it is empty."""
    if all(tw.decide(np.size(x, axis) > 0) for axis in range(np.ndim(x))):
        return tw.reduce(x, op, **axes)
    return tw.reduce(x != 0, "sum", **axes).astype(np.uint8) + identity


def finite_range(x: Any, **axes: Any) -> tuple[Any, Any]:
    """The least and the greatest finite value, as floats. Without any, the first is the greater."""
    is_finite = tw.isfinite(x) if x.dtype.kind == "f" else True
    return (
        extreme(tw.where(is_finite, x * 1.0, math.inf), "min", math.inf, **axes),
        extreme(tw.where(is_finite, x * 1.0, -math.inf), "max", -math.inf, **axes),
    )


class EvenBins(NamedTuple):
    """Bins between two floats that only the device knows, with NumPy's steps and roundings."""

    low: Any
    high: Any
    length: int
    kind: np.dtype[Any]

    @classmethod
    def spanning(cls, x: Any, low: Any, high: Any, count: int) -> "EvenBins":
        """Over the `finite_range` of `x`, which is widened if it has one value or none."""
        kind = numpy_type(x) if x.dtype.kind == "f" else tw.float_type()
        margin, is_empty = tw.where(low == high, 0.5, 0), low > high
        low, high = tw.where(is_empty, 0, low - margin), tw.where(is_empty, 1, high + margin)
        return cls(low.astype(kind), high.astype(kind), count, kind)

    def _rounded(self, value: Any) -> Any:
        return value.astype(self.kind)

    def _from_low(self, value: Any) -> Any:
        return self._rounded(value * self._scale() - self.low * self._scale())

    def _scale(self) -> Any:
        """A half if the width would overflow, where NumPy gives up."""
        return tw.where(tw.isinf(self._rounded(self.high - self.low)), 0.5, 1.0)

    def edge(self, number: Any) -> Any:
        step = self._rounded(self._from_low(self.high) / self.length)
        offset = self._rounded(self._rounded(number) * step)
        edge = self._rounded(doubles.plus(self.low * self._scale(), offset))
        edge = tw.where(self._scale() < 1, 2 * edge, edge)
        return tw.where(number == self.length, self.high, edge)

    def number(self, x: Any) -> Any:
        share = self._rounded(self._from_low(x) / self._from_low(self.high))
        found = _within(self._rounded(share * self.length), self.length - 1)
        found = found - (x < self.edge(found))
        found = tw.minimum(found + (x >= self.edge(found + 1)), self.length - 1)
        return tw.where((self.low <= x) & (x <= self.high), found, -1)


@tw.stencil
def _whole_starts(low: Any, high: Any, count: tw.Const) -> Any:
    least, most = tw.bounds([low, high])
    step = doubles.quotient(tw.maximum(high - low, 1), count)
    start = doubles.ceiling_of_sum(low, doubles.product(step, tw.position()[-1]))
    return start.astype(np.int32 if least >= -(1 << 31) and most < 1 << 31 else np.int64)


@tw.fuse
def _by_starts(x: Any, low: Any, high: Any, starts: tw.Table, count: tw.Const) -> Any:
    row = _Row(starts)
    if count > _MOST_ESTIMATED:
        found = _searched(x, row, count - 1)
    else:
        found = _corrected(x, (x - low) * (count / tw.maximum(high - low, 1)), row, count - 1)
    return tw.where((low <= x) & (x <= high), tw.where(low == high, count // 2, found), -1)


def in_found_range(
    x: Any, count: int, low: Any, high: Any, is_present: Any
) -> tuple[Any, EvenBins]:
    """For a range from the device: by default, that of the values present. Also gives the bins."""
    is_whole = x.dtype.kind != "f" and tw.float_type() != np.float64
    if is_whole and x.dtype.itemsize == 8:
        raise tw.DeviceError(
            "histogram: this device has no float64, so 64-bit integers need a range of two numbers"
        )
    if low is None and is_whole:
        limits = np.iinfo(x.dtype)
        low = extreme(tw.where(is_present, x, limits.max), "min", 0)
        high = extreme(tw.where(is_present, x, limits.min), "max", 1)
    elif low is None:
        low, high = finite_range(x if is_present is True else tw.where(is_present, x, math.nan))
    even = EvenBins.spanning(x, low * 1.0, high * 1.0, count)
    if not is_whole or math.inf in (tw.bounds(low)[1], tw.bounds(high)[1]):
        return even.number(x * 1.0), even
    starts = _whole_starts(low, high, count, shape=row_of(count))
    return _by_starts(x, low, high, starts, count), even


def row_of(length: Any) -> tuple[Any, ...]:
    """The `shape=` of one row, whatever the call's spatial axes."""
    return (*[1] * (len(tw.position()) - 1), length)


def first_row(img: Any) -> Any:
    """An image of one row, as an array with one axis."""
    return img[(0,) * (np.ndim(img) - 1)]


@tw.stencil
def _column() -> Any:
    return tw.position()[-1]


def ramp(length: int) -> Any:
    """`np.arange`, as a whole image."""
    return first_row(_column(shape=row_of(length)))


def as_image(table: Any) -> Any:
    return tw.stored_as(
        table[ramp(table.shape[0])], tw.float_type() if table.dtype == np.float64 else table.dtype
    )


class _Row:
    """A table of one row, indexed along it."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __getitem__(self, index: Any) -> Any:
        return self.table[(*[0] * (self.table.ndim - 1), index)]
