"""What a function reads from outside itself, and the check that none of it has changed."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilewise.language.ownership import attributes, is_users
from tilewise.language.snapshots import ABSENT


def _names(code: CodeType) -> Iterator[str]:
    """The global and attribute names that `code`, or a function inside it, uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def captured_variables(function: FunctionType) -> dict[str, Any]:
    code, scope = function.__code__, function.__globals__
    own = {*code.co_varnames, *code.co_cellvars}
    found = {name: scope[name] for name in _names(code) if name in scope and name not in own}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


class Guard:
    """Everything outside a function that its trace may have depended on.

    That is its globals, closure cells and defaults, what those hold, and the same for each helper.
    """

    def __init__(self, *roots: Any) -> None:
        self._entries: list[tuple[Any, Any, Any]] = []
        self._checks: list[Callable[[], bool]] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = {"__call__", "__init__", "__getitem__"}
        self._namespaces: list[tuple[Any, set[str]]] = []
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._watch(self._pending.pop())
            # Of a module, class or object, only the attributes that some code names can matter.
            for namespace, watched in self._namespaces:
                for name in (self._names - watched) & namespace.keys():
                    watched.add(name)
                    self._watch_entry(namespace, name)
        self.is_needed = bool(self._entries or self._checks)

    def holds(self) -> bool:
        for namespace, name, value in self._entries:
            now = namespace.get(name, ABSENT)
            if now is not value and not _same_number(now, value):
                return False
        return not self._checks or all(check() for check in self._checks)

    def _watch_entry(self, namespace: Any, name: Any) -> None:
        value = namespace.get(name, ABSENT)
        self._entries.append((namespace, name, value))
        self._pending.append(value)

    def _watch_attribute(self, owner: Any, name: str) -> None:
        self._watch_entry(_Attributes(owner), name)

    def _watch(self, thing: Any) -> None:
        if isinstance(thing, int | float | str) or thing is None or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, FunctionType):
            self._watch_function(thing)
        elif isinstance(thing, np.ndarray):
            described = thing.shape, thing.dtype, thing.tobytes()
            self._checks.append(lambda: (thing.shape, thing.dtype, thing.tobytes()) == described)
        elif isinstance(thing, list | set | dict):
            contents = _contents(thing)
            self._checks.append(lambda: _identical(_contents(thing), contents))
            self._pending.extend(contents)
        elif isinstance(thing, tuple | frozenset):
            self._pending.extend((*thing, type(thing)))
        elif isinstance(thing, MethodType):
            self._pending.extend((thing.__func__, thing.__self__))
        elif isinstance(thing, functools.partial):
            self._pending.extend((thing.func, thing.args, thing.keywords))
        elif isinstance(thing, property):
            self._pending.append(thing.fget)
        elif isinstance(thing, ModuleType):
            if is_users(thing.__name__):
                self._namespaces.append((vars(thing), set()))
        elif isinstance(thing, type):
            if is_users(thing.__module__):
                self._namespaces.append((vars(thing), set()))
                self._pending.extend(thing.__bases__)
        else:
            self._watch_object(thing)

    def _watch_object(self, thing: Any) -> None:
        # Stencils, and what decorators make, lead on to the function inside.
        inner = getattr(thing, "__dict__", {}).get("__wrapped__") or (
            thing.__func__ if isinstance(thing, staticmethod | classmethod) else None
        )
        self._pending.extend((inner, type(thing)))
        if (namespace := attributes(thing)) is not None:
            self._namespaces.append((namespace, set()))
        if is_users(type(thing).__module__):
            for name in getattr(type(thing), "__slots__", ()):
                self._watch_attribute(thing, name)

    def _watch_function(self, function: FunctionType) -> None:
        if not is_users(function.__globals__.get("__name__")):
            return
        code = function.__code__
        names = set(_names(code))
        self._names |= names
        for name in names & function.__globals__.keys():
            self._watch_entry(function.__globals__, name)
        for cell in function.__closure__ or ():
            self._watch_attribute(cell, "cell_contents")
        self._checks.append(lambda: function.__code__ is code)  # a notebook's autoreload swaps it
        self._pending.extend((function.__defaults__, function.__kwdefaults__))


class _Attributes:
    """An object's attributes, looked up as a dict's entries are."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def get(self, name: str, default: Any) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):
            return default


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _identical(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _same_number(now: Any, before: Any) -> bool:
    return type(now) is type(before) and type(now) in (int, float) and repr(now) == repr(before)
