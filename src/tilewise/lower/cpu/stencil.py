"""A group of stencils on the CPU.

One task is a strip of rows of one column of tiles. It walks down `step` rows at a time, and at
each step every phase adds its next rows to a ring of line buffers for the later phases to read.
The inner loops have no border logic: rows are found through small tables, and the columns past
the edge are filled in once a row has been computed.
"""

from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.counts import round_up
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Break, Buffer, If, Kernel, Prefetch, Statement, Store
from tilewise.ir.limits import CACHE_LINE, CpuLimits
from tilewise.ir.stages import Access, Image, Mode
from tilewise.lower.blocks import BlockEvaluator, enter_layer, loaded_as, rank_of
from tilewise.lower.borders import fold, fold_element
from tilewise.lower.builder import Builder, task_position
from tilewise.lower.cpu.cells import Cells, StepSink
from tilewise.lower.cpu.shuffles import deinterleave, interleave, load_spaced, ramp
from tilewise.lower.cpu.tables import Tables
from tilewise.lower.folding import Place
from tilewise.lower.signature import Signature, stored_type
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import halo_of, union
from tilewise.schedule.schedules import Block, CpuSchedule
from tilewise.schedule.tabulation import ENTRY

STRIP_ROWS = build.variable("strip_rows", I32)
"""The last parameter of every CPU kernel."""
_ROWS_GATHERED = 8
"""How far down a gather is taken to reach. Most stay near their own pixel."""


class _Ring(NamedTuple):
    rows: int
    pitch: int
    origin: int
    """Where in a row the tile's first column lies."""


def lower(group: Group, schedule: CpuSchedule, signature: Signature, limits: CpuLimits) -> Kernel:
    return _Lowering(group, schedule, signature, limits).kernel()


