"""Temporal blocking on a GPU: several steps of `tw.iterate` on a register-resident tile.

A thread reads its neighbours' edges from threadgroup memory, or by shuffles. Tiles that lie inside
the image run a version of the loop without border logic.
"""

import dataclasses

from tilewise.dtypes import I32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN, ROW, Access, Image
from tilewise.ir.kernel import Assign, Barrier, Buffer, Let
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.blocks import BlockEvaluator, enter_layer, loaded_as
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu import simd, wide_access
from tilewise.lower.gpu.halo import read_with_border
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.iterate.schedule import (
    ImageChannel,
    ResidentSchedule,
    ResidentStep,
    planes_of,
    type_of,
)
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Phase
from tilewise.schedule.halos import Halo
from tilewise.schedule.regions import tile_type
from tilewise.targets.limits import GpuLimits

ITERATION = build.variable("turn", I32, bounds=(0, I32.limits[1] // 2))
"""Stands for `tw.iteration()` in the step."""
COUNTERS = LAUNCH, FIRST = [build.variable(name, I32) for name in ("launch", "first_turn")]
"""The parameters before the signature's sizes. A launch begins at `first + launch * steps`."""
SIZES = _STEPS, COUNT, _MARGIN_ROWS, _MARGIN_COLUMNS = [
    build.variable(name, I32) for name in ("steps", "turns", "margin_rows", "margin_columns")
]
"""The parameters after the signature's sizes."""


def lower(
    step: ResidentStep, schedule: ResidentSchedule, signature: Signature, limits: GpuLimits
) -> KernelBody:
    tile = _Tile(step, schedule, signature)
    tile.load()
    with tile.builder.when(tile.is_inside) as otherwise:
        tile.take_steps(has_border=False)
    with tile.builder.inside(otherwise):
        if tile.is_inside is not build.TRUE:
            tile.builder.comment("This tile reaches the image's edge.")
            tile.take_steps(has_border=True)
    tile.store()
    body, more = simd.for_device(tile.builder.body, schedule.size, limits)
    return KernelBody(body, (*tile.edges.values(), *more))


class _Tile:
    """Emits one threadgroup's tile: its loads, the loop of steps, and its stores."""

    def __init__(
        self, step: ResidentStep, schedule: ResidentSchedule, signature: Signature
    ) -> None:
        self.step, self.schedule, self.signature = step, schedule, signature
        self.builder = builder = Builder()
        (rows, columns), index = schedule.block, signature.index
        self.offsets = [(row, column) for row in range(rows) for column in range(columns)]
        self.registers: dict[ImageChannel, dict[BlockPosition, Expr]] = {}
        self.lengths = schedule.lengths(step)
        self.edges = {
            dtype: Buffer("edges", dtype, "threadgroup", length * schedule.copies)
            for dtype, length in self.lengths.items()
        }
        self.starts: dict[ImageChannel, int] = {}
        """Where each plane's runs begin in `edges`. A run's values lie in thread order."""
        taken = dict.fromkeys(self.edges, 0)
        for plane, halo in step.halos.items():
            if runs := schedule.runs(halo):
                self.starts[plane] = taken[tile_type(type_of(plane))]
                taken[tile_type(type_of(plane))] += len(runs) * CHUNK * schedule.size
        across, down, layer = group_position(index)
        self.layer = enter_layer(builder, signature, layer)
        self.thread = thread_number(builder, schedule.size)
        inside, kept, origin = [], [], []
        for name, group, thread, margin, size, length, extent in zip(
            "yx",
            (down, across),
            build.floor_divmod(self.thread, schedule.threads.columns),
            (_MARGIN_ROWS, _MARGIN_COLUMNS),
            schedule.block,
            schedule.tile,
            (signature.height, signature.row_length),
            strict=True,
        ):
            margin, offset = build.cast(margin, index), build.cast(build.mul(thread, size), index)
            start = build.sub(build.mul(group, build.sub(length, build.mul(margin, 2))), margin)
            start = builder.let(f"tile_{name}", start)
            origin.append(builder.let(name, build.add(start, offset)))
            kept.append(build.within(offset, margin, build.sub(length, margin)))
            end = build.add(start, length)
            inside.append(build.bit_and(build.lt(0, start), build.lt(end, extent)))
        self.y, self.x = origin
        self.is_kept = build.all_of(kept)
        self.is_inside = build.all_of(
            each
            for axis, each, reach in zip((ROW, COLUMN), inside, step.reach, strict=True)
            if reach and axis not in step.periodic
        )

    def _single_phase(self, outputs: list[Image]) -> GpuSinglePhase:
        group = dataclasses.replace(self.step.group, outputs=tuple(outputs))
        return GpuSinglePhase(
            group, self.signature, self.layer, self.y, self.x, self.schedule.block
        )

    def load(self) -> None:
        step = self.step
        self.builder.comment("Load this thread's block of the state, and what no step changes.")
        sources = step.sources
        block = self._single_phase([dataclasses.replace(i, values=v) for i, v in sources.items()])
        block.phase = Phase(block.phase.images, step.periodic)
        self._hold([*sources], block.load(self.builder))

    def _hold(self, images: list[Image], values: list[list[Expr]]) -> None:
        for plane, held in zip(planes_of(images), values, strict=True):
            self.registers[plane] = dict(zip(self.offsets, held, strict=True))

    def take_steps(self, has_border: bool) -> None:
        builder, step = self.builder, self.step
        first = builder.let("first", build.add(FIRST, build.mul(LAUNCH, _STEPS)))
        end = build.minimum(build.add(first, _STEPS), COUNT)
        with builder.loop("turn", first, end) as iteration:
            copy = builder.let("copy", build.bit_and(iteration, self.schedule.copies - 1))
            fresh = self._publish([*step.state], copy)
            for original, phase in zip(step.group.phases, step.phases, strict=True):
                if fresh:
                    builder.add(Barrier())
                values = _Block(self, phase, copy, has_border).compute(iteration)
                if phase is not step.phases[-1]:
                    self._hold([*original.images], values)
                    fresh = self._publish([*original.images], copy)
            for plane, news in zip(planes_of([*step.state]), values, strict=True):
                builder.add(*map(Assign, self.registers[plane].values(), news))
            if self.edges and self.schedule.copies == 1:
                builder.add(Barrier())

    def run_start(
        self, plane: ImageChannel, run: int, copy: Expr, thread: Expr
    ) -> tuple[Buffer, Expr]:
        dtype = tile_type(type_of(plane))
        start = build.add(build.mul(copy, self.lengths[dtype]), build.mul(thread, CHUNK))
        offset = self.starts[plane] + run * CHUNK * self.schedule.size
        return self.edges[dtype], build.add(start, offset)

    def _publish(self, images: list[Image], copy: Expr) -> bool:
        """Stores the edges of `images` for the neighbours. Returns whether there were any."""
        stores = []
        for plane in (each for each in planes_of(images) if each in self.starts):
            for number, run in enumerate(self.schedule.runs(self.step.halos[plane])):
                buffer, start = self.run_start(plane, number, copy, self.thread)
                values = [self.registers[plane][offset] for offset in run]
                stores += wide_access.stores(buffer, start, values, True)
        self.builder.add(*stores)
        return bool(stores)

    def store(self) -> None:
        self.builder.comment("Store what lies within the margins.")
        planes = planes_of([*self.step.state])
        variables = {plane: build.variable(plane[0].name, type_of(plane)) for plane in planes}
        outputs = [
            dataclasses.replace(image, values=tuple(variables[p] for p in planes_of([image])))
            for image in self.step.state
        ]
        bindings = {variables[plane]: [*self.registers[plane].values()] for plane in planes}
        with self.builder.when(self.is_kept):
            self._single_phase(outputs).store(self.builder, bindings)


class _Block(BlockEvaluator):
    """Evaluates a phase of a step. Values outside the image and in the stale rim mean nothing."""

    def __init__(self, tile: _Tile, phase: Phase, copy: Expr, has_border: bool) -> None:
        super().__init__(tile.step.group, phase, tile.signature, tile.layer, tile.y, tile.x)
        self.tile, self.copy, self.has_border = tile, copy, has_border
        self._shuffled: dict[tuple[ImageChannel, BlockPosition], Expr] = {}

    def is_needed(self, offset: BlockPosition) -> Expr:
        return build.TRUE  # a resident step has no loops

    def _period(self, image: Image) -> int:
        return 0  # every pixel has a register of its own

    def compute(self, iteration: Expr) -> list[list[Expr]]:
        offsets = self.tile.offsets
        values = self.evaluate(offsets, {ITERATION: [iteration] * len(offsets)})
        names = [image.name for image in self.phase.images for _ in image.values]
        held = [
            [build.variable(f"new_{name}", each.dtype, bounds=each.bounds) for each in plane]
            for name, plane in zip(names, values, strict=True)
        ]
        lets = (map(Let, *pair) for pair in zip(held, values, strict=True))
        self.tile.builder.add(*(let for plane in lets for let in plane), names=self.names)
        return held

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        plane, offset = (access.image, access.channel), (row.attr, element.attr)
        halo, (rows, columns) = self.tile.step.halos.get(plane, Halo()), self.tile.schedule.block

        def value_at(offset: BlockPosition) -> Expr | None:
            row, column = offset
            if (
                -halo.top <= row < rows + halo.bottom
                and -halo.left <= column < columns + halo.right
            ):
                return build.cast(self._value(plane, offset), dtype)
            return None

        if not self.has_border:
            return build.cast(self._value(plane, offset), dtype)
        reach = halo._replace(left=halo.left // self.interleave)
        return read_with_border(self, access, offset, reach, value_at)

    def _value(self, plane: ImageChannel, offset: BlockPosition) -> Expr:
        tile, schedule = self.tile, self.tile.schedule
        (down, row), (across, column) = map(divmod, offset, schedule.block)
        value = tile.registers[plane][row, column]
        if not down and not across:
            return value
        if not down and schedule.shuffles:
            if (plane, offset) not in self._shuffled:
                self._shuffled[plane, offset] = self._shuffle(value, across)
            return self._shuffled[plane, offset]
        thread = build.add(tile.thread, down * schedule.threads.columns + across)
        thread = build.bit_and(thread, schedule.size - 1)
        runs = [*enumerate(schedule.runs(tile.step.halos[plane]))]
        # The rows' runs come first, and the columns' last.
        number, run = next(
            each for each in (runs if down else runs[::-1]) if (row, column) in each[1]
        )
        buffer, start = tile.run_start(plane, number, self.copy, thread)
        loaded = wide_access.element(buffer, start, build.const(run.index((row, column))), True)
        return loaded_as(loaded, value.dtype, value.dtype)

    def _shuffle(self, register: Expr, across: int) -> Expr:
        value = build.cast(register, tile_type(register.dtype))
        shuffled = simd.from_beside(value, across, self.tile.schedule.threads.columns)
        return loaded_as(self.tile.builder.let("beside", shuffled), register.dtype, register.dtype)
