"""Histograms and quantiles of whole arrays, and NumPy's functions for them in a fused function."""

import functools
import numbers
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library import binning, quantiles
from tilewise.library.common import checked_number, is_image

_ON_THE_HOST = np.ndarray, list, tuple, range
_BYTE = 256
_MOST_UNPACKED = 8
_MOST_BINS = (1 << 31) - 1


def _listed(axis: Any) -> list[Any]:
    return [*axis] if isinstance(axis, tuple | list) else [axis]


def _any_rank(options: dict[str, Any], axis: Any, tile: Any = None) -> dict[str, Any]:
    """A call needs a layout only if it names axes by letter, or has tiles."""
    is_spatial = tile is not None or any(isinstance(each, str) for each in _listed(axis))
    return options if is_spatial or options.get("layout") else options | {"layout": "..."}


def _typed(types: Any, *ends: Any) -> list[Any]:
    """A run-time number has lost its type, which sets that of NumPy's edges."""
    return [each(end) if each else end for each, end in zip(types, ends, strict=True)]


def _bins_for(kind: Any, working: Any, bins: Any, types: Any, *ends: Any) -> binning.Bins:
    return binning.bins_for(kind, working, bins, *_typed(types, *ends))


def _edges_for(kind: Any, bins: Any, types: Any, *ends: Any) -> Any:
    return binning.edges_for(kind, bins, *_typed(types, *ends))


@tw.fuse
def _histogram(
    img: Any,
    weights: Any,
    low: Any,
    high: Any,
    *,
    bins: tw.Const,
    edges: tw.Table,
    types: tw.Const,
    axis: tw.Const,
    tile: tw.Const,
    with_edges: tw.Const = False,
) -> Any:
    x, is_present, found = binning.whole_image("histogram", img), True, None
    has_range = low is not None and not (is_image(low) or is_image(high))
    is_known = has_range or isinstance(bins, np.ndarray)
    method, kind, ends = None, binning.numpy_type(x), (types, low, high)
    if is_known:
        method, count, *tables = tw.precompute(_bins_for, kind, tw.float_type(), bins, *ends)
    if kind.itemsize == 1 and method != "identity" and weights is axis is tile is None:
        # Counting each byte first leaves only 256 values to find the range and the bins of.
        least = np.iinfo(kind).min
        weights = tw.scatter(1, x - least, _BYTE)
        x, is_present = (binning.ramp(_BYTE) + least).astype(kind), weights > 0
    if is_known:
        index = binning.in_known_bins(x, method, *tables)
        if with_edges:
            found = binning.as_image(tw.precompute(_edges_for, kind, bins, *ends))
    elif edges is None:
        (index, even), count = binning.in_found_range(x, bins, low, high, is_present), bins
        found = even.edge(binning.ramp(count + 1)) if with_edges else None
    else:
        index, count = binning.between_edges(x, edges), len(edges) - 1
    counts = tw.scatter(1 if weights is None else weights, index, count, axis=axis, tile=tile)
    return (counts, found) if with_edges and edges is None else counts


def _call_for(img: Any, bins: Any, span: Any, weights: Any, **options: Any) -> Any:
    """Sorts a histogram's arguments into what is compiled in, what the host reads, and the rest."""
    edges, ends = None, (None, None)
    if hasattr(bins, "may_hold_zeros") and not bins.table.image:
        bins = np.asarray(bins)  # on the device it would be rounded to the working float
    if isinstance(bins, _ON_THE_HOST) and np.ndim(bins):
        bins = np.asarray(bins)
    elif getattr(bins, "ndim", None):
        bins, edges = None, bins
    else:
        bins = bins.__index__() if hasattr(bins, "__index__") else bins
        bins = checked_number("bins", bins, 1, _MOST_BINS, whole=True)
        ends = ends if span is None else _pair(span)
    types = tuple(type(each) if isinstance(each, np.generic) else None for each in ends)
    stated = {"bins": bins, "edges": edges, "types": types}
    return functools.partial(_histogram, img, weights, *ends, **stated, **options)


def _pair(span: Any) -> tuple[Any, Any]:
    ends: list[Any] = [*span] if np.iterable(span) and not isinstance(span, str) else []
    are_numbers = (isinstance(e, numbers.Real) or getattr(e, "ndim", None) == 0 for e in ends)
    if len(ends) != 2 or not all(are_numbers):
        raise tw.ArgumentTypeError(f"histogram: range is (low, high) or None, not {span!r}")
    return ends[0], ends[1]


