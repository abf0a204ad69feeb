"""CPU kernels as LLVM IR.

The entry point is `i32 (ptr parameters, ptr scratch, ptr counter, i64 most)`. It takes up to
`most` tasks by advancing the shared counter, and returns whether any may be left. The parameters
end with the number of tasks on each of three axes.
"""

import itertools
import struct
from collections.abc import Callable, Sequence

from tilewise.codegen import cpu_maths
from tilewise.codegen.formula import Term
from tilewise.codegen.names import entry_name
from tilewise.codegen.rewrites.rounding import ZERO
from tilewise.dtypes import BOOL, F16, F32, F64, I64, DType
from tilewise.ir import build, expansions
from tilewise.ir.expr import MATHS, Expr, Op, node
from tilewise.ir.kernel import (
    Assign,
    Break,
    Buffer,
    Fence,
    For,
    Forever,
    If,
    Kernel,
    Let,
    Prefetch,
    Statement,
    Store,
)
from tilewise.ir.limits import CpuLimits
from tilewise.ir.packing import packing, scratch_offsets

GRID = tuple(build.variable(f"tasks_{axis}", I64) for axis in "xyz")

_ENTRY_PARAMETERS = "ptr %parameters, ptr %scratch, ptr %counter, i64 %most"
_FLOAT_TYPES = {F16: "half", F32: "float", F64: "double"}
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
_FLOAT32_MATHS = {
    "exp": expansions.exp,
    "exp2": expansions.exp2,
    **dict.fromkeys(("log", "log2", "log10"), expansions.log),
}


def source(kernel: Kernel, limits: CpuLimits) -> str:
    return _Emitter(kernel).module()


