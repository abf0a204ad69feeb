"""`device="auto"` for data on the host: the quickest device, with a GPU's start-up counted.

The call's work is estimated from its graph alone. In doubt, the estimate is too low.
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
    Correlation,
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
from tilewise.schedule.dependency_graph import images_needed_by
from tilewise.schedule.groups import Phase
from tilewise.targets.limits import GpuLimits

GraphNode = Image | Operation

_GPU_START_SECONDS = 1.0
_TRANSFER_BYTES_A_SECOND = 7e9
_VECTOR_OPERATIONS_A_SECOND = 3e9
_PASS = 8
"""The operations that take as long as a value's trip to memory and back."""
_SCAN_STEPS = 4
"""How often a scan in vectors combines each value."""
_FFT = 200
"""The operations that take as long as a value's transforms."""
_STEPS_BEFORE_A_TEST_HOLDS = 8


def quickest_device(spec: Specialization) -> Device:
    on_a_gpu = _GPU_START_SECONDS + _bytes_moved(spec) / _TRANSFER_BYTES_A_SECOND
    if _seconds_on_the_cpu(spec) <= on_a_gpu:
        return CPU
    needs_float64 = _needs_float64(spec)
    for device in each_device():
        is_gpu = isinstance(device.limits, GpuLimits) and not device.is_software
        if is_gpu and (not needs_float64 or getattr(device.limits, "has_float64", False)):
            return device
    return CPU


def _seconds_on_the_cpu(spec: Specialization) -> float:
    graph, shapes = spec.traced.graph, spec.shapes()
    nodes = _nodes_run(graph.outputs, graph.operations, shapes)
    operations = sum(times * _operations_in(node, shapes) for node, times in nodes)
    return operations * 4 / CPU.limits.vector_bytes / _VECTOR_OPERATIONS_A_SECOND / thread_count()


def _bytes_moved(spec: Specialization) -> int:
    """The bytes to copy to a GPU and back. State goes both ways."""
    states = {each for each, name in spec.traced.sources.items() if name in spec.traced.states}
    return sum(
        math.prod(view.shape) * view.dtype.size * (2 if image in states else 1)
        for image, view in spec.views.items()
    )


def _needs_float64(spec: Specialization) -> bool:
    graph = spec.traced.graph
    nodes = [node for node, _ in _nodes_run(graph.outputs, graph.operations, spec.shapes())]
    arrays = (each for node in nodes if not isinstance(node, Image) for each in node.results)
    values = (each for node in nodes for each in _expressions_in(node))
    return any(each.dtype is F64 for some in (spec.views, arrays, values) for each in some)


def _nodes_run(
    outputs: Sequence[Image],
    operations: Sequence[Operation],
    shapes: Shapes,
    done: Collection[Image] = (),
) -> Iterator[tuple[GraphNode, int]]:
    """Yields the stages and operations that run, each with how often, other than `done`."""
    effects = [each for each in operations if each.has_effects]
    images: dict[Image, None] = {}
    pending = [*outputs, *(image for each in effects for image in each.operands)]
    while pending:
        if (image := pending.pop()) not in images and image not in done:
            images[image], producer = None, image.producer
            if isinstance(producer, Iteration):
                pending += *producer.initial, *producer.fixed
            elif isinstance(producer, Correlation):  # whose check seldom takes the direct sum
                pending.append(producer.operands[0])
            else:
                pending += images_needed_by(image)
    yield from ((each, 1) for each in images if each.values)
    producers = (each.producer for each in images if each.producer)
    for operation in dict.fromkeys([*effects, *producers]):
        yield operation, 1
        if isinstance(operation, Iteration):
            step = _nodes_run(operation.updates, operation.inner, shapes, {*done, *images})
            count = operation.trip_count(shapes)
            count = min(count, _STEPS_BEFORE_A_TEST_HOLDS) if operation.until else count
            yield from ((node, times * count) for node, times in step)


def _expressions_in(node: GraphNode) -> list[Expr]:
    if isinstance(node, StateUpdate | TileMap):
        return walk(routine.expressions(node.body))
    return walk(node.values) if isinstance(node, Image) else []


def _operations_in(node: GraphNode, shapes: Shapes) -> float:
    """Estimates the work in 32-bit operations. An operation's prologue counts as stages."""
    if isinstance(node, Image):
        work = work_of(Phase((node,)))
        sorted_values = {each.args for each in walk(node.values) if each.op == "rank"}
        sorting = sum(len(each) * math.log2(len(each)) / 2 for each in sorted_values)
        return math.prod(shapes.grid(node)) * (work.operations + sorting) * work.element_size / 4
    grid = shapes.grid(node.operands[0])
    values = math.prod(grid) * node.operands[0].planes
    match node:
        case Product():
            assert node.left.columns is not None
            (result,) = node.results
            products = math.prod(shapes(result)) * grid[node.left.columns]
            return products * max(result.dtype.size / 4, 1) + values * _PASS
        case Reduction() | Scan() | Integral():
            steps = 1 if isinstance(node, Reduction) else _SCAN_STEPS
            return values * (_PASS + steps * len(walk(node.monoid.combined)))
        case Correlation():
            return values * _FFT
        case StateUpdate():
            return math.prod(grid) * (_PASS + _in_routine(node.body, set()))
        case TileMap():
            tiles = (ceiling(n, side) for n, side in zip(grid[:CHANNEL], node.tile, strict=True))
            return math.prod((*tiles, *grid[CHANNEL:])) * _in_routine(node.body, set())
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
