"""Applying a function to pictures, with care for their depth, transparency and nodata."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

import tilewise as tw
from tilewise.media import alpha
from tilewise.media.chunked import Slices
from tilewise.media.effects import nodata
from tilewise.media.effects.depth import DepthConverter, Levels
from tilewise.media.effects.resizing import Resizing
from tilewise.media.output import Encoding
from tilewise.media.picture import MAX_PIXELS, Picture, Pixels, full_scale

if TYPE_CHECKING:
    from tilewise.call.streaming import BlockHalo

_BOOL_NODATA = 127.0
"""Between false and true."""


@dataclass(frozen=True)
class ImageEffect:
    apply: Callable[..., Any]
    """Takes pixels, and a call's keywords."""
    transparency: alpha.Treatment | None = alpha.filtered
    """How alpha is handled. None chooses a treatment to suit the function."""
    masked_apply: nodata.MaskedFilter | None = None
    """The same filter, with holes left out of its windows. If None, holes are filled first."""
    saturates: bool = True
    """Whether the result is meant to be in the input's type, as a library filter's is."""
    is_linear: bool = False
    """Whether the results are weighted means of each channel, with weights that add up to 1."""
    is_tonal: bool = False
    """Whether the function needs true colours, whose white is their type's."""
    mode: str | None = None
    layout: str | None = None
    span: tuple[float, float] | None = None
    """The values of the result that are stored as black and white."""
    keeps_indices: bool = False
    device: str = "auto"
    encoding: Encoding = field(default_factory=Encoding)
    max_pixels: int = MAX_PIXELS

    @property
    def resizing(self) -> Resizing | None:
        """The function, if it is known to scale the whole picture."""
        return self.apply if isinstance(self.apply, Resizing) else None

    def resizing_with(self, **changes: Any) -> "ImageEffect":
        if not self.resizing:
            return self
        changed = dataclasses.replace(self.resizing, **changes)
        return dataclasses.replace(self, apply=changed, masked_apply=changed.around_holes)


