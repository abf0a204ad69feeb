"""Lowers a group of stencils as a person would write it, for an export.

Threads and tiles have two axes, and a tile holds a pixel's channels together. A cell of a tile that
lies past the image's edge is computed at the position that the border maps it to, so no code is
only for edges. Where a thread takes several pixels, that is a loop.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import COLUMN, ROW, Access, Border, Image, Mode
from tilewise.ir.kernel import Barrier, Let, PixelLoop, Store
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.blocks import BlockEvaluator, Inside, Planes, enter_layer, loaded_as
from tilewise.lower.borders import map_border
from tilewise.lower.builder import Array, Builder, KernelBody, task_position, thread_position
from tilewise.lower.gpu.plain_window import SlidingWindow, sliding_reads
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import Halo, union
from tilewise.schedule.plain import PlainSchedule
from tilewise.schedule.regions import tile_type
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits

_LANES = 4
_LONGEST = 1 << 30
"""A bound on positions."""
_ONE = Block(1, 1)


class Place(NamedTuple):
    """Where a pixel lies along one axis."""

    position: Expr
    """In the image."""
    cell: Expr
    """In its phase's tile, counting the halo."""
    is_inside: bool


class _Span(NamedTuple):
    """The cells of a phase's tile along one axis."""

    start: Expr
    """The position of the first in the image."""
    length: Expr


def lower(
    group: Group, schedule: PlainSchedule, signature: Signature, limits: GpuLimits, is_drawn: bool
) -> KernelBody:
    """With `is_drawn`, the kernel runs for the image's pixels and no others."""
    tiling = PlainTiling(group, signature, limits, schedule.threads, schedule.tile)
    builder, run = tiling.builder, schedule.pixels[-1]
    tiling.stage(schedule.pixels[:-1])
    if tiling.arrays:
        builder.comment(f"Each thread computes {_in_words(run)} from the tile.")
    elif run != _ONE:
        builder.comment(f"Each thread computes {_in_words(run)}, whose windows overlap.")
    first = tiling.first_of_run(run)
    extents = signature.height, signature.row_length
    is_inside = [build.lt(each.position, n) for each, n in zip(first, extents, strict=True)]
    wanted = build.TRUE if is_drawn else build.all_of(is_inside[::-1])
    with builder.when(wanted), tiling.each_of_run(run, *first) as (y, x):
        pixel = tiling.pixel(group.phases[-1], y, x)
        values = pixel.values()
        with builder.when(build.all_of(pixel.in_image().values())):
            pixel.store(group.destinations, values)
    return tiling.body()


def _in_words(run: Block) -> str:
    if run == _ONE:
        return "one pixel"
    return f"{max(run)} pixels of a {'column' if run.rows > 1 else 'row'}"


