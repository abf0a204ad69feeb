"""The printer that every GPU language shares. A dialect subclasses it and fills in the tables.

A printer takes kernels that have been through `legalize`.
"""

import abc
import contextlib
import itertools
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

from tilewise.codegen.legalize import legalize
from tilewise.codegen.names import Names, comment, entry_name, name_constants, with_prefix
from tilewise.codegen.rewrites import Rewriter
from tilewise.codegen.terms import Procedure, Term, TermFunction
from tilewise.dtypes import BOOL, I32, DType
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr, Op, node
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Barrier,
    Break,
    Buffer,
    Comment,
    Constant,
    For,
    Forever,
    Grid,
    If,
    Kernel,
    Let,
    Overrun,
    Prefetch,
    Statement,
    Store,
    lane,
    statements,
    vector,
)
from tilewise.ir.passes.tidy import negated
from tilewise.ir.statements import enforced, expressions, limit_of, orders_device_memory
from tilewise.ir.traverse import walk
from tilewise.targets.limits import GpuLimits

# Each operator with how tightly it binds. Bitwise operands are always bracketed, as WGSL requires.
ATOM, _PREFIX, _PRODUCT, _SUM, _BITS, _COMPARISON, _LOGIC, _CHOICE = range(8, 0, -1)
_INFIX = {
    "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT), "quot": ("/", _PRODUCT), "rem": ("%", _PRODUCT),
    "add": ("+", _SUM), "sub": ("-", _SUM),
    "shl": ("<<", _BITS), "shr": (">>", _BITS),
    "and": ("&", _BITS), "or": ("|", _BITS), "xor": ("^", _BITS),
    "lt": ("<", _COMPARISON), "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON), "ne": ("!=", _COMPARISON),
}  # fmt: skip
_LOGICAL = {"and": ("&&", _LOGIC), "or": ("||", _LOGIC), "xor": ("!=", _COMPARISON)}
ON_VECTORS = frozenset(
    (*_INFIX, *MATHS, *"neg not abs min max fma isnan select cast bitcast popcount".split())
)
_NOT_LANEWISE = frozenset("const var load lane swizzle vector".split())
_WIDTH = 100
_BREAK = re.compile(r"(,|&&|\|\|| [=+*?:-]) ")

HELPER_CALL = cast(Op, "call")
"""An operation for printing only. Its attr is a `Helper`."""


class Helper(NamedTuple):
    """A function that is defined in the source, and computes `formula`."""

    name: str
    formula: TermFunction
    parameters: Sequence[str] = "xyz"


@dataclass(frozen=True, eq=False, repr=False)
class EmbeddedTable(Buffer):
    """A table whose contents are part of the source."""

    values: tuple[float, ...] = ()


def _line_break(text: str, width: int) -> int:
    """Where to break a line, or 0. Shallow nesting wins, to keep a call's arguments together."""
    if len(text) <= width or "\n" in text or "//" in text:
        return 0
    depths = list(itertools.accumulate((c in "([") - (c in ")]") for c in text))
    breaks = [match.end() - 1 for match in _BREAK.finditer(text[: width + 1])]
    return max(breaks, key=lambda at: at - 45 * depths[at] - 30 * (text[at - 1] == "*"), default=0)


def _are_a_pair(one: Statement | None, other: Statement) -> bool:
    """Whether two declarations go together, as x and y or a minimum and a maximum do."""
    if not (isinstance(one, Let) and isinstance(other, Let)):
        return False
    names = {each.variable.attr.name.rpartition("_")[2] for each in (one, other)}
    is_exchange = (one.value.op, other.value.op, one.value.args) == ("min", "max", other.value.args)
    is_alike = (one.value.dtype, one.value.lanes) == (other.value.dtype, other.value.lanes)
    return is_alike and (is_exchange or names in ({"x", "y"}, {"tx", "ty"}, {"row", "column"}))


