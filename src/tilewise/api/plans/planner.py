"""Decides which arrays exist, and puts a graph's launches in order.

It works backwards from the outputs. Stencils it plans itself. For an operation it calls
`plan(planner, operation)` in the module of this package that the operation's `form` names.
"""

import contextlib
import copy
import dataclasses
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from tilewise.api.keywords import Request
from tilewise.api.plans.chains import SHORT_ROW, in_long_rows
from tilewise.api.plans.choices import Choice, Choices
from tilewise.api.plans.placements import Placement, geometry_of, in_rows, packed
from tilewise.api.plans.reading import Reading, copy_of
from tilewise.api.plans.stencil import StencilStep, groups_of, step_for
from tilewise.api.plans.steps import Operand, Plan, Repeat, Step, Swaps, launches
from tilewise.dtypes import I32, DType
from tilewise.ir.expr import Expr
from tilewise.ir.iteration import new_counter
from tilewise.ir.limits import CpuLimits, GpuLimits, Limits
from tilewise.ir.reductions import Sink
from tilewise.ir.shapes import Shapes, changed
from tilewise.ir.stages import CHANNEL, Graph, Image, Operation, Shape, Table, Uniform
from tilewise.ir.traverse import rewrite, walk
from tilewise.lower.signature import Signature
from tilewise.schedule import gpu
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.geometry import Geometry, variant_of
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import reads_in, stages_behind
from tilewise.schedule.needs import behind, tables_in
from tilewise.schedule.schedules import KernelSchedule, Schedule
from tilewise.schedule.staging import turned


