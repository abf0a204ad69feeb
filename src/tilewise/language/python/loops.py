"""`for` and `while`: unrolled while that is short and possible, otherwise kept as loops.

A stencil's run-time loop is a `loop` expression, which runs until every pixel is done. In a kernel
it is a `Repeat` step, which each thread really leaves.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tilewise.dtypes import I32, I64, U32
from tilewise.errors import LanguageError, LimitError
from tilewise.ir import bounds, build
from tilewise.ir.int_math import ceiling
from tilewise.ir.routine import Counter, Name, Repeat, Step
from tilewise.ir.traverse import walk
from tilewise.language.core import arithmetic, limits
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import Frame, LoopIndex, NeedsUnrolling, current
from tilewise.language.core.iterators import RuntimeRange
from tilewise.language.core.selection import negation, truth
from tilewise.language.core.values import MemoryRef, Value, as_value, deps_of
from tilewise.language.python import places
from tilewise.language.python.branches import (
    BROKE,
    CONTINUED,
    EXITS,
    FINISHED,
    RETURNED,
    branch,
    has_exited,
    unless_exited,
)
from tilewise.language.python.loop_carried import trace_loop
from tilewise.language.python.snapshots import Snapshot
from tilewise.language.python.syntax import name_of_item
from tilewise.language.python.widening import upper_bounds_in

_LONGEST_UNROLLED_WHILE = 32
"""The most iterations of a kernel's `while` to unroll: enough for a stride that doubles."""
_COUNTED = "counted"
"""With a `while` in `Trace.unrolled`, asks that its iterations be counted."""

Body = Callable[[Any], None]


class CustomLoop:
    """An iterable that itself traces a `for` statement over it, as that of `tw.parallel` does."""

    def run(self, frame: Frame, site: Hashable, body: Body) -> None:
        raise NotImplementedError


@contextlib.contextmanager
def _loop(frame: Frame, orelse: Callable[[], None] | None) -> Iterator[None]:
    yield
    broke = frame.variables[BROKE]
    frame.variables.update({BROKE: False, FINISHED: False})
    if orelse is not None:
        unless_exited(frame, lambda: branch(broke, lambda: None, orelse))


def _iterate(frame: Frame, body: Body, item: Any) -> None:
    def iteration() -> None:
        body(item)
        frame.variables[CONTINUED] = False

    current().count_statement()
    unless_exited(frame, iteration)


def _placed(items: Any, body: Body) -> Body:
    """`body`, with each iteration a place of its own. A range's items number them in any form."""
    is_range, count = isinstance(items, range | RuntimeRange), itertools.count()
    loop: dict[Any, int] = {}

    def placed(item: Any) -> None:
        with places.Iteration(loop, item if is_range else next(count)):
            body(item)

    return placed


def _placed_while(
    frame: Frame, site: Any, test: Callable[[], Any], body: Callable[[], None]
) -> tuple[Callable[[], Any], Callable[[], None]]:
    """The same for a `while`, which carries a counter only once a place has asked for one."""
    name, request = f"$turn{site.lineno}", (_COUNTED, site)
    is_counted, loop = request in current().unrolled, dict[Any, int]()
    if is_counted:
        frame.variables[name] = Value(arithmetic.astype(0, U32))

    def placed(action: Callable[[], Any], step: int) -> Any:
        if is_counted:
            frame.variables[name] += step
        number = frame.variables[name] if is_counted else NeedsUnrolling(request)
        with places.Iteration(loop, number):
            return action()

    return lambda: placed(test, 1), lambda: placed(body, 0)


def _unroll(frame: Frame, items: Any, body: Body) -> None:
    for item in items:
        if has_exited(frame) is True:
            break
        _iterate(frame, body, item)


