"""Branches decided at run time: both sides are traced, and what they changed is merged.

`return`, `break` and `continue` set hidden variables, which merge like any other. The code after
them then runs as one more branch, taken where none is set.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.ir.routine import Branch, Name
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import Frame, current
from tilewise.language.core.lengths import have_same_shape
from tilewise.language.core.selection import ShapesDiffer, is_per_pixel, merge, note_choice, truth
from tilewise.language.core.values import Symbolic, Value, is_whole, values_in
from tilewise.language.python import snapshots
from tilewise.language.python.snapshots import ABSENT, SlotId, Snapshot

RESULT, RETURNED = "$result", "$returned"
BROKE, CONTINUED, FINISHED = "$broke", "$continued", "$finished"
EXITS = (RETURNED, BROKE, CONTINUED, FINISHED)


def branch(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Runs the side that `condition` picks, or both, and returns what they return."""
    decided = truth(condition)
    if isinstance(decided, bool):
        return if_true() if decided else if_false()
    trace = current()
    before, step = Snapshot(), Branch(decided.expr, [], [], [])
    try:
        with trace.having(conditions=(*trace.conditions, decided), steps=step.body):
            true_value, true_state = if_true(), before.now()
        before.restore()
        with trace.having(conditions=(*trace.conditions, ~decided), steps=step.otherwise):
            false_value, false_state = if_false(), before.now()
        for slot in before.changes(true_state, false_state):
            merged = _merge_slot(decided, before, slot, true_state, false_state)
            before.write(slot, merged)
            step.joins.extend(Name(before.name_of(slot), each.expr) for each in values_in(merged))
        result = _merge_sides(decided, before, [true_value, false_value], true_state, false_state)
        if trace.effects:
            step.joins.extend(Name("$chosen", each.expr) for each in values_in(result))
            trace.record(step)
        return result
    except Exception:
        if not decided.varies:
            decided.concrete("")  # with the numbers known, only the right side will run
        raise


def _merge_slot(condition: Value, before: Snapshot, slot: SlotId, *states: dict[int, Any]) -> Any:
    values = [snapshots.read(each, slot) for each in states]
    frame, name = before.frames.get(slot.container), slot.key
    if frame is None:
        if any(value is ABSENT for value in values):
            raise LanguageError(f"{name!r} is set on only one side of a run-time branch")
        return _merge_sides(condition, before, values, *states)
    if name not in EXITS:
        for value, other, contents in zip(values, values[::-1], states, strict=True):
            variables = contents[slot.container]
            exited = any(variables[flag] is not False for flag in EXITS)
            local = name != RESULT and name not in frame.shared
            if (value is ABSENT and (exited or name == RESULT)) or (
                local and variables[RETURNED] is True
            ):
                return other
    if any(value is ABSENT for value in values):
        reason = "is set on only one side of a run-time branch; give it a value before the `if`"
    else:
        try:
            merged = _merge_sides(condition, before, values, *states)
        except ShapesDiffer as error:
            if name == RESULT:
                raise LanguageError(f"the `return` statements disagree: {error}") from None
            reason = f"differs between the sides of a run-time branch: {error}"
        else:
            return truth(merged) if name in EXITS else merged
    # Only using it is a mistake.
    frame.missing[name] = (
        LanguageError(f"{name} {reason}") if condition.varies else _needs_values(condition)
    )
    return ABSENT


def _merge_sides(
    condition: Value, before: Snapshot, values: list[Any], *states: dict[int, Any]
) -> Any:
    if values[0] is values[1]:
        return values[0]
    sides = list(map(before.as_it_was, values, states))
    of_images = is_whole(sides) and not is_per_pixel(condition)
    if of_images:
        _require_same_axes(*sides)
    merged = merge(condition, *sides)
    note_choice(merged, *values, of_images=of_images)
    return merged


def _require_same_axes(a: Any, b: Any) -> None:
    """Refuses images of different shapes: broadcasting would give one a shape that it lacks."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        for pair in zip(a, b, strict=False):
            _require_same_axes(*pair)
    images = [each for each in (a, b) if isinstance(each, Symbolic) and each.is_whole]
    if len(images) == 2 and not (have_same_shape(a, b) and len(values_in(a)) == len(values_in(b))):
        raise ShapesDiffer("cannot choose at run time between images of different shapes")


def _needs_values(condition: Value) -> Any:
    try:
        condition.concrete("this variable has no value here")
    except BaseException as signal:
        return signal


def has_exited(frame: Frame) -> bool | Value:
    """Whether a `return`, `break` or `continue` has left the statements being run."""
    any_exit: bool | Value = False
    for flag in EXITS:
        exited = frame.variables[flag]
        if exited is True:
            return True
        if exited is not False:
            any_exit = exited if any_exit is False else call_ufunc("bitwise_or", any_exit, exited)
    return any_exit


def unless_exited(frame: Frame, action: Callable[[], None]) -> None:
    """Runs `action` for the pixels that have not returned, broken or continued."""
    any_exit = has_exited(frame)
    if any_exit is False:
        action()
        return
    possible = [flag for flag in EXITS if frame.variables[flag] is not False]

    def exited_side() -> None:
        if len(possible) == 1:
            frame.variables[possible[0]] = True

    def running_side() -> None:
        frame.variables.update(dict.fromkeys(possible, False))
        action()

    branch(any_exit, exited_side, running_side)


def both(first: Any, second: Callable[[], Any]) -> Any:
    """`first and second()`."""
    decided = truth(first)
    is_bool = isinstance(first, Value) and first.dtype == np.bool_
    return branch(decided, second, lambda: False if is_bool else first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    """`first or second()`."""
    decided = truth(first)
    is_bool = isinstance(first, Value) and first.dtype == np.bool_
    return branch(decided, lambda: True if is_bool else first, second)
