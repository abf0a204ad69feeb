"""`tw.scatter`, whose tuples of arrays become the separate arguments of a fused function."""

import functools
from typing import Any

from tilewise.api.decorators import method
from tilewise.call.function import Function
from tilewise.call.wrappers import MethodBody
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.language.core.axes import has_letters
from tilewise.language.core.values import is_symbolic
from tilewise.language.definition import Const, Shape
from tilewise.ops.scatter import trace
from tilewise.runtime.interop.frameworks import is_array


def _scatter(
    values: Any,
    index: Any,
    repeats: Any,
    *more: Any,
    shape: Shape,
    more_values: Const,
    op: Const,
    axis: Const,
    tile: Const,
) -> Any:
    values, index = (values, *more[:more_values]), (index, *more[more_values:])
    return trace.scatter(values, index, shape, op, axis, tile, repeats)


_scatter.__name__ = "scatter"
_FUNCTION = Function(_scatter, is_stencil=False, defaults={})


@method
def scatter(
    values: Any,
    index: Any,
    shape: Any,
    op: Any = "sum",
    *,
    axis: Any = None,
    tile: Any = None,
    repeats: Any = None,
    **options: Any,
) -> MethodBody[Any]:
    """Combines each of `values` into the bin that `index` names, as `np.add.at` and its kin do.

    `index` is an integer image, or a tuple with one for each axis of `shape`. An index out of range
    is dropped. `values` is an image or a number, or a tuple of them for as many results.

    `op`, or each of a tuple of them, is "sum", "mean", "min", "max", "or", "and" or "xor". Or it is
    "union": a value is then the number of another bin, in C order, and joins the two; and each bin
    gets the least number that it is joined to.

    As in `tw.reduce`, `axis` names the axes that are combined. With `tile`, as in `tw.tile_reduce`,
    each tile of each sample and channel has bins of its own. The axes that remain come first in the
    result, and then those of `shape`.

    With `repeats`, an integer image, each pixel contributes that many times. `values` and `index`
    may then be functions that take the repetition's number, from 0, and do arithmetic on it.

    >>> import numpy as np, tilewise as tw
    >>> tw.scatter(np.array([1.5, 2, 4, 8]), np.array([2, 0, 2, 7]), 3)
    array([2. , 0. , 5.5])
    >>> tw.scatter(np.array([3, 4]), np.array([1, 3]), 5, "union")
    array([0, 1, 2, 1, 1], dtype=int32)
    """
    if any(isinstance(each, tuple) and not each for each in (values, index)):
        raise ArgumentError("scatter: values and index cannot be empty tuples")
    arrays = [each if isinstance(each, tuple) else (each,) for each in (values, index)]
    if not any(is_array(each) or is_symbolic(each) for each in (*arrays[0], *arrays[1], repeats)):
        raise ArgumentTypeError("scatter: index or values must be an array, unless repeats is")
    op = (op,) * len(values) if isinstance(values, tuple) and not isinstance(op, tuple) else op
    shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    shape = tuple(each.item() if is_array(each) and not each.shape else each for each in shape)
    stated = {
        "shape": shape,
        "more_values": len(arrays[0]) - 1,
        "op": op,
        "axis": axis,
        "tile": tile,
    }
    if tile is None and not has_letters(axis):
        options["layout"] = options.get("layout") or "..."
    (values, *more), (index, *others) = arrays
    return (
        yield functools.partial(
            _FUNCTION, values, index, repeats, *more, *others, **stated, **options
        )
    )
