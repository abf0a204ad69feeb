"""Expressions as LLVM instructions."""

import itertools
from collections.abc import Callable, Sequence

from tilewise.codegen.llvm import vector_maths
from tilewise.codegen.llvm.writer import ModuleWriter, constant, suffix_of, type_of
from tilewise.codegen.terms import Term
from tilewise.dtypes import BOOL, F16, F32, F64, I64, DType
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.kernel import Buffer
from tilewise.ir.passes import expansions
from tilewise.targets.limits import CpuLimits

# By operation: for floats, for signed integers, and for unsigned ones.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "quot": ("", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    "min": ("", "smin", "umin"),
    "max": ("", "smax", "umax"),
    "abs": ("fabs", "abs", "abs"),
    "popcount": ("", "ctpop", "ctpop"),
    "rint": ("roundeven", "", ""),
    **{op: (op, "", "") for op in ("fma", "sqrt", "floor", "ceil", "trunc")},
}
_X86_ELEMENTS, _X86_FLOATS = {1: "qi", 2: "hi", 4: "d"}, 16


def _column(dtype: DType) -> int:
    return 0 if dtype.is_float else 1 if dtype.kind == "i" else 2


def _expansion(expr: Expr) -> Callable[[Expr], Expr] | None:
    if expr.op == "saturate":
        return expansions.saturate
    if expr.op in ("min", "max") and expr.dtype.is_float:
        return expansions.float_extreme
    if expr.op in ("quot", "rem") and expr.attr is None:
        divisor = expr.args[1]
        trusted = divisor.op == "const" or expr.lanes == 1
        return None if trusted and divisor.bounds[0] > 0 else expansions.safe_division
    if expr.op == "cast" and expr.dtype is F16 and expr.args[0].dtype is F64:
        return expansions.double_to_half
    if expr.op in vector_maths.INLINE and expr.dtype is F32:
        return lambda expr: vector_maths.FORMULAS[expr.op](Term(expr.args[0])).expr
    return None


