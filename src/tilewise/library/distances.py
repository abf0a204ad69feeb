"""The exact Euclidean distance transform, one axis at a time.

Along the first axis, the nearest background is a bit of the pixel's own band, or else comes from a
scan of the bands each way. Along each other axis, a position `x` then takes the least of
`squares[site] + (x - site) ** 2`. The best site never moves back as `x` advances, so a line is
solved from coarse to fine: each run of positions tries only the sites between the answers at its
two ends. Every level thus visits a line's sites about once, wherever the background is, and the
positions of a run share their loop as a vector's lanes do.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import per_axis, spatial_axes

_BAND = 16
"""The pixels along the first axis whose background is the bits of one word."""
_RUN = 16
"""The positions that try the same sites, and the ratio of one level's stride to the next's."""
_CHUNK = 8
"""The sites that are tried together. A coarse level notes only which chunk held the best."""
_TILE, _MOST_LINES = 4096, 32
"""The pixels in a tile, unless one line has more, and the most lines that make those up."""
_PADDING = 4
"""Puts neighbouring lines in different banks of a GPU's threadgroup memory."""
_FEWEST_COLUMNS = 8
"""A tile of fewer columns wastes so much of each cache line that it pays to transpose."""
_LONG, _OBLONG = 8192, 16
"""An axis is scanned, and not held in tiles, if it is this long and this many times the first."""
_WIDEST_RATIO = 1e9
"""Between two spacings, so that float32 holds the square of any distance in units of either."""


def _beyond(kind: Any) -> Any:
    """What stands for no background: more than any real value, and with room to add one."""
    return math.inf if np.dtype(kind).kind == "f" else 1 << 8 * np.dtype(kind).itemsize - 2


def _moved(axis: int, position: Any) -> list[Any]:
    return [position if each == axis else at for each, at in enumerate(tw.position())]


def _highest_bit(word: Any) -> Any:
    return tw.clip((np.float32(word).view(np.int32) >> 23) - 127, 0, _BAND - 1)


def _lowest_bit(word: Any) -> Any:
    return _highest_bit(word & -word)


@tw.stencil(mode="nearest")
def _background_bits(mask: Any, axis: tw.Const) -> Any:
    start = tw.position()[axis] * _BAND
    bits = (tw.where(mask.at(*_moved(axis, start + n)) == 0, 1 << n, 0) for n in range(_BAND))
    return tw.cast(sum(bits), np.uint16)


@tw.stencil
def _ends(bits: Any, axis: tw.Const, kind: tw.Const) -> Any:
    """The positions of each band's first and last background."""
    word, start = bits[(0,) * bits.ndim], tw.position()[axis] * _BAND
    first = tw.where(word != 0, start + _lowest_bit(word), _beyond(kind))
    return tw.cast(first, kind), tw.cast(tw.where(word != 0, start + _highest_bit(word), -1), kind)


