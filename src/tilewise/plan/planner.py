"""Decides which images are materialized, and puts a graph's launches in order.

The planner works backwards from the outputs, and plans stencils itself. Each operation in `ops/`
plans its own launches, through the planner's public methods.
"""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Final

from tilewise.ir.expr import Expr
from tilewise.ir.graph import Graph, Image, Operation, Shape, Uniform, copy_of
from tilewise.ir.kernel import Parameter
from tilewise.ir.operations import Scatter, new_counter
from tilewise.ir.passes import Pass
from tilewise.ir.shapes import Shapes
from tilewise.ir.traverse import in_post_order, rewrite
from tilewise.lower.builder import KernelBody
from tilewise.lower.signature import LaunchArgument
from tilewise.plan.choices import Choice, Choices
from tilewise.plan.materialize import MaterializedStages
from tilewise.plan.placements import SHORT_ROW, Placement, in_long_rows
from tilewise.plan.reads import Producer, ReadResolver
from tilewise.plan.stencil import LastKernel, StencilLaunch, partition_of, stencil_launch
from tilewise.plan.steps import HostLoop, KernelLaunch, LoopExit, Plan, Swaps, launches
from tilewise.plan.target import Target
from tilewise.schedule import gpu
from tilewise.schedule.bindings import BindingBudget, arguments_in, usage_of_arrays
from tilewise.schedule.dependency_graph import (
    DependencyGraph,
    GraphPart,
    operands_of,
    outside_loops,
)
from tilewise.schedule.fusion import storage_type
from tilewise.schedule.geometry import Geometry, variant_of
from tilewise.schedule.groups import FusedReduction, Group
from tilewise.schedule.schedules import KernelSchedule, Request, Schedule
from tilewise.schedule.staging import with_depth_as_rows
from tilewise.schedule.workload import workload_of
from tilewise.targets.limits import CpuLimits, GpuLimits


