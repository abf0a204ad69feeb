"""JPEG, through Pillow."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, JpegImagePlugin

from tilewise.media.formats import JPEG, metadata, only_page, pillow
from tilewise.media.picture import QUALITY, SIDEWAYS, Picture, check_size, cmyk_to_rgb

Segment = tuple[str, bytes]

_PHOTOSHOP, _IPTC, _PATHS = b"Photoshop 3.0\0", 0x404, range(2000, 3000)
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_UNDERSTOOD = (b"JFIF", b"JFXX", b"Exif", b"ICC_", b"MPF\0", b"Adobe", b"Ducky", _PHOTOSHOP, _XMP)
_MORE_XMP = b"http://ns.adobe.com/xmp/extension/\0"
_MAKERS = {f"APP{number}" for number in (*range(3, 11), 12, 15)}
"""APP11 has signatures and further layers of the pixels."""
_JPEGS = b"\xff\xd8\xff", b"/9j/"
"""How a picture starts, in bytes and in base 64."""
_APP0, _LONGEST_SEGMENT = 0xFFE0, 65533
_END = b"\xff\xd9"
_ENTRIES = 0xB002
_ATTACHMENTS = {
    "the gain map": (b"hdrgm:", b"HDRGainMap", b"hdrgainmap", b"urn:iso:std:iso:ts:21496"),
    "the motion photo's video": (b"ftypmp4", b"ftypiso", b"ftypqt", b"MotionPhoto_Data"),
    "the depth map": (b"GDepth:", b"DepthMap", b'Semantic="Depth"', b"aux:depth"),
}


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    image = JpegImagePlugin.JpegImageFile(file)
    check_size(image.width * image.height, max_pixels)
    scans = file.tell()
    trailer = _trailer(image, file.read(), scans)
    unknown = [
        (marker, data)
        for marker, data in image.applist
        if marker != "COM" and not data.startswith(_UNDERSTOOD)
    ]
    notes, others = _split_notes(unknown, image.applist)
    # Samsung's notes are found from the file's end, so they can follow any picture.
    is_noted = trailer.endswith(b"SEFT") and not _holds_media(trailer)
    found = (data for _, data in image.applist if data.startswith(_PHOTOSHOP))
    resources = image.info.get("photoshop", {})
    native = {
        "comment": b"\n".join(data for marker, data in image.applist if marker == "COM"),
        "sampling": _sampling(image),
        "notes": notes,
        "trailer": trailer * is_noted,
        "extends_xmp": any(data.startswith(_MORE_XMP) for _, data in notes),
        "resources": b"".join(data.removeprefix(_PHOTOSHOP) for data in found),
    }
    picture = pillow.described(
        image,
        np.asarray(image),
        iptc=resources.get(_IPTC),
        native=native,
        native_parts=("the comment",) * bool(native["comment"])
        + ("Photoshop's paths",) * any(each in _PATHS for each in resources)
        + tuple(_names(image, trailer * is_noted, notes)),
        lost=tuple(_names(image, trailer * (not is_noted), others)),
    )
    return [cmyk_to_rgb(picture) if image.mode == "CMYK" else picture]


def _sampling(image: Any) -> int:
    """The coarsest chroma subsampling that Pillow writes and that keeps the upright picture's."""
    (_, across, down, _), *chroma = image.layer
    if len(chroma) != 2:
        return -1
    across, down = across // chroma[0][1], down // chroma[0][2]
    if metadata.orientation_of(image) in SIDEWAYS:
        across, down = down, across
    return 0 if across < 2 else 1 if down < 2 else 2


def _further_pictures(image: Any) -> list[Any]:
    try:
        return list(image._getmp()[_ENTRIES][1:])
    except (SyntaxError, TypeError):
        return []


def _trailer(image: Any, rest: bytes, scans: int) -> bytes:
    """The bytes that follow the picture. `rest` is the file from the offset `scans` on."""
    trailer = rest.partition(_END)[2]
    for each in _further_pictures(image):  # previews are renditions of the picture, and no loss
        if each["Attribute"]["MPType"].startswith("Large Thumbnail"):
            start = image.info["mpoffset"] + each["DataOffset"] - scans
            trailer = trailer.replace(rest[start : start + each["Size"]], b"")
    return trailer if trailer.strip(b"\0\xff\r\n ") else b""


def _holds_media(data: bytes) -> bool:
    return any(mark in data for marks in (_JPEGS, *_ATTACHMENTS.values()) for mark in marks)


def _split_notes(
    segments: list[Segment], every: list[Segment]
) -> tuple[list[Segment], list[Segment]]:
    """Separates makers' and editors' notes that neither show nor sign the old pixels."""
    with_media = {
        marker
        for marker in {marker for marker, _ in segments}
        if _holds_media(b"".join(d for m, d in every if m == marker and d[:4] != b"Exif"))
    }
    notes: list[Segment] = []
    others: list[Segment] = []
    for marker, data in segments:
        is_note = (marker in _MAKERS or data.startswith(_MORE_XMP)) and marker not in with_media
        (notes if is_note else others).append((marker, data))
    return notes, others


def _names(image: Any, trailer: bytes, segments: list[Segment]) -> Iterator[str]:
    """Names what phones and cameras attached to a picture."""
    if not trailer and not segments:
        return
    clues = b"".join([trailer, *(data for marker, data in image.applist if marker != "COM")])
    named = [name for name, marks in _ATTACHMENTS.items() if any(each in clues for each in marks)]
    yield from named
    if trailer and not named:
        is_listed = _further_pictures(image)
        yield (
            "the file's other pictures"
            if is_listed
            else f"{len(trailer):,} bytes after the picture"
        )
    if segments:
        yield f"other data, in {', '.join(dict.fromkeys(marker for marker, _ in segments))}"


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    page = only_page(pages, JPEG)
    options, lost = pillow.metadata_options(page), []
    for name, limit in (("exif", _LONGEST_SEGMENT), ("xmp", _LONGEST_SEGMENT - len(_XMP))):
        if len(options.get(name, b"")) > limit:
            del options[name]
            lost.append(f"{name.upper()}, which is too long for JPEG")
    resources = page.native.get("resources") or (page.iptc and metadata.iptc_resource(page.iptc))
    if resources and page.scale:
        resources = metadata.without_resolution(resources)
    segments = [*page.native.get("notes", ()), *_photoshop_segments(resources or b"")]
    pillow.save(
        file,
        Image.fromarray(page.pixels),
        "JPEG",
        quality=quality or QUALITY,
        subsampling=page.native.get("sampling", -1),
        comment=page.native.get("comment", b"")[:_LONGEST_SEGMENT],
        extra=b"".join(map(_encoded, segments)),
        **options,
    )
    file.write(page.native.get("trailer", b""))
    return lost


def _photoshop_segments(resources: bytes) -> list[Segment]:
    kept, limit = metadata.without_thumbnail(resources), _LONGEST_SEGMENT - len(_PHOTOSHOP)
    return [("APP13", _PHOTOSHOP + kept[at : at + limit]) for at in range(0, len(kept), limit)]


def _encoded(segment: Segment) -> bytes:
    marker, data = segment
    return struct.pack(">HH", _APP0 + int(marker.removeprefix("APP")), len(data) + 2) + data
