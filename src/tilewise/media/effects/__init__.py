"""Applying an effect to an image file or a video."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.files import FileError, errors_about, is_same_file, real_path
from tilewise.media import formats
from tilewise.media.chunked import Chunked
from tilewise.media.effects import sidecars
from tilewise.media.effects.depth import DEPTHS, DepthConverter
from tilewise.media.effects.filtering import Filter, ImageEffect
from tilewise.media.effects.pages import PageProgress, filter_pages
from tilewise.media.effects.resizing import with_scaled_metadata
from tilewise.media.formats import Format, image_files
from tilewise.media.output import Losses
from tilewise.media.picture import Picture, implies_alpha
from tilewise.media.video import is_video, require_pyav

_LOSSY = formats.JPEG, formats.AVIF, formats.HEIC


def is_supported(path: Path) -> bool:
    return path.suffix.lower() in formats.EXTENSIONS or is_video(path) or formats.is_store(path)


def filter_file(
    effect: ImageEffect,
    is_input: Callable[[Path], bool],
    source: Path,
    target: Path,
    report: PageProgress,
    losses: Losses,
) -> None:
    """Reads `source`, applies the effect, and writes `target`.

    `is_input` recognises the command's other inputs; `report` gets the fraction that is done.
    """
    is_film = not is_supported(source) or source.suffix.lower() == ".gif"
    if is_video(source) or (is_video(target) and is_film):
        _filter_video(effect, source, target, report, losses)
        return
    # The input is closed before the draft replaces it.
    with image_files.drafting(target) as draft, contextlib.ExitStack() as files:
        kind = formats.of_name(target)
        if real_path(target) in real_path(source).parents:
            raise FileError("the result would replace the store that IN is part of")
        _check_depth(effect.encoding.depth, kind)
        pages = files.enter_context(image_files.opened(source, effect.max_pixels))
        is_in_place = is_same_file(source, target)
        if pages[0].companions and kind is formats.TIFF:
            is_named_alike = source.name == target.name
            if not (
                is_named_alike and all(is_input(source.parent / n) for n in pages[0].companions)
            ):
                pages = _whole_set(pages, source, files, effect.max_pixels)
                losses.add(*["its place in a set of files"] * is_in_place)
        pages[0] = sidecars.with_holes(pages[0], source, files, effect.max_pixels)
        sizes = [page.pixels.shape[:2] for page in pages]
        nodata = str(pages[0].nodata)  # as text, for NaN
        if not is_in_place:
            losses.add(*sidecars.left_behind(source))
        elif pages[0].format != kind.name and kind in _LOSSY:
            losses.add(f"its format, which is {pages[0].format} whatever its name says")
        losses.add(*(name for page in pages for name in page.lost))
        losses.spare_input()
        converter = DepthConverter(kind.dtypes, effect.encoding.depth, effect.span)
        filter_pages(pages, effect, converter, kind, source, report)
        if effect.resizing:
            pages[:] = map(with_scaled_metadata, pages, sizes)
        if is_in_place:
            is_resized = sizes[0] != pages[0].pixels.shape[:2]
            losses.add(*sidecars.outdated(source, is_resized, nodata != str(pages[0].nodata)))
        converter.check(is_finished=not any(isinstance(page.pixels, Chunked) for page in pages))
        losses.add(*image_files.write_pages(draft, kind, pages, effect.encoding.quality))
        converter.check()
        losses.add(*converter.lost)
        losses.spare_input()


def _check_depth(depth: int | None, kind: Format) -> None:
    fitting = [n for n in DEPTHS if kind.holds(DEPTHS[n]) and n in (8, *(kind.bits or [16]), 32)]
    if depth and depth not in fitting:
        raise FileError(f"{kind.name} takes --depth {' or '.join(map(str, fitting))}, not {depth}")


def _whole_set(
    pages: list[Picture], source: Path, files: contextlib.ExitStack, max_pixels: int
) -> list[Picture]:
    """Adds the planes of an OME set's other files, and drops the references to those files."""
    others = [source.parent / name for name in pages[0].companions]
    folder = real_path(source.parent)
    is_whole = all(
        os.path.isfile(each) and real_path(each.parent).is_relative_to(folder) for each in others
    )
    if is_whole and b"BinaryOnly" not in pages[0].native["description"]:
        pages = pages + [
            page
            for each in others
            for page in files.enter_context(image_files.opened(each, max_pixels))
        ]
    return [page.replace(companions=()) for page in pages]


def _filter_video(
    effect: ImageEffect, source: Path, target: Path, report: PageProgress, losses: Losses
) -> None:
    with errors_about(source):
        require_pyav()
    from tilewise.media.video.pipeline import FrameStep, transcode

    effect = effect.resizing_with(multiple=2)  # most players need even sides
    converters: dict[np.dtype[Any], DepthConverter] = {}

    def make_step(device: str) -> FrameStep:
        @functools.cache
        def filter_for(dtype: np.dtype[Any]) -> Filter:
            converters[dtype] = DepthConverter([dtype.name], effect.encoding.depth, effect.span)
            return Filter(dataclasses.replace(effect, device=device), converters[dtype])

        def step(frame: Any, seconds: float) -> Any:
            apply = filter_for(frame.dtype)
            result = apply(Picture(frame, has_alpha=implies_alpha(frame))).pixels
            with errors_about(target):
                apply.converter.check(is_finished=False)
            return result

        return step

    def approve() -> None:
        for converter in converters.values():
            converter.check()
            losses.add(*converter.lost)

    is_plain = effect.mode != "constant" and not effect.layout and not effect.span
    transcode(
        source,
        target,
        make_step,
        purpose="linear" if effect.is_linear and is_plain else "any",
        device=effect.device,
        encoding=effect.encoding,
        max_pixels=effect.max_pixels,
        report=report,
        losses=losses,
        approve=approve,
    )
