"""Lowers `tw.load_tile`: threads each load a strided share of a tile and its halo."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.dtypes import I32, I64
from tilewise.ir import bounds, build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Assign, Buffer, Grid, Store
from tilewise.ir.routine import LoadTile, RoutineArray
from tilewise.lower.blocks import loaded_as
from tilewise.lower.borders import map_border
from tilewise.lower.builder import Builder

_MOST_ELEMENTS = 1 << 20
"""More elements than any device's threadgroup memory holds."""
MOST_CHANNELS = 4
_MOST_IN_FLIGHT = 16
"""Up to this many loads a thread are unrolled, so that each need not wait for the last."""


class Threads(NamedTuple):
    """A thread's place in its threadgroup."""

    number: Expr
    total: Expr
    axes: Sequence[tuple[Expr, Expr]] = ()
    """In an export, its position on each axis, and how many there are; the slowest first."""


def address(array: RoutineArray, indices: Sequence[Expr]) -> Expr:
    terms = (
        build.mul(build.cast(index, stride.dtype), stride)
        for index, stride in zip(indices, array.strides, strict=True)
    )
    return functools.reduce(build.add, terms)


@contextlib.contextmanager
def strided(
    builder: Builder, threads: Threads, names: Sequence[str], extents: Sequence[Expr], is_load: bool
) -> Iterator[list[Expr]]:
    """Shares out every index below `extents`, with a loop for each axis if threads have as many."""
    with contextlib.ExitStack() as loops:
        if len(threads.axes) == len(extents):
            axes = [*zip(names, extents, threads.axes, strict=True)]
            turns = math.prod(ceiling(e.bounds[1], count.bounds[1]) for _, e, (_, count) in axes)
            is_fixed = all(each.bounds[0] == each.bounds[1] for each in extents)
            unrolled = is_load and is_fixed and turns <= _MOST_IN_FLIGHT
            yield [
                loops.enter_context(builder.loop(name, first, extent, count, unrolled))
                for name, extent, (first, count) in axes
            ]
            return
        name, count = "cell" if extents[1:] else names[0], functools.reduce(build.mul, extents)
        cell = loops.enter_context(builder.loop(name, threads.number, count, threads.total))
        yield [*map(builder.let, names, unravelled(cell, extents))]


def unravelled(flat: Expr, shape: Sequence[Expr]) -> list[Expr]:
    indices: list[Expr] = []
    for extent in reversed(shape[1:]):
        indices.insert(0, build.rem(flat, extent))
        flat = build.quot(flat, extent)
    return [flat, *indices]


_Cell = tuple[Sequence[Expr], list[Sequence[Expr]], Expr]
"""The indices on the axes that have a border, those of each element on the rest, and the place in
the tile of the first element."""


@dataclass
class TileCopy:
    """The statements of one load. The caller adds barriers."""

    builder: Builder
    load: LoadTile
    tile: Buffer
    source: Buffer
    threads: Threads

    def _cells(self) -> Iterator[_Cell]:
        """Yields once, with the builder inside the loops over a thread's share."""
        builder, threads, rank = self.builder, self.threads, len(self.load.corner)
        shape = [build.cast(each, I32) for each in self.load.tile.shape]
        if not builder.is_readable:
            count = functools.reduce(build.mul, shape)
            with builder.loop("cell", threads.number, count, threads.total) as cell:
                indices = unravelled(cell, shape)
                yield indices[:rank], [indices[rank:]], cell
            return
        # A pixel's channels are copied together, as a texture gives them.
        is_pixel = len(shape) == rank + 1 and shape[-1].bounds[1] <= MOST_CHANNELS
        looped = shape[:rank] if is_pixel else shape
        names = [*["layer"] * rank, "row", "column"][-rank:] if rank > 1 else ["cell"]
        names += ["channel"] * (len(looped) - rank)
        with strided(builder, threads, names, looped, is_load=True) as indices:
            rest: list[Sequence[Expr]] = [indices[rank:]]
            if is_pixel:
                rest = [[build.const(each)] for each in range(shape[-1].bounds[1])]
            yield indices[:rank], rest, build.const(0)

    def _store(self, cell: _Cell, values: Sequence[Expr]) -> None:
        indices, rests, first = cell
        if self.tile.lanes > 1:
            self.builder.add(Store(self.tile, kernel.indices(*indices), kernel.vector(*values)))
            return
        places = [first]
        if isinstance(self.tile, Grid):
            places = [kernel.indices(*indices, *rest) for rest in rests]
        elif self.builder.is_readable:
            places = [address(self.load.tile, (*indices, *rest)) for rest in rests]
        self.builder.add(*map(Store, itertools.repeat(self.tile), places, values))

    def clear(self) -> None:
        for cell in self._cells():
            self._store(cell, [build.const(0, self.tile.dtype)] * len(cell[1]))

    def copy(self) -> None:
        builder, load, tile = self.builder, self.load, self.tile
        array, leading = load.source
        builder.comment(
            f"Load {tile.name} from {self.source.name}: each thread takes a strided share."
        )
        for cell in self._cells():
            positions, inside = zip(
                *itertools.starmap(self._mapped, enumerate(cell[0])), strict=True
            )
            values = []
            for rest in cell[1]:
                loaded = kernel.load(self.source, address(array, (*leading, *positions, *rest)))
                if load.tile.dtype is not array.dtype:
                    value = loaded_as(loaded, array.dtype, array.dtype.arithmetic)
                    loaded = build.cast(build.convert(value, load.tile.dtype), tile.dtype)
                values.append(loaded)
            with builder.when(build.all_of(inside)) as otherwise:
                self._store(cell, values)
            with builder.inside(otherwise):
                self._store(cell, [build.cast(load.cval, tile.dtype)] * len(values))

    def _mapped(self, axis: int, index: Expr) -> tuple[Expr, Expr]:
        """The position in the source that supplies `index`, and the condition that there is one."""
        builder, load, rank = self.builder, self.load, len(self.load.corner)
        corner, extent = load.corner[axis], load.source.array.shape[len(load.source.indices) + axis]
        # Border mapping doubles the extent, and negates the position.
        length = build.cast(load.tile.shape[axis], I32).bounds[1]
        farthest = bounds.magnitude(corner.bounds) + min(length, _MOST_ELEMENTS)
        wide = corner.dtype.size == 8 or not I32.holds((0, max(2 * extent.bounds[1], farthest)))
        corner, extent, index = (
            build.cast(e, I64 if wide else I32) for e in (corner, extent, index)
        )
        name = f"source_{'wzyx'[axis - rank] if rank <= 4 else axis}"
        mode = load.mode if isinstance(load.mode, str) else load.mode[axis]
        position = build.add(corner, index)
        if builder.is_readable and mode != "constant":
            is_narrow = position.dtype is I32
            mapped = node("border", I32, (position, extent), mode) if is_narrow else None
            return builder.let(name, mapped or map_border(position, extent, mode)), build.TRUE
        position = (builder.let if builder.is_readable else builder.mutable)(name, position)
        is_inside = build.within(position, 0, extent)
        if mode == "constant":
            return position, is_inside
        with builder.when(build.invert(is_inside)):
            builder.add(Assign(position, map_border(position, extent, mode)))
        return position, build.TRUE
