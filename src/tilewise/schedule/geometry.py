"""A call's extents and strides, and the facts about them that a kernel is specialized for."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.dtypes import I32, I64, DType
from tilewise.ir.graph import Image
from tilewise.ir.symbolic_int import Formula
from tilewise.schedule.groups import Group

CHUNK = 4
"""The elements that a GPU thread moves in one access."""
_WIDEST_SPACING = 8
_LONGEST_32_BIT_SPAN = 1 << 30


class Strides(NamedTuple):
    """An array's strides, in elements."""

    batch: tuple[int, ...]
    depth: int
    row: int
    column: int
    channel: int
    skew: int = 0
    """How many elements past a 16-byte boundary the array starts."""
    period: int = 0
    """If each row is one pixel broadcast, that pixel's elements."""
    start: int = 0
    span: int = 0
    """These two are as in `Placement`."""

    def by_name(self) -> dict[str, int]:
        batch = {f"batch{axis}": each for axis, each in enumerate(self.batch)}
        others = ("depth", "row", "column", "channel", "start")
        return batch | {name: getattr(self, name) for name in others}


@dataclass(frozen=True)
class Geometry:
    """The extents of a launch, and the strides of its arrays."""

    batch: tuple[int, ...]
    depth: int
    height: int
    width: int
    interleave: int
    """Above 1 where channels that do not mix are flattened into rows of `width * interleave`."""
    strides: Mapping[Image, Strides]
    is_transposed: bool = False
    planes: int = 1
    """How many channels have joined the batch, as its last axis."""

    @property
    def row_length(self) -> int:
        return self.width * self.interleave

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.depth, self.height, self.width

    @property
    def layers(self) -> int:
        return math.prod(self.batch) * self.depth

    def with_depth_as_rows(self) -> "Geometry":
        strides = {
            i: each._replace(depth=each.row, row=each.depth) for i, each in self.strides.items()
        }
        return dataclasses.replace(
            self, depth=self.height, height=self.depth, strides=strides, is_transposed=True
        )

    def stacked(self) -> "Geometry":
        """For a batch of signals, the geometry with the last batch axis as the rows."""
        *batch, height = self.batch
        strides = {
            image: each._replace(batch=each.batch[:-1] or (0,), row=each.batch[-1])
            for image, each in self.strides.items()
        }
        return Geometry(tuple(batch) or (1,), 1, height, self.width, self.interleave, strides)

    def span(self, array: Image) -> int:
        """A bound on the array's offsets."""
        strides = self.strides[array]
        extents = (*self.batch, self.depth, self.height, self.row_length, array.planes)
        steps = (*strides.batch, strides.depth, strides.row, strides.column, strides.channel)
        pairs = zip(extents, steps, strict=True)
        return max(sum((extent - 1) * abs(step) for extent, step in pairs), strides.span)


class AccessPattern(NamedTuple):
    """What a kernel assumes of one array."""

    step: int | None
    """The elements from one column to the next: 1, the channel count, or known only at launch."""
    aligned: bool
    """Whether every row starts on a `CHUNK`."""
    period: int = 0
    """As in `Strides`. An array with a period has no `step`."""
    spacing: int = 0
    """An input's column stride that is no `step` but is short enough to compile in."""
    is_transposed: bool = False
    """On a GPU, whether the array's rows lie close together and its columns far apart."""
    has_start: bool = False
    """Whether the array is a view that may begin anywhere in its buffer."""
    coordinates: tuple[str, ...] = ()
    """If an export indexes the array by coordinates, the stride that steps along each, or ""."""
    pixel: int = 1
    """The elements that one slice of those coordinates is worth: a buffer's are its pixels."""


class Variant(NamedTuple):
    """The facts about a geometry that a kernel is specialized for. Sizes are not among them."""

    interleave: int
    batch_rank: int
    index_type: DType
    patterns: tuple[AccessPattern, ...]
    """The patterns of the group's inputs, then of its destinations."""
    moves_words: bool
    """Whether narrow elements are loaded and stored as aligned words, as on a GPU."""


def variant_of(
    group: Group, geometry: Geometry, wants_alignment: bool, apart: bool = False
) -> Variant:
    """With `apart`, the arrays differ in size, and so one may be aligned where another is not."""
    arrays = (*group.inputs, *group.destinations)
    spans = (geometry.row_length, geometry.height, geometry.layers, *map(geometry.span, arrays))
    patterns = tuple(_pattern_of(each, geometry.strides[each], wants_alignment) for each in arrays)
    # All or none, which halves the kernels. A fused reduction stores one element at a time.
    whole = len(group.inputs) + len(group.stored)
    is_aligned = apart or all(pattern.aligned for pattern in patterns[:whole] if pattern.step)
    wide = (*group.inputs, *group.stored) if is_aligned else group.stored
    pairs = zip(arrays, patterns, strict=True)
    patterns = tuple(each._replace(aligned=each.aligned and array in wide) for array, each in pairs)
    # What lies between a target's elements is not ours, so those are stored one by one.
    inputs = len(group.inputs)
    patterns = (*patterns[:inputs], *(pattern._replace(spacing=0) for pattern in patterns[inputs:]))
    index = I32 if max(spans) < _LONGEST_32_BIT_SPAN else I64
    return Variant(geometry.interleave, len(geometry.batch), index, patterns, wants_alignment)


def restaged(variant: Variant, group: Group, staged: Group) -> Variant:
    """`variant` for the group `staged`, whose inputs may come in another order than `group`'s."""
    patterns = dict(zip((*group.inputs, *group.destinations), variant.patterns, strict=True))
    return variant._replace(
        patterns=tuple(patterns[each] for each in (*staged.inputs, *staged.destinations))
    )


def _pattern_of(array: Image, strides: Strides, wants_alignment: bool) -> AccessPattern:
    interleaved = array.planes > 1 and (strides.column, strides.channel) == (array.planes, 1)
    step = strides.column if interleaved or strides.column == 1 else None
    starts = (*strides.batch, strides.depth, strides.row, strides.skew, strides.start)
    starts += () if interleaved else (strides.channel,)
    aligned = wants_alignment and step is not None and all(each % CHUNK == 0 for each in starts)
    is_fixed = not isinstance(strides.column, Formula)  # or an export would keep its example's
    is_short = not step and is_fixed and abs(strides.column) <= _WIDEST_SPACING
    is_transposed = wants_alignment and 0 < abs(strides.row) <= _WIDEST_SPACING and not step
    spacing = strides.column if is_short else 0
    is_transposed &= not is_short
    return AccessPattern(step, aligned, strides.period, spacing, is_transposed, bool(strides.start))
