"""Tracing a loop's body to a `loop` expression.

The body is traced until the types and ranges of its loop-carried values reach a fixed point.
"""

import ast
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewise.dtypes import BOOL, I32, DType, Interval
from tilewise.errors import LanguageError
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, Loop, node
from tilewise.ir.traverse import loop_result
from tilewise.language.core import arithmetic, metadata, overflow
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.context import PIXEL, Frame, LoopIndex, NeedsUnrolling, current
from tilewise.language.core.selection import ShapesDiffer, negation, zip_leaves
from tilewise.language.core.values import Value, as_value
from tilewise.language.python import snapshots, widening
from tilewise.language.python.branches import RESULT, has_exited
from tilewise.language.python.snapshots import ABSENT, SlotId, Snapshot

MOST_TRIPS = 1 << 30
"""The iterations of a `while` loop for which its counters are sized."""
_WIDENING_DELAY = 4
_MOST_PASSES = 24
_FROM_PIXEL = frozenset((PIXEL,))


def trace_loop(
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
    with trace.having(loop_depth=trace.loop_depth + 1):
        return _LoopTracer(frame, site, count, can_unroll, is_capped).run(iteration)


class _LoopTracer:
    def __init__(
        self, frame: Frame, site: Hashable, count: Value | None, can_unroll: bool, is_capped: bool
    ) -> None:
        self.frame, self.site, self.can_unroll, self.is_capped = frame, site, can_unroll, is_capped
        self.endless = count is None
        self.counts = can_unroll and not current().effects
        """Whether induction variables can be computed from the loop's index."""
        self.count = build.const(MOST_TRIPS) if count is None else count.expr
        self.trips = self.count.bounds[1]
        self.scope = object()
        target = site.target if isinstance(site, ast.For) else None
        name = target.id if isinstance(target, ast.Name) else ""
        index = build.variable(
            name.strip("_") or "i", I32, bounds=(0, max(self.trips - 1, 0)), scope=self.scope
        )
        self.index = Value(Scalar(index), frozenset((LoopIndex(site),)))
        self.before = Snapshot()
        self.entry: dict[SlotId, Any] = {}
        """The value of each changing slot at the start of an iteration."""
        self.strides: dict[SlotId, int] = {}
        """The slots that seem to be induction variables, each with its stride."""
        self.linear = widening.LinearBound(index, self.trips)
        self.upper_bounds: dict[Expr, int] = {}
        """The upper bounds that a `while` condition puts on loop-carried variables."""
        self.passes = 0
        self.settled = False

    def run(self, iteration: Callable[[Value], None]) -> Expr:
        trace = current()
        node_count = trace.node_count
        while not self.settled:
            self.before.restore()
            for slot, value in self.entry.items():
                self.before.write(slot, _copied(value))
            trace.node_count = node_count
            going = as_value(negation(has_exited(self.frame)))
            iteration(self.index)
            after = self.before.now()
            self.settled, self.passes = True, self.passes + 1
            for slot in dict.fromkeys([*self.entry, *self.before.changes(after)]):
                self._settle(slot, snapshots.read(after, slot))
        return self._close(going.expr, after)

    def _initial(self, slot: SlotId, updated: Any) -> Any:
        initial = self.before.as_it_was(
            snapshots.read(self.before.contents, slot), self.before.contents
        )
        if initial is ABSENT and slot.key == RESULT:
            return zip_leaves(lambda _: False, updated)  # unused until a `return` sets it
        return initial

    def _settle(self, slot: SlotId, updated: Any) -> None:
        initial = self._initial(slot, updated)
        if slot in self.strides:
            if as_value(updated).expr is (self.entry[slot] + self.strides[slot]).expr:
                return
            del self.strides[slot]
            self.entry[slot] = initial
        elif slot not in self.entry and type(initial) is type(updated) is int and self.counts:
            self.strides[slot] = updated - initial
            self.entry[slot], self.settled = self.index * self.strides[slot] + initial, False
            return
        entry = self.entry.get(slot, initial)
        if entry is not ABSENT and updated is not ABSENT:
            name = self.before.name_of(slot)
            seen: set[Expr] = set()
            upper_bound = self.frame.upper_bounds.get(self.site, {}).get(slot.key)
            if upper_bound is not None and self.before.frames.get(slot.container) is self.frame:
                self.upper_bounds[as_value(entry).expr] = upper_bound
            try:
                self.entry[slot] = zip_leaves(
                    lambda *leaves: self._widen(name, seen, *leaves), initial, entry, updated
                )
                return
            except ShapesDiffer:
                if slot.container not in self.before.frames or slot.key == RESULT:
                    raise
        if slot.container not in self.before.frames:
            raise LanguageError(f"{slot.key!r} must have a value before this loop")
        self.settled &= entry is ABSENT
        self.entry[slot] = ABSENT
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
        """A loop-carried variable that can hold both the initial and the updated value."""
        initial, entry, updated = map(as_value, leaves)
        expr = entry.expr
        is_phi = expr.op == "var" and expr.attr.scope is self.scope and expr not in seen
        seen.add(expr)

        def variable(dtype: DType, interval: Interval | None = None) -> Expr:
            return build.variable(name.lstrip("$"), dtype, bounds=interval, scope=self.scope)

        joined = metadata.join(entry.scalar, updated.scalar)
        if joined.rounded:  # a sum of them has any size
            joined = joined._replace(rounded=Scalar(variable(I32), nominal=joined.rounded.nominal))
        if entry.scalar.overflowed and not arithmetic.is_fractional(updated.scalar):
            carried = overflow.from_parts(*map(variable, overflow.types()))
        elif not joined.low_bits and (joined.wraps or not joined.expr.dtype.is_integer):
            carried = metadata.like(joined, variable(joined.expr.dtype))
        elif fitting := self._fitting(initial.expr, entry.expr, updated.expr, is_phi, joined):
            carried = metadata.like(joined, variable(*fitting))
        elif fitting := self._linearly_bounded(initial.expr, entry.expr, updated.expr, joined):
            carried = metadata.like(joined, variable(*fitting))
            self.linear.members |= {entry.expr, carried.expr}
        elif self.can_unroll and not (joined.low_bits and self.passes <= self.trips):
            raise NeedsUnrolling(self.site)  # its iterations may be too few to overflow
        else:
            carried = overflow.from_parts(*map(variable, overflow.types()))
        if is_phi and _kind(carried) == _kind(entry.scalar):
            return entry
        self.settled = False
        return Value(carried, _FROM_PIXEL)

    def _fitting(
        self, initial: Expr, entry: Expr, updated: Expr, is_phi: bool, joined: Scalar
    ) -> tuple[DType, Interval] | None:
        """The type and the range of an exact integer, unless it may pass 64 bits."""
        interval = None if joined.low_bits else self._range(initial, entry, updated, is_phi)
        dtype = interval and arithmetic.type_for((entry, updated), interval)
        return (dtype, interval) if dtype and interval else None

    def _linearly_bounded(
        self, initial: Expr, entry: Expr, updated: Expr, joined: Scalar
    ) -> tuple[DType, Interval] | None:
        if joined.low_bits or self.passes > _MOST_PASSES:
            return None
        interval = self.linear.range_of(initial, updated)
        interval = interval and bounds.hull(interval, entry.bounds)
        dtype = interval and arithmetic.exact_type(interval)
        return (dtype, interval) if dtype and interval else None

    def _range(self, initial: Expr, entry: Expr, updated: Expr, is_phi: bool) -> Interval | None:
        both = bounds.hull(entry.bounds, updated.bounds)
        if not is_phi or both == entry.bounds:
            return both
        if (increment := widening.increment_of(updated, entry)) is not None:
            reach = widening.after_trips(initial.bounds, increment, self.trips)
            both = bounds.hull(entry.bounds, reach)
        elif entry in self.upper_bounds:
            both = widening.range_under(updated, entry, self.upper_bounds[entry])
        return both if both == entry.bounds or self.passes <= _WIDENING_DELAY else None

    def _close(self, going: Expr, after: dict[int, Any]) -> Expr:
        carried: list[tuple[Expr, Expr, Expr]] = []

        def collect(initial: Any, entry: Value, updated: Any) -> None:
            def conform(value: Any) -> Sequence[Expr]:
                dtype = entry.expr.dtype
                if isinstance(value, float):
                    return [build.const(value, dtype)]
                scalar = as_value(value).scalar
                if entry.scalar.overflowed:
                    return overflow.parts(scalar)
                return [build.cast((dtype.is_integer and scalar.low_bits) or scalar.expr, dtype)]

            carried.extend(zip(conform(entry), conform(initial), conform(updated), strict=True))

        for slot, entry in self.entry.items():
            if entry is not ABSENT and slot not in self.strides:
                updated = snapshots.read(after, slot)
                zip_leaves(collect, self._initial(slot, updated), entry, updated)
        variables, initials, updates = (tuple(each[part] for each in carried) for part in range(3))
        is_limited = self.is_capped or (
            self.endless and any(map(widening.can_overflow, variables, updates))
        )
        loop = node(
            "loop",
            BOOL,
            (self.count, going, *initials, *updates),
            Loop(self.index.expr, variables, self.endless, self.trips * is_limited),
        )

        def final(entry: Value) -> Value:
            def result(variable: Expr) -> Expr:
                return loop_result(loop, variables.index(variable))

            if entry.scalar.overflowed:
                parts = map(result, overflow.parts(entry.scalar))
                return Value(overflow.from_parts(*parts), _FROM_PIXEL)
            return Value(metadata.like(entry.scalar, result(entry.expr)), _FROM_PIXEL)

        self.before.restore()
        for slot, entry in self.entry.items():
            if slot in self.strides:
                entry = snapshots.read(self.before.contents, slot) + self.strides[slot] * self.trips
            elif entry is not ABSENT:
                entry = zip_leaves(final, entry)
            self.before.write(slot, entry)
        return loop


def _copied(value: Any) -> Any:
    """A copy of nested lists, so that an iteration that assigns to items spares the original."""
    return value if value is ABSENT else zip_leaves(lambda leaf: leaf, value)


def _kind(carried: Scalar) -> tuple[object, ...]:
    extras = bool(carried.overflowed), bool(carried.rounded), carried.nominal
    return carried.expr.dtype, carried.expr.bounds, carried.wraps, *extras
