"""The walk back on the CPU: one step after another."""

from collections.abc import Sequence

from tilewise.ir import build
from tilewise.ir.expr import node
from tilewise.ir.kernel import Kernel
from tilewise.ir.stages import Image
from tilewise.lower.backtrack import Walk
from tilewise.lower.builder import Builder
from tilewise.lower.signature import Signature


def lower(signature: Signature, inputs: Sequence[Image], path: Image, reverse: bool) -> Kernel:
    steps, *costs = inputs
    builder, zero = Builder(), build.const(0, signature.index)
    walk = Walk(builder, signature, node("builtin", signature.index, attr=("group", 2)), reverse)
    walk.follow(steps, walk.least(costs, zero, 1)[-1], zero, signature.height, path)
    return Kernel("backtrack", signature.parameters, (), (1, 1, 1), builder.body)
