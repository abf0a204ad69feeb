"""A scatter within small tiles on a GPU. A thread has a tile's bins to itself, so needs no atomics.

Tiles are numbered in C order, as their bins are, so a threadgroup stores a stretch of each result.
"""

from collections.abc import Sequence

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Barrier, Buffer, Store
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu.tiling import distributed, group_position, thread_number
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.scatter.common import Field
from tilewise.ops.scatter.gpu import loaded
from tilewise.ops.scatter.schedule import OwnTiles


def lower(
    signature: Signature, results: Sequence[Buffer], schedule: OwnTiles, tiles: Expr
) -> KernelBody:
    builder, threads, bins = Builder(is_readable=schedule.is_readable), *schedule[:2]
    thread, pitch = thread_number(builder, threads), threads + 1  # both ways are free of conflicts
    private = [
        Field(each, Buffer("private_bins", each.dtype, "threadgroup", bins * pitch, True))
        for each in schedule.private
    ]
    first = builder.let("first_tile", build.mul(group_position(I32)[0], threads))
    tile = builder.let("tile", build.add(first, thread))
    with builder.loop("bin", 0, bins) as number:
        at = build.add(build.mul(number, pitch), thread)
        builder.add(*(Store(buffer, at, each.identity) for each, buffer in private))

    def combine(number: Expr, *values: Expr) -> None:
        with builder.when(build.le(0, number)):
            local = build.sub(number, build.mul(tile, bins))
            at = builder.let("at", build.add(build.mul(local, pitch), thread))
            for (each, buffer), value in zip(private, values, strict=True):
                total = each.combine(kernel.load(buffer, at), build.cast(value, each.dtype))
                builder.add(Store(buffer, at, total))

    (rows, columns), shape = schedule.tile, schedule.block
    with builder.when(build.lt(tile, tiles)):
        line, across = build.floor_divmod(
            build.cast(tile, signature.index), _tiles_in(signature.width, columns)
        )
        number, down = build.floor_divmod(line, _tiles_in(signature.height, rows))
        layer = enter_layer(builder, signature, number)
        top = builder.let("top", build.mul(down, rows))
        left = builder.let("left", build.mul(across, columns))
        bottom = build.minimum(build.add(top, rows), signature.height)
        right = build.minimum(build.add(left, columns), signature.width)
        with (
            builder.loop("y", top, bottom, shape.rows) as y,
            builder.loop("x", left, right, shape.columns) as x,
        ):
            block = GpuSinglePhase(signature.group, signature, layer, y, x, shape)
            for _, contribution in loaded(builder, block, len(private)):
                combine(*contribution)
    builder.add(Barrier(threadgroup_only=True))
    with distributed(builder, "item", thread, threads * bins) as item:
        owner, number = build.floor_divmod(item, bins)
        with builder.when(build.lt(build.add(first, owner), tiles)):
            at, target = build.add(build.mul(number, pitch), owner), build.mul(first, bins)
            for (_, buffer), result in zip(private, results, strict=True):
                total = build.cast(kernel.load(buffer, at), result.dtype)
                builder.add(Store(result, build.add(target, item), total))
    return KernelBody(builder.body, tuple(each.buffer for each in private))


def _tiles_in(extent: Expr, side: int) -> Expr:
    return build.add(build.floor_divmod(build.sub(extent, 1), side)[0], 1)
