"""The state of the trace in progress, and the signals that restart it."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tilewise.dtypes import F32, DType
from tilewise.errors import LanguageError
from tilewise.ir.expr import Expr
from tilewise.ir.stages import Border

UNROLL_BUDGET = 400
"""A loop whose iterations add up to more operations than this stays a loop."""


class Retrace(BaseException):
    """An assumption failed. Not an `Exception`, so that a user's `except` cannot swallow it."""


class NeedsValues(Retrace):
    """These arguments shape the computation, so they must be known while compiling."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


class ChannelsMix(Retrace):
    """One expression cannot stand for every channel."""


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
    shape: tuple[int, ...] | None = None
    """The spatial size, where the function needs it while compiling."""
    in_stencil: bool = False
    conditions: tuple[Any, ...] = ()
    """Those of the run-time branches that enclose the code being traced."""
    rolling: int = 0
    """How many run-time loops enclose it."""
    operations: int = 0
    frames: list[Frame] = field(default_factory=list)
    names: dict[Expr, str] = field(default_factory=dict)
    made: dict[Hashable, Any] = field(default_factory=dict)
    """Stages and tables by content, so that making one twice gives the same object."""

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
        raise LanguageError("this has a meaning only inside a @tw.stencil or @tw.fuse function")
    return trace


def working_float() -> DType:
    trace = ACTIVE.get()
    return F32 if trace is None else trace.working
