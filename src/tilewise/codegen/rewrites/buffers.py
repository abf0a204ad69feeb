"""Passes that retype buffers for WGSL, which has no narrow types and cannot cast a pointer."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewise.codegen.rewrites import Rewriter
from tilewise.dtypes import BOOL, F16, I32, U32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import (
    Atomic,
    Buffer,
    Grid,
    If,
    Kernel,
    Statement,
    Store,
    lane,
    load,
    statements,
    vector,
)
from tilewise.ir.passes import Pass
from tilewise.ir.statements import widths_of
from tilewise.ir.traverse import walk
from tilewise.targets.abi import VECTOR_BYTES
from tilewise.targets.limits import WgslLimits


@dataclass(frozen=True, eq=False, repr=False)
class Vectors(Buffer):
    """A buffer of vectors, indexed by a vector's number, or by a pair: that number and a lane."""


def _low_bits(index: Expr, bits: int) -> Expr:
    """The bits that `_shifted` drops. Indices that differ by a whole step share the result."""
    part, constant = build.split_constant(index)
    near = index if part is None else build.add(part, constant % (1 << bits))
    return build.bit_and(near, (1 << bits) - 1)


def _shifted(index: Expr, bits: int) -> Expr:
    """`index >> bits`, with its constant kept outside, where it becomes part of an address."""
    part, constant = build.split_constant(index)
    if part is None or index.dtype.kind == "u":
        return build.shr(index, bits)
    rest = build.add(part, constant % (1 << bits))
    return build.add(build.shr(rest, bits), constant >> bits)


def from_bits(bits: Expr, dtype: DType) -> Expr:
    """The element in the low bits of a word."""
    if dtype in (F16, BOOL):
        whole = build.cast(bits, dtype.unsigned)
        return build.bitcast(whole, F16) if dtype is F16 else build.cast(whole, BOOL)
    return build.cast(bits, dtype)


def to_bits(element: Expr) -> Expr:
    convert = build.bitcast if element.dtype is F16 else build.cast
    return build.cast(convert(element, element.dtype.unsigned), U32)


def _word_index(buffer: Buffer, index: Expr) -> Expr:
    return _shifted(index, 3 - buffer.dtype.size)


def _bit_offset(buffer: Buffer, index: Expr) -> Expr:
    return build.mul(build.cast(_low_bits(index, 3 - buffer.dtype.size), U32), buffer.dtype.bits)


class _WordStore(Store):
    """A store of a word's worth of elements, which may start anywhere in a word."""


def _word_store(body: Sequence[Statement]) -> _WordStore | None:
    """Merges the leading stores if they are adjacent: that takes half the atomics, or none."""
    first = body[0]
    if not isinstance(first, Store) or first.value.dtype.size >= 4:
        return None
    count = 4 // first.value.dtype.size
    stores = [each for each in body[:count] if isinstance(each, Store)]
    wanted = [(first.buffer, build.add(first.index, each)) for each in range(count)]
    values = tuple(each.value for each in stores)
    reads_back = any(each.attr is first.buffer for each in walk((first.index, *values)))
    if reads_back or [(each.buffer, each.index) for each in stores] != wanted:
        return None
    return _WordStore(first.buffer, first.index, node("pack", U32, values, first.value.dtype))


