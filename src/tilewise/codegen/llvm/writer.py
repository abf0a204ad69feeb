"""Writing LLVM IR as text: types, instructions, labels and calls."""

import abc
import itertools
import struct

from tilewise.codegen.terms import ZERO
from tilewise.dtypes import BOOL, F16, F32, F64, DType
from tilewise.ir.expr import Expr

_FLOAT_TYPES = {F16: "half", F32: "float", F64: "double"}


def type_of(dtype: DType, lanes: int = 1) -> str:
    scalar = _FLOAT_TYPES.get(dtype) or ("i1" if dtype is BOOL else f"i{dtype.bits}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix_of(dtype: DType, lanes: int) -> str:
    scalar = f"f{dtype.bits}" if dtype.is_float else type_of(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def constant(expr: Expr) -> str:
    if expr.dtype.is_float:
        return "0x" + struct.pack(">d", expr.attr).hex()
    return str(expr.attr).lower()


class ModuleWriter(abc.ABC):
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.counter = itertools.count()
        self.named: dict[object, str] = {ZERO: "0"}
        """Buffers, group numbers and immutable variables."""
        self.values: dict[Expr, str] = {}
        """The expressions computed for the current statement."""

    @abc.abstractmethod
    def value(self, expr: Expr, lanes: int = 0) -> str: ...

    def typed(self, expr: Expr, lanes: int = 0) -> str:
        return f"{type_of(expr.dtype, lanes or expr.lanes)} {self.value(expr, lanes)}"

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self.counter)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def labels(self, *purposes: str) -> list[str]:
        number = next(self.counter)
        return [f"{purpose}{number}" for purpose in purposes]

    def jump(self, target: str, then_start: str) -> None:
        self.lines.append(f"  br label %{target}\n{then_start}:")

    def branch(self, condition: str, if_true: str, if_false: str, is_rare: bool = False) -> None:
        odds = ', !prof !{!"branch_weights", i32 1, i32 1000000}' * is_rare
        self.lines.append(
            f"  br i1 {condition}, label %{if_true}, label %{if_false}{odds}\n{if_true}:"
        )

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
