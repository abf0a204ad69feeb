"""Every error that a user can cause. Each also derives from the fitting built-in."""

import functools


class Error(Exception):
    """Base of all tilewise errors."""


class ArgumentError(Error, ValueError):
    """An argument has the right kind but an unusable value or shape."""


class ArgumentTypeError(Error, TypeError):
    """An argument is of a kind, or holds a type, that the call cannot take."""


class LanguageError(Error, TypeError):
    """A stencil or fused function does something that cannot be compiled."""


class LimitError(Error, ValueError):
    """A request is past one of the stated limits."""


class DeviceError(Error, RuntimeError):
    """A device is missing, cannot do what was asked, or failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A device has no room for an array."""


@functools.cache
def error_like(builtin: type[Exception]) -> type[Error]:
    """A tilewise error that an `except builtin` clause also catches."""
    return type(builtin.__name__, (Error, builtin), {"__module__": "tilewise"})
