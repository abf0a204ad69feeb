"""The threads of a launch: how they are numbered and named, and which of them are running."""

import functools
import math
from typing import Any

import numpy as np

from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import LaunchShape
from tilewise.runtime.simulator.findings import Thread
from tilewise.runtime.simulator.operations import Numbers


class Grid:
    """A launch's threads, which are numbered through it, a threadgroup at a time."""

    def __init__(self, groups: tuple[int, int, int], threads: tuple[int, int, int]) -> None:
        self.groups, self.threads = groups, threads
        self.group_count, self.group_size = math.prod(groups), math.prod(threads)
        self.shape = LaunchShape("", 3 if groups[2] > 1 else 2, (self.group_size,))

    def thread(self, number: int) -> Thread:
        group, thread = divmod(int(number), self.group_size)
        return Thread(
            unravel(group, self.groups[::-1])[-self.shape.group_axes :],
            unravel(thread, self.shape.threads),
        )


def unravel(number: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(number, shape)))


class Batch:
    """Some threadgroups that run in lockstep."""

    def __init__(self, grid: Grid, groups: range, simd_width: int) -> None:
        self.grid, self.groups, self.simd_width = grid, groups, simd_width
        self.size = len(groups) * grid.group_size
        self.first = groups.start * grid.group_size
        self.everyone = Running(self, np.ones(self.size, bool))
        self.group_of, self.index_of = np.divmod(np.arange(self.size), grid.group_size)
        """For each thread, its threadgroup within the batch and its index within that."""

    @functools.cached_property
    def simd_group_of(self) -> Numbers:
        """Each thread's SIMD group, numbered through the whole batch."""
        in_a_group = ceiling(self.grid.group_size, self.simd_width)
        return self.group_of * in_a_group + self.index_of // self.simd_width

    def builtin(self, name: str, axis: int) -> Numbers:
        if name.startswith("simd"):
            group, lane = np.divmod(self.index_of, self.simd_width)
            return {"simd_lane": lane, "simd_group": group}.get(name, np.int64(self.simd_width))
        number, extents = (
            (self.index_of, self.grid.threads)
            if name == "thread"
            else (self.group_of + self.groups.start, self.grid.groups)
        )
        return number // math.prod(extents[:axis]) % extents[axis]


class Running:
    """The threads of a batch that control flow has brought to a statement."""

    def __init__(self, batch: Batch, mask: Numbers) -> None:
        self.batch, self.mask = batch, mask
        self.count = int(np.count_nonzero(mask))
        self.is_everyone = self.count == len(mask)

    @functools.cached_property
    def threads(self) -> Numbers:
        """The running threads' numbers within the batch."""
        return np.flatnonzero(self.mask)

    def where(self, condition: Any) -> "Running":
        narrowed = Running(self.batch, self.mask & condition)
        return self if narrowed.count == self.count else narrowed

    def select(self, values: Numbers) -> Numbers:
        """Picks the entry of each running thread."""
        if not values.ndim:
            return np.full(self.count, values)
        return values if self.is_everyone else values[self.threads]

    def spread(self, values: Numbers) -> Numbers:
        """The reverse of `select`."""
        if self.is_everyone:
            return values
        spread = np.zeros(len(self.mask), values.dtype)
        spread[self.threads] = values
        return spread

    def divergent_pair(self, sets: Numbers) -> tuple[int, int] | None:
        """A running thread and an idle one that have the same entry in `sets`, if there are any."""
        if self.is_everyone:
            return None
        left_behind = np.isin(sets, sets[self.threads]) & ~self.mask
        if not left_behind.any():
            return None
        idle = int(left_behind.argmax())
        return int((self.mask & (sets == sets[idle])).argmax()), idle
