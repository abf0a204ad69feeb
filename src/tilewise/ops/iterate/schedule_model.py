"""A small model that picks a resident kernel's shape, and the steps that each launch takes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.ir.int_math import ceiling
from tilewise.ops.iterate.schedule import Overlap, Resident, ResidentSchedule, candidates, type_of
from tilewise.schedule.cost import covered, work_of
from tilewise.schedule.gpu_model import Size
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits


class Constants(NamedTuple):
    """In cycles of one core. Those that are times or shares were fitted to an H100."""

    launch: float = 7000
    """To issue a launch, and for its first loads to arrive."""
    instruction: float = 0.261
    """To issue one for a SIMD group."""
    memory_byte: float = 0.129
    cache_byte: float = 0.0725
    run: float = 11.4
    """For a SIMD group to store 16 bytes a thread in threadgroup memory, and load them again."""
    barrier: float = 42.1
    """What a step waits at each barrier, unless another threadgroup can run."""
    crowd: float = 0.0886
    """What each 256 threads that wait for each other add to a launch, as a share."""
    overlap: float = 0.545
    """The share of the shorter of loading and stepping that hides behind the longer, given two
    threadgroups to a core."""
    core_registers: int = 65536
    most_registers: int = 128
    spare_registers: int = 40
    """For addresses, neighbours and partial results."""
    most_code: int = 1500
    """Operations in one block's step. Compile time follows from it."""
    most_steps: int = 256
    """In a launch, so that none runs long enough to meet a display's watchdog."""
    usual_steps: int = 48
    """What the kernel's shape is chosen for, so that a new count needs no new kernel."""


CONSTANTS = Constants()


def choose(step: Resident, size: Size, limits: GpuLimits, anyway: bool) -> ResidentSchedule | None:
    """None if one step to a launch would be as quick, unless it is wanted `anyway`."""
    count = CONSTANTS.usual_steps
    times = {
        schedule: min(
            (
                _cycles(step, schedule, each, count, size, limits)
                for each in _overlaps(step, schedule, count)
            ),
            default=math.inf,
        )
        for schedule in _feasible(step, limits)
    }
    to_beat = math.inf if anyway else count * _one_step(step, size, limits)
    best = min(times, key=times.__getitem__, default=None)
    return best if best and times[best] < to_beat else None


def _feasible(step: Resident, limits: GpuLimits) -> Iterator[ResidentSchedule]:
    return (
        schedule
        for schedule in candidates(step, limits)
        if _registers(step, schedule) <= CONSTANTS.most_registers
        and _instructions(step, schedule.block) <= CONSTANTS.most_code
    )


def overlaps_for(
    step: Resident,
    schedule: ResidentSchedule,
    count: int,
    size: Size,
    limits: GpuLimits,
    exact: bool,
) -> list[Overlap]:
    """The quickest first.

    With `exact`, they need suit no other size: a tile that spans an axis needs no margin on it.
    """
    spans = [
        exact and not step.periodic and a <= b for a, b in zip(size[1:], schedule.tile, strict=True)
    ]
    choices = _overlaps(step, schedule, count, *spans)
    return sorted(choices, key=lambda each: _cycles(step, schedule, each, count, size, limits))


def alternatives(
    step: Resident, count: int, size: Size, limits: GpuLimits
) -> list[tuple[ResidentSchedule, Overlap]]:
    """For tuning: the model's order, but with each shape tried before its other overlaps."""
    scores = {
        (schedule, overlap): _cycles(step, schedule, overlap, count, size, limits) * 1.2**rank
        for schedule in _feasible(step, limits)
        for rank, overlap in enumerate(overlaps_for(step, schedule, count, size, limits, True))
    }
    return sorted(scores, key=scores.__getitem__)


def _overlaps(
    step: Resident, schedule: ResidentSchedule, count: int, tall: bool = False, wide: bool = False
) -> Iterator[Overlap]:
    """For each margin that leaves something of the tile, the most steps that it allows."""
    found = {}
    for steps in range(1, min(count, CONSTANTS.most_steps) + 1):
        rows, columns = schedule.overlap(step, steps).margin
        margin = Block(0 if tall else rows, 0 if wide else columns)
        if any(2 * each >= size for each, size in zip(margin, schedule.tile, strict=True)):
            break
        found[margin] = steps
    return (Overlap(steps, margin) for margin, steps in found.items())


def _instructions(step: Resident, block: Block) -> float:
    return sum(work_of(phase).in_block(block, step.interleave) for phase in step.phases)


def _registers(step: Resident, schedule: ResidentSchedule) -> int:
    staged = (image for phase in step.group.phases[:-1] for image in phase.images)
    held = (*step.state, *step.constants.values(), *staged)
    words = sum(max(type_of((each, 0)).size // 4, 1) * each.planes for each in held)
    return words * math.prod(schedule.block) + CONSTANTS.spare_registers


def _bytes(step: Resident) -> int:
    """Of one pixel of each array."""
    return sum(each.dtype.size * each.planes for each in (*step.group.inputs, *step.group.targets))


def _one_step(step: Resident, size: Size, limits: GpuLimits) -> float:
    block = Block(4, 4)
    issue = (
        _instructions(step, block) / math.prod(block) * CONSTANTS.instruction / limits.simd_width
    )
    each = max(_bytes(step) * CONSTANTS.memory_byte, issue)
    return CONSTANTS.launch + each * math.prod(size) / limits.cores


def _cycles(
    step: Resident,
    schedule: ResidentSchedule,
    overlap: Overlap,
    count: int,
    size: Size,
    limits: GpuLimits,
) -> float:
    full, rest = divmod(count, overlap.steps)
    launches = {overlap: full, schedule.shortened(step, overlap, rest): bool(rest)}
    return sum(n * _launch(step, schedule, each, size, limits) for each, n in launches.items())


def _launch(
    step: Resident, schedule: ResidentSchedule, overlap: Overlap, size: Size, limits: GpuLimits
) -> float:
    tiles = size.layers * math.prod(schedule.tiles(overlap.margin, size.height, size.row_length))
    rounds = ceiling(tiles, limits.cores)
    at_once = CONSTANTS.core_registers // (_registers(step, schedule) * schedule.size)
    is_shared = min(rounds, at_once) > 1
    block = schedule.block
    runs = sum(len(schedule.runs(halo)) for halo in step.halos.values())
    sideways = sum(
        covered(frozenset((0, c) for _, c in source.offsets), block, step.interleave)
        - math.prod(block)
        for phase in step.phases
        for source in work_of(phase).sources
    )
    shuffles = sideways * schedule.shuffles
    issue = (_instructions(step, block) + shuffles + 2 * runs) * CONSTANTS.instruction
    stepping = max(issue, runs * CONSTANTS.run + shuffles) * schedule.size / limits.simd_width
    barriers = (len(step.phases) + 2 - schedule.copies) * bool(runs)
    stepping += barriers * CONSTANTS.barrier * (not is_shared)
    stepping *= overlap.steps * rounds
    from_memory = math.prod(size) / limits.cores * CONSTANTS.memory_byte
    from_cache = rounds * math.prod(schedule.tile) * CONSTANTS.cache_byte
    loading = _bytes(step) * max(from_memory, from_cache)
    hidden = CONSTANTS.overlap * min(loading, stepping) * is_shared
    crowding = 1 + CONSTANTS.crowd * schedule.size / 256
    return CONSTANTS.launch + (loading + stepping - hidden) * crowding
