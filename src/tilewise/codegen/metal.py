"""The Metal Shading Language dialect.

Buffer 0 is a struct of the numbers and small tables, laid out as in C. The arrays follow.
"""

import math

from tilewise.codegen import maths
from tilewise.codegen.legalize import legalize
from tilewise.codegen.names import CPP_KEYWORDS
from tilewise.codegen.shader import ShaderPrinter, Texture, sampled_textures, split_position
from tilewise.codegen.terms import TermFunction
from tilewise.dtypes import BOOL, F16, F32, I8, I16, I32, I64, U8, U16, U32, U64, DType
from tilewise.errors import LimitError
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.kernel import Buffer, Kernel
from tilewise.ir.statements import expressions, widths_of
from tilewise.targets.abi import length_macro, with_bindings
from tilewise.targets.limits import MOST_BUFFERS, GpuLimits

_TYPES = {
    BOOL: "bool", U8: "uchar", I8: "char", U16: "ushort", I16: "short", I32: "int", U32: "uint",
    I64: "long", U64: "ulong", F16: "half", F32: "float",
}  # fmt: skip
ATTRIBUTES = {
    "thread": ("local_id", "thread_position_in_threadgroup", "uint3"),
    "group": ("group_id", "threadgroup_position_in_grid", "uint3"),
    "grid": ("global_id", "thread_position_in_grid", "uint3"),
    "simd_lane": ("simd_lane", "thread_index_in_simdgroup", "uint"),
    "simd_group": ("simd_group", "simdgroup_index_in_threadgroup", "uint"),
    "simd_width": ("simd_width", "threads_per_simdgroup", "uint"),
}
_MISSING = frozenset(("expm1", "log1p", "cbrt", "erf", "erfc", "tgamma", "lgamma"))
_HAVE_FAST_FORMS = (MATHS | {"fmod"}) - _MISSING - {"floor", "ceil", "trunc", "rint"}
_KEYWORDS = """kernel vertex fragment compute mesh object tile_shader device constant threadgroup
    thread threadgroup_imageblock ray_data object_data stage_in visible patch metal precise fast
    access sampler texture2d texture2d_array array vec matrix atomic bfloat half uniform
    as_type mem_flags memory_order_relaxed threadgroup_barrier atomic_int atomic_uint
    atomic_load_explicit atomic_store_explicit ptrdiff_t assert offsetof
    abs clamp fma isnan max min popcount params""".split()
_ADDRESS_MODES = {
    "clamp-to-edge": "clamp_to_edge", "repeat": "repeat", "mirror-repeat": "mirrored_repeat"
}  # fmt: skip


def _counts_pixels(texture: Texture) -> bool:
    """Whether its sampler can take positions in pixels, which Metal allows only for clamping."""
    assert texture.sampler
    return all(texture.sampler[f"addressMode{axis}"] == "clamp-to-edge" for axis in "UV")


