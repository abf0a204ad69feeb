"""A reduction on the CPU, of arrays or of a pointwise prologue. A task takes whole cells."""

from collections.abc import Iterator

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Prefetch
from tilewise.ir.monoids import MonoidElement
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.cpu.tile_reduce import CpuCellReducer
from tilewise.lower.pointwise import CpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.schedule.cost import work_of
from tilewise.schedule.groups import Group
from tilewise.schedule.reductions import CPU_LINE
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CACHE_LINE, CpuLimits

_BYTES_AHEAD = 8192


def sizes(signature: Signature) -> list[Expr]:
    """The last parameters: a task's rows and elements, and a cell's rows and pixels."""
    return signature.counts("task_rows", "task_elements", "cell_rows", "cell_columns")


def lower(
    group: Group, signature: Signature, limits: CpuLimits, parameters: list[Expr]
) -> KernelBody:
    builder, reduction = Builder(), group.reduction
    assert reduction is not None
    across, down, number = task_position(signature.index)
    layer = enter_layer(builder, signature, number)
    rows, elements, *cell = parameters
    left = builder.let("left", build.mul(across, elements))
    right = builder.let("right", build.minimum(build.add(left, elements), signature.row_length))
    top = builder.let("top", build.mul(down, rows))
    bottom = builder.let("bottom", build.minimum(build.add(top, rows), signature.height))
    height, width = (
        size if reduction.is_sized_at_launch and bound > 1 else build.const(bound, signature.index)
        for size, bound in zip(cell, (reduction.rows, reduction.columns), strict=True)
    )
    widest = max(CPU_LINE, reduction.elements)
    cells = CpuCellReducer(
        builder,
        group,
        signature,
        limits,
        layer,
        (left, right),
        widest,
        (height, width),
        work_of(group.phases[0]),
    )

    def prologue(y: Expr, x: Expr, count: int, lanes: int, inside: bool) -> list[MonoidElement]:
        block = CpuSinglePhase(group, signature, layer, y, x, Block(1, count), lanes)
        builder.add(*_prefetches(block, cells.rows_at_once if reduction.rows > 1 else None))
        return list(zip(*(block.known_inside() if inside else block).values(), strict=True))

    cells.take_whole(prologue, top, bottom)
    return KernelBody(builder.body, tuple(cells.lines))


def _prefetches(block: CpuSinglePhase, rows: Expr | None) -> Iterator[Prefetch]:
    """Prefetches what the same loads will want later. Masked loads train no prefetcher."""
    signature = block.signature
    for image in block.group.inputs:
        array, size = signature.arrays[image], image.dtype.size
        step = array.pattern.step or 0
        for channel in range(image.planes // step if step else 0):
            start = block.start_of(image, channel, block.layer.depth, block.y)
            ahead = build.const(_BYTES_AHEAD // size, signature.index)
            if rows:
                ahead = build.maximum(build.mul(array.row, rows), ahead)
            for offset in range(0, block.shape.columns * block.lanes * step, CACHE_LINE // size):
                yield Prefetch(array.buffer, build.add(build.add(start, ahead), offset))
