"""Steps of `tw.iterate` as one chain of stages, which fusion then runs through line buffers.

Steps of `tw.iterate` on a GPU, with the state resident in registers between them.

A threadgroup loads a tile once, a block to a thread, and takes step after step in a loop. Only the
blocks' edges pass between threads. Each step spoils a little more of the tile's rim, so tiles
overlap by a margin, which is a run-time value like the number of steps.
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
from tilewise.ir.graph import AXES, COLUMN, ROW, Access, Border, Graph, Image
from tilewise.ir.int_math import ceiling, round_up
from tilewise.ir.traverse import renamed, rewrite, rewrite_stages, walk
from tilewise.schedule.cost import work_of
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import Halo, halo_of, leaves_plane, reads_in, stages_behind, union
from tilewise.schedule.regions import tile_type
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits

_MOST_STEPS = 8
_MOST_PHASES = 8
"""In a kernel. Compile time follows from it."""
_OPERATIONS_PER_BYTE = 8
"""In a launch, for each byte that it moves. Past this, memory is a small part of the time."""
_FEWEST_STEPS = 3
_FEWEST_PIXELS = 1 << 14
"""Below these, a chain saves too little to repay its compilation."""


def steps_on_the_cpu(step: Group, count: int, pixels: int, anyway: bool) -> int:
    """How many steps to a launch it takes for arithmetic to outweigh the memory traffic."""
    moved = sum(each.dtype.size * each.planes for each in (*step.inputs, *step.targets))
    operations = sum(work_of(phase).operations + len(phase.values) for phase in step.phases)
    if not _can_chain(step):
        return 1
    if not anyway and (count < _FEWEST_STEPS or pixels < _FEWEST_PIXELS):
        return 1
    wanted = _OPERATIONS_PER_BYTE * moved / operations
    return max(int(min(wanted, _MOST_STEPS, _MOST_PHASES / len(step.phases))), 1 + anyway)


def _can_chain(step: Group) -> bool:
    """A loop that the pixels end might never end on the states past the last step."""
    return not any(work_of(phase).irregular for phase in step.phases)


def other_steps_on_the_cpu(step: Group) -> list[int]:
    most = _MOST_PHASES // len(step.phases) if _can_chain(step) else 1
    return [each for each in (4, 8, 2, 6, 3, 1) if each <= most]


def unrolled(
    step: Graph, state: Sequence[Image], turn: Expr, turns: Sequence[Expr], end: Expr
) -> Graph:
    """`step` once for each of `turns`, which replace `turn`.

    After the first, a step whose turn is not below `end` passes the state on unchanged, so that
    one kernel serves every count.
    """
    order = [*stages_behind(step.outputs)]
    borders = {read.attr.image: read.attr.border for read in reads_in(order) if read.attr.border}
    wraps = any(border.mode == "wrap" for border in borders.values())
    usual = Border("wrap" if wraps else "nearest") if borders else None
    before: dict[Image, Image] = {}
    names: dict[Expr, str] = {}
    for now in turns:
        copies, became = dict(before), {turn: now}
        rewrite_stages(order, copies, became)
        outputs = [copies[each] for each in step.outputs]
        names |= renamed(step.names, became)
        if before:
            outputs = [
                _unless(build.lt(now, end), output, before[image], borders.get(image, usual))
                for image, output in zip(state, outputs, strict=True)
            ]
        before = {
            image: Image(image.name, output.values[0].dtype, image.channels, output.values)
            for image, output in zip(state, outputs, strict=True)
        }
    return dataclasses.replace(step, outputs=tuple(outputs), names=names)


def _unless(wanted: Expr, output: Image, old: Image, border: Border | None) -> Image:
    """The border has `old` staged: inlined, it would be computed again by every later step."""
    values = (
        build.select(wanted, value, graph.read(Access(old, channel, border), value.dtype))
        for channel, value in enumerate(output.values)
    )
    return dataclasses.replace(output, values=tuple(values))


Plane = tuple[Image, int]
"""One channel of an image."""
Place = tuple[int, int]
Run = tuple[Place, ...]
"""The places in a block whose values cross threadgroup memory in one access."""


@dataclass(frozen=True, eq=False)
class Resident:
    """A step, taken apart."""

    group: Group
    state: tuple[Image, ...]
    """The array that each of the group's outputs replaces."""
    interleave: int
    periodic: bool

    @classmethod
    def of(cls, group: Group, state: tuple[Image, ...], interleave: int) -> "Resident | None":
        """None for a step whose reads registers cannot serve."""
        reads = reads_in(group.stages)
        wraps = {read.attr.border.mode == "wrap" for read in reads if read.attr.border}
        works = map(work_of, group.phases)
        if len(wraps) > 1 or any(work.has_loops or work.irregular for work in works):
            return None
        if any(leaves_plane(read) for read in reads if read.attr.image in state):
            return None
        return cls(group, state, interleave, True in wraps)

    @functools.cached_property
    def constants(self) -> dict[Expr, Image]:
        """What differs between pixels but not between steps, and so is computed once."""
        values = [value for phase in self.group.phases for value in phase.values]
        changing: set[Expr] = set()
        axes: dict[Expr, set[int]] = {}
        nodes = walk(values)
        for expr in nodes:
            image = expr.attr.image if expr.op == "read" else None
            is_remade = image is not None and (image.values or image in self.state)
            if is_remade or expr.op == "var" or not changing.isdisjoint(expr.args):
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
        """The group's, reading `constants`. Their readers still name the group's own images."""
        became = {
            expr: graph.read(Access(image, 0, None), expr.dtype)
            for expr, image in self.constants.items()
        }

        def twin(image: Image) -> Image:
            return dataclasses.replace(image, values=rewrite(image.values, replacements=became))

        return [Phase(tuple(map(twin, each.images)), self.periodic) for each in self.group.phases]

    @functools.cached_property
    def halos(self) -> dict[Plane, Halo]:
        """In elements, of the planes that neighbours read. A border may turn a read around."""
        found: dict[Plane, Halo] = {}
        for read in (read for phase in self.phases for read in phase.reads):
            plane, halo = (read.attr.image, read.attr.channel), self._halo(read)
            if any(halo):
                found[plane] = union((halo, found.get(plane, halo)))
        return found

    def _halo(self, read: Expr) -> Halo:
        return halo_of(read).symmetric().in_elements(self.interleave)

    @functools.cached_property
    def reach(self) -> Block:
        """The rows and elements that one step spoils on each side of a tile."""
        spoiled: dict[Image, Halo] = {}
        for own, phase in zip(self.group.phases, self.phases, strict=True):
            for image, twin in zip(own.images, phase.images, strict=True):
                spoiled[image] = union(
                    spoiled.get(read.attr.image, Halo()).plus(self._halo(read))
                    for read in reads_in([twin])
                )
        most = union(spoiled[each] for each in self.group.outputs)
        return Block(most.top, most.left)


