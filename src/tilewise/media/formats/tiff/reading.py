"""Reading a TIFF's pages as pictures. The tiles of a large file are decoded on demand."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from tilewise.files import FileError
from tilewise.media import alpha, chunked
from tilewise.media.chunked import ChunkCache, Chunked, mapped
from tilewise.media.formats import metadata
from tilewise.media.formats.tiff import stacks, tags
from tilewise.media.picture import ORIENTATION, Picture, Pixels, check_size, cmyk_to_rgb, full_scale

_INCHES = {tifffile.RESUNIT.INCH: 1.0, tifffile.RESUNIT.CENTIMETER: 1 / 2.54}
_GENTLE_STEP = 16
"""A palette whose neighbouring colours are all this close is a scale, not a picture's colours."""


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    with tifffile.TiffFile(file) as tiff:
        every: list[Any] = [page.aspage() for page in tiff.pages]
        _check_whole(tiff, every)
        kept = [page for page in every if not page.is_reduced]  # the rest are previews
        pages = [page for page in kept if not page.is_mask]
        if every[0].is_dng or not pages or (every[0].is_reduced and every[0].subifds):
            raise FileError("it is a camera's raw file, or holds only a preview")
        if any("Z" in page.axes or page.dtype is None or page.dtype.kind == "c" for page in pages):
            raise FileError("TIFF with volume tiles or complex numbers is not supported")
        is_short = len(every) == 1 and not tiff.is_ome and tiff.series[0].size > pages[0].size
        if is_short or (tiff.imagej_metadata or {}).get("images", 1) > len(every):
            return _contiguous_stack(file, tiff, max_pixels)
        check_size(sum(page.size // min(page.samplesperpixel, 4) for page in pages), max_pixels)
        tiled = [page for page in kept if page.is_tiled]
        tiles = _TileReader(tiled) if sum(page.size for page in tiled) > chunked.BLOCK else None

        def pixels_of(page: Any) -> Any:
            return tiles.of(page) if tiles and page.is_tiled else _interleaved(page, page.asarray())

        pictures: list[Picture] = []
        for page in kept:
            if not page.is_mask:
                pictures.append(_picture(file, page, pixels_of(page)))
            elif pictures and page.shape == pictures[-1].pixels.shape[:2]:
                valid = mapped(lambda each: each != 0, pixels_of(page))
                pictures[-1] = pictures[-1].replace(valid=valid)
            elif pictures:
                pictures[-1] = pictures[-1].losing("a mask of another size")
        if len(kept) < len(every) or any(page.subifds for page in pages):
            pictures[0] = pictures[0].losing("the smaller resolutions")
        return [*map(_upright, pictures, pages)]


def _check_whole(tiff: tifffile.TiffFile, pages: list[Any]) -> None:
    """Raises at a broken chain of pages or a missing strip, which tifffile would only log."""
    if not pages:
        raise EOFError("it has no pages")
    variant, last = tiff.tiff, pages[-1].offset
    link = (
        last + variant.tagnosize + variant.tagsize * tags.number_at(tiff, last, variant.tagnoformat)
    )
    if tags.number_at(tiff, link, variant.offsetformat):
        raise EOFError(f"the page after its first {len(pages)} is missing")
    for page in pages:
        has_counts = "StripByteCounts" in page.tags or "TileByteCounts" in page.tags
        ends = [*map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))]
        is_plain = page.compression == tifffile.COMPRESSION.NONE
        if len(ends) < math.prod(page.chunked) or not (has_counts or is_plain):
            raise EOFError("some of its strips or tiles are missing")
        if max(ends) > tiff.filehandle.size:
            raise EOFError("it ends early")


