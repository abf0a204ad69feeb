"""A file as separate pictures or volumes to be measured, and arrays that are laid out like it."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.files import FileError
from tilewise.media import formats
from tilewise.media.effects import nodata, sidecars
from tilewise.media.formats import image_files
from tilewise.media.picture import Picture, Pixels, full_scale

_MOST_COLOURS = 3


class Sample(NamedTuple):
    pixels: Pixels
    """HWC or DHWC, without alpha."""
    holes: Pixels
    """Where a channel is mostly transparent or has no value. It broadcasts over `pixels`."""
    has_bands: bool


class Samples:
    """The samples of a file. With a D in `layout`, each stack of pages is one."""

    def __init__(
        self,
        source: Path,
        files: contextlib.ExitStack,
        layout: str | None,
        keeps_indices: bool,
        max_pixels: int,
    ) -> None:
        pages = files.enter_context(image_files.opened(source, max_pixels))
        pages[0] = sidecars.with_holes(pages[0], source, files, max_pixels)
        self._source, self._format = source, pages[0].format
        self._pages = [p if keeps_indices or p.is_measured else p.in_colour() for p in pages]
        is_array = self._format in (formats.NPY.name, formats.ZARR.name)
        if is_array and layout:
            self._pages = [page.replace(layout=layout) for page in self._pages]
        self._stacks = [[index] for index in range(len(pages))]
        self._is_stacked = "D" in (layout or "") and not is_array
        if self._is_stacked:
            self._stacks = [[*range(len(pages))]]
        if self._is_stacked and pages[1:] and self._format == formats.TIFF.name:
            from tilewise.media.formats.tiff.stacks import volumes

            with image_files.decoding(source, self._format):
                self._stacks = [*volumes(source, pages)]

    def __len__(self) -> int:
        return sum(int(np.prod(self._batch(stack))) for stack in self._stacks)

    def __iter__(self) -> Iterator[Sample]:
        for stack in self._stacks:
            with image_files.decoding(self._source, self._format):
                pages = [self._pages[index].loaded() for index in stack]
            if len({(page.pixels.shape, page.pixels.dtype) for page in pages}) > 1:
                raise FileError("its pages differ in size or type, so they do not make a volume")
            pixels, holes = zip(*map(_colours_and_holes, pages), strict=True)
            both = [np.stack(each) if self._is_stacked else each[0] for each in (pixels, holes)]
            channels = both[0].shape[-1]
            has_bands = channels > 1 and (pages[0].has_bands or channels != _MOST_COLOURS)
            for index in np.ndindex(self._batch(stack)):
                yield Sample(both[0][index], both[1][index], has_bands)

    def _batch(self, stack: Sequence[int]) -> tuple[int, ...]:
        page = self._pages[stack[0]]
        axes = zip(_letters(page), page.pixels.shape, strict=True)
        return tuple(size for letter, size in axes if letter == "N")

    def as_pages(self, arrays: Sequence[Pixels]) -> list[Picture]:
        """Lays out an array without channels for each sample, as the file is."""
        pages, remaining = {}, iter(arrays)
        for stack in self._stacks:
            letters, batch = _letters(self._pages[stack[0]]).replace("C", ""), self._batch(stack)
            parts = np.stack([next(remaining) for _ in np.ndindex(batch)])
            whole = parts.reshape(batch + parts.shape[1:])
            for index, each in zip(stack, whole if self._is_stacked else [whole], strict=True):
                pixels = each.transpose(np.argsort(_order(letters)))
                pages[index] = Picture(pixels, layout=letters.replace("D", "N"))
        return [pages[index] for index in sorted(pages)]


def _letters(page: Picture) -> str:
    letters, shape = image_files.layout_of(page), page.pixels.shape
    letters = letters.replace("C", "") if len(letters) > len(shape) else letters
    others = letters.replace("N", "").replace("C", "", 1)
    if len(letters) != len(shape) or others not in ("HW", "DHW") or 0 in shape:
        raise tw.ArgumentError(
            f"an array of shape {shape} and layout {letters} is not pictures (HW) or volumes (DHW)"
        )
    return letters


def _order(letters: str) -> list[int]:
    return sorted(range(len(letters)), key=lambda axis: "NDHWC".index(letters[axis]))


def _colours_and_holes(page: Picture) -> tuple[Pixels, Pixels]:
    """Both have the batch first, and channels last."""
    letters, holes = _letters(page), nodata.holes_in(page.pixels, page.valid, page)
    holes = np.broadcast_to(False if holes is None else holes, page.pixels.shape)
    pixels, holes = (each.transpose(_order(letters)) for each in (page.pixels, holes))
    if "C" not in letters:
        return pixels[..., None], holes[..., None]
    if not page.has_alpha:
        return pixels, holes
    is_faint = pixels[..., -1:] < (page.white or full_scale(pixels.dtype)) / 2
    return pixels[..., :-1], holes[..., :-1] | is_faint
