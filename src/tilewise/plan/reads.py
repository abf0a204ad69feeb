"""Resolving what the stages of one grid read from elsewhere: memory, other grids and sizes."""

import dataclasses
import math
from collections.abc import Sequence

from tilewise.dtypes import I32, I64, DType
from tilewise.errors import ArgumentError
from tilewise.ir import build, graph
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import (
    AXES,
    BATCH,
    CHANNEL,
    Access,
    Axis,
    Border,
    Graph,
    Image,
    Mode,
    Shape,
    Table,
    Uniform,
    copy_of,
)
from tilewise.ir.shapes import Shapes, changed
from tilewise.ir.traverse import redirected
from tilewise.plan.buffers import Buffers
from tilewise.plan.materialize import MaterializedStages
from tilewise.plan.placements import packed

LONGEST_32_BIT_AXIS = 1 << 30
EXTENT_NAMES = ("depth", "height", "width", "channels", "batch")


class Producer(Buffers):
    """The part of a planner that puts images in memory."""

    materialized: MaterializedStages

    def materialize(self, image: Image) -> Image:
        raise NotImplementedError

    def in_memory(self, image: Image) -> Image:
        """Like `materialize`, but the array may be a view that starts anywhere in its buffer."""
        return self.materialize(image)

    def compute_into(self, images: Sequence[Image], arrays: Sequence[Image]) -> None:
        raise NotImplementedError


def in_border(position: Expr, extent: Expr, mode: Mode) -> tuple[Expr, Expr]:
    """The position inside `extent` that stands for `position`, and whether that is no constant."""
    if position.dtype is not extent.dtype:
        position, extent = build.cast(position, I64), build.cast(extent, I64)
    mapped = node("border", position.dtype, (position, extent), mode)
    return mapped, build.eq(mapped, position) if mode == "constant" else build.TRUE


def of_empty_image(read: Expr, shapes: Shapes) -> Expr:
    """The value of a read of an image without pixels: that of a constant border."""
    image, border = read.attr.image, read.attr.border
    empty = (axis for axis, extent in enumerate(shapes(image)) if extent == 0)
    if border and all(border.along(axis) == "constant" for axis in empty):
        value: Expr = border.value(read.dtype)
        return value
    raise ArgumentError(f"{image.name} has no pixel to read: its shape is {shapes.in_order(image)}")


