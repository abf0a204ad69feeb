"""Lowers a group of stencils for the CPU, as a sliding window over line buffers.

One task is a strip of rows of one column of tiles. It walks down `step` rows at a time, and at
each step every phase adds its next rows to a ring of line buffers for the later phases to read.
The inner loops have no border logic: rows are found through small tables, and the columns past
the edge are filled in once a row has been computed. A narrow window reads its input in place, and
the vector at each end of a row is then peeled from the loop.
"""

from typing import NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN, ROW, Image
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Assign, Break, Buffer, If, Prefetch, Statement, Store
from tilewise.lower.blocks import enter_layer
from tilewise.lower.borders import map_border, map_element
from tilewise.lower.builder import Builder, KernelBody, task_position
from tilewise.lower.cpu.block import CpuBlock, RowTables
from tilewise.lower.cpu.lookup_tables import LookupTables
from tilewise.lower.cpu.tile_reduce import CpuCellReducer, StepBuffer
from tilewise.lower.signature import Signature, stored_type
from tilewise.schedule.cpu import reads_in_place
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import union
from tilewise.schedule.schedules import Block, CpuSchedule
from tilewise.targets.limits import CACHE_LINE, CpuLimits

STRIP_ROWS = build.variable("strip_rows", I32)
"""The last parameter of every CPU kernel."""
_ROWS_GATHERED = 8
"""How far down a gather is taken to reach. Most stay near their own pixel."""


class _LineBuffer(NamedTuple):
    """The layout of a phase's circular line buffer."""

    rows: int
    pitch: int
    origin: int
    """Where in a row the tile's first column lies."""


def lower(
    group: Group, schedule: CpuSchedule, signature: Signature, limits: CpuLimits
) -> KernelBody:
    return Strip(group, schedule, signature, limits).kernel()


