"""Sums, minima and maxima along an axis, in stages whose results neighbours share.

A window of `a * b` pixels is a run of `a` combs, each of `b` taps that lie `a` apart, or else a
comb of `b` runs. Nothing is subtracted, so a NaN or a huge value stays in its window.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewise import api as tw
from tilewise.library.common import along, one_for_each_axis, spatial_axes

_SHORTEST_SPLIT = 64
"""In a shorter window, a register block's pixels share enough."""
_SHORTEST_STORED = 144
"""From this many rows on, a comb's taps leave the cache, and it is quicker to store runs."""
_STAGE = 8
"""What a stage costs along a row, in reads."""
_SHARED, _SHARED_STORED = 3, 10
"""How many adjacent rows cost as much to read as a distant one: in the cache, and out of it."""
_LONGEST_UNROLLED = 128


@tw.stencil
def _fold_over(img: Any, combine: tw.Const, span: tw.Const, axis: tw.Const) -> Any:
    def run(start: Any, length: int) -> Any:
        if length == 1:
            return img[along(img, axis, start)]
        half = (length + 1) // 2
        return combine([run(start, half), run(start + half * span.step, length - half)])

    # In runs of four: neighbouring pixels have most of those in common.
    first = (len(span) - 1) % 4 + 1
    total, starts = run(span.start, first), span[first::4]
    for start in list(starts) if len(span) <= _LONGEST_UNROLLED else starts:
        total = combine([total, run(start, 4)])
    return total


class _Split(NamedTuple):
    """The first stage of a window."""

    taps: int
    """An odd number, so that the stage can be centred."""
    is_comb: bool


@functools.cache
def _split(length: int, is_across: bool) -> _Split | None:
    odd = range(3, length // 3, 2)
    if length < _SHORTEST_SPLIT:
        return None
    if is_across:
        return _Split(min(odd, key=lambda n: _reads_across(length, n)), True)
    if length < _SHORTEST_STORED:
        return _Split(min(odd, key=lambda n: n + length % n / 2 + length // n / _SHARED), True)
    return _Split(min(odd, key=lambda n: (n + length % n) / _SHARED_STORED + length // n), False)


def _reads_across(length: int, taps: int) -> int:
    combs, rest = divmod(length, taps)
    split = _split(combs, True)
    return _STAGE + taps + rest + (_reads_across(combs, split.taps) if split else combs)


def _split_of(img: Any, span: range, axis: int) -> _Split | None:
    return _split(len(span), axis == len(spatial_axes(img)) - 1) if span.step == 1 else None


def _factored(span: range, split: _Split, side: int) -> tuple[range, range, range]:
    """The stage's offsets, those at which it is read, and those of `span` that are left over."""
    count = len(span) // split.taps
    whole, rest = span[: split.taps * count], span[split.taps * count :]
    step, outer = (count, whole[:count]) if split.is_comb else (1, whole[:: split.taps])
    before = (split.taps - 1) * (1 - side) // 2 * step
    inner = range(-before, split.taps * step - before, step)
    return inner, range(outer.start + before, outer.stop + before, outer.step), rest


def _mode(img: Any, axis: int) -> Any:
    return one_for_each_axis("mode", tw.border()[0], img)[axis]


def _sides(img: Any, span: range, axis: int) -> dict[int, range]:
    """The parts of `span`, by the side of their pixel that their stages reach to: 0 for both.

    Past an edge that mirrors or wraps, a centred stage is the one that the border leads to. At any
    other edge stages reach outwards, since one that starts past the edge is then all border.
    """
    if not _split_of(img, span, axis) or _mode(img, axis) not in ("nearest", "constant"):
        return {0: span}
    return {
        side: part for side, part in ((-1, range(span.start, 0)), (1, range(span.stop))) if part
    }


def reduce_along(img: Any, combine: Any, span: range, axis: int, **border: Any) -> Any:
    """Takes the `sum`, `min` or `max` over offsets along one spatial axis."""

    def in_stages(source: Any, offsets: range, side: int, border: dict[str, Any]) -> Any:
        if not (split := _split_of(img, offsets, axis)):
            return _fold_over(source, combine, offsets, axis, **border)
        inner, outer, rest = _factored(offsets, split, side)
        stage, *rests = (_fold_over(source, combine, e, axis, **border) for e in (inner, rest) if e)
        if combine is sum and _mode(img, axis) == "constant":
            border = {"cval": border.get("cval", tw.border()[1]) * split.taps}
        return functools.reduce(both, rests, in_stages(stage, outer, side, border))

    def both(first: Any, second: Any) -> Any:
        return combine([first, second])

    parts = _sides(img, span, axis).items()
    return functools.reduce(both, [in_stages(img, part, side, border) for side, part in parts])


def window_total(img: Any, spans: Sequence[range]) -> Any:
    cval = tw.border()[1]
    for axis, span in enumerate(spans):
        img, cval = reduce_along(img, sum, span, axis, cval=cval), cval * len(span)
    return img


def roundings_in_sum(img: Any, span: range, axis: int) -> float:
    """The most that `reduce_along` loses of a sum of equal floats, in roundings of the whole."""

    def lost(offsets: range) -> float:
        if not (split := _split_of(img, offsets, axis)):
            return 4 + len(offsets) / 8
        return 4 + split.taps / 8 + lost(_factored(offsets, split, 0)[1])

    parts = _sides(img, span, axis).values()
    return max(map(lost, parts)) + len(parts) - 1
