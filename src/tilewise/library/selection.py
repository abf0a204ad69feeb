"""The median of a large window, from one sort for each tile of the image.

A tile's values are sorted with its halo's. One running sum tells each pixel how many values of its
window come before the middle of that order. From there it counts up or down to its median, 32
places at a step: a word says which of them are in its window's rows, and another in its columns.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.windows import Window

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_MOST_VALUES = 1 << (31 - _DIGIT_BITS)
"""A value's place in the tile shares an int32 with one digit of it."""
_FEWEST_RUNS, _MOST_RUNS, _RUN = 16, 128, 512
"""A sort counts runs of about this length in parallel."""
_BATCHES, _FEWEST_WORDS, _MOST_WORDS = 24, 4, 32
"""The sorted values are gone through in about this many batches, of some words each."""
_NARROWEST_TILE, _WIDEST_TILE = 32, 256


def _tile_for(window: Window) -> tuple[int, ...]:
    """About the window's size: smaller ones sort more halo, and larger ones count further."""
    *_, rows, columns = [1, *(1 << (len(span) - 1).bit_length() for span in window.spans)][-3:]
    rows = min(max(2 * rows, 4), _NARROWEST_TILE) if rows < _NARROWEST_TILE else rows
    tile = 1, min(rows, _WIDEST_TILE), min(max(columns, _NARROWEST_TILE), _WIDEST_TILE)
    return tile[-len(window.spans) :]


def can_select(window: Window) -> bool:
    padded = (n + len(span) - 1 for n, span in zip(_tile_for(window), window.spans, strict=True))
    return window.footprint is None and math.prod(padded) <= _MOST_VALUES


def median_by_selection(img: Any, window: Window) -> Any:
    halo = [(-span[0], span[-1]) for span in window.spans]
    sizes = [len(span) for span in window.spans]

    def median(tile: Any) -> Any:
        return _medians(tile, sizes)

    return tw.map_tiles(median, img, _tile_for(window), halo)


def _key(value: Any, kind: np.dtype[Any]) -> Any:
    """An unsigned integer that sorts as `value` does. NaNs lie at both ends."""
    if kind == np.float16:  # it is computed as a float32, whose last byte then decides nothing
        return _key(value, np.dtype(np.float32)) >> _DIGIT_BITS
    unsigned, sign = np.dtype(f"u{kind.itemsize}"), 1 << (8 * kind.itemsize - 1)
    if kind.kind == "f":
        bits = value.astype(kind).view(unsigned)
        return tw.where(bits >= sign, bits ^ (2 * sign - 1), bits | sign)
    return value.astype(unsigned) ^ (sign if kind.kind == "i" else 0)


