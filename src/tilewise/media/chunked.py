"""Arrays that are read or computed a block at a time, because they may not fit in memory."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Slices = tuple[slice, ...]

BLOCK = 1 << 21
"""Samples that are worked on at once. A file with no more than this is read whole."""
_MOST_KEPT = 64 << 20
"""Bytes of cached chunks. A wider image decodes them again for the rows above and below."""
_MOST_THREADS = 4


@dataclass(frozen=True)
class Chunked:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    read: Callable[[Slices], np.ndarray[Any, Any]]
    """Takes a slice for each axis, with both of its ends inside the array."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, region: Slices) -> np.ndarray[Any, Any]:
        cuts = itertools.zip_longest(region, self.shape, fillvalue=slice(None))
        return self.read(tuple(slice(*cut.indices(size)[:2]) for cut, size in cuts))  # type: ignore

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        whole = np.empty(self.shape, dtype or self.dtype)
        for region in blocks(self.shape, self.chunks):
            whole[region] = self[region]
        return whole


class ChunkCache:
    """Assembles blocks from one file's chunks, and caches those that the next blocks will read."""

    def __init__(self, chunk_bytes: int, in_a_row: int) -> None:
        count = min(3 * in_a_row + 32, _MOST_KEPT // chunk_bytes)
        self._chunk = functools.lru_cache(count)(lambda decode, index: decode(index))

    def array(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        chunks: tuple[int, ...],
        decode: Callable[[tuple[int, ...]], np.ndarray[Any, Any]],
    ) -> Chunked:
        """`decode` takes a chunk's number along each axis, and is called on several threads."""

        def read(region: Slices) -> np.ndarray[Any, Any]:
            from concurrent.futures import ThreadPoolExecutor

            block = np.empty([cut.stop - cut.start for cut in region], dtype)
            parts = [*itertools.product(*map(_overlaps, region, chunks))]

            def fill(first: int) -> None:
                for part in parts[first::threads]:
                    index, inside, where = zip(*part, strict=True)
                    block[where] = self._chunk(decode, index)[inside]

            threads = min(os.cpu_count() or 1, _MOST_THREADS)
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(fill, range(threads)))
            return block

        return Chunked(shape, dtype, chunks, read)


def _overlaps(cut: slice, side: int) -> Iterator[tuple[int, slice, slice]]:
    """Yields each chunk that a slice meets: its number, and the overlap within chunk and slice."""
    for origin in range(cut.start - cut.start % side, cut.stop, side):
        start, stop = max(origin, cut.start), min(origin + side, cut.stop)
        inside = slice(start - origin, stop - origin)
        yield origin // side, inside, slice(start - cut.start, stop - cut.start)


def blocks(shape: Sequence[int], chunks: Sequence[int], share: float = 1) -> Iterator[Slices]:
    """Covers an array in C order with runs of whole chunks, each of about `share * BLOCK`."""
    steps, size = [*map(min, chunks, shape)], int(BLOCK * share)
    for axis in reversed(range(len(shape))):
        steps[axis] = min(steps[axis] * max(size // max(math.prod(steps), 1), 1), shape[axis])
        if steps[axis] < shape[axis]:
            break
    return itertools.product(
        *(
            [slice(start, min(start + step, side)) for start in range(0, side, step or 1)]
            for side, step in zip(shape, steps, strict=True)
        )
    )


def read_ahead(pixels: Any, chunks: Sequence[int]) -> Generator[tuple[Slices, Any], None, None]:
    """Yields each block with its values, while another thread reads or computes the next."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as worker:
        before = None
        for region in blocks(pixels.shape, chunks):
            started = region, worker.submit(pixels.__getitem__, region)
            if before:
                yield before[0], before[1].result()
            before = started
        if before:
            yield before[0], before[1].result()


def mapped(function: Callable[[Any], Any], pixels: Any) -> Any:
    """Applies a pointwise function to an HW or HWC image, lazily if the image is chunked."""
    if not isinstance(pixels, Chunked):
        return function(pixels)
    sample = function(np.zeros((1, 1, *pixels.shape[2:]), pixels.dtype))
    return Chunked(
        pixels.shape[:2] + sample.shape[2:],
        sample.dtype,
        pixels.chunks[:2] + sample.shape[2:],
        lambda region: function(pixels[region[:2]])[:, :, *region[2:]],
    )
