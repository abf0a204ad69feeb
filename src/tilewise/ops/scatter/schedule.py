"""Where a scatter's totals are kept, and how its pixels are shared out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir.graph import BATCH, DEPTH, ROW, Shape
from tilewise.ir.int_math import ceiling, power_above, power_below, round_up
from tilewise.ir.operations import TileSizes
from tilewise.ir.symbolic_int import Formula
from tilewise.ops.scatter.accumulators import Accumulator
from tilewise.schedule.geometry import CHUNK, Geometry
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits, GpuLimits

MOST_IN_A_GROUP = 1 << 16
"""The most pixels that a threadgroup takes. It bounds the private totals."""
_FEWEST_SLOTS, _MOST_CACHED = 256, 2048
_THREADS_A_CORE = 1024
"""More threadgroups would hide more waiting, but each has its private bins to flush."""
_BLOCK, _OWN_BLOCK = 16, 32
"""The most pixels that a thread loads at once."""
_WORTH_PRIVATE = 2
"""Contributions to a bin, on average."""
_EXPORTED_ROWS = 16
_USUAL_REPEATS = 4
LARGEST_OWN_TILE = 256

PIECE = 1 << 12
"""The CPU shares out rows in pieces of this many pixels."""
_TASK_PIXELS = 1 << 15
_WORTH_A_COPY = 4
"""Contributions to each bin of a copy, on average."""
_WAYS, _MOST_IN_WAYS = 4, 1024
_FLOAT_TASKS = 32
"""Not a multiple of the threads, since the copies set the order of a sum."""


class GpuScatter(NamedTuple):
    threads: int
    block: Block
    private: tuple[Accumulator, ...]
    """How each total is held in registers and in threadgroup memory."""
    slots: int
    """How many bins a threadgroup holds."""
    is_tagged: bool
    """Whether there are more bins than slots."""
    has_runs: bool
    lanes: int
    """How many neighbouring threads combine their last runs."""
    is_union: bool
    address: DType
    is_readable: bool
    only_hooks: bool = False
    """Whether this is a union's first pass, which finds no roots."""


class Problem(NamedTuple):
    geometry: Geometry
    planes: int
    bins: int
    is_union: bool
    has_repeats: bool
    address: DType = I32
    """The type of an address among the bins."""

    @property
    def pixels(self) -> int:
        return self.geometry.layers * self.geometry.height * self.geometry.row_length

    @property
    def work(self) -> int:
        """About how many contributions there are."""
        return self.pixels * self.planes * (_USUAL_REPEATS if self.has_repeats else 1)


