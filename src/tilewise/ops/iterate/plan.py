"""Plans `tw.iterate` as a host loop over two ping-pong buffers.

If a step is one kernel, each launch takes a time tile of several steps (temporal blocking).
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import BATCH, CHANNEL, COLUMN, DEPTH, Graph, Image, Shape, Table, Uniform
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import Iteration, Until, new_counter
from tilewise.ir.symbolic_int import Formula
from tilewise.lower.signature import Signature
from tilewise.ops.iterate import gpu, model, schedule, until_plan, windows
from tilewise.ops.iterate.schedule import Overlap, ResidentSchedule, ResidentStep
from tilewise.plan.planner import Planner
from tilewise.plan.stencil import partition_of
from tilewise.schedule.bindings import argument_of
from tilewise.schedule.dependency_graph import results_read_by
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.gpu import size_class
from tilewise.schedule.gpu_model import SizeClass
from tilewise.schedule.groups import Group
from tilewise.schedule.workload import Workload, workload_of
from tilewise.targets.limits import GpuLimits

FIRST_ITERATION = new_counter("first_turn")
"""With the host loop's counter, this gives the iteration at which a launch begins."""
_Option = tuple[ResidentSchedule, Overlap] | None


class TimeTile(NamedTuple):
    """The consecutive steps that one launch takes."""

    steps: int
    """How many there are in each launch but the last."""
    destinations: tuple[Image, ...]
    launch: Callable[[Planner, int], None]
    """Takes a planner in which the state and destinations have buffers, and a number of steps."""


def plan_iteration(planner: Planner, operation: Iteration) -> None:
    count = operation.trip_count(planner.shapes)
    for result in operation.results:
        planner.shapes(result)  # refuses a step that changes a shape, even if nothing reads it
    if count == 0:
        planner.compute_all_into(operation.initial, [*map(planner.allocate, operation.results)])
        return
    for image in _earlier_results(operation):
        planner.materialize(image)
    first = _copied_with_fixed(planner, operation) if planner.target.is_export else None
    for image in operation.fixed:
        planner.materialize(image)
    if operation.until:
        _plan_until(planner, operation, operation.until, count, first)
        return
    time_tile = time_tile_of(planner, operation, count)
    loop = _Loop(planner, operation, time_tile, count)
    launches = ceiling(count, time_tile.steps) if time_tile else count
    if time_tile is None or first:  # planned, and exported, only once
        loop.current = first or loop.copied_in()
        loop.repeat(launches)
        _alias_all(planner, operation.results, loop.current)
        return
    # The first launch reads the caller's arrays and the last writes them, so nothing is copied.
    if not loop.reads_in_place:
        loop.current = loop.copied_in()
    elif launches > 1:
        loop.once(loop.new_buffers("current"))
    loop.repeat(launches - 1 - loop.done)
    loop.once([*map(planner.allocate, operation.results)])


def _plan_until(
    planner: Planner, operation: Iteration, until: Until, count: int, first: list[Image] | None
) -> None:
    """Plans a loop of rounds, each of which ends in one step with its test.

    On the way to a fixed point, no harm comes of going too far. So a round first takes untested
    steps, in time tiles. The test is still of one step, since a state may cycle.
    """
    may_skip = until.is_fixed_point and (isinstance(count, Formula) or count > 1)
    most = until_plan.most_untested(planner)
    time_tile = time_tile_of(planner, operation, most) if may_skip else None
    untested = until_plan.untested_steps(planner, time_tile.steps) if time_tile else 0
    loop = _Loop(planner, operation, time_tile, most)
    loop.reads_in_place = False
    loop.current = first or loop.copied_in()
    spare = loop.new_buffers("next")
    rounds = count // (untested + 1)
    if until.has_cap and untested:
        loop.take(planner, count - rounds * (untested + 1), spare)
    test = until_plan.StepWithTest(planner, operation, until, loop.current)
    swaps = *zip(loop.current, spare, strict=True), *test.swaps
    counter = new_counter("round") if untested else operation.counter
    with planner.host_loop(rounds, counter, swaps, test.exit) as (body, _):
        loop.take(body, untested, spare)
        _alias_all(body, operation.state, loop.current)
        test.launch(body, spare)
    _alias_all(planner, operation.results, loop.current)


