"""A stencil with state on a GPU: a thread to a pixel, so that each takes its own branches."""

from tilewise.ir import build
from tilewise.ir.operations import StateUpdate
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.signature import Signature
from tilewise.ops.state.common import pixel
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block


def lower(update: StateUpdate, group: Group, signature: Signature, tile: Block) -> KernelBody:
    builder, threads = Builder(), tile.rows * tile.columns
    across, down, number = group_position(signature.index)
    thread = thread_number(builder, threads)
    row, column = build.floor_divmod(build.cast(thread, signature.index), tile.columns)
    y = builder.let("y", build.add(build.mul(down, tile.rows), row))
    x = builder.let("x", build.add(build.mul(across, tile.columns), column))
    layer = enter_layer(builder, signature, number)
    with builder.when(build.bit_and(build.lt(y, signature.height), build.lt(x, signature.width))):
        builder.body += pixel(update, group, signature, layer, y, x)
    return KernelBody(builder.body)
