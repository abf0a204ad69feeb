"""How a CPU block loads its sources: in what order, in how many registers, and by what shuffles.

A block streams over its rows. With several sources it can take them all together, or one *strand*
of them after another, so that fewer sums are open at a time and the block can be larger.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN, DEPTH, ROW
from tilewise.ir.traverse import walk
from tilewise.schedule.cost import Offsets, covered, work_of
from tilewise.schedule.groups import Phase
from tilewise.schedule.schedules import Block

_USUAL_BLOCK = Block(4, 2)
_Time = tuple[int, int]
"""A strand, and a row (or column) of it."""


class _Strand(NamedTuple):
    """What is in registers while a strand is loaded."""

    open: int
    """The most values of a pixel that pass from one of its rows (or columns) to the next."""
    held: int = 0
    """The values of a pixel that wait for a later strand."""
    waiting: tuple[Offsets, ...] = ()
    """For each source, the reads that must be kept because several operations share them."""

    def registers(self, block: Block) -> int:
        loads = sum(covered(each, Block(block.rows, 1), 1) for each in self.waiting)
        return (max(2 * self.open + self.held, 2) * block.rows + loads) * block.columns


class LoadOrder(NamedTuple):
    strand_of: Mapping[Expr, int]
    """The number of each read's strand. Those left out are in the first."""
    strands: tuple[_Strand, ...]

    def registers(self, block: Block) -> int:
        return max(each.registers(block) for each in self.strands)


def _source(read: Expr) -> Hashable:
    return read.attr.image, read.args[DEPTH]


def _column(read: Expr) -> Hashable:
    return _source(read), read.args[COLUMN]


@functools.lru_cache(maxsize=256)
def load_order(phase: Phase) -> LoadOrder:
    work = work_of(phase)
    together = LoadOrder({}, (_Strand(work.live),))
    if work.irregular or len(set(map(_source, phase.reads))) < 2:
        return together
    nodes = walk(phase.values)
    operands = (*(arg for expr in nodes for arg in expr.args), *phase.values)
    uses = [each for each in operands if each.op == "read"]

    def numbered(key: Callable[[Expr], Hashable], by_last_use: bool = False) -> tuple[int, ...]:
        keys = [*dict.fromkeys(map(key, uses[::-1]))][::-1] if by_last_use else map(key, uses)
        numbers = {each: number for number, each in enumerate(dict.fromkeys(keys))}
        return tuple(numbers[key(read)] for read in uses)

    def order(numbers: tuple[int, ...]) -> LoadOrder:
        strand_of = dict(zip(uses, numbers, strict=True))
        return LoadOrder(strand_of, _strands(nodes, strand_of, ROW if phase.halo.rows else COLUMN))

    ways = (0,) * len(uses), numbered(_source), numbered(_source, True), numbered(_column)
    orders = [*map(order, dict.fromkeys(ways))]
    best = min(orders, key=lambda each: each.registers(_USUAL_BLOCK))
    return together if best is orders[0] else best


def _strands(nodes: list[Expr], strand_of: Mapping[Expr, int], axis: int) -> tuple[_Strand, ...]:
    ready: dict[Expr, _Time] = {}
    used: dict[Expr, list[_Time]] = defaultdict(list)
    for expr in nodes:
        if expr in strand_of:
            ready[expr] = strand_of[expr], expr.args[axis].bounds[1]
        elif operands := [arg for arg in expr.args if arg in ready]:
            ready[expr] = max(ready[arg] for arg in operands)
            for arg in operands:
                used[arg].append(ready[expr])
    count = max(strand_of.values()) + 1
    changes, held = [Counter[int]() for _ in range(count)], [0] * count
    waiting = [defaultdict[Hashable, set[tuple[int, int]]](set) for _ in range(count)]
    in_column = Counter(map(_column, strand_of))
    for expr, times in used.items():
        (first, start), (last, end) = ready[expr], max(times)
        if expr in strand_of:
            # A load is put off until it is used, unless another row of the block needs it sooner.
            if (min(times) if in_column[_column(expr)] == 1 else ready[expr]) < max(times):
                for strand in range(first, last + 1):
                    offset = expr.args[ROW].bounds[1], expr.args[COLUMN].bounds[1]
                    waiting[strand][_source(expr)].add(offset)
        elif first == last:
            changes[first][start] += 1
            changes[first][end] -= 1
        else:
            for strand in range(first + 1, last + 1):
                held[strand] += 1
    carried = max((len(expr.attr.carried) for expr in nodes if expr.op == "loop"), default=0)
    return tuple(
        _Strand(
            max(carried, 0, *itertools.accumulate(steps[time] for time in sorted(steps))),
            values,
            tuple(map(frozenset, reads.values())),
        )
        for steps, values, reads in zip(changes, held, waiting, strict=True)
    )


@functools.lru_cache(maxsize=256)
def shuffled_columns(phase: Phase, rows: int) -> frozenset[int]:
    """The sideways offsets that a block of `rows` shuffles out of its aligned vectors.

    A load that straddles two cache lines costs double, but shuffles take the multipliers' turns.
    So the two share the work, unless the arithmetic takes longer anyway.
    """
    sideways = [frozenset(at for at in each.offsets if at[1]) for each in work_of(phase).sources]
    loads = sum(covered(each, Block(rows, 1), 1) for each in sideways if each) / rows
    products = sum(each.op in ("mul", "fma") for each in walk(phase.values))
    columns = {column for each in sideways for _, column in each}
    if products >= 3 * loads or work_of(phase).code >= 6 * loads:
        return frozenset()
    if products >= 2 * loads:
        return frozenset(each for each in columns if each < 0 and each % 2)
    return frozenset(each for each in columns if each % 2)
