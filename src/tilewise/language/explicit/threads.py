"""Where a thread is in its launch. Positions are in array order: y before x."""

import math
from typing import Any

from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Barrier
from tilewise.language.arithmetic import Scalar
from tilewise.language.context import Launch, current, launch
from tilewise.language.dependencies import PIXEL
from tilewise.language.values import Value


def of_thread(expr: Expr, wraps: bool = False) -> Value:
    """A value that may differ from thread to thread."""
    return Value(Scalar(expr, wraps), frozenset((PIXEL,)))


def _as_launched(values: list[Any], given: Any) -> Any:
    """A number where the launch gave a number, and otherwise a tuple as long as it gave."""
    return tuple(values[-len(given) :]) if isinstance(given, tuple) else values[-1]


def threads_on_each_axis(launched: Launch) -> list[int]:
    threads = launched.threads if isinstance(launched.threads, tuple) else (launched.threads,)
    return [1] * (len(launched.positions.group) - len(threads)) + list(threads)


def _thread_on_each_axis(launched: Launch) -> list[Any]:
    extents, index = threads_on_each_axis(launched), of_thread(launched.positions.thread)
    places = [index // math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    return [
        place % extent if place.expr.bounds[1] >= extent else place
        for place, extent in zip(places, extents, strict=True)
    ]


def thread_position() -> Any:
    """This thread's position in its threadgroup."""
    return _as_launched(_thread_on_each_axis(launch()), launch().threads)


def thread_index() -> Any:
    """This thread's number in its threadgroup, counted along the last axis first."""
    return of_thread(launch().positions.thread)


def group_position() -> Any:
    """This threadgroup's position in the launch."""
    return _as_launched([*map(of_thread, launch().positions.group)], launch().groups)


def grid_position() -> Any:
    """This thread's position among all threads of the launch."""
    launched = launch()
    parts = launched.positions.group, threads_on_each_axis(launched), _thread_on_each_axis(launched)
    places = [of_thread(group) * size + thread for group, size, thread in zip(*parts, strict=True)]
    tuples = any(isinstance(each, tuple) for each in (launched.groups, launched.threads))
    return tuple(places) if tuples else places[0]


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
