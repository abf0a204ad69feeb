"""Which of an axis's pixels a chunk needs."""

from typing import Any, NamedTuple

import numpy as np

from tilewise.call.chunked.reach import Reach


class Span(NamedTuple):
    """The pixels within reach of a chunk, in the image's order.

    Under `wrap`, a chunk near one edge needs pixels from the other. It then gets the image with
    its middle cut out: both its ends are real edges, where any mixture of borders comes out right.
    """

    chunk: range
    first: range
    second: range = range(0)

    @classmethod
    def around(cls, chunk: range, extent: int, reach: Reach) -> "Span":
        start, stop = chunk.start - reach.distance, chunk.stop + reach.distance
        if not reach.wraps or (start >= 0 and stop <= extent):
            return cls(chunk, range(max(start + -start % reach.multiple, 0), min(stop, extent)))
        if stop - start >= extent:
            return cls(chunk, range(extent))
        start, stop = start % extent, stop % extent
        return cls(chunk, range(stop), range(start + (stop - start) % reach.multiple, extent))

    @property
    def gap(self) -> int:
        return self.second.start - self.first.stop if self.second else 0

    @property
    def core(self) -> slice:
        """Where the chunk itself lies among the span's pixels."""
        shift = self.first.start + (self.gap if self.chunk.start >= self.first.stop else 0)
        return slice(self.chunk.start - shift, self.chunk.stop - shift)

    def taken_from(self, array: Any, axis: int, origin: int, extent: int) -> Any:
        """Takes the span from `array`, which starts at `origin` and wraps past the edges."""
        start, stop = self.first.start - origin, self.first.stop - origin
        if not self.second and start >= 0 and stop <= array.shape[axis]:
            return array[(slice(None),) * axis + (slice(start, stop),)]
        pixels = np.concatenate([np.arange(each.start, each.stop) for each in self[1:]])
        return array.take((pixels - origin) % extent, axis)
