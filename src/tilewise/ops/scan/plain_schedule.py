"""Chooses how an exported scan is divided. Its example's sizes are only a guide."""

from typing import NamedTuple

from tilewise.errors import LimitError
from tilewise.ir.int_math import ceiling, power_above, power_below
from tilewise.ir.monoids import Monoid
from tilewise.ir.symbolic_int import Formula, least
from tilewise.schedule.geometry import Geometry
from tilewise.schedule.reductions import element_bytes, usual_extent
from tilewise.targets.limits import GpuLimits

_THREADS = 256
_LINE = 32
"""The neighbouring threads that it takes for loads to coalesce."""
_WORDS_ALONG, _WORDS_DOWN = 15, 32
"""The 32-bit words that a thread holds. Along a row an odd count avoids bank conflicts."""
_FEWEST_ITEMS = 3
_BAND = 8
_MOST_GROUPS = 1024
"""The threadgroups among which long chains are shared out."""
_GATHERED = 16
"""The most totals of earlier pieces that one thread adds up."""
_FEW_GROUPS = 32
_TILES_WORTH_A_LAUNCH = 5


class PlainSchedule(NamedTuple):
    down: bool
    along: int
    side: int
    """A threadgroup has `side` chains, rows or columns of pixels, with `along` threads for each."""
    items: int
    """The pixels in a row that one thread scans by itself."""
    most_pieces: int = 1
    """A chain is cut into at most this many pieces, each of whole tiles. 0 makes each one tile."""
    is_alone: bool = False
    """Whether there is only one chain at any size."""
    is_layered: bool = False
    """Whether there may be several images."""

    @property
    def tile(self) -> int:
        return self.along * self.items

    @property
    def is_staged(self) -> bool:
        """Whether pixels pass through threadgroup memory, so that loads and stores coalesce."""
        return not self.down and self.along > 1 and self.items > 1

    def pieces(self, length: int) -> int:
        if self.most_pieces == 1:
            return 1
        tiles = ceiling(length, self.tile)
        return least(tiles, self.most_pieces) if self.most_pieces else tiles


def chains_of(geometry: Geometry, down: bool) -> int:
    return geometry.layers * (geometry.width if down else geometry.height)


def _odd(most: int) -> int:
    return max(most - 1, 0) | 1


def _fitted(
    schedule: PlainSchedule, size: int, limits: GpuLimits, has_tile: bool = False
) -> PlainSchedule:
    """Returns `schedule` with fewer items, and then threads, until its threadgroup memory fits."""
    while schedule.along > 1:
        staged = schedule.items * (has_tile or schedule.is_staged)
        slots = schedule.along * schedule.side * (1 + staged)
        if slots * size <= limits.threadgroup_bytes:
            break
        if schedule.is_staged:
            schedule = schedule._replace(items=schedule.items - 2)
        else:
            schedule = schedule._replace(along=schedule.along // 2)
    return schedule


def for_a_scan(geometry: Geometry, down: bool, monoid: Monoid, limits: GpuLimits) -> PlainSchedule:
    size, threads = element_bytes(monoid, geometry.interleave), min(_THREADS, limits.threads)
    extent, chains = geometry.height if down else geometry.width, chains_of(geometry, down)
    length, count = usual_extent(geometry, extent), usual_extent(geometry, chains)
    is_open_ended = isinstance(extent, Formula) and not isinstance(chains, Formula)
    length = 1 << 30 if is_open_ended else length
    if down:
        items = min(power_below(4 * _WORDS_DOWN // size), power_above(length))
        side = min(power_above(count), _LINE)
        along = min(threads // side, power_above(ceiling(length, items)))
    else:
        items = _odd(max(4 * _WORDS_ALONG // size, _FEWEST_ITEMS))
        coalescing = min(power_above(ceiling(length, _FEWEST_ITEMS)), _LINE)
        along = min(max(power_above(ceiling(length, items)), coalescing), threads)
        items = min(items, ceiling(length, along) | 1)
    side = 1 if along > _LINE and not down else min(threads // along, power_above(count))
    schedule = PlainSchedule(down, along, side, items, 1, chains == 1, geometry.layers != 1)
    schedule = _fitted(schedule, size, limits)
    if schedule.along == 1:  # a thread walks its whole chain
        return schedule._replace(items=1)
    groups = ceiling(count, side)
    if groups < _FEW_GROUPS and length > _TILES_WORTH_A_LAUNCH * schedule.tile:
        pieces = min(power_below(_MOST_GROUPS // groups), _GATHERED * schedule.along)
        return schedule._replace(most_pieces=pieces)
    return schedule


def for_an_integral(
    geometry: Geometry, monoid: Monoid, limits: GpuLimits
) -> tuple[PlainSchedule, PlainSchedule]:
    """The pass that sums the columns of each band of rows, and the one that scans a band."""
    size, is_layered = element_bytes(monoid, geometry.interleave), geometry.layers != 1
    items = _odd(max(4 * _WORDS_ALONG // size, _FEWEST_ITEMS))
    last = PlainSchedule(False, _LINE, _BAND, items, is_layered=is_layered)
    last = _fitted(last, size, limits, has_tile=True)
    if 2 * last.side * size > limits.threadgroup_bytes:
        raise LimitError("an integral's pixels are too large for the target's threadgroup memory")
    threads = min(_THREADS, limits.threads)
    return PlainSchedule(True, 1, threads, _BAND, 0, is_layered=is_layered), last
