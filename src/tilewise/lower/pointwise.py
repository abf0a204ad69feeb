"""Evaluates a single-phase group, which reads only arrays, at a block of pixels.

This is how an operation's kernel fuses the pointwise work round it as a prologue and an epilogue.
"""

import abc
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from tilewise.dtypes import DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Access, Image
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Statement, Store
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.blocks import BlockEvaluator, Layer, Planes, loaded_as
from tilewise.lower.builder import Builder, assignments
from tilewise.lower.cpu.shuffles import deinterleave, interleave, load_spaced, ramp
from tilewise.lower.gpu import wide_access
from tilewise.lower.signature import Signature
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import Halo
from tilewise.schedule.schedules import Block

VariableValues = Mapping[Expr, list[Expr]]
"""The values of an epilogue's variables, at each of a block's positions."""


class SinglePhaseBlock(BlockEvaluator):
    """A block of `shape` from row `y` and element `x` on, which may lie partly or wholly outside.

    Outside the image nothing is stored, and values are safe to compute but mean nothing.
    """

    def __init__(
        self, group: Group, signature: Signature, layer: Layer, y: Expr, x: Expr, shape: Block
    ) -> None:
        (phase,) = group.phases
        super().__init__(group, phase, signature, layer, y, x)
        self.shape, self.inside = shape, False
        self.row_starts: Mapping[Expr, Expr] = {}
        """The variables for loop-invariant row addresses, hoisted out of a loop along the row."""
        self.positions = [
            (r, c * self.lanes) for r in range(shape.rows) for c in range(shape.columns)
        ]

    @property
    def reach(self) -> Halo:
        """How far past the block the interior version loads."""
        return self.phase.halo.in_elements(self.interleave)

    @property
    def is_inside(self) -> Expr:
        top, bottom, left, right = self.reach
        below = build.add(self.y, self.shape.rows + bottom)
        beyond = build.add(self.x, self.shape.columns * self.lanes + right)
        starts = build.le(top, self.y), build.le(left, self.x)
        ends = build.le(below, self.signature.height), build.le(beyond, self.signature.row_length)
        return build.all_of((*starts, *ends))

    def known_inside(self) -> Self:
        """The interior version, without border logic or masks, for where `is_inside` holds."""
        interior = copy.copy(self)
        interior.inside = True
        return interior

    def is_needed(self, position: BlockPosition) -> Expr:
        """Whether the position is a pixel of the image."""
        return self._holds(position[0], self.element_at(position[1]))

    def _holds(self, row: int, element: Expr, step: int = 1) -> Expr:
        if self.inside:
            return build.TRUE
        return build.bit_and(
            build.within(self.row_at(row), 0, self.signature.height),
            build.within(element, 0, build.mul(self.signature.row_length, step)),
        )

    def versions(self, builder: Builder) -> Iterator[Self]:
        """Yields the interior and the edge version, with `builder` in the branch that runs each."""
        if self.inside or (self.shape == (1, 1) and self.lanes == 1 and not any(self.reach)):
            yield self
            return
        with builder.when(self.is_inside) as otherwise:
            yield self.known_inside()
        with builder.inside(otherwise):
            yield self

    def values(self, bindings: VariableValues | None = None) -> Planes:
        """The outputs as expressions, whose loads happen in the statements that use them."""
        return [
            [build.spread(v, self.lanes) for v in plane]
            for plane in self.evaluate(self.positions, bindings)
        ]

    def load(self, builder: Builder) -> Planes:
        """Computes `values` into new mutable variables, and returns those."""
        names = [image.name for image in self.phase.images for _ in image.values]
        held = [
            [
                builder.mutable(name, build.spread(build.const(0, v.dtype), self.lanes))
                for _ in self.positions
            ]
            for name, v in zip(names, self.phase.values, strict=True)
        ]
        for block in self.versions(builder):
            builder.add(*assignments(held, block.values()), names=self.names)
        return held

    def store(self, builder: Builder, bindings: VariableValues | None = None) -> None:
        """Computes the outputs into the group's destinations."""
        for block in self.versions(builder):
            builder.add(*block.stores(block.values(bindings)), names=self.names)

    def stores(self, values: Planes) -> list[Statement]:
        remaining, columns = iter(values), self.shape.columns
        statements: list[Statement] = []
        for destination in self.group.destinations:
            dtype = self.signature.arrays[destination].buffer.dtype
            planes = [
                [build.cast(v, dtype) for v in next(remaining)] for _ in range(destination.planes)
            ]
            is_interleaved = (self.signature.arrays[destination].pattern.step or 1) > 1
            for row in range(self.shape.rows):
                runs = [plane[row * columns :][:columns] for plane in planes]
                for channel, together in enumerate([runs] if is_interleaved else zip(runs)):
                    start = self.start_of(destination, channel, self.layer.depth, self.row_at(row))
                    statements += self._row_stores(destination, start, row, together)
        return statements

    def row_start(self, image: Image, channel: int, depth: Expr, y: Expr) -> Expr:
        row = build.mul(y, self.signature.arrays[image].row)
        start = build.add(self.plane_start(image, channel, depth), row)
        return self.row_starts.get(start, start)

    def start_of(self, image: Image, channel: int, depth: Expr, y: Expr) -> Expr:
        """Where the block's first column lies in row `y`."""
        column = build.mul(self.x, self.signature.arrays[image].column)
        return build.add(self.row_start(image, channel, depth, y), column)

    @abc.abstractmethod
    def _row_stores(
        self, destination: Image, start: Expr, row: int, planes: Sequence[list[Expr]]
    ) -> Sequence[Statement]:
        """The stores of one row of one plane, or of all the planes that are interleaved."""


