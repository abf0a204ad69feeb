"""Reductions and scans by a team of a threadgroup's threads, written for people to read.

SIMD-group operations do what they can, and threadgroup memory does the rest.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.build import Operand
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Assign, Atomic, Barrier, Buffer, Space, Store
from tilewise.ir.monoids import Monoid, MonoidElement
from tilewise.lower.builder import Array, Builder, thread_position
from tilewise.schedule.reductions import lanes_of
from tilewise.targets.limits import GpuLimits

ElementAt = Callable[[Expr], MonoidElement]
"""Emits what it takes to get the element at a position, and returns it."""
BARRIER = Barrier(threadgroup_only=True)
_MOST_IN_TURN = 16
"""The most partial results that a scan's threads each go through one by one."""


def side_by_side(monoid: Monoid, count: int) -> Monoid:
    """The monoid of `count` elements of `monoid` laid end to end, such as a pixel's channels."""
    left, right = (
        [[build.variable(side, monoid.dtype) for _ in monoid.identity] for _ in range(count)]
        for side in ("left", "right")
    )
    parts = (tuple(itertools.chain(*each)) for each in (left, right, map(monoid, left, right)))
    first, second, combined = parts
    return Monoid(monoid.name, first, second, combined, monoid.identity * count)


def pixel_element(monoid: Monoid, planes: Sequence[Sequence[Expr]]) -> MonoidElement:
    """A block of one pixel, whose channels may lie side by side, in the order of `side_by_side`."""
    values = itertools.chain(*zip(*planes, strict=True))
    return tuple(build.cast(each, monoid.dtype) for each in values)


def count_of(builder: Builder, name: str, count: int) -> Expr:
    """A named constant, unless it is 1 and so drops out of the arithmetic."""
    return builder.constant(name, count) if count > 1 else build.const(1)


def named_size(builder: Builder, name: str, size: Expr) -> Expr:
    """A size under a name, which an export keeps if the size turns out to be a formula."""
    variable = build.variable(name, size.dtype, bounds=size.bounds)
    builder.add(kernel.Let(variable, size))
    return variable


def _packed(element: Sequence[Expr]) -> list[Expr]:
    """`element` as one vector, if it can be one."""
    return [kernel.vector(*element)] if lanes_of(element[0].dtype, len(element)) > 1 else [*element]


def _unpacked(parts: Sequence[Expr]) -> MonoidElement:
    return tuple(kernel.lane(part, each) for part in parts for each in range(part.lanes))


def named(builder: Builder, name: str, element: Sequence[Expr]) -> MonoidElement:
    variables = [build.variable(name, each.dtype, each.lanes) for each in _packed(element)]
    builder.add(*map(kernel.Let, variables, _packed(element)))
    return _unpacked(variables)


def _settled(builder: Builder, monoid: Monoid, element: MonoidElement) -> list[Expr]:
    """The parts to write. With a user's function, one part may need another's old value."""
    is_mixed = monoid.name == "custom" and len(_packed(element)) > 1
    return _packed(named(builder, "combined", element) if is_mixed else element)


def chosen(condition: Expr, if_true: MonoidElement, if_false: MonoidElement) -> MonoidElement:
    return tuple(build.select(condition, *pair) for pair in zip(if_true, if_false, strict=True))


class StoredElements:
    """A monoid's elements in device memory."""

    def __init__(self, buffer: Buffer, monoid: Monoid) -> None:
        self.buffer, self._parts = buffer, len(monoid.identity) // buffer.lanes

    def _indices(self, number: Expr) -> list[Expr]:
        return [build.add(build.mul(number, self._parts), each) for each in range(self._parts)]

    def __getitem__(self, number: Expr) -> MonoidElement:
        buffer = self.buffer
        return _unpacked([kernel.load(buffer, at, buffer.lanes) for at in self._indices(number)])

    def stores(self, number: Expr, element: MonoidElement) -> list[Store]:
        parts = _packed(element) if self.buffer.lanes > 1 else element
        return [
            Store(self.buffer, *each) for each in zip(self._indices(number), parts, strict=True)
        ]


