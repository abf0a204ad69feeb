"""A group of stencils on the CPU.

One task is a strip of rows of one column of tiles. It walks down `step` rows at a time, and at
each step every phase adds its next rows to a ring of line buffers for the later phases to read.
The inner loops have no border logic: rows are found through small tables, and the columns past
the edge are filled in once a row has been computed.
"""

from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Assign, Break, Buffer, If, Kernel, Prefetch, Statement, Store
from tilewise.ir.stages import Access, Image, Mode
from tilewise.lower.blocks import BlockEvaluator, Place, enter_layer, loaded_as, rank_of
from tilewise.lower.borders import fold, fold_element
from tilewise.lower.builder import Builder
from tilewise.lower.signature import Signature, stored_type
from tilewise.schedule.cost import work_of
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import halo_of, union
from tilewise.schedule.regions import round_up
from tilewise.schedule.schedules import Block, CpuSchedule

STRIP_ROWS = build.variable("strip_rows", I32)
"""The last parameter of every CPU kernel."""
_CACHE_LINE = 64


class _Ring(NamedTuple):
    rows: int
    pitch: int
    origin: int
    """Where in a row the tile's first column lies."""


def lower(group: Group, schedule: CpuSchedule, signature: Signature) -> Kernel:
    return _Lowering(group, schedule, signature).kernel()


