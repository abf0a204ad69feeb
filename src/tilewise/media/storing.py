"""Bringing results to a type that their file holds, and knowing what that costs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media.picture import full_scale


@tw.fuse
def _with_range(img: Any, like: tw.Const) -> Any:
    if img.dtype == np.bool_:
        img = img * full_scale(like)
    return tw.cast(img, like), tw.reduce(img, "min"), tw.reduce(img, "max")


class Store:
    """For the pages or frames of one file, which `holds` some types."""

    def __init__(self, holds: Callable[[np.dtype[Any]], bool]) -> None:
        self._holds = holds
        self._low, self._high = math.inf, -math.inf
        self._dtype: np.dtype[Any] | None = None

    def fitted(self, result: Any, like: np.dtype[Any]) -> Any:
        """As it is if the file holds that; or else in `like`, the input's type, if it can be."""
        can_stay = self._holds(result.dtype) or not self._holds(like)
        return result if can_stay else self.converted(result, like)

    def converted(self, result: Any, dtype: np.dtype[Any]) -> Any:
        """Rounded and saturated, with true as white."""
        if result.dtype == dtype or 0 in result.shape or not result.shape:
            return result
        stored, *ends = _with_range(result, dtype, layout="...HWC" if result.ndim > 2 else None)
        if dtype.kind in "iu":
            low, high = (float(np.asarray(each)) for each in ends)
            self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)
            self._dtype = dtype
        return stored

    def loss(self) -> str | None:
        """What the conversions so far do beyond rounding to the nearest level."""
        if self._dtype is None:
            return None
        if math.isnan(self._low):
            return f"{self._dtype} stores the result's NaNs as 0"
        least, most = np.iinfo(self._dtype).min, np.iinfo(self._dtype).max
        values = f"values from {self._low:.6g} to {self._high:.6g}"
        if self._low < least - 0.5 or self._high >= most + 0.5:
            return f"{values} are clipped to {self._dtype}'s {least} to {most}"
        if 0 < self._high <= 1:
            return f"{values} come out black, since {self._dtype}'s white is {most}"
        return None
