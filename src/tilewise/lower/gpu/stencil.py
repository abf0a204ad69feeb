"""A group of stencils on a GPU.

A threadgroup computes one tile of the output. Each phase fills a rectangle of threadgroup memory,
a register block to a thread, and a barrier separates it from its readers. Blocks that stay inside
the image use wide accesses and no border logic.
"""

import contextlib
from collections.abc import Iterator, Sequence

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Barrier, Buffer, Kernel, Let, Store
from tilewise.ir.stages import Access, Image
from tilewise.lower.blocks import BlockEvaluator, Place, enter_layer, loaded_as, rank_of
from tilewise.lower.borders import fold, fold_element
from tilewise.lower.builder import Builder
from tilewise.lower.gpu import chunks
from tilewise.lower.signature import Signature
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import halo_of, union
from tilewise.schedule.regions import regions_of, round_up, tile_type
from tilewise.schedule.schedules import GpuSchedule

FIRST_GROUP = tuple(build.variable(f"first_group_{axis}", I32) for axis in "xyz")
"""The last parameters of every GPU kernel. A grid past the device's limit runs in pieces."""


def lower(group: Group, schedule: GpuSchedule, signature: Signature) -> Kernel:
    return _Lowering(group, schedule, signature).kernel()


class _Lowering:
    def __init__(self, group: Group, schedule: GpuSchedule, signature: Signature) -> None:
        self.group, self.schedule, self.signature = group, schedule, signature
        self.interleave = signature.variant.interleave
        self.regions = regions_of(group, schedule.tile, schedule.blocks, self.interleave)
        self.tiles = {
            image: Buffer(
                f"{image.name}_tile",
                tile_type(image.dtype),
                "threadgroup",
                self.regions[phase].height * self.regions[phase].pitch,
            )
            for phase in group.phases[:-1]
            for image in phase.images
        }
        self.builder = builder = Builder()
        across, down, layer = (
            build.cast(
                build.add(node("builtin", I32, attr=("group", axis)), first), signature.index
            )
            for axis, first in enumerate(FIRST_GROUP)
        )
        self.thread = build.variable("thread", I32, bounds=(0, schedule.threads - 1))
        builder.add(Let(self.thread, node("builtin", I32, attr=("thread", 0))))
        self.top = builder.let("tile_y", build.mul(down, schedule.tile.rows))
        self.left = builder.let("tile_x", build.mul(across, schedule.tile.columns))
        self.layer = enter_layer(builder, signature, layer)

    def kernel(self) -> Kernel:
        for phase in self.group.phases:
            self.builder.comment(self._describe(phase))
            self._compute(phase)
            if phase is not self.group.phases[-1]:
                self._fill_border(phase)
                self.builder.add(Barrier())
        return Kernel(
            self.group.name,
            (*self.signature.parameters, *FIRST_GROUP),
            tuple(self.tiles.values()),
            (self.schedule.threads, 1, 1),
            self.builder.body,
        )

    def _describe(self, phase: Phase) -> str:
        region = self.regions[phase]
        size = f"{region.height} x {region.width} values"
        share = f"{region.block.rows} x {region.block.columns} at a time for each thread"
        if phase is self.group.phases[-1]:
            return f"Compute and store the tile: {size}, {share}."
        verb = "Load" if phase.is_copy else "Compute"
        return f"{verb} the tile and its halo into threadgroup memory: {size}, {share}."

    @contextlib.contextmanager
    def _shared_out(self, name: str, count: int) -> Iterator[Expr]:
        """Runs what it encloses `count` times, spread over the threads."""
        if count > self.schedule.threads:
            with self.builder.loop(name, self.thread, count, self.schedule.threads) as number:
                yield number
        else:
            with self.builder.when(build.lt(self.thread, count)):
                yield self.thread

    def _compute(self, phase: Phase) -> None:
        builder, signature, region = self.builder, self.signature, self.regions[phase]
        rows, columns = region.block
        with self._shared_out("block", region.blocks) as block:
            down, across = build.floor_divmod(block, region.across)
            row = builder.let("row", build.mul(down, rows))
            column = builder.let("column", build.mul(across, columns))
            y = builder.let("y", self._in_image(self.top, row, region.top))
            x = builder.let("x", self._in_image(self.left, column, region.left))
            # Past the edge, only a periodic phase is computed, and only as far as it is read.
            margin = self.group.margins[phase].in_elements(self.interleave)
            bottom, right = (margin.bottom, margin.right) if phase.periodic else (0, 0)
            wanted = [
                build.lt(y, build.add(signature.height, bottom)),
                build.lt(x, build.add(signature.row_length, right)),
            ]
            if not phase.periodic:
                wanted += [build.lt(-rows, y)] * (region.top >= rows)
                wanted += [build.lt(-columns, x)] * (region.left >= columns)

            def emit(interior: bool | None) -> None:
                _Block(self, phase, y, x, row, column, interior).emit()

            if not phase.array_reads:
                with builder.when(build.all_of(wanted)):
                    emit(None)
                return
            with builder.when(self._is_interior(phase, y, x)) as otherwise:
                emit(True)
            with builder.inside(otherwise), builder.when(build.all_of(wanted)):
                builder.comment("This block reaches past the image's edge.")
                emit(False)

    def _in_image(self, tile_start: Expr, in_region: Expr, margin: int) -> Expr:
        return build.add(tile_start, build.cast(build.sub(in_region, margin), tile_start.dtype))

    def _is_interior(self, phase: Phase, y: Expr, x: Expr) -> Expr:
        rows, columns = self.regions[phase].block
        halo = union(map(halo_of, phase.array_reads)).in_elements(self.interleave)
        left, right = halo.left, halo.right
        if columns % CHUNK == 0:
            left, right = round_up(left, CHUNK), round_up(right, CHUNK)
            arrays = (self.signature.arrays[read.attr.image] for read in phase.array_reads)
            if any(chunks.reads_past_end(array) for array in arrays):
                right += CHUNK
        return build.all_of(
            (
                build.le(halo.top, y),
                build.le(build.add(y, rows + halo.bottom), self.signature.height),
                build.le(left, x),
                build.le(build.add(x, columns + right), self.signature.row_length),
            )
        )

    def _fill_border(self, phase: Phase) -> None:
        """Gives the tile's pixels past the image's edge the values that the border asks for."""
        builder, signature, region = self.builder, self.signature, self.regions[phase]
        halo = union(self.group.consumers[phase].values()).in_elements(self.interleave)
        if phase.periodic or not (halo.rows or halo.columns):
            return
        index, height, length = signature.index, signature.height, signature.row_length
        top, left = build.sub(self.top, region.top), build.sub(self.left, region.left)
        sideways = build.bit_or(build.lt(left, 0), build.lt(length, build.add(left, region.width)))
        upright = build.bit_or(build.lt(top, 0), build.lt(height, build.add(top, region.height)))
        sideways = builder.let("at_side", sideways) if halo.columns else build.FALSE
        upright = builder.let("at_end", upright) if halo.rows else build.FALSE

        def outside(number: Expr, before: int, extent: Expr) -> Expr:
            offset = build.cast(build.sub(number, before), index)
            return build.select(build.lt(offset, 0), offset, build.add(extent, offset))

        with builder.when(build.bit_or(sideways, upright)):
            builder.comment("Past the image's edge, the halo takes its values from the border.")
            builder.add(Barrier())
            if halo.columns:
                with (
                    builder.when(sideways),
                    self._shared_out("cell", region.height * halo.columns) as cell,
                ):
                    row, number = build.floor_divmod(cell, halo.columns)
                    y = builder.let("y", build.add(top, build.cast(row, index)))
                    x = builder.let("x", outside(number, halo.left, length))
                    inside = build.within(x, left, build.add(left, region.width))
                    with builder.when(build.bit_and(inside, build.within(y, 0, height))):
                        self._copy_inwards(phase, y, x, fold_rows=False)
            if halo.rows:
                with (
                    builder.when(upright),
                    self._shared_out("cell", region.width * halo.rows) as cell,
                ):
                    number, column = build.floor_divmod(cell, region.width)
                    y = builder.let("y", outside(number, halo.top, height))
                    x = builder.let("x", build.add(left, build.cast(column, index)))
                    inside = build.within(y, top, build.add(top, region.height))
                    near = build.within(x, -halo.left, build.add(length, halo.right))
                    with builder.when(build.bit_and(inside, near)):
                        self._copy_inwards(phase, y, x, fold_rows=True)

    def _copy_inwards(self, phase: Phase, y: Expr, x: Expr, fold_rows: bool) -> None:
        signature, region, once = self.signature, self.regions[phase], not self.schedule.folds_often

        def cell(y: Expr, x: Expr) -> Expr:
            # Clamped for the cells that no pixel reads, whose source may lie outside the tile.
            row = build.cast(build.add(build.sub(y, self.top), region.top), I32)
            column = build.cast(build.add(build.sub(x, self.left), region.left), I32)
            row, column = (
                build.clamp(row, 0, region.height - 1),
                build.clamp(column, 0, region.width - 1),
            )
            return build.add(build.mul(row, region.pitch), column)

        stores = []
        for image in (each for each in phase.images if each in self.group.borders):
            border, tile = self.group.borders[image], self.tiles[image]
            source_y = fold(y, signature.height, border.mode, once) if fold_rows else y
            source_x = fold_element(x, signature.width, self.interleave, border.mode, once)
            value = kernel.load(tile, cell(source_y, source_x))
            if border.mode == "constant":
                value = build.const(border.cval, tile.dtype)
            stores.append(Store(tile, cell(y, x), value))
        self.builder.add(*stores)


