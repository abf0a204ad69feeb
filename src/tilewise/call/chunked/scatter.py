"""A scatter of Dask arrays: each chunk fills bins of its own, which `op` then combines."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from tilewise.call.chunked.chunk_sizes import in_whole_tiles
from tilewise.call.function import Function
from tilewise.ir.int_math import ceiling
from tilewise.language.core.whole_images import copy_of
from tilewise.language.definition import Const
from tilewise.language.intrinsics import where
from tilewise.ops.scatter import trace
from tilewise.runtime.cpu.threads import as_a_task

_UFUNCS: dict[str, Any] = {
    "sum": np.add, "min": np.minimum, "max": np.maximum,
    "or": np.bitwise_or, "and": np.bitwise_and, "xor": np.bitwise_xor,
}  # fmt: skip


class Binning(NamedTuple):
    op: str
    dtype: np.dtype[Any]
    bins: int
    """The bins of one sample or tile."""
    tiles: tuple[int | None, ...]
    """For each axis of the pixels: 1 if it is kept, and None if it is combined whole."""
    layout: str


def scattered(index: Any, values: Any, how: Binning, keywords: Mapping[str, Any]) -> Any:
    """Returns an array with a place for each tile on each axis of `index`, and then the bins.

    `index` has a `Scatter`'s flat indices, and `values` is an array or a number.
    """
    op, dtype, count, tiles, _ = how
    chunks = [
        in_whole_tiles(sizes, tile) if tile else sizes
        for sizes, tile in zip(index.chunks, tiles, strict=True)
    ]
    arrays = [
        da.broadcast_to(each, index.shape).rechunk(chunks) if isinstance(each, da.Array) else each
        for each in (index, values)
    ]
    places = [
        tuple(ceiling(n, tile) if tile else 1 for n in sizes)
        for sizes, tile in zip(chunks, tiles, strict=True)
    ]
    wide = np.dtype(np.float64) if dtype.kind == "f" else dtype
    meta = da.utils.meta_from_array(index, index.ndim + 1, wide)
    task = functools.partial(_of_one_chunk, how, wide, keywords)
    bins = da.map_blocks(task, *arrays, new_axis=index.ndim, chunks=(*places, (count,)), meta=meta)
    if whole := tuple(axis for axis, tile in enumerate(tiles) if not tile):
        combine = functools.partial(_combined, op)
        bins = da.reduction(bins, combine, combine, whole, True, wide, meta=meta)
    return bins.astype(dtype)


def _combined(op: str, bins: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    return _UFUNCS[op].reduce(bins, axis, bins.dtype, keepdims=keepdims)


def _in_own_bins(index: Any, values: Any, how: Const) -> Any:
    """Its place in the chunk tells a pixel's sample or tile, so the index need not."""
    op, dtype, count, tiles, layout = how
    sides = tuple(tile for tile, letter in zip(tiles, layout, strict=True) if letter != "N")
    whole = tuple(axis for axis, tile in enumerate(tiles) if not tile)
    axis, tile = (whole, None) if set(tiles) <= {1, None} else (None, sides)
    own = where(index < 0, -1, index % count)
    terms = copy_of(values, own).astype(dtype)
    return trace.scatter([terms], [own], (count,), op, axis, tile, None)


_IN_OWN_BINS = Function(_in_own_bins, False, {})


def _of_one_chunk(
    how: Binning, wide: np.dtype[Any], keywords: Mapping[str, Any], index: Any, values: Any
) -> Any:
    pairs = zip(index.shape, how.tiles, strict=True)
    places = [ceiling(size, tile) if tile else 1 for size, tile in pairs]
    with as_a_task():
        bins = _IN_OWN_BINS(index, values, how, layout=how.layout, **keywords)
    return bins.astype(wide).reshape(*places, how.bins)
