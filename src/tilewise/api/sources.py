"""A function's source, which must travel with it: pickling by value carries only bytecode."""

import linecache
import os
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from tilewise.language.capture import captured_variables
from tilewise.language.state import is_users

Source = tuple[FunctionType, str, list[str]]
"""A function, the name of its file or notebook cell, and the lines of that."""


def is_importable(thing: Any) -> bool:
    module = getattr(thing, "__module__", "__main__")
    found: Any = None if module == "__main__" else sys.modules.get(module)
    for name in getattr(thing, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is thing


def sources_of(root: Any) -> list[Source]:
    """Of `root` and the helpers that it can reach, unless another process can import them."""
    found, seen, pending = [], {}, [root]
    while pending:
        thing = pending.pop()
        if id(thing) in seen or is_importable(thing):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, FunctionType):
            name = thing.__code__.co_filename
            found.append((thing, name, linecache.getlines(name, thing.__globals__)))
            pending += [*captured_variables(thing).values(), thing.__defaults__]
        elif isinstance(thing, tuple | list | dict):
            pending += thing.values() if isinstance(thing, dict) else thing
        elif is_users((thing if isinstance(thing, type) else type(thing)).__module__):
            pending += [*getattr(thing, "__dict__", {}).values(), type(thing)]
        else:
            pending += [getattr(thing, name, None) for name in ("__wrapped__", "__func__", "func")]
    return found


def install(sources: Iterable[Source]) -> None:
    for function, name, lines in sources:
        if function.__code__.co_filename != name:  # cloudpickle blanks it
            function.__code__ = function.__code__.replace(co_filename=name)
        if lines and not os.path.exists(name):
            linecache.cache[name] = sum(map(len, lines)), None, lines, name
