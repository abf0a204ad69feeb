"""The schedules of resampling kernels, for the CPU and for GPUs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.ir.graph import COLUMN
from tilewise.ir.int_math import ceiling, power_above, power_below, round_up
from tilewise.schedule.cost import work_of
from tilewise.schedule.cpu import tasks_and_threads
from tilewise.schedule.geometry import CHUNK, Geometry
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.interior import DIVISOR, SCALE, Reads
from tilewise.schedule.regions import tile_type
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits, GpuLimits, Limits

_CPU_TILE_BYTES = 96 << 10
WIDEST_CPU_TILE = 4096
_GATHERING_TILE = 1024
"""Narrow, so that what a slanting row gathers is still in the cache for the next."""
_WIDEST_WINDOW = 16
_CPU_CODE = 1100
_MANY_ROWS = 256
_LONGEST_PERIOD = 48
_WIDEST_GPU_TILE = 2048
_SECTOR, _LEAST_FILL = 32, 0.8
"""A GPU's tiles start on a multiple of the first, if that keeps this share of their width."""
_MOST_CODE, _SHORT_FILTER = 2500, 64
_LIGHT_CODE, _RESIDENT_THREADS = 800, 1024
"""A block of up to so much code fits in a thread's registers with so many threads on a core."""
_SMALL, _LARGE = 1 << 17, 1 << 21
"""In values. A small launch takes as long as one thread does, so each thread gets the least."""
_BYTES_A_THREAD, _CROWDING, _START_UP = 64, 1000, 1.0
"""Fitted to an H100: the threadgroup memory that costs no occupancy, the bytes beyond that which
would double the time, and the cost of starting a thread, in values."""
_ROW, _SPLIT, _IDLE = 0.4, 0.05, 0.15
_MANY_PLANES, _TALLEST = 4, 4
"""A phase with so many planes is staged a column at a time, in blocks of up to so many rows."""
_FEWEST_COLUMNS = 16
"""The fewest columns of the outputs that a tile must serve."""
_SLACK = 1e-6
"""Keeps rounding from losing a whole column."""


class Footprint(NamedTuple):
    """The columns of the staged phase that a column of the outputs reads, round its anchor."""

    slope: float
    """How far the anchor moves for each column of the outputs."""
    wobble: float
    """How much further than that it can have moved."""
    before: int
    after: int
    is_mapped: bool
    """Whether the anchor is an index map, and so all this holds at every size."""

    @property
    def reach(self) -> int:
        return self.before + self.after

    def span(self, columns: int) -> int:
        """The most staged columns that so many of the outputs' need."""
        return int(self.slope * (columns - 1) + self.wobble + _SLACK) + self.reach + 1

    def columns(self, span: int) -> int:
        """The most of the outputs' columns that so many staged ones serve."""
        return math.ceil((span - self.reach - self.wobble - _SLACK) / self.slope)


class Window(NamedTuple):
    """The run of a tile from which a CPU's permutation picks the lanes of a vector."""

    vectors: int = 0
    taps: int = 1
    """How many consecutive taps of a filter fit in it."""


@dataclass(frozen=True)
class ResamplingSchedule:
    threads: int
    """On the CPU, the lanes of a vector."""
    tile: Block
    """The rows and elements of the first phase's tile. The CPU's rows are those of one step."""
    blocks: tuple[Block, ...]
    """The register block of each phase. The CPU works out its columns for itself."""
    has_interior: bool = True
    """Whether the last phase has a version for columns at which no index map leaves its image."""
    is_plain: bool = False
    """On a GPU, whether there is only the version with borders. It is the least code."""
    window: Window = Window()  # noqa: RUF009
    loops_at_edges: bool = False
    """On a GPU, whether the version with borders takes a row at a time, for fewer registers."""
    resident: int = 0
    """As in `Kernel`. Without it, NVRTC saves registers by delaying loads."""

    def __str__(self) -> str:
        blocks = "plain" if self.is_plain else f"blocks {' '.join(map(str, self.blocks))}"
        return f"{self.threads} wide, tile {self.tile}, {blocks}"


