"""A sweep on a GPU with a thread to a column, and its rows as a loop: the form that is exported.

Each row passes through threadgroup memory, with one barrier. The rows wait for one another but
their inputs do not, so those of the next batch of rows are in flight while one is computed.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Access, Image
from tilewise.ir.kernel import Assign, Barrier, Break, Let, Space
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.builder import Array, Builder, KernelBody
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.sweep.common import BAND, Band, Recurrence
from tilewise.ops.sweep.schedule import PlainSweep
from tilewise.ops.sweep.trace import name_of
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block

_MOST_LANES = 4


class Form(NamedTuple):
    is_readable: bool
    is_whole: bool
    """Whether one launch takes every row."""
    keeps_last_row: bool


class _Pixel(GpuSinglePhase):
    """A pixel that is inside the image, though its neighbours need not be."""

    is_real = build.TRUE
    """Whether the thread is for this pixel. One past the image's edge only keeps in step."""

    def is_needed(self, position: BlockPosition) -> Expr:
        return self.is_real

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        if row.bounds == element.bounds == (0, 0):
            return super().read(access, dtype, depth, row, element)
        return self.load_with_border(access, dtype, depth, row, element)


class _Carried(NamedTuple):
    """Planes of the row before that a thread holds in one variable."""

    name: str
    planes: range
    variable: Expr


def lower(
    recurrence: Recurrence, signature: Signature, schedule: PlainSweep, form: Form
) -> KernelBody:
    return _Lowering(recurrence, signature, schedule, form).kernel()


