"""From a function's plan, or an explicit kernel's, to the launches of an export."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tilewise.call.arguments import sizes_in
from tilewise.call.function import Function
from tilewise.call.kernels import Launcher
from tilewise.call.operands import Operands
from tilewise.call.specialize import Specialization
from tilewise.call.transfers import view_of
from tilewise.dtypes import BOOL, I32
from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import CHANNEL, COLUMN, ROW, Image, Table, copy_of
from tilewise.ir.kernel import Buffer, Kernel
from tilewise.ir.operations import Reduction
from tilewise.ir.passes.tidy import without_unused_variables
from tilewise.ir.symbolic_int import formula_of
from tilewise.ir.traverse import rewrite, walk
from tilewise.language.core.context import UNROLL_BUDGET
from tilewise.language.kernel_tracing import extent_name
from tilewise.plan.reads import EXTENT_NAMES
from tilewise.plan.stencil import GroupLaunch
from tilewise.plan.steps import HostLoop, KernelLaunch
from tilewise.plan.target import Target, not_a_fragment, not_a_tile_or
from tilewise.runtime.array import c_strides
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.interop.frameworks import View
from tilewise.schedule.fusion import storage_type
from tilewise.targets.limits import NO_LIMIT, STORAGE_TEXTURES, GpuLimits, WgslLimits
from tilewise.tools.export import polish
from tilewise.tools.export.collect import ExportBuilder, limits_of
from tilewise.tools.export.options import Options
from tilewise.tools.export.result import Export, Launch, Loop, Size
from tilewise.tools.export.symbolic_sizes import TEXEL_CHANNELS, SymbolicSizes, is_reduced
from tilewise.tools.export.textures import Addressing, texture_for, use_textures

_AXIS_NAMES = {1: ("length",), 2: ("height", "width")}
_UNROLL_BUDGETS = (4, 48)


def _example_view(view: View, layout: str | None, textures: bool) -> View:
    """A view in C order or, for textures, with strides that keep channels from being flattened."""
    axis = layout.find("C") if layout and len(layout) == len(view.shape) else -1
    strides = [1] * len(view.shape)
    if textures and view.shape[axis] <= TEXEL_CHANNELS:
        strides = [2 * TEXEL_CHANNELS] * len(view.shape)
        strides[axis] = 2
    in_memory = tuple(strides) if textures else c_strides(view.shape)
    return view._replace(strides=in_memory, skew=0, has_format=False)


def _specialize(
    function: Function, operands: Operands, limits: GpuLimits, textures: bool
) -> Specialization:
    def with_layout(layout: str | None, budget: int) -> Specialization:
        views = {
            name: view._replace(device=CPU)
            if name in operands.tables
            else _example_view(view, layout, textures)
            for name, view in operands.views.items()
        }
        arguments = {name: operands.named[name] for name in operands.arguments}
        return function.specialize_for(arguments, views, operands.keywords, limits, budget)

    layout = with_layout(operands.keywords.layout, UNROLL_BUDGET).arrangement.layout
    for budget in _UNROLL_BUDGETS:
        with contextlib.suppress(LanguageError):  # some bodies cannot keep every loop
            return with_layout(layout, budget)
    return with_layout(layout, UNROLL_BUDGET)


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


def _target(limits: GpuLimits, textures: bool, fragment: bool) -> Target:
    limits = dataclasses.replace(limits, binds_table_arguments=True)
    if fragment:  # one draw cannot be split, so its host must ask for larger limits
        limits = dataclasses.replace(limits, bindings=NO_LIMIT)
    elif textures and isinstance(limits, WgslLimits):
        limits = dataclasses.replace(limits, destinations=STORAGE_TEXTURES)
    return Target(limits, True, textures, fragment)


class FunctionExporter:
    def __init__(self, function: Function, operands: Operands, options: Options) -> None:
        textures, fragment = options.textures, options.fragment
        example = _specialize(function, operands, limits_of(options), textures)
        example = _with_render_target(example) if fragment else example
        self.operands, self.fragment = operands, fragment
        graph = example.traced.graph
        self.builder = ExportBuilder(graph.name, options)
        self.sizes = SymbolicSizes(
            example, self.builder, textures, _shape_names(function, operands)
        )
        form = _target(self.builder.limits, textures, fragment)
        self.symbolic, self.plan = self.sizes.planned(form, operands.keywords.schedule)
        self.numbers = {step: number for number, step in enumerate(self.plan.kernels, 1)}
        if fragment and len(self.numbers) > 1:
            raise _not_one_draw(graph.name) if self.sizes.are_many else not_a_fragment(graph.name)
        for image in example.views:
            self._array(image)
        notes = self.builder.notes
        for name in sorted(example.pinned & operands.arguments.keys()):
            notes.append(f"The value of {name} shapes the code, and so is compiled in.")
        for condition in self.sizes.conditions():
            self.builder.require(condition)
        notes += filter(None, (each.size_limit for each in graph.operations))

    def export(self) -> Export:
        return self.builder.finish(self._launches(self.plan.steps))

    def _launches(self, steps: Sequence[KernelLaunch | HostLoop]) -> Iterator[Launch | Loop]:
        for step in steps:
            if isinstance(step, KernelLaunch):
                groups = () if self.fragment else map(formula_of, step.dispatch.groups)
                yield self.builder.launch(self._kernel(step), groups)
                continue
            index = step.counter
            counter = self.builder.parameter(index, index.name, 0, index.dtype, index.bounds)
            swaps = tuple((self._array(a), self._array(b)) for a, b in step.swaps)
            count = Size(formula_of(step.count))
            yield Loop(count, counter.attr.name, tuple(self._launches(step.steps)), swaps)

    def _kernel(self, step: KernelLaunch) -> Kernel:
        """Lowers a launch's kernel, and runs the passes that only exports need."""
        name = self.builder.name + f"_pass{self.numbers[step]}" * (len(self.numbers) > 1)
        kernel = dataclasses.replace(step.lower(), name=name)
        values, buffers, addressing = self._bind(step, kernel)
        extents = [*map(formula_of, self.symbolic.arrangement.shape[:CHANNEL])]
        sampled = [each for each in values.values() if self.sizes.are_many and each.dtype is I32]
        resamples = "resampling" in step.facts
        kernel = polish.substitute(kernel, values, buffers)
        kernel = use_textures(kernel, addressing)
        kernel = polish.outline_border_maps(kernel, extents, [*dict.fromkeys(sampled)])
        kernel = polish.simplify(kernel, self.fragment, resamples)
        kernel = without_unused_variables(kernel)
        kernel = polish.inline_temporaries(kernel)
        return polish.reword_comments(kernel, self.fragment)

    def _array(self, image: Image) -> str:
        if image in self.plan.temporaries:
            length = self.plan.temporaries[image]
            return self.builder.array(image, image.name, "temporary", image.dtype, [length])
        is_output = image in self.symbolic.traced.graph.outputs
        name, role = ("result", "output") if is_output else (image.name, "input")
        if self.symbolic.traced.sources.get(image) in self.symbolic.traced.states:
            role = "input and output"
        is_texture = self.sizes.is_texture(image)
        texel = texture_for(image, self.sizes.components(image)).format if is_texture else None
        shape = self.sizes.shape(image)
        return self.builder.array(
            image,
            name,
            role,
            image.dtype,
            shape,
            format=texel,
            is_zeroed=self.fragment and is_output and not is_texture,
        )

    def _bind(
        self, step: KernelLaunch, lowered: Kernel
    ) -> tuple[dict[Expr, Expr], dict[Buffer, Buffer], dict[Buffer, Addressing]]:
        """The replacements for a kernel's numbers and buffers, and the textures among those."""
        values: dict[Expr, Expr] = {}
        buffers: dict[Buffer, Buffer] = {}
        textures: dict[Buffer, Image] = {}
        bound = zip(lowered.parameters, (*step.sources, *step.dispatch.fixed), strict=False)
        for parameter, source in bound:
            if isinstance(parameter, Expr):
                values[parameter] = self._number(source)
            elif isinstance(source, Table):
                buffers[parameter] = self._table(source, parameter)
            else:
                assert isinstance(source, Image)
                buffers[parameter] = dataclasses.replace(parameter, name=self._array(source))
                if source in self.symbolic.views and self.sizes.is_texture(source):
                    textures[parameter] = source
        addressing = {
            buffers[parameter]: self._addressing(step, parameter, buffers[parameter], image)
            for parameter, image in textures.items()
        }
        for each in addressing.values():
            for stride in filter(None, (each.column, each.row, each.channel)):
                values.pop(stride, None)  # left as unknowns, for `use_textures`
        if self.fragment:  # each pixel is the first thread of a threadgroup of its own
            values[node("builtin", I32, attr=("thread", 0))] = build.const(0)
        return values, buffers, addressing

    def _addressing(
        self, step: KernelLaunch, parameter: Buffer, named: Buffer, image: Image
    ) -> Addressing:
        arrays = step.signature.arrays.values() if isinstance(step, GroupLaunch) else ()
        array = next((each for each in arrays if each.buffer is parameter), None)
        if array is None or not isinstance(step, GroupLaunch):
            raise ArgumentError(
                f"{self.builder.name} reads or writes {named.name} other than as a stencil does, "
                "so that cannot be a texture; export it with buffers"
            )
        texture = dataclasses.replace(
            texture_for(image, self.sizes.components(image)),
            name=named.name,
            writable=named.writable,
            layered=len(self.sizes.shape(image)) > 2,
            attachment=self.fragment and named.writable,
        )
        if texture.attachment and texture.layered:
            raise ArgumentError("a fragment shader draws one image of up to 4 channels")
        row = array.depth if step.geometry.is_transposed else array.row
        channel = array.channel if texture.components > 1 else None
        shape = self.symbolic.placements[image].shape
        x, y = (
            None if self.sizes.are_many and shape[axis] == 1 else stride  # it may broadcast
            for axis, stride in ((COLUMN, array.column), (ROW, row))
        )
        return Addressing(texture, image.dtype, x, y, channel)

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


