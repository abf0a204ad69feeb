"""A stencil with state on a GPU: a thread to a pixel, so that each takes its own branches."""

import math

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import node
from tilewise.ir.operations import StateUpdate
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.signature import Signature
from tilewise.ops.state.common import pixel
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block


def lower(
    update: StateUpdate, group: Group, signature: Signature, tile: Block, is_readable: bool
) -> KernelBody:
    builder = Builder(is_readable=is_readable)
    across, down, number = group_position(signature.index)
    if is_readable:
        row, column = (node("builtin", I32, attr=("grid", axis, 1 << 30)) for axis in (1, 0))
    else:
        thread = build.cast(thread_number(builder, math.prod(tile)), signature.index)
        row, column = build.floor_divmod(thread, tile.columns)
        row = build.add(build.mul(down, tile.rows), row)
        column = build.add(build.mul(across, tile.columns), column)
    y, x = builder.let("y", row), builder.let("x", column)
    layer = enter_layer(builder, signature, number)
    with builder.when(build.bit_and(build.lt(y, signature.height), build.lt(x, signature.width))):
        builder.body += pixel(update, group, signature, layer, y, x, is_readable)
    return KernelBody(
        builder.body, threadgroup=(tile.columns, tile.rows, 1) if is_readable else None
    )
