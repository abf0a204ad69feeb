"""Turning a loop's body into a `loop` expression.

The body is traced until the types and ranges of the values that it carries stop changing.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewise.dtypes import BOOL, I32, DType, Interval
from tilewise.errors import LanguageError
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, Loop, node
from tilewise.ir.traverse import loop_result
from tilewise.language import arithmetic, growth, overflow, shadows
from tilewise.language.arithmetic import Scalar
from tilewise.language.context import Frame, NeedsUnrolling, current
from tilewise.language.dependencies import PIXEL, LoopIndex
from tilewise.language.python import snapshots
from tilewise.language.python.branches import RESULT, ShapesDiffer, has_left, negation, zip_leaves
from tilewise.language.python.snapshots import ABSENT, Slot, Snapshot
from tilewise.language.values import Value, as_value

MOST_TRIPS = 1 << 30
"""The iterations of a `while` loop for which its counters are sized."""
_PATIENCE = 4
_MOST_PASSES = 24
_FROM_PIXEL = frozenset((PIXEL,))


def roll(
    frame: Frame,
    site: Hashable,
    count: Value | None,
    iteration: Callable[[Value], None],
    can_unroll: bool = False,
    is_capped: bool = False,
) -> Expr:
    """Runs `iteration` `count` times at run time, or if that is None until every pixel leaves.

    `is_capped` says that the largest `count` stands for any that is too large.
    """
    trace = current()
    with trace.having(rolling=trace.rolling + 1):
        return _Rolling(frame, site, count, can_unroll, is_capped).run(iteration)


class _Rolling:
    def __init__(
        self, frame: Frame, site: Hashable, count: Value | None, can_unroll: bool, is_capped: bool
    ) -> None:
        self.frame, self.site, self.can_unroll, self.is_capped = frame, site, can_unroll, is_capped
        self.endless = count is None
        self.counts = can_unroll and not current().effects
        """Whether a variable that goes up in steps tells how many iterations have run."""
        self.count = build.const(MOST_TRIPS) if count is None else count.expr
        self.trips = self.count.bounds[1]
        self.scope = object()
        index = build.variable("i", I32, bounds=(0, max(self.trips - 1, 0)), scope=self.scope)
        self.index = Value(Scalar(index), frozenset((LoopIndex(site),)))
        self.before = Snapshot()
        self.held: dict[Slot, Any] = {}
        """What stands in each changing slot at the start of an iteration."""
        self.steps: dict[Slot, int] = {}
        """The slots that seem to count iterations, and by how much."""
        self.creeping = growth.Creeping(index, self.trips)
        self.ceilings: dict[Expr, int] = {}
        """The most that the test of a `while` lets into its body, by carried variable."""
        self.passes = 0
        self.settled = False

    def run(self, iteration: Callable[[Value], None]) -> Expr:
        trace = current()
        operations = trace.operations
        while not self.settled:
            self.before.restore()
            for slot, value in self.held.items():
                self.before.write(slot, _copied(value))
            trace.operations = operations
            going = as_value(negation(has_left(self.frame)))
            iteration(self.index)
            after = self.before.now()
            self.settled, self.passes = True, self.passes + 1
            for slot in dict.fromkeys([*self.held, *self.before.changes(after)]):
                self._settle(slot, snapshots.read(after, slot))
        return self._close(going.expr, after)

    def _initial(self, slot: Slot, updated: Any) -> Any:
        initial = self.before.as_it_was(
            snapshots.read(self.before.contents, slot), self.before.contents
        )
        if initial is ABSENT and slot.key == RESULT:
            return zip_leaves(lambda _: False, updated)  # unused until a `return` sets it
        return initial

    def _settle(self, slot: Slot, updated: Any) -> None:
        initial = self._initial(slot, updated)
        if slot in self.steps:
            if as_value(updated).expr is (self.held[slot] + self.steps[slot]).expr:
                return
            del self.steps[slot]
            self.held[slot] = initial
        elif slot not in self.held and type(initial) is type(updated) is int and self.counts:
            self.steps[slot] = updated - initial
            self.held[slot], self.settled = self.index * self.steps[slot] + initial, False
            return
        held = self.held.get(slot, initial)
        if held is not ABSENT and updated is not ABSENT:
            name = self.before.name_of(slot)
            seen: set[Expr] = set()
            ceiling = self.frame.ceilings.get(self.site, {}).get(slot.key)
            if ceiling is not None and self.before.frames.get(slot.container) is self.frame:
                self.ceilings[as_value(held).expr] = ceiling
            try:
                self.held[slot] = zip_leaves(
                    lambda *leaves: self._widen(name, seen, *leaves), initial, held, updated
                )
                return
            except ShapesDiffer:
                if slot.container not in self.before.frames or slot.key == RESULT:
                    raise
        if slot.container not in self.before.frames:
            raise LanguageError(f"{slot.key!r} must have a value before this loop")
        self.settled &= held is ABSENT
        self.held[slot] = ABSENT
        self.before.frames[slot.container].missing[slot.key] = (
            NeedsUnrolling(self.site)
            if self.can_unroll
            else LanguageError(
                f"{slot.key} is set in a run-time loop; to use it afterwards or in the next "
                "iteration, give it a value of the same shape before the loop: a number, or a "
                "list or tuple of them"
            )
        )

    def _widen(self, name: str, seen: set[Expr], *leaves: Any) -> Value:
        """A carried variable that can hold both the initial and the updated value."""
        initial, held, updated = map(as_value, leaves)
        own = held.expr.op == "var" and held.expr.attr.scope is self.scope and held.expr not in seen
        seen.add(held.expr)

        def variable(dtype: DType, interval: Interval | None = None) -> Expr:
            return build.variable(name.lstrip("$"), dtype, bounds=interval, scope=self.scope)

        joined = shadows.either(held.scalar, updated.scalar)
        if joined.rounded:  # a sum of them has any size
            joined = joined._replace(rounded=Scalar(variable(I32), nominal=joined.rounded.nominal))
        if held.scalar.overflowed and not arithmetic.is_fractional(updated.scalar):
            carried = overflow.from_parts(*map(variable, overflow.types()))
        elif not joined.low_bits and (joined.wraps or not joined.expr.dtype.is_integer):
            carried = shadows.like(joined, variable(joined.expr.dtype))
        elif fitting := self._fitting(initial.expr, held.expr, updated.expr, own, joined):
            carried = shadows.like(joined, variable(*fitting))
        elif fitting := self._creeping(initial.expr, held.expr, updated.expr, joined):
            carried = shadows.like(joined, variable(*fitting))
            self.creeping.members |= {held.expr, carried.expr}
        elif self.can_unroll and not (joined.low_bits and self.passes <= self.trips):
            raise NeedsUnrolling(self.site)  # its iterations may be too few to overflow
        else:
            carried = overflow.from_parts(*map(variable, overflow.types()))
        if own and _kind(carried) == _kind(held.scalar):
            return held
        self.settled = False
        return Value(carried, _FROM_PIXEL)

    def _fitting(
        self, initial: Expr, held: Expr, updated: Expr, own: bool, joined: Scalar
    ) -> tuple[DType, Interval] | None:
        """The type and the range of an exact integer, unless it may pass 64 bits."""
        interval = None if joined.low_bits else self._range(initial, held, updated, own)
        dtype = interval and arithmetic.type_for((held, updated), interval)
        return (dtype, interval) if dtype and interval else None

    def _creeping(
        self, initial: Expr, held: Expr, updated: Expr, joined: Scalar
    ) -> tuple[DType, Interval] | None:
        if joined.low_bits or self.passes > _MOST_PASSES:
            return None
        interval = self.creeping.range_of(initial, updated)
        interval = interval and bounds.hull(interval, held.bounds)
        dtype = interval and arithmetic.exact_type(interval)
        return (dtype, interval) if dtype and interval else None

    def _range(self, initial: Expr, held: Expr, updated: Expr, own: bool) -> Interval | None:
        both = bounds.hull(held.bounds, updated.bounds)
        if not own or both == held.bounds:
            return both
        if (drift := growth.drift_of(updated, held)) is not None:
            both = bounds.hull(held.bounds, growth.after_trips(initial.bounds, drift, self.trips))
        elif held in self.ceilings:
            both = growth.range_under(updated, held, self.ceilings[held])
        return both if both == held.bounds or self.passes <= _PATIENCE else None

    def _close(self, going: Expr, after: dict[int, Any]) -> Expr:
        carried: list[tuple[Expr, Expr, Expr]] = []

        def collect(initial: Any, held: Value, updated: Any) -> None:
            def conform(given: Any) -> Sequence[Expr]:
                dtype = held.expr.dtype
                if isinstance(given, float):
                    return [build.const(given, dtype)]
                scalar = as_value(given).scalar
                if held.scalar.overflowed:
                    return overflow.parts(scalar)
                return [build.cast((dtype.is_integer and scalar.low_bits) or scalar.expr, dtype)]

            carried.extend(zip(conform(held), conform(initial), conform(updated), strict=True))

        for slot, held in self.held.items():
            if held is not ABSENT and slot not in self.steps:
                updated = snapshots.read(after, slot)
                zip_leaves(collect, self._initial(slot, updated), held, updated)
        variables, initials, updates = (tuple(each[part] for each in carried) for part in range(3))
        is_limited = self.is_capped or (
            self.endless and any(map(growth.outgrows, variables, updates))
        )
        loop = node(
            "loop",
            BOOL,
            (self.count, going, *initials, *updates),
            Loop(self.index.expr, variables, self.endless, self.trips * is_limited),
        )

        def final(held: Value) -> Value:
            def result(variable: Expr) -> Expr:
                return loop_result(loop, variables.index(variable))

            if held.scalar.overflowed:
                parts = map(result, overflow.parts(held.scalar))
                return Value(overflow.from_parts(*parts), _FROM_PIXEL)
            return Value(shadows.like(held.scalar, result(held.expr)), _FROM_PIXEL)

        self.before.restore()
        for slot, held in self.held.items():
            if slot in self.steps:
                held = snapshots.read(self.before.contents, slot) + self.steps[slot] * self.trips
            elif held is not ABSENT:
                held = zip_leaves(final, held)
            self.before.write(slot, held)
        return loop


def _copied(value: Any) -> Any:
    """So that an iteration which assigns to a list's items leaves the original as it was."""
    return value if value is ABSENT else zip_leaves(lambda leaf: leaf, value)


def _kind(carried: Scalar) -> tuple[object, ...]:
    shadowed = bool(carried.overflowed), bool(carried.rounded), carried.nominal
    return carried.expr.dtype, carried.expr.bounds, carried.wraps, *shadowed
