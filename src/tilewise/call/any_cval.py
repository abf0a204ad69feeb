"""Calls that serve any `cval`. A call's first value is compiled in; a second one makes these."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilewise.ir.expr import Expr
from tilewise.ir.traverse import walk_stages
from tilewise.language.core.cvals import CvalUses, NeedsCval, OpenCval
from tilewise.language.tracing import Traced


@dataclasses.dataclass(frozen=True)
class AnyCval:
    """Stands for `cval` among a call's keywords, to ask for a trace that serves others too."""

    example: float

    def trace(self, trace: Callable[[Any], Traced]) -> Traced:
        """Calls `trace` with a `cval` that is not compiled in, or raises `NeedsCval`.

        An integer beyond the pixels' range widens it as far as any of its size would. Types and
        branches can follow from ranges, so they must be the same as for the least of that size.
        """
        uses = CvalUses(self.example)
        try:
            traced = trace(OpenCval(uses))
            is_alike = uses.least is None or _outline(traced) == _outline(trace(uses.least))
        except Exception:  # if the error is the user's, it comes again with the value compiled in
            raise NeedsCval from None
        if not is_alike:
            raise NeedsCval
        return dataclasses.replace(traced, cval=uses)


def plain(cval: Any) -> Any:
    """`cval` as a Python number. A zero has no sign, as when it is compiled in."""
    return (cval.item() if isinstance(cval, np.generic) else cval) + 0


def family_of(key: Any, index: int, cval: Any) -> Hashable:
    """What the keys of calls have in common if they differ only in `cval`, the `index`th passed."""
    kind: Any = type(cval)
    return *key[: index + 1], kind, *key[index + 2 :]


def _outline(traced: Traced) -> list[Hashable]:
    """The operators, types and constants of a graph of stencils."""
    graph = traced.graph
    if graph.operations or graph.tables:
        raise NeedsCval
    return [
        (each.op, each.dtype, each.op == "const" and repr(each.attr))
        if isinstance(each, Expr)
        else each.dtype
        for each in walk_stages(graph.outputs)
    ]
