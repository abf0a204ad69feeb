"""One page or frame of an image file: its pixels, and the metadata carried with them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.files import FileError
from tilewise.media.chunked import mapped

Pixels = np.ndarray[Any, Any]

MAX_PIXELS = 2_000_000_000
"""By default, a file with more pixels than this on all its pages is refused."""
QUALITY = 95
LINEAR = "the mark that its values are linear light"
ORIENTATION = 274
"""The tag's number, in EXIF and in TIFF."""
SIDEWAYS = (5, 6, 7, 8)
USUAL_DPI = (0, 1, 72, 96)
"""Programs write these when they know of no resolution."""

_COLOUR_SPACES = {b"GRAY": 1, b"RGB ": 3}
_SRGB = {(1, 13), (2, 2), (1, 2), (2, 13)}
"""Primaries and transfer functions that say no more than a file without them. 2 is unspecified."""


@dataclass(frozen=True)
class Picture:
    pixels: Any
    """An array, which may be `Chunked` while its file is open."""
    has_alpha: bool = False
    """Whether the last channel is opacity. Colours are not multiplied by it."""
    layout: str | None = None
    """The axes, if the file names them."""
    has_bands: bool = False
    """Whether the channels are separate measurements, and not one colour."""
    white: int | None = None
    """The greatest value, where that is less than the type's, as in 12-bit TIFF."""
    bits: int | None = None
    """How many bits of each uint16 the file stores."""
    palette: Pixels | None = None
    """A row of uint8 RGB or RGBA for each value, if the pixels are indices."""
    is_measured: bool = False
    """Whether those indices are data, which the palette only displays."""
    nodata: float | None = None
    valid: Any = None
    """GDAL's mask: HW, and false where a pixel has no value."""
    profile: bytes | None = None
    cicp: tuple[int, int] | None = None
    """H.273's numbers for the primaries and the transfer function."""
    exif: bytes | None = None
    xmp: bytes | None = None
    iptc: bytes | None = None
    dpi: tuple[float, float] | None = None
    scale: tuple[float, float] | None = None
    """The factors, across and down, by which the whole picture was scaled since it was read."""
    milliseconds: float | None = None
    """How long a frame of an animation shows."""
    plays: int = 0
    """How often an animation plays; 0 is for ever."""
    companions: tuple[str, ...] = ()
    """The other files of a set that this file describes."""
    format: str | None = None
    native: Mapping[str, Any] = field(default_factory=dict)
    """Metadata that only the writer of the same format understands."""
    native_parts: tuple[str, ...] = ()
    """Names for the parts of `native` that another format loses."""
    lost: tuple[str, ...] = ()
    """Names for what the file held, and no output will."""

    @property
    def channels(self) -> int:
        return 1 if self.pixels.ndim < 3 else int(self.pixels.shape[-1])

    @property
    def is_srgb(self) -> bool:
        return self.cicp is None or self.cicp in _SRGB

    def replace(self, **changes: Any) -> "Picture":
        return dataclasses.replace(self, **changes)

    def losing(self, *lost: str, **changes: Any) -> "Picture":
        return self.replace(lost=self.lost + lost, **changes)

    def loaded(self) -> "Picture":
        valid = None if self.valid is None else np.asarray(self.valid)
        return self.replace(pixels=np.asarray(self.pixels), valid=valid)

    def with_pixels(self, pixels: Any, has_alpha: bool) -> "Picture":
        result = self.replace(pixels=pixels, has_alpha=has_alpha)
        colours = result.channels - has_alpha if self.palette is None else 3
        if self.profile and _COLOUR_SPACES.get(self.profile[16:20]) != colours:
            return result.losing("the colour profile, which describes other channels", profile=None)
        return result

    def in_colour(self) -> "Picture":
        """Replaces each palette index by its colour."""
        if (palette := self.palette) is None:
            return self
        pixels, valid = mapped(lambda each: palette.take(each, 0, mode="clip"), self.pixels), None
        if self.nodata is not None:
            valid = mapped(lambda each: each != self.nodata, self.pixels)
        return self.losing(
            "the palette and its indices (--indices filters those instead)",
            pixels=pixels,
            has_alpha=palette.shape[1] == 4,
            palette=None,
            nodata=None,
            valid=valid if self.valid is None else self.valid,
        )

    def with_white(self, white: int | None) -> "Picture":
        """Rescales the pixels so that `white` is the greatest value; None is the type's."""
        dtype = self.pixels.dtype
        before, after = (each or full_scale(dtype) for each in (self.white, white))
        if before == after:
            return self
        levels = np.rint(np.arange(before + 1) * (after / before)).astype(dtype)
        pixels = mapped(lambda each: levels.take(each, mode="clip"), self.pixels)
        nodata = self.nodata and float(levels.take(int(self.nodata), mode="clip"))
        return self.replace(pixels=pixels, white=white, nodata=nodata)

    def with_bits(self, bits: int) -> "Picture":
        """Records the depth of samples that a decoder left in the low bits of their type."""
        if self.pixels.dtype.kind != "u" or bits in (8, 16) or bits > 16:
            return self
        result = self.replace(white=2**bits - 1, bits=bits if bits > 8 else None)
        return result.with_white(None) if bits < 8 or self.has_alpha else result

    def upright(self, orientation: object) -> "Picture":
        """Applies an EXIF orientation. Writers store no orientation, so no viewer repeats it."""
        if orientation not in range(2, 9):
            return self
        dpi = self.dpi and (self.dpi[1], self.dpi[0]) if orientation in SIDEWAYS else self.dpi
        page = self.loaded()
        valid = None if page.valid is None else oriented(page.valid, orientation)
        return page.replace(pixels=oriented(page.pixels, orientation), valid=valid, dpi=dpi)


