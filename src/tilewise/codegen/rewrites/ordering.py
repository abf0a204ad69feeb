"""Stores after loads.

A load that WebGPU guards stays behind the stores that precede it, so a copy written load, store,
load, store waits for memory once for each load. With the stores last, it waits once.
"""

from collections.abc import Sequence

from tilewise.codegen.rewrites.rewriter import Rewriter
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Comment, Kernel, Let, Line, Statement, Store, operands
from tilewise.ir.traverse import walk


class _StoresLast(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.held: list[Store] = []

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        outer, self.held = self.held, []
        made = [*super().block(body), *self.held]
        self.held = outer
        return made

    def statement(self, statement: Statement) -> None:
        can_pass = isinstance(statement, Let | Store | Comment | Line)
        loaded = {buffer for each in operands(statement).values() for buffer in _loaded(each)}
        if not can_pass or any(each.buffer in loaded for each in self.held):
            self.body += self.held
            self.held = []
        if isinstance(statement, Store):
            index, value = (self._fixed(each) for each in (statement.index, statement.value))
            self.held.append(Store(statement.buffer, index, value))
        else:
            self.append(statement)

    def _fixed(self, value: Expr) -> Expr:
        return self.let("t", value) if _loaded(value) else value


def _loaded(value: Expr) -> set[Buffer]:
    return {each.attr for each in walk([value]) if each.op == "load"}


def stores_last(kernel: Kernel) -> Kernel:
    return _StoresLast().rewrite(kernel)