def _copied_with_fixed(planner: Planner, operation: Iteration) -> list[Image]:
    """Stores the first state, and in the same launch the stages that no step changes."""
    tables, grid_of = [each.image for each in planner.graph.tables], planner.shapes.grid
    stages = (each for each in operation.fixed if each not in tables)
    fixed = {
        each: planner.temporary(
            each.name, storage_type(each.dtype, each.values), each.channels, grid_of(each)
        )
        for each in dict.fromkeys(stages)
        if each not in planner.materialized
    }
    first = [
        planner.temporary(f"current_{each.name}", each.dtype, each.channels, grid_of(each))
        for each in operation.state
    ]
    planner.compute_all_into([*fixed, *operation.initial], [*fixed.values(), *first])
    for stage, array in fixed.items():
        planner.materialized.add(stage, array)
    return first


def time_tile_of(planner: Planner, operation: Iteration, count: int) -> TimeTile | None:
    """Chooses the temporal blocking. Returns None if a step takes several kernels."""
    grid = planner.shapes.grid(operation.state[0])
    if 0 in grid or not _is_on_one_grid(planner, operation, grid):
        return None
    request, fused = planner.request, planner.choices.pinned.fused
    planner.plan_producers(operation.updates)
    step = planner.subgraph(operation.updates, grid)
    step = dataclasses.replace(step, name=operation.name)
    end = planner.add_uniform(new_counter("turns"), count)
    counter = _value(operation.counter)

    def as_one(graph: Graph, workload: Workload | None = None) -> Group | None:
        problem = graph, planner.limits, planner.interleave, fused, None, workload
        *earlier, last = partition_of(*problem).groups
        return None if earlier else last

    def chained(steps: int, workload: Workload | None = None) -> Group | None:
        first = build.add(_value(FIRST_ITERATION), build.mul(counter, steps))
        iterations = [build.add(first, each) for each in range(steps)]
        return as_one(schedule.unrolled(step, operation.state, counter, iterations, end), workload)

    if (single := chained(1)) is None:
        return None
    is_wanted = fused and request != "direct" and not planner.target.fragment
    if is_wanted and isinstance(planner.limits, GpuLimits):
        group = as_one(schedule.unrolled(step, operation.state, counter, [gpu.ITERATION], end))
        if group and (found := _resident(planner, operation, group, grid, count)):
            return found
        if grid[DEPTH] > 1 and not planner.target.is_export:  # no volume fits in registers
            workload = workload_of(math.prod(grid), grid, planner.limits)
            chains = functools.partial(chained, workload=workload)
            if found := _sliding(planner, chains, grid, count * schedule.can_chain(single)):
                return found
    elif is_wanted:
        steps = schedule.steps_on_the_cpu(single, count, math.prod(grid), request == "staged")
        others = functools.partial(schedule.other_steps_on_the_cpu, single)
        steps = planner.choices.choose("iterate", steps, others, "steps {}".format)
        while steps > 1:
            if group := chained(steps):
                return _chain(group, grid, steps, "through line buffers")
            steps //= 2
    return TimeTile(1, single.destinations, lambda planner, _: planner.launch_group(single, grid))


def _value(uniform: Uniform) -> Expr:
    return node("uniform", I32, attr=uniform)


def _is_on_one_grid(planner: Planner, operation: Iteration, grid: Shape) -> bool:
    """Whether the step reads nothing that would have to be materialized at every iteration."""
    if operation.in_step or any(planner.shapes.grid(each) != grid for each in operation.state):
        return False
    parts = planner.materialized.remaining(operation.updates, grid)
    reads = (each for each in parts if isinstance(each, Expr) and each.op == "read_at")
    positions = (each for each in parts if isinstance(each, Expr) and each.op == "position")
    if any(each.attr.number >= BATCH for each in positions):
        return False
    if not all(planner.materialized.can_fuse(e, grid) for e in reads):
        return False
    for read in (argument_of(each) for each in parts if isinstance(each, Expr)):
        if isinstance(read, Table) and read.image and not read.image.producer:
            return False
        is_stage = isinstance(read, Image) and planner.materialized.get(read).values
        if is_stage and not planner.materialized.is_on_grid(read, grid):  # type: ignore[arg-type]
            return False
    return all(planner.materialized.is_on_grid(each, grid) for each in operation.updates)