@tw.method
def histogram(
    img: Any,
    bins: Any,
    range: Any = None,
    weights: Any = None,
    *,
    axis: Any = None,
    tile: Any = None,
    **options: Any,
) -> Any:
    """The counts of `np.histogram`, for a number of `bins` over `range`, or an array of edges.

    Without a `range`, the bins span the finite values of the whole array, and nothing is read back
    to find them. NaN is in no bin. With `weights`, each bin is the sum of its elements' weights.

    `axis` and `tile` are `tw.scatter`'s: the axes that remain come first, and the bins last.

    >>> histogram(np.array([0, 0.5, 1, 1, 7, np.nan]), 2, (0, 1))
    array([1, 3])
    >>> histogram(np.array([[1, 2, 9], [4, 4, 5]], np.uint8), [0, 3, 10], axis=1)
    array([[2, 1],
           [0, 3]])
    """
    options = _any_rank(options, axis, tile)
    return (yield _call_for(img, bins, range, weights, axis=axis, tile=tile, **options))


def _numbered(x: Any, axis: Any) -> tuple[int, ...]:
    tw.reduce(x != 0, "or", axis)  # which checks them, and is never computed
    rank = np.ndim(x)
    if axis is None:
        return tuple(range(rank))
    letters = "".join(each for each in _listed(axis) if isinstance(each, str))
    given = {each % rank for each in _listed(axis) if not isinstance(each, str)}
    return tuple(at for at in range(rank) if at in given or x.layout[at] in letters)


@tw.fuse
def _quantile(
    x: Any, *q: Any, is_one: tw.Const, axis: tw.Const, keepdims: tw.Const, how: tw.Const
) -> Any:
    whole, method, omits = how
    axes = _numbered(binning.whole_image("quantile", x), axis)
    parts = tw.precompute(quantiles.parts_of_each, whole, *q)
    found = quantiles.quantiles(x, parts, axes, method, omits)
    found = np.expand_dims(found, tuple(each + 1 for each in axes)) if keepdims else found
    if is_one or len(q) > _MOST_UNPACKED:
        return found[0] if is_one else found
    return np.stack([found[each] for each in range(len(q))])  # as in `low, high = ...`


def _quantile_call(x: Any, q: Any, how: tuple[int, str, bool], **options: Any) -> Any:
    q = np.asarray(q) if hasattr(q, "may_hold_zeros") else q
    is_one = not isinstance(q, _ON_THE_HOST) or getattr(q, "ndim", 1) == 0
    each = [q] if is_one else [*q]
    for value in each or [q]:
        if np.iterable(value) or is_image(value) or value is None:
            raise tw.ArgumentTypeError(f"q is a number, or a list of them on the host; not {q!r}")
    if how[0] == 1 and all(isinstance(value, numbers.Integral) for value in each):
        how = 1, "lower", how[2]
    return functools.partial(_quantile, x, *each, is_one=is_one, how=how, **options)


@tw.method
def quantile(x: Any, q: Any, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
    """`np.quantile`, with its linear method. Several `q` give a first axis.

    Nothing is sorted or read back, and a new `q` compiles nothing. A NaN, or no values at all,
    gives NaN. Integers give the working float; with `dtype=np.float64` it has NumPy's bits.

    >>> quantile(np.array([[4, 1, 9], [3, 8, 2]], np.uint8), [0.5, 0.75])
    array([3.5, 7. ], dtype=float32)
    >>> quantile(np.array([[4.0, 1, 9], [3, np.nan, 2]]), 0.25, axis=1)
    array([2.5, nan])
    """
    options = {"axis": axis, "keepdims": keepdims, **_any_rank(options, axis)}
    return (yield _quantile_call(x, q, (1, "linear", False), **options))


def numpys_quantile(function: Any, image: Any, axis: Any, keepdims: bool, **options: Any) -> Any:
    name = function.__name__
    q, method = options.pop("q", 0.5), options.pop("method", "linear")
    options.pop("overwrite_input", None)
    if options or method != "linear":
        raise tw.LanguageError(
            f"np.{name} across pixels cannot be compiled with {min(options, default='method')}="
        )
    how = 100 if "percent" in name else 1, "median" if "median" in name else method, "nan" in name
    return _quantile_call(image, q, how, axis=axis, keepdims=keepdims)()


def numpys_histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    call = _call_for(a, bins, range, weights, axis=None, tile=None, with_edges=True)
    counts, edges = call() if call.keywords["edges"] is None else (call(), bins)
    return counts / np.diff(edges) / counts.sum() if density else counts, edges
