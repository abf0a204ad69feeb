"""The median of a large window, from one sort for each tile of the image.

A tile's values are sorted with its halo's. One running sum tells each pixel how many values of its
window come before the middle of that order. From there it counts up or down to its median, 32 ranks
at a step: a word says which of them are in its window's rows, and another in its columns.

Bytes have so few values that they are counted instead, in `histograms.py`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import check_window
from tilewise.library.histograms import medians_by_histograms, suits_histograms
from tilewise.library.keys import key_of
from tilewise.library.windows import FilterWindow

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_MOST_VALUES = 1 << (31 - _DIGIT_BITS)
"""A value's index in the tile shares an int32 with one digit of the value."""
_FEWEST_RUNS, _MOST_RUNS, _RUN = 8, 32, 128
"""A sort counts runs of about this length in parallel; their counts fit in threadgroup memory."""
_LONGEST_RUN = 1 << 14
"""The most bytes in a run. A larger tile has more runs instead."""
_BATCHES, _FEWEST_WORDS, _MOST_WORDS = 24, 4, 32
"""The sorted values are gone through in about this many batches, of some words each."""
_SKIMMED_WORDS = 32
"""A batch this long is counted first, since most windows go past it."""
_FOUND = 1 << 30
"""Marks a window whose median has been reached. The lower bits say where."""
_TILE_SIDES = {1: 4, 4: 8, 8: 16, 16: 32, 95: 64, 383: 128, math.inf: 256}
"""A tile's side, by the longest window. A smaller tile sorts more halo; a larger counts further."""
_NARROWEST_TILE = 32


def _tile_for(window: FilterWindow) -> tuple[int, ...]:
    lengths = (1, *map(len, window.spans))[-2:]
    rows, columns = (next(v for most, v in _TILE_SIDES.items() if n <= most) for n in lengths)
    return (1, rows, max(columns, _NARROWEST_TILE))[-len(window.spans) :]


def can_select(window: FilterWindow) -> bool:
    padded = (n + len(span) - 1 for n, span in zip(_tile_for(window), window.spans, strict=True))
    return window.footprint is None and math.prod(padded) <= _MOST_VALUES


def median_by_selection(img: Any, window: FilterWindow, omits_nan: bool = False) -> Any:
    halo = [(-span[0], span[-1]) for span in window.spans]
    sizes = [len(span) for span in window.spans]
    check_window(sizes)

    def median(tile: Any) -> Any:
        if suits_histograms(tile, sizes):
            return medians_by_histograms(tile, sizes)
        return _medians(tile, sizes, omits_nan)

    return tw.map_tiles(median, img, _tile_for(window), halo)


def _word(count: Any) -> Any:
    """Marks a count from an array as unable to overflow, so that its sums need not widen."""
    return count.astype(count.dtype)


