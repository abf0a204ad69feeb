"""Reading and writing image files of any format."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.files import FileError, PathLike, as_path, errors_about, replacing, replacing_folder
from tilewise.media import alpha, formats
from tilewise.media.chunked import Chunked, mapped
from tilewise.media.formats import Format
from tilewise.media.picture import MAX_PIXELS, Picture, Pixels, stacked

_MOST_COLOURS = 4
_MOST_IMPLIED_BANDS = 32
_LAYOUTS = ("HW", "HWC", "NHW", "NHWC")


def imread(path: PathLike, *, max_pixels: int = MAX_PIXELS) -> Pixels:
    """An image file's pixels: upright, RGB(A), grey or bands, at the file's bit depth.

    Several pages or frames come as one array, with them on its first axis. A file with more than
    `max_pixels` pixels is refused before it is decoded.
    """
    if not isinstance(max_pixels, numbers.Real):
        raise tw.ArgumentTypeError(f"max_pixels must be a number, not {max_pixels!r}")
    with opened(as_path(path), max_pixels) as pages, decoding(as_path(path), pages[0].format):
        shown = [page if page.is_measured else page.in_colour() for page in pages]
        return np.require(stacked(shown), requirements="W")


def imwrite(
    path: PathLike, img: Any, *, quality: int | None = None, layout: str | None = None
) -> None:
    """Writes `img` in the format that the extension names, or raises if that cannot hold it.

    `img` is HW or HWC, or pages of either, and `layout` can say which; a second or fourth channel
    is alpha. `quality`, from 1 to 100, is for lossy formats. An existing file is replaced only once
    the new one is whole.
    """
    pixels, path = np.asarray(tw.asarray(img, device="cpu")), as_path(path)
    if layout is not None and (layout not in _LAYOUTS or len(layout) != pixels.ndim):
        raise tw.ArgumentError(
            f"layout is one of {', '.join(_LAYOUTS)}, with a letter for each of the "
            f"{pixels.ndim} axes, not {layout!r}"
        )
    has_alpha = pixels.ndim > 2 and pixels.shape[-1] in (2, 4) and layout != "NHW"
    with drafting(path) as draft:
        write_pages(draft, formats.of_name(path), [Picture(pixels, has_alpha, layout)], quality)


def decoding(path: Path, name: str | None) -> contextlib.AbstractContextManager[None]:
    return errors_about(path, f"the {name} file is truncated or damaged")


@contextlib.contextmanager
def opened(path: Path, max_pixels: int = MAX_PIXELS) -> Iterator[list[Picture]]:
    """Yields a file's pages. Large pages are `Chunked`, and are read as they are used."""
    with contextlib.ExitStack() as stack:
        with errors_about(path, "it cannot be opened"):
            file: Any = path if formats.is_store(path) else stack.enter_context(open(path, "rb"))
            kind = formats.ZARR if file is path else formats.of_contents(file)
            codec = kind.codec
        with decoding(path, kind.name):
            pages = [page.replace(format=kind.name) for page in codec.read(file, max_pixels)]
        yield pages


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Any]:
    """Yields a draft for `write_pages`, which replaces `path` if the block has no error."""
    with errors_about(path, "it cannot be written"):
        is_folder = formats.of_name(path) is formats.ZARR
        if is_folder and path.exists() and not formats.is_store(path) and any(path.iterdir()):
            raise FileError("it is a folder that holds something else than a Zarr store")
        with replacing_folder(path) if is_folder else replacing(path) as draft:
            yield draft


def write_pages(
    draft: Any, kind: Format, pages: Sequence[Picture], quality: int | None = None
) -> list[str]:
    """Writes the pages, and names all that the file does not carry over from their source."""
    if quality is not None and not (isinstance(quality, numbers.Integral) and 1 <= quality <= 100):
        raise tw.ArgumentError(f"quality is a whole number from 1 to 100, not {quality!r}")
    if kind not in (formats.NPY, formats.ZARR):
        pages = [_fitted(each, kind) for page in pages for each in _unstacked(page)]
    lost = [name for page in pages for name in kind.leaves_out(page)]
    pages = [page if page.format == kind.name else page.replace(native={}) for page in pages]
    return [*lost, *kind.codec.write(draft, pages, quality and int(quality))]


def layout_of(page: Picture) -> str:
    shape = page.pixels.shape
    if page.layout:
        return page.layout.replace("...", "N" * (len(shape) - len(page.layout) + 3))
    if len(shape) != 3:
        return "N" * (len(shape) - 3) + "HWC"[: len(shape)]
    if page.has_bands or shape[-1] <= _MOST_COLOURS:
        return "HWC"
    if shape[-1] >= min(shape[:-1]):
        return "NHW"
    if shape[-1] > _MOST_IMPLIED_BANDS:
        raise FileError(
            f"an array of shape {shape} could be bands or pages; give the layout, HWC or NHW"
        )
    return "HWC"


