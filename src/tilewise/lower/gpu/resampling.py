"""Lowers a resampling kernel for a GPU.

A threadgroup computes one tile of the outputs. It may first fill threadgroup memory with the
columns that the tile reads of one phase, a few rows to each SIMD group. Blocks that need no border
move their strided reads as wide accesses; the others have a second version.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.dtypes import U8
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN, ROW
from tilewise.ir.kernel import Assign, Barrier, Buffer, Let, Statement, Store
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.blocks import Planes, enter_layer
from tilewise.lower.borders import map_border
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu import wide_access
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.resampling import (
    TILE_WIDTH,
    MappedBlock,
    Row,
    Tile,
    before_test,
    counted,
    depending_on,
    hoisted,
    in_variables,
)
from tilewise.lower.signature import Signature
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.interior import Reads
from tilewise.schedule.resampling import ResamplingSchedule, period_of, strided
from tilewise.schedule.schedules import Block

_FEWEST_IN_WORDS = 4


def lower(group: Group, schedule: ResamplingSchedule, signature: Signature) -> KernelBody:
    builder, (rows, columns), index = Builder(), schedule.tile, signature.index
    across, down, layer = group_position(index)
    thread = thread_number(builder, schedule.threads)
    tile = Tile(builder, signature, enter_layer(builder, signature, layer), across, rows, columns)
    top = counted(builder, "top", build.mul(down, rows))
    *staged, last = (
        _Blocks(
            tile,
            phase,
            shape,
            top,
            schedule.has_interior or phase is not group.phases[-1],
            schedule.is_plain,
        )
        for phase, shape in zip(group.phases, schedule.blocks, strict=True)
    )
    for each in staged:
        builder.comment("Compute the columns that this tile reads into threadgroup memory.")
        tile.find_footprint(each.shape.columns)
        _stage(each, thread, rows)
        builder.add(Barrier())
    builder.comment("Compute and store the tile.")
    height, width = last.shape
    in_row = build.quot(TILE_WIDTH, width) if staged else build.const(columns // width)
    in_row = builder.let("across", in_row)
    count = build.mul(in_row, rows // height)
    is_once = count.op == "const" and count.attr <= schedule.threads
    with (
        builder.when(build.lt(thread, count))
        if is_once
        else builder.loop("block", thread, count, schedule.threads) as found
    ):
        block = thread if is_once else found
        assert isinstance(block, Expr)
        parts = (build.const(0), block) if rows == height else build.floor_divmod(block, in_row)
        down, along = (build.cast(each, index) for each in parts)
        row = builder.let("row", build.mul(down, height))
        number = counted(builder, "number", build.add(build.quot(tile.left, width), along))
        is_wanted = (
            build.lt(build.add(top, row), signature.height),
            build.lt(build.mul(number, width), tile.right),
        )
        with builder.when(build.all_of(is_wanted)):
            last.emit(row, number)
    return KernelBody(builder.body, tuple(tile.buffers.values()))


def _stage(blocks: "_Blocks", thread: Expr, rows: int) -> None:
    """Fills the tile. A thread keeps to its rows, so that what follows from them is found once."""
    tile, (height, width) = blocks.tile, blocks.shape
    builder, index = tile.builder, tile.signature.index
    in_row = (thread.bounds[1] + 1) // (rows // height)
    down, along = (build.cast(each, index) for each in build.floor_divmod(thread, in_row))
    row = builder.let("row", build.mul(down, height))
    with builder.when(build.lt(build.add(blocks.top, row), tile.signature.height)):
        first = builder.let("first", build.add(tile.first, along))
        stop = build.floor_divmod(build.add(tile.end, width - 1), width)[0]
        stop = builder.let("stop", stop)
        blocks.emit_row(row, first, stop, in_row)


class _Interior(NamedTuple):
    """The version of a block that has no borders."""

    block: "_WideBlock"
    is_inside: Expr
    """Whether the block's index maps stay inside. That holds for one run of a row's blocks."""
    holds: Expr
    """Whether its gathers do too. It can be asked only if `is_inside`."""
    values: Planes


class _WideBlock(MappedBlock):
    """A block whose reads need no border, and that starts on a chunk if it is whole chunks."""

    is_wide = False
    number: Expr
    """How many blocks lie before this one in its row."""

    def __init__(self, tile: Tile, phase: Phase, y: Expr, x: Expr, row: Expr) -> None:
        super().__init__(tile, phase, y, x, row)
        self._map_gathered = functools.cache(map_border)
        self.reached: dict[tuple[Expr, Expr], int] = {}
        """For a row's length and a base, the last index past it that a wide load touches."""

    def load_picks(self, row: Row, base: Expr, picks: Sequence[int]) -> Expr:
        array = row.array
        if not self.is_wide or base.scopes or (array and not array.pattern.step):
            return super().load_picks(row, base, picks)
        start, pick = build.mul(base, row.step), picks[0] * row.step.attr + row.channel
        if array is None:
            return wide_access.element(
                row.buffer, row.start, build.add(start, pick), self.tile.pitch % CHUNK == 0
            )
        if build.is_multiple(start, CHUNK) and (
            array.pattern.aligned or wide_access.is_skewed(array)
        ):
            key = build.mul(row.length, row.step), start
            last = pick - pick % CHUNK + CHUNK * (1 + wide_access.is_skewed(array)) - 1
            self.reached[key] = max(self.reached.get(key, last), last)
            at = build.add(start, pick)
            return _as_word(wide_access.array_element(array, row.start, at, True, row.start))
        return super().load_picks(row, base, picks)

    def load_entry(self, table: Buffer, index: Expr) -> Expr:
        return wide_access.element(table, build.const(0, index.dtype), index, not index.scopes)

    def load_from_run(self, row: Row, first: Expr, offset: int, count: int) -> Expr:
        if count < _FEWEST_IN_WORDS or not (row.array and row.array.pattern.step):
            return super().load_from_run(row, first, offset, count)
        return wide_access.shifted_element(
            row.array, first, build.const(offset, first.dtype), first
        )


