"""Scans of totals on a GPU: between a threadgroup's threads, and between threadgroups.

Threads scan through threadgroup memory. That costs a few accesses for each thread, however many
values it holds, and works alike for any element, any operation and any SIMD width.

Threadgroups use decoupled look-back, so that a scan reads its input once. Pieces are the leaves of
a tree, with a child for each thread of a chain. A piece posts its own total, and the last piece
under a node posts the node's. What comes before a piece is the earlier siblings of itself and of
its ancestors. So no wait is longer than the tree is high, and the order of the additions does not
depend on timing.

Two things make that safe. Threadgroups take their pieces from a counter, so they wait only for ones
that have started. And each word of a mailbox changes once, from 0 to part of a total with a mark
beside it, so no write needs to be ordered with any other.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from tilewise.dtypes import U32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Assign, Atomic, Barrier, Break, Buffer, If, Store
from tilewise.ir.monoids import MonoidElement
from tilewise.lower.builder import Builder
from tilewise.lower.gpu.tiling import thread_divmod
from tilewise.ops.scan.common import assign, chosen, held
from tilewise.ops.scan.schedule import ScanSchedule, scratch_shape

Combine = Callable[[MonoidElement, MonoidElement], MonoidElement]

_RADIX = 4
"""How many times further each level of the scan reaches. Each level costs a barrier."""
_BITS = 31
_MARK = 1 << _BITS
_FIRST_MAILBOX = 32
"""The counter has a cache line to itself."""


class ThreadScan:
    """Emits scans over the threads of each chain in a threadgroup."""

    def __init__(
        self,
        builder: Builder,
        schedule: ScanSchedule,
        thread: Expr,
        combine: Combine,
        identity: MonoidElement,
    ) -> None:
        self.builder, self.thread, self.combine, self.identity = builder, thread, combine, identity
        self.along, self.runs = schedule.along, schedule.runs
        self.lag = schedule.side if schedule.down else 1
        """The distance between the numbers of a chain's consecutive threads."""
        major, minor = thread_divmod(thread, schedule.side if schedule.down else self.along)
        self.position = builder.let("position", major if schedule.down else minor)
        self.chain = minor if schedule.down else major
        """The chain's number within the threadgroup."""
        rows, self.pitch = scratch_shape(schedule, identity[0].dtype.size)
        counts = Counter(each.dtype for each in identity)
        buffers = {
            dtype: Buffer("totals", dtype, "threadgroup", count * rows * self.pitch)
            for dtype, count in counts.items()
        }
        self.scratch = tuple(buffers.values()) if self.along > 1 else ()
        self._buffers = []
        for each in identity:
            counts[each.dtype] -= 1
            self._buffers.append((buffers[each.dtype], counts[each.dtype] * rows * self.pitch))

    def buffer_of(self, dtype: DType) -> Buffer:
        """Returns the scratch buffer of this type, which is free for other uses between scans."""
        return next(each for each in self.scratch if each.dtype is dtype)

    def _put(self, slot: Expr, element: MonoidElement) -> None:
        pairs = zip(self._buffers, element, strict=True)
        self.builder.add(*(Store(b, build.add(slot, start), value) for (b, start), value in pairs))

    def _get(self, slot: Expr) -> MonoidElement:
        return tuple(kernel.load(buffer, build.add(slot, start)) for buffer, start in self._buffers)

    def _slot(self, row: Expr | int, position: Expr | int) -> Expr:
        first = build.mul(self.chain, self.along if self.lag == 1 else 1)
        column = build.add(first, build.mul(position, self.lag))
        return build.add(column, build.mul(row, self.pitch))

    def of_threads(self, element: MonoidElement) -> tuple[MonoidElement, MonoidElement]:
        """Returns the total of the chain's threads before this one, and that of them all."""
        builder, before, total = self.builder, None, element
        reach, row = 1, 0
        while reach < self.along:
            distances = range(reach, min(_RADIX * reach, self.along), reach)
            self._put(build.add(self.thread, row * self.pitch), element)
            builder.add(Barrier())
            earlier = []
            for distance in reversed(distances):
                exists = build.le(distance, self.position)
                slot = build.maximum(build.sub(self.thread, distance * self.lag), 0)
                found = self._get(build.add(slot, row * self.pitch))
                earlier.append(chosen(exists, found, self.identity))
            passed = held(builder, "earlier", functools.reduce(self.combine, earlier))
            before = held(builder, "before", self.combine(passed, before)) if before else passed
            if _RADIX * reach < self.along:
                element = held(builder, "so_far", self.combine(passed, element))
            else:
                ends = range(reach - 1, self.along, reach)
                parts = [self._get(self._slot(row, end)) for end in ends]
                total = held(builder, "total", functools.reduce(self.combine, parts))
                builder.add(Barrier())
            reach, row = _RADIX * reach, 1 - row
        return before or self.identity, total

    def of_runs(
        self, elements: Sequence[MonoidElement]
    ) -> tuple[list[MonoidElement], MonoidElement]:
        """Like `of_threads`, for several elements a thread. All first ones precede any second."""
        builder = self.builder
        if self.along == 1 or self.runs == 1:
            running = self.running(elements)
            before, total = self.of_threads(running[-1])
            return [before, *running[:-1]], total
        # Transposed, so that each thread has neighbours to add up by itself.
        column, row = build.floor_divmod(self.position, min(self.runs, self.along))
        first = builder.let("cell", self._slot(row, column))
        moves = (divmod(run * self.along, self.runs) for run in range(self.runs))
        slots = [build.add(first, below * self.pitch + ahead) for ahead, below in moves]
        mine = [build.add(self.thread, run * self.pitch) for run in range(self.runs)]
        for slot, element in zip(slots, elements, strict=True):
            self._put(slot, element)
        builder.add(Barrier())
        running = self.running([self._get(slot) for slot in mine])
        before, total = self.of_threads(running[-1])
        self._put(mine[0], before)
        for slot, element in zip(mine[1:], running, strict=False):
            self._put(slot, self.combine(before, element))
        builder.add(Barrier())
        return [held(builder, "before", self._get(slot)) for slot in slots], total

    def running(self, elements: Sequence[MonoidElement]) -> list[MonoidElement]:
        running = [held(self.builder, "running", elements[0])]
        for element in elements[1:]:
            running.append(held(self.builder, "running", self.combine(running[-1], element)))
        return running


