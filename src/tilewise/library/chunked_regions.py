"""`regions` on Dask arrays. Each chunk gives totals for the labels it has, and a tree adds them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library import chunk_graphs
from tilewise.library.chunk_graphs import Index, converted, is_lazy, letters_of, numbers_in, on_host

AVERAGED = {"centroid": "places", "mean": "values"}
"""The measures that are a total over the area."""
_FAN_IN = 16
_COMBINED: dict[str, Any] = {"min": np.minimum, "max": np.maximum}

Totals = dict[str, Any]
"""Columns with a row for each "key": a label's row times the number of samples, plus a sample."""


def regions_in_chunks(
    measure: Callable[..., Any],
    labels: Any,
    img: Any,
    count: Any,
    measures: tuple[str, ...],
    layout: str,
    **options: Any,
) -> tuple[Any, ...]:
    from dask.base import tokenize
    from dask.delayed import Delayed

    rank = sum(each in "DHW" for each in layout)
    given = [each for each in (labels, img) if each is not None]
    nothing = [_without_pixels(each, layout) for each in (labels, img)]
    models = measure(*nothing, count=1, measures=measures, layout=layout, **options)
    options.pop("dtype", None)
    plain = measure(*nothing, count=1, measures=measures, layout=layout, **options)
    batch = np.broadcast_shapes(*(_part(each, layout, "N") for each in given))
    if len({_part(each, layout, "DHW") for each in given}) > 1:
        raise tw.ArgumentError("labels and img must have one size")
    labels, *images = (_as_a_batch(each, layout, batch) for each in given)
    images = [each.rechunk((*labels.chunks, -1)[: each.ndim]) for each in images]
    # Labels may take a pass over everything first, during which the image must not pile up.
    awaited = [(labels.name, *index) for index, _ in chunk_graphs.chunks_of(labels)]
    images = [chunk_graphs.read_after(each, labels, awaited) for each in images]

    names = tuple(dict.fromkeys(["area", *(AVERAGED.get(each, each) for each in measures)]))
    has_channels = bool(images) and images[0].ndim > labels.ndim
    letters = "N" * len(batch) + "DHW"[-rank:] + "C" * has_channels
    limit = None if is_lazy(count) else count
    token = tokenize(labels, images, count, measures, options, [each.dtype for each in models])
    tasks: dict[Any, Any] = {}
    for index, origin in chunk_graphs.chunks_of(labels):
        of_chunk = functools.partial(
            _totals, measure, names, limit, batch, origin, layout=letters, **options
        )
        blocks = [(each.name, *(*index, 0)[: each.ndim]) for each in (labels, *images)]
        tasks[f"regions-chunk-{token}", *index] = of_chunk, *blocks
    level = [*tasks]
    while len(level) > _FAN_IN:
        groups = [level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN)]
        level = [(f"regions-merged-{token}", len(tasks) + at) for at in range(len(groups))]
        tasks.update((key, (_merged, group)) for key, group in zip(level, groups, strict=True))
    name, counts = f"regions-{token}", [count.max()] if is_lazy(count) else []
    rows = (counts[0].name,) if counts else count
    tasks[name] = functools.partial(_in_full, batch), (_merged, level), rows
    graph = chunk_graphs.graph_of(name, tasks, labels, *images, *counts)
    totals = Delayed(name, graph)
    columns = []
    for each, model, unconverted in zip(measures, models, plain, strict=True):
        shape = *batch, math.nan if limit is None else limit, *model.shape[len(batch) + 1 :]
        task = functools.partial(_finished, each, unconverted.dtype, model.dtype), name
        columns.append(
            chunk_graphs.in_one_chunk(f"{each}-{token}", task, totals, shape, model.dtype)
        )
    return tuple(columns)


def _part(array: Any, layout: str, wanted: str) -> Index:
    axes = zip(letters_of(array, layout), array.shape, strict=True)
    return tuple(size for letter, size in axes if letter in wanted)


