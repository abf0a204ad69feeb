"""Which of a page's tags are carried to another TIFF, and their values as bytes."""

import struct
from typing import Any

import numpy as np
import tifffile

Tag = tuple[int, int, bytes]
"""A code, a type, and the value in little-endian order."""

DESCRIPTION, COLORMAP, XMP, IPTC, PHOTOSHOP, NODATA = 270, 320, 700, 33723, 34377, 42113
IMAGEJ, GDAL = 50839, 42112
GEOLOCATION = {33550, 33920, 33922, 34264, 50844}
"""GeoTIFF's tags that tie pixels to the ground."""
GEO = {*GEOLOCATION, 34735, 34736, 34737, GDAL, NODATA}
CAMERA = (271, 272, 306, 315, 33432)
"""Make, model, date, author and copyright, which EXIF has too."""

_CARRIED = {
    *GEO - {NODATA},
    *CAMERA,
    *(269, 285, 286, 287, 297, 301, 316, 318, 319),  # titles, places on a page, colorimetry
    *(18246, 18249, *range(40091, 40096)),  # Windows's rating, title and keywords
    PHOTOSHOP,
}
_REBUILT = {
    *range(254, 267),
    *(DESCRIPTION, 273, 274, *range(277, 285), 292, 293, 296, 305, 317, *range(320, 329)),
    *(*range(330, 335), *range(338, 342), 347, *range(512, 533), 32995, 32996, 32997, 32998),
    *(XMP, IPTC, NODATA, 34665, 34675, 34853, 50341, 50674, 50838, IMAGEJ),
}
"""Tags that say how pixels are stored, and those that a `Picture` has a field for."""
_NAMES = {37724: "Photoshop's layers", 34412: "the microscope's LSM metadata"}


def raw(page: Any, code: int) -> bytes | None:
    """A tag's bytes as they are in the file. tifffile decodes some beyond putting back."""
    if (tag := page.tags.get(code)) is None:
        return None
    page.parent.filehandle.seek(tag.valueoffset)
    return bytes(page.parent.filehandle.read(tag.valuebytecount))


def carried(page: Any, *more: int) -> list[Tag]:
    found = []
    for tag in (each for each in page.tags if each.code in _CARRIED or each.code in more):
        data, size = raw(page, tag.code) or b"", struct.calcsize(f"<{tag.dataformat[-1]}")
        values = np.frombuffer(data, f"{page.parent.byteorder}u{size}")
        found.append((tag.code, int(tag.dtype), values.astype(f"<u{size}").tobytes()))
    return found


def left_out(page: Any) -> list[str]:
    others = [tag for tag in page.tags if tag.code not in _CARRIED and tag.code not in _REBUILT]
    lost = [_NAMES.get(tag.code, f"the tag {tag.name}") for tag in others]
    if number_at(page.parent, page.offset, page.parent.tiff.tagnoformat) > len(page.tags):
        lost.append("tags that are damaged or cut off")
    return lost


def number_at(tiff: tifffile.TiffFile, offset: int, struct_format: str) -> int:
    tiff.filehandle.seek(offset)
    data = tiff.filehandle.read(struct.calcsize(struct_format))
    if len(data) < struct.calcsize(struct_format):
        raise EOFError("it ends early")
    return int(struct.unpack(struct_format, data)[0])
