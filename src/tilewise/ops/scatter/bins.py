"""The kernels that visit each bin: to fill it beforehand, and to finish it afterwards."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Assign, Break, Buffer, Store
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.cpu.shuffles import ramp
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.ops.scatter import union_find
from tilewise.ops.scatter.common import Field, any_lane
from tilewise.ops.scatter.in_parts import whole_of
from tilewise.targets.limits import CpuLimits, Limits


class Walk(NamedTuple):
    """How a kernel shares out its bins."""

    bins: Expr
    share: int
    """The bins of one task or threadgroup."""
    threads: int
    """In a GPU's threadgroup; 0 on the CPU."""
    lanes: int
    is_readable: bool

    @classmethod
    def of(cls, count: Expr, limits: Limits, is_readable: bool) -> "Walk":
        if isinstance(limits, CpuLimits):
            return cls(count, 1 << 16, 0, limits.vector_bytes // 4, False)
        return cls(count, 256 if is_readable else 1024, 256, 1, is_readable)

    def groups(self, count: int) -> tuple[int, int, int]:
        return ceiling(count, self.share), 1, 1

    def numbers(self, first: Expr) -> Expr:
        """The numbers of a vector's bins."""
        first = build.cast(first, I32)
        return build.add(first, ramp(self.lanes)) if self.lanes > 1 else first

    def visits(self, builder: Builder) -> Iterator[tuple[Expr, Expr | None]]:
        """Yields the first bin of a vector, and its mask, with `builder` in the loop over them."""
        index = self.bins.dtype
        group = (group_position if self.threads else task_position)(index)[0]
        start = builder.let("start", build.mul(group, self.share))
        if self.share == self.threads:
            number = builder.let("bin", build.add(start, thread_number(builder, self.threads)))
            with builder.when(build.lt(number, self.bins)):
                yield number, None
            return
        length = build.minimum(build.sub(self.bins, start), self.share)
        stop = builder.let("stop", build.add(start, length))
        if self.threads:
            first = build.add(start, build.cast(thread_number(builder, self.threads), index))
            with builder.loop("bin", first, stop, self.threads) as number:
                yield number, None
            return
        tail = builder.let("tail", build.bit_and(stop, -self.lanes))
        with builder.loop("bin", start, tail, self.lanes) as number:
            yield number, None
        with builder.when(build.lt(tail, stop)):
            yield tail, build.lt(ramp(self.lanes, index), build.sub(stop, tail))


def fill(walk: Walk, fields: Sequence[Field]) -> KernelBody:
    builder = Builder(is_readable=walk.is_readable)
    for number, mask in walk.visits(builder):
        for accumulator, buffer in fields:
            empty = build.spread(accumulator.empty_word, walk.lanes)
            empty = walk.numbers(number) if accumulator.op == "union" else empty
            builder.add(*(Store(buffer, at, empty, mask) for at in accumulator.addresses(number)))
    return KernelBody(builder.body)


def finish(
    walk: Walk, fields: Sequence[Field], result: Buffer, copies: tuple[Expr, Expr] | None
) -> KernelBody:
    """Stores the totals of one field, or of a 64-bit total's parts, in the result's type.

    `copies` are how many the CPU keeps of the bins, and how far apart. They are combined in order.
    """
    builder = Builder(is_readable=walk.is_readable)

    def total_of(field: Field, number: Expr, mask: Expr | None) -> Expr:
        accumulator, buffer = field
        load = functools.partial(kernel.load, buffer, lanes=walk.lanes, mask=mask)
        total = accumulator.total([*map(load, accumulator.addresses(number))])
        if copies:
            total, (count, pitch) = builder.mutable("total", total), copies
            with builder.loop("copy", 1, count) as copy:
                other = load(build.add(number, build.mul(copy, pitch)))
                builder.add(Assign(total, accumulator.combine(total, other)))
        return total

    for number, mask in walk.visits(builder):
        totals = [total_of(each, number, mask) for each in fields]
        total = whole_of(totals) if totals[1:] else totals[0]
        builder.add(Store(result, number, build.cast(total, result.dtype), mask))
    return KernelBody(builder.body)


def flatten(walk: Walk, forest: Buffer) -> KernelBody:
    """Points every node of a union-find at its root."""
    builder = Builder(is_readable=walk.is_readable)

    for number, mask in walk.visits(builder):
        if walk.threads:
            union_find.flatten(builder, forest, build.cast(number, I32))
            continue
        own = builder.let("own", walk.numbers(number))
        first = kernel.load(forest, number, walk.lanes, mask=mask)
        parents = builder.mutable("parents", build.select(mask or build.TRUE, first, own))
        with builder.when(any_lane(build.ne(parents, own))), builder.forever():
            # Another task may be storing these, but whatever it leaves there is an ancestor.
            above = builder.let("above", kernel.load(forest, parents, walk.lanes, mask=mask))
            with builder.when(
                build.invert(any_lane(build.bit_and(mask or build.TRUE, build.ne(above, parents))))
            ):
                builder.add(Break())
            builder.add(Store(forest, number, above, mask))
            builder.add(Assign(parents, above))
    return KernelBody(builder.body)
