"""A correlation by NumPy's FFT. A task takes one tile through every step, while it is in cache."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import F64, DType
from tilewise.ir.graph import AXES, CHANNEL, COLUMN, Image, Mode, Uniform
from tilewise.ir.operations import Correlation, Extents
from tilewise.ir.shapes import changed
from tilewise.ops.correlation.common import (
    DYNAMIC_RANGE,
    FINEST_GRAIN,
    LEAST_GAIN,
    error_of,
    rounding,
    safe_range,
)
from tilewise.ops.correlation.schedule import Tiling
from tilewise.plan.planner import Planner
from tilewise.plan.steps import KernelLaunch, LaunchSource, LibraryCall, load_all
from tilewise.runtime.array import viewer
from tilewise.runtime.cpu.pool import THREAD_POOL, run_in_python
from tilewise.runtime.cpu.threads import thread_count
from tilewise.runtime.device import Device, HostArray, Launch, Stream

_PADDING: dict[Mode, Any] = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}
"""NumPy's names for the modes, where they differ."""


def plan(
    planner: Planner,
    operation: Correlation,
    source: Image,
    taps: Image,
    tiling: Tiling,
    checks: Sequence[KernelLaunch],
) -> None:
    """The estimates go straight to the result. Only if one is in doubt do the `checks` run."""

    def view(array: Image) -> Callable[[int], HostArray]:
        """Views an array with its spatial axes last."""
        placement = planner.placement(array)
        axes = [*zip(placement.shape, placement.strides, strict=True)]
        return viewer(axes[:COLUMN:-1] + axes[:CHANNEL], array.dtype)

    arrays = source, taps, *operation.results, operation.estimate, operation.threshold
    views, shape, cval = [*map(view, arrays)], planner.shapes(source), operation.border.cval
    sources: list[LaunchSource] = [*arrays, *(each for step in checks for each in step.sources)]
    sources += [cval] if isinstance(cval, Uniform) else []
    threads = min(thread_count(), tiling.total)

    def prepare(device: Device) -> Launch:
        @functools.cache
        def bound_checks() -> list[tuple[Launch, int]]:
            """Compiled when first needed, which for most images is never."""
            programs = load_all(checks, device)
            return [(programs[step].bind(step.dispatch), len(step.sources)) for step in checks]

        THREAD_POOL.load()
        spans = [[*_spans(operation, axis, shape[axis], tiling.steps[axis])] for axis in AXES]
        tasks = [*itertools.product(np.ndindex(shape[:COLUMN:-1]), itertools.product(*spans))]
        weights_from = functools.lru_cache(1)(functools.partial(_Weights, operation, tiling.tile))

        def launch(stream: Stream, values: Sequence[Any]) -> None:
            pixels, taps, result, estimate, threshold = map(operator.call, views, values)
            fill = values[-1] if isinstance(cval, Uniform) else cval
            weights, verdicts = weights_from(taps.tobytes()), list[tuple[Any, _Verdict]]()

            def run(task: tuple[tuple[int, ...], Sequence[_Span]]) -> None:
                item, along = task
                part: Any = *item, *(each.results for each in along)
                with np.errstate(all="ignore"):
                    tile = _load(pixels[item], along, fill, tiling.tile, result.dtype)
                    verdicts.append((part, weights.estimate(tile, result[part])))

            def hand_over(task: tuple[Any, _Verdict]) -> None:
                part, verdict = task
                estimate[part], threshold[part] = result[part], verdict.threshold

            run_in_python(run, tasks, threads)
            if not all(each.is_reached for _, each in verdicts):
                run_in_python(hand_over, verdicts, threads)
                rest = iter(values[len(arrays) :])
                for check, count in bound_checks():
                    check(stream, [*itertools.islice(rest, count)])

        return launch

    facts = {
        "correlation": "by NumPy's FFT, and then a check of any windows in doubt",
        "tiles": tiling.in_words(planner.graph.rank),
    }
    call = "FFT", planner.graph.name, prepare, sources, planner.limits, facts
    planner.add_launch(LibraryCall.to(*call, tiling.total, threads))


class _Span(NamedTuple):
    """A tile along one axis."""

    runs: list[tuple[slice, slice | None]]
    """Each part of the tile, and the pixels that fill it; None for a constant border."""
    results: slice


def _spans(operation: Correlation, axis: int, extent: int, step: int) -> Iterator[_Span]:
    mode, before = operation.border.along(axis), operation.anchor[axis]
    halo = operation.problem.window[axis] - 1
    near = np.arange(min(halo + 1, extent))
    ends = np.union1d(near, extent - 1 - near)  # the pixels that a border can repeat
    padded = np.pad(ends + 1, halo, _PADDING.get(mode, mode)) - 1
    for start in range(0, extent, step):
        stop = min(start + step, extent)
        origins = np.arange(start - before, stop - before + halo)
        outside = (origins < 0) | (origins >= extent)
        past = origins[outside]
        origins[outside] = padded[np.where(past < 0, past + halo, past - extent - halo)]
        yield _Span([*_runs(origins)], slice(start, stop))


def _runs(origins: HostArray) -> Iterator[tuple[slice, slice | None]]:
    """Cuts positions into runs that rise, fall or stay. A position of -1 is no pixel."""
    start = 0
    while len(rest := origins[start:]):
        first = int(rest[0])
        step = int(rest[1]) - first if first >= 0 and len(rest) > 1 else 0
        step = step if abs(step) == 1 else 0
        fits = (rest == first + step * np.arange(len(rest))) & ((rest < 0) == (first < 0))
        length = len(rest) if fits.all() else int(fits.argmin())
        stop = first + step * length if step else first + 1
        pixels = slice(first, None if stop < 0 else stop, step or 1)
        yield slice(start, start + length), None if first < 0 else pixels
        start += length


