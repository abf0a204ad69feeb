"""Transposes an array by cache blocking, with each small square transposed in registers."""

from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image
from tilewise.ir.kernel import Store
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.cpu.shuffles import deinterleave, interleave
from tilewise.lower.signature import ArrayParameter, Signature

TILE = 128
"""The side of a task's square, which uses whole cache lines of both arrays, and few pages."""


def lower(
    signature: Signature, source: Image, destination: Image, steps: tuple[int, int], side: int
) -> KernelBody:
    """`steps` are from pixel to pixel within each array's runs. No axis is shorter than `side`."""
    builder, planes = Builder(), source.planes
    across, down, number = task_position(signature.index)
    layer = enter_layer(builder, signature, number)
    read, written = signature.arrays[source], signature.arrays[destination]

    def starts(array: ArrayParameter, first: Expr, step: int) -> list[Expr]:
        apart = array.channel if step == 1 else build.const(side, first.dtype)
        return [build.add(first, build.mul(apart, n)) for n in range(planes)]

    top, left = build.mul(down, TILE), build.mul(across, TILE)
    bottom = build.minimum(build.add(top, TILE), signature.height)
    right = build.minimum(build.add(left, TILE), signature.width)
    with builder.loop("y", top, bottom, side) as y, builder.loop("x", left, right, side) as x:
        # The last squares move back, and overlap their neighbours.
        y = builder.let("y", build.minimum(y, build.sub(signature.height, side)))
        x = builder.let("x", build.minimum(x, build.sub(signature.width, side)))
        here, there = (
            build.add(
                build.add(layer.starts[image], build.mul(layer.depth, array.depth)),
                build.add(build.mul(y, array.row), build.mul(x, array.column)),
            )
            for image, array in ((source, read), (destination, written))
        )
        columns = []
        for _ in range(side):
            here = builder.let("source", here)
            runs = [kernel.load(read.buffer, at, side) for at in starts(read, here, steps[0])]
            columns.append([run for each in deinterleave(runs, steps[0]) for run in each])
            here = build.add(here, read.column)
        stores: list[Store] = []
        for row in zip(*map(interleave, zip(*columns, strict=True)), strict=True):
            runs = interleave(row) if steps[1] > 1 else list(row)
            indices = starts(written, there, steps[1])
            stores += (Store(written.buffer, *each) for each in zip(indices, runs, strict=True))
            there = build.add(there, written.row)
        builder.add(*stores)
    return KernelBody(builder.body)
