"""An exported scan: the textbook's, with its loops kept as loops.

A team of threads walks a chain, a row or a column, one tile at a time. Each thread scans a few
pixels by itself, and the team scans the threads' totals. A long chain is cut into pieces: a first
kernel totals each, and the second starts each piece from the totals before it.
"""

from typing import NamedTuple

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Space
from tilewise.ir.monoids import MonoidElement
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu.team import (
    BARRIER,
    ElementAt,
    Elements,
    StoredElements,
    Team,
    Total,
    count_of,
    named_size,
    pixel_element,
    side_by_side,
)
from tilewise.lower.gpu.tiling import group_position
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.scan.common import FusedScan
from tilewise.ops.scan.plain_schedule import PlainSchedule
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits


class PlainParameters(NamedTuple):
    signature: Signature
    layers: Expr
    totals: Buffer | None
    """An element for each piece and chain, or for each of an integral's bands and columns."""


class PlainScan(NamedTuple):
    """All that a kernel is made from."""

    scan: FusedScan
    schedule: PlainSchedule
    parameters: PlainParameters
    limits: GpuLimits


def lower_totals(problem: PlainScan) -> KernelBody:
    lowering = _Chains(problem)
    lowering.total()
    return lowering.finished()


def lower_scan(problem: PlainScan) -> KernelBody:
    lowering = _Chains(problem)
    lowering.walk()
    return lowering.finished()


def lower_integral(problem: PlainScan) -> KernelBody:
    lowering = _Bands(problem)
    lowering.walk()
    return lowering.finished()


