"""Where the arrays of `tw.map_tiles` lie on a GPU, and how many threadgroups share the tiles."""

from collections.abc import Mapping
from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir.int_math import ceiling
from tilewise.ir.routine import Array
from tilewise.ir.symbolic_int import least
from tilewise.targets.limits import GpuLimits

THREADS = 256, 512, 128, 64
"""In a threadgroup: the default, and then the others worth trying."""
SPILL_BYTES = 128 << 20
"""The most device memory that the arrays of one launch take, unless a single tile needs more."""
_RESERVED_BYTES = 256
"""Of threadgroup memory, for broadcasts and padding."""


class Pool(NamedTuple):
    """Memory that arrays share, if they are not needed at the same time."""

    dtype: DType
    is_atomic: bool
    is_spilled: bool
    """Whether it is in device memory."""


class Layout(NamedTuple):
    places: dict[Array, tuple[Pool, int]]
    lengths: dict[Pool, int]

    def bytes_in(self, spilled: bool) -> int:
        return sum(n * p.dtype.size for p, n in self.lengths.items() if p.is_spilled == spilled)


def layout_of(lifetimes: Mapping[Array, range], atomic: set[Array], limits: GpuLimits) -> Layout:
    """The smallest arrays get threadgroup memory. Every element takes whole words."""
    layout = Layout({}, {})
    for array in sorted(lifetimes, key=lambda each: each.length):
        own, is_atomic = lifetimes[array], array in atomic
        dtype = array.dtype if is_atomic or array.dtype.size == 8 else I32
        for pool in (Pool(dtype, is_atomic, False), Pool(dtype, is_atomic, True)):
            taken = sorted(
                (start, start + other.length)
                for other, (its_pool, start) in layout.places.items()
                if its_pool == pool
                and max(own.start, lifetimes[other].start) < min(own.stop, lifetimes[other].stop)
            )
            offset = 0
            for start, stop in taken:
                offset = offset if offset + array.length <= start else max(offset, stop)
            growth = max(offset + array.length - layout.lengths.get(pool, 0), 0)
            needed = layout.bytes_in(False) + growth * dtype.size + _RESERVED_BYTES
            if pool.is_spilled or needed <= limits.threadgroup_bytes:
                layout.places[array] = pool, offset
                layout.lengths[pool] = layout.lengths.get(pool, 0) + growth
                break
    return layout


def share_out(layout: Layout, tiles: int, limits: GpuLimits) -> tuple[int, int]:
    """The launches, and the most tiles in each. Each launch uses the same device memory again."""
    if not (spilled := layout.bytes_in(True)):
        return 1, tiles
    room = max(SPILL_BYTES // spilled, 1)
    room -= room % limits.cores if room > limits.cores else 0
    return ceiling(tiles, room), least(tiles, room)