def words_needed(pieces: int, along: int, values: int, size: int) -> int:
    """The length of the zeroed mailboxes, for `values` numbers of `size` bytes in each piece."""
    nodes = 0
    while pieces > 1:
        nodes, pieces = nodes + pieces, ceiling(pieces, along)
    return _FIRST_MAILBOX + nodes * values * ceiling(8 * size, _BITS)


def take_ticket(builder: Builder, mailboxes: Buffer, thread: Expr) -> tuple[Expr, Buffer]:
    """Returns the threadgroup's number in the order of starting, and the scratch that it used."""
    shared, zero = Buffer("ticket", U32, "threadgroup", 1), build.const(0)
    with builder.when(build.eq(thread, 0)):
        ticket = build.variable("ticket", U32)
        builder.add(Atomic("add", mailboxes, zero, build.const(1, U32), ticket))
        builder.add(Store(shared, zero, ticket))
    builder.add(Barrier())
    return builder.let("ticket", kernel.load(shared, zero)), shared


def _to_words(value: Expr) -> list[Expr]:
    dtype = value.dtype
    bits = (build.bitcast if dtype.is_float else build.cast)(value, dtype.unsigned)
    parts = (build.cast(build.shr(bits, shift), U32) for shift in range(0, dtype.bits, _BITS))
    return [build.bit_or(part, _MARK) for part in parts]


def _from_words(words: list[Expr], like: Expr) -> Expr:
    dtype = like.dtype
    parts = (build.cast(build.bit_and(word, _MARK - 1), dtype.unsigned) for word in words)
    bits = functools.reduce(build.bit_or, (build.shl(p, n * _BITS) for n, p in enumerate(parts)))
    return (build.bitcast if dtype.is_float else build.cast)(bits, dtype)


def look_back(
    thread_scan: ThreadScan,
    mailboxes: Buffer,
    total: MonoidElement,
    piece: tuple[Expr, Expr],
    chain: tuple[Expr, Expr],
    is_real: Expr,
) -> MonoidElement:
    """Returns the total of the earlier pieces. `piece` and `chain` are a number and a count."""
    builder, along, index = thread_scan.builder, thread_scan.along, piece[0].dtype
    builder.comment("Post this piece's total, and collect those of the pieces before it.")
    carry = held(builder, "carry", thread_scan.identity, mutable=True)
    total = held(builder, "subtree", total, mutable=True)
    node, nodes = builder.mutable("node", piece[0]), builder.mutable("nodes", piece[1])
    level = builder.mutable("level_start", build.const(0, index))
    posts = builder.mutable("posts", build.bit_and(is_real, build.eq(thread_scan.position, 0)))
    position = build.cast(thread_scan.position, index)
    words = [word for value in total for word in _to_words(value)]

    def mailbox(number: Expr) -> Expr:
        index = build.add(build.mul(build.add(level, number), chain[1]), chain[0])
        return builder.let("mailbox", build.add(build.mul(index, len(words)), _FIRST_MAILBOX))

    builder.add(Barrier())  # the threadgroup's memory is about to be used again
    with builder.forever():
        builder.add(If(build.le(nodes, 1), [Break()]))
        with builder.when(posts):
            start = mailbox(node)
            for at, word in enumerate(words):
                builder.add(Atomic("exchange", mailboxes, build.add(start, at), word))
        parent, older = held(builder, "place", build.floor_divmod(node, along))
        sibling = held(builder, "sibling", thread_scan.identity, mutable=True)
        with builder.when(build.lt(position, older)):
            start = mailbox(build.add(build.mul(parent, along), position))
            _collect(builder, mailboxes, start, sibling)
        _, earlier = thread_scan.of_threads(sibling)
        assign(builder, carry, thread_scan.combine(earlier, carry))
        assign(builder, total, thread_scan.combine(earlier, total))
        builder.add(Assign(posts, build.bit_and(posts, build.eq(older, along - 1))))
        builder.add(Assign(level, build.add(level, nodes)))
        builder.add(Assign(nodes, build.quot(build.add(nodes, along - 1), along)))
        builder.add(Assign(node, parent))
    return carry


def _collect(builder: Builder, mailboxes: Buffer, start: Expr, element: MonoidElement) -> None:
    """Waits until all of a mailbox's words are marked."""
    by_value = [[build.variable("word", U32) for _ in _to_words(each)] for each in element]
    words = [word for each in by_value for word in each]
    with builder.forever():
        for at, word in enumerate(words):
            builder.add(Atomic("or", mailboxes, build.add(start, at), build.const(0, U32), word))
        with builder.when(build.le(_MARK, functools.reduce(build.bit_and, words))):
            builder.add(*map(Assign, element, map(_from_words, by_value, element)))
            builder.add(Break())
