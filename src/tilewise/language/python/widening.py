"""Range widening: bounds on the loop-carried integers of a run-time loop."""

import math
from collections.abc import Mapping, Sequence

from tilewise.dtypes import Interval
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr
from tilewise.ir.inequalities import Facts
from tilewise.ir.traverse import loop_parts, walk

_HUGE = 1 << 100
_MOST_IN_A_NEST = 1 << 40
"""The most iterations of nested loops, in total, that one pixel could run in practice."""
_FURTHEST, _LARGEST_STEP = 1 << 62, 1 << 34


def can_overflow(carried: Expr, updated: Expr) -> bool:
    """Whether the range of `carried` holds only for a bounded number of iterations."""
    if carried.attr.bounds is None:
        return False
    exact = updated.args[0] if updated.op == "cast" else updated
    low, high = (build.const(each, carried.dtype) for each in carried.bounds)
    return not (Facts().prove_at_most(low, exact) and Facts().prove_at_most(exact, high))


def upper_bounds_in(test: Expr) -> dict[Expr, int]:
    """The upper bound of each integer where `test` holds."""
    if test.op == "and":
        return upper_bounds_in(test.args[0]) | upper_bounds_in(test.args[1])
    if test.op not in ("lt", "le") or not test.args[0].dtype.is_integer:
        return {}
    value, limit = test.args
    is_widened = value.op == "cast" and value.dtype.holds(value.args[0].bounds)
    return dict.fromkeys((value, *value.args[:is_widened]), limit.bounds[1])


def range_under(updated: Expr, carried: Expr, upper_bound: int) -> Interval:
    """The range of a value that changes only while under a limit, such as a doubling stride."""
    low, high = carried.bounds
    if high < upper_bound:
        return min(low, updated.bounds[0]), upper_bound
    reach = _propagate(walk([updated]), {carried: (low, max(low, upper_bound))}).get(
        updated, updated.bounds
    )
    return bounds.hull(carried.bounds, reach)


def after_trips(start: Interval, increment: Interval, trips: int) -> Interval:
    return start[0] + trips * min(increment[0], 0), start[1] + trips * max(increment[1], 0)


def increment_of(updated: Expr, carried: Expr) -> Interval | None:
    """The range of `updated - carried`, where `updated` only adds to `carried`."""
    increments: dict[Expr, Interval | None] = {carried: (0, 0)}
    for expr in walk([updated], increments):
        known = [increments[arg] for arg in expr.args]
        increment = None
        if expr.op in ("add", "sub") and known[0]:
            increment = bounds.of(expr.op, (known[0], expr.args[1].bounds))
        elif expr.op == "add" and known[1]:
            increment = bounds.of("add", (known[1], expr.args[0].bounds))
        elif expr.op == "select" and known[1] and known[2]:
            increment = bounds.hull(known[1], known[2])
        elif expr.op == "cast" and expr.dtype.is_integer:
            increment = known[0]
        elif expr.op == "result":
            inner = expr.args[0]
            count, _, initials, updates = loop_parts(inner)
            start = increments[initials[expr.attr]]
            step = start and increment_of(updates[expr.attr], inner.attr.carried[expr.attr])
            increment = start and step and after_trips(start, step, count.bounds[1])
        increments[expr] = increment
    return increments[updated]


class LinearBound:
    """One range for the loop-carried integers that only add steps to each other, or are reset.

    The largest of them then grows by at most a step in each iteration.
    """

    def __init__(self, index: Expr, trips: int) -> None:
        self._index, self._trips = index, trips
        self._start, self._step, self._inner_trips = 0, 0, 1
        self.members: set[Expr] = set()

    def range_of(self, initial: Expr, updated: Expr) -> Interval | None:
        """The shared range, widened for one more variable. None if that may grow faster."""
        nodes = walk([updated])
        carried = [e for e in nodes if e.op == "var" and e.attr.scope is self._index.attr.scope]
        carried = [each for each in carried if each.dtype.is_integer and each is not self._index]
        ranges = _propagate(nodes, dict.fromkeys(carried, (-_HUGE, _HUGE)))
        step = max(self._step, bounds.magnitude(ranges.get(updated, (0, 0))) - _HUGE)
        afresh = _propagate(nodes, dict.fromkeys(self.members.intersection(carried), (0, 0)))
        start = max(
            self._start,
            *map(bounds.magnitude, (initial.bounds, afresh.get(updated, updated.bounds))),
        )
        inner = {each.args[0] for each in nodes if each.op == "result" and each in ranges}
        inner_trips = max(self._inner_trips, math.prod(loop.args[0].bounds[1] for loop in inner))
        reach = start + step * min(self._trips * inner_trips, _MOST_IN_A_NEST)
        if reach > _FURTHEST and (step > _LARGEST_STEP or start > _FURTHEST):
            return None
        self._start, self._step, self._inner_trips = start, step, inner_trips
        return -min(reach, _FURTHEST), min(reach, _FURTHEST)


def _propagate(nodes: Sequence[Expr], assumed: Mapping[Expr, Interval]) -> dict[Expr, Interval]:
    """The ranges among `nodes`, in operand order, that change under the `assumed` ranges."""
    changed = dict(assumed)
    after_loop: dict[Expr, dict[Expr, Interval]] = {}
    for expr in nodes:
        found = None
        if expr.op == "loop":
            after_loop[expr] = _propagate_loop(expr, nodes, changed)
        elif expr.op == "result" and expr.args[0] in after_loop:
            found = after_loop[expr.args[0]].get(expr.args[0].attr.carried[expr.attr])
        elif expr.dtype.is_integer and any(arg in changed for arg in expr.args):
            found = bounds.of(expr.op, [changed.get(arg, arg.bounds) for arg in expr.args])
        if found and found != expr.bounds:
            changed[expr] = found
    return changed


def _propagate_loop(
    loop: Expr, nodes: Sequence[Expr], changed: Mapping[Expr, Interval]
) -> dict[Expr, Interval]:
    """The changed ranges of an inner loop's carried values. Two iterations show their growth."""
    carried, (_, _, initials, updates) = loop.attr.carried, loop_parts(loop)
    body = [each for each in nodes if loop.attr.scope in each.scopes]
    ranges = {
        v: changed[first] for v, first in zip(carried, initials, strict=True) if first in changed
    }
    for _ in range(2):
        latest = _propagate(body, {**changed, **ranges})
        for variable, update in zip(carried, updates, strict=True):
            if update in latest:
                ranges[variable] = bounds.hull(ranges.get(variable, latest[update]), latest[update])
    return ranges
