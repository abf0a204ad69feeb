"""The dialects for people to read: with textures, fragment shaders, and several kernels a file."""

import abc
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from tilewise.codegen.clike import Printer
from tilewise.codegen.cuda import CudaPrinter
from tilewise.codegen.metal import MetalPrinter
from tilewise.codegen.names import entry_name
from tilewise.codegen.shader import arrays_of, constants_in, sized_at_launch
from tilewise.codegen.terms import Term
from tilewise.codegen.wgsl import WgslPrinter
from tilewise.dtypes import I32, DType
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel
from tilewise.lower.borders import map_border
from tilewise.targets import metal, wgsl
from tilewise.targets.limits import H100, GpuLimits
from tilewise.targets.packing import packing
from tilewise.targets.verify import threadgroup_bytes
from tilewise.tools.export.polish import FOLD
from tilewise.tools.export.program import Program, Step, Turns, each_step, without_unused
from tilewise.tools.export.result import Export, Launch, Loop, Size
from tilewise.tools.export.textures import Texture

LIMITS: dict[str, GpuLimits] = {"metal": metal.APPLE, "cuda": H100, "wgsl": wgsl.BASELINE}
_WIDTH = 100
_BREAK = re.compile(r"(,|&&|\|\|| [=+*?:-]) ")


def _attachments(kernel: Kernel) -> list[Texture]:
    return [each for each in arrays_of(kernel) if isinstance(each, Texture) and each.attachment]


def vertex_entry(entry: str) -> str:
    return entry.removesuffix("fragment") + "vertex"


def _entry(kernel: Kernel) -> str:
    name = entry_name(kernel.name)
    return name.removesuffix("kernel") + "fragment" if _attachments(kernel) else name


class _Readable(Printer):
    def line(self, text: str) -> None:
        indent = "  " * self.depth
        if len(indent + text) <= _WIDTH or "\n" in text or "//" in text:
            super().line(text)
            return
        # Broken where the nesting is shallowest, which keeps a call's arguments together.
        depths = list(itertools.accumulate((c in "([") - (c in ")]") for c in text))
        breaks = [m.end() - 1 for m in _BREAK.finditer(text[: _WIDTH - len(indent) + 1])]
        at = max(breaks, key=lambda at: at - 45 * depths[at], default=0)
        super().line(text[:at] if at else text)
        if at:
            self.line("    " + text[at + 1 :])

    def special(self, expr: Expr) -> str | None:
        if expr.op == FOLD:
            mode = expr.attr
            formula = lambda index, size: Term(map_border(index.expr, size.expr, mode))  # noqa: E731
            return self.routine(f"{mode}Index", formula, expr.args, ("index", "size"))
        if expr.op == "min" and expr.args[0].op == "max" and "clamp" in self.reserved:
            (value, low), high = expr.args[0].args, expr.args[1]
            if expr.dtype is I32 and low.bounds[1] <= high.bounds[0]:
                return self.call("clamp", value, low, high)
        return super().special(expr)  # type: ignore[safe-super]


class _Textured(_Readable):
    @abc.abstractmethod
    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        """A call that reads it, or writes it."""

    def element(self, buffer: Buffer, index: Expr, dtype: DType, lanes: int) -> str:
        if isinstance(buffer, Texture):
            return self.texel(buffer, index)
        return super().element(buffer, index, dtype, lanes)  # type: ignore[safe-super]

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        if not isinstance(buffer, Texture):
            super().store(buffer, index, value)
        elif buffer.attachment:
            self.line(f"colors.{self.name(buffer)} = {self.text(value)};")
        else:
            self.line(f"{self.texel(buffer, index, value)};")


class _Fragment(Printer):
    """A kernel with one pixel for each threadgroup."""

    def builtin(self, name: str, axis: int) -> str:
        return self.call(self.type(I32), f"pixel.{'xy'[axis]}") if axis < 2 else "0"

    def ending(self) -> None:
        self.line("return colors;")


class _Metal(_Textured, MetalPrinter):
    reserved = MetalPrinter.reserved | {"pixel", "colors"}

    def resources(self) -> list[str]:
        sized = sized_at_launch(self.kernel)
        return [
            *filter(None, super().resources()),
            *(
                f"threadgroup {self.element_type(each)}* {self.name(each)} [[threadgroup({n})]]"
                for n, each in enumerate(sized)
            ),
        ]

    def length_at_launch(self, buffer: Buffer) -> None:
        return None

    def resource(self, buffer: Buffer, number: int) -> str:
        if not isinstance(buffer, Texture):
            return super().resource(buffer, number)
        access = "write" if buffer.writable else "read"
        kind = f"texture2d{'_array' * buffer.layered}<{self.type(buffer.dtype)}, access::{access}>"
        return "" if buffer.attachment else f"{kind} {self.name(buffer)} [[texture({number})]]"

    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        x, y, *layer = index.args
        place = self.call("uint2", x, y), *(self.call("uint", each) for each in layer)
        return self.call(f"{self.name(texture)}.{'write' if written else 'read'}", *written, *place)


