"""Passing totals between the threadgroups of one launch, so that a scan reads its input once.

Pieces are the leaves of a tree, with a child for each thread of a chain. A piece posts its own
total, and the last piece under a node posts the node's. What comes before a piece is the earlier
siblings of itself and of its ancestors. So no wait is longer than the tree is high, and the order
of the additions does not depend on timing.

Two things make that safe. Threadgroups take their pieces from a counter, so they wait only for
ones that have started. And each word of a mailbox changes once, from 0 to part of a total with a
mark beside it, so no write needs to be ordered with any other.
"""

import functools

from tilewise.dtypes import U32
from tilewise.ir import build, kernel
from tilewise.ir.counts import ceiling
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Atomic, Barrier, Break, Buffer, If, Store
from tilewise.ir.monoids import Element
from tilewise.lower.builder import Builder
from tilewise.lower.gpu.prefixes import Prefixes
from tilewise.lower.scan import assign, held

_BITS = 31
_MARK = 1 << _BITS
_FIRST_MAILBOX = 32
"""The counter has a cache line to itself."""


def words_needed(pieces: int, along: int, values: int, size: int) -> int:
    """For `values` numbers of `size` bytes in each piece. They start as 0."""
    nodes = 0
    while pieces > 1:
        nodes, pieces = nodes + pieces, ceiling(pieces, along)
    return _FIRST_MAILBOX + nodes * values * ceiling(8 * size, _BITS)


def take_ticket(builder: Builder, mailboxes: Buffer, thread: Expr) -> tuple[Expr, Buffer]:
    """The threadgroup's number in the order of starting, and the memory that this takes."""
    shared, zero = Buffer("ticket", U32, "threadgroup", 1), build.const(0)
    with builder.when(build.eq(thread, 0)):
        ticket = build.variable("ticket", U32)
        builder.add(Atomic("add", mailboxes, zero, build.const(1, U32), ticket))
        builder.add(Store(shared, zero, ticket))
    builder.add(Barrier())
    return builder.let("ticket", kernel.load(shared, zero)), shared


def _in_words(value: Expr) -> list[Expr]:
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
    prefixes: Prefixes,
    mailboxes: Buffer,
    total: Element,
    piece: tuple[Expr, Expr],
    chain: tuple[Expr, Expr],
    is_real: Expr,
) -> Element:
    """The total of the pieces before this one. `piece` and `chain` are a number and a count."""
    builder, along, index = prefixes.builder, prefixes.along, piece[0].dtype
    builder.comment("Post this piece's total, and collect those of the pieces before it.")
    carry = held(builder, "carry", prefixes.identity, mutable=True)
    total = held(builder, "subtree", total, mutable=True)
    node, nodes = builder.mutable("node", piece[0]), builder.mutable("nodes", piece[1])
    level = builder.mutable("level_start", build.const(0, index))
    posts = builder.mutable("posts", build.bit_and(is_real, build.eq(prefixes.position, 0)))
    position = build.cast(prefixes.position, index)
    words = [word for value in total for word in _in_words(value)]

    def mailbox(number: Expr) -> Expr:
        place = build.add(build.mul(build.add(level, number), chain[1]), chain[0])
        return builder.let("mailbox", build.add(build.mul(place, len(words)), _FIRST_MAILBOX))

    builder.add(Barrier())  # the threadgroup's memory is about to be used again
    with builder.forever():
        builder.add(If(build.le(nodes, 1), [Break()]))
        with builder.when(posts):
            start = mailbox(node)
            for at, word in enumerate(words):
                builder.add(Atomic("exchange", mailboxes, build.add(start, at), word))
        parent, older = held(builder, "place", build.floor_divmod(node, along))
        sibling = held(builder, "sibling", prefixes.identity, mutable=True)
        with builder.when(build.lt(position, older)):
            start = mailbox(build.add(build.mul(parent, along), position))
            _collect(builder, mailboxes, start, sibling)
        _, earlier = prefixes.of_threads(sibling)
        assign(builder, carry, prefixes.combine(earlier, carry))
        assign(builder, total, prefixes.combine(earlier, total))
        builder.add(Assign(posts, build.bit_and(posts, build.eq(older, along - 1))))
        builder.add(Assign(level, build.add(level, nodes)))
        builder.add(Assign(nodes, build.quot(build.add(nodes, along - 1), along)))
        builder.add(Assign(node, parent))
    return carry


def _collect(builder: Builder, mailboxes: Buffer, start: Expr, element: Element) -> None:
    """Waits until all of a mailbox's words are marked."""
    by_value = [[build.variable("word", U32) for _ in _in_words(each)] for each in element]
    words = [word for each in by_value for word in each]
    with builder.forever():
        for at, word in enumerate(words):
            builder.add(Atomic("or", mailboxes, build.add(start, at), build.const(0, U32), word))
        with builder.when(build.le(_MARK, functools.reduce(build.bit_and, words))):
            builder.add(*map(Assign, element, map(_from_words, by_value, element)))
            builder.add(Break())
