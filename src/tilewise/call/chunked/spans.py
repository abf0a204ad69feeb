"""The pixels of one axis that a chunk holds."""

from typing import Any, NamedTuple

import numpy as np

from tilewise.ir.graph import Mode


class Span(NamedTuple):
    """Some of an axis's pixels, in order: one run, or two with a wide gap, as under `wrap`."""

    first: range
    second: range = range(0)

    @classmethod
    def covering(cls, low: Any, high: Any, extent: int, mode: Mode) -> "Span":
        """The pixels that the intervals from `low` to `high` stand for, under a border."""
        low, high = _inside(np.asarray(low, float), np.asarray(high, float), extent, mode)
        if not len(low):
            return cls(range(0))
        order = np.argsort(low, kind="stable")
        starts, stops = low[order].astype(int), np.maximum.accumulate(high[order]).astype(int) + 1
        gaps, whole = starts[1:] - stops[:-1], range(starts[0], stops[-1])
        if 3 * gaps.max(initial=0) <= len(whole):
            return cls(whole)
        widest = gaps.argmax()
        return cls(range(whole.start, stops[widest]), range(starts[widest + 1], whole.stop))

    @property
    def runs(self) -> list[range]:
        return [*filter(None, self)]

    @property
    def length(self) -> int:
        return len(self.first) + len(self.second)

    @property
    def gap(self) -> int:
        return self.second.start - self.first.stop if self.second else 0

    def place_of(self, run: range) -> slice:
        """Where a run of the whole axis lies among the span's pixels."""
        shift = self.first.start + (self.gap if run.start >= self.first.stop else 0)
        return slice(run.start - shift, run.stop - shift)


def _inside(low: Any, high: Any, extent: int, mode: Mode) -> tuple[Any, Any]:
    last = extent - 1
    if mode == "nearest":
        return np.clip(low, 0, last), np.clip(high, 0, last)
    if mode != "constant" and len(low) and (low.min() < 0 or high.max() > last):
        period = {"wrap": extent, "reflect": 2 * extent, "mirror": 2 * last}[mode]
        if not np.all(high - low < period):
            return np.zeros(1), np.full(1, last)
        low, high = low % period, low % period + high - low
        low, high = np.append(low, low - period), np.append(high, high - period)
        if mode != "wrap":
            turn = period - (mode == "reflect")
            low, high = np.append(low, turn - high), np.append(high, turn - low)
    kept = (low <= last) & (high >= 0)
    return np.maximum(low[kept], 0), np.minimum(high[kept], last)
