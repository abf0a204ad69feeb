"""Scaling whole pictures: the new size, holes, and the metadata that is counted in pixels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.files import FileError
from tilewise.media.effects import nodata
from tilewise.media.picture import MAX_PIXELS, USUAL_DPI, Picture, Pixels, cast


@dataclass(frozen=True)
class Resizing:
    """Resizes rows and columns: by `scale`, or to `width` and `height`, of which one may follow."""

    width: int | None = None
    height: int | None = None
    scale: float | None = None
    method: str | None = None
    """None is the one that suits the picture."""
    antialias: bool = True
    multiple: int = 1
    """A side that is not given is rounded to a multiple of this."""
    max_pixels: int = MAX_PIXELS

    def _shape(self, pixels: Any, layout: str | None) -> tuple[int | None, ...]:
        sides = [pixels.shape[axis] for axis in nodata.spatial_axes(layout, pixels.ndim)]
        if len(sides) < 2 and (self.height or not sides):
            raise FileError(f"an array of shape {pixels.shape} has no rows to resize")
        if not all(sides):
            raise FileError(f"an array of shape {pixels.shape} has no pixels to resize")
        pairs = [*zip((self.width, self.height), sides[::-1], strict=False)]
        scale = self.scale or next(given / side for given, side in pairs if given)
        if math.prod(given or side * scale for given, side in pairs) > self.max_pixels:
            raise tw.LimitError(
                f"the result would have more than {self.max_pixels:,} pixels; "
                "--max-pixels raises that limit"
            )
        sizes = [
            given or max(int(side * scale / self.multiple + 0.5), 1) * self.multiple
            for given, side in pairs
        ]
        return (*[None] * (len(sides) - 2), *sizes[::-1])

    def __call__(self, pixels: Any, **keywords: Any) -> Any:
        shape = self._shape(pixels, keywords.get("layout"))
        return tw.resize(pixels, shape, self.method or "cubic", self.antialias, **keywords)

    def around_holes(self, pixels: Pixels, holes: Pixels, **keywords: Any) -> tuple[Pixels, Pixels]:
        """Averages the valid values. A pixel with less than half its weight on them is a hole."""
        if self.method == "nearest":
            return np.asarray(self(pixels, **keywords)), np.asarray(self(holes, **keywords))
        values = nodata.floats(pixels)
        base = np.nan_to_num(min(max(0, values.min()), values.max()))  # flat ground stays flat
        weights = np.asarray(self((~holes).astype(values.dtype), **keywords))
        sums = np.asarray(self(np.where(holes, 0, values - base), **keywords))
        new_holes = weights < 0.5
        means = np.divide(sums, weights, out=np.zeros_like(sums), where=~new_holes) + base
        return cast(means, pixels.dtype), new_holes


def with_scaled_metadata(page: Picture, before: tuple[int, ...]) -> Picture:
    """Corrects the metadata of a page that had the shape `before`, and shows the same scene."""
    if page.layout or len(before) < 2 or before[:2] == page.pixels.shape[:2]:
        return page
    down, across = (page.pixels.shape[axis] / before[axis] for axis in (0, 1))
    page = page.replace(scale=(across, down))
    if page.dpi and np.rint(page.dpi[0]) not in USUAL_DPI:
        page = page.replace(dpi=(page.dpi[0] * across, page.dpi[1] * down))
    if not page.exif and not page.xmp:
        return page
    from tilewise.media.formats import scaled_metadata  # which imports Pillow

    return page.replace(
        exif=page.exif and scaled_metadata.exif(page.exif, across, down),
        xmp=page.xmp and scaled_metadata.xmp(page.xmp, across, down),
    )
