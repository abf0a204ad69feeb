"""Resampling at positions that a matrix or an array gives."""

from typing import Any

from tilewise import api as tw
from tilewise.library.common import check_tables, spatial_axes
from tilewise.library.resizing import LOBES, check_method, checked_shape

METHODS = ("nearest", *LOBES)


@tw.stencil
def _warp(img: Any, matrix: tw.Table, method: tw.Const) -> Any:
    rows = matrix[tw.position("N")] if matrix.ndim == 3 else matrix
    here, rank = tw.position(), img.ndim

    def mapped(row: int) -> Any:
        return sum((rows[row, axis] * here[axis] for axis in range(rank)), rows[row, rank] * 1.0)

    position = [mapped(row) for row in range(rank)]
    if len(rows) > rank:
        position = [each / mapped(rank) for each in position]
    return img.sample(*position, method=method)


@tw.fuse
def warp(img: Any, matrix: tw.Table, shape: tw.Shape = None, method: tw.Const = "linear") -> Any:
    """Resamples at `matrix` times each position of the result."""
    spatial_axes(img)
    check_method(method, METHODS)
    check_tables(matrix=matrix)
    sizes = img.shape if shape is None else checked_shape(img, shape)
    return tw.stored_as(_warp(img, matrix, method, shape=sizes), img.dtype)
