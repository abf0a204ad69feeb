"""EXIF, XMP and Photoshop's resources, less the parts that describe only the old file.

Cameras and editors often break EXIF's rules, and that is no reason to refuse a picture. A maker
note holds offsets outside itself, so EXIF is carried as its original bytes, in which nothing moves.
Only TIFF, which stores these tags directly, has them encoded again.
"""

import contextlib
import re
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

from PIL import ExifTags, Image

from tilewise.media.picture import ORIENTATION

EXIF_PREFIX = b"Exif\0\0"
MAKER_NOTE = "the maker note"
EXIF_SECTIONS = (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo)

BROKEN = (
    SyntaxError,
    ValueError,
    TypeError,
    AttributeError,
    LookupError,
    OverflowError,
    OSError,
    struct.error,
)
_HEIGHT, _WIDTH = ExifTags.Base.ExifImageHeight, ExifTags.Base.ExifImageWidth
_THUMBNAIL_SPANS = ((513, 514), (273, 279))
_ENTRY_BYTES, _SHORT, _LONG = 12, 3, 4
_STALE_XMP = (
    rb"tiff:Orientation|xmp:Thumbnails|xap:Thumbnails"
    rb"|G?Container:Directory|G?Camera:(?:MotionPhoto|MicroVideo)\w*"
    rb"|(?:hdrgm|HDRGainMap|GDepth|GImage):\w+"
)
_XML_ATTRIBUTE = rb"""\s(?:%s)\s*=\s*(?:"[^"]*"|'[^']*')"""
_XML_ELEMENT = rb"(?s)<(%s)(?:\s[^<>]*)?(?:/>|>.*?</\1>)"
_PHOTOSHOP_RESOLUTION = rb"(?s)8BIM\x03\xed(?:\0\0|\x0aResolution\0)\0\0\0\x10.{16}"
_PHOTOSHOP_THUMBNAIL = rb"(?s)8BIM\x04[\x09\x0c](?:\0\0|\x09Thumbnail)(....)"


def orientation_of(image: Image.Image) -> object:
    try:
        return Image.Image.getexif(image).get(ORIENTATION)  # PNG's own would decode the image
    except BROKEN:
        return None


def bare_exif(data: bytes | None) -> bytes | None:
    """Strips whatever a format puts before the TIFF header of its EXIF."""
    starts = [data.find(header, 0, 32) for header in (b"II*\0", b"MM\0*")] if data else []
    return next((data[start:] for start in starts if data and start >= 0), None)


def entries(data: bytes, start: int) -> range:
    """Where each entry lies, of the table of tags at `start`."""
    (count,) = struct.unpack_from("<H" if data.startswith(b"II") else ">H", data, start)
    return range(start + 2, start + 2 + count * _ENTRY_BYTES, _ENTRY_BYTES)


def updated_exif(data: bytes, shape: tuple[int, ...], keeps_orientation: bool = True) -> bytes:
    """Edits EXIF to describe upright pixels of this shape, and removes the old thumbnail."""
    edited, order = bytearray(data), "<" if data.startswith(b"II") else ">"
    tags = Image.Exif()

    def offsets(start: int, tag: int) -> list[int]:
        code = struct.pack(f"{order}H", tag)
        return [at for at in entries(data, start) if data.startswith(code, at)]

    with contextlib.suppress(*BROKEN):
        tags.load(data)
        for tag, size in ((_HEIGHT, shape[0]), (_WIDTH, shape[1])):
            if tags.get_ifd(ExifTags.IFD.Exif).get(tag, size) != size:
                for at in offsets(tags[ExifTags.IFD.Exif], tag):
                    struct.pack_into(f"{order}HII", edited, at + 2, _LONG, 1, size)
    with contextlib.suppress(*BROKEN):
        thumbnail = tags.get_ifd(ExifTags.IFD.IFD1)
        for spans in ([thumbnail.get(tag, ()) for tag in each] for each in _THUMBNAIL_SPANS):
            for start, size in zip(*([n] if isinstance(n, int) else n for n in spans), strict=True):
                is_last = start + size >= len(edited) - 1
                edited[start : start + size] = b"" if is_last else bytes(size)
    with contextlib.suppress(*BROKEN):
        (first,) = struct.unpack_from(f"{order}I", data, 4)
        table = entries(data, first)
        edited[table.stop : table.stop + 4] = bytes(4)  # the link to the thumbnail's tags
        for at in offsets(first, ORIENTATION)[:1]:
            struct.pack_into(f"{order}HIH2x", edited, at + 2, _SHORT, 1, 1)
            if not keeps_orientation:
                edited[at : table.stop] = edited[at + _ENTRY_BYTES : table.stop] + bytes(12)
                struct.pack_into(f"{order}H", edited, first, len(table) - 1)
    return bytes(edited)


