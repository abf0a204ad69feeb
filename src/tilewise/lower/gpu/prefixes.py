"""Scanning one element from each thread of a chain, through threadgroup memory.

That costs a few accesses for each thread, however many values it holds, and works alike for any
element, any operation and any SIMD width.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from tilewise.dtypes import DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Barrier, Buffer, Store
from tilewise.ir.monoids import Element
from tilewise.lower.builder import Builder
from tilewise.lower.gpu.partials import divided
from tilewise.lower.scan import chosen, held
from tilewise.schedule.scan import ScanSchedule, cells

Combine = Callable[[Element, Element], Element]

_RADIX = 4
"""How many times further each round reaches. Each costs a barrier."""


class Prefixes:
    def __init__(
        self,
        builder: Builder,
        schedule: ScanSchedule,
        thread: Expr,
        combine: Combine,
        identity: Element,
    ) -> None:
        self.builder, self.thread, self.combine, self.identity = builder, thread, combine, identity
        self.along, self.runs = schedule.along, schedule.runs
        self.lag = schedule.side if schedule.down else 1
        """The threads from one of a chain's to the next."""
        major, minor = divided(thread, schedule.side if schedule.down else self.along)
        self.position = builder.let("position", major if schedule.down else minor)
        self.chain = minor if schedule.down else major
        """Its number within the threadgroup."""
        rows, self.pitch = cells(schedule, identity[0].dtype.size)
        counts = Counter(each.dtype for each in identity)
        buffers = {
            dtype: Buffer("totals", dtype, "threadgroup", count * rows * self.pitch)
            for dtype, count in counts.items()
        }
        self.scratch = tuple(buffers.values()) if self.along > 1 else ()
        self._homes = []
        for each in identity:
            counts[each.dtype] -= 1
            self._homes.append((buffers[each.dtype], counts[each.dtype] * rows * self.pitch))

    def buffer_of(self, dtype: DType) -> Buffer:
        """It is free for other uses between scans."""
        return next(each for each in self.scratch if each.dtype is dtype)

    def _put(self, cell: Expr, element: Element) -> None:
        pairs = zip(self._homes, element, strict=True)
        self.builder.add(*(Store(b, build.add(cell, start), value) for (b, start), value in pairs))

    def _get(self, cell: Expr) -> Element:
        return tuple(kernel.load(buffer, build.add(cell, start)) for buffer, start in self._homes)

    def _cell(self, row: Expr | int, position: Expr | int) -> Expr:
        first = build.mul(self.chain, self.along if self.lag == 1 else 1)
        column = build.add(first, build.mul(position, self.lag))
        return build.add(column, build.mul(row, self.pitch))

    def of_threads(self, element: Element) -> tuple[Element, Element]:
        """The total of the chain's threads before this one, and of them all."""
        builder, before, total = self.builder, None, element
        reach, row = 1, 0
        while reach < self.along:
            distances = range(reach, min(_RADIX * reach, self.along), reach)
            self._put(build.add(self.thread, row * self.pitch), element)
            builder.add(Barrier())
            earlier = []
            for distance in reversed(distances):
                exists = build.le(distance, self.position)
                cell = build.maximum(build.sub(self.thread, distance * self.lag), 0)
                found = self._get(build.add(cell, row * self.pitch))
                earlier.append(chosen(exists, found, self.identity))
            passed = held(builder, "earlier", functools.reduce(self.combine, earlier))
            before = held(builder, "before", self.combine(passed, before)) if before else passed
            if _RADIX * reach < self.along:
                element = held(builder, "so_far", self.combine(passed, element))
            else:
                ends = range(reach - 1, self.along, reach)
                parts = [self._get(self._cell(row, end)) for end in ends]
                total = held(builder, "total", functools.reduce(self.combine, parts))
                builder.add(Barrier())
            reach, row = _RADIX * reach, 1 - row
        return before or self.identity, total

    def of_runs(self, elements: Sequence[Element]) -> tuple[list[Element], Element]:
        """The same for several elements a thread. Every thread's first comes before any second."""
        builder = self.builder
        if self.along == 1 or self.runs == 1:
            own = self.running(elements)
            before, total = self.of_threads(own[-1])
            return [before, *own[:-1]], total
        # Transposed, so that each thread has neighbours to add up by itself.
        column, row = build.floor_divmod(self.position, min(self.runs, self.along))
        first = builder.let("cell", self._cell(row, column))
        moves = (divmod(run * self.along, self.runs) for run in range(self.runs))
        places = [build.add(first, below * self.pitch + ahead) for ahead, below in moves]
        mine = [build.add(self.thread, run * self.pitch) for run in range(self.runs)]
        for cell, element in zip(places, elements, strict=True):
            self._put(cell, element)
        builder.add(Barrier())
        own = self.running([self._get(cell) for cell in mine])
        before, total = self.of_threads(own[-1])
        self._put(mine[0], before)
        for cell, element in zip(mine[1:], own, strict=False):
            self._put(cell, self.combine(before, element))
        builder.add(Barrier())
        return [held(builder, "before", self._get(cell)) for cell in places], total

    def running(self, elements: Sequence[Element]) -> list[Element]:
        running = [held(self.builder, "running", elements[0])]
        for element in elements[1:]:
            running.append(held(self.builder, "running", self.combine(running[-1], element)))
        return running
