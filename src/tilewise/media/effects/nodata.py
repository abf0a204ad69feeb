"""Filtering around holes: the samples that a nodata value or a mask says have no value.

`holes` is true at each hole. It has the pixels' rank, and one channel if all channels agree.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.files import FileError
from tilewise.media.picture import Picture, Pixels, cast

MaskedFilter = Callable[..., tuple[Pixels, Pixels]]
"""Takes filled pixels, their holes and a call's keywords; returns a result and its holes."""

_FAR = 1e18
"""Far from any real value, while its square is still a float32."""
_NUMPY_MODES: Any = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}
_WINDOWS_AT_ONCE = 1 << 20


def _equal(pixels: Pixels, nodata: float) -> Pixels:
    if pixels.dtype.kind != "f":
        return np.asarray(pixels == nodata)
    if 1e38 < abs(nodata) < 1e39:  # float32's end, printed to too few digits
        return np.asarray(np.isnan(pixels) | (pixels * np.sign(nodata) > np.float32(3.4028e38)))
    return np.asarray(np.isnan(pixels) | (pixels == nodata))


def _by_pixel(marked: Pixels, page: Picture) -> Pixels:
    """Marks a colour as nodata only if all its channels are: pure red has no holes."""
    if page.layout or marked.ndim < 3 or marked.shape[-1] > 4 or (page.has_bands > page.has_alpha):
        return marked
    return np.asarray(marked[..., : marked.shape[-1] - page.has_alpha].all(-1, keepdims=True))


def holes_in(pixels: Pixels, valid: Pixels | None, page: Picture) -> Pixels | None:
    holes = None if page.nodata is None else _by_pixel(_equal(pixels, page.nodata), page)
    if valid is not None:
        masked = ~valid.reshape(valid.shape + (1,) * (pixels.ndim - valid.ndim))
        holes = masked if holes is None else holes | masked
    return holes if holes is not None and holes.any() else None


def filled_with_any(pixels: Pixels, holes: Pixels) -> Pixels:
    """Fills the holes with any one valid value, or with 0 if there is none."""
    others = ~np.broadcast_to(holes, pixels.shape)
    value = pixels.flat[others.argmax()] if others.any() else pixels.dtype.type(0)
    return np.where(holes, value, pixels)


def filled(pixels: Pixels, holes: Pixels, axes: Sequence[int]) -> Pixels:
    """Fills each hole with the nearest value, by city blocks along `axes`; or with 0 if none."""
    unreached = sum(holes.shape[axis] for axis in axes)
    longest = max(holes.shape[axis] for axis in axes)
    integer = np.int32 if (unreached + longest + 1) * longest < 2**31 else np.int64
    distance = holes * integer(unreached)
    for axis in axes:
        size = holes.shape[axis]
        position = np.arange(size, dtype=integer).reshape(size, *[1] * (holes.ndim - axis - 1))
        # A distance and its source position share one number, so a running minimum has both.
        keys = distance * size + position
        before = np.minimum.accumulate(keys - position * size, axis) + position * size
        after = np.flip(np.minimum.accumulate(np.flip(keys + position * size, axis), axis), axis)
        distance, source = np.divmod(np.minimum(before, after - position * size), size)
        pixels = np.take_along_axis(pixels, source, axis)
    return np.where(distance < unreached, pixels, pixels.dtype.type(0))


def floats(pixels: Pixels) -> Pixels:
    return pixels.astype(np.promote_types(pixels.dtype, np.float32))


def unsharp(
    pixels: Pixels, holes: Pixels, sigma: float, amount: float, **keywords: Any
) -> tuple[Pixels, Pixels]:
    """An unsharp mask by normalized convolution. An `amount` of -1 gives the blur itself."""
    values, is_constant = floats(pixels), keywords.get("mode") == "constant"
    # Heights above the lowest round less, and flat ground stays exactly flat.
    base = 0 if is_constant else np.nan_to_num(min(max(0, values.min()), values.max()))
    beyond = {"cval": 1} if is_constant else {}
    weights = np.asarray(tw.gaussian((~holes).astype(values.dtype), sigma, **keywords, **beyond))
    sums = np.asarray(tw.gaussian(np.where(holes, 0, values - base), sigma, **keywords))
    means = np.divide(sums, weights, out=np.zeros_like(sums), where=~holes) + base
    return cast(means if amount == -1 else values + amount * (values - means), pixels.dtype), holes


