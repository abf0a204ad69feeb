"""Reduces cells on the CPU: down each column into a line of totals, and then along the line."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import BOOL
from tilewise.ir import build, kernel
from tilewise.ir.bounds import hull
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import Image
from tilewise.ir.int_math import ceiling, power_below
from tilewise.ir.kernel import Assign, Break, Buffer, If, Store
from tilewise.ir.monoids import Monoid, MonoidElement
from tilewise.lower.blocks import Layer
from tilewise.lower.builder import Builder, assignments
from tilewise.lower.cpu.shuffles import interleave, ramp, shuffle
from tilewise.lower.reduce import (
    ReductionDestination,
    Totals,
    let_elements,
    real_pixels,
    to_element,
)
from tilewise.lower.signature import Signature, stored_type
from tilewise.schedule.cost import PhaseWork
from tilewise.schedule.groups import Group
from tilewise.schedule.reductions import (
    CPU_SHUFFLED,
    ITERATIONS_A_SUM,
    accumulator_for,
    factors_to_shuffle,
)
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits

RowSource = Callable[[Expr, Expr, int, int, bool], list[MonoidElement]]
"""A function from a row, an element, a count and a number of lanes to that many vectors from
there on. The last argument says whether they are known to lie within the row."""
OVERRUN = CPU_SHUFFLED * 64
"""How many elements past a row's end a source may be asked for."""

_ROWS_AT_ONCE = 8
_STREAMED_ROW = 1024
"""Rows of this many 32-bit values come from memory sooner one at a time."""
_VECTORS_AT_ONCE = 4
_MOST_CODE = 200
_MOST_STACKED = 4
_LINE_UNIT = 64


def _picked(vectors: Sequence[Expr], picks: list[int]) -> Expr:
    lanes = vectors[0].lanes
    first, last = picks[0] // lanes, picks[-1] // lanes
    if len(picks) > 1:
        return shuffle(vectors[first : last + 1], [each - first * lanes for each in picks])
    vector = vectors[first]
    return node("lane", vector.dtype, (vector,), picks[0] % lanes, 1) if lanes > 1 else vector


