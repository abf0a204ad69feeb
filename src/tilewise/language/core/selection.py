"""Choosing at run time between values, or among a list's items, by `select` nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.language.core import arithmetic, hooks
from tilewise.language.core.axes import array_axes
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import LoopIndex, current
from tilewise.language.core.lengths import have_same_shape
from tilewise.language.core.values import (
    MemoryRef,
    Symbolic,
    Value,
    Vector,
    as_index,
    broadcast,
    elementwise,
    items_of,
    stating,
    where,
)

_NUMERIC = (Symbolic, bool, int, float, np.generic, np.ndarray)


class ShapesDiffer(LanguageError):
    """Two values differ so much in structure that no run-time choice between them is possible."""


def truth(condition: Any) -> bool | Value:
    """The truth of `condition`: a Python bool if that is known while compiling."""
    if isinstance(condition, Vector) and len(items := items_of(condition)) == 1:
        condition = items[0]
    if not isinstance(condition, Value):
        return bool(condition)
    decided: Value = elementwise(arithmetic.truth, condition)
    return bool(decided.expr.attr) if decided.expr.op == "const" else decided


def is_per_pixel(condition: Value) -> bool:
    """Whether `condition` is a whole image, on which NumPy would not branch, and not a number."""
    return condition.is_whole and bool(array_axes(condition))


def negation(condition: Any) -> bool | Value:
    decided = truth(condition)
    return not decided if isinstance(decided, bool) else ~decided


def zip_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Maps `function` over the numbers in nested tuples, lists, dicts and vectors of one shape."""
    first = trees[0]
    if any(isinstance(tree, MemoryRef) for tree in trees):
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


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    decided = truth(condition)
    if isinstance(decided, Value):
        return merge(decided, if_true, if_false)
    return if_true if decided else if_false


def normalize_index(index: Value, length: int) -> Value:
    """Resolves a negative index as Python does, and then clamps it to `length`."""
    index = as_index(index)
    if index.expr.dtype.is_float:
        raise LanguageError("an index must be an integer; use int(...) or round(...)")
    forwards = where(index < 0, index + length, index)
    clamped: Value = call_ufunc("minimum", call_ufunc("maximum", forwards, 0), length - 1)
    return clamped


def select_item(items: Sequence[Any], index: Value) -> Any:
    """`items[index]` for an index that is known only at run time."""
    _unroll_for(index)
    if any(isinstance(item, MemoryRef) for item in items):
        raise LanguageError("an array cannot be picked from a list at run time; use one more axis")
    images = [each for each in items if isinstance(each, Symbolic) and each.is_whole]
    is_one_choice = current().any_shapes and not is_per_pixel(index)
    if is_one_choice and not all(have_same_shape(images[0], each) for each in images[1:]):
        index.concrete("cannot choose by the pixels between images of different shapes")
    index = normalize_index(index, len(items))
    chosen = items[0]
    for position, item in enumerate(items[1:], 1):
        chosen = where(index == position, item, chosen)
    return chosen


def assign_item(items: list[Any], index: Value, value: Any) -> None:
    """`items[index] = value` for an index that is known only at run time."""
    _unroll_for(index)
    index = normalize_index(index, len(items))
    items[:] = [where(index == position, value, item) for position, item in enumerate(items)]


def _unroll_for(index: Value) -> None:
    """Unrolls the loop that `index` follows, which is cheaper than selects in each iteration."""
    if any(isinstance(dep, LoopIndex) for dep in index.deps) and not index.varies:
        index.concrete("")


def note_choice(chosen: Any, *alternatives: Any, of_images: bool = False) -> None:
    trace = current()
    for side in alternatives:
        if side is not chosen and isinstance(
            side, list | dict | (Symbolic if of_images else Vector)
        ):
            trace.alternatives.setdefault(id(chosen), []).append(side)
            trace.selections.setdefault(id(side), []).append(chosen)


def _reached(start: Any, links: dict[int, list[Any]]) -> set[int]:
    found: set[int] = set()
    pending = [id(start)]
    while pending:
        fresh = set(map(id, links.get(pending.pop(), ()))) - found
        found |= fresh
        pending += fresh
    return found


def forget_aliases_of(changing: Any) -> None:
    """Unbinds the variables that, for some pixels, alias a list or image that is changing.

    A list selected at run time is a copy, so it and the original miss each other's changes.
    """
    trace = current()
    aliases = _reached(changing, trace.alternatives) | _reached(changing, trace.selections)
    for frame in trace.frames if aliases else ():
        for name, value in list(frame.variables.items()):
            if id(value) in aliases:
                del frame.variables[name]
                frame.missing[name] = LanguageError(
                    f"for some pixels {name} is the very list or image that has changed since "
                    "under another name; choose a copy, as in a.copy() if condition else b.copy()"
                )


hooks.select_item, hooks.assign_item = select_item, assign_item
