"""A scan on a GPU.

A threadgroup walks its piece a tile at a time. Each thread loads a few blocks, so that neighbouring
threads touch neighbouring memory, and scans them in registers. The blocks' totals are scanned
between the threads, and each block then adds what came before it.
"""

from collections.abc import Sequence

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Barrier, Buffer, Let
from tilewise.ir.monoids import MonoidElement
from tilewise.lower.blocks import Planes
from tilewise.lower.builder import KernelBody, assignments
from tilewise.lower.gpu import wide_access
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.ops.scan.common import FusedScan, ScanLowering, ScanParameters, assign, chosen, held
from tilewise.ops.scan.gpu_totals import ThreadScan, look_back, take_ticket
from tilewise.ops.scan.schedule import ScanSchedule
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block


def lower(scan: FusedScan, schedule: ScanSchedule, parameters: ScanParameters) -> KernelBody:
    lowering = _Lowering(scan, schedule, parameters)
    lowering.walk()
    return KernelBody(lowering.builder.body, tuple(lowering.scratch))


class _Lowering(ScanLowering):
    """A GPU scan. In a segmented one, an element ends with a flag: whether a row starts in it."""

    def __init__(self, scan: FusedScan, schedule: ScanSchedule, parameters: ScanParameters) -> None:
        super().__init__(scan, schedule, parameters)
        builder, steps, breadth = self.builder, schedule.steps, schedule.breadth
        if schedule.down:
            self.shape = Block(steps, breadth)
            self.indices = [[s * breadth + c for c in range(breadth)] for s in range(steps)]
        else:
            self.shape = Block(breadth, steps * self.interleave)
            self.indices = [
                [
                    row * self.shape.columns + step * self.interleave + channel
                    for row in range(breadth)
                    for channel in range(self.interleave)
                ]
                for step in range(steps)
            ]
        self.values = len(self.indices[0])
        self.identity = self.monoid.identity * self.values + (build.const(0),) * schedule.segmented
        thread = thread_number(builder, schedule.along * schedule.side)
        self.thread_scan = ThreadScan(builder, schedule, thread, self.combine, self.identity)
        self.scratch = [*self.thread_scan.scratch]
        number = group_position(I32)[0]
        if schedule.link == "look back":
            number, shared = take_ticket(builder, self.links, thread)
            self.scratch.append(shared)
        number = self._named("number", self.in_index(number))
        bunches = build.quot(build.add(self.chains, schedule.side - 1), schedule.side)
        piece, bunch = build.floor_divmod(number, bunches)
        self.piece = builder.let("piece", piece)
        chain = build.add(build.mul(bunch, schedule.side), self.in_index(self.thread_scan.chain))
        self.is_real, self.chain = build.TRUE, self._named("chain", chain)
        if schedule.side > 1:  # spare threads repeat the last chain, and store nothing
            self.is_real = builder.let("is_real", build.lt(self.chain, self.chains))
            self.chain = self._named("chain", build.minimum(self.chain, build.sub(self.chains, 1)))
        self.layer, self.first = self.locate(self.chain, breadth)

    def _named(self, name: str, value: Expr) -> Expr:
        """Binds `value`, which is not negative, to a variable that has those bounds."""
        variable = build.variable(name, value.dtype, bounds=(0, value.dtype.limits[1]))
        self.builder.add(Let(variable, value))
        return variable

    @property
    def links(self) -> Buffer:
        assert self.parameters.links is not None
        return self.parameters.links

    def combine(self, left: MonoidElement, right: MonoidElement) -> MonoidElement:
        if not self.schedule.segmented:
            return super().combine(left, right)
        joined = super().combine(left[:-1], right[:-1])
        restarted = chosen(build.ne(right[-1], 0), right[:-1], joined)
        return (*restarted, build.bit_or(left[-1], right[-1]))

    def walk(self) -> None:
        builder, schedule = self.builder, self.schedule
        start, self.end = self.extent_of(self.piece)
        if schedule.link == "look back":
            self._tile(start, None)
            return
        carry = self.identity
        starts = [
            self.link_start(self.piece, self.chain, p, self.values) for p in range(self.planes)
        ]
        wide = self.values % CHUNK == 0
        if schedule.link == "carried":
            offsets = map(build.const, range(self.values), [starts[0].dtype] * self.values)
            carry = tuple(
                wide_access.element(self.links, s, at, wide) for at in offsets for s in starts
            )
        carry = held(builder, "carry", carry, mutable=True)
        with builder.loop("tile", start, self.end, schedule.tile) as tile:
            self._tile(tile, carry)
        if schedule.link == "totals":
            with builder.when(build.bit_and(self.is_real, build.eq(self.thread_scan.position, 0))):
                for plane, first in enumerate(starts):
                    totals = carry[plane :: self.planes]
                    builder.add(*wide_access.stores(self.links, first, totals, wide))

    def _tile(self, tile: Expr, carry: MonoidElement | None) -> None:
        builder, schedule, thread_scan = self.builder, self.schedule, self.thread_scan
        first = build.add(tile, self.in_index(build.mul(thread_scan.position, schedule.steps)))
        first = self._named("first", first)
        starts = [
            build.add(first, r * schedule.along * schedule.steps) for r in range(schedule.runs)
        ]
        builder.comment("Load the tile, and scan each thread's blocks in registers.")
        loaded = [*map(self._elements, self._load(starts), starts)]
        runs = [thread_scan.running(each) for each in loaded]
        if schedule.along > 1:
            builder.comment("Scan the blocks' totals between the threads.")
        befores, total = thread_scan.of_runs([run[-1] for run in runs])
        earlier = carry or look_back(
            thread_scan,
            self.links,
            total,
            (self.piece, self.pieces),
            (self.chain, self.chains),
            self.is_real,
        )
        if self.scan.epilogue:
            builder.comment("Add what came before each block, and store it.")
            is_staged = schedule.staged and schedule.along > 1
            for start, elements, run, before in zip(starts, loaded, runs, befores, strict=True):
                is_wanted = build.bit_and(self.is_real, build.lt(start, self.end))
                with builder.when(build.TRUE if is_staged else is_wanted):
                    before = held(builder, "before", self.combine(earlier, before))
                    totals = self._totals(before, elements, run)
                    if is_staged:
                        self._store_staged(self.scan.epilogue, start, *totals)
                    else:
                        self._block(self.scan.epilogue, start).store(builder, self.bindings(totals))
            if is_staged and carry:
                builder.add(Barrier())
        if carry:
            assign(builder, carry, self.combine(carry, total))

    def _store_staged(self, epilogue: Group, start: Expr, totals: list[Expr]) -> None:
        """Stores a row at a time, transposed through threadgroup memory so that stores coalesce."""
        builder, thread_scan, (rows, columns) = self.builder, self.thread_scan, self.shape
        along, buffer = self.schedule.along, thread_scan.buffer_of(self.monoid.dtype)
        base = build.mul(thread_scan.thread, columns)
        back = build.mul(thread_scan.position, columns - 1)
        x = builder.let("x", build.sub(build.mul(start, self.interleave), self.in_index(back)))
        end = build.mul(self.end, self.interleave)
        for row in range(rows):
            builder.add(Barrier())
            run = totals[row * columns :][:columns]
            builder.add(*wide_access.stores(buffer, base, run, columns % CHUNK == 0))
            builder.add(Barrier())
            y = build.add(self.first, row)
            with builder.when(build.bit_and(self.is_real, build.lt(y, self.signature.height))):
                for ahead in range(0, columns * along, along):
                    at, total = build.add(x, ahead), build.add(build.sub(base, back), ahead)
                    block = GpuSinglePhase(epilogue, self.signature, self.layer, y, at, Block(1, 1))
                    with builder.when(build.lt(at, end)):
                        bindings = self.bindings([[kernel.load(buffer, total)]])
                        block.known_inside().store(builder, bindings)

    def _block(self, group: Group, start: Expr) -> GpuSinglePhase:
        y, x = (start, self.first) if self.schedule.down else (self.first, start)
        x = x if self.schedule.down else build.mul(x, self.interleave)
        return GpuSinglePhase(group, self.signature, self.layer, y, x, self.shape)

    def _load(self, starts: Sequence[Expr]) -> list[Planes]:
        """Loads all blocks in one branch, so that every load is issued before any is waited for.

        Blocks past the piece's end repeat its last one: nothing that is stored comes after them.
        """
        builder, steps = self.builder, self.schedule.steps
        last = builder.let("last", build.mul(build.quot(build.sub(self.end, 1), steps), steps))
        starts = [builder.let("at", build.minimum(start, last)) for start in starts]
        blocks = [self._block(self.scan.prologue, start) for start in starts]
        zeros = (build.const(0, self.monoid.dtype),) * len(blocks[0].positions)
        runs = [
            [list(held(builder, "value", zeros, mutable=True)) for _ in range(self.planes)]
            for _ in blocks
        ]
        for version in blocks[-1].versions(builder):
            loads: list[Assign] = []
            for block, planes in zip(blocks, runs, strict=True):
                values = (block.known_inside() if version.inside else block).values()
                loads += assignments(planes, self.converted(values))
            builder.add(*loads)
        return [*map(self._summed_down, runs, starts)] if self.parameters.above else runs

    def _summed_down(self, planes: Planes, start: Expr) -> Planes:
        """Adds `planes` to an integral's column sums, and returns those, to be scanned."""
        assert self.parameters.above is not None
        buffer, columns = self.parameters.above.buffer, self.shape.columns
        summed = []
        for number, plane in enumerate(planes):
            first = build.add(
                self.above_start(self.chain, number), build.mul(start, self.interleave)
            )
            offsets = (build.const(column, first.dtype) for column in range(columns))
            sums = [wide_access.element(buffer, first, at, columns % CHUNK == 0) for at in offsets]
            for index, value in enumerate(plane):
                pair = (sums[index],) * self.planes, (value,) * self.planes
                sums.append(self.monoid(*pair)[0])
            summed.append(list(held(self.builder, "column", sums[columns:])))
        return summed

    def _elements(self, planes: Planes, start: Expr) -> list[MonoidElement]:
        elements = [
            tuple(plane[at] for at in indices for plane in planes) for indices in self.indices
        ]
        if not self.schedule.segmented:
            return elements
        offset = self.builder.let("offset", build.rem(start, self.segment))
        flagged: list[MonoidElement] = []
        for element in elements:
            if flagged:
                offset = build.add(offset, 1)
                wrapped = build.select(build.lt(offset, self.segment), offset, 0)
                offset = self.builder.let("offset", wrapped)
            flagged.append((*element, build.cast(build.eq(offset, 0), I32)))
        return flagged

    def _totals(
        self, before: MonoidElement, elements: list[MonoidElement], run: list[MonoidElement]
    ) -> Planes:
        totals = [self.combine(before, each) for each in run]
        if self.scan.exclusive:
            totals = [before, *totals[:-1]]
            if self.schedule.segmented:
                pairs = zip(elements, totals, strict=True)
                totals = [chosen(build.ne(e[-1], 0), self.identity, total) for e, total in pairs]
        by_index = {
            at: total[number * self.planes :][: self.planes]
            for indices, total in zip(self.indices, totals, strict=True)
            for number, at in enumerate(indices)
        }
        return [[by_index[at][plane] for at in sorted(by_index)] for plane in range(self.planes)]
