"""Routines: traced code with ordered effects, on arrays that still have axes.

Explicit kernels, stencils with state and tile maps are traced to routines. Expressions stay one
shared graph, as in a stage. Only reads become variables, since they alone depend on when they
happen.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewise.dtypes import DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Modes
from tilewise.ir.kernel import Barrier, Line, Space


@dataclass(eq=False)
class RoutineArray:
    name: str
    dtype: DType
    space: Space
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    """The strides in elements, in the type that addresses are computed in."""
    axes: tuple[int, ...] = ()
    """The shape that the user gave an array that is stored flat."""

    @property
    def length(self) -> int:
        """The number of elements, if the shape is constant."""
        return math.prod(each.attr for each in self.shape)


def flat_array(name: str, dtype: DType, length: int) -> RoutineArray:
    """A one-dimensional array in threadgroup memory."""
    return RoutineArray(name, dtype, "threadgroup", (build.const(length),), (build.const(1),))


class Element(NamedTuple):
    """An indexed array: one element, or with fewer indices than axes, a subarray."""

    array: RoutineArray
    indices: tuple[Expr, ...] = ()


class Name(NamedTuple):
    """Binds a name to `value`. A name that starts with `$` is the compiler's, not the user's."""

    name: str
    value: Expr


class Read(NamedTuple):
    variable: Expr
    element: Element


class Write(NamedTuple):
    element: Element
    value: Expr


class Update(NamedTuple):
    """An atomic operation. `variable` is the old value."""

    variable: Expr
    operation: Any
    element: Element
    value: Expr


class Exchange(NamedTuple):
    """A SIMD-group operation."""

    variable: Expr
    operation: str
    operands: tuple[Expr, ...]


class LoadTile(NamedTuple):
    """The threadgroup fills `tile` from `source`, and waits until that is done."""

    tile: RoutineArray
    source: Element
    corner: tuple[Expr, ...]
    """Where in `source` the tile's first element lies, on each axis that has a border."""
    mode: Modes
    cval: Expr


class Branch(NamedTuple):
    condition: Expr
    body: list["Step"]
    otherwise: list["Step"]
    joins: list[Name]
    """The variables that the two sides leave with different values: SSA's phi nodes."""


class Counter(NamedTuple):
    """`for variable in range(start, stop, step)`, with a positive step."""

    variable: Expr
    start: Expr
    stop: Expr
    step: Expr


class Repeat(NamedTuple):
    carrying: Expr
    """A `loop` expression, which holds the loop-carried values."""
    counter: Counter | None
    body: list["Step"]
    leave: Expr
    """Whether the iteration was the last."""


class Parallel(NamedTuple):
    """Runs `body` for every combination of `indices`, each from 0 to its bound, in no order."""

    indices: tuple[Expr, ...]
    body: list["Step"]


Step = (
    Name | Read | Write | Update | Exchange | LoadTile | Branch | Repeat | Parallel | Barrier | Line
)


class Positions(NamedTuple):
    """The variables that tell threads apart."""

    thread: Expr
    """The thread's index within the whole threadgroup."""
    group: tuple[Expr, ...]
    """The threadgroup's index on each axis of the launch, the slowest first."""
    simd_lane: Expr
    simd_group: Expr
    simd_width: Expr
    axes: tuple[Expr, ...] = ()
    """In an export, the thread's position on each axis of the threadgroup."""


class Routine(NamedTuple):
    name: str
    arrays: tuple[RoutineArray, ...]
    """The array arguments, named as the parameters are."""
    numbers: dict[Expr, str]
    """The variables that stand for number arguments, with the arguments' names."""
    sizes: dict[Expr, str]
    """The same for extents, strides and counts of threadgroups."""
    positions: Positions
    threads: tuple[int, ...]
    body: list[Step]


def steps(body: Sequence[Step]) -> Iterator[Step]:
    """Every step in `body`, nested ones too."""
    for step in body:
        yield step
        yield from steps(getattr(step, "body", ()))
        yield from steps(getattr(step, "otherwise", ()))


def written(body: Sequence[Step]) -> set[RoutineArray]:
    return {step.element.array for step in steps(body) if isinstance(step, Write | Update)}


def expressions(part: object) -> Iterator[Expr]:
    """The expressions in a step or a list of steps, however nested."""
    if isinstance(part, Expr):
        yield part
    elif isinstance(part, list | tuple):
        for item in part:
            yield from expressions(item)


def outline(part: object, labels: Mapping[RoutineArray, str]) -> str:
    """Steps as text, with a % for each of their `expressions`."""
    if isinstance(part, RoutineArray):
        return labels[part]
    if isinstance(part, list | tuple):
        inner = (outline(each, labels) for each in part if not isinstance(each, Line))
        return f"{type(part).__name__}({' '.join(inner)})"
    return "%" if isinstance(part, Expr) else repr(part)