class Filter:
    """Applies one effect to one file's pages, blocks or frames."""

    def __init__(
        self, effect: ImageEffect, converter: DepthConverter, marks_nodata: bool = False
    ) -> None:
        self.effect, self.converter, self._marks_nodata = effect, converter, marks_nodata
        self.treatment = effect.transparency
        self._declared: np.dtype[Any] | None = None
        self.halos: list[BlockHalo | None] | None = None
        """If this is a list, each call of the function appends its halo."""
        self._narrower_types: dict[Hashable, np.dtype[Any]] = {}
        self._known_halos: dict[Hashable, BlockHalo | None] = {}

    def layout_of(self, page: Picture) -> str | None:
        is_spectral = page.has_bands and page.channels > 4
        return self.effect.layout or page.layout or ("HWC" if is_spectral else None)

    def __call__(self, page: Picture, is_opaque: bool = False, core: Slices = ()) -> Picture:
        """Filters a page, or a block's `core`. `is_opaque` says that alpha may be ignored."""
        effect, layout = self.effect, self.layout_of(page)
        known = {"device": effect.device, "mode": effect.mode, "layout": layout}
        keywords = {name: value for name, value in known.items() if value}
        axes = nodata.spatial_axes(layout, page.pixels.ndim)
        pixels, holes = page.pixels, nodata.holes_in(page.pixels, page.valid, page)
        if holes is not None and effect.masked_apply and not page.has_alpha:
            pixels = nodata.filled_with_any(pixels, holes)
        elif holes is not None:
            pixels = nodata.filled(pixels, holes, axes)
        levels = Levels.of(pixels.dtype, page.white)
        if not effect.saturates or effect.is_linear or effect.is_tonal:
            pixels, levels = self.converter.at_depth(pixels, levels, only_deeper=effect.saturates)
        call: alpha.PixelFunction = functools.partial(self._call, levels.dtype, keywords)
        result_holes = holes

        def apply(source: Pixels) -> Pixels:
            nonlocal result_holes
            if holes is None:
                return call(source)
            aligned = _aligned(holes, source, axes)
            result, result_holes = self._around_holes(call, source, aligned, keywords)
            return result

        result, opacity = self._with_alpha(apply, call, pixels, page.has_alpha, is_opaque)
        result_holes = None if result_holes is None else _aligned(result_holes, result, axes)
        if core:
            result, page = result[core], page.replace(pixels=page.pixels[core])
            result_holes, opacity = (
                None if each is None else each[core] for each in (result_holes, opacity)
            )
        output = self._stored(page, result, result_holes, levels, pixels)
        if opacity is not None:
            joined = alpha.joined(output.pixels, opacity, pixels.dtype, pixels.ndim)
            output = output.replace(pixels=joined)
        return _with_channel_roles(output, page, max(axes, default=0) + 1, opacity is not None)

    def _stored(
        self, page: Picture, result: Any, holes: Pixels | None, levels: Levels, source: Any
    ) -> Picture:
        if holes is not None:  # so that the result's range is that of its values
            result = nodata.filled_with_any(result, holes)
        is_mask = result.dtype == np.bool_
        if is_mask and (page.has_alpha or page.nodata is not None):
            result, levels = result * np.uint8(255), Levels.of(np.dtype(np.uint8))
        source = None if self.effect.saturates or is_mask else source
        result, stored = self.converter.fitted(result, levels, source, self._declared)
        page = page.replace(white=stored.white if stored != Levels.of(stored.dtype) else None)
        return self._with_holes(page, result, holes, is_mask)

    def _with_alpha(
        self,
        apply: alpha.PixelFunction,
        call: alpha.PixelFunction,
        pixels: Any,
        has_alpha: bool,
        is_opaque: bool,
    ) -> alpha.Split:
        if not has_alpha:
            return apply(pixels), None
        if is_opaque and self.effect.resizing:
            colours = apply(alpha.colours_of(pixels))
            size = colours.shape[: pixels.ndim - 1]
            return colours, np.full(size, full_scale(pixels.dtype), pixels.dtype)
        if is_opaque:
            return alpha.opaque(apply, pixels)
        self.treatment = self.treatment or alpha.suited_to(call, pixels)
        return self.treatment(apply, pixels)

    def _call(self, like: np.dtype[Any], keywords: dict[str, Any], pixels: Any) -> Any:
        """Calls the function. A result narrower than `like` is taken before its lossy cast."""
        apply = functools.partial(self.effect.apply, pixels, **keywords)
        if self.halos is not None:
            self.halos.append(self._halo(pixels, keywords))
        key = like, _signature(pixels, keywords)
        if key not in self._narrower_types:  # only a call shows the result's type
            result = _checked_result(apply())
            is_narrower = like.kind == "f" or like.itemsize > result.dtype.itemsize
            if not self.effect.saturates and result.dtype in (np.uint8, np.uint16) and is_narrower:
                self._narrower_types[key] = result.dtype
        self._declared = self._narrower_types.get(key)
        if self._declared is not None:
            result = apply(dtype=np.float32)
        return np.asarray(result) if isinstance(pixels, np.ndarray) else result

    def _halo(self, pixels: Any, keywords: dict[str, Any]) -> "BlockHalo | None":
        from tilewise.call.streaming import halo_of

        call = functools.partial(self.effect.apply, pixels, **keywords)  # flattens nested partials
        key = _signature(pixels, keywords)
        if key not in self._known_halos and isinstance(call.func, tw.Function):
            self._known_halos[key] = halo_of(call.func, call.args, call.keywords)
        return self._known_halos.get(key)

    def _around_holes(
        self, call: alpha.PixelFunction, pixels: Pixels, holes: Pixels, keywords: dict[str, Any]
    ) -> tuple[Pixels, Pixels]:
        if self.effect.masked_apply and self.halos is None:
            return self.effect.masked_apply(pixels, holes, **keywords)
        result = call(pixels)
        if self._halo(pixels, keywords):
            return result, holes
        return result, nodata.propagated_holes(call, pixels, holes)

    def _with_holes(
        self, page: Picture, result: Pixels, holes: Pixels | None, is_mask: bool
    ) -> Picture:
        if page.valid is not None:
            valid = np.ones(result.shape[:2], bool)
            if holes is not None:
                valid &= ~holes.reshape(*valid.shape, -1).all(-1)
                if (result.shape, result.dtype) == (page.pixels.shape, page.pixels.dtype):
                    result = np.where(holes, page.pixels, result)
            page = page.replace(valid=valid)
        if page.nodata is None:
            return page.replace(pixels=result)
        value = nodata.value_for(page.nodata, result.dtype, page.white)
        value = _BOOL_NODATA if is_mask and value in (0, 255) and self._marks_nodata else value
        if not self._marks_nodata:
            blank = result.dtype.type(value)
            return page.replace(pixels=result if holes is None else np.where(holes, blank, result))
        colours = page.replace(has_alpha=False, has_bands=page.has_bands and not page.has_alpha)
        result, is_moved = nodata.marked(result, holes, colours, value)
        if is_moved:
            loss = f"results equal to the nodata value {value:g}, moved one step"
            self.converter.lost[loss] = None
        return page.replace(pixels=result, nodata=value)


def _with_channel_roles(output: Picture, page: Picture, rank: int, has_alpha: bool) -> Picture:
    """Marks the result's channels, which follow `rank` axes, as colours, bands or alpha."""
    channels = output.pixels.shape[rank:]
    are_new = channels != page.pixels.shape[rank:]
    if page.palette is not None and (are_new or output.pixels.dtype != page.pixels.dtype):
        output = output.losing("the palette, since the type changed", palette=None)
    output = output.replace(has_bands=page.has_bands and not (are_new and channels in ((), (3,))))
    gains_alpha = are_new and channels in ((2,), (4,)) and not output.has_bands
    return output.with_pixels(output.pixels, has_alpha or gains_alpha)


def _aligned(holes: Pixels, pixels: Pixels, axes: tuple[int, ...]) -> Pixels:
    """Adapts `holes` to pixels that may have another number of channels."""
    if holes.ndim == pixels.ndim and holes.shape[-1] in (1, pixels.shape[-1]):
        return holes
    rank = max(axes) + 1
    flat: Any = holes.any(-1) if holes.ndim > rank else holes
    return np.asarray(flat[..., None] if pixels.ndim > rank else flat)


def _signature(pixels: Any, keywords: dict[str, Any]) -> Hashable:
    return pixels.dtype, pixels.shape, *keywords.items()


def _checked_result(result: Any) -> Any:
    if isinstance(result, tuple):
        raise tw.ArgumentError(
            f"the function returns {len(result)} images, and a file holds one; "
            "return one, or a list of channels"
        )
    if not hasattr(result, "shape"):
        raise tw.ArgumentTypeError(f"the function returns {type(result).__name__}, not an image")
    return result
