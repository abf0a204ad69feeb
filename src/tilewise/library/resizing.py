"""Resizing, an axis at a time.

From `n` pixels to `m`, distances are counted in steps of which a source pixel has `2 * m` and a
result pixel `2 * n`. Every centre is then at an integer, so the weights are as good at the far end
of a long axis as at its start.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.omitting import is_omitting, quotient
from tilewise.library.precision import as_integer_average, needs_fixed_point, settled
from tilewise.library.resampling import (
    LOBES,
    ROUNDINGS,
    as_narrow_integer,
    as_wide_integer,
    check_method,
    checked_shape,
    filter_weight,
    replaced,
)

_METHODS = ("nearest", *LOBES, "area", "overlap")
_PLAIN_TAPS = 64
"""A sum of more taps makes up for its rounding, which would otherwise add up to whole levels."""
_LONGEST_PLAIN_AXIS = 1 << 25
"""Up to here, a position times a size is exact, even in the floats that bound a chunk's reads."""
_HALF_AXIS = 1 << 20
"""The square root of the longest axis."""
_LEAST_WEIGHT = 0.5
"""Where NaN takes more of a filter's weight, scaling the rest up would magnify its overshoot."""


def _sum(taps: Any, add: Callable[[Any, Any], Any]) -> Any:
    """The total that `add(total, tap)` builds."""
    total, excess = 0.0, 0.0
    for tap in range(tw.minimum(taps, _PLAIN_TAPS)):
        total = add(total, tap)
    for tap in range(tw.maximum(taps - _PLAIN_TAPS, 0)):  # Kahan's summation
        term = add(-excess, _PLAIN_TAPS + tap)
        before, total = total, total + term
        excess = tw.where(tw.isfinite(total), (total - before) - term, 0.0)
    return total


