"""EXIF and XMP of a picture that was scaled, by `across` in width and by `down` in height."""

import contextlib
import re
import struct
from fractions import Fraction

from PIL import ExifTags, Image

from tilewise.media.formats import metadata
from tilewise.media.picture import ORIENTATION, SIDEWAYS, USUAL_DPI

_TAG = ExifTags.Base
_SHORT, _LONG, _RATIONAL, _DOUBLE = 3, 4, 5, 12
_AXES: dict[int, str] = {
    **dict.fromkeys((_TAG.ImageWidth, _TAG.XResolution, _TAG.FocalPlaneXResolution), "x"),
    **dict.fromkeys((_TAG.ImageLength, _TAG.YResolution, _TAG.FocalPlaneYResolution), "y"),
    0x9214: "xyxy",  # the subject's area
    0xA214: "xy",  # and its location
}
"""For each tag that counts pixels, the axis of each of its values."""
_ALSO_IN_EXIF = (
    rb"tiff:(?:ImageWidth|ImageLength|[XY]Resolution)"
    rb"|exif:(?:Pixel[XY]Dimension|FocalPlane[XY]Resolution|SubjectArea|SubjectLocation)"
)
_PANORAMA = rb"""(GPano:\w+?(Width|Height|Left|Top)Pixels\s*(?:=\s*["']|>)\s*)(\d+)"""


def exif(data: bytes, across: float, down: float) -> bytes:
    """Edits the values where they lie, so that a maker note's offsets hold."""
    edited, order = bytearray(data), "<" if data.startswith(b"II") else ">"
    tags = Image.Exif()

    def scale_entry(at: int) -> None:
        tag, kind, count, offset = struct.unpack_from(f"{order}HHII", data, at)
        if kind == _RATIONAL and tag in _AXES:
            value = Fraction(*struct.unpack_from(f"{order}II", data, offset))
            if tag > _TAG.YResolution or round(value) not in USUAL_DPI:
                value *= Fraction(factors[_AXES[tag][0]])
                value = value.limit_denominator(max(int(2**31 // (value + 1)), 1))
                struct.pack_into(f"{order}II", edited, offset, *value.as_integer_ratio())
        elif kind == _DOUBLE and tag in _AXES:  # against the standard, but Pillow writes it
            (number,) = struct.unpack_from(f"{order}d", data, offset)
            struct.pack_into(f"{order}d", edited, offset, number * factors[_AXES[tag][0]])
        elif kind in (_SHORT, _LONG) and 0 < count <= len(_AXES.get(tag, "")):
            layout = f"{order}{count}{'H' if kind == _SHORT else 'I'}"
            start = at + 8 if struct.calcsize(layout) <= 4 else offset
            pairs = zip(struct.unpack_from(layout, data, start), _AXES[tag], strict=False)
            struct.pack_into(layout, edited, start, *(round(n * factors[a]) for n, a in pairs))

    with contextlib.suppress(*metadata.BROKEN):
        tags.load(data)
        is_sideways = tags.get(ORIENTATION) in SIDEWAYS
        factors = {"x": down, "y": across} if is_sideways else {"x": across, "y": down}
        (first,) = struct.unpack_from(f"{order}I", data, 4)
        for start in filter(None, (first, tags.get(ExifTags.IFD.Exif))):
            for at in metadata.entries(data, start):
                with contextlib.suppress(*metadata.BROKEN, ZeroDivisionError):
                    scale_entry(at)
    return bytes(edited)


def xmp(data: bytes, across: float, down: float) -> bytes:
    """Scales a panorama's sizes, and removes the copies of EXIF's."""

    def scaled(found: re.Match[bytes]) -> bytes:
        factor = across if found[2] in (b"Width", b"Left") else down
        return b"%s%d" % (found[1], round(int(found[3]) * factor))

    return re.sub(_PANORAMA, scaled, metadata.without_properties(data, _ALSO_IN_EXIF))
