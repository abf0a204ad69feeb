"""Decides which arrays exist, and puts a graph's launches in order.

It works backwards from the outputs, and plans stencils itself. Each operation plans its own
launches, through the planner's public methods.
"""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Final

from tilewise.dtypes import DType
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import CHANNEL, Graph, Image, Operation, Shape, Table, Uniform, copy_of
from tilewise.ir.kernel import Parameter
from tilewise.ir.operations import new_counter
from tilewise.ir.shapes import Shapes, changed
from tilewise.ir.traverse import in_post_order, rewrite
from tilewise.lower.builder import KernelBody
from tilewise.lower.signature import LaunchArgument
from tilewise.plan.choices import Choice, Choices
from tilewise.plan.materialize import Reading, Stored
from tilewise.plan.merge_axes import SHORT_ROW, in_long_rows
from tilewise.plan.placements import Placement, geometry_of, in_rows, packed
from tilewise.plan.stencil import LastKernel, StencilLaunch, partition_of, stencil_launch
from tilewise.plan.steps import HostLoop, KernelLaunch, LaunchSource, Plan, Swaps, launches
from tilewise.plan.target import Target, not_a_fragment
from tilewise.schedule import gpu
from tilewise.schedule.bindings import BindingBudget, arguments_in, usage_of_arrays
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.geometry import Geometry, variant_of
from tilewise.schedule.groups import FusedReduction, Group
from tilewise.schedule.needs import Needs, Part, operands_of, outside_loops
from tilewise.schedule.schedules import KernelSchedule, Request, Schedule
from tilewise.schedule.staging import with_depth_as_rows
from tilewise.targets.limits import CpuLimits, GpuLimits


