"""Decides for each stage whether it is inlined, staged in a tile, or stored in device memory."""

from collections.abc import Callable, Iterable, Sequence

from tilewise.dtypes import DType, narrowest
from tilewise.ir import stages
from tilewise.ir.expr import Expr, node
from tilewise.ir.ranks import expand_ranks
from tilewise.ir.stages import Access, Border, Graph, Image
from tilewise.ir.traverse import rewrite
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import (
    Halo,
    halo_of,
    leaves_plane,
    runs_along_depth,
    stages_behind,
    union,
)
from tilewise.schedule.sharing import share_work
from tilewise.schedule.staging import FREE_TO_REPEAT


def fuse(graph: Graph, widest: Halo, fits: Callable[[Group], bool]) -> list[Group]:
    """The kernels to run, in order. The last one's targets are the graph's outputs.

    A stage is stored if a tile cannot hold what its readers need, if staging it would take a
    margin wider than `widest`, or if its group is otherwise one that `fits` refuses.
    """
    behind = stages_behind(graph.outputs)
    readers: dict[Image, list[tuple[Image, Expr]]] = {image: [] for image in behind}
    for consumer, reads in behind.items():
        for read in reads:
            if read.attr.image.values:
                readers[read.attr.image].append((consumer, read))
    # A stage that is read only at the pixel being computed is inlined; the others are kept.
    kept = [image for image in behind if any(read.attr.border for _, read in readers[image])]
    stored = {image for image in kept if not _can_stage(image, [r for _, r in readers[image]])}
    # A pass along the depth runs best alone, turned so that a block of its pixels shares loads.
    stored |= {image for image in kept if runs_along_depth(behind[image])}
    if len({read.attr.border.mode == "wrap" for read in _offset_reads(behind.values())}) > 1:
        stored = set(kept)
    while True:
        _cut_wide_margins(readers, stored, widest)
        groups, origins = _split(graph, list(behind), set(kept), stored)
        too_big = next((each for each in groups if len(each.phases) > 1 and not fits(each)), None)
        if too_big is None:
            return [share_work(each, fits) for each in groups]
        middle = too_big.phases[(len(too_big.phases) - 1) // 2]
        stored.update(origins[image] for image in middle.images)


def storage_type(dtype: DType, values: Sequence[Expr]) -> DType:
    """For a stored stage: narrower than `dtype` if its range allows."""
    if dtype.kind != "i":
        return dtype
    narrow = narrowest((min(v.bounds[0] for v in values), max(v.bounds[1] for v in values)))
    return narrow if narrow.size < min(dtype.size, 4) else dtype


def _offset_reads(reads: Iterable[list[Expr]]) -> list[Expr]:
    return [read for each in reads for read in each if read.op == "read" and read.attr.border]


def _can_stage(image: Image, reads: list[Expr]) -> bool:
    borders = {read.attr.border for read in reads} - {None}
    same_type = all(read.dtype is image.values[0].dtype for read in reads)
    return len(borders) == 1 and same_type and not any(map(leaves_plane, reads))


def _cut_wide_margins(
    readers: dict[Image, list[tuple[Image, Expr]]], stored: set[Image], widest: Halo
) -> None:
    margins: dict[Image, Halo] = {}
    for image in reversed(readers):
        if image not in stored:
            margin = union(margins[each].plus(halo_of(read)) for each, read in readers[image])
            too_wide = margin.rows > widest.rows or margin.columns > widest.columns
            if too_wide and any(read.attr.border for _, read in readers[image]):
                stored.add(image)
            margins[image] = margin
        if image in stored:
            margins[image] = Halo()


def _split(
    graph: Graph, order: list[Image], kept: set[Image], stored: set[Image]
) -> tuple[list[Group], dict[Image, Image]]:
    """The groups, and which stage each of their staged images is a channel of."""
    became: dict[Expr, Expr] = {}
    inlined: dict[Image, tuple[Expr, ...]] = {}
    homes: dict[Image, list[tuple[Image, int]]] = {}
    origins: dict[Image, Image] = {}
    names: dict[Expr, str] = {}
    groups: list[Group] = []

    def redirect(expr: Expr) -> Expr:
        if expr.op not in ("read", "read_at") or not expr.attr.image.values:
            return expr
        access: Access = expr.attr
        if access.image in inlined:
            return inlined[access.image][access.channel]
        return _read_from(homes[access.image][access.channel], expr, access.border)

    def group_of(name: str, outputs: list[Image]) -> Group:
        targets = tuple(Image(each.name, each.dtype, each.channels) for each in outputs)
        return Group(name, graph.rank, tuple(outputs), targets, names)

    outputs = {}
    for image in order:
        values = expand_ranks(rewrite(image.values, redirect, became))
        names.update({became[expr]: name for expr, name in graph.names.items() if expr in became})
        if image in graph.outputs:
            outputs[image] = Image(image.name, image.dtype, image.channels, values)
            continue
        if image not in kept:
            inlined[image] = values
            continue
        if image in stored:
            dtype = storage_type(image.dtype, values)
            name = f"{graph.name}_{image.name}"
            groups.append(group_of(name, [Image(image.name, dtype, image.channels, values)]))
            homes[image] = [(groups[-1].targets[0], channel) for channel in range(image.planes)]
        else:
            planes = [Image(image.name, value.dtype, None, (value,)) for value in values]
            origins.update(dict.fromkeys(planes, image))
            homes[image] = [(plane, 0) for plane in planes]
        for value, home in zip(image.values, homes[image], strict=True):
            if value.op not in FREE_TO_REPEAT:  # later stages read it rather than compute it
                became[value] = stages.read(Access(*home, None), value.dtype)
    return [*groups, group_of(graph.name, [outputs[each] for each in graph.outputs])], origins


def _read_from(home: tuple[Image, int], like: Expr, border: Border | None) -> Expr:
    return node(like.op, like.dtype, like.args, Access(*home, border))
