"""Buffers of 8- and 16-bit elements as buffers of 32-bit words, which is all that WGSL has."""

import dataclasses
import functools

from tilewise.codegen.rewrites.rewriter import Rewriter, shifted
from tilewise.dtypes import BOOL, F16, U32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Atomic, Buffer, Kernel, Statement, Store, load, statements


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
    place = build.bit_and(index, 4 // buffer.dtype.size - 1)
    return build.mul(build.cast(place, U32), buffer.dtype.bits)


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
                    length=-(-buffer.length * buffer.dtype.size // 4),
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

    def statement(self, statement: Statement) -> None:
        if not isinstance(statement, Store) or statement.buffer not in self.buffers:
            self.emit(statement)
            return
        buffer, words = statement.buffer, self.buffers[statement.buffer]
        if statement.value.dtype.size == 4:
            self.emit(Store(words, _word_index(buffer, statement.index), statement.value))
            return
        # Computed first, because the value or the index may read the element that is replaced.
        index, value = self.let("index", statement.index), self.let("t", statement.value)
        word, offset = _word_index(buffer, index), self.let("shift", _bit_offset(buffer, index))
        others = build.invert(build.shl(build.const(buffer.dtype.unsigned.limits[1], U32), offset))
        bits = build.shl(_to_bits(value), offset)
        if words.atomic:  # the rest of the word may belong to other threads
            self.emit(Atomic("and", words, word, others))
            self.emit(Atomic("or", words, word, bits))
        else:
            kept = build.bit_and(load(words, word), others)
            self.emit(Store(words, word, build.bit_or(kept, bits)))


def use_words(kernel: Kernel) -> Kernel:
    rewriter = _Words(kernel)
    return rewriter.rewrite(kernel) if rewriter.buffers else kernel
