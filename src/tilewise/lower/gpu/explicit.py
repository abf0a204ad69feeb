"""Lowers an explicit kernel (`@tw.kernel`) from a routine to statements on flat buffers."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32, I64
from tilewise.ir import build, kernel, routine
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Table
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Barrier,
    Buffer,
    Constant,
    Grid,
    Kernel,
    LaunchShape,
    Let,
    Line,
    Store,
    Subscript,
    statements,
)
from tilewise.ir.passes import Pass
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
from tilewise.ir.traverse import walk
from tilewise.lower.blocks import entry_of, loaded_as
from tilewise.lower.builder import thread_position
from tilewise.lower.gpu import simd
from tilewise.lower.gpu.load_tile import MOST_CHANNELS, Threads, TileCopy, address, unravelled
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.lower.routines import RoutineLowering
from tilewise.lower.signature import buffer_for, stored_type
from tilewise.targets.limits import GpuLimits

_DEEPEST_THREADGROUP = 64
"""The most threads along z that every target allows."""


class Lowered(NamedTuple):
    kernel: Kernel
    arrays: dict[Buffer, RoutineArray]
    tables: dict[Buffer, Table]
    """The constants that the function captured."""


@Pass.LOWER(lambda lowered: describe_code(lowered.kernel))
def lower(traced: Routine, limits: GpuLimits, checked: bool, annotated: bool = False) -> Lowered:
    """Lowers a routine. If `checked`, an access outside an array changes nothing, and gives zero.

    `annotated` keeps Python's lines and subscripts for the simulator, which does the same, and
    reports the access. A routine whose threads have positions on each axis is for an export.
    """
    kind = _ReadableLowering if traced.positions.axes else _Lowering
    lowering = kind(traced, limits, checked, annotated)
    lowering.block(traced.body)
    body, exchanges = simd.for_device(lowering.builder.body, math.prod(traced.threads), limits)
    body = lowering.tidied(body)
    used = {
        each
        for statement in statements(body)
        for each in (*variables_read(statement), *buffers_accessed(statement))
    }
    used.update(each.buffer for each in statements(body) if isinstance(each, Subscript))
    arrays = {buffer: array for array, buffer in lowering.buffers.items() if buffer in used}
    tables = {buffer: table for table, buffer in lowering.tables.items() if buffer in used}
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
        lowering.shape,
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
    def __init__(self, traced: Routine, limits: GpuLimits, checked: bool, annotated: bool) -> None:
        positions = traced.positions
        super().__init__(traced.body, is_readable=bool(positions.axes))
        self.traced, self.limits, self.checked, self.annotated = traced, limits, checked, annotated
        self.buffers = _buffers(traced)
        self.tables: dict[Table, Buffer] = {}
        self.shape = math.prod(traced.threads), 1, 1
        """Threads lie along x, as devices differ in how they fill SIMD groups from several axes."""
        add, groups = self.builder.add, [e for e in reversed(positions.group) if e.op == "var"]
        if self.annotated:
            add(LaunchShape("", len(groups), traced.threads))
        self.threads = self.find_thread()
        for axis, (group, first) in enumerate(zip(groups, FIRST_GROUP, strict=False)):
            add(Let(group, build.add(node("builtin", I32, attr=("group", axis)), first)))
        for each in (positions.simd_lane, positions.simd_group, positions.simd_width):
            add(Let(each, node("builtin", I32, attr=(each.attr.name, 0))))

    def find_thread(self) -> Threads:
        index = self.traced.positions.thread
        self.builder.add(Let(index, node("builtin", I32, attr=("thread", 0))))
        return Threads(index, build.const(self.shape[0]))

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
            self.placed_array(tile),
            Element(source.array, tuple(map(self.value, source.indices))),
            tuple(map(self.value, corner)),
            mode,
            self.value(cval),
        )
        builder, buffers = self.builder, (self.buffers[tile], self.buffers[source.array])
        copying = TileCopy(builder, placed, *buffers, self.threads)
        is_guarded = self.checked or self.annotated
        is_there = self.value(self._is_inside(source)) if is_guarded else build.TRUE
        with builder.when(is_there) as otherwise:
            copying.copy()
        with builder.inside(builder.body if is_there is build.FALSE else otherwise):
            copying.clear()
            self._annotate(source)

    def placed_array(self, array: RoutineArray) -> RoutineArray:
        name = array.name or "tile"
        shape = tuple(self.name(f"${name}_extent{at}", each) for at, each in enumerate(array.shape))
        strides = tuple(map(self.value, array.strides))
        return RoutineArray(name, array.dtype, array.space, shape, strides)

    def locate(self, element: Element) -> tuple[Buffer, Expr]:
        array, indices = self.placed_array(element.array), [*map(self.value, element.indices)]
        self._annotate(element)
        return self.buffers[element.array], address(array, indices)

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


class _ReadableLowering(_Lowering):
    """For an export, in which threads and arrays keep their axes."""

    def __init__(self, traced: Routine, limits: GpuLimits, checked: bool, annotated: bool) -> None:
        super().__init__(traced, limits, checked, annotated)
        self.extents: dict[RoutineArray, list[Expr]] = {}
        """The shapes of tiles, as named constants."""
        steps = [*routine.steps(traced.body)]
        loads = {each.tile: each for each in steps if isinstance(each, LoadTile)}
        accessed = [each.element for each in steps if isinstance(each, Read | Write | Update)]
        for array, buffer in self.buffers.items():
            if array.space != "device" and not buffer.length:
                self._name_extents(array)
            elif buffer.length and (limits.has_narrow_types or buffer.dtype.size >= 4):
                shape, lanes = [build.cast(each, I32) for each in array.shape], 1
                if load := loads.get(array):
                    shape = self.extents[array] = self._named_shape(load)
                    lanes = self._lanes(load, [each for each in accessed if each.array is array])
                axes = tuple(shape[:-1] if lanes > 1 else shape)
                padded = dataclasses.replace(
                    buffer, length=_padded(buffer.length, lanes), lanes=lanes
                )
                self.buffers[array] = Grid(**vars(padded), shape=axes)

    def find_thread(self) -> Threads:
        builder, positions, counts = self.builder, self.traced.positions, self.traced.threads
        names = [f"THREADS_{each}" for each in "ZYX"[-len(counts) :]] if counts[1:] else ["THREADS"]
        sizes = [*map(builder.constant, names, counts)]
        for group, size, count in zip(
            positions.group[::-1], sizes[::-1], counts[::-1], strict=False
        ):
            if group.op == "var" and count > 1:
                self.placed[build.mul(group, count)] = build.mul(group, size)
        if counts[1:] and self._may_have_axes():
            x, y, z = (1, 1, *counts)[:-4:-1]
            self.shape, flat = (x, y, z), build.const(0)
            for axis, (position, size) in enumerate(zip(positions.axes, sizes, strict=True)):
                builder.add(Let(position, thread_position(len(counts) - 1 - axis, counts[axis])))
                flat = build.add(build.mul(flat, size), position)
            builder.add(Let(positions.thread, flat))
        else:
            super().find_thread()
            builder.add(*map(Let, positions.axes, unravelled(positions.thread, sizes)))
        axes = [*zip(positions.axes, sizes, strict=True)] if counts[1:] else []
        return Threads(positions.thread, functools.reduce(build.mul, sizes), axes)

    def _may_have_axes(self) -> bool:
        body, positions = self.traced.body, self.traced.positions
        used = walk(routine.expressions(body))
        uses_simd = any(isinstance(each, Exchange) for each in routine.steps(body))
        uses_simd |= positions.simd_lane in used or positions.simd_group in used
        return not uses_simd and math.prod(self.traced.threads[:-2]) <= _DEEPEST_THREADGROUP

    def _name_extents(self, array: RoutineArray) -> None:
        """Declares the extents of an array that is sized at launch."""
        labels = ("height", "width") if len(array.shape) == 2 else ["extent"] * len(array.shape)
        for label, extent in zip(labels, array.shape, strict=True):
            name = f"{self.buffers[array].name}_{label}"
            self.placed[extent] = self.builder.let(name, self.value(extent))

    def _named_shape(self, load: LoadTile) -> list[Expr]:
        """Names the extents that have a border. A default one is the threads' and a halo."""
        rank, shape = len(load.corner), [build.cast(each, I32) for each in load.tile.shape]
        name = self.buffers[load.tile].name.upper()
        name = name if re.fullmatch("[A-Z][A-Z0-9]*(_[A-Z0-9]+)*", name) else "TILE"
        for axis, corner in enumerate(load.corner if rank <= 3 else ()):
            start = self.placed.get(build.split_constant(corner)[0] or corner, corner)
            threads = start.args[1] if start is not corner and start.op == "mul" else None
            if threads and isinstance(threads.attr, Constant):
                shape[axis] = build.add(threads, shape[axis].attr - threads.bounds[0])
            label = "DHW"[axis - rank] if rank > 1 else "LENGTH"
            shape[axis] = self.builder.constant(f"{name}_{label}", shape[axis])
        return shape

    def _lanes(self, load: LoadTile, accessed: Sequence[Element]) -> int:
        """A tile's channels are a vector's lanes, if it is only read and they are constants."""
        array, is_pixels = load.tile, len(load.corner) == len(load.tile.shape) - 1
        channels: int = array.shape[-1].attr
        if not is_pixels or channels > MOST_CHANNELS or self.buffers[array].writable:
            return 1
        shared = [each for each in self.buffers.values() if each.space == "threadgroup"]
        needed = sum(_padded(each.length, channels) * each.dtype.size + 16 for each in shared)
        has_room = all(each.length for each in shared) and needed <= self.limits.threadgroup_bytes
        are_constants = all(each.indices[-1].op == "const" for each in accessed)
        return channels if are_constants and (channels != 3 or has_room) else 1

    def placed_array(self, array: RoutineArray) -> RoutineArray:
        placed = super().placed_array(array)
        return dataclasses.replace(placed, shape=tuple(self.extents.get(array, placed.shape)))

    def locate(self, element: Element) -> tuple[Buffer, Expr]:
        buffer = self.buffers[element.array]
        if not isinstance(buffer, Grid):
            return super().locate(element)
        indices = (
            build.cast(self.value(each), I32) for each in element.indices[: len(buffer.shape)]
        )
        return buffer, kernel.indices(*indices)

    def read(self, element: Element) -> Expr:
        buffer, index = self.locate(element)
        lane = element.indices[-1].attr if buffer.lanes > 1 else 0
        return kernel.lane(kernel.load(buffer, index, buffer.lanes), lane)


def _padded(length: int, lanes: int) -> int:
    """A vector of three takes the room of four."""
    return length * 4 // 3 if lanes == 3 else length
