"""Combining threads' partial results: within a SIMD group, then through threadgroup memory."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Barrier, Buffer, Store
from tilewise.ir.monoids import Element, Monoid
from tilewise.lower.builder import Builder
from tilewise.lower.reduce import named
from tilewise.lower.shared_windows import Place
from tilewise.schedule.reductions import pitch_of
from tilewise.schedule.schedules import Block

Write = Callable[[Expr, Expr, Element], None]
"""Takes the total of the cell at a row and an element, counted within the threadgroup."""


def divided(number: Expr, each: int) -> tuple[Expr, Expr]:
    """`divmod` of a thread's number, which is often known to be less than `each`."""
    if number.bounds[1] < each:
        return build.const(0, number.dtype), number
    return build.floor_divmod(number, each)


@contextlib.contextmanager
def shared_out(builder: Builder, name: str, thread: Expr, count: int) -> Iterator[Expr]:
    """Runs what it encloses `count` times, spread over the threads that `thread` ranges over."""
    threads = thread.bounds[1] + 1
    if count > threads:
        with builder.loop(name, thread, count, threads) as number:
            yield number
    else:
        with builder.when(build.lt(thread, count)):
            yield thread


class Partials:
    """Every thread of the threadgroup must reach `put` and `finish`."""

    def __init__(
        self,
        builder: Builder,
        monoid: Monoid,
        thread: Expr,
        channels: int,
        lanes: int,
        stages: Sequence[tuple[Block, Block]],
        write: Write,
    ) -> None:
        """`lanes` and `stages` are as in a `Funnel`. A pixel is `channels` elements of a row."""
        self.builder, self.monoid, self.thread, self.channels = builder, monoid, thread, channels
        self.lanes, self.stages, self.write = lanes, stages, write
        self.buffers = [
            [
                Buffer("partials", monoid.dtype, "threadgroup", held.rows * pitch_of(held))
                for _ in monoid.identity
            ]
            for held, _ in stages
        ]

    @property
    def scratch(self) -> tuple[Buffer, ...]:
        return tuple(each for planes in self.buffers for each in planes)

    def put(
        self,
        row: Expr,
        across: Expr,
        values: Mapping[Place, Element],
        takes_part: Expr = build.TRUE,
    ) -> None:
        """A thread's values, which start at `row`. It is the `across`th thread along that row."""
        builder, elements = self.builder, list(values.values())
        if self.lanes > 1:
            builder.comment(f"Combine {self.lanes} threads' values within their SIMD group.")
        for level in range(self.lanes.bit_length() - 1):
            lane = build.bit_xor(node("builtin", I32, attr=("simd_lane", 0)), 1 << level)
            theirs = [
                tuple(
                    builder.let("other", node("simd", v.dtype, (v, lane), "shuffle")) for v in own
                )
                for own in elements
            ]
            elements = named(builder, list(map(self.monoid, elements, theirs)))
        group, lane = divided(across, self.lanes)
        start = build.mul(group, 1 + max(element for _, element in values))
        with builder.when(build.bit_and(takes_part, build.eq(lane, 0))):
            for (down, along), element in zip(values, elements, strict=True):
                self._pass_on(0, build.add(row, down), build.add(start, along), element)

    def _pass_on(self, stage: int, row: Expr, element: Expr, value: Element) -> None:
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
            with shared_out(self.builder, "part", self.thread, math.prod(left)) as number:
                self._combine(stage, left, number)

    def _combine(self, stage: int, left: Block, number: Expr) -> None:
        builder, (held, taken) = self.builder, self.stages[stage]
        if taken.rows == 1 and stage + 1 < len(self.stages):  # down a column meets no bank twice
            element, row = divided(number, left.rows)
        else:
            row, element = divided(number, left.columns)
        row, element = builder.let("row", row), builder.let("column", element)
        pixel, channel = divided(element, self.channels)
        start = build.add(build.mul(pixel, taken.columns * self.channels), channel)
        start = builder.let("first", build.add(build.mul(row, taken.rows * pitch_of(held)), start))

        def at(down: int, along: int) -> Element:
            index = build.add(start, down * pitch_of(held) + along * self.channels)
            return tuple(kernel.load(each, index) for each in self.buffers[stage])

        tree = self.monoid.tree
        total = tree([tree([at(r, c) for c in range(taken.columns)]) for r in range(taken.rows)])
        self._pass_on(stage + 1, row, element, named(builder, [total])[0])
