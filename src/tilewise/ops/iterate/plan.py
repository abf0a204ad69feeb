"""A step of `tw.iterate` that is one kernel, as launches that each take a round of steps.

`tw.iterate` as a loop of launches, between two arrays that trade places after each turn.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import CHANNEL, COLUMN, Graph, Image, Shape, Table, Uniform
from tilewise.ir.int_math import ceiling
from tilewise.ir.operations import Iteration, new_counter
from tilewise.ir.symbolic_int import Formula
from tilewise.lower.signature import Signature
from tilewise.ops.iterate import gpu as gpu_iterate
from tilewise.ops.iterate import schedule_model
from tilewise.ops.iterate.schedule import (
    Overlap,
    Resident,
    ResidentSchedule,
    other_steps_on_the_cpu,
    steps_on_the_cpu,
    unrolled,
)
from tilewise.plan.materialize import Reading
from tilewise.plan.planner import Planner
from tilewise.plan.stencil import partition_of
from tilewise.schedule import gpu
from tilewise.schedule.bindings import argument_of
from tilewise.schedule.gpu_model import Size
from tilewise.schedule.groups import Group
from tilewise.schedule.needs import results_read_by
from tilewise.targets.limits import GpuLimits

FIRST = new_counter("first_turn")
"""With the loop's own counter, it gives the turn at which a launch begins."""


class Rounds(NamedTuple):
    steps: int
    """In each launch but the last."""
    targets: tuple[Image, ...]
    launch: Callable[[Planner, int], None]
    """Takes a planner in which the state and the targets have homes, and the steps to take."""


def rounds_of(planner: Planner, operation: Iteration, count: int) -> Rounds | None:
    """None if the step takes several kernels."""
    grid = planner.shapes.grid(operation.state[0])
    if 0 in grid or not _is_on_one_grid(planner, operation, grid):
        return None
    request, fused = planner.request, planner.choices.pinned.fused
    planner.prepare(operation.updates)
    step = Reading(planner, grid).graph_of(operation.updates)
    step = dataclasses.replace(step, name=operation.name)
    end = planner.number(new_counter("turns"), count)
    turn = _value(operation.turn)

    def as_one(graph: Graph) -> Group | None:
        *earlier, last = partition_of(graph, planner.limits, planner.interleave, fused).groups
        return None if earlier else last

    def chained(steps: int) -> Group | None:
        first = build.add(_value(FIRST), build.mul(turn, steps))
        turns = [build.add(first, each) for each in range(steps)]
        return as_one(unrolled(step, operation.state, turn, turns, end))

    if (single := chained(1)) is None:
        return None
    # Exported source is simple unless it is asked to be quick.
    is_wanted = fused and (request == "staged" if planner.target.is_export else request != "direct")
    if is_wanted and isinstance(planner.limits, GpuLimits):
        group = as_one(unrolled(step, operation.state, turn, [gpu_iterate.TURN], end))
        if group and (found := _resident(planner, operation, group, grid, count)):
            return found
    elif is_wanted:
        steps = steps_on_the_cpu(single, count, math.prod(grid), request == "staged")
        others = functools.partial(other_steps_on_the_cpu, single)
        steps = planner.choices.choose("iterate", steps, others, "steps {}".format)
        while steps > 1:
            if group := chained(steps):
                return Rounds(steps, group.targets, functools.partial(_chained, group, grid))
            steps //= 2
    return Rounds(1, single.targets, lambda planner, _: planner.run(single, grid))


def _value(uniform: Uniform) -> Expr:
    return node("uniform", I32, attr=uniform)


def _is_on_one_grid(planner: Planner, operation: Iteration, grid: Shape) -> bool:
    """Whether the step reads nothing that it has first had to store."""
    if operation.inner or any(planner.shapes.grid(each) != grid for each in operation.state):
        return False
    parts = planner.stored.left_of(operation.updates, grid)
    for read in (argument_of(each) for each in parts if isinstance(each, Expr)):
        if isinstance(read, Table) and read.image and not read.image.maker:
            return False
        is_stage = isinstance(read, Image) and planner.stored.get(read).values
        if is_stage and not planner.stored.is_near(read, grid):  # type: ignore[arg-type]
            return False
    return all(planner.stored.is_near(each, grid) for each in operation.updates)


def _chained(group: Group, grid: Shape, planner: Planner, steps: int) -> None:
    planner.run(group, grid, facts={"steps": f"{steps} a launch, through line buffers"})


_Way = tuple[ResidentSchedule, Overlap] | None


def _in_words(way: _Way) -> str:
    if way is None:
        return "as a stencil"
    return f"steps {way[1].steps}, threads {way[0].threads}, block {way[0].block}"


