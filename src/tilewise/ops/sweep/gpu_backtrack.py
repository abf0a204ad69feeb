"""Backtracking on a GPU.

Serial backtracking would wait for memory once in every row. So one kernel follows every column
through each band of rows, in parallel. The path then takes one hop a band, and the bands fill in
their rows in parallel.
"""

from collections.abc import Sequence

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image
from tilewise.ir.kernel import Assign, Barrier
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.signature import Signature
from tilewise.ops.sweep.common import Backtracker
from tilewise.ops.sweep.schedule import GPU_HOP_ROWS, GPU_WALK_THREADS

HOP_ROWS = build.variable("hop_rows", I32, bounds=(1, I32.limits[1] // 2))
"""The rows in a band. In an export they are a constant."""


class _Walk(Backtracker):
    def __init__(self, signature: Signature, reverse: bool, is_readable: bool) -> None:
        builder = Builder(is_readable=is_readable)
        self.thread = thread_number(builder, GPU_WALK_THREADS)
        self.group, self.down, layer = group_position(signature.index)
        super().__init__(builder, signature, layer, reverse)
        self.levels = builder.constant("WALK_LEVELS", GPU_WALK_THREADS.bit_length() - 1)
        self.threads = builder.constant("WALK_THREADS", build.shl(1, self.levels))
        rows = builder.constant("HOP_ROWS", GPU_HOP_ROWS) if is_readable else HOP_ROWS
        self.rows = self.as_index(rows)

    def as_index(self, number: Expr) -> Expr:
        return build.cast(number, self.signature.index)

    def in_grid(self, name: str) -> Expr:
        """The thread's number among those of all threadgroups."""
        start = build.mul(self.group, self.as_index(self.threads))
        return self.builder.let(name, build.add(start, self.as_index(self.thread)))

    def cross(self, steps: Image, column: Expr, start: Expr, path: Image | None = None) -> None:
        stop = build.minimum(build.add(start, self.rows), self.signature.height)
        self.follow(steps, column, start, stop, path)


def lower_hops(
    signature: Signature, inputs: Sequence[Image], hops: Image, reverse: bool, is_readable: bool
) -> KernelBody:
    """Lowers the search for where a path leaves each band, for each column that it may enter at."""
    (steps,) = inputs
    walk = _Walk(signature, reverse, is_readable)
    builder = walk.builder
    x, band = walk.in_grid("x"), builder.let("own_band", walk.down)
    with builder.when(build.lt(x, signature.width)):
        builder.comment("Find where a path that enters this band of rows at x would leave it.")
        column = builder.mutable("column", x)
        walk.cross(steps, column, builder.let("start", build.mul(band, walk.rows)))
        walk.store(hops, band, x, column)
    return KernelBody(builder.body)


def lower_path(
    signature: Signature, inputs: Sequence[Image], path: Image, reverse: bool, is_readable: bool
) -> KernelBody:
    """Lowers the kernel that writes the path, with a thread to a band."""
    steps, hops, *costs = inputs
    walk = _Walk(signature, reverse, is_readable)
    builder, thread = walk.builder, walk.thread
    builder.comment("The path ends at the leftmost least cost. Each thread tries some columns.")
    best = walk.least(costs, walk.as_index(thread), walk.as_index(walk.threads))
    shared = [
        builder.array(f"{e.attr.name}s", e.dtype, "threadgroup", [walk.threads]) for e in best
    ]
    share = [array.store(thread, each) for array, each in zip(shared, best, strict=True)]
    builder.comment("Halve the candidates until one is left.")
    builder.add(*share, Barrier())
    with builder.loop("level", 1, build.add(walk.levels, 1)) as level:
        remaining = builder.let("remaining", build.shr(walk.threads, level))
        with builder.when(build.lt(thread, remaining)):
            partner = builder.let("partner", build.add(thread, remaining))
            other = [each[partner] for each in shared]
            walk.keep_least(best, other, is_later=False)
            builder.add(*share)
        builder.add(Barrier())
    builder.comment("Each thread hops to its own band of rows, and takes those one by one.")
    band = walk.in_grid("own_band")
    start = builder.let("start", build.mul(band, walk.rows))
    with builder.when(build.lt(start, signature.height)):
        column = builder.mutable("column", shared[-1][0])
        with builder.loop("hop", 0, band) as hop:
            builder.add(Assign(column, build.cast(walk.load(hops, hop, column), column.dtype)))
        walk.cross(steps, column, start, path)
    return KernelBody(builder.body, tuple(each.buffer for each in shared))
