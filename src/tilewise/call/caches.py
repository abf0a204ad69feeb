"""The two caches that every stencil, fused function and kernel has.

The call cache is tried first, by the arguments' exact shapes, strides and types. On a miss, the
trace cache may still spare the tracing, since it is keyed only by the kinds of the arguments.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from tilewise.call.arguments import holds_zero, key_of
from tilewise.call.guards import Guard, guarded
from tilewise.language.core.context import NeedsValues
from tilewise.language.core.recipes import Results
from tilewise.language.definition import Definition
from tilewise.runtime.cache import remember

_MOST_CALLS, _MOST_TRACES, _MOST_REFILLED = 1024, 256, 256


class _Guarded(Protocol):
    @property
    def guard(self) -> Guard | None: ...


CachedCall = TypeVar("CachedCall", bound=_Guarded)
CachedTrace = TypeVar("CachedTrace")


class _Refillable(_Guarded, Protocol):
    def results_for(self, passed: Sequence[Any]) -> Results: ...

    def refilled(self, results: Results) -> Self | None: ...


class _Family:
    """The calls that differ only in what the host precomputes from the numbers at `indices`."""

    def __init__(self, indices: list[int], models: list[_Refillable]) -> None:
        self.indices, self.models = indices, models
        """A call for each kind of results that has been met, the newest first."""
        self._by_numbers: dict[Hashable, _Refillable] = {}

    def find(self, passed: Sequence[Any]) -> _Refillable | None:
        key: Hashable = None
        for index in self.indices:
            number = passed[index]
            key = key, number if type(number) is float and number else key_of(number)
        if call := self._by_numbers.get(key):
            return call
        results = self.models[0].results_for(passed)
        for model in self.models:
            if (model.guard is None or model.guard.holds()) and (call := model.refilled(results)):
                if len(self._by_numbers) >= _MOST_REFILLED:
                    self._by_numbers.clear()  # which, unlike evicting one, needs no lock
                self._by_numbers[key] = call
                return call
        return None


class CallCache(Generic[CachedCall]):
    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}
        """By the arguments' key: the call, or the indices of those whose values matter too."""

    def find(self, key: Hashable, passed: Sequence[Any]) -> CachedCall | None:
        call = self._entries.get(key)
        if type(call) is list:
            call = self._entries.get(_with_values(key, passed, call))
        if type(call) is _Family:
            call = call.find(passed)
        if call is not None and (call.guard is None or call.guard.holds()):
            return call  # type: ignore[no-any-return]
        return None

    def add(
        self,
        key: Hashable,
        passed: Sequence[Any],
        pinned: list[int],
        call: CachedCall,
        precomputed: Sequence[int] = (),
    ) -> None:
        """Stores a call that was compiled for the values of the arguments at indices `pinned`.

        `~index` stands for a table of which only the presence of zeros matters. The call can
        be refilled for other numbers at the indices `precomputed`.
        """
        if pinned:
            remember(self._entries, key, pinned, _MOST_CALLS)
            key = _with_values(key, passed, pinned)
        entry: Any = call
        if precomputed:
            family = self._entries.get(key)
            family = family if type(family) is _Family else _Family([], [])
            indices = sorted({*precomputed, *family.indices})
            entry = _Family(indices, [entry, *family.models][:_MOST_TRACES])
        remember(self._entries, key, entry, _MOST_CALLS)

    def is_first(self, family: Hashable, value: Hashable) -> bool:
        """Whether `value` is the first that this has been asked about for `family`."""
        if (family,) not in self._entries:
            remember(self._entries, (family,), value, _MOST_CALLS)
        return bool(self._entries.get((family,)) == value)

    def clear(self) -> None:
        self._entries.clear()


def _with_values(key: Hashable, passed: Sequence[Any], indices: list[int]) -> Hashable:
    return key, *[key_of(passed[at]) if at >= 0 else holds_zero(passed[~at]) for at in indices]


class TraceCache(Generic[CachedTrace]):
    """Traces for any values of the arguments, and again with each value that proves needed."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._traces: dict[Hashable, tuple[CachedTrace, Guard]] = {}
        self._pinned: dict[Hashable, frozenset[str]] = {}
        """For each family of traces, the names whose values are compiled in."""

    def fetch(
        self,
        kinds: Mapping[str, Hashable],
        settings: Hashable,
        pin: Callable[[frozenset[str]], tuple[Hashable, Callable[[], CachedTrace]]],
        suits: Callable[[CachedTrace], bool] = lambda traced: True,
    ) -> tuple[CachedTrace, Guard, frozenset[str]]:
        """Returns a trace that `suits` the call, its guard, and the names that are pinned.

        `pin` takes such names. It returns a key for their values, and what traces with them.
        """
        family = (*kinds.items(), settings)
        pinned = self._pinned.get(family, frozenset())
        while True:
            values, trace = pin(pinned)
            for variant in itertools.count():  # one for each way that `tw.decide` has gone
                key = family, values, variant
                found = self._traces.get(key)
                if found is None or suits(found[0]):
                    break
            if found and found[1].holds():
                return *found, pinned
            try:
                found = guarded(trace, self._definition, kinds)
            except NeedsValues as signal:
                assert not signal.names <= pinned
                pinned |= signal.names
                continue
            if pinned != self._pinned.get(family, frozenset()):  # a failed trace pins nothing
                remember(self._pinned, family, pinned, _MOST_TRACES)
            remember(self._traces, key, found, _MOST_TRACES)
            return *found, pinned
