"""`tw.load_tile`: every thread copies a strided share of a tile and its halo."""

import functools
from collections.abc import Sequence

from tilewise.dtypes import I32, I64
from tilewise.ir import bounds, build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Buffer, Store
from tilewise.ir.routine import Array, LoadTile
from tilewise.lower.blocks import loaded_as
from tilewise.lower.borders import map_border
from tilewise.lower.builder import Builder

_MOST_CELLS = 1 << 20
"""More than any device's threadgroup memory holds."""


def address(array: Array, indices: Sequence[Expr]) -> Expr:
    terms = (
        build.mul(build.cast(index, stride.dtype), stride)
        for index, stride in zip(indices, array.strides, strict=True)
    )
    return functools.reduce(build.add, terms)


def clear_tile(builder: Builder, array: Array, tile: Buffer, thread: Expr, threads: int) -> None:
    cells = functools.reduce(build.mul, (build.cast(each, I32) for each in array.shape))
    with builder.loop("cell", thread, cells, threads) as cell:
        builder.add(Store(tile, cell, build.const(0, tile.dtype)))


def copy_tile(
    builder: Builder, load: LoadTile, tile: Buffer, source: Buffer, thread: Expr, threads: int
) -> None:
    """The caller places the barriers."""
    array, leading = load.source
    shape = [build.cast(each, I32) for each in load.tile.shape]
    rank = len(load.corner)
    builder.comment(f"Load {tile.name} from {source.name}: each thread takes a strided share.")
    with builder.loop("cell", thread, functools.reduce(build.mul, shape), threads) as cell:
        places: list[Expr] = []
        rest = cell
        for extent in reversed(shape[1:]):
            places.insert(0, build.rem(rest, extent))
            rest = build.quot(rest, extent)
        places.insert(0, rest)
        positions, inside = [], []
        extents = array.shape[len(leading) :]
        for axis, (corner, extent) in enumerate(zip(load.corner, extents, strict=False)):
            # Folding doubles the extent, and negates the position.
            farthest = bounds.magnitude(corner.bounds) + min(shape[axis].bounds[1], _MOST_CELLS)
            wide = corner.dtype.size == 8 or not I32.holds((0, max(2 * extent.bounds[1], farthest)))
            corner, extent, place = (
                build.cast(each, I64 if wide else I32) for each in (corner, extent, places[axis])
            )
            name = f"source_{'wzyx'[axis - rank] if rank <= 4 else axis}"
            position = builder.mutable(name, build.add(corner, place))
            inside.append(build.within(position, 0, extent))
            positions.append(position)
            if load.mode != "constant":
                with builder.when(build.invert(inside.pop())):
                    builder.add(Assign(position, map_border(position, extent, load.mode)))
        loaded = kernel.load(source, address(array, (*leading, *positions, *places[rank:])))
        if load.tile.dtype is not array.dtype:
            value = loaded_as(loaded, array.dtype, array.dtype.arithmetic)
            loaded = build.cast(build.convert(value, load.tile.dtype), tile.dtype)
        with builder.when(build.all_of(inside)) as otherwise:
            builder.add(Store(tile, cell, loaded))
        with builder.inside(otherwise):
            builder.add(Store(tile, cell, build.cast(load.cval, tile.dtype)))
