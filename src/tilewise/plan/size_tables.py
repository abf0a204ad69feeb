"""Partial evaluation of a stage for one call's sizes.

A resampling filter's weights and first taps depend only on sizes and on the position along one
axis. They are computed once on the host, as tables, and the loops over its taps are unrolled.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.dtypes import BOOL, I32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import AXES, Axis, Shape, Table, Uniform
from tilewise.ir.index_maps import SIZE, Dependencies, index_map
from tilewise.ir.int_math import round_up
from tilewise.ir.traverse import loop_parts, rewrite, walk
from tilewise.lower.borders import map_border
from tilewise.plan.buffers import Buffers
from tilewise.runtime.simulator.operations import ThreadValues, apply
from tilewise.schedule.cost import weight_of
from tilewise.schedule.geometry import CHUNK

_MOST_UNROLLED, _MOST_UNROLLED_NODES = 16, 2000
_LARGEST_TABLE = 1 << 22
_MOST_ENTRIES = 1 << 24
"""In all the tables of one axis of a stage."""
_MOST_AT_ONCE = 1 << 18
"""How many values of an expression to compute together, since its parts are all kept meanwhile."""
_MOST_TRIPS = 2048
"""The longest loop to run on the host, where each trip takes microseconds."""
_WORTH_A_TABLE = 8
"""In operations."""


class HostEvaluator:
    """Computes expressions of sizes, positions and constant tables with NumPy."""

    def __init__(self, buffers: Buffers, depends: Dependencies) -> None:
        self._shapes, self._depends = buffers.shapes, depends

    def can_evaluate(self, expr: Expr, axes: Sequence[int] = (), tables: bool = True) -> bool:
        """Whether `expr` follows from the positions on `axes`, and at most one loop's index."""

        def is_known(each: object) -> bool:
            if isinstance(each, Expr):
                loop = self._depends.loops.get(each)
                return bool(loop and not loop.args[0].scopes and self.can_evaluate(loop.args[0]))
            if isinstance(each, Table):
                return tables and each.data is not None
            return (
                each in self._shapes.numbers if isinstance(each, Uniform) else each in (SIZE, *axes)
            )

        return len(expr.scopes) <= 1 and all(map(is_known, self._depends(expr)))

    def can_follow(self, exprs: Sequence[Expr], axis: int, count: int) -> bool:
        """Whether `over` can evaluate `exprs` at `count` positions on `axis`, and soon."""
        are_known = all(self.can_evaluate(each, [axis]) for each in exprs)
        return are_known and count * sum(map(self.trip_count, exprs)) <= _LARGEST_TABLE

    def trip_count(self, expr: Expr) -> int:
        """How often the loop whose index `expr` depends on runs, or 1 without one."""
        indices = (each for each in self._depends(expr) if isinstance(each, Expr))
        counts = (int(self.value(self._depends.loops[each].args[0], {})) for each in indices)
        return max(next(counts, 1), 1)

    def longest_loop(self, exprs: Sequence[Expr]) -> int:
        """The most trips of a whole loop within `exprs`, or 1 without one."""
        loops = (each for each in walk(exprs) if each.op == "loop" and not each.scopes)
        return max((self.trip_count(each.attr.index) for each in loops), default=1)

    def over(self, exprs: Sequence[Expr], positions: Any) -> list[Any]:
        """For each of `exprs`, a row for each iteration and a column for each of `positions`."""
        trips = max([self.longest_loop(exprs), *map(self.trip_count, exprs)])
        step = max(_MOST_AT_ONCE // trips, 1)
        if len(positions) <= step:
            return self._at_once(exprs, positions)
        starts = range(0, len(positions), step)
        parts = [self._at_once(exprs, positions[start : start + step]) for start in starts]
        return [np.concatenate(each, axis=1) for each in zip(*parts, strict=True)]

    def _at_once(self, exprs: Sequence[Expr], positions: Any) -> list[Any]:
        known: dict[Expr, Any] = {}
        for each in walk(exprs):
            if each.op == "position":
                known[each] = positions.astype(each.dtype.numpy)
        found = []
        for expr in exprs:
            count = self.trip_count(expr)
            for index in (each for each in self._depends(expr) if isinstance(each, Expr)):
                known[index] = np.arange(count, dtype=index.dtype.numpy)[:, None]
            found.append(np.broadcast_to(self.value(expr, known), (count, len(positions))))
        return found

    def value(self, expr: Expr, known: dict[Expr, Any]) -> Any:
        """Evaluates `expr`, given its positions and variables. `known` gains what is found."""
        scopes = {each.attr.scope for each in known if each.op == "var"}
        with np.errstate(all="ignore"):
            for each in walk([expr], known):
                if each.scopes <= scopes:
                    known[each] = self._of(each, known)
        return known[expr]

    def _of(self, expr: Expr, known: dict[Expr, Any]) -> Any:
        match expr.op:
            case "const":
                return expr.dtype.numpy.type(expr.attr)
            case "uniform" | "extent":
                return expr.dtype.numpy.type(self._shapes.size(expr))
            case "border":
                return self.value(map_border(expr.args[0], expr.args[1], expr.attr), known)
            case "loop":
                return self._loop(expr, known)
            case "result":
                return known[expr.args[0]][expr.attr]
            case "table":
                data = expr.attr.data
                pairs = zip(expr.args, data.shape, strict=True)
                indices = tuple(np.clip(known[each], 0, extent - 1) for each, extent in pairs)
                return data[indices].astype(expr.dtype.numpy)
        return apply(expr, [ThreadValues(known[each]) for each in expr.args]).data

    def _loop(self, loop: Expr, known: Mapping[Expr, Any]) -> list[Any]:
        count, _, initials, updates = loop_parts(loop)
        index, values = loop.attr.index, [known[each] for each in initials]
        outside = {e: v for e, v in known.items() if loop.attr.scope not in e.scopes}
        trips = int(np.max(known[count]))
        # What no iteration hands to the next is found for all of them at once.
        body = [each for each in walk(updates, outside) if each.scopes == {loop.attr.scope}]
        free = [each for each in body if self._depends.carried.isdisjoint(self._depends(each))]
        together = {**outside, index: np.arange(trips, dtype=index.dtype.numpy)[:, None, None]}
        is_flat = all(each.op != "loop" for each in body)
        found = {each: self.value(each, together) for each in free if is_flat}
        for turn in range(trips):
            inner = {**outside, index: index.dtype.numpy.type(turn)}
            inner.update((expr, each[turn]) for expr, each in found.items())
            inner.update(zip(loop.attr.carried, values, strict=True))
            values = [self.value(each, inner) for each in updates]
        return values


def specialized(
    buffers: Buffers, values: Sequence[Expr], grid: Shape, became: dict[Expr, Expr]
) -> tuple[Expr, ...]:
    """A stage's `values` for the call's sizes. `became` is as `rewrite`'s `replacements`."""
    depends = Dependencies(values)
    host = HostEvaluator(buffers, depends)
    counts = {
        loop.attr: int(host.value(loop.args[0], {}))
        for loop in depends.loops.values()
        if loop.args[0].op != "const"
        and not loop.args[0].scopes
        and host.can_evaluate(loop.args[0])
    }
    for axis in AXES:
        exprs = [*_worth_tabulating(values, axis, grid[axis], host, depends)]
        if exprs and grid[axis] * sum(map(host.trip_count, exprs)) <= _MOST_ENTRIES:
            became.update(_tabulated(buffers, exprs, host.over(exprs, np.arange(grid[axis])), axis))
    unrolled: dict[Expr, tuple[Expr, ...]] = {}

    def unroll(expr: Expr) -> Expr:
        if expr.op == "loop" and expr.attr in counts:
            count = counts[expr.attr]
            if _can_unroll(expr, count):
                unrolled[expr] = _unrolled(expr, count)
                return expr
            trips = buffers.add_size("taps", count, expr.args[0].dtype, expr.args[0].bounds)
            return build.with_args(expr, (trips, *expr.args[1:]))
        is_known = expr.op == "result" and expr.args[0] in unrolled
        return unrolled[expr.args[0]][expr.attr] if is_known else expr

    return rewrite(values, unroll, became)


def _worth_tabulating(
    values: Sequence[Expr], axis: int, extent: int, host: HostEvaluator, depends: Dependencies
) -> Iterator[Expr]:
    """The largest subexpressions that depend only on sizes and the position on `axis`."""
    known = {
        each
        for each in walk(values)
        if axis in depends(each)
        and each.dtype is not BOOL  # comparing again is quicker than loading the outcome
        and each.dtype is each.dtype.arithmetic
        and host.can_evaluate(each, [axis], tables=False)
    }
    if not known:
        return
    used = (*values, *(arg for each in walk(values, known) for arg in each.args))
    for expr in dict.fromkeys(each for each in used if each in known):
        is_mapped, nodes = expr.dtype.is_integer and index_map(expr, axis, depends), walk([expr])
        work = sum(weight_of(each) for each in nodes if axis in depends(each))
        is_small = extent * host.trip_count(expr) <= _LARGEST_TABLE
        trips = host.longest_loop([expr])
        is_quick = trips <= _MOST_TRIPS and extent * trips <= _LARGEST_TABLE
        if work >= _WORTH_A_TABLE and is_small and is_quick and not is_mapped:
            yield expr


def _tabulated(
    buffers: Buffers, exprs: Sequence[Expr], arrays: Sequence[Any], axis: int
) -> dict[Expr, Expr]:
    """A lookup for each of `exprs`, whose values are `arrays`. Those of a kind share a table."""
    position = next(each for each in walk(exprs) if each.op == "position")
    assert isinstance(position.attr, Axis)
    columns: dict[tuple[DType, Expr | None], list[Any]] = defaultdict(list)
    slots = {}
    for expr, array in zip(exprs, arrays, strict=True):
        index = next((e for e in walk([expr]) if e.op == "var" and e.scopes <= expr.scopes), None)
        dtype, added = expr.dtype, None
        if dtype.kind == "i" and np.abs(array).max() < I32.limits[1] // 4:
            # A filter's taps are side by side, so only the first one's position needs a table.
            dtype, added = I32, build.const(0)
            if index and (array == array[0] + np.arange(len(array))[:, None]).all():
                array, added, index = array[:1], build.cast(index, I32), None
        members = columns[dtype, index]
        shifts = (_shift(array, each) if added else None for each in members)
        slot, shift = next(
            ((n, s) for n, s in enumerate(shifts) if s is not None), (len(members), 0)
        )
        members += [array] * (slot == len(members))
        slots[expr] = (dtype, index), slot, added and build.add(added, shift)
    tables = {}
    for (dtype, index), members in columns.items():
        data = np.stack(members, axis=1).reshape(-1, members[0].shape[1]).T.astype(dtype.numpy)
        name = f"{'weights' if dtype.is_float else 'first'}_{'zyx'[axis]}"
        count = data.shape[1] if data.shape[1] < 3 else round_up(data.shape[1], CHUNK)
        spare = -len(data) % CHUNK  # a GPU loads whole chunks, even of a table with short rows
        data = np.pad(np.ascontiguousarray(data), [(0, spare), (0, count - data.shape[1])])
        length, row = (buffers.add_size(f"{name}_extent", n, I32, None) for n in data.shape)
        shape = length, build.const(count) if len(members[0]) <= _MOST_UNROLLED else row
        tables[dtype, index] = Table(name, dtype, shape, False, data, is_by_position=True)
    found = {}
    for expr, ((dtype, index), slot, added) in slots.items():
        first = build.mul(build.cast(index, I32), len(columns[dtype, index])) if index else 0
        args = build.cast(position, I32), build.add(first, slot)
        entry = node("table", dtype, args, tables[dtype, index])
        found[expr] = build.cast(build.add(entry, added) if added else entry, expr.dtype)
    return found


def _shift(array: Any, other: Any) -> int | None:
    """The constant by which `array` exceeds `other`, if there is one."""
    differences = np.unique(array - other)
    return int(differences[0]) if len(differences) == 1 else None


def _can_unroll(loop: Expr, count: int) -> bool:
    _, condition, _, updates = loop_parts(loop)
    body = [each for each in walk(updates) if loop.attr.scope in each.scopes]
    is_short = count <= _MOST_UNROLLED and count * len(body) <= _MOST_UNROLLED_NODES
    is_plain = condition is build.TRUE and all(each.op != "loop" for each in body)
    return count <= 0 or (is_short and is_plain)


def _unrolled(loop: Expr, count: int) -> tuple[Expr, ...]:
    _, _, values, updates = loop_parts(loop)
    for turn in range(count):
        given = dict(zip(loop.attr.carried, values, strict=True))
        given[loop.attr.index] = build.const(turn, loop.attr.index.dtype)
        values = rewrite(updates, replacements=given)
    return values