class Total:
    """A variable that holds an element of a monoid."""

    def __init__(
        self, builder: Builder, monoid: Monoid, name: str, first: MonoidElement | None = None
    ) -> None:
        self.builder, self.monoid = builder, monoid
        self._variables = [builder.mutable(name, e) for e in _packed(first or monoid.identity)]
        self.value = _unpacked(self._variables)

    def set(self, element: MonoidElement) -> None:
        parts = _settled(self.builder, self.monoid, element)
        self.builder.add(*map(Assign, self._variables, parts))

    def append(self, later: MonoidElement) -> None:
        self.set(self.monoid(self.value, later))

    def prepend(self, earlier: MonoidElement) -> None:
        self.set(self.monoid(earlier, self.value))


class Elements:
    """An array of a monoid's elements."""

    def __init__(
        self, builder: Builder, monoid: Monoid, name: str, space: Space, shape: Sequence[Operand]
    ) -> None:
        self.builder, self.monoid = builder, monoid
        self._arrays = [
            builder.array(name, each.dtype, space, shape, each.lanes)
            for each in _packed(monoid.identity)
        ]
        self.buffers = [each.buffer for each in self._arrays]

    def __getitem__(self, position: Operand | Sequence[Operand]) -> MonoidElement:
        return _unpacked([each[position] for each in self._arrays])

    def store(self, position: Operand | Sequence[Operand], element: MonoidElement) -> None:
        pairs = zip(self._arrays, _settled(self.builder, self.monoid, element), strict=True)
        self.builder.add(*(array.store(position, part) for array, part in pairs))


@contextlib.contextmanager
def doubling(builder: Builder, count: int, unrolled: bool = False) -> Iterator[Expr]:
    """A loop over the distances 1, 2, 4 and so on, below `count`."""
    levels = (count - 1).bit_length()
    if levels == 1:
        yield build.const(1)
        return
    with builder.loop("level", 0, levels, unrolled=unrolled) as level:
        yield builder.let("distance", build.shl(1, level))


def _is_native(operation: str, dtype: DType) -> bool:
    """Whether a SIMD group has the operation. Its minima and maxima would lose a NaN."""
    return operation == "sum" or (operation != "custom" and not dtype.is_float)


