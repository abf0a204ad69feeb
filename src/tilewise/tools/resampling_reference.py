"""Resizing, warps and pyramids in plain NumPy, on images whose spatial axes come first."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_PADS: Any = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
_BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16


def _keys(x: Any) -> Any:
    x = abs(x)
    return np.select([x < 1, x < 2], [1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * (x - 1) * (x - 2) ** 2])


_FILTERS: dict[str, Callable[[Any], Any]] = {
    "linear": lambda x: np.maximum(1 - abs(x), 0),
    "cubic": _keys,
    "lanczos": lambda x: np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3),
}


def _along(img: Any, axis: int, weights: Any) -> Any:
    return np.moveaxis(np.tensordot(weights, img, (1, axis)), 0, axis)


def resize(
    img: Any, shape: Sequence[int], method: str = "linear", antialias: bool = True, mode: str = ""
) -> Any:
    for axis, (n, m) in enumerate(zip(img.shape, shape, strict=False)):
        distances = np.arange(n) + 0.5 - (np.arange(m)[:, None] + 0.5) * n / m
        weights = _FILTERS[method](distances / (max(n / m, 1) if antialias else 1))
        img = _along(img, axis, weights / weights.sum(1, keepdims=True))
    return img


def _inside(indices: Any, size: int, mode: str) -> Any:
    margin = int(abs(indices).max()) + 1
    return np.pad(np.arange(size), margin, _PADS[mode])[indices + margin]


def remap(img: Any, coordinates: Any, method: str = "linear", mode: str = "reflect") -> Any:
    positions = np.moveaxis(np.asarray(coordinates, float), -1, 0)
    channels = (..., *[None] * (img.ndim - len(positions)))
    total, weights = 0.0, 0.0
    for offsets in itertools.product(range(-2, 4), repeat=len(positions)):
        taps = [np.floor(p).astype(int) + at for p, at in zip(positions, offsets, strict=True)]
        weight = _FILTERS[method](positions - taps).prod(0)[channels]
        pixels = img[tuple(_inside(at, n, mode) for at, n in zip(taps, img.shape, strict=False))]
        total, weights = total + weight * pixels, weights + weight
    return total / weights


def warp(
    img: Any, matrix: Any, shape: Any = None, method: str = "linear", mode: str = "reflect"
) -> Any:
    rank = len(matrix[0]) - 1
    indices = np.indices(shape or img.shape[:rank])
    mapped = np.stack([*indices, np.ones_like(indices[0])], -1) @ np.transpose(matrix)
    coordinates = mapped[..., :rank] / (mapped[..., rank:] if len(matrix) > rank else 1)
    return remap(img, coordinates, method, mode)


def _blurring(size: int, mode: str) -> Any:
    taps = _inside(np.arange(size)[:, None] + np.arange(-2, 3), size, mode)
    return _BINOMIAL @ np.eye(size)[taps]


def _with_ties_up(result: Any, img: Any) -> Any:
    return np.floor(result + 0.5) if img.dtype.kind in "iu" else result


def pyr_down(img: Any, mode: str = "mirror", rank: int = 2) -> Any:
    result = img
    for axis, size in enumerate(img.shape[:rank]):
        result = _along(result, axis, _blurring(size, mode)[::2])
    return _with_ties_up(result, img)


def pyr_up(img: Any, mode: str = "mirror", rank: int = 2) -> Any:
    """Puts zeros between the pixels, and blurs. Only "mirror" and "wrap" keep them between."""
    result = img
    for axis, size in enumerate(img.shape[:rank]):
        result = _along(result, axis, 2 * _blurring(2 * size, mode)[:, ::2])
    return _with_ties_up(result, img)
