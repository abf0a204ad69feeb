"""`label` on Dask arrays.

Each chunk is labelled, and keeps only its faces and the row in which each piece begins. One union
joins the pieces that touch, and numbers them. Then each chunk is read and labelled again.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise import api as tw
from tilewise.library import chunk_graphs
from tilewise.library.chunk_graphs import Index, converted, numbers_in, on_host
from tilewise.library.colour import lookup

_SHORTEST_TABLE = 1 << 15
"""The length of a shorter table would be compiled in."""

Faces = Mapping[tuple[int, int], Any]
"""By spatial axis, and 0 or -1 for its end: a chunk's outermost pieces."""


class _Survey(NamedTuple):
    faces: Faces
    rows: Any
    """For each piece, the row of the whole array that has its first pixel."""


def label_in_chunks(
    label: Callable[..., Any], mask: Any, connectivity: Any, layout: str, **options: Any
) -> tuple[Any, Any]:
    import dask.array as da
    from dask.base import tokenize
    from dask.delayed import Delayed

    spatial = [each for each in layout if each in "DHW"]
    letters = chunk_graphs.letters_of(mask, layout)
    nothing = np.zeros([0 if each in spatial else 1 for each in letters], mask.dtype)
    no_labels, no_count = label(nothing, connectivity, layout=layout, **options)
    # Samples and channels go first, as a batch.
    order = sorted(range(mask.ndim), key=lambda axis: letters[axis] in spatial)
    mask, rank = mask.transpose(order), len(spatial)
    options.pop("dtype", None)
    batch = "N" * (mask.ndim - rank) + "DHW"[-rank:]
    pieces = functools.partial(_pieces, label, connectivity, rank, layout=batch, **options)
    token = tokenize(mask.name, connectivity, layout, options, no_labels.dtype, no_count.dtype)
    survey, links, rows, joined, table = (
        f"label-{step}-{token}" for step in ("survey", "links", "rows", "joined", "table")
    )
    origins = dict(chunk_graphs.chunks_of(mask))
    number_of = {index: number for number, index in enumerate(origins)}
    tasks: dict[Any, Any] = {}
    for index, origin in origins.items():
        surveyed = functools.partial(_surveyed, pieces, rank, mask.shape, origin)
        tasks[survey, *index] = surveyed, (mask.name, *index)
        tasks[rows, *index] = operator.attrgetter("rows"), (survey, *index)
        tasks[table, *index] = operator.getitem, joined, number_of[index]
        beside = {
            step: other
            for step in _steps(rank, connectivity)
            if step > (0,) * rank and (other := _moved(index, step)) in origins
        }
        numbered = {step: number_of[other] for step, other in beside.items()}
        linked = functools.partial(_links, connectivity, number_of[index], numbered)
        tasks[links, *index] = linked, *((survey, *each) for each in (index, *beside.values()))
    shape = mask.shape[:-rank]
    numbering = functools.partial(_numbering, shape, math.prod(mask.shape[-rank:-1]))
    keys = [[(name, *index) for index in origins] for name in (rows, links)]
    tasks |= chunk_graphs.in_turn(joined, keys[1], (numbering, *keys))
    found = Delayed(joined, chunk_graphs.graph_of(joined, tasks, mask))

    again = chunk_graphs.read_after(mask, found, [(table, *index) for index in origins])
    name = f"label-{token}"
    renumbered = functools.partial(_renumbered, pieces, no_labels.dtype, options.get("device"))
    tasks = {}
    for index in origins:
        tasks[name, *index] = renumbered, (again.name, *index), (table, *index)
    graph = chunk_graphs.graph_of(name, tasks, again, found)
    labels = da.Array(graph, name, mask.chunks, meta=mask._meta.astype(no_labels.dtype))
    counted = functools.partial(_counts, no_count.dtype), joined
    count = chunk_graphs.in_one_chunk(f"label-count-{token}", counted, found, shape, no_count.dtype)
    return labels.transpose(np.argsort(order).tolist()), count


def _steps(rank: int, connectivity: int) -> list[Index]:
    """The offsets that differ from none on at most `connectivity` axes."""
    offsets = itertools.product((-1, 0, 1), repeat=rank)
    return [each for each in offsets if np.count_nonzero(each) <= connectivity]


def _moved(index: Index, step: Index) -> Index:
    return (*index[: -len(step)], *map(operator.add, index[-len(step) :], step))


@tw.fuse
def _counted_on(labels: Any, before: Any) -> Any:
    return np.where(labels > 0, labels + before, 0).astype(np.int32)


