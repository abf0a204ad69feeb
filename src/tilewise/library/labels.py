"""Connected components, by a union-find on the runs of a mask's rows.

The mask is packed into words of 32 pixels, so that nearly all the work is on few numbers. Runs are
numbered from 1 in C order. Those that touch are joined by one scatter, however long a region is.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise import api as tw
from tilewise.library.bits import (
    WORD,
    from_the_left,
    i32,
    on_last_axes,
    ones_before,
    ones_up_to,
    packed,
    u32,
    unpacked,
    up_to_set_bit,
    word_of,
)
from tilewise.library.chunked_labels import label_in_chunks
from tilewise.library.common import CHANNELS, checked_connectivity, on_each_channel, spatial_axes

_FOREST_WIDTH = 1024
"""The runs lie in rows of this many, so that no axis of a large image's forest is too long."""


@tw.stencil
def _row(words: Any, offset: tw.Const) -> Any:
    return words[(*offset, 0)]


def _starts_of(words: Any, offset: tuple[int, ...] = ()) -> Any:
    return u32((_row(words, offset) if offset else words) & ~from_the_left(words, offset))


class _Row(NamedTuple):
    """The runs of each word."""

    starts: Any
    before: Any

    def run_at(self, bits_up_to: Any) -> Any:
        return i32(self.before + np.bitwise_count(self.starts & bits_up_to))


def _forest_position(forest: Any, number: Any) -> tuple[Any, ...]:
    return divmod(number, _FOREST_WIDTH) if len(forest.shape) > 1 else (number,)


