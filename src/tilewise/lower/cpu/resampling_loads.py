"""How a CPU's resampling kernel loads a vector: by shuffles, permutations or gathers of words."""

from collections.abc import Sequence

from tilewise.dtypes import I32, U32, U64, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import COLUMN, ROW
from tilewise.ir.index_maps import Dependencies, IndexMap, index_map
from tilewise.ir.int_math import power_below
from tilewise.ir.kernel import Buffer
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.cpu.shuffles import ramp, shuffle
from tilewise.lower.resampling import MappedBlock, Row, Tile
from tilewise.schedule.groups import Phase
from tilewise.schedule.resampling import ResamplingSchedule, Window
from tilewise.targets.limits import CACHE_LINE

WORD = 4
"""The bytes that a row must have for vectors to gather narrow elements from it."""
_ARRAY_WINDOW = 4
"""From how many vectors of an array's row a permutation may pick."""
_WIDEST_STEP = 16


class VectorBlock(MappedBlock):
    window = Window()
    """How the looked-up columns of the tile are picked."""
    permutes = False
    """Whether those of arrays are picked too, on the conditions that `fits` collects."""

    def __init__(
        self,
        tile: Tile,
        phase: Phase,
        schedule: ResamplingSchedule,
        y: Expr,
        count: Expr,
        period: int,
    ) -> None:
        """The block starts `count` periods into the row."""
        x = build.mul(count, period)
        super().__init__(tile, phase, y, x, build.const(0, x.dtype))
        self.lanes, self.fits, self._rows = schedule.threads, list[Expr](), schedule.tile.rows
        self.periods = (count, period) if period % self.interleave == 0 else None
        self.ahead: dict[tuple[Buffer, Expr], None] = {}
        """The elements that the next step will be the first to load."""
        self._depends, self._reads = Dependencies(phase.values), phase.reads
        self._read, self._row_number = phase.values[0], 0

    def element_at(self, offset: Expr | int) -> Expr:
        return build.add(super().element_at(offset), ramp(self.lanes, self.signature.index))

    def _gather(self, read: Expr, coordinates: Sequence[Expr], position: BlockPosition) -> Expr:
        self._read, self._row_number = read, position[0]
        return super()._gather(read, coordinates, position)

    def _rows_ahead(self) -> int:
        """How far down the next step makes this read, if this step lacks the row there."""

        def row_map(read: Expr) -> IndexMap | None:
            row = read.args[ROW]
            return index_map(row.args[0] if row.op == "border" else row, ROW, self._depends)

        own = row_map(self._read)
        if own is None or own.scale <= 0 or self._read.scopes:
            return 0
        alike = (row_map(each) for each in self._reads if each.attr.image is self._read.attr.image)
        lowest = max(each.local.bounds[1] for each in alike if each and each.scale == own.scale)
        step = own.scale * self._rows
        is_new = own.scale * (self._rows - 1 - self._row_number) + lowest - own.local.attr < step
        return -(-step // own.divisor) if is_new else 0

    def load_picks(self, row: Row, base: Expr, picks: Sequence[int]) -> Expr:
        lanes = self.lanes
        if row.step.op != "const" or abs(row.step.attr) > _WIDEST_STEP:
            offsets = kernel.vector(*(build.const(each, base.dtype) for each in picks))
            return self.load(row, build.add(base, offsets))
        step, start = row.step.attr, build.add(row.start, build.mul(base, row.step))
        elements = [each * step + row.channel for each in picks]
        # Whole pixels are loaded, so that channels share them, but nothing outside those read.
        planes = row.array.pattern.step or 1 if row.array else 1
        low, high = min(elements) - row.channel, max(elements) - row.channel + planes
        length = min(lanes, power_below(high - low))
        firsts = [min(each - (each - low) % length, high - length) for each in elements]
        used = sorted(set(firsts))
        runs = [kernel.load(row.buffer, build.add(start, each), length) for each in used]
        chosen = [
            used.index(first) * length + e - first
            for e, first in zip(elements, firsts, strict=True)
        ]
        if row.array and (ahead := self._rows_ahead()):
            below = build.add(start, build.mul(row.array.row, ahead))
            lines = range(low, high, CACHE_LINE // row.buffer.dtype.size)
            self.ahead.update(((row.buffer, build.add(below, each)), None) for each in lines)
        if length == 1:
            runs, chosen = [build.spread(each, 2) for each in runs], [2 * each for each in chosen]
        return runs[0] if chosen == [*range(length)] and length == lanes else shuffle(runs, chosen)

    def load_looked_up(self, row: Row, pixel: Expr, channel: Expr) -> Expr:
        step = row.step.attr if row.step.op == "const" else 0
        if row.start.lanes == 1 < pixel.lanes and row.buffer.dtype.size <= WORD:
            if row.array is None and self.window.vectors:
                return self._from_tile(row, pixel, channel)
            if row.array and self.permutes and 0 < step <= WORD and not pixel.scopes:
                return self._from_array(row, pixel, channel)
        is_gathered = max(row.start.lanes, pixel.lanes) > 1
        if is_gathered and row.array and row.array.pattern.step and row.buffer.dtype.size < WORD:
            return self._from_word(row, build.add(pixel, channel))
        return super().load_looked_up(row, pixel, channel)

    def _lowest(self, pixel: Expr) -> tuple[Expr, Expr, Expr, int]:
        """The part of `pixel` that varies, the lesser and greater of its ends, and the rest."""
        varying, constant = build.split_constant(pixel)
        assert varying is not None
        ends = kernel.lane(varying, 0), kernel.lane(varying, self.lanes - 1)
        return varying, build.minimum(*ends), build.maximum(*ends), constant

    def _from_tile(self, row: Row, pixel: Expr, channel: Expr) -> Expr:
        """Picks from a window of the tile, which several of a filter's taps share."""
        varying, lowest, _, constant = self._lowest(pixel)
        base, own = build.split_constant(self._read.args[COLUMN])
        others = (build.split_constant(e.args[COLUMN]) for e in self._reads if e.attr.image.values)
        tap = (own - min(tap for other, tap in others if other is base)) % self.window.taps
        picks = build.cast(build.add(build.sub(varying, lowest), channel), I32)
        start = build.add(row.start, build.add(lowest, constant - tap * self.interleave))
        picks = build.add(picks, tap * self.interleave)
        return self._permuted(row.buffer, start, picks, self.window.vectors, None)

    def _from_array(self, row: Row, pixel: Expr, channel: Expr) -> Expr:
        """Picks from a window of an array, if the lanes' positions turn out to lie in one."""
        assert row.array is not None
        varying, lowest, highest, constant = self._lowest(pixel)
        offsets, room = build.sub(varying, lowest), _ARRAY_WINDOW * self.lanes
        pixels = build.add(build.sub(highest, lowest), self.interleave)
        self.fits += build.within(offsets, 0, pixels), build.le(pixels, room // row.step.attr)
        picks = build.cast(build.mul(build.add(offsets, channel), row.step), I32)
        start = build.add(row.start, build.mul(build.add(lowest, constant), row.step))
        # Nothing past the last pixel may be touched.
        length = build.add(build.mul(build.sub(pixels, 1), row.step), row.array.pattern.step or 1)
        length = build.cast(build.minimum(length, room), I32)
        return self._permuted(
            row.buffer, start, build.add(picks, row.channel), _ARRAY_WINDOW, length
        )

    def _from_word(self, row: Row, element: Expr) -> Expr:
        """Gathers words, as narrow elements cannot be gathered. None reaches past the row's end."""
        dtype, per_word = row.buffer.dtype, WORD // row.buffer.dtype.size
        slot = row.channel % per_word
        wanted = build.add(build.mul(element, row.step), row.channel - slot)
        first = build.minimum(wanted, build.sub(build.mul(row.length, row.step), per_word))
        word = kernel.load(row.buffer, build.add(row.start, first), dtype=U32)
        word = build.shr(word, build.cast(build.mul(build.sub(wanted, first), dtype.bits), U32))
        return _narrow(word, slot, dtype)

    def _permuted(
        self, buffer: Buffer, start: Expr, picks: Expr, count: int, length: Expr | None
    ) -> Expr:
        lanes, dtype = self.lanes, buffer.dtype
        words = []
        for first in range(0, count * lanes, lanes):
            mask = length and build.lt(build.add(ramp(lanes), first), length)
            run = kernel.load(buffer, build.add(start, first), lanes, mask=mask)
            words.append(build.cast(build.bitcast(run, dtype.unsigned), U32))
        picked = None
        for pair in range(0, count, 2):
            both = words[pair], words[min(pair + 1, count - 1)]
            own = node("permute", U32, (*both, build.bitcast(picks, U32)))
            picked = build.select(build.lt(picks, pair * lanes), picked, own) if picked else own
        assert picked is not None
        return build.bitcast(build.cast(picked, dtype.unsigned), dtype)

    def load_from_run(self, row: Row, first: Expr, offset: int, count: int) -> Expr:
        # A gather takes as long for each element of 64 bits as of 32.
        dtype = row.buffer.dtype
        unit = U64 if count * dtype.size > WORD else U32
        start, byte = divmod(offset * dtype.size, unit.size)
        loaded = kernel.load(
            row.buffer, build.add(first, start * unit.size // dtype.size), dtype=unit
        )
        word = build.cast(build.shr(loaded, byte // WORD * U32.bits), U32)
        return _narrow(word, byte % WORD // dtype.size, dtype)


def _narrow(word: Expr, slot: int, dtype: DType) -> Expr:
    return build.bitcast(build.cast(build.shr(word, slot * dtype.bits), dtype.unsigned), dtype)
