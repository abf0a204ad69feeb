"""Choosing a result's chunks, so that each needs about one chunk of what it is computed from."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tilewise.call.chunked.footprints import where_they_may_hold
from tilewise.call.chunked.frames import Frame, Frames, Gather, Index
from tilewise.call.chunked.intervals import Intervals
from tilewise.ir.graph import Image

Chunks = tuple[int, ...]


def result_chunks(
    frames: Frames, chunks_of: Callable[[Image], Mapping[int, Chunks]], most_pixels: int
) -> dict[int, Chunks]:
    """The chunks on each axis that can be cut. They are regular, unless they are an array's own."""
    found: dict[Frame, dict[int, Chunks]] = {}
    for frame in reversed([*frames]):
        found[frame] = {}
        for axis in frame.axes:
            extent = frame.shape[axis]
            own = [chunks_of(each).get(axis, ()) for each in frame.arrays]
            choices = [each for each in own if sum(each) == extent and each[1:]] or [
                _scaled(frames, frame, axis, gather, index, found[gather.source][index.axis])
                for gather in frame.gathers
                for index in gather.indices
            ]
            found[frame][axis] = max(choices, key=len, default=(extent,))
    chunks = found[frames.result]
    while chunks and math.prod(map(max, chunks.values())) > most_pixels:
        axis = max(chunks, key=lambda each: max(chunks[each]))
        chunks[axis] = _regular(sum(chunks[axis]), (max(chunks[axis]) + 1) // 2)
    return chunks


def in_whole_tiles(chunks: Chunks, tile: int | None) -> Chunks:
    """Moves each boundary between chunks back to a boundary between tiles."""
    cuts = {int(each) // tile * tile for each in np.cumsum(chunks[:-1])} if tile else set()
    return tuple(map(int, np.diff([0, *sorted(cuts - {0}), sum(chunks)])))


def _regular(extent: int, size: int) -> Chunks:
    count, rest = divmod(extent, size)
    return (size,) * count + (rest,) * bool(rest)


def _scaled(
    frames: Frames, frame: Frame, axis: int, gather: Gather, index: Index, source: Chunks
) -> Chunks:
    """The chunks along `axis` over each of which `index` passes one of the `source` chunks."""
    extent, axes = frame.shape[axis], frames.knowns.axes_of(index.position)
    if not (source[1:] and axes and axis in axes - gather.broadcast):
        return (extent,)
    slope = _slope(frames, frame, axis, gather, index)
    if slope == 1 and sum(source) == extent:
        return source
    return _regular(extent, max(round(max(source) / slope), 1)) if slope else (extent,)


def _slope(frames: Frames, frame: Frame, axis: int, gather: Gather, index: Index) -> float:
    """How far `index` typically moves for one pixel along `axis`, in the middle of the others."""
    extent = frame.shape[axis]
    step = 1 << max((extent // 4).bit_length() - 1, 0)  # exact for ratios that are powers of two
    middle = {each: (np.float64(size // 2),) * 2 for each, size in enumerate(frame.shape)}
    line = np.arange(0.0, extent, step)
    intervals = Intervals(frames.knowns, {**middle, axis: (line, line)})
    along = (c for c in gather.conditions if axis in (frames.knowns.axes_of(c[0]) or ()))
    used = where_they_may_hold(frozenset(along), intervals)
    low, high, used, _ = np.broadcast_arrays(*intervals(index.position), used, line)
    known = used & np.isfinite(low) & np.isfinite(high)
    moves = abs(np.diff(low[known] + high[known])) / 2
    if not moves.any():
        return 0 if len(moves) else 1
    typical = np.sort(moves[moves > 0])[(np.count_nonzero(moves) - 1) // 2]
    return float(moves[abs(moves - typical) <= 1].mean()) / step  # without jumps, as in a roll
