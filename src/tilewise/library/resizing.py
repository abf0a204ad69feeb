"""Resizing, an axis at a time.

From `n` pixels to `m`, distances are counted in steps of which a source pixel has `2 * m` and a
result pixel `2 * n`. Every centre is then at an integer, so the weights are as good at the far end
of a long axis as at its start.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import spatial_axes
from tilewise.library.precision import as_integer_average, settled

LOBES = {"linear": 1, "cubic": 2, "lanczos": 3}
METHODS = ("nearest", *LOBES, "area", "overlap")
ROUNDINGS = 16
"""The error of an interpolation between equal values."""


def check_method(method: Any, methods: tuple[str, ...]) -> None:
    if not isinstance(method, str) or method not in methods:
        raise tw.ArgumentError(
            f"method must be one of {', '.join(map(repr, methods))}, not {method!r}"
        )


def checked_shape(img: Any, shape: Any) -> tuple[Any, ...]:
    rank = len(spatial_axes(img))
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if shape is None or len(sizes) != rank:
        raise tw.ArgumentError(
            f"shape takes a size for each of the {rank} spatial axes of layout {img.layout}, and "
            f"none for channels or a batch; got {'None' if shape is None else len(sizes)}"
        )
    return sizes


def replaced(items: Any, axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def filter_weight(method: str, distance: Any, unit: Any) -> Any:
    """A filter of `LOBES` at `distance / unit`. It is exactly 0 at the other whole numbers."""
    distance = abs(distance)
    x, to_one = distance / unit, (unit - distance) / unit
    if method == "linear":
        weight = to_one
    elif method == "cubic":
        weight = to_one * tw.where(distance < unit, 1 + x - 1.5 * x * x, 0.5 * (2 - x) * (2 - x))
    else:
        angle = math.pi * x
        weight = 3 * (tw.sin(angle) / angle) * (tw.sin(angle / 3) / angle)
        weight = tw.where((distance == unit) | (distance == 2 * unit), 0.0, weight)
        weight = tw.where(x < 1e-9, 1.0, weight)
    return tw.where(distance < LOBES[method] * unit, weight, 0.0)


def _nearest(at: Any, n: Any, m: Any) -> Any:
    """The source pixel under the centre of pixel `at`: the later one, if it is between two."""
    return (2 * at + 1) * n // (2 * m)


def _footprint(at: Any, n: Any, m: Any, method: str, antialias: bool) -> tuple[Any, Any, Any]:
    """The first source pixel that pixel `at` may need, their count, and each one's weight."""
    unit = 2 * (tw.maximum(n, m) if antialias or method == "area" else m)
    if method in LOBES:
        reach = LOBES[method] * unit
    else:
        reach = tw.maximum(n, m) if method == "area" else n + m
    centre = (2 * at + 1) * n
    first, taps = (centre - reach + m) // (2 * m), (reach + m - 1) // m

    def unscaled(tap: Any) -> Any:
        source = first + tap
        distance = (2 * source + 1) * m - centre
        if method == "area":
            weight = tw.where(distance <= reach, 1.0, 0.0)
        elif method == "overlap":
            weight = tw.clip(reach - abs(distance), 0, 2 * tw.minimum(n, m)) * 1.0
        else:
            weight = filter_weight(method, distance, unit)
        return tw.where((source >= 0) & (source < n), weight, 0.0)

    total = _sum(taps, lambda total, tap: total + unscaled(tap))
    return first, taps, lambda tap: unscaled(tap) / total


def _sum(taps: Any, add: Callable[[Any, Any], Any]) -> Any:
    total = 0.0
    for tap in range(taps):
        total = add(total, tap)
    return total


@tw.stencil(mode="nearest")
def _pick(img: Any, sizes: tw.Shape) -> Any:
    axes = zip(tw.position(), img.shape, sizes, strict=True)
    return img.at(*(_nearest(at, n, tw.maximum(m, 1)) for at, n, m in axes))


@tw.stencil(mode="nearest")
def _resize_along(
    img: Any,
    sizes: tw.Shape,
    axis: tw.Const,
    method: tw.Const,
    antialias: tw.Const,
    floats: tw.Const,
) -> Any:
    here, n, m = tw.position(), img.shape[axis], tw.maximum(sizes[axis], 1)
    first, taps, weight_of = _footprint(here[axis], n, m, method, antialias)

    def add(total: Any, tap: Any) -> Any:
        weight, pixel = weight_of(tap), img.at(*replaced(here, axis, first + tap))
        if floats:  # a NaN with no weight must not spread
            return tw.where(weight != 0, total + weight * pixel, total)
        return total + weight * pixel

    mean = _sum(taps, add)
    if not floats:
        return mean
    return settled(mean, img.at(*replaced(here, axis, _nearest(here[axis], n, m))), ROUNDINGS)


def as_interpolated(img: Any, mean: Any, nearest: Callable[[], Any]) -> Any:
    """Stores an interpolation in the type of `img`. `nearest` gives the nearest pixels."""
    if img.dtype.kind == "f":
        return tw.stored_as(mean, img.dtype)
    if img.dtype.itemsize == 8:
        return as_integer_average(mean, nearest(), ROUNDINGS)
    rounded = None if img.dtype == np.bool_ else tw.cast(mean, img.dtype)
    return tw.stored_as(settled(mean, tw.rint(mean), ROUNDINGS), img.dtype, rounded)


@tw.fuse
def resize(
    img: Any, shape: tw.Shape, method: tw.Const = "linear", antialias: tw.Const = True
) -> Any:
    """Resamples to the spatial size `shape`, in the input's type, as Pillow does with floats.

    >>> resize([0.0, 1.0, 2.0, 3.0], (2,), antialias=False)
    array([0.5, 2.5])
    """
    check_method(method, METHODS)
    sizes = checked_shape(img, shape)

    def nearest() -> Any:
        return tw.stored_as(_pick(img, sizes, shape=sizes), img.dtype)

    if method == "nearest":
        return nearest()
    mean, floats = img, img.dtype.kind == "f"
    for axis, size in enumerate(sizes):
        step = replaced(mean.shape, axis, size)
        mean = _resize_along(mean, sizes, axis, method, antialias, floats, shape=step)
    return as_interpolated(img, mean, nearest)
