"""The HLSL dialect, for Shader Model 5.0: compute and pixel shaders.

Numbers are in a constant buffer at b0. What a kernel only reads takes t0 on, and the rest u0 on.
"""

import itertools
from collections.abc import Iterable, Iterator

from tilewise.codegen.clike import ATOM, HELPER_CALL, ON_VECTORS
from tilewise.codegen.graphics import GraphicsPrinter, Slot
from tilewise.codegen.names import CPP_KEYWORDS, with_prefix
from tilewise.codegen.rewrites.precise import Precise, is_precise
from tilewise.codegen.shader import Texture, attachments, sampled_textures, split_position
from tilewise.codegen.terms import ZERO
from tilewise.dtypes import BOOL, F32, I32, U32, DType
from tilewise.errors import LimitError
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.kernel import Atomic, Buffer, For, Statement, lane
from tilewise.ir.statements import expressions
from tilewise.targets.abi import length_macro
from tilewise.targets.verify import threadgroup_bytes

_SEMANTICS = {
    "thread": ("local_id", "SV_GroupThreadID"),
    "group": ("group_id", "SV_GroupID"),
    "grid": ("global_id", "SV_DispatchThreadID"),
}
_RESERVED = """asm_fragment cbuffer tbuffer centroid column_major row_major compile compile_fragment
    discard dword fxgroup groupshared globallycoherent in inout out interface line lineadj linear
    matrix vector nointerpolation noperspective packoffset pass pixelfragment vertexfragment
    pixelshader vertexshader point precise sample sampler sampler_state sampler1d sampler2d
    sampler3d shared snorm unorm stateblock stateblock_state string technique technique10
    technique11 texture texture1d texture2d texture3d texturecube triangle triangleadj uniform decl
    layout center indices vertices primitives payload abs all any clamp min max asfloat asint asuint
    f16tof32 uint32_t int32_t uint16_t int16_t uint64_t int64_t float16_t float32_t float64_t"""
_DEEPEST_GROUP = 64
_SCALARS = "bool int uint half float double min16float min10float min16int min12int min16uint"
_SHAPES = "", *"1234", *map("x".join, itertools.product("1234", repeat=2))
_HELPERS = {
    "sizeOf": """
float2 sizeOf(Texture2D<float4> picture) {
  uint across, down;
  picture.GetDimensions(across, down);
  return float2(across, down);
}""",
    "sizeOfSlice": """
float2 sizeOfSlice(Texture2DArray<float4> picture) {
  uint across, down, slices;
  picture.GetDimensions(across, down, slices);
  return float2(across, down);
}""",
}


