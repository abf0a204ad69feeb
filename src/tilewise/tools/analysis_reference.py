"""The library's work on whole grey images, in plain NumPy, for the self-test."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise.tools.reference import neighbours

_CROSS = (0, 0), (-1, 0), (0, -1), (0, 1), (1, 0)
_SQUARE = *_CROSS, (-1, -1), (-1, 1), (1, -1), (1, 1)


def _spread(seed: Any, mask: Any, offsets: Sequence[tuple[int, int]]) -> Any:
    """Dilates `seed` under `mask` until nothing changes."""
    while True:
        near = neighbours(seed, "nearest")
        grown = np.minimum(functools.reduce(np.maximum, (near[each] for each in offsets)), mask)
        if (grown == seed).all():
            return grown
        seed = grown


def reconstruct(seed: Any, mask: Any) -> Any:
    return _spread(seed, mask, _SQUARE).astype(mask.dtype)


def label(mask: Any) -> Any:
    earliness = mask * np.arange(mask.size, 0, -1).reshape(mask.shape)
    firsts = _spread(earliness, mask * mask.size, _CROSS)
    _, ranks = np.unique(-firsts, return_inverse=True)
    return ((ranks.reshape(mask.shape) + 1) * mask).astype(np.int32)


def fill_holes(mask: Any) -> Any:
    edge = np.pad(np.zeros_like(mask[1:-1, 1:-1]), 1, constant_values=True)
    return _spread(edge & ~mask, ~mask, _CROSS) == 0


def distance(mask: Any) -> Any:
    steps = np.argwhere(np.ones_like(mask))[:, None] - np.argwhere(~mask)
    return np.linalg.norm(steps, axis=-1).min(axis=1).reshape(mask.shape).astype(np.float32)


def watershed(img: Any, markers: Any) -> Any:
    """Floods from the lowest labelled pixel that has not yet been flooded from."""
    labels, levels = np.pad(markers, 1, constant_values=-1), np.pad(img, 1)
    waiting = [(levels[y, x], y, x) for y, x in np.argwhere(labels > 0)]
    while waiting:
        waiting.remove(lowest := min(waiting))
        _, y, x = lowest
        for at in ((y + dy, x + dx) for dy, dx in _CROSS if not labels[y + dy, x + dx]):
            labels[at] = labels[y, x]
            waiting.append((levels[at], *at))
    return labels[1:-1, 1:-1]


def canny_of_stripes(img: Any, high: float) -> Any:
    """For an image whose rows are all the same, so that an edge is strong throughout or nowhere."""
    near = neighbours(img, "nearest")
    slope = 4 * abs(near[0, 1] - near[0, -1])
    beside = neighbours(slope, "constant")
    return (slope > high) & (slope > beside[0, -1]) & (slope >= beside[0, 1])


def otsu(img: Any) -> Any:
    def variance_between(level: int) -> Any:
        dark, bright = img[img <= level], img[img > level]
        return dark.size * bright.size * (dark.mean() - bright.mean()) ** 2

    return np.array(max(range(img.min(), img.max()), key=variance_between), img.dtype)


def _by_share(img: Any, darkest: Callable[[Any], Any]) -> Any:
    running = np.bincount(img.ravel()).cumsum()
    left_out = darkest(running[img.min()])
    return np.rint((running[img] - left_out) * 255 / (img.size - left_out)).astype(img.dtype)


equalize = functools.partial(_by_share, darkest=lambda count: count)
unclipped_clahe_of_one_tile = functools.partial(_by_share, darkest=lambda count: 0)
