"""An example call with symbolic sizes: its arrays' extents become formulas in the parameters."""

import math

from tilewise.call.arguments import out_name
from tilewise.call.layouts import Arrangement
from tilewise.call.specialize import Specialization, pixels_of
from tilewise.errors import ArgumentError
from tilewise.ir.graph import AXES, BATCH, CHANNEL, COLUMN, ROW, Image
from tilewise.ir.operations import Reduction
from tilewise.ir.shapes import ShapeMismatch
from tilewise.ir.symbolic_int import Formula
from tilewise.language.core.context import SHAPE
from tilewise.runtime.array import c_strides
from tilewise.runtime.interop.frameworks import View
from tilewise.tools.export.collect import ExportBuilder

_NAMES = ("depth", "height", "width", "channels", "batch")
TEXEL_CHANNELS = 4


class SymbolicSizes:
    def __init__(self, example: Specialization, builder: ExportBuilder, textures: bool) -> None:
        self._example, self._builder, self._textures = example, builder, textures
        arrangement, graph = example.arrangement, example.traced.graph
        if any(0 in view.shape for view in example.views.values()):
            raise ArgumentError("the example arrays cannot be empty")
        if textures and graph.channels_alike and 1 < arrangement.shape[CHANNEL] <= TEXEL_CHANNELS:
            raise ArgumentError("for textures, give an example that is more than one pixel wide")
        if SHAPE in example.pinned:
            size = " x ".join(map(str, reversed(arrangement.spatial)))
            builder.notes.append(
                f"The function uses the image's size in Python, so it is fixed at {size}."
            )
        self._sized_separately = arrangement.differ or any(
            each.takes_any_shapes for each in graph.operations
        )
        self._same: dict[int, int] = {}
        """Sizes that the function needs to equal others."""
        while True:
            try:
                self.specialization = self._symbolic()
                break
            except ShapeMismatch as mismatch:
                kept, tied = sorted(mismatch.extents, key=lambda n: isinstance(n, Formula))
                if int(kept) != int(tied):  # in the example, the one that is 1 long broadcasts
                    kept, tied = 1, tied if int(tied) == 1 else kept
                if not builder.forget_size(tied):
                    raise ArgumentError(
                        f"{graph.name} cannot be exported: its images match only at some sizes"
                    ) from None
                self._same = {size: kept if to == tied else to for size, to in self._same.items()}
                self._same[tied] = kept

    def _symbolic(self) -> Specialization:
        example = self._example
        traced, outputs = example.traced, example.traced.graph.outputs
        names = {image: name for image, name in traced.sources.items() if isinstance(image, Image)}
        sized = names or {outputs[0]: out_name(0)}
        views = {name: self._view(image, self._shape(image)) for image, name in sized.items()}
        images = {name: view for name, view in views.items() if name not in traced.states}
        layout = example.arrangement.layout
        arrangement = Arrangement.of(images or pixels_of(views, layout), layout)
        numbers = {
            each: Formula.of(self._builder.size(each.name, n), n)
            for each, n in example.numbers.items()
        }
        symbolic = Specialization.of(
            traced, example.guard, example.pinned, arrangement, views, numbers
        )
        symbolic.views.update({e: self._view(e, symbolic.views[e].shape) for e in outputs})
        return symbolic

    def _shape(self, image: Image) -> tuple[int, ...]:
        example = self._example
        extents = dict(zip(example.axes_of(image), example.views[image].shape, strict=True))
        batches = {shape[BATCH:] for shape in example.arrangement.shapes.values()}
        varied = [*AXES[::-1]]
        if self._sized_separately:
            varied = [axis for axis, extent in extents.items() if axis != CHANNEL and extent > 1]
        elif len(example.arrangement.batch) == 1 and (len(batches) == 1 or extents.get(BATCH) != 1):
            varied.append(BATCH)
        for axis in (each for each in varied if each in extents and SHAPE not in example.pinned):
            name = f"{image.name}_" * self._sized_separately + _NAMES[min(axis, BATCH)]
            name += str(axis - BATCH + 1) * (axis > BATCH)
            size = Formula.of(self._builder.size(name, extents[axis]), extents[axis])
            extents[axis] = self._same.get(size, size)
        return tuple(extents.values())

    def _view(self, image: Image, shape: tuple[int, ...]) -> View:
        strides = c_strides(shape)
        if self.is_texture(image):  # counted in slices
            axes = self._slice_axes(image, shape)
            steps = dict(zip(axes, c_strides(tuple(shape[axis] for axis in axes)), strict=True))
            strides = tuple(steps.get(axis, 0) for axis in range(len(shape)))
        return self._example.views[image]._replace(shape=shape, strides=strides, skew=0)

    def is_texture(self, image: Image) -> bool:
        return self._textures and not is_reduced(image)

    def components(self, image: Image) -> int:
        """The channels in one texel. An image with more has a slice for each."""
        return image.planes if image.planes <= TEXEL_CHANNELS else 1

    def _slice_axes(self, image: Image, shape: tuple[int, ...]) -> list[int]:
        return [
            position
            for position, axis in enumerate(self._example.axes_of(image))
            if axis not in (ROW, COLUMN)
            and not (axis == CHANNEL and shape[position] == self.components(image))
        ]

    def shape(self, image: Image) -> list[int]:
        shape = self.specialization.views[image].shape
        if not self.is_texture(image):
            return [*shape]
        slices = [shape[axis] for axis in self._slice_axes(image, shape)]
        extents = self.specialization.placements[image].shape
        return [math.prod(slices)] * bool(slices) + [extents[ROW], extents[COLUMN]]


def is_reduced(image: Image) -> bool:
    """Whether `image` has the size of a reduction's result, and so is a buffer, not a texture."""
    return bool(image.like) and all(isinstance(each.producer, Reduction) for each in image.like)
