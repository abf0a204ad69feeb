"""Roughly how much a call computes, from its graph alone. In doubt, it counts too little.

`device="auto"` for data on the host: the quickest for the job, with start-up counted.
"""

import math
from collections.abc import Collection, Iterator, Sequence

from tilewise.call.specialize import Specialization
from tilewise.dtypes import F64
from tilewise.ir import routine
from tilewise.ir.expr import Expr
from tilewise.ir.graph import CHANNEL, Image, Operation
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import (
    Integral,
    Iteration,
    Product,
    Reduction,
    Scan,
    StateUpdate,
    TileMap,
)
from tilewise.ir.shapes import Shapes
from tilewise.ir.traverse import walk
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cpu.threads import thread_count
from tilewise.runtime.device import Device
from tilewise.runtime.devices import each_device
from tilewise.schedule.cost import work_of
from tilewise.schedule.groups import Phase
from tilewise.schedule.needs import needs_of
from tilewise.targets.limits import GpuLimits

Part = Image | Operation

_PASS = 8
"""The operations that take as long as a value's trip to memory and back."""
_SCAN_STEPS = 4
"""How often a scan in vectors combines each value."""


def parts_of(
    outputs: Sequence[Image],
    operations: Sequence[Operation],
    shapes: Shapes,
    done: Collection[Image] = (),
) -> Iterator[tuple[Part, int]]:
    """The stages and operations that run, each with how often. `done` are computed already."""
    effects = [each for each in operations if each.has_effects]
    images: dict[Image, None] = {}
    pending = [*outputs, *(image for each in effects for image in each.operands)]
    while pending:
        if (image := pending.pop()) not in images and image not in done:
            images[image], maker = None, image.maker
            pending += _before(maker) if isinstance(maker, Iteration) else needs_of(image)
    yield from ((each, 1) for each in images if each.values)
    for operation in dict.fromkeys([*effects, *(each.maker for each in images if each.maker)]):
        yield operation, 1
        if isinstance(operation, Iteration):
            step = parts_of(operation.updates, operation.inner, shapes, {*done, *images})
            yield from ((part, times * operation.turns(shapes)) for part, times in step)


def _before(iteration: Iteration) -> tuple[Image, ...]:
    return *iteration.initial, *iteration.fixed


def expressions_in(part: Part) -> list[Expr]:
    if isinstance(part, StateUpdate | TileMap):
        return walk(routine.expressions(part.body))
    return walk(part.values) if isinstance(part, Image) else []


def operations_in(part: Part, shapes: Shapes) -> float:
    """On 32-bit values. What an operation does to its operands first belongs to those stages."""
    if isinstance(part, Image):
        work = work_of(Phase((part,), False))
        sorted_values = {each.args for each in walk(part.values) if each.op == "rank"}
        sorting = sum(len(each) * math.log2(len(each)) / 2 for each in sorted_values)
        return math.prod(shapes.grid(part)) * (work.operations + sorting) * work.element_size / 4
    grid = shapes.grid(part.operands[0])
    values = math.prod(grid) * part.operands[0].planes
    match part:
        case Product():
            assert part.left.columns is not None
            (result,) = part.results
            products = math.prod(shapes(result)) * grid[part.left.columns]
            return products * max(result.dtype.size / 4, 1) + values * _PASS
        case Reduction() | Scan() | Integral():
            steps = 1 if isinstance(part, Reduction) else _SCAN_STEPS
            return values * (_PASS + steps * len(walk(part.monoid.combined)))
        case StateUpdate():
            return math.prod(grid) * (_PASS + _in_routine(part.body, set()))
        case TileMap():
            tiles = (ceiling(n, side) for n, side in zip(grid[:CHANNEL], part.tile, strict=True))
            return math.prod((*tiles, *grid[CHANNEL:])) * _in_routine(part.body, set())
    return values * _PASS


def _in_routine(body: Sequence[routine.Step], seen: set[Expr]) -> float:
    total = 0.0
    for step in body:
        if isinstance(step, routine.Branch):
            total += (_in_routine(step.body, seen) + _in_routine(step.otherwise, seen)) / 2
        elif isinstance(step, routine.Repeat | routine.Parallel):
            total += _trips(step) * _in_routine(step.body, seen)
        else:
            fresh = walk(routine.expressions(step), seen)
            seen.update(fresh)
            total += sum(bool(each.args) for each in fresh) + hasattr(step, "element")
    return total


def _trips(loop: routine.Repeat | routine.Parallel) -> float:
    if isinstance(loop, routine.Parallel):
        return math.prod(each.bounds[1] + 1 for each in loop.indices)
    if not loop.counter or any(each.op != "const" for each in (loop.leave, *loop.counter[1:])):
        return 1
    return len(range(*(each.attr for each in loop.counter[1:])))


_GPU_START_SECONDS = 1.0
_TRANSFER_BYTES_A_SECOND = 7e9
_VECTOR_OPERATIONS_A_SECOND = 3e9


def seconds_on_the_cpu(made: Specialization) -> float:
    graph, shapes = made.traced.graph, made.shapes()
    parts = parts_of(graph.outputs, graph.operations, shapes)
    operations = sum(times * operations_in(part, shapes) for part, times in parts)
    return operations * 4 / CPU.limits.vector_bytes / _VECTOR_OPERATIONS_A_SECOND / thread_count()


def _bytes_moved(made: Specialization) -> int:
    """State goes there and comes back."""
    states = {each for each, name in made.traced.sources.items() if name in made.traced.states}
    return sum(
        math.prod(view.shape) * view.dtype.size * (2 if image in states else 1)
        for image, view in made.views.items()
    )


def _needs_float64(made: Specialization) -> bool:
    graph = made.traced.graph
    parts = [part for part, _ in parts_of(graph.outputs, graph.operations, made.shapes())]
    arrays = (each for part in parts if not isinstance(part, Image) for each in part.results)
    values = (each for part in parts for each in expressions_in(part))
    return any(each.dtype is F64 for some in (made.views, arrays, values) for each in some)


def quickest_device(made: Specialization) -> Device:
    on_a_gpu = _GPU_START_SECONDS + _bytes_moved(made) / _TRANSFER_BYTES_A_SECOND
    if seconds_on_the_cpu(made) <= on_a_gpu:
        return CPU
    needs_float64 = _needs_float64(made)
    for device in each_device():
        is_gpu = isinstance(device.limits, GpuLimits) and not device.is_software
        if is_gpu and (not needs_float64 or getattr(device.limits, "has_float64", False)):
            return device
    return CPU
