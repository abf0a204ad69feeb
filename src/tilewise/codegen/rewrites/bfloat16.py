"""Holds each bfloat16 as a 16-bit integer: the upper half of the float32 of the same value."""

import dataclasses
from typing import Any

from tilewise import bfloat16
from tilewise.codegen.rewrites import Rewriter
from tilewise.dtypes import BF16, F32, F64, U16, U32
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Buffer, Kernel, Statement
from tilewise.ir.passes import Pass, expansions
from tilewise.ir.statements import expressions, replaced
from tilewise.targets.limits import CpuLimits

_MOVING = frozenset("load select lane vector shuffle splat permute pack unpack".split())
"""The operations that take no notice of what their elements' bits mean."""
_QUIET = 1 << 22


def _widened(bits: Expr) -> Expr:
    if bits.op == "unpack" and bits.attr[1]:  # already the upper half of its word
        return build.bitcast(build.bit_and(bits.args[0], 0xFFFF0000), F32)
    word = bits.args[0] if bits.op == "unpack" else build.cast(bits, U32)
    return build.bitcast(build.shl(word, 16), F32)


def _rounded(single: Expr) -> Expr:
    """Rounds a float32 to nearest even. A NaN's digits could carry, or all be dropped."""
    word = build.bitcast(single, U32)
    carried = build.add(build.add(word, build.bit_and(build.shr(word, 16), 1)), 0x7FFF)
    word = build.select(build.isnan(single), build.bit_or(word, _QUIET), carried)
    return build.cast(build.shr(word, 16), U16)


def _as_single(value: Expr) -> Expr:
    """A float32 that rounds to the same bfloat16 as `value` does."""
    if value.dtype is F64:
        return expansions.double_to_odd_single(value)
    if value.dtype.is_integer:
        return expansions.integer_to_odd_single(value)
    return build.cast(value, F32)


class _Bits(Rewriter):
    """A rewritten bfloat16 is a `bitcast` of its bits, until whatever uses it takes that off."""

    def __init__(self, kernel: Kernel, limits: Any, has_conversion: bool) -> None:
        super().__init__()
        self.has_conversion = has_conversion
        self.shares_operands = isinstance(limits, CpuLimits)
        self.variables: dict[Expr, Expr] = {}
        for each in (*kernel.parameters, *kernel.scratch):
            if isinstance(each, Buffer) and each.dtype is BF16:
                self.buffers[each] = dataclasses.replace(each, dtype=U16)

    def bits(self, expr: Expr) -> Expr:
        """The bits of a bfloat16. Any other value is returned as it is."""
        if expr.dtype is not BF16:
            return expr
        if expr.op == "const":
            return build.const(bfloat16.bits_of(expr.attr), U16)
        if expr.op == "var" and expr not in self.variables:
            self.variables[expr] = build.variable(expr.attr.name, U16, expr.lanes)
        return self.variables.get(expr) or build.bitcast(expr, U16)

    def narrowed(self, value: Expr) -> Expr:
        single = _as_single(value)
        if self.has_conversion:
            return node("cast", BF16, (single,))
        return build.bitcast(_rounded(single), BF16)

    def rule(self, expr: Expr) -> Expr:
        args, attr, is_bfloat = expr.args, expr.attr, expr.dtype is BF16
        is_retyped = expr.op == "load" and attr in self.buffers
        if not args or not (is_bfloat or is_retyped or any(a.dtype is BF16 for a in args)):
            return expr
        if expr.op == "bitcast":
            return build.bitcast(self.bits(args[0]), expr.dtype)
        if expr.op in _MOVING:
            if expr.op in ("load", "pack", "unpack"):
                attr = self.buffers[attr] if is_retyped else (U16, attr[1]) if is_bfloat else U16
            dtype = U16 if is_bfloat else expr.dtype
            moved = node(expr.op, dtype, tuple(map(self.bits, args)), attr, expr.lanes)
            return build.bitcast(moved, expr.dtype)
        args = tuple(_widened(self.bits(a)) if a.dtype is BF16 else a for a in args)
        if expr.op == "cast":
            return self.narrowed(args[0]) if is_bfloat else build.cast(args[0], expr.dtype)
        wide = node(expr.op, expr.dtype.arithmetic if is_bfloat else expr.dtype, args, attr)
        return self.narrowed(wide) if is_bfloat else wide

    def statement(self, statement: Statement) -> None:
        fields: dict[str, object] = {}
        for name, value in vars(statement).items():
            if isinstance(value, Expr) and value.dtype is BF16:
                fields[name] = self.bits(value)
            elif isinstance(value, Buffer) and value in self.buffers:
                fields[name] = self.buffers[value]
        (self.append if self.shares_operands else self.emit)(replaced(statement, **fields))


@Pass.LOWER_BFLOAT16()
def _lowered(kernel: Kernel, limits: Any, has_conversion: bool) -> Kernel:
    return _Bits(kernel, limits, has_conversion).rewrite(kernel)


def lower_bfloat16(kernel: Kernel, limits: Any, has_conversion: bool = False) -> Kernel:
    """With `has_conversion`, the printer is left each `cast` from float32, inside a `bitcast`."""
    parts = (*kernel.parameters, *kernel.scratch, *expressions(kernel.body))
    has_any = any(each.dtype is BF16 for each in parts)
    return _lowered(kernel, limits, has_conversion) if has_any else kernel