class Team:
    """Threads, a power of two of them, that combine their values in the order of their numbers.

    All the threads of the threadgroup must reach `reduce` and `scan`.
    """

    def __init__(
        self,
        builder: Builder,
        monoid: Monoid,
        limits: GpuLimits,
        shape: tuple[int, int],
        tasks: str,
        axis: Literal["x", "y"] = "x",
    ) -> None:
        """`shape` is a team's threads, which lie along `axis`, and a threadgroup's teams.

        `tasks` names the constant that counts the teams, after what each works on.
        """
        self.builder, self.monoid, self.limits = builder, monoid, limits
        self.threads, teams = shape
        self.size = count_of(
            builder, f"THREADS_{axis.upper()}" if teams > 1 else "THREADS", shape[0]
        )
        self.count = count_of(builder, tasks, teams)
        self._is_upright = axis == "y" and teams > 1
        extents = (teams, self.threads) if self._is_upright else (self.threads, teams)
        self.threadgroup = (*extents, 1) if extents[0] > 1 else (extents[1], 1, 1)
        is_flat = 1 in extents
        names = ("thread", "thread") if is_flat else ("local_x", "local_y")
        x, y = (
            builder.let(name, thread_position(0 if is_flat else at, n)) if n > 1 else build.const(0)
            for at, (name, n) in enumerate(zip(names, extents, strict=True))
        )
        self.member, self.number = (y, x) if self._is_upright else (x, y)
        """A thread's number in its team, and the team's in the threadgroup."""
        has_simd = limits.sure_lanes == limits.simd_width and monoid.dtype.size == 4
        self._lanes = min(self.threads, limits.simd_width)
        self._lanes = self._lanes if has_simd and not self._is_upright else 1
        """How many of the team's threads share a SIMD group."""
        self._partials: Elements | None = None
        self._width = builder.constant("SIMD_WIDTH", limits.simd_width)
        self._lane = self._simd_group = self.member
        if self._lanes > 1:
            self._lane = builder.let("lane", node("builtin", I32, attr=("simd_lane", 0)))
            self._simd_group = builder.let("simd", build.quot(self.member, self._width))
        self.scratch: list[Buffer] = []

    @property
    def is_first(self) -> Expr:
        return build.eq(self.member, 0)

    @property
    def passes_through_memory(self) -> bool:
        return self.threads > self._lanes

    def share_of(self, start: Expr, stop: Expr, length: Expr) -> tuple[Expr, Expr, Expr]:
        """This thread's range of the positions from `start` to `stop`, at most `length` of them.

        Neighbouring threads take neighbouring positions, unless the order matters.
        """
        if self.monoid.commutes or self.threads == 1:
            return build.add(start, self.member), stop, self.size
        builder = self.builder
        share = build.quot(build.sub(build.add(length, self.size), 1), self.size)
        share = builder.let("share", share)
        first = builder.let("share_start", build.add(start, build.mul(self.member, share)))
        last = builder.let("share_end", build.minimum(build.add(first, share), stop))
        return first, last, build.const(1)

    # Threadgroup memory.

    @property
    def _slots(self) -> Expr:
        """How many partial results a team passes through threadgroup memory."""
        if self._lanes == 1:
            return self.size
        return self.builder.constant("SIMD_GROUPS", build.quot(self.size, self._width))

    def _at(self, slot: Operand, team: Expr | None = None) -> list[Operand]:
        position = [team or self.number, slot] if self.count.bounds[0] > 1 else [slot]
        return position[::-1] if self._is_upright else position

    def _post(self, element: MonoidElement, condition: Expr = build.TRUE) -> Elements:
        """Stores this thread's or SIMD group's partial result, and waits for the others'."""
        if self._partials is None:
            shape = self._at(self._slots, self.count)
            self._partials = Elements(self.builder, self.monoid, "partials", "threadgroup", shape)
            self.scratch += self._partials.buffers
        with self.builder.when(condition):
            self._partials.store(self._at(self._simd_group), element)
        self.builder.add(BARRIER)
        return self._partials

    # SIMD groups.

    def _exchanged(self, name: str, op: str, element: MonoidElement, *lane: Expr) -> MonoidElement:
        exchanges = (node("simd", each.dtype, (each, *lane), op) for each in _packed(element))
        return _unpacked([self.builder.let(name, each) for each in exchanges])

    def _has_operation(self, keeps_order: bool) -> bool:
        monoid, limits = self.monoid, self.limits
        fits = limits.has_simd_reductions and self._lanes == limits.simd_width
        is_free = monoid.is_exact or not keeps_order
        return fits and is_free and _is_native(monoid.name, monoid.dtype)

    def _reduce_lanes(self, total: Total, lanes: int, keeps_order: bool) -> None:
        if self._has_operation(keeps_order):
            total.set(self._exchanged("result", self.monoid.name, total.value))
            return
        with doubling(self.builder, lanes) as distance:
            partner = build.bit_xor(self._lane, distance)
            total.append(self._exchanged("other", "shuffle", total.value, partner))

    def _scan_lanes(self, total: Total) -> Total:
        """Makes `total` take in the SIMD group's earlier lanes, and returns theirs alone."""
        builder, monoid = self.builder, self.monoid
        if monoid.name == "sum" and self._has_operation(keeps_order=False):
            sums = self._exchanged("result", "prefix_sum", total.value)
            before = Total(builder, monoid, "before", sums)
            total.append(before.value)
            return before
        place = self._lane if self._lanes == self.limits.simd_width else self.member

        def from_before(distance: Operand) -> MonoidElement:
            lane = build.maximum(build.sub(self._lane, distance), 0)
            return self._exchanged("earlier", "shuffle", total.value, lane)

        with doubling(builder, self._lanes) as distance:
            earlier = from_before(distance)
            with builder.when(build.le(distance, place)):
                total.prepend(earlier)
        shifted = chosen(build.lt(0, place), from_before(1), monoid.identity)
        return Total(builder, monoid, "before", shifted)

    # The whole team.

    def reduce(self, total: Total, keeps_order: bool = True) -> MonoidElement:
        """Returns the total of the team's totals, which only its first thread is sure to have.

        With `keeps_order`, floats are added pairwise: neighbours, then neighbouring pairs.
        """
        builder, monoid = self.builder, self.monoid
        if self.threads == 1:
            return total.value
        if self._lanes == 1:
            is_bitwise = monoid.name in ("or", "and") and monoid.dtype.size == 4
            return self._by_atomics(total) if is_bitwise else self._by_a_tree(total)
        builder.comment("Combine the threads' totals within each SIMD group.")
        self._reduce_lanes(total, self._lanes, keeps_order)
        if self.passes_through_memory:
            builder.comment("Combine the SIMD groups' totals, through threadgroup memory.")
            partials = self._post(total.value, build.eq(self._lane, 0))
            total.set(monoid.identity)
            with builder.when(build.lt(self._lane, self._slots)):
                total.set(partials[self._at(self._lane)])
            self._reduce_lanes(total, self.threads // self._lanes, keeps_order)
        return total.value

    def reduce_for_all(self, total: Total) -> None:
        """Makes each thread's `total` that of the team. A barrier must come before any `scan`."""
        if self._lanes == 1:  # in the memory that a scan needs anyway
            total.set(self._by_a_tree(total))
            return
        element = self.reduce(total, keeps_order=False)
        if not self._has_operation(keeps_order=False):
            is_whole = self._lanes == self.limits.simd_width
            first = build.const(0) if is_whole else build.sub(self._lane, self.member)
            total.set(self._exchanged("result", "shuffle", element, first))

    def _by_a_tree(self, total: Total) -> MonoidElement:
        builder = self.builder
        builder.comment("Combine the threads' totals pairwise, in threadgroup memory.")
        partials, mine = self._post(total.value), self._at(self.member)
        with doubling(builder, self.threads) as distance:
            place = build.bit_and(self.member, build.sub(build.mul(distance, 2), 1))
            with builder.when(build.eq(place, 0)):
                other = partials[self._at(build.add(self.member, distance))]
                partials.store(mine, self.monoid(partials[mine], other))
            builder.add(BARRIER)
        return partials[self._at(0)]

    def _by_atomics(self, total: Total) -> MonoidElement:
        builder, monoid = self.builder, self.monoid
        builder.comment("Combine the threads' bits with an atomic in threadgroup memory.")
        plain = builder.array("bits", monoid.dtype, "threadgroup", [self.count])
        words = [
            Array(dataclasses.replace(plain.buffer, atomic=True), plain.shape)
            for _ in monoid.identity
        ]
        self.scratch += [each.buffer for each in words]
        with builder.when(builder.let("is_first", self.is_first)):
            pairs = zip(words, monoid.identity, strict=True)
            builder.add(*(word.store(self.number, identity) for word, identity in pairs))
        builder.add(BARRIER)
        operation: Literal["or", "and"] = "or" if monoid.name == "or" else "and"
        for word, bits, identity in zip(words, total.value, monoid.identity, strict=True):
            with builder.when(build.ne(bits, identity)):
                builder.add(Atomic(operation, word.buffer, word.index(self.number), bits))
        builder.add(BARRIER)
        return tuple(word[self.number] for word in words)

    def scan(self, total: Total, carry: Total) -> MonoidElement:
        """Returns `carry` and the earlier threads' totals combined, and adds them all to `carry`.

        A barrier must come between one scan and the next.
        """
        builder, monoid = self.builder, self.monoid
        if self._lanes > 1:
            builder.comment("Scan the threads' totals within each SIMD group.")
            before = self._scan_lanes(total)
            if not self.passes_through_memory:
                before.prepend(carry.value)
                last = build.bit_or(self._lane, self._lanes - 1)
                carry.append(self._exchanged("whole", "shuffle", total.value, last))
                return before.value
            builder.comment("Add the totals of the SIMD groups before this one.")
            partials = self._post(total.value, build.eq(self._lane, build.sub(self._width, 1)))
            self._in_turn(partials, carry, before.prepend)
            return before.value
        if self.threads <= _MOST_IN_TURN:
            builder.comment("Add up the totals of the threads before this one.")
            partials, before = self._post(total.value), Total(builder, monoid, "before")
            self._in_turn(partials, carry, before.set)
            return before.value
        builder.comment("Scan the threads' totals. Each level reaches twice as far back.")
        partials = self._post(total.value)
        with doubling(builder, self.threads) as distance:
            with builder.when(build.le(distance, self.member)):
                total.prepend(partials[self._at(build.sub(self.member, distance))])
            builder.add(BARRIER)
            self._post(total.value)
        before = Total(builder, monoid, "before", carry.value)
        with builder.when(build.lt(0, self.member)):
            before.append(partials[self._at(build.sub(self.member, 1))])
        carry.append(partials[self._at(build.sub(self.size, 1))])
        return before.value

    def _in_turn(
        self, partials: Elements, carry: Total, take: Callable[[MonoidElement], None]
    ) -> None:
        """Adds each partial result to `carry`, which this thread takes as it comes to its own."""
        with self.builder.loop("i", 0, self._slots) as slot:
            with self.builder.when(build.eq(slot, self._simd_group)):
                take(carry.value)
            carry.append(partials[self._at(slot)])
