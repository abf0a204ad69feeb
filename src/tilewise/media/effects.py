"""Applying a function of pixels to an image file or a video."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media import alpha, formats, images
from tilewise.media.atomic import check_replaceable
from tilewise.media.failures import naming
from tilewise.media.formats import Format
from tilewise.media.picture import MAX_PIXELS, Picture, Pixels, full_scale
from tilewise.media.video import is_video, require_pyav

_WRITING = 0.25
"""How much of a progress bar is left for writing the file, as against one page."""


@dataclass(frozen=True)
class Effect:
    apply: Callable[..., Any]
    """Takes pixels, and the keywords `device` and `layout` where they are needed."""
    transparency: alpha.Treatment = alpha.filtered
    device: str = "auto"
    quality: int | None = None
    max_pixels: int = MAX_PIXELS


@tw.fuse
def _stored_like(img: Any, model: tw.Const) -> Any:
    return tw.cast(img * full_scale(model) if img.dtype == np.bool_ else img, model)


def is_supported(path: Path) -> bool:
    return path.suffix.lower() in formats.EXTENSIONS or is_video(path)


def filter_file(
    effect: Effect,
    source: Path,
    target: Path,
    report: Callable[[float], object],
    remark: Callable[[str], object],
) -> None:
    """`report` is told how much is done, from 0 to 1; `remark`, of what could not be kept."""
    if is_video(source):
        _filter_video(effect, source, target, report, remark)
        return
    pages = images.read_pages(source, effect.max_pixels)
    with naming(target):
        kind = formats.of_name(target)
        check_replaceable(target)
    for place, page in enumerate(pages):
        share = place / (len(pages) + _WRITING), (place + 1) / (len(pages) + _WRITING)
        with naming(source), tw.progress(report, share):
            pages[place] = _filter_page(effect, page, kind, remark)
    images.write_pages(target, pages, effect.quality)


def _filter_page(
    effect: Effect, page: Picture, kind: Format, remark: Callable[[str], object]
) -> Picture:
    def apply(pixels: Pixels) -> Pixels:
        spectral = {"layout": "HWC"} if page.native and page.channels > 4 else {}
        return np.asarray(_single(effect.apply(pixels, device=effect.device, **spectral)))

    before = page.pixels
    after, has_alpha = (
        effect.transparency(apply, before) if page.has_alpha else (apply(before), False)
    )
    has_alpha |= after.shape[2:] in ((2,), (4,)) and after.shape != before.shape
    if after.size and not kind.holds(after.dtype) and kind.holds(before.dtype):
        low, high, white = after.min(), after.max(), full_scale(before.dtype)
        if not -0.5 <= low <= high < white + 0.5:
            remark(
                f"values from {low:.6g} to {high:.6g} were clipped to {kind.name}'s 0 to {white}; "
                ".tif and .npy hold them all"
            )
        after = _stored_like(after, before.dtype, layout="N" * (after.ndim - 1) + "W")
    return page.with_pixels(after, has_alpha)


def _single(result: Any) -> Any:
    if isinstance(result, tuple):
        raise tw.ArgumentError(
            f"the function returns {len(result)} images, and a file holds one; "
            "return one, or a list of channels"
        )
    if not hasattr(result, "shape"):
        raise tw.ArgumentTypeError(f"the function returns {type(result).__name__}, not an image")
    return result


def _filter_video(
    effect: Effect,
    source: Path,
    target: Path,
    report: Callable[[float], object],
    remark: Callable[[str], object],
) -> None:
    with naming(source):
        require_pyav()
    from tilewise.media.video.pipeline import transcode

    def step(frame: Any, seconds: float) -> Any:
        result = _single(effect.apply(frame))
        return result if result.dtype == frame.dtype else _stored_like(result, frame.dtype)

    transcode(
        source,
        target,
        lambda device: step,
        device=effect.device,
        quality=effect.quality,
        max_pixels=effect.max_pixels,
        report=report,
        remark=remark,
    )
