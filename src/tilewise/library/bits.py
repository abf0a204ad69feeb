"""Masks packed into words of 32 pixels, and counting their bits."""

from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import spatial_axes

WORD = 32


def u32(value: Any) -> Any:
    return value.astype(np.uint32)


def i32(value: Any) -> Any:
    return value.astype(np.int32)


def on_last_axes(img: Any, *values: Any, others: Any = 0) -> tuple[Any, ...]:
    return (*[others] * len(img.shape), *values)[-len(img.shape) :]


@tw.stencil
def _shifted_into_place(parts: Any, bits: tw.Const, count: tw.Const) -> Any:
    part, shift = parts[on_last_axes(parts)], (tw.position()[-1] & count - 1) * bits
    return part << shift if bits > 1 else tw.where(part, 1 << shift, 0)


def packed(mask: Any) -> Any:
    """Each 32 pixels of a row as the bits of a uint32, the first lowest."""
    for bits, count, dtype in (1, 8, np.uint8), (8, 4, np.uint32):  # bytes fill a vector best
        parts = _shifted_into_place(mask, bits, count).astype(dtype)
        mask = tw.tile_reduce(parts, on_last_axes(mask, count, others=1), "or")
    return mask


def word_of(words: Any) -> Any:
    *others, x = tw.position()
    return words.at(*others, x // WORD)


@tw.stencil
def unpacked(words: Any) -> Any:
    return word_of(words) >> (tw.position()[-1] & WORD - 1) & 1 != 0


@tw.stencil
def from_the_left(words: Any, offset: tw.Const = ()) -> Any:
    """Each bit's left neighbour, in the row at `offset`."""
    own, before = (words[on_last_axes(words, *offset, dx)] for dx in (0, -1))
    return u32(u32(own << 1) | before >> WORD - 1)


def ones_before(words: Any) -> tuple[Any, Any]:
    """How many bits are set in the words before each in C order, and in all."""
    counts, before = np.bitwise_count(words), 0
    for axis in spatial_axes(words)[::-1]:
        running = tw.scan(counts, "sum", axis, dtype=np.int32)
        before = i32(before + running - counts)
        counts = running[(*[slice(None)] * axis, slice(-1, None))]
    return before, counts


def ones_up_to(word: Any, bit: Any) -> Any:
    return np.bitwise_count(u32(word << WORD - 1 - (bit & WORD - 1)))


def up_to_set_bit(word: Any, number: Any) -> Any:
    """A mask of the bits up to the one that is the `number`th set in `word`, counting from 0."""
    place = 0
    for step in (16, 8, 4, 2, 1):
        below = np.bitwise_count(u32(word << WORD - step - place))
        place = tw.where(below <= number, place + step, place)
    return u32(np.uint32(0xFFFFFFFF) >> WORD - 1 - place)
