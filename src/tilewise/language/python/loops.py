"""`for` and `while`: unrolled while that is short and possible, otherwise kept as loops."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tilewise.dtypes import I32, I64
from tilewise.errors import LanguageError, LimitError
from tilewise.ir import build
from tilewise.ir.traverse import walk
from tilewise.language import limits
from tilewise.language.context import Frame, NeedsUnrolling, current
from tilewise.language.explicit.loops import repeat, repeat_range
from tilewise.language.growth import ceilings_in
from tilewise.language.numpy.ufunc_calls import call_ufunc
from tilewise.language.parallel import ParallelRange, run_parallel
from tilewise.language.python.branches import (
    BROKE,
    CONTINUED,
    FINISHED,
    RETURNED,
    branch,
    has_left,
    negation,
    truth,
    unless_left,
)
from tilewise.language.python.loop_carried import roll
from tilewise.language.python.snapshots import Snapshot
from tilewise.language.values import Reference, Value, as_value, sources_of

_LONGEST_UNROLLED_WHILE = 32
"""In a kernel. Enough for a stride that halves or doubles."""

Body = Callable[[Any], None]


@dataclass(frozen=True)
class RuntimeRange:
    """A `range` with a bound that is not known while compiling."""

    start: Any
    stop: Any
    step: Any
    """An integer. In a kernel, also a run-time one that is known to be positive."""

    @property
    def ends(self) -> list[Value]:
        return [as_value(each) for each in (self.start, self.stop, self.step)]

    def __iter__(self) -> Iterator[int]:
        complaint = "a range that depends on the pixel works only in a `for` statement or sum()"
        return iter(range(*(each.concrete(complaint) for each in self.ends)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reversed__(self) -> Iterator[int]:
        return reversed(list(self))


@contextlib.contextmanager
def _loop(frame: Frame, orelse: Callable[[], None] | None) -> Iterator[None]:
    yield
    broke = frame.variables[BROKE]
    frame.variables.update({BROKE: False, FINISHED: False})
    if orelse is not None:
        unless_left(frame, lambda: branch(broke, lambda: None, orelse))


def _iterate(frame: Frame, body: Body, item: Any) -> None:
    def iteration() -> None:
        body(item)
        frame.variables[CONTINUED] = False

    current().count_step()
    unless_left(frame, iteration)


def counted(items: Iterable[Any]) -> Iterator[Any]:
    """For a comprehension, which Python runs itself."""
    trace = current()
    for item in items:
        trace.count_step()
        yield item


def _unroll(frame: Frame, items: Any, body: Body) -> None:
    for item in items:
        if has_left(frame) is True:
            break
        _iterate(frame, body, item)


def run_for(
    frame: Frame, site: Hashable, items: Any, body: Body, orelse: Callable[[], None] | None = None
) -> None:
    trace = current()
    if isinstance(items, ParallelRange):
        with _loop(frame, orelse):
            run_parallel(frame, site, items, body)
        return
    if isinstance(items, Reference):
        length = items.shape[0]
        places = RuntimeRange(0, length, 1) if isinstance(length, Value) else range(length)
        run_for(frame, site, places, lambda place: body(items[place]), orelse)
        return
    may_roll = trace.in_stencil and site not in trace.unrolled
    with _loop(frame, orelse):
        if isinstance(items, RuntimeRange) and (
            may_roll or any(each.varies for each in items.ends)
        ):
            _run_runtime_range(frame, site, items, body)
        elif isinstance(items, range) and may_roll:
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
        before, operations = Snapshot(), trace.operations
        _iterate(frame, body, items[0])
        cost = trace.operations - operations
        worth_rolling = cost * len(items) > trace.unroll_budget or before.has_effects
        if worth_rolling and has_left(frame) is not True:
            before.restore()
            trace.operations = operations
            if _try_rolling(frame, site, items, body, cost):
                return
            before.restore()
            trace.operations = operations
            _iterate(frame, body, items[0])
        items = items[1:]
    _unroll(frame, items, body)


def _chunk(iterations: int, cost: int) -> int:
    """How many iterations to lay side by side in a loop's body, where they can share loads."""
    most = min(current().unroll_budget // (cost + cost // 4 + 1), iterations // 2)
    if most >= 8:
        return min(most, 32) // 4 * 4  # whole vectors, for a loop along a row
    return min(range(1, max(most, 1) + 1), key=lambda size: iterations % size - size)


def _try_rolling(frame: Frame, site: Hashable, items: range, body: Body, cost: int) -> bool:
    chunk = 1 if current().effects else _chunk(len(items), cost)
    chunks = len(items) // chunk

    def iteration(index: Value) -> None:
        first = index * (chunk * items.step)
        _unroll(frame, (first + item for item in items[:chunk]), body)

    try:
        if current().effects:
            repeat_range(frame, site, items, body, can_unroll=True)
        else:
            roll(frame, site, as_value(chunks), iteration, can_unroll=True)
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
    unless_left(frame, lambda: frame.variables.update({FINISHED: truth(condition)}))


def _skip_pixels_not_here(frame: Frame) -> None:
    """Both sides of a branch are computed, but a loop must not spin for the side not taken."""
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
    count = Value(count.scalar._replace(expr=trips), sources_of(ends))

    def iteration(index: Value) -> None:
        if count.varies:
            _finish_where(frame, index >= count)
        _iterate(
            frame,
            body,
            items.start + Value(index.scalar, index.sources | count.sources) * items.step,
        )

    if count.varies:
        _skip_pixels_not_here(frame)
    most = as_value(trips.bounds[1]) if count.varies else count
    roll(frame, site, most, iteration, is_capped=is_capped)


def run_while(
    frame: Frame,
    site: Hashable,
    test: Callable[[], Any],
    body: Callable[[], None],
    orelse: Callable[[], None] | None = None,
) -> None:
    trace, always = current(), True

    def check() -> None:
        nonlocal always
        going = truth(test())
        if isinstance(going, Value) and not (going.varies or trace.rolling or trace.effects):
            going.concrete("")
        always &= going is True
        most = ceilings_in(going.expr) if isinstance(going, Value) else {}
        values = ((k, v) for k, v in frame.variables.items() if isinstance(v, Value))
        frame.ceilings[site] = {name: most[each.expr] for name, each in values if each.expr in most}
        frame.variables[FINISHED] = negation(going)

    def iteration(_: Any) -> None:
        _iterate(frame, lambda _: body(), None)
        unless_left(frame, check)

    def test_first() -> None:
        check()
        unless_left(frame, body)

    with _loop(frame, orelse):
        before = Snapshot() if trace.effects else None
        check()
        for _ in range(_LONGEST_UNROLLED_WHILE) if before else itertools.count():
            if has_left(frame) is not False:
                break
            iteration(None)
        if has_left(frame) is not True:
            if before:
                before.restore()
                repeat(frame, site, test_first)
            else:
                _skip_pixels_not_here(frame)
                roll(frame, site, None, iteration)
            if always and frame.variables[BROKE] is False:
                frame.variables[RETURNED] = True  # there is no other way out