class GpuSinglePhase(SinglePhaseBlock):
    """A block of scalars. If its columns are whole chunks, `x` is a multiple of `CHUNK`."""

    @property
    def wide(self) -> bool:
        return self.shape.columns % CHUNK == 0

    @property
    def reach(self) -> Halo:
        top, bottom, left, right = super().reach
        if self.wide:
            arrays = (self.signature.arrays[read.attr.image] for read in self.phase.array_reads)
            right += CHUNK * any(map(wide_access.is_skewed, arrays))
            left, right = round_up(left, CHUNK), round_up(right, CHUNK)
        return Halo(top, bottom, left, right)

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        if not self.inside:
            return self.load_with_border(access, dtype, depth, row, element)
        array = self.signature.arrays[access.image]
        z, deep_inside = self.depth_at(access, depth)
        mixed = access.channel if (array.pattern.step or 1) > 1 else 0
        start = self.start_of(access.image, access.channel - mixed, z, self.row_at(row))
        offset = build.add(build.mul(build.cast(element, start.dtype), array.column), mixed)
        loaded = wide_access.array_element(array, start, offset, self.wide, start)
        return self.padded(access, loaded_as(loaded, access.image.dtype, dtype), deep_inside)

    def _row_stores(
        self, destination: Image, start: Expr, row: int, planes: Sequence[list[Expr]]
    ) -> Sequence[Statement]:
        array = self.signature.arrays[destination]
        pixels = list(zip(*planes, strict=True))
        if self.inside and array.pattern.step:
            return wide_access.array_stores(array, start, [v for p in pixels for v in p], self.wide)
        return [
            Store(
                array.buffer,
                build.add(start, build.add(build.mul(array.column, column), channel)),
                value,
                None if self.inside else self.is_needed((row, column)),
            )
            for column, pixel in enumerate(pixels)
            for channel, value in enumerate(pixel)
        ]


class CpuSinglePhase(SinglePhaseBlock):
    """A block with a vector of adjacent elements at each position."""

    def __init__(
        self,
        group: Group,
        signature: Signature,
        layer: Layer,
        y: Expr,
        x: Expr,
        shape: Block,
        lanes: int,
    ) -> None:
        self.lanes, self.lane_numbers = lanes, ramp(lanes, signature.index)
        self._channels: dict[tuple[object, ...], list[list[Expr]]] = {}
        super().__init__(group, signature, layer, y, x, shape)

    def element_at(self, offset: Expr | int) -> Expr:
        return build.add(super().element_at(offset), self.lane_numbers)

    def _mask(self, row: int, step: int, offset: int) -> Expr | None:
        """The mask of the vector `offset` into the block's memory, with `step` elements a pixel."""
        first = build.add(build.mul(self.x, step), offset)
        return None if self.inside else self._holds(row, build.add(first, self.lane_numbers), step)

    def read(self, access: Access, dtype: DType, depth: Expr, row: Expr, element: Expr) -> Expr:
        image, array = access.image, self.signature.arrays[access.image]
        step = array.pattern.step
        if not self.inside and (access.border or step is None):
            return self.load_with_border(access, dtype, depth, row, element)
        z, deep_inside = self.depth_at(access, depth)
        if array.pattern.spacing:
            start = self.start_of(image, access.channel, z, self.row_at(row))
            start = build.add(start, build.mul(build.cast(element, start.dtype), array.column))
            loaded = load_spaced(array.buffer, start, array.pattern.spacing, self.lanes)
            return self.padded(access, loaded_as(loaded, image.dtype, dtype), deep_inside)
        if step is None:
            value = self.load_element(access, dtype, z, self.row_at(row), self.element_at(element))
            return self.padded(access, value, deep_inside)
        mixed = access.channel if step > 1 else 0
        start = self.start_of(image, access.channel - mixed, z, self.row_at(row))
        key = image, start, row, element, self.inside
        if key not in self._channels:  # once for all channels
            runs = []
            for run in range(step):
                offset = build.add(build.mul(element, step), run * self.lanes)
                index = build.add(start, build.cast(offset, start.dtype))
                mask = None if self.inside else self._mask(row.attr, step, offset.attr)
                runs.append(kernel.load(array.buffer, index, self.lanes, mask=mask))
            self._channels[key] = deinterleave(runs, step)
        (loaded,) = self._channels[key][mixed]
        return self.padded(access, loaded_as(loaded, image.dtype, dtype), deep_inside)

    def _row_stores(
        self, destination: Image, start: Expr, row: int, planes: Sequence[list[Expr]]
    ) -> Sequence[Statement]:
        array, step = self.signature.arrays[destination], len(planes)
        runs = [run for pixel in zip(*planes, strict=True) for run in interleave(pixel)]
        stores = []
        for number, run in enumerate(runs):
            offset = build.const(number * self.lanes, start.dtype)
            if array.pattern.step is None:
                offset = build.mul(build.add(self.lane_numbers, offset), array.column)
            mask = self._mask(row, step, number * self.lanes)
            stores.append(Store(array.buffer, build.add(start, offset), run, mask))
        return stores