def _as_word(element: Expr) -> Expr:
    """Masks a byte out of its word. In a long filter that takes the fewest instructions."""
    if element.op != "unpack" or element.dtype is not U8:
        return element
    return build.bit_and(build.shr(element.args[0], element.attr[1] * U8.bits), U8.limits[1])


class _StagedEdgeBlock(_WideBlock):
    """A block whose rows may overhang the image. They then repeat its last row."""

    def row_at(self, offset: Expr | int) -> Expr:
        row = super().row_at(offset)
        return build.minimum(row, build.sub(self.signature.height, 1)) if offset else row


class _EdgeBlock(_StagedEdgeBlock):
    """A block of the outputs, whose columns may overhang too."""

    def _pixel(self, position: BlockPosition) -> tuple[Expr, Expr]:
        pixel, channel = super()._pixel(position)
        last = build.sub(self.signature.width, 1)
        return build.minimum(pixel, last) if position[1] else pixel, channel


class _Blocks:
    """The code of one phase's register blocks."""

    def __init__(
        self, tile: Tile, phase: Phase, shape: Block, top: Expr, has_interior: bool, is_plain: bool
    ) -> None:
        self.tile, self.phase, self.shape, self.top = tile, phase, shape, top
        self.has_interior, self.is_plain = has_interior, is_plain
        self.is_last = phase is tile.group.phases[-1]
        self.positions = [(r, c) for r in range(shape.rows) for c in range(shape.columns)]

    def _block(self, kind: type[_WideBlock], phase: Phase, row: Expr, number: Expr) -> _WideBlock:
        columns = self.shape.columns
        block = kind(self.tile, phase, build.add(self.top, row), build.mul(number, columns), row)
        block.number = number
        block.periods = (number, columns) if columns % block.interleave == 0 else None
        return block

    def emit(self, row: Expr, number: Expr, interior: _Interior | None = None) -> None:
        """Appends block `number` of a row."""
        builder = self.tile.builder
        if self.is_plain:
            self._edge(row, number)
            return
        block, is_inside, holds, values = interior or self._interior(row, number)
        if holds is build.TRUE:
            with builder.when(is_inside) as otherwise:
                self._store(block, values, is_whole=True)
            with builder.inside(otherwise):
                self._edge(row, number)
            return
        is_left = builder.mutable("is_left", build.TRUE)
        with builder.when(is_inside):
            holds, values = before_test(builder, holds, values)
            with builder.when(holds):
                self._store(block, values, is_whole=True)
                builder.add(Assign(is_left, build.FALSE))
        with builder.when(is_left):
            self._edge(row, number)

    def emit_row(self, row: Expr, first: Expr, stop: Expr, step: int) -> None:
        """Appends a thread's blocks of a row."""
        builder, tables = self.tile.builder, self.tile.signature.tables.values()
        if self.is_plain:
            with builder.loop("number", first, stop, step) as number:
                self._edge(row, number)
            return
        number = build.variable("number", first.dtype)
        block, is_inside, holds, values = self._interior(row, number)
        planes = [[is_inside, holds], *values]
        varying = depending_on(
            planes, lambda e: e is number or (e.op == "load" and e.attr not in tables)
        )
        (is_inside, holds), *values = hoisted(
            planes, lambda e: e not in varying, lambda v: in_variables(builder, v)
        )
        with builder.loop("each", first, stop, step) as each:
            builder.add(Let(number, each))
            self.emit(row, number, _Interior(block, is_inside, holds, values))

    def _edge(self, row: Expr, number: Expr) -> None:
        edge = self._block(
            _EdgeBlock if self.is_last else _StagedEdgeBlock, self.phase, row, number
        )
        self._store(edge, edge.evaluate(self.positions), is_whole=not self.is_last)

    def _interior(self, row: Expr, number: Expr) -> _Interior:
        tile, (rows, columns) = self.tile, self.shape
        signature, interleave = tile.signature, tile.signature.variant.interleave
        reads = strided(self.phase, self.has_interior, interleave)
        if columns % period_of(reads, interleave):
            reads = (
                Reads(self.phase).interior(COLUMN).reads if self.has_interior else Reads(self.phase)
            )
        reads, down = reads.interior(ROW)
        along = Reads(self.phase).interior(COLUMN).ends if self.has_interior else ()
        speculation = reads.speculated()
        block = self._block(_WideBlock, reads.phase, row, number)
        y = block.y
        block.is_wide, block.runs = columns % CHUNK == 0, speculation.runs
        *values, holds = block.values(
            self.positions, [*speculation.reads.phase.values, speculation.holds]
        )
        tests = [build.le(build.add(y, rows), signature.height)] * (rows > 1)
        tests += [build.le(build.add(block.x, columns), tile.right)] * (
            self.is_last and columns > 1
        )
        for ends, start, count, unit in ((down, y, rows, 1), (along, block.x, columns, interleave)):
            if ends:
                first, last = map(tile.value_of, ends)
                tests.append(build.le(build.mul(first, unit), start))
                tests.append(build.le(build.add(start, count), build.mul(build.add(last, 1), unit)))
        tests += (
            build.lt(build.add(start, last), length)
            for (length, start), last in block.reached.items()
        )
        return _Interior(block, build.all_of(tests), build.all_of(dict.fromkeys(holds)), values)

    def _store(self, block: _WideBlock, values: Planes, is_whole: bool) -> None:
        """Stores a block's values: all of them, or those that lie in the image."""
        tile, (rows, columns) = self.tile, self.shape
        builder, wide = tile.builder, columns % CHUNK == 0
        if len(self.positions) > 1:  # no load can be issued ahead of a store
            held = iter(
                in_variables(builder, [each for plane in values for each in plane], block.names)
            )
            values = [[next(held) for _ in plane] for plane in values]
        remaining, stores = iter(values), list[Statement]()
        for image in tile.group.destinations if self.is_last else self.phase.images:
            planes, array = (
                [next(remaining) for _ in range(image.planes)],
                tile.signature.arrays.get(image),
            )
            for row in range(rows):
                runs = [plane[row * columns :][:columns] for plane in planes]
                if array is None:
                    # As one product, which NVRTC can see to be aligned.
                    start = build.mul(build.add(block.row, row), tile.pitch // columns)
                    start = build.add(start, build.sub(block.number, tile.first))
                    start = build.mul(start, columns)
                    stores += wide_access.stores(tile.buffers[image], start, runs[0], wide)
                    continue
                y = build.add(block.y, row)
                starts = [
                    array.index(
                        block.plane_start(image, channel, tile.layer.depth),
                        build.const(0, y.dtype),
                        y,
                        block.x,
                    )
                    for channel in range(image.planes)
                ]
                if is_whole and array.pattern.step:
                    together = (
                        [[v for pixel in zip(*runs, strict=True) for v in pixel]]
                        if array.pattern.step > 1
                        else runs
                    )
                    for start, run in zip(starts, together, strict=False):
                        stores += wide_access.array_stores(array, start, run, wide)
                    continue
                for column in range(columns):
                    tests = [build.lt(y, tile.signature.height)] * bool(row)
                    tests += [build.lt(build.add(block.x, column), tile.right)] * bool(column)
                    mask = build.all_of(tests) if tests and not is_whole else None
                    for start, run in zip(starts, runs, strict=True):
                        at = build.add(start, build.mul(array.column, column))
                        stores.append(
                            Store(
                                array.buffer, at, build.cast(run[column], array.buffer.dtype), mask
                            )
                        )
        builder.add(*stores, names=block.names)