def run_for(
    frame: Frame, site: Hashable, items: Any, body: Body, orelse: Callable[[], None] | None = None
) -> None:
    trace = current()
    if isinstance(items, CustomLoop):
        with _loop(frame, orelse):
            items.run(frame, site, body)
        return
    if isinstance(items, MemoryRef):
        length = items.shape[0]
        positions = RuntimeRange(0, length, 1) if isinstance(length, Value) else range(length)
        run_for(frame, site, positions, lambda position: body(items[position]), orelse)
        return
    may_keep, body = trace.in_stencil and site not in trace.unrolled, _placed(items, body)
    with _loop(frame, orelse):
        if isinstance(items, RuntimeRange) and (
            may_keep or any(each.varies for each in items.ends)
        ):
            _run_runtime_range(frame, site, items, body)
        elif isinstance(items, range) and may_keep:
            _run_range(frame, site, items, body)
        else:
            _unroll(frame, items, body)


def _run_range(frame: Frame, site: Hashable, items: range, body: Body) -> None:
    trace = current()
    if items[limits.TRIPS.most :]:  # len() could overflow
        raise limits.TRIPS.error
    # The second try, one iteration in, suits a loop that starts with `best = None`.
    for _ in range(2):
        if len(items) < (2 if trace.effects else 3):
            break
        before, node_count = Snapshot(), trace.node_count
        _iterate(frame, body, items[0])
        cost = trace.node_count - node_count
        worth_keeping = cost * len(items) > trace.unroll_budget or before.has_effects
        if worth_keeping and has_exited(frame) is not True:
            before.restore()
            trace.node_count = node_count
            if _try_keeping(frame, site, items, body, cost):
                return
            before.restore()
            trace.node_count = node_count
            _iterate(frame, body, items[0])
        items = items[1:]
    _unroll(frame, items, body)


