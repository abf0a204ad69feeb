"""Wavefront schedules for sweeps: rows are cut into bands, one to a launch, and a band into tiles.

A tile also computes a halo that shrinks with each row (trapezoidal tiling), so that it needs
nothing from its neighbours until the next band.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.ir.int_math import ceiling, round_up
from tilewise.ir.symbolic_int import Formula
from tilewise.schedule.cost import PhaseWork
from tilewise.schedule.geometry import CHUNK, Geometry
from tilewise.schedule.halos import Halo
from tilewise.targets.limits import CpuLimits, GpuLimits

GPU_THREADS = 128
"""One SIMD group for each of a core's four schedulers: more would only slow each row."""
GPU_LONE_THREADS = 64
"""The threads for independent columns, which small groups spread over more cores."""
GPU_HALO_SHARE = 2
"""One in this many of a tile's columns is halo. More halo means fewer launches."""
GPU_ROWS_AHEAD = {1: 16, CHUNK: 8}
"""By a thread's columns, how many rows have their inputs loaded while earlier ones are computed."""
GPU_VALUES_AHEAD = 96
"""The most registers to spend on prefetched inputs."""
PLAIN_THREADS = 512, 256
"""With a thread to a column, the sizes of threadgroup to use, the best first."""
PLAIN_LEAST_TILE = 64
"""A small threadgroup is mostly halo, as more launches cost more than repeated work."""
PLAIN_VALUES_AHEAD = 32
GPU_HOP_ROWS = 32
"""Backtracking crosses this many rows in one hop."""
GPU_WALK_THREADS = 256

CPU_SPAN = 8192
"""The most elements in a tile and its halo."""
_CPU_LAUNCH_COST = 100_000
"""Waking the workers takes as long as this many pixels of a simple sweep."""
_CPU_NARROWEST_TILE = 256
_TALLEST_BAND = 1 << 16
"""Short enough that Ctrl-C is seen between bands, and a GPU's watchdog stays quiet."""

_MOST_FUSED_ON_A_CPU = 64
_MOST_FUSED_IN_A_BAND = 2
_MOST_FUSED_IN_A_COLUMN = 16


class Bands(NamedTuple):
    """The part of the schedule that is a launch argument."""

    rows: int
    tile: int
    """The elements that a tile owns."""
    margin: int
    """The space for a tile's halo on the left."""


class GpuSweep(NamedTuple):
    threads: int
    columns: int
    """The columns of each thread."""
    rows_ahead: int


class PlainSweep(NamedTuple):
    """A thread to a column."""

    threads: int
    band_rows: int
    batch_rows: int
    """How many rows have their inputs loaded together."""


GpuOption = tuple[GpuSweep | PlainSweep, Bands]


def is_worth_storing(feed: PhaseWork, reach: Halo, on_a_gpu: bool) -> bool:
    """Whether work that needs nothing from the row before should have a launch of its own.

    That launch has the whole device, and blocks of pixels that share their loads.
    """
    in_a_band = _MOST_FUSED_IN_A_BAND if reach.columns else _MOST_FUSED_IN_A_COLUMN
    reads = sum(len(source.offsets) for source in feed.sources)
    most_fused = in_a_band if on_a_gpu else _MOST_FUSED_ON_A_CPU
    return feed.operations > most_fused or reads > 2 * most_fused


def cpu_lanes(geometry: Geometry, reach: Halo, work: PhaseWork, limits: CpuLimits) -> int:
    """Two registers of 32-bit values, so that 16-bit arithmetic fills one; fewer in short rows."""
    lanes = limits.vector_bytes // (4 if work.irregular else 2)
    if geometry.row_length >= 2 * lanes:
        return lanes
    return 1 if geometry.row_length < 4 and not reach.columns else 4


