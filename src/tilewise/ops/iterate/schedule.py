"""Temporal blocking for `tw.iterate`: how many steps a launch takes, and on what tile.

On the CPU, steps are unrolled into a chain of stages, which fusion runs through line buffers.

On a GPU, tiles overlap and the state stays in registers. A threadgroup loads a tile once, a block
to a thread, and loops over the steps. Only the blocks' edges pass between threads. Each step leaves
more of the tile's rim stale, so tiles overlap by a margin, which is a run-time value like the
number of steps. A small cost model picks the kernel's shape and the steps to a launch.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.dtypes import DType
from tilewise.ir import build, graph
from tilewise.ir.expr import Expr
from tilewise.ir.graph import AXES, COLUMN, ROW, Access, Border, Graph, Image, Mode
from tilewise.ir.int_math import ceiling, round_up
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.ir.traverse import renamed, rewrite, rewrite_stages, walk
from tilewise.schedule.cost import covered, work_of
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.gpu_model import SizeClass
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import Halo, halo_of, leaves_plane, reads_in, stages_behind, union
from tilewise.schedule.regions import tile_type
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits

_MOST_STEPS = 8
_MOST_PHASES = 8
"""The most in one kernel, since compile time grows with them."""
_OPERATIONS_PER_BYTE = 8
"""The arithmetic intensity past which memory is a small part of a launch's time."""
_FEWEST_STEPS = 3
_FEWEST_PIXELS = 1 << 14
"""With fewer steps or pixels, a chain saves too little to repay its compilation."""
ImageChannel = tuple[Image, int]
EdgeRun = tuple[BlockPosition, ...]
"""The offsets in a block whose values cross threadgroup memory in one access."""


def steps_on_the_cpu(step: Group, count: int, pixels: int, forced: bool) -> int:
    """How many steps to a launch it takes for arithmetic to outweigh the memory traffic."""
    operations = sum(work_of(phase).operations + len(phase.values) for phase in step.phases)
    if not _can_chain(step):
        return 1
    if not forced and (count < _FEWEST_STEPS or pixels < _FEWEST_PIXELS):
        return 1
    wanted = _OPERATIONS_PER_BYTE * _bytes(step) / operations
    return max(int(min(wanted, _MOST_STEPS, _MOST_PHASES / len(step.phases))), 1 + forced)


def _can_chain(step: Group) -> bool:
    """Whether extra steps are safe. A data-dependent loop might never end past the last step."""
    return not any(work_of(phase).irregular for phase in step.phases)


def other_steps_on_the_cpu(step: Group) -> list[int]:
    most = _MOST_PHASES // len(step.phases) if _can_chain(step) else 1
    return [each for each in (4, 8, 2, 6, 3, 1) if each <= most]


def unrolled(
    step: Graph, state: Sequence[Image], counter: Expr, iterations: Sequence[Expr], end: Expr
) -> Graph:
    """Chains a copy of `step` for each of `iterations`, which replace `counter`.

    After the first, a step whose iteration is not below `end` passes the state on unchanged, so
    that one kernel serves every count.
    """
    order = [*stages_behind(step.outputs)]
    borders = {read.attr.image: read.attr.border for read in reads_in(order) if read.attr.border}
    periodic = {axis for border in borders.values() for axis in border.periodic}
    modes: list[Mode] = ["wrap" if axis in periodic else "nearest" for axis in (ROW, COLUMN)]
    usual = Border(tuple(modes)).for_rank(2) if borders else None
    before: dict[Image, Image] = {}
    names: dict[Expr, str] = {}
    for iteration in iterations:
        copies, became = dict(before), {counter: iteration}
        rewrite_stages(order, copies, became)
        outputs = [copies[each] for each in step.outputs]
        names |= renamed(step.names, became)
        if before:
            outputs = [
                _step_if(build.lt(iteration, end), output, before[image], borders.get(image, usual))
                for image, output in zip(state, outputs, strict=True)
            ]
        before = {
            image: Image(image.name, output.values[0].dtype, image.channels, output.values)
            for image, output in zip(state, outputs, strict=True)
        }
    return dataclasses.replace(step, outputs=tuple(outputs), names=names)


def _step_if(wanted: Expr, output: Image, old: Image, border: Border | None) -> Image:
    """Selects `output` or `old`. The border has `old` staged, or later steps would recompute it."""
    values = (
        build.select(wanted, value, graph.read(Access(old, channel, border), value.dtype))
        for channel, value in enumerate(output.values)
    )
    return dataclasses.replace(output, values=tuple(values))