class _Chains:
    def __init__(self, problem: PlainScan) -> None:
        self.scan, self.schedule, self.parameters, limits = problem
        schedule, signature = self.schedule, self.parameters.signature
        self.builder = builder = Builder(is_readable=True)
        self.interleave = signature.variant.interleave
        self.monoid = side_by_side(self.scan.monoid, self.interleave)
        self.line, self.place = ("column", "row") if schedule.down else ("row", "column")
        """What a chain is, and what a position in it is."""
        self.place = "at" if schedule.is_alone else self.place
        shape, tasks = (schedule.along, schedule.side), f"{self.line.upper()}S"
        self.team = Team(builder, self.monoid, limits, shape, tasks, "y" if schedule.down else "x")
        self.items = count_of(builder, "ITEMS" if schedule.most_pieces else "BAND", schedule.items)
        is_product = 1 not in (schedule.along, schedule.items)
        tile = build.mul(self.team.size, self.items)
        self.tile = builder.constant("TILE", tile) if is_product else tile
        self.scratch: list[Buffer] = []
        rows = named_size(builder, "rows", signature.height)
        columns = named_size(builder, "columns", signature.width)
        self.length, self.across = (rows, columns) if schedule.down else (columns, rows)
        """The chains in one layer."""
        self.chains = build.mul(self.across, self.parameters.layers)
        groups = group_position(signature.index)
        bunch, self.piece = (build.const(0), groups[0]) if schedule.is_alone else groups[:2]
        self._locate(bunch)
        self._cut()

    def _locate(self, bunch: Expr) -> None:
        """Finds this team's chain. Teams past the last repeat its loads, and store nothing."""
        builder, schedule = self.builder, self.schedule
        chain = build.add(build.mul(bunch, self.team.count), self.team.number)
        name = "chain" if schedule.is_layered else self.line
        self.is_real = build.TRUE
        if schedule.side > 1 and schedule.along > 1:
            chain = builder.let("number", chain)
            self.is_real = builder.let("is_inside", build.lt(chain, self.chains))
            chain = build.minimum(chain, build.sub(self.chains, 1))
        self.chain = self.position = builder.let(name, chain)
        self.has_work = build.TRUE
        if schedule.side > 1 and schedule.along == 1:  # no barrier keeps spare threads waiting
            self.has_work = build.lt(self.chain, self.chains)
        number = build.const(0)
        if schedule.is_layered:
            number = build.quot(self.chain, self.across)
            self.position = builder.let(self.line, build.rem(self.chain, self.across))
        self.layer = enter_layer(builder, self.parameters.signature, number)

    def _cut(self) -> None:
        builder, most = self.builder, self.schedule.most_pieces
        self.start, self.end, self.span = build.const(0), self.length, self.tile
        if most == 1:
            return
        if most:
            builder.comment("Each threadgroup takes one piece. A longer input has longer pieces.")
            step = build.mul(builder.constant("MAX_PIECES", most), self.tile)
            tiles = build.add(build.quot(build.sub(self.length, 1), step), 1)
            self.span = builder.let("span", build.mul(tiles, self.tile))
        self.piece = builder.let("piece" if most else "band", self.piece)
        self.start = builder.let("start", build.mul(self.piece, self.span))
        self.end = builder.let("end", build.minimum(build.add(self.start, self.span), self.length))

    def finished(self) -> KernelBody:
        scratch = *self.scratch, *self.team.scratch
        return KernelBody(self.builder.body, scratch, threadgroup=self.team.threadgroup)

    def array(self, name: str, space: Space, *shape: Expr) -> Elements:
        array = Elements(self.builder, self.monoid, name, space, shape)
        self.scratch += array.buffers
        return array

    # Device memory.

    def _pixel(self, group: Group, position: Expr, at: Expr) -> GpuSinglePhase:
        y, x = (at, position) if self.schedule.down else (position, at)
        x, shape = build.mul(x, self.interleave), Block(1, self.interleave)
        pixel = GpuSinglePhase(group, self.parameters.signature, self.layer, y, x, shape)
        return pixel.known_inside()

    def load(self, at: Expr, position: Expr | None = None) -> MonoidElement:
        pixel = self._pixel(self.scan.prologue, position or self.position, at)
        return pixel_element(self.monoid, pixel.values())

    def _load_clamped(self, at: Expr) -> MonoidElement:
        """Past the end the last pixel repeats, as nothing that is stored comes after it."""
        return self.load(self.builder.let(self.place, build.minimum(at, build.sub(self.end, 1))))

    def _store(self, at: Expr, total: MonoidElement) -> None:
        builder, variables = self.builder, self.scan.variables
        assert self.scan.epilogue is not None
        at = builder.let(self.place, at)
        in_piece = build.lt(at, self.end) if self.schedule.tile > 1 else build.TRUE
        with builder.when(build.bit_and(self.is_real, in_piece)):
            bindings = {
                name: [build.cast(each, name.dtype) for each in total[plane :: len(variables)]]
                for plane, name in enumerate(variables)
            }
            self._pixel(self.scan.epilogue, self.position, at).store(builder, bindings)

    @property
    def totals(self) -> StoredElements:
        assert self.parameters.totals is not None
        return StoredElements(self.parameters.totals, self.monoid)

    def _in_totals(self, piece: Expr) -> Expr:
        is_alone = self.schedule.is_alone
        return piece if is_alone else build.add(build.mul(piece, self.chains), self.chain)

    def _add_up(
        self, total: Total, name: str, bounds: tuple[Expr, Expr, Expr], element_at: ElementAt
    ) -> None:
        with self.builder.loop(name, *self.team.share_of(*bounds)) as at:
            total.append(element_at(at))

    # The kernels.

    def total(self) -> None:
        builder, team = self.builder, self.team
        with builder.when(self.has_work):
            is_band = not self.schedule.most_pieces
            builder.comment(
                "Sum one column of a band of rows."
                if is_band
                else "Each thread adds up its share of the piece."
            )
            total = Total(builder, self.monoid, "total")
            self._add_up(total, self.place, (self.start, self.end, self.span), self.load)
            element = team.reduce(total, keeps_order=False)
            with builder.when(build.bit_and(self.is_real, team.is_first)):
                builder.add(*self.totals.stores(self._in_totals(self.piece), element))

    def walk(self) -> None:
        builder = self.builder
        with builder.when(self.has_work):
            is_cut = self.schedule.most_pieces > 1
            if is_cut:
                builder.comment("Start from the total of the pieces before this one.")
            carry = Total(builder, self.monoid, "carry")
            if is_cut:
                bounds = build.const(0), self.piece, self.piece
                self._add_up(carry, "earlier", bounds, lambda at: self.totals[self._in_totals(at)])
                self.team.reduce_for_all(carry)
            if self.schedule.along == 1:
                self._walk_alone(carry)
                return
            whole = "piece" if is_cut else "array" if self.schedule.is_alone else self.line
            builder.comment(f"Walk the {whole} a tile at a time, and carry its total along.")
            with builder.loop("first", self.start, self.end, self.tile) as first:
                self.scan_tile(first, carry)

    def _walk_alone(self, carry: Total) -> None:
        """One thread has the whole chain."""
        with self.builder.loop(self.place, self.start, self.end) as at:
            if not self.scan.exclusive:
                carry.append(self.load(at))
            self._store(at, carry.value)
            if self.scan.exclusive:
                carry.append(self.load(at))

    def _running(self, element_at: ElementAt) -> tuple[Elements, Total]:
        """Scans this thread's items. Returns their running totals, and the total of them all."""
        builder = self.builder
        running = self.array("running", "thread", self.items)
        total = Total(builder, self.monoid, "total")
        with builder.loop("i", 0, self.items, unrolled=True) as item:
            if self.scan.exclusive:
                running.store(item, total.value)
            total.append(element_at(item))
            if not self.scan.exclusive:
                running.store(item, total.value)
        return running, total

    def scan_tile(self, first: Expr, carry: Total) -> None:
        if self.schedule.is_staged:
            self._through_memory(first, carry)
            return
        builder, team = self.builder, self.team
        builder.comment(f"Each thread scans a run of its {self.line} by itself.")
        mine = builder.let("mine", build.add(first, build.mul(team.member, self.items)))
        running, total = self._running(lambda item: self._load_clamped(build.add(mine, item)))
        if team.passes_through_memory:
            builder.add(BARRIER)
        before = team.scan(total, carry)
        builder.comment("Add what came before the run, and store it.")
        with builder.loop("i", 0, self.items, unrolled=True) as item:
            self._store(build.add(mine, item), self.monoid(before, running[item]))

    def _in_tile(self, slot: Expr, row: Expr | None = None) -> list[Expr]:
        return [row or self.team.number, slot] if self.schedule.side > 1 else [slot]

    def _strided(self, item: Expr) -> Expr:
        return self.builder.let(
            "slot", build.add(build.mul(item, self.team.size), self.team.member)
        )

    def fill(self, tile: Elements, first: Expr) -> None:
        self.builder.comment("Load a tile. Neighbouring threads read neighbouring values.")
        with self.builder.loop("i", 0, self.items, unrolled=True) as item:
            slot = self._strided(item)
            tile.store(self._in_tile(slot), self._load_clamped(build.add(first, slot)))

    def _through_memory(self, first: Expr, carry: Total) -> None:
        builder, team = self.builder, self.team
        tile = self.array("tile", "threadgroup", *self._in_tile(self.tile, team.count))
        self.fill(tile, first)
        builder.add(BARRIER)
        builder.comment("Each thread scans a run by itself. An odd length avoids bank conflicts.")
        mine = builder.let("mine", build.mul(team.member, self.items))
        running, total = self._running(lambda item: tile[self._in_tile(build.add(mine, item))])
        before = team.scan(total, carry)
        builder.comment("Add what came before the run, and store the tile as it was loaded.")
        with builder.loop("i", 0, self.items, unrolled=True) as item:
            tile.store(self._in_tile(build.add(mine, item)), self.monoid(before, running[item]))
        builder.add(BARRIER)
        with builder.loop("i", 0, self.items, unrolled=True) as item:
            slot = self._strided(item)
            self._store(build.add(first, slot), tile[self._in_tile(slot)])


