"""Chooses how a scan is divided among threads and threadgroups.

The values are *chains* that do not depend on each other: rows, or neighbouring columns. Where there
are too few to keep the device busy, each is cut into *pieces*, which are then *linked*: by
reduce-then-scan, or by decoupled look-back.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tilewise.ir.int_math import ceiling, power_below, round_up
from tilewise.schedule.geometry import CHUNK, Geometry
from tilewise.targets.limits import CpuLimits, GpuLimits

Link = Literal[
    "none",  # every piece starts afresh
    "totals",  # reduce-then-scan's first pass, which stores only each piece's total
    "carried",  # its last pass, where each piece starts from the scanned totals
    "look back",  # decoupled look-back: each piece waits for the earlier totals, in one launch
]

_THREADS = 256
_WORDS = 32
"""The 32-bit words of values that a GPU thread holds, which is what it has in flight."""
_SMALL_SHARE = 4
"""A thread holds this many times fewer words where cores would otherwise be idle."""
_INTEGRAL_THREADS = 128
"""An integral has fewer threads: each holds more, and several threadgroups should fit a core."""
_INTEGRAL_WORDS = 96
_INTEGRAL_BAND = 8
_MOST_RUNS = 16
_GROUPS_A_CORE = 4
"""With fewer threadgroups to a core, long chains are cut into pieces."""
_ALONG_ROWS = (4, 32, 256)
_DOWN_COLUMNS = (1, 8, 32)
"""The choices of how many threads share a chain."""
_LINE = 32
"""The neighbouring elements that it takes for loads to coalesce."""
_WIDEST_STORE = 16
"""In bytes. Threads that each store more leave gaps for one another, which memory takes badly."""
_SHORT_GPU_ROW = 128
_TILES_WORTH_A_LAUNCH = 5
_VERY_LONG = 8
"""With so many tiles for each core, larger tiles are better: fewer have to wait for others."""
_MOST_WORDS_POSTED = 8
"""Looking back with a larger element takes too many registers."""

WIDEST_STRIP = 4096
_NARROWEST_STRIP_BYTES = 8192
_SHORT_CPU_ROW = 64
_BYTES_A_THREAD = 1 << 19
_TASKS_A_THREAD = 4
_THREADS_WORTH_TWO_PASSES = 3
_LONGEST_TASK_BYTES = 1 << 26


class ScanProblem(NamedTuple):
    geometry: Geometry
    down: bool
    """Whether the scan runs down the columns, rather than along the rows."""
    planes: int
    size: int
    """The size of each number that is combined, in bytes."""
    aligned: bool
    joined: Geometry | None = None
    """The geometry with all rows as one, if they are contiguous."""
    is_integral: bool = False
    stored_size: int = 0
    """The size of the widest element that is written, in bytes."""

    @property
    def length(self) -> int:
        return self.geometry.height if self.down else self.geometry.width


class ScanSchedule(NamedTuple):
    """What a kernel is compiled for."""

    down: bool
    steps: int
    """A block's positions along the chain. On the CPU, along a row, they are a vector's lanes."""
    breadth: int
    """A block's size across the chain, in elements or rows. On the CPU, a vector's lanes."""
    runs: int = 1
    """The blocks that a thread holds at once."""
    along: int = 1
    side: int = 1
    """A threadgroup has `side` chains, with `along` threads for each."""
    segmented: bool = False
    """Whether this is a segmented scan: rows lie end to end in a chain, and each starts afresh."""
    link: Link = "none"
    staged: bool = False
    """Whether a block's rows pass through threadgroup memory, so that stores coalesce."""

    @property
    def tile(self) -> int:
        """The positions of a chain that are scanned at once."""
        return self.along * self.runs * self.steps


class Division(NamedTuple):
    """How the values divide into chains and pieces. These are launch arguments."""

    chains: int
    across: int
    """The chains in one layer."""
    breadth: int
    """The elements or rows from one chain to the next."""
    pieces: int
    span: int
    """The positions in a piece."""
    segment: int = 1
    share: int = 1
    """The chains in one of the CPU's tasks."""


