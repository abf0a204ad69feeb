"""Lowers a resampling kernel as a person would write it, for an export."""

from collections.abc import Sequence

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN
from tilewise.ir.kernel import Barrier
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.blocks import loaded_as
from tilewise.lower.builder import KernelBody, task_position
from tilewise.lower.gpu import plain
from tilewise.lower.gpu.plain import Place, PlainPixel, PlainTiling
from tilewise.lower.resampling import Tile
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group
from tilewise.schedule.plain import PlainSchedule
from tilewise.schedule.resampling import ResamplingSchedule
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits


def lower(
    group: Group,
    schedule: ResamplingSchedule,
    width: int,
    signature: Signature,
    limits: GpuLimits,
    is_drawn: bool,
) -> KernelBody:
    """A threadgroup computes `width` elements of each of the schedule's rows."""
    rows, pitch = schedule.tile
    if len(group.phases) == 1:
        one_each = PlainSchedule(schedule.tile, (Block(1, 1),))
        return plain.lower(group, one_each, signature, limits, is_drawn)
    threads = Block(rows, schedule.threads // rows)
    tiling = PlainTiling(group, signature, limits, threads, Block(rows, width))
    builder, (staged, last), (row, thread) = tiling.builder, group.phases, tiling.local
    span = builder.constant("SPAN_W", pitch)
    tile = Tile(
        builder, signature, tiling.layer, task_position(I32)[0], rows, pitch, tiling.size[1]
    )
    row = builder.let("row", row)
    y = Place(builder.let("y", build.add(tiling.top, row)), row, True)
    is_inside = builder.let("is_inside", build.lt(y.position, signature.height))

    builder.comment("Compute the columns that this tile reads into threadgroup memory.")
    tile.find_footprint(1)
    arrays = tiling.declare(staged.images, (tiling.size[0], span))
    first = build.add(tile.origin, thread)
    with builder.when(is_inside), builder.loop("x", first, tile.end, threads.columns) as x:
        column = build.sub(x, tile.origin)
        values = iter(PlainPixel(tiling, staged, y, Place(x, column, True)).values())
        for array in arrays:
            lanes = (next(values)[0] for _ in range(array.buffer.lanes))
            held = kernel.vector(*(build.cast(each, array.buffer.dtype) for each in lanes))
            builder.add(array.store((row, column), held))
    builder.add(Barrier())

    builder.comment("Compute the tile's pixels from those columns.")
    first = build.add(tile.left, thread)
    with builder.when(is_inside), builder.loop("x", first, tile.right, threads.columns) as x:
        pixel = _FromTile(tiling, last, y, Place(x, build.sub(x, tile.left), True))
        pixel.origin = tile.origin
        pixel.store(group.destinations, pixel.values())
    return tiling.body()


class _FromTile(PlainPixel):
    origin: Expr
    """The element that the tile's first column holds."""

    def _gather(self, read: Expr, coordinates: Sequence[Expr], position: BlockPosition) -> Expr:
        image = read.attr.image
        if not image.values:
            return super()._gather(read, coordinates, position)
        element = build.mul(build.cast(coordinates[COLUMN], I32), self.interleave)
        column = build.sub(build.add(element, self._pixel(position)[1]), self.origin)
        array, lane = self.tiling.arrays[image]
        value = kernel.lane(array[self.places[0].cell, column], lane)
        return loaded_as(value, image.dtype, read.dtype)