class _Bands(_Chains):
    """An integral's last kernel. Its rows hold the sums of their columns so far."""

    def _locate(self, bunch: Expr) -> None:
        builder, signature = self.builder, self.parameters.signature
        self.number = build.const(0)
        if self.schedule.is_layered:
            bands = build.add(build.quot(build.sub(signature.height, 1), self.team.count), 1)
            bands = builder.let("bands", bands)
            self.number = builder.let("layer", build.quot(bunch, bands))
            bunch = build.rem(bunch, bands)
        self.band = builder.let("band", bunch)
        self.top = builder.let("top", build.mul(self.band, self.team.count))
        self.position = builder.let("row", build.add(self.top, self.team.number))
        self.is_real, self.has_work = build.lt(self.position, signature.height), build.TRUE
        self.layer = enter_layer(builder, signature, self.number)

    def walk(self) -> None:
        self.builder.comment("Walk the band a tile at a time, and carry each row's total along.")
        carry = Total(self.builder, self.monoid, "carry")
        with self.builder.loop("first", self.start, self.end, self.tile) as first:
            self._through_memory(first, carry)
            self.builder.add(BARRIER)

    def fill(self, tile: Elements, first: Expr) -> None:
        builder, team, signature = self.builder, self.team, self.parameters.signature
        builder.comment("Load a tile: each column's sum above the band, continued down the band.")
        thread = build.add(build.mul(team.number, team.size), team.member)
        with builder.loop("slot", thread, self.tile, build.mul(team.count, team.size)) as slot:
            last = build.sub(signature.width, 1)
            column = builder.let("column", build.minimum(build.add(first, slot), last))
            chain = build.add(build.mul(self.number, signature.width), column)
            columns = build.mul(signature.width, self.parameters.layers)
            above = self.totals[build.add(build.mul(self.band, columns), chain)]
            total = Total(builder, self.monoid, "column_sum", above)
            with builder.loop("i", 0, team.count, unrolled=True) as row:
                y = build.minimum(build.add(self.top, row), build.sub(signature.height, 1))
                total.append(self.load(column, builder.let("y", y)))
                tile.store((row, slot), total.value)