def _combine_neighbours(
    monoid: Monoid, vectors: list[MonoidElement], factor: int, channels: int
) -> list[MonoidElement]:
    """Combines each `factor` adjacent pixels, giving fewer vectors, or else shorter ones."""
    lanes, planes = vectors[0][0].lanes, list(zip(*vectors, strict=True))
    width = lanes if len(vectors) % factor == 0 else lanes // factor

    def neighbour(first: int, which: int) -> MonoidElement:
        elements = (divmod(element, channels) for element in range(first, first + width))
        picks = [(pixel * factor + which) * channels + channel for pixel, channel in elements]
        return tuple(_picked(plane, picks) for plane in planes)

    return [
        monoid.tree([neighbour(first, which) for which in range(factor)])
        for first in range(0, len(vectors) * lanes // factor, width)
    ]


def _one_pixel(monoid: Monoid, vectors: list[MonoidElement], channels: int) -> list[MonoidElement]:
    """Reduces a power of two of pixels horizontally, to a scalar for each channel."""
    while len(vectors) * vectors[0][0].lanes > channels:
        vectors = _combine_neighbours(monoid, vectors, 2, channels)
    planes = list(zip(*vectors, strict=True))
    return [tuple(_picked(plane, [channel]) for plane in planes) for channel in range(channels)]


class _VectorRun(NamedTuple):
    """A run of vectors from element `x` on. Lanes outside `begin` to `end` are the identity."""

    x: Expr
    vectors: int
    lanes: int
    begin: Expr | None = None
    end: Expr | None = None


class CpuCellReducer:
    """Reduces one layer's cells between the ends of `span`, which are at most `widest` apart."""

    def __init__(
        self,
        builder: Builder,
        group: Group,
        signature: Signature,
        limits: CpuLimits,
        layer: Layer,
        span: tuple[Expr, Expr],
        widest: int,
        cell: tuple[Expr, Expr] | None = None,
        work: PhaseWork | None = None,
    ) -> None:
        """`cell` is the rows and columns, if they are run-time values; `work` is the source's."""
        self.builder, self.signature, self.layer = builder, signature, layer
        self.results = ReductionDestination(group, signature)
        self.reduction = reduction = self.results.reduction
        self.left, self.right = span
        constants = (
            build.const(each, signature.index) for each in (reduction.rows, reduction.columns)
        )
        self.rows, self.columns = cell or constants
        self.channels = reduction.channels
        operand = group.outputs[-1]
        reach = hull(*(each.bounds for each in operand.values))
        self.for_count = functools.partial(
            accumulator_for, reduction.monoid, operand.dtype, reach, limits=limits
        )
        self.downwards = self.for_count(reduction.rows)
        self.limits, self.at_once, self.narrowest = limits, _VECTORS_AT_ONCE, 1
        if work and reduction.is_exact:  # or else these would set the order of a sum
            self.narrowest = 4 if work.irregular else work.element_size
            self.at_once = _VECTORS_AT_ONCE if work.code * _VECTORS_AT_ONCE <= _MOST_CODE else 1
        self.rows_at_once = build.const(_ROWS_AT_ONCE, signature.index)
        if work and reduction.rows > _MOST_STACKED and any(i.dtype.size >= 4 for i in group.inputs):
            is_long = build.le(_STREAMED_ROW, build.sub(self.right, self.left))
            self.rows_at_once = builder.let("rows", build.select(is_long, 1, self.rows_at_once))
        self.first_cell = builder.let("first_cell", build.quot(self.left, self.columns))
        self.lines = [
            Buffer("totals", self.downwards.dtype, "threadgroup", widest + OVERRUN)
            for _ in reduction.monoid.identity * (reduction.rows > 1)
        ]

    def _lanes(self, monoid: Monoid) -> int:
        return self.limits.vector_bytes // min(max(monoid.dtype.size, self.narrowest), 4)

    def _fetch(
        self, source: RowSource, monoid: Monoid, row: Expr, run: _VectorRun
    ) -> list[MonoidElement]:
        x, count, lanes, begin, end = run
        vectors = []
        for number, pixel in enumerate(source(row, x, count, lanes, end is None)):
            first, numbers = build.add(x, number * lanes), ramp(lanes, x.dtype)
            tests = [build.le(build.sub(begin, first), numbers)] if begin else []
            tests += [build.lt(numbers, build.sub(end, first))] if end else []
            entered = to_element(monoid, pixel, build.all_of(tests))
            vectors.append(tuple(build.spread(each, lanes) for each in entered))
        return vectors

    def _remainder(
        self, start: Expr, rest: Expr, stop: Expr, count: int, lanes: int, may_repeat: bool
    ) -> Iterator[_VectorRun]:
        """Yields the loop's remainder from `rest` to `stop`, with the builder in each run's code.

        Masked loads are slow, so the last run shifts inwards if it then still follows `start`.
        """
        builder, width = self.builder, count * lanes
        if may_repeat:
            first, rest = rest, self._whole_steps(rest, stop, width)
            with builder.loop("x", first, rest, width) as x:
                yield _VectorRun(x, count, lanes)
        with builder.when(build.lt(rest, stop)):
            back = builder.let("x", build.sub(stop, width))
            with builder.when(build.le(start, back)) as otherwise:
                yield _VectorRun(back, count, lanes, begin=rest)
            with builder.inside(otherwise):
                yield _VectorRun(rest, count, lanes, end=stop)

    def _whole_steps(self, start: Expr, stop: Expr, step: int) -> Expr:
        """Where the last whole step from `start` towards `stop` ends."""
        length = build.maximum(build.sub(stop, start), 0)
        return self.builder.let("rest", build.sub(stop, build.floor_divmod(length, step)[1]))

    def take_whole(self, source: RowSource, top: Expr, bottom: Expr) -> None:
        """Like `take`, for rows that make whole cells. A small cell needs no line of totals."""
        builder, reduction, height = self.builder, self.reduction, self.signature.height
        if max(reduction.rows, reduction.columns) > _MOST_STACKED or self.at_once == 1:
            self.take(source, top, bottom)
            return
        with builder.loop("y", top, bottom, reduction.rows) as first:
            band = builder.let("band", build.quot(first, reduction.rows))
            count = builder.let("count", real_pixels(band, reduction.rows, height))

            def stacked(
                _: Expr, x: Expr, vectors: int, lanes: int, inside: bool
            ) -> list[MonoidElement]:
                rows = []
                for row in range(reduction.rows):
                    y = build.add(first, build.minimum(build.sub(count, 1), row) if row else 0)
                    is_real = build.lt(row, count) if row else build.TRUE
                    pixels = source(y, x, vectors, lanes, inside)
                    rows.append([to_element(reduction.monoid, each, is_real) for each in pixels])
                return [
                    functools.reduce(reduction.monoid, each) for each in zip(*rows, strict=True)
                ]

            self._along(stacked, band, count)

    def take(self, source: RowSource, first: Expr, stop: Expr) -> None:
        """Combines these rows, which follow those taken before, and stores each finished cell."""
        builder = self.builder
        if self.reduction.rows == 1:
            with builder.loop("line", first, stop) as row:
                self._along(source, row, self.rows)
            return
        row = builder.mutable("line", first)
        with builder.forever():
            builder.add(If(build.le(stop, row), [Break()]))
            band = builder.let("band", build.quot(row, self.rows))
            top = builder.let("band_top", build.mul(band, self.rows))
            height = builder.let("count", real_pixels(band, self.rows, self.signature.height))
            bottom = builder.let("band_bottom", build.add(top, height))
            end = build.minimum(build.minimum(stop, bottom), build.add(row, self.rows_at_once))
            end = builder.let("end", end)
            self._down(source, row, end, builder.let("is_first", build.eq(row, top)))
            with builder.when(build.eq(end, bottom)):
                self._along(self._from_line, band, height)
            builder.add(Assign(row, end))

    def _from_line(
        self, _: Expr, x: Expr, count: int, lanes: int, inside: bool
    ) -> list[MonoidElement]:
        starts = (build.add(build.sub(x, self.left), number * lanes) for number in range(count))
        return [tuple(kernel.load(line, start, lanes) for line in self.lines) for start in starts]

    def _down(self, source: RowSource, first: Expr, stop: Expr, is_first: Expr) -> None:
        builder, monoid = self.builder, self.downwards
        lanes = self._lanes(monoid)

        def add(run: _VectorRun) -> None:
            totals = Totals(builder, monoid, run.vectors, lanes)
            with builder.when(
                build.bit_or(build.invert(is_first), build.const(bool(run.begin), BOOL))
            ):
                so_far = self._from_line(first, run.x, run.vectors, lanes, True)
                if run.begin:  # the lanes before it have had these rows already
                    is_new = build.le(run.begin, build.add(run.x, ramp(lanes, run.x.dtype)))
                    is_old = build.invert(build.bit_and(is_new, is_first))
                    so_far = [to_element(monoid, each, is_old) for each in so_far]
                builder.add(*assignments(totals.elements, so_far))
            with builder.loop("y", first, stop) as y:
                totals.add(self._fetch(source, monoid, y, run))
            builder.add(
                *(
                    Store(line, build.add(build.sub(run.x, self.left), number * lanes), value)
                    for number, element in enumerate(totals.elements)
                    for line, value in zip(self.lines, element, strict=True)
                )
            )

        rest = self._whole_steps(self.left, self.right, self.at_once * lanes)
        with builder.loop("x", self.left, rest, self.at_once * lanes) as x:
            add(_VectorRun(x, self.at_once, lanes))
        for run in self._remainder(self.left, rest, self.right, 1, lanes, self.at_once > 1):
            add(run)

    def _along(self, source: RowSource, band: Expr, height: Expr) -> None:
        reduction = self.reduction
        is_known = reduction.columns == 1 or not reduction.is_sized_at_launch
        factors = factors_to_shuffle(reduction.columns, reduction.interleave) if is_known else None
        if factors is None:
            self._in_runs(source, band, height)
        else:
            self._by_shuffles(source, band, height, factors)

    def _by_shuffles(self, source: RowSource, band: Expr, height: Expr, factors: list[int]) -> None:
        """Reduces along a row, a vector of cells at a time."""
        builder, monoid, pixels = self.builder, self.reduction.monoid, math.prod(factors)
        channels, lanes = self.channels, self._lanes(monoid)
        count = pixels * channels
        rest = self._whole_steps(self.left, self.right, count * lanes)
        for start, end in ((self.left, rest), (rest, self.right)):
            with builder.loop("x", start, end, count * lanes) as x:
                limit = self.right if start is rest else None
                vectors = self._fetch(source, monoid, band, _VectorRun(x, count, lanes, end=limit))
                for factor in factors:
                    vectors = _combine_neighbours(monoid, vectors, factor, channels)
                first = builder.let("cell", build.quot(x, pixels))
                for number, totals in enumerate(let_elements(builder, vectors)):
                    width = build.const(pixels, x.dtype)
                    if limit is not None:
                        cells = (
                            each // channels for each in range(number * lanes, (number + 1) * lanes)
                        )
                        starts = tuple(build.const(cell * pixels, x.dtype) for cell in cells)
                        remaining = build.quot(build.sub(limit, x), channels)
                        remaining = build.sub(
                            remaining, node("vector", x.dtype, starts, lanes=lanes)
                        )
                        width = build.minimum(remaining, width)
                    self._store(band, build.add(first, number * lanes), totals, width, height)

    def _store(
        self, band: Expr, element: Expr, totals: MonoidElement, width: Expr, height: Expr
    ) -> None:
        """Stores cells of `width` by `height`. A lane whose width is not positive has no cell."""
        results, lanes = self.results, totals[0].lanes
        step = results.array.pattern.step
        values = [
            build.spread(v, lanes) for v in results.finished(totals, build.mul(width, height))
        ]
        mask = build.lt(0, width) if width.lanes > 1 else None
        if lanes > 1 and step and step > 1:
            masks: Sequence[Expr | None] = interleave([mask] * step) if mask else [None] * step
            start = results.index(self.layer, band, element, 0)
            indices = [build.add(start, number * lanes) for number in range(step)]
            values = interleave(values)
        else:
            if lanes > 1 and not step:
                element = build.add(element, ramp(lanes, element.dtype))
            indices = [results.index(self.layer, band, element, c) for c in range(len(values))]
            masks = [mask] * len(values)
        parts = zip(indices, values, masks, strict=True)
        self.builder.add(*(Store(results.array.buffer, *each) for each in parts))

    def _in_runs(self, source: RowSource, band: Expr, height: Expr) -> None:
        """Reduces along a row, a cell at a time, with the cell's pixels in the lanes."""
        builder, monoid, channels = self.builder, self.reduction.monoid, self.channels
        longest = self.reduction.columns
        shortest = longest // 2 if self.reduction.is_sized_at_launch else longest
        lanes = min(self._lanes(monoid), power_below(shortest))
        together = power_below(min(2 * self.at_once // channels, shortest // (2 * lanes)))
        step, is_long = together * channels * lanes, longest > together * lanes * ITERATIONS_A_SUM
        length = builder.let("length", build.mul(self.columns, channels))
        cell = builder.mutable("cell", self.first_cell)
        start = builder.mutable("start", self.left)

        def add(totals: Totals, run: _VectorRun) -> None:
            # Narrow sums are widened afterwards.
            first = self.for_count(self.reduction.rows * together)
            vectors = self._fetch(source, first, band, run)
            if monoid.commutes:
                sums = (first.tree(vectors[each::channels]) for each in range(channels))
                totals.add([to_element(monoid, each) for each in sums])
            else:
                totals.add(_one_pixel(monoid, vectors, channels))

        with builder.forever():
            builder.add(If(build.le(self.right, start), [Break()]))
            stop = builder.let("stop", build.minimum(build.add(start, length), self.right))
            totals = Totals(builder, monoid, channels, lanes if monoid.commutes else 1)
            rest = self._whole_steps(start, stop, step)
            with totals.loop(start, rest, step, is_long) as (x, running):
                add(running, _VectorRun(x, together * channels, lanes))
            for run in self._remainder(start, rest, stop, channels, lanes, together > 1):
                add(totals, run)
            width = builder.let("width", build.quot(build.sub(stop, start), channels))
            pixel = let_elements(builder, _one_pixel(monoid, totals.elements, channels))
            for channel, element in enumerate(pixel):
                self._store(band, build.add(cell, channel), element, width, height)
            builder.add(Assign(cell, build.add(cell, channels)), Assign(start, stop))


class StepBuffer:
    """Buffers one step's rows of a stencil, in the cache, for its fused reduction to take.

    So it does not matter how blocks are shaped, or that some pixels are computed twice.
    """

    def __init__(
        self, cells: CpuCellReducer, image: Image, step: Block, top: Expr, left: Expr
    ) -> None:
        """The step's columns start at `left`. Rows above `top` are another task's."""
        self.cells, self.rows, self.left = cells, step.rows, left
        self.pitch = (ceiling(step.columns, _LINE_UNIT) | 1) * _LINE_UNIT
        length = step.rows * self.pitch + OVERRUN
        self.lines = [
            Buffer(image.name, stored_type(image.dtype), "threadgroup", length)
            for _ in image.values
        ]
        self.scratch = [*self.lines, *cells.lines]
        self.next_row = cells.builder.mutable("next_row", top)

    def stores(self, row: Expr, column: Expr, planes: Sequence[list[Expr]]) -> list[Store]:
        """The stores of each plane's vectors, end to end, into the buffer."""
        start = build.add(build.mul(row, self.pitch), column)
        return [
            Store(line, build.add(start, number * vector.lanes), vector)
            for line, vectors in zip(self.lines, planes, strict=True)
            for number, vector in enumerate(vectors)
        ]

    def take(self, first: Expr) -> None:
        """Reduces the step that starts at row `first`, once it has been computed."""

        def source(y: Expr, x: Expr, count: int, lanes: int, inside: bool) -> list[MonoidElement]:
            start = build.add(build.mul(build.sub(y, first), self.pitch), build.sub(x, self.left))
            starts = (build.add(start, number * lanes) for number in range(count))
            return [tuple(kernel.load(line, at, lanes) for line in self.lines) for at in starts]

        stop = self.cells.builder.let("step_end", build.add(first, self.rows))
        self.cells.take(source, self.next_row, stop)
        self.cells.builder.add(Assign(self.next_row, build.maximum(self.next_row, stop)))
