"""How long the user's loops may run. One that outlasts its integers' ranges is an error."""

import math

from tilewise.dtypes import I32
from tilewise.errors import LimitError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Break, For, Forever, If, Let, Overrun, Statement, TripCount
from tilewise.ir.statements import Statements, replaced

SHOULD_STOP = "%should.stop"
"""A CPU kernel that may run long has this name in its source, and is launched with a `Progress`."""


def trip_count_of(loop: Expr) -> TripCount:
    """For a `loop` expression."""
    if loop.attr.limit:
        return TripCount(loop.attr.limit, is_limit=True)
    return TripCount(math.inf if loop.attr.endless else loop.args[0].bounds[1], is_limit=False)


def limit_of(statement: Statement) -> int:
    """0 unless it is a loop that has one."""
    turns = statement.turns if isinstance(statement, For | Forever) else None
    return int(turns.most) if turns and turns.is_limit else 0


def enforced(loop: For | Forever) -> Statements:
    """The same loop, counting towards its limit."""
    assert loop.turns
    count = build.variable("turns", I32)
    check = If(build.eq(count, limit_of(loop)), [Overrun(), Break()])
    body = [Assign(count, build.add(count, 1)), check, *loop.body]
    counting = replaced(loop, body=body, turns=loop.turns._replace(is_limit=False))
    return [Let(count, build.const(0), mutable=True), counting]


def overrun_error() -> LimitError:
    return LimitError(
        "a loop ran into its limit, which is 2**30 iterations for a `while` that counts or sums "
        "integers, and 2**31 - 1 for a `for`; if it does end, write it as two nested loops"
    )
