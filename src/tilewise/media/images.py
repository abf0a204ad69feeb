"""Reading and writing image files."""

import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media import alpha, formats
from tilewise.media.atomic import replacing
from tilewise.media.failures import FileError, PathLike, as_path, naming
from tilewise.media.formats import Format
from tilewise.media.picture import MAX_PIXELS, Picture, Pixels

_MOST_CHANNELS = 4


def imread(path: PathLike, *, max_pixels: int = MAX_PIXELS) -> Pixels:
    """A PNG, JPEG, TIFF, WebP or `.npy` file: upright, RGB(A) or grey, at the file's bit depth.

    Several pages or frames come as one array, with them on its first axis. A file with more than
    `max_pixels` pixels is refused before it is decoded.
    """
    if not isinstance(max_pixels, numbers.Real):
        raise tw.ArgumentTypeError(f"max_pixels must be a number, not {max_pixels!r}")
    pages = [page.pixels for page in read_pages(as_path(path), max_pixels)]
    if len({(page.shape, page.dtype) for page in pages}) > 1:
        with naming(path):
            raise FileError("its pages differ in size or type, so they do not make one array")
    return np.stack(pages) if pages[1:] else np.require(pages[0], requirements="W")


def imwrite(path: PathLike, img: Any, *, quality: int | None = None) -> None:
    """Writes `img` in the format that the extension names, or raises if that cannot hold it.

    `img` is HW or HWC, or pages of either; a second or fourth channel is alpha. `quality`, from 1
    to 100, is for JPEG and WebP. An existing file is replaced only once the new one is whole.
    """
    pixels = np.asarray(tw.asarray(img, device="cpu"))
    has_alpha = pixels.ndim > 2 and pixels.shape[-1] in (2, 4)
    write_pages(as_path(path), [Picture(pixels, has_alpha)], quality)


def read_pages(path: Path, max_pixels: int = MAX_PIXELS) -> list[Picture]:
    with naming(path, "it cannot be opened"), open(path, "rb") as file:
        kind = formats.of_contents(file)
        codec = kind.codec
        with naming(path, f"the {kind.name} file is truncated or damaged"):
            return codec.read(file, max_pixels)


def write_pages(path: Path, pages: Sequence[Picture], quality: int | None = None) -> None:
    if quality is not None and not (isinstance(quality, numbers.Integral) and 1 <= quality <= 100):
        raise tw.ArgumentError(f"quality is a whole number from 1 to 100, not {quality!r}")
    with naming(path, "it cannot be written"):
        kind = formats.of_name(path)
        if kind is not formats.NPY:
            pages = [_fitted(each, kind) for page in pages for each in _unstacked(page)]
        with replacing(path) as file:
            kind.codec.write(file, pages, quality and int(quality))


def _unstacked(page: Picture) -> list[Picture]:
    shape = page.pixels.shape
    if len(shape) not in (2, 3, 4) or 0 in shape:
        raise FileError(f"an array of shape {shape} is not a picture; write .npy")
    is_spectral = bool(page.native)  # read from a TIFF page, where any number of channels is known
    if len(shape) == 4 or (len(shape) == 3 and shape[-1] > _MOST_CHANNELS and not is_spectral):
        return [page.with_pixels(each, page.has_alpha) for each in page.pixels]
    return [page]


def _fitted(page: Picture, kind: Format) -> Picture:
    """`page` in a form that the format holds, if it has one with the same values."""
    pixels, has_alpha = page.pixels, page.has_alpha
    if pixels.dtype == np.bool_:
        pixels = pixels * np.uint8(255)
    if not kind.holds(pixels.dtype):
        pixels = _narrowed(pixels, kind)
    if kind.channels and page.channels not in kind.channels:
        if not has_alpha or page.channels > _MOST_CHANNELS:
            raise FileError(f"{kind.name} cannot hold {page.channels} channels; write .tif")
        if not alpha.is_opaque(pixels):
            raise FileError(f"{kind.name} cannot hold transparency; write .png, .webp or .tif")
        pixels, has_alpha = alpha.colours_of(pixels), False
    if kind.longest_side and max(pixels.shape[:2]) > kind.longest_side:
        raise FileError(
            f"{kind.name} cannot hold more than {kind.longest_side:,} pixels on a side; "
            "write .png or .tif"
        )
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return page.with_pixels(np.ascontiguousarray(pixels), has_alpha)


def _narrowed(pixels: Pixels, kind: Format) -> Pixels:
    """Wide integers are usually the result of arithmetic on 8-bit ones, not a deeper picture."""
    if pixels.dtype.kind in "iu" and pixels.itemsize > 2 and pixels.min() >= 0:
        for dtype in kind.dtypes or ():
            if pixels.max() <= np.iinfo(dtype).max:
                return pixels.astype(dtype)
    choices = ", ".join(each.extensions[0] for each in formats.FORMATS if each.holds(pixels.dtype))
    raise FileError(
        f"{kind.name} cannot hold {pixels.dtype} pixels, only {' or '.join(kind.dtypes or ())}; "
        f"write one of {choices}, or bring the values to 0 to 255 and ask for dtype=uint8"
    )