def _resident(
    planner: Planner, operation: Iteration, group: Group, grid: Shape, count: int
) -> Rounds | None:
    limits = planner.limits
    assert isinstance(limits, GpuLimits)
    fixed = [each for each in group.inputs if each not in operation.state]
    shape = planner.geometry(fixed, grid)
    step = Resident.of(group, operation.state, shape.interleave)
    size = Size(int(shape.layers), int(shape.height), int(shape.row_length))
    anyway = planner.request == "staged"
    usual = gpu.size_class(dataclasses.replace(shape, batch=(size.layers,), depth=1))
    if step is None:
        return None
    most = schedule_model.CONSTANTS.usual_steps if isinstance(count, Formula) else count
    way: _Way = None
    if best := schedule_model.choose(step, usual, limits, anyway):
        exact = not planner.target.is_export
        way = best, schedule_model.overlaps_for(step, best, most, size, limits, exact)[0]
    way = planner.choices.choose(
        "iterate",
        way,
        lambda: [None, *schedule_model.alternatives(step, most, size, limits)],
        _in_words,
    )
    if way is None:
        return None
    schedule, overlap = way

    def launch(planner: Planner, steps: int) -> None:
        margin = schedule.shortened(step, overlap, steps).margin
        facts = {
            "steps": f"{steps} a launch, with the state in registers",
            "tile": f"{schedule.tile} values, {schedule.block} for each thread",
            "margin": f"{margin.rows} rows and {margin.columns} columns on each side",
        }
        geometry = planner.geometry((*group.inputs, *group.targets), grid)
        assert geometry.interleave == step.interleave
        variant = planner.target.variant(group, geometry)
        if planner.target.is_export:
            patterns = tuple(pattern._replace(aligned=False) for pattern in variant.patterns)
            variant = variant._replace(patterns=patterns)
        signature = Signature(group, variant)
        down, across = schedule.tiles(margin, geometry.height, geometry.row_length)
        arguments = signature.arguments(geometry)
        arguments.update(zip(gpu_iterate.COUNTERS, (operation.turn, FIRST), strict=True))
        arguments.update(zip(gpu_iterate.SIZES, (steps, count, *margin), strict=True))
        lowering = functools.partial(gpu_iterate.lower, step, schedule, signature, limits)
        groups = across, down, geometry.layers
        planner.launch(group.name, lowering, arguments, groups, schedule.size, facts)

    return Rounds(overlap.steps, group.targets, launch)


def plan_iteration(planner: Planner, operation: Iteration) -> None:
    count = operation.turns(planner.shapes)
    for result in operation.results:
        planner.shapes(result)  # refuses a step that changes a shape, even if nothing reads it
    if count == 0:
        planner.store_all(operation.initial, [*map(planner.place, operation.results)])
        return
    for image in (*_earlier_results(operation), *operation.fixed):
        planner.array(image)
    rounds = rounds_of(planner, operation, count)
    loop = _Loop(planner, operation, rounds, count)
    launches = ceiling(count, rounds.steps) if rounds else count
    if rounds is None or planner.target.is_export:  # planned, and exported, only once
        loop.copy_in()
        loop.repeat(launches)
        _keep(planner, operation.results, loop.current)
        return
    # The first launch reads the caller's arrays and the last writes them, so nothing is copied.
    if not loop.reads_in_place:
        loop.copy_in()
    elif launches > 1:
        loop.once(loop.rooms("current"))
    loop.repeat(launches - 1 - loop.done)
    loop.once([*map(planner.place, operation.results)])


class _Loop:
    def __init__(
        self, planner: Planner, operation: Iteration, rounds: Rounds | None, count: int
    ) -> None:
        self.planner, self.operation, self.rounds, self.count = planner, operation, rounds, count
        self.current: Sequence[Image] = [*map(planner.stored.get, operation.initial)]
        """The arrays that hold the state."""
        self.done = 0
        """The launches so far."""
        self.reads_in_place = all(map(self._is_usable, self.current, operation.state))
        self._is_callers = [not each.values and not each.maker for each in operation.initial]

    def _is_usable(self, first: Image, own: Image) -> bool:
        planner = self.planner
        if first.values or (first.dtype, planner.shapes(first)) != (own.dtype, planner.shapes(own)):
            return False
        planner.prepare([first])
        return planner.interleave == 1 or planner.placement(first).flattens(planner.shapes(own))

    def rooms(self, which: str) -> list[Image]:
        """Laid out like the caller's arrays if it touches those, so that one kernel serves."""
        planner, rooms = self.planner, []
        for is_callers, own in zip(self._is_callers, self.operation.state, strict=True):
            grid, axes = planner.shapes.grid(own), planner.shapes.axes_of(own)
            flattens = planner.interleave == 1 or axes[-2:] == (COLUMN, CHANNEL)
            is_packed = self.rounds and self.reads_in_place and flattens and is_callers
            name, order = f"{which}_{own.name}", axes if is_packed else None
            rooms.append(planner.temporary(name, own.dtype, own.channels, grid, order))
        return rooms

    def copy_in(self) -> None:
        self.current = self.rooms("current")
        self.planner.store_all(self.operation.initial, self.current)

    def once(self, targets: Sequence[Image]) -> None:
        body = self.planner.nested()
        body.give(self.operation.turn, 0)
        self._turn(body, targets)
        self.current, self.done = targets, self.done + 1

    def repeat(self, launches: int) -> None:
        if launches == 0:
            return
        spare = self.rooms("next")
        swaps = tuple(zip(self.current, spare, strict=True))
        with self.planner.repeating(launches, self.operation.turn, swaps) as (body, _):
            self._turn(body, spare)
        self.done += launches

    def _turn(self, body: Planner, targets: Sequence[Image]) -> None:
        _keep(body, self.operation.state, self.current)
        if self.rounds is None:
            _keep(body, self.operation.updates, targets)
            body.complete(self.operation.updates)
        else:
            _keep(body, self.rounds.targets, targets)
            steps, first = self.rounds.steps, self.done * self.rounds.steps
            body.give(FIRST, first)
            self.rounds.launch(
                body, steps if body.target.is_export else min(steps, self.count - first)
            )


def _keep(planner: Planner, images: Sequence[Image], homes: Sequence[Image]) -> None:
    for image, home in zip(images, homes, strict=True):
        planner.alias(image, home)


def _earlier_results(operation: Iteration) -> list[Image]:
    """What the step reads of operations outside it, which must not run again at every turn."""
    inside = (image for each in operation.inner for image in each.operands)
    read = results_read_by((*operation.updates, *inside))
    return [each for each in read if each.maker not in operation.inner]
