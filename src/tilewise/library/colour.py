"""Lookup tables, and colour grading through them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import CHANNELS, along, check_tables, spatial_axes

_Triple = tuple[float, float, float]
_UNIT = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)


def _between_entries(entry: Any, place: Any, length: Any) -> Any:
    """Interpolates `entry(index)` linearly at the float position `place`."""
    place = tw.clip(place, 0, length - 1)
    index, fraction = int(place), place - tw.floor(place)
    low, high = entry(index), entry(index + 1)
    # An infinite neighbour with no weight must not spread.
    return tw.where(fraction == 0, low, low * (1 - fraction) + high * fraction)


def _has_fraction(index: Any) -> bool:
    """Whether an index is fractional. An integer stage is not, though it may be held as a float."""
    return bool((index // 1).dtype.kind == "f")


@tw.stencil
def _lookup(index: Any, table: tw.Table) -> Any:
    place = index[along(index, 0, 0)]
    if _has_fraction(place):
        return _between_entries(table.__getitem__, place, table.shape[0])
    return table[place]


@tw.fuse
def lookup(table: tw.Table, index: Any) -> Any:
    """`table[index]`, clamped to the table's ends. A float index interpolates.

    The rows of a 2-D table become channels.

    >>> lookup(np.array([10, 20, 40], np.uint8), np.array([2, 0, 9], np.uint8))
    array([40, 10, 40], dtype=uint8)
    >>> lookup([10, 20, 40], [0.5, 1.25])
    array([15., 25.])
    """
    spatial_axes(index)
    check_tables(table=table)
    if table.ndim > 2 or (table.ndim == 2 and "C" in index.layout):
        raise tw.ArgumentError(
            "lookup takes a 1-D table, or a 2-D one and an index without channels; got "
            f"{table.ndim} axes and an index of layout {index.layout}"
        )
    found = _lookup(index, table)
    interpolated = _has_fraction(index) and table.dtype.kind != "f"
    return found if interpolated else tw.stored_as(found, table.dtype)


@dataclass(frozen=True, eq=False)
class Cube:
    """A colour transform: a curve for each channel, then a 3-D table. Either may be None.

    `curves` has shape (n, 3) and `table` (n, n, n, 3), indexed by blue, green, then red. Each
    domain gives the least and the greatest input of each channel.
    """

    table: Any = field(default=None, repr=False)
    curves: Any = field(default=None, repr=False)
    table_domain: tuple[_Triple, _Triple] = _UNIT
    curves_domain: tuple[_Triple, _Triple] = _UNIT
    title: str = ""

    def __post_init__(self) -> None:
        if self.table is None and self.curves is None:
            raise tw.ArgumentError("a Cube needs a table, curves, or both")
        for name, rank in (("table", 3), ("curves", 1)):
            if getattr(self, name) is not None:
                # A read-only copy, since compiled functions hold on to its contents.
                entries = self._numbers(name, np.float32)
                entries.flags.writeable = False
                if entries.shape != (len(entries),) * rank + (3,) or len(entries) < 2:
                    shape = ", ".join("n" * rank)
                    raise tw.ArgumentError(
                        f"{name} must have shape ({shape}, 3) with n at least 2, "
                        f"not {entries.shape}"
                    )
                object.__setattr__(self, name, entries)
            domain = self._numbers(f"{name}_domain", float)
            usable = domain.shape == (2, 3) and np.isfinite(domain).all()
            if not (usable and (domain[0] < domain[1]).all()):
                raise tw.ArgumentError(
                    f"{name}_domain must be three minima, then three maxima above them"
                )
            object.__setattr__(self, f"{name}_domain", tuple(map(tuple, domain.tolist())))

    def _numbers(self, name: str, dtype: Any) -> Any:
        try:
            return np.array(getattr(self, name), dtype, ndmin=1)
        except (TypeError, ValueError, OverflowError) as error:
            raise tw.ArgumentError(f"{name} must be an array of numbers: {error}") from None


def _placement(domain: Any, length: int, full_scale: float) -> list[list[float]]:
    """For each channel, the scale and offset that take a value to its position in a table."""
    scales = [(length - 1) / (high - low) for low, high in zip(*domain, strict=True)]
    return [
        [scale / full_scale, -low * scale] for scale, low in zip(scales, domain[0], strict=True)
    ]


@tw.stencil
def _apply_curves(img: Any, curves: tw.Table, placement: tw.Table) -> Any:
    def through(channel: int) -> Any:
        place = img[along(img, 0, 0)][channel] * placement[channel, 0] + placement[channel, 1]
        return _between_entries(lambda index: curves[index, channel], place, curves.shape[0])

    return [through(channel) for channel in range(3)]


def _tetrahedral(corner: Any, steps: list[int], red: Any, green: Any, blue: Any) -> Any:
    """Interpolates between opposite corners, along the axis of the greatest fraction first."""
    most, least = max(red, green, blue), min(red, green, blue)
    middle = max(min(red, green), min(max(red, green), blue))
    first = tw.where(red == most, steps[0], tw.where(green == most, steps[1], steps[2]))
    last = tw.where(blue == least, steps[2], tw.where(green == least, steps[1], steps[0]))
    return (
        corner(0) * (1 - most)
        + corner(first) * (most - middle)
        + corner(sum(steps) - last) * (middle - least)
        + corner(sum(steps)) * least
    )


def _trilinear(corner: Any, steps: list[int], *fractions: Any) -> Any:
    if not fractions:
        return corner(0)
    near = _trilinear(corner, steps[1:], *fractions[1:])
    far = _trilinear(lambda offset: corner(offset + steps[0]), steps[1:], *fractions[1:])
    return tw.lerp(near, far, fractions[0])


_INTERPOLATIONS = {"tetrahedral": _tetrahedral, "trilinear": _trilinear}


@tw.stencil
def _apply_table(
    img: Any, rows: tw.Table, size: tw.Const, placement: tw.Table, how: tw.Const
) -> Any:
    steps, start, fractions = [1, size, size * size], 0, []
    for channel in range(3):
        place = img[along(img, 0, 0)][channel] * placement[channel, 0] + placement[channel, 1]
        place = tw.clip(place, 0, size - 1)
        cell = tw.clip(int(place), 0, size - 2)
        start += cell * steps[channel]
        fractions.append(place - cell)
    return how(lambda offset: rows[start + offset], steps, *fractions)


@tw.fuse
def grade(img: Any, cube: tw.Const, interpolation: tw.Const = "tetrahedral") -> Any:
    """Passes RGB or RGBA pixels through a `Cube`. An integer type's range spans its 0 to 1.

    `interpolation` may also be "trilinear". Alpha is kept.

    >>> negative = Cube(curves=[[1, 1, 1], [0, 0, 0]])
    >>> grade(np.array([[[255, 0, 55]]], np.uint8), negative)
    array([[[  0, 255, 200]]], dtype=uint8)
    """
    spatial_axes(img)
    if not isinstance(cube, Cube):
        raise tw.ArgumentTypeError(
            f"grade takes what tw.read_cube(path) gives, not a {type(cube).__name__}"
        )
    if not isinstance(interpolation, str) or interpolation not in _INTERPOLATIONS:
        raise tw.ArgumentError(
            f'interpolation is "tetrahedral" or "trilinear", not {interpolation!r}'
        )
    channels = np.size(img, CHANNELS)
    if channels not in (3, 4):
        raise tw.ArgumentError(f"grade takes RGB or RGBA, but this image has {channels} channel(s)")
    if img.dtype.itemsize > 2 and img.dtype.kind in "iu" and tw.bounds(img)[1] < 1 << 30:
        raise tw.ArgumentError(
            f"grade would take the greatest {img.dtype} for white, as arithmetic has widened this "
            "image; give its type, as in tw.cast(img, np.uint8)"
        )
    full_scale = float(np.iinfo(img.dtype).max) if img.dtype.kind in "iu" else 1.0
    colour, scale = img, full_scale
    if cube.curves is not None:
        placement = _placement(cube.curves_domain, len(cube.curves), scale)
        colour, scale = _apply_curves(colour, cube.curves, placement), 1.0
    if cube.table is not None:
        size, how = len(cube.table), _INTERPOLATIONS[interpolation]
        placement = _placement(cube.table_domain, size, scale)
        colour = _apply_table(colour, cube.table.reshape(-1, 3), size, placement, how)
    graded, alpha = (
        np.unstack(colour * full_scale, axis=CHANNELS),
        np.unstack(img, axis=CHANNELS)[3:],
    )
    return tw.stored_as([*graded, *alpha], img.dtype)
