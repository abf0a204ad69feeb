"""Guards: whatever a trace took from outside the function is checked at each call, or refused.

A reachability analysis follows the names in the function's code to all that it could have read.
That is enough for most functions. If it meets something that cannot be checked, the function is
traced again with line coverage, and only what the lines that ran can reach counts.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from tilewise.call.arguments import opaque_parts
from tilewise.call.guards.conditions import Guard
from tilewise.call.guards.coverage import recording
from tilewise.call.guards.reachability import NeedsCoverage, build_guard
from tilewise.language.definition import Definition
from tilewise.language.tracing import Known

__all__ = ["Guard", "guarded"]

TraceResult = TypeVar("TraceResult")


def guarded(
    trace: Callable[[], TraceResult], definition: Definition, kinds: Mapping[str, object]
) -> tuple[TraceResult, Guard]:
    """Runs `trace`. Returns its result, and a guard that tells whether that is still valid."""
    constants = [
        (name, part)
        for name, kind in kinds.items()
        if isinstance(kind, Known)
        for part in opaque_parts(kind.value)
    ]
    traced = trace()
    try:
        return traced, build_guard(definition, constants, None)
    except NeedsCoverage:
        pass
    with recording() as coverage:
        traced = trace()
    return traced, build_guard(definition, constants, coverage)
