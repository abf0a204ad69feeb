"""A stencil with state on the CPU. A task is a strip of a tile, and a pixel is a lane."""

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.operations import StateUpdate
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.cpu.shuffles import ramp
from tilewise.lower.cpu.vectorize import vectorized
from tilewise.lower.signature import Signature
from tilewise.ops.state.common import pixel
from tilewise.schedule.groups import Group

TILE_WIDTH = 1 << 11
"""Narrow enough that a row's state stays in the cache. The last tile takes the remainder too."""
_AHEAD = 256
TASK_ROWS = build.variable("task_rows", I32)


def lower(update: StateUpdate, group: Group, signature: Signature, lanes: int) -> KernelBody:
    """Lowers the update for rows that are at least `lanes` long."""
    builder, width = Builder(), signature.width
    across, down, number = task_position(signature.index)
    layer, rows = enter_layer(builder, signature, number), build.cast(TASK_ROWS, signature.index)
    left = builder.let("left", build.mul(across, TILE_WIDTH))
    is_last = build.lt(width, build.add(left, 2 * TILE_WIDTH))
    right = builder.let("right", build.select(is_last, width, build.add(left, TILE_WIDTH)))
    top = builder.let("top", build.mul(down, rows))
    # No pixel predicts another's branches better than the one above it.
    ahead = {
        each.buffer: each.row if signature.rank > 1 else build.const(_AHEAD, signature.index)
        for each in signature.arrays.values()
    }
    buffers = [each.buffer for each in signature.arrays.values()]
    with (
        builder.loop("y", top, build.minimum(build.add(top, rows), signature.height)) as y,
        builder.loop("next", left, right, lanes) as start,
    ):
        # The last vector moves back to fit, and the lanes that were done already stay idle.
        x = builder.let("x", build.minimum(start, build.sub(right, lanes)))
        body = pixel(update, group, signature, layer, y, x)
        if lanes > 1:
            done = build.cast(build.sub(start, x), I32)
            active = builder.let("active", build.le(done, ramp(lanes)))
            body = vectorized(body, x, active, buffers, ahead)
        builder.body += body
    return KernelBody(builder.body)