def oriented(pixels: Pixels, orientation: object) -> Pixels:
    """Rotates and mirrors `pixels` as an EXIF orientation says. The result is in C order."""
    if orientation in SIDEWAYS:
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


def stacked(pages: Sequence[Picture]) -> Pixels:
    """The pixels of a single page, or of several pages along a new first axis."""
    if len({(page.pixels.shape, page.pixels.dtype) for page in pages}) > 1:
        raise FileError("its pages differ in size or type, so they do not make one array")
    return np.stack([page.pixels for page in pages]) if pages[1:] else np.asarray(pages[0].pixels)


@tw.fuse
def _same(img: Any) -> Any:
    return img


def cast(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    """Converts with rounding and saturation, as a kernel's store does."""
    return np.asarray(_same(values.reshape(-1), dtype=dtype)).reshape(values.shape)


def implies_alpha(pixels: Any) -> bool:
    """Whether an HW or HWC image has two or four channels, the last of which is usually alpha."""
    return pixels.shape[2:] in ((2,), (4,))


def full_scale(dtype: np.dtype[Any]) -> int:
    """The value of white, and of opaque."""
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def check_size(pixels: int, max_pixels: int) -> None:
    if pixels > max_pixels:
        raise tw.LimitError(
            f"it has {pixels:,} pixels, and the limit is {max_pixels:,}; "
            "--max-pixels (max_pixels= in Python) raises that"
        )


def check_array(shape: tuple[int, ...], dtype: np.dtype[Any], max_pixels: int) -> None:
    """Raises unless an array of any rank can be taken for an image."""
    if dtype.kind not in "biuf" or not shape:
        raise FileError(f"it holds {dtype} of shape {shape}, not an image of real numbers")
    check_size(math.prod(shape[:-1] if len(shape) > 2 and shape[-1] <= 4 else shape), max_pixels)


def cmyk_to_rgb(picture: Picture) -> Picture:
    """Converts inks to sRGB through the picture's profile, or without one as ideal inks."""
    profile = None
    if picture.profile and picture.profile[16:20] == b"CMYK":
        import imagecodecs

        profile = imagecodecs.cms_profile("srgb")

    def convert(pixels: Pixels) -> Pixels:
        inks = np.ascontiguousarray(pixels[..., :4])
        if picture.profile and profile:
            colours = imagecodecs.cms_transform(
                inks, picture.profile, profile, colorspace="cmyk", outcolorspace="rgb"
            )
        else:
            white = full_scale(inks.dtype)
            light = white - inks.astype(np.float32)
            colours = light[..., :3] * (light[..., 3:] / white)
            colours = (colours if inks.dtype.kind == "f" else np.rint(colours)).astype(inks.dtype)
        return np.concatenate([colours, pixels[..., 4:]], axis=-1)

    pixels = mapped(convert, picture.pixels)
    return picture.losing("the CMYK inks, which became RGB", pixels=pixels, profile=profile)
