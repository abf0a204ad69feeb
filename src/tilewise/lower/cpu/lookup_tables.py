"""The lookup tables of `tabulated` nodes. They are small, so each task fills its own."""

from tilewise.dtypes import I32, U8, U16, U32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Buffer, Let, Store
from tilewise.lower.builder import Builder
from tilewise.lower.cpu.shuffles import ramp, shuffle
from tilewise.schedule.tabulation import ENTRIES, ENTRY, permuted_size
from tilewise.targets.limits import CpuLimits

_WORDS = {each.size: each for each in (U8, U16, U32)}


class LookupTables:
    """A kernel's lookup tables, read by vector permutes where the CPU can, or else by gathers."""

    def __init__(self, limits: CpuLimits) -> None:
        self.limits, self.buffers = limits, dict[Expr, Buffer]()
        self.entry = build.variable("entry", I32, limits.vector_bytes // 4, ENTRY.bounds)
        """The vector that stands for `ENTRY` in the formulas."""

    def look_up(self, formula: Expr, count: int, entry: Expr) -> Expr:
        size, dtype = permuted_size(formula.dtype, self.limits), formula.dtype
        if formula not in self.buffers:
            self.buffers[formula] = Buffer("table", _WORDS.get(size, dtype), "threadgroup", ENTRIES)
        table = self.buffers[formula]
        if not size:
            return kernel.load(table, build.cast(entry, I32))
        entry, whole = build.cast(entry, table.dtype), self.limits.vector_bytes // size
        parts = [
            _permuted(table, count, _lanes_of([entry], range(first, first + whole)))
            for first in range(0, entry.lanes, whole)
        ]
        return _converted(_lanes_of(parts, range(entry.lanes)), dtype)

    def filling(self) -> Builder:
        builder, lanes = Builder(), self.entry.lanes
        for formula, table in self.buffers.items():
            with builder.loop("first", 0, ENTRIES, lanes) as first:
                builder.add(Let(self.entry, build.add(first, ramp(lanes))))
                answers = _converted(build.spread(formula, lanes), table.dtype)
                builder.add(Store(table, first, answers))
        return builder


def _converted(value: Expr, dtype: DType) -> Expr:
    """Converts to or from a table's words: a bitcast if the sizes agree, or else a cast."""
    convert = build.bitcast if value.dtype.size == dtype.size else build.cast
    return convert(value, dtype)


def _lanes_of(vectors: list[Expr], picks: range) -> Expr:
    """The lanes `picks` of `vectors` laid end to end. Lanes past the last wrap round."""
    lanes = len(vectors) * vectors[0].lanes
    is_same = len(vectors) == 1 and picks == range(lanes)
    return vectors[0] if is_same else shuffle(vectors, (each % lanes for each in picks))


def _permuted(table: Buffer, count: int, entry: Expr) -> Expr:
    """Looks up by permutes: the low bits pick within each pair of vectors, the others the pair."""
    lanes, bit = entry.lanes, 2 * entry.lanes
    vectors = [kernel.load(table, build.const(at), lanes) for at in range(0, ENTRIES, lanes)]
    pairs = zip(vectors[::2], vectors[1::2], range(0, count, bit), strict=False)
    found = [node("permute", table.dtype, (low, high, entry)) for low, high, _ in pairs]
    while found[1:]:
        is_high = build.ne(build.bit_and(entry, bit), 0)
        chosen = map(build.select, [is_high] * len(found), found[1::2], found[::2])
        found, bit = [*chosen, *found[len(found) // 2 * 2 :]], 2 * bit
    return found[0]
