"""Operations in which threads combine their values: atomics, and those of a SIMD group."""

from collections.abc import Callable

import numpy as np

from tilewise.runtime.simulator.operations import Numbers, function_of


def _combining(operation: str) -> Callable[[Numbers, Numbers], Numbers]:
    if operation == "exchange":
        return lambda old, new: new
    return function_of("add" if operation == "sum" else operation)


def _running(operation: str, values: Numbers, runs: Numbers) -> Numbers:
    """Each value combined with those before it that have the same entry in `runs`."""
    combine, totals, distance = _combining(operation), values.copy(), 1
    while (together := runs[distance:] == runs[:-distance]).any():
        combined = combine(totals[:-distance], totals[distance:])
        totals[distance:] = np.where(together, combined, totals[distance:])
        distance *= 2
    return totals


def ends_of(runs: Numbers) -> tuple[Numbers, Numbers]:
    """Whether each entry is the first of a run of equal ones, and whether it is the last."""
    changes = runs[1:] != runs[:-1]
    return np.r_[True, changes][: len(runs)], np.r_[changes, True][: len(runs)]


def atomic(operation: str, memory: Numbers, cells: Numbers, values: Numbers) -> Numbers:
    """Applies the values one after another, and gives what each found."""
    order = np.argsort(cells, kind="stable")
    cells = cells[order]
    after = _combining(operation)(memory[cells], _running(operation, values[order], cells))
    first, last = ends_of(cells)
    found = np.empty_like(after)
    found[order] = np.where(first, memory[cells], np.roll(after, 1))
    memory[cells[last]] = after[last]
    return found


def across_lanes(operation: str, values: Numbers, groups: Numbers) -> Numbers:
    """A reduction, or an exclusive prefix. `groups` numbers each thread's SIMD group."""
    totals = _running(operation.removeprefix("prefix_"), values, groups)
    first, last = ends_of(groups)
    if operation.startswith("prefix_"):
        return np.where(first, values.dtype.type(0), np.roll(totals, 1))
    return totals[last][groups]
