"""A stencil's or fused function's program, with a schedule that is chosen to be read."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tilewise.api import compiler
from tilewise.api.function import Function
from tilewise.api.operands import Operands
from tilewise.api.specialize import Specialization
from tilewise.dtypes import I32
from tilewise.errors import ArgumentError, LanguageError, LimitError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Buffer
from tilewise.ir.limits import GpuLimits
from tilewise.ir.stages import Image, Table, Uniform
from tilewise.ir.verify import threadgroup_bytes
from tilewise.language.context import UNROLL_BUDGET
from tilewise.lower.signature import Signature
from tilewise.runtime.array import c_strides
from tilewise.runtime.cpu import CPU
from tilewise.runtime.frameworks import View
from tilewise.schedule import gpu
from tilewise.schedule.geometry import CHUNK, Form
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block, GpuSchedule
from tilewise.schedule.staging import turned
from tilewise.tools.export.polish import polish
from tilewise.tools.export.program import Program, Step, substitute
from tilewise.tools.export.result import ceiling
from tilewise.tools.export.sizes import TEXEL_CHANNELS, Sizes
from tilewise.tools.export.textures import Addressing, texture_for, use_textures

_UNROLL_BUDGETS = (4, 48)
_THREADS = 256
_TILES = (Block(8, 32), Block(4, 32), Block(2, 32))
"""One value for each thread, or fewer if threadgroup memory is short."""


def _example_view(view: View, layout: str | None, textures: bool) -> View:
    """A texel's channels cannot be flattened into its row; spacing them rules that out."""
    axis = layout.find("C") if layout and len(layout) == len(view.shape) else -1
    strides = [1] * len(view.shape)
    if textures and view.shape[axis] <= TEXEL_CHANNELS:
        strides = [2 * TEXEL_CHANNELS] * len(view.shape)
        strides[axis] = 2
    return view._replace(strides=tuple(strides) if textures else c_strides(view.shape), skew=0)


def _specialize(function: Function, operands: Operands, textures: bool) -> Specialization:
    def with_layout(layout: str | None, budget: int) -> Specialization:
        views = {
            name: view._replace(device=CPU)
            if name in operands.tables
            else _example_view(view, layout, textures)
            for name, view in operands.views.items()
        }
        given = {name: operands.named[name] for name in operands.given}
        return function.specialize_for(given, views, operands.keywords, budget)

    layout = with_layout(operands.keywords.layout, UNROLL_BUDGET).arrangement.layout
    for budget in _UNROLL_BUDGETS:
        with contextlib.suppress(LanguageError):  # some bodies cannot keep every loop
            return with_layout(layout, budget)
    return with_layout(layout, UNROLL_BUDGET)


