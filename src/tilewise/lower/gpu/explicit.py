"""Lowers an explicit kernel (`@tw.kernel`) from a routine to statements on flat buffers."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32, I64
from tilewise.ir import bounds, build, kernel, routine
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Table
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Barrier,
    Buffer,
    Kernel,
    LaunchShape,
    Let,
    Line,
    Store,
    Subscript,
    statements,
)
from tilewise.ir.passes import Pass
from tilewise.ir.passes.tidy import tidy
from tilewise.ir.printer import describe_code
from tilewise.ir.routine import (
    Element,
    Exchange,
    LoadTile,
    Name,
    Read,
    Routine,
    RoutineArray,
    Step,
    Update,
    Write,
)
from tilewise.ir.statements import buffers_accessed, variables_read
from tilewise.lower.blocks import entry_of, loaded_as
from tilewise.lower.borders import map_border
from tilewise.lower.builder import Builder
from tilewise.lower.gpu import simd
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.lower.routines import RoutineLowering
from tilewise.lower.signature import buffer_for, stored_type
from tilewise.targets.limits import GpuLimits

_MOST_ELEMENTS = 1 << 20
"""More elements than any device's threadgroup memory holds."""


class Lowered(NamedTuple):
    kernel: Kernel
    arrays: dict[Buffer, RoutineArray]
    tables: dict[Buffer, Table]
    """The constants that the function captured."""


@Pass.LOWER(lambda lowered: describe_code(lowered.kernel))
def lower(traced: Routine, limits: GpuLimits, checked: bool, annotated: bool = False) -> Lowered:
    """Lowers a routine. If `checked`, an access outside an array changes nothing, and gives zero.

    `annotated` keeps Python's lines and subscripts for the simulator, which does the same, and
    reports the access.
    """
    lowering = _Lowering(traced, checked, annotated)
    lowering.block(traced.body)
    threads = math.prod(traced.threads)
    body, exchanges = simd.for_device(lowering.builder.body, threads, limits)
    body = tidy(body)
    used = {
        each
        for statement in statements(body)
        for each in (*variables_read(statement), *buffers_accessed(statement))
    }
    used.update(each.buffer for each in statements(body) if isinstance(each, Subscript))
    arrays = {buffer: array for array, buffer in lowering.buffers.items() if buffer in used}
    tables = {buffer: table for table, buffer in lowering.tables.items() if buffer in used}
    # Threads are counted on one axis: devices differ in how they fill SIMD groups from several.
    lowered = Kernel(
        traced.name,
        (
            *(each for each in arrays if each.space == "device"),
            *(each for each in traced.numbers if each in used),
            *tables,
            *(each for each in traced.sizes if each in used),
            *FIRST_GROUP,
        ),
        (*(each for each in arrays if each.space != "device"), *exchanges),
        (threads, 1, 1),
        body,
    )
    return Lowered(lowered, arrays, tables)


def _buffers(traced: Routine) -> dict[RoutineArray, Buffer]:
    steps = list(routine.steps(traced.body))
    written = routine.written(traced.body)
    atomic = {step.element.array for step in steps if isinstance(step, Update)}
    arrays = list(traced.arrays)
    for step in steps:
        if isinstance(step, Read | Write | Update | LoadTile):
            arrays.append(step.tile if isinstance(step, LoadTile) else step.element.array)
    return {
        array: Buffer(
            array.name or "tile",
            stored_type(array.dtype),
            array.space,
            0 if array.space == "device" else math.prod(_known(each) for each in array.shape),
            writable=array in written,
            atomic=array in atomic,
        )
        for array in dict.fromkeys(arrays)
    }


def _known(extent: Expr) -> int:
    return int(extent.attr) if extent.op == "const" else 0


