"""The image formats and what each can hold. A format's module is imported when it is needed."""

import importlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

import numpy as np

from tilewise.files import FileError
from tilewise.media.picture import USUAL_DPI, Picture

_ZARR_FILES = ("zarr.json", ".zarray", ".zgroup")


class ImageCodec(Protocol):
    """Reads and writes one format. `file` is an open file, or the folder of a Zarr store."""

    def read(self, file: Any, max_pixels: int) -> list[Picture]: ...
    def write(self, file: Any, pages: Sequence[Picture], quality: int | None) -> Iterable[str]:
        """Writes the pages, and names what it left out beyond what its format always does."""


@dataclass(frozen=True)
class Format:
    name: str
    extensions: tuple[str, ...]
    signature: bytes | None
    """A pattern for the file's first bytes."""
    dtypes: tuple[str, ...] | None = None
    """None allows all. Such a format holds data, whose values are never rescaled to suit it."""
    channels: tuple[int, ...] | None = None
    longest_side: int | None = None
    bits: Sequence[int] = ()
    """The depths at which the format can store uint16."""
    carries: str = ""
    """The fields of a `Picture` that the format's writer stores."""
    shared_module: str | None = None
    """The module that has its codec as an attribute, if the format has no module to itself."""

    @property
    def codec(self) -> ImageCodec:
        name = self.name.lower().replace(" ", "_")
        module = importlib.import_module(f"{__name__}.{self.shared_module or name}")
        return cast(ImageCodec, getattr(module, name) if self.shared_module else module)

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return self.dtypes is None or dtype.name in self.dtypes

    @property
    def holds_curved_values(self) -> bool:
        """Whether the format is for display, so that its values follow a curve such as sRGB's."""
        return self.dtypes is not None and "uint8" in self.dtypes

    def can_carry(self, field: str) -> bool:
        return field in self.carries.split()

    def leaves_out(self, page: Picture) -> list[str]:
        """Names what a page has lost so far, and what this format cannot carry."""
        found = {
            "profile": page.profile and "the colour profile",
            "cicp": not page.is_srgb and not page.profile and "the colour space",
            "exif": page.exif and "EXIF",
            "xmp": page.xmp and "XMP",
            "iptc": page.iptc and "IPTC",
            "dpi": page.dpi and np.rint(page.dpi[0]) not in USUAL_DPI and "the resolution",
            "milliseconds": page.milliseconds and "the frames' times",
            "palette": page.palette is not None and "the palette",
            "nodata": page.nodata is not None and "the nodata value",
            "valid": page.valid is not None and "the nodata mask",
        }
        dropped = [name for field, name in found.items() if name and not self.can_carry(field)]
        shown = {each.name for each in FORMATS if each.holds_curved_values}
        if self in (EXR, HDR) and page.format in shown:
            dropped.append("the mark that its values are not linear light")
        return [*page.lost, *dropped, *(page.native_parts if page.format != self.name else ())]


_BYTES, _INTEGERS, _FLOATS = ("uint8",), ("uint8", "uint16"), ("float16", "float32")
_COLOURS, _ANY_BITS = (1, 2, 3, 4), range(9, 17)

# fmt: off
PNG = Format("PNG", (".png",), rb"\x89PNG", _INTEGERS, _COLOURS, bits=(16,),
             carries="profile cicp exif xmp dpi milliseconds palette")
JPEG = Format("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8", _BYTES, (1, 3), 65500,
              carries="profile exif xmp iptc dpi")
TIFF = Format("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", bits=_ANY_BITS,
              carries="profile exif xmp iptc dpi palette nodata valid")
WEBP = Format("WebP", (".webp",), rb"RIFF....WEBP", _BYTES, _COLOURS, 16383,
              carries="profile exif xmp milliseconds", shared_module="pillow")
AVIF = Format("AVIF", (".avif",), rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])", _INTEGERS,
              _COLOURS, 32768, (10, 12), "profile cicp exif xmp milliseconds")
HEIC = Format("HEIC", (".heic", ".heif", ".hif"), rb"....ftyp(he[iv][cxms]|m[is]f1)", _INTEGERS,
              _COLOURS, 32768, (10, 12), "profile cicp exif xmp")
JPEG_XL = Format("JPEG XL", (".jxl",), rb"\xff\x0a|....JXL ", _INTEGERS + _FLOATS, _COLOURS,
                 bits=_ANY_BITS, carries="profile exif xmp milliseconds")
JPEG_2000 = Format("JPEG 2000", (".jp2",), rb"....jP  ", (*_INTEGERS, "int16"), bits=_ANY_BITS)
J2K = Format("J2K", (".j2k", ".j2c"), rb"\xff\x4f\xff\x51", JPEG_2000.dtypes, bits=_ANY_BITS,
             shared_module="jpeg_2000")
EXR = Format("EXR", (".exr",), rb"\x76\x2f\x31\x01", _FLOATS)
HDR = Format("HDR", (".hdr",), rb"#\?(RADIANCE|RGBE)", ("float32",), (1, 3))
GIF = Format("GIF", (".gif",), rb"GIF8[79]a", _BYTES, _COLOURS, 65535, carries="milliseconds")
BMP = Format("BMP", (".bmp",), rb"BM.{12}.\0\0\0", _BYTES, (1, 3), carries="dpi palette",
             shared_module="pillow")
NPY = Format("NPY", (".npy",), rb"\x93NUMPY")
ZARR = Format("Zarr", (".zarr",), None, carries="nodata")
FORMATS = (PNG, JPEG, TIFF, WEBP, AVIF, HEIC, JPEG_XL, JPEG_2000, J2K, EXR, HDR, GIF, BMP, NPY,
           ZARR)
# fmt: on
EXTENSIONS = {extension: each for each in FORMATS for extension in each.extensions}


def is_store(path: Path) -> bool:
    """Whether a folder is a Zarr store, which counts as one image."""
    return any(os.path.isfile(path / name) for name in _ZARR_FILES)


def of_contents(file: BinaryIO) -> Format:
    """Detects the format by the first bytes, since downloads often have the wrong extension."""
    start = file.read(48)
    file.seek(0)
    if not start:
        raise FileError("the file is empty")
    for each in FORMATS:
        if each.signature and re.match(each.signature, start, re.DOTALL):
            return each
    raise FileError("it is not a PNG, JPEG, TIFF or any other kind of image that tilewise reads")


def of_name(path: Path) -> Format:
    if is_store(path):
        return ZARR
    if path.suffix.lower() not in EXTENSIONS:
        choices = ", ".join(each.extensions[0] for each in FORMATS)
        raise FileError(f"an image's name must end in one of {choices}")
    return EXTENSIONS[path.suffix.lower()]


def only_page(pages: Sequence[Picture], kind: Format) -> Picture:
    if len(pages) > 1:
        raise FileError(f"{kind.name} cannot hold {len(pages)} pages; write .tif")
    return pages[0]
