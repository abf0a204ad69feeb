"""A function's kernels as the host will see them: with sizes for strides, and nothing unused."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewise.codegen.clike import Constants
from tilewise.codegen.cuda import CudaPrinter
from tilewise.codegen.metal import MetalPrinter
from tilewise.codegen.names import Names
from tilewise.codegen.rewrites.rewriter import Rewriter
from tilewise.codegen.wgsl import WgslPrinter
from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Atomic, If, Kernel, Let, Statement, Store, statements
from tilewise.ir.statements import buffers_accessed, replaced, variables_read
from tilewise.ir.symbolic_int import Formula, formula_of
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.tools.export.polish import without_unused_variables
from tilewise.tools.export.result import Buffer, Size
from tilewise.tools.export.swift import RESERVED

_MOST_EMBEDDED = 4096


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    groups: tuple[Expr, ...]
    lengths: tuple[Expr, ...] = ()
    """Of the threadgroup arrays that are sized at launch."""


@dataclass(frozen=True)
class Turns:
    count: Expr
    counter: Expr
    steps: tuple["Step | Turns", ...]
    swaps: tuple[tuple[str, str], ...]


def each_step(steps: Iterable[Step | Turns]) -> Iterator[Step]:
    for step in steps:
        yield from each_step(step.steps) if isinstance(step, Turns) else [step]


@dataclass
class Program:
    """Everything in it has a name that is safe in every language."""

    name: str
    steps: list[Step | Turns] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    parameters: dict[Expr, Any] = field(default_factory=dict)
    """With the example's values."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        printers = (CudaPrinter, MetalPrinter, WgslPrinter)
        taken = (name for each in printers for name in (*each.reserved, *each.helpers))
        self._names = Names({*taken, *RESERVED, "zero"})
        self._made: dict[object, Any] = {}

    def parameter(
        self, key: object, name: str, example: Any, dtype: DType = I32, bounds: Any = None
    ) -> Expr:
        if key not in self._made:
            self._made[key] = build.variable(self._names.of(key, name), dtype, bounds=bounds)
            self.parameters[self._made[key]] = example
            if bounds and bounds[0] < 0 and bounds != dtype.limits:
                called = self._made[key].attr.name
                self.notes.append(f"{called} may be from {bounds[0]} to {bounds[1]}.")
        made: Expr = self._made[key]
        return made

    def size(self, name: str, example: int) -> Expr:
        return self.parameter(("size", name), name, example, bounds=(1, I32.limits[1] // 2))

    def general_size(self, name: str, example: int) -> int:
        return Formula.of(self.size(name, example), example)

    def forget_size(self, size: int) -> bool:
        """Whether it was a parameter."""
        return self.parameters.pop(formula_of(size), None) is not None

    def array(
        self,
        key: object,
        name: str,
        role: Any,
        dtype: DType,
        shape: Iterable[Expr | int],
        **more: Any,
    ) -> str:
        """Adds it if it is new, and gives its name."""
        name = self._names.of(key, name)
        if all(each.name != name for each in self.buffers):
            sizes = tuple(
                Size(each if isinstance(each, Expr) else formula_of(each)) for each in shape
            )
            self.buffers.append(Buffer(name, role, dtype.numpy, sizes, **more))
        return name

    def table(
        self, key: object, buffer: kernel.Buffer, shape: Iterable[Expr | int], data: Any
    ) -> kernel.Buffer:
        """What stands for `buffer`. `data` is None for a table that the host provides."""
        if data is None or data.size > _MOST_EMBEDDED:
            name = self.array(key, buffer.name, "input", buffer.dtype, shape, contents=data)
            return kernel.Buffer(name, buffer.dtype, "device")
        dtype = buffer.dtype.arithmetic
        # At file scope, a bare name could be one of the language's own functions.
        name = self._names.of(key, f"{buffer.name}_table")
        values = tuple(np.ravel(data).astype(dtype.numpy).tolist())
        table = Constants(name, dtype, "constant", data.size, values=values)
        made: Constants = self._made.setdefault(key, table)
        return made


def product(factors: Iterable[Expr | int]) -> Expr:
    exprs = sorted(map(build.as_expr, factors), key=lambda each: each.op == "const")
    return functools.reduce(build.mul, exprs, build.const(1))


class _Substitution(Rewriter):
    def __init__(self, values: Mapping[Expr, Expr], buffers: Mapping[kernel.Buffer, kernel.Buffer]):
        super().__init__()
        self.values, self.buffers = dict(values), dict(buffers)

    def rule(self, expr: Expr) -> Expr:
        if expr.op == "load" and expr.attr in self.buffers:
            buffer = self.buffers[expr.attr]
            dtype = buffer.dtype if expr.dtype is expr.attr.dtype else expr.dtype
            loaded = node("load", dtype, expr.args, buffer, expr.lanes)
            return build.cast(loaded, expr.dtype)
        return build.cast(self.values[expr], expr.dtype) if expr in self.values else expr

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(variable, value, False) if (
                value.op in ("const", "var") and value not in self.mutable
            ):
                self.values[variable] = value
            case If(condition, body, otherwise) if condition.op == "const":
                self.body += body if condition.attr else otherwise
            case Store(buffer) | Atomic(_, buffer):
                self.emit(replaced(statement, buffer=self.buffers.get(buffer, buffer)))
            case _:
                self.emit(statement)


def substitute(
    lowered: Kernel, values: Mapping[Expr, Expr], buffers: Mapping[kernel.Buffer, kernel.Buffer]
) -> Kernel:
    """With other things for its parameters, launched in one piece."""
    whole = dict.fromkeys(FIRST_GROUP, build.const(0))
    return _Substitution({**whole, **values}, buffers).rewrite(lowered)


def without_unused(given: Kernel, parameters: Sequence[Expr]) -> Kernel:
    """Its own parameters become the arrays that it uses, then those of `parameters` it reads."""
    kernel_body = list(statements((tidy := without_unused_variables(given)).body))
    used = {each for s in kernel_body for each in (*variables_read(s), *buffers_accessed(s))}
    arrays = (p for p in given.parameters if isinstance(p, kernel.Buffer) and p.space == "device")
    offered: list[kernel.Parameter] = [*arrays, *parameters]
    own = tuple(each for each in offered if each in used)
    return dataclasses.replace(tidy, parameters=own)
