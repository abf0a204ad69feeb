"""A kernel's run-time loops. Unlike a stencil's, each thread really leaves when it is done."""

from collections.abc import Callable, Hashable
from typing import Any

from tilewise.dtypes import I64
from tilewise.ir import bounds, build
from tilewise.ir.int_math import ceiling
from tilewise.ir.routine import Counter, Name, Repeat, Step
from tilewise.language import arithmetic
from tilewise.language.context import Frame, NeedsUnrolling, current
from tilewise.language.dependencies import LoopIndex
from tilewise.language.python.branches import CONTINUED, EXITS, has_left
from tilewise.language.python.loop_carried import roll
from tilewise.language.python.syntax import name_of_item
from tilewise.language.values import Value, as_value, sources_of


def repeat(
    frame: Frame,
    site: Hashable,
    iteration: Callable[[], None],
    counter: Counter | None = None,
    can_unroll: bool = False,
) -> None:
    """Runs `iteration` until `counter` runs out or the thread leaves."""
    trace = current()
    body: list[Step] = []
    leave = build.FALSE

    def once(_: Value) -> None:
        nonlocal leave
        body.clear()
        frame.variables.update(dict.fromkeys(EXITS, False))
        with trace.having(steps=body):
            iteration()
        frame.variables[CONTINUED] = False
        leave = as_value(has_left(frame)).expr
        if leave is build.TRUE and can_unroll:
            raise NeedsUnrolling(site)

    carrying = roll(frame, site, counter and as_value(_most_trips(counter)), once, can_unroll)
    trace.record(Repeat(carrying, counter, body, leave))


def _most_trips(counter: Counter) -> int:
    distance = counter.stop.bounds[1] - counter.start.bounds[0]
    return min(max(ceiling(distance, counter.step.bounds[0]), 0), I64.limits[1])


def repeat_range(
    frame: Frame, site: Hashable, items: Any, body: Callable[[Any], None], can_unroll: bool = False
) -> None:
    """`items` has a start, a stop, and a step that is a constant or known to be positive."""
    name = name_of_item(site)
    downwards = isinstance(items.step, int) and items.step < 0
    ends = (0, items.start - items.stop, -items.step) if downwards else None
    start, stop, step = map(as_value, ends or (items.start, items.stop, items.step))
    first, last = start.expr.bounds[0], stop.expr.bounds[1] - 1
    reach = bounds.hull(start.expr.bounds, stop.expr.bounds, (0, last + step.expr.bounds[1]))
    dtype = arithmetic.exact_type(reach, step.expr.bounds) or I64
    variable = build.variable("step" if downwards else name, dtype, 1, (first, max(first, last)))
    counter = Counter(variable, *(build.cast(each.expr, dtype) for each in (start, stop, step)))
    index = Value(arithmetic.exact(variable), sources_of((start, stop, step)) | {LoopIndex(site)})
    item = items.start - index if downwards else index

    def iteration() -> None:
        current().record(Name(name, item.expr))
        body(item)

    repeat(frame, site, iteration, counter, can_unroll)