class Planner:
    general = False
    """Whether the plan must serve images of every size: its extents are then `Formula`s."""
    textures = False
    """Whether the call's images are textures, which only the kernels of stencils can read."""
    fragment = False
    """Whether the plan is one draw, whose pixels cannot wait for each other."""

    def __init__(
        self,
        graph: Graph,
        arrays: Mapping[Image, Placement],
        shapes: Shapes,
        limits: Limits,
        request: Request,
    ) -> None:
        """`arrays` are the graph's inputs and outputs."""
        self.graph, self.shapes, self.limits, self.request = graph, shapes, limits, request
        self.placements = dict(arrays)
        """Of the arrays that a call has: its inputs, outputs and temporaries."""
        self.homes: dict[Image | Table, Image] = {each: each for each in arrays}
        """Which of those holds each other array or table."""
        self.views: dict[Image, Placement] = {}
        """Of the arrays that see their homes' memory in a way of their own."""
        self.stored: dict[Image, Image] = {}
        """The array that holds each stage which has been computed whole."""
        self.temporaries: dict[Image, int] = {}
        self.numbers: dict[Uniform, int] = {
            extent.attr: shapes(table.image)[axis]
            for table in graph.tables
            for extent, axis in zip(table.shape, table.axes, strict=True)
            if table.image and extent.op == "uniform"
        }
        self._given: dict[Uniform, Uniform] = {}
        self.steps: list[Step | Repeat] = []
        self._pending: list[Image] = []
        self._running: list[Operation] = []
        self._needs: dict[Image, list[Image]] = {}
        self._affecting: list[Image] = []
        """The operands of the operations that run for their effects."""
        channels = {CHANNEL: shapes.call[CHANNEL]}
        # An output whose channels have been reduced has no say in how the others are seen.
        seen = (p for i, p in arrays.items() if not (i.values and p.shape[CHANNEL] == 1))
        flat = [each.flattens(changed(each.shape, channels)) for each in seen]
        self.interleave = shapes.call[CHANNEL] if graph.alike and all(flat) else 1
        pinned = Schedule(request) if isinstance(request, KernelSchedule) else request
        pinned = pinned if isinstance(pinned, Schedule) else Schedule()
        if self.general:  # the other forms' alternatives are offered for one size
            stencils = (each for each in pinned.kernels if isinstance(each, KernelSchedule))
            pinned = Schedule(*stencils, fused=pinned.fused)
        self.choices = Choices(pinned)

    def plan(self) -> Plan:
        effects = [each for each in self.graph.operations if each.has_effects]
        self.complete(self.graph.outputs, effects)
        schedule, choices = self.choices.schedule, tuple(self.choices.made)
        return Plan(
            tuple(self.steps), self.temporaries, self.numbers, schedule, choices, self._key()
        )

    def _key(self) -> str:
        others = [step.key for step, _ in launches(self.steps) if not isinstance(step, StencilStep)]
        if others:
            values = sum(math.prod(map(int, each.shape)) for each in self.placements.values())
            others.append(f"about 8**{values.bit_length() // 3} values")
        return "\n".join((str(self.limits), *(each.subject for each in self.choices.made), *others))

    def complete(self, outputs: Sequence[Image], effects: Sequence[Operation] = ()) -> None:
        """Computes stages that have homes: the call's outputs, or those of a loop's body."""
        self._pending = list(outputs)
        if self.graph.operations:
            self._affecting = [image for each in effects for image in each.operands]
            self._needs = behind([*outputs, *self._affecting])
            for operation in effects:
                self._perform(operation)
            for output in outputs:
                if output in self._pending:  # or else an operation has taken it on
                    self.prepare([output])
        while self._pending:
            ready = self.claim(self.shapes.grid(self._pending[0]))
            self.store(ready, ready)

    # Memory.

    def temporary(
        self,
        name: str,
        dtype: DType,
        channels: int | None,
        grid: Shape,
        axes: Sequence[int] | None = None,
    ) -> Image:
        """A new array, not cleared: in aligned rows, or else packed with `axes` in C order."""
        array = Image(name, dtype, channels)
        shape = grid if self.graph.alike else changed(grid, {CHANNEL: array.planes})
        self.placements[array], length = (
            in_rows(shape, self.graph.alike, self.interleave > 1)
            if axes is None
            else packed(shape, axes)
        )
        self.temporaries[array], self.homes[array] = length, array
        self.shapes.note(array, shape)
        return array

    def keep_in(self, array: Image, home: Image) -> None:
        """From now on, steps that name `array` are given `home`."""
        self.homes[array] = self.homes[home]
        self.views.pop(array, None)
        if home in self.views:
            self.views[array] = self.views[home]

    def view(self, array: Image, home: Image, placement: Placement) -> None:
        """`keep_in`, with a shape and strides of its own from the same first element."""
        self.homes[array], self.views[array] = self.homes[home], placement
        self.shapes.note(array, placement.shape)

    def give(self, uniform: Uniform, number: int) -> None:
        """From now on, steps that name `uniform` are given `number`."""
        twin = dataclasses.replace(uniform)
        self.numbers[twin], self._given = number, {**self._given, uniform: twin}

    def placement(self, array: Image) -> Placement:
        return self.views.get(array) or self.placements[self.homes[array]]

    def is_read(self, result: Image) -> bool:
        """Whether the outputs need it. One of an operation's results may not be."""
        return result in self._needs

    def geometry(
        self, arrays: Sequence[Image], grid: Shape, centred: Sequence[Image] = ()
    ) -> Geometry:
        placed = {each: self.placement(each) for each in arrays}
        return geometry_of(grid, placed, self.interleave > 1, () if self.textures else centred)

    def signature(self, group: Group, geometry: Geometry) -> Signature:
        """An exported kernel has 32-bit indices, whatever the size of its example."""
        variant = variant_of(group, geometry, isinstance(self.limits, GpuLimits))
        return Signature(group, variant._replace(index_type=I32) if self.general else variant)

    def place(self, result: Image) -> Image:
        """Gives an operation's result a home: the output that only copies it, if there is one."""
        same = copy_of(result).values, result.dtype, result.channels, self.shapes(result)
        for output in self._pending:
            if (output.values, output.dtype, output.channels, self.shapes(output)) == same:
                self._pending.remove(output)
                self.keep_in(result, output)
                return result
        self.keep_in(result, self._room_for(result, result.dtype))
        return result

    def _room_for(self, image: Image, dtype: DType) -> Image:
        axes = next((table.axes for table in self.graph.tables if table.image is image), None)
        return self.temporary(image.name, dtype, image.channels, self.shapes.grid(image), axes)

    # Launches.

    def add(self, step: Step) -> None:
        """Appends it, unless its grid is empty."""

        def home(source: Operand) -> Operand:
            if isinstance(source, Uniform):
                return self._given.get(source, source)
            return self.homes.get(source, source)

        if 0 not in step.dispatch.groups:
            self.steps.append(dataclasses.replace(step, sources=tuple(map(home, step.sources))))

    @contextlib.contextmanager
    def repeating(
        self, count: int, counter: Uniform | None = None, swaps: Swaps = ()
    ) -> Iterator[tuple["Planner", Uniform]]:
        """Gives a planner for the body of a loop, and the number of the turn."""
        counter, body = counter or new_counter(), self.nested()
        body.steps = []
        yield body, counter
        if count and body.steps:
            self.steps.append(Repeat(count, counter, tuple(body.steps), swaps))

    def nested(self) -> "Planner":
        """One that adds to the same steps, and whose results this one does not come to know."""
        inner = copy.copy(self)
        inner.homes, inner.stored, inner._pending = dict(self.homes), dict(self.stored), []
        inner.views = dict(self.views)
        return inner

    def run(self, group: Group, grid: Shape, geometry: Geometry | None = None) -> None:
        """Launches a group of stencils whose targets have homes."""
        if 0 in grid:
            return
        if geometry is None:
            group, geometry = self._laid_out(group, grid)
        variant = variant_of(group, geometry, isinstance(self.limits, GpuLimits))
        problem = f"{gpu.size_class(geometry)} {variant}\n{group.text}"
        pinned = self.request if isinstance(self.request, str) else self.choices.wanted("stencil")
        wanted = pinned if isinstance(pinned, KernelSchedule | str) else None
        if on_its_side := turned(group):
            group, geometry = on_its_side, geometry.turned()
        step = self.stencil_step(group, geometry, wanted)
        self.choices.made.append(Choice(problem, step.schedule, step.alternatives))
        self.add(step)

    def _laid_out(self, group: Group, grid: Shape) -> tuple[Group, Geometry]:
        arrays = *group.inputs, *group.targets
        usual = self.geometry(arrays, grid, group.centred)
        if self.general:
            return group, usual
        step = abs(usual.strides[arrays[-1]].column)
        is_scattered = isinstance(self.limits, CpuLimits) and step > self.limits.most_interleaved
        if group.is_pointwise and (is_scattered or usual.row_length < SHORT_ROW):
            joined = in_long_rows(
                grid, {each: self.placement(each) for each in arrays}, self.limits
            )
            if is_scattered or joined.row_length > usual.row_length:
                return dataclasses.replace(group, rank=1 if joined.height == 1 else 2), joined
        is_batch_of_signals = group.rank == 1 and usual.height == 1 < usual.batch[-1]
        reads = (read for reads in group.stages.values() for read in reads)
        if is_batch_of_signals and not any(read.op == "read_at" for read in reads):
            return dataclasses.replace(group, rank=2), usual.stacked()
        return group, usual

    def stencil_step(
        self, group: Group, geometry: Geometry, wanted: KernelSchedule | str | None
    ) -> StencilStep:
        return step_for(group, geometry, self.limits, wanted)

    # Computing images.

    def prepare(self, images: Sequence[Image]) -> None:
        """Runs the operations whose results `images` read."""
        for image in behind(images, past_makers=False):
            if image.maker and image not in self.homes:
                self._perform(image.maker)

    def _perform(self, operation: Operation) -> None:
        form = importlib.import_module(f"tilewise.api.plans.{operation.form}")
        self._running.append(operation)
        form.plan(self, operation)
        self._running.pop()

    def array(self, image: Image) -> Image:
        """An array that holds `image` once the steps so far have run."""
        self.prepare([image])
        if image.values and image not in self.stored:
            room = self._room_for(image, storage_type(image.dtype, image.values))
            self.store([image], [room])
            self.stored[image] = room
        return self.stored.get(image, image)

    def group(
        self, images: Sequence[Image], grid: Shape, direct: bool = False, sink: Sink | None = None
    ) -> Group:
        """The last kernel of those that compute `images`. The others are launched.

        Its targets have no homes yet. With `direct` it has one phase, which reads only arrays.
        It leaves room for `sink`.
        """
        graph = self.graph
        asked, outputs = ([(i.values, i.dtype) for i in each] for each in (images, graph.outputs))
        if graph.operations or asked != outputs:  # the graph itself has its groups cached
            self.prepare(images)
            graph = Reading(self, grid).graph_of(images)
        fused = self.choices.pinned.fused and not direct
        *earlier, last = groups_of(graph, self.limits, self.interleave, fused, sink)
        for group in earlier:
            for target in group.targets:
                self.keep_in(
                    target, self.temporary(target.name, target.dtype, target.channels, grid)
                )
            self.run(group, grid)
        return last

    def store(self, images: Sequence[Image], arrays: Sequence[Image]) -> None:
        """Computes images of one grid into arrays that have homes and hold their values."""
        grid = self.shapes.like(arrays)
        if 0 in grid:
            return
        stages = [
            dataclasses.replace(image if image.values else copy_of(image), dtype=array.dtype)
            for image, array in zip(images, arrays, strict=True)
        ]
        group = self.group(stages, grid)
        for target, array in zip(group.targets, arrays, strict=True):
            self.keep_in(target, array)
        self.run(group, grid)

    def store_all(self, images: Sequence[Image], arrays: Sequence[Image]) -> None:
        """`store`, for images whose grids may differ."""
        by_grid: dict[Shape, list[tuple[Image, Image]]] = {}
        for image, array in zip(images, arrays, strict=True):
            by_grid.setdefault(self.shapes.grid(array), []).append((image, array))
        for pairs in by_grid.values():
            self.store(*zip(*pairs, strict=True))

    # Sharing a launch with the outputs.

    def claim(self, grid: Shape) -> list[Image]:
        """The outputs on `grid` that can be computed now. The caller must write them."""
        ready = [
            each
            for each in self._pending
            if self.shapes.grid(each) == grid and self._is_ready(each)
        ]
        self._pending = [each for each in self._pending if each not in ready]
        return ready

    def is_wanted_again(self, stage: Image) -> bool:
        """Whether an output that is pending, or another operation, reads it or computes it too."""
        waiting = (op for op in self.graph.operations if op not in self._running)
        operands = [e for op in waiting if not self.homes.keys() & op.results for e in op.operands]
        later = behind((*self._pending, *operands), past_makers=False)
        return stage in later or stage.values[0] in walk(v for each in later for v in each.values)

    def _is_ready(self, image: Image, given: Image | None = None) -> bool:
        """Whether it needs no result of an operation that is being planned, but for `given`."""
        return not self._running or not any(
            each.maker in self._running and each is not given for each in behind([image])
        )

    def tail(
        self,
        result: Image,
        variables: Sequence[Expr],
        can_join: Callable[[Image], bool] = lambda output: True,
    ) -> Group:
        """In place of `place`: a direct group that takes a result's pixels on to memory.

        `variables` stand for the channels of one pixel, and the group's targets have homes. It
        computes the outputs themselves if only they need the result, only pixel by pixel, and if
        each `can_join`.
        """
        if homes := self.followers(result, can_join):
            self._pending = [each for each in self._pending if each not in homes]
            stages = homes
        else:
            stages, homes = [copy_of(result)], [self.place(result)]
        known = {result: tuple(variables)}
        for stage, reads in stages_behind(stages).items():
            given = {
                read: known[read.attr.image][read.attr.channel]
                for read in reads
                if read.attr.image in known
            }
            if given:
                known[stage] = rewrite(stage.values, replacements=given)
        stages = [dataclasses.replace(each, values=known[each]) for each in stages]
        group = self.group(stages, self.shapes.grid(result), direct=True)
        for target, home in zip(group.targets, homes, strict=True):
            self.keep_in(target, home)
        return group

    def followers(
        self, result: Image, can_join: Callable[[Image], bool] = lambda output: True
    ) -> list[Image]:
        """The outputs that `tail` would compute."""
        after = [result]
        for image in after:
            after += [i for i, needs in self._needs.items() if image in needs and i not in after]
        outputs = [each for each in self._pending if each in after]
        is_pointwise = all(self._follows(each, after) for each in after[1:])
        joins = all(self._is_ready(each, result) and can_join(each) for each in outputs)
        return outputs if is_pointwise and joins and not set(after) & set(self._affecting) else []

    def _follows(self, image: Image, after: Sequence[Image]) -> bool:
        """Whether it is a stage on the grid of `after`, which reads them only at its own pixel."""
        return (
            bool(image.values)
            and self.shapes.grid(image) == self.shapes.grid(after[0])
            and all(table.image not in after for table in tables_in(image))
            and not any(r.attr.image in after and r.attr.border for r in reads_in([image]))
        )