class _MetalFragment(_Fragment, _Metal):
    def heading(self) -> None:
        entry = _entry(self.kernel)
        self.line("struct Corner {\n  float4 position [[position]];\n};\n\nstruct Colors {")
        for number, each in enumerate(_attachments(self.kernel)):
            self.line(f"  {self.type(each.dtype, 4)} {self.name(each)} [[color({number})]];")
        self.line("};\n\n// One triangle that covers the target.")
        self.line(f"vertex Corner {vertex_entry(entry)}(uint corner [[vertex_id]]) {{")
        self.line(
            "  const float x = corner == 1 ? 3.0f : -1.0f, y = corner == 2 ? 3.0f : -1.0f;\n"
            "  return Corner{float4(x, y, 0.0f, 1.0f)};"
        )
        listed = ",\n    ".join((*self.resources(), "float4 pixel [[position]]"))
        self.line(f"}}\n\nfragment Colors {entry}(\n    {listed}) {{")
        self.depth = 1
        self.declare_scratch()
        self.line("Colors colors = {};")


class _Wgsl(_Textured, WgslPrinter):
    reserved = WgslPrinter.reserved | {"pixel", "colors"}
    short_circuits = uses_native_maths = True
    overrun = ""  # which would need a binding of the host's

    def source(self) -> str:
        self.needs_zero = "params.zero" in WgslPrinter.source(type(self)(self.limits, *self.given))
        return super().source()

    def resource(self, buffer: Buffer, page: int) -> str | None:
        if not isinstance(buffer, Texture):
            return super().resource(buffer, page)
        shape = "2d_array" if buffer.layered else "2d"
        sampled, written = (
            f"texture_{shape}<{self.type(buffer.dtype)}>",
            f"texture_storage_{shape}<{buffer.format}, write>",
        )
        return (
            None
            if buffer.attachment
            else f"var {self.name(buffer)}: {written if buffer.writable else sampled}"
        )

    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        x, y, *layer = index.args
        place = self.name(texture), self.call("vec2<i32>", x, y), *map(self.text, layer)
        if written:
            return self.call("textureStore", *place, *written)
        return self.call("textureLoad", *place, "0")


class _WgslFragment(_Fragment, _Wgsl):
    def heading(self) -> None:
        entry = _entry(self.kernel)
        self.line("struct Colors {")
        for number, each in enumerate(_attachments(self.kernel)):
            self.line(f"  @location({number}) {self.name(each)}: {self.type(each.dtype, 4)},")
        self.line("}\n\n// One triangle that covers the target.\n@vertex")
        self.line(
            f"fn {vertex_entry(entry)}(@builtin(vertex_index) corner: u32) "
            "-> @builtin(position) vec4<f32> {"
        )
        self.line(
            "  return vec4(select(vec2(-1.0), vec2(3.0), vec2(corner) == vec2(1u, 2u)), 0.0, 1.0);"
        )
        self.line(f"}}\n\n@fragment\nfn {entry}(@builtin(position) pixel: vec4<f32>) -> Colors {{")
        self.depth = 1
        self.declare_own_memory()
        self.line("var colors: Colors;")


class _Cuda(_Readable, CudaPrinter):
    def routine_heading(self, name: str, parameters: Sequence[Expr], result: Expr) -> str:
        return f"__device__ {super().routine_heading(name, parameters, result)}"

    def declarations(self) -> None:
        for table in constants_in(self.kernels):
            kind = f"Table<{self.type(table.dtype)}, {table.length}>"
            self.line(f"__constant__ {kind} {self.name(table)} = {{{{\n{self.listed(table)}}}}};")


def _names(parameters: Sequence[Buffer | Expr]) -> tuple[str, ...]:
    return tuple(each.name if isinstance(each, Buffer) else each.attr.name for each in parameters)


def _nested(steps: Sequence[Step | Turns], flat: Iterator[Launch]) -> tuple[Launch | Loop, ...]:
    return tuple(
        Loop(Size(each.count), each.counter.attr.name, _nested(each.steps, flat), each.swaps)
        if isinstance(each, Turns)
        else next(flat)
        for each in steps
    )


def print_program(program: Program, target: str) -> Export:
    steps = [*each_step(program.steps)]
    kernels = [without_unused(step.kernel, [*program.parameters]) for step in steps]
    uniforms = [p for p in program.parameters if any(p in each.parameters for each in kernels)]
    if target == "cuda":
        source, arguments = _Cuda(*kernels).source(), [_names(k.parameters) for k in kernels]
    else:
        whole = [dataclasses.replace(k, parameters=(*arrays_of(k), *uniforms)) for k in kernels]
        dialects = (_Metal, _MetalFragment) if target == "metal" else (_Wgsl, _WgslFragment)
        source = dialects[bool(_attachments(kernels[0]))](LIMITS[target], *whole).source()
        arguments = [_names(arrays_of(each)) for each in kernels]
    launches = []
    for step, kernel, own in zip(steps, kernels, arguments, strict=True):
        types = (each.dtype.numpy for each in sized_at_launch(kernel))
        lengths = tuple(zip(map(Size, step.lengths), types, strict=True))
        groups, shared = tuple(map(Size, step.groups)), threadgroup_bytes(kernel)
        launch = Launch(_entry(kernel), own, groups, kernel.threads[0], shared, lengths)
        if target == "cuda":  # last come the arrays' offsets into one block of memory
            sizes = [*map(str, launch.threadgroup_sizes)]
            offsets = (" + ".join(sizes[:count]) or "0" for count in range(len(sizes)))
            launch = dataclasses.replace(launch, arguments=(*own, *offsets))
        launches.append(launch)
    layout = wgsl.uniform_format(uniforms) if target == "wgsl" else f"{packing(uniforms)[0]}0q"
    return Export(
        program.name,
        target,
        source,
        tuple(program.buffers),
        _nested(program.steps, iter(launches)),
        {each.attr.name: example for each, example in program.parameters.items()},
        {each.attr.name: each.dtype for each in uniforms},
        layout if uniforms or "params.zero" in source else "",
    )
