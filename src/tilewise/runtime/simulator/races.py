"""Finding accesses to one element that nothing puts in order.

Accesses are logged as they happen and compared in bulk, so the order in which the simulator runs
threads hides nothing.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from tilewise.runtime.simulator.operations import Numbers, ends_of

_NOBODY, _SEVERAL = -1, -2
_LONGEST_LOG = 256


class Action(NamedTuple):
    verb: Literal["reads", "writes", "atomically updates"]
    site: Hashable


class Accesses(NamedTuple):
    addresses: Numbers
    threads: Numbers

    def where(self, chosen: Numbers) -> "Accesses":
        return Accesses(self.addresses[chosen], self.threads[chosen])


class Race(NamedTuple):
    address: int
    actions: tuple[Action, Action]
    threads: tuple[int, int]


class Log:
    """A log of accesses. Those by one actor, a run of `together` threads, cannot race."""

    def __init__(self, addresses: int, together: int) -> None:
        self.addresses, self.together = addresses, together
        self.entries: dict[Action, list[Accesses]] = defaultdict(list)
        self._modifiers: Numbers | None = None

    def add(self, action: Action, accesses: Accesses) -> None:
        entries = self.entries[action]
        entries.append(accesses)
        if len(entries) >= _LONGEST_LOG:
            entries[:] = [_extremes(_joined(entries))]

    def take(self, finished: Numbers | None, first_thread: int) -> dict[Action, list[Accesses]]:
        """Removes and gives the accesses of the `finished` threads, or of all."""
        taken: dict[Action, list[Accesses]] = defaultdict(list)
        if finished is None:
            taken, self.entries = self.entries, taken
            return taken
        for action, entries in self.entries.items():
            accesses = _joined(entries)
            done = finished[accesses.threads - first_thread]
            taken[action], entries[:] = [accesses.where(done)], [accesses.where(~done)]
        return taken

    def races(self) -> Iterator[Race]:
        """Yields a race for each site whose access meets another actor's change."""
        if all(action.verb == "reads" for action in self.entries):
            return
        logged = {action: _joined(entries) for action, entries in self.entries.items()}
        changes = {action: each for action, each in logged.items() if action.verb != "reads"}
        if self._modifiers is None:
            self._modifiers = np.full(self.addresses, _NOBODY)
        modifiers = self._modifiers
        addresses, threads = _joined(list(changes.values()))
        modifiers[addresses] = threads // self.together
        modifiers[addresses[modifiers[addresses] != threads // self.together]] = _SEVERAL
        for action, accesses in logged.items():
            met = modifiers[accesses.addresses]
            clashing = (met != _NOBODY) & (met != accesses.threads // self.together)
            if action.verb != "atomically updates" and clashing.any():
                address, thread = (int(each[clashing.argmax()]) for each in accesses)
                for other, (their_addresses, theirs) in changes.items():
                    rivals = theirs[their_addresses == address]
                    rivals = rivals[rivals // self.together != thread // self.together]
                    if rivals.size:
                        yield Race(address, (action, other), (thread, int(rivals[0])))
                        break
        modifiers[addresses] = _NOBODY


def _joined(entries: list[Accesses]) -> Accesses:
    return Accesses(*map(np.concatenate, zip(*entries, strict=True)))


def _extremes(accesses: Accesses) -> Accesses:
    """Keeps only the first and last thread for each address: if any two differ, those do."""
    ordered = accesses.where(np.lexsort(accesses[::-1]))
    return ordered.where(np.logical_or(*ends_of(ordered.addresses)))
