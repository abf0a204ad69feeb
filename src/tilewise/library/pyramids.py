"""The steps of a Gaussian pyramid: halving and doubling, with the filter 1, 4, 6, 4, 1."""

import math
from collections.abc import Callable
from typing import Any

from tilewise import api as tw
from tilewise.library.common import spatial_axes
from tilewise.library.resizing import checked_shape, replaced

_DOWN_BITS, _UP_BITS = 4, 3
"""The weights of a pass add up to 2 to this power."""


@tw.stencil
def _halve_along(img: Any, axis: tw.Const, scale: tw.Const) -> Any:
    here = tw.position()
    a, b, c, d, e = (img.at(*replaced(here, axis, 2 * here[axis] + tap)) for tap in range(-2, 3))
    # Each sum is of equal halves where the image is flat, and so is exact there.
    return (
        a * scale
        + e * scale
        + c * (2 * scale)
        + c * (4 * scale)
        + (b * (4 * scale) + d * (4 * scale))
    )


@tw.stencil
def _double_along(img: Any, axis: tw.Const, scale: tw.Const, mirrored: tw.Const) -> Any:
    here = tw.position()
    a, b, c, d = (img.at(*replaced(here, axis, (here[axis] + tap) // 2)) for tap in range(-1, 3))
    if mirrored:
        a = tw.where(here[axis] == 0, d, a)
    inner = b * scale + c * scale
    return a * scale + d * scale + inner + 2 * inner


def _filtered(img: Any, sizes: Any, bits: int, one_pass: Callable[..., Any]) -> Any:
    is_exact = math.isfinite(tw.bounds(img)[1]) and img.dtype.itemsize < 8
    total, cval = img, tw.border()[1]
    for axis, size in enumerate(sizes):
        shape = replaced(total.shape, axis, size)
        total = one_pass(total, axis, 1 if is_exact else 0.5**bits, shape=shape, cval=cval)
        cval = cval * (1 << bits) if is_exact else cval
    if not is_exact:
        return tw.stored_as(total, img.dtype)
    unit = 1 << bits * len(sizes)
    return tw.stored_as(total / unit, img.dtype, (total + unit // 2) // unit)


@tw.fuse(mode="mirror")
def pyr_down(img: Any) -> Any:
    """Blurs, and keeps every other pixel: OpenCV's `pyrDown`."""
    spatial_axes(img)
    return _filtered(img, [(n + 1) // 2 for n in img.shape], _DOWN_BITS, _halve_along)


@tw.fuse(mode="mirror")
def pyr_up(img: Any, shape: tw.Shape = None) -> Any:
    """Doubles the size, and blurs: OpenCV's `pyrUp`."""
    spatial_axes(img)
    sizes = [2 * n for n in img.shape] if shape is None else checked_shape(img, shape)
    mode = tw.border()[0]

    def one_pass(*args: Any, **keywords: Any) -> Any:
        mirrored = mode == "mirror"
        return _double_along(*args, mirrored, mode="nearest" if mirrored else mode, **keywords)

    return _filtered(img, sizes, _UP_BITS, one_pass)
