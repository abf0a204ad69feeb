"""Lowers one tile of `tw.map_tiles`: the load with its halo, the routine, and the store."""

import abc
import contextlib
import math
from collections.abc import Iterator, Sequence

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN, Image
from tilewise.ir.kernel import Store
from tilewise.ir.operations import TileMap
from tilewise.ir.routine import Element, Parallel, RoutineArray, Step, flat_array
from tilewise.lower.blocks import enter_layer, loaded_as, look_up
from tilewise.lower.borders import map_border
from tilewise.lower.routines import RoutineLowering
from tilewise.lower.signature import Signature


class TileLowering(RoutineLowering):
    """The lowering for any device. Subclasses lay out arrays, and distribute parallel loops."""

    moves_vectors = False
    """Whether a tile whose rows lie inside the image is worth loops of its own."""

    def __init__(
        self, operation: TileMap, source: Image, signature: Signature, is_readable: bool = False
    ) -> None:
        super().__init__(operation.body, is_readable)
        self.operation, self.signature = operation, signature
        self._source, self._target = source, operation.results[0]
        self._axes = range(3 - signature.rank, 3)
        self._origins = {
            axis: flat_array(f"from_{'zyx'[axis]}", signature.index, operation.padded[axis])
            for axis in self._axes
            if operation.border.along(axis) not in ("nearest", "constant")
        }
        """Where a border takes more than a clamp, the positions that the tile is loaded from."""
        self.lifetimes = operation.lifetimes | dict.fromkeys(self._origins.values(), range(-1, 0))

    @abc.abstractmethod
    def each(self, indices: Sequence[Expr]) -> contextlib.AbstractContextManager[None]:
        """Encloses a parallel loop nest, in which each of `indices` runs from 0 to its bound."""

    def expanded(self, expr: Expr) -> Expr:
        if expr.op == "extent":  # planning makes a uniform of one that is not the grid's
            planned = self.signature.group.outputs[-1].values
            expr = planned[[*self.operation.leaves].index(expr)]
        if expr.op == "extent":
            return build.cast(self.signature.extents[expr.attr.number], expr.dtype)
        if expr.op == "uniform":
            return self.signature.numbers[expr.attr]
        if expr.op == "table":
            return look_up(self.signature, expr.attr, expr.dtype, expr.args)
        return super().expanded(expr)

    def step(self, step: Step) -> None:
        if isinstance(step, Parallel):
            with self._parallel_scope(step.indices):
                self.block(step.body)
        else:
            super().step(step)

    @contextlib.contextmanager
    def _parallel_scope(self, indices: Sequence[Expr]) -> Iterator[None]:
        placed, lasting = dict(self.placed), dict(self.lasting)
        with self.each(indices):
            yield
        self.placed, self.lasting = placed, lasting

    def tile(self, number: Expr) -> None:
        """Emits tile `number`. Tiles are counted along rows first, and through the batch last."""
        builder, corner = self.builder, list[Expr]()
        axes = zip(
            ("front", "top", "left"), self.operation.tile, self.signature.extents, strict=True
        )
        for name, size, extent in reversed([*axes]):
            count = builder.let("tiles", build.quot(build.add(extent, size - 1), size))
            corner.insert(0, builder.let(name, build.mul(build.rem(number, count), size)))
            number = builder.let("rest", build.quot(number, count))
        self.run(corner, number)

    def run(self, corner: Sequence[Expr], item: Expr) -> None:
        """Emits the tile that begins at `corner`, in one item of the batch."""
        builder = self.builder
        layer = enter_layer(builder, self.signature, build.mul(item, self.signature.depth))
        builder.comment("Load the tile and its halo.")
        self._load(corner, layer.starts[self._source])
        builder.comment(f"Run {self.operation.name}.")
        self.block(self.operation.body)
        builder.comment("Store the tile.")
        self._store(corner, layer.starts[self._target])

    def _loops(
        self, array: RoutineArray, extents: Sequence[int], corner: Sequence[Expr]
    ) -> Iterator[tuple[list[Expr], list[Expr], Element, bool]]:
        """Yields, in each loop over a tile: indices, positions, element, and if rows are inside."""
        left, width = corner[COLUMN], self.signature.width
        is_inside = build.bit_and(build.le(0, left), build.le(build.add(left, extents[-1]), width))
        cases = {True: is_inside, False: build.invert(is_inside)}
        for whole, condition in (cases if self.moves_vectors else {False: build.TRUE}).items():
            indices = [*map(_index, "zyx", extents)]
            flat = build.const(0)
            for axis, index in enumerate(indices):
                flat = build.add(flat, build.mul(index, math.prod(extents[axis + 1 :])))
            with self.builder.when(condition), self._parallel_scope(indices):
                yield indices, [*map(_moved, corner, indices)], Element(array, (flat,)), whole

    def map_axes(self, corner: Sequence[Expr]) -> None:
        """Applies the border once for each row and column that is loaded from `corner` on."""
        for axis, origins in self._origins.items():
            index, mode = _index("i", origins.length), self.operation.border.along(axis)
            with self._parallel_scope([index]):
                mapped = map_border(_moved(corner[axis], index), self.signature.extents[axis], mode)
                self.write(Element(origins, (index,)), mapped)

    def origin(self, axis: int, index: Expr, wanted: Expr) -> Expr:
        """The position that supplies `wanted`, which lies at `index` in the tile and its halo."""
        if axis not in self._origins:
            return map_border(wanted, self.signature.extents[axis], "nearest")
        return self.read(Element(self._origins[axis], (index,)))

    def _load(self, corner: Sequence[Expr], start: Expr) -> None:
        operation, border = self.operation, self.operation.border
        corner = [build.sub(c, halo[0]) for c, halo in zip(corner, operation.halo, strict=True)]
        self.map_axes(corner)
        dtype, array = operation.input.dtype.arithmetic, self.signature.arrays[self._source]
        loops = self._loops(operation.input, operation.padded, corner)
        for indices, wanted, element, whole in loops:
            found, inside = list(wanted), []
            for axis in self._axes:
                if not (whole and axis == COLUMN):
                    origin = self.origin(axis, indices[axis], wanted[axis])
                    found[axis] = self.builder.let(f"from_{'zyx'[axis]}", origin)
                    if border.along(axis) == "constant":
                        inside.append(build.eq(found[axis], wanted[axis]))
            value = kernel.load(array.buffer, array.index(start, *found))
            value = loaded_as(value, self._source.dtype, dtype)
            if border.has_constant:
                cval = self.signature.border_value(border, dtype)
                value = build.select(build.all_of(inside), value, cval)
            self.write(element, value)

    def _store(self, corner: Sequence[Expr], start: Expr) -> None:
        operation, array = self.operation, self.signature.arrays[self._target]
        for _, position, element, whole in self._loops(operation.returned, operation.tile, corner):
            axes = (a for a in self._axes if not (whole and a == COLUMN))
            inside = (build.lt(position[a], self.signature.extents[a]) for a in axes)
            with self.builder.when(build.all_of(inside)):
                value = build.cast(self.read(element), array.buffer.dtype)
                self.builder.add(Store(array.buffer, array.index(start, *position), value))


def _index(name: str, extent: int) -> Expr:
    return build.variable(name, I32, 1, (0, extent - 1)) if extent > 1 else build.const(0)


def _moved(start: Expr, index: Expr) -> Expr:
    return build.add(start, build.cast(index, start.dtype))