def _chain(group: Group, grid: Shape, steps: int, how: str) -> TimeTile:
    def launch(planner: Planner, steps: int) -> None:
        planner.launch_group(group, grid, facts={"steps": f"{steps} a launch, {how}"})

    return TimeTile(steps, group.destinations, launch)


def _sliding(
    planner: Planner, chained: Callable[[int], Group | None], grid: Shape, count: int
) -> TimeTile | None:
    """Returns the longest chain of steps that fusion finds no cause to cut."""
    chains: dict[int, Group] = {}
    for steps in range(2, min(count, schedule.MOST_SLIDING_STEPS) + 1):
        if (group := chained(steps)) is None:
            break
        chains[steps] = group
    if not chains:
        return None
    steps = planner.choices.choose("iterate", max(chains), chains.keys, "steps {}".format)
    return _chain(chains[steps], grid, steps, "as a chain of stages")


def _in_words(option: _Option) -> str:
    if option is None:
        return "as a stencil"
    return f"steps {option[1].steps}, threads {option[0].threads}, block {option[0].block}"


def _resident(
    planner: Planner, operation: Iteration, group: Group, grid: Shape, count: int
) -> TimeTile | None:
    """Returns a register-resident time tile, or None if one step to a launch is better."""
    limits = planner.limits
    assert isinstance(limits, GpuLimits)
    fixed = [each for each in group.inputs if each not in operation.state]
    shape = planner.geometry(fixed, grid)
    step = ResidentStep.of(group, operation.state, shape.interleave)
    size = SizeClass(int(shape.layers), int(shape.height), int(shape.row_length))
    forced = planner.request == "staged"
    usual = size_class(dataclasses.replace(shape, batch=(size.layers,), depth=1))
    if step is None:
        return None
    most = model.COSTS.usual_steps if isinstance(count, Formula) else count
    option: _Option = None
    is_export = planner.target.is_export
    problem = (most, size) if is_export else (model.COSTS.usual_steps, usual)
    if best := model.choose(step, *problem, limits, forced, is_export):
        option = best, model.overlaps_for(step, best, most, size, limits, not is_export)[0]
    others = functools.partial(model.alternatives, step, most, size, limits)
    option = planner.choices.choose("iterate", option, lambda: [None, *others()], _in_words)
    if option is None:
        return None
    resident, overlap = option

    def launch(planner: Planner, steps: int) -> None:
        margin = resident.shortened(step, overlap, steps).margin
        facts = {
            "steps": f"{steps} a launch, with the state in registers",
            "tile": f"{resident.tile} values, {resident.block} for each thread",
            "margin": f"{margin.rows} rows and {margin.columns} columns on each side",
        }
        geometry = planner.geometry((*group.inputs, *group.destinations), grid)
        assert geometry.interleave == step.interleave
        variant_of = planner.target.plain_variant if is_export else planner.target.variant
        signature = Signature(group, variant_of(group, geometry))
        down, across = resident.tiles(margin, geometry.height, geometry.row_length)
        arguments = signature.arguments(geometry)
        arguments.update(zip(gpu.COUNTERS, (operation.counter, FIRST_ITERATION), strict=True))
        arguments.update(zip(gpu.SIZES, (steps, count, *margin), strict=True))
        lowering = (
            functools.partial(windows.lower, step, resident, Overlap(steps, margin), signature)
            if is_export
            else functools.partial(gpu.lower, step, resident, signature, limits)
        )
        groups = across, down, geometry.layers
        planner.launch(group.name, lowering, arguments, groups, resident.size, facts)

    return TimeTile(overlap.steps, group.destinations, launch)


