"""EXIF. Cameras and editors break its rules often, and that is no reason to refuse a picture."""

import contextlib
import struct
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image

from tilewise.media.picture import ORIENTATION

_BROKEN = (
    SyntaxError,
    ValueError,
    TypeError,
    AttributeError,
    LookupError,
    OverflowError,
    OSError,
    struct.error,
)
_SECTIONS = {ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop}
_HEIGHT, _WIDTH = ExifTags.Base.ExifImageHeight, ExifTags.Base.ExifImageWidth


def of(image: Image.Image) -> Image.Exif:
    try:
        return Image.Image.getexif(image)  # PNG's own would decode the whole image again
    except _BROKEN:
        return Image.Exif()


def encoded(exif: Image.Exif, shape: tuple[int, ...]) -> bytes | None:
    """Without the orientation, the thumbnail of the old pixels, and tags that cannot be encoded."""
    replaced: dict[int, Any] = {_HEIGHT: shape[0], _WIDTH: shape[1]}

    def sound(section: Mapping[int, Any], path: tuple[int, ...]) -> dict[int, Any]:
        kept = {}
        for tag in section.keys() - {ORIENTATION, *path}:
            with contextlib.suppress(*_BROKEN):
                value = replaced.get(tag, section[tag])
                value = sound(exif.get_ifd(tag), (*path, tag)) if tag in _SECTIONS else value
                alone = {tag: value}
                for outer in reversed(path):
                    alone = {outer: alone}
                _to_bytes(alone)
                kept[tag] = value
        return kept

    tags = sound(exif, ())
    return _to_bytes(tags) if tags else None


def _to_bytes(tags: Mapping[int, Any]) -> bytes:
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()
