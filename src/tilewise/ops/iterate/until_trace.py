"""Tracing the test that ends `tw.iterate`."""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.dtypes import BOOL, I32
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import build
from tilewise.ir.graph import Image, Uniform
from tilewise.ir.operations import Until
from tilewise.language.core.axes import like_of
from tilewise.language.core.context import current
from tilewise.language.core.images import channels_of, dropped_together, value_of
from tilewise.language.core.values import is_symbolic, unified
from tilewise.language.python.evaluator import traceable

_UNCHANGED = "unchanged"


def _states_taken(function: Any) -> int | None:
    """One or two. A parameter that has a default keeps it, unless it is the first."""
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(function)
        is_open = any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())
        for count in (2,) if is_open else (1, 2):
            with contextlib.suppress(TypeError):
                signature.bind(*range(count))
                return count
    return None


def check_until(until: Any) -> None:
    is_name = isinstance(until, str)
    if not (until == _UNCHANGED if is_name else until is None or _states_taken(until)):
        raise (ArgumentError if is_name else ArgumentTypeError)(
            f'until is "{_UNCHANGED}", or a function of the old and the new state, or of the state '
            f"alone, not {until!r}"
        )


def trace_until(
    until: Any,
    state: Sequence[Image],
    updates: Sequence[Image],
    several: bool,
    counter: Uniform,
    has_cap: bool,
) -> Until:
    trace, old = current(), tuple(map(value_of, state))
    # Copies, as the updates themselves are given buffers.
    new = tuple(
        value_of(dataclasses.replace(update, like=update.like | image.like))
        for image, update in zip(state, updates, strict=True)
    )
    earlier, first = len(trace.operations), None
    before, after = (old, new) if several else (old[0], new[0])
    if until == _UNCHANGED:
        test = _as_flag(_unchanged(state, old, new))
    elif _states_taken(until) == 2:
        with trace.having(iteration=counter):
            test = _as_flag(traceable(until)(before, after))
    else:
        with trace.having(iteration=None):
            first, test = (_as_flag(traceable(until)(each)) for each in (before, after))
    inner = tuple(trace.operations[earlier:])
    if any(each.has_effects for each in inner):
        raise LanguageError("until only tests the state, and cannot update a tw.State")
    return Until(test, first, inner, until == _UNCHANGED and counter not in trace.memo, has_cap)


def _as_flag(holds: Any) -> Image:
    is_number = is_symbolic(holds) or isinstance(holds, bool | np.bool_)
    if not is_number or channels_of(holds) or unified(holds)[0].expr.dtype is not BOOL:
        raise LanguageError(
            "until must give one bool, as `abs(new - old).max() < 1e-4` and `(new == old).all()` do"
        )
    value, like = build.cast(unified(holds)[0].expr, I32), like_of(holds)
    return Image("stopped", I32, None, (value,), like, dropped_together(like))


def _unchanged(state: Sequence[Image], old: Sequence[Any], new: Sequence[Any]) -> Any:
    """Images that are known to have one shape share a reduction."""
    changes: dict[object, Any] = {}
    for image, before, after in zip(state, old, new, strict=True):
        differs = before != after
        if image.dtype.is_float:  # the next step could tell the two zeros apart
            differs = differs | (np.signbit(before) != np.signbit(after))
            differs = differs & ~(np.isnan(before) & np.isnan(after))
        key = like_of(differs), image.channels
        changes[key] = changes[key] | differs if key in changes else differs
    return ~functools.reduce(operator.or_, (each.any() for each in changes.values()))
