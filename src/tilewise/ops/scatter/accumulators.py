"""How a bin's total is held, and updated atomically on a device that has only 32-bit atomics."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewise.dtypes import F32, I32, I64, U32, U64, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Atomic, Break, Buffer
from tilewise.ir.monoids import identity_of
from tilewise.lower.builder import Builder


class Accumulator(NamedTuple):
    op: str
    dtype: DType
    is_split: bool = False
    """Whether a sum takes two words: an integer's low and high halves, or a float and its error."""

    @property
    def word(self) -> DType:
        return U32 if self.is_split else self.dtype

    @property
    def words(self) -> int:
        return 1 + self.is_split

    @property
    def identity(self) -> Expr:
        return build.const(identity_of(self.op, self.dtype), self.dtype)

    @property
    def empty_word(self) -> Expr:
        return build.const(0, U32) if self.is_split else self.identity

    @property
    def _operation(self) -> Any:
        return "add" if self.op == "sum" else self.op

    def combine(self, left: Expr, right: Expr) -> Expr:
        return build.operation(self._operation, left, right)

    def addresses(self, number: Expr) -> list[Expr]:
        return [build.add(build.mul(number, self.words), each) for each in range(self.words)]

    def total(self, words: Sequence[Expr]) -> Expr:
        if not self.is_split:
            return words[0]
        if self.dtype is F32:
            return build.add(*(build.bitcast(each, F32) for each in words))
        return from_halves(*words)

    def update(self, builder: Builder, buffer: Buffer, number: Expr, value: Expr) -> None:
        """Atomically combines `value` into the bin `number` of `buffer`."""
        (first, *second), value = self.addresses(number), build.cast(value, self.dtype)
        if not self.is_split:
            builder.add(Atomic(self._operation, buffer, first, value))
        elif self.dtype is F32:
            _add_compensated(builder, buffer, first, second[0], value)
        else:
            _add_with_carry(builder, buffer, first, second[0], value)


def halves_of(value: Expr) -> tuple[Expr, Expr]:
    """The low and the high word of an int64."""
    return build.cast(value, U32), build.cast(build.shr(value, 32), I32)


def from_halves(low: Expr, high: Expr) -> Expr:
    upper = build.shl(build.cast(build.cast(high, U32), U64), 32)
    return build.cast(build.bit_or(upper, build.cast(low, U64)), I64)


def _add_with_carry(
    builder: Builder, buffer: Buffer, first: Expr, second: Expr, value: Expr
) -> None:
    low, high = halves_of(value)
    low, before = builder.let("low", low), build.variable("before", U32)
    builder.add(Atomic("add", buffer, first, low, before))
    carry = build.cast(build.lt(build.add(before, low), low), U32)
    high = builder.let("high", build.add(build.cast(high, U32), carry))
    with builder.when(build.ne(high, 0)):
        builder.add(Atomic("add", buffer, second, high))


def _add_compensated(
    builder: Builder, buffer: Buffer, total: Expr, errors: Expr, value: Expr
) -> None:
    """Adds `value` to one word, and what that rounds off to another, so that long sums go on."""
    error = builder.mutable("error", build.const(0, F32))

    def note_error(a: Expr, b: Expr, rounded: Expr) -> None:
        part = builder.let("part", build.sub(rounded, a))
        lost = build.add(build.sub(a, build.sub(rounded, part)), build.sub(b, part))
        with builder.when(build.lt(build.absolute(rounded), math.inf)):
            builder.add(Assign(error, build.add(error, lost)))

    _add_by_exchange(builder, buffer, total, value, note_error)
    with builder.when(build.lt(0, build.absolute(error))):
        _add_by_exchange(builder, buffer, errors, error, lambda *_: None)


def _add_by_exchange(
    builder: Builder,
    buffer: Buffer,
    address: Expr,
    value: Expr,
    added: Callable[[Expr, Expr, Expr], None],
) -> None:
    """Takes the total out and puts the sum in. What others put in meanwhile is added next."""
    pending, address = builder.mutable("pending", value), builder.let("address", address)
    taken, displaced = build.variable("taken", U32), build.variable("displaced", U32)
    with builder.forever():
        builder.add(Atomic("exchange", buffer, address, build.const(0, U32), taken))
        total = builder.let("total", build.bitcast(taken, F32))
        rounded = builder.let("sum", build.add(total, pending))
        added(total, pending, rounded)
        builder.add(Atomic("exchange", buffer, address, build.bitcast(rounded, U32), displaced))
        with builder.when(build.eq(displaced, 0)):
            builder.add(Break())
        builder.add(Assign(pending, build.bitcast(displaced, F32)))