class _Lowering:
    def __init__(self, group: Group, schedule: CpuSchedule, signature: Signature) -> None:
        self.group, self.schedule, self.signature = group, schedule, signature
        self.interleave = signature.variant.interleave
        self.margins = {p: m.in_elements(self.interleave) for p, m in group.margins.items()}
        self.widest_block = schedule.lanes * max(block.columns for block in schedule.blocks)
        self.rings = {phase: self._ring(phase) for phase in group.phases[:-1]}
        self.lines = {
            image: Buffer(
                image.name, stored_type(image.dtype), "threadgroup", ring.rows * ring.pitch
            )
            for phase, ring in self.rings.items()
            for image in phase.images
        }
        self.scratch = list(self.lines.values())
        self.builder = builder = Builder()
        across, down, layer = (
            node("builtin", signature.index, attr=("group", axis)) for axis in range(3)
        )
        self.layer = enter_layer(builder, signature, layer)
        # A last tile or strip that is less than a block moves back, and overlaps its neighbour.
        left = build.mul(across, schedule.tile_width)
        right = build.minimum(build.add(left, schedule.tile_width), signature.row_length)
        if not schedule.masked:
            left = build.minimum(left, build.sub(signature.row_length, self.widest_block))
        rows = build.cast(STRIP_ROWS, signature.index)
        bottom = build.minimum(build.mul(build.add(down, 1), rows), signature.height)
        top = build.minimum(build.mul(down, rows), build.sub(signature.height, schedule.step))
        self.left, self.right = builder.let("left", left), builder.let("right", right)
        self.top, self.bottom = builder.let("top", top), builder.let("bottom", bottom)

    def _ring(self, phase: Phase) -> _Ring:
        margin, lanes = self.margins[phase], self.schedule.lanes
        oldest = max(
            halo.top - self.margins[consumer].bottom
            for consumer, halo in self.group.consumers[phase].items()
        )
        origin = round_up(margin.left, lanes) + 2 * self.widest_block
        pitch = origin + self.schedule.tile_width + margin.right + 2 * self.widest_block
        # An odd number of cache lines, so that the rows of a column fall in different sets.
        pitch = (round_up(pitch, 16) // 16 | 1) * 16
        return _Ring(self.schedule.step + margin.bottom + oldest, pitch, origin)

    def kernel(self) -> Kernel:
        builder, step, phases = self.builder, self.schedule.step, self.group.phases
        warm_up = round_up(max(margin.rows for margin in self.margins.values()), step)
        busiest = max(reversed(phases), key=lambda phase: work_of(phase).operations)
        with builder.loop("y", build.sub(self.top, warm_up), self.bottom, step) as y:
            y = builder.let("y", build.minimum(y, build.sub(self.bottom, step)))
            for phase, block in zip(phases, self.schedule.blocks, strict=True):
                margin = self.margins[phase]
                first = builder.let("first", build.add(y, margin.bottom))
                end = build.add(first, step)
                wanted = [build.lt(build.sub(self.top, margin.top), end)]
                if not phase.periodic:
                    wanted += [build.lt(0, end), build.lt(first, self.signature.height)]
                with builder.when(build.all_of(wanted)):
                    self._step(phase, block, first, y if phase is busiest else None)
        parameters = (*self.signature.parameters, STRIP_ROWS)
        return Kernel(self.group.name, parameters, tuple(self.scratch), (1, 1, 1), builder.body)

    def _step(self, phase: Phase, block: Block, first: Expr, fetch_after: Expr | None) -> None:
        """Computes `step` rows of `phase` from row `first` on."""
        builder, signature = self.builder, self.signature
        preamble: list[Statement] = []
        tables = _RowTables(self, phase, first, preamble)
        loops: list[Statement] = []
        with builder.inside(loops), builder.loop("row", 0, self.schedule.step, block.rows) as row:
            margin, width = self.margins[phase], block.columns * self.schedule.lanes
            start = build.sub(self.left, round_up(margin.left, self.schedule.lanes))
            stop = build.add(self.right, margin.right)
            last_fit = None if self.schedule.masked else build.sub(signature.row_length, width)

            def block_at(x: Expr, beyond: Expr | int) -> None:
                x = builder.let("x", x if last_fit is None else build.minimum(x, last_fit))
                column = builder.let("column", build.sub(build.add(x, beyond), self.left))
                evaluator = _Block(self, phase, tables, row, x, column)
                if fetch_after is not None:
                    self._prefetch(evaluator, block, fetch_after)
                evaluator.emit(block)

            if phase.periodic:
                virtual = builder.mutable("virtual", start)
                with builder.forever():
                    builder.add(If(build.le(stop, virtual), [Break()]))
                    x = builder.let("x", fold(virtual, signature.row_length, "wrap"))
                    block_at(x, build.sub(virtual, x))
                    advance = build.minimum(build.sub(signature.row_length, x), width)
                    builder.add(Assign(virtual, build.add(virtual, advance)))
            else:
                stop = build.minimum(stop, signature.row_length)
                with builder.loop("x", build.maximum(start, 0), stop, width) as x:
                    block_at(x, 0)
        with builder.inside(loops):
            if phase in self.rings and not phase.periodic:
                self._fill_border(phase, tables)
        builder.body.extend(preamble + loops)

    def _fill_border(self, phase: Phase, tables: "_RowTables") -> None:
        builder, signature, ring = self.builder, self.signature, self.rings[phase]
        halo = union(self.group.consumers[phase].values()).in_elements(self.interleave)
        if not halo.columns:
            return
        start = build.sub(self.left, self.margins[phase].left)
        stop = build.add(self.right, self.margins[phase].right)
        length = signature.row_length
        sides = (
            (build.maximum(start, -halo.left), build.const(0, signature.index)),
            (length, build.minimum(stop, build.add(length, halo.right))),
        )
        origin = build.sub(ring.origin, self.left)
        for begin, end in sides:
            with builder.loop("outside", begin, end) as outside:
                for image in (each for each in phase.images if each in self.group.borders):
                    border, lines = self.group.borders[image], self.lines[image]
                    source = fold_element(outside, signature.width, self.interleave, border.mode)
                    source = builder.let("source", build.clamp(source, start, build.sub(stop, 1)))
                    with builder.loop("row", 0, self.schedule.step) as row:
                        base = builder.let(
                            "base", build.add(tables.offset(phase, None, row), origin)
                        )
                        value = kernel.load(lines, build.add(base, source))
                        if border.mode == "constant":
                            value = build.const(border.cval, lines.dtype)
                        builder.add(Store(lines, build.add(base, outside), value))

    def _prefetch(self, at: "_Block", block: Block, y: Expr) -> None:
        """Asks for the next step's share of each array while this step's arithmetic runs."""
        group, signature = self.group, self.signature
        wanted = {(target, c): 0 for target in group.targets for c in range(target.planes)}
        for phase in group.phases:
            for read in phase.array_reads:
                key = read.attr.image, read.attr.channel
                lead = self.margins[phase].bottom + read.args[1].bounds[1]
                wanted[key] = max(wanted.get(key, lead), lead)
        hints = []
        for (image, channel), lead in wanted.items():
            array = signature.arrays[image]
            if array.form.step is None or (channel and array.form.step > 1) or signature.rank == 1:
                continue
            start = at.plane_start(image, channel, self.layer.depth)
            start = build.add(start, build.mul(at.x, array.form.step))
            row = build.add(
                build.add(y, build.cast(at.row, signature.index)), lead + self.schedule.step
            )
            index = self.builder.let("ahead", build.add(start, build.mul(row, array.row)))
            elements = block.columns * self.schedule.lanes * array.form.step
            for _ in range(block.rows):
                for offset in range(0, elements, _CACHE_LINE // array.buffer.dtype.size):
                    hints.append(Prefetch(array.buffer, build.add(index, offset)))
                index = build.add(index, array.row)
        self.builder.add(*hints)


class _RowTables:
    """For one step of a phase, where each row that it touches starts, in a ring or an array."""

    def __init__(
        self, owner: _Lowering, phase: Phase, first: Expr, preamble: list[Statement]
    ) -> None:
        self.owner, self.phase, self.first, self.preamble = owner, phase, first, preamble
        self.tables: dict[tuple[Phase | Image, Mode | None], Buffer] = {}

    def offset(self, source: Phase | Image, mode: Mode | None, row: Expr) -> Expr:
        """Of the step's row `row`, folded by `mode` if there is one."""
        if (source, mode) not in self.tables:
            self.tables[source, mode] = self._fill(source, mode)
        return kernel.load(self.tables[source, mode], build.add(row, self.phase.halo.top))

    def _fill(self, source: Phase | Image, mode: Mode | None) -> Buffer:
        owner, halo = self.owner, self.phase.halo
        builder, signature = owner.builder, owner.signature
        table = Buffer("rows", signature.index, "threadgroup", owner.schedule.step + halo.rows)
        owner.scratch.append(table)
        with builder.inside(self.preamble), builder.loop("entry", 0, table.length) as entry:
            row = build.add(self.first, build.cast(build.sub(entry, halo.top), signature.index))
            row = builder.mutable("row", row)
            if mode is not None:
                with builder.when(build.invert(build.within(row, 0, signature.height))):
                    builder.add(Assign(row, fold(row, signature.height, mode)))
            if isinstance(source, Image):
                offset = build.mul(row, signature.arrays[source].row)
            else:
                ring = owner.rings[source]
                offset = build.mul(build.floor_divmod(row, ring.rows)[1], ring.pitch)
            builder.add(Store(table, entry, offset))
        return table


class _Block(BlockEvaluator):
    def __init__(
        self, owner: _Lowering, phase: Phase, tables: _RowTables, row: Expr, x: Expr, column: Expr
    ) -> None:
        y = build.add(tables.first, build.cast(row, owner.signature.index))
        super().__init__(owner.group, phase, owner.signature, owner.layer, y, x)
        self.owner, self.tables, self.row, self.column = owner, tables, row, column
        self.lanes = owner.schedule.lanes
        self.sideways = {read.attr for read in phase.array_reads if halo_of(read).columns}

    def _ramp(self, lanes: int) -> Expr:
        steps = tuple(build.const(lane, self.signature.index) for lane in range(lanes))
        return node("vector", self.signature.index, steps, lanes=lanes)

    def element_at(self, offset: Expr | int) -> Expr:
        return build.add(super().element_at(offset), self._ramp(self.lanes))

    def is_needed(self, place: Place) -> Expr:
        owner, margin = self.owner, self.owner.margins[self.phase]
        y, x = self.row_at(place[0]), self.element_at(place[1])
        column = build.add(build.sub(x, self.x), self.column)
        width = build.add(build.sub(owner.right, owner.left), margin.right)
        inside = [
            build.within(
                y, build.sub(owner.top, margin.top), build.add(owner.bottom, margin.bottom)
            ),
            build.within(column, -margin.left, width),
            build.lt(x, self.signature.row_length),
        ]
        if not self.phase.periodic:
            inside.append(build.within(y, 0, self.signature.height))
        return build.all_of(inside)

    def _mask(self, element: Expr | int, step: int) -> Expr | None:
        """Which of `lanes * step` values from `element` on lie within the row."""
        if not self.owner.schedule.masked:
            return None
        room = build.sub(self.signature.row_length, super().element_at(element))
        return build.lt(self._ramp(self.lanes * step), build.mul(room, step))

    def _line_index(self, source: Phase, mode: Mode | None, row: Expr, element: Expr) -> Expr:
        start = build.add(self.tables.offset(source, mode, build.add(self.row, row)), self.column)
        element = build.cast(element, self.signature.index)
        return build.add(start, build.add(element, self.owner.rings[source].origin))

    def _array_index(
        self, image: Image, channel: int, mode: Mode | None, depth: Expr, row: Expr, element: Expr
    ) -> Expr:
        array = self.signature.arrays[image]
        along = self.element_at(element) if array.form.step is None else super().element_at(element)
        start = build.add(self.plane_start(image, channel, depth), build.mul(along, array.column))
        return build.add(start, self.tables.offset(image, mode, build.add(self.row, row)))

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        image, mode = access.image, self.mode_of(access)
        inside = [build.within(self.row_at(row), 0, self.signature.height)]
        if image.values:
            source = self.group.phase_of[image]
            index = self._line_index(source, None if source.periodic else mode, row, element)
            loaded = kernel.load(self.owner.lines[image], index, self.lanes)
        elif access in self.sideways:
            return self.load_folded(access, dtype, depth, row, element)
        else:
            array = self.signature.arrays[image]
            z, deep_inside = self.depth_at(access, depth)
            inside += deep_inside
            step = array.form.step or 1
            channel = access.channel if step == 1 else 0
            index = self._array_index(image, channel, mode, z, row, element)
            loaded = kernel.load(
                array.buffer, index, self.lanes * step, mask=self._mask(element, step)
            )
            if step > 1:
                picks = tuple(range(access.channel, loaded.lanes, step))
                loaded = node("shuffle", loaded.dtype, (loaded,), picks, self.lanes)
        first_row, first_element = rank_of(row, element)
        self.ranks[loaded] = (first_row, first_element) if self.phase.halo.rows else (0, 0)
        return self.padded(access, loaded_as(loaded, image.dtype, dtype), inside)

    def emit(self, block: Block) -> None:
        places = [(r, c * self.lanes) for r in range(block.rows) for c in range(block.columns)]
        values = iter(self.evaluate(places))
        stores = []
        for place, image in enumerate(self.phase.images):
            planes = [next(values) for _ in image.values]
            for (row, element), channels in zip(places, zip(*planes, strict=True), strict=True):
                target = image if self.phase in self.owner.rings else self.group.targets[place]
                stores += self._stores(target, build.const(row), build.const(element), channels)
        self.owner.builder.add(*stores, ranks=self.ranks, names=self.names)

    def _stores(
        self, image: Image, row: Expr, element: Expr, channels: tuple[Expr, ...]
    ) -> list[Store]:
        vectors = [self._vector(build.cast(each, stored_type(image.dtype))) for each in channels]
        if image.values:
            index = self._line_index(self.phase, None, row, element)
            return [Store(self.owner.lines[image], index, vectors[0])]
        array = self.signature.arrays[image]
        step = array.form.step or 1
        if step > 1:
            picks = tuple(c * self.lanes + lane for lane in range(self.lanes) for c in range(step))
            vectors = [node("shuffle", vectors[0].dtype, tuple(vectors), picks, len(picks))]
        return [
            Store(
                array.buffer,
                self._array_index(image, channel, None, self.layer.depth, row, element),
                vector,
                self._mask(element, step),
            )
            for channel, vector in enumerate(vectors)
        ]

    def _vector(self, value: Expr) -> Expr:
        return value if value.lanes > 1 else node("splat", value.dtype, (value,), lanes=self.lanes)
