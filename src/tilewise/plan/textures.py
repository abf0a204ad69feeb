"""How an image lies in a texture.

A texture's strides are multiples of four unknowns: one step along x, y, the slices or a texel's
channels. They pass through planning as any symbolic size does, so no two axes are ever taken to be
contiguous, and a kernel finds which coordinate each of its own axes moves.
"""

import math
from collections.abc import Iterable, Sequence

from tilewise.dtypes import BF16, I32, DType
from tilewise.ir import build
from tilewise.ir.graph import CHANNEL, COLUMN, ROW, Image
from tilewise.ir.symbolic_int import Formula, formula_of
from tilewise.ir.traverse import walk

TEXEL_CHANNELS = 4
STEPS = X_STEP, Y_STEP, SLICE_STEP, CHANNEL_STEP = [
    build.variable(f"{name}_step", I32, bounds=(1, 1 << 30))
    for name in ("x", "y", "slice", "channel")
]


def has_format(dtype: DType) -> bool:
    return dtype.size <= 4 and dtype is not BF16


def texel_channels(image: Image) -> int:
    """The channels in one texel. An image with more has a slice for each."""
    return image.planes if image.planes <= TEXEL_CHANNELS else 1


def _slice_axes(image: Image, extents: dict[int, int]) -> list[int]:
    shared = CHANNEL if extents.get(CHANNEL) == texel_channels(image) else None
    return [axis for axis in extents if axis not in (ROW, COLUMN, shared)]


def texture_shape(image: Image, extents: dict[int, int]) -> tuple[int, ...]:
    """The slices if there are any, the height and the width. `extents` are by axis, in C order."""
    slices = [extents[axis] for axis in _slice_axes(image, extents)]
    return *[math.prod(slices)] * bool(slices), extents.get(ROW, 1), extents.get(COLUMN, 1)


def texture_strides(image: Image, extents: dict[int, int]) -> dict[int, int]:
    """The stride of each axis. Their example values put the axes in a buffer's order."""
    row = TEXEL_CHANNELS * int(extents.get(COLUMN, 1))
    strides = {
        CHANNEL: Formula.of(CHANNEL_STEP, 1),
        COLUMN: Formula.of(X_STEP, TEXEL_CHANNELS),
        ROW: Formula.of(Y_STEP, row),
    }
    step = Formula.of(SLICE_STEP, row * int(extents.get(ROW, 1)))
    for axis in reversed(_slice_axes(image, extents)):
        strides[axis], step = step, step * extents[axis]
    return {axis: strides[axis] for axis in extents}


def are_steps(strides: Iterable[int]) -> bool:
    """Whether `strides` are a texture's."""
    formulas = (formula_of(each) for each in strides if isinstance(each, Formula))
    return any(each in STEPS for each in walk(formulas))


def texel_axes(strides: Sequence[tuple[str, int]]) -> tuple[str, ...]:
    """Which of the named `strides` steps along x, y, no axis and the channels, or else ""."""
    names = {formula_of(stride): name for name, stride in strides}
    return tuple("" if step is SLICE_STEP else names.get(step, "") for step in STEPS)