class HlslPrinter(GraphicsPrinter):
    language = "hlsl"
    functions = {"rint": "round", "fma": "mad", "popcount": "countbits"}  # noqa: RUF012
    builtins = {name: parts[0] for name, parts in _SEMANTICS.items()}  # noqa: RUF012
    reserved = frozenset(
        {*CPP_KEYWORDS, *MATHS, *_RESERVED.split(), *builtins.values(), *functions.values()}
        | {scalar + shape for scalar in _SCALARS.split() for shape in _SHAPES}
    )
    helpers = _HELPERS
    barrier, device_barrier = "GroupMemoryBarrierWithGroupSync()", "AllMemoryBarrierWithGroupSync()"
    suffixes = {**GraphicsPrinter.suffixes, F32: "f"}  # noqa: RUF012
    unroll = "[unroll]"
    constant_keyword = "static const"
    with_scalars = ON_VECTORS - {"select"}

    def name(self, thing: Buffer | Expr) -> str:
        return super().name(thing).removeprefix("params.")  # a constant buffer has no scope

    def declaration(self, variable: Expr, mutable: bool) -> str:
        if isinstance(variable.attr, Precise):
            return f"precise {super().declaration(variable, True)}"
        return super().declaration(variable, mutable)

    def array_type(self, array: Buffer) -> str:
        return "precise " * is_precise(array) + super().array_type(array)

    # Declarations

    def prefixed(self, text: str, helpers: Iterable[str]) -> str:
        return super().prefixed(text, [*helpers, *self.member_names.values()])

    def preamble(self) -> str:
        values = (each for kernel in self.kernels for each in expressions(kernel.body))
        divides = any(each.op in ("quot", "rem", HELPER_CALL) for each in values)
        return "#pragma warning(disable : 3556)  // on dividing signed integers" * divides

    def declarations(self) -> None:
        if self.members:
            self._declare_parameters()
        for table in self.embedded_tables():
            array = f"{self.type(table.dtype)} {self.name(table)}[{table.length}]"
            self.line(f"\nstatic const {array} = {{\n{self.listed(table)}}};")
        if any(map(attachments, self.kernels)):
            self.line(
                "\n// One triangle that covers the target. It is clockwise, so faces forward."
            )
            self.line(f"float4 {self.vertex}(uint corner : SV_VertexID) : SV_Position {{")
            self.line("  return float4(corner == 2 ? 3 : -1, corner == 1 ? 3 : -1, 0, 1);\n}")
        self._declarations = {}
        for number, kernel in enumerate(self.kernels, 1):
            self.kernel = kernel
            lines = [*self._resources(number), *self._threadgroup_memory()]
            self._declarations[self.entry] = lines

    def _declare_parameters(self) -> None:
        self.line("cbuffer Parameters : register(b0) {")
        words = 0
        for each in self.members:
            if each.dtype.size == 8 and words % 2:  # the host aligns it to its size
                self.line(f"  uint {self.names.of(('padding', each), 'padding')};")
                words += 1
            self.line(f"  {self.type(each.dtype)} {self.name(each)};")
            words += 1 + (each.dtype.size == 8)
        self.line("};")

    def _resources(self, number: int) -> Iterator[str]:
        """Each kernel has declarations of its own, so in a file of several they bear its number."""
        drawn, slots = attachments(self.kernel), []
        read, written = itertools.count(), itertools.count(len(drawn))  # they follow the targets
        for each in self.kernel.arrays:
            suffix = f"_{number}" * (len(self.kernels) > 1)
            name, public = self.names.of(each, each.name + suffix), self._public_name(each)
            if isinstance(each, Texture) and each.attachment:
                slots.append(Slot("render target", drawn.index(each), public))
                continue
            slot = Slot("UAV", next(written), public) if each.writable else None
            slots.append(slot := slot or Slot("SRV", next(read), public))
            register = f"{'u' if each.writable else 't'}{slot.number}"
            yield f"{self._resource_type(each)} {name} : register({register});"
        self.slots[self.entry] = tuple(slots)
        for place, texture in enumerate(sampled_textures(self.kernel)):
            yield f"SamplerState {self.sampler_name(texture)} : register(s{place});"

    def _resource_type(self, buffer: Buffer) -> str:
        access = "RW" * buffer.writable
        if not isinstance(buffer, Texture):
            return f"{access}StructuredBuffer<{self.type(buffer.dtype, buffer.lanes)}>"
        normalized = "unorm " * (buffer.writable and buffer.format.endswith("unorm"))
        texel = normalized + self.type(buffer.dtype, _lanes_of(buffer))
        return f"{access}Texture2D{'Array' * buffer.layered}<{texel}>"

    def _threadgroup_memory(self) -> Iterator[str]:
        late = self.kernel.sized_at_launch
        spare = self.limits.threadgroup_bytes - threadgroup_bytes(self.kernel)
        for each in (each for each in self.kernel.scratch if each.space == "threadgroup"):
            axes = self.axes(each)
            if each in late:
                macro, most = length_macro(late.index(each)), spare // len(late) // each.dtype.size
                yield f"#ifndef {macro}\n#define {macro} {most * each.packed}\n#endif"
                words = f"({macro} + {each.packed - 1}) / {each.packed}"
                axes = f"[{words if each.packed > 1 else macro}]"
            yield f"groupshared {self.type(each.dtype, each.lanes)} {self.name(each)}{axes};"

    def heading(self) -> None:
        if self.kernel.threads[2] > _DEEPEST_GROUP:
            raise LimitError(
                f"{self.kernel.name} has {self.kernel.threads[2]} threads along its first axis of "
                f"three, and Direct3D allows {_DEEPEST_GROUP}; give its threadgroup another shape"
            )
        for line in self._declarations[self.entry]:
            self.line(line)
        if self.attachments:
            self._pixel_heading()
        else:
            parts = (_SEMANTICS[name] for name in self.used_builtins())
            listed = ", ".join(f"uint3 {name} : {semantic}" for name, semantic in parts)
            self.line("\n[numthreads({}, {}, {})]".format(*self.kernel.threads))
            self.line(f"void {self.entry}({listed}) {{")
        self.depth = 1
        self.declare_thread_memory()

    def _pixel_heading(self) -> None:
        targets = (
            f"out {self.type(each.dtype, 4)} {self.name(each)} : SV_Target{number}"
            for number, each in enumerate(self.attachments)
        )
        self.line("")
        self.line(f"void {self.entry}({', '.join(['float4 pixel : SV_Position', *targets])}) {{")
        for each in self.attachments:
            self.line(f"  {self.name(each)} = 0;")

    def footer(self) -> None:
        pass

    # Memory

    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        name, (plane, layer) = self.name(texture), split_position(index)
        if not index.dtype.is_float:
            return f"{name}[{self.text(index)}]"
        centre = f"({self.atom(plane)} + 0.5f) / {'sizeOfSlice' if layer else 'sizeOf'}({name})"
        place = self.call("float3", centre, layer) if layer else centre
        return self.call(f"{name}.SampleLevel", self.sampler_name(texture), place, "0")

    def sampler_name(self, texture: Texture) -> str:
        """Unity pairs a sampler with the texture that its name ends in."""
        return self.names.of(("sampler", texture), f"sampler{self._public_name(texture)}")

    def _public_name(self, array: Buffer) -> str:
        name = self.name(array)
        return with_prefix(name, self.prefix, [name]) if self.prefix else name

    def write_texel(self, texture: Texture, index: Expr, value: Expr) -> None:
        if texture.attachment:
            self.line(f"{self.name(texture)} = {self.text(value)};")
        else:
            kept = value if _lanes_of(texture) > 1 else lane(value, 0)
            self.line(f"{self.texel(texture, index)} = {self.text(kept)};")

    def element(self, buffer: Buffer, index: Expr, dtype: DType, lanes: int) -> str:
        if not isinstance(buffer, Texture):
            is_pair = index.dtype.size == 8
            return self.subscripted(buffer, build.cast(index, U32) if is_pair else index)
        texel = self.texel(buffer, index)
        return texel if _lanes_of(buffer) > 1 else f"{texel}.xxxx"

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Atomic):
            self._interlocked(statement)
            return
        if isinstance(statement, For):  # under FXC a loop's variable outlives the loop
            self.name(statement.variable)
        super().statement(statement)

    def _interlocked(self, update: Atomic) -> None:
        buffer, old = update.buffer, update.variable
        if update.operation == "exchange":  # which cannot drop the old value
            old = old or build.variable("old", buffer.dtype)
        if old:
            self.line(f"{self.declaration(old, True)};")
        element = self.element(buffer, update.index, buffer.dtype, 1)
        operation, value = update.operation.capitalize(), update.value
        if update.operation == "load":
            operation, value = "Or", build.const(0, buffer.dtype)
        self.line(f"{self.call(f'Interlocked{operation}', element, value, *filter(None, [old]))};")

    # Expressions

    def reinterpret(self, value: Expr, dtype: DType) -> str:
        return self.call(f"as{self.type(dtype)}", value)

    def from_half(self, value: Expr) -> str:
        return self.call("f16tof32", value)

    def _text(self, expr: Expr) -> tuple[str, int]:
        if expr.op == "splat":  # a constructor would want every lane
            return f"({self.type(expr.dtype, expr.lanes)}){self.atom(expr.args[0])}", ATOM - 1
        return super()._text(expr)

    def takes_vectors(self, expr: Expr, scalar: Expr) -> bool:
        is_logic = expr.op in ("and", "or") and expr.dtype is BOOL  # FXC and DXC spell it apart
        return not is_logic and super().takes_vectors(expr, scalar)

    def special(self, expr: Expr) -> str | None:
        if expr is ZERO:  # `precise` does its work
            return "0u"
        if expr.op in ("shl", "shr") and expr.dtype is I32 and expr.args[0].op == "const":
            # To DXC, a bare literal has no width.
            typed = self.call(self.type(I32), expr.args[0])
            return f"({typed} {self.operator(expr)} {self.atom(expr.args[1])})"
        if expr.op == "popcount" and expr.dtype is I32:
            count = self.call("countbits", self.reinterpret(expr.args[0], U32))
            return self.call(self.type(I32, expr.lanes), count)
        return super().special(expr)


def _lanes_of(texture: Texture) -> int:
    """Direct3D 11 loads from a writable texture only if its texels are single words."""
    return 1 if texture.writable and texture.format.startswith("r32") else 4
