"""An operand of a tiled product, on its way from device memory to a thread's registers.

It passes through threadgroup memory a K-slab (a slice of the inner axis) at a time, with the inner
axis down the slab's rows. Rows or columns past the matrix's edge repeat the last ones.
"""

import abc
import operator
from collections.abc import Callable, Sequence

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Buffer, If, Statement, Store
from tilewise.ir.traverse import rewrite, walk
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder
from tilewise.lower.gpu import wide_access
from tilewise.lower.gpu.registers import over_block
from tilewise.lower.gpu.tiling import thread_divmod
from tilewise.ops.matmul.gpu import Prologue
from tilewise.ops.matmul.schedule import MatmulTiling, pitch
from tilewise.schedule.geometry import CHUNK

_BANKS = 32
_NEIGHBOURS = 8
"""The elements along the inner axis that neighbouring threads load: one sector of memory, and few
enough that storing them down a column of the slab has no bank conflict."""
Statements = list[Statement]


class TileAxis:
    """The rows (axis 0) or the columns of a tile, and those among them that a thread computes."""

    def __init__(self, builder: Builder, tiles: MatmulTiling, number: int, run: int) -> None:
        """A thread's own come in runs of `run`, which are spread evenly over the tile."""
        self.number, self.run, letter = number, run, "HW"[number]
        self.name, self.index = ("row", "column")[number], "ij"[number]
        self.block = builder.constant(f"BLOCK_{letter}", tiles.block[number])
        counts = map(operator.floordiv, tiles.tile, tiles.block)
        threads = [*map(builder.constant, ("THREADS_Y", "THREADS_X"), counts)]
        self.threads = threads[number]
        self.all_threads = builder.constant("THREADS", build.mul(*threads))
        self.tile = builder.constant(f"TILE_{letter}", build.mul(self.threads, self.block))

    def offset(self, index: Expr) -> Expr:
        """How far a thread's `index`th row or column lies from its first."""
        if self.run == self.block.bounds[1]:
            return index
        runs, within = build.floor_divmod(index, self.run)
        return build.add(build.mul(runs, build.mul(self.threads, self.run)), within)


class Slabs(abc.ABC):
    """Two slabs of one operand. Every thread copies a share of each."""

    scratch: list[Buffer]

    def __init__(
        self, builder: Builder, operand: Prologue, dtype: DType, tiles: MatmulTiling, axis: TileAxis
    ) -> None:
        self.builder, self.operand, self.dtype, self.axis = builder, operand, dtype, axis
        self.name, self.threads, self.slab = "ab"[axis.number], tiles.threads, tiles.slab
        self.extent = tiles.tile[axis.number]
        # Short rows that are stored whole go several at a time, and padding would cause conflicts.
        is_packed = operand.inner_is_rows and self.extent < _BANKS
        self.pitch = self.extent if is_packed else pitch(self.extent, dtype.size)

    def locate(self, thread: Expr, layer: Expr, first: Expr) -> None:
        """Finds the thread's share, in the tile whose first row or column is `first`."""
        self.layer, self.first = enter_layer(self.builder, self.operand.signature, layer), first

    def in_matrix(self, outer: Expr, width: int = 1) -> Expr:
        last = build.sub(self.operand.outer, width if self.operand.inner_is_rows else 1)
        return build.minimum(build.add(self.first, build.cast(outer, last.dtype)), last)

    def loads_in(self, values: Sequence[Expr]) -> list[Expr]:
        """What to prefetch. The prologue's arithmetic comes later, or it would wait for them."""
        arrays = {each.buffer for each in self.operand.signature.arrays.values()}
        return [each for each in walk(values) if each.op == "load" and each.attr in arrays]

    @abc.abstractmethod
    def copy_first(self, start: Expr, end: Expr) -> Statements:
        """Fills slab 0 from `start` on, and pads it with zeros from `end`."""

    @abc.abstractmethod
    def prefetch(self, start: Expr, side: Expr) -> tuple[Statements, Statements]:
        """Returns the loads into registers, and separately the stores that wait for them."""

    @abc.abstractmethod
    def fragment(self, side: Expr, k: Expr, first: Expr) -> Callable[[Expr], Expr]:
        """A thread's values from one row of a slab, by their index in its block."""