def type_of(plane: Plane) -> DType:
    image, channel = plane
    return image.values[channel].dtype if image.values else image.dtype.arithmetic


class Overlap(NamedTuple):
    """What a launch chooses at run time."""

    steps: int
    margin: Block


@dataclass(frozen=True)
class ResidentSchedule:
    threads: Block
    """Down and across."""
    block: Block
    shuffles: bool
    """Whether a row of threads shares a SIMD group, and passes values sideways within it."""
    copies: int
    """Of the edges in threadgroup memory. With two, used in turn, a step saves a barrier."""

    @property
    def size(self) -> int:
        return math.prod(self.threads)

    @property
    def tile(self) -> Block:
        return Block(*(a * b for a, b in zip(self.threads, self.block, strict=True)))

    def runs(self, halo: Halo) -> list[Run]:
        """What a thread puts in threadgroup memory, of a plane that is read this far."""
        rows, columns = self.block
        sides = [c for c in range(columns) if not halo.left <= c < columns - halo.right]
        sides = [] if self.shuffles else sides
        whole = bool(sides) and (rows % CHUNK != 0 or len(sides) == columns)
        ends = [r for r in range(rows) if whole or not halo.top <= r < rows - halo.bottom]
        places = [(r, c) for r in ends for c in range(columns)]
        places += [(r, c) for c in sides if not whole for r in range(rows)]
        return [tuple(places[at : at + CHUNK]) for at in range(0, len(places), CHUNK)]

    def lengths(self, step: Resident) -> Counter[DType]:
        """The elements of one copy of the edges, by type."""
        lengths: Counter[DType] = Counter()
        for plane, halo in step.halos.items():
            lengths[tile_type(type_of(plane))] += len(self.runs(halo)) * CHUNK * self.size
        return +lengths

    def overlap(self, step: Resident, steps: int) -> Overlap:
        margins = (round_up(steps * r, b) for r, b in zip(step.reach, self.block, strict=True))
        return Overlap(steps, Block(*margins))

    def shortened(self, step: Resident, overlap: Overlap, steps: int) -> Overlap:
        """For a last launch, which takes fewer steps."""
        return Overlap(steps, Block(*map(min, overlap.margin, self.overlap(step, steps).margin)))

    def tiles(self, margin: Block, height: int, row_length: int) -> Block:
        pitches = (size - 2 * each for size, each in zip(self.tile, margin, strict=True))
        return Block(*map(ceiling, (height, row_length), pitches))


def candidates(step: Resident, limits: GpuLimits) -> Iterator[ResidentSchedule]:
    is_line = step.group.rank == 1
    blocks = [Block(1, 8), Block(1, 4)] if is_line else [Block(r, CHUNK) for r in (8, 4, 2)]
    for size, block in itertools.product((256, 512), blocks):
        for across in (size,) if is_line else (32, 16, 64):
            threads = Block(size // across, across)
            schedule = ResidentSchedule(threads, block, limits.sure_lanes % across == 0, 1)
            room = sum(dtype.size * length for dtype, length in schedule.lengths(step).items())
            if size <= limits.threads and room <= limits.threadgroup_bytes:
                yield dataclasses.replace(
                    schedule, copies=1 + (2 * room <= limits.threadgroup_bytes)
                )