def _grain(weights: HostArray) -> float:
    """The largest power of two that divides every weight."""
    fractions, exponents = np.frexp(weights[weights != 0].astype(np.float64))
    digits = np.ldexp(fractions, 53).astype(np.int64)
    return float(np.ldexp(digits & -digits, exponents - 53).min(initial=np.inf))


def _load(
    pixels: HostArray, spans: Sequence[_Span], cval: float, shape: Extents, dtype: Any
) -> HostArray:
    tile = np.empty(shape, dtype)
    for axis, span in enumerate(spans):
        tile.swapaxes(0, axis)[span.runs[-1][0].stop :] = 0
    for runs in itertools.product(*(each.runs for each in spans)):
        part, origins = zip(*runs, strict=True)
        tile[part] = cval if None in origins else pixels[origins]
    return tile


class _Verdict(NamedTuple):
    threshold: float
    is_reached: bool
    """Whether every estimate of the tile reaches the threshold by itself."""


_CERTAIN, _UNKNOWN = _Verdict(0, True), _Verdict(math.nan, False)


class _Weights:
    """A window's weights, with what all tiles need to know of them."""

    def __init__(self, operation: Correlation, tile: Extents, contents: bytes) -> None:
        self._problem, self._tile, dtype = operation.problem, tile, operation.problem.dtype
        self._weights = weights = np.frombuffer(contents, dtype.numpy).reshape(self._problem.window)
        with np.errstate(all="ignore"):
            self._norm, self._grain = float(np.abs(weights).sum(dtype=np.float64)), _grain(weights)
        self._least_gain = max(self._norm * LEAST_GAIN, float(np.abs(weights).max()))
        self._is_coarse = self._grain >= min(1, self._norm * rounding(dtype))
        self._axes = [axis for axis in AXES if self._problem.window[axis] > 1]
        self._spectra: dict[DType, HostArray] = {}

    def estimate(self, tile: HostArray, estimates: HostArray) -> _Verdict:
        """Fills `estimates` from a tile, which is overwritten. `gpu.lower_verdicts` is its twin."""
        dtype, is_whole = self._problem.dtype, self._problem.is_whole
        peak, (least, most) = max(float(tile.max()), -float(tile.min())), safe_range(dtype)
        bound = peak * self._norm
        is_safe = all(each == 0 or least < each < most for each in (peak, self._norm, bound))
        if not (is_safe and bound):
            estimates[...] = 0
            return _CERTAIN if is_safe else _UNKNOWN
        valid = tuple(map(slice, estimates.shape))
        if self._is_coarse and (is_whole or np.array_equal(tile, np.rint(tile))):
            enough = (e for e in (dtype, F64) if FINEST_GRAIN * error_of(bound, e) < self._grain)
            if (exact := next(enough, None)) is None:
                return _UNKNOWN
            sums = self._correlated(tile.astype(exact.numpy, copy=False), exact, estimates.shape)
            # A number this large has the grain as its last bit, so adding it rounds to that.
            large = 1.5 * self._grain * 2.0 ** np.finfo(exact.numpy).nmant
            np.subtract(sums[valid] + large, large, out=estimates)
            return _CERTAIN
        whole_rows = self._correlated(tile, dtype, estimates.shape)
        sums = whole_rows[valid]
        lowest, highest = float(sums.min()), float(sums.max())
        scale = max(highest, -lowest, peak * self._least_gain)
        threshold, noise = scale / DYNAMIC_RANGE, error_of(scale, dtype)
        if is_whole and lowest <= noise:  # so that a window of zeros gives 0
            np.copyto(whole_rows, 0, where=(whole_rows <= noise) & (whole_rows >= -noise))
        estimates[...] = sums
        if is_whole and threshold <= self._norm:
            return _CERTAIN
        return _Verdict(threshold, max(lowest, -highest) >= threshold)

    def _forward(self, values: HostArray) -> HostArray:
        """The unitary transform. Each axis is padded with zeros only when its turn comes."""
        for axis in reversed(self._axes):
            if values.shape[axis] < self._tile[axis]:
                short, size = values, changed(values.shape, {axis: self._tile[axis]})
                values = np.zeros(size, short.dtype)
                values[tuple(map(slice, short.shape))] = short
            if axis == self._axes[-1]:
                values = np.fft.rfft(values, axis=axis, norm="ortho")
            else:
                np.fft.fft(values, axis=axis, norm="ortho", out=values)
        return values

    def _correlated(self, tile: HostArray, dtype: DType, wanted: Extents) -> HostArray:
        """The start of the circular correlation, in the tile's memory, with at least `wanted`."""
        if dtype not in self._spectra:
            gain = math.sqrt(math.prod(self._tile[axis] for axis in self._axes))
            self._spectra[dtype] = self._forward(self._weights.astype(dtype.numpy) * gain).conj()
        spectrum, (*others, real) = self._forward(tile), self._axes
        spectrum *= self._spectra[dtype]
        for axis in others:
            np.fft.ifft(spectrum, axis=axis, norm="ortho", out=spectrum)
            spectrum = spectrum[tuple(map(slice, wanted[: axis + 1]))]
        shape = changed(spectrum.shape, {real: self._tile[real]})
        sums = tile.reshape(-1)[: math.prod(shape)].reshape(shape)
        return np.fft.irfft(spectrum, axis=real, norm="ortho", out=sums)
