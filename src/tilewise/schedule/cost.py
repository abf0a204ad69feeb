"""Counting what a phase does for one pixel."""

import functools
from typing import NamedTuple

from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.traverse import loop_parts, walk
from tilewise.schedule.groups import Phase

_FREE = ("const", "var", "uniform", "extent", "result", "loop", "read", "table")
_DEAR = {"div": 6, "sqrt": 6, "quot": 12, "rem": 12, "fmod": 20, "read_at": 16}
_ROUNDING = ("floor", "ceil", "trunc", "rint")
_TRIPS_WHEN_UNKNOWN = 32


class Work(NamedTuple):
    code: int
    """Instructions in the kernel's text."""
    operations: int
    """Instructions executed."""
    live: int
    """Registers that stay in use between one row of the window and the next, at a guess."""
    irregular: bool
    """Whether pixels take their own paths, through gathers or loops that end when they please."""


def _weight(expr: Expr) -> int:
    if expr.op in _FREE:
        return 0
    return _DEAR.get(expr.op, 16 if expr.op in MATHS and expr.op not in _ROUNDING else 1)


@functools.lru_cache(maxsize=256)
def work_of(phase: Phase) -> Work:
    nodes = walk(phase.values)
    loops = [expr for expr in nodes if expr.op == "loop"]
    trips = {}
    for loop in loops:
        count, condition, _, _ = loop_parts(loop)
        known = count.op == "const" and condition.op == "const"
        trips[loop.attr.scope] = count.attr if known else min(count.bounds[1], _TRIPS_WHEN_UNKNOWN)
    operations = 0
    for expr in nodes:
        executed = _weight(expr)
        for scope in expr.scopes:
            executed *= trips[scope]
        operations += executed
    irregular = any(read.op == "read_at" for read in phase.reads) or any(
        loop.args[1].op != "const" for loop in loops
    )
    return Work(sum(map(_weight, nodes)), operations, _live_between_rows(nodes, phase), irregular)


def _live_between_rows(nodes: list[Expr], phase: Phase) -> int:
    """The most computed values that wait for a later row (or, in one row, column) of reads."""
    axis = 1 if phase.halo.rows else 2
    ready: dict[Expr, int] = {}
    last_use: dict[Expr, int] = {}
    for expr in nodes:
        times = [ready[arg] for arg in expr.args if arg in ready]
        if expr.op == "read":
            times.append(expr.args[axis].bounds[1])
        if times:
            ready[expr] = max(times)
            for arg in expr.args:
                if arg in ready and arg.op != "read":
                    last_use[arg] = max(last_use.get(arg, ready[expr]), ready[expr])
    events = sorted(
        event for expr, end in last_use.items() if end > ready[expr]
        for event in ((ready[expr], 1), (end, -1))
    )  # fmt: skip
    live = most = 0
    for _, change in events:
        live += change
        most = max(most, live)
    carried = max((len(expr.attr.carried) for expr in nodes if expr.op == "loop"), default=0)
    return max(most, carried, 1)
