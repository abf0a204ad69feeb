"""The WGSL dialect. It needs no extension but those for float64 and SIMD-group operations.

An 8- or 16-bit integer is held in a 32-bit one, and a float16 as its bits.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tilewise.codegen import int64, maths
from tilewise.codegen.legalize import legalize
from tilewise.codegen.shader import (
    ShaderPrinter,
    Texture,
    from_expansion,
    sampled_textures,
    split_position,
)
from tilewise.codegen.terms import ZERO, TermFunction
from tilewise.codegen.wgsl.helpers import (
    CUT_SHORT_DECLARATION,
    LOOP_CHECK,
    OVERRUN,
    PROBE,
    RESERVED,
    most_iterations,
)
from tilewise.codegen.words import WordPrinter
from tilewise.dtypes import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, DType
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Buffer, Grid, Kernel, statements
from tilewise.ir.passes import expansions
from tilewise.ir.statements import limit_of
from tilewise.targets.abi import with_bindings
from tilewise.targets.limits import WgslLimits

_BUILTINS = {
    "thread": ("local_id", "local_invocation_id", "vec3<u32>"),
    "group": ("group_id", "workgroup_id", "vec3<u32>"),
    "grid": ("global_id", "global_invocation_id", "vec3<u32>"),
    "simd_lane": ("simd_lane", "subgroup_invocation_id", "u32"),
    "simd_group": ("simd_group", "subgroup_id", "u32"),
    "simd_width": ("simd_width", "subgroup_size", "u32"),
}
_SIMD = {
    "sum": "Add", "min": "Min", "max": "Max", "or": "Or", "and": "And", "xor": "Xor",
    "prefix_sum": "ExclusiveAdd", "shuffle": "Shuffle",
}  # fmt: skip
_PAIR = "vec2<u32>"


class WgslPrinter(WordPrinter):
    language = "wgsl"
    types = {  # noqa: RUF012
        BOOL: "bool", U8: "u32", I8: "i32", U16: "u32", I16: "i32", I32: "i32", U32: "u32",
        I64: "i64", U64: "u64", F16: "u32", F32: "f32", F64: "f64",
    }  # fmt: skip
    suffixes = {  # noqa: RUF012
        U8: "u", I8: "", U16: "u", I16: "", I32: "", U32: "u",
        I64: "li", U64: "lu", F32: "f", F64: "lf",
    }  # fmt: skip
    functions = {"rint": "round", "popcount": "countOneBits"}  # noqa: RUF012
    builtins = {name: parts[0] for name, parts in _BUILTINS.items()}  # noqa: RUF012
    helpers = {}  # noqa: RUF012
    reserved = RESERVED | MATHS | set(builtins.values())
    barrier, device_barrier = "workgroupBarrier()", "storageBarrier(); workgroupBarrier()"
    needs_zero = True
    needs_braces = True
    has_declarator_lists = False
    fixed_names = (*ShaderPrinter.fixed_names, "params")

    def __init__(
        self, limits: WgslLimits, *kernels: Kernel, is_export: bool = False, prefix: str = ""
    ) -> None:
        self.gathered: dict[Buffer | Expr, str] = {}
        super().__init__(limits, *kernels, is_export=is_export, prefix=prefix)
        self.short_circuits = is_export  # they become branches, which makes for slow compiling
        self.overrun = "" if is_export else OVERRUN  # which takes one more binding

    def source(self) -> str:
        if self.is_export:  # only printing shows whether the zero is read
            trial = WgslPrinter(self.limits, *self.kernels, is_export=True)
            self.needs_zero = "params.zero" in ShaderPrinter.source(trial)
        return super().source()

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if self.limits.is_pair(dtype):
            return f"array<{_PAIR}, {lanes}>" if lanes > 1 else _PAIR
        return f"vec{lanes}<{self.types[dtype]}>" if lanes > 1 else self.types[dtype]

    def declaration(self, variable: Expr, mutable: bool) -> str:
        return f"{'var' if mutable else 'let'} {self.name(variable)}"

    def helper_heading(self, name: str, parameters: Sequence[Expr], result: Expr) -> str:
        listed = ", ".join(
            f"{self.name(each)}: {self.type(each.dtype, each.lanes)}" for each in parameters
        )
        return f"fn {name}({listed}) -> {self.type(result.dtype, result.lanes)}"

    def constant_declaration(self, constants: Sequence[Expr]) -> str:
        return "\n".join(f"const {self.name(e)} = {self.text(e.attr.value)};" for e in constants)

    def is_logical(self, expr: Expr) -> bool:
        return self.short_circuits and expr.lanes == 1

    # Declarations

    def _array_type(self, buffer: Buffer, length: str = "") -> str:
        lanes = buffer.lanes
        element = self.type(buffer.dtype, lanes)
        if buffer.space == "constant" and self.limits.is_pair(buffer.dtype):
            element = "vec4<u32>"
        element = f"atomic<{element}>" if buffer.atomic else element
        if isinstance(buffer, Grid):
            for extent in reversed(buffer.shape):
                element = f"array<{element}, {self.text(extent)}>"
            return element
        length = str(ceiling(buffer.length, lanes)) if buffer.length else length
        return f"array<{element}, {length}>" if length else f"array<{element}>"

    def declare_parameters(self) -> None:
        self.line("struct Parameters {")
        for each in self.members:
            if isinstance(each, Buffer):
                kind = f"@align(16) {self.member_names[each]}: {self._array_type(each)}"
            else:
                held = self.type(U32 if each.dtype is BOOL else each.dtype)
                kind = f"{self.member_names[each]}: {held}"
            self.line(f"  {kind},")
        if self.needs_zero:
            self.line("  zero: u32,  // always 0; it keeps the compiler from folding constants")
        self.line("}\n\n@group(0) @binding(0) var<uniform> params: Parameters;")

    def declarations(self) -> None:
        if self.members or self.needs_zero:
            self.declare_parameters()
        for table in self.embedded_tables():
            kind = f"array<{self.type(table.dtype)}, {table.length}>"
            self.line(f"\nconst {self.name(table)} = {kind}(\n{self.listed(table)});")
        for kernel in self.kernels:
            self.kernel = kernel
            self.line("")
            if len(self.kernels) > 1:
                self.line(f"// For {self.entry}")
            pages = [(a, n) for a in kernel.arrays for n in range(self.limits.pages_of(kernel, a))]
            samplers = [(each, None) for each in sampled_textures(kernel)]
            for (buffer, page), binding in with_bindings([*pages, *samplers]):
                if page is None:
                    assert isinstance(buffer, Texture)
                    self.line(
                        f"@group(0) @binding({binding}) var {self.sampler_name(buffer)}: sampler;"
                    )
                elif buffer not in self.attachments:
                    self.line(f"@group(0) @binding({binding}) {self.resource(buffer, page)};")
            self._declare_threadgroup_memory()
            may_overrun = self.overrun and any(map(limit_of, statements(kernel.body)))
            if self._may_be_cut_short or may_overrun or self._is_probed:
                self.line(CUT_SHORT_DECLARATION)

    def resource(self, buffer: Buffer, page: int) -> str:
        if isinstance(buffer, Texture):
            shape = "2d_array" if buffer.layered else "2d"
            sampled = f"texture_{shape}<{self.type(buffer.dtype)}>"
            written = f"texture_storage_{shape}<{buffer.format}, write>"
            return f"var {self.name(buffer)}: {written if buffer.writable else sampled}"
        access = "read_write" if buffer.writable else "read"
        name = self.name(buffer) + (f"Page{page}" if page else "")
        return f"var<storage, {access}> {name}: {self._array_type(buffer)}"

    def _declare_threadgroup_memory(self) -> None:
        shared = [each for each in self.kernel.scratch if each.space == "threadgroup"]
        if len(shared) > self.limits.threadgroup_arrays:
            self._declare_together([each for each in shared if each.length])
        for buffer in self.kernel.scratch:
            length = ""
            if not buffer.length:
                length = f"{self.name(buffer)}Length"
                number = self.kernel.sized_at_launch.index(buffer)
                self.line(f"@id({number}) override {length}: u32;")
                each = buffer.packed * buffer.lanes
                length = f"({length} + {each - 1}) / {each}" if each > 1 else length
            if buffer.space == "threadgroup" and buffer not in self.gathered:
                kind = self._array_type(buffer, length)
                self.line(f"var<workgroup> {self.name(buffer)}: {kind};")

    def _declare_together(self, buffers: Sequence[Buffer]) -> None:
        """Declares threadgroup arrays as one variable: on Metal, `wgpu` makes each an argument."""
        whole = f"{self.prefix}{self.entry}Memory"
        self.line(f"struct {whole}Type {{")
        for each in buffers:
            member = f"{self.name(each)}Array"  # the bare name would be given the prefix
            self.line(f"  {member}: {self._array_type(each)},")
            self.gathered[each] = f"{whole}.{member}"
        self.line(f"}}\nvar<workgroup> {whole}: {whole}Type;")

    def name(self, thing: Buffer | Expr) -> str:
        return self.gathered.get(thing) or super().name(thing)

    def heading(self) -> None:
        if self.attachments:
            self._fragment_heading()
            return
        parts = (_BUILTINS[name] for name in self.used_builtins())
        listed = ",".join(f"\n    @builtin({what}) {name}: {kind}" for name, what, kind in parts)
        size = ", ".join(map(str, self.kernel.threads)).removesuffix(", 1").removesuffix(", 1")
        self.line(f"@compute @workgroup_size({size})")
        self.line(f"fn {self.entry}({listed}) {{")
        self.depth = 1
        if self._is_probed:
            self.line(PROBE)
        self._declare_thread_memory()

    def _fragment_heading(self) -> None:
        if self.kernel is self.kernels[0]:
            self.line("// One triangle that covers the target.\n@vertex")
            self.line(
                f"fn {self.vertex}(@builtin(vertex_index) corner: u32) "
                "-> @builtin(position) vec4<f32> {"
            )
            self.line("  let is_far = vec2(corner) == vec2(1u, 2u);")
            self.line("  return vec4(select(vec2(-1.0), vec2(3.0), is_far), 0.0, 1.0);\n}\n")
        if self.colors:
            self.line(f"struct {self.colors} {{")
            for number, each in enumerate(self.attachments):
                self.line(f"  @location({number}) {self.name(each)}: {self.type(each.dtype, 4)},")
            self.line("}\n")
        returned = self.colors or f"@location(0) {self.type(self.attachments[0].dtype, 4)}"
        self.line(
            f"@fragment\nfn {self.entry}(@builtin(position) pixel: vec4<f32>) -> {returned} {{"
        )
        self.depth = 1
        self._declare_thread_memory()
        if self.colors:
            self.line(f"var colors: {self.colors};")

    @property
    def _may_be_cut_short(self) -> bool:
        most = self.limits.most_iterations
        return most > 0 and most_iterations(self.kernel.body) >= most

    @property
    def _is_probed(self) -> bool:
        return math.prod(self.kernel.threads) > self.limits.threads

    def footer(self) -> None:
        for line in LOOP_CHECK.splitlines() if self._may_be_cut_short else ():
            self.line(line)
        super().footer()

    def _declare_thread_memory(self) -> None:
        for buffer in self.kernel.scratch:
            if buffer.space == "thread":
                self.line(f"var {self.name(buffer)}: {self._array_type(buffer)};")

    # Memory

    def _access(self, buffer: Buffer, index: Expr, action: str, *value: Expr) -> str:
        """Accesses an element. `action` is "load", "store", or the name of an atomic function."""
        position, *lane = index.args if index.op == "vector" else (index,)
        if self.limits.pages_of(self.kernel, buffer) > 1:
            return self.call(self._paged(buffer, action), build.cast(position, U32), *value)
        if position.dtype.size == 8:
            position = build.cast(position, U32)
        element = self.subscripted(buffer, position)
        if lane and self.limits.is_pair(buffer.dtype):
            return f"select({element}.zw, {element}.xy, {self.text(build.eq(lane[0], 0))})"
        if lane:
            fixed = lane[0].op == "const"
            element += f".{'xyzw'[lane[0].attr]}" if fixed else f"[{self.text(lane[0])}]"
        return self._act(buffer, element, action, *map(self.text, value))

    def _act(self, buffer: Buffer, element: str, action: str, *value: str) -> str:
        if buffer.uniform and action == "load":
            return self.call("workgroupUniformLoad", f"&{element}")
        if buffer.atomic:
            return self.call(f"atomic{action.capitalize()}", f"&{element}", *value)
        return " = ".join((element, *value))

    def _paged(self, buffer: Buffer, action: str) -> str:
        """A function that acts on an array too large for one binding."""
        name, kind = f"{self.name(buffer)}{action.capitalize()}", self.type(buffer.dtype)
        length = self.limits.page_bytes // buffer.dtype.size
        pages = self.limits.pages_of(self.kernel, buffer)
        value = [] if action == "load" else ["Value"]
        result, keyword = ("", "") if action == "store" else (f" -> {kind}", "return ")
        lines = [f"fn {name}(Index: u32{f', Value: {kind}' * len(value)}){result} {{"]
        lines.append(f"  switch (Index / {length}u) {{")
        for page in range(pages):
            element = f"{self.name(buffer)}{f'Page{page}' if page else ''}[Index % {length}u]"
            case = f"case {page}u" if page < pages - 1 else "default"
            lines.append(
                f"    {case}: {{ {keyword}{self._act(buffer, element, action, *value)}; }}"
            )
        self.generated[name] = "\n".join((*lines, "  }", "}"))
        return name

    def texel(self, texture: Texture, index: Expr, *written: Expr) -> str:
        name, (plane, layer) = self.name(texture), split_position(index)
        slices = [self.call("i32", layer) if layer.dtype.is_float else layer] if layer else []
        if index.dtype.is_float:
            centre = f"({self.atom(plane)} + 0.5) / vec2<f32>(textureDimensions({name}))"
            sampler = self.sampler_name(texture)
            return self.call("textureSampleLevel", name, sampler, centre, *slices, "0.0")
        at = name, plane, *slices
        if written:
            return self.call("textureStore", *at, *written)
        return self.call("textureLoad", *at, "0")

    def element(self, buffer: Buffer, index: Expr, dtype: DType, lanes: int) -> str:
        if isinstance(buffer, Texture):
            return self.texel(buffer, index)
        return self._access(buffer, index, "load")

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        if isinstance(buffer, Texture):
            self.write_texel(buffer, index, value)
        elif isinstance(buffer, Grid) and not buffer.atomic:
            super().store(buffer, index, value)
        else:
            self.line(f"{self._access(buffer, index, 'store', value)};")

    def atomic(self, operation: str, buffer: Buffer, index: Expr, value: Expr) -> str:
        return self._access(buffer, index, operation, *[value] * (operation != "load"))

    # Expressions

    def simd(self, expr: Expr) -> str:
        value, *lane = expr.args
        lanes = (build.cast(each, U32) for each in lane)
        return self.call(f"subgroup{_SIMD[expr.attr]}", value, *lanes)

    def shift_count(self, count: Expr) -> Expr:
        return build.cast(count, U32)

    def literal(self, value: float, dtype: DType) -> str:
        if dtype is I64 and value == I64.limits[0] and self.limits.has_int64:
            return f"bitcast<i64>({1 << 63:#x}lu)"  # what follows a minus sign must fit by itself
        return super().literal(value, dtype)

    def not_finite(self, value: float, dtype: DType) -> str:
        single = f"bitcast<f32>({np.float32(value).view(np.uint32):#x}u ^ params.zero)"
        return single if dtype is F32 else f"f64({single})"

    def formula(self, expr: Expr) -> TermFunction | None:
        op, dtype, source = expr.op, expr.dtype, expr.args[0].dtype
        if op == "popcount" and dtype.size == 8:  # Vulkan counts the bits of 32-bit words only
            return int64.formula(expr)
        if op == "cast" and (source, dtype) == (F64, F16):
            return from_expansion(expansions.double_to_half, expr)
        if dtype is F32 and self.limits.native_maths and op == "sqrt":
            return None
        if dtype is F64 and op in ("rint", "trunc"):
            return maths.rint if op == "rint" else maths.trunc
        if dtype is F32 and op == "sqrt":
            return functools.partial(maths.sqrt, has_fma=self.limits.has_fma)
        if dtype is F32 and op == "div" and self.limits.has_fma:
            return maths.divide
        return super().formula(expr)

    def special(self, expr: Expr) -> str | None:
        args, dtype = expr.args, expr.dtype
        if expr is ZERO or (expr.op == "var" and dtype is BOOL and "." in self.name(expr)):
            return "params.zero" if expr is ZERO else f"({self.name(expr)} != 0u)"
        if not args or expr.op == "load":
            return None
        if any(self.limits.is_pair(each.dtype) for each in (expr, args[0])) and expr.op != "select":
            is_lane = expr.op == "lane"  # of an array
            return f"{self.atom(args[0])}[{expr.attr}]" if is_lane else super().special(expr)
        match expr.op:
            case "cast" if dtype is I64 and args[0].dtype is I32 and args[0].bounds[0] < 0:
                # Mesa 22 compares a sign-extended word with a constant wrongly, so bias it instead.
                biased = build.bit_xor(build.cast(args[0], U32), 1 << 31)
                return self.atom(build.add(build.cast(biased, I64), -(1 << 31)))
            case "cast" if (
                dtype in int64.WIDE
                and args[0].dtype.size < 8
                and {dtype.kind, args[0].dtype.kind} == {"i", "u"}
            ):
                # In one step, naga extends by the sign of the result rather than of the value.
                widened = self.call(self.type(U64 if dtype is I64 else I64), *args)
                return self.call(self.type(dtype), widened)
            case "select":
                # Bare, `a < b, c > d` would be read as a template's arguments.
                options = map(self.atom if dtype is BOOL else self.text, args[:0:-1])
                return self.call("select", *options, args[0])
        return super().special(expr)

    def reinterpret(self, value: Expr, dtype: DType) -> str:
        return self.call(f"bitcast<{self.type(dtype, value.lanes)}>", value)

    def from_half(self, value: Expr) -> str:
        return f"{self.call('unpack2x16float', value)}.x"


def source(kernel: Kernel, limits: WgslLimits) -> str:
    return WgslPrinter(limits, legalize(kernel, "wgsl", limits)).source()
