"""Applying a function of pixels to an image file or a video."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media import alpha, formats, images
from tilewise.media.atomic import check_replaceable, is_same_file
from tilewise.media.failures import FileError, naming
from tilewise.media.picture import MAX_PIXELS, Picture, Pixels
from tilewise.media.storing import Store
from tilewise.media.video import is_video, require_pyav

_WRITING = 0.25
"""How much of a progress bar is left for writing the file, as against one page."""


@dataclass(frozen=True)
class Effect:
    apply: Callable[..., Any]
    """Takes pixels, and the keywords `device` and `layout` where they are needed."""
    transparency: alpha.Treatment = alpha.filtered
    saturates: bool = True
    """Whether it means its result to be in the input's type, as a library filter does."""
    device: str = "auto"
    quality: int | None = None
    max_pixels: int = MAX_PIXELS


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
    store = Store(kind.holds)
    for place, page in enumerate(pages):
        share = place / (len(pages) + _WRITING), (place + 1) / (len(pages) + _WRITING)
        with naming(source), tw.progress(report, share):
            pages[place] = _filter_page(effect, page, store)
    loss = _loss(effect, store, source, target)
    images.write_pages(target, pages, effect.quality)
    if loss:
        hint = " with --keep-alpha" * (pages[0].has_alpha and effect.transparency is alpha.filtered)
        remark(f"{loss}; .tif and .npy hold the result as it is{hint}")
    if left_out := kind.leaves_out(pages[0]):
        remark(f"{kind.name} is written without the {' and '.join(left_out)}")


def _loss(effect: Effect, store: Store, source: Path, target: Path) -> str | None:
    """What storing the result loses. That is refused if the input would be gone too."""
    loss = None if effect.saturates else store.loss()
    with naming(target):
        if loss and is_same_file(source, target):
            raise FileError(
                f"it is left as it was: {loss}; write another file, or give the function a dtype"
            )
    return loss


def _filter_page(effect: Effect, page: Picture, store: Store) -> Picture:
    def apply(pixels: Pixels) -> Pixels:
        spectral = {"layout": "HWC"} if page.native and page.channels > 4 else {}
        return np.asarray(_single(effect.apply(pixels, device=effect.device, **spectral)))

    before = page.pixels
    if page.has_alpha:
        after, has_alpha = effect.transparency(apply, before, store)
    else:
        after, has_alpha = store.fitted(apply(before), before.dtype), False
    has_alpha |= after.shape[2:] in ((2,), (4,)) and after.shape[2:] != before.shape[2:]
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

    store = Store(lambda dtype: False)

    def step(frame: Any, seconds: float) -> Any:
        return store.converted(_single(effect.apply(frame)), frame.dtype)

    transcode(
        source,
        target,
        lambda device: step,
        device=effect.device,
        quality=effect.quality,
        max_pixels=effect.max_pixels,
        report=report,
        remark=remark,
        approve=lambda: _loss(effect, store, source, target),
    )
    if loss := _loss(effect, store, source, target):
        remark(loss)
