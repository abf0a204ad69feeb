"""`tw.load_tile`: a tile and its halo, copied into threadgroup memory by the whole threadgroup."""

from collections.abc import Sequence
from typing import Any

from tilewise.dtypes import DType, as_dtype
from tilewise.errors import LanguageError
from tilewise.ir import build
from tilewise.ir.routine import LoadTile
from tilewise.language.core import arithmetic
from tilewise.language.core.borders import parse_modes
from tilewise.language.core.context import current, launch
from tilewise.language.core.values import Value, as_number, as_value
from tilewise.language.explicit.arrays import ArrayView, allocate
from tilewise.language.explicit.threads import group_position, group_shape


def _as_tuple(argument: Any) -> tuple[Any, ...]:
    return tuple(argument) if isinstance(argument, tuple | list) else (argument,)


def _for_each_axis(name: str, argument: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(argument) if isinstance(argument, tuple | list) else (argument,) * rank
    if len(values) != rank:
        raise LanguageError(f"the tile has {rank} axes, but {name} has {len(values)}")
    return values


def type_holding(dtype: DType, cval: Any) -> DType:
    """The type of a tile that holds both the array's elements and the border's value."""
    if isinstance(cval, Value):
        if dtype.is_float or (not cval.expr.dtype.is_float and dtype.holds(cval.expr.bounds)):
            return dtype.arithmetic if dtype.is_float else dtype
    elif dtype.is_float:
        return dtype if build.const(cval, dtype).attr == cval else dtype.arithmetic
    elif float(cval).is_integer() and dtype.holds((cval, cval)):
        return dtype
    element = arithmetic.stored(build.variable("element", dtype.arithmetic), dtype)
    return arithmetic.maximum(element, as_number(cval)).expr.dtype


def load_tile(
    array: Any,
    halo: Any = 0,
    *,
    shape: Any = None,
    origin: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: Any = 0,
    dtype: Any = None,
) -> Any:
    """A threadgroup array holding a tile of `array` and a halo round it, ready to be read.

    Every thread of the threadgroup must reach the call. The tile has `shape`, by default the
    threadgroup's, and starts at `origin`, by default the group's position times `shape`. `halo` is
    a number, or for each axis a number or a pair (before, after). Index 0 of the result is the
    first cell of the halo. Further axes of `array`, such as channels, are copied whole.
    """
    launch()
    if not isinstance(array, ArrayView) or array.element.array.space != "device":
        raise LanguageError(f"tw.load_tile takes an array passed to the kernel, not {array!r}")
    modes = parse_modes(mode, LanguageError)
    sizes = _as_tuple(group_shape() if shape is None else shape)
    rank, groups = len(sizes), _as_tuple(group_position())
    if rank > array.ndim:
        raise LanguageError(f"the tile has {rank} axes, but {array.name} has {array.ndim}")
    if any(isinstance(extent, int) and extent == 0 for extent in array.shape):
        raise LanguageError(f"{array.name} is empty, and so has no tiles")
    if origin is None:
        groups = (0,) * (rank - len(groups)) + groups
        origin = [group * size for group, size in zip(groups[-rank:], sizes, strict=True)]
    halos = [_for_each_axis("a halo", each, 2) for each in _for_each_axis("halo", halo, rank)]
    starts = _for_each_axis("origin", origin, rank)
    corner = [as_value(start - before) for start, (before, _) in zip(starts, halos, strict=True)]
    if any(each.expr.dtype.is_float for each in corner):
        raise LanguageError("origin and halo are made of integers; use int(...) or //")
    if isinstance(modes, tuple) and len(modes) != rank:
        raise LanguageError(f"mode must be one name, or one for each of the tile's {rank} axes")
    cval = cval if "constant" in modes else 0
    element = type_holding(as_dtype(array.dtype), cval) if dtype is None else dtype
    padded = [size + before + after for size, (before, after) in zip(sizes, halos, strict=True)]
    tile = allocate((*padded, *map(int, array.shape[rank:])), element, "threadgroup")
    filler = arithmetic.convert(as_number(cval), tile.element.array.dtype).expr
    exprs = tuple(each.expr for each in corner)
    current().record(LoadTile(tile.element.array, array.element, exprs, modes, filler))
    return tile