@tw.stencil(mode="nearest")
def _gaps(bits: Any, before: Any, after: Any, axis: tw.Const, kind: tw.Const) -> Any:
    at, none = tw.position()[axis], _beyond(kind)
    word, last, first = (each.at(*_moved(axis, at // _BAND)) for each in (bits, before, after))
    bit = at % _BAND
    behind, ahead = word & (2 << bit) - 1, word >> bit
    back = tw.where(behind != 0, bit - _highest_bit(behind), tw.where(last < 0, none, at - last))
    on = tw.where(ahead != 0, _lowest_bit(ahead), tw.where(first >= none, none, first - at))
    return tw.cast(tw.minimum(back, on), kind)


def _gaps_along(mask: Any, axis: int, kind: Any) -> Any:
    """The steps along `axis` to the nearest background."""
    number, bands = spatial_axes(mask)[axis], list(mask.shape)
    bands[axis] = (bands[axis] + _BAND - 1) // _BAND
    bits = _background_bits(mask, axis, shape=tuple(bands))
    first, last = _ends(bits, axis, kind)
    after = np.flip(tw.scan(np.flip(first, number), "min", number, True), number)
    return _gaps(bits, tw.scan(last, "max", number, True), after, axis, kind, shape=mask.shape)


def _lesser(a: Any, b: Any) -> Any:
    return tw.where(a < b, a, b) if a.dtype.kind == "f" else tw.minimum(a, b)  # neither is NaN


def _prepared(square: Any, n: Any, kind: Any) -> Any:
    """What `_least_in` needs of the `n`th site of a chunk."""
    return square if np.dtype(kind).kind == "f" else kind(square + n * n)


def _least_in(chunk: Any, offset: Any) -> Any:
    """The least square at a position that is `offset` past the start of a chunk of sites."""
    kind, is_float = chunk.dtype.type, chunk.dtype.kind == "f"
    if is_float:
        terms = [(offset - n) * (offset - n) + chunk[n] for n in range(_CHUNK)]
    else:  # nothing rounds, so the square can be multiplied out
        terms = [kind(chunk[n] + kind(offset * (-2 * n))) for n in range(_CHUNK)]
    while len(terms) > 1:
        terms = [*map(_lesser, terms[::2], terms[1::2])]
    return terms[0] if is_float else kind(terms[0] + kind(offset * offset))


def _search(sites: Any, at: Any, first: Any, last: Any) -> tuple[Any, Any]:
    """The least square at a position among some chunks, and the first chunk that gives it."""
    kind = sites.dtype.type
    least, best = kind(_beyond(kind)), first
    for chunk in range(first, last + 1):
        square = _least_in(sites[chunk], kind(at - chunk * _CHUNK))
        best = tw.where(square < least, chunk, best)
        least = _lesser(square, least)
    return least, best


def _refined(sites: Any, length: Any, coarser: Any, stride: int) -> Any:
    """The best chunk at every `stride`th position; or at a stride of 1, the least square."""
    lines, chunks, _ = sites.shape
    count = (chunks - 1) * _CHUNK // stride
    run = count if coarser is None else _RUN
    found = tw.local((lines, count + _PADDING), sites.dtype if stride == 1 else np.int32)
    for block, line, lane in tw.parallel(count // run, lines, run):
        if block * run * stride < length:
            first, last = np.int32(0), np.int32((length - 1) // _CHUNK)
            if coarser is not None:
                first = coarser[line, block]
                if (block + 1) * run * stride < length:
                    last = coarser[line, block + 1]
            at = block * run + lane
            # Rounding can put the answers at the two ends out of order.
            least, best = _search(sites[line], at * stride, min(first, last), max(first, last))
            found[line, at] = least if stride == 1 else best
    return found


def _envelope(
    img: Any, axis: int, square: Callable[[Any], Any], finish: Callable[[Any], Any], kinds: Any
) -> Any:
    """`finish` of the least `square(img[site]) + (x - site) ** 2`, for each `x` along `axis`.

    `kinds` are the types that `square` and `finish` give.
    """
    rank, length, capacity = len(img.shape), img.shape[axis], _RUN
    while tw.decide(length > capacity):
        capacity *= 2
    lines = min(max(_TILE // capacity, 1), _MOST_LINES)
    if axis == rank - 2 and lines < _FEWEST_COLUMNS:
        return tw.transpose(_envelope(tw.transpose(img), axis + 1, square, finish, kinds))
    is_last = axis == rank - 1
    shape, extents = [1] * rank, (lines, capacity) if is_last else (capacity, lines)
    shape[min(axis, rank - 2)], shape[-1] = extents
    strides = [1]
    while capacity > 2 * _RUN * strides[0]:
        strides.insert(0, strides[0] * _RUN)

    def envelope(tile: Any) -> Any:
        pixels = tile.reshape(extents)
        sites = tw.local((lines, capacity // _CHUNK + 1, _CHUNK), kinds[0])
        for i, j in tw.parallel(*extents):
            line, at = (i, j) if is_last else (j, i)
            site = _prepared(square(pixels[i, j]), at % _CHUNK, kinds[0])
            sites.reshape(lines, -1)[line, at] = site
        found: Any = None
        for stride in strides:
            found = _refined(sites, length, found, stride)
        result = tw.local(extents, kinds[1])
        for i, j in tw.parallel(*extents):
            if (j if is_last else i) < length:
                result[i, j] = finish(found[(i, j) if is_last else (j, i)])
        return result.reshape(shape)

    # A copy of the last site lies further off than that does, so it changes nothing.
    return tw.map_tiles(envelope, img, tuple(shape), mode="nearest")


def _checked_spacing(spacing: Any, mask: Any) -> list[float]:
    steps = [*map(float, per_axis("spacing", 1 if spacing is None else spacing, mask))]
    if min(steps) <= 0:
        raise tw.ArgumentError(f"spacing must be more than 0, not {spacing!r}")
    if max(steps) > _WIDEST_RATIO * min(steps):
        raise tw.LimitError(
            f"spacings may differ by a factor of {_WIDEST_RATIO:g}, not {spacing!r}"
        )
    return steps


def _first_axis(shape: Sequence[Any]) -> int:
    first = 0
    for axis, length in enumerate(shape):
        if axis and tw.decide(length > _LONG) and tw.decide(length > _OBLONG * shape[first]):
            first = axis
    return first


def _narrowest(kinds: Sequence[Any], lengths: Sequence[Any], bits: Sequence[int]) -> Any:
    """The first of `kinds` for which no length is more than 2 to its `bits`, or else the last."""
    for kind, most in zip(kinds, bits, strict=False):
        if all(tw.decide(each <= 1 << most) for each in lengths):
            return kind
    return kinds[-1]


@tw.fuse
def distance(mask: Any, spacing: tw.Const = None) -> Any:
    """How far each pixel is from the nearest zero of `mask`: SciPy's `distance_transform_edt`.

    `spacing` is the size of a pixel: a number, or one for each spatial axis. The result is a
    float, and infinite if there is no zero. `mode` has no effect.

    >>> import numpy as np, tilewise as tw
    >>> tw.distance(np.array([[0, 1, 1], [1, 1, 1]], bool), spacing=(3, 2)).round(2)
    array([[0.  , 2.  , 4.  ],
           [3.  , 3.61, 5.  ]], dtype=float32)
    """
    steps, real = _checked_spacing(spacing, mask), np.dtype(tw.float_type()).type
    first = _first_axis(mask.shape)
    others = [axis for axis in range(len(steps)) if axis != first]
    counted = _narrowest((np.int16, np.int32, np.int64), [mask.shape[first]], (14, 30))
    img = _gaps_along(mask, first, counted)
    if not others:
        return tw.where(img < _beyond(counted), img.astype(real) * steps[0], math.inf)
    # Whole squares are exact. Others are in units of the axis in hand, and round but never cancel.
    is_even = len(set(steps)) == 1
    kind = _narrowest((np.int32, np.int64, real), mask.shape, (14, 30)) if is_even else real

    def along(img: Any, previous: int, axis: int) -> Any:
        def square(value: Any) -> Any:
            if previous == first:
                value = tw.where(value < _beyond(counted), kind(value) * value, _beyond(kind))
            return kind(value if is_even else value * (steps[previous] / steps[axis]) ** 2)

        def root(value: Any) -> Any:
            # CUDA's root of 0 takes a slow path, and much of an image may be background.
            length = tw.sqrt(real(tw.where(value > 0, value, 1))) * steps[axis]
            return tw.where(value < _beyond(kind), tw.where(value > 0, length, 0), math.inf)

        if axis == others[-1]:
            return _envelope(img, axis, square, root, (kind, real))
        return _envelope(img, axis, square, kind, (kind, kind))

    for previous, axis in zip([first, *others], others, strict=False):
        img = along(img, previous, axis)
    return img