class _Loop:
    """Appends an iteration's launches, and tracks which buffers hold the state."""

    def __init__(
        self, planner: Planner, operation: Iteration, time_tile: TimeTile | None, count: int
    ) -> None:
        self.planner, self.operation = planner, operation
        self.time_tile, self.count = time_tile, count
        self.current: Sequence[Image] = [*map(planner.materialized.get, operation.initial)]
        """The arrays that hold the state."""
        self.done = 0
        """The number of launches so far."""
        usable = map(self._is_usable, self.current, operation.state)
        self.reads_in_place = not planner.target.is_export and all(usable)
        self._is_callers = [not each.values and not each.producer for each in operation.initial]

    def _is_usable(self, first: Image, state: Image) -> bool:
        planner, shape = self.planner, self.planner.shapes(state)
        if first.values or first.dtype != state.dtype or planner.shapes(first) != shape:
            return False
        planner.plan_producers([first])
        return planner.interleave == 1 or planner.placement(first).flattens(shape)

    def new_buffers(self, which: str) -> list[Image]:
        """Allocates state, laid out like any caller's arrays in use, so that one kernel serves."""
        planner, buffers = self.planner, []
        for is_callers, state in zip(self._is_callers, self.operation.state, strict=True):
            grid, axes = planner.shapes.grid(state), planner.shapes.axes_of(state)
            flattens = planner.interleave == 1 or axes[-2:] == (COLUMN, CHANNEL)
            is_packed = self.time_tile and self.reads_in_place and flattens and is_callers
            name, order = f"{which}_{state.name}", axes if is_packed else None
            buffers.append(planner.temporary(name, state.dtype, state.channels, grid, order))
        return buffers

    def copied_in(self) -> list[Image]:
        buffers = self.new_buffers("current")
        self.planner.compute_all_into(self.operation.initial, buffers)
        return buffers

    def once(self, destinations: Sequence[Image]) -> None:
        body = self.planner.nested()
        body.bind_uniform(self.operation.counter, 0)
        self._launch(body, destinations)
        self.current, self.done = destinations, self.done + 1

    def repeat(self, launches: int) -> None:
        if launches == 0:
            return
        spare = self.new_buffers("next")
        swaps = tuple(zip(self.current, spare, strict=True))
        with self.planner.host_loop(launches, self.operation.counter, swaps) as (body, _):
            self._launch(body, spare)
        self.done += launches

    def take(self, planner: Planner, steps: int, spare: Sequence[Image]) -> None:
        """Appends up to `count` steps that ignore their number, as the last ones of `count`."""
        if steps == 0:
            return
        assert self.time_tile is not None
        launches = ceiling(steps, self.time_tile.steps)
        swaps = tuple(zip(self.current, spare, strict=True))
        with planner.host_loop(launches, self.operation.counter, swaps) as (body, _):
            self._launch(body, spare, skipped=self.count - steps)

    def _launch(self, body: Planner, destinations: Sequence[Image], skipped: int = 0) -> None:
        _alias_all(body, self.operation.state, self.current)
        if self.time_tile is None:
            _alias_all(body, self.operation.updates, destinations)
            body.compute_outputs(self.operation.updates)
        else:
            _alias_all(body, self.time_tile.destinations, destinations)
            steps, first = self.time_tile.steps, skipped + self.done * self.time_tile.steps
            body.bind_uniform(FIRST_ITERATION, first)
            steps = steps if body.target.is_export else min(steps, self.count - first)
            self.time_tile.launch(body, steps)


def _alias_all(planner: Planner, images: Sequence[Image], arrays: Sequence[Image]) -> None:
    for image, array in zip(images, arrays, strict=True):
        planner.alias(image, array)


def _earlier_results(operation: Iteration) -> list[Image]:
    """Returns the outer results that the step reads, so that they are computed only once."""
    inside = (image for each in operation.inner for image in each.operands)
    test = operation.until.tests if operation.until else ()
    read = results_read_by((*operation.updates, *test, *inside))
    return [each for each in read if each.producer not in operation.inner]
