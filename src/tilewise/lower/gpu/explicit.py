"""A user's own kernel: from a routine to statements on flat buffers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import build, routine
from tilewise.ir.annotations import LaunchShape, Subscript
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import (
    Atomic,
    Barrier,
    Buffer,
    Kernel,
    Let,
    Line,
    statements,
)
from tilewise.ir.limits import GpuLimits
from tilewise.ir.routine import (
    Array,
    Element,
    Exchange,
    LoadTile,
    Name,
    Read,
    Routine,
    Step,
    Update,
    Write,
)
from tilewise.ir.stages import Table
from tilewise.ir.statements import (
    buffers_accessed,
    variables_read,
)
from tilewise.ir.tidy import tidy
from tilewise.lower.blocks import entry_of
from tilewise.lower.gpu import simd
from tilewise.lower.gpu.tiles import address, copy_tile
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.lower.routines import RoutineLowering
from tilewise.lower.signature import buffer_for, stored_type


class Lowered(NamedTuple):
    kernel: Kernel
    arrays: dict[Buffer, Array]
    tables: dict[Buffer, Table]
    """The constants that the function captured."""


def lower(traced: Routine, limits: GpuLimits, annotated: bool = False) -> Lowered:
    """`annotated` keeps Python's lines and subscripts, for the simulator to report."""
    lowering = _Lowering(traced, annotated)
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
    made = Kernel(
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
    return Lowered(made, arrays, tables)


def _buffers(traced: Routine) -> dict[Array, Buffer]:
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
    def __init__(self, traced: Routine, annotated: bool) -> None:
        super().__init__(traced.body)
        self.annotated, self.positions = annotated, traced.positions
        self.threads = math.prod(traced.threads)
        self.buffers = _buffers(traced)
        self.tables: dict[Table, Buffer] = {}
        self._begin(traced)

    def _begin(self, traced: Routine) -> None:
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
            case Update(variable, operation, element, value):
                place = self.place(element)
                add(Atomic(operation, *place, self.value(value), self.result(variable)))
            case Exchange(variable, operation, operands):
                exchange = node("simd", variable.dtype, tuple(map(self.value, operands)), operation)
                add(Let(self.result(variable), exchange))
            case LoadTile(tile, source, corner, mode, cval):
                placed = LoadTile(
                    self._placed(tile),
                    Element(source.array, tuple(map(self.value, source.indices))),
                    tuple(map(self.value, corner)),
                    mode,
                    self.value(cval),
                )
                buffers = self.buffers[tile], self.buffers[source.array]
                copy_tile(self.builder, placed, *buffers, self.positions.thread, self.threads)
            case Barrier():
                add(step)
            case _:
                super().step(step)

    def _placed(self, array: Array) -> Array:
        name = array.name or "tile"
        shape = tuple(self.name(f"${name}_extent{at}", each) for at, each in enumerate(array.shape))
        strides = tuple(map(self.value, array.strides))
        return Array(name, array.dtype, array.space, shape, strides)

    def place(self, element: Element) -> tuple[Buffer, Expr]:
        buffer, array = self.buffers[element.array], self._placed(element.array)
        indices = [self.value(each) for each in element.indices]
        if self.annotated:
            for axis, (index, extent) in enumerate(zip(indices, array.shape, strict=True)):
                self.builder.add(Subscript("", buffer, axis, index, extent))
        return buffer, address(array, indices)
