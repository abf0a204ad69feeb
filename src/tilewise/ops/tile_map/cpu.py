"""`tw.map_tiles` on the CPU. A task is a tile, and a parallel loop runs in lanes where it can."""

import contextlib
from collections.abc import Iterator, Sequence

from tilewise.dtypes import BOOL, I32, I64
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image
from tilewise.ir.int_math import power_below
from tilewise.ir.kernel import Buffer, For, Let
from tilewise.ir.operations import TileMap
from tilewise.ir.passes.tidy import tidy, with_wide_scopes
from tilewise.ir.routine import Element, Step, Update
from tilewise.ir.statements import Statements
from tilewise.lower.builder import KernelBody, task_position
from tilewise.lower.cpu.shuffles import ramp
from tilewise.lower.cpu.vectorize import is_vectorizable, vectorized
from tilewise.lower.signature import Signature, stored_type
from tilewise.ops.tile_map.common import TileLowering

_FEWEST_LANES = 4


def lower(operation: TileMap, source: Image, signature: Signature, lanes: int) -> KernelBody:
    lowering = _Lowering(operation, source, signature, lanes)
    lowering.tile(task_position(signature.index)[0])
    scratch, body = tuple(lowering.buffers.values()), with_wide_scopes(lowering.builder.body)
    return KernelBody(body, scratch)


class _Lowering(TileLowering):
    moves_vectors = True

    def __init__(self, operation: TileMap, source: Image, signature: Signature, lanes: int) -> None:
        super().__init__(operation, source, signature)
        self._lanes = lanes
        self.buffers = {
            each: Buffer(each.name, stored_type(each.dtype), "threadgroup", each.length, True)
            for each in self.lifetimes
        }

    def locate(self, element: Element) -> tuple[Buffer, Expr]:
        return self.buffers[element.array], self.value(element.indices[0])

    def step(self, step: Step) -> None:
        if not isinstance(step, Update):
            super().step(step)
            return
        old, value = self.result(step.variable), self.value(step.value)
        self.builder.add(Let(old, self.read(step.element)))
        if step.operation == "add":  # which wraps
            wide = (build.cast(each, I64) for each in (self.read(step.element), value))
            value = build.add(*wide)
        elif step.operation != "exchange":
            value = build.operation(step.operation, self.read(step.element), value)
        self.write(step.element, value)

    @contextlib.contextmanager
    def each(self, indices: Sequence[Expr]) -> Iterator[None]:
        body: Statements = []
        with self.builder.inside(body):
            yield
        *outer, last = indices
        body = self._along(last, tidy(body))
        for index in reversed(outer):
            body = _serial(index, body)
        self.builder.body += body

    def _along(self, index: Expr, body: Statements) -> Statements:
        extent = index.bounds[1] + 1
        lanes = min(self._lanes, power_below(extent))
        if lanes < _FEWEST_LANES or not is_vectorizable(body, index):
            return _serial(index, body)
        start = build.variable("next", I32, bounds=index.bounds)
        # The last vector moves back to fit, and the lanes that were done already stay idle.
        first = build.minimum(start, extent - lanes) if extent % lanes else start
        active = build.variable("active", BOOL, lanes)
        done = build.sub(start, index) if extent % lanes else build.const(0)
        vectors = [Let(index, first), Let(active, build.le(done, ramp(lanes)))]
        ends = build.const(0), build.const(extent), build.const(lanes)
        body = vectorized(body, index, active, owned=self.buffers.values())
        return [For(start, *ends, [*vectors, *body])]


def _serial(index: Expr, body: Statements) -> Statements:
    if index.op == "const":
        return body
    return [For(index, build.const(0), build.const(index.bounds[1] + 1), build.const(1), body)]
