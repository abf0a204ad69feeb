"""A thread's register block: straight-line code on variables, or in an export, loops on arrays."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Buffer, Statement
from tilewise.lower.builder import Builder

Extents = Mapping[str, Expr]
"""For each axis of a block, the name of its index, and its constant length."""


def block_loops(builder: Builder, extents: Extents) -> Iterator[tuple[Expr, ...]]:
    """Yields a block's indices: each in turn, or if readable once, with `builder` in the loops."""
    if not builder.is_readable:
        ranges = (range(each.attr) for each in extents.values())
        yield from (tuple(map(build.const, at)) for at in itertools.product(*ranges))
        return
    with contextlib.ExitStack() as loops:
        yield tuple(
            loops.enter_context(builder.loop(name, 0, extent, unrolled=True))
            if extent.bounds[1] > 1
            else build.const(0)
            for name, extent in extents.items()
        )


def over_block(
    builder: Builder, extents: Extents, body: Callable[..., Iterable[Statement]]
) -> list[Statement]:
    """The statements that `body` gives for each of a block's indices, for the caller to add."""
    if not builder.is_readable:
        return [each for at in block_loops(builder, extents) for each in body(*at)]
    loops: list[Statement] = []
    with builder.inside(loops):
        for at in block_loops(builder, extents):
            builder.add(*body(*at))
    return loops


class Registers:
    """A value for each index of a block. All start as `first`."""

    def __init__(self, builder: Builder, name: str, extents: Extents, first: Expr) -> None:
        self._variables: dict[tuple[Expr, ...], Expr] = {}
        self._array = builder.array(name, first.dtype, "thread", [*extents.values()])
        for at in block_loops(builder, extents):
            if builder.is_readable:
                builder.add(self._array.store(at, first))
            else:
                self._variables[at] = builder.mutable(name, first)

    @property
    def scratch(self) -> tuple[Buffer, ...]:
        return () if self._variables else (self._array.buffer,)

    def __getitem__(self, at: Sequence[Expr]) -> Expr:
        return self._variables[tuple(at)] if self._variables else self._array[at]

    def assign(self, at: Sequence[Expr], value: Expr) -> Statement:
        return Assign(self[at], value) if self._variables else self._array.store(at, value)
