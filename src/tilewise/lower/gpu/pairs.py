"""Two 16-bit minima or maxima in one instruction: of a pixel and the one half a block along."""

from collections.abc import Sequence

from tilewise.dtypes import I32, U16, U32
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.lower.folding import Place


def partners(places: Sequence[Place]) -> list[tuple[int, int]]:
    """Indices into `places`, which are whole rows. There are none if a row's length is odd."""
    half, odd = divmod(len({column for _, column in places}), 2)
    return [] if odd else [(at, at + half) for at in range(len(places)) if at % (2 * half) < half]


def join(low: Expr, high: Expr) -> Expr:
    halves = build.cast(low, U16), build.cast(high, U16)
    if [half.attr for half in halves] == [(U16, 0), (U16, 1)] and halves[0].args == halves[1].args:
        return halves[0].args[0]
    return node("pack", U32, halves, U16)


def split(pair: Expr) -> tuple[Expr, ...]:
    return tuple(build.cast(node("unpack", U16, (pair,), (U16, half)), I32) for half in (0, 1))
