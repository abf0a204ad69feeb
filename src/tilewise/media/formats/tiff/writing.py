"""Writing pictures as a TIFF's pages."""

import contextlib
import io
import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE

from tilewise.media.chunked import Chunked, read_ahead
from tilewise.media.formats import metadata
from tilewise.media.formats.tiff import scaling, stacks, tags
from tilewise.media.picture import Picture

_MOST_CLASSIC_BYTES = 2**32 - 2**28
_TILE = (256, 256)
_BUFFER_BYTES, _MOST_UNSENT = 1 << 22, 1 << 25
_STATISTICS = rb'\s*<Item name="STATISTICS_[^>]*>[^<]*</Item>'
_BYTE, _ASCII, _LONG, _UNDEFINED, _LONG8 = 1, 2, 4, 7, 16
_FRACTIONS = {5: "<u4", 10: "<i4"}
_MASK = 4


class _FileProxy:
    """Wraps the file that tifffile writes to."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._unsent = file, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def fileno(self) -> int:
        """Hides the descriptor: NumPy would write through C's buffer and miss a full disk."""
        raise io.UnsupportedOperation

    def write(self, data: bytes) -> int:
        """Writes, and starts write-back of a large file, so that the final sync is short."""
        self._unsent += (size := self._file.write(data))
        if self._unsent > _MOST_UNSENT and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._unsent = 0
        return size


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> list[str]:
    size = sum(page.pixels.dtype.itemsize * np.prod(page.pixels.shape) for page in pages)
    is_big, lost = size > _MOST_CLASSIC_BYTES, list[str]()
    if unscaled := stacks.without_pixel_size(pages):
        pages, lost = unscaled, ["the size of a pixel, since the picture's changed"]
    if any(page.scale for page in pages):
        pages, lost = scaling.with_pixel_size(pages)
    sections: dict[int, dict[int, Any]] = {}
    proxy: Any = _FileProxy(file)
    with tifffile.TiffWriter(proxy, bigtiff=is_big, byteorder="<", ome=False) as tiff:
        index = 0
        for page in pages:
            camera, unreadable = metadata.parsed_exif(page.exif) if page.exif else ({}, [])
            lost += unreadable
            linked = {
                int(code): camera[code] for code in metadata.EXIF_SECTIONS if camera.get(code)
            }
            sections |= {index: linked} if linked else {}
            # tifffile will not write these links, so each stands in under the code before its own.
            links = [(code - 1, _LONG8 if is_big else _LONG, 1, 0, False) for code in linked]
            extras = [_extra(*each) for each in _tags(page, camera, lost)]
            _write_page(tiff, page, pages, camera, [*links, *extras], lost)
            if page.valid is not None:
                layout = {"tile": _tile(page), "compression": "zlib", "metadata": None}
                _write_pixels(tiff, page.valid, subfiletype=_MASK, photometric="mask", **layout)
            index += 1 + (page.valid is not None)
    if sections:
        _append_sections(file, sections)
    return lost


def _tags(page: Picture, camera: dict[int, Any], lost: list[str]) -> Iterator[tags.Tag]:
    shape, dtype = page.native.get("read", ((), None)) if page.format == "TIFF" else ((), None)
    for code, kind, data in page.native.get("tags", ()):
        if scaling.is_corrected(page, code, kind, data):
            yield code, kind, scaling.geolocation(page, code, data)
        elif code in tags.GEOLOCATION and shape[:2] != page.pixels.shape[:2]:
            lost.append("the place on the map, since the size changed")
        elif code == tags.PHOTOSHOP and page.scale:
            yield code, kind, metadata.without_resolution(metadata.without_thumbnail(data))
        elif code == tags.GDAL:
            yield code, kind, re.sub(_STATISTICS, b"", data)
        else:
            yield code, kind, metadata.without_thumbnail(data) if code == tags.PHOTOSHOP else data
    if page.format != "TIFF":
        texts = ((code, camera.get(code)) for code in tags.CAMERA)
        yield from ((c, _ASCII, t.encode("latin-1")) for c, t in texts if isinstance(t, str))
    if imagej := page.native.get("imagej"):
        kept = {k: v for k, v in imagej.items() if k != "Ranges" or dtype == page.pixels.dtype}
        yield from ((each[0], each[1], each[3]) for each in tifffile.imagej_metadata_tag(kept, "<"))
    if page.nodata is not None:
        yield tags.NODATA, _ASCII, f"{page.nodata:.17g}".encode()
    if page.xmp:
        yield tags.XMP, _BYTE, page.xmp
    if page.iptc:
        yield tags.IPTC, _UNDEFINED, page.iptc


def _extra(code: int, kind: int, data: bytes) -> tuple[Any, ...]:
    """Converts a tag for tifffile, which would count each fraction twice if given bytes."""
    if kind in _FRACTIONS:
        return code, kind, len(data) // 8, np.frombuffer(data, _FRACTIONS[kind]).tolist(), False
    return code, kind, None, data, False


