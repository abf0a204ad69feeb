"""Buffers of 8- and 16-bit elements as buffers of 32-bit words, which is all that WGSL has."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from tilewise.codegen.rewrites.rewriter import Rewriter, low_bits, shifted
from tilewise.dtypes import BOOL, F16, U32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Atomic, Buffer, If, Kernel, Statement, Store, load, statements
from tilewise.ir.traverse import walk


def _from_bits(bits: Expr, dtype: DType) -> Expr:
    """The element in the low bits of a word."""
    if dtype in (F16, BOOL):
        whole = build.cast(bits, dtype.unsigned)
        return build.bitcast(whole, F16) if dtype is F16 else build.cast(whole, BOOL)
    return build.cast(bits, dtype)


def _to_bits(element: Expr) -> Expr:
    convert = build.bitcast if element.dtype is F16 else build.cast
    return build.cast(convert(element, element.dtype.unsigned), U32)


def _word_index(buffer: Buffer, index: Expr) -> Expr:
    return shifted(index, 3 - buffer.dtype.size)


def _bit_offset(buffer: Buffer, index: Expr) -> Expr:
    return build.mul(build.cast(low_bits(index, 3 - buffer.dtype.size), U32), buffer.dtype.bits)


class _Run(Store):
    """Of a word's worth of elements, which may start anywhere in a word."""


def _run_at(body: Sequence[Statement]) -> _Run | None:
    """Neighbouring elements stored together take half the atomics, or none."""
    first = body[0]
    if not isinstance(first, Store) or first.value.dtype.size >= 4:
        return None
    count = 4 // first.value.dtype.size
    stores = [each for each in body[:count] if isinstance(each, Store)]
    places = [(first.buffer, build.add(first.index, each)) for each in range(count)]
    values = tuple(each.value for each in stores)
    reads_back = any(each.attr is first.buffer for each in walk((first.index, *values)))
    if reads_back or [(each.buffer, each.index) for each in stores] != places:
        return None
    return _Run(first.buffer, first.index, node("pack", U32, values, first.value.dtype))


def _in_runs(body: Sequence[Statement]) -> Iterator[Statement]:
    at = 0
    while at < len(body):
        run = _run_at(body[at : at + 4])
        yield run or body[at]
        at += len(run.value.args) if run else 1


class _Words(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        stores = (each for each in statements(kernel.body) if isinstance(each, Store))
        in_parts = {each.buffer for each in stores if each.value.dtype.size < 4}
        for buffer in (*kernel.parameters, *kernel.scratch):
            if isinstance(buffer, Buffer) and buffer.dtype.size < 4:
                self.buffers[buffer] = dataclasses.replace(
                    buffer,
                    dtype=U32,
                    length=ceiling(buffer.length * buffer.dtype.size, 4),
                    atomic=buffer in in_parts and buffer.space != "thread",
                )

    def rule(self, expr: Expr) -> Expr:
        if expr.op == "unpack":
            return _from_bits(build.shr(expr.args[0], expr.attr[1] * expr.dtype.bits), expr.dtype)
        if expr.op == "pack":
            parts = (build.shl(_to_bits(a), n * expr.attr.bits) for n, a in enumerate(expr.args))
            return functools.reduce(build.bit_or, parts)
        if expr.op != "load" or expr.attr not in self.buffers:
            return expr
        buffer, index = expr.attr, expr.args[0]
        words = load(self.buffers[buffer], _word_index(buffer, index), expr.lanes)
        if expr.dtype.size == 4:
            return build.bitcast(words, expr.dtype)
        return _from_bits(build.shr(words, _bit_offset(buffer, index)), expr.dtype)

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        return super().block(list(_in_runs(body)))

    def statement(self, statement: Statement) -> None:
        if not isinstance(statement, Store) or statement.buffer not in self.buffers:
            self.emit(statement)
            return
        buffer, words = statement.buffer, self.buffers[statement.buffer]
        if statement.value.dtype.size == 4 and not isinstance(statement, _Run):
            self.emit(Store(words, _word_index(buffer, statement.index), statement.value))
            return
        # Computed first, because the value or the index may read the element that is replaced.
        index, value = self.let("index", statement.index), self.let("t", statement.value)
        word, offset = _word_index(buffer, index), self.let("shift", _bit_offset(buffer, index))
        if not isinstance(statement, _Run):
            mask = build.shl(build.const(buffer.dtype.unsigned.limits[1], U32), offset)
            self.body += _patch(words, word, build.invert(mask), build.shl(_to_bits(value), offset))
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


def use_words(kernel: Kernel) -> Kernel:
    rewriter = _Words(kernel)
    return rewriter.rewrite(kernel) if rewriter.buffers else kernel
