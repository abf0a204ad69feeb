"""What the kernels of a product of matrices share: its operands, its ending and its pieces."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.lower.blocks import Layer, enter_layer
from tilewise.lower.builder import Builder
from tilewise.lower.direct import Given, GpuDirect
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block


class Operand(NamedTuple):
    group: Group
    signature: Signature
    inner_is_rows: bool
    """Whether the inner axis runs down the rows of its geometry, rather than along them."""
    wide: bool

    @property
    def inner(self) -> Expr:
        return self.signature.height if self.inner_is_rows else self.signature.width

    @property
    def outer(self) -> Expr:
        return self.signature.width if self.inner_is_rows else self.signature.height

    def values(self, layer: Layer, inner: Expr, outer: Expr, count: int) -> list[Expr]:
        """Neighbours in a row of its geometry, all inside it."""
        y, x = (inner, outer) if self.inner_is_rows else (outer, inner)
        block = GpuDirect(self.group, self.signature, layer, y, x, Block(1, count))
        return block.known_inside().values()[0]


class Ending(NamedTuple):
    group: Group
    signature: Signature
    variable: Expr

    def given(self, sums: Sequence[Expr]) -> Given:
        return {self.variable: [build.cast(each, self.variable.dtype) for each in sums]}

    def store_one(self, builder: Builder, layer: Expr, y: Expr, x: Expr, total: Expr) -> None:
        place = enter_layer(builder, self.signature, layer)
        block = GpuDirect(self.group, self.signature, place, y, x, Block(1, 1))
        block.known_inside().store(builder, self.given([total]))


class Cut(NamedTuple):
    """The parameters that cut the inner axis into pieces, each with a product of its own."""

    layers: Expr
    span: Expr


def piece_of(
    builder: Builder, layer: Expr, inner: Expr, cut: Cut | None
) -> tuple[Expr, Expr, Expr]:
    """For a layer of the result: that of the operands, and its part of the inner axis."""
    if cut is None:
        return layer, build.const(0, inner.dtype), inner
    piece, item = build.floor_divmod(layer, cut.layers)
    start = builder.let("start", build.mul(piece, cut.span))
    return item, start, builder.let("end", build.minimum(build.add(start, cut.span), inner))


def multiply_add(a: Expr, b: Expr, total: Expr) -> Expr:
    return (
        build.call("fma", a, b, total)
        if total.dtype.is_float
        else build.add(build.mul(a, b), total)
    )