class ReadResolver:
    """Rewrites stages of one grid to read from memory what is there, or is on another grid."""

    def __init__(self, producer: Producer, grid: Shape, is_stencil: bool) -> None:
        self._buffers, self._shapes, self._grid = producer, producer.shapes, grid
        self._materialized, self._is_stencil = producer.materialized, is_stencil
        self._pixel_tables: dict[Image, Table] = {}
        self._sizes: dict[object, Expr] = {}
        self._unbatched: dict[tuple[Image, tuple[int, ...]], Image] = {}
        self._counted: dict[int, Image] = {}

    def graph_of(self, images: Sequence[Image]) -> Graph:
        graph, became = self._buffers.graph, dict[Expr, Expr]()
        stages = [each if each.values else copy_of(each) for each in images]
        outputs = self._materialized.rewritten(stages, self._grid, self.rule, became)
        names = {new: graph.names[old] for old, new in became.items() if old in graph.names}
        return dataclasses.replace(graph, outputs=outputs, names=names)

    def rule(self, expr: Expr) -> Expr:
        if expr.is_read:
            return self._read(expr)
        if expr.op == "table" and expr.attr.image:
            self._fill(expr.attr)
        elif expr.op == "position" and expr.attr.number >= BATCH:
            return build.cast(self._sample(expr), expr.dtype)
        elif expr.op == "extent":
            axis = expr.attr.number
            extent = self._shapes.like(expr.attr.like)[axis]
            if axis not in AXES or extent != self._grid[axis]:
                return self._buffers.add_uniform(Uniform("extent", expr.dtype, expr.bounds), extent)
        return expr

    def _read(self, read: Expr) -> Expr:
        access = read.attr
        source = self._buffers.in_memory(access.image)
        if read.op == "read_at" and not self._materialized.can_fuse(read, self._grid):
            return self._gather(read, source)
        is_one_pixel = all(extent == 1 for extent in self._shapes.grid(source))
        is_on_grid = self._materialized.is_on_grid(source, self._grid)
        if is_one_pixel and not is_on_grid and not access.border and self._is_packed(source):
            return node("table", read.dtype, (build.const(access.channel),), self._as_table(source))
        return redirected(read, source)

    def _size(
        self, name: str, owner: object, value: int, dtype: DType, least: int | None = 1
    ) -> Expr:
        """A uniform that follows from the shapes. `owner` tells apart those of one name."""
        if (key := (name, owner, dtype)) not in self._sizes:
            bounds = None if least is None else (least, dtype.limits[1] // 2)
            self._sizes[key] = self._buffers.add_uniform(Uniform(name, dtype, bounds), value)
        return self._sizes[key]

    def _sample(self, position: Expr) -> Expr:
        """The position on a batch axis. A kernel that may reorder its axes reads it from memory."""
        axis, grid, dtype = position.attr.number, self._grid, position.dtype
        if grid[axis] == 1:
            return build.const(0, dtype)
        if not self._is_stencil:
            if axis not in self._counted:
                self._counted[axis] = Image("samples", dtype, None, (position,))
                line = changed((1,) * len(grid), {axis: grid[axis]})
                self._shapes.note(self._counted[axis], line)
            array = self._buffers.materialize(self._counted[axis])
            return graph.read(Access(array, 0, None), dtype)
        number = node("position", dtype, attr=Axis(BATCH, position.bounds))
        if (inner := math.prod(grid[axis + 1 :])) != 1:
            number = build.quot(number, self._size("inner_samples", axis, inner, dtype))
        if math.prod(grid[BATCH:axis]) != 1:
            number = build.rem(number, self._size("samples", axis, grid[axis], dtype))
        return number

    def _gather(self, read: Expr, source: Image) -> Expr:
        """A read of an array with extents of its own, with the border mapped in its positions."""
        access: Access = read.attr
        shape, border = self._shapes(access.image), access.border
        assert border is not None
        if 0 in shape:
            return of_empty_image(read, self._shapes)
        mapped, inside = list(read.args), []
        for number, axis in enumerate(access.axes):
            if mapped[number].bounds != (0, 0):
                dtype = I32 if shape[axis] < LONGEST_32_BIT_AXIS else I64
                name = f"{source.name}_{EXTENT_NAMES[min(axis, BATCH)]}"
                extent = self._size(name, (source, axis), shape[axis], dtype)
                mapped[number], is_own = in_border(mapped[number], extent, border.along(axis))
                inside.append(is_own)
        value = self.mapped(build.with_args(read, tuple(mapped)), source)
        is_real = build.all_of(inside)
        return (
            value
            if is_real is build.TRUE
            else build.select(is_real, value, border.value(read.dtype))
        )

    def mapped(self, read: Expr, source: Image) -> Expr:
        """A "mapped" read of the array `source`, from one whose positions lie inside it."""
        access, offset = read.attr, build.const(0)
        if access.batch:
            placement = self._buffers.placement(source)
            dtype = I32 if placement.span < LONGEST_32_BIT_AXIS else I64
            offset = build.const(0, dtype)
            for axis, position in zip(access.batch, read.args[CHANNEL:], strict=True):
                name, stride = f"{source.name}_sample_stride", placement.strides[axis]
                step = self._size(name, (source, axis), stride, dtype, None)
                offset = build.add(offset, build.mul(build.cast(position, dtype), step))
            source = self._first_sample(source, access.batch)
        planned = Access(source, access.channel, Border("nearest"), "mapped")
        return node("read_at", read.dtype, (*read.args[:CHANNEL], offset), planned)

    def _first_sample(self, array: Image, axes: tuple[int, ...]) -> Image:
        """A view of `array` that does not move along the batch `axes`."""
        if (array, axes) not in self._unbatched:
            placement = self._buffers.placement(array)
            strides = changed(placement.strides, dict.fromkeys(axes, 0))
            view = self._unbatched[array, axes] = Image(array.name, array.dtype, array.channels)
            self._buffers.view(view, array, placement._replace(strides=strides))
        return self._unbatched[array, axes]

    def _is_packed(self, array: Image, axes: Sequence[int] = (CHANNEL,)) -> bool:
        placement = self._buffers.placement(array)
        return not placement.start and placement[:2] == packed(placement.shape, axes)[0][:2]

    def _as_table(self, array: Image) -> Table:
        """Returns a one-pixel array as a table, whose elements are the same for all lanes."""
        if array not in self._pixel_tables:
            table = Table(array.name, array.dtype, (build.const(array.planes),), by_value=False)
            self._pixel_tables[array] = table
            self._buffers.alias_table(table, array)
        return self._pixel_tables[array]

    def _fill(self, table: Table) -> None:
        """Gives a computed table a packed buffer that holds its image."""
        buffers, image = self._buffers, table.image
        assert image is not None
        if buffers.has_buffer(table):
            return
        if 0 in self._shapes(image):
            raise ArgumentError(
                f"the table {table.name} is empty: its shape is {self._shapes.in_order(image)}"
            )
        array = self._materialized.get(image)
        is_usable = buffers.has_buffer(array) and array.dtype is table.dtype
        if not (is_usable and self._is_packed(array, table.axes)):
            grid = self._shapes.grid(image)
            array = buffers.temporary(
                table.name, table.dtype, image.channels, grid, table.axes, is_buffer=True
            )
            self._buffers.compute_into([image], [array])
        buffers.alias_table(table, array)
