"""The schedules of resampling kernels, for the CPU and for GPUs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN
from tilewise.ir.index_maps import Dependencies
from tilewise.ir.int_math import ceiling, power_below, round_up
from tilewise.ir.traverse import rewrite
from tilewise.schedule.cost import work_of
from tilewise.schedule.cpu import tasks_and_threads
from tilewise.schedule.geometry import CHUNK, Geometry
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.interior import Reads
from tilewise.schedule.regions import tile_type
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits, GpuLimits, Limits

_CPU_TILE_BYTES = 96 << 10
WIDEST_CPU_TILE = 4096
_WIDEST_WINDOW = 16
_MANY_ROWS = 256
_LONGEST_PERIOD = 48
_GPU_WIDTHS = (128, 256, 512, 1024, 2048)
_FEWEST_COLUMNS = 16
"""The fewest columns of the outputs that a tile must serve."""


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

    def span(self, columns: int) -> int:
        """The most staged columns that so many of the outputs' need."""
        return int(self.slope * (columns - 1) + self.wobble + 1e-6) + self.before + self.after + 1

    def columns(self, span: int) -> int:
        """The most of the outputs' columns that so many staged ones serve."""
        return math.floor((span - self.before - self.after - 1 - self.wobble) / self.slope) + 1


def anchor_of(index: Expr, depends: Dependencies) -> Expr:
    """`index` in the first iteration of its loops."""
    firsts = {each: build.const(0, each.dtype) for each in depends.loops}
    return rewrite([index], replacements=firsts)[0]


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
    window: int = 0
    """On the CPU, from how many vectors of the tile a permutation picks each of the outputs'."""

    def __str__(self) -> str:
        return f"{self.threads} wide, tile {self.tile}, blocks {' '.join(map(str, self.blocks))}"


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
    elements = min(power_below(most // max(column_bytes * CHUNK, 4 * CHUNK)), _GPU_WIDTHS[-1])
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
    interleave, footprint = problem.geometry.interleave, problem.footprint
    is_cpu = isinstance(problem.limits, CpuLimits)
    period = period_of(problem.reads(problem.group.phases[-1]), interleave)
    unit = math.lcm(interleave, period if is_cpu else schedule.blocks[-1].columns)
    if footprint:
        spare = 0 if is_cpu else schedule.blocks[0].columns - 1
        most = footprint.columns((schedule.tile.columns - spare) // interleave) * interleave
        most = min(most, WIDEST_CPU_TILE) // unit * unit
    elif is_cpu:
        most = schedule.tile.columns // unit * unit or unit
    else:
        return schedule.tile.columns
    length = problem.geometry.row_length
    # Tiles of one width leave no sliver at the end.
    return round_up(ceiling(length, ceiling(length, most)), unit) if is_cpu and most > 0 else most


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
    code = max(work_of(each.phase).code for each in reads)
    if not rows:
        rows = (
            1
            if code > 600 or any(e.gathers for e in reads)
            else 4
            if reads[-1].looks_up_columns and code < 300
            else 2
        )
        rows = rows if geometry.height >= 4 else 1
    columns, window = WIDEST_CPU_TILE, 0
    if footprint:
        columns = min(power_below(_CPU_TILE_BYTES // (rows * problem.column_bytes)), columns)
        while footprint.span(_FEWEST_COLUMNS) * geometry.interleave + _LONGEST_PERIOD > columns:
            columns *= 2
        pixels = ceiling(lanes - 1, geometry.interleave) + 1
        span = footprint._replace(before=0, after=0).span(pixels) * geometry.interleave
        window = round_up(ceiling(span, lanes), 2)
    window = window if window <= _WIDEST_WINDOW and reads[-1].looks_up_columns else 0
    blocks = (Block(rows, 1),) * len(reads)
    return ResamplingSchedule(lanes, Block(rows, columns), blocks, problem.has_interior, window)


def split_rows(
    problem: Problem, schedule: ResamplingSchedule, across: int, threads: int
) -> tuple[int, int]:
    """The rows of a CPU task, and how many threads are worth waking."""
    geometry = problem.geometry
    tasks, threads = tasks_and_threads(problem.group, geometry, schedule.threads, threads)
    rows = ceiling(geometry.height, ceiling(tasks, across * geometry.layers))
    return round_up(rows, schedule.tile.rows), threads


# GPUs.


def _blocks_of(reads: Reads, interleave: int, is_staged: bool, height: int) -> list[Block]:
    """The register blocks worth trying, the likeliest first."""
    period, code = period_of(reads, interleave), work_of(reads.phase).code
    wide = math.lcm(CHUNK, period)
    if reads.gathers:
        blocks = [Block(1, 1), Block(2, 1), Block(1, wide)]
    elif reads.looks_up_columns and not is_staged:
        blocks = [Block(rows, 1) for rows in (8, 4, 2, 1) if rows * code <= 1500 or rows == 1]
    else:
        blocks = [
            Block(1, wide),
            Block(2, wide),
            Block(1, 2 * wide),
            Block(4, wide),
            Block(1, period),
        ]
        blocks = [each for each in blocks if math.prod(each) * code <= 2500] or blocks[-1:]
    fitting = [e for e in blocks if e.rows <= height and e.columns % period == 0]
    return fitting or [Block(1, period)]


def _on_a_gpu(problem: Problem, limits: GpuLimits) -> Iterator[ResamplingSchedule]:
    """The schedules that fit, the likeliest first."""
    group, geometry, footprint = problem[:3]
    reads = [problem.reads(phase) for phase in group.phases]
    height = 1 if geometry.height == 1 else 8
    options = [_blocks_of(e, geometry.interleave, e is not reads[-1], height) for e in reads]
    for threads, blocks in itertools.product((256, 128), itertools.product(*options)):
        last = blocks[-1]
        if not footprint:
            spans = [threads] if height == 1 else [8, 32, 16] if reads[0].gathers else [32, 64, 16]
            for across in spans:
                tile = Block(threads // across * last.rows, across * last.columns)
                yield ResamplingSchedule(threads, tile, blocks, problem.has_interior)
            continue
        for rows, columns in itertools.product(
            (8, 4, 16, 2, 1) if height > 1 else (1,), (512, 256, 1024, 128, 2048)
        ):
            tile = Block(rows, round_up(columns, blocks[0].columns))
            schedule = ResamplingSchedule(threads, tile, blocks, problem.has_interior)
            fits = math.prod(tile) * problem.column_bytes <= limits.threadgroup_bytes
            serves = tile_width(problem, schedule) >= _FEWEST_COLUMNS // 2 * geometry.interleave
            if fits and serves and not any(rows % each.rows for each in blocks):
                yield schedule
    if footprint:
        blocks = (Block(1, 1),) * len(reads)
        yield ResamplingSchedule(128, Block(1, _row_for(problem, limits)), blocks, False)


def _row_for(problem: Problem, limits: GpuLimits) -> int:
    return min(limits.threadgroup_bytes // problem.column_bytes, _GPU_WIDTHS[-1])


def for_export(problem: Problem, is_fragment: bool) -> ResamplingSchedule:
    """A value to a thread."""
    blocks = (Block(1, 1),) * len(problem.group.phases)
    assert isinstance(problem.limits, GpuLimits)
    if is_fragment:
        return ResamplingSchedule(CHUNK, Block(1, 1), blocks, False)
    rows, columns = (1, 256) if problem.group.rank == 1 else (8, 32)
    if problem.footprint:
        interleave = problem.geometry.interleave
        columns = problem.footprint.span(columns) * interleave
        columns = min(columns, _row_for(problem, problem.limits))
        rows = min(
            rows, power_below(problem.limits.threadgroup_bytes // (columns * problem.column_bytes))
        )
    return ResamplingSchedule(256, Block(rows, columns), blocks, False)