class Planner:
    def __init__(
        self,
        graph: Graph,
        arrays: Mapping[Image, Placement],
        shapes: Shapes,
        target: Target,
        request: Request,
        plan_operation: Callable[["Planner", Operation], None],
    ) -> None:
        """`arrays` are the graph's inputs and outputs."""
        self.graph: Final = graph
        self.shapes: Final = shapes
        self.target: Final = target
        self.limits: Final = target.limits
        self.request: Final = request
        self.budget: Final = BindingBudget.of(target.limits)
        self.inputs: Final = tuple(each for each in arrays if each not in graph.outputs)
        self._plan_operation = plan_operation
        self._placements = dict(arrays)
        """Of the arrays that a call has: its inputs, outputs and temporaries."""
        self._buffers: dict[Image | Table, Image] = {each: each for each in arrays}
        """Which of those holds each other array or table."""
        self._views: dict[Image, Placement] = {}
        """Of the arrays that see their homes' memory in a way of their own."""
        self._stored = Stored(shapes)
        self._temporaries: dict[Image, int] = {}
        self._numbers: dict[Uniform, int] = {
            extent.attr: shapes(table.image)[axis]
            for table in graph.tables
            for extent, axis in zip(table.shape, table.axes, strict=True)
            if table.image and extent.op == "uniform"
        }
        self._given: dict[Uniform, Uniform] = {}
        self._steps: list[KernelLaunch | HostLoop] = []
        self._pending: list[Image] = []
        self._running: list[Operation] = []
        self._needs = Needs()
        self._prepared: set[Part] = set()
        """What needs no operation that has yet to run."""
        channels = {CHANNEL: shapes.call[CHANNEL]}
        # An output whose channels have been reduced has no say in how the others are seen.
        seen = (p for i, p in arrays.items() if not (i.values and p.shape[CHANNEL] == 1))
        flat = [each.flattens(changed(each.shape, channels)) for each in seen]
        self.interleave: Final = shapes.call[CHANNEL] if graph.alike and all(flat) else 1
        pinned = Schedule(request) if isinstance(request, KernelSchedule) else request
        pinned = pinned if isinstance(pinned, Schedule) else Schedule()
        if self.target.is_export:  # the other forms' alternatives are offered for one size
            stencils = (each for each in pinned.kernels if isinstance(each, KernelSchedule))
            pinned = Schedule(*stencils, fused=pinned.fused)
        self.choices: Final = Choices(pinned)

    @property
    def stored(self) -> Stored:
        return self._stored

    def plan(self) -> Plan:
        effects = [each for each in self.graph.operations if each.has_effects]
        self.complete(self.graph.outputs, effects)
        schedule, choices = self.choices.schedule, tuple(self.choices.made)
        return Plan(
            tuple(self._steps), self._temporaries, self._numbers, schedule, choices, self._key()
        )

    def _key(self) -> str:
        others = [
            step.key for step, _ in launches(self._steps) if not isinstance(step, StencilLaunch)
        ]
        if others:
            values = sum(math.prod(map(int, each.shape)) for each in self._placements.values())
            others.append(f"about 8**{values.bit_length() // 3} values")
        return "\n".join((str(self.limits), *(each.subject for each in self.choices.made), *others))

    def complete(self, outputs: Sequence[Image], effects: Sequence[Operation] = ()) -> None:
        """Computes stages that have homes: the call's outputs, or those of a loop's body."""
        self._pending = list(outputs)
        if self.graph.operations:
            self._needs = Needs([*outputs, *effects])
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
        self._placements[array], length = (
            in_rows(shape, self.graph.alike, self.interleave > 1)
            if axes is None
            else packed(shape, axes)
        )
        self._temporaries[array], self._buffers[array] = length, array
        self.shapes.note(array, shape)
        return array

    def alias(self, array: Image, home: Image) -> None:
        """Aliases `array` to `home`'s buffer."""
        self._buffers[array] = self._buffers[home]
        self._views.pop(array, None)
        if home in self._views:
            self._views[array] = self._views[home]

    def view(self, array: Image, home: Image, placement: Placement) -> None:
        """`alias`, with a shape and strides of its own from the same first element."""
        self._buffers[array], self._views[array] = self._buffers[home], placement
        self.shapes.note(array, placement.shape)

    def alias_table(self, table: Table, home: Image) -> None:
        self._buffers[table] = self._buffers[home]

    def has_buffer(self, array: Image | Table) -> bool:
        return array in self._buffers

    def length_of(self, temporary: Image) -> int:
        return self._temporaries[self._buffers[temporary]]

    def number(self, uniform: Uniform, value: int) -> Expr:
        """An expression for a new uniform, whose value follows from the arrays' shapes."""
        self._numbers[uniform] = value
        return node("uniform", uniform.dtype, attr=uniform)

    def give(self, uniform: Uniform, number: int) -> None:
        """From now on, steps that name `uniform` are given `number`."""
        twin = dataclasses.replace(uniform)
        self._numbers[twin], self._given = number, {**self._given, uniform: twin}

    def placement(self, array: Image) -> Placement:
        return self._views.get(array) or self._placements[self._buffers[array]]

    def is_read(self, result: Image) -> bool:
        """Whether the outputs need it. One of an operation's results may not be."""
        return result in self._needs

    def geometry(
        self, arrays: Sequence[Image], grid: Shape, centred: Sequence[Image] = ()
    ) -> Geometry:
        placed = {each: self.placement(each) for each in arrays}
        return geometry_of(
            grid, placed, self.interleave > 1, () if self.target.textures else centred
        )

    def place(self, result: Image) -> Image:
        """Gives an operation's result a home: the output that only copies it, if there is one."""
        same = copy_of(result).values, result.dtype, result.channels, self.shapes(result)
        for output in self._pending:
            if (output.values, output.dtype, output.channels, self.shapes(output)) == same:
                self._pending.remove(output)
                self.alias(result, output)
                return result
        self.alias(result, self._room_for(result, result.dtype))
        return result

    def _room_for(self, image: Image, dtype: DType) -> Image:
        axes = next((table.axes for table in self.graph.tables if table.image is image), None)
        return self.temporary(image.name, dtype, image.channels, self.shapes.grid(image), axes)

    # Launches.

    def launch(
        self,
        name: str,
        lowering: functools.partial[KernelBody],
        arguments: Mapping[Parameter, LaunchArgument],
        groups: tuple[int, int, int],
        threads: int,
        facts: Mapping[str, str] | None = None,
    ) -> None:
        """Appends a launch of the kernel that `lowering` gives. See `KernelLaunch.of`."""
        launch = name, lowering, arguments, groups, threads, self.limits
        self.add(KernelLaunch.of(*launch, facts=facts or {}))

    def add(self, step: KernelLaunch) -> None:
        """Appends it, unless its grid is empty."""

        def home(source: LaunchSource) -> LaunchSource:
            if isinstance(source, Uniform):
                return self._given.get(source, source)
            return self._buffers.get(source, source)

        if 0 not in step.dispatch.groups:
            self._steps.append(dataclasses.replace(step, sources=tuple(map(home, step.sources))))

    @contextlib.contextmanager
    def repeating(
        self, count: int, counter: Uniform | None = None, swaps: Swaps = ()
    ) -> Iterator[tuple["Planner", Uniform]]:
        """Gives a planner for the body of a loop, and the number of the turn."""
        counter, body = counter or new_counter(), self.nested()
        body._steps = []
        yield body, counter
        if count and body._steps:
            self._steps.append(HostLoop(count, counter, tuple(body._steps), swaps))

    def nested(self) -> "Planner":
        """One that adds to the same steps, and whose results this one does not come to know."""
        inner = copy.copy(self)
        inner._buffers, inner._views, inner._pending = dict(self._buffers), dict(self._views), []
        inner._stored, inner._prepared = self.stored.copy(), set(self._prepared)
        return inner

    def run(
        self,
        group: Group,
        grid: Shape,
        geometry: Geometry | None = None,
        facts: Mapping[str, str] | None = None,
    ) -> None:
        """Launches a group of stencils whose targets have homes."""
        if 0 in grid:
            return
        if geometry is None:
            group, geometry = self._laid_out(group, grid)
        variant = variant_of(group, geometry, isinstance(self.limits, GpuLimits))
        problem = f"{gpu.size_class(geometry)} {variant}\n{group.text}"
        pinned = self.request if isinstance(self.request, str) else self.choices.wanted("stencil")
        wanted = pinned if isinstance(pinned, KernelSchedule | str) else None
        if on_its_side := with_depth_as_rows(group):
            group, geometry = on_its_side, geometry.turned()
        if self.target.fragment and len(group.phases) > 1:
            raise not_a_fragment(self.graph.name)
        step = stencil_launch(group, geometry, self.target, wanted)
        self.choices.made.append(Choice(problem, step.schedule, step.alternatives))
        self.add(dataclasses.replace(step, facts=facts) if facts else step)

    def _laid_out(self, group: Group, grid: Shape) -> tuple[Group, Geometry]:
        arrays = *group.inputs, *group.targets
        usual = self.geometry(arrays, grid, group.centred)
        if self.target.is_export:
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

    # Computing images.

    def prepare(self, images: Sequence[Image]) -> None:
        """Runs the operations whose results `images` read, the earliest first."""
        if not self.graph.operations:
            return

        def waits_for(part: Part) -> Sequence[Part]:
            is_done = isinstance(part, Image) and not part.values and part in self._buffers
            return () if is_done else operands_of(part)

        roots: list[Part] = [*images]
        parts = in_post_order(roots, waits_for, self._prepared)
        for part in outside_loops(parts):
            if isinstance(part, Operation) and self._is_to_run(part):
                self._perform(part)
        self._prepared.update(each for each in parts if not isinstance(each, Operation))

    def _perform(self, operation: Operation) -> None:
        self._running.append(operation)
        self._store_repeated(operation.operands)
        self._plan_operation(self, operation)
        self._running.pop()

    def _store_repeated(self, operands: Sequence[Image]) -> None:
        """Stores the costly work that both earlier and later operations share with `operands`."""
        stages = [each for each in operands if each.values]
        for grid in dict.fromkeys(map(self.shapes.grid, stages)):
            on_grid = [each for each in stages if self.shapes.grid(each) == grid]
            for part in self.stored.worth_storing(on_grid, grid):
                if not any(map(self._is_to_run, self._after(part))):
                    continue
                if isinstance(part, Expr):
                    name = self.graph.names.get(part, "part")
                    part = Image(name, part.dtype, 1 if self.graph.alike else None, (part,))
                    self.shapes.note(part, grid)
                self.array(part)

    def array(self, image: Image) -> Image:
        """An array that holds `image` once the steps so far have run."""
        self.prepare([image])
        if image.values and image not in self.stored:
            budget = self._room_for(image, storage_type(image.dtype, image.values))
            self.store([image], [budget])
            self.stored.add(image, budget)
        return self.stored.get(image)

    def remainder(self, image: Image) -> Image:
        """`image`, reading whatever it is made of that has been stored."""
        self.prepare([image])
        stage = image if image.values else copy_of(image)
        return self.stored.rewritten([stage], self.shapes.grid(image))[0]

    def group(
        self,
        images: Sequence[Image],
        grid: Shape,
        *,
        homes: Sequence[Image] = (),
        budget: BindingBudget | None = None,
        direct: bool = False,
        reduction: FusedReduction | None = None,
    ) -> Group:
        """The last kernel of those that compute `images`. The others are launched.

        The first images go to `homes`, from any of the kernels. The rest are the last outputs of
        the last, whose other arguments fit in `budget`; their targets have no homes yet. With
        `direct` it has one phase, which reads only arrays. It leaves room for `reduction`.
        """
        graph = self.graph
        asked, outputs = ([(i.values, i.dtype) for i in each] for each in (images, graph.outputs))
        if graph.operations or asked != outputs:  # the graph itself has its groups cached
            self.prepare(images)
            graph = Reading(self, grid).graph_of(images)
        fused = self.choices.pinned.fused and not direct
        last = LastKernel(len(images) - len(homes), budget or self.budget, reduction)
        groups, targets = partition_of(graph, self.limits, self.interleave, fused, last)
        given = dict(zip(targets, homes, strict=False))
        for target, home in given.items():
            self.alias(target, home)
        for group in groups[:-1]:
            for target in (each for each in group.targets if each not in given):
                self.alias(target, self.temporary(target.name, target.dtype, target.channels, grid))
            self.run(group, grid)
        return groups[-1]

    def store(self, images: Sequence[Image], arrays: Sequence[Image]) -> None:
        """Computes images of one grid into arrays that have homes and hold their values."""
        grid = self.shapes.like(arrays)
        if 0 in grid:
            return
        stages = [
            dataclasses.replace(image if image.values else copy_of(image), dtype=array.dtype)
            for image, array in zip(images, arrays, strict=True)
        ]
        self.run(self.group(stages, grid, homes=arrays), grid)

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
        return any(each in self._pending or self._is_to_run(each) for each in self._after(stage))

    def _after(self, part: Image | Expr) -> Iterator[Part]:
        parts: list[Part] = [part, part.values[0]] if isinstance(part, Image) else [part]
        return self._needs.after(parts, self._running)

    def _is_to_run(self, part: Part) -> bool:
        return isinstance(part, Operation) and self._buffers.keys().isdisjoint(part.results)

    def _is_ready(self, image: Image, given: Image | None = None) -> bool:
        """Whether it needs no result of an operation that is being planned, but for `given`."""
        results = [each for op in self._running for each in op.results if each is not given]
        return not (results and self._needs.waits_for(image, results))

    def epilogue(
        self,
        result: Image,
        variables: Sequence[Expr],
        can_join: Callable[[Image], bool] = lambda output: True,
        budget: BindingBudget | None = None,
    ) -> Group:
        """In place of `place`: a direct group that takes a result's pixels on to memory.

        `variables` stand for the channels of one pixel, and the group's targets have homes. It
        computes the outputs themselves if only they need the result, only pixel by pixel, if
        each `can_join`, and if they fit in `budget`.
        """
        budget = budget or self.budget.less(usage_of_arrays(read=1))
        if homes := self._followers(result, can_join, budget):
            self._pending = [each for each in self._pending if each not in homes]
            stages = homes
        else:
            stages, homes = [copy_of(result)], [self.place(result)]
        known, became = {result: tuple(variables)}, dict[Expr, Expr]()

        def given(expr: Expr) -> Expr:
            is_known = expr.op == "read" and expr.attr.image in known
            return known[expr.attr.image][expr.attr.channel] if is_known else expr

        after = {*self._needs.after([result]), *stages}
        roots: list[Part] = [*stages]
        for stage in in_post_order(roots, lambda part: operands_of(part) if part in after else ()):
            if isinstance(stage, Image) and stage in after:
                known[stage] = rewrite(stage.values, given, became)
        stages = [dataclasses.replace(each, values=known[each]) for each in stages]
        budget = budget.less(usage_of_arrays(written=len(homes)))
        group = self.group(stages, self.shapes.grid(result), budget=budget, direct=True)
        for target, home in zip(group.targets, homes, strict=True):
            self.alias(target, home)
        return group

    def _followers(
        self, result: Image, can_join: Callable[[Image], bool], budget: BindingBudget
    ) -> list[Image]:
        """The outputs that `epilogue` would compute."""
        after: set[Part] = {result}
        for part in self._needs.after([result]):
            if not self._follows(part, result, after):
                return []
            after.add(part)
        outputs = [each for each in self._pending if each in after]
        joins = all(self._is_ready(each, result) and can_join(each) for each in outputs)
        parts = self.stored.left_of(outputs, self.shapes.grid(result))
        read = arguments_in(each for each in parts if isinstance(each, Expr)) - after
        return (
            outputs
            if joins and budget.holds(budget.usage_of(read) + usage_of_arrays(0, len(outputs)))
            else []
        )

    def _follows(self, part: Part, result: Image, after: Container[Part]) -> bool:
        """Whether it is on `result`'s grid, and reads what is `after` that at its own pixel."""
        if isinstance(part, Expr):
            return part.op not in ("read", "read_at", "table") or not (
                part.attr.image in after and (part.op == "table" or part.attr.border)
            )
        return (
            isinstance(part, Image)
            and self.shapes.grid(part) == self.shapes.grid(result)
            and (part in self._pending or self._needs.is_used(part))
        )
