"""A reduction along one axis on a GPU, of arrays or of a pointwise prologue.

Several threads share each cell. They stride through it, so that their loads are coalesced; or, if
the monoid does not commute, each takes one contiguous stretch.
"""

from typing import NamedTuple

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.monoids import MonoidElement
from tilewise.lower.blocks import Layer, enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu import simd
from tilewise.lower.gpu.threadgroup_reduce import Partials
from tilewise.lower.gpu.tiling import group_position, thread_divmod, thread_number
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.reduce import ReductionDestination, Totals, real_pixels, to_element
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group
from tilewise.schedule.reductions import Shares, stages_for
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits


class CellParameters(NamedTuple):
    """The parameters after the signature's."""

    length: Expr
    """The length of a cell, in rows or pixels."""
    in_a_layer: Expr
    cells: Expr

    @classmethod
    def of(cls, signature: Signature) -> "CellParameters":
        return cls(*signature.counts("cell_length", "cells_in_a_layer", "cells"))


def lower(
    group: Group, signature: Signature, shares: Shares, limits: GpuLimits, sizes: CellParameters
) -> KernelBody:
    return _Lowering(group, signature, shares, limits, sizes).kernel()


class _Lowering:
    def __init__(
        self,
        group: Group,
        signature: Signature,
        shares: Shares,
        limits: GpuLimits,
        sizes: CellParameters,
    ) -> None:
        self.group, self.signature, self.shares, self.limits = group, signature, shares, limits
        self.sizes, self.results, self.builder = (
            sizes,
            ReductionDestination(group, signature),
            Builder(),
        )
        self.monoid = self.results.reduction.monoid
        self.extent = signature.height if shares.downwards else signature.width
        self.channels = shares.width if shares.downwards else signature.variant.interleave
        """The number of accumulators that a thread keeps."""
        self.pixels = shares.width // self.channels
        """How far along a cell one load goes."""
        self.thread = thread_number(self.builder, shares.threads)
        first, second, _ = group_position(signature.index)
        down, across = (second, first) if shares.downwards else (first, second)
        self.first_cell = self.builder.let("first_cell", build.mul(down, shares.cells))
        left = build.mul(across, shares.beside * shares.width * shares.downwards)
        self.left = self.builder.let("left", left)

    def _index(self, value: Expr) -> Expr:
        return build.cast(value, self.signature.index)

    def _enter(self, cell: Expr) -> tuple[Layer, Expr]:
        """The layer of a cell, and its number there."""
        in_a_layer = self.sizes.in_a_layer if self.shares.is_cut else 1
        layer, number = build.floor_divmod(cell, in_a_layer)
        return enter_layer(self.builder, self.signature, layer), self.builder.let("number", number)

    def kernel(self) -> KernelBody:
        builder, shares = self.builder, self.shares
        line, beside = thread_divmod(self.thread, shares.beside)
        local_cell, along = thread_divmod(line, shares.along)
        cell = builder.let("cell", build.add(self.first_cell, self._index(local_cell)))
        x = builder.let("x", build.add(self.left, self._index(build.mul(beside, shares.width))))
        totals = Totals(builder, self.monoid, self.channels)
        is_wanted = build.lt(cell, self.sizes.cells), build.lt(x, self.signature.row_length)
        with builder.when(build.all_of(is_wanted)):
            self._accumulate(totals, cell, self._index(along), x)
        if shares.downwards:
            lanes, row, across = 1, line, beside
            held = Block(shares.cells * shares.along, shares.beside * shares.width)
            stages = stages_for(held, Block(shares.along, 1))
        else:
            lanes, row, across = min(shares.along, self.results.reduction.lanes), local_cell, along
            left = shares.along // lanes
            stages = stages_for(Block(shares.cells, left * self.channels), Block(1, left))
        channels = 1 if shares.downwards else self.channels
        partials = Partials(builder, self.monoid, self.thread, channels, lanes, stages, self._write)
        partials.put(row, across, {(0, at): each for at, each in enumerate(totals.elements)})
        partials.finish()
        body, more = simd.for_device(builder.body, shares.threads, self.limits)
        return KernelBody(body, (*partials.scratch, *more))

    def _accumulate(self, totals: Totals, cell: Expr, along: Expr, x: Expr) -> None:
        builder, shares, monoid, length = self.builder, self.shares, self.monoid, self.sizes.length
        layer, number = self._enter(cell)
        start = builder.let("start", build.mul(number, length))
        stop = build.add(start, real_pixels(number, length, self.extent))
        apart = self.pixels * shares.along
        if monoid.commutes:
            first = build.add(start, build.mul(along, self.pixels))
        else:
            share = build.mul(build.quot(build.add(length, apart - 1), apart), self.pixels)
            first = builder.let("first", build.add(start, build.mul(along, share)))
            apart = self.pixels
            stop = build.minimum(stop, build.add(first, share))
        stop = builder.let("stop", stop)

        def block_at(at: Expr) -> GpuSinglePhase:
            y, left = (at, x) if shares.downwards else (x, build.mul(at, self.channels))
            shape = Block(1, shares.width)
            return GpuSinglePhase(self.group, self.signature, layer, y, left, shape)

        def pixels_at(at: Expr, inside: bool) -> list[list[MonoidElement]]:
            block, elements = block_at(at), []
            values = (block.known_inside() if inside else block).values()
            for element, pixel in enumerate(zip(*values, strict=True)):
                ahead = element // self.channels
                is_real = (
                    build.lt(build.add(at, ahead), stop) if ahead and not inside else build.TRUE
                )
                elements.append(to_element(monoid, pixel, is_real))
            starts = range(0, len(elements), self.channels)
            return [elements[at : at + self.channels] for at in starts]

        def add(totals: Totals, pixels: list[list[MonoidElement]]) -> None:
            totals.add([monoid.tree(channel) for channel in zip(*pixels, strict=True)])

        def is_whole(at: Expr) -> Expr:
            in_cell = build.le(build.add(at, self.pixels), stop)
            return build.bit_and(in_cell, block_at(at).is_inside) if shares.width > 1 else in_cell

        def add_one(totals: Totals, at: Expr) -> None:
            with builder.when(is_whole(at) if shares.width > 1 else build.TRUE) as otherwise:
                add(totals, pixels_at(at, True))
            with builder.inside(otherwise):
                add(totals, pixels_at(at, False))

        step = shares.loads * apart
        with totals.loop(first, stop, step, shares.is_long) as (at, running):
            if shares.loads == 1:
                add_one(running, at)
                return
            positions = [build.add(at, each * apart) for each in range(shares.loads)]
            with builder.when(is_whole(positions[-1])) as otherwise:
                add(running, [pixel for each in positions for pixel in pixels_at(each, True)])
            end = build.minimum(build.add(at, step), stop)
            with builder.inside(otherwise), builder.loop("at", at, end, apart) as each:
                add_one(running, each)

    def _write(self, row: Expr, element: Expr, totals: MonoidElement) -> None:
        builder, results, signature = self.builder, self.results, self.signature
        cell = builder.let("cell", build.add(self.first_cell, self._index(row)))
        element = builder.let("x", build.add(self.left, self._index(element)))
        is_wanted = build.lt(cell, self.sizes.cells), build.lt(element, signature.row_length)
        with builder.when(build.all_of(is_wanted)):
            layer, row = self._enter(cell)
            values = results.finished(totals, real_pixels(row, self.sizes.length, self.extent))
            if not self.shares.downwards:
                row, element = self.left, build.add(build.mul(row, self.channels), element)
            builder.add(*results.stores(layer, row, element, values))
