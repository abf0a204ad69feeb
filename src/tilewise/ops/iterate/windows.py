"""Temporal blocking in an export: loops that people can read, on a register-resident tile.

At each step a thread puts its block in threadgroup memory, and takes back a window: the block and
the rim round it, with the border applied. So one version of the step serves every tile.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import COLUMN, ROW, Access, Border, Image
from tilewise.ir.kernel import Barrier, Buffer, Let, Space
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.blocks import BlockEvaluator, Planes, enter_layer, loaded_as
from tilewise.lower.builder import Array, Builder, KernelBody, thread_position
from tilewise.lower.gpu.registers import block_loops
from tilewise.lower.gpu.tiling import group_position
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.iterate.gpu import COUNT, FIRST, ITERATION, LAUNCH
from tilewise.ops.iterate.schedule import (
    ImageChannel,
    Overlap,
    ResidentSchedule,
    ResidentStep,
    planes_of,
    type_of,
)
from tilewise.schedule.groups import Phase
from tilewise.schedule.halos import union
from tilewise.schedule.regions import tile_type
from tilewise.schedule.schedules import Block

_Values = tuple[Planes, dict[Expr, str]]
"""Each plane's value at one place, and the user's names for parts of those."""


def lower(
    step: ResidentStep, schedule: ResidentSchedule, overlap: Overlap, signature: Signature
) -> KernelBody:
    tile = _Tile(step, schedule, overlap, signature)
    tile.load()
    tile.take_steps(overlap.steps)
    tile.store()
    shape = schedule.threads.columns, schedule.threads.rows, 1
    return KernelBody(tile.builder.body, tuple(tile.scratch), threadgroup=shape)


class _Axis(NamedTuple):
    thread: Expr
    threads: Expr
    block: Expr
    tile: Expr
    margin: Expr
    start: Expr
    """Where in the image the tile begins."""
    first: Expr
    """Where in the image the thread's block begins."""
    extent: Expr


class _Field(NamedTuple):
    """Planes that are held together, as the lanes of a vector."""

    planes: tuple[ImageChannel, ...]
    array: Array

    def value(self, plane: ImageChannel, at: Sequence[Expr]) -> Expr:
        held = kernel.lane(self.array[at], self.planes.index(plane))
        return loaded_as(held, type_of(plane), type_of(plane))