@dataclass(frozen=True, eq=False)
class ResidentStep:
    """A step, analysed for a kernel that keeps the state in registers."""

    group: Group
    state: tuple[Image, ...]
    """The array that each of the group's outputs replaces."""
    interleave: int

    @classmethod
    def of(cls, group: Group, state: tuple[Image, ...], interleave: int) -> "ResidentStep | None":
        """Returns None for a step whose reads registers cannot serve."""
        reads = reads_in(group.stages)
        wraps = {read.attr.border.periodic for read in reads if read.attr.border}
        works = map(work_of, group.phases)
        if len(wraps) > 1 or any(work.has_loops or work.irregular for work in works):
            return None
        if any(leaves_plane(read) for read in reads if read.attr.image in state):
            return None
        return cls(group, state, interleave)

    @functools.cached_property
    def periodic(self) -> frozenset[int]:
        borders = (read.attr.border for read in reads_in(self.group.stages))
        return frozenset(axis for border in borders if border for axis in border.periodic)

    @functools.cached_property
    def invariants(self) -> dict[Expr, Image]:
        """The loop invariants: values that differ between pixels but not between steps."""
        values = [value for phase in self.group.phases for value in phase.values]
        changing: set[Expr] = set()
        axes: dict[Expr, set[int]] = {}
        nodes = walk(values)
        for expr in nodes:
            image = expr.attr.image if expr.op == "read" else None
            is_recomputed = image is not None and (image.values or image in self.state)
            if is_recomputed or expr.op == "var" or not changing.isdisjoint(expr.args):
                changing.add(expr)
            elif expr.op == "position":
                axes[expr] = {expr.attr.number}
            else:
                axes[expr] = set(AXES if image else ()).union(*(axes[arg] for arg in expr.args))
        used = (*values, *(arg for expr in nodes if expr in changing for arg in expr.args))
        # What a whole row or column shares takes fewer registers if it is left where it is.
        kept = (expr for expr in used if axes.get(expr, set()) >= {ROW, COLUMN})
        return {expr: Image(self._name(expr), expr.dtype, None) for expr in kept}

    def _name(self, expr: Expr) -> str:
        return expr.attr.image.name if expr.op == "read" else self.group.names.get(expr, "fixed")

    @functools.cached_property
    def phases(self) -> list[Phase]:
        """The group's phases, reading `invariants`. Reads still name the group's own images."""
        became = {
            expr: graph.read(Access(image, 0, None), expr.dtype)
            for expr, image in self.invariants.items()
        }

        def hoisted(image: Image) -> Image:
            return dataclasses.replace(image, values=rewrite(image.values, replacements=became))

        return [
            Phase(tuple(map(hoisted, each.images)), self.periodic) for each in self.group.phases
        ]

    @functools.cached_property
    def halos(self) -> dict[ImageChannel, Halo]:
        """The halo, in elements, of each plane that neighbours read. Borders may mirror a read."""
        found: dict[ImageChannel, Halo] = {}
        for read in (read for phase in self.phases for read in phase.reads):
            plane, halo = (read.attr.image, read.attr.channel), self._halo(read)
            if any(halo):
                found[plane] = union((halo, found.get(plane, halo)))
        return found

    def _halo(self, read: Expr) -> Halo:
        return halo_of(read).symmetric().in_elements(self.interleave)

    @functools.cached_property
    def reach(self) -> Block:
        """The rows and elements that one step leaves stale on each side of a tile."""
        stale: dict[Image, Halo] = {}
        for original, phase in zip(self.group.phases, self.phases, strict=True):
            for image, copy in zip(original.images, phase.images, strict=True):
                stale[image] = union(
                    stale.get(read.attr.image, Halo()).plus(self._halo(read))
                    for read in reads_in([copy])
                )
        most = union(stale[each] for each in self.group.outputs)
        return Block(most.top, most.left)


def type_of(plane: ImageChannel) -> DType:
    image, channel = plane
    return image.values[channel].dtype if image.values else image.dtype.arithmetic


class Overlap(NamedTuple):
    """The part of the schedule that is a launch argument."""

    steps: int
    margin: Block


