"""Resampling at the positions that a matrix or an array gives."""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import numpy as np

from tilewise import api as tw
from tilewise.library.common import check_tables, spatial_axes
from tilewise.library.precision import as_integer_average, exact_average, needs_fixed_point, settled
from tilewise.library.resampling import (
    LOBES,
    ROUNDINGS,
    as_narrow_integer,
    as_wide_integer,
    check_method,
    checked_shape,
    filter_weight,
)

_METHODS = ("nearest", *LOBES)
_BATCH: Any = "N"
_FAR = 2.0**30
"""Stands for the infinite position of a point on the horizon."""


def _own(table: Any, rank: int) -> Any:
    """This sample's part of a table, which has `rank` axes and maybe a batch before them."""
    return table[tw.position("N")] if table.ndim > rank else table


def _by_affine(matrix: Any, rows: int = 0) -> list[Any]:
    here, matrix = tw.position(), _own(matrix, 2)
    return [
        sum((matrix[row, axis] * at for axis, at in enumerate(here)), matrix[row, len(here)] * 1.0)
        for row in range(rows or len(here))
    ]


def _by_projective(matrix: Any) -> list[Any]:
    *position, depth = _by_affine(matrix, len(tw.position()) + 1)
    return [tw.clip(each / depth, -_FAR, _FAR) for each in position]


def _by_coordinates(coordinates: Any) -> list[Any]:
    here = tw.position()
    return [_own(coordinates, len(here) + 1)[*here, axis] for axis in range(len(here))]


@tw.stencil
def _sample(img: Any, table: tw.Table, locate: tw.Const, method: tw.Const) -> Any:
    position = locate(table)
    value = img.sample(*position, method=method)
    if method == "nearest" or (img.dtype.kind != "f" and img.dtype.itemsize < 8):
        return value
    return settled(value, img.sample(*position, method="nearest"), ROUNDINGS)


def _taps(coordinate: Any, method: str) -> list[tuple[Any, Any]]:
    """The pixels round `coordinate` on one axis, each with its weight."""
    cell, offsets = tw.floor(coordinate * 1.0), range(1 - LOBES[method], 1 + LOBES[method])
    weights = [filter_weight(method, coordinate - cell - offset) for offset in offsets]
    return [(int(cell) + at, w / sum(weights)) for at, w in zip(offsets, weights, strict=True)]


@tw.stencil
def _sample_wide(img: Any, table: tw.Table, locate: tw.Const, method: tw.Const) -> Any:
    """The nearest pixel, and what interpolation adds to it: only differences are rounded."""
    position = locate(table)
    base = img.sample(*position, method="nearest")
    if method == "nearest":
        return base, base * 0.0
    axes = [_taps(each, method) for each in position]

    def total(corner: tuple[Any, ...]) -> Any:
        if len(corner) == len(axes):
            return img.at(*corner) - base
        return sum(weight * total((*corner, at)) for at, weight in axes[len(corner)])

    return base, total(())


def _resampled(
    img: Any, table: Any, locate: Callable[[Any], Any], method: str, sizes: Sequence[Any]
) -> Any:
    check_method(method, _METHODS)

    def sampled(part: Any, method: str = method) -> Any:
        return _sample(part, table, locate, method, shape=sizes)

    def sampled_wide(part: Any) -> Any:
        return _sample_wide(part, table, locate, method, shape=sizes)

    if needs_fixed_point(img):
        return as_wide_integer(*exact_average(img, sampled_wide, sampled), img.dtype)
    if method == "nearest" or img.dtype.kind == "f":
        return tw.stored_as(sampled(img), img.dtype)
    if img.dtype.itemsize == 8:
        return as_integer_average(sampled(img), sampled(img, "nearest"), ROUNDINGS)
    return as_narrow_integer(sampled(img), img.dtype)


def _shape_of(table: Any) -> tuple[int, ...]:
    """A table's shape for a message. Reading it so compiles it in."""
    return tuple(map(index, getattr(table, "shape", ())))


def _check_batch(name: str, table: Any, rank: int, img: Any) -> None:
    """Checks that a table of more than `rank` axes has a part for each sample, or one for all."""
    if table.ndim == rank:
        return
    count = table.shape[0]
    samples = np.size(img, _BATCH)
    if not (tw.decide(count == samples) or tw.decide(count == 1)):
        raise tw.ArgumentError(
            f"{name} is for a batch of {index(count)}, but the image has {index(samples)} "
            f"sample(s) in layout {img.layout}; give one for each, or name the batch with layout="
        )


@tw.fuse
def warp(img: Any, matrix: tw.Table, shape: tw.Shape = None, method: tw.Const = "linear") -> Any:
    """Reads each pixel from where `matrix` takes its position (y, x, 1), in the input's type.

    With n spatial axes, `matrix` is (n, n + 1) for an affine map and (n + 1, n + 1) for a
    projective one; a first axis more gives one for each sample. `shape` is the result's spatial
    size, by default the input's. `method` is "nearest", "linear", "cubic" or "lanczos".

    >>> warp(np.array([[0, 10, 20]], np.uint8), [[1, 0, 0], [0, 0.5, 0]], (1, 5))
    array([[ 0,  5, 10, 15, 20]], dtype=uint8)
    """
    rank = len(spatial_axes(img))
    check_tables(matrix=matrix)
    fits = getattr(matrix, "ndim", 0) in (2, 3) and tw.decide(matrix.shape[-1] == rank + 1)
    is_affine = fits and tw.decide(matrix.shape[-2] == rank)
    if not (is_affine or (fits and tw.decide(matrix.shape[-2] == rank + 1))):
        raise tw.ArgumentError(
            f"an image of layout {img.layout} takes a matrix of shape {(rank, rank + 1)} or "
            f"{(rank + 1, rank + 1)}, or one for each sample, not of shape {_shape_of(matrix)}"
        )
    _check_batch("matrix", matrix, 2, img)
    sizes = img.shape if shape is None else checked_shape(img, shape)
    locate = _by_affine if is_affine else _by_projective
    return _resampled(img, tw.finite("matrix", matrix), locate, method, sizes)


@tw.fuse
def remap(img: Any, coordinates: tw.Table, method: tw.Const = "linear") -> Any:
    """Reads each pixel from the position that `coordinates` gives it, in the input's type.

    `coordinates` has the result's spatial size and a last axis of (y, x); a first axis more gives
    each sample its own. `method` is "nearest", "linear", "cubic" or "lanczos".

    >>> remap(np.array([[0, 10], [20, 30]], np.uint8), [[[0, 0.5], [1, 0], [0.5, 0.5]]])
    array([[ 5, 20, 15]], dtype=uint8)
    """
    rank = len(spatial_axes(img))
    check_tables(coordinates=coordinates)
    has_axes = getattr(coordinates, "ndim", 0) in (rank + 1, rank + 2)
    if not (has_axes and tw.decide(coordinates.shape[-1] == rank)):
        raise tw.ArgumentError(
            f"an image of layout {img.layout} takes coordinates with the result's {rank} spatial "
            f"axes and a last axis of {rank}, after a batch if any, not of shape "
            f"{_shape_of(coordinates)}"
        )
    _check_batch("coordinates", coordinates, rank + 1, img)
    sizes = coordinates.shape[-rank - 1 : -1]
    return _resampled(img, coordinates, _by_coordinates, method, sizes)
