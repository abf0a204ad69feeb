"""Matrix products on a GPU: what all kernels share, dot products, and the sum after split-K."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.dtypes import DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Buffer
from tilewise.ir.monoids import MonoidElement, built_in
from tilewise.lower.blocks import Layer, enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu.threadgroup_reduce import Partials
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.pointwise import GpuSinglePhase, VariableValues
from tilewise.lower.signature import Signature
from tilewise.ops.matmul.schedule import SUMMING_THREADS, MatmulTiling
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block

_DOTS_SIDE = 16
"""The threads' sums are reduced in columns of this height, and then along one row."""


class Prologue(NamedTuple):
    """An operand, with the pointwise work that is fused into its loads."""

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
        """Returns `count` neighbours in a row of the geometry, which must all be inside it."""
        y, x = (inner, outer) if self.inner_is_rows else (outer, inner)
        block = GpuSinglePhase(self.group, self.signature, layer, y, x, Block(1, count))
        return block.known_inside().values()[0]


class Epilogue(NamedTuple):
    """The pointwise work that is fused into the stores. `variable` stands for the sum."""

    group: Group
    signature: Signature
    variable: Expr

    def bindings(self, sums: Sequence[Expr]) -> VariableValues:
        return {self.variable: [build.cast(each, self.variable.dtype) for each in sums]}

    def block(self, layer: Layer, y: Expr, x: Expr, shape: Block) -> GpuSinglePhase:
        return GpuSinglePhase(self.group, self.signature, layer, y, x, shape)

    def store_one(self, builder: Builder, layer: Expr, y: Expr, x: Expr, total: Expr) -> None:
        block = self.block(enter_layer(builder, self.signature, layer), y, x, Block(1, 1))
        block.known_inside().store(builder, self.bindings([total]))


class SplitK(NamedTuple):
    """The parameters of split-K, which cuts the inner axis into splits of `span` elements."""

    layers: Expr
    span: Expr


def k_range(
    builder: Builder, layer: Expr, inner: Expr, split_k: SplitK | None
) -> tuple[Expr, Expr, Expr]:
    """Returns the operands' layer for a layer of the result, and its range of the inner axis."""
    if split_k is None:
        return layer, build.const(0, inner.dtype), inner
    split, item = build.floor_divmod(layer, split_k.layers)
    start = builder.let("start", build.mul(split, split_k.span))
    return item, start, builder.let("end", build.minimum(build.add(start, split_k.span), inner))


def multiply_add(a: Expr, b: Expr, total: Expr) -> Expr:
    if total.dtype.is_float:
        return build.call("fma", a, b, total)
    return build.add(build.mul(a, b), total)


def lower_dots(
    operands: Sequence[Prologue],
    epilogue: Epilogue,
    dtype: DType,
    tiles: MatmulTiling,
    split_k: SplitK | None,
    is_plain: bool,
) -> KernelBody:
    """Lowers a threadgroup to each output, whose threads share the inner axis."""
    builder, index, threads = Builder(is_readable=is_plain), epilogue.signature.index, tiles.threads
    thread, (x, y, layer) = thread_number(builder, threads), group_position(index)
    operand_layer, start, end = k_range(builder, layer, operands[0].inner, split_k)
    layers = [enter_layer(builder, each.signature, operand_layer) for each in operands]
    width = CHUNK if all(each.wide and not each.inner_is_rows for each in operands) else 1
    sums = [builder.mutable("sum", build.const(0, dtype)) for _ in range(width)]
    first = build.add(start, build.cast(build.mul(thread, width), index))
    with builder.loop("k", first, end, threads * width) as k:
        a, b = (
            [build.cast(value, dtype) for value in operand.values(entered, k, outer, width)]
            for operand, entered, outer in zip(operands, layers, (y, x), strict=True)
        )
        builder.add(*map(Assign, sums, map(multiply_add, a, b, sums)))

    def write(row: Expr, column: Expr, total: MonoidElement) -> None:
        epilogue.store_one(builder, layer, y, x, total[0])

    monoid, row = built_in("sum", dtype, 1), Block(1, threads // _DOTS_SIDE)
    stages = (Block(_DOTS_SIDE, row.columns), Block(_DOTS_SIDE, 1)), (row, row)
    partials = Partials(builder, monoid, thread, 1, 1, stages, write)
    total = monoid.tree([(each,) for each in sums])
    partials.put(*build.floor_divmod(thread, row.columns), {(0, 0): total})
    partials.finish()
    return KernelBody(builder.body, partials.scratch)


def lower_sum(partial: Buffer, splits: Expr, layers: Expr, epilogue: Epilogue) -> KernelBody:
    """Lowers the sum of split-K's packed partial products, with a thread for each output."""
    builder, signature, threads = Builder(), epilogue.signature, SUMMING_THREADS
    thread = build.cast(thread_number(builder, threads), signature.index)
    number = build.add(build.mul(group_position(signature.index)[0], threads), thread)
    number = builder.let("number", number)
    count = builder.let("count", build.mul(build.mul(layers, signature.height), signature.width))
    with builder.when(build.lt(number, count)):
        total = builder.mutable("sum", build.const(0, partial.dtype))
        with builder.loop("piece", 0, splits) as split:
            term = kernel.load(partial, build.add(build.mul(split, count), number))
            builder.add(Assign(total, build.add(total, term)))
        row, x = build.quot(number, signature.width), build.rem(number, signature.width)
        layer, y = build.quot(row, signature.height), build.rem(row, signature.height)
        epilogue.store_one(builder, layer, y, x, total)
    return KernelBody(builder.body)
