"""Writes out each fused multiply-add, for a language that has none."""

from tilewise.codegen.rewrites import Rewriter
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Kernel, Statement
from tilewise.ir.passes import Pass
from tilewise.targets.limits import GpuLimits


class _Products(Rewriter):
    def rule(self, expr: Expr) -> Expr:
        if expr.op != "fma":
            return expr
        return node("add", expr.dtype, (expr.args[2], node("mul", expr.dtype, expr.args[:2])))

    def statement(self, statement: Statement) -> None:
        self.append(statement)


@Pass.EXPAND_FMA()
def expand_fma(kernel: Kernel, limits: GpuLimits) -> Kernel:
    return _Products().rewrite(kernel)