def _source(at: Any, n: Any, m: Any, shift: Any = 0) -> tuple[Any, Any]:
    """The source pixel that lies `shift` steps from the centre of pixel `at`, and how far in."""
    if tw.decide(n <= _LONGEST_PLAIN_AXIS) and tw.decide(m <= _LONGEST_PLAIN_AXIS):
        at, n = (tw.minimum(each, _LONGEST_PLAIN_AXIS) for each in (at, n))  # narrows their ranges
        steps = (2 * at + 1) * n + shift
        return steps // (2 * m), steps % (2 * m)
    high = (2 * at + 1) * (n // _HALF_AXIS)  # long division, by two digits of `n`
    low = tw.clip(high % (2 * m), 0, 2 * m) * _HALF_AXIS + (2 * at + 1) * (n % _HALF_AXIS) + shift
    return tw.clip(high // (2 * m), 0, _HALF_AXIS) * _HALF_AXIS + low // (2 * m), low % (2 * m)


def _nearest(at: Any, n: Any, m: Any) -> Any:
    """The source pixel under the centre of pixel `at`: the later one, if it is between two."""
    return _source(at, n, m)[0]


def _support(n: Any, m: Any, method: str, antialias: bool) -> tuple[Any, Any, Any]:
    """The filter's unit of length, how far it reaches, and the most source pixels that it spans."""
    unit = 2 * (tw.maximum(n, m) if antialias else m)
    reach = {"area": tw.maximum(n, m), "overlap": n + m}.get(method, LOBES.get(method, 0) * unit)
    return unit, reach, (reach + m - 1) // m


def _roundings(taps: Any) -> Any:
    """The error of one pass over equal values. Equal weights make errors that do not cancel."""
    return 4 + tw.minimum(taps, _PLAIN_TAPS) * 0.75


def _footprint(
    img: Any, sizes: Any, axis: int, method: str, antialias: bool, unsigned: bool = False
) -> tuple[Any, Callable[[Any], tuple[Any, Any]], tuple[Any, ...]]:
    """This pixel's count of taps, each tap's weight and position, and the nearest position."""
    here, n, m = tw.position(), img.shape[axis], tw.maximum(sizes[axis], 1)
    unit, reach, taps = _support(n, m, method, antialias)
    first, within = _source(here[axis], n, m, m - reach)
    # Each tap's arithmetic is narrow, as it starts from numbers whose ranges are known.
    nearest_edge = 2 * m - reach - tw.clip(within, 0, 2 * m)
    first = tw.clip(first, -taps, n)

    def unscaled(tap: Any) -> Any:
        source = first + tap
        distance = nearest_edge + 2 * m * tap
        if method == "area":
            weight = tw.where(distance <= reach, 1.0, 0.0)
        elif method == "overlap":
            weight = tw.clip(reach - abs(distance), 0, 2 * tw.minimum(n, m)) * 1.0
        else:
            weight = filter_weight(method, distance, unit)
            weight = abs(weight) if unsigned else weight
        return tw.where((source >= 0) & (source < n), weight, 0.0)

    def weighted(tap: Any) -> tuple[Any, Any]:
        return unscaled(tap) / total, replaced(here, axis, first + tap)

    total = _sum(taps, lambda total, tap: total + unscaled(tap))
    return taps, weighted, replaced(here, axis, _nearest(here[axis], n, m))


@tw.stencil(mode="nearest")
def _pick(img: Any, sizes: tw.Shape) -> Any:
    axes = zip(tw.position(), img.shape, sizes, strict=True)
    return img.at(*(_nearest(at, n, tw.maximum(m, 1)) for at, n, m in axes))


@tw.stencil(mode="nearest")
def _resize_along(img: Any, sizes: tw.Shape, axis: tw.Const, how: tw.Const, like: tw.Const) -> Any:
    """`like` is the type of the image before the first pass."""
    taps, weighted, nearest = _footprint(img, sizes, axis, *how)

    def add(total: Any, tap: Any) -> Any:
        weight, position = weighted(tap)
        added = total + weight * img.at(*position)
        # A NaN or infinity with no weight must not spread.
        return tw.where(weight != 0, added, total) if like.kind == "f" else added

    mean = _sum(taps, add)
    if like.kind != "f" and like.itemsize < 8:
        return mean
    return settled(mean, img.at(*nearest), _roundings(taps))


@tw.stencil(mode="nearest")
def _resize_wide_along(
    whole: Any, rest: Any, sizes: tw.Shape, axis: tw.Const, how: tw.Const
) -> Any:
    """Resizes `whole + rest`. Only the differences from the nearest integer pixel are rounded."""
    taps, weighted, nearest = _footprint(whole, sizes, axis, *how)
    base = whole.at(*nearest)

    def add(total: Any, tap: Any) -> Any:
        weight, position = weighted(tap)
        difference = whole.at(*position) - base
        return total + weight * (difference if rest is None else difference + rest.at(*position))

    return base, _sum(taps, add)


def _resized(img: Any, sizes: Any, steps: Mapping[int, Any], how: tuple[Any, ...]) -> Any:
    mean = img
    for axis, step in steps.items():
        mean = _resize_along(mean, sizes, axis, how, img.dtype, shape=step)
    return mean


def _mean_of_others(img: Any, sizes: Any, steps: Mapping[int, Any], how: tuple[str, bool]) -> Any:
    parts = tw.where(tw.isnan(img), 0, img), (~tw.isnan(img)).astype(tw.float_type())
    total, weight = (_resized(each, sizes, steps, how) for each in parts)
    if LOBES.get(how[0], 1) > 1:  # negative lobes can cancel what is left of the weight
        unsigned = (_resized(each, sizes, steps, (*how, True)) for each in parts)
        total, weight = (
            tw.where(weight >= _LEAST_WEIGHT, *pair)
            for pair in zip((total, weight), unsigned, strict=True)
        )
    return settled(quotient(total, weight), _pick(img, sizes, shape=sizes), ROUNDINGS)


@tw.fuse
def resize(
    img: Any,
    shape: tw.Shape,
    method: tw.Const = "linear",
    antialias: tw.Const = True,
    *,
    nan: tw.Const = "propagate",
) -> Any:
    """Resamples to the spatial size `shape`, in the input's type, as Pillow does with floats.

    Pixels have their centres at half steps, and weights are cut at the edge and normalised, so
    `mode` has no effect. `method` is "nearest", "linear", "cubic", "lanczos", or one of two plain
    means: "area" of the pixels whose centres lie in the new one (Pillow's box), and "overlap" of
    all that it covers, each by its share (OpenCV's area). `antialias` widens the linear, cubic and
    Lanczos filters to the new pixel's size, where that is the larger. A size of None keeps an axis.

    With `nan="omit"` the weights of the other values are normalised, and a pixel with none is NaN.
    Where they add up to less than half, cubic and Lanczos weights lose their signs first.

    >>> resize([0.0, 1.0, 2.0, 3.0], (2,), antialias=False)
    array([0.5, 2.5])
    >>> resize(np.array([[0, 100]], np.uint8), (2, 4))
    array([[  0,  25,  75, 100],
           [  0,  25,  75, 100]], dtype=uint8)
    """
    sizes = checked_shape(img, shape)
    check_method(method, _METHODS)
    if not isinstance(antialias, bool | np.bool_):
        raise tw.ArgumentTypeError(f"antialias must be True or False, not {antialias!r}")
    omits_nan = is_omitting(nan) and img.dtype.kind == "f"
    asked = shape if isinstance(shape, tuple | list) else [shape]
    axes = [axis for axis, size in enumerate(asked) if size is not None]
    if method == "nearest" or not axes:
        return tw.stored_as(_pick(img, sizes, shape=sizes), img.dtype)
    steps = {axis: (*sizes[: axis + 1], *img.shape[axis + 1 :]) for axis in axes}
    how = method, bool(antialias)
    if omits_nan:
        return tw.stored_as(_mean_of_others(img, sizes, steps, how), img.dtype)
    if needs_fixed_point(img):
        whole, rest = img, None
        for axis, step in steps.items():
            whole, rest = _resize_wide_along(whole, rest, sizes, axis, how, shape=step)
        return as_wide_integer(whole, rest, img.dtype)
    mean = _resized(img, sizes, steps, how)
    if img.dtype.kind == "f":
        return tw.stored_as(mean, img.dtype)
    if img.dtype.itemsize == 8:
        return as_integer_average(mean, resize(img, sizes, "nearest"), ROUNDINGS)
    taps = (_support(img.shape[axis], tw.maximum(sizes[axis], 1), *how)[2] for axis in axes)
    return as_narrow_integer(mean, img.dtype, sum(map(_roundings, taps)))
