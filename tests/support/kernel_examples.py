"""Explicit kernels that between them use the whole language, each with a call and its result."""

from typing import NamedTuple

import numpy as np

import tilewise as tw
from tests.support import reference
from tests.support.reference import random_image


@tw.kernel
def blur(img, out, radius, mode="reflect", cval=0):
    tile = tw.load_tile(img, halo=radius, mode=mode, cval=cval)
    ty, tx = tw.thread_position()
    y, x = tw.position()
    if y >= out.shape[0] or x >= out.shape[1]:
        return
    size = 2 * radius + 1
    total = 0.0
    for dy in range(size):
        for dx in range(size):
            total += tile[ty + dy, tx + dx]
    out[y, x] = total / size**2


@tw.kernel
def tile_or(mask, out):
    found = tw.threadgroup(1, np.uint32)
    if tw.thread_index() == 0:
        found[0] = 0
    tw.barrier()
    y, x = tw.position()
    bits = tw.simd_or(mask[y, x] if y < mask.shape[0] and x < mask.shape[1] else 0)
    if tw.simd_lane() == 0:
        tw.atomic_or(found, 0, bits)
    tw.barrier()
    if tw.thread_index() == 0:
        out[tw.group_position()] = found[0]


@tw.kernel
def prefix_sum(rows, out):
    """A threadgroup to a row, which it crosses a stretch at a time."""
    threads, thread, row = tw.group_shape(), tw.thread_position(), tw.group_position()
    totals = tw.threadgroup(threads, rows.dtype)
    carried = 0
    for start in range(0, rows.shape[1], threads):
        i = start + thread
        value = rows[row, i] if i < rows.shape[1] else 0
        before = carried + tw.simd_prefix_sum(value)
        total = tw.simd_sum(value)
        if tw.simd_lane() == 0:
            totals[tw.simd_group()] = total
        tw.barrier()
        for group in range(-(-threads // tw.simd_width())):
            carried += totals[group]
            if group < tw.simd_group():
                before += totals[group]
        if i < rows.shape[1]:
            out[row, i] = before + value
        tw.barrier()


@tw.kernel
def histogram(values, counts):
    threads, thread = tw.group_shape(), tw.thread_position()
    own = tw.threadgroup(len(counts), np.int32)
    for level in range(thread, len(counts), threads):
        own[level] = 0
    tw.barrier()
    for i in range(tw.position(), len(values), tw.grid_shape() * threads):
        tw.atomic_add(own, values[i], 1)
    tw.barrier()
    for level in range(thread, len(counts), threads):
        tw.atomic_add(counts, level, own[level])


@tw.kernel
def matmul(a, b, out):
    """8 x 8 threads compute a 32 x 32 tile, 4 x 4 outputs each."""
    gy, gx = tw.group_position()
    ty, tx = tw.thread_position()
    sums = [[0.0] * 4 for _ in range(4)]
    for start in range(0, a.shape[1], 8):
        left = tw.load_tile(a, shape=(32, 8), origin=(gy * 32, start), mode="constant")
        right = tw.load_tile(b, shape=(8, 32), origin=(start, gx * 32), mode="constant")
        for k in range(8):
            column = [left[ty + 8 * i, k] for i in range(4)]
            row = [right[k, tx + 8 * j] for j in range(4)]
            for i in range(4):
                for j in range(4):
                    sums[i][j] += column[i] * row[j]
    for i in range(4):
        for j in range(4):
            y, x = gy * 32 + ty + 8 * i, gx * 32 + tx + 8 * j
            if y < out.shape[0] and x < out.shape[1]:
                out[y, x] = sums[i][j]


@tw.kernel
def sort_rows(rows):
    """An insertion sort in each thread's own memory."""
    i, items = tw.position(), tw.local(rows.shape[1], rows.dtype)
    if i >= len(rows):
        return
    for count in range(len(items)):
        item, place = rows[i, count], count
        while place > 0 and items[place - 1] > item:
            items[place] = items[place - 1]
            place -= 1
        items[place] = item
    rows[i] = items


class Example(NamedTuple):
    launch: object
    args: tuple
    written: int
    """Which of `args` holds the result."""
    expected: np.ndarray


def _blur(rng):
    img = random_image(rng, (37, 50))
    expected = reference.correlate(img, np.full((5, 5), 1 / 25))
    return Example(blur[(5, 2), (8, 32)], (img, np.zeros_like(img), 2), 1, expected)


def _tile_or(rng):
    mask = (1 << rng.integers(0, 8, (40, 70))).astype("u1") * (rng.random((40, 70)) < 0.02)
    tiles = np.pad(mask, ((0, 8), (0, 10))).reshape(3, 16, 5, 16)
    expected = np.bitwise_or.reduce(tiles, axis=(1, 3))
    return Example(tile_or[(3, 5), (16, 16)], (mask, np.zeros((3, 5), "u1")), 1, expected)


def _prefix_sum(rng):
    rows = rng.integers(-999, 999, (3, 300), np.int32)
    return Example(prefix_sum[3, 128], (rows, np.zeros_like(rows)), 1, rows.cumsum(1))


def _histogram(rng):
    values = rng.integers(0, 200, 5000, np.uint8)
    expected = np.bincount(values, minlength=200)
    return Example(histogram[6, 64], (values, np.zeros(200, np.int32)), 1, expected)


def _matmul(rng):
    a, b = random_image(rng, (45, 27)), random_image(rng, (27, 70))
    out = np.zeros((45, 70), np.float32)
    return Example(matmul[(2, 3), (8, 8)], (a, b, out), 2, a.astype(float) @ b)


def _sort_rows(rng):
    rows = random_image(rng, (50, 9), "i2")
    return Example(sort_rows[2, 32], (rows,), 0, np.sort(rows))


EXAMPLES = {
    make.__name__[1:]: make
    for make in (_blur, _tile_or, _prefix_sum, _histogram, _matmul, _sort_rows)
}
"""Each takes a random generator and gives an `Example`."""
