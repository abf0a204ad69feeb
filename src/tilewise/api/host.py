"""The public functions that run outside compiled code: making arrays, and reporting progress."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewise.call import transfers
from tilewise.call.layouts import Arrangement, check_layout, implied_layout, spelled_out
from tilewise.call.progress import ProgressCallback, reporting
from tilewise.call.transfers import view_of
from tilewise.dtypes import as_dtype
from tilewise.errors import ArgumentError, ArgumentTypeError, LimitError
from tilewise.runtime.array import Array
from tilewise.runtime.devices import find_device
from tilewise.runtime.interop.importing import import_array

MOST_VALUES = 4096


def asarray(source: Any, device: Any = None) -> Array:
    """`source` as a `tw.Array`, which stays on `device` between calls.

    It shares the memory of `source` if that is on the device already.
    """
    return transfers.asarray(source, device)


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
    view = view_of(import_array(like).array)
    values = tuple(shape) if np.iterable(shape) else (shape,)
    if not all(isinstance(each, numbers.Integral) and int(each) > 0 for each in values):
        raise ArgumentError(f"the shape of a pixel's state is positive integers, not {shape!r}")
    if math.prod(values) > MOST_VALUES:
        raise LimitError(f"a pixel's state has at most {MOST_VALUES:,} values; {shape!r} is more")
    if not view.shape:
        raise ArgumentError(f"state is made like an image, not like the number {like!r}")
    if layout is None:
        layout, doubt = implied_layout([view.shape])
        if doubt:
            raise doubt
    check_layout(layout)
    values = tuple(map(int, values))
    pixels = Arrangement.of({"like": view}, spelled_out(layout, [view.shape])).shape_of_result(None)
    if device in (None, "auto"):
        device = "metal" if view.device.language == "mlx" else view.device  # MLX's are immutable
    return transfers.zeroed_state(find_device(device), values, pixels, as_dtype(dtype))


@contextlib.contextmanager
def progress(
    report: ProgressCallback | None = None, part: tuple[float, float] = (0.0, 1.0)
) -> Iterator[None]:
    """Inside it, a call that loops tells `report` how much it has done, up to 1.

    Before each report the call waits for its device. An exception from `report` ends the call.
    Without `report`, that of the enclosing block is told; `part` is this block's share of the work.

    >>> import numpy as np, tilewise as tw
    >>> with tw.progress(print):
    ...     _ = tw.iterate(lambda x: tw.transpose(x), 2, np.eye(2))
    0.5
    1.0
    """
    if report is not None and not callable(report):
        raise ArgumentTypeError(f"progress takes a function of one number, not {report!r}")
    is_pair = isinstance(part, tuple | list) and len(part) == 2
    if not (is_pair and all(isinstance(n, numbers.Real) and 0 <= float(n) <= 1 for n in part)):
        raise ArgumentError(f"part= takes two numbers from 0 to 1, not {part!r}")
    with reporting(report, part):
        yield
