"""Schedules: every choice that changes a kernel's speed and none of its results."""

from dataclasses import dataclass
from typing import NamedTuple


class Block(NamedTuple):
    """The outputs computed together in registers. On the CPU a column is a whole vector."""

    rows: int
    columns: int


@dataclass(frozen=True)
class CpuSchedule:
    lanes: int
    tile_width: int
    """In elements. Line buffers are this wide, plus their margins."""
    step: int
    """The rows that each phase produces before the next takes its turn."""
    blocks: tuple[Block, ...]
    """One for each phase."""
    stride: int = 1
    """The elements between the lanes of a vector from a line buffer, as between GPU threads.

    A sideways neighbour is then another of the block's vectors, and needs no load of its own.
    """
    masked: bool = False
    """For rows shorter than a block."""


@dataclass(frozen=True)
class GpuSchedule:
    threads: int
    tile: Block
    """A threadgroup's outputs, in rows and elements."""
    blocks: tuple[Block, ...]
    """One for each of the last phases. Any before those run in the registers of the next."""
    stage_inputs: bool = False
    stage_outputs: bool = False
    folds_often: bool = False
    """For an image smaller than the halo, whose border reflects or wraps more than once."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tile", Block(*self.tile))
        object.__setattr__(self, "blocks", tuple(Block(*each) for each in self.blocks))
