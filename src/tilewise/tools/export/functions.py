"""A stencil's or fused function's program."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewise import compiler
from tilewise.call.function import Function
from tilewise.call.operands import Operands
from tilewise.call.specialize import Specialization
from tilewise.dtypes import I32
from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import CHANNEL, Image, Table
from tilewise.ir.kernel import Buffer
from tilewise.ir.shapes import COMPARISONS, evaluate
from tilewise.ir.symbolic_int import formula_of
from tilewise.language.context import UNROLL_BUDGET
from tilewise.plan import steps
from tilewise.plan.stencil import StencilLaunch
from tilewise.plan.target import Target, not_a_fragment
from tilewise.runtime.array import c_strides
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.interop.frameworks import View
from tilewise.targets.limits import NO_LIMIT, GpuLimits
from tilewise.targets.wgsl import STORAGE_TEXTURES, WgslLimits
from tilewise.tools.export.polish import polish
from tilewise.tools.export.program import Program, Step, Turns, substitute
from tilewise.tools.export.result import Size
from tilewise.tools.export.sizes import TEXEL_CHANNELS, Sizes
from tilewise.tools.export.textures import Addressing, texture_for, use_textures
from tilewise.tools.export.tile_flags import with_a_target

_UNROLL_BUDGETS = (4, 48)


def _example_view(view: View, layout: str | None, textures: bool) -> View:
    """A texel's channels cannot be flattened into its row; spacing them rules that out."""
    axis = layout.find("C") if layout and len(layout) == len(view.shape) else -1
    strides = [1] * len(view.shape)
    if textures and view.shape[axis] <= TEXEL_CHANNELS:
        strides = [2 * TEXEL_CHANNELS] * len(view.shape)
        strides[axis] = 2
    return view._replace(strides=tuple(strides) if textures else c_strides(view.shape), skew=0)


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
        given = {name: operands.named[name] for name in operands.given}
        return function.specialize_for(given, views, operands.keywords, limits, budget)

    layout = with_layout(operands.keywords.layout, UNROLL_BUDGET).arrangement.layout
    for budget in _UNROLL_BUDGETS:
        with contextlib.suppress(LanguageError):  # some bodies cannot keep every loop
            return with_layout(layout, budget)
    return with_layout(layout, UNROLL_BUDGET)


def _target(limits: GpuLimits, textures: bool, fragment: bool) -> Target:
    limits = dataclasses.replace(limits, binds_given_tables=True)
    if fragment:  # one draw cannot be split, so its host must ask for larger limits
        limits = dataclasses.replace(limits, bindings=NO_LIMIT)
    elif textures and isinstance(limits, WgslLimits):
        limits = dataclasses.replace(limits, targets=STORAGE_TEXTURES)
    return Target(limits, True, textures, fragment)


def program_of(
    function: Function,
    args: Sequence[Any],
    options: Mapping[str, Any],
    limits: GpuLimits,
    textures: bool,
    stage: str,
) -> Program:
    operands = Operands(function.definition, *function.bind(args, options))
    made = _specialize(function, operands, limits, textures)
    made = with_a_target(made) if stage == "fragment" else made
    return _Exporter(made, operands, limits, textures, stage == "fragment").program


