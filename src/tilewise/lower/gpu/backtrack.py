"""The walk back on a GPU, where a step at a time would wait for memory once in every row.

One kernel follows every column through each band of rows, all at once. The path then takes one
hop a band, and the bands fill in their rows side by side.
"""

from collections.abc import Sequence

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Barrier, Buffer, Kernel, Parameter, Store
from tilewise.ir.stages import Image
from tilewise.lower.backtrack import Walk
from tilewise.lower.builder import Builder
from tilewise.lower.gpu.tiling import FIRST_GROUP, group_position, thread_number
from tilewise.lower.signature import Signature
from tilewise.schedule.sweep import GPU_WALK_THREADS as THREADS

_HOP_ROWS = build.variable("hop_rows", I32, bounds=(1, I32.limits[1] // 2))


def parameters_of(signature: Signature) -> tuple[Parameter, ...]:
    return (*signature.parameters, _HOP_ROWS, *FIRST_GROUP)


def _begin(signature: Signature, reverse: bool) -> tuple[Walk, Expr, Expr]:
    """And the thread's number in its group, and among all."""
    builder = Builder()
    thread = thread_number(builder, THREADS)
    group, _, layer = group_position(signature.index)
    start = build.mul(group, THREADS)
    number = builder.let("number", build.add(start, build.cast(thread, signature.index)))
    return Walk(builder, signature, layer, reverse), thread, number


def lower_hops(signature: Signature, inputs: Sequence[Image], hops: Image, reverse: bool) -> Kernel:
    """For each band, where a path that enters it at each column leaves it."""
    (steps,) = inputs
    walk, _, x = _begin(signature, reverse)
    builder, rows = walk.builder, build.cast(_HOP_ROWS, signature.index)
    band = builder.let("band", group_position(signature.index)[1])
    with builder.when(build.lt(x, signature.width)):
        column, start = builder.mutable("column", x), builder.let("start", build.mul(band, rows))
        walk.follow(steps, column, start, build.minimum(build.add(start, rows), signature.height))
        walk.store(hops, band, x, column)
    return Kernel("backtrack_hops", parameters_of(signature), (), (THREADS, 1, 1), builder.body)


def lower_path(signature: Signature, inputs: Sequence[Image], path: Image, reverse: bool) -> Kernel:
    """A thread to a band."""
    steps, hops, *costs = inputs
    walk, thread, band = _begin(signature, reverse)
    builder, rows = walk.builder, build.cast(_HOP_ROWS, signature.index)
    builder.comment("Find where the path ends.")
    best = walk.least(costs, build.cast(thread, signature.index), THREADS)
    shared = tuple(Buffer("least", each.dtype, "threadgroup", THREADS) for each in best)
    builder.add(*(Store(b, thread, each) for b, each in zip(shared, best, strict=True)))
    builder.add(Barrier())
    with builder.loop("level", 1, THREADS.bit_length()) as level:
        half = builder.let("half", build.shr(THREADS, level))
        with builder.when(build.lt(thread, half)):
            walk.keep_least(best, [kernel.load(each, build.add(thread, half)) for each in shared])
            builder.add(*(Store(b, thread, each) for b, each in zip(shared, best, strict=True)))
        builder.add(Barrier())
    start = builder.let("start", build.mul(band, rows))
    with builder.when(build.lt(start, signature.height)):
        builder.comment("Hop to this thread's band, and then take its rows one by one.")
        column = builder.mutable("column", kernel.load(shared[-1], build.const(0)))
        with builder.loop("hop", 0, band) as hop:
            builder.add(Assign(column, build.cast(walk.load(hops, hop, column), column.dtype)))
        stop = build.minimum(build.add(start, rows), signature.height)
        walk.follow(steps, column, start, stop, path)
    return Kernel("backtrack", parameters_of(signature), shared, (THREADS, 1, 1), builder.body)