class _Lowering(RoutineLowering):
    def __init__(self, traced: Routine, checked: bool, annotated: bool) -> None:
        super().__init__(traced.body)
        self.checked, self.annotated, self.positions = checked, annotated, traced.positions
        self.threads = math.prod(traced.threads)
        self.buffers = _buffers(traced)
        self.tables: dict[Table, Buffer] = {}
        positions, add = self.positions, self.builder.add
        groups = [each for each in reversed(positions.group) if each.op == "var"]
        if self.annotated:
            add(LaunchShape("", len(groups), traced.threads))
        add(Let(positions.thread, node("builtin", I32, attr=("thread", 0))))
        for axis, (group, first) in enumerate(zip(groups, FIRST_GROUP, strict=False)):
            add(Let(group, build.add(node("builtin", I32, attr=("group", axis)), first)))
        for each in (positions.simd_lane, positions.simd_group, positions.simd_width):
            add(Let(each, node("builtin", I32, attr=(each.attr.name, 0))))

    def expanded(self, expr: Expr) -> Expr:
        if expr.op != "table":
            return super().expanded(expr)
        table: Table = expr.attr
        buffer = self.tables.setdefault(table, buffer_for(table))
        return entry_of(buffer, table, table.shape, expr.dtype, expr.args)

    def block(self, body: Sequence[Step]) -> None:
        tiles_pending = False
        line = None
        for step in body:
            if isinstance(step, Line):
                line = step
                continue
            if tiles_pending and not isinstance(step, Name | LoadTile | Barrier):
                self.builder.add(Barrier())
            if line and self.annotated and not isinstance(step, Name):
                self.builder.add(line)
            # Tiles loaded one after another share their barriers.
            if isinstance(step, LoadTile) and self.in_loop and not tiles_pending:
                self.builder.comment("Wait until the last iteration's tile has been used.")
                self.builder.add(Barrier())
            tiles_pending = isinstance(step, LoadTile) or (tiles_pending and isinstance(step, Name))
            self.step(step)
        if tiles_pending:
            self.builder.add(Barrier())

    def step(self, step: Step) -> None:
        add = self.builder.add
        match step:
            case Read(variable, element):
                loaded = loaded_as(self.read(element), element.array.dtype, variable.dtype)
                with self._guarded(element, variable) as result:
                    add(Let(result, loaded))
            case Write(element, value):
                buffer, index = self.locate(element)
                stored = build.cast(self.value(value), buffer.dtype)
                with self.builder.when(self._guard(element)):
                    add(Store(buffer, index, stored))
            case Update(variable, operation, element, value):
                operands = *self.locate(element), self.value(value)
                with self._guarded(element, variable) as result:
                    add(Atomic(operation, *operands, result))
            case Exchange(variable, operation, arguments):
                exchange = node(
                    "simd", variable.dtype, tuple(map(self.value, arguments)), operation
                )
                add(Let(self.result(variable), exchange))
            case LoadTile():
                self._load_tile(step)
            case Barrier():
                add(step)
            case _:
                super().step(step)

    def _load_tile(self, load: LoadTile) -> None:
        tile, source, corner, mode, cval = load
        placed = LoadTile(
            self._placed(tile),
            Element(source.array, tuple(map(self.value, source.indices))),
            tuple(map(self.value, corner)),
            mode,
            self.value(cval),
        )
        builder, buffer, thread = self.builder, self.buffers[tile], self.positions.thread
        is_guarded = self.checked or self.annotated
        is_there = self.value(self._is_inside(source)) if is_guarded else build.TRUE
        with builder.when(is_there) as otherwise:
            _copy_tile(builder, placed, buffer, self.buffers[source.array], thread, self.threads)
        with builder.inside(builder.body if is_there is build.FALSE else otherwise):
            count = functools.reduce(build.mul, (build.cast(n, I32) for n in placed.tile.shape))
            with builder.loop("cell", thread, count, self.threads) as element:
                builder.add(Store(buffer, element, build.const(0, buffer.dtype)))
            self._annotate(source)

    def _placed(self, array: RoutineArray) -> RoutineArray:
        name = array.name or "tile"
        shape = tuple(self.name(f"${name}_extent{at}", each) for at, each in enumerate(array.shape))
        strides = tuple(map(self.value, array.strides))
        return RoutineArray(name, array.dtype, array.space, shape, strides)

    def locate(self, element: Element) -> tuple[Buffer, Expr]:
        array, indices = self._placed(element.array), [*map(self.value, element.indices)]
        self._annotate(element)
        return self.buffers[element.array], _address(array, indices)

    def _annotate(self, element: Element) -> None:
        buffer = self.buffers[element.array]
        for axis, index in enumerate(element.indices if self.annotated else ()):
            extent = self.value(element.array.shape[axis])
            self.builder.add(Subscript("", buffer, axis, self.value(index), extent))

    def _is_inside(self, element: Element) -> Expr:
        """The bounds check of `element`, without the comparisons that are proved to hold."""
        tests = []
        for index, extent in zip(element.indices, element.array.shape, strict=False):
            if not self.facts.prove_at_most(build.const(0), index):
                tests.append(build.le(0, index))
            if not self.facts.prove_at_most(index, extent, less=1):
                fits = index.dtype.holds((0, extent.bounds[1]))
                common = index.dtype if fits else I64
                tests.append(build.lt(build.cast(index, common), build.cast(extent, common)))
        return build.all_of(dict.fromkeys(tests))

    def _guard(self, element: Element) -> Expr:
        if self.annotated or not self.checked:
            return build.TRUE
        return self.name("$inside", self._is_inside(element))

    @contextlib.contextmanager
    def _guarded(self, element: Element, variable: Expr) -> Iterator[Expr]:
        """Guards a load or atomic, and yields its result. `variable` is zero if it is skipped."""
        guard, result = self._guard(element), self.result(variable)
        if guard is build.TRUE:
            yield result
            return
        found = build.variable("$found", result.dtype)
        self.builder.add(Let(result, build.const(0, result.dtype), mutable=True))
        with self.builder.when(guard):
            yield found
            self.builder.add(Assign(result, found))


