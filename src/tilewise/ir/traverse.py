"""Walking and rewriting expressions. Nothing recurses: sums can be very deep."""

import dataclasses
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeVar, get_args

from tilewise.ir import build
from tilewise.ir.expr import Expr, StageOnly, node
from tilewise.ir.graph import Image

Member = TypeVar("Member")

_ARGS = operator.attrgetter("args")
_STAGE_ONLY = frozenset(get_args(StageOnly))


def walk(roots: Iterable[Expr], skip: Container[Any] = ()) -> list[Expr]:
    """Each node once, operands first. Nodes in `skip` are neither listed nor entered."""
    return in_post_order(roots, _ARGS, skip)


def in_post_order(
    roots: Iterable[Member],
    operands_of: Callable[[Member], Sequence[Member]],
    skip: Container[Any] = (),
) -> list[Member]:
    """Each node of any acyclic graph once, operands first. `skip` is as for `walk`."""
    order: list[Member] = []
    seen: set[Member] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        part, operands_done = stack.pop()
        if operands_done:
            order.append(part)
        elif part not in seen and part not in skip:
            seen.add(part)
            stack.append((part, True))
            stack.extend(
                [(each, False) for each in reversed(operands_of(part)) if each not in seen]
            )
    return order


def walk_stages(outputs: Iterable[Image]) -> list[Expr | Image]:
    """Like `walk`, but enters the stages that are read, and lists each after its values."""

    def operands_of(part: Expr | Image) -> Sequence[Expr | Image]:
        if isinstance(part, Image):
            return part.values
        reads_a_stage = part.is_read and part.attr.image.values
        return (*part.args, part.attr.image) if reads_a_stage else part.args

    return in_post_order(outputs, operands_of)


def rewrite(
    roots: Sequence[Expr],
    rule: Callable[[Expr], Expr] = lambda expr: expr,
    replacements: dict[Expr, Expr] | None = None,
) -> tuple[Expr, ...]:
    """`roots` with `rule` applied from the leaves up.

    `replacements` gives nodes to substitute whole, and on return holds what each node became.
    """
    became = {} if replacements is None else replacements
    for expr in walk(roots, became):
        rebuilt = build.rebuild(expr, tuple(became[arg] for arg in expr.args))
        # Simplifying creates no such node, so this is an operand that `rule` has already seen.
        is_done = rebuilt.op != expr.op and rebuilt.op in _STAGE_ONLY
        became[expr] = rebuilt if is_done else rule(rebuilt)
    return tuple(became[root] for root in roots)


def redirected(read: Expr, image: Image) -> Expr:
    """The same read, of another image."""
    return node(read.op, read.dtype, read.args, dataclasses.replace(read.attr, image=image))


def rewrite_stages(
    stages: Iterable[Image],
    copies: dict[Image, Image],
    became: dict[Expr, Expr],
    rule: Callable[[Expr], Expr] = lambda expr: expr,
) -> None:
    """Adds a rewritten copy of each stage to `copies`. Producers come first in `stages`.

    After `rule`, a read of a key of `copies` is redirected to its value. `became` is as `rewrite`'s
    `replacements`.
    """

    def follow(expr: Expr) -> Expr:
        expr = rule(expr)
        is_copied = expr.is_read and expr.attr.image in copies
        return redirected(expr, copies[expr.attr.image]) if is_copied else expr

    for stage in stages:
        copies[stage] = dataclasses.replace(stage, values=rewrite(stage.values, follow, became))


def renamed(names: Mapping[Expr, str], became: Mapping[Expr, Expr]) -> dict[Expr, str]:
    """The user's names, carried over to the nodes that a rewrite produced."""
    return {became[expr]: name for expr, name in names.items() if expr in became}


def union_of(sets: Sequence[frozenset[Member]]) -> frozenset[Member]:
    """The union, which is one of `sets` itself if that holds the others, so that nodes share it."""
    largest = max(sets, key=len, default=frozenset())
    others = [each for each in sets if each is not largest and not each <= largest]
    return largest.union(*others) if others else largest


def loop_parts(loop: Expr) -> tuple[Expr, Expr, tuple[Expr, ...], tuple[Expr, ...]]:
    """A loop's count, condition, initial values and updated values."""
    carried = len(loop.attr.carried)
    return loop.args[0], loop.args[1], loop.args[2 : 2 + carried], loop.args[2 + carried :]


def needed(roots: Iterable[Expr]) -> set[Expr]:
    """The live nodes: all that `roots` depend on, without dead loop-carried values."""
    found: set[Expr] = set()
    feeding: dict[Expr, tuple[Expr, ...]] = {}
    stack = list(roots)
    while stack:
        if (expr := stack.pop()) in found:
            continue
        found.add(expr)
        if expr.op == "loop":
            count, condition, initials, updates = loop_parts(expr)
            for variable, *values in zip(expr.attr.carried, initials, updates, strict=True):
                feeding[variable] = (*feeding.get(variable, ()), *values)
                stack += values if variable in found else []
            stack += count, condition
        elif expr.op == "result":
            stack += expr.args[0].attr.carried[expr.attr], expr.args[0]
        else:
            stack += feeding.get(expr, expr.args)
    return found


def loop_result(loop: Expr, which: int) -> Expr:
    carried = loop.attr.carried[which]
    return node("result", carried.dtype, (loop,), which, carried.lanes)
