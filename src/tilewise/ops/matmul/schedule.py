"""Chooses the tiles, K-slabs and split-K of a matrix product on a GPU."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.ir.int_math import ceiling
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits


class MatmulTiling(NamedTuple):
    tile: Block
    """The outputs of a threadgroup."""
    block: Block
    """The outputs of a thread: its register block."""
    slab: int
    """The depth of a K-slab: how much of the inner axis is in threadgroup memory at a time."""

    @property
    def threads(self) -> int:
        if self == DOTS:
            return self.slab
        return self.tile.rows * self.tile.columns // (self.block.rows * self.block.columns)

    def resident(self, size: int) -> int:
        """The threadgroups that should fit on a core, so that one runs while another waits."""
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


DOTS = MatmulTiling(Block(1, 1), Block(1, 1), 256)
"""No tiles: all of a threadgroup's threads share the inner axis of one output."""
SUMMING_THREADS = 64
_FEW_OUTPUTS = 16
_SHORTEST_DOT = 512
_LEAST_DOT_SPLIT = 8192

_SHARES_OF_PEAK = {
    MatmulTiling(Block(128, 128), Block(8, 8), 16): 0.80,
    MatmulTiling(Block(128, 64), Block(8, 8), 16): 0.76,
    MatmulTiling(Block(64, 64), Block(4, 4), 16): 0.52,
    MatmulTiling(Block(32, 32), Block(4, 4), 16): 0.42,
    MatmulTiling(Block(128, 16), Block(4, 4), 32): 0.36,
    MatmulTiling(Block(16, 128), Block(4, 4), 32): 0.36,
}
"""Each tiling's estimated share of peak speed, from its multiply-adds for each load."""
_RESIDENT = 2
_SHORTEST_SLAB = 8
_MOST_SUM_BYTES = 256
"""The most bytes of accumulators in one thread's registers."""
_THREADS_TO_FILL_A_CORE = 256
_SETUP = 32
"""What starting and storing a tile costs, in steps along the inner axis."""
_LEAST_SPLIT = 256
_MOST_SPLITS = 256
_SPLIT_FROM = 2048
_GAIN_WORTH_A_LAUNCH = 1.5


def pitch(extent: int, size: int) -> int:
    """The pitch of a slab's rows, padded so that a column lies in different banks."""
    return extent + 16 // size


class MatmulProblem(NamedTuple):
    outputs: Block
    inner: int
    layers: int
    size: int
    """The size of an accumulator, in bytes."""
    inner_is_dense: bool
    """Whether both operands have their neighbours in memory along the inner axis."""


def choose(problem: MatmulProblem, limits: GpuLimits, may_split: bool) -> tuple[MatmulTiling, int]:
    """Returns the tiling, and the number of splits of the inner axis."""
    outputs, inner, layers, size, inner_is_dense = problem
    is_thin = math.prod(outputs) <= _FEW_OUTPUTS or (min(outputs) == 1 and inner_is_dense)
    if is_thin and inner >= _SHORTEST_DOT and DOTS.threads <= limits.threads:
        wanted = ceiling(2 * _RESIDENT * limits.cores, math.prod(outputs) * layers)
        splits = max(min(wanted, inner // _LEAST_DOT_SPLIT, _MOST_SPLITS), 1)
        return DOTS, splits if may_split else 1

    def cost(tiles: MatmulTiling, share: float, splits: int) -> float:
        across, down = map(ceiling, outputs, tiles.tile)
        waves = ceiling(across * down * layers * splits, limits.cores)
        filled = min(1, waves * tiles.threads / _THREADS_TO_FILL_A_CORE)
        work = tiles.tile.rows * tiles.tile.columns * (ceiling(inner, splits) + _SETUP)
        speed = share * math.pow(filled, 0.25)
        return waves * work / speed * (_GAIN_WORTH_A_LAUNCH if splits > 1 else 1)

    most = min(inner // _LEAST_SPLIT, _MOST_SPLITS) if may_split and inner >= _SPLIT_FROM else 1
    costs = {}
    for tiles, share in _SHARES_OF_PEAK.items():
        available = limits.threadgroup_bytes
        while tiles.threadgroup_bytes(size) > available and tiles.slab > _SHORTEST_SLAB:
            tiles = tiles._replace(slab=tiles.slab // 2)
        if tiles.fits(size, limits):
            for splits in (1 << power for power in range(most.bit_length())):
                costs[tiles, splits] = cost(tiles, share, splits)
    return min(costs, key=costs.__getitem__)


def alternatives(
    chosen: MatmulTiling, splits: int, problem: MatmulProblem, limits: GpuLimits
) -> Iterator[MatmulTiling]:
    """Yields the tilings that add the same terms, and a slab's zero padding, in the same order."""
    slabs = [chosen.slab]
    slabs += [n for n in (8, 16, 32) if splits == 1 and problem.inner % max(n, chosen.slab) == 0]
    others = (each._replace(slab=slab) for slab in slabs for each in _SHARES_OF_PEAK)
    return (each for each in others if chosen != DOTS and each.fits(problem.size, limits))
