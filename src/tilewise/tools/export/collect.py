"""Collecting an export's parameters, buffers and kernels, and printing them as one file."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tilewise.codegen.clike import EmbeddedTable
from tilewise.codegen.graphics import GraphicsPrinter
from tilewise.codegen.legalize import legalize
from tilewise.codegen.names import Names
from tilewise.codegen.shader import ShaderPrinter, attachments, entry_of, sampled_textures
from tilewise.dtypes import I32, DType, Interval
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer as KernelBuffer
from tilewise.ir.kernel import Kernel, Parameter, statements
from tilewise.ir.passes import Pass
from tilewise.ir.passes.tidy import without_unused_variables
from tilewise.ir.statements import buffers_accessed, limit_of, variables_read
from tilewise.ir.symbolic_int import formula_of
from tilewise.targets.abi import packing, uniform_format
from tilewise.targets.limits import GpuLimits, WgslLimits
from tilewise.targets.verify import threadgroup_bytes
from tilewise.tools.export import direct3d, families, opengl
from tilewise.tools.export.dialects import DIALECTS
from tilewise.tools.export.host import with_instructions
from tilewise.tools.export.options import Options
from tilewise.tools.export.result import (
    LONGEST_AXIS,
    Buffer,
    Condition,
    Export,
    Launch,
    Loop,
    Size,
    flattened,
)
from tilewise.tools.export.swift import syntax
from tilewise.tools.export.swift.function import swift_function
from tilewise.tools.export.wording import finished

ANY_SIZE = 1, I32.limits[1] // 2


def limits_of(options: Options) -> GpuLimits:
    limits = DIALECTS[options.target].limits
    return families.within_family(limits, options.family) if options.family else limits


class ExportBuilder:
    """Collects the parts of an export, under names that are safe in every language."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options, self.target = options.name or name, options, options.target
        self.limits, self.dialect = limits_of(options), DIALECTS[options.target]
        self.kernels: list[Kernel] = []
        self.buffers: list[Buffer] = []
        self.parameters: dict[Expr, Any] = {}
        """The variables that the host sets, with their values in the example."""
        self.notes: list[str] = []
        self.conditions: list[Condition] = []
        printers = (e.printer for e in DIALECTS.values() if e.shares_names or e is self.dialect)
        taken = (name for each in printers for name in (*each.reserved, *each.helpers))
        self._names = Names({*taken, *syntax.RESERVED, "zero"})
        self._variables: dict[object, Expr] = {}
        self._tables: dict[object, EmbeddedTable] = {}

    def parameter(
        self, key: object, name: str, example: Any, dtype: DType = I32, bounds: Any = None
    ) -> Expr:
        if key not in self._variables:
            name = self._names.of(key, name)
            self._variables[key] = build.variable(name, dtype, bounds=bounds)
            self.parameters[self._variables[key]] = example
            if bounds and bounds[0] < 0 and bounds != dtype.limits:
                self.notes.append(f"{name} may be from {bounds[0]} to {bounds[1]}.")
        return self._variables[key]

    def size(self, name: str, example: int) -> Expr:
        return self.parameter(("size", name), name, example, bounds=ANY_SIZE)

    def forget_parameters(self) -> None:
        """Drops the parameters and the notes. Each keeps its name if it is asked for again."""
        self.parameters, self._variables, self.notes = {}, {}, []

    def require(self, condition: Condition) -> None:
        if all(str(each) != str(condition) for each in self.conditions):
            self.conditions.append(condition)
            self.notes.append(f"It is for sizes at which {condition}.")

    def array(
        self,
        key: object,
        name: str,
        role: Any,
        dtype: DType,
        shape: Iterable[Expr | int],
        **more: Any,
    ) -> str:
        """Adds the array for `key` if it is new, and returns its name."""
        name = self._names.of(key, name)
        if all(each.name != name for each in self.buffers):
            sizes = tuple(
                Size(each if isinstance(each, Expr) else formula_of(each)) for each in shape
            )
            self.buffers.append(Buffer(name, role, dtype.numpy, sizes, **more))
        return name

    def table(
        self, key: object, buffer: KernelBuffer, shape: Iterable[Expr | int], data: Any
    ) -> KernelBuffer:
        """The replacement for a table's `buffer`. `data` is None if the host provides it."""
        if data is None or data.size > self.dialect.most_embedded:
            name = self.array(key, buffer.name, "input", buffer.dtype, shape, contents=data)
            return KernelBuffer(name, buffer.dtype, "device")
        dtype = buffer.dtype.arithmetic
        # At file scope, a bare name could be one of the language's own functions.
        name = self._names.of(key, f"{buffer.name}_table")
        values = tuple(np.ravel(data).astype(dtype.numpy).tolist())
        table = EmbeddedTable(name, dtype, "constant", data.size, values=values)
        return self._tables.setdefault(key, table)

    def launch(
        self, kernel: Kernel, groups: Iterable[Expr], lengths: Iterable[Expr] = ()
    ) -> Launch:
        """Adds a kernel. `lengths` are those of its threadgroup arrays that are sized at launch."""
        kernel = _without_unused_parameters(without_unused_variables(kernel), self.parameters)
        self.kernels.append(kernel)
        samplers = {each.name: each.sampler for each in sampled_textures(kernel)}
        self.buffers = [
            dataclasses.replace(each, sampler=samplers.get(each.name, each.sampler))
            for each in self.buffers
        ]
        types = (each.dtype.numpy for each in kernel.sized_at_launch)
        launch = Launch(
            entry_of(kernel),
            _names(kernel.parameters if self.target == "cuda" else kernel.arrays),
            tuple(map(Size, groups)),
            math.prod(kernel.threads),
            threadgroup_bytes(kernel),
            tuple(zip(map(Size, lengths), types, strict=True)),
            threadgroup=(math.prod(kernel.threads), 1, 1)
            if self.target == "cuda"
            else kernel.threads,
            attachments=_names(attachments(kernel)),
            samplers=_names(sampled_textures(kernel)),
            writes=_names(each for each in kernel.arrays if each.writable),
        )
        if self.target == "wgsl" and len(kernel.parameters) == len(kernel.arrays):
            legal = legalize(kernel, "wgsl", self.limits)
            alone = DIALECTS["wgsl"].printer(self.limits, legal, is_export=True)
            return dataclasses.replace(launch, reads_parameters="params.zero" in alone.source())
        if self.target != "cuda":
            return launch
        # Last come the offsets of those arrays into one block of memory.
        sizes = [*map(str, launch.threadgroup_sizes)]
        offsets = (" + ".join(sizes[:count]) or "0" for count in range(len(sizes)))
        return dataclasses.replace(launch, arguments=(*launch.arguments, *offsets))

    def _ranges(self) -> Iterator[tuple[str, Interval]]:
        strides = {each.row_stride.formula for each in self.buffers if each.row_stride}
        for each, example in self.parameters.items():
            if each.dtype.kind in "iu":
                low, high = each.bounds
                is_short = high == ANY_SIZE[1] and example <= LONGEST_AXIS and each not in strides
                yield each.attr.name, (low, LONGEST_AXIS if is_short else high)

    @Pass.PRINT(str)
    def finish(self, launches: Iterable[Launch | Loop]) -> Export:
        launches, kernels, target = tuple(launches), self.kernels, self.target
        uniforms = [p for p in self.parameters if any(p in each.parameters for each in kernels)]
        if target != "cuda":  # shaders share one struct
            kernels = [dataclasses.replace(k, parameters=(*k.arrays, *uniforms)) for k in kernels]
        buffers, examples = self.buffers, {k.attr.name: v for k, v in self.parameters.items()}
        if target == "glsl":
            kernels, buffers = opengl.with_tables_as_textures(kernels, buffers, examples)
        elif target == "hlsl":
            loops = (each for each in flattened(launches) if isinstance(each, Loop))
            swaps = [pair for each in loops for pair in each.swaps]
            kernels, buffers = direct3d.with_one_stride(kernels, buffers, swaps)
        kernels = [finished(each, self.dialect.printer, self.limits) for each in kernels]
        prefix = self.options.name or ""
        printer = self.dialect.printer(self.limits, *kernels, is_export=True, prefix=prefix)
        source = printer.source()
        declared = {entry_of(each): threadgroup_bytes(each) for each in kernels}
        launches = _changed(launches, "threadgroup_bytes", declared)
        if isinstance(printer, GraphicsPrinter):
            launches = _changed(launches, "slots", printer.slots)
        if isinstance(printer, ShaderPrinter) and printer.attachments:
            launches = _changed(launches, "vertex", {entry_of(e): printer.vertex for e in kernels})
        has_words = isinstance(self.limits, WgslLimits)
        layout = uniform_format(uniforms) if has_words else f"{packing(uniforms)[0]}0q"
        exported = Export(
            self.name,
            target,
            source,
            tuple(buffers),
            launches,
            examples,
            {each.attr.name: each.dtype for each in uniforms},
            layout if uniforms or "params.zero" in source else "",
            conditions=tuple(self.conditions),
            ranges=dict(self._ranges()),
            family=families.least_family(kernels) if target == "metal" else None,
        )
        if target == "metal":
            exported = dataclasses.replace(exported, swift=swift_function(exported))
        limits = {limit_of(each) for kernel in self.kernels for each in statements(kernel.body)}
        bounds = (
            f"A loop here must take fewer than {n:,} iterations." for n in sorted(limits) if n
        )
        source = with_instructions(exported, [*self.notes, *bounds])
        exported = dataclasses.replace(exported, source=self.dialect.first_line + source)
        return opengl.with_shaders(exported) if target == "glsl" else exported


def _changed(
    launches: Iterable[Launch | Loop], field: str, by_entry: Mapping[str, Any]
) -> tuple[Launch | Loop, ...]:
    return tuple(
        dataclasses.replace(each, **{field: by_entry[each.entry]})
        if isinstance(each, Launch)
        else dataclasses.replace(each, launches=_changed(each.launches, field, by_entry))
        for each in launches
    )


def _names(parameters: Iterable[Parameter]) -> tuple[str, ...]:
    return tuple(each.attr.name if isinstance(each, Expr) else each.name for each in parameters)


def _without_unused_parameters(kernel: Kernel, numbers: Iterable[Expr]) -> Kernel:
    """Declares the arrays that `kernel` uses, and then those of `numbers` that it reads."""
    body = statements(kernel.body)
    used = {each for one in body for each in (*variables_read(one), *buffers_accessed(one))}
    offered: list[Parameter] = [*kernel.arrays, *numbers]
    return dataclasses.replace(kernel, parameters=tuple(each for each in offered if each in used))
