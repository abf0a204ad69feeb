"""One page or frame of an image file: its pixels, and what is carried along with them."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tilewise as tw

Pixels = np.ndarray[Any, Any]

MAX_PIXELS = 2_000_000_000
"""By default, a file with more pixels than this on all its pages is refused."""
QUALITY = 95
ORIENTATION = 274
"""The tag's number, in EXIF and in TIFF."""

_XMP_ORIENTATION = rb'\stiff:Orientation="\d"|<tiff:Orientation>\d</tiff:Orientation>'
_SIDEWAYS = (5, 6, 7, 8)
_COLOUR_SPACES = {b"GRAY": 1, b"RGB ": 3}


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    has_alpha: bool = False
    """Whether the last channel is opacity. Colours are not multiplied by it."""
    profile: bytes | None = None
    exif: Any = None
    xmp: bytes | None = None
    dpi: tuple[float, float] | None = None
    milliseconds: float | None = None
    """How long a frame of an animation shows."""
    native: Mapping[str, Any] = field(default_factory=dict)
    """What only the writer of the same format understands."""

    @property
    def channels(self) -> int:
        return 1 if self.pixels.ndim < 3 else int(self.pixels.shape[-1])

    def with_pixels(self, pixels: Pixels, has_alpha: bool) -> "Picture":
        made = dataclasses.replace(self, pixels=pixels, has_alpha=has_alpha)
        if self.profile and _COLOUR_SPACES.get(self.profile[16:20]) != made.channels - has_alpha:
            return dataclasses.replace(made, profile=None)  # it describes other channels
        return made

    def turned_upright(self, orientation: object) -> "Picture":
        """Applies an EXIF orientation. None is ever written, so no viewer applies it again."""
        dpi = self.dpi and (self.dpi[1], self.dpi[0]) if orientation in _SIDEWAYS else self.dpi
        xmp = self.xmp and re.sub(_XMP_ORIENTATION, b"", self.xmp)
        return dataclasses.replace(self, pixels=turned(self.pixels, orientation), dpi=dpi, xmp=xmp)


def turned(pixels: Pixels, orientation: object) -> Pixels:
    """`pixels` as an EXIF orientation says to show them, in C order."""
    if orientation in _SIDEWAYS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if pixels.ndim != 3 or pixels.strides[-1] != pixels.itemsize or pixels.flags.c_contiguous:
        return np.ascontiguousarray(pixels)
    # Moving whole pixels is several times quicker than moving their channels.
    whole = pixels.view(f"V{pixels.shape[-1] * pixels.itemsize}")
    return np.ascontiguousarray(whole).view(pixels.dtype)


def full_scale(dtype: np.dtype[Any]) -> int:
    """The value of white, and of opaque."""
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def check_size(pixels: int, max_pixels: int) -> None:
    if pixels > max_pixels:
        raise tw.LimitError(
            f"it has {pixels:,} pixels, and the limit is {max_pixels:,}; "
            "--max-pixels (max_pixels= in Python) raises that"
        )
