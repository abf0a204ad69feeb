"""Overlapped tiling on a GPU: the rectangle that each phase computes, and the memory it takes."""

from typing import NamedTuple

from tilewise.dtypes import BOOL, I32, DType
from tilewise.ir.int_math import round_up
from tilewise.schedule.cost import work_of
from tilewise.schedule.geometry import CHUNK, Variant
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import Halo, union
from tilewise.schedule.reductions import partial_bytes
from tilewise.schedule.schedules import Block

_LONG_BLOCK = 400


class PhaseRegion(NamedTuple):
    """A rectangle of whole blocks, from `top` rows and `left` elements before the output's tile."""

    top: int
    left: int
    height: int
    width: int
    block: Block

    @property
    def across(self) -> int:
        return self.width // self.block.columns

    @property
    def blocks(self) -> int:
        return self.across * (self.height // self.block.rows)

    @property
    def pitch(self) -> int:
        return round_up(self.width, CHUNK)


def regions_of(
    group: Group, tile: Block, blocks: tuple[Block, ...], interleave: int
) -> dict[Phase, PhaseRegion]:
    """The regions of the last phases, one for each of `blocks`."""
    regions: dict[Phase, PhaseRegion] = {}
    for phase, block in zip(reversed(group.phases), reversed(blocks), strict=False):
        needs = []
        for consumer, halo in group.consumers[phase].items():
            top, left, height, width, _ = regions[consumer]
            margin = (top, height - top - tile.rows, left, width - left - tile.columns)
            needs.append(halo.in_elements(interleave).plus(Halo(*margin)))
        need = union(needs)
        left = round_up(need.left, CHUNK)
        width = round_up(round_up(left + tile.columns + need.right, CHUNK), block.columns)
        height = round_up(tile.rows + need.rows, block.rows)
        regions[phase] = PhaseRegion(need.top, left, height, width, block)
    return regions


def is_long_column(phase: Phase, block: Block) -> bool:
    """Whether a block that reads only up and down is too long for a second version at the edges.

    The border then maps its rows as they are read, and at the image's side it runs a column at a
    time.
    """
    return not phase.halo.columns and work_of(phase).code_in_block(block) > _LONG_BLOCK


def is_column_major(group: Group, phase: Phase, variant: Variant) -> bool:
    """Whether adjacent threads go down a column, to coalesce reads of transposed arrays."""
    patterns = dict(zip(group.inputs, variant.patterns, strict=False))
    are_transposed = {patterns[read.attr.image].is_transposed for read in phase.array_reads}
    return are_transposed == {True} and phase is not group.phases[-1]


def tile_type(dtype: DType) -> DType:
    return I32 if dtype is BOOL else dtype


def threadgroup_bytes(group: Group, regions: dict[Phase, PhaseRegion]) -> int:
    last = regions[group.phases[-1]]
    tile = Block(last.height, last.width)
    staged = sum(
        regions[phase].height * regions[phase].pitch * tile_type(value.dtype).size
        for phase in group.phases[-len(regions) : -1]
        for value in phase.values
    )
    if group.reduction and not group.reduction.is_atomic:
        return staged + partial_bytes(group.reduction, tile, last.block)
    return staged
