"""From a function's plan to the launches of an export."""

import contextlib
import dataclasses
import functools
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.call.arguments import sizes_in
from tilewise.call.function import Function
from tilewise.call.operands import Operands
from tilewise.call.specialize import Specialization
from tilewise.call.wrappers import AxisFunction
from tilewise.dtypes import BOOL, I32
from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import CHANNEL, COLUMN, ROW, Image, Table, copy_of
from tilewise.ir.kernel import Buffer, Kernel
from tilewise.ir.operations import Reduction
from tilewise.ir.passes.tidy import without_unused_variables
from tilewise.ir.statements import expressions
from tilewise.ir.symbolic_int import formula_of
from tilewise.ir.traverse import rewrite
from tilewise.language.core.context import UNROLL_BUDGET
from tilewise.language.tracing import Known
from tilewise.plan.reads import EXTENT_NAMES
from tilewise.plan.stencil import GroupLaunch
from tilewise.plan.steps import HostLoop, KernelLaunch, tested_loops
from tilewise.plan.target import Target, not_a_fragment, not_a_tile_or
from tilewise.plan.textures import SLICE_STEP, STEPS, TEXEL_CHANNELS, texel_channels
from tilewise.runtime.array import c_strides
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.interop.frameworks import View
from tilewise.schedule.fusion import storage_type
from tilewise.targets.limits import NO_LIMIT, STORAGE_TEXTURES, GpuLimits, WgslLimits
from tilewise.tools.export import naming, polish
from tilewise.tools.export.collect import ExportBuilder, limits_of
from tilewise.tools.export.header_lines import listed
from tilewise.tools.export.options import Options
from tilewise.tools.export.pixels import InTexels, Unaddressable, use_pixels
from tilewise.tools.export.result import Export, Launch, Loop, Size, Until
from tilewise.tools.export.symbolic_sizes import SymbolicSizes, is_reduced
from tilewise.tools.export.textures import (
    attachment_bytes,
    picture_format,
    temporary_format,
    texture_for,
)

_UNROLL_BUDGETS = (4, 48)
_MOST_ATTACHMENTS = 8
_NARROWEST_PLAIN_TILE = 32
_SAMPLER_USED = (
    "A sampler places each sample to about 1/256 of a pixel, so a result may be off by that share "
    "of the step between neighbouring pixels."
)
_NO_SAMPLER = (
    "No sampler is used. With textures, one serves a linear or nearest sample of an 8-bit or "
    'float16 picture that is passed in, under the modes "nearest", "wrap" and "reflect".'
)


def _example_view(view: View, layout: str | None, is_apart: bool, textures: bool) -> View:
    """A view in C order, or with strides that have a pixel's channels traced one by one."""
    axis = layout.find("C") if layout and len(layout) == len(view.shape) else -1
    strides = [*c_strides(view.shape)]
    if is_apart and view.shape[axis] <= TEXEL_CHANNELS and (textures or strides[axis] == 1):
        strides = [2 * TEXEL_CHANNELS] * len(view.shape)
        strides[axis] = 2
    return view._replace(strides=tuple(strides), skew=0, has_format=False)


def _layout(function: Function, operands: Operands, options: Options) -> str | None:
    """`tw.reduce` and `tw.scan` take a last axis as columns, but a texture's holds its channels."""
    layout = operands.keywords.layout
    if not (options.textures and isinstance(function, AxisFunction) and layout == "...HW"):
        return layout
    shape = operands.views["x"].shape
    is_named = isinstance(operands.arguments["op"], str)  # a function would be given whole pixels
    return "...HWC" if is_named and len(shape) > 2 and shape[-1] <= TEXEL_CHANNELS else layout


