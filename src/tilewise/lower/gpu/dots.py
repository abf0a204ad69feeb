"""Long sums on a GPU: products with too few outputs for tiles, and the total of some pieces."""

from collections.abc import Sequence

from tilewise.dtypes import DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Buffer, Kernel, Parameter
from tilewise.ir.monoids import Element, built_in
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder
from tilewise.lower.gpu.partials import Partials
from tilewise.lower.gpu.products import Cut, Ending, Operand, multiply_add, piece_of
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.matmul import SUMMING_THREADS, Tiles
from tilewise.schedule.schedules import Block

_SIDE = 16
"""The threads' sums are added up as columns of so many, and then as one row."""


def lower(
    name: str,
    operands: Sequence[Operand],
    ending: Ending,
    dtype: DType,
    tiles: Tiles,
    cut: Cut | None,
    parameters: tuple[Parameter, ...],
) -> Kernel:
    """A threadgroup to an output, whose threads share out the inner axis."""
    builder, index, threads = Builder(), ending.signature.index, tiles.threads
    thread, (x, y, layer) = thread_number(builder, threads), group_position(index)
    item, start, end = piece_of(builder, layer, operands[0].inner, cut)
    layers = [enter_layer(builder, each.signature, item) for each in operands]
    width = CHUNK if all(each.wide and not each.inner_is_rows for each in operands) else 1
    sums = [builder.mutable("sum", build.const(0, dtype)) for _ in range(width)]
    first = build.add(start, build.cast(build.mul(thread, width), index))
    with builder.loop("k", first, end, threads * width) as k:
        a, b = (
            [build.cast(value, dtype) for value in operand.values(place, k, outer, width)]
            for operand, place, outer in zip(operands, layers, (y, x), strict=True)
        )
        builder.add(*map(Assign, sums, map(multiply_add, a, b, sums)))

    def write(row: Expr, column: Expr, total: Element) -> None:
        ending.store_one(builder, layer, y, x, total[0])

    monoid, row = built_in("sum", dtype, 1), Block(1, threads // _SIDE)
    stages = (Block(_SIDE, row.columns), Block(_SIDE, 1)), (row, row)
    partials = Partials(builder, monoid, thread, 1, 1, stages, write)
    total = monoid.tree([(each,) for each in sums])
    partials.put(*build.floor_divmod(thread, row.columns), {(0, 0): total})
    partials.finish()
    return Kernel(name, parameters, partials.scratch, (threads, 1, 1), builder.body)


def lower_sum(
    name: str,
    partial: Buffer,
    pieces: Expr,
    layers: Expr,
    ending: Ending,
    parameters: tuple[Parameter, ...],
) -> Kernel:
    """Adds up the pieces' products, which are packed, with a thread for each output."""
    builder, signature, threads = Builder(), ending.signature, SUMMING_THREADS
    thread = build.cast(thread_number(builder, threads), signature.index)
    number = build.add(build.mul(group_position(signature.index)[0], threads), thread)
    number = builder.let("number", number)
    count = builder.let("count", build.mul(build.mul(layers, signature.height), signature.width))
    with builder.when(build.lt(number, count)):
        total = builder.mutable("sum", build.const(0, partial.dtype))
        with builder.loop("piece", 0, pieces) as piece:
            term = kernel.load(partial, build.add(build.mul(piece, count), number))
            builder.add(Assign(total, build.add(total, term)))
        row, x = build.quot(number, signature.width), build.rem(number, signature.width)
        layer, y = build.quot(row, signature.height), build.rem(row, signature.height)
        ending.store_one(builder, layer, y, x, total)
    return Kernel(name, parameters, (), (threads, 1, 1), builder.body)
