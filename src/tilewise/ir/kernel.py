"""Kernels: the statements that lowering produces and the code generators print."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir.expr import Expr, Variable, node

Space = Literal[
    "device",  # an array, passed by address
    "constant",  # a small table, passed by value
    "threadgroup",  # shared by a GPU's threadgroup; on the CPU, a worker's private memory
    "thread",  # private to a thread, and unset at first
]


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    space: Space
    length: int = 0
    """The number of elements; 0 where it is known only at launch."""
    writable: bool = False
    atomic: bool = False
    """Whether an `Atomic` touches the buffer. Plain loads and stores remain legal."""
    uniform: bool = False
    """Whether all threads load the same element together, so that a barrier may depend on it."""
    packed: int = 1
    """How many narrow elements each word holds, where a pass has packed them."""
    lanes: int = 1
    """Above 1 if the elements are vectors, which an index then counts. `length` counts scalars."""
    streamed: bool = False
    """A hint that each element is used once, and need not stay in the cache."""

    def __repr__(self) -> str:
        return self.name

    @property
    def may_change(self) -> bool:
        return self.writable or self.space in ("threadgroup", "thread")


@dataclass(frozen=True, eq=False, repr=False)
class Grid(Buffer):
    """An export's array with axes of its own, in a thread's or a threadgroup's memory."""

    shape: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Variable):
    """A number with a name, which an export declares at the top of its file."""

    value: Expr


@functools.lru_cache(maxsize=4096)
def constant(name: str, value: Expr) -> Expr:
    """`value`, which is made of numbers and other constants, under a name in capitals."""
    return node("var", value.dtype, attr=Constant(name, value.bounds, value=value))


def indices(*positions: Expr) -> Expr:
    """The index of a `Grid`'s element."""
    return node("indices", I32, positions)


@dataclass(frozen=True)
class Let:
    """Declares `variable`. Only a mutable one may be the target of an `Assign`."""

    variable: Expr
    value: Expr
    mutable: bool = False


@dataclass(frozen=True)
class Assign:
    variable: Expr
    value: Expr


@dataclass(frozen=True)
class Store:
    """Writes `value` from element `index` on; a vector of indices scatters.

    As with `load`, 32-bit words may stand for the narrow elements that they cover, and on a GPU
    a vector or word is aligned to its own size.
    """

    buffer: Buffer
    index: Expr
    value: Expr
    mask: Expr | None = None


@dataclass(frozen=True)
class Atomic:
    """Combines `value` into an element, and declares `variable` as its old value.

    The element is a 32-bit integer, unless a GPU `has_wide_atomics`. A `load` ignores `value`.
    """

    operation: Literal["add", "min", "max", "and", "or", "xor", "exchange", "load"]
    buffer: Buffer
    index: Expr
    value: Expr
    variable: Expr | None = None


@dataclass(frozen=True)
class Prefetch:
    """A hint to fetch an element into the cache. The index may lie outside the buffer."""

    buffer: Buffer
    index: Expr


@dataclass(frozen=True)
class Fence:
    """A hint to move no statement across this one: their order needs the fewest registers."""


@dataclass(frozen=True)
class If:
    condition: Expr
    body: list["Statement"] = field(default_factory=list)
    otherwise: list["Statement"] = field(default_factory=list)


class TripCount(NamedTuple):
    """The most iterations of a loop that the user wrote."""

    most: float
    is_limit: bool
    """Whether reaching `most` is an error, which `statements.enforced` detects."""


@dataclass(frozen=True)
class For:
    """`for variable in range(start, stop, step)`, with a positive step."""

    variable: Expr
    start: Expr
    stop: Expr
    step: Expr
    body: list["Statement"] = field(default_factory=list)
    unrolled: bool = False
    """A hint that the target's compiler should unroll the loop, whose trip count is constant."""
    trips: TripCount | None = None


@dataclass(frozen=True)
class PixelLoop(For):
    """A loop over a thread's own pixels, none of which depends on another."""


@dataclass(frozen=True)
class Forever:
    body: list["Statement"] = field(default_factory=list)
    trips: TripCount | None = None


@dataclass(frozen=True)
class Break:
    pass


@dataclass(frozen=True)
class Overrun:
    """Makes the launch fail, as a loop has run into its limit."""


@dataclass(frozen=True)
class Barrier:
    """Waits for the whole threadgroup, and orders its accesses to threadgroup memory."""

    threadgroup_only: bool = False
    """Whether no thread depends on another's accesses to device memory."""


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class Line:
    """The statements that follow come from this line of Python. It generates nothing."""

    filename: str
    number: int


# What the user's source said and the statements do not show. Only the simulator reads these.


@dataclass(frozen=True)
class Subscript(Comment):
    """The access before the next `Line` has this index on one axis, and it must be in range."""

    buffer: Buffer
    axis: int
    index: Expr
    extent: Expr


@dataclass(frozen=True)
class LaunchShape(Comment):
    """The axes on which the user counts threadgroups and threads."""

    group_axes: int
    threads: tuple[int, ...]


_Simple = Let | Assign | Store | Atomic | Prefetch | Fence | Barrier | Overrun
Statement = _Simple | If | For | Forever | Break | Comment | Line
Parameter = Buffer | Expr
"""A buffer in device or constant space, or a scalar variable."""


@dataclass(frozen=True)
class Kernel:
    """A GPU kernel runs once for each thread; a CPU kernel once for each threadgroup."""

    name: str
    parameters: tuple[Parameter, ...]
    scratch: tuple[Buffer, ...]
    """The buffers in threadgroup and thread space."""
    threads: tuple[int, int, int]
    body: list[Statement]
    resident: int = 0
    """A hint: how many threadgroups must fit in a core's registers at once."""
    loads_ahead: bool = False
    """A hint that the kernel's speed rests on loads that stay in flight across barriers."""

    @property
    def arrays(self) -> list[Buffer]:
        """The parameters in device memory."""
        return [p for p in self.parameters if isinstance(p, Buffer) and p.space == "device"]

    @property
    def sized_at_launch(self) -> list[Buffer]:
        return [each for each in self.scratch if not each.length]


def load(
    buffer: Buffer,
    index: Expr,
    lanes: int = 0,
    *,
    dtype: DType | None = None,
    mask: Expr | None = None,
) -> Expr:
    """`lanes` elements from `index` on, or as many 32-bit words if `dtype` says so."""
    args = (index,) if mask is None else (index, mask)
    return node("load", dtype or buffer.dtype, args, buffer, lanes)


def vector(*lanes: Expr) -> Expr:
    return node("vector", lanes[0].dtype, lanes, lanes=len(lanes)) if lanes[1:] else lanes[0]


def lane(whole: Expr, which: int) -> Expr:
    if whole.op == "vector":
        return whole.args[which]
    return node("lane", whole.dtype, (whole,), which, lanes=1) if whole.lanes > 1 else whole


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in `body`, nested ones too."""
    for statement in body:
        yield statement
        yield from statements(getattr(statement, "body", ()))
        yield from statements(getattr(statement, "otherwise", ()))


def operands(statement: Statement) -> dict[str, Expr]:
    """The expressions that `statement` itself evaluates, by field."""
    return {
        name: value
        for name, value in vars(statement).items()
        if isinstance(value, Expr) and name != "variable"
    }


class Unprinted(str):
    """A stand-in for source text, for a device that executes the statements themselves."""

    kernel: Kernel