def _contiguous_stack(file: BinaryIO, tiff: Any, max_pixels: int) -> list[Picture]:
    """Reads a large ImageJ stack, in which only the first plane has a page."""
    page, series = tiff.pages.first, tiff.series[0]
    if series.size < page.size * (tiff.imagej_metadata or {}).get("images", 1):
        raise EOFError("it has fewer planes than its description says")
    check_size(series.size // page.samplesperpixel, max_pixels)
    planes = series.asarray().reshape(-1, *page.shape)
    pictures = [_picture(file, page, _interleaved(page, each), n) for n, each in enumerate(planes)]
    return [_upright(each, page) for each in pictures]


def _interleaved(page: Any, pixels: Pixels) -> Pixels:
    return np.ascontiguousarray(np.moveaxis(pixels, 0, -1)) if page.axes[0] == "S" else pixels


def _upright(picture: Picture, page: Any) -> Picture:
    """Applies the orientation, except to a map, which GDAL positions as it is stored."""
    is_map = any(code in page.tags for code in tags.GEOLOCATION)
    return picture if is_map else picture.upright(page.tags.valueof(ORIENTATION))


def _picture(file: BinaryIO, page: Any, pixels: Any, plane: int = 0) -> Picture:
    """Builds a page's picture. `plane` counts planes that follow the page's and have no page."""
    extra = page.extrasamples[-1] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED
    inches = _INCHES.get(page.resolutionunit) if "XResolution" in page.tags else None
    is_map = any(code in page.tags for code in tags.GEO)
    is_palette = page.photometric == PHOTOMETRIC.PALETTE and pixels.ndim == 2
    description = (tags.raw(page, tags.DESCRIPTION) or b"").rstrip(b"\0") * (not plane)
    nodata = page.tags.valueof(tags.NODATA)
    camera, lost = None, tags.left_out(page)
    if any(code in page.tags for code in (*metadata.EXIF_SECTIONS, *tags.CAMERA)):
        camera, unreadable = metadata.exif_of_tiff(
            file, page.offset, (*metadata.EXIF_SECTIONS, *tags.CAMERA)
        )
        lost += unreadable
    name = Path(page.parent.filehandle.path).name
    parts = {
        "the georeferencing": is_map,
        stacks.NAME: stacks.has_axes(description),
        "the description": description and not stacks.is_structured(description),
        "the display LUT": not is_palette and tags.COLORMAP in page.tags,
        "the page's title": any(code in page.tags for code in (269, 285)),
    }
    picture = Picture(
        pixels,
        has_alpha=extra != EXTRASAMPLE.UNSPECIFIED,
        has_bands=page.samplesperpixel > 1
        and (page.photometric < PHOTOMETRIC.RGB or EXTRASAMPLE.UNSPECIFIED in page.extrasamples),
        nodata=float(nodata.replace(",", ".")) if nodata else None,
        profile=page.iccprofile,
        exif=camera,
        xmp=(tags.raw(page, tags.XMP) or b"").rstrip(b"\0") or None,
        iptc=tags.raw(page, tags.IPTC),
        dpi=(page.resolution[0] / inches, page.resolution[1] / inches) if inches else None,
        companions=stacks.companions(description, name),
        native={
            "origin": (name, page.index + plane),
            "read": (pixels.shape, np.dtype(np.uint8) if pixels.dtype == bool else pixels.dtype),
            "tags": tags.carried(page, *[tags.COLORMAP] * (not is_palette)),
            "description": description,
            "imagej": not plane and page.tags.valueof(tags.IMAGEJ),
            "resolution": page.resolution,
            "unit": page.resolutionunit if inches else "none",
            "is_grey": page.photometric < PHOTOMETRIC.RGB,
            "is_planar": page.axes[0] == "S",
            "tile": page.is_tiled and (page.tilelength, page.tilewidth),
            "compression": page.compression,
        },
        native_parts=tuple(part for part, is_there in parts.items() if is_there),
        lost=tuple(lost),
    )
    if is_palette:
        return _with_palette(picture, page, is_map)
    picture = _in_levels(picture, page, is_map)
    if extra == EXTRASAMPLE.ASSOCALPHA:
        dtype = picture.pixels.dtype
        straight = mapped(lambda each: alpha.unpremultiplied(each, dtype, dtype), picture.pixels)
        picture = picture.replace(pixels=straight)
    return cmyk_to_rgb(picture) if page.photometric == PHOTOMETRIC.SEPARATED else picture


def _with_palette(picture: Picture, page: Any, is_map: bool) -> Picture:
    colours = page.colormap.T
    palette = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)  # some are 8-bit
    is_scale = len(palette) > 16 and abs(np.diff(palette.astype(int), axis=0)).max() <= _GENTLE_STEP
    is_measured = is_map or is_scale or page.parent.is_imagej or page.parent.is_ome
    return picture.replace(
        pixels=mapped(_as_numbers, picture.pixels),
        palette=palette,
        is_measured=bool(is_measured or len(palette) > 256),
        native={**picture.native, "colormap": page.colormap},
    )


