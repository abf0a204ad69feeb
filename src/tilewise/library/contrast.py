"""Thresholds and contrast that follow from histograms. Each sample and channel is by itself."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library import binning, doubles, keys
from tilewise.library.common import along, checked_number, one_for_each_axis, spatial_axes

_BYTE = 256
_WIDEST = 16
"""The most bits of a value that a histogram tells apart."""
_MOST_DIVIDED = 1 << 20


def _best_split(counts: Any, count: int) -> tuple[Any, Any]:
    """The last bin of the darker class, and whether there are two classes."""
    level, wide = binning.ramp(count), tw.float_type(widest=True)
    dark, moment = tw.scan(counts, axis=-1), tw.scan(counts * level, axis=-1)
    light, rest = dark[..., -1:] - dark, moment[..., -1:] - moment
    gap = rest.astype(wide) / light.astype(wide) - moment.astype(wide) / dark.astype(wide)
    # scikit-image rounds this product to float32, which settles near ties.
    variance = (dark.astype(np.float32) * light.astype(np.float32)).astype(np.float32) * gap**2
    score = tw.where(dark == 0, -2, tw.where(light == 0, -1, variance))
    best = tw.reduce(score, "max", axis=-1, keepdims=True)
    return tw.reduce(tw.where(score == best, level, count - 1), "min", axis=-1), best[..., 0] > 0


@tw.fuse
def otsu(img: Any, *, keepdims: tw.Const = False) -> Any:
    """Otsu's threshold of each sample and channel, in the image's type. Use `img > threshold`.

    It is scikit-image's `threshold_otsu`. Floats are counted in 256 bins over their finite values.
    Integers have a bin each, but share them if they span more than 65,536 values. A flat image
    gives its value. A near tie may go the other way on a device without float64. With
    `keepdims`, the result broadcasts over the image.

    >>> otsu(np.array([[10, 12, 90], [11, 95, 200]], np.uint8))
    array(12, dtype=uint8)
    """
    axes, x = tuple(spatial_axes(img)), binning.whole_image("otsu", img)
    each = {"axis": axes, "keepdims": True}

    def split(index: Any, count: int) -> list[Any]:
        counts = tw.scatter(1, index, count, axis=axes)
        return [np.expand_dims(found, axes) for found in _best_split(counts, count)]

    if x.dtype.kind == "f":
        low, high = binning.finite_range(x, **each)
        bins = binning.EvenBins.spanning(x, low, high, _BYTE)
        at, are_two = split(bins.number(x), _BYTE)
        centre = (bins.edge(at) + bins.edge(at + 1)) / 2
        found = tw.where(are_two, centre, tw.where(low > high, math.nan, low))
    elif x.dtype.itemsize <= 2:
        found = split(*_levels("otsu", x, 0))[0] + np.iinfo(x.dtype).min
    else:
        key = keys.key_of(x, x.dtype).astype(np.uint64)
        low, high = (binning.extreme(key, op, 0, **each).astype(np.uint64) for op in ("min", "max"))
        shift = tw.maximum(doubles.bit_length(high - low) - _WIDEST, 0).astype(np.uint64)
        at, _ = split(((key - low) >> shift).astype(np.uint16), 1 << _WIDEST)
        found = keys.value_of(
            low + tw.minimum(((at.astype(np.uint64) + 1) << shift) - 1, high - low), x.dtype
        )
    return tw.stored_as(found if keepdims else np.squeeze(found, axes), img.dtype)


def _levels(name: str, img: Any, for_floats: int) -> tuple[Any, int]:
    """Each pixel's level, from 0, and how many levels there are. A float's has a fraction."""
    spatial_axes(img)
    if img.dtype.kind == "f":
        return tw.clip(binning.whole_image(name, img), 0, 1) * (for_floats - 1), for_floats
    if img.dtype.kind == "b" or img.dtype.itemsize > 2:
        raise tw.ArgumentTypeError(
            f"{name} takes integers of 8 or 16 bits, or floats from 0 to 1, not {img.dtype}; "
            "convert it with .astype(), or divide it by its greatest value"
        )
    return binning.whole_image(name, img) - np.iinfo(img.dtype).min, 1 << 8 * img.dtype.itemsize


def _has_fraction(level: Any) -> bool:
    return tw.bounds(level)[1] == math.inf


def _counted(level: Any, first: Any = 0) -> Any:
    """A level's bin, in a histogram that starts at `first`. NaN has none."""
    if not _has_fraction(level):
        return first + level
    return tw.where(tw.isnan(level), -1, first + tw.cast(level, np.uint16))


def _in_type_of(img: Any, levels: Any, count: int) -> Any:
    if img.dtype.kind == "f":
        return tw.stored_as(tw.where(tw.isnan(img), math.nan, levels / (count - 1)), img.dtype)
    return tw.stored_as(levels + np.iinfo(img.dtype).min, img.dtype)


