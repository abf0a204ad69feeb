"""Noticing that a kernel's loops have ended early: at their limit, or by Mesa's doing.

Its software driver counts the turns of all of a thread's loops together. Once the count is used up,
every loop ends after one turn. So a last loop of two turns tells whether those before were whole.
"""

import math
from collections.abc import Sequence

from tilewise.ir.expr import Expr
from tilewise.ir.kernel import For, Forever, Statement, operands
from tilewise.ir.statements import blocks
from tilewise.ir.traverse import walk
from tilewise.targets.wgsl import CUT_SHORT, OVERRAN

DECLARATION = f"@group(1) @binding(0) var<storage, read_write> {CUT_SHORT}: u32;"
OVERRUN = f"{CUT_SHORT} = {OVERRAN}u"
CHECK = f"""\
var Turns = 0u;
while (Turns < 2u + params.zero) {{ Turns++; }}
if (Turns < 2u) {{ {CUT_SHORT} = 1u; }}"""
_THROUGH_FMOD = frozenset(("fmod", "sin", "cos", "tan", "lgamma", "tgamma"))


def most_turns(body: Sequence[Statement]) -> float:
    """A bound on the turns that the loops in `body` take in all."""
    total = 0.0
    for statement in body:
        own = sum(map(_turns_in_helpers, walk(operands(statement).values())))
        inner = sum(map(most_turns, blocks(statement).values()))
        total += _passes(statement) * (own + inner + isinstance(statement, For | Forever))
    return total


def _passes(statement: Statement) -> float:
    if not isinstance(statement, For):
        return math.inf if isinstance(statement, Forever) else 1
    distance = max(statement.stop.bounds[1] - statement.start.bounds[0], 0)
    return distance // max(statement.step.bounds[0], 1) + 2  # the last one only tests


def _turns_in_helpers(expr: Expr) -> int:
    if expr.op in _THROUGH_FMOD:  # two long divisions at most, with a turn for each exponent
        return 2 * (2100 if expr.dtype.size == 8 else 280)
    return 65 * (expr.op in ("quot", "rem") and expr.dtype.size == 8)
