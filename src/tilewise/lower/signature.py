"""A kernel's parameters, and addressing through them."""

from collections.abc import Callable
from dataclasses import dataclass

from tilewise.dtypes import BOOL, U8, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Border, Image, Table, Uniform
from tilewise.ir.kernel import Buffer, Parameter
from tilewise.schedule.geometry import AccessPattern, Geometry, Variant
from tilewise.schedule.groups import Group


class Pixels(Buffer):
    """An export's buffer of interleaved channels. It is indexed by coordinates, as a texture is."""


@dataclass(frozen=True)
class ArrayParameter:
    """An image in device memory, as a kernel sees it. Strides are in elements, or coordinates."""

    buffer: Buffer
    pattern: AccessPattern
    batch: tuple[Expr, ...]
    depth: Expr
    row: Expr
    column: Expr
    channel: Expr
    skew: Expr
    """How many elements into a 32-bit word the buffer begins."""
    start: Expr
    """The index of the first element."""

    def index(self, start: Expr, depth: Expr, row: Expr, column: Expr) -> Expr:
        start = build.add(start, build.mul(depth, self.depth))
        start = build.add(start, build.mul(row, self.row))
        return build.add(start, build.mul(column, self.column))

    def moved(self, start: Expr, elements: Expr | int) -> Expr:
        """`start`, moved on by whole pixels that are given in elements."""
        return build.add(start, build.quot(build.as_expr(elements, start.dtype), self.buffer.lanes))


def stored_type(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype


def buffer_for(table: Table) -> Buffer:
    if table.by_value:
        return Buffer(table.name, stored_type(table.dtype), "constant", table.length)
    return Buffer(table.name, stored_type(table.dtype), "device")


LaunchArgument = Image | Table | Uniform | int
"""What a launch gives a parameter. An `int` is the same in every call."""


class Signature:
    """The parameters of a group's kernel: addresses, numbers, tables by value, then sizes."""

    def __init__(self, group: Group, variant: Variant) -> None:
        self.group, self.variant, self.index = group, variant, variant.index_type
        self.sizes: dict[Expr, Callable[[Geometry], int]] = {}
        """The parameters that follow from the geometry alone."""
        self.rank = group.rank
        self.batch = tuple(map(self._batch_extent, range(1, variant.batch_rank)))
        one = build.const(1, self.index)
        self.depth = self._size("depth", 1, lambda g: g.depth) if group.rank == 3 else one
        self.height = self._size("height", 1, lambda g: g.height) if group.rank > 1 else one
        self.width = self._size("width", 1, lambda g: g.width)
        self.extents = self.depth, self.height, self.width
        self.row_length = build.mul(self.width, variant.interleave)
        self.planes = self._size("planes", 1, lambda g: g.planes) if group.has_samples else one
        self.arrays = {
            image: self._array(image, pattern, image in group.destinations)
            for image, pattern in zip(
                (*group.inputs, *group.destinations), variant.patterns, strict=True
            )
        }
        self.tables = {table: buffer_for(table) for table in group.tables}
        self.numbers: dict[Uniform, Expr] = {
            each: build.variable(each.name, each.dtype, bounds=each.bounds)
            for each in group.uniforms
        }

    def _size(self, name: str, least: int | None, value: Callable[[Geometry], int]) -> Expr:
        bounds = None if least is None else (least, self.index.limits[1] // 2)
        variable = build.variable(name, self.index, bounds=bounds)
        self.sizes[variable] = value
        return variable

    def _batch_extent(self, axis: int) -> Expr:
        return self._size("batch", 1, lambda g: g.batch[axis])

    def _array(self, image: Image, pattern: AccessPattern, writable: bool) -> ArrayParameter:
        zero, one = build.const(0, self.index), build.const(1, self.index)

        def stride(axis: str) -> Expr:
            if axis in pattern.coordinates:
                return build.coordinates(*(int(axis == each) for each in pattern.coordinates))
            name = f"{image.name}_{axis.rstrip('0123456789')}" + "_stride" * (axis != "start")
            return self._size(name, None, lambda g: g.strides[image].by_name()[axis] // pixel)

        pixel, origin = (
            pattern.pixel,
            build.coordinates(0, 0, 0, 0) if pattern.coordinates else zero,
        )
        kind = Pixels if pixel > 1 else Buffer
        per_word = 4 // image.dtype.size
        is_skewed = (
            per_word > 1 and pattern.step and self.variant.moves_words and not pattern.aligned
        )
        return ArrayParameter(
            kind(image.name, stored_type(image.dtype), "device", writable=writable, lanes=pixel),
            pattern,
            tuple(stride(f"batch{axis}") for axis in range(self.variant.batch_rank)),
            stride("depth") if self.rank == 3 else zero,
            stride("row") if self.rank > 1 else zero,
            build.const(known, self.index)
            if (known := pattern.step or pattern.spacing)
            else stride("column"),
            one if pattern.step == image.planes or image.planes == 1 else stride("channel"),
            self._size(f"{image.name}_skew", 0, lambda g: g.strides[image].skew % per_word)
            if is_skewed
            else zero,
            build.add(origin, stride("start")) if pattern.has_start else origin,
        )

    def border_value(self, border: Border, dtype: DType) -> Expr:
        """`Border.value`, in terms of the parameters."""
        if isinstance(border.cval, Uniform):
            return build.cast(self.numbers[border.cval], dtype)
        return border.value(dtype)

    def counts(self, *names: str) -> list[Expr]:
        """Variables for an operation's further parameters, which are positive sizes."""
        bounds = 1, self.index.limits[1] // 2
        return [build.variable(name, self.index, bounds=bounds) for name in names]

    def arguments(self, geometry: Geometry) -> dict[Parameter, LaunchArgument]:
        """Each parameter, in order, and what a launch gives it."""
        tables = self.tables.items()
        return {
            **{array.buffer: image for image, array in self.arrays.items()},
            **{buffer: table for table, buffer in tables if not table.by_value},
            **{variable: uniform for uniform, variable in self.numbers.items()},
            **{buffer: table for table, buffer in tables if table.by_value},
            **{variable: value(geometry) for variable, value in self.sizes.items()},
        }
