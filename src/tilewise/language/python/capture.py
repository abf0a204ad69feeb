"""The variables that a function takes from outside itself."""

import contextlib
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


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


def defaults_of(function: Any) -> dict[str, Any]:
    """By name, as they are now."""
    if not isinstance(function, FunctionType):
        return {}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional, **function.__kwdefaults__ or {})
