"""Filtering a file's pages: each alone, a block at a time, or stacked into volumes.

Filtering a chunked picture as it is written, so that only a few blocks are in memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

import tilewise as tw
from tilewise.media import alpha, formats
from tilewise.media.chunked import Chunked, Region, blocks
from tilewise.media.effects import nodata
from tilewise.media.effects.depth import Store
from tilewise.media.effects.filtering import Effect, Filter
from tilewise.media.files import FileError, naming
from tilewise.media.formats import Format, image_files
from tilewise.media.picture import Picture, Pixels, stacked

Report = Callable[[float], object]

_WRITING = 0.25
"""How much of a progress bar is left for writing the file, as against one page."""


def _as_given(page: Picture, effect: Effect, kind: Format) -> Picture:
    """`page` as the function should see it, and with the depth at which it will be stored."""
    is_data = kind.dtypes is None
    if effect.is_tonal or not (effect.keeps_indices or (page.is_measured and is_data)):
        page = page.in_colour()
    if effect.layout and page.format in (formats.NPY.name, formats.ZARR.name):
        page = page.but(layout=effect.layout)
    bits = effect.encoding.depth or (page.bits if page.white or not is_data else None)
    return (page.with_white(None) if effect.is_tonal else page).but(bits=bits)


def filter_pages(
    pages: list[Picture], effect: Effect, store: Store, kind: Format, source: Path, report: Report
) -> None:
    """In place, to free each page's memory. Large ones are filtered as they are written."""
    pages[:] = [_as_given(page, effect, kind) for page in pages]
    apply = Filter(effect, store, kind.has_place_for("nodata"))
    reading = functools.partial(image_files.decoding, source, pages[0].format)
    total, done = sum(math.prod(page.pixels.shape) for page in pages) or 1, 0

    def note(size: int) -> None:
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
    for place, page in enumerate(pages):
        if isinstance(page.pixels, Chunked):
            spare = Store(kind.dtypes, effect.encoding.depth, effect.span)
            trial = Filter(effect, spare, kind.has_place_for("nodata"))
            if lazy := _filtered_by_blocks(
                page, apply, trial, reading, lambda: naming(source), note
            ):
                pages[place] = lazy
                continue
        with reading():
            page = page.loaded()
        share = place / (len(pages) + _WRITING), (place + 1) / (len(pages) + _WRITING)
        with naming(source), tw.progress(report, share):
            pages[place] = apply(page, page.has_alpha and alpha.is_opaque(page.pixels))


def _filter_volumes(
    pages: list[Picture],
    groups: list[list[int]],
    apply: Filter,
    reading: Scope,
    source: Path,
) -> None:
    for places in groups:
        with reading():
            planes = [pages[place].loaded() for place in places]
        with naming(source):
            if any(each.valid is not None for each in planes):
                raise FileError("pages with masks cannot be filtered as a volume")
            volume = planes[0].but(pixels=stacked(planes) if planes[1:] else planes[0].pixels[None])
            layout = "DHWC"[: volume.pixels.ndim]
            apply.effect = dataclasses.replace(apply.effect, layout=layout)
            made = apply(
                volume.but(profile=None), volume.has_alpha and alpha.is_opaque(volume.pixels)
            )
            if made.pixels.ndim < 3 or len(made.pixels) != len(planes):
                raise FileError("the result has other planes than the stack; write it from a .npy")
        for place, plane, pixels in zip(places, planes, made.pixels, strict=True):
            shared = {
                name: getattr(made, name) for name in ("white", "nodata", "palette", "has_bands")
            }
            pages[place] = plane.losing(*made.lost, **shared).with_pixels(pixels, made.has_alpha)


Scope = Callable[[], AbstractContextManager[None]]

_SHARE_WITH_HOLES = 1 / 8
"""Of a block, since working around holes takes many arrays of its size."""


def _filtered_by_blocks(
    page: Picture,
    apply: Filter,
    trial: Filter,
    reading: Scope,
    computing: Scope,
    note: Callable[[int], object],
) -> Picture | None:
    """None if the function needs the whole picture at once.

    `trial` is like `apply`, and is used up. The two scopes name the file in errors, and `note` is
    told the size of each block that is done.
    """
    source: Chunked = page.pixels
    layout = apply.layout_of(page)
    axes = nodata.spatial_axes(layout, source.ndim)
    letters = (layout or "...HWC")[-source.ndim :].rjust(source.ndim, ".")
    channel = letters.find("C") if source.ndim > len(axes) else -1
    rank = source.ndim - (channel == source.ndim - 1)

    def piece(region: Region) -> Picture:
        region = tuple(slice(None) if axis == channel else cut for axis, cut in enumerate(region))
        with reading():
            valid = None if page.valid is None else page.valid[region[:2]]
            return page.but(pixels=source[region], valid=valid)

    if len([*blocks(source.shape, source.chunks)]) < 2:
        return None
    has_holes = page.nodata is not None or page.valid is not None
    share = _SHARE_WITH_HOLES if has_holes else 1
    regions = [*blocks(source.shape, source.chunks, share)]
    is_opaque = page.has_alpha and all(alpha.is_opaque(piece(each).pixels) for each in regions)
    first, trial.halos = piece(regions[0]), []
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

    def compute(region: Region) -> Pixels:
        wide = tuple(map(widened, range(rank), region))
        core = [
            slice(c.start - w.start, c.stop - w.start) for c, w in zip(region, wide, strict=False)
        ]
        given = piece(wide)
        with computing():
            result = apply(given, is_opaque, tuple(core)).pixels
        note(math.prod(result.shape[:rank]) * math.prod(source.shape[rank:]))
        return np.asarray(result[..., *region[rank:]])

    shape, chunks = source.shape[:rank] + shape[rank:], source.chunks[:rank] + shape[rank:]

    def read(region: Region) -> Pixels:
        if not has_holes:
            return compute(region)
        result = np.empty([cut.stop - cut.start for cut in region], sample.pixels.dtype)
        for part in blocks(result.shape, chunks, share):
            cuts = zip(part, region, strict=True)
            result[part] = compute(
                tuple(slice(r.start + p.start, r.start + p.stop) for p, r in cuts)
            )
        return result

    return sample.but(pixels=Chunked(shape, sample.pixels.dtype, chunks, read), valid=page.valid)
