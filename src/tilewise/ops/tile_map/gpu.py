"""`tw.map_tiles` on a GPU: a threadgroup to a tile, with a barrier after each parallel loop."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewise.dtypes import F32, I32, DType
from tilewise.ir import build, kernel, routine
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image
from tilewise.ir.kernel import Atomic, Barrier, Buffer, For, Forever, Let, Store
from tilewise.ir.operations import TileMap
from tilewise.ir.routine import Element, RoutineArray, Step, Update
from tilewise.lower.builder import KernelBody
from tilewise.lower.gpu.tiling import group_position, thread_divmod, thread_number
from tilewise.lower.signature import Signature, stored_type
from tilewise.ops.tile_map.common import TileLowering
from tilewise.ops.tile_map.schedule import layout_of
from tilewise.targets.limits import GpuLimits

_MOST_UNROLLED = 32
_LONGEST_COPY = 20
"""The most statements in a parallel loop that is unrolled."""


@dataclass(eq=False)
class GpuTileLowering(TileLowering):
    """A GPU lowering, whose layout and parameters the planner reads before it is lowered."""

    operation: TileMap
    source: Image
    signature: Signature
    limits: GpuLimits
    threads: int
    is_readable: bool

    def __post_init__(self) -> None:
        operation, signature, limits = self.operation, self.signature, self.limits
        super().__init__(operation, self.source, signature, self.is_readable)
        updates = (each for each in routine.steps(operation.body) if isinstance(each, Update))
        self.layout = layout_of(self.lifetimes, {each.element.array for each in updates}, limits)
        self.buffers = {
            pool: Buffer("spilled", pool.dtype, "device", 0, True, pool.is_atomic)
            if pool.is_spilled
            else Buffer("shared", pool.dtype, "threadgroup", length, True, pool.is_atomic)
            for pool, length in self.layout.lengths.items()
        }
        self.spilled = {pool: each for pool, each in self.buffers.items() if pool.is_spilled}
        launch = build.variable("turn", I32)
        tiles, groups = (build.variable(name, signature.index) for name in ("tiles", "groups"))
        self.counts = launch, tiles, groups
        """The parameters: the launch's number, the tiles in all, and the tiles in each launch."""
        self._slots: dict[DType, Buffer] = {}
        self._starts: dict[RoutineArray, Expr] = {}
        self._is_parallel = False

    @functools.cached_property
    def body(self) -> KernelBody:
        builder, group = self.builder, group_position(self.signature.index)[0]
        self._thread = thread_number(builder, self.threads)
        group = builder.let("group", group)
        for array, (pool, offset) in self.layout.offsets.items():
            base = build.mul(build.cast(group, I32), self.layout.lengths[pool] * pool.is_spilled)
            self._starts[array] = build.variable(array.name or "array", I32)
            builder.add(Let(self._starts[array], build.add(base, offset)))
        launch, tiles, groups = self.counts
        first = build.mul(build.cast(launch, group.dtype), groups)
        number = builder.let("number", build.add(first, group))
        with builder.when(build.lt(number, tiles)):
            self.tile(number)
        shared = (each for pool, each in self.buffers.items() if not pool.is_spilled)
        return KernelBody(self.tidied(builder.body), (*shared, *self._slots.values()))

    def locate(self, element: Element) -> tuple[Buffer, Expr]:
        buffer = self.buffers[self.layout.offsets[element.array][0]]
        return buffer, build.add(self._starts[element.array], self.value(element.indices[0]))

    def word(self, element: Element) -> Expr:
        return kernel.load(*self.locate(element))

    def read(self, element: Element) -> Expr:
        word = self.word(element)
        if not self._is_parallel:
            word = self._broadcast(word)
        dtype = element.array.dtype
        if dtype.is_integer and element.array is not self.operation.input:
            word = build.cast(word, dtype)  # an unset word is out of the range that indices trust
        return _viewed(word, widened(dtype))

    def write(self, element: Element, value: Expr) -> None:
        (buffer, index), dtype = self.locate(element), element.array.dtype
        value = build.cast(build.cast(value, stored_type(dtype)), widened(dtype))
        self.builder.add(Store(buffer, index, _viewed(value, buffer.dtype)))

    def _broadcast(self, value: Expr) -> Expr:
        """Makes `value` provably uniform across the threadgroup, so that it may guard a barrier."""
        slot = Buffer("broadcast", value.dtype, "threadgroup", 1, True, uniform=True)
        slot, first = self._slots.setdefault(value.dtype, slot), build.const(0)
        with self.builder.when(build.eq(self._thread, 0)):
            self.builder.add(Store(slot, first, value))
        self.builder.add(Barrier())
        value = self.builder.let("same", kernel.load(slot, first))
        self.builder.add(Barrier())
        return value

    def step(self, step: Step) -> None:
        if isinstance(step, Update):
            address, value = self.locate(step.element), self.value(step.value)
            self.builder.add(Atomic(step.operation, *address, value, self.result(step.variable)))
        else:
            super().step(step)

    @contextlib.contextmanager
    def each(self, indices: Sequence[Expr]) -> Iterator[None]:
        builder, extents = self.builder, [each.bounds[1] + 1 for each in indices]
        self._is_parallel = True
        with self._items(extents) as positions:
            builder.add(
                *(Let(i, p) for i, p in zip(indices, positions, strict=True) if i.op == "var")
            )
            yield
        builder.add(Barrier())
        self._is_parallel = False

    @contextlib.contextmanager
    def _items(self, extents: Sequence[int]) -> Iterator[list[Expr]]:
        """A loop over this thread's share of a parallel loop's positions."""
        builder, count = self.builder, math.prod(extents)
        turns = count // self.threads
        # Among powers of two, the turn and the thread give separate bits of each index.
        if count.bit_count() + self.threads.bit_count() > 2 or not 1 < turns <= _MOST_UNROLLED:
            with builder.loop("item", self._thread, count, self.threads) as item:
                yield _unravelled(item, extents)
            return
        with builder.loop("pass", 0, turns) as turn:
            parts = (_unravelled(e, extents) for e in (build.mul(turn, self.threads), self._thread))
            yield [*map(build.add, *parts)]
        # In a copy, the indices are most of the work, and unrolling makes them constants.
        loop = builder.body[-1]
        assert isinstance(loop, For)
        inside = [*kernel.statements(loop.body)]
        is_copy = not any(isinstance(each, For | Forever | Atomic) for each in inside)
        is_copy &= len(inside) <= _LONGEST_COPY
        builder.body[-1] = dataclasses.replace(loop, unrolled=is_copy)


def _unravelled(item: Expr, extents: Sequence[int]) -> list[Expr]:
    positions: list[Expr] = []
    for extent in reversed(extents):
        item, position = thread_divmod(item, extent)
        positions.insert(0, position)
    return positions


def widened(dtype: DType) -> DType:
    return dtype if dtype.size >= 4 else F32 if dtype.is_float else I32


def _viewed(value: Expr, dtype: DType) -> Expr:
    return (build.cast if value.dtype.is_float == dtype.is_float else build.bitcast)(value, dtype)


def lower(tiles: GpuTileLowering) -> KernelBody:
    return tiles.body
