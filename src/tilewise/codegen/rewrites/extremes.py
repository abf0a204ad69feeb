"""`min` and `max` that pass NaN on, from ones that may drop it.

A network of them is NaN exactly when one of its inputs is. So the network runs bare, and only
what leaves it is patched: a median tests its window once, not at every comparison.
"""

import math

from tilewise.codegen.rewrites.rewriter import Rewriter, expressions
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Kernel, Let, Statement, operands
from tilewise.ir.statements import replaced


def _is_extreme(expr: Expr) -> bool:
    return expr.op in ("min", "max") and expr.dtype.is_float


class _Extremes(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Expr, frozenset[Expr]] = {}
        """For each bare result, the values that would make it NaN."""
        self.order: dict[Expr, int] = {}

    def _may_be_nan(self, value: Expr) -> bool:
        value = self.definitions.get(value, value)
        if value.op == "const":
            return math.isnan(value.attr)
        return value.op != "cast" or value.args[0].dtype.is_float

    def _patched(self, value: Expr) -> Expr:
        inputs = sorted(self.inputs.get(value, ()), key=self.order.__getitem__)
        if not inputs:
            return value
        nan = inputs[0] if len(inputs) == 1 else math.nan
        return build.select(build.any_of(map(build.isnan, inputs)), nan, value)

    def rule(self, expr: Expr) -> Expr:
        if not _is_extreme(expr):
            patched = tuple(map(self._patched, expr.args))
            return expr if patched == expr.args else build.with_args(expr, patched)
        args, inputs = [], frozenset[Expr]()
        for arg in expr.args:
            if arg in self.inputs:
                inputs |= self.inputs[arg]
            elif self._may_be_nan(arg):
                arg = self.let("t", arg)
                self.order.setdefault(arg, len(self.order))
                inputs |= {arg}
            args.append(arg)
        bare = build.with_args(expr, tuple(args))
        self.inputs[bare] = inputs
        return bare

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Let) and not statement.mutable and statement.value in self.inputs:
            self.inputs[statement.variable] = self.inputs[statement.value]
            self.emit(statement)
        else:
            patched = {name: self._patched(each) for name, each in operands(statement).items()}
            self.emit(replaced(statement, **patched))


def pass_nan_on(kernel: Kernel) -> Kernel:
    needed = any(map(_is_extreme, expressions(kernel.body)))
    return _Extremes().rewrite(kernel) if needed else kernel
