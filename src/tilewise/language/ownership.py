"""Telling the user's own code and objects from those of libraries."""

import sys
from typing import Any

_LIBRARIES = frozenset({"tilewise", "numpy", "scipy", "torch", "jax", "jaxlib", "cupy", "numba"})


def is_users(module: str | None) -> bool:
    """Whether code of this module is traced, rather than trusted as a fixed library."""
    package = (module or "__main__").partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def attributes(thing: Any) -> dict[str, Any] | None:
    """The attributes of a plain object, such as a user's own or a `SimpleNamespace`."""
    kind = type(thing)
    plain = is_users(kind.__module__) or kind.__name__ in ("SimpleNamespace", "Namespace")
    found = getattr(thing, "__dict__", None) if plain else None
    return found if isinstance(found, dict) else None
