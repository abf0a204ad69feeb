"""Reconstruction and the watershed, which both find the level at which a flood reaches each pixel.

In a watershed, each pixel then has a source: the neighbour that is flooded first. On a plateau that
is the way to the nearest pixel with a lower source. Pointer jumping follows sources to the markers.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import checked_connectivity, is_image, on_each_channel, spatial_axes
from tilewise.library.labels import seeded_components
from tilewise.library.paths import (
    FAR,
    Paths,
    centre_of,
    level_from,
    lowest_around,
    neighbours,
    steps_from,
    top_of,
)

_QUICK_ROUNDS = 24
"""Floods that take more rounds than this are likely to run along rows."""
_SEARCH_STEPS, _SEARCHES = 8, 8
"""Most plateaus are small, and a search in bytes crosses them for less than one round of sweeps."""
_NEAR_HOPS, _HOPS = 3, 2
"""The links that a pixel follows by stencils at first, and then by gathers in each launch."""


@tw.stencil
def _float_as_key(img: Any, sign: tw.Const) -> Any:
    """An integer in the same order. The two zeros are one, and NaN is the highest."""
    value = img[centre_of(img)] * float(sign)
    kind = np.dtype(f"i{max(img.dtype.itemsize, 4)}")
    bits, top = value.astype(f"f{kind.itemsize}").view(kind), int(np.iinfo(kind).max)
    return tw.cast(tw.where(tw.isnan(value), top, tw.where(bits < 0, -(bits & top), bits)), kind)


@tw.stencil
def _key_as_float(keys: Any, sign: tw.Const) -> Any:
    key = keys[centre_of(keys)]
    size = abs(key).astype(keys.dtype).view(f"f{keys.dtype.itemsize}")
    return tw.where(key * sign < 0, -size, size)


def _require_images(**images: Any) -> None:
    for name, each in images.items():
        if not is_image(each):
            raise tw.ArgumentTypeError(f"{name} must be an image, not a number or None")


def _is_float(dtype: Any) -> bool:
    return dtype.kind not in "biu"


def _common_type(*dtypes: Any) -> Any:
    return np.dtype(tw.float_type()) if any(map(_is_float, dtypes)) else np.result_type(*dtypes)


def _keys(img: Any, dtype: Any, sign: int = 1) -> Any:
    """Integers in the order of `sign * img`."""
    if _is_float(dtype):
        return _float_as_key(tw.cast(img, dtype), sign)
    keys = tw.cast(img, np.uint8 if dtype.kind == "b" else dtype)
    return keys if sign > 0 else tw.cast(~keys, dtype)


def _flooded(levels: Any, ground: Any, connectivity: int) -> Any:
    """For each pixel, the least over all paths to it of their highest ground or first level."""
    return Paths(level_from, connectivity).solved(levels, ground, _QUICK_ROUNDS)


@tw.fuse
def reconstruct(
    seed: Any, mask: Any, method: tw.Const = "dilation", connectivity: tw.Const = None
) -> Any:
    """Dilates `seed` under `mask` until nothing changes: scikit-image's `reconstruction`.

    By "erosion", it is eroded above `mask`. A seed beyond the mask is first clipped to it. Pixels
    are neighbours if they differ by one step on at most `connectivity` axes; by default, on any.
    The result has the inputs' type. A NaN in `mask` stays, and lets nothing through.

    >>> reconstruct(np.uint8([0, 5, 0, 0, 0]), np.uint8([7, 9, 2, 8, 1]))
    array([5, 5, 2, 2, 1], dtype=uint8)
    """
    if method not in ("dilation", "erosion"):
        raise tw.ArgumentError(f'method is "dilation" or "erosion", not {method!r}')
    _require_images(seed=seed, mask=mask)
    rank = len(spatial_axes(mask))
    steps = checked_connectivity(mask, rank if connectivity is None else connectivity)
    dtype = mask.dtype if seed.dtype == mask.dtype else _common_type(seed.dtype, mask.dtype)
    sign = 1 if method == "erosion" else -1
    if dtype.kind == "b":
        seed, mask = (seed, mask) if sign < 0 else (~seed, ~mask)
        seed = seed & mask
        mask = mask | seed  # which broadcasts it
        (kept,) = on_each_channel(lambda a, b: (seeded_components(a, b, steps),), mask, seed)
        return kept if sign < 0 else ~kept
    ground = _keys(mask, dtype, sign)
    first = tw.cast(np.maximum(_keys(seed, dtype, sign), ground), ground.dtype)
    levels = _flooded(first, ground, steps)
    if _is_float(dtype):
        return tw.cast(_key_as_float(levels, sign), dtype)
    return _keys(levels, dtype, sign)


def _bits(conditions: Sequence[Any]) -> Any:
    """Bit n is set if condition n holds."""
    terms = (tw.where(each, 1 << n, 0) for n, each in enumerate(conditions))
    return functools.reduce(operator.or_, terms)


@tw.stencil(mode="constant")
def _lowest(levels: Any, connectivity: tw.Const) -> Any:
    return lowest_around(levels, connectivity)


@tw.stencil(mode="nearest")
def _sources(levels: Any, below: Any, is_marked: Any, inside: Any, connectivity: tw.Const) -> Any:
    """The sources that are lower, and all the lowest neighbours, as bits.

    `below` is each pixel's lowest neighbour. A marker's source only shows that it has been reached.
    """
    here, offsets = centre_of(levels), neighbours(levels.ndim, connectivity)
    lowest, kind = lowest_around(levels, connectivity), np.min_scalar_type(1 << len(offsets) - 1)
    ways = tw.where(inside[here], _bits([levels[each] == lowest for each in offsets]), 0)
    beyond = [tw.where(levels[each] == lowest, below[each], top_of(levels)) for each in offsets]
    earliest = ways & _bits([each == min(beyond) for each in beyond])
    sources = tw.where(is_marked[here], 1, tw.where(lowest < levels[here], earliest, 0))
    return tw.cast(sources, kind), tw.cast(ways, kind)


@tw.stencil(mode="constant", cval=0)
def _searched(sources: Any, ways: Any, connectivity: tw.Const) -> Any:
    """One step of a breadth-first search, from the pixels that have a source."""
    here, offsets = centre_of(sources), neighbours(sources.ndim, connectivity)
    reached = _bits([sources[each] != 0 for each in offsets])
    return tw.where(sources[here] != 0, sources[here], reached & ways[here])


@tw.stencil(mode="nearest")
def _nearer(sources: Any, ways: Any, steps: Any, connectivity: tw.Const) -> Any:
    here, offsets = centre_of(sources), neighbours(sources.ndim, connectivity)
    nearer = _bits([steps[each] < steps[here] for each in offsets])
    return tw.where(sources[here] != 0, sources[here], nearer & ways[here])


def _across_plateaus(sources: Any, ways: Any, connectivity: int) -> Any:
    """Gives the pixels of a plateau sources, which lead to the nearest that has one already."""

    def is_done(sources: Any) -> Any:
        return (_searched(sources, ways, connectivity) == sources).all()

    def search(sources: Any, ways: Any) -> Any:
        return tw.iterate(_searched, _SEARCH_STEPS, sources, ways, connectivity)

    def all_at_once(sources: Any, ways: Any) -> Any:
        steps = np.where(sources != 0, 0, FAR).astype(np.int32)
        steps = Paths(steps_from, connectivity).solved(steps, ways)
        return _nearer(sources, ways, steps, connectivity)

    sources = tw.iterate(search, _SEARCHES, sources, ways, until=lambda _, new: is_done(new))
    return tw.iterate(all_at_once, 1, sources, ways, until=is_done)


def _first_of(bits: Any, choices: Sequence[Any], otherwise: Any) -> Any:
    for number, choice in reversed([*enumerate(choices)]):
        otherwise = tw.where(bits & 1 << number != 0, choice, otherwise)
    return otherwise


def _widths(img: Any) -> list[Any]:
    """The bits of a link that hold the position on each axis. They spare it a division."""
    return [tw.clip((np.float32(n - 1).view(np.int32) >> 23) - 126, 0, 31) for n in img.shape]


def _at(img: Any, link: Any, widths: Sequence[Any]) -> Any:
    if np.ndim(link):  # each channel has a link of its own
        pixels = enumerate(_at(img, each, widths) for each in link)
        return np.array([each[n % len(each)] if np.ndim(each) else each for n, each in pixels])
    position = []
    for width in widths[:0:-1]:
        rest = link >> width
        position.append((link - (rest << width).astype(link.dtype)).astype(link.dtype))
        link = rest
    return img.at(link, *position[::-1])


@tw.stencil
def _links(sources: Any, is_marked: Any, connectivity: tw.Const, kind: tw.Const) -> Any:
    """The position of each pixel's first source; or for the end of a path, ~ its own."""
    here, offsets = centre_of(sources), neighbours(sources.ndim, connectivity)
    widths = _widths(sources)

    def packed(position: Sequence[Any]) -> Any:
        link = kind(position[0])
        for each, width in zip(position[1:], widths[1:], strict=True):
            link = kind(kind(link << width) + each)
        return link

    own, bits = packed(tw.position()), tw.where(is_marked[here], 0, sources[here])
    return tw.cast(_first_of(bits, [kind(own + packed(each)) for each in offsets], ~own), kind)


