"""A user's own kernel: from a routine to statements on flat buffers."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import build, kernel, routine
from tilewise.ir.annotations import LaunchShape, Subscript
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Barrier,
    Break,
    Buffer,
    For,
    Forever,
    If,
    Kernel,
    Let,
    Line,
    Statement,
    Store,
    statements,
)
from tilewise.ir.limits import GpuLimits
from tilewise.ir.liveness import is_temporary
from tilewise.ir.ranks import expand_ranks
from tilewise.ir.routine import (
    Array,
    Branch,
    Element,
    Exchange,
    LoadTile,
    Name,
    Read,
    Repeat,
    Routine,
    Step,
    Update,
    Write,
)
from tilewise.ir.stages import Table
from tilewise.ir.statements import (
    Block,
    buffers_accessed,
    substituted,
    variable_set,
    variables_read,
)
from tilewise.ir.tidy import tidy
from tilewise.ir.traverse import loop_parts, loop_result, rewrite
from tilewise.lower.blocks import loaded_as
from tilewise.lower.builder import Builder
from tilewise.lower.gpu import simd
from tilewise.lower.gpu.stencil import FIRST_GROUP
from tilewise.lower.gpu.tiles import address, copy_tile
from tilewise.lower.signature import stored_type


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


class _Builder(Builder):
    """Marks the variables that it makes for shared operands as the compiler's own."""

    def add(self, *statements: Statement, **options: Any) -> None:
        start, given = len(self.body), set(map(variable_set, statements))
        super().add(*statements, **options)
        own = {
            each: build.variable(f"${each.attr.name}", each.dtype, bounds=each.bounds)
            for each in map(variable_set, self.body[start:])
            if each and each not in given
        }
        if own:
            self.body[start:] = [substituted(each, own) for each in self.body[start:]]


