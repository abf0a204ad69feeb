"""The state of the trace in progress, and the signals that restart it."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from tilewise.dtypes import F32, F64, DType
from tilewise.errors import LanguageError
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Border, Image, Operation, Uniform
from tilewise.ir.kernel import Line
from tilewise.ir.routine import Name, Positions, Step
from tilewise.ir.shapes import Shapes
from tilewise.language import limits

UNROLL_BUDGET = 400
"""A loop whose iterations add up to more operations than this stays a loop."""
SYMBOLIC_ARRAYS = "arrays"
"""Among the loops to unroll, it asks that NumPy arrays be taken apart into their elements too."""


class Retrace(BaseException):
    """An assumption failed. Not an `Exception`, so that a user's `except` cannot swallow it."""


class NeedsValues(Retrace):
    """These arguments shape the computation, so they must be known while compiling."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


class ChannelsMix(Retrace):
    """One expression cannot stand for every channel."""


class NeedsAnyShapes(Retrace):
    """An operation takes images of different sizes, or may make a larger one than it takes."""


class NeedsUnrolling(Retrace):
    """The loop at `site` works only with a concrete index."""

    def __init__(self, site: Hashable) -> None:
        self.site = site


class NeedsLayout(Retrace):
    """A stage names another layout than the one assumed for the call."""

    def __init__(self, layout: str) -> None:
        self.layout = layout


@dataclass
class Frame:
    """One call of a function that the evaluator is running."""

    variables: dict[str, Any]
    shared: frozenset[str] = frozenset()
    """Its `nonlocal` names."""
    missing: dict[str, Exception | Retrace] = field(default_factory=dict)
    """What to raise on using a variable that a run-time branch or loop left without a value."""
    ceilings: dict[Hashable, dict[Any, int]] = field(default_factory=dict)
    """For each `while`, the most that its test lets variables be."""


class Launch(NamedTuple):
    """`kernel[groups, threads]`, as the kernel's body sees it."""

    positions: Positions
    groups: Any
    threads: int | tuple[int, ...]


@dataclass
class Trace:
    layout: str
    working: DType
    """The working float type."""
    longest_axis: int
    """A bound on every spatial extent."""
    alike: bool
    border: Border
    unroll_budget: int = UNROLL_BUDGET
    unrolled: frozenset[Hashable] = frozenset()
    """Loops that an earlier attempt found must be unrolled."""
    layout_confirmed: bool = False
    shapes: Shapes | None = None
    """Where the function needs them while compiling."""
    example: Shapes | None = None
    """Those of the call in hand, by which `decisions` are made."""
    decisions: dict[Expr, bool] = field(default_factory=dict)
    """The comparisons of sizes on whose outcomes the trace depends."""
    zeros: Mapping[str, bool | None] = field(default_factory=dict)
    """For each table passed in on the host: whether it holds a zero, once that is asked."""
    has_float64: bool = True
    """Whether the device does."""
    any_shapes: bool = False
    """Whether the images passed in may differ in size from each other, or from one made of them."""
    likes: dict[Expr, frozenset[Image]] = field(default_factory=dict)
    """The arrays whose shapes broadcast to those of the images that an expression reads."""
    ordered: list[Operation] = field(default_factory=list)
    """The operations so far."""
    asked: tuple[DType | None, ...] = ()
    """The `dtype=` of the innermost call, for each of its results."""
    turn: Uniform | None = None
    """Counts the steps of the innermost `tw.iterate`."""
    in_stencil: bool = False
    stencils: int = 0
    """How many stencils' bodies enclose the code being traced."""
    conditions: tuple[Any, ...] = ()
    """Those of the run-time branches that enclose the code being traced."""
    rolling: int = 0
    """How many run-time loops enclose it."""
    operations: int = 0
    """In the code kept so far: a loop that is traced again takes its own back."""
    effort: int = 0
    """The statements and iterations run so far."""
    restores: int = 0
    """How often tracing has gone back, to run a loop again or a branch's other side."""
    applied: int = 0
    """The stencils called so far."""
    finite: set[Uniform] = field(default_factory=set)
    """The numbers that each call must check."""
    frames: list[Frame] = field(default_factory=list)
    names: dict[Expr, str] = field(default_factory=dict)
    made: dict[Hashable, Any] = field(default_factory=dict)
    """Stages and tables by content, so that making one twice gives the same object."""
    sides: dict[int, list[Any]] = field(default_factory=dict)
    """By the id of a list that was chosen at run time, the lists that it is for some pixels."""
    choices: dict[int, list[Any]] = field(default_factory=dict)
    """The same the other way round."""
    launch: Launch | None = None
    """Set while a kernel is traced."""
    tile: Literal["whole", "parallel"] | None = None
    """Set in a function that `tw.map_tiles` runs: outside its parallel loops, or inside one."""
    effects: bool = False
    """Whether branches and loops are kept as steps: in those two, or a stencil with state."""
    steps: list[Step] = field(default_factory=list)
    """The effects so far of the innermost branch or loop."""
    line: Line = Line("", 0)  # noqa: RUF009
    """Of the statement being traced."""

    def record(self, step: Step) -> None:
        self.steps.extend([step] if isinstance(step, Name) else [self.line, step])
        self.count_operations(not isinstance(step, Name))

    def count_operations(self, count: int = 1) -> None:
        self.operations += count
        limits.OPERATIONS.check(self.operations)

    def count_step(self) -> None:
        self.effort += 1
        limits.STEPS.check(self.effort)

    @property
    def rank(self) -> int:
        return sum(letter in "DHW" for letter in self.layout)

    @contextlib.contextmanager
    def having(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)


ACTIVE: ContextVar[Trace | None] = ContextVar("tilewise trace", default=None)


def current() -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        raise LanguageError(
            "this has a meaning only inside a @tw.stencil, @tw.fuse or @tw.kernel function"
        )
    return trace


def need_symbolic_arrays() -> NoReturn:
    """A NumPy array is about to change in a way that only run time can tell."""
    trace = current()
    if trace.in_stencil and SYMBOLIC_ARRAYS not in trace.unrolled:
        raise NeedsUnrolling(SYMBOLIC_ARRAYS)
    raise LanguageError(
        "this NumPy array cannot hold run-time values; use a list, or a small array made in the "
        "function with np.zeros, np.full or np.array"
    )


def launch() -> Launch:
    trace = ACTIVE.get()
    if trace is None or trace.launch is None:
        raise LanguageError("this has a meaning only inside a @tw.kernel function")
    return trace.launch


def widest_float() -> DType:
    """The type in which an integer carries on past 64 bits."""
    trace = ACTIVE.get()
    return F64 if trace is None or trace.has_float64 or trace.working is F64 else F32


def working_float() -> DType:
    trace = ACTIVE.get()
    return F32 if trace is None else trace.working