class _Words(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        stores = (each for each in statements(kernel.body) if isinstance(each, Store))
        in_parts = {each.buffer for each in stores if each.value.dtype.size < 4}
        for buffer in (*kernel.parameters, *kernel.scratch):
            if (
                isinstance(buffer, Buffer)
                and not isinstance(buffer, Grid)
                and buffer.dtype.size < 4
            ):
                self.buffers[buffer] = dataclasses.replace(
                    buffer,
                    dtype=U32,
                    length=ceiling(buffer.length * buffer.dtype.size, 4),
                    atomic=buffer in in_parts and buffer.space != "thread",
                    packed=4 // buffer.dtype.size,
                )

    def rule(self, expr: Expr) -> Expr:
        if expr.op == "unpack":
            return from_bits(build.shr(expr.args[0], expr.attr[1] * expr.dtype.bits), expr.dtype)
        if expr.op == "pack":
            parts = (build.shl(to_bits(a), n * expr.attr.bits) for n, a in enumerate(expr.args))
            return functools.reduce(build.bit_or, parts)
        if expr.op != "load" or expr.attr not in self.buffers:
            return expr
        buffer, index = expr.attr, expr.args[0]
        words = load(self.buffers[buffer], _word_index(buffer, index), expr.lanes)
        if expr.dtype.size == 4:
            return build.bitcast(words, expr.dtype)
        return from_bits(build.shr(words, _bit_offset(buffer, index)), expr.dtype)

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        merged, at = [], 0
        while at < len(body):
            store = _word_store(body[at : at + 4])
            merged.append(store or body[at])
            at += len(store.value.args) if store else 1
        return super().block(merged)

    def statement(self, statement: Statement) -> None:
        if not isinstance(statement, Store) or statement.buffer not in self.buffers:
            self.emit(statement)
            return
        buffer, words = statement.buffer, self.buffers[statement.buffer]
        if statement.value.dtype.size == 4 and not isinstance(statement, _WordStore):
            self.emit(Store(words, _word_index(buffer, statement.index), statement.value))
            return
        # Computed first, because the value or the index may read the element that is replaced.
        index, value = self.let("index", statement.index), self.let("t", statement.value)
        word, offset = _word_index(buffer, index), self.let("shift", _bit_offset(buffer, index))
        if not isinstance(statement, _WordStore):
            mask = build.shl(build.const(buffer.dtype.unsigned.limits[1], U32), offset)
            self.body += _patch(words, word, build.invert(mask), build.shl(to_bits(value), offset))
            return
        rest, ones = build.sub(32, offset), build.const(U32.limits[1], U32)
        straddling = [
            *_patch(words, word, build.shr(ones, rest), build.shl(value, offset)),
            *_patch(words, build.add(word, 1), build.shl(ones, offset), build.shr(value, rest)),
        ]
        self.body.append(If(build.eq(offset, 0), [Store(words, word, value)], straddling))


def _patch(words: Buffer, index: Expr, kept: Expr, bits: Expr) -> list[Statement]:
    if words.atomic:  # the rest of the word may belong to other threads
        return [Atomic("and", words, index, kept), Atomic("or", words, index, bits)]
    return [Store(words, index, build.bit_or(build.bit_and(load(words, index), kept), bits))]


@Pass.USE_WORDS()
def use_words(kernel: Kernel, limits: WgslLimits) -> Kernel:
    """Turns buffers of 8- and 16-bit elements into buffers of 32-bit words."""
    rewriter = _Words(kernel)
    return rewriter.rewrite(kernel) if rewriter.buffers else kernel


class _Vectors(Rewriter):
    def __init__(self, kernel: Kernel, limits: WgslLimits) -> None:
        super().__init__()
        loaded, stored = widths_of(kernel.body)
        declared = *kernel.parameters, *kernel.scratch
        self.plain = {each for each in declared if type(each) is Buffer and each.lanes == 1}
        for buffer in self.plain:
            lanes = max(loaded[buffer] | stored[buffer], default=0) // buffer.dtype.size
            if buffer.space == "constant":  # a uniform array's elements are 16 bytes apart
                lanes = VECTOR_BYTES // buffer.dtype.size
            elif (
                buffer.atomic or limits.pages_of(kernel, buffer) > 1 or limits.is_pair(buffer.dtype)
            ):
                continue
            stores_whole = stored[buffer] <= {lanes * buffer.dtype.size}
            if lanes > 1 and (limits.has_lane_stores or stores_whole):
                self.buffers[buffer] = dataclasses.replace(Vectors(**vars(buffer)), lanes=lanes)

    def _indices(self, buffer: Buffer, index: Expr, lanes: int) -> tuple[Buffer, list[Expr]]:
        """One index for the whole access, or one for each of its lanes."""
        wide = self.buffers.get(buffer)
        if isinstance(wide, Vectors) and wide.lanes == lanes:
            return wide, [_shifted(index, lanes.bit_length() - 1)]
        index = self.let("index", index) if lanes > 1 else index
        indices = [build.add(index, each) for each in range(lanes)]
        if not isinstance(wide, Vectors):
            return buffer, indices
        bits = wide.lanes.bit_length() - 1
        return wide, [
            vector(_shifted(each, bits), build.cast(_low_bits(each, bits), I32)) for each in indices
        ]

    def rule(self, expr: Expr) -> Expr:
        if expr.op != "load" or expr.attr not in self.plain:
            return expr
        buffer, indices = self._indices(expr.attr, expr.args[0], expr.lanes)
        if len(indices) == 1:
            return load(buffer, indices[0], expr.lanes)
        return vector(*(load(buffer, each, 1) for each in indices))

    def statement(self, statement: Statement) -> None:
        if not isinstance(statement, Store) or statement.buffer not in self.plain:
            self.emit(statement)
            return
        value = statement.value
        buffer, indices = self._indices(statement.buffer, statement.index, value.lanes)
        if len(indices) == 1:
            self.emit(Store(buffer, indices[0], value))
            return
        value = self.let("values", value)
        for which, index in enumerate(indices):
            self.emit(Store(buffer, index, lane(value, which)))


@Pass.USE_VECTORS()
def use_vectors(kernel: Kernel, limits: WgslLimits) -> Kernel:
    """Gives each buffer one element type.

    A buffer with wide accesses becomes an array of vectors, and its scalar accesses pick a lane.
    Where that would be unsafe it stays an array of scalars, and its wide accesses are split.
    """
    return _Vectors(kernel, limits).rewrite(kernel)
