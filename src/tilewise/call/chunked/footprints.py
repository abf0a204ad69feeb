"""Bounds inference: the region of each frame that one chunk of a result needs."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.call.chunked.frames import Conditions, Frame, Frames, Gather, Index
from tilewise.call.chunked.intervals import Ends, Intervals
from tilewise.call.chunked.spans import Span
from tilewise.ir.graph import BATCH, Mode

_BOXES_ON_A_LINE = 1 << 12
_BOXES_ON_A_SIDE = 16
"""Into how many parts an axis is divided, for a position that depends on it alone, or on several.

Smaller boxes give tighter intervals. With one for each pixel, they are exact.
"""
_BOXES_IN_A_BATCH = 64
_NEAR = 1 << 29
"""An origin can be subtracted from a position up to this far away without a change of type."""


Region = Mapping[int, Span]
"""A span for each axis of a frame that can be cut."""
FrameAxes = frozenset[tuple[Frame, int]]


class Form(NamedTuple):
    """What a chunk's graph must allow for. Chunks of one form share their kernels."""

    cut: FrameAxes
    """The axes that have an origin."""
    mapped: FrameAxes
    """Those with a gap, or on which the region's own border does not stand for the image's."""
    unaligned: FrameAxes
    """The batch axes on which a frame holds other samples than one that reads it."""


class Footprint(NamedTuple):
    regions: dict[Frame, Region]
    """A frame of which the chunk needs nothing is left out."""
    form: Form


class _Need(NamedTuple):
    span: Span
    mode: Mode
    low: float
    high: float
    """The least and the greatest position, before the border maps them."""

    def is_met_by_border_of(self, span: Span, extent: int) -> bool:
        if self.mode in ("nearest", "constant") or not self.span.length:
            return True
        if span.length == extent:
            return max(-self.low, self.high) < _NEAR
        reflects = self.mode != "wrap" and -extent < self.low and self.high < 2 * extent - 1
        return (self.low >= 0 or (reflects and span.first.start == 0)) and (
            self.high < extent or (reflects and span.first.stop == extent)
        )


_Spans = tuple[tuple[int, Span], ...]


class Footprints:
    """Finds footprints. What depends on one axis is evaluated once for each chunk along it."""

    def __init__(self, frames: Frames) -> None:
        self._frames, self._knowns = frames, frames.knowns
        self._intervals = functools.lru_cache(8)(self._new_intervals)  # each can be megabytes
        self._need = functools.lru_cache(1 << 14)(self._new_need)
        self._may_hold = functools.lru_cache(1 << 14)(self._new_may_hold)
        self._joined = functools.lru_cache(1 << 14)(self._new_joined)

    def of(self, chunk: Mapping[int, range]) -> Footprint:
        result = self._frames.result
        needs = {result: {a: {_Need(Span(chunk[a]), "nearest", 0, 0)} for a in result.axes}}
        regions: dict[Frame, Region] = {}
        cut, mapped = set(), set()
        for frame in (each for each in self._frames if each in needs):
            region = regions[frame] = {
                axis: self._joined(frame, axis, frozenset(each.span for each in needs[frame][axis]))
                for axis in frame.axes
            }
            for axis, span in region.items():
                extent = frame.shape[axis]
                if span.length < extent:
                    cut.add((frame, axis))
                is_met = (each.is_met_by_border_of(span, extent) for each in needs[frame][axis])
                if span.second or not all(is_met):
                    mapped.add((frame, axis))
            for gather in frame.gathers:
                if (found := self._needs_of(gather, region)) is not None:
                    of_source = needs.setdefault(gather.source, {})
                    for axis, need in found.items():
                        of_source.setdefault(axis, set()).add(need)
        unaligned = frozenset(
            (source, axis)
            for frame, region in regions.items()
            for source in {each.source for each in frame.gathers}
            for axis, span in regions.get(source, {}).items()
            if axis >= BATCH and span.length > 1 and span != region.get(axis)
        )
        return Footprint(regions, Form(frozenset(cut), frozenset(mapped), unaligned))

    def _needs_of(self, gather: Gather, region: Region) -> dict[int, _Need] | None:
        """What a gather needs on each axis of its source, or None if it needs no pixel."""

        def within(axes: frozenset[int]) -> tuple[Conditions, _Spans]:
            """The conditions on these axes alone, and the positions that the axes take."""
            on_them = (c for c in gather.conditions if (self._knowns.axes_of(c[0]) or axes) <= axes)
            moving = region.keys() - gather.broadcast
            spans = ((a, region[a] if a in moving else Span(range(1))) for a in sorted(axes))
            return frozenset(on_them), tuple(spans)

        for some in {self._knowns.axes_of(each) or frozenset() for each, _ in gather.conditions}:
            if not self._may_hold(*within(some)):
                return None
        needs = {}
        for index in gather.indices:
            extent, axes = gather.source.shape[index.axis], self._knowns.axes_of(index.position)
            if axes is None:
                needs[index.axis] = _Need(Span(range(extent)), index.mode, -np.inf, np.inf)
            else:
                needs[index.axis] = self._need(index, extent, *within(axes))
        is_needed = all(each.span.length for each in needs.values())
        return needs if is_needed or self._frames.needs_real_pixels else None

    def _new_joined(self, frame: Frame, axis: int, spans: Iterable[Span]) -> Span:
        """One span with all of `spans`, and the pixels within the frame's reach of them."""
        runs = [run for span in spans for run in span.runs] or [range(1)]
        distance, wraps, _ = frame.reaches.get(axis, (0, False, 1))
        low, high = zip(*((run[0] - distance, run[-1] + distance) for run in runs), strict=True)
        return Span.covering(low, high, frame.shape[axis], "wrap" if wraps else "nearest")

    def _new_intervals(self, spans: _Spans) -> Intervals:
        boxes = {}
        for at, (axis, span) in enumerate(spans):
            side = _BOXES_IN_A_BATCH if axis >= BATCH else _BOXES_ON_A_SIDE
            low, high = _divided(span.runs, side if spans[1:] else _BOXES_ON_A_LINE)
            shape = (-1, *[1] * at)
            boxes[axis] = low.reshape(shape), high.reshape(shape)
        return Intervals(self._knowns, boxes)

    def _new_may_hold(self, conditions: Conditions, spans: _Spans) -> bool:
        return bool(np.any(where_they_may_hold(conditions, self._intervals(spans))))

    def _new_need(self, index: Index, extent: int, conditions: Conditions, spans: _Spans) -> _Need:
        intervals = self._intervals(spans)
        used = where_they_may_hold(conditions, intervals)
        low, high, used = np.broadcast_arrays(*intervals(index.position), used)
        low, high = low[used] - index.slack, high[used] + index.slack
        span = Span.covering(low, high, extent, index.mode)
        return _Need(span, index.mode, low.min(initial=np.inf), high.max(initial=-np.inf))


def where_they_may_hold(conditions: Conditions, intervals: Intervals) -> Any:
    found = np.True_
    for condition, outcome in conditions:
        surely, maybe = intervals(condition)
        found = found & (maybe > 0 if outcome else surely == 0)
    return found


def _divided(runs: Sequence[range], most: int) -> Ends:
    edges = [np.linspace(run.start, run.stop, min(len(run), most) + 1).round() for run in runs]
    return np.concatenate([e[:-1] for e in edges]), np.concatenate([e[1:] - 1 for e in edges])
