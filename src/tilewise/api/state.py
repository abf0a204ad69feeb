"""`tw.state`: room for the values that a stencil keeps for each pixel."""

import math
import numbers
from typing import Any

import numpy as np

from tilewise.call.layouts import Arrangement, check_layout, implied_layout, spelled_out
from tilewise.call.transfers import view_of
from tilewise.dtypes import as_dtype
from tilewise.errors import ArgumentError, LimitError
from tilewise.runtime.array import Array, c_strides
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.devices import find_device
from tilewise.runtime.lending import borrow
from tilewise.targets.limits import CACHE_LINE

MOST_VALUES = 4096
_ALIASING, _CACHE_WAYS = 512, 4
"""Planes a multiple of this many bytes apart, as video's are, compete for a few sets of a cache."""


def state(
    like: Any, shape: Any = (), dtype: Any = np.float32, *, layout: Any = None, device: Any = None
) -> Array:
    """Zeroed state for a `tw.State` parameter: `shape` values for each pixel of images like `like`.

    It is a `tw.Array` on the device of `like`, whose axes are `shape` and then those of the image
    without its channels.

    >>> import numpy as np, tilewise as tw
    >>> @tw.stencil
    ... def brightest(frame, peak: tw.State):
    ...     peak[0] = tw.maximum(peak[0], frame[0, 0])
    ...     return peak[0]
    >>> frames = np.array([[[1, 5]], [[4, 2]]], np.uint8)
    >>> peak = tw.state(frames[0], 1, np.uint8)
    >>> [brightest(frame, peak).tolist() for frame in frames]
    [[[1, 5]], [[4, 5]]]
    """
    view, own = view_of(borrow(like).array), tuple(shape) if np.iterable(shape) else (shape,)
    if not all(isinstance(each, numbers.Integral) and int(each) > 0 for each in own):
        raise ArgumentError(f"the shape of a pixel's state is positive integers, not {shape!r}")
    if math.prod(own) > MOST_VALUES:
        raise LimitError(f"a pixel's state has at most {MOST_VALUES:,} values; {shape!r} is more")
    if not view.shape:
        raise ArgumentError(f"state is made like an image, not like the number {like!r}")
    if layout is None:
        layout, doubt = implied_layout([view.shape])
        if doubt:
            raise doubt
    check_layout(layout)
    pixels = Arrangement.of({"like": view}, spelled_out(layout, [view.shape])).shape_of_result(None)
    if device in (None, "auto"):
        device = "metal" if view.device.language == "mlx" else view.device  # MLX's are immutable
    target, element = find_device(device), as_dtype(dtype)
    own, pitch = tuple(map(int, own)), math.prod(pixels)
    if target is CPU and pitch * element.size % _ALIASING == 0 and math.prod(own) > _CACHE_WAYS:
        pitch += 3 * CACHE_LINE // element.size
    strides = *(each * pitch for each in c_strides(own)), *c_strides(pixels)
    memory = target.zeros(math.prod(own) * pitch * element.size)
    return Array(target, memory, (*own, *pixels), element, strides)
