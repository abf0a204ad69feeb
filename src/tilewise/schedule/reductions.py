"""How a reduction is divided: the cells that a kernel combines, and its threads' shares of them.

Most of this sets the order in which floats are added, and so is tuned only for exact reductions.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.dtypes import BOOL, F32, F64, I32, U8, DType, Interval, narrowest
from tilewise.ir import build
from tilewise.ir.int_math import ceiling, power_above, power_below, round_up
from tilewise.ir.monoids import Monoid, built_in
from tilewise.ir.symbolic_int import Formula
from tilewise.schedule.geometry import CHUNK, Geometry
from tilewise.schedule.groups import FusedReduction
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits, GpuLimits, Limits

ITERATIONS_A_SUM = 16
"""The iterations that add to one float, before that is added to a second-level total."""
EXPORTED_LENGTH = 1 << 20
"""The length that an exported axis is planned for, when the example's is no guide."""
_SMALL_EXAMPLE, _USUAL_EXTENT = 1 << 16, 2048

CPU_CELL, CPU_WHOLE_CELL = Block(1024, 1024), Block(32, 512)
"""The largest cell in a stencil's kernel; and the one used where an axis is reduced whole."""
CPU_BAND = 256
"""The most rows of one cell in a separate pass. Their bytes add up within 16 bits."""
CPU_RUN = 1 << 15
"""The most pixels along a row in such a cell."""
_CPU_RUN_CLASSES = (8, 16, 32, 128, CPU_RUN)
CPU_LINE = 4096
"""The most elements whose columns are combined side by side, unless one cell has more."""
CPU_SHUFFLED = 16
"""Rows of cells up to this many elements wide are deinterleaved by shuffles."""

GPU_CELL, GPU_WHOLE_CELL = Block(64, 128), Block(16, 64)
GPU_CELL_ELEMENTS = 4096
GPU_SHORT_CELL = 15
"""The bytes in a short cell. A thread with only one has too few loads in flight for memory."""
GPU_SMALL = 1 << 17
"""The most values in a small pass."""
GPU_THREADS = 256
GPU_BESIDE = 32
"""The most threads side by side across rows that are combined downwards."""
GPU_LOADS = 4
"""The independent loads that a thread has in flight."""
GPU_LEAST_SHARE, GPU_SHARE = 4, 16
"""The loads that a thread has before it shares a cell; and in one part of a long axis."""
GPU_GROUPS_A_CORE = 4
"""With fewer threadgroups than this, a long axis is cut into parts."""
_EXPORTED_ROWS = 8
"""A tile of low cells has this many rows, so that its halo stays a small part of it."""
GPU_MOST_READ = 32
"""The most partial results that one thread takes from threadgroup memory, given a choice."""


def divisor_of(number: int, most: int) -> int:
    """The largest divisor of `number` up to `most`."""
    return next(each for each in range(min(number, most), 0, -1) if number % each == 0)


def usual_extent(geometry: Geometry, extent: int) -> int:
    """What to plan for. An export's small example says nothing of the sizes to come."""
    is_small = geometry.layers * geometry.height * geometry.row_length < _SMALL_EXAMPLE
    is_free = is_small and isinstance(extent, Formula)
    return max(int(extent), _USUAL_EXTENT) if is_free else int(extent)


def accumulator_for(
    monoid: Monoid, dtype: DType, reach: Interval, count: int, limits: Limits
) -> Monoid:
    """`monoid` in the best accumulator type, never bool, for `count` values of `dtype`."""
    on_cpu, planes = isinstance(limits, CpuLimits), len(monoid.identity)
    if monoid.name == "custom":
        return on_integers(monoid) if monoid.dtype is BOOL else monoid
    if monoid.dtype.is_float:
        # Memory hides the cost of doubles, which round a float32 sum only once.
        widens = on_cpu and monoid.name == "sum" and monoid.dtype is F32
        return built_in(monoid.name, F64 if widens else monoid.dtype, planes)
    if monoid.name == "sum":
        total = min(reach[0] * count, 0), max(reach[1] * count, 0)
        if not I32.holds(total):
            return built_in("sum", monoid.dtype, planes)
        dtype = narrowest(total) if on_cpu else I32
    dtype = U8 if dtype is BOOL else dtype
    return built_in(monoid.name, dtype if on_cpu else dtype.arithmetic, planes)


