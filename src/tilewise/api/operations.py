"""The operations: what no stencil can compute. Each runs alone, or inside a fused function."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewise.api.decorators import fuse, method
from tilewise.call.wrappers import AxisFunction, MethodBody, iterated
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.ir.graph import Border
from tilewise.language.core import movement
from tilewise.language.definition import Const, Shape
from tilewise.language.intrinsics import maximum, minimum
from tilewise.ops.correlation import trace as correlations
from tilewise.ops.matmul import trace as products
from tilewise.ops.reduce import trace as reductions
from tilewise.ops.scan import trace as scans
from tilewise.ops.sweep import trace as sweeps
from tilewise.ops.tile_map import trace as tile_maps

_along_axes = functools.partial(AxisFunction, is_stencil=False, defaults={"layout": "...HW"})


@fuse
def tile_reduce(img: Any, tile: Const, op: Const, *, identity: Const = None) -> Any:
    """Combines each tile's pixels into one. Tiles at the edge count only the pixels they have.

    `tile` is a size, or one for each spatial axis. `op` is "sum", "mean", "min", "max", "or",
    "and", "xor", or an associative function of two pixels, whose `identity` changes nothing. In a
    fused function, the kernel that computes `img` also reduces it.

    >>> import numpy as np, tilewise as tw
    >>> tw.tile_reduce(np.arange(12, dtype=np.uint8).reshape(3, 4), 2, "max")
    array([[ 5,  7],
           [ 9, 11]], dtype=uint8)
    """
    return reductions.tile_reduce(img, tile, op, identity)


@_along_axes
def reduce(
    x: Any, op: Const, axis: Const = None, *, keepdims: Const = False, identity: Const = None
) -> Any:
    """Combines the values along an axis, a tuple of axes, or all of them. See `tile_reduce`.

    An axis is an integer, as in NumPy, or a layout letter.

    >>> import numpy as np, tilewise as tw
    >>> tw.reduce(np.array([[1, 2, 3], [4, 5, 6]], np.int16), "mean", axis=1)
    array([2., 5.], dtype=float32)
    >>> tw.reduce(np.array([3, 0, 7, 0]), lambda a, b: tw.where(b != 0, b, a), identity=0)
    array(7)
    """
    return reductions.reduce(x, op, axis, keepdims, identity)


@_along_axes
def scan(
    x: Any,
    op: Const = "sum",
    axis: Const = None,
    exclusive: Const = False,
    *,
    identity: Const = None,
) -> Any:
    """The running totals along an axis, as `np.cumsum` gives them. It may be a layout letter.

    `op` is `"sum"`, `"min"`, `"max"`, `"or"`, `"and"`, `"xor"`, or an associative function of an
    earlier and a later value, with its `identity`. If that is a sequence, the function combines
    whole pixels. With `exclusive`, each total leaves out its own element. Integer sums are 64-bit
    unless `dtype=` says otherwise.

    >>> import numpy as np, tilewise as tw
    >>> tw.scan(np.array([3, 1, 4, 1], np.int8), exclusive=True)
    array([0, 3, 4, 8])
    >>> tw.scan(np.array([5, 0, 0, 2, 0]), lambda a, b: tw.where(b, b, a), identity=0)
    array([5, 5, 5, 2, 2])
    """
    return scans.scan(x, op, axis, exclusive, identity)


@fuse
def integral(img: Any) -> Any:
    """For each pixel, the sum of the box from the first pixel to it, in each channel.

    The result is 64-bit unless `dtype=` says otherwise. An integer type is refused if an image of
    this size and type could overflow it.

    >>> import numpy as np, tilewise as tw
    >>> tw.integral(np.ones((2, 3), np.uint8), dtype=np.int32)
    array([[1, 2, 3],
           [2, 4, 6]], dtype=int32)
    """
    return scans.integral(img)


@method
def iterate(
    step: Callable[..., Any], n: Any, state: Any, *fixed: Any, **options: Any
) -> MethodBody[Any]:
    """`state = step(state, *fixed)`, `n` times over, several steps to a launch.

    `step` is a stencil or a function of whole images. The state keeps its type, and is rounded
    to it after every step. A tuple of images is passed as so many arguments, and comes back as one.

    With `until=`, the result is the state after the first step at which a test holds, and `n` is a
    cap, or None. The test is "unchanged", or a function of the old and new state that gives a bool.
    A function of the state alone is also tried before the first step.

    >>> import numpy as np, tilewise as tw
    >>> @tw.stencil(mode="wrap")
    ... def spread(heat, source):
    ...     return (heat[-1] + heat[1]) / 2 + source[0]
    >>> tw.iterate(spread, 3, np.zeros(5), np.array([0, 0, 4.0, 0, 0]))
    array([1., 2., 6., 2., 1.])
    >>> tw.iterate(lambda x: x // 2, None, np.array([40, 7]), until=lambda old, new: new.max() < 9)
    array([5, 0])
    """
    several = isinstance(state, tuple)
    images = state if several else (state,)
    if not callable(step) or not isinstance(step, Hashable):
        raise ArgumentTypeError(f"the step is a stencil or a function of images, not {step!r}")
    if not images:
        raise ArgumentError("the state is an image or a tuple of them, and cannot be empty")
    function = iterated(step, len(images), several)
    return (yield functools.partial(function, n, *images, *fixed, **options))


@fuse
def backtrack(step: Any, *costs: Any, axis: Const = None, reverse: Const = False) -> Any:
    """The path that a sweep chose: its column in each row, as an image one pixel wide.

    `step` says from how far to the side each pixel was reached. The path ends at the leftmost
    minimum of the last row of the first of `costs`; any others break ties. Give the sweep's `axis`
    and `reverse`.

    >>> import numpy as np, tilewise as tw
    >>> tw.backtrack(np.array([[0, 0, 0], [0, 0, -1]]), np.array([[0, 0, 0], [8, 8, 3]]))
    array([[1],
           [2]], dtype=int32)
    """
    return sweeps.backtrack(step, costs, axis, reverse)


@fuse(layout="...HW")
def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, for vectors, matrices, and batches of them that broadcast.

    In a fused function, the pointwise work on the product joins its kernel. Products of 8- and
    16-bit integers are exact, and int64.

    >>> import numpy as np, tilewise as tw
    >>> @tw.fuse
    ... def layer(x, weights, bias):
    ...     return tw.maximum(tw.matmul(x, weights) + bias, 0)
    >>> layer(np.eye(2), np.array([[1.0, -2.0], [3.0, 4.0]]), np.array([0.5, 0.5]))
    array([[1.5, 0. ],
           [3.5, 4.5]])
    """
    return products.matmul(a, b)


@fuse
def map_tiles(function: Const, img: Any, tile: Const, halo: Const = 0) -> Any:
    """Calls `function` on each tile of each channel, for work that a tile's pixels do together.

    `function` is given the tile and its halo as an array, and returns a `tw.local` array of the
    tile's shape. It writes arrays in `tw.parallel` loops. `tile` and `halo` are a number, or one
    for each spatial axis; a halo can be a pair (before, after).

    >>> import numpy as np, tilewise as tw
    >>> def mirrored(tile):
    ...     result = tw.local(3, tile.dtype)
    ...     for x in tw.parallel(3):
    ...         result[x] = tile[2 - x]
    ...     return result
    >>> tw.map_tiles(mirrored, np.arange(6, dtype=np.uint8), 3)
    array([2, 1, 0, 5, 4, 3], dtype=uint8)
    """
    return tile_maps.map_tiles(function, img, tile, halo)


def fft_correlation(
    img: Any, weights: Any, anchor: Sequence[int], flip: bool, check: Callable[[Any, Any], Any]
) -> Any:
    """In a fused function, a correlation by FFT; or None if the direct sum is to be taken.

    `weights` is a `tw.Table`, reversed with `flip`, whose index `anchor` lies on the pixel.
    `check` makes the result from two images, an estimate and a threshold, which may be NaN. The
    estimate is as good as `tw.correlate` promises where the magnitudes of the window's terms add
    up to the threshold. If every estimate reaches it, `check` may be skipped.

    >>> import numpy as np, tilewise as tw
    >>> @tw.fuse
    ... def unchecked(img, weights: tw.Table):
    ...     found = tw.fft_correlation(img, weights, (31, 31), False, lambda estimate, _: estimate)
    ...     return tw.correlate(img, weights) if found is None else found
    >>> float(unchecked(np.ones((300, 300), np.float32), np.ones((63, 63)))[0, 0])
    3969.0
    """
    return correlations.fft_correlation(img, weights, anchor, flip, check)


@fuse
def crop(img: Any, shape: Shape) -> Any:
    """The top left of `img`, at most `shape` in size. None leaves an axis as it is.

    >>> import numpy as np, tilewise as tw
    >>> tw.crop(np.arange(6, dtype=np.uint8).reshape(2, 3), (None, 2))
    array([[0, 1],
           [3, 4]], dtype=uint8)
    """
    return movement.reframed("crop", img, shape, minimum, None)


@fuse
def extend(img: Any, shape: Shape) -> Any:
    """`img` with zeros below and to its right, until it is at least `shape` in size.

    >>> import numpy as np, tilewise as tw
    >>> tw.extend(np.ones((1, 2), np.uint8), (None, 4))
    array([[1, 1, 0, 0]], dtype=uint8)
    """
    return movement.reframed("extend", img, shape, maximum, Border("constant"))


@fuse
def transpose(img: Any) -> Any:
    """`img` with its rows as columns. Channels and batches stay as they are.

    >>> import numpy as np, tilewise as tw
    >>> tw.transpose(np.zeros((4, 6, 3))).shape
    (6, 4, 3)
    """
    return movement.transposed(img)
