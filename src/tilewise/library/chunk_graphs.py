"""What chunked forms share: Dask graphs written task by task, and chunks as batches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise import api as tw

Index = tuple[int, ...]


def is_lazy(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def on_host(array: Any) -> Any:
    return np.asarray(tw.asarray(array, "cpu"))


@tw.fuse(layout="...HW")
def converted(values: Any) -> Any:
    """With `dtype=`, rounds and saturates as any result does."""
    return values


def letters_of(array: Any, layout: str) -> str:
    """The letters of an image, which may lack the channels, or those and the batch."""
    for letters in layout, layout.replace("C", ""), layout.replace("C", "").replace("N", ""):
        if len(letters) == array.ndim:
            return letters
    raise tw.ArgumentError(f"an array of shape {array.shape} does not fit the layout {layout}")


def chunks_of(array: Any) -> Iterator[tuple[Index, Index]]:
    """Each chunk's index and first position, in C order."""
    starts = [enumerate(itertools.accumulate(sizes[:-1], initial=0)) for sizes in array.chunks]
    for pairs in itertools.product(*starts):
        index, origin = zip(*pairs, strict=True)
        yield index, origin


def numbers_in(shape: Sequence[int], origin: Sequence[int], part: Sequence[int]) -> Any:
    """The places, in C order, of the elements of a part of an array."""
    places = np.zeros((), np.int64)
    for extent, start, size in zip(shape, origin, part, strict=True):
        places = places[..., None] * extent + np.arange(start, start + size)
    return places.ravel()


def graph_of(name: str, tasks: Mapping[Any, Any], *inputs: Any) -> Any:
    from dask.highlevelgraph import HighLevelGraph

    return HighLevelGraph.from_collections(name, dict(tasks), inputs)


def in_one_chunk(name: str, task: Any, needs: Any, shape: Sequence[Any], dtype: Any) -> Any:
    """The array that one task makes from the collection `needs`. A size may be NaN."""
    import dask.array as da

    graph = graph_of(name, {(name, *[0] * len(shape)): task}, needs)
    return da.Array(
        graph, name, [(each,) for each in shape], meta=np.empty([0] * len(shape), dtype)
    )


def read_after(array: Any, first: Any, awaited: Sequence[Any]) -> Any:
    """`array`, computed anew after `first`, so that Dask holds none of its chunks till then.

    Each chunk waits for its own key of `awaited`, in the graph of `first`. With one for all, as in
    Dask's `bind`, the scheduler can start by reading them all.
    """
    import dask.array as da
    from dask._task_spec import Task, TaskRef, convert_legacy_graph
    from dask.base import tokenize
    from dask.core import flatten

    name = f"again-{tokenize(array.name, awaited[0])}"
    nodes = convert_legacy_graph(dict(array.__dask_graph__()))
    tasks: dict[Any, Any] = {}
    copies: dict[Any, Any] = {}
    gates = {}
    for number, chunk in enumerate(flatten(array.__dask_keys__())):
        gate, pending = (f"{name}-gate", number), [chunk]
        tasks[gate] = Task(gate, _first, None, TaskRef(awaited[number]))
        while pending:
            key = pending.pop()
            node = nodes.get(key)
            is_stored = node is None or not (node.dependencies or isinstance(node, Task))
            if not is_stored and key not in copies:
                copies[key], gates[key] = (f"{name}-step", len(copies)), gate
                pending += node.dependencies
        result = name, *chunk[1:]
        tasks[result] = Task(result, _first, TaskRef(copies.get(chunk, chunk)))
    for key, copy in copies.items():
        renamed = {each: copies[each] for each in nodes[key].dependencies if each in copies}
        node = nodes[key].substitute(renamed, key=copy)
        tasks[copy] = node if renamed else Task(copy, _first, node, TaskRef(gates[key]))
    return da.Array(graph_of(name, tasks, array, first), name, array.chunks, meta=array._meta)


def in_turn(name: str, keys: Sequence[Any], task: Any) -> dict[Any, Any]:
    """The tasks by which `task`, called `name`, makes Dask prefer to compute `keys` in order.

    Left to itself, Dask visits chunks far apart, and holds the neighbours that each overlaps.
    """
    turns = [(f"{name}-turn", number) for number in range(len(keys))]
    links = zip(turns, [None, *turns], keys, strict=False)
    chain = {turn: (_first, None, before, key) for turn, before, key in links}
    return {**chain, name: (_first, task, turns[-1])}


def _first(value: Any, *awaited: Any) -> Any:
    return value