def _type(dtype: DType, lanes: int = 1) -> str:
    scalar = _FLOAT_TYPES.get(dtype) or ("i1" if dtype is BOOL else f"i{dtype.bits}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(dtype: DType, lanes: int) -> str:
    scalar = f"f{dtype.bits}" if dtype.is_float else _type(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def _column(dtype: DType) -> int:
    return 0 if dtype.is_float else 1 if dtype.kind == "i" else 2


def _constant(expr: Expr) -> str:
    if expr.dtype.is_float:
        return "0x" + struct.pack(">d", expr.attr).hex()
    return str(expr.attr).lower()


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
    return _FLOAT32_MATHS.get(expr.op) if expr.dtype is F32 else None


class _Emitter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.slots: list[str] = []
        self.declarations: dict[str, str] = {}
        self.counter = itertools.count()
        self.named: dict[object, str] = {ZERO: "0"}
        """Buffers, group numbers and immutable variables."""
        self.mutable: dict[Expr, str] = {}
        self.values: dict[Expr, str] = {}
        """The expressions computed for the statement in hand."""
        self.sums: dict[Expr, list[tuple[int, str]]] = {}
        """The terms of the variables that are sums."""
        self.exits: list[str] = []

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self.counter)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def labels(self, *purposes: str) -> list[str]:
        number = next(self.counter)
        return [f"{purpose}{number}" for purpose in purposes]

    def jump(self, target: str, then_start: str) -> None:
        self.lines.append(f"  br label %{target}\n{then_start}:")

    def branch(self, condition: str, if_true: str, if_false: str) -> None:
        self.lines.append(f"  br i1 {condition}, label %{if_true}, label %{if_false}\n{if_true}:")

    def slot(self, variable: Expr, value: str) -> None:
        kind = _type(variable.dtype, variable.lanes)
        if variable not in self.mutable:
            self.mutable[variable] = f"%slot{next(self.counter)}"
            self.slots.append(f"  {self.mutable[variable]} = alloca {kind}")
        self.lines.append(f"  store {kind} {value}, ptr {self.mutable[variable]}")

    def module(self) -> str:
        parameters = (*self.kernel.parameters, *GRID)
        for parameter, offset in zip(parameters, packing(parameters)[1], strict=True):
            value = self.emit(f"getelementptr i8, ptr %parameters, i64 {offset}")
            if not isinstance(parameter, Buffer):
                value = self.emit(f"load {_type(parameter.dtype)}, ptr {value}, align 1")
            elif parameter.space == "device":
                value = self.emit(f"load ptr, ptr {value}, align 1")
            self.named[parameter] = value
        for buffer, offset in zip(
            self.kernel.scratch, scratch_offsets(self.kernel.scratch), strict=False
        ):
            self.named[buffer] = self.emit(f"getelementptr i8, ptr %scratch, i64 {offset}")
        across, down, layers = (self.named[each] for each in GRID)
        tasks = self.emit(f"mul i64 {self.emit(f'mul i64 {across}, {down}')}, {layers}")
        taken = build.variable("taken", I64)
        self.slot(taken, "0")
        self.jump("next", "next")
        self.branch(self.emit(f"icmp slt i64 {self.value(taken)}, %most"), "take", "pause")
        self.slot(taken, self.emit(f"add i64 {self.value(taken)}, 1"))
        task = self.emit("atomicrmw add ptr %counter, i64 1 monotonic")
        self.branch(self.emit(f"icmp slt i64 {task}, {tasks}"), "work", "done")
        for axis, extent in enumerate((across, down, layers)):
            self.named["group", axis] = self.emit(f"urem i64 {task}, {extent}")
            task = self.emit(f"udiv i64 {task}, {extent}")
        self.block(self.kernel.body)
        self.jump("next", "pause")
        self.lines.append("  ret i32 1\ndone:\n  ret i32 0")
        heading = f"define i32 @{entry_name(self.kernel.name)}({_ENTRY_PARAMETERS}) #0 {{"
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        parts = (*self.declarations.values(), heading, *self.slots, *self.lines, "}", attributes)
        return "\n".join(parts) + "\n"

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self.values = {}
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(variable, value, False):
                if value.op == "add" and value.lanes == 1 and value.dtype.is_integer:
                    self.sums[variable] = self.terms(value)
                self.named[variable] = self.value(value, variable.lanes)
            case Let(variable, value) | Assign(variable, value):
                self.slot(variable, self.value(value, variable.lanes))
            case Store():
                self.store(statement)
            case Prefetch(buffer, index):
                address = self.address(buffer, index)
                self.call("llvm.prefetch.p0", "void", f"ptr {address}", "i32 0", "i32 2", "i32 1")
            case Fence():
                # A label: the one thing, short of a call, that LLVM's scheduler will not cross.
                self.call("llvm.codeview.annotation", "void", "metadata !{}")
            case If(condition, body, otherwise):
                yes, no, end = self.labels("then", "else", "endif")
                self.branch(self.value(condition), yes, no)
                self.block(body)
                self.jump(end, no)
                self.block(otherwise)
                self.jump(end, end)
            case For(variable, start, stop, step, body):
                head, inside, end = self.labels("for", "body", "endfor")
                limit, kind = self.value(stop), _type(variable.dtype)
                self.slot(variable, self.value(start))
                self.jump(head, head)
                count = self.named[variable] = self.emit(
                    f"load {kind}, ptr {self.mutable[variable]}"
                )
                self.branch(self.emit(f"icmp slt {kind} {count}, {limit}"), inside, end)
                self.loop_body(body, end)
                self.slot(variable, self.emit(f"add nsw {kind} {count}, {self.value(step)}"))
                self.jump(head, end)
            case Forever(body):
                head, end = self.labels("loop", "endloop")
                self.jump(head, head)
                self.loop_body(body, end)
                self.jump(head, end)
            case Break():
                self.jump(self.exits[-1], *self.labels("unreachable"))

    def loop_body(self, body: Sequence[Statement], end: str) -> None:
        self.exits.append(end)
        self.block(body)
        self.exits.pop()

    def call(self, function: str, result: str, *args: str) -> str:
        kinds = ", ".join(
            arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split()[0] for arg in args
        )
        self.declarations.setdefault(function, f"declare {result} @{function}({kinds})")
        instruction = f"call {result} @{function}({', '.join(args)})"
        if result != "void":
            return self.emit(instruction)
        self.lines.append(f"  {instruction}")
        return ""

    def typed(self, expr: Expr, lanes: int = 0) -> str:
        return f"{_type(expr.dtype, lanes or expr.lanes)} {self.value(expr, lanes)}"

    def value(self, expr: Expr, lanes: int = 0) -> str:
        """`expr`, broadcast to `lanes` if it is a scalar."""
        if expr not in self.values:
            expand = _expansion(expr)
            self.values[expr] = self.value(expand(expr)) if expand else self.compute(expr)
        name = self.values[expr]
        if lanes <= expr.lanes:
            return name
        scalar, vector = _type(expr.dtype), _type(expr.dtype, lanes)
        if expr.op == "const":
            return f"splat ({scalar} {name})"
        first = self.emit(f"insertelement {vector} poison, {scalar} {name}, i32 0")
        return self.emit(
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )

    def compute(self, expr: Expr) -> str:
        op, args, lanes = expr.op, expr.args, expr.lanes
        kind = _type(expr.dtype, lanes)
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][_column(args[0].dtype)]
            return self.emit(
                f"{instruction} {self.typed(args[0], lanes)}, {self.value(args[1], lanes)}"
            )
        if op in _INTRINSICS:
            name = _INTRINSICS[op][_column(expr.dtype)]
            given = [self.typed(arg, lanes) for arg in args] + ["i1 false"] * (name == "abs")
            return self.call(f"llvm.{name}.{_suffix(expr.dtype, lanes)}", kind, *given)
        if op in cpu_maths.FORMULAS and expr.attr != "native":
            return self.call_formula(expr)
        if op in MATHS or op == "fmod":
            return self.call_c_library(expr)
        match op:
            case "const":
                return _constant(expr)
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
            case "any":
                reduce = f"llvm.vector.reduce.or.{_suffix(BOOL, args[0].lanes)}"
                return self.call(reduce, "i1", self.typed(args[0]))
        raise AssertionError(f"{op} cannot run on the CPU")

    def cast(self, value: Expr, target: DType) -> str:
        own = value.dtype
        if own.is_float:
            widening = "fpext" if target.size > own.size else "fptrunc"
            how = widening if target.is_float else "fptosi" if target.kind == "i" else "fptoui"
        elif target.is_float:
            how = "sitofp" if own.kind == "i" else "uitofp"
        elif own.size == target.size and own is not BOOL:
            return self.value(value)
        else:
            how = "trunc" if target.size < own.size else "sext" if own.kind == "i" else "zext"
        return self.emit(f"{how} {self.typed(value)} to {_type(target, value.lanes)}")

    def shuffle(self, args: Sequence[Expr], picks: Sequence[int]) -> str:
        dtype, lanes = args[0].dtype, args[0].lanes
        parts = [self.value(arg) for arg in args]

        def two(first: str, second: str, chosen: Sequence[int]) -> str:
            kind, mask = _type(dtype, lanes), ", ".join(f"i32 {each}" for each in chosen)
            return self.emit(
                f"shufflevector {kind} {first}, {kind} {second}, <{len(chosen)} x i32> <{mask}>"
            )

        while len(parts) > 2:
            pairs = itertools.zip_longest(parts[::2], parts[1::2], fillvalue="poison")
            parts = [two(first, second, range(2 * lanes)) for first, second in pairs]
            lanes *= 2
        return two(parts[0], parts[1] if parts[1:] else "poison", picks)

    def call_own(
        self, name: str, expr: Expr, operands: Sequence[Expr], body: Callable[[list[str]], str]
    ) -> str:
        """A function of this module, so that each use is a single call. `body` writes it."""
        kind = _type(expr.dtype, expr.lanes)
        given = [self.typed(arg, expr.lanes) for arg in operands]
        if name not in self.declarations:
            outer, self.lines, self.values = (self.lines, self.values), [], {}
            names = [f"%operand{n}" for n in range(len(given))]
            result = body(names)
            parameters = ", ".join(f"{kind} {each}" for each in names)
            heading = f"define internal {kind} @{name}({parameters}) #0 {{"
            self.declarations[name] = "\n".join(
                (heading, *self.lines, f"  ret {kind} {result}\n}}")
            )
            self.lines, self.values = outer
        return self.call(name, kind, *given)

    def call_formula(self, expr: Expr) -> str:
        """Constant operands, such as an exponent, are folded into it."""
        args = [
            e if e.op == "const" else build.variable("x", e.dtype, expr.lanes) for e in expr.args
        ]

        def body(names: list[str]) -> str:
            self.named.update(zip((each for each in args if each.op == "var"), names, strict=True))
            value = self.value(cpu_maths.FORMULAS[expr.op](*map(Term, args)).expr, expr.lanes)
            return (
                self.mend_far_angles(expr.op, args[0], value)
                if expr.op in cpu_maths.OF_ANGLES
                else value
            )

        constants = (_constant(each) if each.op == "const" else "x" for each in expr.args)
        name = ".".join((expr.op, _suffix(expr.dtype, expr.lanes), *constants))
        return self.call_own(name, expr, [each for each in expr.args if each.op != "const"], body)

    def mend_far_angles(self, op: Op, angle: Expr, value: str) -> str:
        kind, near = (
            _type(angle.dtype, angle.lanes),
            build.variable("near", angle.dtype, angle.lanes),
        )
        self.named[near] = value
        is_far = build.le(cpu_maths.LARGEST_ANGLE[angle.dtype], build.absolute(angle))
        any_far = node("any", BOOL, (is_far,), lanes=1) if angle.lanes > 1 else is_far
        usual, rare = self.labels("near", "far")
        self.branch(self.value(build.invert(any_far)), usual, rare)
        self.lines.append(f"  ret {kind} {value}\n{rare}:")
        return self.value(build.select(is_far, node(op, angle.dtype, (angle,), "native"), near))

    def call_c_library(self, expr: Expr) -> str:
        scalar, kind = _type(expr.dtype), _type(expr.dtype, expr.lanes)
        function = expr.op + "f" * (expr.dtype is F32)
        if expr.lanes == 1:
            return self.call(function, scalar, *map(self.typed, expr.args))

        def lane_by_lane(names: list[str]) -> str:
            result = "poison"
            for lane in range(expr.lanes):
                given = [self.emit(f"extractelement {kind} {name}, i32 {lane}") for name in names]
                one = self.call(function, scalar, *(f"{scalar} {each}" for each in given))
                result = self.emit(f"insertelement {kind} {result}, {scalar} {one}, i32 {lane}")
            return result

        return self.call_own(f"{function}.{expr.lanes}", expr, expr.args, lane_by_lane)

    def terms(self, index: Expr) -> list[tuple[int, str]]:
        """What `index` is the sum of, each with how late in an address it is best added."""
        if index.op == "add" and index.lanes == 1:
            return [term for arg in index.args for term in self.terms(arg)]
        lateness = 2 if index.op == "const" else int(index.op == "load" or index.lanes > 1)
        return self.sums.get(index) or [(lateness, self.typed(index))]

    def address(self, buffer: Buffer, index: Expr) -> str:
        """One step for each term of `index`, so that addressing modes can absorb them."""
        address = self.named[buffer]
        for _, term in sorted(self.terms(index), key=lambda each: each[0]):
            address = self.emit(f"getelementptr {_type(buffer.dtype)}, ptr {address}, {term}")
        return address

    def masked(
        self, buffer: Buffer, index: Expr, lanes: int, mask: Expr | None
    ) -> tuple[str, str, str]:
        """The suffix, address and mask of a masked access, gather or scatter."""
        pointer, suffix = ("ptr", "p0") if index.lanes == 1 else (f"<{lanes} x ptr>", f"v{lanes}p0")
        address = f"{pointer} {self.address(buffer, index)}, i32 {buffer.dtype.size}"
        return (
            f"{_suffix(buffer.dtype, lanes)}.{suffix}",
            address,
            self.typed(mask or build.TRUE, lanes),
        )

    def load(self, expr: Expr) -> str:
        buffer, (index, *mask) = expr.attr, expr.args
        kind = _type(expr.dtype, expr.lanes)
        if index.lanes == 1 and not mask:
            return self.emit(
                f"load {kind}, ptr {self.address(buffer, index)}, align {buffer.dtype.size}"
            )
        suffix, address, lanes = self.masked(buffer, index, expr.lanes, mask[0] if mask else None)
        name = f"llvm.masked.{'load' if index.lanes == 1 else 'gather'}.{suffix}"
        return self.call(name, kind, *address.split(", "), lanes, f"{kind} zeroinitializer")

    def store(self, store: Store) -> None:
        buffer, value = store.buffer, self.typed(store.value)
        if store.index.lanes == 1 and store.mask is None:
            address = self.address(buffer, store.index)
            # LLVM would make a blend a masked store, for which a later load must wait.
            old = store.value.args[2] if store.value.op == "select" else None
            is_blend = old is not None and old.op == "load" and old.attr is buffer
            value = f"volatile {value}" if is_blend else value
            self.lines.append(f"  store {value}, ptr {address}, align {buffer.dtype.size}")
            return
        suffix, address, lanes = self.masked(buffer, store.index, store.value.lanes, store.mask)
        name = f"llvm.masked.{'store' if store.index.lanes == 1 else 'scatter'}.{suffix}"
        self.call(name, "void", value, *address.split(", "), lanes)
