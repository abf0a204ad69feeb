"""bfloat16 on the host. NumPy lacks it, and ml_dtypes, which adds it, is optional."""

import functools
import importlib
import math
from typing import Any

import numpy as np

from tilewise.errors import ArgumentTypeError

NAME = "bfloat16"
LARGEST = float.fromhex("0x1.fep127")
_DIGITS, _LEAST_EXPONENT = 8, -125
OPAQUE = np.dtype([("bfloat16_low", "u1"), ("bfloat16_high", "u1")])
"""Carries the bits without ml_dtypes. With two fields, NumPy will not take them for a number."""


@functools.cache
def host_type() -> np.dtype[Any]:
    """The type of a NumPy array that holds bfloat16."""
    try:
        return np.dtype(importlib.import_module("ml_dtypes").bfloat16)  # type: ignore[no-any-return]
    except ImportError:
        return OPAQUE


def require_in_numpy(dtype: np.dtype[Any]) -> None:
    """Raises if a user would be given an `OPAQUE` array."""
    if dtype == OPAQUE:
        raise ArgumentTypeError(
            "NumPy has bfloat16 only through ml_dtypes; `pip install ml_dtypes`, or ask for float32"
        )


def is_meant_by(given: Any) -> bool:
    """Whether `given` is this type's name, or some library's type of that name."""
    if isinstance(given, np.dtype):
        return given.name == NAME or given == OPAQUE
    name = given if isinstance(given, str) else getattr(given, "__name__", None)
    return name == NAME or isinstance(given, Description)


def nearest(value: float) -> float:
    """Rounds to nearest even in one step. ml_dtypes goes through float32, and so rounds twice."""
    if abs(value) > 2 * LARGEST:
        return math.inf if value > 0 else -math.inf
    if math.isnan(value):
        return value
    step = 2.0 ** (max(math.frexp(value)[1], _LEAST_EXPONENT) - _DIGITS)
    size = round(abs(value) / step) * step
    return math.copysign(size if size <= LARGEST else math.inf, value)


def bits_of(value: float) -> int:
    """The encoding of a number that bfloat16 holds."""
    return int(np.float32(value).view(np.uint32)) >> 16


def as_numbers(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """`array` itself, or its values as float32 if it is `OPAQUE`."""
    if array.dtype != OPAQUE:
        return array
    words = array.view(np.uint16).astype(np.uint32)
    words <<= 16
    return words.view(np.float32)


def _converted(value: Any) -> Any:
    is_traced = hasattr(value, "astype") and not isinstance(value, np.generic)
    return value.astype(NAME) if is_traced else np.float32(nearest(float(value)))


_converted.__name__ = NAME


class Description:
    """Stands for bfloat16's `np.dtype`, and is a float: ml_dtypes' has the kind of raw bytes.

    NumPy takes it wherever it takes a type, given ml_dtypes.
    """

    name, kind, itemsize, type = NAME, "f", 2, staticmethod(_converted)

    @property
    def dtype(self) -> np.dtype[Any]:
        require_in_numpy(host_type())
        return host_type()

    __numpy_dtype__ = dtype

    def __eq__(self, other: object) -> bool:
        return is_meant_by(other)

    def __hash__(self) -> int:
        return hash(host_type())

    def __str__(self) -> str:
        return NAME

    def __repr__(self) -> str:
        return f"dtype({NAME})"
