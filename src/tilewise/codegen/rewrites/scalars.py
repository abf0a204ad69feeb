"""Splits accesses that are wider than a buffer's elements, as a structured buffer has one type."""

import dataclasses
from collections.abc import Collection

from tilewise.codegen.rewrites import Rewriter
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel, Statement, Store, lane, load, vector
from tilewise.ir.passes import Pass
from tilewise.targets.limits import GpuLimits


class _Scalars(Rewriter):
    def __init__(self, kernel: Kernel, flattened: Collection[str]) -> None:
        super().__init__()
        for each in (*kernel.arrays, *kernel.scratch):
            if each.lanes > 1 and each.space == "device" and each.name in flattened:
                self.buffers[each] = dataclasses.replace(each, lanes=1)
            elif type(each) is Buffer and each.lanes == 1:
                self.buffers[each] = each

    def _indices(self, buffer: Buffer, index: Expr, lanes: int) -> list[Expr]:
        first = self.let("index", build.mul(index, buffer.lanes))
        return [build.add(first, each) for each in range(lanes)]

    def rule(self, expr: Expr) -> Expr:
        if expr.op != "load" or expr.lanes == 1 or expr.attr not in self.buffers:
            return expr
        indices = self._indices(expr.attr, expr.args[0], expr.lanes)
        return vector(*(load(self.buffers[expr.attr], each, 1) for each in indices))

    def statement(self, statement: Statement) -> None:
        match statement:
            case Store(buffer, index, value) if value.lanes > 1 and buffer in self.buffers:
                indices, value = (
                    self._indices(buffer, index, value.lanes),
                    self.let("values", value),
                )
                for which, each in enumerate(indices):
                    self.append(Store(self.buffers[buffer], each, lane(value, which)))
            case _:
                self.append(statement)


@Pass.USE_SCALARS()
def use_scalars(kernel: Kernel, limits: GpuLimits, flattened: Collection[str] = ()) -> Kernel:
    """The arrays that `flattened` names become arrays of scalars too."""
    return _Scalars(kernel, flattened).rewrite(kernel)
