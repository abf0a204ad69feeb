"""Derivatives, and the corner measure built on them."""

from typing import Any

from tilewise import api as tw
from tilewise.library.common import (
    along,
    as_weighted_sum_of,
    check_window,
    spatial_axes,
    whole_per_axis,
)
from tilewise.library.linear import filter_axes
from tilewise.library.precision import linear_in
from tilewise.library.windows import spans_of


def _sobel_at(img: Any, axis: int, offset: tuple[int, ...] = ()) -> Any:
    """A Sobel derivative, taken one axis at a time so that neighbours share the partial results."""
    if len(offset) == img.ndim:
        return img[offset] * 1.0
    before, after = _sobel_at(img, axis, (*offset, -1)), _sobel_at(img, axis, (*offset, 1))
    if len(offset) == axis:
        return after - before
    return before + after + 2 * _sobel_at(img, axis, (*offset, 0))


@tw.stencil
def _slopes(img: Any) -> Any:
    return tuple(_sobel_at(img, axis) for axis in range(img.ndim))


def _gradient(img: Any) -> Any:
    mode, cval = tw.border()
    if "constant" not in mode or cval == 0:
        return _slopes(img)
    # SciPy pads the derivative with `cval` again before smoothing it; only here does that show.
    axes = range(len(spatial_axes(img)))
    return tuple(
        filter_axes(
            filter_axes(img, [[-1, 0, 1] if each == axis else None for each in axes]),
            [None if each == axis else [1, 2, 1] for each in axes],
        )
        for axis in axes
    )


@tw.fuse
def sobel(img: Any, axis: tw.Const = None) -> Any:
    """The Sobel derivative along the array's axis `axis`; with none, the gradient's magnitude.

    >>> sobel([[9, 9, 1, 1]], axis=1)
    array([[  0., -32., -32.,   0.]])
    """
    axes = spatial_axes(img)
    gradient = linear_in(img, _gradient)
    if axis is None:
        return as_weighted_sum_of(img, tw.sqrt(sum(slope * slope for slope, _ in gradient)))
    if axis not in [*axes, *(each - img.ndim for each in axes)]:
        raise tw.ArgumentError(
            f"axis must be one of the spatial axes {axes} of layout {img.layout}, not {axis!r}"
        )
    return as_weighted_sum_of(img, *gradient[axes.index(axis % img.ndim)])


@tw.stencil
def _laplace(img: Any) -> Any:
    centre = img[along(img, 0, 0)] * 1.0
    total = 0.0
    for axis in range(img.ndim):
        total += (img[along(img, axis, -1)] - centre) + (img[along(img, axis, 1)] - centre)
    return total


@tw.fuse
def laplace(img: Any) -> Any:
    """The sum of the second differences along the spatial axes.

    >>> laplace([0, 0, 1, 0, 0])
    array([ 0.,  1., -2.,  1.,  0.])
    """
    spatial_axes(img)
    (sums,) = linear_in(img, lambda part: _laplace(part))
    return as_weighted_sum_of(img, *sums)


@tw.stencil
def _window_sum(img: Any, spans: tw.Const) -> Any:
    rows, columns = spans
    return sum(sum(img[dy, dx] for dx in columns) for dy in rows)


@tw.fuse
def harris(img: Any, k: Any = 0.04, size: tw.Const = 3, origin: tw.Const = 0) -> Any:
    """The Harris corner measure: `det - k * trace**2` of the Sobel products summed over a window.

    The window is anchored at `size // 2 + origin`, as `correlate`'s is.

    >>> square = [[0] * 8] * 3 + [[0] * 3 + [1] * 5] * 5
    >>> divmod(int(harris(square).argmax()), 8)
    (3, 3)
    """
    if len(spatial_axes(img)) != 2:
        raise tw.ArgumentError(
            f"harris takes images with two spatial axes, not layout {img.layout}"
        )
    window = whole_per_axis("size", size, img, least=1)
    check_window(window)
    spans = spans_of(img, window, origin)
    (gy, _), (gx, _) = linear_in(img, _gradient)
    xx, xy, yy = (_window_sum(product, spans) for product in (gx * gx, gx * gy, gy * gy))
    return xx * yy - xy * xy - tw.finite("k", k) * (xx + yy) ** 2
