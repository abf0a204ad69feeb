"""Passes that pin down arithmetic which shading languages leave to their compilers."""

import math
from collections.abc import Collection, Iterator

from tilewise.codegen.rewrites import Rewriter
from tilewise.codegen.terms import hidden
from tilewise.dtypes import F32, F64
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.kernel import Assign, Kernel, Let, Statement, operands, statements
from tilewise.ir.passes import Pass
from tilewise.ir.statements import expressions, replaced
from tilewise.ir.traverse import walk
from tilewise.targets.limits import GpuLimits, WgslLimits

_SUMS = frozenset(("add", "sub"))
_COMPARISONS = frozenset(("lt", "le", "eq", "ne"))
_ARITHMETIC = _SUMS | _COMPARISONS | MATHS | {"mul", "div", "fma", "fmod", "isnan", "cast"}
_LARGEST_INVERTIBLE = 2.0**126
"""The reciprocal of a larger float32 is subnormal, which a GPU may take for 0."""
_CANCELLING_DEPTH = 3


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
    def __init__(self, keep_products: bool, splits_fma: bool) -> None:
        super().__init__()
        self.keep_products, self.splits_fma = keep_products, splits_fma

    def _is_product(self, value: Expr) -> bool:
        """A change of sign does not stop a driver from fusing one."""
        value = self.definitions.get(value, value)
        return self._is_product(value.args[0]) if value.op == "neg" else value.op == "mul"

    def _rounded(self, value: Expr) -> Expr:
        return hidden(value) if self._is_product(value) else value

    def statement(self, statement: Statement) -> None:
        if self.keep_products and isinstance(statement, Assign) and statement.value.dtype is F32:
            # An unrolled loop may add it in the next iteration.
            statement = replaced(statement, value=self._rounded(statement.value))
        super().statement(statement)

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
        if self.keep_products and self.splits_fma and expr.op == "fma" and expr.dtype is F32:
            # A driver that makes it a product and a sum goes on to regroup a chain of them.
            return build.with_args(expr, (*args[:2], hidden(args[2])))
        return expr


def _signed_terms(
    expr: Expr, values: dict[Expr, Expr], sign: int = 1, depth: int = _CANCELLING_DEPTH
) -> Iterator[tuple[Expr | float, int]]:
    """What `expr` adds and subtracts, and what those in turn do."""
    if expr.op == "const":
        yield abs(expr.attr), -sign if expr.attr < 0 else sign
        return
    yield expr, sign
    expr = values.get(expr, expr)
    yield expr, sign
    if depth and expr.op in (*_SUMS, "neg"):
        *first, last = expr.args
        for each in first:
            yield from _signed_terms(each, values, sign, depth - 1)
        yield from _signed_terms(last, values, sign if expr.op == "add" else -sign, depth - 1)


def _measures_rounding(kernel: Kernel) -> bool:
    """Whether a sum holds some term with both signs, as `(total + x) - total` does.

    That is done for its rounding error, which a compiler that cancels the terms would lose.
    """
    values: dict[Expr, Expr] = {}
    for statement in statements(kernel.body):
        for expr in walk(operands(statement).values()):
            if expr.op in _SUMS and expr.dtype.is_float:
                terms = set(_signed_terms(expr, values))
                if any((term, -sign) in terms for term, sign in terms):
                    return True
        if isinstance(statement, Let | Assign) and statement.value.op != "const":
            values[statement.variable] = statement.value
        elif isinstance(statement, Assign):
            values.pop(statement.variable, None)
    return False


def _opaque(value: Expr) -> Expr:
    return build.call("opaque", value)


class _Isolation(Rewriter):
    """Makes the operands of float operations opaque, so that no identity can be applied to them."""

    def __init__(self, ops: Collection[str]) -> None:
        super().__init__()
        self.ops = ops

    def rule(self, expr: Expr) -> Expr:
        if expr.op not in self.ops or expr.args[0].dtype not in (F32, F64) or expr.lanes > 1:
            return expr
        args = [*map(_opaque, expr.args[:2]), *expr.args[2:]]  # nothing regroups `fma`
        return self.isolated(expr, args)

    def isolated(self, expr: Expr, args: list[Expr]) -> Expr:
        return build.with_args(expr, tuple(args))


class _FastMaths(_Isolation):
    """Also keeps what a compiler loses by taking floats to be finite."""

    def isolated(self, expr: Expr, args: list[Expr]) -> Expr:
        if expr.op in ("sub", "div"):  # or `x - x` would be 0, even for NaN
            args[1] = _opaque(args[1])
        whole = super().isolated(expr, args)
        if expr.op not in _COMPARISONS:
            return whole
        pairs = zip(args, expr.args, strict=True)
        tested = (each for each, bare in pairs if bare.op != "const" or math.isnan(bare.attr))
        is_unordered = build.any_of(map(build.isnan, tested))
        if expr.op == "ne":
            return build.bit_or(whole, is_unordered)
        return build.bit_and(whole, build.invert(is_unordered))


class _Quotients(Rewriter):
    """A GPU multiplies by the reciprocal, so a huge divisor and its dividend are scaled down."""

    def rule(self, expr: Expr) -> Expr:
        if expr.op != "div" or expr.attr == "native" or expr.dtype is not F32 or expr.lanes > 1:
            return expr
        divisor = self.definitions.get(expr.args[1], expr.args[1])
        is_small = divisor.op == "const" and abs(divisor.attr) <= _LARGEST_INVERTIBLE
        if is_small or (divisor.op == "cast" and not divisor.args[0].dtype.is_float):
            return expr
        is_huge = build.lt(_LARGEST_INVERTIBLE, build.absolute(expr.args[1]))
        scale = build.select(is_huge, build.const(0.25, F32), 1.0)
        return build.with_args(expr, tuple(build.mul(each, scale) for each in expr.args))


@Pass.ROUND_AS_WRITTEN()
def round_as_written(kernel: Kernel, limits: WgslLimits) -> Kernel:
    """Stops a WGSL compiler from folding constants, and from contracting multiply-adds.

    Hiding operands costs an instruction each. So the order of all arithmetic, and NaN in
    comparisons, are guarded only under fast maths; elsewhere, only sums whose order is their point.
    """
    if limits.has_fast_maths or not limits.native_maths:
        kernel = _Quotients().rewrite(kernel)
    if limits.has_fast_maths:
        kernel = _FastMaths(_ARITHMETIC).rewrite(kernel)
    elif not limits.has_precise and _measures_rounding(kernel):
        kernel = _Isolation(_SUMS).rewrite(kernel)
    return _Rounding(not limits.native_maths, splits_fma=not limits.has_fma).rewrite(kernel)
