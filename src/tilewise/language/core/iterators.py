"""Iterators that can be rewound, since tracing repeats statements, and run-time ranges."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewise.errors import LanguageError
from tilewise.language.core.context import current
from tilewise.language.core.values import Value, as_value, concrete


class Replayable:
    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._items = source, list[Any]()
        self._has_effects = False
        """Whether producing the items may have read memory, which another branch cannot share."""
        self.storage: list[Any] = [0]
        """How many items have been taken, in a list that branches and loops merge."""

    def __iter__(self) -> "Replayable":
        return self

    def __next__(self) -> Any:
        taken = concrete(
            self.storage[0],
            "how far this iterator has got depends on the pixel; index a list instead",
        )
        trace = current()
        if taken == len(self._items):
            node_count = trace.node_count
            self._items.append(next(self._source))
            self._has_effects |= trace.effects and trace.node_count != node_count
        elif self._has_effects:
            raise LanguageError("this iterator is used in two branches; make a list of it first")
        self.storage[0] = taken + 1
        return self._items[taken]


def make_replayable(variables: dict[str, Any]) -> None:
    """Wraps generators and built-in iterators. Two names for one iterator remain aliases."""
    for name, value in variables.items():
        if type(value).__module__ in ("builtins", "itertools") and hasattr(value, "__next__"):
            variables[name] = current().memo.setdefault((Replayable, value), Replayable(value))


@dataclass(frozen=True)
class RuntimeRange:
    """A `range` with a bound that is not known while compiling."""

    start: Any
    stop: Any
    step: Any
    """A Python integer or, in a kernel, a run-time integer that is known to be positive."""

    @property
    def ends(self) -> list[Value]:
        return [as_value(each) for each in (self.start, self.stop, self.step)]

    def __iter__(self) -> Iterator[int]:
        complaint = "a range that depends on the pixel works only in a `for` statement or sum()"
        return iter(range(*(each.concrete(complaint) for each in self.ends)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reversed__(self) -> Iterator[int]:
        return reversed(list(self))