def _specialize(
    function: Function, operands: Operands, options: Options, whole_pixels: bool
) -> Specialization:
    keywords = operands.keywords._replace(layout=_layout(function, operands, options))

    def with_layout(layout: str | None, budget: int, is_apart: bool) -> Specialization:
        role, limits = function.definition.role, limits_of(options)
        states = {name for name in operands.arguments if role(name) == "state"}
        views = {
            name: view._replace(device=CPU)
            if name in operands.tables
            else _example_view(view, layout, is_apart and name not in states, options.textures)
            for name, view in operands.views.items()
        }
        arguments = {name: operands.named[name] for name in operands.arguments}
        samples = options.sampler and options.target != "cuda"
        return function.specialize_for(arguments, views, keywords, limits, budget, samples)

    def with_loops(is_apart: bool) -> Specialization:
        for budget in _UNROLL_BUDGETS:
            with contextlib.suppress(LanguageError):  # some bodies cannot keep every loop
                return with_layout(layout, budget, is_apart)
        return with_layout(layout, UNROLL_BUDGET, is_apart)

    usual = with_layout(keywords.layout, UNROLL_BUDGET, False)
    layout = usual.arrangement.layout
    found = with_loops(whole_pixels)
    # An operation that takes one channel at a time would be written out for each.
    is_repeated = len(found.traced.graph.operations) > len(usual.traced.graph.operations)
    return with_loops(False) if is_repeated and not options.textures else found


def _shape_names(function: Function, operands: Operands) -> dict[str, Sequence[str]]:
    """For each `tw.Shape` argument, what its sizes measure."""
    counts = {
        name: len(sizes_in(name, value))
        for name, value in operands.arguments.items()
        if function.definition.role(name) == "shape" and value is not None
    }
    return {
        name: EXTENT_NAMES[CHANNEL - count : CHANNEL]
        if count <= CHANNEL
        else [*map(str, range(count))]
        for name, count in counts.items()
    }


def _target(options: Options, whole_pixels: bool) -> Target:
    limits = dataclasses.replace(limits_of(options), binds_table_arguments=True)
    if whole_pixels:
        limits = dataclasses.replace(limits, narrowest_tile=_NARROWEST_PLAIN_TILE)
    if options.fragment:
        most = min(limits.destinations, _MOST_ATTACHMENTS)
        limits = dataclasses.replace(limits, bindings=NO_LIMIT, destinations=most)
    elif options.textures and options.target == "wgsl":
        limits = dataclasses.replace(limits, destinations=STORAGE_TEXTURES)
    return Target(limits, True, options.textures, options.fragment, whole_pixels)


def export_function(
    function: Function, operands: Operands, options: Options, keeps: Sequence[str] = ()
) -> Export:
    """Plans again, with a buffer in its place, for each texture that some kernel cannot use.

    `keeps` are the arguments that the results replace, as in `tw.method`.
    """
    is_tuned = not isinstance(operands.keywords.schedule, str | None)
    target = _target(options, whole_pixels=options.textures or not is_tuned)
    example = _specialize(function, operands, options, target.whole_pixels)
    example = _with_render_target(example) if options.fragment else example
    while True:
        exporter = _FunctionExporter(function, operands, options, example, target, keeps)
        if exported := exporter.export():
            return exported
        assert exporter.next_target != target, "the next plan would be the same"
        target = exporter.next_target


