"""Sweeps on a GPU, software-pipelined.

A threadgroup takes one tile of one band. Each thread holds a few neighbouring columns of the
previous row in registers, and passes those that others need through threadgroup memory, with one
barrier a row. Rows depend on one another, so the rest is software-pipelined: each trip of the loop
takes several rows, whose inputs were loaded in the trip before, and stores them at its end.
"""

import itertools

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image
from tilewise.ir.kernel import Barrier, Buffer, Store
from tilewise.lower.blocks import Planes
from tilewise.lower.builder import Builder, KernelBody, assignments
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.sweep.common import Band, Recurrence, let_planes
from tilewise.ops.sweep.schedule import GpuSweep
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block

_Row = tuple[Expr, Planes]
"""A row's position in the image, and its results."""


def lower(recurrence: Recurrence, signature: Signature, schedule: GpuSweep) -> KernelBody:
    return _Lowering(recurrence, signature, schedule).kernel()


class _Lowering:
    def __init__(self, recurrence: Recurrence, signature: Signature, schedule: GpuSweep) -> None:
        self.recurrence, self.signature, self.schedule = recurrence, signature, schedule
        self.builder = builder = Builder()
        self.thread = thread_number(builder, schedule.threads)
        tile, _, layer = group_position(signature.index)
        self.band = band = Band(builder, signature, recurrence.reverse, tile, layer)
        self.reads, self.writes = band.edge_rows(builder)
        column = build.cast(build.mul(self.thread, schedule.columns), signature.index)
        self.x = builder.let("x", build.add(band.origin, column))
        self.is_owner = builder.let("is_owner", build.within(self.x, band.left, band.right))
        self.columns = range(schedule.columns)
        beyond = build.add(self.x, schedule.columns)
        self.owns_all = builder.let(
            "owns_all", build.bit_and(self.is_owner, build.le(beyond, band.right))
        )
        interleave = signature.variant.interleave
        self.sources = {
            variable: [
                (plane, *divmod(c + offset * interleave, len(self.columns))) for c in self.columns
            ]
            for variable, (plane, offset) in recurrence.neighbours.items()
        }
        """For each column: the plane, how many threads away the value is, and its column there."""
        remote = [each for origins in self.sources.values() for each in origins if each[1]]
        self.pad = max((abs(away) for _, away, _ in remote), default=0)
        self.pitch = schedule.threads + 2 * self.pad
        dtypes = [edge.dtype for edge in recurrence.edges for _ in range(edge.planes)]
        # One array for each column, so that neighbouring threads use neighbouring banks; and two
        # halves (double buffering), so that none overwrites what a slower thread has yet to read.
        self.shared = {
            (plane, column): Buffer("passed", dtypes[plane], "threadgroup", 2 * self.pitch)
            for plane, column in sorted({(plane, column) for plane, _, column in remote})
        }

    def _block(self, group: Group, y: Expr) -> GpuSinglePhase:
        shape = Block(1, self.schedule.columns)
        return GpuSinglePhase(group, self.signature, self.band.layer, y, self.x, shape)

    def kernel(self) -> KernelBody:
        builder, band, recurrence = self.builder, self.band, self.recurrence
        ahead = self.schedule.rows_ahead
        self.outside = self._block(recurrence.outsides, band.row(0)).values()
        self._fill_ends()
        builder.comment("The row before the band.")
        held = [[builder.mutable("above", v) for v in plane] for plane in self.outside]
        with builder.when(band.is_first) as otherwise:
            self._hold(held, self._block(recurrence.firsts, band.row(0)).values())
        with builder.inside(otherwise):
            self._hold(held, self._block(recurrence.handed_on, self.reads).values())
        self._pass_on(held, build.const(0))
        loads = recurrence.loads
        coming = [
            [
                [builder.mutable("coming", build.const(0, e.dtype)) for _ in self.columns]
                for e in loads
            ]
            for _ in range(ahead)
        ]
        self._load(loads, coming, build.const(0, self.signature.index))
        whole = builder.let("whole_rows", build.sub(band.rows, build.rem(band.rows, ahead)))
        with builder.loop("row", 0, whole, ahead) as row:
            builder.comment(f"Take the inputs of {ahead} rows, and ask for those of the next.")
            inputs = [let_planes(builder, each, {}) for each in coming]
            self._load(loads, coming, build.add(row, ahead))
            computed = [
                self._take_row(held, build.add(row, r), build.const(r % 2), loads, values)
                for r, values in enumerate(inputs)
            ]
            self._store(recurrence.body.destinations, computed)
        with builder.loop("row", whole, band.rows) as row:
            half = build.cast(build.bit_and(row, 1), I32)
            computed = [self._take_row(held, row, half, loads, coming[0])]
            self._store(recurrence.body.destinations, computed)
            for variables, values in itertools.pairwise(coming):
                builder.add(*assignments(variables, values))
        builder.comment("Hand the last row on to the next band.")
        self._store(recurrence.edges, [(self.writes, held)])
        return KernelBody(builder.body, tuple(self.shared.values()))

    def _take_row(
        self, held: Planes, row: Expr, half: Expr, loads: list[Expr], inputs: Planes
    ) -> _Row:
        builder = self.builder
        bindings = dict(zip(loads, inputs, strict=True)) | self._receive(held, half)
        block = self._block(self.recurrence.body, builder.let("y", self.band.row(row)))
        results = let_planes(builder, block.values(bindings), block.names)
        self._hold(held, results[-len(held) :])
        self._pass_on(held, build.bit_xor(half, 1))
        return block.y, results

    def _load(self, loads: list[Expr], rows: list[Planes], first: Expr) -> None:
        """Loads rows ahead. Threads outside the image load nothing, and inner ones whole chunks."""
        if not loads:
            return
        builder, signature = self.builder, self.signature
        group = self.recurrence.part([Image("input", e.dtype, None, (e,)) for e in loads])
        last = build.sub(self.band.rows, 1)
        blocks = [
            self._block(group, self.band.row(build.minimum(build.add(first, r), last)))
            for r in range(len(rows))
        ]
        reach = blocks[0].reach
        fits = [
            build.le(reach.left, self.x),
            build.le(build.add(self.x, len(self.columns) + reach.right), signature.row_length),
        ]
        fits += [blocks[end].is_inside for end in (0, -1)] if reach.rows else []
        with builder.when(build.all_of(fits)) as otherwise:
            for block, variables in zip(blocks, rows, strict=True):
                builder.add(*assignments(variables, block.known_inside().values()))
        if len(self.columns) > 1 or any(reach):
            with (
                builder.inside(otherwise),
                builder.when(build.within(self.x, 0, signature.row_length)),
            ):
                for block, variables in zip(blocks, rows, strict=True):
                    builder.add(*assignments(variables, block.values()))

    def _hold(self, held: Planes, values: Planes) -> None:
        if self.shared:
            inside = [
                build.within(build.add(self.x, c), 0, self.signature.row_length)
                for c in self.columns
            ]
            values = [
                [*map(build.select, inside, plane, outside)]
                for plane, outside in zip(values, self.outside, strict=True)
            ]
        self.builder.add(*assignments(held, values))

    def _fill_ends(self) -> None:
        """Fills the padding beside the first and last threads, which only a row's ends use."""
        builder, thread = self.builder, self.thread
        with builder.when(build.lt(thread, self.pad)):
            for (plane, _), buffer in self.shared.items():
                for start in (0, self.pitch - self.pad, self.pitch, 2 * self.pitch - self.pad):
                    builder.add(Store(buffer, build.add(thread, start), self.outside[plane][0]))

    def _slot(self, half: Expr) -> Expr:
        return build.add(self.thread, build.add(build.mul(half, self.pitch), self.pad))

    def _pass_on(self, held: Planes, half: Expr) -> None:
        for (plane, column), buffer in self.shared.items():
            self.builder.add(Store(buffer, self._slot(half), held[plane][column]))

    def _receive(self, held: Planes, half: Expr) -> dict[Expr, list[Expr]]:
        slot = self._slot(half)
        if self.shared:
            self.builder.add(Barrier())
        return {
            variable: [
                kernel.load(self.shared[plane, column], build.add(slot, away))
                if away
                else held[plane][column]
                for plane, away, column in origins
            ]
            for variable, origins in self.sources.items()
        }

    def _store(self, destinations: tuple[Image, ...], rows: list[_Row]) -> None:
        if not destinations:
            return
        builder, group = self.builder, self.recurrence.storing(destinations)
        blocks = [(self._block(group, y), values) for y, values in rows]
        with builder.when(self.owns_all) as otherwise:
            for block, values in blocks:
                builder.add(*block.known_inside().stores(values))
        if len(self.columns) > 1:
            with builder.inside(otherwise), builder.when(self.is_owner):
                for block, values in blocks:
                    builder.add(*block.stores(values))
