"""Counting what a phase does, for one pixel and for a block of them."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tilewise.dtypes import I32, U16
from tilewise.ir.associative_chains import find_chains
from tilewise.ir.build import split_constant
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.graph import COLUMN, DEPTH, ROW, Image
from tilewise.ir.traverse import loop_parts, walk
from tilewise.schedule.groups import Phase
from tilewise.schedule.schedules import Block

Offsets = frozenset[tuple[int, int]]

BRANCHING = ("div", "sqrt")
"""On a GPU these test for awkward operands, and branch."""

_FREE = ("const", "var", "uniform", "extent", "result", "loop", "read", "table", "bitcast")
_DEAR = {
    "div": 9,
    "sqrt": 9,
    "quot": 12,
    "rem": 12,
    "fmod": 20,
    "read_at": 10,
    "exp": 6,
    "exp2": 4,
    "tabulated": 8,
}
_ROUNDING = ("floor", "ceil", "trunc", "rint")
_TRIPS_WHEN_UNKNOWN = 32
_FEWEST_PAIRS = 4


class Source(NamedTuple):
    """One channel of one image, as a phase reads it."""

    image: Image
    offsets: Offsets
    times: int
    """How often the loops round those reads run."""


class Work(NamedTuple):
    code: int
    """Instructions in the kernel's text, for one pixel."""
    operations: int
    """Instructions executed for one pixel."""
    live: int
    """Registers that stay in use between one row of the window and the next, at a guess."""
    irregular: bool
    """Whether pixels take their own paths, through gathers or loops that end when they please."""
    has_loops: bool
    branches: int
    """How many of its operations are `BRANCHING`."""
    pairs: bool
    """Whether it takes enough 16-bit minima and maxima to be worth doing two at a time."""
    element_size: int
    """The bytes in the values that most of its arithmetic is on."""
    patterns: tuple[tuple[Offsets, float], ...]
    """Instructions, by the offsets at which a pixel does the same one again."""
    folds: tuple[tuple[Offsets, float], ...]
    """Likewise for folds, by the offsets of their terms."""
    sources: tuple[Source, ...]

    def in_block(self, block: Block, interleave: int = 1) -> float:
        """Instructions executed for a block, whose pixels share what they have in common."""
        pixels = block.rows * block.columns
        total = sum(weight * covered(each, block, interleave) for each, weight in self.patterns)
        for offsets, weight in self.folds:
            spread = covered(offsets, block, interleave)
            shared = spread + pixels * (spread / len(offsets)) ** 0.5 + 2 * pixels
            total += weight * min(shared, pixels * (len(offsets) - 1))
        return total

    def code_in_block(self, block: Block, interleave: int = 1) -> float:
        return self.in_block(block, interleave) * self.code / max(self.operations, 1)


@functools.lru_cache(maxsize=4096)
def covered(offsets: Offsets, block: Block, interleave: int, chunk: int = 1) -> int:
    """The elements, or aligned chunks of them, that `offsets` reach from some pixel of `block`."""
    runs: dict[int, int] = defaultdict(int)
    least = min(column for _, column in offsets) * interleave // chunk
    for row, column in offsets:
        first, last = (
            column * interleave // chunk,
            (column * interleave + block.columns - 1) // chunk,
        )
        runs[row] |= (1 << last - first + 1) - 1 << first - least
    rows: dict[int, int] = defaultdict(int)
    for row, run in runs.items():
        for down in range(block.rows):
            rows[row + down] |= run
    return sum(run.bit_count() for run in rows.values())


def _can_pair(expr: Expr) -> bool:
    return expr.op in ("min", "max") and expr.dtype is I32 and U16.holds(expr.bounds)


def weight_of(expr: Expr) -> int:
    if expr.op in _FREE or (expr.op == "cast" and expr.args[0].op == "read"):
        return 0
    return _DEAR.get(expr.op, 16 if expr.op in MATHS and expr.op not in _ROUNDING else 1)