def _unstacked(page: Picture) -> list[Picture]:
    """Splits an array of any layout into HW or HWC pages."""
    shape = page.pixels.shape
    layout = layout_of(page)
    if len(layout) == len(shape) + 1:  # a function took the channels away, or gave it some
        layout = layout.replace("C", "")
    layout = layout.ljust(len(shape), "C")
    if 0 in shape or len(layout) != len(shape) or not {*"HW"} <= {*layout}:
        raise FileError(f"an array of shape {shape} is not a picture; write .npy")
    if layout in ("HW", "HWC"):
        return [page.replace(has_bands=page.has_bands or page.channels > _MOST_COLOURS)]
    inner = [layout.index(letter) for letter in "HWC" if letter in layout]
    planes = np.moveaxis(np.asarray(page.pixels), inner, range(-len(inner), 0))
    planes = planes.reshape(-1, *planes.shape[-len(inner) :])
    page = page.replace(has_alpha=page.has_alpha and layout.endswith("C"))
    page = page.replace(has_bands=planes.shape[3:] > (_MOST_COLOURS,))
    return [page.with_pixels(each, page.has_alpha) for each in planes]


def _fitted(page: Picture, kind: Format) -> Picture:
    """Converts `page` to a type and channels that the format holds, without changing values."""
    if kind is not formats.TIFF:
        page = page.loaded()
    pixels, has_alpha = page.pixels, page.has_alpha
    if pixels.dtype == np.bool_:
        pixels = mapped(lambda each: each * np.uint8(255), pixels)
    if not kind.holds(pixels.dtype):
        pixels = _narrowed(pixels, kind)
    if kind.channels and page.channels not in kind.channels:
        if not has_alpha or page.channels > _MOST_COLOURS:
            raise FileError(f"{kind.name} cannot hold {page.channels} channels; write .tif")
        if not alpha.is_opaque(pixels):
            raise FileError(f"{kind.name} cannot hold transparency; write .png, .webp or .tif")
        pixels, has_alpha = alpha.colours_of(pixels), False
    if kind.channels and page.has_bands and page.channels in (2, 4) and not has_alpha:
        raise FileError(f"{kind.name} would take the last band for transparency; write .tif")
    if kind.longest_side and max(pixels.shape[:2]) > kind.longest_side:
        raise FileError(
            f"{kind.name} cannot hold more than {kind.longest_side:,} pixels on a side; "
            "write .png or .tif"
        )
    if pixels.shape[2:] == (1,):
        pixels = mapped(lambda each: each[..., 0], pixels)
    pixels = pixels if isinstance(pixels, Chunked) else np.ascontiguousarray(pixels)
    page = _at_stored_depth(page.with_pixels(pixels, has_alpha), kind)
    if not page.exif and not page.xmp:
        return page
    from tilewise.media.formats import metadata  # which imports Pillow

    page = page.replace(exif=page.exif and metadata.updated_exif(page.exif, pixels.shape))
    is_extended = kind is formats.JPEG and page.native.get("extends_xmp", False)
    return page.replace(xmp=page.xmp and metadata.current_xmp(page.xmp, is_extended))


def _at_stored_depth(page: Picture, kind: Format) -> Picture:
    """Rescales uint16 values into the low bits, if the file stores fewer than 16."""
    if page.pixels.dtype != np.uint16 or page.palette is not None:
        return page.replace(bits=None)
    wanted = page.bits or 16
    bits = min((each for each in kind.bits if each >= wanted), default=max(kind.bits))
    lost = [f"{wanted} bits, which were rounded to {bits}"] * (bits < wanted)
    return page.with_white(2**bits - 1).losing(*lost, bits=bits)


def _narrowed(pixels: Pixels, kind: Format) -> Pixels:
    """Narrows wide integers: they usually come from arithmetic, not from a deeper picture."""
    if pixels.dtype.kind in "iu" and pixels.itemsize > 2 and pixels.min() >= 0:
        for dtype in map(np.dtype, kind.dtypes or ()):
            if dtype.kind == "u" and pixels.max() <= np.iinfo(dtype).max:
                return pixels.astype(dtype)
    choices = ", ".join(each.extensions[0] for each in formats.FORMATS if each.holds(pixels.dtype))
    raise FileError(
        f"{kind.name} cannot hold {pixels.dtype} pixels, only {' or '.join(kind.dtypes or ())}; "
        f"write one of {choices}, or scale the values to its type, as the command's --range does"
    )
