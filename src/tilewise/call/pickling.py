"""Pickling a decorated function as the pickler in use would an ordinary one."""

import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, SupportsIndex

from tilewise.language.python.user_code import captured_variables, is_users

FunctionSource = tuple[FunctionType, str, list[str]]
"""A function, the name of its file or notebook cell, and the lines of that."""

_DOTTED_NAMES = 4
"""The first pickle protocol that has dotted names."""


class Picklable:
    """A decorated function. In `__main__`, `pickle` sends it by name and `cloudpickle` by value.

    `__reduce__` is not told which of them asks, so it answers with two plain functions, named as
    its own attributes, on which each does as it always does.
    """

    __qualname__: str

    def init_arguments(self) -> tuple[Any, ...]:
        """The arguments of `__init__`. The first is the user's function."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if _find(self.__module__, getattr(self, "__qualname__", "?")) is not self:
            return _blank, (type(self),), _Contents(self)
        if self.__module__ != "__main__" or int(protocol) < _DOTTED_NAMES:
            return self.__qualname__
        return _blank, (type(self), self._mark), self._contents

    def __setstate__(self, state: Any) -> None:
        """Initialises the object after its creation, since a function may refer to itself."""
        if vars(self):  # it came by name
            return
        init_arguments, sources = state() if callable(state) else state
        for function, name, lines in sources:
            if function.__code__.co_filename != name:  # cloudpickle blanks it
                function.__code__ = function.__code__.replace(co_filename=name)
            if lines and not os.path.exists(name):
                linecache.cache[name] = sum(map(len, lines)), None, lines, name
        type(self).__init__(self, *init_arguments)

    @functools.cached_property
    def _mark(self) -> Callable[[], None]:
        return self._as_attribute("_mark", lambda: None)

    @functools.cached_property
    def _contents(self) -> Callable[[], Any]:
        contents = _Contents(self)
        return self._as_attribute("_contents", lambda: contents)

    def _as_attribute(self, name: str, function: Callable[[], Any]) -> Callable[[], Any]:
        function.__module__, function.__qualname__ = "__main__", f"{self.__qualname__}.{name}"
        return function


def _blank(kind: type[Picklable], mark: Any = None) -> Picklable:
    """Returns an uninitialised object, or the owner of `mark` if that was pickled by name."""
    found = mark and _find("__main__", mark.__qualname__.removesuffix("._mark"))
    return found if isinstance(found, kind) and found._mark is mark else kind.__new__(kind)


class _Contents:
    """Unpickles as a tuple of the arguments and the sources, which bytecode alone lacks."""

    def __init__(self, owner: Picklable) -> None:
        self.owner = owner

    def __iter__(self) -> Iterator[Any]:
        init_arguments = self.owner.init_arguments()
        return iter((init_arguments, _sources_of(init_arguments[0])))

    def __reduce__(self) -> Any:
        return tuple, ([*self],)


def _find(module: str, qualified_name: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def _is_importable(thing: Any) -> bool:
    module = getattr(thing, "__module__", "__main__")
    return module != "__main__" and _find(module, getattr(thing, "__qualname__", "?")) is thing


def _sources_of(root: Any) -> list[FunctionSource]:
    """The sources of `root` and the helpers that it reaches, unless they pickle their own."""
    found, seen, pending = [], {}, [root]
    while pending:
        thing = pending.pop()
        if id(thing) in seen or isinstance(thing, Picklable) or _is_importable(thing):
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