class MetalPrinter(ShaderPrinter):
    language = "metal"
    types = _TYPES
    suffixes = {I32: "", U32: "u", I64: "l", U64: "ul", F32: "f"}  # noqa: RUF012
    functions = {  # noqa: RUF012
        **{name: f"precise::{name}" for name in _HAVE_FAST_FORMS},
        **{f"simd_{op}": f"simd_{op}" for op in ("sum", "min", "max", "or", "and", "xor")},
        **{
            f"atomic_{op}": f"atomic_fetch_{op}_explicit" for op in "add min max and or xor".split()
        },
        "simd_prefix_sum": "simd_prefix_exclusive_sum",
        "simd_shuffle": "simd_shuffle",
        "atomic_store": "atomic_store_explicit",
        "atomic_exchange": "atomic_exchange_explicit",
    }
    builtins = {name: parts[0] for name, parts in ATTRIBUTES.items()}  # noqa: RUF012
    helpers = {}  # noqa: RUF012
    reserved = frozenset(
        CPP_KEYWORDS
        | MATHS
        | {*_KEYWORDS, *builtins.values()}
        | {f"{name}{lanes}" for name in (*_TYPES.values(), "double") for lanes in ("", 2, 3, 4)}
    )
    barrier = "threadgroup_barrier(mem_flags::mem_threadgroup)"
    device_barrier = "threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device)"
    memory_order = ("memory_order_relaxed",)
    unroll = "#pragma unroll"
    constant_keyword = "constant"
    reserved_in_exports = ShaderPrinter.reserved_in_exports | {
        "select",
        "coord",
        "address",
        "filter",
    }
    on_vectors = ShaderPrinter.on_vectors | {"simd"}
    with_scalars = ShaderPrinter.with_scalars | set("shl shr and or xor lt le eq ne simd".split())

    def preamble(self) -> str:
        opening = "#include <metal_stdlib>\nusing namespace metal;"
        values = (each for kernel in self.kernels for each in expressions(kernel.body))
        if self.is_export and not any(each.dtype.is_float for each in values):
            return opening
        return f"""{opening}

// Keep NaN, infinity and the order of operations.
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif
#pragma METAL fp contract(off)"""

    def declarations(self) -> None:
        if self.members:
            self.line("struct Parameters {")
            for each in self.members:
                length = f"[{each.length}]" if isinstance(each, Buffer) else ""
                self.line(f"  {self.type(each.dtype)} {self.member_names[each]}{length};")
            self.line("};")
        for table in self.embedded_tables():
            array = f"{self.type(table.dtype)} {self.name(table)}[{table.length}]"
            self.line(f"\nconstant {array} = {{\n{self.listed(table)}}};")

    def element_type(self, buffer: Buffer) -> str:
        is_packed = buffer.lanes == 3 and buffer.space == "device"
        kind = self.type(buffer.dtype, buffer.lanes)
        return "atomic_" * buffer.atomic + "packed_" * is_packed + kind

    def pointer_type(self, buffer: Buffer, element: str) -> str:
        read_only = buffer.space == "device" and not buffer.writable
        return f"{'const ' * read_only}{buffer.space} {element}*"

    def resources(self) -> list[str]:
        """The kernel's arguments that the host binds."""
        arrays = self.kernel.arrays
        if len(arrays) >= MOST_BUFFERS:
            raise LimitError(
                f"{self.kernel.name} needs {len(arrays)} arrays in one kernel; "
                f"Metal's limit is {MOST_BUFFERS - 1}"
            )
        listed = ["constant Parameters& params [[buffer(0)]]"] * bool(self.members)
        for buffer, number in with_bindings(arrays):
            if buffer not in self.attachments:
                listed.append(self.resource(buffer, number))
        for number, buffer in enumerate(self.kernel.sized_at_launch if self.is_export else ()):
            pointer = self.pointer_type(buffer, self.element_type(buffer))
            listed.append(f"{pointer} {self.name(buffer)} [[threadgroup({number})]]")
        return listed

    def resource(self, buffer: Buffer, number: int) -> str:
        if isinstance(buffer, Texture):
            access = "write" if buffer.writable else "sample" if buffer.sampler else "read"
            shape = "2d_array" if buffer.layered else "2d"
            kind = f"texture{shape}<{self.type(buffer.dtype)}, access::{access}>"
            return f"{kind} {self.name(buffer)} [[texture({number})]]"
        pointer = self.pointer_type(buffer, self.element_type(buffer))
        return f"{pointer} {self.name(buffer)} [[buffer({number})]]"

    def heading(self) -> None:
        if self.attachments:
            self._fragment_heading()
            return
        parts = (ATTRIBUTES[name] for name in self.used_builtins())
        listed = [*self.resources(), *(f"{kind} {name} [[{what}]]" for name, what, kind in parts)]
        self.line(f"[[max_total_threads_per_threadgroup({math.prod(self.kernel.threads)})]]")
        self.line(f"kernel void {self.entry}(")
        self.line(",\n".join(f"    {each}" for each in listed) + ") {")
        self.depth = 1
        self.declare_scratch()

    def _fragment_heading(self) -> None:
        if self.kernel is self.kernels[0]:
            self.line("struct Corner {\n  float4 position [[position]];\n};\n")
            self.line("// One triangle that covers the target.")
            self.line(f"vertex Corner {self.vertex}(uint corner [[vertex_id]]) {{")
            self.line(
                "  const float x = corner == 1 ? 3.0f : -1.0f, y = corner == 2 ? 3.0f : -1.0f;\n"
                "  return Corner{float4(x, y, 0.0f, 1.0f)};\n}\n"
            )
        if self.colors:
            self.line(f"struct {self.colors} {{")
            for number, each in enumerate(self.attachments):
                self.line(f"  {self.type(each.dtype, 4)} {self.name(each)} [[color({number})]];")
            self.line("};\n")
        listed = ",\n    ".join((*self.resources(), "float4 pixel [[position]]"))
        returned = self.colors or self.type(self.attachments[0].dtype, 4)
        self.line(f"fragment {returned} {self.entry}(\n    {listed}) {{")
        self.depth = 1
        self.declare_scratch()
        if self.colors:
            self.line(f"{self.colors} colors = {{}};")

    def _declare_sampler(self, texture: Texture) -> None:
        assert texture.sampler
        across, down = (_ADDRESS_MODES[texture.sampler[f"addressMode{axis}"]] for axis in "UV")
        address = (
            f"address::{down}" if across == down else f"s_address::{across}, t_address::{down}"
        )
        units = "pixel" if _counts_pixels(texture) else "normalized"
        settings = f"coord::{units}, {address}, filter::{texture.sampler['magFilter']}"
        self.line(f"constexpr sampler {self.sampler_name(texture)}({settings});")

    def declare_scratch(self) -> None:
        for texture in sampled_textures(self.kernel):
            self._declare_sampler(texture)
        loaded, stored = widths_of(self.kernel.body)
        for buffer in self.kernel.scratch:
            if length := buffer.length or self.length_at_launch(buffer):
                widest = max(loaded[buffer] | stored[buffer], default=0)
                is_wide = widest > buffer.dtype.size * buffer.lanes
                space = "alignas(16) " * is_wide + "threadgroup " * (buffer.space == "threadgroup")
                axes = self.axes(buffer) if buffer.length else f"[{length}]"
                self.line(f"{space}{self.element_type(buffer)} {self.name(buffer)}{axes};")

    def length_at_launch(self, buffer: Buffer) -> str | None:
        """A macro: unlike an export's host, PyTorch and MLX cannot set a length at launch."""
        return None if self.is_export else length_macro(self.kernel.sized_at_launch.index(buffer))

    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        name, (plane, layer) = self.name(texture), split_position(index)
        slices = [self.call("uint", layer)] if layer else []
        if index.dtype.is_float:
            centre = f"{self.atom(plane)} + 0.5f"
            if not _counts_pixels(texture):
                centre = f"({centre}) / float2({name}.get_width(), {name}.get_height())"
            return self.call(f"{name}.sample", self.sampler_name(texture), centre, *slices)
        at = self.call("uint2", *(plane.args if plane.op == "vector" else [plane]))
        return self.call(f"{name}.{'write' if written else 'read'}", *written, at, *slices)

    def _plain_text(self, expr: Expr) -> tuple[str, int]:
        text, binding = super()._plain_text(expr)
        is_packed = expr.op == "load" and self.element_type(expr.attr).startswith("packed_")
        return self.call(self.type(expr.dtype, 3), text) if is_packed else text, binding

    def element(self, buffer: Buffer, index: Expr, dtype: DType, lanes: int) -> str:
        if isinstance(buffer, Texture):
            return self.texel(buffer, index)
        element = self.subscripted(buffer, index)
        if lanes != buffer.lanes or dtype is not buffer.dtype:
            return f"(*({self.pointer_type(buffer, self.type(dtype, lanes))})&{element})"
        return (
            f"atomic_load_explicit(&{element}, memory_order_relaxed)" if buffer.atomic else element
        )

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        if isinstance(buffer, Texture):
            self.write_texel(buffer, index, value)
        elif (kind := self.element_type(buffer)).startswith("packed_"):
            parts = value.args if value.op == "vector" else [value]
            self.line(f"{self.subscripted(buffer, index)} = {self.call(kind, *parts)};")
        elif buffer.atomic and value.lanes == 1:
            self.line(f"{self.atomic('store', buffer, index, value)};")
        else:
            super().store(buffer, index, value)

    def simd(self, expr: Expr) -> str:
        value, *lane = expr.args
        lanes = (self.call("ushort", each) for each in lane)
        return self.call(self.functions[f"simd_{expr.attr}"], value, *lanes)

    def literal(self, value: float, dtype: DType) -> str:
        if dtype is F16:
            return f"half({super().literal(value, F32)})"
        return super().literal(value, dtype)

    def not_finite(self, value: float, dtype: DType) -> str:
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"

    def formula(self, expr: Expr) -> TermFunction | None:
        return maths.FORMULAS[expr.op] if expr.op in _MISSING else super().formula(expr)

    def takes_vectors(self, expr: Expr, scalar: Expr) -> bool:
        return expr.op == "bitcast" or super().takes_vectors(expr, scalar)

    def beside(self, operand: Expr, whole: Expr) -> Expr:
        is_first = whole.op in ("shl", "shr") and operand is whole.args[0]
        if is_first or (operand.dtype is BOOL and whole.op != "select"):
            return build.spread(operand, whole.lanes)
        return super().beside(operand, whole)

    def special(self, expr: Expr) -> str | None:
        match expr.op:
            case "bitcast":
                return self.call(f"as_type<{self.type(expr.dtype, expr.lanes)}>", *expr.args)
            case "unpack":
                parts = self.call(
                    f"as_type<{self.type(expr.dtype, 4 // expr.dtype.size)}>", *expr.args
                )
                return f"{parts}.{'xyzw'[expr.attr[1]]}"
            case "pack":
                parts = self.call(self.type(expr.attr, len(expr.args)), *expr.args)
                return self.call("as_type<uint>", parts)
        return super().special(expr)


def source(kernel: Kernel, limits: GpuLimits) -> str:
    return MetalPrinter(limits, legalize(kernel, "metal", limits)).source()
