"""The printer that every GPU language shares. A dialect subclasses it and fills in the tables.

A printer takes kernels that have been through `legalize`.
"""

import abc
import contextlib
import itertools
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

from tilewise.codegen.legalize import legalize
from tilewise.codegen.names import Names, comment, entry_name
from tilewise.codegen.rewrites import Rewriter
from tilewise.codegen.terms import Term, TermFunction
from tilewise.dtypes import BOOL, I32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, Op, node
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Barrier,
    Break,
    Buffer,
    Comment,
    For,
    Forever,
    If,
    Kernel,
    Let,
    Overrun,
    Statement,
    Store,
)
from tilewise.ir.statements import enforced, expressions, limit_of, orders_device_memory
from tilewise.targets.limits import GpuLimits

# Each operator with how tightly it binds. Bitwise operands are always bracketed, as WGSL requires.
_ATOM, _PREFIX, _PRODUCT, _SUM, _BITS, _COMPARISON, _LOGIC, _CHOICE = range(8, 0, -1)
_INFIX = {
    "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT), "quot": ("/", _PRODUCT), "rem": ("%", _PRODUCT),
    "add": ("+", _SUM), "sub": ("-", _SUM),
    "shl": ("<<", _BITS), "shr": (">>", _BITS),
    "and": ("&", _BITS), "or": ("|", _BITS), "xor": ("^", _BITS),
    "lt": ("<", _COMPARISON), "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON), "ne": ("!=", _COMPARISON),
}  # fmt: skip
_LOGICAL = {"and": ("&&", _LOGIC), "or": ("||", _LOGIC), "xor": ("!=", _COMPARISON)}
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
    return max(breaks, key=lambda at: at - 45 * depths[at], default=0)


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

    def __init__(self, limits: GpuLimits, *kernels: Kernel, is_export: bool = False) -> None:
        self.limits, self.kernels = limits, kernels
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
        axes = f".{'xyz'[axis]}" if name in ("thread", "group") else ""
        return self.call(self.type(I32), self.builtins[name] + axes)

    def simd(self, expr: Expr) -> str:
        """A SIMD-group operation, as a call."""
        return self.call(self.functions[f"simd_{expr.attr}"], *expr.args)

    def atomic(self, operation: str, buffer: Buffer, index: Expr, value: Expr) -> str:
        """A call that makes the update and returns the old value."""
        element = f"&{self.name(buffer)}[{self.text(index)}]"
        return self.call(self.functions[f"atomic_{operation}"], element, value, *self.memory_order)

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        self.line(f"{self.element(buffer, index, value.dtype, value.lanes)} = {self.text(value)};")

    def source(self) -> str:
        self.declarations()
        parts = ["\n".join(self.lines).strip()]
        for kernel in self.kernels:
            self.kernel, self.orders_device_memory = kernel, orders_device_memory(kernel)
            with self.function_scope() as lines:
                self.heading()
                self.block(self.kernel.body)
                self.footer()
            parts.append("\n".join((*lines, "}")))
        used = []
        words = set(re.findall(r"\w+", " ".join(parts)))
        for name, definition in reversed([*self.helpers.items(), *self.generated.items()]):
            if name in words:
                used.append(definition.strip())
                words.update(re.findall(r"\w+", definition))
        return "\n\n".join(filter(None, (self.preamble(), *reversed(used), *parts))) + "\n"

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
        return self.names.of(thing, thing.name if isinstance(thing, Buffer) else thing.attr.name)

    def type(self, dtype: DType, lanes: int = 1) -> str:
        return self.types[dtype] + (str(lanes) if lanes > 1 else "")

    def declaration(self, variable: Expr, mutable: bool) -> str:
        kind = self.type(variable.dtype, variable.lanes)
        return f"{'' if mutable else 'const '}{kind} {self.name(variable)}"

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self.statement(statement)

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
                self.line(f"{self.name(variable)} = {self.text(value)};")
            case Store(buffer, index, value):
                self.store(buffer, index, value)
            case Atomic(operation, buffer, index, value, old):
                kept = f"{self.declaration(old, False)} = " if old else ""
                self.line(f"{kept}{self.atomic(operation, buffer, index, value)};")
            case If():
                opening = "if"
                while True:
                    self.nested(f"{opening} ({self.text(statement.condition)})", statement.body)
                    if len(statement.otherwise) != 1 or not isinstance(statement.otherwise[0], If):
                        break
                    opening, statement = "} else if", statement.otherwise[0]
                if statement.otherwise:
                    self.nested("} else", statement.otherwise)
                self.line("}")
            case For() | Forever() if self.overrun and limit_of(statement):
                self.block(enforced(statement))
            case Overrun():
                self.line(f"{self.overrun};")
            case For(variable, start, stop, step, body, unrolled):
                if unrolled and self.unroll:
                    self.line(self.unroll)
                with self.names.scope():
                    first = f"{self.declaration(variable, True)} = {self.text(start)}"
                    test = self.text(node("lt", BOOL, (variable, stop)))
                    self.nested(f"for ({first}; {test}; {self.increment(variable, step)})", body)
                self.line("}")
            case Forever(body):
                self.nested("while (true)", body)
                self.line("}")
            case Break():
                self.line("break;")
            case Barrier():
                self.line(f"{self.device_barrier if self.orders_device_memory else self.barrier};")
            case Comment(text):
                if self.depth == 1 and not self.lines[-1].endswith("{"):
                    self.line("")
                self.line(f"// {comment(text)}")

    def increment(self, variable: Expr, step: Expr) -> str:
        is_one = step.op == "const" and step.attr == 1
        return self.name(variable) + ("++" if is_one else f" += {self.text(step)}")

    def shift_count(self, count: Expr) -> Expr:
        return count

    def call(self, function: str, *args: Expr | str) -> str:
        texts = (arg if isinstance(arg, str) else self.text(arg) for arg in args)
        return f"{function}({', '.join(texts)})"

    def text(self, expr: Expr, at_least: int = 0) -> str:
        text, binding = self._text(expr)
        return text if binding >= at_least else f"({text})"

    def helper_heading(self, name: str, parameters: Sequence[Expr], result: Expr) -> str:
        listed = ", ".join(f"{self.type(each.dtype)} {self.name(each)}" for each in parameters)
        return f"inline {self.type(result.dtype)} {name}({listed})"

    def call_helper(self, helper: Helper, args: Sequence[Expr]) -> str:
        """A call of `helper`, which is defined at its first use."""
        name, formula, called = helper
        if name not in self.generated:
            parameters = [build.variable(n, a.dtype) for n, a in zip(called, args, strict=False)]
            value = formula(*map(Term, parameters)).expr
            result = Let(build.variable("result", value.dtype), value)
            function = Rewriter().rewrite(Kernel(name, (), (), (1, 1, 1), [result]))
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

    def atom(self, expr: Expr) -> str:
        return self.text(expr, _ATOM)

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
        op, args = expr.op, expr.args
        if op == HELPER_CALL:
            return self.call_helper(expr.attr, args), _ATOM
        if self.is_export and op == "min" and args[0].op == "max" and "clamp" in self.reserved:
            (value, low), high = args[0].args, args[1]
            if expr.dtype is I32 and low.bounds[1] <= high.bounds[0]:
                return self.call("clamp", value, low, high), _ATOM
        if (special := self.special(expr)) is not None:
            return special, _ATOM
        if op == "add" and args[1].op == "const" and -(1 << 31) < args[1].attr < 0:
            op, args = "sub", (args[0], build.neg(args[1]))
        if op in ("shl", "shr"):
            args = args[0], self.shift_count(args[1])
        if op in _INFIX:
            logical = expr.dtype is BOOL and (self.short_circuits or op == "xor")
            symbol, binding = (logical and _LOGICAL.get(op)) or _INFIX[op]
            left, right = {_BITS: (_PREFIX, _PREFIX), _COMPARISON: (_SUM, _SUM)}.get(
                binding, (binding, binding + 1)
            )
            if binding == _LOGIC:  # WGSL does not rank && above ||
                left, right = (binding + (each.op != op) for each in args)
            if op in ("lt", "le") and args[0].op == "const" and self.short_circuits:
                symbol, args = symbol.replace("<", ">"), args[::-1]
            return f"{self.text(args[0], left)} {symbol} {self.text(args[1], right)}", binding
        match op:
            case "const":
                text = self.literal(expr.attr, expr.dtype)
                return text, _PREFIX if text[0] == "-" else _ATOM
            case "var":
                return self.name(expr), _ATOM
            case "builtin":
                return self.builtin(*expr.attr), _ATOM
            case "simd":
                return self.simd(expr), _ATOM
            case "load":
                return self.element(expr.attr, args[0], expr.dtype, expr.lanes), _ATOM
            case "lane":
                return f"{self.text(args[0], _ATOM)}.{'xyzw'[expr.attr]}", _ATOM
            case "neg" | "not":
                symbol = "-" if op == "neg" else "!" if expr.dtype is BOOL else "~"
                return symbol + self.text(args[0], _ATOM), _PREFIX
            case "select":
                condition, a, b = (self.text(arg, _LOGIC) for arg in args)
                return f"{condition} ? {a} : {b}", _CHOICE
            case "cast" | "vector":
                return self.call(self.type(expr.dtype, expr.lanes), *args), _ATOM
        return self.call(self.functions.get(op, op), *args), _ATOM
