"""Wide accesses: a thread moves `CHUNK` neighbouring elements at once, narrow ones as words."""

import dataclasses
import itertools
from collections.abc import Sequence

from tilewise.dtypes import U32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Buffer, Statement, Store
from tilewise.lower.signature import ArrayParameter
from tilewise.schedule.geometry import CHUNK


def _chunk_length(buffer: Buffer) -> int:
    return min(CHUNK, 16 // buffer.dtype.size)


def _locate(buffer: Buffer, start: Expr, offset: Expr) -> tuple[Expr, int] | None:
    """The index of the chunk that holds the element, and its slot there, if those are known."""
    length = _chunk_length(buffer)
    varying, constant = build.split_constant(offset)
    if varying is not None and not build.is_multiple(varying, length):
        return None
    return build.add(start, build.sub(offset, constant % length)), constant % length


def _unpack(buffer: Buffer, word: Expr, slot: int) -> Expr:
    return node("unpack", buffer.dtype, (word,), (buffer.dtype, slot))


def element(buffer: Buffer, start: Expr, offset: Expr, wide: bool) -> Expr:
    """The element at `start + offset`. If `wide`, `start` is aligned and its chunk is loaded."""
    found = _locate(buffer, start, offset) if wide else None
    if found is None:
        return kernel.load(buffer, build.add(start, offset))
    index, slot = found
    per_word = 4 // buffer.dtype.size
    if per_word <= 1:
        return kernel.lane(kernel.load(buffer, index, _chunk_length(buffer)), slot)
    words = kernel.load(buffer, index, CHUNK // per_word, dtype=U32)
    return _unpack(buffer, kernel.lane(words, slot // per_word), slot % per_word)


def is_skewed(array: ArrayParameter) -> bool:
    """Whether `array`'s rows start mid-word. `array_element` then loads up to a word too far."""
    return array.skew.op != "const"


def array_element(
    array: ArrayParameter, start: Expr, offset: Expr, wide: bool, alike: Expr
) -> Expr:
    """`element` for rows that may start anywhere. `alike` is as far into a word as `start`."""
    buffer = array.buffer
    found = _locate(buffer, start, offset) if wide and is_skewed(array) else None
    if found is None:
        return element(buffer, start, offset, wide and array.pattern.aligned)
    return shifted_element(array, start, offset, alike)


def shifted_element(array: ArrayParameter, start: Expr, offset: Expr, alike: Expr) -> Expr:
    """A narrow element, from two aligned words that its neighbours share. See `array_element`."""
    buffer = array.buffer
    per_word, slot = 4 // buffer.dtype.size, build.split_constant(offset)[1]
    excess = build.bit_and(build.add(alike, array.skew), per_word - 1)
    index = build.add(build.sub(start, excess), build.sub(offset, slot % per_word))
    low, high = (
        kernel.load(buffer, build.add(index, each), 1, dtype=U32) for each in (0, per_word)
    )
    bits = build.cast(build.mul(excess, buffer.dtype.bits), U32)
    return _unpack(buffer, node("funnel", U32, (low, high, bits)), slot % per_word)


def stores(buffer: Buffer, start: Expr, values: Sequence[Expr], wide: bool) -> list[Store]:
    """The stores of `values` from `start` on."""
    elements = [build.cast(value, buffer.dtype) for value in values]
    length = _chunk_length(buffer) if wide else 1
    per_word = 4 // buffer.dtype.size if wide else 1
    result = []
    for first in range(0, len(elements), length):
        lanes = elements[first : first + length]
        if per_word > 1:
            words = (tuple(lanes[at : at + per_word]) for at in range(0, length, per_word))
            lanes = [node("pack", U32, word, buffer.dtype) for word in words]
        result.append(Store(buffer, build.add(start, first), kernel.vector(*lanes)))
    return result


def array_stores(
    array: ArrayParameter, start: Expr, values: Sequence[Expr], wide: bool
) -> Sequence[Statement]:
    """`stores` for rows that may start anywhere: whole words, and single elements at the ends."""
    buffer = array.buffer
    if not (wide and is_skewed(array) and len(values) > CHUNK):
        return stores(buffer, start, values, wide and array.pattern.aligned)
    per_word = 4 // buffer.dtype.size
    singles = stores(buffer, start, values, wide=False)
    elements = [store.value for store in singles]
    words = [
        node("pack", U32, tuple(elements[at : at + per_word]), buffer.dtype)
        for at in range(0, len(elements), per_word)
    ]
    head = build.bit_and(build.neg(build.add(start, array.skew)), per_word - 1)
    bits = build.cast(build.mul(head, buffer.dtype.bits), U32)
    result: list[Statement] = [
        Store(
            buffer,
            build.add(build.add(start, head), at * per_word),
            node("funnel", U32, (*pair, bits)),
        )
        for at, pair in enumerate(itertools.pairwise(words))
    ]
    for at in range(per_word):
        if at < per_word - 1:
            result.append(dataclasses.replace(singles[at], mask=build.lt(at, head)))
        last = singles[at - per_word]
        result.append(
            last if at == per_word - 1 else dataclasses.replace(last, mask=build.le(head, at))
        )
    return result
