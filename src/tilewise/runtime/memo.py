"""Bounded caches, and the lock under which they are filled."""

import os
import threading
from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


class Compiling:
    """One thread compiles at a time, and `fork` waits for it, so no child inherits half a state."""

    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: Compiling.lock.acquire(),
        after_in_parent=lambda: Compiling.lock.release(),
        after_in_child=lambda: setattr(Compiling, "lock", threading.RLock()),
    )


def remember(cache: dict[Key, Entry], key: Key, entry: Entry, most: int) -> None:
    """Adds an entry to a bounded cache, and evicts the oldest if that is full."""
    if len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = entry