class _Lowering:
    def __init__(
        self, group: Group, schedule: CpuSchedule, signature: Signature, limits: CpuLimits
    ) -> None:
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
        self.builder = builder = Builder(fenced=True)
        self.tabulated = Tables(limits)
        across, down, layer = task_position(signature.index)
        self.layer = enter_layer(builder, signature, layer)
        # A last tile or strip that is less than a block moves back, and overlaps its neighbour.
        left = own_left = build.mul(across, schedule.tile_width)
        right = build.minimum(build.add(left, schedule.tile_width), signature.row_length)
        if not schedule.masked:
            left = build.minimum(left, build.sub(signature.row_length, self.widest_block))
        rows = build.cast(STRIP_ROWS, signature.index)
        bottom = build.minimum(build.mul(build.add(down, 1), rows), signature.height)
        top = build.minimum(build.mul(down, rows), build.sub(signature.height, schedule.step))
        self.left, self.right = builder.let("left", left), builder.let("right", right)
        self.top, self.bottom = builder.let("top", top), builder.let("bottom", bottom)
        self.sink: StepSink | None = None
        if group.sink:  # it leaves the overlaps to the neighbours
            span = builder.let("own_left", own_left), self.right
            cells = Cells(builder, group, signature, limits, self.layer, span, schedule.tile_width)
            width = schedule.tile_width + self.widest_block
            shape, top = Block(schedule.step, width), build.mul(down, rows)
            self.sink = StepSink(cells, group.outputs[-1], shape, top, self.left)
            self.scratch += self.sink.scratch

    def _ring(self, phase: Phase) -> _Ring:
        margin, lanes = self.margins[phase], self.schedule.lanes
        oldest = max(
            halo.top - self.margins[consumer].bottom
            for consumer, halo in self.group.consumers[phase].items()
        )
        origin = round_up(margin.left + 2 * self.widest_block, lanes * self.schedule.stride)
        pitch = origin + self.schedule.tile_width + margin.right + 2 * self.widest_block
        # An odd number of cache lines, so that the rows of a column fall in different sets.
        unit = 16 * self.schedule.stride
        pitch = (round_up(pitch, unit) // unit | 1) * unit
        return _Ring(self.schedule.step + margin.bottom + oldest, pitch, origin)

    def place_in_line(self, phase: Phase, column: Expr, offset: Expr) -> Expr:
        """Where the element at `column + offset` of the tile lies: a line is `stride` runs."""
        ring, stride = self.rings[phase], self.schedule.stride
        varying, constant = build.split_constant(build.cast(offset, column.dtype))
        whole, rest = divmod(constant + ring.origin, stride)
        if stride == 1:
            return build.add(build.add(column, varying or 0), whole)
        # From the line's start, so that it is not negative and divides cheaply.
        element = build.add(build.add(column, varying or 0), rest + ring.origin // stride * stride)
        index, run = build.floor_divmod(build.maximum(element, 0), stride)
        start = build.add(build.mul(run, ring.pitch // stride), index)
        return build.add(start, whole - ring.origin // stride)

    def kernel(self) -> Kernel:
        builder, step, phases = self.builder, self.schedule.step, self.group.phases
        warm_up = round_up(max(margin.rows for margin in self.margins.values()), step)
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
                    self._step(phase, block, first, y)
                    if self.sink and phase is phases[-1]:
                        self.sink.take(first)
        parameters = (*self.signature.parameters, STRIP_ROWS)
        scratch, filling = (
            (*self.scratch, *self.tabulated.buffers.values()),
            self.tabulated.filling(),
        )
        return Kernel(self.group.name, parameters, scratch, (1, 1, 1), filling.body + builder.body)

    def _step(self, phase: Phase, block: Block, first: Expr, y: Expr) -> None:
        """Computes `step` rows of `phase` from row `first` on."""
        builder, signature = self.builder, self.signature
        preamble: list[Statement] = []
        tables = _RowTables(self, phase, first, preamble)
        loops: list[Statement] = []
        with builder.inside(loops), builder.loop("row", 0, self.schedule.step, block.rows) as row:
            margin, width = self.margins[phase], block.columns * self.schedule.lanes
            start = build.sub(self.left, round_up(margin.left, self.schedule.lanes))
            stop = build.add(self.right, margin.right)
            # A tile of whole cells may not be whole blocks.
            end = self.right if self.sink and phase not in self.rings else signature.row_length
            last_fit = None if self.schedule.masked else build.sub(end, width)

            def block_at(x: Expr, beyond: Expr | int) -> None:
                x = builder.let("x", x if last_fit is None else build.minimum(x, last_fit))
                column = builder.let("column", build.sub(build.add(x, beyond), self.left))
                evaluator = _Block(self, phase, tables, row, x, column)
                evaluator.emit(block, self._prefetches(evaluator, block, y))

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
        builder, signature = self.builder, self.signature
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

        def place(name: str, element: Expr) -> Expr:
            column = build.sub(element, self.left)
            return builder.let(name, self.place_in_line(phase, column, build.const(0)))

        for begin, end in sides:
            with builder.loop("outside", begin, end) as outside:
                for image in (each for each in phase.images if each in self.group.borders):
                    border, lines = self.group.borders[image], self.lines[image]
                    source = fold_element(outside, signature.width, self.interleave, border.mode)
                    source = place("source", build.clamp(source, start, build.sub(stop, 1)))
                    target = place("target", outside)
                    with builder.loop("row", 0, self.schedule.step) as row:
                        base = builder.let("base", tables.offset(phase, None, row))
                        value = kernel.load(lines, build.add(base, source))
                        if border.mode == "constant":
                            value = build.const(border.cval, lines.dtype)
                        builder.add(Store(lines, build.add(base, target), value))

    def _prefetches(self, at: "_Block", block: Block, y: Expr) -> list[Prefetch]:
        """Asks for the next step's share of each array while this step's arithmetic runs."""
        group, signature = self.group, self.signature
        # Outputs are fetched by the first phase that computes and inputs by the last, so that
        # memory is busy throughout.
        busy = [phase for phase in group.phases if not phase.is_copy] or group.phases
        wanted: dict[tuple[Image, int], int] = {}
        if at.phase is busy[0]:
            lead = -self.schedule.step if busy[1:] else 0
            wanted = {(each, c): lead for each in group.stored for c in range(each.planes)}
        for phase in group.phases if at.phase is busy[-1] else ():
            for read in (each for each in phase.reads if not each.attr.image.values):
                key = read.attr.image, read.attr.channel
                below = read.args[1].bounds[1] if read.op == "read" else _ROWS_GATHERED
                lead = self.margins[phase].bottom + below
                wanted[key] = max(wanted.get(key, lead), lead)
        hints = []
        for (image, channel), lead in wanted.items():
            array = signature.arrays[image]
            step = array.form.step or array.form.spacing
            if not step or (channel and abs(step) > 1) or signature.rank == 1:
                continue
            start = at.plane_start(image, channel, self.layer.depth)
            start = build.add(start, build.mul(at.x, step))
            row = build.add(
                build.add(y, build.cast(at.row, signature.index)), lead + self.schedule.step
            )
            index = build.add(start, build.mul(row, array.row))
            elements = block.columns * self.schedule.lanes * abs(step)
            for _ in range(block.rows):
                for offset in range(0, elements, CACHE_LINE // array.buffer.dtype.size):
                    hints.append(Prefetch(array.buffer, build.add(index, offset)))
                index = build.add(index, array.row)
        return hints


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
        self.stride = owner.schedule.stride if phase.reads_tiles else 1
        self.parts: dict[tuple[Image, Expr], list[list[Expr]]] = {}
        self.sideways = {read.attr for read in phase.array_reads if halo_of(read).columns}

    def element_at(self, offset: Expr | int) -> Expr:
        return build.add(
            super().element_at(offset), ramp(self.lanes, self.signature.index, self.stride)
        )

    def tabulated(self, formula: Expr, count: int, entry: Expr) -> Expr:
        return self.owner.tabulated.look_up(formula, count, build.spread(entry, self.lanes))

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

    def _mask(self, step: int, vector: int) -> Expr | None:
        """Which lanes of the block's `vector`th run of elements lie within the row."""
        if not self.owner.schedule.masked:
            return None
        room = build.mul(build.sub(self.signature.row_length, self.x), step)
        return build.lt(ramp(self.lanes, room.dtype), build.sub(room, vector * self.lanes))

    def _line_index(self, source: Phase, mode: Mode | None, row: Expr, element: Expr) -> Expr:
        start = self.tables.offset(source, mode, build.add(self.row, row))
        return build.add(start, self.owner.place_in_line(source, self.column, element))

    def _array_index(
        self,
        image: Image,
        channel: int,
        mode: Mode | None,
        depth: Expr,
        row: Expr,
        element: Expr,
        first_lane: bool = False,
    ) -> Expr:
        array = self.signature.arrays[image]
        along = (
            super().element_at(element)
            if array.form.step or first_lane
            else self.element_at(element)
        )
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
            step, column = array.form.step, element.attr % self.stride
            if array.form.spacing and self.stride == 1 and not self.owner.schedule.masked:
                index = self._array_index(image, access.channel, mode, z, row, element, True)
                loaded = load_spaced(array.buffer, index, array.form.spacing, self.lanes)
            elif step is None:
                index = self._array_index(image, access.channel, mode, z, row, element)
                loaded = kernel.load(array.buffer, index, mask=self._mask(1, 0))
            else:
                channel, ways = (access.channel if step == 1 else 0), step * self.stride
                index = self._array_index(image, channel, mode, z, row, build.sub(element, column))
                if (image, index) not in self.parts:  # once for all channels
                    runs = [
                        kernel.load(
                            array.buffer,
                            build.add(index, n * self.lanes),
                            self.lanes,
                            mask=self._mask(step, n),
                        )
                        for n in range(ways)
                    ]
                    self.parts[image, index] = deinterleave(runs, ways)
                (loaded,) = self.parts[image, index][column * step + access.channel - channel]
        first_row, first_element = rank_of(row, element)
        self.ranks[loaded] = (
            (first_row, first_element)
            if self.phase.halo.rows
            else (first_element * (self.stride > 1), 0)
        )
        return self.padded(access, loaded_as(loaded, image.dtype, dtype), inside)

    def emit(self, block: Block, hints: list[Prefetch]) -> None:
        spacing = self.lanes if self.stride == 1 else 1
        places = [(r, c * spacing) for r in range(block.rows) for c in range(block.columns)]
        values = iter(self.evaluate(places, {ENTRY: [self.owner.tabulated.entry] * len(places)}))
        is_staged = self.phase in self.owner.rings
        stores = []
        unstored = self.group.outputs[len(self.group.stored) :]
        for image in self.phase.images if is_staged else (*self.group.stored, *unstored):
            dtype = stored_type(image.dtype)
            planes = [
                [build.spread(build.cast(v, dtype), self.lanes) for v in next(values)]
                for _ in range(image.planes)
            ]
            for row in range(block.rows):
                runs = [plane[row * block.columns :][: block.columns] for plane in planes]
                store = self._line_stores if is_staged else self._array_stores
                if not is_staged and image not in self.group.stored:
                    store = self._sink_stores
                stores += store(image, build.const(row), runs)
        # Spread through the arithmetic: a burst of them would stall it.
        moments = sorted(self.ranks.values()) or [()]
        for place, hint in enumerate(hints):
            self.ranks[hint.index] = moments[place * len(moments) // len(hints)]
        self.owner.builder.add(*stores, *hints, ranks=self.ranks, names=self.names)

    def _line_stores(self, image: Image, row: Expr, planes: list[list[Expr]]) -> list[Store]:
        stride = self.owner.schedule.stride
        runs = (
            [[each] for each in planes[0]] if self.stride > 1 else deinterleave(planes[0], stride)
        )
        return [
            Store(
                self.owner.lines[image],
                self._line_index(
                    self.phase, None, row, build.const(first + n * part.lanes * stride)
                ),
                part,
            )
            for first, run in enumerate(runs)
            for n, part in enumerate(run)
        ]

    def _sink_stores(self, image: Image, row: Expr, planes: list[list[Expr]]) -> list[Store]:
        assert self.owner.sink is not None
        row = build.cast(build.add(self.row, row), self.column.dtype)
        starts = range(0, len(planes[0]), self.stride)
        runs = [[v for at in starts for v in interleave(p[at : at + self.stride])] for p in planes]
        return self.owner.sink.stores(row, self.column, runs)

    def _array_stores(self, image: Image, row: Expr, planes: list[list[Expr]]) -> list[Store]:
        array = self.signature.arrays[image]
        step, stores = array.form.step or 1, []
        # The columns that between them fill a run of memory; a scatter takes any one.
        together = self.stride if array.form.step else 1
        spacing = self.lanes if self.stride == 1 else 1
        for channel, mixed in enumerate([planes] if step > 1 else [[each] for each in planes]):
            for column in range(0, len(planes[0]), together):
                element = build.const(column * spacing)
                index = self._array_index(image, channel, None, self.layer.depth, row, element)
                vectors = [plane[column + each] for each in range(together) for plane in mixed]
                stores += [
                    Store(array.buffer, build.add(index, n * self.lanes), run, self._mask(step, n))
                    for n, run in enumerate(interleave(vectors))
                ]
        return stores