def _chunk(iterations: int, cost: int) -> int:
    """How many iterations to lay side by side in a loop's body, where they can share loads."""
    most = min(current().unroll_budget // (cost + cost // 4 + 1), iterations // 2)
    if most >= 8:
        return min(most, 32) // 4 * 4  # whole vectors, for a loop along a row
    return min(range(1, max(most, 1) + 1), key=lambda size: iterations % size - size)


def _try_keeping(frame: Frame, site: Hashable, items: range, body: Body, cost: int) -> bool:
    chunk = 1 if current().effects else _chunk(len(items), cost)
    chunks = len(items) // chunk

    def iteration(index: Value) -> None:
        first = index * (chunk * items.step)
        _unroll(frame, (first + item for item in items[:chunk]), body)

    try:
        if current().effects:
            repeat_range(frame, site, items, body, can_unroll=True)
        else:
            trace_loop(frame, site, as_value(chunks), iteration, can_unroll=True)
    except NeedsUnrolling as signal:
        if signal.site != site:
            raise
        return False
    except LimitError:
        raise
    except Exception:
        return False  # a real mistake shows again when the loop is unrolled
    _unroll(frame, items[chunks * chunk :], body)
    return True


def _finish_where(frame: Frame, condition: Any) -> None:
    unless_exited(frame, lambda: frame.variables.update({FINISHED: truth(condition)}))


def _skip_inactive_pixels(frame: Frame) -> None:
    """Ends the loop for the pixels on the other side of a branch, which might spin for ever."""
    for condition in current().conditions:
        _finish_where(frame, negation(condition))


def _run_runtime_range(frame: Frame, site: Hashable, items: RuntimeRange, body: Body) -> None:
    ends = items.ends
    if any(end.expr.dtype.is_float for end in ends):
        raise LanguageError("range() takes integers; use int(...)")
    if current().effects:
        repeat_range(frame, site, items, body)
        return
    for end in (each for each in ends if not each.varies):
        if any(each.op == "uniform" and each.dtype is I64 for each in walk([end.expr])):
            end.concrete("")  # only its value tells whether the count fits in 32 bits
    distance = ends[1] - ends[0] if items.step > 0 else ends[0] - ends[1]
    count = call_ufunc("maximum", (distance + (abs(items.step) - 1)) // abs(items.step), 0)
    is_capped = count.expr.bounds[1] > limits.TRIPS.most
    trips = build.minimum(build.convert(count.expr, I32), limits.TRIPS.most)
    count = Value(count.scalar._replace(expr=trips), deps_of(ends))

    def iteration(index: Value) -> None:
        if count.varies:
            _finish_where(frame, index >= count)
        item = items.start + Value(index.scalar, index.deps | count.deps) * items.step
        _iterate(frame, body, item)

    if count.varies:
        _skip_inactive_pixels(frame)
    most = as_value(trips.bounds[1]) if count.varies else count
    trace_loop(frame, site, most, iteration, is_capped=is_capped)


def run_while(
    frame: Frame,
    site: Hashable,
    test: Callable[[], Any],
    body: Callable[[], None],
    orelse: Callable[[], None] | None = None,
) -> None:
    trace, always = current(), True
    test, body = _placed_while(frame, site, test, body)

    def check() -> None:
        nonlocal always
        going = truth(test())
        if isinstance(going, Value) and not (going.varies or trace.loop_depth or trace.effects):
            going.concrete("")
        always &= going is True
        most = upper_bounds_in(going.expr) if isinstance(going, Value) else {}
        values = ((k, v) for k, v in frame.variables.items() if isinstance(v, Value))
        frame.upper_bounds[site] = {
            name: most[each.expr] for name, each in values if each.expr in most
        }
        frame.variables[FINISHED] = negation(going)

    def iteration(_: Any) -> None:
        _iterate(frame, lambda _: body(), None)
        unless_exited(frame, check)

    def test_first() -> None:
        check()
        unless_exited(frame, body)

    with _loop(frame, orelse):
        before = Snapshot() if trace.effects else None
        check()
        for _ in range(_LONGEST_UNROLLED_WHILE) if before else itertools.count():
            if has_exited(frame) is not False:
                break
            iteration(None)
        if has_exited(frame) is not True:
            if before:
                before.restore()
                repeat(frame, site, test_first)
            else:
                _skip_inactive_pixels(frame)
                trace_loop(frame, site, None, iteration)
            if always and frame.variables[BROKE] is False:
                frame.variables[RETURNED] = True  # there is no other way out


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
        leave = as_value(has_exited(frame)).expr
        if leave is build.TRUE and can_unroll:
            raise NeedsUnrolling(site)

    carrying = trace_loop(frame, site, counter and as_value(_most_trips(counter)), once, can_unroll)
    trace.record(Repeat(carrying, counter, body, leave))


def _most_trips(counter: Counter) -> int:
    distance = counter.stop.bounds[1] - counter.start.bounds[0]
    return min(max(ceiling(distance, counter.step.bounds[0]), 0), I64.limits[1])


def repeat_range(
    frame: Frame, site: Hashable, items: Any, body: Callable[[Any], None], can_unroll: bool = False
) -> None:
    """Records a kernel's `for` over a range whose step is a constant or known to be positive."""
    name = name_of_item(site)
    downwards = isinstance(items.step, int) and items.step < 0
    ends = (0, items.start - items.stop, -items.step) if downwards else None
    start, stop, step = map(as_value, ends or (items.start, items.stop, items.step))
    first, last = start.expr.bounds[0], stop.expr.bounds[1] - 1
    reach = bounds.hull(start.expr.bounds, stop.expr.bounds, (0, last + step.expr.bounds[1]))
    dtype = arithmetic.exact_type(reach, step.expr.bounds) or I64
    variable = build.variable("step" if downwards else name, dtype, 1, (first, max(first, last)))
    counter = Counter(variable, *(build.cast(each.expr, dtype) for each in (start, stop, step)))
    index = Value(arithmetic.exact(variable), deps_of((start, stop, step)) | {LoopIndex(site)})
    item = items.start - index if downwards else index

    def iteration() -> None:
        current().record(Name(name, item.expr))
        body(item)

    repeat(frame, site, iteration, counter, can_unroll)
