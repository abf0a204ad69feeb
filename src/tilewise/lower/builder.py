"""Building a kernel's statements, with nesting written as `with` blocks."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.build import Operand
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import (
    Assign,
    Buffer,
    Comment,
    For,
    Forever,
    Grid,
    If,
    Let,
    Parameter,
    Space,
    Statement,
    Store,
)
from tilewise.lower.linearize import Rank, linearize


class KernelBody(NamedTuple):
    """The result of a lowering. Its launch supplies the kernel's name, parameters and threads."""

    statements: list[Statement]
    scratch: tuple[Buffer, ...] = ()
    resident: int = 0
    loads_ahead: bool = False
    """Hints, as in `Kernel`."""
    replaced: Mapping[Parameter, Parameter] = {}
    """The parameters that the body redeclares, such as a destination that it writes atomically."""
    threadgroup: tuple[int, int, int] | None = None
    """In an export, the threads along x, y and z, if they do not all lie along x."""


@dataclass(frozen=True)
class Array:
    """An array with axes, in a thread's or a threadgroup's memory."""

    buffer: Buffer
    shape: tuple[Expr, ...]

    def index(self, position: Operand | Sequence[Operand]) -> Expr:
        parts = [*map(build.as_expr, position if isinstance(position, Sequence) else [position])]
        if isinstance(self.buffer, Grid):
            return kernel.indices(*parts)
        flat = build.const(0)
        for part, extent in zip(parts, self.shape, strict=True):
            flat = build.add(build.mul(flat, extent), part)
        return flat

    def __getitem__(self, position: Operand | Sequence[Operand]) -> Expr:
        return kernel.load(self.buffer, self.index(position), self.buffer.lanes)

    def store(self, position: Operand | Sequence[Operand], value: Expr) -> Store:
        return Store(self.buffer, self.index(position), value)


class Builder:
    def __init__(self, fenced: bool = False, is_readable: bool = False) -> None:
        self.is_readable = is_readable
        """Whether constants keep their names, and arrays their axes, for people to read."""
        self.fenced = fenced
        """Whether to hold the target's compiler to the order of the ranks."""
        self.body: list[Statement] = []

    def add(
        self,
        *statements: Statement,
        ranks: Mapping[Expr, Rank] | None = None,
        names: Mapping[Expr, str] | None = None,
    ) -> None:
        """Appends independent statements, and before them what their operands share."""
        self.body.extend(linearize(statements, ranks or {}, names or {}, self.fenced))

    def constant(self, name: str, value: Operand) -> Expr:
        """A number, or a formula in other constants. `name` is in capitals."""
        value = build.as_expr(value)
        return kernel.constant(name, value) if self.is_readable else value

    def array(
        self, name: str, dtype: DType, space: Space, shape: Sequence[Operand], lanes: int = 1
    ) -> Array:
        """A new array. Only a readable one holds vectors. Mind `GpuLimits.has_narrow_types`."""
        extents = tuple(map(build.as_expr, shape))
        length = math.prod(each.bounds[1] for each in extents) * (lanes + (lanes == 3))
        if self.is_readable:
            return Array(Grid(name, dtype, space, length, lanes=lanes, shape=extents), extents)
        assert lanes == 1
        return Array(Buffer(name, dtype, space, length), extents)

    def comment(self, text: str) -> None:
        self.body.append(Comment(text))

    def let(self, name: str, value: Expr) -> Expr:
        if value.op in ("const", "var"):
            return value
        variable = build.variable(name, value.dtype, value.lanes, value.bounds)
        self.add(Let(variable, value), names={value: name} if self.is_readable else None)
        return variable

    def mutable(self, name: str, value: Expr) -> Expr:
        variable = build.variable(name, value.dtype, value.lanes)
        self.add(Let(variable, value, mutable=True))
        return variable

    @contextlib.contextmanager
    def inside(self, body: list[Statement]) -> Iterator[None]:
        outer, self.body = self.body, body
        yield
        self.body = outer

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[list[Statement]]:
        """Opens an `if`. Yields its `else` side, to be filled with `inside`."""
        if condition is build.TRUE:
            yield []
            return
        statement = If(condition)
        if condition is not build.FALSE:
            self.add(statement)
        with self.inside(statement.body):
            yield statement.otherwise

    @contextlib.contextmanager
    def loop(
        self, name: str, start: Operand, stop: Operand, step: Operand = 1, unrolled: bool = False
    ) -> Iterator[Expr]:
        dtype = next((each.dtype for each in (start, stop) if isinstance(each, Expr)), I32)
        first, end = build.as_expr(start, dtype), build.as_expr(stop, dtype)
        reach = first.bounds[0], max(first.bounds[0], end.bounds[1] - 1)
        index = build.variable(name, dtype, bounds=reach)
        is_known = self.is_readable and end.bounds[0] == end.bounds[1]
        end = end if is_known else self.let(f"{name}_end", end)
        statement = For(index, first, end, build.as_expr(step, dtype), unrolled=unrolled)
        self.add(statement)
        with self.inside(statement.body):
            yield index

    @contextlib.contextmanager
    def forever(self) -> Iterator[None]:
        statement = Forever()
        self.body.append(statement)
        with self.inside(statement.body):
            yield


def assignments(
    variables: Sequence[Sequence[Expr]], values: Sequence[Sequence[Expr]]
) -> list[Assign]:
    pairs = zip(variables, values, strict=True)
    return [Assign(*each) for pair in pairs for each in zip(*pair, strict=True)]


def thread_position(axis: int, count: int) -> Expr:
    """A thread's place among the `count` along an axis of `KernelBody.threadgroup`; x is 0."""
    return node("builtin", I32, attr=("thread", axis, count))


def task_position(index: DType) -> list[Expr]:
    """A CPU task's number on each of its three axes, or a GPU group's within its launch."""
    return [node("builtin", index, attr=("group", axis)) for axis in range(3)]