class _FunctionExporter:
    def __init__(
        self,
        function: Function,
        operands: Operands,
        options: Options,
        example: Specialization,
        target: Target,
        keeps: Sequence[str],
    ) -> None:
        self.operands, self.fragment = operands, options.fragment
        self.next_target = target
        """What to plan for, if this plan turns out not to serve."""
        self.is_usable = True
        graph = example.traced.graph
        self.builder = ExportBuilder(graph.name, options)
        self.sizes = SymbolicSizes(example, self.builder, _shape_names(function, operands))
        self.symbolic, self.plan = self.sizes.planned(target, operands.keywords.schedule)
        self.replaced = self._replaced(keeps)
        self.results = naming.result_names(self.symbolic.traced, self.replaced)
        self.names = naming.kernel_names(
            self.builder.name, graph.name, self.plan.kernels, lambda e: self.results.get(e, e.name)
        )
        for image in example.views:
            self._array(image)
        notes = self.builder.notes
        if fixed := [*self._compiled_in(function, example)]:
            notes.append(f"Compiled in: {listed(fixed)}.")
        for condition in self.sizes.conditions():
            self.builder.require(condition)
        notes += filter(None, (each.size_limit for each in graph.operations))

    def _compiled_in(self, function: Function, example: Specialization) -> Iterator[str]:
        """The arguments that a host cannot change."""
        operands, taken = self.operands, {*example.traced.sources.values()}
        for name, value in operands.arguments.items():
            is_free = name in taken or function.definition.role(name) == "shape"
            if name in example.pinned and name in operands.views:
                yield f"the contents of {name}"
            elif name in example.pinned or not (is_free or value is None):
                yield f"{name} = {_shown(value)}"
        for name in ("mode", "cval"):
            if (value := getattr(operands.keywords, name)) is not None:
                yield f"{name} = {_shown(value)}"

    def _replaced(self, keeps: Sequence[str]) -> dict[Image, Image]:
        """For each result that is the next run's input, that input."""
        traced, views = self.symbolic.traced, self.symbolic.views
        inputs = {traced.sources.get(image): image for image in views}
        replaced = dict(zip(traced.graph.outputs, (inputs.get(e) for e in keeps), strict=False))
        pairs = {
            new: old
            for new, old in replaced.items()
            if old and (new.dtype, views[new].shape) == (old.dtype, views[old].shape)
        }
        if len(pairs) < len(keeps):
            raise ArgumentError(
                f"keeps={tuple(keeps)} must name images that {traced.graph.name} takes, "
                "each with the shape and type of the result that replaces it"
            )
        return pairs

    def export(self) -> Export | None:
        launches = tuple(self._launches(self.plan.steps))
        if self.builder.options.sampler:
            is_used = any(each.sampler for each in self.builder.buffers)
            self.builder.notes.append(_SAMPLER_USED if is_used else _NO_SAMPLER)
        return self.builder.finish(launches) if self.is_usable else None

    def _without_textures(self, images: Iterable[Image]) -> None:
        """Notes that `images` must be buffers, or without any, that pixels cannot move whole."""
        target, self.is_usable = self.next_target, False
        keys = {each.name if each in self.plan.temporaries else each for each in images}
        if keys and self.fragment:
            raise not_a_fragment(self.builder.name, "writes some arrays other than pixel by pixel")
        whole_pixels = target.whole_pixels and bool(keys)
        buffered = target.buffered | keys
        self.next_target = dataclasses.replace(target, buffered=buffered, whole_pixels=whole_pixels)

    def _launches(self, steps: Sequence[KernelLaunch | HostLoop]) -> Iterator[Launch | Loop]:
        for step in steps:
            if isinstance(step, KernelLaunch):
                groups = () if self.fragment else map(formula_of, step.dispatch.groups)
                if kernel := self._kernel(step):
                    yield self.builder.launch(kernel, groups)
                continue
            index = step.counter
            counter = self.builder.parameter(index, index.name, 0, index.dtype, index.bounds)
            for pair in step.swaps:
                if len(textures := [each for each in pair if each in self.plan.textures]) == 1:
                    self._without_textures(textures)
            swaps = tuple((self._array(a), self._array(b)) for a, b in step.swaps)
            count = Size(formula_of(step.count))
            test = step.until
            until = Until(self._array(test.flag), test.every, test.at_first) if test else None
            yield Loop(count, counter.attr.name, tuple(self._launches(step.steps)), swaps, until)

    def _kernel(self, step: KernelLaunch) -> Kernel | None:
        """Lowers a launch's kernel, and runs the passes that only exports need."""
        kernel = dataclasses.replace(step.lower(), name=self.names[step])
        values, buffers, textures = self._bind(step, kernel)
        if self.fragment:
            self._check_draw(step, [*buffers.values()], textures)
        extents = [*map(formula_of, self.symbolic.arrangement.shape[:CHANNEL])]
        sampled = [each for each in values.values() if self.sizes.are_many and each.dtype is I32]
        resamples = "resampling" in step.facts
        kernel = polish.substitute(kernel, values, buffers)
        try:
            kernel = self._with_pixels(kernel, textures)
        except Unaddressable as error:
            self._without_textures(textures[each] for each in error.buffers if each in textures)
            return None
        kernel = polish.outline_border_maps(kernel, extents, [*dict.fromkeys(sampled)])
        kernel = polish.simplify(kernel, self.fragment, resamples)
        kernel = without_unused_variables(kernel)
        return polish.reword_comments(kernel, self.fragment)

    def _check_draw(
        self, step: KernelLaunch, buffers: Sequence[Buffer], textures: Mapping[Buffer, Image]
    ) -> None:
        name, written = self.builder.name, [each for each in buffers if each.writable]
        if self.symbolic.traced.states:
            raise not_a_fragment(name, "reads and writes its state")
        if not isinstance(step, GroupLaunch):
            raise not_a_fragment(name, "shares work between pixels")
        zeroed = {each.name for each in self.builder.buffers if each.is_zeroed}
        others = [e for e in written if e not in textures and not (e.atomic and e.name in zeroed)]
        if (others or textures.keys().isdisjoint(written)) and any(
            isinstance(each, Reduction) for each in self.symbolic.traced.graph.operations
        ):
            raise not_a_tile_or(name)
        if others:
            raise not_a_fragment(name, f"stores {others[0].name} as a table, or in 64 bits")
        if any(len(self._shape(textures[each])) > 2 for each in written if each in textures):
            raise ArgumentError("a fragment shader draws one image of up to 4 channels")
        self._fit_attachments([str(self._format(textures[e])) for e in written if e in textures])

    def _fit_attachments(self, formats: Sequence[str]) -> None:
        """Asks for a plan with fewer attachments to a draw, if these take too much tile memory."""
        limits = self.next_target.limits
        assert isinstance(limits, GpuLimits)
        if attachment_bytes(formats) > limits.attachment_bytes:
            fewer = min(limits.destinations, len(formats) - 1)
            limits = dataclasses.replace(limits, destinations=fewer)
            self.next_target = dataclasses.replace(self.next_target, limits=limits)
            self.is_usable = False

    def _with_pixels(self, kernel: Kernel, textures: Mapping[Buffer, Image]) -> Kernel:
        written = {image for buffer, image in textures.items() if buffer.writable}
        if both := [b for b, image in textures.items() if image in written and not b.writable]:
            raise Unaddressable(both)
        if any(each in STEPS for each in expressions(kernel.body)):  # a stride has become a number
            raise Unaddressable(textures)
        in_texels = {}
        for buffer, image in textures.items():
            texel = self._format(image)
            assert texel is not None
            layered, is_drawn = len(self._shape(image)) > 2, self.fragment and buffer.writable
            texture = texture_for(buffer, texel, self.builder.limits, layered, is_drawn)
            sampler = next(e.sampler for e in self.builder.buffers if e.name == buffer.name)
            in_texels[buffer] = InTexels(texture, image.dtype, texel_channels(image), sampler)
        return use_pixels(kernel, in_texels, self.builder.limits)

    def _shape(self, image: Image) -> Sequence[int]:
        if image in self.plan.temporaries:
            return self.plan.textures.get(image) or [self.plan.temporaries[image]]
        return self.sizes.shape(image)

    def _format(self, image: Image) -> str | None:
        if image in self.plan.textures:
            writes_any = self.fragment or not isinstance(self.builder.limits, WgslLimits)
            return temporary_format(image.dtype, texel_channels(image), writes_any)
        is_texture = image not in self.plan.temporaries and self.sizes.is_texture(image)
        name = self.results.get(image, image.name)
        return picture_format(name, image.dtype, texel_channels(image)) if is_texture else None

    @functools.cached_property
    def _flags(self) -> set[Image]:
        """The loops' flags, and the buffers that they trade places with."""
        loops = [*tested_loops(self.plan.steps)]
        flags = {each.until.flag for each in loops if each.until}
        return flags.union(*(pair for each in loops for pair in each.swaps if flags & {*pair}))

    def _array(self, image: Image) -> str:
        sizes, texel = self.sizes, self._format(image)
        described: dict[str, Any] = {"format": texel}
        if image in self.plan.temporaries:
            name, role = image.name, "temporary"
            described["channels"] = texel_channels(image) if texel else 1
            described["is_read_back"] = image in self._flags
        else:
            is_output, is_state = image in self.symbolic.traced.graph.outputs, sizes.is_state(image)
            name = self.results.get(image, image.name)
            role = "output" if is_output else "input and output" if is_state else "input"
            described["is_zeroed"] = self.fragment and is_output and not texel
            described |= {"channels": sizes.channels(image), "is_state": is_state}
            if image in (*self.replaced, *self.replaced.values()):
                described["is_state"] = True
            if image in self.replaced:
                described["replaces"] = self._array(self.replaced[image])
        if rows := sizes.rows.get(image):
            described["row_stride"] = Size(formula_of(rows.chosen))
            described["row_length"] = Size(formula_of(rows.packed))
        return self.builder.array(image, name, role, image.dtype, self._shape(image), **described)

    def _bind(
        self, step: KernelLaunch, lowered: Kernel
    ) -> tuple[dict[Expr, Expr], dict[Buffer, Buffer], dict[Buffer, Image]]:
        """The replacements for a kernel's numbers and buffers, and the textures among those."""
        values: dict[Expr, Expr] = {}
        buffers: dict[Buffer, Buffer] = {}
        textures: dict[Buffer, Image] = {}
        bound = zip(lowered.parameters, (*step.sources, *step.dispatch.fixed), strict=False)
        for parameter, source in bound:
            if isinstance(parameter, Expr):
                in_slices = {SLICE_STEP: build.const(1)}
                (values[parameter],) = rewrite([self._number(source)], replacements=in_slices)
            elif isinstance(source, Table):
                buffers[parameter] = self._table(source, parameter)
            else:
                assert isinstance(source, Image)
                buffers[parameter] = dataclasses.replace(parameter, name=self._array(source))
                if self._format(source):
                    textures[buffers[parameter]] = source
        if self.fragment:  # each pixel is the first thread of a threadgroup of its own
            values[node("builtin", I32, attr=("thread", 0))] = build.const(0)
        return values, buffers, textures

    def _table(self, table: Table, buffer: Buffer) -> Buffer:
        shape = [each if each.op == "const" else self._number(each.attr) for each in table.shape]
        return self.builder.table(table, buffer, shape, table.data)

    def _number(self, uniform: Any) -> Expr:
        """The host's expression for a `Uniform`, or for a size."""
        sources = self.symbolic.traced.sources
        if isinstance(size := self.plan.numbers.get(uniform, uniform), int):
            return formula_of(size)
        if uniform in sources:
            example = self.operands.arguments[sources[uniform]]
        else:  # a long table's extent, or a loop's counter
            extents = (
                self.operands.views[name].shape[axis]
                for table, name in sources.items()
                if isinstance(table, Table)
                for axis, extent in enumerate(table.shape)
                if extent.attr is uniform
            )
            example = next(extents, 0)
        return self.builder.parameter(uniform, uniform.name, example, uniform.dtype, uniform.bounds)


