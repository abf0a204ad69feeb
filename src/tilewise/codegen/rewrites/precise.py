"""Marks the variables that HLSL must declare `precise`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewise.codegen.rewrites import Rewriter
from tilewise.dtypes import F32
from tilewise.ir.expr import Expr, Variable, node
from tilewise.ir.kernel import (
    Assign,
    Buffer,
    For,
    Kernel,
    Let,
    Statement,
    Store,
    operands,
    statements,
)
from tilewise.ir.passes import Pass
from tilewise.ir.statements import replaced, variables_assigned
from tilewise.ir.traverse import in_post_order, walk
from tilewise.targets.limits import GpuLimits

_MOVES = frozenset("load lane swizzle vector splat select bitcast".split())


@dataclass(frozen=True, eq=False)
class Precise(Variable):
    """All that goes into it is computed as written, and may be NaN or infinite."""


def is_precise(array: Buffer) -> bool:
    return array.space == "thread" and array.dtype is F32


def _may_be_rearranged(value: Expr) -> bool:
    operations = (each for each in walk([value]) if each.op not in _MOVES)
    return any(operand.dtype is F32 for each in operations for operand in each.args)


def _contributing(expr: Expr) -> Sequence[Expr]:
    """The operands to which `precise` spreads by itself."""
    return () if expr.op == "load" else expr.args


class _Marking(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        values = (value for each in statements(kernel.body) for value in operands(each).values())
        covered = set(in_post_order([*filter(_may_be_rearranged, values)], _contributing))
        covered -= variables_assigned(kernel.body)  # their last value may go elsewhere
        self.marked = {
            each.variable: _marked(each.variable.attr.name, each.variable)
            for each in statements(kernel.body)
            if isinstance(each, Let | Assign)
            and each.variable not in covered
            and _may_be_rearranged(each.value)
        }

    def rule(self, expr: Expr) -> Expr:
        return self.marked.get(expr, expr)

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Let | Assign):
            self.append(replaced(statement, variable=self.rule(statement.variable)))
            return
        for field, value in operands(statement).items():
            is_kept = (
                field == "value" and isinstance(statement, Store) and is_precise(statement.buffer)
            )
            if _may_be_rearranged(value) and value.op != "indices" and not is_kept:
                variable = _marked("value" if isinstance(statement, For) else field, value)
                self.append(Let(variable, value))
                statement = replaced(statement, **{field: variable})
        self.append(statement)


def _marked(name: str, like: Expr) -> Expr:
    bounds = None if like.dtype.is_float else like.bounds
    return node("var", like.dtype, attr=Precise(name, bounds), lanes=like.lanes)


@Pass.MARK_PRECISE()
def mark_precise(kernel: Kernel, limits: GpuLimits) -> Kernel:
    """Sends all float arithmetic through a `Precise` variable. HLSL's default is fast maths."""
    return _Marking(kernel).rewrite(kernel)
