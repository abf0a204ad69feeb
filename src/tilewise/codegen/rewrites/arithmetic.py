"""Passes that pin down arithmetic which shading languages leave to their compilers."""

import math

from tilewise.codegen.rewrites import Rewriter
from tilewise.codegen.terms import hidden
from tilewise.dtypes import F32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Kernel, Let, Statement, operands
from tilewise.ir.passes import Pass
from tilewise.ir.statements import expressions, replaced
from tilewise.targets.limits import GpuLimits, WgslLimits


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


@Pass.PROPAGATE_NAN()
def propagate_nan(kernel: Kernel, limits: GpuLimits) -> Kernel:
    """Builds `min` and `max` that propagate NaN from ones that may drop it.

    A network of them is NaN exactly when one of its inputs is. So the network runs bare, and only
    what leaves it is patched: a median tests its window once, not at every comparison.
    """
    needed = any(map(_is_extreme, expressions(kernel.body)))
    return _Extremes().rewrite(kernel) if needed else kernel


class _Rounding(Rewriter):
    def __init__(self, keep_products: bool) -> None:
        super().__init__()
        self.keep_products = keep_products

    def _rounded(self, value: Expr) -> Expr:
        return hidden(value) if self.definitions.get(value, value).op == "mul" else value

    def rule(self, expr: Expr) -> Expr:
        args = expr.args
        if expr.op in ("quot", "rem") and args[1].op == "const" and args[1].attr == 0:
            return args[0]  # any result will do, but a compile error will not
        if expr.op == "rem" and min(args[0].bounds[0], args[1].bounds[0]) < 0:
            # Vulkan leaves the remainder of a negative number undefined.
            return build.sub(args[0], build.mul(build.quot(*args), args[1]))
        if (
            expr.op not in ("load", "vector", "indices")
            and args
            and all(a.op == "const" for a in args)
        ):
            # WGSL evaluates constants while compiling, and fails on an overflow or a NaN.
            first = build.variable("t", args[0].dtype)
            self.emit(Let(first, args[0]))
            return build.with_args(expr, (first, *args[1:]))
        if self.keep_products and expr.op in ("add", "sub") and expr.dtype is F32:
            return build.with_args(expr, tuple(map(self._rounded, args)))
        return expr


@Pass.ROUND_AS_WRITTEN()
def round_as_written(kernel: Kernel, limits: WgslLimits) -> Kernel:
    """Stops a WGSL compiler from folding constants, and from contracting multiply-adds."""
    return _Rounding(keep_products=not limits.native_maths).rewrite(kernel)