def _tile(page: Picture) -> tuple[int, int] | None:
    tile = page.native.get("tile")
    if tile and not tile[0] % 16 and not tile[1] % 16:
        return tile[0], tile[1]
    return _TILE if isinstance(page.pixels, Chunked) else None


def _write_page(
    tiff: tifffile.TiffWriter,
    page: Picture,
    pages: Sequence[Picture],
    camera: dict[int, Any],
    extras: list[Any],
    lost: list[str],
) -> None:
    pixels, native = page.pixels, page.native if page.format == "TIFF" else {}
    has_same_channels = pixels.shape[2:] == native.get("read", [()])[0][2:]
    is_grey = native["is_grey"] if native and has_same_channels else page.has_bands
    colours = 3 if page.channels - page.has_alpha >= 3 and not is_grey else 1
    # Planes apart would each need the whole image computed.
    is_planar = has_same_channels and native.get("is_planar") and not isinstance(pixels, Chunked)
    pixels = np.moveaxis(pixels, -1, 0) if is_planar else pixels
    description = stacks.updated(page, pages, pixels.shape) if native else b""
    lost += [stacks.NAME] * (description is None and stacks.NAME in page.native_parts)
    if not native:
        description = str(camera.get(tags.DESCRIPTION, "")).encode("latin-1")
    options: dict[str, Any] = {"photometric": "rgb" if colours == 3 else "minisblack"}
    if page.palette is not None:
        entries = native.get("colormap", page.palette.T[:3] * np.uint16(257))
        colormap = np.pad(entries, [(0, 0), (0, 256**pixels.dtype.itemsize - entries.shape[1])])
        options = {"photometric": "palette", "colormap": colormap}
        lost += ["the palette's transparency"] * (page.palette.shape[1] == 4)
    compression = native.get("compression") if native.get("tile") else None
    if page.bits not in (None, 16):
        options["bitspersample"] = page.bits  # which tifffile cannot compress
    elif compression != COMPRESSION.NONE:
        options["compression"] = "zstd" if compression == COMPRESSION.ZSTD else "zlib"
        options["compressionargs"] = {"level": 1}  # 4% larger than at 3, and 40% quicker
        options["predictor"] = pixels.dtype.kind in "iu" and pixels.dtype.itemsize <= 2
    unnamed = [EXTRASAMPLE.UNSPECIFIED] * (page.channels - colours - page.has_alpha)
    is_metric = native.get("unit") == tifffile.RESUNIT.CENTIMETER and page.dpi
    _write_pixels(
        tiff,
        pixels,
        planarconfig="separate" if is_planar else "contig" if page.channels > 1 else None,
        extrasamples=unnamed + [EXTRASAMPLE.UNASSALPHA] * page.has_alpha,
        tile=_tile(page),
        iccprofile=page.profile,
        resolution=(
            tuple(each / 2.54 if is_metric else each for each in page.dpi)
            if page.dpi
            else native.get("resolution")
        ),
        resolutionunit="centimeter" if is_metric else "inch" if page.dpi else "none",
        description=description or None,
        extratags=extras,
        software="tilewise",
        metadata=None,
        **options,
    )


def _write_pixels(tiff: tifffile.TiffWriter, pixels: Any, **options: Any) -> None:
    options["maxworkers"] = os.cpu_count()
    if not isinstance(pixels, Chunked):
        tiff.write(pixels, **options)
        return
    height, width = options["tile"]
    with contextlib.closing(read_ahead(pixels, (height, width, *pixels.shape[2:]))) as computed:
        tiles = (
            block[top : top + height, left : left + width]
            for _, block in computed
            for top in range(0, block.shape[0], height)
            for left in range(0, block.shape[1], width)
        )
        options |= {"shape": pixels.shape, "dtype": pixels.dtype, "buffersize": _BUFFER_BYTES}
        tiff.write(tiles, **options)


def _append_sections(file: BinaryIO, sections: dict[int, dict[int, Any]]) -> None:
    """Has Pillow encode each page's EXIF and GPS tags at the file's end, and links to them."""
    file.seek(0)
    header = file.read(16)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for index, linked in sections.items():
            for code, values in linked.items():
                link = tiff.pages[index].aspage().tags[code - 1]
                ifh = header if tiff.is_bigtiff else header[:8]
                section = TiffImagePlugin.ImageFileDirectory_v2(ifh, group=code)
                if code == metadata.EXIF_SECTIONS[0]:  # Pillow would take these for numbers
                    texts = (tag for tag, value in values.items() if isinstance(value, bytes))
                    section.tagtype.update(dict.fromkeys(texts, _UNDEFINED))
                section.update(values)
                file.write(bytes(file.seek(0, os.SEEK_END) % 2))
                start = file.tell()
                file.write(section.tobytes(start))
                file.seek(link.offset)
                file.write(struct.pack("<H", code))
                file.seek(link.valueoffset)
                file.write(struct.pack(tiff.tiff.offsetformat, start))