@tw.stencil(mode="nearest")
def _of_source(links: Any, sources: Any, connectivity: tw.Const) -> Any:
    """The link of each pixel's first source, which leads one pixel further than its own."""
    here, offsets = centre_of(links), neighbours(links.ndim, connectivity)
    bits = tw.where(links[here] < 0, 0, sources[here])
    return _first_of(bits, [links[each] for each in offsets], links[here])


@tw.stencil(mode="nearest")
def _followed(links: Any) -> Any:
    link, widths = links[centre_of(links)], _widths(links)
    for _ in range(_HOPS):
        link = tw.rarely(link >= 0, _at(links, link, widths), link)
    return link


def _ends_of_paths(sources: Any, is_marked: Any, connectivity: int) -> Any:
    is_small = tw.decide(math.prod(sources.shape) <= 1 << 31 - len(sources.shape))
    links = _links(sources, is_marked, connectivity, np.int32 if is_small else np.int64)
    for _ in range(_NEAR_HOPS):
        links = _of_source(links, sources, connectivity)
    return tw.iterate(_followed, None, links, until=lambda _, new: (new < 0).all())


@tw.stencil(mode="nearest")
def _label_at_the_end(links: Any, markers: Any, inside: Any) -> Any:
    here = centre_of(links)
    end = (~links[here]).astype(links.dtype)
    return tw.rarely(inside[here], _at(markers, end, _widths(links)), 0)


