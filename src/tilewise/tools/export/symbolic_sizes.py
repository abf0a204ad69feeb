"""An example call with symbolic sizes: its arrays' extents become formulas in the parameters."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewise import ops
from tilewise.call.arguments import out_name
from tilewise.call.layouts import Arrangement
from tilewise.call.specialize import Specialization, pixels_of
from tilewise.dtypes import I32
from tilewise.errors import ArgumentError
from tilewise.ir import build
from tilewise.ir.expr import node
from tilewise.ir.graph import AXES, BATCH, CHANNEL, COLUMN, ROW, Image, Uniform
from tilewise.ir.operations import Reduction, Scatter
from tilewise.ir.shapes import COMPARISONS, ShapeMismatch, Shapes
from tilewise.ir.symbolic_int import Formula, formula_of, least, most
from tilewise.language.core.context import SHAPE
from tilewise.plan.reads import EXTENT_NAMES
from tilewise.plan.steps import Plan
from tilewise.plan.target import Target
from tilewise.plan.textures import TEXEL_CHANNELS, texel_channels, texture_shape, texture_strides
from tilewise.runtime.array import c_strides
from tilewise.runtime.interop.frameworks import View
from tilewise.schedule.schedules import Request
from tilewise.tools.export.collect import ANY_SIZE, ExportBuilder
from tilewise.tools.export.free_sizes import FreeSizes, is_settled, span_of
from tilewise.tools.export.result import Condition, Size


class _Rows(NamedTuple):
    """The elements from one row to the next."""

    chosen: int
    pixel: int
    """What that must be a multiple of."""
    packed: int


class SymbolicSizes:
    def __init__(
        self,
        example: Specialization,
        builder: ExportBuilder,
        shape_names: Mapping[str, Sequence[str]],
    ) -> None:
        """`shape_names` says what each size of each `tw.Shape` argument measures."""
        self._example, self._builder, textures = example, builder, builder.options.textures
        self._shape_names, self._free = shape_names, FreeSizes(builder)
        arrangement, graph = example.arrangement, example.traced.graph
        if any(0 in view.shape for view in example.views.values()):
            raise ArgumentError("the example arrays, and their results, cannot be empty")
        if textures and graph.channels_alike and 1 < arrangement.shape[CHANNEL] <= TEXEL_CHANNELS:
            raise ArgumentError("for textures, give an example that is more than one pixel wide")
        self.are_many = graph.any_shapes or bool(graph.domains)
        """Whether the images may differ in size."""
        self._has_no_lead = any(each.takes_any_shapes for each in graph.operations)
        """Whether every size is named after its array. Otherwise the first image's are not."""
        self._symbolic = example
        self.rows: dict[Image, _Rows] = {}
        """The buffers whose row stride the host chooses."""

    def planned(self, target: Target, request: Request) -> tuple[Specialization, Plan]:
        """The call and its plan, with as many sizes left free as the function allows."""
        graph = self._example.traced.graph
        while True:
            try:
                symbolic = self._symbolic = self._specialized()
                if not self._narrowed():
                    shapes = symbolic.shapes()
                    plan = ops.plan_graph(graph, symbolic.placements, shapes, target, request)
                    break
            except ShapeMismatch as mismatch:
                a, b = mismatch.extents
                if int(a) != int(b):  # in the example, the one that is 1 long broadcasts
                    a, b = 1, b if int(b) == 1 else a
                if not self._free.equate(a, b):
                    raise ArgumentError(
                        f"{graph.name} cannot be exported: its images match only at some sizes"
                    ) from None
        if SHAPE in self._example.pinned:
            size = " x ".join(map(str, reversed(self._example.arrangement.spatial)))
            note = f"The function uses the image's size in Python, so it is fixed at {size}."
            self._builder.notes.insert(0, note)
        return symbolic, plan

    def _narrowed(self) -> bool:
        """Makes the parameters meet one more need of the function's, if there is one."""
        free = self._free
        for a, relation, b, outcome, _ in self._decisions() if self.are_many else ():
            if (relation, outcome) in (("==", True), ("!=", False)) and free.tie(a, b):
                return True
        return any(
            free.narrow(each) if int(each) else free.equate(0, each) for each in self._maybe_empty()
        )

    def _maybe_empty(self) -> list[int]:
        """The extents that might be 0. The plan takes each to be as empty as in the example."""
        shapes = self._symbolic.shapes()
        extents = (n for each in self._example.traced.graph.domains for n in shapes(each))
        formulas = dict.fromkeys(each for each in extents if isinstance(each, Formula))
        return [each for each in formulas if span_of(each)[0] < 1]

    def _decisions(self) -> Iterator[tuple[int, str, int, bool, bool]]:
        """Each comparison, its outcome, and whether the host enforces that."""
        shapes, traced = self._symbolic.shapes(), self._example.traced
        for comparison, outcome in traced.decisions.items():
            a, b = map(shapes.size, comparison.args)
            yield a, COMPARISONS[comparison.op], b, outcome, comparison in traced.checked

    def conditions(self) -> Iterator[Condition]:
        """All that the plan assumes of the parameters."""
        extents = {each for view in self._symbolic.views.values() for each in view.shape}
        for a, relation, b in self._free.conditions:
            if not (a in extents and (relation, b) == (">=", 1)):  # as for any array
                yield Condition(Size(formula_of(a)), relation, Size(formula_of(b)))
        for extent in self._maybe_empty():
            yield Condition(Size(formula_of(extent)), ">=", Size(formula_of(1)))
        for chosen, pixel, packed in self.rows.values():
            yield Condition(Size(formula_of(chosen)), ">=", Size(formula_of(packed)))
            if pixel > 1:
                rest = node("rem", I32, (formula_of(chosen), build.const(pixel)))
                yield Condition(Size(rest), "==", Size(formula_of(0)))
        ordered = [{a, b} for a, _, b, _, is_checked in self._decisions() if is_checked]
        for a, relation, b, outcome, is_checked in self._decisions():
            is_shortcut = (relation, outcome) == ("==", False) and not is_checked
            if is_shortcut and {a, b} in ordered:  # the checked one says what is served
                continue
            if not (self.are_many and is_settled(a, relation, b)):
                left, right = Size(formula_of(a)), Size(formula_of(b))
                yield Condition(left, relation, right, outcome, is_decision=not is_checked)

    def _specialized(self) -> Specialization:
        example, same = self._example, self._free.same
        traced, outputs = example.traced, example.traced.graph.outputs

        class Equated(Specialization):
            def shapes(self) -> Shapes:
                shapes = super().shapes()
                shapes.same = same
                for each, outcome in traced.decisions.items():
                    if each in traced.checked and each.op in ("lt", "le"):
                        low, high = map(shapes.size, each.args if outcome else each.args[::-1])
                        shapes.same = {**_extremes(low, high), **shapes.same}
                return shapes

        names = {image: name for image, name in traced.sources.items() if isinstance(image, Image)}
        arrangement = example.arrangement
        is_sized_by_out = not names and "shape" not in self._shape_names
        sized = {outputs[0]: out_name(0)} if is_sized_by_out else names
        views = {name: self._view(i, self._shape(i, name)) for i, name in sized.items()}
        if views:
            images = {name: view for name, view in views.items() if name not in traced.states}
            layout = arrangement.layout
            arrangement = Arrangement.of(
                images or pixels_of(views, layout), layout, broadcasts=True
            )
        numbers = {each: self._number(each, value) for each, value in example.numbers.items()}
        symbolic = Equated.of(traced, example.guard, example.pinned, arrangement, views, numbers)
        symbolic.views.update({e: self._view(e, symbolic.views[e].shape) for e in outputs})
        return symbolic

    def _number(self, uniform: Uniform, value: int) -> int:
        """The formula for an integer argument, a table's extent or one size of a `tw.Shape`."""
        example, name = self._example, uniform.name
        argument, index = example.traced.sizes[uniform]
        if argument in self._shape_names:
            measures, shapes = self._shape_names[argument], example.shapes()
            results = (shapes(each)[:CHANNEL] for each in example.traced.graph.outputs)
            is_result = argument == "shape" and all(
                shape[index - len(measures)] == value for shape in results
            )
            name = f"{'result' if is_result else argument}_{measures[index]}"
            if argument in EXTENT_NAMES and len(measures) == 1:  # as in `carve(img, width=...)`
                name = f"result_{argument}"
        return self._free.number(uniform, name, value, uniform.bounds or ANY_SIZE)

    def _lead(self) -> str:
        """The image whose sizes are plain `width` and `height`: the first that has every axis."""
        traced, axes = self._example.traced, self._example.arrangement.axes
        if traced.states:  # they have the pixels of the image that leads the arrangement
            return next(iter(axes))
        images = [each for each in traced.sources.values() if each in axes] or [*axes]
        return max(images, key=lambda each: len({*axes[each]} - {CHANNEL}))

    def _shape(self, image: Image, name: str) -> tuple[int, ...]:
        example, arrangement = self._example, self._example.arrangement
        extents = dict(zip(example.axes_of(image), example.views[image].shape, strict=True))
        batches = {shape[BATCH:] for shape in arrangement.shapes.values()}
        varied = [*AXES[::-1]]
        if self._has_no_lead:
            varied = [axis for axis, extent in extents.items() if axis != CHANNEL and extent > 1]
        elif len(arrangement.batch) == 1 and (len(batches) == 1 or extents.get(BATCH) != 1):
            varied.append(BATCH)
        is_lead = name in (self._lead(), out_name(0), *example.traced.states)
        is_secondary = self.are_many and not is_lead and not self._has_no_lead
        for axis in (each for each in varied if each in extents and SHAPE not in example.pinned):
            label = f"{image.name}_" * (is_secondary or self._has_no_lead)
            label += EXTENT_NAMES[min(axis, BATCH)] + str(axis - BATCH + 1) * (axis > BATCH)
            extents[axis] = self._free.size(label, extents[axis], is_secondary)
        return tuple(extents.values())

    def _view(self, image: Image, shape: tuple[int, ...]) -> View:
        extents = dict(zip(self._example.axes_of(image), shape, strict=True))
        if self.is_texture(image):
            strides = tuple(texture_strides(image, extents).values())
        elif self._builder.options.row_strides and self._is_picture(image):
            strides = self._with_row_stride(image, extents)
        else:
            strides = c_strides(shape)
        return self._example.views[image]._replace(shape=shape, strides=strides, skew=0)

    def _with_row_stride(self, image: Image, extents: dict[int, int]) -> tuple[int, ...]:
        axes, shape = [*extents], tuple(extents.values())
        if ROW not in axes or COLUMN not in axes[axes.index(ROW) :]:
            return c_strides(shape)
        outer = axes.index(ROW) + 1
        packed, name = math.prod(shape[outer:]), f"{self.name_of(image)}_row_stride"
        chosen = self._free.number(("row stride", image), name, int(packed), ANY_SIZE)
        pixel = channels if (channels := self.channels(image)) != 3 else 1
        self.rows[image], used = _Rows(chosen, pixel, packed), chosen // pixel * pixel
        return *(each * used for each in c_strides(shape[:outer])), *c_strides(shape[outer:])

    def name_of(self, image: Image) -> str:
        outputs = self._example.traced.graph.outputs
        return f"result{outputs.index(image) or ''}" if image in outputs else image.name

    def is_state(self, image: Image) -> bool:
        traced = self._example.traced
        return traced.sources.get(image) in traced.states

    def _is_picture(self, image: Image) -> bool:
        """A state is not, as no kernel can both read and write a texture of any format."""
        is_one_value = image.dropped >= set(AXES[-self._example.traced.graph.rank :])
        return not (is_reduced(image) or is_one_value or self.is_state(image))

    def is_texture(self, image: Image) -> bool:
        return self._builder.options.textures and self._is_picture(image)

    def channels(self, image: Image) -> int:
        """How many channels share a texel, or lie side by side in a buffer, if up to 4 do."""
        if self.is_texture(image):
            return texel_channels(image)
        axes, shape = self._example.axes_of(image), self._example.views[image].shape
        return shape[-1] if axes[-1:] == (CHANNEL,) and shape[-1] <= TEXEL_CHANNELS else 1

    def shape(self, image: Image) -> tuple[int, ...]:
        shape = self._symbolic.views[image].shape
        extents = dict(zip(self._example.axes_of(image), shape, strict=True))
        return texture_shape(image, extents) if self.is_texture(image) else shape


def _extremes(low: int, high: int) -> dict[int, int]:
    """What the lesser and the greater of two sizes are, given which is which."""
    pairs = (low, high), (high, low)
    found = {least(*each): low for each in pairs} | {most(*each): high for each in pairs}
    return {formula: size for formula, size in found.items() if isinstance(formula, Formula)}


def is_reduced(image: Image) -> bool:
    """Whether `image` has the size of a reduction's result, and so is a buffer, not a texture."""
    producers = [each.producer for each in image.like]
    return bool(producers) and all(isinstance(each, Reduction | Scatter) for each in producers)