@dataclass(frozen=True)
class ResidentSchedule:
    threads: Block
    """The threads down and across a tile."""
    block: Block
    shuffles: bool
    """Whether a row of threads shares a SIMD group, and passes values sideways within it."""
    copies: int
    """How many copies of the edges threadgroup memory holds. Double buffering saves a barrier."""

    @property
    def size(self) -> int:
        return math.prod(self.threads)

    @property
    def tile(self) -> Block:
        return Block(*(a * b for a, b in zip(self.threads, self.block, strict=True)))

    def runs(self, halo: Halo) -> list[EdgeRun]:
        """Returns what a thread puts in threadgroup memory, of a plane that has this halo."""
        rows, columns = self.block
        sides = [c for c in range(columns) if not halo.left <= c < columns - halo.right]
        sides = [] if self.shuffles else sides
        whole = bool(sides) and (rows % CHUNK != 0 or len(sides) == columns)
        ends = [r for r in range(rows) if whole or not halo.top <= r < rows - halo.bottom]
        offsets = [(r, c) for r in ends for c in range(columns)]
        offsets += [(r, c) for c in sides if not whole for r in range(rows)]
        return [tuple(offsets[at : at + CHUNK]) for at in range(0, len(offsets), CHUNK)]

    def lengths(self, step: ResidentStep) -> Counter[DType]:
        """The elements of one copy of the edges, by type."""
        lengths: Counter[DType] = Counter()
        for plane, halo in step.halos.items():
            lengths[tile_type(type_of(plane))] += len(self.runs(halo)) * CHUNK * self.size
        return +lengths

    def overlap(self, step: ResidentStep, steps: int) -> Overlap:
        margins = (round_up(steps * r, b) for r, b in zip(step.reach, self.block, strict=True))
        return Overlap(steps, Block(*margins))

    def shortened(self, step: ResidentStep, overlap: Overlap, steps: int) -> Overlap:
        """Returns the overlap for a last launch, which takes fewer steps."""
        return Overlap(steps, Block(*map(min, overlap.margin, self.overlap(step, steps).margin)))

    def tiles(self, margin: Block, height: int, row_length: int) -> Block:
        pitches = (size - 2 * each for size, each in zip(self.tile, margin, strict=True))
        return Block(*map(ceiling, (height, row_length), pitches))