def program_of(
    function: Function,
    args: Sequence[Any],
    options: Mapping[str, Any],
    limits: GpuLimits,
    textures: bool,
    stage: str,
) -> Program:
    operands = Operands(function.definition, *function.bind(args, options))
    made = _specialize(function, operands, textures)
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
        self.made, self.operands, self.limits = made, operands, limits
        self.textures, self.fragment = textures, fragment
        graph, self.request = made.traced.graph, operands.keywords.schedule
        self.program = Program(graph.name)
        self.sizes = Sizes(made, self.program, textures)
        plan = compiler.plan(graph, self.sizes.geometry, limits, self.request or "direct")
        groups = compiler.groups_of(graph, limits, self.sizes.geometry.interleave)
        if fragment and (len(groups) > 1 or len(groups[0].phases) > 1):
            raise ArgumentError(
                f"{graph.name} shares stages between neighbouring pixels, which a fragment "
                'shader cannot; export each stencil by itself, or use stage="compute"'
            )
        self.arguments = {image: image for image in made.views}
        self.arguments.update(zip(plan.results, graph.outputs, strict=True))
        for image in made.views:
            self._array(image)
        for name in sorted(made.pinned & operands.given.keys()):
            self.program.notes.append(
                f"The value of {name} shapes the code, and so is compiled in."
            )
        for number, (group, step) in enumerate(zip(groups, plan.steps, strict=True), 1):
            name = f"{graph.name}_pass{number}" if len(plan.steps) > 1 else graph.name
            on_its_side = turned(group)
            step = self._scheduled(step, on_its_side or group)
            self.program.steps.append(self._step(step, name, on_its_side is not None))

    def _array(self, image: Image) -> str:
        if image not in self.arguments:
            length = self.sizes.temporary(image)[1]
            return self.program.array(image, image.name, "temporary", image.dtype, [length])
        own = self.arguments[image]
        is_output = own in self.made.traced.graph.outputs
        name, role = ("result", "output") if is_output else (own.name, "input")
        texel = texture_for(own, self.sizes.components(own)).format if self.textures else None
        return self.program.array(own, name, role, own.dtype, self.sizes.shape(own), format=texel)

    def _scheduled(self, step: compiler.Step, plain: Group) -> compiler.Step:
        schedule, signature = step.schedule, step.signature
        assert isinstance(schedule, GpuSchedule)
        schedule = dataclasses.replace(schedule, folds_often=True)  # the image may be any size
        if isinstance(self.request, GpuSchedule) and not self.textures:
            return dataclasses.replace(step, schedule=schedule)
        staged = self.request == "staged" and schedule.stage_inputs and not self.fragment
        group = gpu.prepare(plain, staged, False)
        known = dict(zip(signature.arrays, signature.variant.forms, strict=True))
        steps = (
            None if self.textures else known[each].step for each in (*group.inputs, *group.targets)
        )
        forms = tuple(Form(each, aligned=False) for each in steps)
        signature = Signature(group, signature.variant._replace(forms=forms))
        step, blocks = dataclasses.replace(step, group=group), (Block(1, 1),) * len(group.phases)
        tiles = (Block(1, _THREADS), *_TILES) if step.group.rank == 1 else _TILES
        for tile in (Block(1, 1),) if self.fragment else tiles:
            threads = CHUNK if self.fragment else _THREADS  # a tile is whole chunks
            schedule = GpuSchedule(threads, tile, blocks, staged, folds_often=True)
            step = dataclasses.replace(step, schedule=schedule, signature=signature)
            if threadgroup_bytes(step.lower()) <= self.limits.threadgroup_bytes:
                return step
        raise LimitError(f"{step.group.name} does not fit in the target's threadgroup memory")

    def _step(self, step: compiler.Step, name: str, is_turned: bool) -> Step:
        """A step that is turned takes the depth for its rows."""
        signature, sizes = step.signature, self.sizes
        geometry = sizes.in_formulas({each: self.arguments.get(each) for each in signature.arrays})
        numbers = sizes.geometry
        if is_turned:
            geometry, numbers = geometry.turned(), numbers.turned()
        formulas = map(build.as_expr, signature.sizes_for(geometry))
        values: dict[Expr, Expr] = dict(zip(signature.sizes, formulas, strict=True))
        buffers: dict[Buffer, Buffer] = {}
        for table, buffer in signature.tables.items():
            buffers[buffer] = self._table(table, buffer)
        for uniform, variable in signature.numbers.items():
            values[variable] = self._number(uniform)
        addressing: dict[Buffer, Addressing] = {}
        for image, array in signature.arrays.items():
            buffer = dataclasses.replace(array.buffer, name=self._array(image))
            buffers[array.buffer] = buffer
            if self.textures and image in self.arguments:
                own = self.arguments[image]
                texture = dataclasses.replace(
                    texture_for(own, sizes.components(own)),
                    name=buffer.name,
                    writable=buffer.writable,
                    layered=len(sizes.shape(own)) > 2,
                    attachment=self.fragment and buffer.writable,
                )
                if texture.attachment and texture.layered:
                    raise ArgumentError("a fragment shader draws one image of up to 4 channels")
                channel = array.channel if texture.components > 1 else None
                row = array.depth if is_turned else array.row
                addressing[buffer] = Addressing(texture, own.dtype, array.column, row, channel)
                for stride in (array.column, row, channel):
                    values.pop(stride, None)  # type: ignore[arg-type]
        if self.fragment:  # each pixel is the first thread of a threadgroup of its own
            values[node("builtin", I32, attr=("thread", 0))] = build.const(0)
        kernel = substitute(dataclasses.replace(step.lower(), name=name), values, buffers)
        kernel = use_textures(kernel, addressing) if addressing else kernel
        kernel = polish(kernel, [*map(sizes.formula, sizes.geometry.extents)], self.fragment)
        assert isinstance(step.schedule, GpuSchedule)
        rows, columns = step.schedule.tile
        across = ceiling(sizes.formula(numbers.row_length), columns)
        groups = across, ceiling(sizes.formula(numbers.height), rows), sizes.formula(numbers.layers)
        return Step(kernel, () if self.fragment else groups)

    def _table(self, table: Table, buffer: Buffer) -> Buffer:
        shape = [each if each.op == "const" else self._number(each.attr) for each in table.shape]
        return self.program.table(table, buffer, shape, table.data)

    def _number(self, uniform: Uniform) -> Expr:
        sources = self.made.traced.sources
        if uniform in sources:
            example = self.operands.given[sources[uniform]]
        else:  # a long table's extent
            example = next(
                self.operands.views[name].shape[axis]
                for table, name in sources.items()
                if isinstance(table, Table)
                for axis, extent in enumerate(table.shape)
                if extent.attr is uniform
            )
        return self.program.parameter(uniform, uniform.name, example, uniform.dtype, uniform.bounds)
