"""What a class tells of who may read its instances, and whether they can change."""

import sys
from typing import Any

from tilewise.call.guards.coverage import is_installed
from tilewise.language.numpy.random import is_generator
from tilewise.language.python.user_code import (
    NUMERICAL,
    is_compiled,
    is_frozen,
    is_users,
    package_of,
)

_IMMUTABLE_CLASS = 1 << 8
_MARKERS = ("builtins", "abc", "typing", "enum", "types", "argparse")
"""Classes of these modules give no methods that read an instance's attributes."""


def is_special(name: str) -> bool:
    return name.startswith("__") and name not in ("__module__", "__doc__")


def is_users_class(kind: type) -> bool:
    return is_users(kind.__module__) and not kind.__flags__ & _IMMUTABLE_CLASS


def is_method(value: Any) -> bool:
    """Whether `value` is a method that the user wrote, however it is decorated."""
    inner = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
    is_python = hasattr(inner, "__globals__") or hasattr(inner, "__wrapped__")
    return is_python and is_users(getattr(inner, "__module__", None))


def is_array(kind: type) -> bool:
    return hasattr(kind, "__dlpack__") and (is_compiled(kind) or not is_users(kind.__module__))


def has_library_base(kind: type) -> bool:
    """Whether a class inherits Python methods from a library."""
    return any(
        not is_users(base.__module__)
        and base.__module__ not in _MARKERS
        and not base.__flags__ & _IMMUTABLE_CLASS
        for base in kind.__mro__
    )


def is_part_of_a_library(thing: Any) -> bool:
    """Whether `thing` is a library's constant, as `np.mgrid` is, or a frozen value of ours."""
    kind: Any = type(thing)
    if package_of(kind.__module__) == "tilewise" and is_frozen(kind):
        return True
    if package_of(kind.__module__) not in NUMERICAL or is_array(kind) or is_generator(thing):
        return False
    return any(thing is each for each in [*vars(sys.modules.get(kind.__module__, sys)).values()])


def is_from_a_package(owner: Any) -> bool:
    """Whether this module, class or object belongs to something installed."""
    module = (
        owner
        if issubclass(type(owner), type(sys))
        else sys.modules.get(getattr(owner, "__module__", ""))
    )
    return is_installed(str(vars(module or sys).get("__file__")))