def _of_run(forest: Any, number: Any, packing: int = 1) -> Any:
    *row, column = _forest_position(forest, number)
    return forest.at(*on_last_axes(forest, *row, column // packing))


class _Runs:
    """The runs of a mask that has no channels."""

    def __init__(self, words: Any, shape: Sequence[Any], connectivity: int) -> None:
        self.words, self._shape, self._connectivity = words, shape, connectivity
        starts = _starts_of(words)
        before, self.count = ones_before(starts)
        self.row = _Row(starts, before)

    def _contacts(self, offset: tuple[int, ...]) -> Any:
        """A bit where each run first touches one of the row at `offset`."""
        own, other = self.words, _row(self.words, offset)
        if np.count_nonzero(offset) < self._connectivity:
            own, other = own | from_the_left(own), other | from_the_left(self.words, offset)
        return u32((self.row.starts | _starts_of(self.words, offset)) & own & other)

    def roots(self, seeds: Any = None) -> Any:
        """For each run, the first of its component; or 0 if that has a bit of `seeds`."""
        rank, own = len(self._shape), self.row
        links = [
            (self._contacts(each), _Row(_starts_of(self.words, each), _row(own.before, each)))
            for each in itertools.product((-1, 0, 1), repeat=rank - 1)
            if each < (0,) * (rank - 1) and np.count_nonzero(each) <= self._connectivity
        ]
        if seeds is not None or not links:
            firsts = u32(self.words & 0) if seeds is None else _starts_of(u32(seeds & self.words))
            links.append((firsts, _Row(0, 0)))
        counts = [np.bitwise_count(bits) for bits, _ in links]

        def link(number: Any) -> tuple[Any, _Row]:
            """Where a word's link with this number lies, and the row that it leads to."""
            (bits, row), rest, passed = links[0], number, 0
            for count, (later_bits, later_row) in zip(counts, links[1:], strict=False):
                passed = passed + count
                bits, rest, *parts = (
                    tw.where(number >= passed, new, old)
                    for new, old in zip(
                        (later_bits, number - passed, *later_row), (bits, rest, *row), strict=True
                    )
                )
                row = _Row(*parts)
            return up_to_set_bit(bits, rest), row

        def one_end(number: Any) -> Any:
            position = _forest_position(self.words, own.run_at(link(number)[0]))
            return on_last_axes(self.words, *position)

        def other_end(number: Any) -> Any:
            bits_up_to, row = link(number)
            return row.run_at(bits_up_to)

        *rows, width = self._shape
        lines = math.prod(rows) * ((width + 1) // 2) // _FOREST_WIDTH + 1
        shape = (1, lines, _FOREST_WIDTH)[-rank:] if rows else (lines * _FOREST_WIDTH,)
        axes = tuple(spatial_axes(self.words))
        return tw.scatter(other_end, one_end, shape, "union", axis=axes, repeats=sum(counts))


@tw.stencil
def _root_bits(roots: Any, count: Any) -> Any:
    """A word with a bit for each of 32 runs that is the first of its component."""
    *others, x = tw.position()
    first = i32((others[-1] * _FOREST_WIDTH if others else 0) + x * WORD)
    bits, bit = np.uint32(0), int(first == 0)
    while bit < min(count.at(*on_last_axes(count)) + 1 - first, WORD):
        bits = u32(bits | (_of_run(roots, first + bit) == first + bit) << bit)
        bit += 1
    return bits


def _label_of(run: Any, roots: Any, root_bits: Any, roots_before: Any) -> Any:
    root = _of_run(roots, run)
    in_word = ones_up_to(_of_run(root_bits, root, WORD), root)
    return i32(_of_run(roots_before, root, WORD) + in_word)


@tw.stencil
def _shared_label(words: Any, starts: Any, before: Any, *numbering: Any) -> Any:
    """The label of a word's one run, or if it has several, ~ the count of runs before it."""
    centre = on_last_axes(words)
    word, last = words[centre], i32(before[centre] + np.bitwise_count(starts[centre]))
    has_several = np.bitwise_count(u32(word & ~u32(word << 1))) > 1
    return tw.where(has_several, ~before[centre], _label_of(last, *numbering))


@tw.stencil
def _labels(mask: Any, shared: Any, starts: Any, *numbering: Any) -> Any:
    label = tw.where(mask[on_last_axes(mask)], word_of(shared), 0)
    run = i32(~label + ones_up_to(word_of(starts), tw.position()[-1]))
    return tw.rarely(label < 0, _label_of(run, *numbering), label)


@tw.stencil
def _runs_joined_to_0(words: Any, starts: Any, before: Any, roots: Any) -> Any:
    centre = on_last_axes(words)
    rest, kept = words[centre], np.uint32(0)
    run = i32(before[centre] + 1 - (rest & ~starts[centre] & 1))  # one may go on from the left
    while rest != 0:
        later = u32(rest & u32((rest | u32(rest - 1)) + 1))
        kept = u32(tw.where(_of_run(roots, run) == 0, kept | rest ^ later, kept))
        rest, run = later, i32(run + 1)
    return kept


def _is_empty(mask: Any) -> bool:
    return any(tw.decide(each == 0) for each in mask.shape)


@tw.fuse(mode="constant", cval=0)
def _seeded(words: Any, seeds: Any, shape: tw.Shape, connectivity: tw.Const) -> Any:
    """The bits of those components of `words` that have a bit of `seeds`."""
    runs = _Runs(words, shape, connectivity)
    return _runs_joined_to_0(words, *runs.row, runs.roots(seeds), mode="nearest")


def seeded_components(mask: Any, seeds: Any, connectivity: int) -> Any:
    """In a fused function, the components of a mask without channels that hold one of `seeds`."""
    if _is_empty(mask):
        return mask
    both = packed(np.stack([mask, seeds], axis=CHANNELS))  # in one kernel
    kept = _seeded(
        *np.unstack(both, axis=CHANNELS), mask.shape, connectivity, mode="constant", cval=0
    )
    return unpacked(kept, shape=mask.shape, mode="nearest")


@tw.fuse
def _label_plane(mask: Any, connectivity: tw.Const) -> Any:
    runs = _Runs(packed(mask), mask.shape, connectivity)
    roots = runs.roots()
    *rows, width = roots.shape
    root_bits = _root_bits(roots, runs.count, shape=(*rows, width // WORD), mode="nearest")
    roots_before, count = ones_before(root_bits)
    numbering = roots, root_bits, roots_before
    shared = _shared_label(runs.words, *runs.row, *numbering, mode="nearest")
    return _labels(mask, shared, runs.row.starts, *numbering, mode="nearest"), count


@tw.fuse(chunked=label_in_chunks)
def label(mask: Any, connectivity: tw.Const = 1) -> Any:
    """Numbers the connected regions of nonzero pixels from 1, as `scipy.ndimage.label` does.

    Returns the labels and their count. Pixels are neighbours if they differ by one step on at most
    `connectivity` axes. Each sample and channel has labels and a count of its own.

    >>> label(np.array([[1, 0, 1], [1, 0, 0], [0, 1, 1]]))
    (array([[1, 0, 2],
           [1, 0, 0],
           [0, 3, 3]], dtype=int32), array(3, dtype=int32))
    """
    steps = checked_connectivity(mask, connectivity)
    axes = tuple(spatial_axes(mask))
    if _is_empty(mask):
        return np.zeros_like(mask, np.int32), i32(np.count_nonzero(mask, axis=axes))
    one = functools.partial(_label_plane, connectivity=steps, mode="constant", cval=0)
    labels, counts = on_each_channel(one, mask != 0)
    return labels, np.squeeze(counts, axis=tuple(spatial_axes(counts)))


@tw.stencil
def _is_on_the_edge(img: Any) -> Any:
    return any((p == 0) | (p == n - 1) for p, n in zip(tw.position(), img.shape, strict=True))


@tw.fuse
def fill_holes(mask: Any, connectivity: tw.Const = 1) -> Any:
    """The mask, with the zeros that no path of zeros joins to the edge: `binary_fill_holes`.

    `connectivity` is that of such a path, as for `label`.

    >>> fill_holes(np.array([0, 1, 0, 0, 1, 0]))
    array([False,  True,  True,  True,  True, False])
    """
    steps = checked_connectivity(mask, connectivity)

    def filled(empty: Any) -> tuple[Any]:
        return (~seeded_components(empty, _is_on_the_edge(empty), steps),)

    return on_each_channel(filled, mask == 0)[0]
