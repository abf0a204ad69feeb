"""Reductions within a threadgroup, and a GPU stencil kernel's fused reduction, which uses them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Assign, Barrier, Buffer, Store
from tilewise.ir.monoids import Monoid, MonoidElement
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.builder import Builder, assignments
from tilewise.lower.gpu.tiling import Tiling, distributed, thread_divmod
from tilewise.lower.reduce import (
    ReductionDestination,
    Totals,
    let_elements,
    real_pixels,
    to_element,
)
from tilewise.schedule.reductions import pitch_of, reduction_tree
from tilewise.schedule.schedules import Block

CellWriter = Callable[[Expr, Expr, MonoidElement], None]
"""A callback that stores the total of the cell at a row and an element of the threadgroup."""


class Partials:
    """Reduces threads' partial results: by SIMD-group shuffles, then through threadgroup memory.

    Every thread of the threadgroup must reach `put` and `finish`.
    """

    def __init__(
        self,
        builder: Builder,
        monoid: Monoid,
        thread: Expr,
        channels: int,
        lanes: int,
        stages: Sequence[tuple[Block, Block]],
        write: CellWriter,
    ) -> None:
        """`lanes` and `stages` are as in a `ReductionTree`. A pixel is `channels` elements."""
        self.builder, self.monoid, self.thread, self.channels = builder, monoid, thread, channels
        self.lanes, self.stages, self.write = lanes, stages, write
        self.buffers = [
            [
                Buffer("partials", monoid.dtype, "threadgroup", held.rows * pitch_of(held))
                for _ in monoid.identity
            ]
            for held, _ in stages
        ]
        self.scratch = tuple(each for planes in self.buffers for each in planes)

    def put(
        self,
        row: Expr,
        across: Expr,
        values: Mapping[BlockPosition, MonoidElement],
        takes_part: Expr = build.TRUE,
    ) -> None:
        """Contributes the values, from `row` on, of the `across`th thread along that row."""
        builder, elements = self.builder, list(values.values())
        if self.lanes > 1:
            builder.comment(f"Combine {self.lanes} threads' values within their SIMD group.")
        for level in range(self.lanes.bit_length() - 1):
            lane = build.bit_xor(node("builtin", I32, attr=("simd_lane", 0)), 1 << level)
            theirs = [
                tuple(
                    builder.let("other", node("simd", v.dtype, (v, lane), "shuffle")) for v in mine
                )
                for mine in elements
            ]
            elements = let_elements(builder, list(map(self.monoid, elements, theirs)))
        group, lane = thread_divmod(across, self.lanes)
        start = build.mul(group, 1 + max(element for _, element in values))
        with builder.when(build.bit_and(takes_part, build.eq(lane, 0))):
            for (down, along), element in zip(values, elements, strict=True):
                self._pass_on(0, build.add(row, down), build.add(start, along), element)

    def _pass_on(self, stage: int, row: Expr, element: Expr, value: MonoidElement) -> None:
        if stage == len(self.stages):
            self.write(row, element, value)
            return
        index = build.add(build.mul(row, pitch_of(self.stages[stage][0])), element)
        pairs = zip(self.buffers[stage], value, strict=True)
        self.builder.add(*(Store(buffer, index, each) for buffer, each in pairs))

    def finish(self) -> None:
        for stage, (held, taken) in enumerate(self.stages):
            self.builder.add(Barrier())
            self.builder.comment(f"Combine {math.prod(taken)} partial results at a time.")
            left = Block(held.rows // taken.rows, held.columns // taken.columns)
            with distributed(self.builder, "part", self.thread, math.prod(left)) as number:
                self._combine(stage, left, number)

    def _combine(self, stage: int, left: Block, number: Expr) -> None:
        builder, (held, taken) = self.builder, self.stages[stage]
        if taken.rows == 1 and stage + 1 < len(self.stages):  # avoids bank conflicts
            element, row = thread_divmod(number, left.rows)
        else:
            row, element = thread_divmod(number, left.columns)
        row, element = builder.let("row", row), builder.let("column", element)
        pixel, channel = thread_divmod(element, self.channels)
        start = build.add(build.mul(pixel, taken.columns * self.channels), channel)
        start = builder.let("first", build.add(build.mul(row, taken.rows * pitch_of(held)), start))

        def at(down: int, along: int) -> MonoidElement:
            index = build.add(start, down * pitch_of(held) + along * self.channels)
            return tuple(kernel.load(each, index) for each in self.buffers[stage])

        tree = self.monoid.tree
        total = tree([tree([at(r, c) for c in range(taken.columns)]) for r in range(taken.rows)])
        self._pass_on(stage + 1, row, element, let_elements(builder, [total])[0])


class GpuCellReducer:
    """A stencil kernel's fused reduction: from each thread's block to one value for each cell."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.results = tiling, ReductionDestination(tiling.group, tiling.signature)
        self.reduction = reduction = self.results.reduction
        block = tiling.schedule.blocks[-1]
        self.grain, lanes, stages = reduction_tree(reduction, tiling.schedule.tile, block)
        self.channels = reduction.channels
        rows, elements = block.rows // self.grain.rows, block.columns // self.grain.columns
        self.positions = list(itertools.product(range(rows), range(elements)))
        self.partials = Partials(
            tiling.builder,
            reduction.monoid,
            tiling.thread,
            self.channels,
            lanes,
            stages,
            self._write,
        )

    def begin(self) -> None:
        """Declares a block's partial results. A block outside the image leaves them as they are."""
        self.totals = Totals(self.tiling.builder, self.reduction.monoid, len(self.positions))

    def take(
        self,
        planes: Sequence[Mapping[BlockPosition, Expr]],
        is_real: Callable[[BlockPosition], Expr],
    ) -> list[Assign]:
        monoid, (rows, pixels) = self.reduction.monoid, self.grain

        def total(row: int, element: int) -> MonoidElement:
            pixel, channel = divmod(element, self.channels)
            columns = [(pixel * pixels + each) * self.channels + channel for each in range(pixels)]
            lines = [[(row * rows + down, each) for each in columns] for down in range(rows)]
            grain = [
                [to_element(monoid, [p[at] for p in planes], is_real(at)) for at in line]
                for line in lines
            ]
            return monoid.tree([*map(monoid.tree, grain)])

        return assignments(self.totals.elements, [total(*each) for each in self.positions])

    def end(self, down: Expr, across: Expr, takes_part: Expr) -> None:
        """Contributes the partial results of the block at this position among the tile's blocks."""
        row = build.mul(down, self.positions[-1][0] + 1)
        values = dict(zip(self.positions, self.totals.elements, strict=True))
        self.partials.put(row, across, values, takes_part)

    def _write(self, row: Expr, element: Expr, totals: MonoidElement) -> None:
        tiling, reduction, results = self.tiling, self.reduction, self.results
        builder, signature, tile = tiling.builder, tiling.signature, tiling.schedule.tile
        row, element = (
            builder.let(
                name, build.add(build.mul(group, cells), build.cast(in_tile, signature.index))
            )
            for name, group, cells, in_tile in (
                ("cell_y", tiling.down, tile.rows // reduction.rows, row),
                ("cell_x", tiling.across, tile.columns // reduction.columns, element),
            )
        )
        column = build.floor_divmod(element, reduction.interleave)[0]
        inside = (
            build.lt(build.mul(row, reduction.rows), signature.height),
            build.lt(build.mul(column, reduction.columns), signature.width),
        )
        count = build.mul(
            real_pixels(row, reduction.rows, signature.height),
            real_pixels(column, reduction.columns, signature.width),
        )
        with builder.when(build.all_of(inside)):
            values = results.finished(totals, count)
            builder.add(*results.stores(tiling.layer, row, element, values))