def _candidates(step: ResidentStep, limits: GpuLimits) -> Iterator[ResidentSchedule]:
    is_line = step.group.rank == 1
    blocks = [Block(1, 8), Block(1, 4)] if is_line else [Block(r, CHUNK) for r in (8, 4, 2)]
    for size, block in itertools.product((256, 512), blocks):
        for across in (size,) if is_line else (32, 16, 64):
            threads = Block(size // across, across)
            schedule = ResidentSchedule(threads, block, limits.sure_lanes % across == 0, 1)
            needed = sum(dtype.size * length for dtype, length in schedule.lengths(step).items())
            fits = size <= limits.threads and needed <= limits.threadgroup_bytes
            fits = fits and _registers(step, schedule) <= COSTS.most_registers
            if fits and _instructions(step, block) <= COSTS.most_code:
                copies = 1 + (2 * needed <= limits.threadgroup_bytes)
                yield dataclasses.replace(schedule, copies=copies)


class ResidentCosts(NamedTuple):
    """The cost model, in cycles of one core. Times and shares were fitted to an H100."""

    launch: float = 7000
    """The time to issue a launch, and for its first loads to arrive."""
    instruction: float = 0.261
    """The time to issue an instruction for a SIMD group."""
    memory_byte: float = 0.129
    cache_byte: float = 0.0725
    run: float = 11.4
    """The time for a SIMD group to store 16 bytes a thread in threadgroup memory, and load them."""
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
    """Registers for addresses, neighbours and partial results."""
    most_code: int = 1500
    """The most operations in one block's step, since compile time grows with them."""
    most_steps: int = 256
    """The most in a launch, so that none runs long enough to meet a display's watchdog."""
    usual_steps: int = 48
    """The count that the kernel's shape is chosen for, so that a new count needs no new kernel."""


COSTS = ResidentCosts()


def choose(
    step: ResidentStep, size: SizeClass, limits: GpuLimits, forced: bool
) -> ResidentSchedule | None:
    """Returns the quickest shape. Unless `forced`, None if one step to a launch is as quick."""
    count = COSTS.usual_steps
    times = {
        schedule: min(_cycles(step, schedule, each, count, size, limits) for each in overlaps)
        for schedule in _candidates(step, limits)
        if (overlaps := [*_overlaps(step, schedule, count)])
    }
    to_beat = math.inf if forced else count * _single_step_cycles(step, size, limits)
    best = min(times, key=times.__getitem__, default=None)
    return best if best and times[best] < to_beat else None


def overlaps_for(
    step: ResidentStep,
    schedule: ResidentSchedule,
    count: int,
    size: SizeClass,
    limits: GpuLimits,
    exact: bool,
) -> list[Overlap]:
    """Returns the possible overlaps, the quickest first.

    With `exact`, they need suit no other size: a tile that spans an axis needs no margin on it.
    """
    spans = [
        exact and axis not in step.periodic and size[axis] <= length
        for axis, length in zip((ROW, COLUMN), schedule.tile, strict=True)
    ]
    choices = _overlaps(step, schedule, count, *spans)
    return sorted(choices, key=lambda each: _cycles(step, schedule, each, count, size, limits))


def alternatives(
    step: ResidentStep, count: int, size: SizeClass, limits: GpuLimits
) -> list[tuple[ResidentSchedule, Overlap]]:
    """Returns schedules to tune, in the model's order, but each shape before further overlaps."""
    scores = {
        (schedule, overlap): _cycles(step, schedule, overlap, count, size, limits) * 1.2**rank
        for schedule in _candidates(step, limits)
        for rank, overlap in enumerate(overlaps_for(step, schedule, count, size, limits, True))
    }
    return sorted(scores, key=scores.__getitem__)


def _overlaps(
    step: ResidentStep,
    schedule: ResidentSchedule,
    count: int,
    tall: bool = False,
    wide: bool = False,
) -> Iterator[Overlap]:
    """For each margin that leaves something of the tile, the most steps that it allows."""
    found = {}
    for steps in range(1, min(count, COSTS.most_steps) + 1):
        rows, columns = schedule.overlap(step, steps).margin
        margin = Block(0 if tall else rows, 0 if wide else columns)
        if any(2 * each >= size for each, size in zip(margin, schedule.tile, strict=True)):
            break
        found[margin] = steps
    return (Overlap(steps, margin) for margin, steps in found.items())


def _instructions(step: ResidentStep, block: Block) -> float:
    return sum(work_of(phase).in_block(block, step.interleave) for phase in step.phases)


def _registers(step: ResidentStep, schedule: ResidentSchedule) -> int:
    staged = (image for phase in step.group.phases[:-1] for image in phase.images)
    held = (*step.state, *step.invariants.values(), *staged)
    words = sum(max(type_of((each, 0)).size // 4, 1) * each.planes for each in held)
    return words * math.prod(schedule.block) + COSTS.spare_registers


def _bytes(step: Group) -> int:
    """The bytes that a step reads and writes for each pixel."""
    return sum(each.dtype.size * each.planes for each in (*step.inputs, *step.destinations))


def _single_step_cycles(step: ResidentStep, size: SizeClass, limits: GpuLimits) -> float:
    block = Block(4, 4)
    issue = _instructions(step, block) / math.prod(block) * COSTS.instruction / limits.simd_width
    each = max(_bytes(step.group) * COSTS.memory_byte, issue)
    return COSTS.launch + each * math.prod(size) / limits.cores


def _cycles(
    step: ResidentStep,
    schedule: ResidentSchedule,
    overlap: Overlap,
    count: int,
    size: SizeClass,
    limits: GpuLimits,
) -> float:
    full, rest = divmod(count, overlap.steps)
    launches = {overlap: full, schedule.shortened(step, overlap, rest): bool(rest)}
    return sum(
        n * _launch_cycles(step, schedule, each, size, limits) for each, n in launches.items()
    )


def _launch_cycles(
    step: ResidentStep,
    schedule: ResidentSchedule,
    overlap: Overlap,
    size: SizeClass,
    limits: GpuLimits,
) -> float:
    tiles = size.layers * math.prod(schedule.tiles(overlap.margin, size.height, size.row_length))
    waves = ceiling(tiles, limits.cores)
    at_once = COSTS.core_registers // (_registers(step, schedule) * schedule.size)
    is_shared = min(waves, at_once) > 1
    block = schedule.block
    runs = sum(len(schedule.runs(halo)) for halo in step.halos.values())
    sideways = sum(
        covered(frozenset((0, c) for _, c in source.offsets), block, step.interleave)
        - math.prod(block)
        for phase in step.phases
        for source in work_of(phase).sources
    )
    shuffles = sideways * schedule.shuffles
    issue = (_instructions(step, block) + shuffles + 2 * runs) * COSTS.instruction
    stepping = max(issue, runs * COSTS.run + shuffles) * schedule.size / limits.simd_width
    barriers = (len(step.phases) + 2 - schedule.copies) * bool(runs)
    stepping += barriers * COSTS.barrier * (not is_shared)
    stepping *= overlap.steps * waves
    from_memory = math.prod(size) / limits.cores * COSTS.memory_byte
    from_cache = waves * math.prod(schedule.tile) * COSTS.cache_byte
    loading = _bytes(step.group) * max(from_memory, from_cache)
    hidden = COSTS.overlap * min(loading, stepping) * is_shared
    crowding = 1 + COSTS.crowd * schedule.size / 256
    return COSTS.launch + (loading + stepping - hidden) * crowding
