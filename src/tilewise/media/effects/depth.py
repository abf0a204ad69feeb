"""Converting pixels to a type that their file holds, and refusing what would spoil them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tilewise as tw
from tilewise.files import FileError
from tilewise.media.picture import full_scale

_U8, _U16, _F32 = (np.dtype(name) for name in ("uint8", "uint16", "float32"))
DEPTHS = {8: _U8, 10: _U16, 12: _U16, 16: _U16, 32: _F32}
_DARK = 1 / 64
"""Less than this share of white looks black."""
_DIMMER = 16
"""A dark result is a mistake only if its input was this many times brighter."""


class Levels(NamedTuple):
    """A type, and the value that is white in it. Signed and wide integers are only numbers."""

    dtype: np.dtype[Any]
    white: int | None

    @classmethod
    def of(cls, dtype: np.dtype[Any], white: int | None = None) -> "Levels":
        has_white = dtype.kind in "bf" or dtype in (_U8, _U16)
        return cls(dtype, white or full_scale(dtype) if has_white else None)


@tw.fuse
def _with_range(img: Any, like: tw.Const, low: tw.Const, scale: tw.Const, top: tw.Const) -> Any:
    img = img * 1 if img.dtype == np.bool_ else img
    scaled = img if (low, scale) == (0, 1) else (img * 1.0 - low) * scale
    scaled = scaled if top is None else tw.minimum(scaled, top)
    return tw.cast(scaled, like), tw.reduce(img, "min"), tw.reduce(img, "max")


@dataclass
class _Tally:
    """The range of the values that went through one conversion, in their units before it."""

    stored: Levels
    scale: float
    hint: str
    least: float = -math.inf
    most: float = math.inf
    """Clipping a value outside `least` and `most` is an error."""
    may_be_black: bool = False
    low: float = math.inf
    high: float = -math.inf
    brightest_input: float = math.inf

    @property
    def is_black(self) -> bool:
        dark = (self.stored.white or 0) * _DARK
        return self.may_be_black and 0 < self.high * self.scale < dark

    def fault(self, is_finished: bool) -> str | None:
        white = (self.stored.white or full_scale(self.stored.dtype)) / self.scale
        values = f"values from {self.low:.6g} to {self.high:.6g}"
        spread = f"--range {self.low:.6g} {self.high:.6g} spreads them from black to white"
        spread = spread if -math.inf < self.low < self.high < math.inf else "give --range"
        if math.isnan(self.low):
            return f"{self.stored.dtype} cannot hold NaN; write .tif, or give --range to store 0"
        if self.low * self.scale < self.least or self.high * self.scale >= self.most:
            return (
                f"{values} do not fit {self.stored.dtype}, whose white stands for {white:.6g}; "
                f"{self.hint}{spread}, and --range 0 {white:.6g} clips them"
            )
        if is_finished and self.is_black and self.high * _DIMMER < self.brightest_input:
            return (
                f"{values} would come out black, since {self.stored.dtype}'s white stands for "
                f"{white:.6g}; {self.hint}{spread}, and --range 0 {white:.6g} leaves them dark"
            )
        return None


class DepthConverter:
    """Converts the pages, blocks or frames of one file to its `dtypes`; None allows all.

    White stays white when the type changes, unless `span` says which values are black and white.
    """

    def __init__(
        self,
        dtypes: Sequence[str] | None,
        depth: int | None = None,
        span: tuple[float, float] | None = None,
    ) -> None:
        self._dtypes, self._span = dtypes, span
        self._asked = DEPTHS[depth] if depth else None
        self._tallies: dict[Any, _Tally] = {}
        self.lost: dict[str, None] = {}

    def _holds(self, dtype: np.dtype[Any]) -> bool:
        return self._dtypes is None or dtype.name in self._dtypes

    def at_depth(self, pixels: Any, levels: Levels, only_deeper: bool) -> tuple[Any, Levels]:
        """Converts a function's input to the depth that was asked for."""
        asked = self._asked
        if asked is None or self._span or levels == Levels.of(asked) or pixels.dtype == np.bool_:
            return pixels, levels
        if only_deeper and asked.itemsize <= levels.dtype.itemsize:
            return pixels, levels
        return self._rescaled(pixels, levels, Levels.of(asked)), Levels.of(asked)

    def fitted(
        self, result: Any, levels: Levels, source: Any = None, declared: np.dtype[Any] | None = None
    ) -> tuple[Any, Levels]:
        """Converts a result, in the units of `levels`, to what the file will hold.

        `source` is the input of a user's function, whose result may not be clipped in silence.
        `declared` is a narrower type that the function asks for, and that `result` is not yet in.
        """
        if 0 in result.shape or not result.shape:
            return result, levels
        is_mask, like = result.dtype == np.bool_, levels.dtype
        if self._span and not is_mask:
            dtype = self._asked or self._first_held(*[like] * (like in (_U8, _U16)), _U8, _F32)
            low, high = self._span
            tally = _Tally(Levels.of(dtype), full_scale(dtype) / (high - low), "")
            return self._converted(result, tally, low), tally.stored
        if declared is not None:
            result, levels = self._as_declared(result, levels, declared), Levels.of(declared)
            source = None
        if self._asked is None and self._stays(result.dtype, levels):
            if result.dtype != levels.dtype or levels == Levels.of(levels.dtype):
                return result, Levels.of(result.dtype)
            return self._rescaled(result, levels, levels, source), levels  # to 12 bits, say
        choices = [each for each in (levels.dtype, like, _U16, _U8, _F32) if each != np.bool_]
        stored = Levels.of(self._asked or self._first_held(*[_U8] * (like == np.bool_), *choices))
        if not self._asked and not is_mask and not np.can_cast(levels.dtype, stored.dtype):
            self.lost[f"{levels.dtype} values, which were rounded to {stored.dtype}"] = None
        if result.dtype == stored.dtype and levels == stored:
            return result, stored
        return self._rescaled(
            result, Levels.of(result.dtype) if is_mask else levels, stored, source
        ), stored

    def _first_held(self, *dtypes: np.dtype[Any]) -> np.dtype[Any]:
        return next(filter(self._holds, dtypes))

    def _stays(self, dtype: np.dtype[Any], levels: Levels) -> bool:
        """Whether a result of this type is stored unconverted. A picture's floats end at 1."""
        if self._dtypes is None:
            return True
        if dtype.kind in "iu" and dtype.itemsize > 2 and levels.white is None:
            return True  # labels, which the writer narrows if they fit
        return self._holds(dtype) and (dtype.kind != "f" or levels.white in (1, None))

    def _as_declared(self, result: Any, levels: Levels, dtype: np.dtype[Any]) -> Any:
        """Casts with a check: an 8-bit function turns deeper pixels white, and floats black."""
        bits, stored = 8 * dtype.itemsize, Levels.of(dtype)
        hint = f"the function gets {levels.dtype} pixels unless --depth {bits} is given; "
        tally = _Tally(stored, 1, hint, most=full_scale(dtype) + 0.5)
        tally.may_be_black = levels.dtype.kind == "f"
        return self._converted(result, tally)

    def _rescaled(self, pixels: Any, levels: Levels, stored: Levels, source: Any = None) -> Any:
        scale = stored.white / levels.white if stored.white and levels.white else 1
        tally = _Tally(stored, scale, "")
        is_narrowed = levels.dtype.itemsize > stored.dtype.itemsize
        if stored.dtype.kind in "iu" and (source is not None or levels.dtype != stored.dtype):
            limits = np.iinfo(stored.dtype)
            tally.least, tally.most = limits.min - 0.5, (stored.white or limits.max) + 0.5
            tally.may_be_black = bool(levels.white) and (is_narrowed or pixels.dtype.kind == "f")
        return self._converted(pixels, tally, source=None if is_narrowed else source)

    def _converted(self, pixels: Any, tally: _Tally, low: float = 0, source: Any = None) -> Any:
        """Scales, rounds and saturates the pixels, and adds their range to the tally."""
        tally = self._tallies.setdefault((tally.stored, tally.scale, pixels.dtype), tally)
        dtype, white = tally.stored
        top = white if white and white < full_scale(dtype) else None
        layout = "...HWC" if pixels.ndim > 2 else None
        stored, *ends = _with_range(pixels, dtype, low, tally.scale, top, layout=layout)
        if dtype.kind in "iu":
            least, most = (float(np.asarray(each)) for each in ends)
            tally.low, tally.high = np.minimum(tally.low, least), np.maximum(tally.high, most)
        if source is not None and tally.high * tally.scale < (white or 0) * _DARK:
            brightest = float(
                np.asarray(tw.reduce(source, "max", layout="...HWC" if source.ndim > 2 else None))
            )
            known = tally.brightest_input if tally.brightest_input < math.inf else brightest
            tally.brightest_input = max(known, brightest)
        return stored

    def check(self, is_finished: bool = True) -> None:
        """Raises if the conversions so far did more than round."""
        for tally in self._tallies.values():
            if self._span and math.isnan(tally.low):
                self.lost["NaNs, which became 0"] = None
            elif fault := tally.fault(is_finished):
                raise FileError(fault)
