"""Iterators that can be wound back, since tracing runs some statements more than once."""

from collections.abc import Iterator
from typing import Any

from tilewise.errors import LanguageError
from tilewise.language.context import current
from tilewise.language.values import concrete


class Replayable:
    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._given = source, list[Any]()
        self._has_effects = False
        """Whether making its items may have read memory, which another branch cannot share."""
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
        if taken == len(self._given):
            operations = trace.operations
            self._given.append(next(self._source))
            self._has_effects |= trace.effects and trace.operations != operations
        elif self._has_effects:
            raise LanguageError("this iterator is used in two branches; make a list of it first")
        self.storage[0] = taken + 1
        return self._given[taken]


def make_replayable(variables: dict[str, Any]) -> None:
    """Replaces generators and Python's own iterators. Two names for one remain so."""
    for name, value in variables.items():
        if type(value).__module__ in ("builtins", "itertools") and hasattr(value, "__next__"):
            variables[name] = current().made.setdefault((Replayable, value), Replayable(value))