def _curve_type(img: Any) -> Any:
    return tw.float_type() if img.dtype.kind == "f" else np.dtype(f"u{img.dtype.itemsize}")


def _by_channel(table: Any, function: Callable[[Any], Any]) -> Any:
    """`function` of each channel's row, in a table that was counted over the spatial axes."""
    if table.ndim == 1:
        return function(lambda index: table[index])
    return [function(lambda index, c=c: table[c, index]) for c in range(table.shape[0])]


def _entry(curves: Any, index: Any) -> Any:
    """Each channel's entry in its own curve. The curves are an image of one row."""
    row = (0,) * (len(tw.position()) - 1)
    if not np.ndim(index):
        return curves[(*row, index)]
    return np.array([curves[(*row, each)][channel] for channel, each in enumerate(index)])


@tw.stencil
def _mapped(levels: Any, curves: tw.Table) -> Any:
    return _entry(curves, levels[along(levels, 0, 0)])


@tw.stencil
def _equalizing(totals: tw.Table, count: tw.Const) -> Any:
    level = tw.position()[-1]

    def curve(total: Any) -> Any:
        darkest = 0
        for shift in reversed(range(0, count.bit_length() - 1, 4)):  # few loads wait for others
            darkest += sum(total(darkest + (n << shift) - 1) == 0 for n in range(1, 16)) << shift
        others = total(count - 1) - total(darkest)
        spread = tw.maximum(total(level) - total(darkest), 0) * ((count - 1) / others)
        return tw.where(others == 0, level, spread)

    return _by_channel(totals, curve)


@tw.fuse
def equalize(img: Any) -> Any:
    """Spreads the values evenly over their type, as OpenCV's `equalizeHist` does.

    It takes integers of 8 or 16 bits. Floats are clipped to run from 0 to 1, as the result does,
    and are counted in 65,536 levels; NaN is not counted, and stays. A flat image keeps its level.

    >>> equalize(np.array([[50, 50, 51], [52, 52, 53]], np.uint8))
    array([[  0,   0,  64],
           [191, 191, 255]], dtype=uint8)
    """
    levels, count = _levels("equalize", img, 1 << _WIDEST)
    bins = _counted(levels)
    totals = tw.scan(tw.scatter(1, bins, count, axis=tuple(spatial_axes(img))), axis=-1)
    curves = _equalizing(totals, count, shape=binning.row_of(count), dtype=_curve_type(img))
    return _in_type_of(img, _mapped(bins, curves), count)


def _flattened(places: Sequence[Any], extents: Sequence[int]) -> Any:
    flat = 0
    for place, extent in zip(places, extents, strict=True):
        flat = flat * extent + place
    return flat


def _quotient(dividend: Any, divisor: Any) -> Any:
    """`//`, by floats, which are quicker. It is exact for a dividend up to `_MOST_DIVIDED`."""
    return int((dividend + 0.5) * (1 / divisor))


def _nearest_tile(places: Sequence[Any], grid: Sequence[int]) -> Any:
    return _flattened([tw.clip(p, 0, n - 1) for p, n in zip(places, grid, strict=True)], grid)