def _sorted(values: Any) -> Any:
    """The places of `values` in rising order, shifted by a digit. Equal ones keep their order."""
    count, turns = len(values), values.dtype.itemsize + (values.dtype == np.float16)
    runs = min(max(count // _RUN, _FEWEST_RUNS), _MOST_RUNS)
    length = -(-count // runs) | 1  # odd, so that a GPU's threads read different banks
    order = tw.local((2, count), int)
    counts, starts = tw.local((runs, _DIGITS), int), tw.local(_DIGITS, int)

    def item(place: Any, turn: Any) -> Any:
        digit = _key(values[place], values.dtype) >> (turn * _DIGIT_BITS) & (_DIGITS - 1)
        return place << _DIGIT_BITS | digit.astype(np.int32)

    for place in tw.parallel(count):
        order[0, place] = item(place, 0)
    for turn in range(turns):
        before, after = order[turn % 2], order[1 - turn % 2]
        for run, digit in tw.parallel(runs, _DIGITS):
            counts[run, digit] = 0
        for run in tw.parallel(runs):
            for i in range(run * length, min((run + 1) * length, count)):
                digit = before[i] & (_DIGITS - 1)
                counts[run, digit] += 1
        for digit in tw.parallel(_DIGITS):
            total = 0
            for run in range(runs):
                counts[run, digit], total = total, total + counts[run, digit]
            starts[digit] = total
        for _ in tw.parallel(1):
            total = 0
            for digit in range(_DIGITS):
                starts[digit], total = total, total + starts[digit]
        for run, digit in tw.parallel(runs, _DIGITS):
            counts[run, digit] += starts[digit]
        for run in tw.parallel(runs):
            for i in range(run * length, min((run + 1) * length, count)):
                moved = before[i]
                digit = moved & (_DIGITS - 1)
                rank = counts[run, digit]
                counts[run, digit] = rank + 1
                if turns > 1:
                    moved = item(moved >> _DIGIT_BITS, min(turn + 1, turns - 1))
                after[rank] = moved
    return order[turns % 2]


def _count(holds: Any, padded: Sequence[int], sizes: Sequence[int], counts: Any) -> None:
    """For each window, the number of places in it for which `holds(place)`."""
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
            total += down[y, x]
        for x in range(columns):
            total += down[y, x + wide - 1]
            counts[y, x] = total
            total -= down[y, x]


def _nth_set_bit(word: Any, n: Any) -> Any:
    place = 0
    for width in (16, 8, 4, 2, 1):
        below = (word & ((1 << width) - 1)).bit_count()
        passed = tw.where(n >= below, width, 0)
        word, n, place = word >> passed, tw.where(n >= below, n - below, n), place + passed
    return place


def _ranks(order: Any, padded: Sequence[int], sizes: Sequence[int], left: Any) -> Any:
    """For each window, where in `order` its member is that has `left` more after the middle.

    If `left` is negative, that member comes before the middle.
    """
    count, (rows, columns) = len(order), left.shape
    words = min(max(count // (32 * _BATCHES), _FEWEST_WORDS), _MOST_WORDS)
    batch, middle = 32 * words, count // 2
    ranks, waiting = tw.local(left.shape, int), tw.local(1, int)
    ys, xs = tw.local(batch, int), tw.local(batch, int)
    in_rows, in_columns = tw.local((words, rows), np.uint32), tw.local((words, columns), np.uint32)

    def mark(masks: Any, along: Any, size: int) -> None:
        for word, start in tw.parallel(*masks.shape):
            bits = tw.cast(0, np.uint32)
            for bit in list(range(32)):
                is_inside = (along[32 * word + bit] - start).astype(np.uint32) < size
                bits = tw.where(is_inside, bits | 1 << bit, bits)
            masks[word, start] = bits

    for downwards in range(2):
        first, step = middle - downwards, 1 - 2 * downwards
        for start in range(0, count - middle, batch):
            for i in tw.parallel(batch):
                place = order[first + step * (start + i)] >> _DIGIT_BITS
                ys[i], xs[i] = place // padded[2] % padded[1], place % padded[2]
            for i in tw.parallel(1):
                waiting[i] = 0
            mark(in_rows, ys, sizes[-2])
            mark(in_columns, xs, sizes[-1])
            for y, x in tw.parallel(rows, columns):
                rest = left[y, x] ^ -downwards
                if 0 <= rest < _MOST_VALUES:
                    found, members, skipped = 0, tw.cast(0, np.uint32), rest
                    for word in range(words):
                        bits = in_rows[word, y] & in_columns[word, x]
                        is_open = rest >= 0
                        found = tw.where(is_open, word, found)
                        members = tw.where(is_open, bits, members)
                        skipped = tw.where(is_open, rest, skipped)
                        rest -= bits.bit_count()
                    if rest < 0:
                        distance = start + 32 * found + _nth_set_bit(members, skipped)
                        ranks[y, x], left[y, x] = first + step * distance, _MOST_VALUES
                    else:
                        left[y, x] = rest ^ -downwards
                        tw.atomic_or(waiting, 0, 1)
            if not waiting[0]:
                break
    return ranks


def _medians(tile: Any, sizes: Sequence[int]) -> Any:
    shape = [extent - size + 1 for extent, size in zip(tile.shape, sizes, strict=True)]
    padded, sizes, flat = (1, 1, *tile.shape)[-3:], (1, *sizes), (1, *shape)[-2:]
    values, kind = tile.reshape(-1), tile.dtype
    order = _sorted(values)

    pivot = order[len(values) // 2] >> _DIGIT_BITS
    key = _key(values[pivot], kind)

    def precedes(place: Any) -> Any:
        own = _key(values[place], kind)
        return (own < key) | ((own == key) & (place < pivot))

    left = tw.local(flat, int)
    _count(precedes, padded, sizes, left)
    for y, x in tw.parallel(*flat):
        left[y, x] = math.prod(sizes) // 2 - left[y, x]
    ranks = _ranks(order, padded, sizes, left)

    medians = tw.local(flat, kind)
    for y, x in tw.parallel(*flat):
        medians[y, x] = values[order[ranks[y, x]] >> _DIGIT_BITS]
    if kind.kind == "f":
        least, greatest = (values[order[end] >> _DIGIT_BITS] for end in (0, -1))
        if tw.isnan(least) | tw.isnan(greatest):
            _count(lambda place: tw.isnan(values[place]), padded, sizes, left)
            for y, x in tw.parallel(*flat):
                if left[y, x]:
                    medians[y, x] = np.nan
    return medians.reshape(shape)