class WideSlabs(Slabs):
    """Straight-line code, which moves several elements at a time where it can."""

    def locate(self, thread: Expr, layer: Expr, first: Expr) -> None:
        super().locate(thread, layer, first)
        builder, cells = self.builder, self.extent * self.slab
        self.half = self.slab * self.pitch
        self.buffer = Buffer(f"{self.name}_slabs", self.dtype, "threadgroup", 2 * self.half)
        self.scratch = [self.buffer]
        self.width = CHUNK if self.operand.wide and cells >= CHUNK * self.threads else 1
        first_access = [
            builder.let(f"{self.name}_{n}", at)
            for n, at in zip("ki", self._position(thread), strict=True)
        ]
        self.accesses = [
            tuple(map(build.add, first_access, self._position(build.const(number))))
            for number in range(0, cells // self.width, self.threads)
        ]
        self.positions = {
            outer: builder.let(f"{self.name}_at", self.in_matrix(outer, self.width))
            for outer in dict.fromkeys(outer for _, outer in self.accesses)
        }

    def _position(self, number: Expr) -> tuple[Expr, Expr]:
        """Where in the slab the `number`th access lies, along the inner axis and the other."""
        if self.operand.inner_is_rows:
            inner, outer = build.floor_divmod(number, self.extent // self.width)
            return inner, build.mul(outer, self.width)
        rest, near = build.floor_divmod(number, _NEIGHBOURS // self.width)
        far, outer = thread_divmod(rest, self.extent)
        return build.add(build.mul(far, _NEIGHBOURS), build.mul(near, self.width)), outer

    def _values(self, start: Expr, end: Expr | None = None) -> list[list[Expr]]:
        """Returns a thread's share of the slab that begins at `start`, padded with 0 from `end`."""
        share = []
        for inner, outer in self.accesses:
            k = build.add(start, build.cast(inner, start.dtype))
            exists = build.lt(k, end) if end else build.TRUE
            at = build.select(exists, k, start), self.positions[outer]
            values = self.operand.values(self.layer, *at, self.width)
            share.append([build.select(exists, build.cast(v, self.dtype), 0) for v in values])
        return share

    def _stores(self, side: Expr, share: Sequence[Sequence[Expr]]) -> Statements:
        stores: Statements = []
        for (inner, outer), values in zip(self.accesses, share, strict=True):
            start = build.add(build.mul(side, self.half), build.mul(inner, self.pitch))
            start = build.add(start, outer)
            if self.operand.inner_is_rows:
                stores += wide_access.stores(self.buffer, start, values, self.width > 1)
            else:
                down = (build.add(start, step * self.pitch) for step in range(self.width))
                stores += map(Store, [self.buffer] * self.width, down, values)
        return stores

    def copy_first(self, start: Expr, end: Expr) -> Statements:
        return self._stores(build.const(0), self._values(start, end))

    def prefetch(self, start: Expr, side: Expr) -> tuple[Statements, Statements]:
        share = self._values(start)
        held = {
            each: self.builder.mutable(f"{self.name}_next", _zero_like(each))
            for each in self.loads_in([value for values in share for value in values])
        }
        loads: Statements = [Assign(variable, load) for load, variable in held.items()]
        return loads, self._stores(side, [rewrite(each, replacements=held) for each in share])

    def fragment(self, side: Expr, k: Expr, first: Expr) -> Callable[[Expr], Expr]:
        start = build.add(build.add(build.mul(side, self.half), first), build.mul(k, self.pitch))
        return lambda index: wide_access.element(self.buffer, start, self.axis.offset(index), True)


def _zero_like(value: Expr) -> Expr:
    return kernel.vector(*[build.const(0, value.dtype)] * value.lanes)


class PlainSlabs(Slabs):
    """Loops that move one element at a time, for an export, whose rows may not be aligned."""

    def locate(self, thread: Expr, layer: Expr, first: Expr) -> None:
        super().locate(thread, layer, first)
        builder, name, axis = self.builder, self.name, self.axis
        slab = builder.constant("SLAB", self.slab)
        padding = self.pitch - self.extent
        row = build.add(axis.tile, builder.constant("PADDING", padding)) if padding else axis.tile
        self.slabs = builder.array(f"{name}_slabs", self.dtype, "threadgroup", (2, slab, row))
        self.values = builder.array(f"{name}_values", self.dtype, "thread", [axis.block])
        self.scratch = [self.slabs.buffer, self.values.buffer]
        # Neighbouring threads take neighbours in memory, and each then steps along the other axis.
        along, across = (axis.tile, slab) if self.operand.inner_is_rows else (slab, axis.tile)
        self.step = builder.constant(f"{name.upper()}_STEP", build.quot(axis.all_threads, along))
        self.share = {"n": builder.constant(f"{name.upper()}_SHARE", build.quot(across, self.step))}
        place = build.quot(thread, along), build.rem(thread, along)
        inner, outer = place if self.operand.inner_is_rows else place[::-1]
        self.inner = builder.let(f"{name}_k", inner)
        self.outer = builder.let(f"{name}_{axis.name}", outer)

    def _position(self, number: Expr) -> tuple[Expr, Expr]:
        """Where in the slab a thread's `number`th element lies, on the inner axis and the other."""
        offset = build.mul(number, self.step)
        if self.operand.inner_is_rows:
            return build.add(self.inner, offset), self.outer
        return self.inner, build.add(self.outer, offset)

    def _value(self, start: Expr, inner: Expr, outer: Expr) -> Expr:
        at = build.add(start, inner), self.in_matrix(outer)
        return build.cast(self.operand.values(self.layer, *at, 1)[0], self.dtype)

    def _named_position(self, number: Expr) -> list[Expr]:
        return [*map(self.builder.let, ("k", self.axis.name), self._position(number))]

    def copy_first(self, start: Expr, end: Expr) -> Statements:
        def copy(number: Expr) -> Statements:
            inner, outer = self._named_position(number)
            exists = If(build.lt(build.add(start, inner), end))
            values = self._value(start, inner, outer), build.const(0, self.dtype)
            for side, value in zip((exists.body, exists.otherwise), values, strict=True):
                with self.builder.inside(side):
                    self.builder.add(self.slabs.store((0, inner, outer), value))
            return [exists]

        return over_block(self.builder, self.share, copy)

    def prefetch(self, start: Expr, side: Expr) -> tuple[Statements, Statements]:
        builder, share = self.builder, [*self.share.values()]
        anywhere = [build.variable(name, I32) for name in "ki"]
        value = self._value(start, *anywhere)
        held = {
            each: builder.array(f"{each.attr.name}_next", each.dtype, "thread", share)
            for each in self.loads_in([value])
        }
        self.scratch += (each.buffer for each in held.values())

        def fetch(number: Expr) -> Statements:
            here = dict(zip(anywhere, self._named_position(number), strict=True))
            loads = rewrite([*held], replacements=here)
            return [a.store(number, load) for a, load in zip(held.values(), loads, strict=True)]

        def store(number: Expr) -> Statements:
            position = self._position(number)
            known = {load: array[number] for load, array in held.items()}
            known.update(zip(anywhere, position, strict=True))
            return [self.slabs.store((side, *position), *rewrite([value], replacements=known))]

        return over_block(builder, self.share, fetch), over_block(builder, self.share, store)

    def fragment(self, side: Expr, k: Expr, first: Expr) -> Callable[[Expr], Expr]:
        def take(index: Expr) -> Statements:
            column = build.add(first, self.axis.offset(index))
            return [self.values.store(index, self.slabs[side, k, column])]

        self.builder.add(*over_block(self.builder, {self.axis.index: self.axis.block}, take))
        return self.values.__getitem__
