"""Functions that take an `axis`, and so need no layout unless a letter names it.

`tw.tile_reduce` and `tw.reduce`.

`tw.scan` and `tw.integral`.

`tw.matmul`.

`tw.map_tiles`.

`@tw.sweep` and `tw.backtrack`.

Changing an image's shape inside a fused function.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, overload

from tilewise.call.function import Decorator, Function, fuse
from tilewise.call.keywords import Keywords
from tilewise.call.specialize import Specializer
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.ir.graph import AXES
from tilewise.ir.operations import Reframing
from tilewise.language.axes import has_letters
from tilewise.language.context import NeedsAnyShapes, current
from tilewise.language.definition import Const
from tilewise.language.extents import array_axes
from tilewise.language.images import image_of, value_of
from tilewise.language.operations import record
from tilewise.language.sizes import size_of
from tilewise.language.values import result_type, stating, values_in
from tilewise.ops.matmul import trace as products
from tilewise.ops.reduce import trace as reductions
from tilewise.ops.scan import trace as scans
from tilewise.ops.sweep import trace as sweeps
from tilewise.ops.tile_map import trace as tile_maps
from tilewise.schedule.fusion import storage_type


class _AlongAxes(Function):
    def bind(
        self, args: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Keywords]:
        given, keywords = super().bind(args, options)
        if has_letters(given["axis"]) and options.get("layout") is None:
            keywords = keywords._replace(layout=None)  # the usual one for the array's rank
        return given, keywords


def along_axes(function: Callable[..., Any]) -> Function:
    """`tw.fuse`, for a function of arrays of any rank that has the parameter `axis`."""
    return _AlongAxes(function, is_stencil=False, defaults={"layout": "...HW"})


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


@along_axes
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


@along_axes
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


class SweepFunction(Function):
    def __init__(self, function: Callable[..., Any], defaults: Mapping[str, Any]) -> None:
        own = {name: value for name, value in defaults.items() if name in sweeps.OPTIONS}
        super().__init__(function, False, {n: v for n, v in defaults.items() if n not in own})
        self._stated = dict(defaults)
        self.definition = sweeps.SweepDefinition(function, own)
        self._specializer = Specializer(self.definition)
        self.__signature__ = self.definition.signature

    def __repr__(self) -> str:
        return f"<tilewise sweep {self.definition.name}>"

    def made_from(self) -> tuple[Any, ...]:
        return self.__wrapped__, self._stated


@overload
def sweep(function: Callable[..., Any], /, **defaults: Any) -> Function: ...
@overload
def sweep(**defaults: Any) -> Decorator: ...
def sweep(function: Callable[..., Any] | None = None, /, **defaults: Any) -> Function | Decorator:
    """Compiles a row-by-row recurrence: a stencil whose first parameter is its own row before.

    A call gives the other arguments, and may give `first=0.0` (the row before the first),
    `outside=math.inf` (what lies past a row's ends), `axis=` and `reverse=False`. The next row
    sees the first output; if `first` is a tuple, it sees a tuple of that many.

    >>> import numpy as np, tilewise as tw
    >>> @tw.sweep
    ... def cost(above, energy):
    ...     return energy[0, 0] + tw.minimum(tw.minimum(above[-1], above[0]), above[1])
    >>> cost(np.array([[1, 5, 9], [7, 7, 7]], np.uint8))
    array([[ 1.,  5.,  9.],
           [ 8.,  8., 12.]], dtype=float32)
    """
    decorate = functools.partial(SweepFunction, defaults=defaults)
    return decorate if function is None else decorate(function)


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


def _reframed(how: Literal["crop", "extend", "transpose"], img: Any, shape: Any) -> Any:
    axes = AXES[-current().rank :]
    if not any(each.varies for each in values_in(img)) or not set(axes) <= set(array_axes(img)):
        raise ArgumentTypeError(f"{how} takes an image with all the call's spatial axes")
    if not isinstance(shape, tuple) or len(shape) != len(axes):
        raise ArgumentError(
            f"{how} takes a tuple with a size, or None, for each of the {len(axes)} spatial axes"
        )
    trace = current()
    if trace.applied and not trace.any_shapes:  # the stencils so far may yet be broadcast
        raise NeedsAnyShapes
    trace.any_shapes = True
    sizes = {a: size_of("a size", n) for a, n in zip(axes, shape, strict=True) if n is not None}
    image = image_of("img", img)
    dtype = storage_type(image.dtype, image.values) if image.values else image.dtype
    operation = record(Reframing((image,), how, sizes, trace.longest_axis))
    result = operation.add_result(image.name, dtype, image.channels, image.dropped)
    return stating(value_of(result), result_type(img))


@fuse
def crop(img: Any, shape: Any) -> Any:
    """The top left of `img`, at most `shape` in size. None leaves an axis as it is.

    >>> import numpy as np, tilewise as tw
    >>> tw.crop(np.arange(6, dtype=np.uint8).reshape(2, 3), (None, 2))
    array([[0, 1],
           [3, 4]], dtype=uint8)
    """
    return _reframed("crop", img, shape)


@fuse
def extend(img: Any, shape: Any) -> Any:
    """`img` with zeros below and to its right, until it is at least `shape` in size.

    >>> import numpy as np, tilewise as tw
    >>> tw.extend(np.ones((1, 2), np.uint8), (None, 4))
    array([[1, 1, 0, 0]], dtype=uint8)
    """
    return _reframed("extend", img, shape)


@fuse
def transpose(img: Any) -> Any:
    """`img` with its rows as columns. Channels and batches stay as they are.

    >>> import numpy as np, tilewise as tw
    >>> tw.transpose(np.zeros((4, 6, 3))).shape
    (6, 4, 3)
    """
    if current().rank < 2:
        raise ArgumentError("transpose needs two spatial axes")
    return _reframed("transpose", img, (None,) * current().rank)
