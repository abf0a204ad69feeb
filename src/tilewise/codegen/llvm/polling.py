"""Where a kernel polls in the user's long loops, so that Ctrl-C can stop them.

Such loops spend from a budget of operations, and the kernel polls each time that runs out.
"""

import math
from collections.abc import Sequence

from tilewise.dtypes import I64
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.kernel import Break, For, Forever, Statement, operands, statements
from tilewise.ir.statements import blocks
from tilewise.ir.traverse import walk

BUDGET = 1 << 26
"""The operations between polls: some tens of milliseconds."""
_SHORT = 1 << 20
"""A task made of loops no longer than this ends soon enough by itself."""
_MATHS_COST = 64
_RETRIES = 4
"""The usual iterations of the compiler's own open loops, such as a union-find's."""


def may_run_long(statement: Statement) -> bool:
    is_users = isinstance(statement, For | Forever) and statement.trips is not None
    return is_users and cost([statement]) > _SHORT


def price(loop: For | Forever) -> Expr | None:
    """A loop's whole cost, if known at its start and within budget. Others pay each iteration."""
    if isinstance(loop, Forever) or cost([loop]) > BUDGET:
        return None
    if loop.step.op != "const" or not all(map(_is_fixed, statements(loop.body))):
        return None
    distance = build.sub(build.cast(loop.stop, I64), build.cast(loop.start, I64))
    return build.mul(build.maximum(distance, 0), math.ceil(cost(loop.body) / loop.step.attr))


def cost(body: Sequence[Statement], with_loops: bool = True) -> float:
    """The most operations that `body` can take."""
    total = 1.0
    for each in body:
        total += sum(_MATHS_COST if e.op in MATHS else 1 for e in walk(operands(each).values()))
        if not isinstance(each, For | Forever):
            total += sum(cost(inner, with_loops) for inner in blocks(each).values())
        elif with_loops:
            total += _most_iterations(each) * cost(each.body)
    return total


def _most_iterations(loop: For | Forever) -> float:
    if loop.trips:
        return max(loop.trips.most, 1)
    if isinstance(loop, Forever):
        return _RETRIES
    return max(loop.stop.bounds[1] - loop.start.bounds[0], 1) / max(loop.step.bounds[0], 1)


def _is_fixed(statement: Statement) -> bool:
    if isinstance(statement, For):
        return all(each.op == "const" for each in operands(statement).values())
    return not isinstance(statement, Forever | Break)