def parsed_exif(data: bytes) -> tuple[dict[int, Any], list[str]]:
    """The tags that can be encoded again, with the sections as dicts; and names for the rest."""
    tags = Image.Exif()
    with contextlib.suppress(*BROKEN):
        tags.load(data)
    return _encodable(tags, [*tags])


def exif_of_tiff(
    file: BinaryIO, page: int, wanted: tuple[int, ...]
) -> tuple[bytes | None, list[str]]:
    """Encodes the `wanted` tags of the page at an offset as EXIF, and names what is left out."""
    tags = Image.Exif()
    file.seek(0)
    header = file.read(4)
    tags.endian, tags.bigtiff = "<" if header.startswith(b"II") else ">", b"+" in header
    try:
        tags.load_from_fp(file, page)
        kept, lost = _encodable(tags, [tag for tag in wanted if tag in tags])
    except BROKEN:
        return None, ["EXIF that cannot be read"]
    return bare_exif(_to_bytes(kept)) if kept else None, lost


def _encodable(exif: Image.Exif, wanted: list[int]) -> tuple[dict[int, Any], list[str]]:
    lost = []

    def encodable(section: Mapping[int, Any], tags: Any, path: tuple[int, ...]) -> dict[int, Any]:
        kept = {}
        for tag in set(tags) - {ORIENTATION, *path}:
            if tag == ExifTags.IFD.MakerNote:
                lost.append(MAKER_NOTE)
                continue
            try:
                value = section[tag]
                if tag in (*EXIF_SECTIONS, ExifTags.IFD.Interop):
                    value = encodable(exif.get_ifd(tag), exif.get_ifd(tag), (*path, tag))
                alone = {tag: value}
                for outer in reversed(path):
                    alone = {outer: alone}
                _to_bytes(alone)
                kept[tag] = value
            except BROKEN:
                lost.append("malformed EXIF tags")
        return kept

    return encodable(exif, wanted, ()), lost


def _to_bytes(tags: Mapping[int, Any]) -> bytes:
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def current_xmp(xmp: bytes, is_extended: bool) -> bytes:
    """Removes the orientation, thumbnails, and pointers to data that followed the picture."""
    stale = _STALE_XMP if is_extended else _STALE_XMP + b"|xmpNote:HasExtendedXMP"
    return without_properties(xmp, stale)


def without_properties(xmp: bytes, names: bytes) -> bytes:
    """Removes the properties whose names match a pattern."""
    return re.sub(_XML_ATTRIBUTE % names, b"", re.sub(_XML_ELEMENT % names, b"", xmp))


def without_resolution(resources: bytes) -> bytes:
    return re.sub(_PHOTOSHOP_RESOLUTION, b"", resources)


def without_thumbnail(resources: bytes) -> bytes:
    while found := re.search(_PHOTOSHOP_THUMBNAIL, resources):
        size = int.from_bytes(found[1])
        resources = resources[: found.start()] + resources[found.end() + size + size % 2 :]
    return resources


def iptc_resource(iptc: bytes) -> bytes:
    return b"8BIM\4\4\0\0" + struct.pack(">I", len(iptc)) + iptc + bytes(len(iptc) % 2)