def _shown(value: Any) -> str:
    value = value.value if isinstance(value, Known) else value
    value = value.item() if isinstance(value, np.generic) else value
    return getattr(value, "__name__", None) or reprlib.repr(value)


def _with_render_target(example: Specialization) -> Specialization:
    """Adds the pixels of a tile reduction as an output, if there is nothing else to draw to.

    In a fragment shader each pixel is drawn, and ORs itself into its tile.
    """
    graph = example.traced.graph
    reductions = [each for each in graph.operations if isinstance(each, Reduction)]
    for each in reductions:
        ors = each.monoid.name == "or" or (each.monoid.name, each.monoid.dtype) == ("max", BOOL)
        if not (ors and each.tiles.keys() <= {ROW, COLUMN} and len(reductions) == 1):
            raise not_a_tile_or(graph.name)
    if not reductions or not all(map(is_reduced, graph.outputs)):
        return example
    (operand,) = reductions[0].operands
    drawn = operand if operand.values else copy_of(operand)
    dtype = storage_type(drawn.dtype, drawn.values)
    values = tuple(build.convert(each, dtype) for each in drawn.values)
    drawn = dataclasses.replace(drawn, name="drawn", dtype=dtype, values=values)
    graph = dataclasses.replace(graph, outputs=(*graph.outputs, drawn))
    sources = example.traced.sources
    views = {sources[image]: view for image, view in example.views.items() if image in sources}
    traced = dataclasses.replace(example.traced, graph=graph)
    return Specialization.of(
        traced, example.guard, example.pinned, example.arrangement, views, example.numbers
    )
