"""Branches decided at run time: both sides are traced, and what they changed is merged.

`return`, `break` and `continue` set hidden variables, which merge like any other. The code after
them then runs as one more branch, taken where none is set.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.ir.routine import Branch, Name
from tilewise.language import arithmetic
from tilewise.language.context import Frame, current
from tilewise.language.extents import array_axes
from tilewise.language.numpy.ufunc_calls import call_ufunc
from tilewise.language.python import snapshots
from tilewise.language.python.snapshots import ABSENT, Slot, Snapshot
from tilewise.language.values import (
    Reference,
    Symbolic,
    Value,
    Vector,
    broadcast,
    elementwise,
    is_whole,
    items_of,
    stating,
    values_in,
    where,
)

RESULT, RETURNED = "$result", "$returned"
BROKE, CONTINUED, FINISHED = "$broke", "$continued", "$finished"
EXITS = (RETURNED, BROKE, CONTINUED, FINISHED)

_NUMERIC = (Symbolic, bool, int, float, np.generic, np.ndarray)


class ShapesDiffer(LanguageError):
    """Two values are of such different kinds that no run-time choice lies between them."""


def truth(condition: Any) -> bool | Value:
    """A Python bool if that is known now."""
    if isinstance(condition, Vector) and len(items := items_of(condition)) == 1:
        condition = items[0]
    if not isinstance(condition, Value):
        return bool(condition)
    decided: Value = elementwise(arithmetic.truth, condition)
    return bool(decided.expr.attr) if decided.expr.op == "const" else decided


def is_per_pixel(condition: Value) -> bool:
    """Whether it is a whole image, on which NumPy would not branch, and not one number."""
    return condition.is_whole and bool(array_axes(condition))


def negation(condition: Any) -> bool | Value:
    decided = truth(condition)
    return not decided if isinstance(decided, bool) else ~decided


def zip_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """`function` over the numbers of nested tuples, lists, dicts and vectors of one shape."""
    first = trees[0]
    if any(isinstance(tree, Reference) for tree in trees):
        if all(tree is first for tree in trees):
            return first
        raise ShapesDiffer(
            "cannot choose at run time between arrays; choose the index instead, "
            "or take the values with .copy()"
        )
    if all(tree is first for tree in trees) and not isinstance(first, (*_NUMERIC, list, tuple)):
        return first
    if all(isinstance(tree, dict) and tree.keys() == first.keys() for tree in trees):
        return {key: zip_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if all(isinstance(tree, list | tuple) for tree in trees):
        if all(type(tree) is type(first) and len(tree) == len(first) for tree in trees):
            items = [zip_leaves(function, *column) for column in zip(*trees, strict=True)]
            return getattr(type(first), "_make", type(first))(items)
    elif all(isinstance(tree, (*_NUMERIC, list)) for tree in trees):
        return broadcast(function, *trees)
    kinds = dict.fromkeys(_kind(tree) for tree in trees)
    raise ShapesDiffer(
        f"cannot choose at run time between {' and '.join(kinds)}"
        if len(kinds) > 1
        else f"only numbers, and lists and tuples of them, can be chosen at run time, "
        f"not {_kind(first)}"
    )


def _kind(thing: Any) -> str:
    if isinstance(thing, list | tuple):
        return f"a {type(thing).__name__} of {len(thing)}"
    if thing is None:
        return "None"
    return "a number" if isinstance(thing, _NUMERIC) else f"a {type(thing).__name__}"


def merge(condition: Value, if_true: Any, if_false: Any) -> Any:
    def choose(a: Any, b: Any) -> Any:
        equal = type(a) is type(b) and not isinstance(a, Symbolic) and repr(a) == repr(b)
        return a if a is b or equal else where(condition, a, b)

    if if_true is if_false:
        return if_true
    merged = zip_leaves(choose, if_true, if_false)
    stated = getattr(if_true, "stated", None)
    if stated and stated is getattr(if_false, "stated", None):
        return stating(merged, stated)
    return merged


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


def _merge_slot(condition: Value, before: Snapshot, slot: Slot, *states: dict[int, Any]) -> Any:
    values = [snapshots.read(each, slot) for each in states]
    frame = before.frames.get(slot.container)
    if frame is None:
        if any(value is ABSENT for value in values):
            raise LanguageError(f"{slot.key!r} is set on only one side of a run-time branch")
        return _merge_sides(condition, before, values, *states)
    if slot.key not in EXITS:
        for own, other, contents in zip(values, values[::-1], states, strict=True):
            variables = contents[slot.container]
            left = any(variables[flag] is not False for flag in EXITS)
            local = slot.key != RESULT and slot.key not in frame.shared
            if (own is ABSENT and (left or slot.key == RESULT)) or (
                local and variables[RETURNED] is True
            ):
                return other
    return _merge_variable(
        condition, frame, slot.key, values, lambda: _merge_sides(condition, before, values, *states)
    )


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
    snapshots.note_choice(merged, *values, of_images=of_images)
    return merged


def _require_same_axes(a: Any, b: Any) -> None:
    """To broadcast one image over the other would give it a shape that it does not have."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        for pair in zip(a, b, strict=False):
            _require_same_axes(*pair)
    images = [each for each in (a, b) if isinstance(each, Symbolic) and each.is_whole]
    if len({(array_axes(each), len(values_in(each))) for each in images}) > 1:
        raise ShapesDiffer("cannot choose at run time between images of different shapes")


def _merge_variable(
    condition: Value, frame: Frame, name: str, values: list[Any], merge_values: Callable[[], Any]
) -> Any:
    if any(value is ABSENT for value in values):
        reason = "is set on only one side of a run-time branch; give it a value before the `if`"
    else:
        try:
            merged = merge_values()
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


def _needs_values(condition: Value) -> Any:
    try:
        condition.concrete("this variable has no value here")
    except BaseException as signal:
        return signal


def has_left(frame: Frame) -> bool | Value:
    """Whether control has left the statements now running."""
    left: bool | Value = False
    for flag in EXITS:
        exited = frame.variables[flag]
        if exited is True:
            return True
        if exited is not False:
            left = exited if left is False else call_ufunc("bitwise_or", left, exited)
    return left


def unless_left(frame: Frame, action: Callable[[], None]) -> None:
    """Runs `action` for the pixels that have not returned, broken or continued."""
    left = has_left(frame)
    if left is False:
        action()
        return
    possible = [flag for flag in EXITS if frame.variables[flag] is not False]

    def gone() -> None:
        if len(possible) == 1:
            frame.variables[possible[0]] = True

    def still_here() -> None:
        frame.variables.update(dict.fromkeys(possible, False))
        action()

    branch(left, gone, still_here)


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