class _Tile:
    def __init__(
        self, step: ResidentStep, schedule: ResidentSchedule, overlap: Overlap, signature: Signature
    ) -> None:
        self.step, self.schedule, self.signature = step, schedule, signature
        self.builder = builder = Builder(is_readable=True)
        self.scratch: list[Buffer] = []
        self.fields: dict[ImageChannel, _Field] = {}
        """Each plane's block."""
        self.windows: dict[tuple[ImageChannel, Border | None], tuple[_Field, list[int]]] = {}
        """Each plane's window under each border, and the width of its rim on each axis."""
        builder.comment(
            "Each step leaves more of a tile's edge stale, so tiles overlap by whole blocks."
        )
        across, down, layer = group_position(I32)
        self.layer = enter_layer(builder, signature, layer)
        self.axes = self._axes((down, across), overlap.margin)
        self.block = {index: axis.block for index, axis in zip("ij", self.axes, strict=True)}

    def _axes(self, group: Sequence[Expr], margin: Block) -> list[_Axis]:
        builder, schedule, signature = self.builder, self.schedule, self.signature
        threads = [*map(builder.constant, ("THREADS_Y", "THREADS_X"), schedule.threads)]
        blocks = [*map(builder.constant, ("BLOCK_H", "BLOCK_W"), schedule.block)]
        tiles = [*map(builder.constant, ("TILE_H", "TILE_W"), map(build.mul, threads, blocks))]
        margins = [*map(builder.constant, ("MARGIN_H", "MARGIN_W"), margin)]
        pitches = map(build.sub, tiles, (build.mul(each, 2) for each in margins))
        corner = map(build.sub, map(build.mul, group, pitches), margins)
        starts = [*map(builder.let, ("top", "left"), corner)]
        thread = [*map(builder.let, ("ty", "tx"), map(thread_position, (1, 0), schedule.threads))]
        first = [*map(builder.let, "yx", map(build.add, starts, map(build.mul, thread, blocks)))]
        extents = signature.height, signature.row_length
        return [*map(_Axis, thread, threads, blocks, tiles, margins, starts, first, extents)]

    def _field(
        self, planes: tuple[ImageChannel, ...], suffix: str, space: Space, shape: Sequence[Expr]
    ) -> _Field:
        is_alone = suffix != "block" and {*planes} == self.step.halos.keys()
        name = suffix if is_alone else f"{planes[0][0].name}_{suffix}"
        dtype = tile_type(type_of(planes[0]))
        array = self.builder.array(name, dtype, space, shape, len(planes))
        self.scratch.append(array.buffer)
        return _Field(planes, array)

    def _vectors(self, images: Iterable[Image]) -> list[tuple[ImageChannel, ...]]:
        """Groups the planes that are held together. Three stay apart, as a vector pads them."""
        fixed = {image: e.attr.image for e, image in self.step.invariants.items() if e.is_read}

        def kind(plane: ImageChannel) -> object:
            return fixed.get(plane[0], plane[0]), type_of(plane), plane in self.step.halos

        found: list[tuple[ImageChannel, ...]] = []
        for _, alike in itertools.groupby(planes_of(images), kind):
            run = tuple(alike)
            found += [run] if len(run) in (2, 4) and type_of(run[0]).size == 4 else zip(run)
        return found

    def _hold(self, images: Sequence[Image], at: Sequence[Expr], cell: _Values) -> None:
        """Sets the block of each of `images` at one place. The values may read the old ones."""
        (values, names), stores = cell, []
        given = {plane: value for plane, (value,) in zip(planes_of(images), values, strict=True)}
        groups = self._vectors(images)
        if len(groups) > 1 and self.fields.keys() >= given.keys():
            names = {value: f"new_{plane[0].name}" for plane, value in given.items()} | names
            given = dict(zip(given, self._computed([*given.values()], names), strict=True))
        for planes in groups:
            if planes[0] not in self.fields:
                field = self._field(planes, "block", "thread", [*self.block.values()])
                self.fields.update(dict.fromkeys(planes, field))
            array = self.fields[planes[0]].array
            value = kernel.vector(*(build.cast(given[p], array.buffer.dtype) for p in planes))
            stores.append(array.store(at, value))
        self.builder.add(*stores, names=names)

    def _computed(self, values: Sequence[Expr], names: dict[Expr, str]) -> list[Expr]:
        held = [build.variable(names[each], each.dtype) for each in values]
        self.builder.add(*map(Let, held, values), names=names)
        return held

    def position(self, at: Sequence[Expr]) -> list[Expr]:
        return [build.add(axis.first, each) for axis, each in zip(self.axes, at, strict=True)]

    def _pixel(self, images: Iterable[Image], at: Sequence[Expr]) -> GpuSinglePhase:
        group = dataclasses.replace(self.step.group, outputs=tuple(images))
        y, x = self.position(at)
        return GpuSinglePhase(group, self.signature, self.layer, y, x, Block(1, 1))

    def load(self) -> None:
        self.builder.comment("Load this thread's block. It stays in registers through the steps.")
        sources = self.step.sources
        for at in block_loops(self.builder, self.block):
            pixel = self._pixel((dataclasses.replace(i, values=v) for i, v in sources.items()), at)
            pixel.phase = Phase(pixel.phase.images, self.step.periodic)
            self._hold([*sources], at, (pixel.values(), pixel.names))

    def take_steps(self, steps: int) -> None:
        builder, step = self.builder, self.step
        builder.comment("Where the image's edge cuts through a block, part of that is border.")
        self.is_whole = build.TRUE
        for number, name, axis in zip((ROW, COLUMN), ("rows", "columns"), self.axes, strict=True):
            if number not in step.periodic:
                is_inside = build.le(build.add(axis.first, axis.block), axis.extent)
                is_whole = build.bit_or(is_inside, build.le(axis.extent, axis.first))
                self.is_whole = build.bit_and(self.is_whole, builder.let(f"whole_{name}", is_whole))
        length = builder.constant("STEPS", steps)
        first = builder.let("first", build.add(FIRST, build.mul(LAUNCH, length)))
        end = builder.let("end", build.minimum(build.add(first, length), COUNT))
        with builder.loop("step", first, end) as iteration:
            fresh = [*step.state]
            for original, phase in zip(step.group.phases, step.phases, strict=True):
                self._exchange(fresh)
                is_last = phase is step.phases[-1]
                fresh = [*step.state] if is_last else [*original.images]
                names = " and ".join(dict.fromkeys(each.name for each in fresh))
                builder.comment("Take the step." if is_last else f"Compute {names}.")
                for at in block_loops(builder, self.block):
                    self._hold(fresh, at, _Cell(self, phase, at).compute(iteration))
            if self.windows:
                builder.add(Barrier())

    def _exchange(self, images: Sequence[Image]) -> None:
        """Fills the windows of those of `images` that neighbours read."""
        builder = self.builder
        shared = (each for each in self._vectors(images) if each[0] in self.step.halos)
        shape = [*self.block.values(), *(axis.threads for axis in self.axes)]
        tiles = [self._field(each, "tile", "threadgroup", shape) for each in shared]
        if not tiles:
            return
        builder.comment("Share the block. In this order, neighbouring threads use different banks.")
        for at in block_loops(builder, self.block):
            own = *at, *(axis.thread for axis in self.axes)
            builder.add(*(t.array.store(own, self.fields[t.planes[0]].array[at]) for t in tiles))
        builder.add(Barrier())
        builder.comment("Gather a window: the block, and a rim from the neighbours or the border.")
        reads = [read.attr for phase in self.step.phases for read in phase.reads]
        for tile in tiles:
            borders = (r.border for r in reads if (r.image, r.channel) in tile.planes and r.border)
            for border in dict.fromkeys(borders):
                self._gather(tile, border)

    def _gather(self, tile: _Field, border: Border) -> None:
        builder, halo = self.builder, union(self.step.halos[each] for each in tile.planes)
        rims, blocks = [halo.top, halo.left], self.block.values()
        shape = [build.add(block, 2 * rim) for block, rim in zip(blocks, rims, strict=True)]
        window = self._field(tile.planes, "window", "thread", shape)
        self.windows.update(((plane, border), (window, rims)) for plane in tile.planes)
        ends = [*map(build.add, blocks, rims)]
        with (
            builder.loop("i", -halo.top, ends[0], unrolled=True) as i,
            builder.loop("j", -halo.left, ends[1], unrolled=True) as j,
        ):
            at = [*map(build.add, (i, j), rims)]
            is_own = builder.let("is_own", build.all_of(map(build.within, (i, j), (0, 0), blocks)))
            with builder.when(build.bit_and(is_own, self.is_whole)) as otherwise:
                builder.add(window.array.store(at, self.fields[tile.planes[0]].array[i, j]))
            with builder.inside(otherwise):
                builder.add(window.array.store(at, self._shared(tile, border, (i, j))))

    def _shared(self, tile: _Field, border: Border, offsets: Sequence[Expr]) -> Expr:
        """The value at `offsets` from the block. One from past the tile's edge is stale."""
        builder, signature, sources, inside = self.builder, self.signature, [], []
        wanted = self.position(offsets)
        for number, axis, position in zip((ROW, COLUMN), self.axes, wanted, strict=True):
            mode, extent = border.along(number), signature.extents[number]
            if mode == "constant":
                inside.append(build.within(position, 0, axis.extent))
            elif mode != "wrap":  # under which the tile already holds the wrapped pixels
                interleave = signature.variant.interleave if number == COLUMN else 1
                pixel, channel = build.floor_divmod(position, interleave)
                mapped = build.mul(node("border", I32, (pixel, extent), mode), interleave)
                name = "source_y" if number == ROW else "source_x"
                position = builder.let(name, build.add(mapped, channel))
            sources.append(build.clamp(build.sub(position, axis.start), 0, build.sub(axis.tile, 1)))
        cells = [*map(builder.let, ("row", "column"), sources)]
        blocks = self.block.values()
        value = tile.array[[*map(build.rem, cells, blocks), *map(build.quot, cells, blocks)]]
        if not inside:
            return value
        cval = signature.border_value(border, type_of(tile.planes[0]))
        lanes = (kernel.lane(value, each) for each in range(value.lanes))
        is_inside, cval = build.all_of(inside), build.cast(cval, value.dtype)
        return kernel.vector(*(build.select(is_inside, each, cval) for each in lanes))

    def store(self) -> None:
        builder, state = self.builder, self.step.state
        builder.comment("Store what lies within the margins, and inside the image.")
        kept = (
            build.within(build.mul(a.thread, a.block), a.margin, build.sub(a.tile, a.margin))
            for a in self.axes
        )
        is_kept = build.all_of(map(builder.let, ("keeps_rows", "keeps_columns"), kept))
        variables = {plane: build.variable("value", type_of(plane)) for plane in planes_of(state)}
        outputs = [
            dataclasses.replace(image, values=tuple(variables[p] for p in planes_of([image])))
            for image in state
        ]
        with builder.when(is_kept):
            for at in block_loops(builder, self.block):
                values = {
                    v: [self.fields[plane].value(plane, at)] for plane, v in variables.items()
                }
                inside = map(build.lt, self.position(at), (axis.extent for axis in self.axes))
                with builder.when(build.all_of(inside)):
                    self._pixel(outputs, at).known_inside().store(builder, values)


class _Cell(BlockEvaluator):
    """Evaluates a phase at one place in the block. Outside the image, values mean nothing."""

    def __init__(self, tile: _Tile, phase: Phase, at: Sequence[Expr]) -> None:
        y, x = tile.position(at)
        super().__init__(tile.step.group, phase, tile.signature, tile.layer, y, x)
        self.tile, self.at = tile, at

    def is_needed(self, position: BlockPosition) -> Expr:
        return build.TRUE  # a resident step has no loops

    def _period(self, image: Image) -> int:
        return 0  # every pixel has a register of its own

    def compute(self, iteration: Expr) -> _Values:
        return self.evaluate([(0, 0)], {ITERATION: [iteration]}), self.names

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        plane = access.image, access.channel
        if row.attr == element.attr == 0:
            return build.cast(self.tile.fields[plane].value(plane, self.at), dtype)
        window, rims = self.tile.windows[plane, access.border]
        at = [*map(build.add, map(build.add, self.at, rims), (row, element))]
        return build.cast(window.value(plane, at), dtype)
