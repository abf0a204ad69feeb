"""The tiles of a correlation by FFT, and whether that is quicker than the direct sum."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.dtypes import F64, DType
from tilewise.ir.graph import AXES, CHANNEL, COLUMN, DEPTH, ROW, Image, Shape
from tilewise.ir.int_math import ceiling, round_up
from tilewise.ir.operations import CorrelationProblem, Extents
from tilewise.ir.shapes import Shapes
from tilewise.runtime.device import Device
from tilewise.targets.limits import CpuLimits, Limits

_MOST_POINTS = 1 << 26
_SHORTEST_ROW = 32
_OUT_OF_PLANE = 1.5
"""How much longer a term takes in a volume or along one axis, where a block shares fewer loads."""
_SKIPPING_ZEROS = 1.4
_WAITING_FOR_WEIGHTS = 3.4
"""How many more pixels it takes to keep a GPU busy, if each term waits for a test of its weight."""
_ODD_FACTORS = {
    2**twos * 3**threes * 5**fives: threes + fives
    for twos, threes, fives in itertools.product(range(2, 17), range(4), range(3))
    if threes + fives <= 3
} | {1: 0}
"""The lengths that FFTs do quickly, and how many of their factors are not 2."""
_LENGTHS = sorted(_ODD_FACTORS)
_WASTE = 1.04
"""Longer tiles are not tried if they add up to this much more than shorter ones."""


class Costs(NamedTuple):
    """In nanoseconds, for float32. The CPU's are for two cores, and the GPU's for an H100."""

    tap: float
    """One term of a direct sum."""
    fewest_pixels: int
    """A direct sum over fewer takes as long as over this many."""
    host: float
    """No call by FFT takes less, since the host is busy for this long."""
    call: float
    tile: float
    pixel: float
    """Storing and checking an estimate."""
    point: float
    """Loading, surveying and multiplying a point of a tile."""
    axis: float
    """Transforming that point along one axis, there and back."""
    odd: float
    """What each odd factor of the length adds to that, as a share."""
    together: int
    """How many tiles take no longer than one."""
    cached_points: int
    """Each doubling of a tile past this costs `growth` of it more."""
    growth: float


_CPU = Costs(0.0053, 0, 0, 50_000, 20_000, 0.25, 0.9, 0.52, 0.05, 2, 1 << 16, 0.025)
_GPU = Costs(0.000052, 400_000, 130_000, 40_000, 10, 0.012, 0.012, 0.006, 0.08, 1, 1 << 18, 0.01)


class Tiling(NamedTuple):
    """Overlapping tiles. A tile's first `steps` results are those that nothing wraps into."""

    tile: Extents
    steps: Extents
    counts: Extents
    """The tiles on each axis of one image."""
    items: int
    """The samples and channels, each of which has tiles of its own."""

    @property
    def total(self) -> int:
        return self.items * math.prod(self.counts)

    def in_words(self, rank: int) -> str:
        tile, steps = (" x ".join(map(str, each[-rank:])) for each in (self.tile, self.steps))
        return f"{self.total:,} of {tile} pixels, each giving {steps}"


def transform_type(problem: CorrelationProblem, limits: Limits) -> DType:
    """A GPU is not asked whether the weights allow exact sums, so integers always get float64."""
    return F64 if problem.is_whole and not isinstance(limits, CpuLimits) else problem.dtype


def _cuts(extent: int, window: int, is_row: bool) -> Iterator[tuple[int, int, int]]:
    """The ways worth trying to cut one axis: a tile's length, its step, and the count of tiles."""
    least = max(min(2 * window, window + extent) - 1, _SHORTEST_ROW * is_row)
    fewest, shortest = math.inf, math.inf
    for length in _LENGTHS[bisect.bisect_left(_LENGTHS, least) :]:
        step = length - window + 1
        count = ceiling(extent, step)
        if count < fewest and count * length < _WASTE * shortest:
            fewest, shortest = count, min(count * length, shortest)
            yield length, step, count


@functools.lru_cache(maxsize=256)
def _best(shape: Shape, window: Extents, costs: Costs) -> tuple[float, Tiling]:
    """Returns the quickest tiling, after its time."""
    extents, items = shape[:CHANNEL], math.prod(shape[CHANNEL:])
    options = map(_cuts, extents, window, (axis == COLUMN for axis in AXES))

    def timed(axes: tuple[tuple[int, int, int], ...]) -> tuple[float, Tiling]:
        tile, steps, counts = zip(*axes, strict=True)
        tiling, points = Tiling(tile, steps, counts, items), math.prod(tile)
        lengths = (n for n, size in zip(tile, window, strict=True) if size > 1)
        each = costs.point + costs.axis * sum(1 + costs.odd * _ODD_FACTORS[n] for n in lengths)
        each *= 1 + costs.growth * max(math.log2(points / costs.cached_points), 0)
        count = round_up(tiling.total, costs.together) + 1  # and the weights
        time = count * (costs.tile + points * each)
        return time if points <= _MOST_POINTS else math.inf, tiling

    return min(map(timed, itertools.product(*options)))


def _costs(limits: Limits) -> Costs:
    return _CPU if isinstance(limits, CpuLimits) else _GPU


def tiling_of(problem: CorrelationProblem, shape: Shape, limits: Limits) -> Tiling:
    return _best(shape, problem.window, _costs(limits))[1]


def fft_pays(device: Device, problem: CorrelationProblem, shapes: Shapes, image: Image) -> bool:
    """Whether `device` has an FFT, and would take less time with it than over the direct sum."""
    taps, limits = math.prod(problem.window), device.limits
    if not (pixels := math.prod(shapes(image))):
        return False
    costs = _costs(limits)
    fewest = costs.fewest_pixels * (_WAITING_FOR_WEIGHTS if problem.skips_zeros else 1)
    direct = costs.tap * taps * max(pixels, fewest) * problem.dtype.size / 4
    if problem.skips_zeros:
        direct *= _SKIPPING_ZEROS
    if problem.window[DEPTH] > 1 or 1 in problem.window[ROW:]:
        direct *= _OUT_OF_PLANE
    if isinstance(limits, CpuLimits):  # NumPy's FFT gains nothing from wide vectors
        direct *= 64 / limits.vector_bytes
    tiles, _ = _best(shapes(image), problem.window, costs)
    by_fft = costs.call + (costs.pixel * pixels + tiles) * transform_type(problem, limits).size / 4
    return max(by_fft, costs.host) < direct and _has_fft(device)


def _has_fft(device: Device) -> bool:
    if device.language == "cuda":
        from tilewise.runtime.cuda import cufft

        return cufft.library_for(device) is not None
    is_like_cuda = device.language == "simulator" and getattr(device.limits, "has_float64", False)
    return is_like_cuda or device.language == "llvm"
