"""`tw.rarely`: a choice whose expensive side is skipped where no pixel nearby takes it."""

from typing import Any

from tilewise.dtypes import BOOL, I32
from tilewise.ir import build
from tilewise.ir.expr import Expr, Loop, node
from tilewise.ir.graph import COLUMN, ROW
from tilewise.ir.traverse import loop_result, rewrite, walk
from tilewise.language.core.context import ACTIVE, current
from tilewise.language.core.selection import truth
from tilewise.language.core.values import Value, broadcast, is_symbolic
from tilewise.language.intrinsics import where

_VECTOR = 4
"""An offset along a row stays a known multiple of this, so that its loads stay aligned."""


def rarely(condition: Any, value: Any, otherwise: Any) -> Any:
    """`tw.where`, for a `value` that takes many neighbours, and that few pixels need.

    A stencil computes both sides of a branch for every pixel. Here, a block of pixels in which
    `condition` is false throughout reads none of the neighbours of `value`.

    >>> import numpy as np, tilewise as tw
    >>> @tw.stencil
    ... def filled(img):
    ...     return tw.rarely(tw.isnan(img[0]), (img[-1] + img[1]) / 2, img[0])
    >>> filled(np.array([1.0, np.nan, 4.0]))
    array([1. , 2.5, 4. ])
    """
    trace = ACTIVE.get()
    if not (trace and trace.in_stencil and not trace.effects and is_symbolic(condition)):
        return where(condition, value, otherwise)
    return broadcast(_of_one_channel, condition, value, otherwise)


def _of_one_channel(condition: Any, value: Any, otherwise: Any) -> Any:
    needed = truth(condition)
    chosen = where(needed, value, otherwise)
    if not (isinstance(needed, Value) and chosen.expr.op == "select"):
        return chosen
    test, (written, if_true, if_false) = needed.expr, chosen.expr.args
    if written is not test and written is not build.invert(test):
        return chosen
    first = if_false if written is test else if_true
    # A loop that runs at most once is the IR's way to branch. What depends on its index is inside.
    scope, whole = object(), chosen.expr
    index = build.variable("once", I32, bounds=(0, 0), scope=scope)
    axis, step = (ROW, index) if current().rank > 1 else (COLUMN, build.mul(index, _VECTOR))

    def inside(expr: Expr) -> Expr:
        args = [*expr.args]
        if expr.op == "read" and expr.attr.border:
            args[axis] = build.add(args[axis], step)
        elif expr.op == "read_at":
            args[COLUMN] = build.add(args[COLUMN], build.cast(index, args[COLUMN].dtype))
        elif expr.op == "table":
            args[0] = build.add(args[0], build.cast(index, args[0].dtype))
        return build.with_args(expr, tuple(args)) if args != [*expr.args] else expr

    outside = {each: each for each in walk([test, first])}
    (update,) = rewrite([whole], inside, outside)
    bounds = None if whole.dtype.is_float else whole.bounds
    held = build.variable("rare", whole.dtype, bounds=bounds, scope=scope)
    args = build.const(1), test, first, update
    result = loop_result(node("loop", BOOL, args, Loop(index, (held,))), 0)
    return Value(chosen.scalar._replace(expr=result), chosen.deps)