class Strip:
    """Builds one task's code: its loops, line buffers and prefetches."""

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
        self.tabulated = LookupTables(limits)
        across, down, layer = task_position(signature.index)
        self.layer = enter_layer(builder, signature, layer)
        # A last tile or strip that is less than a block moves back, and overlaps its neighbour.
        left = unshifted_left = build.mul(across, schedule.tile_width)
        right = build.minimum(build.add(left, schedule.tile_width), signature.row_length)
        if not schedule.masked:
            left = build.minimum(left, build.sub(signature.row_length, self.widest_block))
        rows = build.cast(STRIP_ROWS, signature.index)
        bottom = build.minimum(build.mul(build.add(down, 1), rows), signature.height)
        top = build.minimum(build.mul(down, rows), build.sub(signature.height, schedule.step))
        self.left, self.right = builder.let("left", left), builder.let("right", right)
        self.top, self.bottom = builder.let("top", top), builder.let("bottom", bottom)
        self.reduction: StepBuffer | None = None
        if group.reduction:  # the reduction leaves the overlaps to the neighbours
            span = builder.let("own_left", unshifted_left), self.right
            cells = CpuCellReducer(
                builder, group, signature, limits, self.layer, span, schedule.tile_width
            )
            width = schedule.tile_width + self.widest_block
            shape, top = Block(schedule.step, width), build.mul(down, rows)
            self.reduction = StepBuffer(cells, group.outputs[-1], shape, top, self.left)
            self.scratch += self.reduction.scratch

    def _ring(self, phase: Phase) -> _LineBuffer:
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
        return _LineBuffer(self.schedule.step + margin.bottom + oldest, pitch, origin)

    def index_in_line(self, phase: Phase, column: Expr, offset: Expr) -> Expr:
        """The index, within its line, of the tile's element `column + offset`.

        A line is stored as `stride` runs, so that strided lanes are adjacent in memory.
        """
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

    def kernel(self) -> KernelBody:
        builder, step, phases = self.builder, self.schedule.step, self.group.phases
        warm_up = round_up(max(margin.rows for margin in self.margins.values()), step)
        with builder.loop("y", build.sub(self.top, warm_up), self.bottom, step) as y:
            y = builder.let("y", build.minimum(y, build.sub(self.bottom, step)))
            for phase, block in zip(phases, self.schedule.blocks, strict=True):
                margin = self.margins[phase]
                first = builder.let("first", build.add(y, margin.bottom))
                end = build.add(first, step)
                wanted = [build.lt(build.sub(self.top, margin.top), end)]
                if ROW not in phase.periodic:
                    wanted += [build.lt(0, end), build.lt(first, self.signature.height)]
                with builder.when(build.all_of(wanted)):
                    self._step(phase, block, first, y)
                    if self.reduction and phase is phases[-1]:
                        self.reduction.take(first)
        scratch = (*self.scratch, *self.tabulated.buffers.values())
        body = self.tabulated.filling().body + builder.body
        return KernelBody(body, scratch)

    def _step(self, phase: Phase, block: Block, first: Expr, y: Expr) -> None:
        """Computes `step` rows of `phase` from row `first` on."""
        builder, signature = self.builder, self.signature
        preamble: list[Statement] = []
        tables = RowTables(self, phase, first, preamble)
        loops: list[Statement] = []
        with builder.inside(loops), builder.loop("row", 0, self.schedule.step, block.rows) as row:
            margin, width = self.margins[phase], block.columns * self.schedule.lanes
            start = build.sub(self.left, round_up(margin.left, self.schedule.lanes))
            stop = build.add(self.right, margin.right)
            # A tile of whole cells may not be whole blocks.
            end = self.right if self.reduction and phase not in self.rings else signature.row_length
            rim = self.schedule.lanes * reads_in_place(phase)
            last_fit = None if self.schedule.masked else build.sub(end, width + rim)

            def block_at(x: Expr, beyond: Expr | int) -> None:
                x = builder.let("x", x if last_fit is None else build.minimum(x, last_fit))
                column = builder.let("column", build.sub(build.add(x, beyond), self.left))
                evaluator = CpuBlock(self, phase, tables, row, x, column)
                evaluator.emit(block, self._prefetches(evaluator, block, y))

            def vector_at_end(side: int, x: Expr, is_wanted: Expr) -> None:
                with builder.when(is_wanted):
                    column = builder.let("column", build.sub(x, self.left))
                    CpuBlock(self, phase, tables, row, x, column, side).emit(
                        Block(block.rows, 1), []
                    )

            if COLUMN in phase.periodic:
                virtual = builder.mutable("virtual", start)
                with builder.forever():
                    builder.add(If(build.le(stop, virtual), [Break()]))
                    x = builder.let("x", map_border(virtual, signature.row_length, "wrap"))
                    block_at(x, build.sub(virtual, x))
                    advance = build.minimum(build.sub(signature.row_length, x), width)
                    builder.add(Assign(virtual, build.add(virtual, advance)))
            else:
                inner_end = build.sub(signature.row_length, rim)
                if rim:
                    vector_at_end(-1, build.const(0, signature.index), build.lt(start, rim))
                ends = build.maximum(start, rim), build.minimum(stop, inner_end)
                with builder.loop("x", *ends, width) as x:
                    block_at(x, 0)
                if rim:
                    vector_at_end(1, inner_end, build.lt(inner_end, stop))
        with builder.inside(loops):
            if phase in self.rings and COLUMN not in phase.periodic:
                self._fill_border(phase, tables)
        builder.body.extend(preamble + loops)

    def _fill_border(self, phase: Phase, tables: RowTables) -> None:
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

        def line_index(name: str, element: Expr) -> Expr:
            column = build.sub(element, self.left)
            return builder.let(name, self.index_in_line(phase, column, build.const(0)))

        for begin, end in sides:
            with builder.loop("outside", begin, end) as outside:
                for image in (each for each in phase.images if each in self.group.borders):
                    border, lines = self.group.borders[image], self.lines[image]
                    mode = border.along(COLUMN)
                    source = map_element(outside, signature.width, self.interleave, mode)
                    source = line_index("source", build.clamp(source, start, build.sub(stop, 1)))
                    destination = line_index("target", outside)
                    with builder.loop("row", 0, self.schedule.step) as row:
                        base = builder.let("base", tables.offset(phase, None, row))
                        value = kernel.load(lines, build.add(base, source))
                        if mode == "constant":
                            value = signature.border_value(border, lines.dtype)
                        builder.add(Store(lines, build.add(base, destination), value))

    def _prefetches(self, at: CpuBlock, block: Block, y: Expr) -> list[Prefetch]:
        """Prefetches the next step's share of each array while this step's arithmetic runs."""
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
            step = array.pattern.step or array.pattern.spacing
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
