"""Telling the user's code and objects from those of libraries, and what a function captures."""

import contextlib
import functools
import struct
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

NUMERICAL = frozenset({"tilewise", "numpy", "scipy", "torch", "jax", "jaxlib", "cupy", "numba"})
LOGGING = frozenset({"logging", "loguru", "structlog", "rich", "tqdm"})
_LIBRARIES = NUMERICAL | LOGGING | sys.stdlib_module_names
_POINTER = struct.calcsize("P")


def package_of(module: Any) -> str:
    return (module if module and isinstance(module, str) else "__main__").partition(".")[0]


@functools.lru_cache(maxsize=1024)
def is_users(module: str | None) -> bool:
    """Whether code of this module is traced, rather than trusted as a fixed library."""
    return package_of(module) not in _LIBRARIES


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def is_compiled(kind: type) -> bool:
    """Whether instances of `kind` hold more than their attributes, as an extension type's do."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return (
        bool(kind.__itemsize__) or kind.__basicsize__ > object.__basicsize__ + _POINTER * pointers
    )


@functools.lru_cache(maxsize=1024)
def is_frozen(kind: type) -> bool:
    options = getattr(kind, "__dataclass_params__", None)
    return bool(options and options.frozen)


def attributes(thing: Any) -> dict[str, Any] | None:
    """The attributes of a plain object, such as a user's own or a `SimpleNamespace`."""
    kind = type(thing)
    plain = is_users(kind.__module__) or kind.__name__ in ("SimpleNamespace", "Namespace")
    found = getattr(thing, "__dict__", None) if plain else None
    return found if isinstance(found, dict) else None


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def captured_variables(function: FunctionType) -> dict[str, Any]:
    code, scope = function.__code__, function.__globals__
    local = {*code.co_varnames, *code.co_cellvars}
    names = (name for each in nested_code(code) for name in each.co_names)
    found = {name: scope[name] for name in names if name in scope and name not in local}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def defaults_of(function: Any) -> dict[str, Any]:
    """The function's current default arguments, by name."""
    if not isinstance(function, FunctionType):
        return {}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional, **function.__kwdefaults__ or {})
