"""AVIF. Pillow has its metadata and 8-bit pixels; imagecodecs, deeper ones and colour spaces."""

import io
import re
from collections.abc import Sequence
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import AvifImagePlugin, Image

from tilewise.media.formats import AVIF, metadata, only_page, pillow
from tilewise.media.picture import Picture, check_size

_QUALITY, _SPEED = 90, 8
_IDENTITY = b"\0"
"""The matrix that lossless files use."""
_BT601 = 6
_ITEMS = {b"tmap": "the gain map", b"auxiliary:depth": "the depth map", b"mpvd": "the video"}


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    encoded = file.read()
    image = AvifImagePlugin.AvifImageFile(io.BytesIO(encoded))
    check_size(image.width * image.height * image.n_frames, max_pixels)
    header = encoded.partition(b"mdat")[0]
    colour = re.search(rb"(?s)colrnclx\0(.)\0(.)\0(.)", header)
    lost = [name for mark, name in _ITEMS.items() if mark in header]
    fields = {
        "cicp": colour and (ord(colour[1]), ord(colour[2])),
        "lost": (*lost, *["the crop"] * (b"clap" in header)),
        "native": {"is_lossless": colour and colour[3] == _IDENTITY},
    }
    coding = re.search(rb"(?s)av1C\x81.(.)", encoded)
    bits = 8 + 2 * (ord(coding[1]) & 0x60).bit_count() if coding else 8
    if bits == 8:
        return pillow.frames_of(image, max_pixels, **fields)
    pages, decoded = [], imagecodecs.avif_decode(encoded)
    for index, pixels in enumerate(decoded if image.is_animated else [decoded]):
        if image.is_animated:
            image.seek(index)
            image.load()  # for the frame's time
        pages.append(pillow.described(image, pixels, **fields).with_bits(bits).with_white(None))
    return pages


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    first = pages[0]
    quality = quality or (100 if first.native.get("is_lossless") else _QUALITY)
    others = {"the colour profile": first.profile, "EXIF": first.exif, "XMP": first.xmp}
    is_plain = first.is_srgb and (quality < 100 or any(others.values()))
    if first.pixels.dtype == np.uint8 and (is_plain or first.profile or pages[1:]):
        # Pillow would encode EXIF again to take an orientation out of it.
        shape = first.pixels.shape
        tags = first.exif and metadata.updated_exif(first.exif, shape, keeps_orientation=False)
        options = pillow.metadata_options(first.replace(exif=tags))
        options |= pillow.animation_options(pages, "AVIF")
        options |= {"quality": quality, "speed": _SPEED}
        options |= {"subsampling": "4:4:4"} if first.channels > 1 else {}
        pillow.save(file, Image.fromarray(first.pixels), "AVIF", **options)
        lost = ["the loop count"] * bool(first.plays) + ["lossless coding"] * (quality == 100)
        return lost + ["the colour space"] * (not first.is_srgb and not first.profile)
    primaries, transfer = only_page(pages, AVIF).cicp or (None, None)
    file.write(
        imagecodecs.avif_encode(
            first.pixels,
            quality,
            speed=_SPEED,
            bitspersample=first.bits,
            primaries=primaries,
            transfer=transfer,
            matrix=None if quality == 100 else _BT601,
        )
    )
    return [name for name, value in others.items() if value]
