"""Whatever a trace took from outside the function is checked at each call, or refused.

A survey follows the names in the function's code to all that it could have read. That is enough
for most functions. If it meets something that cannot be checked, the function is traced again while
its lines are recorded, and only what those lines reach is held against it.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from tilewise.call import arguments
from tilewise.call.guards.conditions import Guard
from tilewise.call.guards.coverage import recording
from tilewise.call.guards.reachability import NeedsCoverage, survey
from tilewise.language.definition import Definition
from tilewise.language.tracing import Known

__all__ = ["Guard", "guarded"]

Made = TypeVar("Made")


def guarded(
    trace: Callable[[], Made], definition: Definition, kinds: Mapping[str, object]
) -> tuple[Made, Guard]:
    """What `trace` makes of a function and arguments of these kinds, and how long that holds."""
    constants = [
        (name, part)
        for name, kind in kinds.items()
        if isinstance(kind, Known)
        for part in arguments.opaque_parts(kind.value)
    ]
    made = trace()
    try:
        return made, survey(definition, constants, None)
    except NeedsCoverage:
        pass
    with recording() as coverage:
        made = trace()
    return made, survey(definition, constants, coverage)
