"""JPEG 2000, through imagecodecs. It is written without loss unless a quality is asked for."""

import functools
import re
import struct
from collections.abc import Sequence
from types import SimpleNamespace
from typing import BinaryIO

import imagecodecs
import numpy as np

from tilewise.media.formats import JPEG_2000, only_page
from tilewise.media.picture import Picture, check_size, cmyk_to_rgb, implies_alpha

_CODESTREAM = b"\xff\x4f\xff\x51"
_SIZE = struct.Struct(">8x4I18xB")
"""The far and near corners, and the first component's depth less one."""
_GEO = b"uuid\xb1\x4b\xf8\xbd"
_BOXES = {
    _GEO: "the georeferencing",
    b"uuid\xbe\x7a\xcf\xcb": "XMP",
    b"uuidJpgTiffExif": "EXIF",
    b"xml <": "XML metadata",
    b"pclr": "the palette and its indices",
}
_CMYK, _NO_COLOURS = (b"colr\1\0\0" + space.to_bytes(4) for space in (12, 0))


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    encoded = file.read()
    start = encoded.index(_CODESTREAM)
    right, bottom, left, top, depth = _SIZE.unpack_from(encoded, start)
    check_size((right - left) * (bottom - top), max_pixels)
    pixels, header = imagecodecs.jpeg2k_decode(encoded), encoded[:start]
    boxes = header + encoded.rpartition(b"\xff\xd9")[2]
    profile = re.search(rb"(?s)colr[\2\3]..(?=(....))", header)
    is_map = b"cdef" not in header and any(mark in boxes for mark in (_GEO, b"gml."))
    is_data = is_map or _CMYK in header or _NO_COLOURS in header
    picture = Picture(
        pixels,
        has_alpha=implies_alpha(pixels) and not is_data,
        profile=profile and header[profile.end() :][: int.from_bytes(profile[1])],
        lost=tuple(name for mark, name in _BOXES.items() if mark in boxes),
    )
    picture = picture.replace(has_bands=picture.channels - picture.has_alpha not in (1, 3))
    if b"pclr" not in header:
        picture = picture.with_bits(depth + 1)
    return [cmyk_to_rgb(picture.replace(has_bands=False)) if _CMYK in header else picture]


def write(
    file: BinaryIO, pages: Sequence[Picture], quality: int | None, wrapper: str = "jp2"
) -> list[str]:
    page = only_page(pages, JPEG_2000)
    decibels = quality and round(20 + 0.3 * quality)
    file.write(
        imagecodecs.jpeg2k_encode(
            page.pixels,
            decibels,
            codecformat=wrapper,
            colorspace=imagecodecs.JPEG2K.CLRSPC.UNSPECIFIED if page.has_bands else None,
            planar=False,
            bitspersample=page.bits if page.pixels.dtype == np.uint16 else None,
            reversible=not quality,
        )
    )
    return []


j2k = SimpleNamespace(read=read, write=functools.partial(write, wrapper="j2k"))
"""The codec for a bare codestream."""