class PlainTiling:
    """A threadgroup's tile of the image, and its tiles of the staged phases."""

    def __init__(
        self, group: Group, signature: Signature, limits: GpuLimits, threads: Block, tile: Block
    ) -> None:
        self.group, self.signature, self.limits = group, signature, limits
        self.threads, self.tile = threads, tile
        self.interleave = signature.variant.interleave
        self.builder = builder = Builder(is_readable=True)
        self.arrays: dict[Image, tuple[Array, int]] = {}
        """The tile of each staged image, and which lane of its elements."""
        self.windows: dict[Image, tuple[SlidingWindow, Expr]] = {}
        """Within a run, the window on each array that has one, and how far it has slid."""
        self._registers: list[Array] = []
        across, down = (
            node("builtin", I32, attr=("group", axis, _LONGEST // length))
            for axis, length in enumerate(tile[::-1])
        )
        is_row = group.rank == 1
        self.size = (
            build.const(1) if is_row else builder.constant("TILE_H", tile.rows),
            builder.constant("TILE_W", tile.columns),
        )
        self.left = builder.let("tile_x", build.mul(across, self.size[1]))
        self.top = builder.let(
            "tile_y", build.const(0) if is_row else build.mul(down, self.size[0])
        )
        self.local = (
            build.const(0) if is_row else thread_position(1, threads.rows),
            thread_position(0, threads.columns),
        )
        self.layer = enter_layer(builder, signature, task_position(I32)[2])

    def body(self) -> KernelBody:
        arrays = *(array for array, _ in self.arrays.values()), *self._registers
        scratch = tuple(dict.fromkeys(each.buffer for each in arrays))
        shape = self.threads.columns, self.threads.rows, 1
        return KernelBody(self.builder.body, scratch, threadgroup=shape)

    def margin(self, phase: Phase) -> Halo:
        return self.group.margins[phase].in_elements(self.interleave)

    def pixel(self, phase: Phase, y: Place, x: Place) -> "PlainPixel":
        return PlainPixel(self, phase, y, x)

    # The last phase.

    def first_of_run(self, run: Block) -> tuple[Place, Place]:
        """Where this thread's run of the last phase starts. The caller tests that it is inside."""
        let, lengths = self.builder.let, [self._length_of(run, axis) for axis in (0, 1)]
        column = let("column", build.mul(self.local[1], lengths[1]))
        row = let("row", build.mul(self.local[0], lengths[0]))

        def place(axis: int, origin: Expr, cell: Expr) -> Place:
            in_grid = node("builtin", I32, attr=("grid", 1 - axis, _LONGEST // run[axis]))
            is_in_tile = self.arrays or not (axis or self.group.rank > 1)
            found = build.add(origin, cell) if is_in_tile else build.mul(in_grid, lengths[axis])
            return Place(let("first_" * (run[axis] > 1) + "yx"[axis], found), cell, True)

        x = place(1, self.left, column)
        return place(0, self.top, row), x

    def _length_of(self, run: Block, axis: int, phase: Phase | None = None) -> Expr:
        if run[axis] == 1:
            return build.const(1)
        return self.builder.constant(self._prefix(phase, True) + "RUN", run[axis])

    @contextlib.contextmanager
    def each_of_run(
        self, run: Block, y: Place, x: Place, phase: Phase | None = None, slides: bool = True
    ) -> Iterator[tuple[Place, Place]]:
        """Loops over the pixels of the run that starts at `y` and `x`.

        It `slides` unless the caller moves some of them to other rows.
        """
        if run == _ONE:
            yield y, x
            return
        builder, axis, places = self.builder, int(run.columns > 1), [y, x]
        step = build.variable("n", I32, bounds=(0, run[axis] - 1))
        length = self._length_of(run, axis, phase)
        if slides and not axis:
            windows = self._load_windows(phase or self.group.phases[-1], length, y, x)
            self.windows = {each.image: (each, step) for each in windows}
        loop = PixelLoop(step, build.const(0), length, build.const(1))
        builder.body.append(loop)
        with builder.inside(loop.body):
            position = builder.let("yx"[axis], build.add(places[axis].position, step))
            places[axis] = Place(position, build.add(places[axis].cell, step), False)
            yield places[0], places[1]
        self.windows = {}

    def _load_windows(self, phase: Phase, run: Expr, y: Place, x: Place) -> Iterator[SlidingWindow]:
        def read(access: Access, dtype: DType, row: Expr) -> Expr:
            pixel, zero = self.pixel(phase, Place(row, y.cell, False), x), build.const(0)
            return pixel.read(access, dtype, zero, zero, zero)

        arrays = self.signature.arrays
        reads = [each for each in phase.array_reads if not arrays[each.attr.image].pattern.period]
        for alike in sliding_reads(reads):
            window = SlidingWindow(self.builder, phase, alike, run)
            window.load(y.position, read)
            self._registers.append(window.array)
            yield window

    # The staged phases.

    def stage(self, runs: Sequence[Block] = ()) -> None:
        """Fills the tile of each phase but the last, in `runs` or a cell at a time."""
        for phase, run in itertools.zip_longest(self.group.phases[:-1], runs, fillvalue=_ONE):
            assert isinstance(phase, Phase) and isinstance(run, Block)
            spans = self._spans(phase)
            by_border: dict[Border | None, list[Image]] = {}
            for image in phase.images:
                by_border.setdefault(self.group.borders.get(image), []).append(image)
            for border, images in by_border.items():
                self._fill(phase, images, border, spans, run)
            self.builder.add(Barrier())

    def _prefix(self, phase: Phase | None, is_needed: bool = False) -> str:
        """What tells a staged phase's constants from the others'."""
        if phase is None or not (is_needed or len(self.group.phases) > 2):
            return ""
        return f"{phase.images[0].name.upper()}_"

    def _spans(self, phase: Phase) -> tuple[_Span, _Span]:
        constant, margin, prefix = self.builder.constant, self.margin(phase), self._prefix(phase)

        def span(origin: Expr, size: Expr, before: int, after: int, letters: str) -> _Span:
            if not (before or after):
                return _Span(origin, size)
            is_alone = len({*margin} - {0}) == 1
            name = f"{prefix}HALO" + f"_{letters[0]}" * (not is_alone)
            halo = constant(name, before) if before else build.const(0)
            both = build.mul(halo, 2) if before == after else build.add(halo, after)
            length = constant(f"{prefix}SPAN_{letters[1]}", build.add(size, both))
            return _Span(build.sub(origin, halo), length)

        down = span(self.top, self.size[0], margin.top, margin.bottom, "YH")
        return down, span(self.left, self.size[1], margin.left, margin.right, "XW")

    def declare(self, images: Sequence[Image], shape: Sequence[Expr]) -> list[Array]:
        """Gives each stage a tile, with up to four of its channels in an element."""
        tiles = []
        for (name, dtype), alike in itertools.groupby(images, lambda e: (e.name, e.dtype)):
            held = tile_type(dtype if self.limits.has_narrow_types else dtype.arithmetic)
            channels, lanes = [*alike], 1 if held.size == 8 else _LANES
            for first in range(0, len(channels), lanes):
                together = channels[first : first + lanes]
                tile = self.builder.array(f"{name}_tile", held, "threadgroup", shape, len(together))
                self.arrays |= {image: (tile, lane) for lane, image in enumerate(together)}
                tiles.append(tile)
        return tiles

    @contextlib.contextmanager
    def _each_run(self, phase: Phase, spans: Sequence[_Span], run: Block) -> Iterator[list[Expr]]:
        """Shares the runs of a tile among the threads. Yields where each begins."""
        builder, axes = self.builder, [0, 1]
        if run == _ONE:
            with contextlib.ExitStack() as loops:
                yield [
                    loops.enter_context(self._strided(axis, spans[axis].length)) for axis in axes
                ]
            return
        lengths = [self._length_of(run, axis, phase) for axis in axes]
        down, across = (
            build.const(1)
            if span.length.bounds == length.bounds
            else build.quot(span.length, length)
            for span, length in zip(spans, lengths, strict=True)
        )
        thread = build.add(build.mul(self.local[0], self.threads.columns), self.local[1])
        thread, count = builder.let("thread_index", thread), build.mul(down, across)
        threads = builder.constant("THREADS", self.threads.rows * self.threads.columns)
        is_one_row = down.op == "const"
        with builder.loop("column" if is_one_row else "run", thread, count, threads) as number:
            row = build.const(0) if is_one_row else build.quot(number, across)
            column = number if is_one_row else build.rem(number, across)
            column = builder.let("column", build.mul(column, lengths[1]))
            yield [builder.let("row", build.mul(row, lengths[0])), column]

    @contextlib.contextmanager
    def _strided(self, axis: int, length: Expr) -> Iterator[Expr]:
        name, threads = ("row", "column")[axis], self.threads[axis]
        if length.bounds[0] == threads:
            yield self.builder.let(name, self.local[axis])
            return
        step = self.size[axis] if self.tile[axis] == threads else threads
        with self.builder.loop(name, self.local[axis], length, step) as cell:
            yield cell

    def _fill(
        self,
        phase: Phase,
        images: Sequence[Image],
        border: Border | None,
        spans: Sequence[_Span],
        run: Block,
    ) -> None:
        builder, signature = self.builder, self.signature
        tiles = self.declare(images, [each.length for each in spans][self.group.rank == 1 :])
        reach = union(self.group.consumers[phase].values())
        modes = [
            border.along(axis) if border and far and axis not in phase.periodic else None
            for axis, far in ((ROW, reach.rows), (COLUMN, reach.columns))
        ]
        builder.comment(_describe(phase, images, run, border if any(reach) else None))

        def mapped(axis: int, place: Place) -> Place:
            """The pixel that stands for a cell, if the cell is read past the edge."""
            mode, start = modes[axis], spans[axis].start
            if mode is None or mode == "constant":
                return place
            position = _map_along(axis, signature, place.position, mode)
            if phase.reads_tiles and mode != "nearest":  # no pixel reads a cell that this moves
                position = build.maximum(position, start)
            position = builder.let("yx"[axis], position)
            cell = builder.let(f"source_{('row', 'column')[axis]}", build.sub(position, start))
            return Place(position, cell, True)

        def placed(axis: int, cell: Expr) -> Place:
            position = build.add(spans[axis].start, cell)
            if run[axis] > 1:
                return Place(position, cell, False)
            if modes[axis] in (None, "constant"):
                is_known = self.group.rank == 1 and not axis
                return Place(builder.let("yx"[axis], position), cell, is_known)
            return mapped(axis, Place(position, cell, False))

        with self._each_run(phase, spans, run) as cells:
            x, y = placed(1, cells[1]), placed(0, cells[0])
            with self.each_of_run(run, y, x, phase, modes[0] in (None, "constant")) as found:
                places = [mapped(a, e) if run[a] > 1 else e for a, e in enumerate(found)]
                cells = [e.cell if run[a] > 1 else cells[a] for a, e in enumerate(found)]
                pixel = self.pixel(phase, *places)
                values = iter(pixel.values(images))
                inside = [e for a, e in pixel.in_image().items() if modes[a - ROW] == "constant"]
                stores = []
                for tile in tiles:
                    dtype, lanes = tile.buffer.dtype, []
                    for image in (each for each in images if self.arrays[each][0] is tile):
                        value = build.cast(next(values)[0], dtype)
                        if border and inside:
                            outside = signature.border_value(border, tile_type(image.dtype))
                            outside = build.cast(outside, dtype)
                            value = build.select(build.all_of(inside), value, outside)
                        lanes.append(value)
                    stores.append(tile.store(cells[self.group.rank == 1 :], kernel.vector(*lanes)))
                builder.add(*stores)


_PAST_THE_EDGE: dict[Mode, str] = {
    "nearest": "the edge repeats",
    "reflect": "the image is reflected",
    "mirror": "the image is mirrored",
    "wrap": "the image wraps round",
    "constant": "there is a constant",
}


def _describe(phase: Phase, images: Sequence[Image], run: Block, border: Border | None) -> str:
    names = " and ".join(dict.fromkeys(each.name for each in images))
    text = f"{'Load' if phase.is_copy else 'Compute'} a tile of {names} and its halo"
    text += "." if run == _ONE else f", {_in_words(run)} to a thread."
    if border and isinstance(border.mode, str):
        return f"{text} Past the edge, {_PAST_THE_EDGE[border.along(ROW)]}."
    return text


def _border(position: Expr, extent: Expr, mode: Mode) -> Expr:
    """Kept whole until it is printed, so that no simplification makes two of them differ."""
    if extent.op == "const" or position.op == "const":
        return map_border(position, extent, mode)
    mode = "nearest" if mode == "constant" else mode
    return node("border", position.dtype, (position, extent), mode)


def _map_along(axis: int, signature: Signature, position: Expr, mode: Mode) -> Expr:
    """Maps a row (`axis` 0) or an element of one (1) into the image."""
    if not axis:
        return _border(position, signature.height, mode)
    interleave = signature.variant.interleave
    pixel, channel = build.floor_divmod(position, interleave)
    return build.add(build.mul(_border(pixel, signature.width, mode), interleave), channel)


def _narrowest(value: Expr) -> Expr:
    """`value` before it was widened for arithmetic, which a store would only undo."""
    if value.op != "cast" or value.args[0].dtype.arithmetic is not value.dtype:
        return value
    return value.args[0]


class PlainPixel(BlockEvaluator):
    """One pixel of a phase."""

    def __init__(self, tiling: PlainTiling, phase: Phase, y: Place, x: Place) -> None:
        super().__init__(
            tiling.group, phase, tiling.signature, tiling.layer, y.position, x.position
        )
        self.tiling, self.places = tiling, (y, x)
        self._map_gathered = functools.cache(_border)

    def values(self, images: Sequence[Image] = ()) -> Planes:
        """Computes each channel of `images`, or of all the phase's. Returns them image by image."""
        found = iter(self.evaluate([(0, 0)]))
        planes = {image: [next(found)[0] for _ in image.values] for image in self.phase.images}
        held: dict[Expr, Expr] = {}
        for image in images or self.phase.images:
            for value in map(_narrowest, planes[image]):
                name = self.names.get(value, "result")
                held.setdefault(value, build.variable(name, value.dtype, bounds=value.bounds))
        in_order = dict.fromkeys(self.group.names.values())  # as the user wrote them
        written = {name: number for number, name in enumerate(in_order)}
        ranks = {each: (written[name],) for each, name in self.names.items() if not each.scopes}
        lets = (Let(held[each], each) for each in held)
        self.tiling.builder.add(*lets, ranks=ranks, names=self.names)
        return [
            [build.cast(held[_narrowest(each)], each.dtype) for each in planes[image]]
            for image in images or self.phase.images
        ]

    def store(self, destinations: Sequence[Image], values: Planes) -> None:
        """Stores this pixel, which is inside the image."""
        stores = []
        for image, channels in zip(destinations, values, strict=True):
            array = self.signature.arrays[image]
            for channel, value in enumerate(channels):
                start = self.plane_start(image, channel, self.layer.depth)
                index = array.index(start, build.const(0), self.y, self.x)
                stores.append(Store(array.buffer, index, build.cast(value, array.buffer.dtype)))
        self.tiling.builder.add(*stores)

    def in_image(self) -> Inside:
        """For each axis on which it is in doubt, whether the pixel lies inside the image."""
        axes = zip(self.in_plane(self.y, self.x).items(), self.places, strict=True)
        return {axis: test for (axis, test), place in axes if not place.is_inside}

    def is_needed(self, position: BlockPosition) -> Expr:
        tests = self.in_image().items()
        return build.all_of(test for axis, test in tests if axis not in self.phase.periodic)

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        if access.image.values:
            return self._from_tile(access.image, dtype, row, element)
        if access.image in self.tiling.windows:
            window, step = self.tiling.windows[access.image]
            return window.read(access, build.add(step, row))
        z, inside = self.depth_at(access, depth)
        # A centre read is mapped as its neighbours are, so that a run's pixels share its load.
        others = (each.attr for each in self.phase.array_reads if each.attr.image is access.image)
        mapped = next((each for each in (access, *others) if each.border), access)
        y, inside[ROW] = self._along(0, row, self.mode_of(mapped, ROW))
        x, inside[COLUMN] = self._along(1, element, self.mode_of(mapped, COLUMN))
        return self.padded(access, self.load_element(access, dtype, z, y, x), inside)

    def _from_tile(self, image: Image, dtype: DType, row: Expr, element: Expr) -> Expr:
        tiling, (y, x) = self.tiling, self.places
        tile, lane = tiling.arrays[image]
        theirs, ours = tiling.margin(self.group.phase_of[image]), tiling.margin(self.phase)
        row = build.add(build.add(y.cell, row), theirs.top - ours.top)
        column = build.add(build.add(x.cell, element), theirs.left - ours.left)
        value = kernel.lane(tile[(row, column)[self.group.rank == 1 :]], lane)
        return loaded_as(value, image.dtype, dtype)

    def _along(self, axis: int, offset: Expr, mode: Mode) -> tuple[Expr, Expr]:
        """The position that stands for the one at `offset`, and whether that is inside."""
        place, (low, high) = self.places[axis], offset.bounds
        position = build.add(place.position, offset)
        extent = (self.signature.height, self.signature.row_length)[axis]
        may_be_before = not (place.is_inside and low >= 0)
        may_be_after = not (place.is_inside and high <= 0)
        tests = [build.le(0, position)] * may_be_before
        tests += [build.lt(position, extent)] * may_be_after
        # Only pixels inside the image count, and one step from those, a reflection is the edge.
        # All offsets are mapped alike, or the pixels of a run could not share their loads.
        reach = max(self.phase.halo[2 * axis : 2 * axis + 2])
        is_near = reach <= (mode == "reflect") and axis + ROW not in self.phase.periodic
        is_clamped = is_near or mode in ("nearest", "constant")
        if tests and (not is_clamped or (axis and self.interleave > 1)):
            return _map_along(axis, self.signature, position, mode), build.all_of(tests)
        if not place.is_inside:
            return _border(position, extent, "nearest"), build.all_of(tests)
        position = build.maximum(position, 0) if may_be_before else position
        position = build.minimum(position, build.sub(extent, 1)) if may_be_after else position
        return position, build.all_of(tests)