class ScanConfig(NamedTuple):
    schedule: ScanSchedule
    division: Division
    threads: int

    def in_words(self) -> str:
        current = self.schedule
        link = "" if current.link == "none" else f", {current.link}"
        return f"threads {current.side}x{current.along}, runs {current.runs}{link}"


def _whole(problem: ScanProblem, breadth: int, extent: int | None = None) -> Division:
    """Returns the division with every chain in one piece."""
    geometry = problem.geometry
    across = ceiling(extent or (geometry.row_length if problem.down else geometry.height), breadth)
    return Division(across * geometry.layers, across, breadth, 1, problem.length)


def _cut(division: Division, span: int) -> Division:
    return division._replace(pieces=ceiling(division.span, span), span=span)


def _segments(problem: ScanProblem, rows: int) -> Division:
    """Returns the division of a segmented scan, in pieces of so many whole rows."""
    assert problem.joined is not None
    whole = Division(problem.joined.layers, 1, 1, 1, problem.joined.width, problem.length)
    return _cut(whole, rows * problem.length)


def scratch_shape(schedule: ScanSchedule, size: int) -> tuple[int, int]:
    """The rows of threadgroup memory that each value takes, and their pitch."""
    padding = max(min(128 // size, schedule.along) // schedule.runs, 1) * (schedule.runs > 1)
    staging = ceiling(schedule.steps, schedule.breadth) * schedule.staged
    return max(schedule.runs, 2, staging), schedule.along * schedule.side + padding


def _fitted(schedule: ScanSchedule, problem: ScanProblem, limits: GpuLimits) -> ScanSchedule:
    """Returns `schedule` with fewer runs, and then threads, until its threadgroup memory fits."""
    slot_bytes = 4 * (_element_words(schedule, problem) + schedule.segmented)
    while (
        schedule.along > 1
        and slot_bytes * math.prod(scratch_shape(schedule, problem.size)) + 64
        > limits.threadgroup_bytes
    ):
        field = "runs" if schedule.runs > 2 else "side" if schedule.side > _LINE else "along"
        schedule = schedule._replace(**{field: getattr(schedule, field) // 2})
    return schedule


def _gpu_block(problem: ScanProblem, limits: GpuLimits) -> ScanSchedule:
    geometry = problem.geometry
    chunk, words = CHUNK if problem.aligned else 1, problem.planes * problem.size // 4
    everything = geometry.layers * geometry.height * geometry.row_length * words
    share = _SMALL_SHARE if everything < limits.cores * _THREADS * _WORDS // _SMALL_SHARE else 1

    def count(budget: int, each: int, most: int) -> int:
        return max(min(power_below(budget // each), most) // share, 1)

    if problem.down:
        return ScanSchedule(True, count(_WORDS, chunk * words, _WORDS), chunk)
    words *= geometry.interleave
    rows = max(count(_INTEGRAL_WORDS, CHUNK * words, _INTEGRAL_BAND), 2) ** problem.is_integral
    runs = count(_WORDS, chunk * words * rows, _MOST_RUNS)
    is_long = chunk * geometry.interleave * problem.stored_size > _WIDEST_STORE
    return ScanSchedule(False, chunk, rows, runs, staged=is_long and problem.planes == 1)


def _element_words(schedule: ScanSchedule, problem: ScanProblem) -> int:
    side_by_side = schedule.breadth * (1 if problem.down else problem.geometry.interleave)
    return side_by_side * problem.planes * problem.size // 4


def _segmented_on_a_gpu(problem: ScanProblem, limits: GpuLimits) -> ScanConfig | None:
    """Returns a segmented scan for rows that are short or start unaligned, or else None."""
    length = problem.length
    if not (problem.joined and (length < _SHORT_GPU_ROW or length % CHUNK)):
        return None
    block = _gpu_block(problem._replace(aligned=True), limits)
    runs, threads = max(block.runs // 2, 1), min(_THREADS, limits.threads)  # flags take the rest
    schedule = _fitted(block._replace(runs=runs, along=threads, segmented=True), problem, limits)
    together = CHUNK // math.gcd(length, CHUNK)
    division = _segments(problem, max(schedule.tile // length // together, 1) * together)
    is_enough = length <= schedule.tile or division.chains * division.pieces >= 2 * limits.cores
    return ScanConfig(schedule, division, schedule.along) if is_enough else None


def on_a_gpu(problem: ScanProblem, limits: GpuLimits, is_small: bool) -> ScanConfig:
    """Chooses a GPU scan. One that `is_small` is never cut into pieces."""
    if joined := _segmented_on_a_gpu(problem, limits):
        return joined
    threads = min(_INTEGRAL_THREADS if problem.is_integral else _THREADS, limits.threads)
    plenty = _GROUPS_A_CORE * limits.cores
    block = _gpu_block(problem, limits)
    division = _whole(problem, block.breadth)
    length, chains = problem.length, division.chains
    narrowest = min(chains, _LINE // block.breadth) if problem.down else 1
    most_along = power_below(threads // narrowest)
    choices = [n for n in (_DOWN_COLUMNS if problem.down else _ALONG_ROWS) if n < most_along]
    for along in (*choices, most_along):
        schedule = _fitted(block._replace(along=along, side=threads // along), problem, limits)
        groups = ceiling(chains, schedule.side)
        if schedule.tile >= length or groups >= plenty:
            break
    if schedule.runs >= CHUNK and schedule.tile >= 2 * length:
        schedule = schedule._replace(runs=schedule.runs // 2)
    elif length >= _VERY_LONG * limits.cores * schedule.tile:
        longer = schedule._replace(runs=min(2 * schedule.runs, _MOST_RUNS))
        longer = schedule._replace(steps=2 * schedule.steps) if problem.down else longer
        schedule = _fitted(longer, problem, limits)
    return _linked(schedule, problem, limits, is_small)


def _linked(
    schedule: ScanSchedule, problem: ScanProblem, limits: GpuLimits, is_small: bool
) -> ScanConfig:
    """Cuts the chains into linked pieces, if they are long and few."""
    division, plenty = _whole(problem, schedule.breadth), _GROUPS_A_CORE * limits.cores
    length, groups = problem.length, ceiling(division.chains, schedule.side)
    words = _element_words(schedule, problem)
    is_long = length > _TILES_WORTH_A_LAUNCH * schedule.tile and not is_small
    can_wait = limits.started_groups_progress and not problem.is_integral
    can_wait &= schedule.along > 1
    if is_long and can_wait and groups < plenty and words <= _MOST_WORDS_POSTED:
        schedule, division = schedule._replace(link="look back"), _cut(division, schedule.tile)
    elif is_long and groups < limits.cores:
        tiles = ceiling(problem.length, ceiling(2 * plenty, groups) * schedule.tile)
        schedule = schedule._replace(link="carried")
        division = _cut(division, max(tiles, 1) * schedule.tile)
    return ScanConfig(schedule, division, schedule.along * schedule.side)


def gpu_alternatives(
    problem: ScanProblem, usual: ScanConfig, limits: GpuLimits, is_exact: bool, is_small: bool
) -> Iterator[ScanConfig]:
    """Unless every order of combining `is_exact`, only the chains in a threadgroup can change."""
    current = usual.schedule
    alongs = (current.along, *(_DOWN_COLUMNS if current.down else _ALONG_ROWS)) if is_exact else ()
    runs = [current.runs, max(current.runs // 2, 1), min(2 * current.runs, _MOST_RUNS)]
    runs = runs if is_exact and not current.down else runs[:1]
    sizes = (usual.threads, _THREADS // 2, 2 * _THREADS)
    for threads, along, run in itertools.product(sizes, alongs or [current.along], runs):
        along = threads if current.segmented and is_exact else along
        schedule = current._replace(along=along, side=threads // along, runs=run)
        fits = along <= threads <= limits.threads and schedule == _fitted(schedule, problem, limits)
        if not fits or (current.segmented and schedule.side > 1):
            continue
        if current.segmented or not is_exact:
            yield ScanConfig(schedule, usual.division, threads)
            continue
        for waits in (limits.started_groups_progress, False):
            promised = dataclasses.replace(limits, started_groups_progress=waits)
            yield _linked(schedule._replace(link="none"), problem, promised, is_small)


def on_the_cpu(problem: ScanProblem, limits: CpuLimits, threads: int) -> ScanConfig:
    geometry, lanes = problem.geometry, max(limits.vector_bytes // problem.size, 2)
    row_bytes = geometry.row_length * problem.planes * max(problem.size, 4)
    moved = geometry.layers * geometry.height * row_bytes
    threads = max(1, min(threads, moved // _BYTES_A_THREAD))
    # Even one thread gets many tasks from a long call, so that Ctrl-C is seen between them.
    tasks = max(threads * _TASKS_A_THREAD if threads > 1 else 1, moved // _LONGEST_TASK_BYTES)
    if problem.down:
        schedule = ScanSchedule(True, 1, lanes)
        strips = min(ceiling(threads, geometry.layers), row_bytes // _NARROWEST_STRIP_BYTES)
        strips = max(strips, ceiling(geometry.row_length, WIDEST_STRIP))
        division = _whole(problem, ceiling(geometry.row_length, strips * lanes) * lanes)
    else:
        schedule = ScanSchedule(False, lanes, 1)
        if problem.joined and problem.length < _SHORT_CPU_ROW:
            rows = ceiling(geometry.height, ceiling(tasks, geometry.layers) * lanes) * lanes
            schedule, division = schedule._replace(segmented=True), _segments(problem, rows)
        elif problem.is_integral:
            is_shared = threads >= _THREADS_WORTH_TWO_PASSES and geometry.layers < 2 * threads
            bands = ceiling(tasks, geometry.layers) if is_shared else 1
            division = _whole(problem, ceiling(geometry.height, bands))
        else:
            division = _whole(problem, 1)
    is_uneven = division.chains % threads and division.chains < 2 * threads
    can_cut = threads >= _THREADS_WORTH_TWO_PASSES and not schedule.segmented
    if is_uneven and can_cut and not problem.is_integral:
        blocks = ceiling(problem.length, ceiling(2 * tasks, division.chains) * schedule.steps)
        schedule = schedule._replace(link="carried")
        division = _cut(division, blocks * schedule.steps)
    share = ceiling(division.chains, ceiling(tasks, division.pieces))
    threads = min(threads, division.chains * division.pieces)
    return ScanConfig(schedule, division._replace(share=share), threads)


def band_totals(
    problem: ScanProblem, main: ScanConfig, limits: CpuLimits | GpuLimits
) -> ScanConfig:
    """Chooses the pass that sums the columns of an integral's bands, as far as `main` reads."""
    geometry, band = problem.geometry, main.division.breadth
    block = main.schedule.steps * geometry.interleave
    covered = round_up(geometry.row_length, block)
    down = problem._replace(down=True)
    if isinstance(limits, GpuLimits):
        threads = min(_THREADS, limits.threads)
        schedule = ScanSchedule(True, band, CHUNK, side=threads, link="totals")
        return ScanConfig(schedule, _cut(_whole(down, CHUNK, covered), band), threads)
    lanes = main.schedule.steps
    strip = ceiling(covered, ceiling(covered, WIDEST_STRIP) * lanes) * lanes
    division = _cut(_whole(down, strip, covered), band)
    return ScanConfig(ScanSchedule(True, 1, lanes, link="totals"), division, main.threads)
