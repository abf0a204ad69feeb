"""What every reduction kernel shares: accumulators, and storing a cell's result."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Let, Store
from tilewise.ir.monoids import Monoid, MonoidElement
from tilewise.ir.traverse import rewrite
from tilewise.lower.blocks import Layer
from tilewise.lower.builder import Builder, assignments
from tilewise.lower.signature import ArrayParameter, Signature
from tilewise.schedule.groups import FusedReduction, Group
from tilewise.schedule.reductions import ITERATIONS_A_SUM


def to_element(monoid: Monoid, pixel: Sequence[Expr], is_real: Expr = build.TRUE) -> MonoidElement:
    """A pixel in the monoid's type, or the identity where `is_real` is false."""
    pairs = zip(pixel, monoid.identity, strict=True)
    return tuple(build.select(is_real, build.cast(v, monoid.dtype), other) for v, other in pairs)


class Totals:
    """Accumulator variables for `count` monoid elements, which start as the identity."""

    def __init__(self, builder: Builder, monoid: Monoid, count: int, lanes: int = 1) -> None:
        self.builder, self.monoid, self.lanes = builder, monoid, lanes
        self.elements = [
            tuple(builder.mutable("total", build.spread(each, lanes)) for each in monoid.identity)
            for _ in range(count)
        ]

    def add(self, elements: Sequence[MonoidElement]) -> None:
        combined = list(map(self.monoid, self.elements, elements))
        if len(self.monoid.identity) > 1:  # a channel's new total may need another's old one
            combined = let_elements(self.builder, combined)
        self.builder.add(*assignments(self.elements, combined))

    @contextlib.contextmanager
    def loop(
        self, start: Expr, stop: Expr, step: int, is_long: bool
    ) -> Iterator[tuple[Expr, "Totals"]]:
        """Yields a loop's index, and the totals to add to. A long float sum has two levels."""
        builder = self.builder
        if not is_long or self.monoid.is_exact:
            with builder.loop("at", start, stop, step) as at:
                yield at, self
            return
        with builder.loop("stretch", start, stop, step * ITERATIONS_A_SUM) as first:
            inner = Totals(builder, self.monoid, len(self.elements), self.lanes)
            end = build.minimum(build.add(first, step * ITERATIONS_A_SUM), stop)
            with builder.loop("at", first, end, step) as at:
                yield at, inner
            self.add(inner.elements)


def let_elements(builder: Builder, elements: Sequence[MonoidElement]) -> list[MonoidElement]:
    """Binds `elements` to variables in one step, so that they share common subexpressions."""
    parts = [tuple(build.variable("part", v.dtype, v.lanes, v.bounds) for v in e) for e in elements]
    builder.add(*map(Let, chain(*parts), chain(*elements)))
    return parts


class ReductionDestination:
    """The array that a group's fused reduction fills."""

    def __init__(self, group: Group, signature: Signature) -> None:
        assert group.reduction is not None
        self.reduction: FusedReduction = group.reduction
        self.signature, self.destination = signature, group.destinations[-1]
        self.array: ArrayParameter = signature.arrays[self.destination]

    def finished(self, totals: MonoidElement, count: Expr) -> list[Expr]:
        """The channels to store for a cell of `count` pixels."""
        reduction, numbers = self.reduction, self.signature.numbers
        replacements = dict(zip(reduction.totals, totals, strict=True))
        if reduction.count is not None:
            replacements[reduction.count] = build.cast(count, reduction.count.dtype)
        values = rewrite(
            reduction.finished, lambda e: numbers[e.attr] if e.op == "uniform" else e, replacements
        )
        return [build.cast(each, self.array.buffer.dtype) for each in values]

    def index(self, layer: Layer, row: Expr, element: Expr, channel: int) -> Expr:
        start = build.add(layer.starts[self.destination], build.mul(self.array.channel, channel))
        return self.array.index(start, layer.depth, row, element)

    def stores(self, layer: Layer, row: Expr, element: Expr, values: Sequence[Expr]) -> list[Store]:
        indices = (self.index(layer, row, element, channel) for channel in range(len(values)))
        return [Store(self.array.buffer, *each) for each in zip(indices, values, strict=True)]

    def pixel_stores(
        self, layer: Layer, row: Expr, element: Expr, totals: MonoidElement, count: Expr
    ) -> list[Store]:
        """The stores of the cells from `element` on, whose `totals` are laid end to end."""
        planes, stores = len(self.reduction.totals), []
        for at in range(len(totals) // planes):
            values = self.finished(totals[at * planes :][:planes], count)
            stores += self.stores(layer, row, build.add(element, at), values)
        return stores


def real_pixels(cell: Expr, size: Expr | int, extent: Expr) -> Expr:
    """How many of the image's pixels lie in cell number `cell`, along one axis."""
    size = build.as_expr(size, extent.dtype)
    if size.bounds == (1, 1):
        return size
    return build.minimum(build.sub(extent, build.mul(cell, size)), size)