def on_integers(monoid: Monoid) -> Monoid:
    """A monoid of booleans as one of integers, since memory cannot hold booleans."""
    left, right = (tuple(build.variable("side", I32) for _ in monoid.left) for _ in range(2))
    combined = monoid(*([build.ne(each, 0) for each in side] for side in (left, right)))
    as_integers = (tuple(build.cast(v, I32) for v in each) for each in (combined, monoid.identity))
    return Monoid(monoid.name, left, right, *as_integers)


def lanes_of(dtype: DType, count: int) -> int:
    """The lanes of the vector in which an export holds `count` totals, or 1 if they lie apart."""
    return count if dtype.size == 4 and count <= CHUNK else 1


def element_bytes(monoid: Monoid, interleave: int) -> int:
    """The threadgroup memory that an export takes for a pixel's totals."""
    count = len(monoid.identity) * interleave
    return (count + (lanes_of(monoid.dtype, count) == 3)) * monoid.dtype.size


# Reductions fused into a stencil's kernel.


def cell_for(
    monoid: Monoid, rows: int | None, columns: int | None, interleave: int, limits: Limits
) -> Block:
    """A cell that divides tiles of `rows` by `columns`. None stands for a whole axis."""
    on_cpu = isinstance(limits, CpuLimits)
    most, whole = (CPU_CELL, CPU_WHOLE_CELL) if on_cpu else (GPU_CELL, GPU_WHOLE_CELL)
    if rows == 1 and not on_cpu:
        most, whole = (Block(1, each.rows * each.columns // CHUNK) for each in (most, whole))
    if interleave > limits.most_interleaved:
        columns = 1
    while True:
        height = divisor_of(rows, most.rows) if rows else min(whole.rows, most.rows)
        width = divisor_of(columns, most.columns) if columns else min(whole.columns, most.columns)
        reduction = FusedReduction(monoid, height, width, interleave=interleave)
        if isinstance(limits, CpuLimits) or height * width == 1:
            return Block(height, width)
        small = height * reduction.elements <= GPU_CELL_ELEMENTS
        budget = limits.threadgroup_bytes // 3
        if small and partial_bytes(reduction, *fallback_tiling(reduction)) <= budget:
            return Block(height, width)
        most = Block(height // 2, width) if height >= width else Block(height, width // 2)


def tile_unit(reduction: FusedReduction | None, block: Block) -> Block:
    """What a threadgroup's tile is a multiple of, given the last phase's block."""
    rows, elements = (reduction.rows, reduction.elements) if reduction else (1, 1)
    return Block(math.lcm(block.rows, rows), math.lcm(CHUNK, block.columns, elements))


def fallback_tiling(reduction: FusedReduction) -> tuple[Block, Block]:
    """A small tile and a last block that every group with this fused reduction can run."""
    pixels = math.gcd(CHUNK, reduction.columns)
    block = Block(1, pixels * reduction.interleave if pixels > 1 else 1)
    rows, columns = tile_unit(reduction, block)
    columns *= max(32 // columns, 1)
    return Block(rows * max(256 // (rows * columns), 1), columns), block


class ReductionTree(NamedTuple):
    """The levels in which a threadgroup reduces its values to one for each cell."""

    grain: Block
    """The rows and pixels that a thread combines in its registers."""
    lanes: int
    """How many adjacent threads then combine their values by SIMD-group shuffles."""
    stages: tuple[tuple[Block, Block], ...]
    """Then for each trip through threadgroup memory: the rows and elements held there, and how
    many rows and pixels of them one thread combines."""


def reduction_tree(reduction: FusedReduction, tile: Block, block: Block) -> ReductionTree:
    """Plans the levels. Where order matters, they are pairwise along rows, then down columns."""
    channels = reduction.channels

    def share(in_block: int, whole: int) -> int:
        common = math.gcd(in_block, whole)
        return common if reduction.is_exact or common == whole else common & -common

    pixels = 1 if block.columns % channels else share(block.columns // channels, reduction.columns)
    rows = lanes = 1
    if reduction.is_exact or pixels == reduction.columns:
        rows = share(block.rows, reduction.rows)
    if pixels * channels == block.columns:
        lanes = math.gcd(reduction.columns // pixels, reduction.lanes)
    held = Block(tile.rows // rows, tile.columns // (pixels * lanes))
    left = Block(reduction.rows // rows, reduction.columns // (pixels * lanes))
    return ReductionTree(Block(rows, pixels), lanes, stages_for(held, left))


def stages_for(held: Block, cell: Block) -> tuple[tuple[Block, Block], ...]:
    def some(count: int) -> int:
        even = math.gcd(count, GPU_MOST_READ // 2)
        return even if count > GPU_MOST_READ and even > 1 else count

    stages = []
    while cell != (1, 1):
        if math.prod(cell) <= GPU_MOST_READ:
            taken = cell
        else:
            taken = Block(1, some(cell.columns)) if cell.columns > 1 else Block(some(cell.rows), 1)
        stages.append((held, taken))
        held, cell = (Block(a // taken.rows, b // taken.columns) for a, b in (held, cell))
    return tuple(stages)


def pitch_of(held: Block) -> int:
    """The pitch of partial results: odd, so that reading down a column has no bank conflicts."""
    return held.columns | 1


def partial_bytes(reduction: FusedReduction, tile: Block, block: Block) -> int:
    size = reduction.monoid.dtype.size
    lengths = (
        held.rows * pitch_of(held) for held, _ in reduction_tree(reduction, tile, block).stages
    )
    return sum(round_up(length * size, 16) for length in lengths) * len(reduction.monoid.identity)


def slots_of(reduction: FusedReduction) -> Block:
    """A cell as an export's threads share it out. A pairwise order pads it to powers of two."""
    cell = Block(reduction.rows, reduction.columns)
    return cell if reduction.is_exact else Block(*map(power_above, cell))


class CellTeams(NamedTuple):
    """How an export divides a fused reduction: a team of threads for each of a tile's cells."""

    size: int
    cells: Block

    @property
    def threads(self) -> int:
        return self.size * math.prod(self.cells)

    def tile(self, reduction: FusedReduction) -> Block:
        return Block(self.cells.rows * reduction.rows, self.cells.columns * reduction.elements)

    def items(self, reduction: FusedReduction) -> int:
        """The slots that one thread takes."""
        return ceiling(math.prod(slots_of(reduction)), self.size)


def cell_teams(reduction: FusedReduction, rank: int, limits: GpuLimits) -> Iterator[CellTeams]:
    """An export's choices, the best first. Each needs less threadgroup memory than the last."""
    slots, threads = math.prod(slots_of(reduction)), min(GPU_THREADS, limits.threads)
    size = 1 if slots <= GPU_SHARE else min(power_below(slots // GPU_LEAST_SHARE), threads)
    count = 1 if size > limits.simd_width else threads // size
    while size:
        down = power_below(min(_EXPORTED_ROWS // reduction.rows, count)) if rank > 1 else 1
        yield CellTeams(size, Block(down, count // down))
        size, count = (size, count // 2) if count > 1 else (size // 2, 1)


# Reductions in a separate kernel, along one axis.


def factors_to_shuffle(pixels: int, interleave: int) -> list[int] | None:
    """The factors by which shuffles reduce a row of cells this wide, or None if they should not."""
    if pixels > 1 and pixels * interleave > CPU_SHUFFLED:
        return None
    factors = []
    for prime in (2, 3, 5, 7):
        while pixels % prime == 0:
            factors.append(prime)
            pixels //= prime
    return factors if pixels == 1 else None


def cpu_bound(cell: Block, interleave: int) -> Block | None:
    """The largest cell that shares a kernel with `cell`, or None if `cell` needs its own kernel."""
    if cell.rows > 1:
        return Block(max(CPU_BAND, cell.rows), 1)
    if factors_to_shuffle(cell.columns, interleave) is not None:
        return None
    return Block(1, next((n for n in _CPU_RUN_CLASSES if n >= cell.columns), cell.columns))


def part_of(length: int, cells: int, channels: int, beside: int, limits: Limits) -> int | None:
    """The length of the parts into which to split cells of `length`, or None to leave them whole.

    `cells` counts the results. `channels` is 0 if rows, `beside` long, are combined. A fixed length
    bounds a float sum's error, and makes the result the same for any number of cores.
    """
    if isinstance(limits, CpuLimits):
        part = CPU_RUN if channels else CPU_BAND
        return part if length > part else None
    width = CHUNK if channels or beside % CHUNK == 0 else 1
    across = 1 if channels else _threads_beside(beside, width)
    part = GPU_SHARE * GPU_THREADS // across
    part = part * width // power_above(channels) if channels else part
    groups = cells / (channels or across * width)
    return part if length > 2 * part and groups < GPU_GROUPS_A_CORE * limits.cores else None


def _threads_beside(elements: int, width: int) -> int:
    return min(power_above(ceiling(int(elements), width)), GPU_BESIDE)


@dataclasses.dataclass(frozen=True)
class Shares:
    """How a reduction's threadgroup divides its work: `cells` x `along` x `beside` threads."""

    downwards: bool
    """Whether rows are combined, rather than the pixels of a row."""
    cells: int
    along: int
    """The threads that share one cell."""
    beside: int
    width: int
    """The elements in one of a thread's loads."""
    loads: int
    """How many loads a thread has in flight."""
    is_long: bool
    """Whether a thread may run more than `ITERATIONS_A_SUM` iterations."""
    is_cut: bool = True
    """Whether an axis may have more than one cell."""

    @property
    def threads(self) -> int:
        return self.cells * self.along * self.beside

    def in_words(self) -> str:
        return f"{self.threads} threads, {self.along} to a cell, loads {self.loads}"


def _most_threads(monoid: Monoid, totals: int, limits: GpuLimits) -> int:
    """The most threads for which threadgroup memory holds `totals` totals each."""
    held = totals * len(monoid.identity) * monoid.dtype.size
    return min(limits.threads, limits.threadgroup_bytes // (2 * held))


def other_shares(
    usual: Shares, monoid: Monoid, interleave: int, limits: GpuLimits
) -> Iterator[Shares]:
    """The alternatives to tune. Unless every order is exact, only `cells` can change."""
    most = _most_threads(monoid, usual.width if usual.downwards else interleave, limits)
    alongs, loads = [usual.along], [usual.loads]
    if monoid.is_exact:
        alongs, loads = [*alongs, max(usual.along // 2, 1), 2 * usual.along], [*loads, 8, 2]
    for load, along, threads in itertools.product(loads, alongs, (256, 128, 512)):
        if along * usual.beside <= threads <= most:
            cells = threads // (along * usual.beside)
            yield dataclasses.replace(usual, cells=cells, along=along, loads=load)


def shares_for(
    monoid: Monoid,
    length: int,
    beside: int | None,
    interleave: int,
    wide: bool,
    is_small: bool,
    limits: GpuLimits,
) -> Shares:
    """The default division for cells of `length`. `beside` is a row's length if rows are combined.

    Work that `is_small` leaves threads idle, and takes as long as one thread's loads in sequence.
    """
    pixels = CHUNK if wide else 1
    most = _most_threads(monoid, interleave if beside is None else pixels, limits)
    threads = power_below(min(GPU_THREADS, most))
    across = 1 if beside is None else min(_threads_beside(beside, pixels), threads)
    loads = ceiling(length, pixels if beside is None else 1)
    along = power_above(loads) if is_small else power_below(loads // GPU_LEAST_SHARE)
    along = min(along, threads // across)
    each = loads // along
    return Shares(
        beside is not None,
        threads // (along * across),
        along,
        across,
        pixels * interleave,
        GPU_LOADS if each >= GPU_LOADS else 1,
        each > GPU_LOADS * ITERATIONS_A_SUM,
    )


def cell_facts(cell: Block) -> dict[str, str]:
    return {"reduction": f"cells of {int(cell.rows):,} x {int(cell.columns):,} pixels"}
