"""A scan on the CPU.

Along a row, a vector is scanned by shifting it 1, 2, 4... lanes (Hillis-Steele). The carry is added
last, so that only that one operation waits for the vector before. Down the columns, a line buffer
holds a strip's running totals.
"""

from collections.abc import Iterator

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Assign, Buffer, Prefetch, Store
from tilewise.ir.monoids import MonoidElement
from tilewise.lower.blocks import Layer, Planes
from tilewise.lower.builder import KernelBody, task_position
from tilewise.lower.cpu.shuffles import deinterleave, interleave, ramp, shuffle
from tilewise.lower.pointwise import CpuSinglePhase
from tilewise.lower.signature import ArrayParameter
from tilewise.ops.scan.common import FusedScan, ScanLowering, ScanParameters, assign, chosen, held
from tilewise.ops.scan.schedule import WIDEST_STRIP, ScanSchedule
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CACHE_LINE

_PREFETCHED = 4096
"""The prefetch distance, in bytes."""


def lower(scan: FusedScan, schedule: ScanSchedule, parameters: ScanParameters) -> KernelBody:
    lowering = (_DownColumns if schedule.down else _AlongRows)(scan, schedule, parameters)
    builder, index = lowering.builder, parameters.signature.index
    task, piece, _ = task_position(index)
    first = builder.let("first", build.maximum(build.mul(task, lowering.share), 0))
    end = build.minimum(build.add(first, lowering.share), lowering.chains)
    with builder.loop("chain", first, end) as chain:
        lowering.walk(piece, chain)
    return KernelBody(builder.body, lowering.scratch)


