"""The schedule of an export's stencil kernel, which is first of all for people to read."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tilewise.schedule.cost import work_of
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.schedules import Block

_THREADS = Block(8, 32), Block(16, 16)
_NARROW = Block(16, 4)
"""Where threadgroup memory is short, runs on so few threads still beat single pixels."""
_FEWER_THREADS = Block(4, 32), Block(2, 32)
"""These serve if threadgroup memory is short."""
_SEPARABLE = Block(8, 16), Block(1, 5)
"""The threads, and their run along a row, at which most also have a column of the first pass."""
_IN_A_ROW = Block(1, 256)
_ONE = Block(1, 1)
_WIDE = 4
"""The pixels beside its own from which a window counts as wide."""
_MOST_CODE = 4000
"""The most operations in a thread's pixels, once the target's compiler has unrolled them."""


@dataclass(frozen=True)
class PlainSchedule:
    threads: Block
    pixels: tuple[Block, ...]
    """For each phase, the run of pixels that a thread takes, down a column or along a row.

    It is a loop in the source. The target's compiler unrolls that, and so shares their loads.
    """

    @property
    def tile(self) -> Block:
        (rows, columns), each = self.threads, self.pixels[-1]
        return Block(rows * each.rows, columns * each.columns)

    def __str__(self) -> str:
        return f"{self.threads} threads, runs of {' '.join(map(str, self.pixels))}"


def gains_from_staging(group: Group) -> bool:
    """Whether some loop walks a wide window of an array, and would map the border at each step."""
    return any(
        phase.array_reads and work_of(phase).has_loops and _is_wide_both_ways(phase)
        for phase in group.phases
    )


def _is_wide_both_ways(phase: Phase) -> bool:
    return min(phase.halo.rows, phase.halo.columns) >= _WIDE


def one_to_a_thread(group: Group, threads: Block) -> PlainSchedule:
    return PlainSchedule(threads, (_ONE,) * len(group.phases))


def candidates(group: Group, interleave: int) -> Iterator[PlainSchedule]:
    """The schedules to try until one fits, the quickest first."""
    shapes = (_IN_A_ROW,) if group.rank == 1 else _THREADS
    *runs, single = _runs(group.phases[-1], interleave)
    along_rows = [each for each in runs if each.columns > 1]
    forms = [_SEPARABLE] if along_rows and _is_separable(group) else []
    forms += ((threads, run) for run, threads in itertools.product(runs, shapes))
    forms += ((_NARROW, run) for run in along_rows if group.rank > 1)
    forms += ((threads, single) for threads in shapes)
    for threads, last in forms:
        tile, pixels = PlainSchedule(threads, (last,)).tile, []
        for phase in group.phases[:-1]:
            margin = group.margins[phase].in_elements(interleave)
            rows, columns = tile.rows + margin.rows, tile.columns + margin.columns
            each = _runs(phase, interleave)
            pixels.append(next(e for e in each if not (rows % e.rows or columns % e.columns)))
        yield PlainSchedule(threads, (*pixels, last))
    fewer = (Block(1, 64),) if group.rank == 1 else _FEWER_THREADS
    yield from (one_to_a_thread(group, threads) for threads in fewer)


def _is_separable(group: Group) -> bool:
    """Whether it is a pass down the columns, and then one along the rows."""
    if len(group.phases) != 2:
        return False
    first, second = (each.halo for each in group.phases)
    return first.rows >= 2 * _WIDE and not (first.columns or second.rows)


def _runs(phase: Phase, interleave: int) -> list[Block]:
    """The runs in which neighbours share enough of their windows, the longest first."""
    work, halo = work_of(phase), phase.halo
    runs: list[Block] = []
    if phase.reads_tiles and halo.columns >= _WIDE and interleave == 1:
        # With an odd length, neighbouring threads read different banks of threadgroup memory.
        runs = [Block(1, 5)] * _is_wide_both_ways(phase) + [Block(1, 3)]
    elif halo.rows and (phase.array_reads or halo.rows >= _WIDE):
        longest = 8 if halo.rows >= 2 * _WIDE and not halo.columns else 4
        runs = [Block(rows, 1) for rows in range(longest, 1, -1)]
    are_short = (each for each in runs if each.rows * each.columns * work.code <= _MOST_CODE)
    return [*(() if work.irregular else are_short), _ONE]