class _Exporter:
    def __init__(
        self,
        made: Specialization,
        operands: Operands,
        limits: GpuLimits,
        textures: bool,
        fragment: bool,
    ) -> None:
        self.operands, self.textures, self.fragment = operands, textures, fragment
        graph = made.traced.graph
        self.program = Program(graph.name)
        self.sizes = Sizes(made, self.program, textures)
        self.made = self.sizes.made
        request = operands.keywords.schedule
        self.plan = compiler.plan(
            graph,
            self.made.placements,
            self.made.shapes(),
            _target(limits, textures, fragment),
            request,
        )
        self.numbers = {step: number for number, step in enumerate(self.plan.kernels, 1)}
        if fragment and len(self.numbers) > 1:
            raise not_a_fragment(graph.name)
        for image in made.views:
            self._array(image)
        for name in sorted(made.pinned & operands.given.keys()):
            self.program.notes.append(
                f"The value of {name} shapes the code, and so is compiled in."
            )
        for comparison, outcome in made.traced.decisions.items():
            self.program.notes.append(self._decision(comparison, outcome))
        self.program.notes += filter(None, (each.size_limit for each in graph.operations))
        self.program.steps += self._steps(self.plan.steps)

    def _decision(self, comparison: Expr, outcome: bool) -> str:
        sizes = (evaluate(each, self.made.shapes().like) for each in comparison.args)
        left, right = (Size(formula_of(each)) for each in sizes)
        condition = f"{left} {COMPARISONS[comparison.op]} {right}"
        return f"It is for sizes at which {condition} is {str(outcome).lower()}."

    def _steps(
        self, planned: Sequence[steps.KernelLaunch | steps.HostLoop]
    ) -> Iterator[Step | Turns]:
        for step in planned:
            if isinstance(step, steps.KernelLaunch):
                yield self._step(step)
                continue
            own = step.counter
            counter = self.program.parameter(own, own.name, 0, own.dtype, own.bounds)
            swaps = tuple((self._array(a), self._array(b)) for a, b in step.swaps)
            yield Turns(formula_of(step.count), counter, tuple(self._steps(step.steps)), swaps)

    def _array(self, image: Image) -> str:
        if image in self.plan.temporaries:
            length = self.plan.temporaries[image]
            return self.program.array(image, image.name, "temporary", image.dtype, [length])
        is_output = image in self.made.traced.graph.outputs
        name, role = ("result", "output") if is_output else (image.name, "input")
        if self.made.traced.sources.get(image) in self.made.traced.states:
            role = "input and output"
        is_texture = self.sizes.is_texture(image)
        texel = texture_for(image, self.sizes.components(image)).format if is_texture else None
        shape = self.sizes.shape(image)
        return self.program.array(
            image,
            name,
            role,
            image.dtype,
            shape,
            format=texel,
            is_zeroed=self.fragment and is_output and not is_texture,
        )

    def _step(self, step: steps.KernelLaunch) -> Step:
        name = self.program.name
        name += f"_pass{self.numbers[step]}" * (len(self.numbers) > 1)
        lowered = dataclasses.replace(step.lower(), name=name)
        values: dict[Expr, Expr] = {}
        buffers: dict[Buffer, Buffer] = {}
        textures: dict[Buffer, Image] = {}
        given = zip(lowered.parameters, (*step.sources, *step.dispatch.fixed), strict=False)
        for parameter, source in given:
            if isinstance(parameter, Expr):
                values[parameter] = self._number(source)
            elif isinstance(source, Table):
                buffers[parameter] = self._table(source, parameter)
            else:
                assert isinstance(source, Image)
                buffers[parameter] = dataclasses.replace(parameter, name=self._array(source))
                if source in self.made.views and self.sizes.is_texture(source):
                    textures[parameter] = source
        addressing = {
            buffers[own]: self._addressing(step, own, buffers[own], image)
            for own, image in textures.items()
        }
        for each in addressing.values():
            for stride in (each.column, each.row, each.channel):
                values.pop(stride, None)  # type: ignore[arg-type]
        if self.fragment:  # each pixel is the first thread of a threadgroup of its own
            values[node("builtin", I32, attr=("thread", 0))] = build.const(0)
        kernel = substitute(lowered, values, buffers)
        kernel = use_textures(kernel, addressing) if addressing else kernel
        extents = [*map(formula_of, self.made.arrangement.shape[:CHANNEL])]
        groups = () if self.fragment else tuple(map(formula_of, step.dispatch.groups))
        return Step(polish(kernel, extents, self.fragment), groups)

    def _addressing(
        self, step: steps.KernelLaunch, own: Buffer, named: Buffer, image: Image
    ) -> Addressing:
        arrays = step.signature.arrays.values() if isinstance(step, StencilLaunch) else ()
        array = next((each for each in arrays if each.buffer is own), None)
        if array is None or not isinstance(step, StencilLaunch):
            raise ArgumentError(
                f"{self.program.name} reads or writes {named.name} other than as a stencil does, "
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
        return Addressing(texture, image.dtype, array.column, row, channel)

    def _table(self, table: Table, buffer: Buffer) -> Buffer:
        shape = [each if each.op == "const" else self._number(each.attr) for each in table.shape]
        return self.program.table(table, buffer, shape, table.data)

    def _number(self, uniform: Any) -> Expr:
        """Of a `Uniform`, or of a size."""
        sources = self.made.traced.sources
        if isinstance(size := self.plan.numbers.get(uniform, uniform), int):
            return formula_of(size)
        if uniform in sources:
            example = self.operands.given[sources[uniform]]
        else:  # a long table's extent, or a loop's counter
            extents = (
                self.operands.views[name].shape[axis]
                for table, name in sources.items()
                if isinstance(table, Table)
                for axis, extent in enumerate(table.shape)
                if extent.attr is uniform
            )
            example = next(extents, 0)
        return self.program.parameter(uniform, uniform.name, example, uniform.dtype, uniform.bounds)
