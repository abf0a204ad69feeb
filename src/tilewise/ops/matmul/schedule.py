"""How a GPU shares out a product of matrices."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.ir.int_math import ceiling
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits


class Tiles(NamedTuple):
    tile: Block
    """A threadgroup's outputs."""
    block: Block
    """A thread's."""
    slab: int
    """How far along the inner axis each pass through threadgroup memory goes."""

    @property
    def threads(self) -> int:
        if self == DOTS:
            return self.slab
        return self.tile.rows * self.tile.columns // (self.block.rows * self.block.columns)

    def resident(self, size: int) -> int:
        """The threadgroups to make room for on a core, so that one runs while another waits."""
        return _RESIDENT if size == 4 else 0

    def threadgroup_bytes(self, size: int) -> int:
        return 2 * self.slab * sum(pitch(extent, size) for extent in self.tile) * size

    def fits(self, size: int, limits: GpuLimits) -> bool:
        return (
            self.block.rows * self.block.columns * size <= _MOST_SUM_BYTES
            and self.threadgroup_bytes(size) <= limits.threadgroup_bytes
            and self.threads <= limits.threads
        )

    def in_words(self) -> str:
        return f"tile {self.tile}, block {self.block}, slab {self.slab}"


DOTS = Tiles(Block(1, 1), Block(1, 1), 256)
"""No tiles: all of a threadgroup's threads share the inner axis of one output."""
SUMMING_THREADS = 64
_FEW_OUTPUTS = 16
_SHORTEST_DOT = 512
_LEAST_DOT_PIECE = 8192

_SHARES_OF_PEAK = {
    Tiles(Block(128, 128), Block(8, 8), 16): 0.80,
    Tiles(Block(128, 64), Block(8, 8), 16): 0.76,
    Tiles(Block(64, 64), Block(4, 4), 16): 0.52,
    Tiles(Block(32, 32), Block(4, 4), 16): 0.42,
    Tiles(Block(128, 16), Block(4, 4), 32): 0.36,
    Tiles(Block(16, 128), Block(4, 4), 32): 0.36,
}
"""Estimates, from the multiply-adds that each does for a load."""
_RESIDENT = 2
_SHORTEST_SLAB = 8
_MOST_SUM_BYTES = 256
"""In one thread's registers."""
_THREADS_TO_FILL_A_CORE = 256
_SETUP = 32
"""What starting and storing a tile costs, in steps along the inner axis."""
_SHORTEST_PIECE = 256
_MOST_PIECES = 256
_LEAST_CUT = 2048
_GAIN_WORTH_A_LAUNCH = 1.5


def pitch(extent: int, size: int) -> int:
    """Of a slab's rows: padded so that a column of it lies in different banks."""
    return extent + 16 // size


class Problem(NamedTuple):
    outputs: Block
    inner: int
    layers: int
    size: int
    """Of a sum, in bytes."""
    inner_is_dense: bool
    """Whether both operands have their neighbours in memory along the inner axis."""


def choose(problem: Problem, limits: GpuLimits, may_cut: bool) -> tuple[Tiles, int]:
    """The tiles, and the number of pieces to cut the inner axis into."""
    outputs, inner, layers, size, inner_is_dense = problem
    is_thin = math.prod(outputs) <= _FEW_OUTPUTS or (min(outputs) == 1 and inner_is_dense)
    if is_thin and inner >= _SHORTEST_DOT and DOTS.threads <= limits.threads:
        wanted = ceiling(2 * _RESIDENT * limits.cores, math.prod(outputs) * layers)
        return DOTS, max(min(wanted, inner // _LEAST_DOT_PIECE, _MOST_PIECES), 1) if may_cut else 1

    def cost(tiles: Tiles, share: float, pieces: int) -> float:
        across, down = map(ceiling, outputs, tiles.tile)
        turns = ceiling(across * down * layers * pieces, limits.cores)
        filled = min(1, turns * tiles.threads / _THREADS_TO_FILL_A_CORE)
        work = tiles.tile.rows * tiles.tile.columns * (ceiling(inner, pieces) + _SETUP)
        return (
            turns
            * work
            / (share * math.pow(filled, 0.25))
            * (_GAIN_WORTH_A_LAUNCH if pieces > 1 else 1)
        )

    most = min(inner // _SHORTEST_PIECE, _MOST_PIECES) if may_cut and inner >= _LEAST_CUT else 1
    costs = {}
    for tiles, share in _SHARES_OF_PEAK.items():
        room = limits.threadgroup_bytes
        while tiles.threadgroup_bytes(size) > room and tiles.slab > _SHORTEST_SLAB:
            tiles = tiles._replace(slab=tiles.slab // 2)
        if tiles.fits(size, limits):
            for pieces in (1 << power for power in range(most.bit_length())):
                costs[tiles, pieces] = cost(tiles, share, pieces)
    return min(costs, key=costs.__getitem__)


def alternatives(
    chosen: Tiles, pieces: int, problem: Problem, limits: GpuLimits
) -> Iterator[Tiles]:
    """Those that add up the same terms in the same order, the zeros that fill a slab too."""
    slabs = [chosen.slab]
    slabs += [n for n in (8, 16, 32) if pieces == 1 and problem.inner % max(n, chosen.slab) == 0]
    others = (each._replace(slab=slab) for slab in slabs for each in _SHARES_OF_PEAK)
    return (each for each in others if chosen != DOTS and each.fits(problem.size, limits))