class Printer(abc.ABC):
    language: ClassVar[str]
    types: ClassVar[Mapping[DType, str]]
    suffixes: ClassVar[Mapping[DType, str]]
    """The suffixes of literals."""
    functions: ClassVar[Mapping[str, str]]
    """What an operation is called, where not by its own name; also `simd_*` and `atomic_*`."""
    builtins: ClassVar[Mapping[str, str]]
    helpers: ClassVar[Mapping[str, str]]
    """Definitions by name, each printed only if it is used. One may use those before it."""
    reserved: ClassVar[frozenset[str]]
    reserved_in_exports: ClassVar[frozenset[str]] = frozenset()
    barrier: ClassVar[str]
    device_barrier: ClassVar[str]
    """The barrier that orders accesses to device memory too."""
    memory_order: ClassVar[tuple[str, ...]] = ()
    """The last arguments of every atomic function."""
    unroll: ClassVar[str] = ""
    """The line that asks for the next loop to be unrolled."""
    overrun = ""
    """The statement that makes the launch fail. Without it, no loop counts towards its limit."""
    short_circuits = True
    """Whether bools are combined with `&&` and `||`."""
    constant_keyword: ClassVar[str] = "const"
    """What declares a constant at file scope."""
    has_saturation: ClassVar[bool] = False
    """Whether one instruction rounds a float to an integer and clamps it."""
    has_declarator_lists: ClassVar[bool] = True
    """Whether one declaration can have several variables."""
    needs_braces: ClassVar[bool] = False
    """Whether even a single statement in an `if` or a loop has braces."""
    on_vectors: ClassVar[frozenset[str]] = ON_VECTORS
    """The operations that take vectors. Any other becomes a function that goes lane by lane."""
    with_scalars: ClassVar[frozenset[str]] = frozenset("add sub mul div quot rem".split())
    """The operations in which a scalar may stand beside a vector."""
    fixed_names: ClassVar[tuple[str, ...]] = ()
    """What the dialect itself may declare at file scope."""

    def __init__(
        self, limits: GpuLimits, *kernels: Kernel, is_export: bool = False, prefix: str = ""
    ) -> None:
        """With a `prefix`, every name at file scope but the kernels' own begins with it."""
        self.limits, self.kernels, self.prefix = limits, kernels, prefix
        self.is_export = is_export
        """Whether the source is for people to read, and for another program to launch."""
        self.kernel = kernels[0]
        """The kernel being printed."""
        taken = {*self.reserved, *self.helpers, *self.functions.values()}
        self.names = Names(taken | self.reserved_in_exports if is_export else taken)
        self._global_names = self.names
        self.generated: dict[str, str] = {}
        """Like `helpers`, but generated while printing."""
        self.lines: list[str] = []
        self.depth = 0
        self.constants = name_constants(kernels) if is_export else {}

    @property
    def entry(self) -> str:
        return entry_name(self.kernel.name)

    def preamble(self) -> str:
        """The text that must come before the helpers."""
        return ""

    def declarations(self) -> None:  # noqa: B027
        """Prints what lies outside the kernels."""

    def footer(self) -> None:  # noqa: B027
        """Prints what follows a kernel's last statement."""

    @abc.abstractmethod
    def heading(self) -> None:
        """Prints up to the kernel's first statement, leaving `depth` at 1."""

    @abc.abstractmethod
    def element(self, buffer: Buffer, index: Expr, dtype: DType, lanes: int) -> str:
        """`lanes` values of `dtype` from `index` on, as something to read or assign."""

    @abc.abstractmethod
    def special(self, expr: Expr) -> str | None:
        """How the dialect writes `expr`, as a call, if not in the common way."""

    def embedded_tables(self) -> list[EmbeddedTable]:
        if not self.is_export:  # only exports have any
            return []
        attrs = (each.attr for kernel in self.kernels for each in expressions(kernel.body))
        return list(dict.fromkeys(each for each in attrs if isinstance(each, EmbeddedTable)))

    def builtin(self, name: str, axis: int) -> str:
        """A position or size that the hardware provides, as an `int`."""
        axes = f".{'xyz'[axis]}" if name in ("thread", "group", "grid") else ""
        return self.call(self.type(I32), self.builtins[name] + axes)

    def simd(self, expr: Expr) -> str:
        """A SIMD-group operation, as a call."""
        return self.call(self.functions[f"simd_{expr.attr}"], *expr.args)

    def atomic(self, operation: str, buffer: Buffer, index: Expr, value: Expr) -> str:
        """A call that makes the update and returns the old value."""
        if operation == "load":
            return self.element(buffer, index, buffer.dtype, 1)
        element = f"&{self.subscripted(buffer, index)}"
        return self.call(self.functions[f"atomic_{operation}"], element, value, *self.memory_order)

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        self.assignment(self.element(buffer, index, value.dtype, value.lanes), value)

    def prefetch(self, buffer: Buffer, index: Expr) -> None:  # noqa: B027
        """Most languages have no such hint."""

    def assignment(self, target: str, value: Expr) -> None:
        text = self.text(value)
        symbol = self.operator(value)
        if self.is_export and value.dtype is not BOOL and symbol in self.updates(value):
            left, right = value.args
            if text.startswith(f"{target} {symbol} ") and self.text(left) == target:
                self.line(f"{target} {symbol}= {self.text(self.beside(right, value))};")
                return
        self.line(f"{target} = {text};")

    def updates(self, value: Expr) -> tuple[str, ...]:
        """The operators that an assignment of `value` can be written with, as in `+=`."""
        return "+", "*", "|", "&", "^"

    def source(self) -> str:
        self.declare_constants()
        self.declarations()
        parts = ["\n".join(self.lines).strip()]
        for kernel in self.kernels:
            self.kernel, self.orders_device_memory = kernel, orders_device_memory(kernel)
            with self.function_scope() as lines:
                self.heading()
                self.outermost_block(self.kernel.body)
                self.footer()
            parts.append("\n".join((*lines, "}")))
        used = {}
        words = set(re.findall(r"\w+", " ".join(parts)))
        for name, definition in reversed([*self.helpers.items(), *self.generated.items()]):
            if name in words or name.startswith("operator"):
                used[name] = definition.strip()
                words.update(re.findall(r"\w+", definition))
        text = "\n\n".join(filter(None, (*reversed(used.values()), *parts)))
        text = self.prefixed(text, used) if self.prefix else text
        return "\n\n".join(filter(None, (self.preamble(), text))) + "\n"

    def prefixed(self, text: str, helpers: Iterable[str]) -> str:
        """`text`, with names at file scope that differ from those of any other export."""
        declared = self._global_names.given(lambda thing: isinstance(thing, Buffer))
        names = (*helpers, *self.fixed_names, *self.constants.values(), *declared)
        return with_prefix(text, self.prefix, names)

    def declare_constants(self) -> None:
        run: list[Expr] = []
        for each in self.constants:
            is_formula = each.attr.value.op != "const"
            if run and (
                len(self.constant_declaration([*run, each])) > _WIDTH
                or is_formula != (run[0].attr.value.op != "const")
            ):
                self.line(self.constant_declaration(run))
                run = []
            run.append(each)
        if run:
            self.line(self.constant_declaration(run))
            self.line("")

    def constant_declaration(self, constants: Sequence[Expr]) -> str:
        listed = (f"{self.name(each)} = {self.text(each.attr.value)}" for each in constants)
        return f"{self.constant_keyword} {self.type(I32)} {', '.join(listed)};"

    def axes(self, buffer: Buffer) -> str:
        """What follows an array's name where it is declared."""
        if isinstance(buffer, Grid):
            return "".join(f"[{self.text(each)}]" for each in buffer.shape)
        return f"[{buffer.length}]"

    def subscripted(self, buffer: Buffer, index: Expr) -> str:
        positions = index.args if index.op == "indices" else (index,)
        return self.name(buffer) + "".join(f"[{self.text(each)}]" for each in positions)

    @contextlib.contextmanager
    def function_scope(self) -> Iterator[list[str]]:
        """Starts a function, whose names are local to it. Yields the list of its lines."""
        outer = self.lines, self.depth, self.names
        self.lines, self.depth, self.names = [], 0, self._global_names.copy()
        yield self.lines
        self.lines, self.depth, self.names = outer

    def line(self, text: str) -> None:
        indent = "  " * self.depth
        while self.is_export and (at := _line_break(text, _WIDTH - len(indent))):
            self.lines.append(indent + text[:at])
            text = "    " + text[at + 1 :]
        self.lines.append(indent + text if text else "")

    def name(self, thing: Buffer | Expr) -> str:
        if isinstance(thing, Expr) and isinstance(thing.attr, Constant):
            return self.constants[thing]
        return self.names.of(thing, thing.name if isinstance(thing, Buffer) else thing.attr.name)

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return self.types[dtype] + (str(lanes) if lanes > 1 else "")

    def declaration(self, variable: Expr, mutable: bool) -> str:
        kind = self.type(variable.dtype, variable.lanes)
        return f"{'' if mutable else 'const '}{kind} {self.name(variable)}"

    def block(self, body: Sequence[Statement]) -> None:
        for before, statement in zip([None, *body], body, strict=False):
            first = len(self.lines)
            self.statement(statement)
            if self.is_export and self.has_declarator_lists and _are_a_pair(before, statement):
                self._join_declarations(first)

    def _join_declarations(self, second: int) -> None:
        """Makes one line of the last two, if each is a whole declaration and they fit."""
        one, other = self.lines[second - 1], self.lines[second]
        kind = one.partition(" = ")[0].rpartition(" ")[0]
        joined = f"{one[:-1]},{other.removeprefix(kind)}"
        is_whole = len(self.lines) == second + 1 and "const " in kind and other.startswith(kind)
        if is_whole and len(joined) <= _WIDTH:
            self.lines[second - 1 :] = [joined]

    def outermost_block(self, body: Sequence[Statement]) -> None:
        """Prints a kernel's body. In an export, an `if` round all the rest becomes a `return`."""
        last = body[-1] if body and self.is_export and self.may_return else None
        if not isinstance(last, If) or last.otherwise or len([*statements(last.body)]) < 2:
            self.block(body)
            return
        self.block(body[:-1])
        leave = "{ return; }" if self.needs_braces else "return;"
        self.line(f"if ({self.text(negated(last.condition))}) {leave}")
        self.outermost_block(last.body)

    @property
    def may_return(self) -> bool:
        return True

    def close(self, opened_at: int) -> None:
        """Ends the block whose opening is that line. An export puts a short one on one line."""
        opening, *inside = self.lines[opened_at:]
        if self.is_export and len(inside) == 1 and inside[0].endswith(";"):
            only = inside[0].strip()
            joined = f"{opening} {only} }}" if self.needs_braces else f"{opening[:-1]}{only}"
            if len(joined) <= _WIDTH and not only.startswith(("if ", "for ")):
                self.lines[opened_at:] = [joined]
                return
        self.line("}")

    def nested(self, opening: str, body: Sequence[Statement]) -> None:
        self.line(f"{opening} {{")
        self.depth += 1
        with self.names.scope():
            self.block(body)
        self.depth -= 1

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(variable, value, mutable):
                self.line(f"{self.declaration(variable, mutable)} = {self.text(value)};")
            case Assign(variable, value):
                self.assignment(self.name(variable), value)
            case Store(buffer, index, value):
                self.store(buffer, index, value)
            case Atomic(operation, buffer, index, value, old):
                kept = f"{self.declaration(old, False)} = " if old else ""
                self.line(f"{kept}{self.atomic(operation, buffer, index, value)};")
            case If():
                opening, first = "if", len(self.lines)
                while True:
                    self.nested(f"{opening} ({self.text(statement.condition)})", statement.body)
                    if len(statement.otherwise) != 1 or not isinstance(statement.otherwise[0], If):
                        break
                    opening, statement = "} else if", statement.otherwise[0]
                if statement.otherwise:
                    self.nested("} else", statement.otherwise)
                self.close(first)
            case For() | Forever() if self.overrun and limit_of(statement):
                self.block(enforced(statement))
            case Overrun():
                self.line(f"{self.overrun};")
            case For(variable, start, stop, step, body, unrolled):
                if unrolled and self.unroll:
                    self.line(self.unroll)
                first = len(self.lines)
                with self.names.scope():
                    begin = f"{self.declaration(variable, True)} = {self.text(start)}"
                    test = self.text(node("lt", BOOL, (variable, stop)))
                    self.nested(f"for ({begin}; {test}; {self.increment(variable, step)})", body)
                self.close(first)
            case Forever(body):
                self.nested("while (true)", body)
                self.line("}")
            case Break():
                self.line("break;")
            case Prefetch(buffer, index):
                self.prefetch(buffer, index)
            case Barrier():
                self.line(f"{self.device_barrier if self.orders_device_memory else self.barrier};")
            case Comment(text):
                if self.depth == 1 and not self.lines[-1].endswith("{"):
                    self.line("")
                width = _WIDTH - 2 * self.depth - 3 if self.is_export else len(text) + 1
                for part in textwrap.wrap(comment(text), width) or [""]:
                    self.line(f"// {part}")

    def increment(self, variable: Expr, step: Expr) -> str:
        is_one = step.op == "const" and step.attr == 1
        return self.name(variable) + ("++" if is_one else f" += {self.text(step)}")

    def _is_bound(self, left: Expr, right: Expr) -> bool:
        """Whether a comparison reads better with `left`, the same for all threads, on the right."""

        def is_fixed(side: Expr) -> bool:
            leaves = (each for each in walk([side]) if not each.args and each.op != "const")
            return all(isinstance(e.attr, Constant) or e in self.kernel.parameters for e in leaves)

        return left.op == "const" or (self.is_export and is_fixed(left) and not is_fixed(right))

    def is_logical(self, expr: Expr) -> bool:
        return self.short_circuits

    def shift_count(self, count: Expr) -> Expr:
        return count

    def call(self, function: str, *args: Expr | str) -> str:
        texts = (arg if isinstance(arg, str) else self.text(arg) for arg in args)
        return f"{function}({', '.join(texts)})"

    def text(self, expr: Expr, at_least: int = 0) -> str:
        text, binding = self._text(expr)
        return text if binding >= at_least else f"({text})"

    def helper_heading(self, name: str, parameters: Sequence[Expr], result: Expr) -> str:
        listed = ", ".join(f"{self.type(e.dtype, e.lanes)} {self.name(e)}" for e in parameters)
        return f"inline {self.type(result.dtype, result.lanes)} {name}({listed})"

    # Vectors, on which only exports do arithmetic.

    def takes_vectors(self, expr: Expr, scalar: Expr) -> bool:
        """Whether the language has `expr` as it stands. `scalar` is the same on one lane."""
        return expr.op in self.on_vectors and self.special(scalar) is None

    def operator(self, expr: Expr) -> str:
        """The symbol with which `expr` is written, if it has one."""
        if expr.op in ("neg", "not"):
            return "-" if expr.op == "neg" else "!" if expr.dtype is BOOL else "~"
        return "!=" if expr.op == "xor" and expr.dtype is BOOL else _INFIX.get(expr.op, ("",))[0]

    def splat(self, value: Expr, lanes: int) -> str:
        return self.call(self.type(value.dtype, lanes), value)

    def beside(self, operand: Expr, whole: Expr) -> Expr:
        """An operand of `whole`, broadcast to its lanes unless the language does that."""
        is_condition = whole.op == "select" and operand is whole.args[0]
        is_bare = whole.op in self.with_scalars or is_condition
        return operand if is_bare else build.spread(operand, whole.lanes)

    def lanewise_name(self, expr: Expr) -> str:
        """The name of the function that applies `expr`'s operation to each lane."""
        kinds = dict.fromkeys(each.dtype for each in (*expr.args, expr))
        name = expr.attr.name if expr.op == HELPER_CALL else expr.op
        return name + "To".join(f"{each.name.capitalize()}x{expr.lanes}" for each in kinds)

    def define_lanewise(self, name: str, expr: Expr, operands: Sequence[Expr]) -> None:
        parameters = [
            build.variable(letter, each.dtype, each.lanes)
            for letter, each in zip("abcd", operands, strict=False)
        ]
        lanes = (
            build.with_args(expr, tuple(lane(each, which) for each in parameters))
            for which in range(expr.lanes)
        )
        with self.function_scope() as lines:
            result = vector(*lanes)
            self.line(f"{self.helper_heading(name, parameters, result)} {{")
            self.depth = 1
            self.line(f"return {self.text(result)};")
        self.overload(name, "\n".join((*lines, "}")))

    def overload(self, name: str, definition: str) -> None:
        """Defines a function once, beside any others of its name."""
        if definition not in (others := self.generated.get(name, "")):
            self.generated.pop(name, None)
            self.generated[name] = f"{others}\n{definition}"

    def lanewise(self, expr: Expr) -> tuple[str, int]:
        operands = [build.spread(each, expr.lanes) for each in expr.args]
        self.define_lanewise(name := self.lanewise_name(expr), expr, operands)
        return self.call(name, *operands), ATOM

    def vector_select(self, condition: Expr, if_true: Expr, if_false: Expr) -> str:
        return self.call("select", if_false, if_true, condition)

    def call_helper(self, helper: Helper, args: Sequence[Expr]) -> str:
        """A call of `helper`, which is defined at its first use."""
        name, formula, called = helper
        if name not in self.generated:
            parameters = [build.variable(n, a.dtype) for n, a in zip(called, args, strict=False)]
            term = formula(*map(Term, parameters))
            value, before = term.expr, term.body if isinstance(term, Procedure) else []
            result = Let(build.variable("result", value.dtype), value)
            function = Rewriter().rewrite(Kernel(name, (), (), (1, 1, 1), [*before, result]))
            *body, last = legalize(function, self.language, self.limits, is_helper=True).body
            assert isinstance(last, Let)
            with self.function_scope() as lines:
                self.line(f"{self.helper_heading(name, parameters, value)} {{")
                self.depth = 1
                self.block(body)
                self.line(f"return {self.text(last.value)};")
            self.generated[name] = "\n".join((*lines, "}"))
        return self.call(name, *args)

    def listed(self, table: EmbeddedTable) -> str:
        values = ", ".join(self.literal(each, table.dtype) for each in table.values)
        return textwrap.fill(values, 98, initial_indent="  ", subsequent_indent="  ")

    def swizzle(self, whole: Expr, lanes: Sequence[int]) -> str:
        return f"{self.atom(whole)}.{''.join('xyzw'[each] for each in lanes)}"

    def atom(self, expr: Expr) -> str:
        return self.text(expr, ATOM)

    def literal(self, value: float, dtype: DType) -> str:
        if dtype is BOOL:
            return "true" if value else "false"
        if dtype.is_float:
            if not math.isfinite(value):
                return self.not_finite(value, dtype)
            return str(dtype.numpy.type(value)) + self.suffixes.get(dtype, "")
        if dtype not in self.suffixes:
            return f"{self.type(dtype)}({value})"
        if value == dtype.limits[0] < 0:  # its magnitude has no literal
            return f"({value + 1}{self.suffixes[dtype]} - 1)"
        return f"{value}{self.suffixes[dtype]}"

    @abc.abstractmethod
    def not_finite(self, value: float, dtype: DType) -> str: ...

    def _text(self, expr: Expr) -> tuple[str, int]:
        if expr.op == "splat":
            return self.splat(expr.args[0], expr.lanes), ATOM
        if self.is_export and expr.lanes > 1 and expr.op not in _NOT_LANEWISE:
            one = (build.variable("lane", each.dtype, bounds=each.bounds) for each in expr.args)
            with self.function_scope():
                is_native = self.takes_vectors(expr, build.with_args(expr, tuple(one)))
            if not is_native:
                return self.lanewise(expr)
            expr = build.with_args(expr, tuple(self.beside(each, expr) for each in expr.args))
        return self._plain_text(expr)

    def _plain_text(self, expr: Expr) -> tuple[str, int]:
        op, args = expr.op, expr.args
        if op == HELPER_CALL:
            return self.call_helper(expr.attr, args), ATOM
        if self.is_export and op == "min" and args[0].op == "max" and "clamp" in self.reserved:
            (value, low), high = args[0].args, args[1]
            most = high.args[0] if high.op == "splat" else high
            if expr.dtype is I32 and low.bounds[1] <= most.bounds[0]:
                spread = (build.spread(each, expr.lanes) for each in (value, low, high))
                return self.call("clamp", *spread), ATOM
        if (special := self.special(expr)) is not None:
            return special, ATOM
        is_turned = expr.lanes == 1 or op in self.on_vectors  # or else it is defined as it is
        if is_turned and op == "add" and args[1].op == "const" and -(1 << 31) < args[1].attr < 0:
            op, args = "sub", (args[0], build.neg(args[1]))
        is_negation = op == "sub" and expr.dtype.kind == "i" and args[0].bounds == (0, 0)
        if self.is_export and is_negation and expr.lanes == 1:
            return self._text(node("neg", expr.dtype, args[1:]))
        if op in ("shl", "shr"):
            args = args[0], self.shift_count(args[1])
        if op in _INFIX:
            logical = expr.dtype is BOOL and (self.is_logical(expr) or op == "xor")
            symbol, binding = (logical and _LOGICAL.get(op)) or _INFIX[op]
            left, right = {_BITS: (_PREFIX, _PREFIX), _COMPARISON: (_SUM, _SUM)}.get(
                binding, (binding, binding + 1)
            )
            if binding == _LOGIC:  # WGSL does not rank && above ||
                left, right = (binding + (each.op != op) for each in args)
            if op in ("lt", "le") and self._is_bound(*args) and self.short_circuits and is_turned:
                symbol, args = symbol.replace("<", ">"), args[::-1]
            return f"{self.text(args[0], left)} {symbol} {self.text(args[1], right)}", binding
        match op:
            case "const":
                text = self.literal(expr.attr, expr.dtype)
                return text, _PREFIX if text[0] == "-" else ATOM
            case "var":
                return self.name(expr), ATOM
            case "builtin":
                return self.builtin(*expr.attr[:2]), ATOM
            case "simd":
                return self.simd(expr), ATOM
            case "load":
                return self.element(expr.attr, args[0], expr.dtype, expr.lanes), ATOM
            case "lane":
                return f"{self.text(args[0], ATOM)}.{'xyzw'[expr.attr]}", ATOM
            case "swizzle":
                return self.swizzle(args[0], expr.attr), ATOM
            case "select" if args[0].lanes > 1:
                return self.vector_select(*args), ATOM
            case "neg" | "not":
                return self.operator(expr) + self.text(args[0], ATOM), _PREFIX
            case "select":
                condition, a, b = (self.text(arg, _LOGIC) for arg in args)
                return f"{condition} ? {a} : {b}", _CHOICE
            case "cast" | "vector":
                return self.call(self.type(expr.dtype, expr.lanes), *args), ATOM
        return self.call(self.functions.get(op, op), *args), ATOM
