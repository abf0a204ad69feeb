"""Unsigned integers that sort as the values of another type do."""

from typing import Any

import numpy as np

from tilewise import api as tw


def _types(kind: np.dtype[Any]) -> tuple[np.dtype[Any], np.dtype[Any], int]:
    """The type whose bits are taken, the key's type, and its top bit."""
    kind = np.dtype(np.float32) if kind.kind == "f" and kind.itemsize == 2 else kind
    return kind, np.dtype(f"u{kind.itemsize}"), 1 << (8 * kind.itemsize - 1)


def key_of(value: Any, kind: np.dtype[Any]) -> Any:
    """NaNs lie at both ends."""
    kind, unsigned, sign = _types(kind)
    if kind.kind == "f":
        bits = value.astype(kind).view(unsigned)
        return tw.where(bits >= sign, bits ^ (2 * sign - 1), bits | sign)
    return value.astype(unsigned) ^ (sign if kind.kind == "i" else 0)


def value_of(key: Any, kind: np.dtype[Any]) -> Any:
    kind, unsigned, sign = _types(kind)
    key = key.astype(unsigned)
    if kind.kind == "f":
        return tw.where(key >= sign, key ^ sign, key ^ (2 * sign - 1)).astype(unsigned).view(kind)
    return (key ^ (sign if kind.kind == "i" else 0)).astype(kind)