class _Block(BlockEvaluator):
    def __init__(
        self,
        owner: _Lowering,
        phase: Phase,
        y: Expr,
        x: Expr,
        row: Expr,
        column: Expr,
        interior: bool | None,
    ) -> None:
        """`interior` is None where the block reads no array, and so has one version."""
        super().__init__(owner.group, phase, owner.signature, owner.layer, y, x)
        self.owner, self.row, self.column, self.interior = owner, row, column, interior
        self.region = owner.regions[phase]
        self.wide = self.region.block.columns % CHUNK == 0
        self.folds_once = not owner.schedule.folds_often

    def is_needed(self, place: Place) -> Expr:
        owner, signature = self.owner, self.signature
        margin = self.group.margins[self.phase].in_elements(self.interleave)
        y, x = self.row_at(place[0]), self.element_at(place[1])
        rows, columns = owner.schedule.tile
        bottom = build.minimum(build.add(owner.top, rows), signature.height)
        right = build.minimum(build.add(owner.left, columns), signature.row_length)
        inside = [
            build.lt(y, build.add(bottom, margin.bottom)),
            build.within(x, build.sub(owner.left, margin.left), build.add(right, margin.right)),
        ]
        return build.all_of(inside if self.phase.periodic else [*inside, self._in_image(place)])

    def _in_image(self, place: Place) -> Expr:
        in_rows = build.within(self.row_at(place[0]), 0, self.signature.height)
        in_columns = build.within(self.element_at(place[1]), 0, self.signature.row_length)
        return build.bit_and(in_rows, in_columns)

    def _tile_start(self, phase: Phase, row: Expr) -> Expr:
        """Where in `phase`'s tile the block's first column lies, `row` rows down."""
        theirs, own = self.owner.regions[phase], self.region
        start = build.add(build.mul(self.row, theirs.pitch), self.column)
        shift = (theirs.top - own.top) * theirs.pitch + theirs.left - own.left
        return build.add(build.add(start, build.mul(row, theirs.pitch)), shift)

    def _array_start(self, image: Image, channel: int, depth: Expr, row: Expr) -> Expr:
        array = self.signature.arrays[image]
        start = build.add(self.plane_start(image, channel, depth), build.mul(self.y, array.row))
        start = build.add(start, build.mul(self.x, array.column))
        return build.add(start, build.mul(build.cast(row, start.dtype), array.row))

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        image = access.image
        if image.values:
            start = self._tile_start(self.group.phase_of[image], row)
            loaded = chunks.element(self.owner.tiles[image], start, element, self.wide)
            value = loaded_as(loaded, image.dtype, dtype)
        elif not self.interior:
            value = loaded = self.load_folded(access, dtype, depth, row, element)
        else:
            array = self.signature.arrays[image]
            z, inside = self.depth_at(access, depth)
            offset = build.mul(build.cast(element, self.signature.index), array.column)
            interleaved = (array.form.step or 1) > 1
            start = self._array_start(image, 0 if interleaved else access.channel, z, row)
            offset = build.add(offset, access.channel if interleaved else 0)
            # Rows that are a multiple of four apart start alike within a word.
            like = build.const(row.attr % 4) if row.op == "const" else row
            alike = self._array_start(image, 0 if interleaved else access.channel, z, like)
            loaded = chunks.array_element(array, start, offset, self.wide, alike)
            value = self.padded(access, loaded_as(loaded, image.dtype, dtype), inside)
        self.ranks[loaded] = rank_of(row, element)
        return value

    def emit(self) -> None:
        rows, columns = self.region.block
        places = [(row, column) for row in range(rows) for column in range(columns)]
        values = [dict(zip(places, each, strict=True)) for each in self.evaluate(places)]
        builder = self.owner.builder
        if self.phase is not self.group.phases[-1]:
            builder.add(*self._tile_stores(values), ranks=self.ranks, names=self.names)
            return
        if self.interior:
            builder.add(*self._array_stores(values), ranks=self.ranks, names=self.names)
            return
        results = [
            {p: build.variable("result", v.dtype) for p, v in each.items()} for each in values
        ]
        lets = [Let(r[p], v[p]) for r, v in zip(results, values, strict=True) for p in places]
        builder.add(*lets, ranks=self.ranks, names=self.names)
        if self.interior is False:
            self._guarded_stores(results)
            return
        with builder.when(self._in_image(places[-1])) as otherwise:
            builder.add(*self._array_stores(results))
        if len(places) > 1:
            with builder.inside(otherwise):
                self._guarded_stores(results)

    def _tile_stores(self, values: Sequence[dict[Place, Expr]]) -> list[Store]:
        rows, columns = self.region.block
        stores = []
        for image, plane in zip(self.phase.images, values, strict=True):
            tile = self.owner.tiles[image]
            for row in range(rows):
                start = self._tile_start(self.phase, build.const(row))
                run = [build.cast(plane[row, column], tile.dtype) for column in range(columns)]
                stores += chunks.stores(tile, start, run, self.wide)
        return stores

    def _planes(self, values: Sequence[dict[Place, Expr]]) -> dict[Image, list[dict[Place, Expr]]]:
        remaining = iter(values)
        return {t: [next(remaining) for _ in range(t.planes)] for t in self.group.targets}

    def _array_stores(self, values: Sequence[dict[Place, Expr]]) -> list[Store]:
        rows, columns = self.region.block
        stores = []
        for target, planes in self._planes(values).items():
            array = self.signature.arrays[target]
            if array.form.step is None:
                stores += [
                    self._scalar_store(target, channel, place, value)
                    for channel, plane in enumerate(planes)
                    for place, value in plane.items()
                ]
                continue
            runs = [planes] if array.form.step > 1 else [[plane] for plane in planes]
            for row in range(rows):
                for channel, together in enumerate(runs):
                    start = self._array_start(target, channel, self.layer.depth, build.const(row))
                    run = [plane[row, column] for column in range(columns) for plane in together]
                    stores += chunks.stores(
                        array.buffer, start, run, self.wide and array.form.aligned
                    )
        return stores

    def _scalar_store(self, target: Image, channel: int, place: Place, value: Expr) -> Store:
        array = self.signature.arrays[target]
        start = self._array_start(target, channel, self.layer.depth, build.const(place[0]))
        index = build.add(start, build.mul(array.column, place[1]))
        return Store(array.buffer, index, build.cast(value, array.buffer.dtype))

    def _guarded_stores(self, values: Sequence[dict[Place, Expr]]) -> None:
        builder, signature = self.owner.builder, self.signature
        rows, columns = self.region.block
        for row in range(rows):
            with builder.when(build.lt(self.row_at(row), signature.height) if row else build.TRUE):
                for column in range(columns):
                    inside = build.lt(self.element_at(column), signature.row_length)
                    with builder.when(inside if column else build.TRUE):
                        builder.add(
                            *(
                                self._scalar_store(
                                    target, channel, (row, column), plane[row, column]
                                )
                                for target, planes in self._planes(values).items()
                                for channel, plane in enumerate(planes)
                            )
                        )
