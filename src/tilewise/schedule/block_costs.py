"""The cost of one register block of a GPU stencil kernel: instructions, accesses, registers."""

import math
from typing import NamedTuple

from tilewise.ir.graph import Image
from tilewise.schedule.cost import covered, work_of
from tilewise.schedule.geometry import CHUNK, AccessPattern, Variant
from tilewise.schedule.groups import FusedReduction, Group, Phase
from tilewise.schedule.reductions import reduction_tree, tile_unit
from tilewise.schedule.regions import is_column_major, is_long_column
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits, WgslLimits

_BLOCK_OVERHEAD, _CELL_OVERHEAD = 30, 10
_EXTRACTING = 4
"""The instructions to take a narrow element from its word, where it cannot be loaded alone."""
_HALF_RATE = 1.6
"""Integer minima, maxima and comparisons issue at half the rate of float arithmetic."""


class BlockCost(NamedTuple):
    """The cost of a SIMD group in which each thread computes one block."""

    instructions: float
    cache_lines: float
    stored_sectors: float
    registers: float
    array_loads: float
    array_stores: float
    array_lines: float
    """The part of `cache_lines` that is loaded from arrays, less the lines just loaded."""


def block_cost(
    group: Group,
    phase: Phase,
    block: Block,
    inlined: tuple[Phase, ...],
    variant: Variant,
    limits: GpuLimits,
) -> BlockCost:
    interleave, wide = variant.interleave, block.columns % CHUNK == 0
    patterns = dict(zip((*group.inputs, *group.destinations), variant.patterns, strict=True))
    instructions, lines, registers, array_loads = float(_BLOCK_OVERHEAD), 0.0, 28.0, 0.0
    array_lines = 0.0
    for each in (*inlined, phase):
        work, shape = work_of(each), block
        if each is not phase:
            margin = group.margins[each].in_elements(interleave)
            shape = Block(block.rows + margin.rows, block.columns + margin.columns)
        together = 2 if work.pairs and limits.has_paired_extremes and shape.columns % 2 == 0 else 1
        slowness = _HALF_RATE if work.pairs else 1
        instructions += work.in_block(shape, interleave) * slowness / together
        held_rows = shape.rows if work.has_loops else min(shape.rows, each.halo.rows + 1)
        words = max(work.element_size // 4, 1)
        registers += words * work.live * held_rows * shape.columns / together
        for image, offsets, times in work.sources:
            if image.values and inlined:
                continue
            elements = covered(offsets, shape, interleave)
            chunks = covered(offsets, shape, interleave, CHUNK) + (shape != block) * shape.rows
            loads, per_load, setup = _access(image, patterns.get(image), block, elements, chunks)
            if not image.values and is_column_major(group, phase, variant):
                per_load = _lines(block.rows * image.planes * image.dtype.size) + 0.5
            unpacking = 1.7 * (image.dtype.size < 4) + 1.5 * (together > 1 and bool(image.values))
            maps_rows = not (image.values or inlined) and is_long_column(phase, block)
            setup += 3 * (
                maps_rows and not (wide and image.dtype.size < 4 and not patterns[image].aligned)
            )
            is_extracted = isinstance(limits, WgslLimits) and image.dtype.size < 4 and not wide
            setup += _EXTRACTING * is_extracted
            instructions += times * (loads * setup + elements * unpacking)
            lines += times * loads * per_load
            array_loads += times * loads * (not image.values)
            array_lines += times * (chunks if wide else loads) * per_load * (not image.values)
            in_flight = min(loads * 2, 24) * (not image.values)
            registers += min(elements / (shape.rows + each.halo.rows), 24) + in_flight
    sectors, array_stores, elements = 0.0, 0.0, block.rows * block.columns
    for image in group.stored if phase is group.phases[-1] else phase.images:
        stores, per_store, _ = _access(
            image, patterns.get(image), block, elements, elements / CHUNK
        )
        if image in patterns and wide and image.dtype.size < 4 and not patterns[image].aligned:
            stores = min(stores + 4 * block.rows, elements)
        instructions += image.planes * (stores + elements * (image.dtype.size < 4))
        array_stores += image.planes * stores * (image in patterns)
        lines += image.planes * stores * per_store
        sectors += image.planes * stores * min(per_store * 4, 32) * (image in patterns)
    if group.reduction and phase is group.phases[-1]:
        combining, exchanges = _reduction_cost(group.reduction, block)
        instructions, lines = instructions + combining, lines + exchanges
    accesses = array_loads, array_stores, array_lines
    return BlockCost(instructions, lines, sectors, registers, *accesses)


def _reduction_cost(reduction: FusedReduction, block: Block) -> tuple[float, float]:
    """The instructions for a block, and its shuffles and accesses of threadgroup memory."""
    grain, lanes, stages = reduction_tree(reduction, tile_unit(reduction, block), block)
    words = len(reduction.monoid.identity) * reduction.monoid.dtype.size / 4
    partials = math.prod(block) / math.prod(grain)
    exchanges = words * partials * (math.log2(lanes) + 1 + bool(stages) / lanes)
    finishing = _CELL_OVERHEAD * (
        math.prod(block) / (reduction.rows * reduction.columns) if stages else partials
    )
    return words * math.prod(block) + 3 * exchanges + finishing, exchanges


def _words_a_read(tile: Image, block: Block) -> int:
    chunk = min(CHUNK * tile.dtype.size, 16) if block.columns % CHUNK == 0 else tile.dtype.size
    return max(chunk // 4, 1)


def bank_conflict(tile: Image, block: Block) -> int:
    """The cycles that the 32 banks take when adjacent threads each read their block's start."""
    apart = max(block.columns * tile.dtype.size // 4, 1)
    return max(math.gcd(apart, 32) // _words_a_read(tile, block), 1)


def _lines(apart: int) -> float:
    """The cache lines in one access by threads `apart` bytes apart: 1 if fully coalesced."""
    return min(max(apart / 4, 1), 32)


def _access(
    image: Image, pattern: AccessPattern | None, block: Block, elements: float, chunks: float
) -> tuple[float, float, float]:
    """How many accesses, the cache lines or bank cycles of each, and the instructions for each."""
    size, wide = image.dtype.size, block.columns % CHUNK == 0
    if pattern is None:
        cycles = _words_a_read(image, block) * bank_conflict(image, block)
        return chunks if wide else elements, cycles, 1
    if pattern.period:
        return block.rows * pattern.period, 1, 4
    apart = pattern.step or abs(pattern.spacing)
    if not apart:
        return elements, 32 if pattern.is_transposed else 16, 3
    span = _lines(block.columns * apart * size) + 0.5 * (not pattern.aligned)
    if pattern.step is None:
        return elements, span, 2
    if wide and pattern.aligned:
        return chunks, span, 2.5
    return (chunks * 1.7, span, 2.5) if wide and size < 4 else (elements, span, 2)
