"""Keeping a WGSL compiler from computing otherwise than as written."""

from tilewise.codegen.rewrites.rewriter import Rewriter
from tilewise.dtypes import F32, U32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Kernel, Let

ZERO = build.variable("zero", U32)
"""A uniform. The shader compiler cannot see through what is combined with it."""


def hidden(value: Expr) -> Expr:
    """The same float, which can no longer be merged with the arithmetic that follows."""
    bits = build.bitcast(value, value.dtype.unsigned)
    return build.bitcast(build.bit_xor(bits, build.cast(ZERO, bits.dtype)), value.dtype)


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
        if expr.op not in ("load", "vector") and args and all(a.op == "const" for a in args):
            # WGSL evaluates constants while compiling, and fails on an overflow or a NaN.
            first = build.variable("t", args[0].dtype)
            self.emit(Let(first, args[0]))
            return build.with_args(expr, (first, *args[1:]))
        if self.keep_products and expr.op in ("add", "sub") and expr.dtype is F32:
            return build.with_args(expr, tuple(map(self._rounded, args)))
        return expr


def round_as_written(kernel: Kernel, keep_products: bool) -> Kernel:
    """`keep_products` stops a multiplication from being fused with the addition that uses it."""
    return _Rounding(keep_products).rewrite(kernel)
