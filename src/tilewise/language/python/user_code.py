"""Telling the user's own code and objects from those of libraries."""

import functools
import struct
import sys
from types import MemberDescriptorType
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
    """Whether its instances have room for more than their attributes."""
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
