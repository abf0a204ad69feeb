"""Filtering a file's pages: each whole, a block at a time, or stacked into volumes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

import tilewise as tw
from tilewise.files import FileError, errors_about
from tilewise.media import alpha, formats
from tilewise.media.chunked import Chunked, Slices, blocks
from tilewise.media.effects import nodata
from tilewise.media.effects.depth import DepthConverter
from tilewise.media.effects.filtering import Filter, ImageEffect
from tilewise.media.formats import Format, image_files
from tilewise.media.picture import Picture, Pixels, stacked

PageProgress = Callable[[float], object]
ErrorScope = Callable[[], AbstractContextManager[None]]

_WRITING_SHARE = 0.25
"""The share of a progress bar that is left for writing the file, relative to one page."""
_SHARE_WITH_HOLES = 1 / 8
"""Blocks shrink to this share, since working around holes takes many arrays of their size."""


def _prepared(page: Picture, effect: ImageEffect, kind: Format) -> Picture:
    """Returns `page` as the function should see it, with the depth at which it will be stored."""
    is_data = kind.dtypes is None
    if effect.is_tonal or not (effect.keeps_indices or (page.is_measured and is_data)):
        page = page.in_colour()
    if effect.layout and page.format in (formats.NPY.name, formats.ZARR.name):
        page = page.replace(layout=effect.layout)
    bits = effect.encoding.depth or (page.bits if page.white or not is_data else None)
    return (page.with_white(None) if effect.is_tonal else page).replace(bits=bits)


def filter_pages(
    pages: list[Picture],
    effect: ImageEffect,
    converter: DepthConverter,
    kind: Format,
    source: Path,
    report: PageProgress,
) -> None:
    """Replaces each page by its result, to free its memory. Large pages are filtered lazily."""
    pages[:] = [_prepared(page, effect, kind) for page in pages]
    if effect.resizing and any(page.palette is not None for page in pages):
        effect = effect.resizing_with(method=effect.resizing.method or "nearest")
    apply = Filter(effect, converter, kind.can_carry("nodata"))
    reading = functools.partial(image_files.decoding, source, pages[0].format)
    total, done = sum(math.prod(page.pixels.shape) for page in pages) or 1, 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        report(min(done / total, 1))

    if "D" in (effect.layout or "") and pages[1:]:
        groups = [list(range(len(pages)))]
        with reading():
            if pages[0].format == formats.TIFF.name:
                from tilewise.media.formats.tiff.stacks import volumes

                groups = list(volumes(source, pages))
        _filter_volumes(pages, groups, apply, reading, source)
        return
    for index, page in enumerate(pages):
        if isinstance(page.pixels, Chunked) and not effect.resizing:
            trial_converter = DepthConverter(kind.dtypes, effect.encoding.depth, effect.span)
            trial = Filter(effect, trial_converter, kind.can_carry("nodata"))
            if lazy := _filtered_by_blocks(
                page, apply, trial, reading, lambda: errors_about(source), advance
            ):
                pages[index] = lazy
                continue
        with reading():
            page = page.loaded()
        share = index / (len(pages) + _WRITING_SHARE), (index + 1) / (len(pages) + _WRITING_SHARE)
        with errors_about(source), tw.progress(report, share):
            pages[index] = apply(page, page.has_alpha and alpha.is_opaque(page.pixels))


def _filter_volumes(
    pages: list[Picture],
    groups: list[list[int]],
    apply: Filter,
    reading: ErrorScope,
    source: Path,
) -> None:
    for indices in groups:
        with reading():
            planes = [pages[index].loaded() for index in indices]
        with errors_about(source):
            if any(each.valid is not None for each in planes):
                raise FileError("pages with masks cannot be filtered as a volume")
            pixels = stacked(planes) if planes[1:] else planes[0].pixels[None]
            volume = planes[0].replace(pixels=pixels)
            layout = "DHWC"[: volume.pixels.ndim]
            apply.effect = dataclasses.replace(apply.effect, layout=layout)
            result = apply(
                volume.replace(profile=None), volume.has_alpha and alpha.is_opaque(volume.pixels)
            )
            if result.pixels.ndim < 3 or len(result.pixels) != len(planes):
                raise FileError("the result has other planes than the stack; write it from a .npy")
        shared = {key: getattr(result, key) for key in ("white", "nodata", "palette", "has_bands")}
        for index, plane, pixels in zip(indices, planes, result.pixels, strict=True):
            plane = plane.losing(*result.lost, **shared)
            pages[index] = plane.with_pixels(pixels, result.has_alpha)


def _filtered_by_blocks(
    page: Picture,
    apply: Filter,
    trial: Filter,
    reading: ErrorScope,
    computing: ErrorScope,
    advance: Callable[[int], object],
) -> Picture | None:
    """Filters a chunked page lazily, or returns None if the function needs all of it at once.

    `trial` is a throwaway copy of `apply`. The two scopes name the file in errors, and `advance`
    gets the size of each finished block.
    """
    source: Chunked = page.pixels
    layout = apply.layout_of(page)
    axes = nodata.spatial_axes(layout, source.ndim)
    letters = (layout or "...HWC")[-source.ndim :].rjust(source.ndim, ".")
    channel = letters.find("C") if source.ndim > len(axes) else -1
    rank = source.ndim - (channel == source.ndim - 1)

    def read_block(region: Slices) -> Picture:
        region = tuple(slice(None) if axis == channel else cut for axis, cut in enumerate(region))
        with reading():
            valid = None if page.valid is None else page.valid[region[:2]]
            return page.replace(pixels=source[region], valid=valid)

    if len([*blocks(source.shape, source.chunks)]) < 2:
        return None
    has_holes = page.nodata is not None or page.valid is not None
    share = _SHARE_WITH_HOLES if has_holes else 1
    regions = [*blocks(source.shape, source.chunks, share)]
    is_opaque = page.has_alpha and all(alpha.is_opaque(read_block(each).pixels) for each in regions)
    first, trial.halos = read_block(regions[0]), []
    try:
        sample = trial(first, is_opaque)
    except tw.Error:  # as a crop would. If the whole picture fails too, that is said then.
        if layout is None and source.shape[2:][-1:] > (4,):
            with computing():
                raise  # it needs a layout
        return None
    halo, shape = trial.halos[-1], sample.pixels.shape
    if halo is None or halo.wraps or shape[:rank] != first.pixels.shape[:rank]:
        return None
    apply.treatment = trial.treatment
    # A hole within reach takes its value from as far again along every axis.
    filling = sum(halo.widths) * has_holes
    widths = {axis: width + filling for axis, width in zip(axes, halo.widths, strict=True)}

    def widened(axis: int, cut: slice) -> slice:
        if axis not in widths:
            return slice(0, source.shape[axis]) if axis == channel else cut
        start = max(cut.start - widths[axis], 0)
        return slice(start - start % halo.multiple, cut.stop + widths[axis])

    def compute(region: Slices) -> Pixels:
        wide = tuple(map(widened, range(rank), region))
        core = [
            slice(c.start - w.start, c.stop - w.start) for c, w in zip(region, wide, strict=False)
        ]
        block = read_block(wide)
        with computing():
            result = apply(block, is_opaque, tuple(core)).pixels
        advance(math.prod(result.shape[:rank]) * math.prod(source.shape[rank:]))
        return np.asarray(result[..., *region[rank:]])

    shape, chunks = source.shape[:rank] + shape[rank:], source.chunks[:rank] + shape[rank:]

    def read(region: Slices) -> Pixels:
        if not has_holes:
            return compute(region)
        result = np.empty([cut.stop - cut.start for cut in region], sample.pixels.dtype)
        for part in blocks(result.shape, chunks, share):
            cuts = zip(part, region, strict=True)
            result[part] = compute(
                tuple(slice(r.start + p.start, r.start + p.stop) for p, r in cuts)
            )
        return result

    lazy = Chunked(shape, sample.pixels.dtype, chunks, read)
    return sample.replace(pixels=lazy, valid=page.valid)
