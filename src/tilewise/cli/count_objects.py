"""How `tilewise count` finds and measures the objects of one picture or volume."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.media.effects.samples import Sample
from tilewise.media.picture import Pixels

Columns = dict[str, Pixels]

_LUMA = np.array([0.2125, 0.7154, 0.0721], np.float32)
_STEPS = 16
"""In a pixel, of the distances that are split. Whole numbers let peaks be found exactly."""
_FARTHEST = 1 << 28
_POSITIONS = ("z", "y", "x"), ("front", "top", "left"), ("back", "bottom", "right")


@tw.fuse
def _blurred(grey: Any, is_valid: Any, sigma: float) -> Any:
    if is_valid is None:
        return tw.gaussian(grey * 1.0, sigma)
    weights = tw.gaussian(is_valid * 1.0, sigma)
    return tw.gaussian(np.where(is_valid, grey, 0) * 1.0, sigma) / weights


@tw.fuse
def _split(mask: Any, tolerance: int, connectivity: tw.Const) -> Any:
    """Floods from each peak of the distance that stands out by more than `tolerance`."""
    steps = np.minimum(tw.distance(mask) * _STEPS, _FARTHEST).astype(np.int32)
    heights = np.where(mask, steps, -2 * _FARTHEST).astype(np.int32)

    def lowered(levels: Any, drop: Any) -> Any:
        return tw.reconstruct((levels - drop).astype(np.int32), levels, connectivity=connectivity)

    domes = lowered(heights, tolerance)
    markers, _ = tw.label(mask & (domes > lowered(domes, 1)), connectivity)
    return tw.watershed(-steps, markers, mask, connectivity)


@dataclass(frozen=True)
class Counter:
    threshold: float | None
    dark: bool
    channel: int | None
    sigma: float
    fill_holes: bool
    split: bool
    tolerance: float
    min_area: int
    connectivity: int
    labelled: bool
    device: str

    def __call__(self, sample: Sample) -> tuple[Pixels, Columns]:
        """The labels, and a row for each."""
        grey, is_valid = self._one_channel(sample)
        options = {"layout": "DHW"[-grey.ndim :], "device": self.device}
        if self.labelled:
            labels, numbers = _as_labels(grey if is_valid is None else np.where(is_valid, grey, 0))
            table = tw.regions(labels, **options)
        else:
            labels, numbers = self._objects(grey, is_valid, **options), None
            table = tw.regions(labels, grey, **options)
        rows = np.flatnonzero(table["area"] >= self.min_area)
        kept = np.zeros(len(table["area"]) + 1, np.int64 if numbers is None else numbers.dtype)
        kept[rows + 1] = np.arange(len(rows)) + 1 if numbers is None else numbers[rows + 1]
        columns = {"label": kept[rows + 1], "area": table.pop("area")[rows]}
        positions = [*table.pop("centroid")[rows].T, *table.pop("bbox")[rows].T]
        names = [name for each in _POSITIONS for name in each[-grey.ndim :]]
        columns.update(zip(names, positions, strict=True))
        columns.update((name, column[rows]) for name, column in table.items())
        return _narrowed(kept).take(labels), columns

    def _one_channel(self, sample: Sample) -> tuple[Pixels, Pixels | None]:
        """The values, and where there are some, unless that is everywhere."""
        pixels, holes, count = sample.pixels, sample.holes, sample.pixels.shape[-1]
        if self.channel is not None:
            if self.channel >= count:
                raise tw.ArgumentError(f"it has {count} channel(s), and --channel counts from 0")
            pixels, holes = (each[..., self.channel, None] for each in (pixels, holes))
        elif sample.has_bands or (count > 1 and self.labelled):
            raise tw.ArgumentError(f"it has {count} channels; choose one with --channel")
        grey = pixels @ _LUMA if pixels.shape[-1] > 1 else pixels[..., 0]
        grey = grey.astype({"?": "u1", "e": "f4"}.get(grey.dtype.char, grey.dtype), copy=False)
        is_valid = ~(holes.any(-1) | np.isnan(grey))
        return grey, None if is_valid.all() else is_valid

    def _objects(self, grey: Pixels, is_valid: Pixels | None, **options: Any) -> Any:
        levels = _blurred(grey, is_valid, self.sigma, **options) if self.sigma else grey
        known = levels.ravel() if is_valid is None else levels[is_valid]
        threshold = self.threshold
        if threshold is None:
            threshold = tw.otsu(known, device=self.device).item() if known.size else 0
            if not (known > threshold).any():  # a flat picture has no dark objects either
                return np.zeros(grey.shape, np.int32)
        mask = levels <= np.float64(threshold) if self.dark else levels > np.float64(threshold)
        inside = True if is_valid is None else is_valid
        mask &= inside
        if self.fill_holes:
            mask = tw.fill_holes(mask, **options) & inside
        if self.split:
            tolerance = round(min(self.tolerance * _STEPS, _FARTHEST // 2))
            return _split(mask, tolerance, self.connectivity, **options)
        return tw.label(mask, self.connectivity, **options)[0]


def _as_labels(values: Pixels) -> tuple[Pixels, Pixels]:
    """Labels that are no greater than there are pixels, and the file's own number for each."""
    least, most = values.min(), values.max()
    is_whole = values.dtype.kind != "f" or (most < 2**63 and (values == np.floor(values)).all())
    if least < 0 or not is_whole:
        raise tw.ArgumentError("--labelled takes whole numbers from 0 up, and it has others")
    if most <= values.size:
        return values.astype(np.int32), np.arange(int(most) + 1)
    numbers = np.union1d(np.zeros(1, values.dtype), values)
    return numbers.searchsorted(values).astype(np.int32), numbers.astype(np.uint64)


def _narrowed(numbers: Pixels) -> Pixels:
    return numbers.astype(np.promote_types(np.min_scalar_type(numbers.max()), np.uint16))