def on_the_cpu(geometry: Geometry, reach: Halo, work: PhaseWork, threads: int) -> tuple[Bands, int]:
    """Returns the bands, and how many threads are worth waking. `reach` is in elements."""
    length, layers = geometry.row_length, geometry.layers
    launch = _CPU_LAUNCH_COST * 32 // max(work.operations, 32)
    threads = max(1, min(threads, length * geometry.height * layers // (4 * launch)))
    tiles = max(1, min(ceiling(threads, layers), length // _CPU_NARROWEST_TILE))
    if reach.columns and threads <= 2:  # they are often one core, which a halo would only slow
        tiles = 1
    rows = min(geometry.height, _TALLEST_BAND)
    if tiles == 1 and length <= CPU_SPAN:
        return Bands(rows, length, 0), min(threads, layers)
    margins = 0, 0
    if reach.columns:
        # The halo costs in proportion to a band's height, and the launches in inverse proportion.
        best = min(math.isqrt(2 * launch // reach.columns), CPU_SPAN // 4 // reach.columns)
        rows = ceiling(geometry.height, ceiling(geometry.height, max(best, 1)))
        margins = round_up(reach.left * rows, 64), round_up(reach.right * rows, 64)
    tiles *= ceiling(length, tiles * (CPU_SPAN - sum(margins)))
    return Bands(rows, round_up(ceiling(length, tiles), 64), margins[0]), threads


def widest_reach(limits: CpuLimits | GpuLimits) -> int:
    """The most elements that a row may read to the left and right together."""
    return CPU_SPAN // 4 if isinstance(limits, CpuLimits) else GPU_THREADS * CHUNK // GPU_HALO_SHARE


def for_a_gpu(reach: Halo, loads: int, stores_narrow: bool) -> GpuSweep:
    """Chooses the default schedule. `loads` is the number for one pixel."""
    columns = CHUNK if reach.columns or stores_narrow else 1
    ahead = min(GPU_ROWS_AHEAD[columns], GPU_VALUES_AHEAD // max(loads, 1) // columns)
    threads = GPU_THREADS if reach.columns else GPU_LONE_THREADS
    return GpuSweep(threads, columns, max(ahead // 2 * 2, 2))  # even, for the two halves


def gpu_alternatives(
    geometry: Geometry, reach: Halo, usual: GpuSweep, carried_bytes: int, limits: GpuLimits
) -> Iterator[tuple[GpuSweep, Bands]]:
    """Yields schedules to tune. `carried_bytes` is what one pixel hands to the next row."""
    # Each thread passes at most two rows of its columns, and as many again pad the ends.
    that_fit = limits.threadgroup_bytes // (4 * usual.columns * carried_bytes)
    most_threads = min(max(usual.threads, that_fit), limits.threads)
    aheads = usual.rows_ahead, max(usual.rows_ahead // 4 * 2, 2), 2 * usual.rows_ahead
    for ahead, share, threads in itertools.product(aheads, (2, 4, 8), (64, 128, 256)):
        is_wide_enough = threads * usual.columns >= share * reach.columns
        if is_wide_enough and threads <= most_threads:
            schedule = usual._replace(threads=threads, rows_ahead=ahead)
            yield schedule, gpu_bands(geometry, reach, schedule, share)


def plain_for(
    reach: Halo, loads: int, carried_bytes: int, limits: GpuLimits
) -> tuple[PlainSweep, Bands] | None:
    """The schedule with a thread to a column, if a threadgroup can span the `reach`."""
    batch = min(GPU_ROWS_AHEAD[1], max(PLAIN_VALUES_AHEAD // max(loads, 1), 1))
    if not reach.columns:
        lone = PlainSweep(GPU_LONE_THREADS, _TALLEST_BAND, batch)
        return lone, Bands(lone.band_rows, lone.threads, 0)
    most_threads = min(limits.threads, limits.threadgroup_bytes // (2 * carried_bytes))
    threads = next((each for each in PLAIN_THREADS if each <= most_threads), PLAIN_THREADS[-1])
    rows = min(PLAIN_THREADS[0] // GPU_HALO_SHARE, threads - PLAIN_LEAST_TILE) // reach.columns
    if not rows:
        return None
    bands = Bands(rows, threads - rows * reach.columns, rows * reach.left)
    return PlainSweep(threads, rows, ceiling(rows, ceiling(rows, batch))), bands


def gpu_in_words(option: GpuOption) -> str:
    layout, bands = option
    if isinstance(layout, PlainSweep):
        return f"a thread to a column, batches of {layout.batch_rows}, bands of {bands.rows}"
    return f"{layout.threads} threads, {layout.rows_ahead} rows ahead, bands of {bands.rows}"


def gpu_bands(
    geometry: Geometry, reach: Halo, schedule: GpuSweep, halo_share: int = GPU_HALO_SHARE
) -> Bands:
    span, length = schedule.threads * schedule.columns, geometry.row_length
    if not reach.columns or (not isinstance(length, Formula) and length <= span):
        return Bands(_TALLEST_BAND, span, 0)
    rows = max(span // halo_share // reach.columns, 1)
    left, right = round_up(reach.left * rows, CHUNK), round_up(reach.right * rows, CHUNK)
    return Bands(rows, span - left - right, left)


def hop_rows(height: int) -> int:
    """The rows in a hop: more in a tall image, as a band's thread hops over all later bands."""
    return max(GPU_HOP_ROWS, ceiling(height, GPU_HOP_ROWS**2))
