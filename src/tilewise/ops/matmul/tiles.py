"""The tiled kernel of a matrix product: a threadgroup computes one tile, a K-slab at a time.

Slabs are double-buffered: while one pair is multiplied from threadgroup memory, the next is
prefetched into registers, and then stored in the other half. So there is one barrier a slab. Only
the first slab can be short, so the loop has no bounds checks.
"""

from collections.abc import Sequence

from tilewise.dtypes import DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Barrier, For, Statement
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody, thread_position
from tilewise.lower.gpu.registers import Registers, block_loops, over_block
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.ops.matmul.gpu import Epilogue, Prologue, SplitK, k_range, multiply_add
from tilewise.ops.matmul.schedule import MatmulTiling
from tilewise.ops.matmul.slabs import PlainSlabs, Slabs, TileAxis, WideSlabs
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.schedules import Block

_THREAD_BITS = (1, 0, 1, 1, 0)
"""The axis of the tile that each low bit of a thread's number moves along. Near threads then read
few addresses on both, which threadgroup memory serves at once."""


def lower_tiles(
    operands: Sequence[Prologue],
    epilogue: Epilogue,
    dtype: DType,
    tiles: MatmulTiling,
    split_k: SplitK | None,
    is_plain: bool,
) -> KernelBody:
    """With `is_plain`, threads move one element at a time, in loops that people can read."""
    builder, index = Builder(is_readable=is_plain), epilogue.signature.index
    runs = (tiles.block.rows, 1) if is_plain else (CHUNK, CHUNK)
    rows, columns = axes = [TileAxis(builder, tiles, *each) for each in enumerate(runs)]
    thread, corner = _in_rows(builder, rows, columns) if is_plain else _interleaved(builder, tiles)
    across, down, layer = group_position(index)
    origin = [
        builder.let(name, build.mul(number, build.cast(axis.tile, index)))
        for name, number, axis in zip(("top", "left"), (down, across), axes, strict=True)
    ]
    operand_layer, start, end = k_range(builder, layer, operands[0].inner, split_k)
    kind: type[Slabs] = PlainSlabs if is_plain else WideSlabs
    slabs = [kind(builder, o, dtype, tiles, axis) for o, axis in zip(operands, axes, strict=True)]
    builder.comment("Threads share the copying of slabs. Past a matrix's edge, the edge repeats.")
    for each, first in zip(slabs, origin, strict=True):
        each.locate(thread, operand_layer, first)
    builder.comment("Each thread adds up a block of the tile, in registers.")
    corner = [*map(builder.let, ("first_row", "first_column"), corner)]
    block = {axis.index: axis.block for axis in axes}
    sums = Registers(builder, "sum" + "s" * is_plain, block, build.const(0, dtype))

    builder.comment("Copy the first slabs. They take what whole ones leave over, and then zeros.")
    depth = builder.constant("SLAB", tiles.slab)
    last = build.sub(build.sub(end, start), 1)
    short = build.rem(last, depth) if is_plain else build.bit_and(last, tiles.slab - 1)
    first_end = builder.let("first_end", build.add(build.add(start, short), 1))
    builder.add(*(each for one in slabs for each in one.copy_first(start, first_end)))
    builder.comment("There are two of each slab, so that one is filled while the other is read.")
    side, following = builder.mutable("side", build.const(0)), build.variable("next", index)
    copies = [each.prefetch(following, build.sub(1, side)) for each in slabs]
    loop = For(following, first_end, build.add(end, 1), build.cast(depth, index))
    builder.add(loop)
    with builder.inside(loop.body):
        # Before the barrier, or a compiler would put them off to save registers.
        builder.comment("Start to fetch the next slabs, which arrive while these are multiplied.")
        with builder.when(build.lt(following, end)):
            builder.add(*(each for loads, _ in copies for each in loads))
        builder.add(Barrier())
        builder.comment("Each value that is loaded feeds a whole row or column of the block.")
        with builder.loop("k", 0, depth, unrolled=True) as k:
            a, b = (s.fragment(side, k, first) for s, first in zip(slabs, corner, strict=True))

            def accumulate(i: Expr, j: Expr) -> list[Statement]:
                return [sums.assign((i, j), multiply_add(a(i), b(j), sums[i, j]))]

            builder.add(*over_block(builder, block, accumulate))
        builder.comment("Store what was fetched in the other slabs, and change sides.")
        with builder.when(build.lt(following, end) if is_plain else build.TRUE):
            builder.add(*(each for _, stores in copies for each in stores))
        builder.add(Assign(side, build.sub(1, side)))

    builder.comment("Store the sums that lie inside the result.")
    first_output = [*map(build.add, origin, (build.cast(each, index) for each in corner))]
    _store(builder, epilogue, layer, first_output, axes, sums)
    scratch = (*(each for one in slabs for each in one.scratch), *sums.scratch)
    shape = (columns.threads.bounds[1], rows.threads.bounds[1], 1) if is_plain else None
    resident = tiles.resident(dtype.size)
    return KernelBody(builder.body, scratch, resident, loads_ahead=True, threadgroup=shape)


def _in_rows(builder: Builder, rows: TileAxis, columns: TileAxis) -> tuple[Expr, list[Expr]]:
    """A thread's number, and its first row and column in the tile."""
    y, x = thread_position(1, rows.threads.bounds[1]), thread_position(0, columns.threads.bounds[1])
    thread = builder.let("thread", build.add(build.mul(y, columns.threads), x))
    return thread, [build.mul(y, rows.block), x]


def _interleaved(builder: Builder, tiles: MatmulTiling) -> tuple[Expr, list[Expr]]:
    """Like `_in_rows`, by `_THREAD_BITS`."""
    thread = thread_number(builder, tiles.threads)
    left = [(t // b).bit_length() - 1 for t, b in zip(tiles.tile, tiles.block, strict=True)]
    corner, units, bit = [build.const(0)] * 2, [CHUNK, CHUNK], 0
    for axis in (*_THREAD_BITS, *[1] * left[1], *[0] * left[0]):
        if left[axis]:
            step = build.mul(build.bit_and(build.shr(thread, bit), 1), units[axis])
            corner[axis] = build.add(corner[axis], step)
            left[axis], units[axis], bit = left[axis] - 1, 2 * units[axis], bit + 1
    return thread, corner


def _store(
    builder: Builder,
    epilogue: Epilogue,
    layer: Expr,
    first: Sequence[Expr],
    axes: Sequence[TileAxis],
    sums: Registers,
) -> None:
    """Runs the epilogue on a thread's block, whose first output is at `first`, a part at a time."""
    signature, side = epilogue.signature, 1 if builder.is_readable else CHUNK
    entered = enter_layer(builder, signature, layer)
    first = first if builder.is_readable else [*map(builder.let, "yx", first)]
    for part in block_loops(builder, {axis.index: build.quot(axis.block, side) for axis in axes}):
        i, j = corner = [build.mul(each, side) for each in part]
        offsets = (a.offset(each) for a, each in zip(axes, corner, strict=True))
        y, x = map(build.add, first, (build.cast(each, signature.index) for each in offsets))
        if builder.is_readable:
            y, x = builder.let("y", y), builder.let("x", x)
        block = epilogue.block(entered, y, x, Block(side, side))
        values = epilogue.bindings(
            [sums[build.add(i, row), build.add(j, column)] for row, column in block.positions]
        )
        if not builder.is_readable:
            block.store(builder, values)
            continue
        with builder.when(build.all_of(map(build.lt, (y, x), signature.extents[1:]))):
            block.known_inside().store(builder, values)