@functools.lru_cache(maxsize=256)
def work_of(phase: Phase) -> Work:
    formulas = {each.args[1] for each in walk(phase.values) if each.op == "tabulated"}
    nodes = walk(phase.values, formulas)
    loops = [expr for expr in nodes if expr.op == "loop"]
    trips = {}
    for loop in loops:
        count, condition, _, _ = loop_parts(loop)
        known = count.op == "const" and condition.op == "const"
        trips[loop.attr.scope] = count.attr if known else min(count.bounds[1], _TRIPS_WHEN_UNKNOWN)
    times = {expr: math.prod(map(trips.__getitem__, expr.scopes)) for expr in nodes if expr.scopes}
    pairs = sum(map(_can_pair, nodes)) >= _FEWEST_PAIRS
    shapes = _shapes(nodes)
    folds, partial = find_chains(nodes, phase.values)
    alike: dict[Hashable, list[Expr]] = defaultdict(list)
    sizes: Counter[int] = Counter()
    for expr, (shape, _) in shapes.items():
        sizes[max(each.dtype.size for each in (expr, *expr.args[: expr.op != "read"]))] += (
            weight_of(expr) or expr.op == "read"
        ) * times.get(expr, 1)
        if expr not in partial and expr not in folds:
            alike[shape].append(expr)

    def cost(expr: Expr) -> float:
        return weight_of(expr) * times.get(expr, 1)

    patterns: dict[Offsets, float] = defaultdict(float)
    sources = []
    for members in alike.values():
        offsets = frozenset(shapes[each][1] for each in members)
        if members[0].op == "read":
            sources.append(Source(members[0].attr.image, offsets, times.get(members[0], 1)))
        else:
            row, column = min(offsets)
            patterns[frozenset((r - row, c - column) for r, c in offsets)] += cost(members[0])
    folded = []
    for expr, terms in folds.items():
        if len({shapes[term][0] for term in terms if term in shapes}) == 1:
            folded.append((frozenset(shapes[t][1] for t in terms if t in shapes), cost(expr)))
        else:
            patterns[frozenset([(0, 0)])] += cost(expr) * (len(terms) - 1)
    return Work(
        sum(map(weight_of, nodes)),
        sum(weight_of(expr) * times.get(expr, 1) for expr in nodes),
        _live_between_rows(nodes, phase),
        any(read.op == "read_at" for read in phase.reads)
        or any(e.args[1].op != "const" for e in loops),
        bool(loops),
        sum(expr.op in BRANCHING and expr in shapes for expr in nodes),
        pairs,
        _usual_size(sizes),
        tuple(patterns.items()),
        tuple(folded),
        tuple(sources),
    )


def _usual_size(sizes: Counter[int]) -> int:
    so_far = 0
    for size in sorted(sizes):
        so_far += sizes[size]
        if 4 * so_far >= 3 * sizes.total():
            return size
    return 4


def _shapes(nodes: list[Expr]) -> dict[Expr, tuple[int, tuple[int, int]]]:
    """For what varies by pixel: a number that is equal for shifted copies, and its own shift."""
    numbers: dict[Hashable, int] = {}
    shapes: dict[Expr, tuple[int, tuple[int, int]]] = {}
    carried = {each for expr in nodes if expr.op == "loop" for each in expr.attr.carried}
    for expr in nodes:
        form: Hashable
        varying = [shapes[arg][1] for arg in expr.args if arg in shapes]
        if expr.op == "read":
            (rows, row), (columns, column) = (
                split_constant(expr.args[axis]) for axis in (ROW, COLUMN)
            )
            form = expr.attr.image, expr.attr.channel, expr.args[DEPTH], rows, columns
        elif varying:
            row, column = varying[0]
            operands = (
                (shapes[arg][0], shapes[arg][1][0] - row, shapes[arg][1][1] - column)
                if arg in shapes
                else arg
                for arg in expr.args
            )
            form = (expr.op, expr.dtype, expr.attr, *operands)
        elif expr in carried or expr.op == "position":
            form, row, column = expr, 0, 0
        else:
            continue
        shapes[expr] = numbers.setdefault(form, len(numbers)), (row, column)
    return shapes


def _live_between_rows(nodes: list[Expr], phase: Phase) -> int:
    """The most computed values that wait for a later row (or, in one row, column) of reads."""
    axis = ROW if phase.halo.rows else COLUMN
    ready: dict[Expr, int] = {}
    last_use: dict[Expr, int] = {}
    for expr in nodes:
        times = [ready[arg] for arg in expr.args if arg in ready]
        if expr.op == "read":
            times.append(expr.args[axis].bounds[1])
        if times:
            ready[expr] = max(times)
            for arg in expr.args:
                if arg in ready and arg.op != "read":
                    last_use[arg] = max(last_use.get(arg, ready[expr]), ready[expr])
    changes: Counter[int] = Counter()
    for expr, end in last_use.items():
        changes[ready[expr]] += 1
        changes[end] -= 1
    most = max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)
    carried = max((len(expr.attr.carried) for expr in nodes if expr.op == "loop"), default=0)
    return max(most, carried, 1)
