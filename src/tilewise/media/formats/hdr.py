"""Radiance's RGBE, through imagecodecs."""

import re
from collections.abc import Sequence
from typing import BinaryIO

import imagecodecs
import numpy as np

from tilewise.files import FileError
from tilewise.media.formats import HDR, only_page
from tilewise.media.picture import LINEAR, Picture, check_size

_SIZE = rb"\n\n-Y (\d+) \+X (\d+)\n"


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    encoded = file.read()
    size = re.search(_SIZE, encoded)
    if not size or b"32-bit_rle_xyze" in encoded[: size.start()]:
        raise FileError("it is truncated, or is not RGB in rows from the top")
    check_size(int(size[1]) * int(size[2]), max_pixels)
    header = encoded[: size.start()]
    notes = [line for line in header.split(b"\n")[1:] if not line.startswith(b"FORMAT=")]
    parts = [LINEAR, *["the exposure"] * (b"EXPOSURE=" in header)]
    pixels = imagecodecs.rgbe_decode(
        b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe" + encoded[size.start() :]
    )
    return [Picture(pixels, native={"notes": notes}, native_parts=tuple(parts))]


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    page = only_page(pages, HDR)
    pixels = page.pixels if page.channels == 3 else np.dstack([page.pixels] * 3)
    if not np.isfinite(pixels).all():
        raise FileError("HDR cannot hold NaN or infinity; write .exr or .tif")
    signature, rest = bytes(imagecodecs.rgbe_encode(np.maximum(pixels, 0))).split(b"\n", 1)
    file.write(b"\n".join([signature, *page.native.get("notes", ()), rest]))
    return ["values below 0"] * bool(pixels.min() < 0)