@tw.fuse
def watershed(img: Any, markers: Any, mask: Any = None, connectivity: tw.Const = 1) -> Any:
    """Floods `img` from its nonzero `markers`, and gives each pixel the marker that reaches it.

    Where `img` has no equal values, this is scikit-image's `watershed`. A pixel takes the label of
    the neighbour that is flooded at the lowest level. Across a plateau or a filled basin, it takes
    that of the nearest way in, counted in steps. Of equal lower neighbours, it takes the one with
    the lowest neighbour of its own. Any other tie goes to the nearer neighbour, and then to the
    first in C order. Pixels outside `mask`, or cut off by it, are 0. NaN is flooded last.

    >>> watershed(np.array([0, 1, 5, 2, 2, 2, 2, 2]), np.int32([1, 0, 0, 2, 0, 0, 0, 3]))
    array([1, 1, 1, 2, 2, 2, 3, 3], dtype=int32)
    """
    _require_images(img=img, markers=markers, mask=img if mask is None else mask)
    steps = checked_connectivity(img, connectivity)
    if _is_float(markers.dtype):
        raise tw.ArgumentTypeError(f"markers must hold integers, not {markers.dtype}")
    inside = np.ones_like(markers, bool) if mask is None else mask != 0
    is_marked, keys = (markers != 0) & inside, _keys(img, img.dtype)
    ground = tw.cast(np.where(inside, keys, top_of(keys)), keys.dtype)
    first = tw.cast(np.where(is_marked, keys, top_of(keys)), keys.dtype)
    levels = _flooded(first, ground, steps)
    below = _lowest(levels, steps, cval=top_of(levels))
    sources, ways = _sources(levels, below, is_marked, inside, steps)
    sources = _across_plateaus(sources, ways, steps)
    links = _ends_of_paths(sources, is_marked, steps)
    return tw.cast(_label_at_the_end(links, markers, inside), markers.dtype)
