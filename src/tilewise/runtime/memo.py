"""Bounded caches, and the lock under which they are filled."""

import os
import threading
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Compiling:
    """One thread compiles at a time, and `fork` waits for it, so no child inherits half a state."""

    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: Compiling.lock.acquire(),
        after_in_parent=lambda: Compiling.lock.release(),
        after_in_child=lambda: setattr(Compiling, "lock", threading.RLock()),
    )


def remember(cache: dict[Key, Item], key: Key, item: Item, most: int) -> None:
    """Adds to `cache`. The oldest entry makes room."""
    if len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = item
