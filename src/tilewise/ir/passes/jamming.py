"""Unroll-and-jam, but with the loops kept: a thread's pixels step through their windows together.

Only the innermost loop of a large window is worth unrolling. With the pixels inside that, the
target's compiler can see that they load the same values.
"""

import dataclasses
import itertools

from tilewise.ir import kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Break, For, Grid, Kernel, Let, PixelLoop, Statement, Store
from tilewise.ir.passes import Pass
from tilewise.ir.statements import (
    Statements,
    expressions,
    map_statements,
    replaced,
    storage_read,
    storage_written,
    substituted,
)
from tilewise.ir.traverse import walk

_LONGEST_ROW = 64


@Pass.JAM()
def jam_pixel_loops(code: Kernel) -> Kernel:
    arrays: list[Grid] = []

    def jammed(statement: Statement) -> Statements:
        if not isinstance(statement, PixelLoop):
            return [statement]
        has_nest = any(map(_is_nest, statement.body))
        body: Statements = _jammed(statement, arrays) if has_nest else [statement]
        return map_statements(body, lambda each: _unrolled(each, arrays))

    body = map_statements(code.body, jammed)
    return dataclasses.replace(code, body=body, scratch=(*code.scratch, *arrays))


def _unrolled(statement: Statement, totals: list[Grid]) -> Statements:
    """Asks to unroll the pixels and a row of the window, if they read a window."""
    if not isinstance(statement, For):
        return [statement]
    reads = any(e.op == "load" and e.attr not in totals for e in expressions(statement.body))
    is_row = (
        _is_fixed(statement) and not _is_nest(statement) and statement.stop.attr <= _LONGEST_ROW
    )
    return [replaced(statement, unrolled=reads and (is_row or isinstance(statement, PixelLoop)))]


def _is_fixed(statement: Statement) -> bool:
    """Whether `statement` is a loop that takes the same steps for every pixel."""
    return (
        isinstance(statement, For)
        and statement.start.op == statement.stop.op == "const"
        and not any(isinstance(each, Break) for each in kernel.statements(statement.body))
    )


def _is_nest(statement: Statement) -> bool:
    return _is_fixed(statement) and any(map(_is_fixed, getattr(statement, "body", ())))


def _jammed(pixels: PixelLoop, arrays: list[Grid]) -> Statements:
    """Splits `pixels` round each nest of loops. A value that crosses a split goes in an array."""
    positions, rest = [], []
    varying: set[object] = set()
    for statement in pixels.body:
        is_constant = isinstance(statement, Let) and not statement.mutable
        loads = isinstance(statement, Let) and any(e.op == "load" for e in walk([statement.value]))
        if is_constant and not loads and varying.isdisjoint(storage_read(statement)):
            positions.append(statement)  # cheap to compute in each part
        else:
            rest.append(statement)
            varying |= storage_written(statement)
    parts = [
        part
        for is_nest, run in itertools.groupby(rest, _is_nest)
        for part in ([[each] for each in run] if is_nest else [[*run]])
    ]
    held: dict[Expr, Grid] = {}
    for number, part in enumerate(parts):
        later = [each for others in parts[number + 1 :] for each in others]
        used = {e for each in later for e in storage_read(each) | storage_written(each)}
        for variable in (e.variable for e in part if isinstance(e, Let) and e.variable in used):
            length = pixels.stop.bounds[1] * variable.lanes
            name, dtype, lanes = variable.attr.name, variable.dtype, variable.lanes
            held[variable] = Grid(name, dtype, "thread", length, lanes=lanes, shape=(pixels.stop,))
    arrays += held.values()
    index = kernel.indices(pixels.variable)
    elements = {each: kernel.load(array, index, each.lanes) for each, array in held.items()}

    def in_arrays(statement: Statement) -> Statements:
        if isinstance(statement, Let | Assign) and statement.variable in held:
            statement = Store(held[statement.variable], index, statement.value)
        return [substituted(statement, elements)]

    def for_each_pixel(body: Statements) -> Statement:
        if len(body) == 1 and isinstance(loop := body[0], For) and _is_fixed(loop):
            return replaced(loop, body=[for_each_pixel(loop.body)])
        return replaced(pixels, body=[*_needed(positions, body), *body])

    return [for_each_pixel(map_statements(part, in_arrays)) for part in parts]


def _needed(positions: Statements, body: Statements) -> Statements:
    wanted, needed = {e for each in body for e in storage_read(each)}, []
    for statement in reversed(positions):
        if wanted & storage_written(statement):
            needed.append(statement)
            wanted |= storage_read(statement)
    return needed[::-1]