class _Lowering:
    def __init__(
        self, recurrence: Recurrence, signature: Signature, schedule: PlainSweep, form: Form
    ) -> None:
        self.recurrence, self.signature, self.form = recurrence, signature, form
        self.builder = builder = Builder(is_readable=form.is_readable)
        self.scratch: list[Array] = []
        self.has_halo = bool(recurrence.reach.columns)
        self.threads = builder.constant("SWEEP_THREADS", schedule.threads)
        self.batch_rows = builder.constant("BATCH_ROWS", schedule.batch_rows)
        sizes = (
            BAND,
            builder.constant("BAND_ROWS", schedule.band_rows),
            self.threads,
            build.const(0),
        )
        if self.has_halo:
            builder.comment("A threadgroup takes a strip of a band of rows, a thread to a column.")
            reach, rows = recurrence.reach.in_elements(signature.variant.interleave), sizes[1]
            halo = builder.constant("LEFT_HALO", build.mul(rows, reach.left))
            strip = build.sub(self.threads, build.mul(rows, reach.columns))
            sizes = BAND, rows, builder.constant("STRIP_W", strip), halo
        else:
            builder.comment("A thread takes one column, whose rows it computes in order.")
        if form.is_whole:
            sizes = build.const(0), signature.height, *sizes[2:]
        self.thread = thread_number(builder, schedule.threads)
        tile, _, layer = group_position(signature.index)
        self.band = band = Band(builder, signature, recurrence.reverse, tile, layer, sizes)
        x = build.add(band.origin, build.cast(self.thread, signature.index))
        self.x, self.is_inside, self.is_owner = builder.let("x", x), build.TRUE, build.TRUE
        if self.has_halo:
            builder.comment("The halo repeats other strips' work, so that no strip has to wait.")
            x, length = self.x, signature.row_length
            self.is_owner = builder.let("is_owner", build.within(x, band.left, band.right))
            self.is_inside = builder.let("is_inside", build.within(x, 0, length))
            self.x = builder.let("column", build.clamp(x, 0, build.sub(length, 1)))

    def kernel(self) -> KernelBody:
        builder, band, recurrence = self.builder, self.band, self.recurrence
        has_work = build.TRUE if self.has_halo else build.lt(self.x, self.signature.row_length)
        with builder.when(has_work):
            if not self.form.is_whole:
                builder.comment("Bands hand their last row on, through two rows in turn.")
            reads, writes = band.edge_rows(builder)
            carried = self._begin(reads)
            with self._each_row() as (row, inputs):
                self._take_row(row, carried, inputs)
            if self.form.keeps_last_row:
                builder.comment("Hand the last row on.")
                planes = [[value] for each in carried for value in _lanes_of(each.variable)]
                self._store(recurrence.edges, writes, planes)
        return KernelBody(builder.body, tuple(each.buffer for each in self.scratch))

    def _pixel(self, group: Group, y: Expr) -> GpuSinglePhase:
        pixel = _Pixel(group, self.signature, self.band.layer, y, self.x, Block(1, 1))
        pixel.is_real = self.is_inside
        return pixel.known_inside()

    def _values(self, group: Group, y: Expr) -> list[Expr]:
        return [value for (value,) in self._pixel(group, y).values()]

    def _array(self, name: str, like: Expr, space: Space, *shape: Expr | int) -> Array:
        self.scratch.append(self.builder.array(name, like.dtype, space, shape, like.lanes))
        return self.scratch[-1]

    def _in_vectors(self, count: int, dtype: DType) -> list[range]:
        """Cuts a pixel's `count` channels into runs that are held together."""
        is_vector = self.form.is_readable and dtype.size == 4 and count <= _MOST_LANES
        return [range(count)] if is_vector else [range(n, n + 1) for n in range(count)]

    def _begin(self, edge_row: Expr) -> list[_Carried]:
        """Declares the variables that hold the row before, and sets them for the band's first."""
        builder, band, recurrence = self.builder, self.band, self.recurrence
        firsts = self._values(recurrence.firsts, band.row(0))
        handed_on = self._values(recurrence.handed_on, edge_row)
        carried: list[_Carried] = []
        for edge, name in zip(recurrence.edges, recurrence.carried_names, strict=True):
            start = carried[-1].planes.stop if carried else 0
            for run in self._in_vectors(edge.planes, edge.dtype):
                planes = slice(start + run.start, start + run.stop)
                before = firsts[planes]
                if not self.form.is_whole:
                    last = builder.let(f"last_{name}", kernel.vector(*handed_on[planes]))
                    pairs = zip(before, _lanes_of(last), strict=True)
                    before = [build.select(band.is_first, *pair) for pair in pairs]
                variable = builder.mutable(name, kernel.vector(*before))
                carried.append(_Carried(name, range(planes.start, planes.stop), variable))
        return carried

    @contextlib.contextmanager
    def _each_row(self) -> Iterator[tuple[Expr, dict[Expr, Expr]]]:
        """Loops over the band. Yields the row's number, and the reads that are loaded already."""
        builder, band = self.builder, self.band
        if not self.recurrence.loads:
            with builder.loop("row", 0, band.rows) as row:
                yield row, {}
            return
        runs, step = self._loads_by_pixel(), build.cast(self.batch_rows, self.signature.index)
        loaded, coming = (
            [self._array_for(reads, suffix) for reads in runs] for suffix in ("batch", "ahead")
        )
        builder.comment("Inputs are loaded a batch of rows ahead, so that no row waits for memory.")
        self._load(runs, loaded, build.const(0, step.dtype))
        with builder.loop("batch", 0, band.rows, step) as batch:
            self._load(runs, coming, build.add(batch, step))
            with self._in_batch() as slot:
                row = builder.let("row", build.add(batch, build.cast(slot, batch.dtype)))
                with builder.when(build.le(band.rows, row)):
                    builder.add(Break())
                inputs = (
                    (read, kernel.lane(array[slot], lane))
                    for array, reads in zip(loaded, runs, strict=True)
                    for lane, read in enumerate(reads)
                )
                yield row, dict(inputs)
            with self._in_batch() as slot:
                builder.add(*(a.store(slot, b[slot]) for a, b in zip(loaded, coming, strict=True)))

    def _in_batch(self) -> contextlib.AbstractContextManager[Expr]:
        return self.builder.loop("i", 0, self.batch_rows, unrolled=True)

    def _loads_by_pixel(self) -> list[list[Expr]]:
        """The reads to load ahead, in runs of channels that are held together."""
        by_pixel: dict[tuple[object, ...], list[Expr]] = {}
        for read in sorted(self.recurrence.loads, key=lambda each: each.attr.channel):
            key = read.attr.image, read.attr.border, read.args, read.dtype
            by_pixel.setdefault(key, []).append(read)
        return [
            reads[run.start : run.stop]
            for reads in by_pixel.values()
            for run in self._in_vectors(len(reads), reads[0].dtype)
        ]

    def _array_for(self, reads: list[Expr], suffix: str) -> Array:
        name = f"{reads[0].attr.image.name}_{suffix}"
        return self._array(name, kernel.vector(*reads), "thread", self.batch_rows)

    def _load(self, runs: list[list[Expr]], arrays: list[Array], first: Expr) -> None:
        """Loads the batch that starts at the band's row `first`. Its last row stands for later."""
        images = [Image("input", reads[0].dtype, len(reads), tuple(reads)) for reads in runs]
        with self._in_batch() as slot:
            row = build.add(first, build.cast(slot, first.dtype))
            y = self.builder.let(
                "y", self.band.row(build.minimum(row, build.sub(self.band.rows, 1)))
            )
            values = iter(self._values(self.recurrence.part(images), y))
            pixels = [kernel.vector(*(next(values) for _ in reads)) for reads in runs]
            self.builder.add(*(a.store(slot, each) for a, each in zip(arrays, pixels, strict=True)))

    def _take_row(self, row: Expr, carried: list[_Carried], inputs: dict[Expr, Expr]) -> None:
        builder, recurrence = self.builder, self.recurrence
        side = build.cast(build.bit_and(row, 1), I32)
        bindings = inputs | self._neighbours(carried, self._share(carried, side), side)
        y = builder.let("y", self.band.row(row))
        pixel = self._pixel(recurrence.body, y)
        values = [v for (v,) in pixel.values({e: [value] for e, value in bindings.items()})]
        stored, kept = values[: -carried[-1].planes.stop], values[-carried[-1].planes.stop :]
        held = self._update(carried, stored, kept, pixel.names)
        self._store(recurrence.body.destinations, y, [[held[each]] for each in stored])

    def _share(self, carried: list[_Carried], side: Expr) -> dict[_Carried, Array]:
        """Shows the other threads what they read of the row before."""
        builder, recurrence = self.builder, self.recurrence
        seen = {plane for plane, offset in recurrence.neighbours.values() if offset}
        shared = {
            each: self._array(f"{each.name}_rows", each.variable, "threadgroup", 2, self.threads)
            for each in carried
            if seen.intersection(each.planes)
        }
        if shared:
            builder.comment("Share the row before. With two copies, one barrier is enough.")
            outside = self._values(recurrence.outsides, self.band.row(0))
            for each, array in shared.items():
                pairs = zip(_lanes_of(each.variable), each.planes, strict=True)
                value = [build.select(self.is_inside, one, outside[plane]) for one, plane in pairs]
                builder.add(array.store((side, self.thread), kernel.vector(*value)))
            builder.add(Barrier(threadgroup_only=True))
        return shared

    def _neighbours(
        self, carried: list[_Carried], shared: dict[_Carried, Array], side: Expr
    ) -> dict[Expr, Expr]:
        """The row before. The outermost threads take wrong values, which stay in the halo."""

        @functools.cache
        def thread_at(offset: int) -> Expr:
            there = build.add(self.thread, offset * self.signature.variant.interleave)
            last = build.sub(self.threads, 1)
            there = build.maximum(there, 0) if offset < 0 else build.minimum(there, last)
            return self.builder.let(f"{_side_of(offset)}_thread", there)

        @functools.cache
        def pixel_at(each: _Carried, offset: int) -> Expr:
            if not self.has_halo:
                return each.variable
            value = shared[each][side, thread_at(offset)] if offset else each.variable
            held = build.variable(f"{each.name}_{_side_of(offset)}", value.dtype, value.lanes)
            self.builder.add(Let(held, value))
            return held

        holders = {plane: (e, plane - e.planes.start) for e in carried for plane in e.planes}
        neighbours = sorted(self.recurrence.neighbours.items(), key=lambda item: item[1].offset)
        return {
            variable: kernel.lane(pixel_at(holders[plane][0], offset), holders[plane][1])
            for variable, (plane, offset) in neighbours
        }

    def _update(
        self, carried: list[_Carried], stored: list[Expr], kept: list[Expr], names: dict[Expr, str]
    ) -> dict[Expr, Expr]:
        """Computes a row, and replaces the row before. Returns what then holds each value."""
        held = {
            kept[plane]: kernel.lane(each.variable, lane)
            for each in carried
            for lane, plane in enumerate(each.planes)
        }
        lets = []
        for value in (each for each in stored if each not in held):
            names[value] = f"new_{name_of(value, names) or 'value'}"
            held[value] = build.variable(names[value], value.dtype, 1, value.bounds)
            lets.append(Let(held[value], value))
        updates = [_part(kept, each) for each in carried]
        # One variable can be assigned at once; of several, each may read the others' old values.
        if len(carried) > 1:
            new = [build.variable(f"new_{n}", v.dtype, v.lanes) for n, _, v in carried]
            lets += map(Let, new, updates)
            updates = new
            names |= {kept[plane]: f"new_{each.name}" for each in carried for plane in each.planes}
        else:
            names = {value: name for value, name in names.items() if value not in kept}
        self.builder.add(*lets, *map(Assign, (e.variable for e in carried), updates), names=names)
        return held

    def _store(self, destinations: Sequence[Image], y: Expr, planes: list[list[Expr]]) -> None:
        if destinations:
            with self.builder.when(self.is_owner):
                pixel = self._pixel(self.recurrence.storing(destinations), y)
                self.builder.add(*pixel.stores(planes))


def _side_of(offset: int) -> str:
    side = "left" if offset < 0 else "right" if offset else "above"
    return side + str(abs(offset)) * (abs(offset) > 1)


def _lanes_of(value: Expr) -> list[Expr]:
    return [kernel.lane(value, each) for each in range(value.lanes)]


def _part(values: Sequence[Expr], carried: _Carried) -> Expr:
    dtype = carried.variable.dtype
    return kernel.vector(*(build.cast(values[each], dtype) for each in carried.planes))
