"""Reading and assigning a list's item at a run-time index, by a chain of selections."""

from collections.abc import Sequence
from typing import Any

from tilewise.errors import LanguageError
from tilewise.language.dependencies import LoopIndex
from tilewise.language.numpy.ufunc_calls import call_ufunc
from tilewise.language.values import Reference, Value, as_index, where


def counted_from_start(index: Value, length: int) -> Value:
    """Python's negative indices, then clamped."""
    index = as_index(index)
    if index.expr.dtype.is_float:
        raise LanguageError("an index must be an integer; use int(...) or round(...)")
    forwards = where(index < 0, index + length, index)
    clamped: Value = call_ufunc("minimum", call_ufunc("maximum", forwards, 0), length - 1)
    return clamped


def pick(items: Sequence[Any], index: Value) -> Any:
    """`items[index]` for an index that is known only at run time."""
    _unroll_for(index)
    if any(isinstance(item, Reference) for item in items):
        raise LanguageError("an array cannot be picked from a list at run time; use one more axis")
    index = counted_from_start(index, len(items))
    chosen = items[0]
    for position, item in enumerate(items[1:], 1):
        chosen = where(index == position, item, chosen)
    return chosen


def put(items: list[Any], index: Value, value: Any) -> None:
    """`items[index] = value` for an index that is known only at run time."""
    _unroll_for(index)
    index = counted_from_start(index, len(items))
    items[:] = [where(index == position, value, item) for position, item in enumerate(items)]


def _unroll_for(index: Value) -> None:
    """A chain of selections in every iteration would cost more than unrolling the loop."""
    if any(isinstance(source, LoopIndex) for source in index.sources) and not index.varies:
        index.concrete("")
