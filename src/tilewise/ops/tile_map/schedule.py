"""Where the arrays of `tw.map_tiles` lie on a GPU, and how many threadgroups share the tiles."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir.int_math import ceiling
from tilewise.ir.routine import RoutineArray
from tilewise.ir.symbolic_int import least
from tilewise.targets.limits import GpuLimits

THREADS = 256, 512, 128, 64
"""The threads in a threadgroup: the default, and then the others worth trying."""
SPILL_BYTES = 128 << 20
"""The most device memory that the arrays of one launch take, unless a single tile needs more."""
RESERVED_BYTES = 256
"""The threadgroup memory that is kept for broadcasts and padding."""


class ScratchPool(NamedTuple):
    """Memory that is shared by arrays whose lifetimes do not overlap."""

    dtype: DType
    is_atomic: bool
    is_spilled: bool
    """Whether the pool is in device memory, rather than threadgroup memory."""


class ScratchLayout(NamedTuple):
    """The pool and offset of each array, and the length of each pool."""

    offsets: dict[RoutineArray, tuple[ScratchPool, int]]
    lengths: dict[ScratchPool, int]

    def bytes_in(self, spilled: bool) -> int:
        return sum(n * p.dtype.size for p, n in self.lengths.items() if p.is_spilled == spilled)


def layout_of(
    lifetimes: Mapping[RoutineArray, range], atomic: set[RoutineArray], limits: GpuLimits
) -> ScratchLayout:
    """Gives threadgroup memory to the smallest arrays, and spills the rest. Elements take words."""
    by_length = sorted(lifetimes, key=lambda each: each.length)
    usual, packed = (_first_fit(o, lifetimes, atomic, limits) for o in (by_length, by_length[::-1]))
    # Placing the largest first leaves smaller gaps, but must not push small arrays out.
    is_better = usual.bytes_in(True) or packed.bytes_in(False) < usual.bytes_in(False)
    return packed if is_better and not packed.bytes_in(True) else usual


def _first_fit(
    order: Sequence[RoutineArray],
    lifetimes: Mapping[RoutineArray, range],
    atomic: set[RoutineArray],
    limits: GpuLimits,
) -> ScratchLayout:
    layout = ScratchLayout({}, {})
    for array in order:
        lifetime, is_atomic = lifetimes[array], array in atomic
        dtype = array.dtype if is_atomic or array.dtype.size == 8 else I32
        for pool in (ScratchPool(dtype, is_atomic, False), ScratchPool(dtype, is_atomic, True)):
            taken = sorted(
                (start, start + other.length)
                for other, (its_pool, start) in layout.offsets.items()
                if its_pool == pool
                and max(lifetime.start, lifetimes[other].start)
                < min(lifetime.stop, lifetimes[other].stop)
            )
            offset = 0
            for start, stop in taken:
                offset = offset if offset + array.length <= start else max(offset, stop)
            growth = max(offset + array.length - layout.lengths.get(pool, 0), 0)
            needed = layout.bytes_in(False) + growth * dtype.size + RESERVED_BYTES
            if pool.is_spilled or needed <= limits.threadgroup_bytes:
                layout.offsets[array] = pool, offset
                layout.lengths[pool] = layout.lengths.get(pool, 0) + growth
                break
    return layout


def share_out(layout: ScratchLayout, tiles: int, limits: GpuLimits) -> tuple[int, int]:
    """Returns the number of launches, and the most tiles in each. They reuse the spill memory."""
    if not (spilled := layout.bytes_in(True)):
        return 1, tiles
    most = max(SPILL_BYTES // spilled, 1)
    most -= most % limits.cores if most > limits.cores else 0
    return ceiling(tiles, most), least(tiles, most)