def _pieces(
    label: Callable[..., Any], connectivity: int, rank: int, mask: Any, **options: Any
) -> tuple[Any, int]:
    """A chunk's labels, which go on from one sample to the next, and their count."""
    labels, counts = label(mask, connectivity, **options)
    if counts.size > 1:
        before = counts.cumsum(dtype=np.int32).reshape(counts.shape) - counts
        labels = _counted_on(labels, before.reshape(counts.shape + (1,) * rank), **options)
    return labels, int(counts.sum())


def _surveyed(
    pieces: Callable[[Any], tuple[Any, int]], rank: int, shape: Index, origin: Index, mask: Any
) -> _Survey:
    labels, count = pieces(mask)
    faces = {
        (axis, end): np.array(on_host(labels[_at_ends(rank, {axis: end})]))
        for axis in range(rank)
        for end in (0, -1)
    }
    if not count:
        return _Survey(faces, np.zeros(0, np.int64))
    so_far = np.maximum.accumulate(on_host(tw.reduce(labels, "max", axis=-1)).ravel())
    rows = numbers_in(shape[:-1], origin[:-1], labels.shape[:-1])
    return _Survey(faces, np.repeat(rows, np.diff(so_far, prepend=0)))


def _at_ends(rank: int, ends: Mapping[int, int]) -> tuple[Any, ...]:
    cuts = {0: slice(1), -1: slice(-1, None)}
    return (..., *(cuts[ends[axis]] if axis in ends else slice(None) for axis in range(rank)))


def _links(
    connectivity: int, number: int, beside: Mapping[Index, int], own: _Survey, *others: _Survey
) -> list[tuple[int, int, Any]]:
    """For each later chunk that it meets: their numbers, and the pairs of pieces that touch."""
    links = []
    for (step, their_number), other in zip(beside.items(), others, strict=True):
        crossed = [axis for axis, each in enumerate(step) if each]
        sides = []
        for survey, forwards in (own, 1), (other, -1):
            ends = {axis: -(step[axis] == forwards) for axis in crossed}
            sides.append(survey.faces[crossed[0], ends[crossed[0]]][_at_ends(len(step), ends)])
        pairs = []
        for shift in _steps(len(step), connectivity - len(crossed)):
            if not any(shift[axis] for axis in crossed):
                ours, theirs = _without(sides[0], shift, 1), _without(sides[1], shift, -1)
                touch = (ours > 0) & (theirs > 0)
                pairs.append(ours[touch].astype(np.int64) << 32 | theirs[touch])
        links.append((number, their_number, np.unique(np.concatenate(pairs))))
    return links


def _without(side: Any, shift: Index, sign: int) -> Any:
    """The part of `side` that still lies on the other when shifted."""
    cuts = {0: slice(None), 1: slice(-1), -1: slice(1, None)}
    return side[..., *(cuts[each * sign] for each in shift)]


def _numbering(
    batch: Index, rows_in_a_sample: int, rows: Sequence[Any], links: Sequence[Any]
) -> list[Any]:
    """Each chunk's labels, by piece; and last, the counts.

    Pieces that begin in one row are already in order, since the chunks come in C order.
    """
    starts = np.cumsum([0, *map(len, rows)])
    first_rows = np.concatenate(rows)
    order = np.argsort(first_rows, kind="stable")
    ranks = np.empty(len(order), np.int64)
    ranks[order] = roots = np.arange(len(order))
    every = [link for each in links for link in each if len(link[2])]
    if every:
        ours = np.concatenate([starts[chunk] + (pairs >> 32) for chunk, _, pairs in every])
        theirs = np.concatenate([starts[chunk] + (pairs & 0xFFFFFFFF) for _, chunk, pairs in every])
        roots = tw.scatter(ranks[ours - 1], ranks[theirs - 1], len(order), "union")
    is_root = roots == np.arange(len(order))
    samples = first_rows[order] // max(rows_in_a_sample, 1)
    counts = np.bincount(samples[is_root], minlength=math.prod(batch))
    labels = np.cumsum(is_root)[roots] - (np.cumsum(counts) - counts)[samples]
    return [*np.split(labels[ranks].astype(np.int32), starts[1:-1]), counts.reshape(batch)]


def _counts(dtype: Any, numbering: Sequence[Any]) -> Any:
    return converted(numbering[-1].ravel(), dtype=dtype).reshape(numbering[-1].shape)


def _renumbered(
    pieces: Callable[[Any], tuple[Any, int]], dtype: Any, device: Any, mask: Any, numbers: Any
) -> Any:
    labels, count = pieces(mask)
    if count != len(numbers):
        raise tw.ArgumentError(
            "label reads each chunk twice, and one has changed; persist() the mask first"
        )
    table = np.zeros(max(1 << count.bit_length(), _SHORTEST_TABLE), np.int32)
    table[1 : count + 1] = numbers
    return lookup(table, labels, layout="...HW", dtype=dtype, device=device)
