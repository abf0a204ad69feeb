"""TIFF, through tifffile: any type, any channels, any number of pages."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from tilewise.media import alpha, cmyk
from tilewise.media.failures import FileError
from tilewise.media.picture import ORIENTATION, Picture, Pixels, check_size, full_scale

_XMP = 700
_CARRIED_TAGS = (
    *(269, 271, 272, 285, 306, 315, 33432),  # titles, camera, date, author, copyright
    *(33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113),  # GeoTIFF and GDAL
)
_INCHES = {tifffile.RESUNIT.INCH: 1.0, tifffile.RESUNIT.CENTIMETER: 1 / 2.54}
_MOST_CLASSIC_BYTES = 2**32 - 2**27


@contextlib.contextmanager
def _strictly() -> Iterator[None]:
    """tifffile logs a broken chain of pages and goes on without the rest of them."""
    thread, faults = threading.get_ident(), []

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR:
            faults.append(record.getMessage().rpartition("> ")[2])
        return record.thread != thread

    tifffile.logger().addFilter(note)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(note)
    if lost := [fault for fault in faults if "page" in fault or "tag list" in fault]:
        raise EOFError(lost[0])


def read(file: BinaryIO, max_pixels: int) -> list[Picture]:
    with _strictly(), tifffile.TiffFile(file) as tiff:
        every: list[Any] = [page.aspage() for page in tiff.pages]
        pages = [page for page in every if not page.is_reduced]  # previews of the other pages
        if not every:
            raise EOFError("it has no pages")
        if (
            every[0].is_dng
            or len(pages) < len(every[:1])
            or (every[0].is_reduced and every[0].subifds)
        ):
            raise FileError("it is a camera's raw file, or holds only a preview")
        if len(every) == 1 and tiff.series[0].size > pages[0].size:
            # ImageJ describes only the first plane of a large stack.
            check_size(tiff.series[0].size // pages[0].samplesperpixel, max_pixels)
            planes = tiff.series[0].asarray().reshape(-1, *pages[0].shape)
            return [_picture(pages[0], plane, not place) for place, plane in enumerate(planes)]
        check_size(sum(page.size // min(page.samplesperpixel, 4) for page in pages), max_pixels)
        for page in pages:
            ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
            if max(ends) > tiff.filehandle.size:
                raise EOFError("it ends early")
        return [_picture(page, page.asarray(), len(pages) == len(every)) for page in pages]


def _picture(page: Any, pixels: Pixels, keeps_description: bool) -> Picture:
    if "Z" in page.axes or pixels.dtype.kind not in "biuf":
        raise FileError("TIFF with volume tiles or complex numbers is not supported")
    if page.axes.startswith("S"):
        pixels = np.moveaxis(pixels, 0, -1)
    extra = page.extrasamples[-1] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED
    has_alpha = extra != EXTRASAMPLE.UNSPECIFIED
    pixels = _levels(page, pixels, has_alpha)
    if extra == EXTRASAMPLE.ASSOCALPHA:
        pixels = alpha.divided(pixels, pixels.dtype, pixels.dtype)
    inches = _INCHES.get(page.resolutionunit) if "XResolution" in page.tags else None
    tags = (page.tags.get(code) for code in _CARRIED_TAGS)
    picture = Picture(
        pixels,
        has_alpha,
        profile=page.iccprofile,
        xmp=_writable(page.tags.valueof(_XMP)),
        dpi=(page.resolution[0] / inches, page.resolution[1] / inches) if inches else None,
        native={
            "tags": [(tag.code, tag.dtype, tag.count, _writable(tag.value)) for tag in tags if tag],
            "resolution": page.resolution,
            "bands": page.samplesperpixel if page.photometric < PHOTOMETRIC.RGB else None,
            # ImageJ and OME state the axes, sizes and type here.
            "description": {(page.shape, page.dtype): page.description}
            if keeps_description
            else {},
        },
    )
    if page.photometric == PHOTOMETRIC.SEPARATED:
        picture = cmyk.as_rgb(picture)
    return picture.turned_upright(page.tags.valueof(ORIENTATION))


def _writable(value: Any) -> Any:
    """tifffile reads any text, but writes it only as ASCII or as bytes."""
    return value.encode() if isinstance(value, str) else value


def _levels(page: Any, pixels: Pixels, has_alpha: bool) -> Pixels:
    """Stored samples as grey, RGB or CMYK, in which 0 is black or no ink."""
    kind = page.photometric
    if kind == PHOTOMETRIC.PALETTE and pixels.ndim == 2:
        palette = page.colormap.T
        if palette.max() > 255:  # some programs write 8-bit entries
            palette = palette >> 8
        return np.asarray(palette.astype(np.uint8)[pixels.astype(np.uint16)])
    decoded_to_rgb = kind == PHOTOMETRIC.YCBCR and page.compression in (6, 7)
    is_cmyk = kind == PHOTOMETRIC.SEPARATED and page.samplesperpixel >= 4
    if kind > PHOTOMETRIC.RGB and not decoded_to_rgb and not is_cmyk:
        name = getattr(kind, "name", kind)
        raise FileError(f"TIFF in the colour model {name} is not supported; save it as RGB")
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        pixels = np.rint(pixels * np.float32(255 / (2**page.bitspersample - 1))).astype(np.uint8)
    if kind == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u":
        grey = pixels[..., :-1] if has_alpha else pixels
        np.subtract(min(full_scale(pixels.dtype), 2 ** max(page.bitspersample, 8) - 1), grey, grey)
    return pixels


def write(file: BinaryIO, pages: Sequence[Picture], quality: int | None) -> None:
    is_big = sum(page.pixels.nbytes for page in pages) > _MOST_CLASSIC_BYTES
    with tifffile.TiffWriter(file, bigtiff=is_big, ome=False) as tiff:
        for page in pages:
            _write_page(tiff, page)


def _write_page(tiff: tifffile.TiffWriter, page: Picture) -> None:
    pixels, native = page.pixels, page.native
    is_rgb = page.channels - page.has_alpha >= 3 and native.get("bands") != page.channels
    colours = 3 if is_rgb else 1
    extras = [EXTRASAMPLE.UNSPECIFIED] * (page.channels - colours - page.has_alpha)
    description = native.get("description", {}).get((pixels.shape, pixels.dtype))
    xmp = [(_XMP, "B", len(page.xmp), page.xmp, False)] if page.xmp else []
    tiff.write(
        pixels,
        photometric="rgb" if is_rgb else "minisblack",
        planarconfig="contig" if page.channels > 1 else None,
        extrasamples=extras + [EXTRASAMPLE.UNASSALPHA] * page.has_alpha,
        compression="zlib",
        compressionargs={"level": 3},
        predictor=pixels.dtype.kind in "iu" and pixels.itemsize <= 2,
        iccprofile=page.profile,
        resolution=page.dpi or native.get("resolution"),
        resolutionunit="inch" if page.dpi else "none",
        description=_writable(description or None),
        extratags=[*native.get("tags", ()), *xmp],
        software="tilewise",
        metadata=None,
    )