@tw.stencil(mode="mirror")
def _tiled(levels: Any, tile: tw.Shape, grid: tw.Const, count: tw.Const, how: tw.Const) -> Any:
    """Each pixel's bin, among those of all the tiles."""
    (is_padded, is_short), position = how, tw.position()
    pairs = zip(position, tile, strict=True)
    places = [_quotient(p, side) if is_short else p // side for p, side in pairs]
    level = levels.at(*position) if is_padded else levels[along(levels, 0, 0)]
    return _counted(level, _nearest_tile(places, grid) * count)


def _share_of_a_bin(clip_limit: Any, count: int) -> Any:
    limit = checked_number("clip_limit", clip_limit)
    return doubles.parts_of(min(limit or count, count) / count)


@tw.fuse
def _clipped(counts: Any, share: tw.Table, tile: tw.Shape) -> Any:
    limit = doubles.product(doubles.Double(share[0], share[1]), math.prod(tile)).whole()
    return tw.minimum(counts, tw.maximum(limit, 1))


def _on_curve(total: Any, number: Any, level: Any, tile: Any, count: int) -> Any:
    """A tile's result for a level, after what was clipped is shared out as OpenCV does."""
    first = number * count
    before = tw.where(number == 0, 0, total(first - 1))
    kind = total(0).dtype
    area = kind.type(math.prod(tile))
    excess = area - (total(first + count - 1) - before)
    each, rest = excess // count, (excess % count).astype(np.uint16)
    extra = tw.minimum(_quotient(level, _quotient(count, tw.maximum(rest, 1))) + 1, rest)
    below = total(first + level) - before + each * (level + 1) + extra
    return below.astype(kind) * ((count - 1) / area)


@tw.stencil
def _tile_curves(totals: tw.Table, tile: tw.Shape, count: tw.Const) -> Any:
    number, level = divmod(tw.position()[-1], count)
    return _by_channel(totals, lambda total: _on_curve(total, number, level, tile, count))


def _sides(rank: int) -> list[tuple[int, ...]]:
    """From a corner between tiles to each of the tiles that meet there, in C order."""
    return [*itertools.product((-1, 0), repeat=rank)]


@tw.stencil
def _corner_curves(totals: tw.Table, tile: tw.Shape, grid: tw.Const) -> Any:
    """For each corner, a word with the bytes of its four tiles. A pixel then needs one gather."""
    corner, level = divmod(tw.position()[-1], _BYTE)
    row, column = divmod(corner, grid[1] + 1)
    tiles = [_nearest_tile((row + dy, column + dx), grid) for dy, dx in _sides(2)]

    def word(total: Any) -> Any:
        found = [tw.cast(_on_curve(total, n, level, tile, _BYTE), np.uint8) for n in tiles]
        return sum(each.astype(np.uint32) << 8 * byte for byte, each in enumerate(found))

    return _by_channel(totals, word)


@tw.stencil
def _blended(levels: Any, curves: tw.Table, tile: tw.Shape, grid: tw.Const, count: tw.Const) -> Any:
    """Each pixel's entries in the curves of the tiles around it, weighed by their nearness."""
    level = levels[along(levels, 0, 0)]
    places = [p * (1 / side) + 0.5 for p, side in zip(tw.position(), tile, strict=True)]
    corner = [tw.clip(int(p), 0, n) for p, n in zip(places, grid, strict=True)]

    def entry(sides: Sequence[int]) -> Any:
        first = _nearest_tile([*map(operator.add, corner, sides)], grid) * count
        if not _has_fraction(level):
            return _entry(curves, first + level)
        below = tw.minimum(tw.cast(tw.floor(level), np.uint8), count - 2)
        ends = _entry(curves, first + below), _entry(curves, first + below + 1)
        return tw.lerp(*ends, level - below)

    if curves.dtype == np.uint32:
        word = _entry(curves, _flattened(corner, [n + 1 for n in grid]) * count + level)
        entries = [word >> 8 * byte & 255 for byte in range(4)]
    else:
        entries = [*map(entry, _sides(len(grid)))]
    for place, start in zip(places[::-1], corner[::-1], strict=True):
        pairs = zip(entries[::2], entries[1::2], strict=True)
        entries = [tw.lerp(a * 1.0, b * 1.0, place - start) for a, b in pairs]
    return entries[0]


@tw.fuse
def clahe(img: Any, clip_limit: float = 2.0, grid: tw.Const = (8, 8)) -> Any:
    """Contrast-limited adaptive histogram equalization: OpenCV's, to within a level.

    `grid` counts the tiles on each spatial axis, y before x. One number, or an equal pair, serves
    any rank. No bin of a tile keeps more than `clip_limit` times the mean; 0 means no limit.

    It takes integers of 8 or 16 bits. Floats are clipped to run from 0 to 1, as the result does.
    They are counted in 256 levels, between which the curves are linear; NaN stays.

    >>> clahe(np.array([[50, 50, 51], [52, 52, 53]], np.uint8), 0, grid=1)
    array([[ 85,  85, 128],
           [212, 212, 255]], dtype=uint8)
    """
    levels, count = _levels("clahe", img, _BYTE)
    is_square = isinstance(grid, tuple) and len(grid) == 2 and grid[0] == grid[1]
    counts = one_for_each_axis("grid", grid[0] if is_square else grid, img)
    grid = tuple(checked_number("grid", each, 1, whole=True) for each in counts)
    if tw.decide(min(img.shape) == 0):
        return img
    sizes, length = [*zip(img.shape, grid, strict=True)], math.prod(grid) * count
    # As in OpenCV, if the tiles do not divide one axis, then they grow on all.
    is_padded = tw.decide(sum(size - size // n * n for size, n in sizes) > 0)
    tile = tuple(size // n + is_padded for size, n in sizes)
    padded = tuple(map(operator.mul, tile, grid)) if is_padded else None
    how = is_padded, tw.decide(max(img.shape) <= _MOST_DIVIDED)
    bins = _tiled(levels, tile, grid, count, how, shape=padded)
    counts = tw.scatter(1, bins, length, axis=tuple(spatial_axes(img)))
    share = tw.precompute(_share_of_a_bin, clip_limit, count)
    kind = np.int32 if tw.decide(max(padded or img.shape) <= 1 << 30 // len(grid)) else np.int64
    totals = tw.scan(_clipped(counts, share, tile), axis=-1, dtype=kind)
    if _curve_type(img) == np.uint8 and len(grid) == 2:
        row = 1, math.prod(n + 1 for n in grid) * count
        curves = _corner_curves(totals, tile, grid, shape=row, dtype=np.uint32)
    else:
        row = binning.row_of(length)
        curves = _tile_curves(totals, tile, count, shape=row, dtype=_curve_type(img))
    return _in_type_of(img, _blended(levels, curves, tile, grid, count), count)