class Planner(Producer):
    """Builds the plan of one call. Its public methods, and those of `Buffers`, serve `ops/`.

    An operation gets an operand as an array (`materialize`) or as a prologue (`fuse`). It gives its
    result a buffer (`allocate`) or an epilogue (`fuse_epilogue`). Then it appends kernels
    (`launch`, `launch_group`, `host_loop`), and makes each tunable choice through `choices`.
    """

    def __init__(
        self,
        graph: Graph,
        arrays: Mapping[Image, Placement],
        shapes: Shapes,
        target: Target,
        request: Request,
        plan_operation: Callable[["Planner", Operation], None],
    ) -> None:
        """`arrays` are the graph's inputs and outputs. `plan_operation` dispatches to `ops/`."""
        super().__init__(graph, arrays, shapes, target)
        self.limits: Final = target.limits
        self.request: Final = request
        self.budget: Final = BindingBudget.of(target.limits)
        self.inputs: Final = tuple(each for each in arrays if each not in graph.outputs)
        self._plan_operation = plan_operation
        self.materialized = MaterializedStages(shapes)
        self._steps: list[KernelLaunch | HostLoop] = []
        self._pending: list[Image] = []
        """The outputs that no launch has been given yet."""
        self._in_progress: list[Operation] = []
        self._needs = DependencyGraph()
        self._planned: set[GraphPart] = set()
        """The parts that depend on no unplanned operation."""
        pinned = Schedule(request) if isinstance(request, KernelSchedule) else request
        pinned = pinned if isinstance(pinned, Schedule) else Schedule()
        if self.target.is_export:  # the operations' alternatives hold for only one size
            stencils = (each for each in pinned.kernels if isinstance(each, KernelSchedule))
            pinned = Schedule(*stencils, fused=pinned.fused and not target.fragment)
        self.choices: Final = Choices(pinned)

    @Pass.PLAN(str)
    def plan(self) -> Plan:
        effects = [each for each in self.graph.operations if each.has_effects]
        with self._through_buffers():
            self.compute_outputs(self.graph.outputs, effects)
        schedule, choices = self.choices.schedule, tuple(self.choices.recorded)
        steps, key = tuple(self._steps), self._key()
        return Plan(
            steps, self._temporaries, self._uniforms, schedule, choices, key, self._textures
        )

    @contextlib.contextmanager
    def _through_buffers(self) -> Iterator[None]:
        """Puts a buffer in the place of each of the call's textures that some kernel cannot use."""
        textures = {}
        for array in (each for each in [*self._placements] if each in self.target.buffered):
            name, grid = f"{array.name}_buffer", self.shapes.grid(array)
            buffer = self.temporary(name, array.dtype, array.channels, grid, is_buffer=True)
            if array in self.inputs:
                self.compute_into([array], [buffer])
            else:
                textures[buffer] = Image(array.name, array.dtype, array.channels)
                self.view(textures[buffer], array, self.placement(array))
            self.alias(array, buffer)
        yield
        self.compute_all_into([*textures], [*textures.values()])

    def _key(self) -> str:
        others = [
            step.key for step, _ in launches(self._steps) if not isinstance(step, StencilLaunch)
        ]
        if others:
            values = sum(math.prod(map(int, each.shape)) for each in self._placements.values())
            others.append(f"about 8**{values.bit_length() // 3} values")
        subjects = (each.subject for each in self.choices.recorded)
        return "\n".join((str(self.limits), *subjects, *others))

    def compute_outputs(self, outputs: Sequence[Image], effects: Sequence[Operation] = ()) -> None:
        """Plans all that the call's outputs, or a loop body's, need. They already have buffers."""
        self._pending = list(outputs)
        if self.graph.operations:
            self._needs = DependencyGraph([*outputs, *effects])
            for operation in effects:
                self._plan(operation)
            for output in outputs:
                if output in self._pending:  # unless an operation has claimed it
                    self.plan_producers([output])
        while self._pending:
            ready = self.claim_outputs(self.shapes.grid(self._pending[0]))
            self.compute_into(ready, ready)

    # Results.

    def is_live(self, result: Image) -> bool:
        """Whether any output depends on `result`. An operation may skip its dead results."""
        return result in self._needs

    def allocate(self, result: Image) -> Image:
        """Gives `result` a buffer, and returns it. An output that only copies it lends its own."""
        same = copy_of(result).values, result.dtype, result.channels, self.shapes(result)
        for output in self._pending:
            if (output.values, output.dtype, output.channels, self.shapes(output)) == same:
                self._pending.remove(output)
                self.alias(result, output)
                return result
        self.alias(result, self._temporary_for(result, result.dtype))
        return result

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
        """Appends a launch of the kernel that `lowering` builds. See `KernelLaunch.of`."""
        launch = name, lowering, arguments, groups, threads, self.limits
        self.add_launch(KernelLaunch.of(*launch, facts=facts or {}))

    def add_launch(self, step: KernelLaunch) -> None:
        """Appends `step`, with its aliases resolved, unless its grid is empty."""
        if 0 not in step.dispatch.groups:
            sources = tuple(map(self._resolved, step.sources))
            self._steps.append(dataclasses.replace(step, sources=sources))

    @contextlib.contextmanager
    def host_loop(
        self,
        count: int,
        counter: Uniform | None = None,
        swaps: Swaps = (),
        until: LoopExit | None = None,
    ) -> Iterator[tuple["Planner", Uniform]]:
        """Repeats launches `count` times. Yields a planner for the body, and the loop's counter."""
        counter, body = counter or new_counter(), self.nested()
        body._steps = []
        yield body, counter
        if count and body._steps:
            self._steps.append(HostLoop(count, counter, tuple(body._steps), swaps, until))

    def set_aside(self, image: Image, array: Image) -> list[KernelLaunch]:
        """Like `compute_into`, but returns the launches, for a step that runs them if it must."""
        body = self.nested()
        body._steps = []
        body.compute_into([image], [array])
        return [step for step, _ in launches(body._steps)]

    def nested(self) -> "Planner":
        """Returns a planner that appends to the same steps, but keeps its aliases to itself."""
        inner = copy.copy(self)
        inner._buffers, inner._views, inner._pending = dict(self._buffers), dict(self._views), []
        inner.materialized, inner._planned = self.materialized.copy(), set(self._planned)
        return inner

    def launch_group(
        self,
        group: Group,
        grid: Shape,
        geometry: Geometry | None = None,
        facts: Mapping[str, str] | None = None,
    ) -> None:
        """Schedules and launches a group of stencils, whose destinations already have buffers."""
        if 0 in grid:
            return
        if geometry is None:
            group, geometry = self._laid_out(group, grid)
        variant = variant_of(group, geometry, isinstance(self.limits, GpuLimits))
        problem = f"{gpu.size_class(geometry)} {variant}\n{group.text}"
        request = self.request
        pinned = request if isinstance(request, str) else self.choices.pinned_for("stencil")
        schedule = pinned if isinstance(pinned, KernelSchedule | str) else None
        if permuted := with_depth_as_rows(group):
            group, geometry = permuted, geometry.with_depth_as_rows()
        assert not self.target.fragment or len(group.phases) == 1
        step = stencil_launch(group, geometry, self.target, schedule)
        self.choices.recorded.append(Choice(problem, step.schedule, step.alternatives))
        self.add_launch(dataclasses.replace(step, facts=facts) if facts else step)

    def _laid_out(self, group: Group, grid: Shape) -> tuple[Group, Geometry]:
        """Chooses a geometry: merges short rows, and stacks a batch of signals as rows."""
        arrays = *group.inputs, *group.destinations
        usual = self.geometry(arrays, grid, group.centred)
        if self.target.is_export:
            return group, usual
        step = abs(usual.strides[arrays[-1]].column)
        is_scattered = isinstance(self.limits, CpuLimits) and step > self.limits.most_interleaved
        if group.is_pointwise and (is_scattered or usual.row_length < SHORT_ROW):
            joined = in_long_rows(grid, self.placements(arrays), self.limits)
            if is_scattered or joined.row_length > usual.row_length:
                return dataclasses.replace(group, rank=1 if joined.height == 1 else 2), joined
        is_batch_of_signals = group.rank == 1 and usual.height == 1 < usual.batch[-1]
        reads = (read for reads in group.stages.values() for read in reads)
        gathers = any(read.op == "read_at" for read in reads)
        if is_batch_of_signals and not (gathers or group.has_samples):
            return dataclasses.replace(group, rank=2), usual.stacked()
        return group, usual

    # Materialization and fusion.

    def plan_producers(self, images: Sequence[Image]) -> None:
        """Plans the operations whose results `images` read, the earliest first."""
        if not self.graph.operations:
            return

        def waits_for(part: GraphPart) -> Sequence[GraphPart]:
            is_done = isinstance(part, Image) and not part.values and part in self._buffers
            return () if is_done else operands_of(part)

        roots: list[GraphPart] = [*images]
        parts = in_post_order(roots, waits_for, self._planned)
        for part in outside_loops(parts):
            if isinstance(part, Operation) and self._is_unplanned(part):
                self._plan(part)
        self._planned.update(each for each in parts if not isinstance(each, Operation))

    def _plan(self, operation: Operation) -> None:
        self._in_progress.append(operation)
        self._materialize_shared(operation)
        self._plan_operation(self, operation)
        self._in_progress.pop()

    def _materialize_shared(self, operation: Operation) -> None:
        """Materializes expensive work that `operation` shares with earlier and later ones."""
        stages = [each for each in operation.operands if each.values]
        for grid in dict.fromkeys(map(self.shapes.grid, stages)):
            on_grid = [each for each in stages if self.shapes.grid(each) == grid]
            shared = self.materialized.worth_materializing(on_grid, grid)
            if isinstance(operation, Scatter):  # whose one phase needs a store anyway
                shared = self.materialized.deep_stencil(on_grid, grid) or shared
            for part in shared:
                if not any(map(self._is_unplanned, self._consumers(part))):
                    continue
                if isinstance(part, Expr):
                    name = self.graph.names.get(part, "part")
                    part = Image(
                        name, part.dtype, 1 if self.graph.channels_alike else None, (part,)
                    )
                    self.shapes.note(part, grid)
                self.materialize(part)

    def materialize(self, image: Image) -> Image:
        """Returns an array that holds `image`, launching kernels to compute it if need be."""
        self.plan_producers([image])
        if image.values and image not in self.materialized:
            array = self._temporary_for(image, storage_type(image.dtype, image.values))
            self.compute_into([image], [array])
            self.materialized.add(image, array)
        return self.materialized.get(image)

    def remaining_work(self, image: Image) -> Image:
        """Returns `image` as a stage that reads what is materialized instead of recomputing it."""
        self.plan_producers([image])
        stage = image if image.values else copy_of(image)
        return self.materialized.rewritten([stage], self.shapes.grid(image))[0]

    def subgraph(self, images: Sequence[Image], grid: Shape, is_stencil: bool = False) -> Graph:
        """Returns a graph for `images` on `grid`, materializing what it reads from other grids.

        With `is_stencil`, its kernels keep the grid's axes as they are.
        """
        return ReadResolver(self, grid, is_stencil).graph_of(images)

    def fuse(
        self,
        images: Sequence[Image],
        grid: Shape,
        *,
        into: Sequence[Image] = (),
        budget: BindingBudget | None = None,
        single_phase: bool = False,
        reduction: FusedReduction | None = None,
    ) -> Group:
        """Fuses `images` into groups, launches all but the last, and returns the last.

        The leading images are stored `into` those arrays, by any of the groups. The rest are the
        final outputs of the returned group, and their destinations have no buffers yet. That
        group's other arguments fit in `budget`, and it leaves space for `reduction`. With
        `single_phase` it reads only arrays, so an operation can evaluate it as a prologue.
        """
        graph = self.graph
        asked, outputs = ([(i.values, i.dtype) for i in each] for each in (images, graph.outputs))
        if not graph.is_plain or asked != outputs:  # the graph itself has its groups cached
            self.plan_producers(images)
            graph = self.subgraph(
                images, grid, is_stencil=len(into) == len(images) and not single_phase
            )
        fused = self.choices.pinned.fused and not single_phase
        last = LastKernel(len(images) - len(into), budget or self.budget, reduction)
        workload = (
            None if self.target.is_export else workload_of(math.prod(grid), grid, self.limits)
        )
        if workload and isinstance(self.request, str) and isinstance(self.limits, GpuLimits):
            workload = workload.in_tiles()
        problem = graph, self.limits, self.interleave, fused, last, workload
        groups, destinations = partition_of(*problem)
        arrays = dict(zip(destinations, into, strict=False))
        for destination, array in arrays.items():
            self.alias(destination, array)
        for group in groups[:-1]:
            for each in (each for each in group.destinations if each not in arrays):
                self.alias(each, self.temporary(each.name, each.dtype, each.channels, grid))
            self.launch_group(group, grid)
        return groups[-1]

    def compute_into(self, images: Sequence[Image], arrays: Sequence[Image]) -> None:
        """Computes `images`, which share a grid, into `arrays`, which already have buffers."""
        grid = self.shapes.like(arrays)
        if 0 in grid:
            return
        stages = [
            dataclasses.replace(image if image.values else copy_of(image), dtype=array.dtype)
            for image, array in zip(images, arrays, strict=True)
        ]
        self.launch_group(self.fuse(stages, grid, into=arrays), grid)

    def compute_all_into(self, images: Sequence[Image], arrays: Sequence[Image]) -> None:
        """Like `compute_into`, for images whose grids may differ."""
        by_grid: dict[Shape, list[tuple[Image, Image]]] = {}
        for image, array in zip(images, arrays, strict=True):
            by_grid.setdefault(self.shapes.grid(array), []).append((image, array))
        for pairs in by_grid.values():
            self.compute_into(*zip(*pairs, strict=True))

    # Sharing a launch with the outputs.

    def claim_outputs(self, grid: Shape) -> list[Image]:
        """Takes over the pending outputs on `grid` that are ready. The caller must write them."""
        on_grid = (each for each in self._pending if self.shapes.grid(each) == grid)
        ready = [*filter(self._is_ready, on_grid)]
        self._pending = [each for each in self._pending if each not in ready]
        return ready

    def has_other_consumers(self, stage: Image) -> bool:
        """Whether a pending output, or an unplanned operation, reads or recomputes `stage`."""
        consumers = self._consumers(stage)
        return any(each in self._pending or self._is_unplanned(each) for each in consumers)

    def _consumers(self, part: Image | Expr) -> Iterator[GraphPart]:
        parts: list[GraphPart] = [part, part.values[0]] if isinstance(part, Image) else [part]
        return self._needs.after(parts, self._in_progress)

    def _is_unplanned(self, part: GraphPart) -> bool:
        return isinstance(part, Operation) and self._buffers.keys().isdisjoint(part.results)

    def _is_ready(self, image: Image, besides: Image | None = None) -> bool:
        """Whether `image` needs no result of an operation being planned, other than `besides`."""
        results = [each for op in self._in_progress for each in op.results if each is not besides]
        return not (results and self._needs.waits_for(image, results))

    def fuse_epilogue(
        self,
        result: Image,
        variables: Sequence[Expr],
        can_fuse: Callable[[Image], bool] = lambda output: True,
        budget: BindingBudget | None = None,
    ) -> Group:
        """Fuses the pointwise consumers of `result` as its epilogue. Use it or `allocate`.

        Returns a single-phase group whose destinations have buffers, and in which `variables` stand
        for the channels of one pixel of `result`. The group computes the call's outputs if only
        they need the result, only pointwise, if each `can_fuse`, and if they fit in `budget`.
        Otherwise it only stores the result.
        """
        budget = budget or self.budget.less(usage_of_arrays(read=1))
        if arrays := self._epilogue_outputs(result, can_fuse, budget):
            self._pending = [each for each in self._pending if each not in arrays]
            stages = arrays
        else:
            stages, arrays = [copy_of(result)], [self.allocate(result)]
        known, became = {result: tuple(variables)}, dict[Expr, Expr]()

        def substituted(expr: Expr) -> Expr:
            is_known = expr.op == "read" and expr.attr.image in known
            return known[expr.attr.image][expr.attr.channel] if is_known else expr

        downstream = {*self._needs.after([result]), *stages}
        roots: list[GraphPart] = [*stages]
        for stage in in_post_order(roots, lambda p: operands_of(p) if p in downstream else ()):
            if isinstance(stage, Image) and stage in downstream:
                known[stage] = rewrite(stage.values, substituted, became)
        stages = [dataclasses.replace(each, values=known[each]) for each in stages]
        budget = budget.less(usage_of_arrays(written=len(arrays)))
        group = self.fuse(stages, self.shapes.grid(result), budget=budget, single_phase=True)
        for destination, array in zip(group.destinations, arrays, strict=True):
            self.alias(destination, array)
        return group

    def _epilogue_outputs(
        self, result: Image, can_fuse: Callable[[Image], bool], budget: BindingBudget
    ) -> list[Image]:
        """Returns the outputs to compute in the epilogue of `result`: all that use it, or none."""
        downstream: set[GraphPart] = {result}
        for part in self._needs.after([result]):
            if not self._is_pointwise_consumer(part, result, downstream):
                return []
            downstream.add(part)
        outputs = [each for each in self._pending if each in downstream]
        if not (outputs and all(self._is_ready(o, result) and can_fuse(o) for o in outputs)):
            return []
        parts = self.materialized.remaining(outputs, self.shapes.grid(result))
        read = arguments_in(each for each in parts if isinstance(each, Expr)) - downstream
        usage = budget.usage_of(read) + usage_of_arrays(written=len(outputs))
        return outputs if budget.holds(usage) else []

    def _is_pointwise_consumer(
        self, part: GraphPart, result: Image, downstream: Container[GraphPart]
    ) -> bool:
        """Whether `part` is on `result`'s grid, and reads what is `downstream` only pointwise."""
        if isinstance(part, Expr):
            return part.op not in ("read", "read_at", "table") or not (
                part.attr.image in downstream and (part.op == "table" or part.attr.border)
            )
        return (
            isinstance(part, Image)
            and self.shapes.grid(part) == self.shapes.grid(result)
            and (part in self._pending or self._needs.is_used(part))
        )
