"""Bank conflicts, for 32 banks of 4 bytes as NVIDIA documents them. Apple documents none."""

from typing import NamedTuple

import numpy as np

from tilewise.runtime.simulator.operations import Numbers

BANKS, BANK_BYTES = 32, 4


class Conflict(NamedTuple):
    ways: int
    """How many turns the worst request takes, where one would do."""
    accesses: Numbers
    """Which of the given accesses take those turns."""


def worst_conflict(offsets: Numbers, size: int, groups: Numbers, threads: Numbers) -> Conflict:
    """Of accesses of `size` bytes at byte `offsets`, by these threads of these threadgroups."""
    # Wide accesses are served a half or a quarter of the threads at a time.
    unit = max(size, BANK_BYTES)
    slots = BANKS * BANK_BYTES // unit
    requests = groups * (int(threads.max()) // slots + 1) + threads // slots
    words = offsets // unit
    # Threads that want the same word share one turn.
    distinct = np.unique(requests * (int(words.max()) + 1) + words, return_index=True)[1]
    queues = (requests * slots + words % slots)[distinct]
    lengths = np.bincount(queues)
    return Conflict(int(lengths.max()), distinct[queues == lengths.argmax()])