def _address(array: RoutineArray, indices: Sequence[Expr]) -> Expr:
    terms = (
        build.mul(build.cast(index, stride.dtype), stride)
        for index, stride in zip(indices, array.strides, strict=True)
    )
    return functools.reduce(build.add, terms)


def _copy_tile(
    builder: Builder, load: LoadTile, tile: Buffer, source: Buffer, thread: Expr, threads: int
) -> None:
    """Loads a tile and its halo cooperatively, for `tw.load_tile`. The caller adds barriers."""
    array, leading = load.source
    shape = [build.cast(each, I32) for each in load.tile.shape]
    rank = len(load.corner)
    builder.comment(f"Load {tile.name} from {source.name}: each thread takes a strided share.")
    with builder.loop("cell", thread, functools.reduce(build.mul, shape), threads) as element:
        indices: list[Expr] = []
        rest = element
        for extent in reversed(shape[1:]):
            indices.insert(0, build.rem(rest, extent))
            rest = build.quot(rest, extent)
        indices.insert(0, rest)
        positions, inside = [], []
        extents = array.shape[len(leading) :]
        for axis, (corner, extent) in enumerate(zip(load.corner, extents, strict=False)):
            # Border mapping doubles the extent, and negates the position.
            farthest = bounds.magnitude(corner.bounds) + min(shape[axis].bounds[1], _MOST_ELEMENTS)
            wide = corner.dtype.size == 8 or not I32.holds((0, max(2 * extent.bounds[1], farthest)))
            corner, extent, index = (
                build.cast(each, I64 if wide else I32) for each in (corner, extent, indices[axis])
            )
            name = f"source_{'wzyx'[axis - rank] if rank <= 4 else axis}"
            position = builder.mutable(name, build.add(corner, index))
            inside.append(build.within(position, 0, extent))
            positions.append(position)
            mode = load.mode if isinstance(load.mode, str) else load.mode[axis]
            if mode != "constant":
                with builder.when(build.invert(inside.pop())):
                    builder.add(Assign(position, map_border(position, extent, mode)))
        loaded = kernel.load(source, _address(array, (*leading, *positions, *indices[rank:])))
        if load.tile.dtype is not array.dtype:
            value = loaded_as(loaded, array.dtype, array.dtype.arithmetic)
            loaded = build.cast(build.convert(value, load.tile.dtype), tile.dtype)
        with builder.when(build.all_of(inside)) as otherwise:
            builder.add(Store(tile, element, loaded))
        with builder.inside(otherwise):
            builder.add(Store(tile, element, build.cast(load.cval, tile.dtype)))