class _Lowering(ScanLowering):
    def __init__(self, scan: FusedScan, schedule: ScanSchedule, parameters: ScanParameters) -> None:
        super().__init__(scan, schedule, parameters)
        self.scratch: tuple[Buffer, ...] = ()
        self.leads = {image: self.lead(array) for image, array in self.signature.arrays.items()}

    @property
    def lanes(self) -> int:
        return self.schedule.breadth if self.schedule.down else self.schedule.steps

    def spread(self, element: MonoidElement) -> MonoidElement:
        return tuple(node("splat", each.dtype, (each,), lanes=self.lanes) for each in element)

    def blocks(
        self, layer: Layer, y: Expr, start: Expr, end: Expr, vectors: int
    ) -> Iterator[tuple[Expr, Planes, CpuSinglePhase | None]]:
        """Yields inside a loop over a row's elements, and again for the remainder.

        Each item is the first element, the values, and the epilogue that takes their totals.
        """
        builder, width = self.builder, vectors * self.lanes
        row_starts: dict[Expr, Expr] = {}

        def block(group: Group, x: Expr, inside: bool) -> CpuSinglePhase:
            result = CpuSinglePhase(
                group, self.signature, layer, y, x, Block(1, vectors), self.lanes
            )
            result.row_starts = row_starts
            return result.known_inside() if inside else result

        def at(x: Expr, inside: bool) -> tuple[Expr, Planes, CpuSinglePhase | None]:
            prologue, epilogue = block(self.scan.prologue, x, inside), self.scan.epilogue
            if inside:
                builder.add(*self._prefetches(prologue))
            values = self.converted(prologue.values())
            return x, values, block(epilogue, x, inside) if epilogue else None

        for image in self.signature.arrays:
            first = block(self.scan.prologue, start, True).row_start(image, 0, layer.depth, y)
            row_starts[first] = builder.mutable("row", first)
        rest = builder.let("rest", build.sub(end, build.rem(build.sub(end, start), width)))
        with builder.loop("x", start, rest, width) as x:
            yield at(x, True)
        with builder.when(build.lt(rest, end)):
            yield at(rest, False)

    def lead(self, array: ArrayParameter) -> Expr:
        """How many elements ahead to prefetch. The hardware stops at the end of each page."""
        return build.const(_PREFETCHED // array.buffer.dtype.size, self.signature.index)

    def _prefetches(self, block: CpuSinglePhase) -> Iterator[Prefetch]:
        for image, array in self.signature.arrays.items():
            step, size = array.pattern.step or 0, array.buffer.dtype.size
            for plane in range(image.planes if step == 1 else 1):
                start = block.start_of(image, plane, block.layer.depth, block.y)
                start = build.add(start, self.leads[image])
                for ahead in range(0, block.shape.columns * self.lanes * step, CACHE_LINE // size):
                    yield Prefetch(array.buffer, build.add(start, ahead))

    def store(self, epilogue: CpuSinglePhase | None, totals: Planes) -> None:
        if epilogue:
            self.builder.add(*epilogue.stores(epilogue.values(self.bindings(totals))))


class _DownColumns(_Lowering):
    def lead(self, array: ArrayParameter) -> Expr:
        """Prefetches whole rows ahead, since what follows a strip's row may be another strip's."""
        rows = build.add(build.quot(super().lead(array), self.breadth), 1)
        return self.builder.let("lead", build.mul(rows, array.row))

    def walk(self, piece: Expr, chain: Expr) -> None:
        builder, lanes, links = self.builder, self.lanes, self.parameters.links
        lines = self.scratch = tuple(
            Buffer("totals", each.dtype, "threadgroup", WIDEST_STRIP + lanes)
            for each in self.monoid.identity
        )
        layer, left = self.locate(chain, self.breadth)
        linked = [self.link_start(piece, chain, p, self.breadth) for p in range(self.planes)]
        with builder.loop("column", 0, self.breadth, lanes) as column:
            identity = self.spread(self.monoid.identity)
            for line, first, value in zip(lines, linked, identity, strict=True):
                if links and self.schedule.link == "carried":
                    value = kernel.load(links, build.add(first, column), lanes)
                builder.add(Store(line, column, value))
        right = build.minimum(build.add(left, self.breadth), self.signature.row_length)
        with builder.loop("y", *self.extent_of(piece)) as y:
            for x, values, epilogue in self.blocks(layer, y, left, right, 1):
                column = build.sub(x, left)
                before = held(builder, "before", [kernel.load(b, column, lanes) for b in lines])
                element = next(zip(*values, strict=True))
                after = held(builder, "after", self.combine(before, element))
                builder.add(*map(Store, lines, [column] * self.planes, after))
                totals = before if self.scan.exclusive else after
                self.store(epilogue, [[each] for each in totals])
        if links and self.schedule.link == "totals":
            with builder.loop("column", 0, self.breadth, lanes) as column:
                for line, first in zip(lines, linked, strict=True):
                    total = kernel.load(line, column, lanes)
                    builder.add(Store(links, build.add(first, column), total))


class _AlongRows(_Lowering):
    @property
    def identity(self) -> MonoidElement:
        return self.spread(self.monoid.identity * self.interleave)

    def walk(self, piece: Expr, chain: Expr) -> None:
        builder, above = self.builder, self.parameters.above
        layer, top = self.locate(chain, self.breadth)
        if above is None:
            self._row(piece, chain, layer, top, [])
            return
        starts = [builder.let("above", self.above_start(chain, p)) for p in range(self.planes)]
        with (
            builder.when(build.eq(top, 0)),
            builder.loop("x", 0, above.layer_stride, self.lanes) as x,
        ):
            builder.add(*(Store(above.buffer, build.add(s, x), self.identity[0]) for s in starts))
        bottom = build.minimum(build.add(top, self.breadth), self.signature.height)
        with builder.loop("y", top, bottom) as y:
            self._row(piece, chain, layer, y, starts)

    def _row(self, piece: Expr, chain: Expr, layer: Layer, y: Expr, above: list[Expr]) -> None:
        builder, lanes, links = self.builder, self.lanes, self.parameters.links
        linked = [
            build.add(self.link_start(piece, chain, plane, self.interleave), channel)
            for channel in range(self.interleave)
            for plane in range(self.planes)
        ]
        carry = self.identity
        if links and self.schedule.link == "carried":
            carry = self.spread(tuple(kernel.load(links, each) for each in linked))
        carry = held(builder, "carry", carry, mutable=True)
        offsets = advance = None
        if self.schedule.segmented:  # each lane's position in its own row
            segment = builder.let("segment", build.cast(self.segment, I32))
            offsets = builder.mutable("offsets", build.rem(ramp(self.lanes), segment))
            advance = builder.let("advance", build.rem(lanes, segment))
        # Given constants, LLVM shifts zeros in with an instruction that, on some processors, waits
        # for the vector before.
        masks = self._masks(build.cast(build.minimum(self.length, lanes), I32))
        start, end = (build.mul(each, self.interleave) for each in self.extent_of(piece))
        for x, values, epilogue in self.blocks(layer, y, start, end, self.interleave):
            values = self._summed_down(values, above, x) if above else values
            channels = zip(*(deinterleave(plane, self.interleave) for plane in values), strict=True)
            element = tuple(vector for planes in channels for (vector,) in planes)
            totals = self._scanned(held(builder, "value", element), carry, masks, offsets)
            self.store(epilogue, [interleave(totals[p :: self.planes]) for p in range(self.planes)])
            if offsets and advance:
                moved = build.add(offsets, advance)
                wrapped = build.select(build.lt(moved, segment), moved, build.sub(moved, segment))
                builder.add(Assign(offsets, wrapped))
        if links and self.schedule.link == "totals":
            for index, total in zip(linked, carry, strict=True):
                builder.add(Store(links, index, node("lane", total.dtype, (total,), 0, lanes=1)))

    def _summed_down(self, values: Planes, above: list[Expr], x: Expr) -> Planes:
        """Adds `values` to an integral's column sums, and returns those, to be scanned."""
        assert self.parameters.above is not None
        buffer, sums = self.parameters.above.buffer, []
        for vector, pixel in enumerate(zip(*values, strict=True)):
            indices = [build.add(build.add(start, x), vector * self.lanes) for start in above]
            before = [kernel.load(buffer, each, self.lanes) for each in indices]
            sums.append(held(self.builder, "column", self.monoid(before, pixel)))
            self.builder.add(*map(Store, [buffer] * self.planes, indices, sums[-1]))
        return [list(plane) for plane in zip(*sums, strict=True)]

    def _masks(self, most: Expr) -> dict[int, Expr]:
        """For each shift, masks the lanes that have so many before them, counting up to `most`."""
        before = self.builder.let("before", build.minimum(ramp(self.lanes), most))
        distances = (1 << level for level in range(self.lanes.bit_length() - 1))
        return {each: self.builder.let("reaches", build.le(each, before)) for each in distances}

    def _scanned(
        self,
        element: MonoidElement,
        carry: MonoidElement,
        masks: dict[int, Expr],
        offsets: Expr | None,
    ) -> MonoidElement:
        """Returns the running totals in each lane, and updates `carry`."""
        builder, lanes = self.builder, self.lanes

        def shifted(filler: MonoidElement, element: MonoidElement, distance: int) -> MonoidElement:
            picks = range(lanes - distance, 2 * lanes - distance)
            return tuple(shuffle(pair, picks) for pair in zip(filler, element, strict=True))

        def last_of(element: MonoidElement) -> MonoidElement:
            return tuple(shuffle([each], [lanes - 1] * lanes) for each in element)

        def after(earlier: MonoidElement, reaches: Expr, element: MonoidElement) -> MonoidElement:
            earlier = chosen(reaches, earlier, self.identity)
            return held(builder, "total", self.combine(earlier, element))

        for distance, mask in (self._masks(offsets) if offsets else masks).items():
            element = after(shifted(element, element, distance), mask, element)
        goes_on = build.lt(ramp(self.lanes), offsets) if offsets else build.TRUE
        totals = results = after(carry, goes_on, element)
        if self.scan.exclusive:
            starts = build.eq(offsets, 0) if offsets else build.FALSE
            results = held(builder, "t", chosen(starts, self.identity, shifted(carry, totals, 1)))
        following = last_of(totals) if offsets else self.combine(carry, last_of(element))
        assign(builder, carry, following)
        return results