def _without_pixels(array: Any, layout: str) -> Any:
    if not is_lazy(array):
        return array
    axes = zip(letters_of(array, layout), array.shape, strict=True)
    return np.zeros([0 if letter in "DHW" else size for letter, size in axes], array.dtype)


def _as_a_batch(array: Any, layout: str, batch: Index) -> Any:
    """`array` with all of the batch first, and any channels last."""
    letters = letters_of(array, layout)
    order = sorted(range(array.ndim), key=lambda axis: {"N": 0, "C": 2}.get(letters[axis], 1))
    array = array.transpose(order)
    return np.broadcast_to(array, batch + array.shape[letters.count("N") :])


def _totals(
    measure: Callable[..., Any],
    names: tuple[str, ...],
    limit: int | None,
    batch: Index,
    origin: Index,
    labels: Any,
    img: Any = None,
    **options: Any,
) -> Totals:
    greatest = max(int(labels.max()), 0) if labels.size else 0
    rows = greatest if limit is None else min(greatest, limit)
    found = measure(labels, img, count=1 << rows.bit_length(), measures=names, **options)
    samples = numbers_in(batch, origin[: len(batch)], labels.shape[: len(batch)])
    tables = [on_host(each) for each in found]
    tables = [each.reshape(len(samples), *each.shape[len(batch) :]) for each in tables]
    sample, row = np.nonzero(tables[0][:, :rows])
    totals = {name: each[sample, row] for name, each in zip(names, tables, strict=True)}
    corner = np.array(origin[len(batch) :])
    if "places" in totals:
        totals["places"] += totals["area"][:, None] * corner
    if "bbox" in totals:
        totals["bbox"] = totals["bbox"] + np.tile(corner, 2)
    for name in totals.keys() & {"sum", "values"}:
        if totals[name].dtype.kind == "f":
            totals[name] = totals[name].astype(np.float64)
    return {"key": row * math.prod(batch) + samples[sample], **totals}


def _merged(parts: Sequence[Totals]) -> Totals:
    every = np.concatenate([each["key"] for each in parts])
    order = np.argsort(every, kind="stable")
    starts = np.flatnonzero(np.diff(every[order], prepend=-1))
    merged = {"key": every[order[starts]]}
    for name in parts[0].keys() - merged.keys():
        column = np.concatenate([each[name] for each in parts])[order]
        with np.errstate(all="ignore"):
            if name == "bbox":
                least, most = np.hsplit(column, 2)
                ends = np.minimum.reduceat(least, starts), np.maximum.reduceat(most, starts)
                merged[name] = np.hstack(ends)
            else:
                merged[name] = _COMBINED.get(name, np.add).reduceat(column, starts)
    return merged


def _in_full(batch: Index, totals: Totals, count: Any) -> Totals:
    """The totals with a row for every label of every sample."""
    samples = math.prod(batch)
    row, sample = np.divmod(totals["key"], max(samples, 1))
    count = int(row.max(initial=-1) + 1 if count is None else count)
    is_kept, tables = row < count, {}
    for name in totals.keys() - {"key"}:
        column = totals[name]
        table = np.zeros((samples, count, *column.shape[1:]), column.dtype)
        table[sample[is_kept], row[is_kept]] = column[is_kept]
        tables[name] = table.reshape(*batch, *table.shape[1:])
    return tables


def _finished(name: str, usual: Any, dtype: Any, totals: Mapping[str, Any]) -> Any:
    column = totals[AVERAGED.get(name, name)]
    if name in AVERAGED:
        area = totals["area"][(..., *[None] * (column.ndim - totals["area"].ndim))]
        real = np.dtype(f"f{max(usual.itemsize, dtype.itemsize * (dtype.kind == 'f'), 4)}")
        with np.errstate(all="ignore"):
            column = column.astype(real) / area.astype(real)
    return converted(column.ravel(), dtype=dtype).reshape(column.shape)