class Problem(NamedTuple):
    group: Group
    geometry: Geometry
    footprint: Footprint | None
    limits: Limits
    outside: int
    """At how many of the outputs' columns some index map leaves its image."""

    @property
    def has_interior(self) -> bool:
        return self.outside <= max(_FEWEST_COLUMNS, self.geometry.width // 8)

    def reads(self, phase: Phase) -> Reads:
        has_interior = self.has_interior or phase is not self.group.phases[-1]
        return strided(phase, has_interior, self.geometry.interleave)

    @property
    def column_bytes(self) -> int:
        return sum(
            tile_type(e.dtype).size for phase in self.group.phases[:-1] for e in phase.images
        )


def strided(phase: Phase, has_interior: bool, interleave: int) -> Reads:
    """The phase as it runs on most columns, with its strided reads marked unless they are few."""
    reads = Reads(phase)
    reads = reads.interior(COLUMN).reads if has_interior else reads
    marked = reads.strided()
    return marked if period_of(marked, interleave) <= _LONGEST_PERIOD else reads


def period_of(reads: Reads, interleave: int) -> int:
    """The elements that a block's start must be a multiple of."""
    return reads.period * interleave or 1


def can_stage(footprint: Footprint, column_bytes: int, interleave: int, limits: Limits) -> bool:
    """Whether a tile of one row can serve enough columns, even with each channel apart."""
    most = limits.threadgroup_bytes // 2 if isinstance(limits, GpuLimits) else _CPU_TILE_BYTES
    elements = min(power_below(most // max(column_bytes * CHUNK, 4 * CHUNK)), _WIDEST_GPU_TILE)
    return footprint.span(_FEWEST_COLUMNS) * interleave + _LONGEST_PERIOD <= elements


def choose(problem: Problem) -> ResamplingSchedule:
    limits = problem.limits
    return (
        _on_the_cpu(problem, limits)
        if isinstance(limits, CpuLimits)
        else next(_on_a_gpu(problem, limits))
    )


def alternatives(problem: Problem) -> list[ResamplingSchedule]:
    limits = problem.limits
    if isinstance(limits, GpuLimits):
        return [*_on_a_gpu(problem, limits)]
    heights = (each for each in (1, 2, 4, 8) if each <= problem.geometry.height)
    return [_on_the_cpu(problem, limits, rows) for rows in heights]


def tile_width(problem: Problem, schedule: ResamplingSchedule) -> int:
    """The elements of the outputs in a tile's row."""
    interleave, footprint, most = (
        problem.geometry.interleave,
        problem.footprint,
        schedule.tile.columns,
    )
    is_cpu = isinstance(problem.limits, CpuLimits)
    if footprint:
        spare = 0 if is_cpu else schedule.blocks[0].columns - 1
        most = min(footprint.columns((most - spare) // interleave) * interleave, WIDEST_CPU_TILE)
    if is_cpu:  # tiles of one width leave no sliver at the end
        unit = math.lcm(interleave, period_of(problem.reads(problem.group.phases[-1]), interleave))
        length = problem.geometry.row_length
        return round_up(ceiling(length, ceiling(length, most // unit * unit)), unit)
    if not footprint:
        return most
    unit = math.lcm(interleave, schedule.blocks[-1].columns)
    aligned = most // math.lcm(unit, _SECTOR) * math.lcm(unit, _SECTOR)
    return (
        aligned if aligned >= _LEAST_FILL * most and not schedule.is_plain else most // unit * unit
    )


def in_words(problem: Problem, schedule: ResamplingSchedule) -> str:
    reads = [problem.reads(phase) for phase in problem.group.phases]
    how = "gathers" if any(each.gathers for each in reads) else "strided loads"
    how = "loads at looked-up columns" if reads[-1].looks_up_columns and how != "gathers" else how
    staged = len(problem.group.stages) - len(problem.group.outputs)
    return f"{how}{f', {staged} plane(s) staged' * bool(staged)}; {schedule}"


# The CPU.


def _on_the_cpu(problem: Problem, limits: CpuLimits, rows: int = 0) -> ResamplingSchedule:
    group, geometry, footprint = problem[:3]
    reads = [problem.reads(phase) for phase in group.phases]
    widest = max(value.dtype.size for phase in group.phases for value in phase.values)
    lanes = limits.vector_bytes // max(widest, 4)
    if geometry.height * geometry.layers >= _MANY_ROWS:
        lanes = min(lanes, max(power_below(geometry.row_length // 2), 2))
    rows = rows or _rows_of_a_step(reads, problem)
    columns, window = _GATHERING_TILE if reads[-1].gathers else WIDEST_CPU_TILE, Window()
    if footprint:
        columns = min(power_below(_CPU_TILE_BYTES // (rows * problem.column_bytes)), columns)
        while footprint.span(_FEWEST_COLUMNS) * geometry.interleave + _LONGEST_PERIOD > columns:
            columns *= 2
        pixels = ceiling(lanes - 1, geometry.interleave) + 1
        span = footprint._replace(before=0, after=0).span(pixels) * geometry.interleave
        vectors = max(ceiling(span + geometry.interleave, lanes), 2)
        if vectors <= _WIDEST_WINDOW and reads[-1].looks_up_columns:
            taps = (vectors * lanes - span) // geometry.interleave + 1
            window = Window(vectors, min(power_below(taps), power_above(footprint.reach + 1)))
    blocks = (Block(rows, 1),) * len(reads)
    return ResamplingSchedule(
        lanes, Block(rows, columns), blocks, problem.has_interior, False, window
    )


def _rows_of_a_step(reads: list[Reads], problem: Problem) -> int:
    """Rows share what was looked up for their columns, as far as their code stays short."""
    code = max(work_of(each.phase).code for each in reads)
    enlarges = problem.footprint is not None and problem.footprint.slope < 1
    is_light = code <= _SHORT_FILTER or enlarges
    most = 2 if not reads[-1].looks_up_columns else 8 if is_light else 4
    return min(most, power_below(_CPU_CODE // max(code, 1))) if problem.geometry.height >= 8 else 1


def split_rows(
    problem: Problem, schedule: ResamplingSchedule, across: int, threads: int
) -> tuple[int, int]:
    """The rows of a CPU task, and how many threads are worth waking."""
    geometry = problem.geometry
    tasks, threads = tasks_and_threads(problem.group, geometry, schedule.threads, threads)
    rows = ceiling(geometry.height, ceiling(tasks, across * geometry.layers))
    return round_up(rows, schedule.tile.rows), threads


# GPUs.


def is_small(values: int) -> bool:
    """Whether a launch of so many values gives each thread one, and so has no register blocks."""
    return values < _SMALL


def _widest_block(reads: Reads, problem: Problem, is_staged: bool) -> float:
    """The most columns with which neighbouring threads' accesses to arrays lie side by side.

    Narrow elements do not count, as they need several columns to fill a word.
    """
    steps = [(each, 1.0) for each in problem.group.destinations if not is_staged]
    for read in reads.phase.reads:
        if len(read.args) > SCALE and not read.attr.image.values:
            steps.append((read.attr.image, read.args[SCALE].attr / read.args[DIVISOR].attr))
    strides = problem.geometry.strides
    apart = [abs(step * strides[each].column) for each, step in steps if each.dtype.size >= 4]
    return CHUNK / max([1, *apart])


def _blocks_of(reads: Reads, problem: Problem, is_staged: bool, is_large: bool) -> list[Block]:
    """The register blocks worth trying, the likeliest first."""
    interleave, code = problem.geometry.interleave, work_of(reads.phase).code
    period = period_of(reads, interleave)
    wide, narrow = math.lcm(CHUNK, period), []
    if reads.gathers:
        blocks = [Block(2, 1), Block(1, wide), Block(1, 1)]
    elif reads.looks_up_columns and not is_staged:
        heights = (16, 8, 4) if is_large and code <= _SHORT_FILTER else (8, 4)
        blocks = [Block(rows, 1) for rows in (*heights, 2, 1)]
    else:
        # Two rows share loads, or an enlargement's way into the tile.
        is_tall = is_large and (reads.shares_rows or (not is_staged and reads.period > 1))
        rows = 1 + is_tall
        blocks = [Block(rows, wide), Block(rows, period), Block(3 - rows, wide), Block(1, period)]
        blocks.insert(-1, Block(1, 2 * wide))
        narrow = _narrow_blocks(reads, problem, is_staged, is_tall) if interleave == 1 else []
    short = [each for each in narrow if math.prod(each) * code <= _MOST_CODE] or narrow[-1:]
    usual = [each for each in blocks if math.prod(each) * code <= _MOST_CODE] or blocks[-1:]
    return [*dict.fromkeys((*short, *usual))]


def _narrow_blocks(reads: Reads, problem: Problem, is_staged: bool, is_tall: bool) -> list[Block]:
    """Blocks of less than a chunk, where that would scatter accesses or hold too many planes."""
    period, most = period_of(reads, 1), _widest_block(reads, problem, is_staged)
    if problem.footprint and len(reads.phase.values) >= _MANY_PLANES:
        if is_staged:
            tallest = _TALLEST if is_tall else 1 + reads.shares_rows
            return [Block(rows, 1) for rows in (_TALLEST, 2, 1) if rows <= tallest]
        most = 1
    if most >= CHUNK or CHUNK % period:
        return []
    if most < 2 and period == 1:
        return [Block(2 if work_of(reads.phase).code <= _SHORT_FILTER else 1, 1)]
    return [Block(1 + is_tall, 2), Block(1, 2)]


def _on_a_gpu(problem: Problem, limits: GpuLimits) -> Iterator[ResamplingSchedule]:
    """The schedules that fit, the likeliest first."""
    group, geometry, footprint = problem[:3]
    values = geometry.layers * geometry.height * geometry.row_length
    values = int(values * max(footprint.slope, 1)) if footprint else values
    if is_small(values):
        yield _plain(problem, 128, Block(2, 64))
    reads = [problem.reads(phase) for phase in group.phases]
    planes = max(len(phase.values) for phase in group.phases)
    is_large = values * (planes if planes >= _MANY_PLANES else 1) >= _LARGE
    is_strided = not any(each.gathers or each.looks_up_columns for each in reads)
    shrinks = footprint is not None and footprint.slope > 1
    options = (_blocks_of(each, problem, each is not reads[-1], is_large) for each in reads)
    for threads, blocks in itertools.product((128, 256), itertools.product(*options)):
        if footprint:
            tiles = _staging_tiles(problem, footprint, threads, blocks, is_large)
        else:
            spans = [threads] if geometry.height == 1 else [32, 16, 64, 8]
            tiles = [Block(threads // n * blocks[0].rows, n * blocks[0].columns) for n in spans]
        pairs = zip(blocks, reads, strict=True)
        code = max(math.prod(block) * work_of(each.phase).code for block, each in pairs)
        resident = _RESIDENT_THREADS // threads * (is_strided and shrinks and code <= _LIGHT_CODE)
        for tile in tiles:
            schedule = ResamplingSchedule(
                threads,
                tile,
                blocks,
                problem.has_interior,
                loops_at_edges=is_strided,
                resident=resident,
            )
            fits = math.prod(tile) * problem.column_bytes <= limits.threadgroup_bytes
            serves = tile_width(problem, schedule) >= _FEWEST_COLUMNS * geometry.interleave
            is_whole = not any(tile.rows % each.rows for each in blocks)
            if fits and serves and is_whole and (geometry.height > 1 or tile.rows == 1):
                yield schedule
    yield _plain(problem, 128, Block(4, 32))


def _staging_tiles(
    problem: Problem, footprint: Footprint, threads: int, blocks: tuple[Block, ...], is_large: bool
) -> list[Block]:
    """The tiles worth trying, the likeliest first."""
    first, last = blocks
    interleave, reach = problem.geometry.interleave, footprint.reach
    enlarges = footprint.is_mapped and footprint.slope < 1
    planes = len(problem.group.phases[0].values) if footprint.is_mapped else 1

    def columns_for(rows: int, trips: int) -> int:
        """The columns with which each thread takes `trips` blocks of the phase that has more."""
        staged = trips * threads * math.prod(first) // rows
        if not enlarges:
            return staged
        served = trips * threads * math.prod(last) // rows
        return round_up(
            footprint.span(ceiling(served, interleave)) * interleave + first.columns - 1,
            first.columns,
        )

    def cost(tile: Block) -> float:
        """Grows with the halo's share of the tile, and with the tile's share of a core's memory."""
        halo = (reach * interleave + first.columns) / tile.columns
        if enlarges:  # the halo is then a trip of its own, in which most of a SIMD group idles
            halo += _IDLE * (round_up(tile.columns, 32 * first.columns) / tile.columns - 1)
        values = math.prod(tile) / threads
        crowding = max(values * problem.column_bytes - _BYTES_A_THREAD * is_large, 0) / _CROWDING
        # Short blocks share rows through the cache, and a SIMD group had best keep to one.
        is_split = threads * first.rows < 32 * tile.rows
        rows = _ROW / tile.rows * (first.rows < _TALLEST) + _SPLIT * is_split
        return halo + crowding + (_START_UP / (values * planes) + rows) * is_large

    heights = (1,) if problem.geometry.height == 1 else (8, 4, 16, 2)
    tiles = (
        Block(rows, columns_for(rows, trips)) for rows in heights for trips in (1, 2, 4, 8, 16)
    )
    return sorted((each for each in tiles if each.columns % first.columns == 0), key=cost)


def _plain(problem: Problem, threads: int, tile: Block) -> ResamplingSchedule:
    """A value to a thread, for about `tile` of the outputs or of the staged phase."""
    assert isinstance(problem.limits, GpuLimits)
    rows, columns = (1, math.prod(tile)) if problem.geometry.height == 1 else tile
    if footprint := problem.footprint:
        served = max(
            int(columns / max(footprint.slope, 1)) - 2 * (footprint.slope > 1), _FEWEST_COLUMNS
        )
        columns = footprint.span(served) * problem.geometry.interleave
        columns = columns if footprint.is_mapped else power_above(columns)
        most = problem.limits.threadgroup_bytes // problem.column_bytes
        columns = min(columns, most)
        rows = min(rows, power_below(most // columns))
    blocks = (Block(1, 1),) * len(problem.group.phases)
    return ResamplingSchedule(threads, Block(rows, columns), blocks, False, True, resident=1)


def for_export(problem: Problem, is_fragment: bool) -> ResamplingSchedule:
    return _plain(problem, *((CHUNK, Block(1, 1)) if is_fragment else (256, Block(8, 32))))
