"""`tw.map_tiles` in an export, where each array can have threadgroup memory of its own."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewise.dtypes import I32
from tilewise.ir import build, kernel, routine
from tilewise.ir.expr import Expr, node
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Barrier, Buffer, Let, Store
from tilewise.ir.routine import Element, Read, RoutineArray, Update, Write
from tilewise.lower.builder import Array, KernelBody, thread_position
from tilewise.lower.gpu.load_tile import Threads, strided
from tilewise.lower.gpu.tiling import group_position
from tilewise.lower.signature import stored_type
from tilewise.ops.tile_map.gpu import GpuTileLowering, widened
from tilewise.ops.tile_map.schedule import RESERVED_BYTES

_ROW = 32
_LEAST_BUSY = 0.4
"""The share of threads that must have work, for a parallel loop to be one loop for each axis."""


class PlainTileLowering(GpuTileLowering):
    """Arrays keep their names, types and axes, and groups lie as their tiles do."""

    def __post_init__(self) -> None:
        super().__post_init__()
        accesses = (
            s for s in routine.steps(self.operation.body) if isinstance(s, Read | Write | Update)
        )
        self._elements = [(type(each), each.element) for each in accesses]
        self._arrays = {each: self._array(each) for each in self.operation.lifetimes}

    @property
    def fits(self) -> bool:
        buffers = (each.buffer for each in self._arrays.values())
        needed = sum(round_up(each.length * each.dtype.size, 16) for each in buffers)
        return needed + RESERVED_BYTES <= self.limits.threadgroup_bytes

    def _array(self, array: RoutineArray) -> Array:
        uses = [(kind, each.indices[0]) for kind, each in self._elements if each.array is array]
        has_axes = all(_indices(offset, array.axes) for _, offset in uses)
        if array is self.operation.returned:  # perhaps in another shape
            has_axes &= array.axes == self.operation.tile[-self.signature.rank :]
        shape: Sequence[Expr | int] = array.axes if has_axes else [array.length]
        if has_axes and array in (self.operation.input, self.operation.returned):
            shape = self._extents(array.axes)
        dtype = stored_type(array.dtype) if self.limits.has_narrow_types else widened(array.dtype)
        made = self.builder.array(array.name or "array", dtype, "threadgroup", shape)
        is_atomic = any(kind is Update for kind, _ in uses)
        return Array(dataclasses.replace(made.buffer, atomic=is_atomic), made.shape)

    def _extents(self, lengths: tuple[int, ...]) -> list[Expr]:
        """`lengths`, by name if they are those of the tile, with or without its halo."""
        for whole in (self.operation.tile, self.operation.padded):
            if lengths == whole[-self.signature.rank :]:
                return self._named(whole)[-len(lengths) :]
        return [*map(build.const, lengths)]

    def _named(self, extents: Sequence[int]) -> list[Expr]:
        """The extents of the tile, or of it and its halo, as constants."""
        constant, named = self.builder.constant, []
        for letter, size, extent in zip("DHW", self.operation.tile, extents, strict=True):
            tile = constant(f"TILE_{letter}", size)
            span = constant(f"SPAN_{letter}", build.add(tile, extent - size))
            named.append(tile if extent == size else span)
        return named

    @functools.cached_property
    def body(self) -> KernelBody:
        builder, signature = self.builder, self.signature
        counts = self.threads // _ROW, _ROW
        sizes = [*map(builder.constant, ("THREADS_Y", "THREADS_X"), counts)]
        y, x = map(builder.let, ("ty", "tx"), map(thread_position, (1, 0), counts))
        self._thread = builder.let("thread", build.add(build.mul(y, sizes[1]), x))
        count = builder.constant("THREADS", build.mul(*sizes))
        self._team = Threads(self._thread, count, [*zip((y, x), sizes, strict=True)])
        across, down, layer = group_position(I32)
        tile = self._named(self.operation.tile)
        slabs = build.quot(
            build.add(signature.depth, self.operation.tile[0] - 1), self.operation.tile[0]
        )
        groups = build.rem(layer, slabs), down, across
        corner = map(builder.let, ("front", "top", "left"), map(build.mul, groups, tile))
        self.run([*corner], build.quot(layer, slabs))
        builder.body.pop()  # the last barrier, which nothing follows
        scratch = *(each.buffer for each in self._arrays.values()), *self._slots.values()
        return KernelBody(self.tidied(builder.body), scratch, threadgroup=(_ROW, counts[0], 1))

    def map_axes(self, corner: Sequence[Expr]) -> None:
        """Each load applies the border itself."""

    def origin(self, axis: int, index: Expr, wanted: Expr) -> Expr:
        mode = self.operation.border.along(axis)
        args = wanted, self.signature.extents[axis]
        return node("border", I32, args, "nearest" if mode == "constant" else mode)

    def locate(self, element: Element) -> tuple[Buffer, Expr]:
        array, (offset,) = self._arrays[element.array], element.indices
        indices = _indices(offset, [each.bounds[1] for each in array.shape])
        assert indices
        return array.buffer, array.index([*map(self.value, indices)])

    def word(self, element: Element) -> Expr:
        return build.cast(kernel.load(*self.locate(element)), widened(element.array.dtype))

    def write(self, element: Element, value: Expr) -> None:
        buffer, index = self.locate(element)
        stored = build.cast(build.cast(value, stored_type(element.array.dtype)), buffer.dtype)
        self.builder.add(Store(buffer, index, stored))

    @contextmanager
    def each(self, indices: Sequence[Expr]) -> Iterator[None]:
        builder, team = self.builder, self._team
        varying = [each for each in indices if each.op == "var"] or [
            build.variable("once", I32, 1, (0, 0))
        ]
        lengths = tuple(each.bounds[1] + 1 for each in varying)
        extents = self._extents(lengths)
        counts = (size.bounds[1] for _, size in team.axes)
        if math.prod(lengths) < _LEAST_BUSY * math.prod(map(round_up, lengths, counts)):
            team = team._replace(axes=())
        self._is_parallel = True
        with strided(builder, team, [each.attr.name for each in varying], extents, False) as found:
            builder.add(*map(Let, varying, found))
            yield
        builder.add(Barrier())
        self._is_parallel = False


def _indices(offset: Expr, shape: Sequence[int]) -> list[Expr] | None:
    """The index on each axis of the element at `offset`, if its terms can be told apart."""
    if len(shape) == 1:
        return [offset]
    stride, (varying, constant) = math.prod(shape[1:]), build.split_constant(offset)
    index = rest = build.const(0)
    for term in _terms(varying) if varying else ():
        factor = term.args[1].attr if term.op == "mul" and term.args[1].op == "const" else 1
        if factor % stride:
            rest = build.add(rest, term)
        else:
            index = build.add(
                index, build.mul(term.args[0], factor // stride) if factor != 1 else term
            )
    whole = (rest.bounds[0] + constant) // stride
    rest = build.add(rest, constant - whole * stride)
    inner = _indices(rest, shape[1:]) if rest.bounds[1] < stride else None
    return inner and [build.add(index, whole), *inner]


def _terms(total: Expr) -> list[Expr]:
    return [t for each in total.args for t in _terms(each)] if total.op == "add" else [total]
