"""Where a thread is in its launch. Positions are in array order: y before x."""

import math
from typing import Any

from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Barrier
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.context import PIXEL, LaunchContext, current, launch
from tilewise.language.core.values import Value


def per_thread(expr: Expr, wraps: bool = False) -> Value:
    """A value that may differ from thread to thread."""
    return Value(Scalar(expr, wraps), frozenset((PIXEL,)))


def _as_launched(values: list[Any], requested: Any) -> Any:
    """`values` as a number if `requested` is a number, and otherwise as a tuple of its length."""
    return tuple(values[-len(requested) :]) if isinstance(requested, tuple) else values[-1]


def threads_on_each_axis(launched: LaunchContext) -> list[int]:
    threads = launched.threads if isinstance(launched.threads, tuple) else (launched.threads,)
    return [1] * (len(launched.positions.group) - len(threads)) + list(threads)


def _thread_on_each_axis(launched: LaunchContext) -> list[Any]:
    extents, index = threads_on_each_axis(launched), per_thread(launched.positions.thread)
    if axes := launched.positions.axes:
        return [index * 0] * (len(extents) - len(axes)) + [*map(per_thread, axes)]
    positions = [index // math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    return [
        position % extent if position.expr.bounds[1] >= extent else position
        for position, extent in zip(positions, extents, strict=True)
    ]


def thread_position() -> Any:
    """This thread's position in its threadgroup."""
    return _as_launched(_thread_on_each_axis(launch()), launch().threads)


def thread_index() -> Any:
    """This thread's number in its threadgroup, counted along the last axis first."""
    return per_thread(launch().positions.thread)


def group_position() -> Any:
    """This threadgroup's position in the launch."""
    return _as_launched([*map(per_thread, launch().positions.group)], launch().groups)


def grid_position() -> Any:
    """This thread's position among all threads of the launch."""
    launched = launch()
    parts = launched.positions.group, threads_on_each_axis(launched), _thread_on_each_axis(launched)
    index = [per_thread(group) * size + thread for group, size, thread in zip(*parts, strict=True)]
    tuples = any(isinstance(each, tuple) for each in (launched.groups, launched.threads))
    return tuple(index) if tuples else index[0]


def group_shape() -> Any:
    """The `threads` of `kernel[groups, threads]`, known while compiling."""
    return launch().threads


def grid_shape() -> Any:
    """The `groups` of `kernel[groups, threads]`."""
    return launch().groups


def barrier() -> None:
    """Waits for every thread of the threadgroup, and shows each what the others have written."""
    launch()
    current().record(Barrier())
