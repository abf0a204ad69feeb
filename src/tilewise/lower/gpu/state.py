"""A stencil with state on a GPU: a thread to a pixel, so that each takes its own branches."""

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import node
from tilewise.ir.kernel import Kernel, Let
from tilewise.ir.state import StateUpdate
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.lower.signature import Signature
from tilewise.lower.state import pixel
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block


def lower(update: StateUpdate, group: Group, signature: Signature, tile: Block) -> Kernel:
    builder, threads = Builder(), tile.rows * tile.columns
    across, down, number = (
        build.cast(build.add(node("builtin", I32, attr=("group", axis)), first), signature.index)
        for axis, first in enumerate(FIRST_GROUP)
    )
    thread = build.variable("thread", I32, bounds=(0, threads - 1))
    builder.add(Let(thread, node("builtin", I32, attr=("thread", 0))))
    row, column = build.floor_divmod(build.cast(thread, signature.index), tile.columns)
    y = builder.let("y", build.add(build.mul(down, tile.rows), row))
    x = builder.let("x", build.add(build.mul(across, tile.columns), column))
    layer = enter_layer(builder, signature, number)
    with builder.when(build.bit_and(build.lt(y, signature.height), build.lt(x, signature.width))):
        builder.body += pixel(update, group, signature, layer, y, x)
    parameters = (*signature.parameters, *FIRST_GROUP)
    return Kernel(update.name, parameters, (), (threads, 1, 1), builder.body)
