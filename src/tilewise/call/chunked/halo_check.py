"""Detecting out-of-halo reads, which go further than `halo=` promised, so that they raise."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.call.chunked.reach import gathers_along
from tilewise.dtypes import BOOL
from tilewise.errors import ArgumentError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Border, Graph, Image
from tilewise.ir.traverse import loop_parts, loop_result, walk
from tilewise.schedule.halos import stages_behind


def halos_of(halo: Any, axes: Sequence[int]) -> dict[int, int]:
    if halo is None:
        return {}
    values = list(halo) if np.iterable(halo) else [halo] * len(axes)
    if len(values) != len(axes) or not all(
        isinstance(each, numbers.Integral) and 0 <= int(each) < 1 << 30 for each in values
    ):
        raise ArgumentError(
            f"halo takes a number of pixels, or one for each of the {len(axes)} spatial axes, "
            f"not {halo!r}"
        )
    return dict(zip(axes, map(int, values), strict=True))


def out_of_halo(function: str, halo: Any) -> ArgumentError:
    return ArgumentError(
        f"{function} read further from its pixel than halo={halo!r}; give a larger one"
    )


def offset_within(index: Expr, position: Expr, halo: int) -> tuple[Expr, Expr]:
    """Returns `index - position` clamped to `halo`, and whether the clamp changed it."""
    dtype = max(index.dtype, position.dtype, key=lambda each: each.size)
    index, centre = build.cast(index, dtype), build.cast(position, dtype)
    held = build.clamp(index, build.sub(centre, halo), build.add(centre, halo))
    offset = build.clamp(build.sub(held, centre), -halo, halo)
    return build.cast(offset, position.dtype), build.ne(held, index)


def out_of_halo_flags(
    graph: Graph,
    positions: Mapping[int, Expr],
    halos: Mapping[int, int],
    is_promised: Callable[[Expr, int], bool] = gathers_along,
) -> Image | None:
    """Builds an output that is true where a result depends on an out-of-halo read, if any can."""
    tainted: dict[Expr, Expr] = {}
    flags: dict[Image, Image] = {}

    def flags_of(stages: list[Image]) -> Image | None:
        flag = build.any_of(tainted[value] for stage in stages for value in stage.values)
        if flag is build.FALSE:
            return None
        like = frozenset[Image]().union(*(each.like for each in stages if graph.any_shapes))
        return Image("strayed", BOOL, 1 if graph.channels_alike else None, (flag,), like)

    def of_read(read: Expr) -> list[Expr]:
        found = [
            offset_within(read.args[axis], position, halos[axis])[1]
            for axis, position in positions.items()
            if is_promised(read, axis)
        ]
        if image := flags.get(read.attr.image):
            border = read.attr.border and Border(read.attr.border.mode)
            access = dataclasses.replace(read.attr, image=image, channel=0, border=border)
            found.append(node(read.op, BOOL, read.args, access))
        return found

    for stage in stages_behind(graph.outputs):
        for expr in walk(stage.values, tainted):
            from_read = of_read(expr) if expr.is_read else []
            tainted[expr] = build.any_of([*from_read, _inherited(expr, tainted)])
        if stage_flags := flags_of([stage]):
            flags[stage] = stage_flags
    return flags_of(list(graph.outputs))


def _inherited(expr: Expr, tainted: Mapping[Expr, Expr]) -> Expr:
    """Whether `expr` depends on a tainted operand. Only the taken side of a branch counts."""
    taints = [tainted[each] for each in expr.args]
    if all(each is build.FALSE for each in taints):
        return build.FALSE
    if expr.op == "select":
        return build.bit_or(taints[0], build.select(expr.args[0], taints[1], taints[2]))
    if expr.op in ("and", "or") and expr.dtype is BOOL:
        undecided = [each if expr.op == "and" else build.invert(each) for each in expr.args]
        either_open = [build.bit_or(*pair) for pair in zip(undecided, taints, strict=True)]
        return build.all_of([build.any_of(taints), *either_open])
    if expr.op != "loop":
        return build.any_of(taints)
    count, going, initials, updates = loop_parts(expr)
    so_far = build.variable("strayed", BOOL, scope=expr.attr.scope)
    in_body = build.bit_and(going, build.any_of(tainted[each] for each in updates))
    at_start = build.any_of(tainted[each] for each in (count, *initials))
    # The loop skips its updates once `going` is false, so a taint there takes one more trip.
    again = build.bit_and(build.bit_or(going, tainted[going]), build.invert(so_far))
    update = build.any_of([so_far, in_body, tainted[going]])
    loop = dataclasses.replace(expr.attr, carried=(*expr.attr.carried, so_far))
    args = count, again, *initials, at_start, *updates, update
    return loop_result(node("loop", BOOL, args, loop), len(initials))