def bilateral(pixels: Pixels, holes: Pixels, **arguments: Any) -> tuple[Pixels, Pixels]:
    """A bilateral filter that sets holes so far from other values that they get no weight."""
    result = np.asarray(tw.bilateral(np.where(holes, _FAR, floats(pixels)), **arguments))
    return cast(np.where(holes, pixels, result), pixels.dtype), holes


def median(pixels: Pixels, holes: Pixels, size: int, **keywords: Any) -> tuple[Pixels, Pixels]:
    """The median of valid values. Of an even count of integers it is the upper: a real class."""
    result, every = (
        np.array(tw.median(pixels, size, **keywords)),
        np.broadcast_to(holes, pixels.shape),
    )
    positions = np.nonzero(np.asarray(tw.dilate(holes, size, **keywords)) & ~every)
    axes, mode = spatial_axes(keywords.get("layout"), pixels.ndim), keywords.get("mode", "reflect")
    margins = [(size // 2,) * 2 if axis in axes else (0, 0) for axis in range(pixels.ndim)]
    values, missing = (
        np.lib.stride_tricks.sliding_window_view(
            np.pad(each, margins, _NUMPY_MODES.get(mode, mode)), [size] * len(axes), axes
        )
        for each in (pixels, every)
    )
    step = max(_WINDOWS_AT_ONCE // size ** len(axes), 1)
    for start in range(0, len(positions[0]), step):
        some = tuple(each[start : start + step] for each in positions)
        absent = missing[some].reshape(len(some[0]), -1)
        windows = values[some].reshape(absent.shape)
        ordered = np.sort(np.where(absent, windows.max(), windows))
        counts, rows = (~absent).sum(1), np.arange(len(absent))
        lower, upper = ordered[rows, (counts - 1) // 2], ordered[rows, counts // 2]
        result[some] = lower / 2 + upper / 2 if pixels.dtype.kind == "f" else upper
    return result, holes


def spatial_axes(layout: str | None, rank: int) -> tuple[int, ...]:
    letters = layout or ("W" if rank == 1 else "...HWC" if rank > 2 else "HW")
    letters = letters.removeprefix("...").rjust(rank, "N") if "." in letters else letters
    return tuple(axis for axis, letter in enumerate(letters[:rank]) if letter in "DHW")


def propagated_holes(apply: Callable[[Pixels], Pixels], pixels: Pixels, holes: Pixels) -> Pixels:
    """Finds the holes in the result of a function that moves pixels: wherever holes matter."""
    low, high = float(pixels.min()), float(pixels.max())
    far = cast(np.array([2 * low - high - 1, 2 * high - low + 1]), pixels.dtype)
    one, other = (apply(np.where(holes, each, pixels)) for each in far)
    moved = (one != other) & ~((one != one) & (other != other))
    if moved.all() and not holes.all():
        raise FileError(
            "the function carries its nodata to every pixel, as a mean of them all does"
        )
    return np.asarray(moved)


def value_for(nodata: float, dtype: np.dtype[Any], white: int | None) -> float:
    """Returns `nodata` if the type holds it, and otherwise NaN or the type's least value."""
    if dtype.kind == "f":
        return nodata if not abs(nodata) > 1.001 * float(np.finfo(dtype).max) else float("nan")
    limits = np.iinfo(dtype)
    fits = nodata.is_integer() and limits.min <= nodata <= (white or limits.max)
    return nodata if fits else float(limits.min)


def marked(
    result: Pixels, holes: Pixels | None, page: Picture, nodata: float
) -> tuple[Pixels, bool]:
    """Puts `nodata` in the holes and nowhere else. Also says whether a value had to move aside."""
    step: float = 1 if nodata <= 0 else -1
    if result.dtype.kind == "f":
        limits = np.finfo(result.dtype)
        nodata = float(np.clip(nodata, limits.min, limits.max)) if np.isfinite(nodata) else nodata
        step *= max(16 * float(limits.eps) * abs(nodata), float(limits.tiny))
    clashes = _by_pixel(result == nodata, page)
    clashes = clashes if holes is None else clashes & ~holes
    if is_moved := bool(clashes.any()):
        result = np.where(clashes, result.dtype.type(nodata + step), result)
    return (
        result if holes is None else np.where(holes, result.dtype.type(nodata), result)
    ), is_moved