class _Lowering:
    def __init__(self, traced: Routine, annotated: bool) -> None:
        self.annotated, self.positions = annotated, traced.positions
        self.threads = math.prod(traced.threads)
        self.builder = _Builder()
        self.buffers = _buffers(traced)
        self.tables: dict[Table, Buffer] = {}
        self.placed: dict[Expr, Expr] = {}
        """What to write for each expression, in the block being built."""
        self.lasting: dict[Expr, Expr] = {}
        """Those of them that are effects' results, and cannot be computed again elsewhere."""
        self.in_loop = False
        self.first_names = {
            step.value: step.name
            for step in reversed(list(routine.steps(traced.body)))
            if isinstance(step, Name)
        }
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

    def value(self, expr: Expr) -> Expr:
        return rewrite([expr], self._expanded, self.placed)[0]

    def _expanded(self, expr: Expr) -> Expr:
        if expr.op == "rank":
            return expand_ranks([expr])[0]
        if expr.op != "table":
            return expr
        table: Table = expr.attr
        if table not in self.tables:
            place = ("constant", table.length) if table.by_value else ("device", 0)
            self.tables[table] = Buffer(table.name, stored_type(table.dtype), *place)  # type: ignore[arg-type]
        flat = build.const(0)
        for index, extent in zip(expr.args, table.shape, strict=True):
            flat = build.add(build.mul(flat, extent), build.clamp(index, 0, extent.attr - 1))
        return loaded_as(kernel.load(self.tables[table], flat), table.dtype, expr.dtype)

    @contextlib.contextmanager
    def _inside(self, body: Block) -> Iterator[None]:
        outside, self.placed = self.placed, dict(self.placed)
        with self.builder.inside(body):
            yield
        self.placed = {**self.lasting, **outside}

    def _declare(self, name: str, expr: Expr, lasting: bool = False) -> Expr:
        """A new variable, which stands for `expr` from here on."""
        variable = build.variable(name, expr.dtype, bounds=expr.bounds)
        self.placed[expr] = variable
        if lasting:
            self.lasting[expr] = variable
        return variable

    def _result(self, variable: Expr) -> Expr:
        return self._declare(self.first_names.get(variable, variable.attr.name), variable, True)

    def name(self, name: str, expr: Expr) -> Expr:
        value = self.value(expr)
        if value.op == "const" or (
            value.op == "var" and (name.startswith("$") or not is_temporary(value))
        ):
            return value
        variable = self._declare(name, expr)
        self.builder.add(Let(variable, value))
        part, constant = build.split_constant(expr) if expr.dtype.is_integer else (None, 0)
        if part and constant and self.placed[part].op != "var":
            # `x + 1` was folded into the sum that `x` is, and should still be written with `x`.
            self.placed[part] = build.add(variable, -constant)
        return variable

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
            case Name(name, value):
                self.name(name, value)
            case Read(variable, element):
                loaded = kernel.load(*self._place(element))
                add(
                    Let(
                        self._result(variable),
                        loaded_as(loaded, element.array.dtype, variable.dtype),
                    )
                )
            case Write(element, value):
                buffer, index = self._place(element)
                add(Store(buffer, index, build.cast(self.value(value), buffer.dtype)))
            case Update(variable, operation, element, value):
                place = self._place(element)
                add(Atomic(operation, *place, self.value(value), self._result(variable)))
            case Exchange(variable, operation, operands):
                exchange = node("simd", variable.dtype, tuple(map(self.value, operands)), operation)
                add(Let(self._result(variable), exchange))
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
            case Branch():
                self._branch(step)
            case Repeat():
                self._repeat(step)
            case Barrier():
                add(step)

    def _placed(self, array: Array) -> Array:
        name = array.name or "tile"
        shape = tuple(self.name(f"${name}_extent{at}", each) for at, each in enumerate(array.shape))
        strides = tuple(map(self.value, array.strides))
        return Array(name, array.dtype, array.space, shape, strides)

    def _place(self, element: Element) -> tuple[Buffer, Expr]:
        buffer, array = self.buffers[element.array], self._placed(element.array)
        indices = [self.value(each) for each in element.indices]
        if self.annotated:
            for axis, (index, extent) in enumerate(zip(indices, array.shape, strict=True)):
                self.builder.add(Subscript("", buffer, axis, index, extent))
        return buffer, address(array, indices)

    def _branch(self, branch: Branch) -> None:
        condition, sides = branch.condition, (branch.body, branch.otherwise)
        if condition.op == "not":
            condition, sides = condition.args[0], sides[::-1]
        joins = {each.value: each.name for each in reversed(branch.joins)}
        if any(map(_does_something, sides)):
            statement = If(self.name("$condition", condition))
            chosen = [each for each in joins if each.op == "select" and each.args[0] is condition]
            variables = [build.variable(joins[e], e.dtype, bounds=e.bounds) for e in chosen]
            unchanged: list[int | None] = []
            for variable, choice in zip(variables, chosen, strict=True):
                # Where one side leaves a variable alone, the variable starts with that value.
                side = next((s for s in (2, 1) if self._is_at_hand(choice.args[s])), None)
                first = self.value(choice.args[side]) if side else build.const(0, choice.dtype)
                self.builder.add(Let(variable, first, mutable=True))
                unchanged.append(side)
            self.builder.add(statement)
            for side, block in ((1, statement.body), (2, statement.otherwise)):
                with self._inside(block):
                    self.block(sides[side - 1])
                    for variable, choice, skipped in zip(variables, chosen, unchanged, strict=True):
                        if side != skipped:
                            self.builder.add(Assign(variable, self.value(choice.args[side])))
            self.placed.update(zip(chosen, variables, strict=True))
        for join in branch.joins:
            self.name(join.name, join.value)

    def _is_at_hand(self, expr: Expr) -> bool:
        return expr.op == "const" or (expr in self.placed and self.placed[expr].op == "var")

    def _repeat(self, repeat: Repeat) -> None:
        builder, counter, loop = self.builder, repeat.counter, repeat.carrying
        _, _, initials, updates = loop_parts(loop)
        variables = []
        for which, (carried, initial) in enumerate(zip(loop.attr.carried, initials, strict=True)):
            variables.append(self._declare(carried.attr.name, carried))
            builder.add(Let(variables[-1], self.value(initial), mutable=True))
            result = loop_result(loop, which)
            self.placed[result] = self.lasting[result] = variables[-1]
        statement: For | Forever = Forever()
        if counter:
            start, stop, step = map(self.value, counter[1:])
            statement = For(counter.variable, start, stop, step)
        builder.add(statement)
        in_loop, self.in_loop = self.in_loop, True
        with self._inside(statement.body):
            self.block(repeat.body)
            # Everything is computed from the old values before any is replaced.
            negated = repeat.leave.op == "not"
            leave, *latest = map(
                self._copy, (repeat.leave.args[0] if negated else repeat.leave, *updates)
            )
            builder.body += map(Assign, variables, latest)
            with builder.when(build.invert(leave) if negated else leave):
                builder.add(Break())
        self.in_loop = in_loop

    def _copy(self, expr: Expr) -> Expr:
        value = self.value(expr)
        if value.op == "const":
            return value
        variable = build.variable("$next", value.dtype)
        self.builder.add(Let(variable, value))
        return variable


def _does_something(body: Sequence[Step]) -> bool:
    """Whether it has an effect or an assignment. If neither side has, a branch is a selection."""
    return any(
        not isinstance(step, Line | Branch)
        and not (isinstance(step, Name) and step.value.op == "const")
        for step in routine.steps(body)
    )