def on_a_gpu(
    problem: Problem, private: Sequence[Accumulator], limits: GpuLimits, is_export: bool
) -> GpuScatter:
    work = problem.planes * (8 if problem.is_union else len(private))
    count = max(_BLOCK // power_above(ceiling(work, 2)), CHUNK)
    count = 1 if is_export or problem.has_repeats else count
    is_flat = problem.geometry.height == 1 or count == 1
    block = Block(1, count) if is_flat else Block(count // CHUNK, CHUNK)
    size = sum(each.words * each.word.size for each in private)
    room = limits.threadgroup_bytes * 3 // 4
    slots, is_tagged = max(power_above(int(problem.bins)), _FEWEST_SLOTS), False
    if isinstance(problem.bins, Formula) or slots * size > room:
        slots, is_tagged = min(power_below(room // (size + I32.size)), _MOST_CACHED), True
    is_sparse = not is_export and problem.work < _WORTH_PRIVATE * problem.bins
    if problem.is_union or (is_sparse and is_tagged):
        slots, is_tagged = 0, False
    # Hardware combines 32-bit updates of one private bin as quickly as a thread could.
    is_native = (
        slots and not is_tagged and all(each.words * each.word.size == 4 for each in private)
    )
    has_runs = not (problem.is_union or is_native)
    lanes = limits.sure_lanes if has_runs and not is_export else 1
    threads = min(512 if is_native and not is_export else 256, limits.threads)
    kinds = has_runs, lanes, problem.is_union, problem.address, is_export
    return GpuScatter(threads, block, tuple(private), slots, is_tagged, *kinds)


def region_for(problem: Problem, schedule: GpuScatter, limits: GpuLimits) -> tuple[int, int, int]:
    """Returns a threadgroup's columns, a thread's rows, and the logarithm of the threads across."""
    geometry, threads, (rows, columns) = problem.geometry, schedule.threads, schedule.block
    least = threads * rows * columns
    if schedule.is_readable:
        across = threads if geometry.height == 1 else limits.simd_width
        steps = _EXPORTED_ROWS
    else:
        blocks = ceiling(geometry.row_length, columns)
        fewest = threads // power_below(min(ceiling(geometry.height, rows), threads))
        across = max(min(power_above(blocks), limits.simd_width), fewest)
        wanted = (
            ceiling(problem.pixels, _THREADS_A_CORE // threads * limits.cores)
            if schedule.slots
            else 1
        )
        steps = min(ceiling(wanted, least), MOST_IN_A_GROUP // least)
    tall = 1 if geometry.height == 1 else steps
    if not schedule.is_readable:  # the strips of a column are as alike as they can be
        needed = ceiling(geometry.height, threads // across * rows)
        tall = ceiling(needed, ceiling(needed, steps))
    return across * columns * (steps // tall), tall * rows, across.bit_length() - 1


class OwnTiles(NamedTuple):
    """Each thread of a GPU takes one tile."""

    threads: int
    bins: int
    """In one tile."""
    tile: Block
    block: Block
    private: tuple[Accumulator, ...]
    is_readable: bool


def own_tiles(
    tile: Block, bins: int, private: Sequence[Accumulator], limits: GpuLimits, is_export: bool
) -> OwnTiles | None:
    """Returns None if the tiles are too large for one thread, or have too many bins."""
    threads = 2 * limits.simd_width
    size = (threads + 1) * int(bins) * sum(each.dtype.size for each in private)
    if math.prod(tile) > LARGEST_OWN_TILE or size > limits.threadgroup_bytes // 2:
        return None
    columns = math.gcd(tile.columns, 2 * CHUNK)
    block = Block(1, 1) if is_export else Block(math.gcd(tile.rows, _OWN_BLOCK // columns), columns)
    return OwnTiles(threads, bins, tile, block, tuple(private), is_export)


class CpuScatter(NamedTuple):
    lanes: int
    ways: int
    is_union: bool
    address: DType


def lanes_for(problem: Problem, only_counts: bool, limits: CpuLimits) -> int:
    """Short vectors more often lie in one bin. For a mere count, overheads matter more."""
    lanes = limits.vector_bytes // 4
    is_long = only_counts and not problem.is_union and problem.geometry.row_length >= 16 * lanes
    return lanes * power_below(4 // problem.planes) if is_long else lanes


class CpuShares(NamedTuple):
    """The pixels lie in bands, which share no bins. A task takes one part of a band."""

    layers: int
    rows: int
    """A band's size."""
    parts: int
    ways: int
    """A part's copies of the bins. Lanes take them in turn, so that like pixels need not queue."""
    pitch: int
    """From one copy of the bins to the next; 0 if there is only one copy."""
    threads: int

    @property
    def copies(self) -> int:
        return self.parts * self.ways if self.pitch else 1

    def tasks(self, geometry: Geometry) -> tuple[int, int, int]:
        return (
            self.parts,
            ceiling(geometry.height, self.rows),
            ceiling(geometry.layers, self.layers),
        )


def on_the_cpu(
    problem: Problem, grid: Shape, tiles: TileSizes, is_exact: bool, threads: int
) -> CpuShares:
    geometry = problem.geometry
    layers, rows = geometry.layers, geometry.height
    if (geometry.layers, rows) == (math.prod(grid[BATCH:]) * grid[DEPTH], grid[ROW]):
        if not any(grid[axis] > 1 for axis in tiles if axis >= BATCH):
            layers = grid[DEPTH] if DEPTH in tiles else 1
        rows = min(tiles.get(ROW, 1) or rows, rows)
    bands = ceiling(geometry.layers, layers) * ceiling(geometry.height, rows)
    worth = max(problem.work // _TASK_PIXELS, 1)
    wanted = (4 * threads if threads > 1 else 1) if is_exact else _FLOAT_TASKS
    parts = ceiling(min(8 * wanted if problem.is_union else wanted, worth), bands)
    ways, pitch = 1, 0
    if not problem.is_union:
        affordable = problem.work // (_WORTH_A_COPY * problem.bins)
        parts = max(min(parts, affordable), 1)
        ways = _WAYS if problem.bins <= _MOST_IN_WAYS and affordable >= parts * _WAYS else 1
        pitch = round_up(problem.bins, 16) + 16 if parts * ways > 1 else 0  # in cache lines apart
    return CpuShares(layers, rows, parts, ways, pitch, min(threads, worth, bands * parts))
