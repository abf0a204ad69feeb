"""What the CPU's and the GPU's scatters share: totals, and the loop over a pixel's repetitions."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.dtypes import BOOL, I32
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Buffer, For, TripCount
from tilewise.ir.traverse import walk
from tilewise.lower.builder import Builder
from tilewise.ops.scatter.accumulators import Accumulator
from tilewise.schedule.dataflow import is_kernel_variable
from tilewise.schedule.groups import Group


class Field(NamedTuple):
    """One total for each bin, in a buffer of its own."""

    accumulator: Accumulator
    buffer: Buffer


def any_lane(lanes: Expr) -> Expr:
    return lanes if lanes.lanes == 1 else node("any", BOOL, (lanes,), lanes=1)


@contextlib.contextmanager
def repeating(builder: Builder, group: Group, count: Expr) -> Iterator[Expr]:
    """Opens the loop whose variable the group's values take as the repetition's number."""
    used = filter(is_kernel_variable, walk(group.phases[0].values))
    number, most = next(used, build.variable("repetition", I32)), group.outputs[-1].values[0].bounds
    ends = build.const(0), builder.let("repeats", count), build.const(1)
    loop = For(number, *ends, trips=TripCount(most[1], is_limit=False))
    builder.add(loop)
    with builder.inside(loop.body):
        yield number