def _as_numbers(pixels: Pixels) -> Pixels:
    return pixels.astype(np.uint8) if pixels.dtype == bool else pixels


def _in_levels(picture: Picture, page: Any, is_map: bool) -> Picture:
    """Converts stored samples to grey, RGB or CMYK, in which 0 is black or no ink."""
    kind, bits = page.photometric, page.bitspersample
    decoded_to_rgb = kind == PHOTOMETRIC.YCBCR and page.compression in (6, 7)
    is_cmyk = kind == PHOTOMETRIC.SEPARATED and page.samplesperpixel >= 4
    if kind > PHOTOMETRIC.RGB and not decoded_to_rgb and not is_cmyk:
        name = getattr(kind, "name", kind)
        raise FileError(f"TIFF in the colour model {name} is not supported; save it as RGB")
    if picture.pixels.dtype == bool:
        picture = picture.replace(pixels=mapped(_as_numbers, picture.pixels))
    if isinstance(bits, int) and not (is_map and bits < 8):  # a map's few bits number its classes
        picture = picture.with_bits(bits)
    if kind != PHOTOMETRIC.MINISWHITE:
        return picture.with_white(None) if is_cmyk else picture
    if picture.pixels.dtype.kind != "u" or is_map:
        return picture.losing("the mark that 0 is white")
    white = picture.white or full_scale(picture.pixels.dtype)

    def inverted(pixels: Pixels) -> Pixels:
        grey = pixels[..., :-1] if picture.has_alpha else pixels
        np.subtract(white, grey, grey)
        return pixels

    return picture.replace(pixels=mapped(inverted, picture.pixels))


class _TileReader:
    """Decodes the tiled pages of one open file on demand."""

    def __init__(self, pages: Sequence[Any]) -> None:
        self._lock = threading.Lock()
        size = max(math.prod(page.chunks) * page.dtype.itemsize for page in pages)
        # The second page may be a mask, which is read along with the first.
        in_a_row = sum(len(page.dataoffsets) // _tile_counts(page)[0] for page in pages[:2])
        self._cache = ChunkCache(size, in_a_row)

    def of(self, page: Any) -> Chunked:
        """A page's pixels, as a lazy HW or HWC array."""
        (down, across), rank = _tile_counts(page), 2 + (page.samplesperpixel > 1)
        shape = (page.imagelength, page.imagewidth, page.samplesperpixel)[:rank]
        chunks = (page.tilelength, page.tilewidth, page.shaped[-1])[:rank]
        tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}

        def decode(index: tuple[int, ...]) -> Pixels:
            y, x, plane, *_ = *index, 0
            number = (plane * down + y) * across + x
            if not page.dataoffsets[number] or not page.databytecounts[number]:
                return np.full(chunks, page.nodata, page.dtype)  # a sparse file leaves these out
            with self._lock:
                page.parent.filehandle.seek(page.dataoffsets[number])
                data = page.parent.filehandle.read(page.databytecounts[number])
            tile = page.decode(data, number, **tables)[0][0]
            return np.asarray(tile if rank == 3 else tile[..., 0])

        return self._cache.array(shape, page.dtype, chunks, decode)


def _tile_counts(page: Any) -> tuple[int, int]:
    return -(-page.imagelength // page.tilelength), -(-page.imagewidth // page.tilewidth)