def _sorted(values: Any) -> Any:
    """A stable radix sort: the indices of `values` in rising order, shifted left by a digit."""
    count, kind = len(values), values.dtype
    runs = max(min(count // _RUN, _MOST_RUNS), _FEWEST_RUNS, count * kind.itemsize // _LONGEST_RUN)
    length = -(-count // runs) | 1  # odd, as are the rows of `counts`, to spread over a GPU's banks
    order, differ = tw.local((2, count), np.uint32), tw.local(1, int)
    counts, starts = tw.local((runs, _DIGITS | 1), np.uint32), tw.local(_DIGITS, np.uint32)

    def digit_at(place: Any, turn: Any) -> Any:
        digit = key_of(values[place], kind) >> (turn * _DIGIT_BITS) & (_DIGITS - 1)
        return digit.astype(np.uint32)

    def sort_by_digit(before: Any, after: Any) -> None:
        for run, digit in tw.parallel(runs, _DIGITS):
            counts[run, digit] = 0
        for run in tw.parallel(runs):
            own = counts[run]
            for i in range(run * length, min((run + 1) * length, count)):
                digit = before[i] % _DIGITS
                own[digit] = _word(own[digit]) + 1
        for digit in tw.parallel(_DIGITS):
            total = tw.cast(0, np.uint32)
            for run in range(runs):
                counts[run, digit], total = total, total + _word(counts[run, digit])
            starts[digit] = total
        for _ in tw.parallel(1):
            total = tw.cast(0, np.uint32)
            for digit in range(_DIGITS):
                starts[digit], total = total, total + _word(starts[digit])
        for run, digit in tw.parallel(runs, _DIGITS):
            counts[run, digit] += _word(starts[digit])
        for run in tw.parallel(runs):
            own = counts[run]
            for i in range(run * length, min((run + 1) * length, count)):
                item = before[i]
                rank = _word(own[item % _DIGITS])
                own[item % _DIGITS], after[rank] = rank + 1, item

    for place in tw.parallel(count):
        order[0, place] = place << _DIGIT_BITS | digit_at(place, 0)
    if kind.itemsize == 1:
        sort_by_digit(order[0], order[1])
        return order[1]
    side = 0
    for turn in range(max(kind.itemsize, 4) if kind.kind == "f" else kind.itemsize):
        items, usual = order[side], digit_at(0, turn)
        for i in tw.parallel(1):
            differ[i] = turn == 0
        if turn:
            for i in tw.parallel(count):
                place = items[i] >> _DIGIT_BITS
                digit = digit_at(place, turn)
                items[i] = place << _DIGIT_BITS | digit
                if digit != usual:
                    tw.atomic_or(differ, 0, 1)
        if differ[0]:
            sort_by_digit(items, order[1 - side])
            side ^= 1
    return order[side]


def _count(holds: Any, padded: Sequence[int], sizes: Sequence[int], counts: Any) -> None:
    """Counts, for each window, the indices in it for which `holds` is true."""
    (planes, height, width), (rows, columns) = padded, counts.shape
    tall, wide = sizes[-2:]
    down = tw.local((rows, width), int)

    def in_row(y: Any, x: Any) -> Any:
        total = 0
        for z in range(planes):
            total += holds((z * height + y) * width + x)
        return total

    for x in tw.parallel(width):
        total = 0
        for y in range(tall - 1):
            total += in_row(y, x)
        for y in range(rows):
            total += in_row(y + tall - 1, x)
            down[y, x] = total
            total -= in_row(y, x)
    for y in tw.parallel(rows):
        total = 0
        for x in range(wide - 1):
            total += _word(down[y, x])
        for x in range(columns):
            total += _word(down[y, x + wide - 1])
            counts[y, x] = total
            total -= down[y, x]


def _nth_set_bit(word: Any, n: Any) -> Any:
    place = 0
    for width in (16, 8, 4, 2, 1):
        below = (word & ((1 << width) - 1)).bit_count()
        passed = tw.where(n >= below, width, 0)
        word, n, place = word >> passed, tw.where(n >= below, n - below, n), place + passed
    return place


def _mark(places: Any, padded: Sequence[int], sizes: Sequence[int], masks: Sequence[Any]) -> None:
    """Sets a bit of `masks[axis][word, start]` for each `places(i)` in the window from `start`.

    A coordinate is split into two digits, so that it is compared with few bounds, not every one.
    """
    words, (height, width) = len(masks[0]), padded[-2:]
    base = next(n for n in (16, 32, 64, 128) if max(height, width) < n * (n - 1))
    digits, lower = tw.local((4, words, 32), np.uint32), tw.local((4, words, base), np.uint32)
    in_order = digits.reshape(4, -1)
    for i in tw.parallel(32 * words):
        place = places(i)
        for axis, along in enumerate((place // width % height, place % width)):
            in_order[2 * axis, i], in_order[2 * axis + 1, i] = divmod(along, base)
    for which, word, bound in tw.parallel(4, words, base):
        bits = tw.cast(0, np.uint32)
        for bit in list(range(32)):  # a list is unrolled
            bits = tw.where(digits[which, word, bit] < bound, bits | 1 << bit, bits)
        lower[which, word, bound] = bits
    for axis, (mask, size) in enumerate(zip(masks, sizes[-2:], strict=True)):
        below = tw.local((words, padded[1 + axis] // base + 1, base), np.uint32)
        for word, high, low in tw.parallel(*below.shape):
            highs, lows = lower[2 * axis, word], lower[2 * axis + 1, word]
            below[word, high, low] = highs[high] | (highs[high + 1] & lows[low])
        below = below.reshape(words, -1)
        for word, start in tw.parallel(*mask.shape):
            mask[word, start] = below[word, start + size] ^ below[word, start]


def _seek(order: Any, padded: Sequence[int], sizes: Sequence[int], left: Any) -> Any:
    """Finds each window's member that has `left` others between it and the middle of `order`.

    Where `left` is negative, `~left` counts downwards. Gives a function of a pixel: the member.
    """
    count, (rows, columns) = len(order), left.shape
    words = min(max(count // (32 * _BATCHES), _FEWEST_WORDS), _MOST_WORDS)
    middle = count // 2
    members, waiting = tw.local(left.shape, np.uint32), tw.local(1, int)
    in_rows, in_columns = tw.local((words, rows), np.uint32), tw.local((words, columns), np.uint32)

    def place_at(distance: Any, downwards: Any) -> Any:
        return order[middle + (distance ^ -downwards)] >> _DIGIT_BITS

    def count_on(y: Any, x: Any, rest: Any, start: Any, downwards: Any) -> None:
        if words >= _SKIMMED_WORDS:
            total = 0
            for word in list(range(words)):
                total += (in_rows[word, y] & in_columns[word, x]).bit_count()
            if total <= rest:
                left[y, x] = (rest - total) ^ -downwards
                tw.atomic_or(waiting, 0, 1)
                return
        found, last, skipped = 0, tw.cast(0, np.uint32), rest
        for word in range(words):
            bits, is_open = in_rows[word, y] & in_columns[word, x], rest >= 0
            found = tw.where(is_open, word, found)
            last, skipped = tw.where(is_open, bits, last), tw.where(is_open, rest, skipped)
            rest -= bits.bit_count()
        members[y, x] = last
        state = _FOUND | (start + 32 * found + skipped) << 1 | downwards
        left[y, x] = tw.where(rest < 0, state, rest ^ -downwards)
        if rest >= 0:
            tw.atomic_or(waiting, 0, 1)

    for downwards in range(2):
        for start in range(0, count - middle, 32 * words):
            for i in tw.parallel(1):
                waiting[i] = 0
            _mark(lambda i: place_at(start + i, downwards), padded, sizes, (in_rows, in_columns))  # noqa: B023
            for y, x in tw.parallel(rows, columns):
                rest = _word(left[y, x]) ^ -downwards
                if 0 <= rest < _FOUND:
                    count_on(y, x, rest, start, downwards)
            if not waiting[0]:
                break

    def member(y: Any, x: Any) -> Any:
        state = left[y, x] % _FOUND
        word, skipped = divmod(state >> 1, 32)
        return place_at(32 * word + _nth_set_bit(members[y, x], skipped), state & 1)

    return member


def _medians(tile: Any, sizes: Sequence[int], omits_nan: bool) -> Any:
    shape = [extent - size + 1 for extent, size in zip(tile.shape, sizes, strict=True)]
    padded, sizes, flat = (1, 1, *tile.shape)[-3:], (1, *sizes), (1, *shape)[-2:]
    values, kind = tile.reshape(-1), tile.dtype
    order = _sorted(values)

    pivot = order[len(values) // 2] >> _DIGIT_BITS
    key = key_of(values[pivot], kind)

    def precedes(place: Any) -> Any:
        own = key_of(values[place], kind)
        return (own < key) | ((own == key) & (place < pivot))

    def end_of_nan(place: Any) -> Any:
        """1 for a NaN that is sorted first, -1 for one that is sorted last, and otherwise 0."""
        is_first = key_of(values[place], kind) < key_of(tw.cast(0, kind), kind)
        return tw.where(tw.isnan(values[place]), tw.where(is_first, 1, -1), 0)

    left, size = tw.local(flat, int), math.prod(sizes)
    _count(precedes, padded, sizes, left)
    if omits_nan:  # each moves the middle of the others by half a rank
        shifts = tw.local(flat, int)
        _count(end_of_nan, padded, sizes, shifts)
    for y, x in tw.parallel(*flat):
        rank = min((size + _word(shifts[y, x])) >> 1, size - 1) if omits_nan else size // 2
        left[y, x] = rank - _word(left[y, x])
    member = _seek(order, padded, sizes, left)

    medians = tw.local(flat, kind)
    for y, x in tw.parallel(*flat):
        medians[y, x] = values[member(y, x)]
    if kind.kind == "f" and not omits_nan:
        least, greatest = (values[order[end] >> _DIGIT_BITS] for end in (0, -1))
        if tw.isnan(least) | tw.isnan(greatest):
            _count(lambda place: tw.isnan(values[place]), padded, sizes, left)
            for y, x in tw.parallel(*flat):
                if left[y, x]:
                    medians[y, x] = np.nan
    return medians.reshape(shape)