class Expressions(ModuleWriter):
    def __init__(self, limits: CpuLimits) -> None:
        super().__init__()
        self.limits = limits
        self.mutable: dict[Expr, str] = {}
        self.sums: dict[Expr, list[tuple[int, str]]] = {}
        """The terms of the variables that are sums."""

    def value(self, expr: Expr, lanes: int = 0) -> str:
        """`expr`, broadcast to `lanes` if it is a scalar."""
        if expr not in self.values:
            expand = _expansion(expr)
            self.values[expr] = self.value(expand(expr)) if expand else self.compute(expr)
        name = self.values[expr]
        if lanes <= expr.lanes:
            return name
        scalar, vector = type_of(expr.dtype), type_of(expr.dtype, lanes)
        if expr.op == "const":
            return f"splat ({scalar} {name})"
        first = self.emit(f"insertelement {vector} poison, {scalar} {name}, i32 0")
        return self.emit(
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )

    def compute(self, expr: Expr) -> str:
        op, args, lanes = expr.op, expr.args, expr.lanes
        kind = type_of(expr.dtype, lanes)
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][_column(args[0].dtype)]
            return self.emit(
                f"{instruction} {self.typed(args[0], lanes)}, {self.value(args[1], lanes)}"
            )
        if op in _INTRINSICS:
            name = _INTRINSICS[op][_column(expr.dtype)]
            typed = [self.typed(arg, lanes) for arg in args] + ["i1 false"] * (name == "abs")
            return self.call(f"llvm.{name}.{suffix_of(expr.dtype, lanes)}", kind, *typed)
        if op in vector_maths.FORMULAS and expr.attr != "native":
            return vector_maths.call_formula(self, expr)
        if op in MATHS or op == "fmod":
            return vector_maths.call_c_library(self, expr)
        match op:
            case "const":
                return constant(expr)
            case "var":
                return self.named.get(expr) or self.emit(f"load {kind}, ptr {self.mutable[expr]}")
            case "builtin":
                group = self.named[expr.attr]
                return group if expr.dtype is I64 else self.emit(f"trunc i64 {group} to {kind}")
            case "load":
                return self.load(expr)
            case "neg" if expr.dtype.is_float:
                return self.emit(f"fneg {self.typed(args[0])}")
            case "neg":
                return self.emit(f"sub {kind} zeroinitializer, {self.value(args[0])}")
            case "not":
                return self.emit(
                    f"xor {self.typed(args[0])}, {self.value(build.const(-1, expr.dtype), lanes)}"
                )
            case "isnan":
                return self.emit(f"fcmp uno {self.typed(args[0])}, zeroinitializer")
            case "select":
                choices = ", ".join(self.typed(arg, lanes) for arg in args[1:])
                return self.emit(f"select {self.typed(args[0], lanes)}, {choices}")
            case "cast":
                return self.cast(args[0], expr.dtype)
            case "bitcast":
                return self.emit(f"bitcast {self.typed(args[0])} to {kind}")
            case "splat":
                return self.value(args[0], lanes)
            case "vector":
                return f"<{', '.join(self.typed(arg) for arg in args)}>"
            case "lane":
                return self.emit(f"extractelement {self.typed(args[0])}, i32 {expr.attr}")
            case "shuffle":
                return self.shuffle(args, expr.attr)
            case "permute":
                low, high, index = map(self.typed, args)
                name = f"llvm.x86.avx512.vpermi2var.{_X86_ELEMENTS[expr.dtype.size]}.512"
                return self.call(name, kind, low, index, high)
            case "scale":
                return self.scale(*args)
            case "any":
                reduce = f"llvm.vector.reduce.or.{suffix_of(BOOL, args[0].lanes)}"
                return self.call(reduce, "i1", self.typed(args[0]))
        raise AssertionError(f"{op} cannot run on the CPU")

    def scale(self, value: Expr, power: Expr) -> str:
        if value.lanes != _X86_FLOATS or not self.limits.has_scaling:
            return self.value(vector_maths.scale(Term(value), Term(power)).expr)
        typed = self.typed(value), self.typed(power), self.typed(value), "i16 -1", "i32 4"
        return self.call("llvm.x86.avx512.mask.scalef.ps.512", type_of(F32, value.lanes), *typed)

    def cast(self, value: Expr, target: DType) -> str:
        source = value.dtype
        if source.is_float:
            widening = "fpext" if target.size > source.size else "fptrunc"
            how = widening if target.is_float else "fptosi" if target.kind == "i" else "fptoui"
        elif target.is_float:
            how = "sitofp" if source.kind == "i" else "uitofp"
        elif source.size == target.size and source is not BOOL:
            return self.value(value)
        else:
            how = "trunc" if target.size < source.size else "sext" if source.kind == "i" else "zext"
        return self.emit(f"{how} {self.typed(value)} to {type_of(target, value.lanes)}")

    def shuffle(self, args: Sequence[Expr], picks: Sequence[int]) -> str:
        dtype, lanes = args[0].dtype, args[0].lanes
        parts = [self.value(arg) for arg in args]

        def two(first: str, second: str, chosen: Sequence[int]) -> str:
            kind, mask = type_of(dtype, lanes), ", ".join(f"i32 {each}" for each in chosen)
            return self.emit(
                f"shufflevector {kind} {first}, {kind} {second}, <{len(chosen)} x i32> <{mask}>"
            )

        while len(parts) > 2:
            pairs = itertools.zip_longest(parts[::2], parts[1::2], fillvalue="poison")
            parts = [two(first, second, range(2 * lanes)) for first, second in pairs]
            lanes *= 2
        return two(parts[0], parts[1] if parts[1:] else "poison", picks)

    def terms(self, index: Expr) -> list[tuple[int, str]]:
        """The terms that add up to `index`, each with how late in an address it is best added."""
        if index.op == "add" and index.lanes == 1:
            return [term for arg in index.args for term in self.terms(arg)]
        lateness = 2 if index.op == "const" else int(index.op == "load" or index.lanes > 1)
        return self.sums.get(index) or [(lateness, self.typed(index))]

    def address(self, buffer: Buffer, index: Expr) -> str:
        """One step for each term of `index`, so that addressing modes can absorb them."""
        address = self.named[buffer]
        for _, term in sorted(self.terms(index), key=lambda each: each[0]):
            address = self.emit(f"getelementptr {type_of(buffer.dtype)}, ptr {address}, {term}")
        return address

    def masked(self, buffer: Buffer, index: Expr, value: Expr, mask: Expr | None) -> list[str]:
        """A masked access's, gather's or scatter's suffix, address, alignment and mask."""
        lanes = value.lanes
        pointer, suffix = ("ptr", "p0") if index.lanes == 1 else (f"<{lanes} x ptr>", f"v{lanes}p0")
        address = f"{pointer} {self.address(buffer, index)}"
        operands = address, f"i32 {buffer.dtype.size}", self.typed(mask or build.TRUE, lanes)
        return [f"{suffix_of(value.dtype, lanes)}.{suffix}", *operands]

    def load(self, expr: Expr) -> str:
        buffer, (index, *mask) = expr.attr, expr.args
        kind = type_of(expr.dtype, expr.lanes)
        if index.lanes == 1 and not mask:
            address = self.address(buffer, index)
            return self.emit(f"load {kind}, ptr {address}, align {buffer.dtype.size}")
        suffix, *operands = self.masked(buffer, index, expr, mask[0] if mask else None)
        name = f"llvm.masked.{'load' if index.lanes == 1 else 'gather'}.{suffix}"
        return self.call(name, kind, *operands, f"{kind} zeroinitializer")
