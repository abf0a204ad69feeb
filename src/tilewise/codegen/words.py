"""The printer for shading languages whose types are all 32-bit words.

An 8- or 16-bit integer is held in a word, a float16 as its bits, and a 64-bit integer as a pair.
"""

import abc

import numpy as np

from tilewise.codegen import bits, int64, maths
from tilewise.codegen.clike import HELPER_CALL, Helper
from tilewise.codegen.shader import ShaderPrinter
from tilewise.codegen.terms import Procedure, Term, TermFunction
from tilewise.dtypes import BOOL, F16, F32, I8, I16, I32, U8, U16, U32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.targets.limits import WgslLimits

_NATIVE = frozenset("sqrt exp exp2 log log2 sin cos tan asin acos atan sinh cosh".split())
"""The functions that each such language has for float32, accurate to as few as 11 bits."""
HELD_AS = {U8: U32, U16: U32, F16: U32, I8: I32, I16: I32}
_BY_BITS: dict[str, TermFunction] = {"isnan": bits.is_nan, "fmod": bits.fmod}


def _round_to_half(x: Term) -> Term:
    half = bits.to_half(x)
    return Procedure(half.body, half.to(F32))


_ROUND_TO_HALF = Helper("roundToHalf", _round_to_half)


class WordPrinter(ShaderPrinter):
    limits: WgslLimits

    @abc.abstractmethod
    def reinterpret(self, value: Expr, dtype: DType) -> str:
        """A call that takes the bits of `value` as `dtype`, which is held in another type."""

    @abc.abstractmethod
    def from_half(self, value: Expr) -> str:
        """The float32 that a float16's bits stand for."""

    def literal(self, value: float, dtype: DType) -> str:
        if dtype is F16:
            return f"{np.float16(value).view(np.uint16):#06x}u"
        if self.limits.is_pair(dtype):
            words = (f"{int(value) >> shift & U32.limits[1]}u" for shift in (0, 32))
            return self.call(self.type(dtype), *words)
        if dtype is U32 and self.is_export and value >= 1 << 12 and value % 100:  # likely a mask
            return f"{int(value):#x}u"
        if dtype is F32 and abs(value) == np.finfo(np.float32).max:
            return f"{value}{self.suffixes[F32]}"  # its shortest spelling lies just past the range
        return super().literal(value, dtype)

    def increment(self, variable: Expr, step: Expr) -> str:
        if self.limits.is_pair(variable.dtype):
            return f"{self.name(variable)} = {self.text(build.add(variable, step))}"
        return super().increment(variable, step)

    def formula(self, expr: Expr) -> TermFunction | None:
        op, dtype = expr.op, expr.dtype
        if not self.limits.has_int64 and (emulated := int64.formula(expr)):
            return emulated
        if op == "cast" and dtype is F16 and expr.args[0].dtype is F32:
            return bits.to_half
        if dtype is F32 and self.limits.native_maths and op in _NATIVE:
            return None
        return _BY_BITS.get(op) or maths.FORMULAS.get(op) or super().formula(expr)

    def takes_vectors(self, expr: Expr, scalar: Expr) -> bool:
        kinds = {each.dtype for each in (expr, *expr.args)}
        if any(each.size == 8 for each in kinds) or (expr.op == "cast" and F16 in kinds):
            return False
        return expr.op in self.on_vectors and self.formula(scalar) is None

    def _text(self, expr: Expr) -> tuple[str, int]:
        half = expr.args[0] if self.is_export and expr.op == "cast" else None
        if (
            half
            and half.op == "cast"
            and (expr.dtype, half.dtype, half.args[0].dtype) == (F32, F16, F32)
        ):
            expr = node(HELPER_CALL, F32, half.args, _ROUND_TO_HALF)
        return super()._text(expr)

    def special(self, expr: Expr) -> str | None:
        args, dtype = expr.args, expr.dtype
        if not args or expr.op == "load":
            return None
        if (call := super().special(expr)) is not None:
            return call
        match expr.op:
            case "unpack":
                return f"{self.atom(args[0])}.{'xy'[expr.attr[1]]}"
            case "pack":
                return self.call(self.type(dtype), *args)
            case "cast":
                return self._cast(args[0], dtype)
            case "bitcast" if self.type(dtype) == self.type(args[0].dtype):
                return self.atom(args[0])
            case "bitcast":
                return self.reinterpret(args[0], dtype)
            case "ne" if args[0].dtype.is_float:  # `!=` may be false for NaN
                return self.atom(node("not", BOOL, (node("eq", BOOL, args),)))
            case "neg" if dtype.kind == "u":
                return self.atom(node("sub", dtype, (build.const(0, dtype), *args)))
        return None

    def _cast(self, value: Expr, target: DType) -> str | None:
        source, kind = value.dtype, self.type(target, value.lanes)
        if source is F16:
            return (
                self.from_half(value) if target is F32 else self.call(kind, self.from_half(value))
            )
        if target is F16:
            return self.atom(Term(value).to(F32).to(F16).expr)
        if target.size < 4 and not source.is_float:
            return self.atom(_wrapped(value, target))
        if self.type(target) == self.type(source):
            return self.atom(value)
        if self.limits.is_pair(target):
            return self.call(kind, build.cast(value, U32), "0u")
        if self.limits.is_pair(source):
            low = f"{self.atom(value)}.x"
            return low if target is U32 else self.call(kind, low)
        return None


def _wrapped(value: Expr, narrow: DType) -> Expr:
    """The word that holds `value` as a `narrow` integer."""
    held = HELD_AS[narrow]
    word = Term(value) if value.dtype is held else Term(value).to(held)
    if narrow.holds(value.bounds):
        return word.expr
    spare = held.bits - narrow.bits
    return (word & narrow.limits[1] if held is U32 else (word << spare) >> spare).expr