def _not_one_draw(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} has results of different sizes, or must store one image before it computes "
        'another, and a fragment shader is one draw; export each step, or use stage="compute"'
    )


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


def export_kernel(
    launcher: Launcher, args: Sequence[Any], keywords: Mapping[str, Any], options: Options
) -> Export:
    if options.textures:
        raise ArgumentError(
            "an explicit kernel indexes buffers; it has no texture or fragment form"
        )
    plan = launcher.plan(limits_of(options), *args, **keywords)
    builder = ExportBuilder(launcher.definition.name, options)
    builder.notes += [
        f"It is compiled for {name} = {value}." for name, value in plan.pinned.items()
    ]
    values: dict[Expr, Expr] = {}
    buffers: dict[Buffer, Buffer] = {}
    sizes: dict[str, Expr] = {}
    for each, value in plan.values.items():
        if not isinstance(each, Buffer):
            values[each] = builder.parameter(each, each.attr.name, value, each.dtype, each.bounds)
        elif each not in plan.arguments:
            buffers[each] = builder.table(each, each, value.shape, value)
        else:
            name, view = plan.arguments[each], view_of(value)
            rank = len(view.shape)
            labels = _AXIS_NAMES.get(rank) or [f"extent{axis}" for axis in range(rank)]
            shape = [
                build.const(extent)
                if extent_name(name, axis) in plan.pinned
                else builder.size(f"{name}_{labels[axis]}", extent)
                for axis, extent in enumerate(view.shape)
            ]
            for axis in range(rank):
                sizes[f"{name}_extent{axis}"] = shape[axis]
                sizes[f"{name}_stride{axis}"] = _product(shape[axis + 1 :])
            role = "input and output" if each.writable else "input"
            called = builder.array(each, name, role, view.dtype, shape)
            buffers[each] = dataclasses.replace(each, name=called)
    rank = len(launcher.groups) if isinstance(launcher.groups, tuple) else 1
    for axis, (letter, count) in enumerate(zip("xyz", plan.dispatch.groups, strict=True)):
        name = f"groups_{letter}"
        sizes[name] = builder.size(name, count) if axis < rank else build.const(1)
    lengths = [_product(build.cast(n, I32) for n in each) for each in plan.scratch_shapes.values()]
    for each in walk([*(p for p in plan.kernel.parameters if isinstance(p, Expr)), *lengths]):
        if each.op == "var" and each not in values and each.attr.name in sizes:
            values[each] = build.cast(sizes[each.attr.name], each.dtype)
    groups = tuple(sizes[f"groups_{letter}"] for letter in "xyz")
    kernel = polish.substitute(plan.kernel, values, buffers)
    launch = builder.launch(kernel, groups, rewrite(lengths, replacements=dict(values)))
    return builder.finish([launch])


def _product(factors: Iterable[Expr | int]) -> Expr:
    exprs = sorted(map(build.as_expr, factors), key=lambda each: each.op == "const")
    return functools.reduce(build.mul, exprs, build.const(1))
