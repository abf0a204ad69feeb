"""Finding the call that was made for arguments like these."""

from collections.abc import Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from tilewise.call.arguments import holds_zero, key_of
from tilewise.call.guards import Guard
from tilewise.runtime.memo import remember

_MOST_CALLS = 1024


class _Guarded(Protocol):
    @property
    def guard(self) -> Guard | None: ...


Made = TypeVar("Made", bound=_Guarded)


class CallCache(Generic[Made]):
    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}
        """By the arguments' key: the call, or the places of those whose values matter too."""

    def find(self, key: Hashable, passed: Sequence[Any]) -> Made | None:
        call = self._entries.get(key)
        if type(call) is list:
            call = self._entries.get(_with_values(key, passed, call))
        if call is not None and (call.guard is None or call.guard.holds()):
            return call  # type: ignore[no-any-return]
        return None

    def add(self, key: Hashable, passed: Sequence[Any], pinned: list[int], call: Made) -> None:
        """`pinned` has the places of the arguments whose values it was made for, and `~place` for
        a table of which only the zeros matter."""
        if pinned:
            remember(self._entries, key, pinned, _MOST_CALLS)
            key = _with_values(key, passed, pinned)
        remember(self._entries, key, call, _MOST_CALLS)

    def clear(self) -> None:
        self._entries.clear()


def _with_values(key: Hashable, passed: Sequence[Any], places: list[int]) -> Hashable:
    return key, *[key_of(passed[at]) if at >= 0 else holds_zero(passed[~at]) for at in places]
