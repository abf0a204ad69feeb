"""Inspecting and rewriting a kernel's statements."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Barrier,
    Break,
    Buffer,
    For,
    Forever,
    If,
    Kernel,
    Let,
    Overrun,
    Statement,
    Store,
    TripCount,
    operands,
    statements,
)
from tilewise.ir.traverse import walk

Statements = list[Statement]


def blocks(statement: Statement) -> dict[str, Statements]:
    """The statements directly inside `statement`, by field."""
    return {name: value for name, value in vars(statement).items() if isinstance(value, list)}


def replaced(statement: Statement, **fields: object) -> Statement:
    return dataclasses.replace(statement, **fields)  # type: ignore[arg-type]


def map_blocks(body: Statements, change: Callable[[Statements], Statements]) -> Statements:
    """`body` with `change` applied to it and to every block in it, the innermost first."""
    return change(
        [
            replaced(each, **{name: map_blocks(inner, change) for name, inner in nested.items()})
            if (nested := blocks(each))
            else each
            for each in body
        ]
    )


def map_statements(
    body: Statements, change: Callable[[Statement], Sequence[Statement]]
) -> Statements:
    return map_blocks(body, lambda block: [new for old in block for new in change(old)])


def variables_read(statement: Statement) -> list[Expr]:
    """The variables that `statement` itself reads, once for each occurrence."""
    roots = list(operands(statement).values())
    occurrences = [*roots, *(arg for expr in walk(roots) for arg in expr.args)]
    return [each for each in occurrences if each.op == "var"]


def variable_set(statement: Statement) -> Expr | None:
    """The variable that `statement` declares or assigns."""
    return getattr(statement, "variable", None)


def variable_declared(statement: Statement) -> Expr | None:
    return None if isinstance(statement, Assign) else variable_set(statement)


def variables_assigned(body: Sequence[Statement]) -> set[Expr]:
    return {each.variable for each in statements(body) if isinstance(each, Assign)}


def differing_between_threads(body: Sequence[Statement]) -> set[Expr]:
    """The expressions in `body` that depend on the thread's index."""
    found: set[Expr] = set()
    while True:
        known = len(found)
        for statement in statements(body):
            roots = operands(statement).values()
            for expr in walk(roots):
                is_per_thread = expr.op == "builtin" and expr.attr[0] in ("thread", "simd_lane")
                if is_per_thread or not found.isdisjoint(expr.args):
                    found.add(expr)
            if (variable := variable_set(statement)) and not found.isdisjoint(roots):
                found.add(variable)
        if len(found) == known:
            return found


def substituted(statement: Statement, replacements: Mapping[Expr, Expr]) -> Statement:
    """`statement` with `replacements` made, and nothing simplified."""
    fields = {name: value for name, value in vars(statement).items() if isinstance(value, Expr)}
    became: dict[Expr, Expr] = {}
    for expr in walk(fields.values()):
        args = tuple([became[arg] for arg in expr.args])
        unchanged = args == expr.args
        became[expr] = replacements.get(expr) or (
            expr if unchanged else build.with_args(expr, args)
        )
    return replaced(statement, **{name: became[value] for name, value in fields.items()})


def all_substituted(body: Statements, replacements: Mapping[Expr, Expr]) -> Statements:
    return map_statements(body, lambda each: [substituted(each, replacements)])


Storage = Expr | Buffer
"""A variable or an array."""


def storage_read(statement: Statement) -> set[Storage]:
    """What `statement` and those inside it read."""
    parts = expressions([statement])
    return {e if e.op == "var" else e.attr for e in parts if e.op in ("var", "load")}


def storage_written(statement: Statement) -> set[Storage]:
    """What `statement` and those inside it declare, assign or store to."""
    targets = (
        target
        for each in statements([statement])
        for target in (variable_set(each), isinstance(each, Store | Atomic) and each.buffer)
    )
    return {each for each in targets if each}


def is_fence(statement: Statement) -> bool:
    """Whether nothing may move across `statement`: it waits for other threads, or may leave."""
    if isinstance(statement, For | Forever):
        waits = any(isinstance(each, Barrier) for each in statements(statement.body))
        return waits or any(each.op == "simd" for each in expressions([statement]))
    is_simd = isinstance(statement, Let) and statement.value.op == "simd"
    inner = (each for block in blocks(statement).values() for each in block)
    return is_simd or isinstance(statement, Barrier | Break) or any(map(is_fence, inner))


def buffers_accessed(statement: Statement) -> set[Buffer]:
    loaded = {each.attr for each in walk(operands(statement).values()) if each.op == "load"}
    return loaded | {statement.buffer} if isinstance(statement, Store | Atomic) else loaded


def orders_device_memory(kernel: Kernel) -> bool:
    """Whether barriers must order device accesses too: one follows a use of a written array."""
    used = False
    for statement in statements(kernel.body):
        # In a loop, an access further down comes before the next iteration's barrier.
        reached = statements([statement]) if isinstance(statement, For | Forever) else [statement]
        used = used or any(
            buffer.space == "device" and buffer.writable
            for each in reached
            for buffer in buffers_accessed(each)
        )
        if used and isinstance(statement, Barrier) and not statement.threadgroup_only:
            return True
    return False


def expressions(body: Sequence[Statement]) -> list[Expr]:
    """Every node that `body` evaluates."""
    return walk(each for statement in statements(body) for each in operands(statement).values())


Widths = defaultdict[Buffer, set[int]]


def widths_of(body: Sequence[Statement]) -> tuple[Widths, Widths]:
    """For each buffer, the sizes in bytes of its loads, and of its stores."""
    loaded: Widths = defaultdict(set)
    stored: Widths = defaultdict(set)
    for expr in expressions(body):
        if expr.op == "load":
            loaded[expr.attr].add(expr.lanes * expr.dtype.size)
    for statement in statements(body):
        if isinstance(statement, Store):
            stored[statement.buffer].add(statement.value.lanes * statement.value.dtype.size)
    return loaded, stored


def trip_count_of(loop: Expr) -> TripCount:
    """The trip count of a `loop` expression."""
    if loop.attr.limit:
        return TripCount(loop.attr.limit, is_limit=True)
    return TripCount(math.inf if loop.attr.endless else loop.args[0].bounds[1], is_limit=False)


def limit_of(statement: Statement) -> int:
    """The iteration limit of a loop that has one, or 0."""
    trips = statement.trips if isinstance(statement, For | Forever) else None
    return int(trips.most) if trips and trips.is_limit else 0


def enforced(loop: For | Forever) -> Statements:
    """`loop` with a counter that fails the launch at its limit, where integers could overflow."""
    assert loop.trips
    count = build.variable("turns", I32)
    check = If(build.eq(count, limit_of(loop)), [Overrun(), Break()])
    body = [Assign(count, build.add(count, 1)), check, *loop.body]
    counting = replaced(loop, body=body, trips=loop.trips._replace(is_limit=False))
    return [Let(count, build.const(0), mutable=True), counting]
