"""The CUDA dialect. Its output needs no headers."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tilewise.codegen.clike import ATOM, HELPER_CALL, Printer
from tilewise.codegen.legalize import legalize
from tilewise.codegen.names import CPP_KEYWORDS, identifier
from tilewise.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, DType
from tilewise.ir import build
from tilewise.ir.expr import MATHS, Expr
from tilewise.ir.kernel import Buffer, Kernel, Parameter, lane, vector
from tilewise.ir.statements import differing_between_threads
from tilewise.targets.limits import GpuLimits, starts_early

_TYPES = {
    BOOL: "bool", U8: "uchar", I8: "schar", U16: "ushort", I16: "short", I32: "int", U32: "uint",
    I64: "longlong", U64: "ulonglong", F16: "half_bits", F32: "float", F64: "double",
    BF16: "ushort",
}  # fmt: skip
_INLINE = "__device__ __forceinline__"


def _extreme(op: str, comparison: str) -> str:
    return f"""
// Unlike f{op}, passes NaN on.
template <class T> {_INLINE} T {op}_nan(T a, T b) {{ return a {comparison} b || a != a ? a : b; }}
#if __CUDA_ARCH__ >= 800
{_INLINE} float {op}_nan(float a, float b) {{
  asm("{op}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}}
#endif"""


def _paired_extreme(op: str) -> str:
    return f"""// One instruction compares two pairs.
__device__ inline ushort4 {op}(ushort4 a, ushort4 b) {{
  const unsigned xy = __v{op}u2(a.x | a.y << 16, b.x | b.y << 16);
  const unsigned zw = __v{op}u2(a.z | a.w << 16, b.z | b.w << 16);
  return make_ushort4(xy, xy >> 16, zw, zw >> 16);
}}"""


def _conversion(name: str, instruction: str, target: DType, source: DType) -> str:
    def operand(dtype: DType) -> tuple[str, str]:
        register = {F16: "h", F32: "f", F64: "d"}.get(dtype, "l" if dtype.size == 8 else "r")
        return register, "int" if register == "r" else _TYPES[dtype]

    (out, holder), (into, _) = operand(target), operand(source)
    # Only conversions from float32 to 32 bits or fewer turn NaN into 0 by themselves.
    guarded = target.is_integer and 8 in (target.size, source.size)
    return f"""
{_INLINE} {_TYPES[target]} {name}({_TYPES[source]} value) {{
  {holder} result;
  asm("{instruction} %0, %1;" : "={out}"(result) : "{into}"(value));
  return {"value != value ? 0 : " if guarded else ""}result;
}}"""


def _vector_type(name: str, element: str, lanes: int, size: int) -> str:
    alignment = f"__align__({size * lanes}) " * (lanes != 3)
    return f"struct {alignment}{name}{lanes} {{ {element} {', '.join('xyzw'[:lanes])}; }};"


def _saturations() -> dict[str, str]:
    helpers = {}
    for target in (each for each in _TYPES if each.is_integer):
        for source in (F32, F64):
            name = f"round_{source}_to_{target}"
            instruction = f"cvt.rni.sat.{target.kind.replace('i', 's')}{target.bits}.f{source.bits}"
            helpers[name] = _conversion(name, instruction, target, source)
    return helpers


_SIMD_COMBINATIONS = {
    "sum": "value + other",
    "min": "min(value, other)",
    "max": "max(value, other)",
    "and": "value & other",
    "or": "value | other",
    "xor": "value ^ other",
}


def _simd_reduction(op: str, combination: str) -> str:
    return f"""
template <class T> {_INLINE} T simd_{op}(T value) {{
  for (int distance = 16; distance > 0; distance /= 2) {{
    const T other = __shfl_xor_sync(~0u, value, distance);
    value = {combination};
  }}
  return value;
}}"""


def _together(op: str, lanes: int) -> str:
    """Exact quotients or roots of a vector, with one branch for the rare operands of all lanes."""
    kind, names = f"float{lanes}", "ab" if op == "div" else "a"
    parameters = ", ".join(f"{kind} {each}" for each in names)
    exact = (f"a.{n} / b.{n}" if op == "div" else f"sqrtf(a.{n})" for n in "xyzw"[:lanes])
    usual = (", ".join(f"{each}.{n}" for each in names) for n in "xyzw"[:lanes])
    return f"""
__device__ __noinline__ {kind} any_{op}{lanes}({parameters}) {{
  return make_{kind}({", ".join(exact)});
}}

{_INLINE} {kind} {op}{lanes}({parameters}) {{
  bool is_usual = true;
  const {kind} result = {{{", ".join(f"usual_{op}({each}, is_usual)" for each in usual)}}};
  return is_usual ? result : any_{op}{lanes}({", ".join(names)});
}}"""


def _at_least(expr: Expr, least: float) -> bool:
    return expr.op == "max" and any(arg.op == "const" and arg.attr >= least for arg in expr.args)


def _are_unpacked(values: Sequence[Expr], dtype: DType) -> bool:
    return all(
        each.op == "cast" and each.args[0].op == "unpack" and each.args[0].dtype is dtype
        for each in values
    )


class CudaPrinter(Printer):
    language = "cuda"
    types = _TYPES
    suffixes = {I32: "", U32: "u", I64: "ll", U64: "ull", F32: "f", F64: ""}  # noqa: RUF012
    functions = {  # noqa: RUF012
        "funnel": "__funnelshift_r",
        "atomic_exchange": "atomicExch",
        **{
            f"atomic_{op}": f"atomic{op.title()}"
            for op in ("add", "min", "max", "and", "or", "xor")
        },
        **{f"simd_{op}": f"simd_{op}" for op in (*_SIMD_COMBINATIONS, "prefix_sum", "shuffle")},
    }
    builtins = {  # noqa: RUF012
        "thread": "threadIdx",
        "group": "blockIdx",
        "simd_lane": "threadIdx.x % 32",
        "simd_group": "threadIdx.x / 32",
        "simd_width": "32",
    }
    barrier = device_barrier = "__syncthreads()"
    unroll = "#pragma unroll"
    overrun = "__trap()"
    constant_keyword = "constexpr"
    has_saturation = True
    on_vectors = frozenset()
    reserved_in_exports = frozenset(("select", "bool2", "bool3", "bool4"))
    helpers = {  # noqa: RUF012
        **{f"bool{n}": _vector_type("bool", "bool", n, 1) for n in (2, 3, 4)},
        **{f"schar{n}": f"typedef char{n} schar{n};" for n in (2, 3, 4)},
        **{f"half_bits{n}": _vector_type("half_bits", "unsigned short", n, 2) for n in (2, 3, 4)},
        "uchar": "typedef unsigned char uchar;",
        "schar": "typedef signed char schar;",
        "ushort": "typedef unsigned short ushort;",
        "uint": "typedef unsigned int uint;",
        "longlong": "typedef long long longlong;",
        "ulonglong": "typedef unsigned long long ulonglong;",
        "half_bits": "typedef unsigned short half_bits;",
        "Table": "template <class T, int N> struct Table { T at[N]; };",
        "in_memory": f"""
// Hides that this is a parameter, whose cache serves only one address at a time.
template <class T> {_INLINE} const T* in_memory(const T* table) {{
  asm("" : "+l"(table));
  return table;
}}""",
        "prefetch": f"""
{_INLINE} void prefetch(const void* address) {{
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}}""",
        "min_nan": _extreme("min", "<"),
        "max_nan": _extreme("max", ">"),
        "from_half": _conversion("from_half", "cvt.f32.f16", F32, F16),
        "float32_to_half": _conversion("float32_to_half", "cvt.rn.f16.f32", F16, F32),
        "float64_to_half": _conversion("float64_to_half", "cvt.rn.f16.f64", F16, F64),
        "to_bfloat16": f"""
{_INLINE} ushort to_bfloat16(float value) {{
#if __CUDA_ARCH__ >= 800
  ushort result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
#else
  const uint word = __float_as_uint(value);
  return value != value ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
#endif
}}""",
        "normal_exp2": _conversion("normal_exp2", "ex2.approx.ftz.f32", F32, F32),
        "rough_reciprocal": _conversion("rough_reciprocal", "rcp.approx.ftz.f32", F32, F32),
        "rough_inverse_root": _conversion("rough_inverse_root", "rsqrt.approx.ftz.f32", F32, F32),
        "usual_div": f"""
// Rounds correctly unless a step underflows, or overflows and so gives NaN.
{_INLINE} float usual_div(float a, float b, bool& is_usual) {{
  const float rough = rough_reciprocal(b), inverse = fmaf(rough, fmaf(-b, rough, 1.0f), rough);
  const float near = a * inverse, quotient = fmaf(inverse, fmaf(-b, near, a), near);
  const bool is_zero = (__float_as_uint(a) | (__float_as_uint(quotient) & 0x7FFFFFFF)) == 0;
  is_usual &= (fabsf(a) >= 0x1p-100f & fabsf(quotient) >= 0x1p-100f) | is_zero;
  return quotient;
}}""",
        "usual_sqrt": f"""
{_INLINE} float usual_sqrt(float a, bool& is_usual) {{
  const float inverse = rough_inverse_root(fmaxf(a, 0x1p-100f)), near = a * inverse;
  const float root = fmaf(fmaf(-near, near, a), 0.5f * inverse, near);
  is_usual &= root >= 0x1p-49f | __float_as_uint(a) == 0;
  return root;
}}""",
        **{f"{op}{n}": _together(op, n) for op in ("div", "sqrt") for n in (2, 4)},
        **_saturations(),
        **{f"simd_{op}": _simd_reduction(op, how) for op, how in _SIMD_COMBINATIONS.items()},
        "simd_shuffle": f"""
template <class T> {_INLINE} T simd_shuffle(T value, int lane) {{
  return __shfl_sync(~0u, value, lane);
}}""",
        "simd_prefix_sum": f"""
template <class T> {_INLINE} T simd_prefix_sum(T value) {{
  const int lane = threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2) {{
    const T earlier = __shfl_up_sync(~0u, value, distance);
    if (lane >= distance) value += earlier;
  }}
  value = __shfl_up_sync(~0u, value, 1);
  return lane ? value : T(0);
}}""",
        "bytes_to_float": f"""
// Puts the bytes that `which` picks under the exponent of 2^23: quicker than a conversion.
{_INLINE} float bytes_to_float(uint word, uint which) {{
  return __uint_as_float(__byte_perm(word, 0x4B000000u, which)) - 8388608.0f;
}}""",
        "pair_bytes": f"""
{_INLINE} uint pair_bytes(uint low, uint high, uint which) {{
  return __byte_perm(low, high, which) & 0x00FF00FFu;
}}""",
        "pack_bytes": f"""
{_INLINE} uint pack_bytes(uint a, uint b, uint c, uint d) {{
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}}""",
    }
    reserved = frozenset(
        CPP_KEYWORDS
        | MATHS
        | set("abs min max fma fmod isnan assert offsetof dim3 launch_memory".split())
        | {
            f"{prefix}{name}{n}"
            for name in _TYPES.values()
            for n in "234"
            for prefix in ("", "make_")
        }
    )

    def helper_heading(self, name: str, parameters: Sequence[Expr], result: Expr) -> str:
        return f"__device__ {super().helper_heading(name, parameters, result)}"

    def builtin(self, name: str, axis: int) -> str:
        """The threads of a group always lie along x, whatever shape the kernel gives them."""
        shape = self.kernel.threads
        if name == "grid":
            return (
                f"({self.builtin('group', axis)} * {shape[axis]} + {self.builtin('thread', axis)})"
            )
        if name != "thread" or math.prod(shape[1:]) == 1:
            return super().builtin(name, axis)
        before = f" / {math.prod(shape[:axis])}" * (axis > 0)
        return f"int(threadIdx.x{before}{f' % {shape[axis]}' * (math.prod(shape[axis + 1 :]) > 1)})"

    def splat(self, value: Expr, lanes: int) -> str:
        return self.text(vector(*[value] * lanes))

    def swizzle(self, whole: Expr, lanes: Sequence[int]) -> str:
        return self.text(vector(*(lane(whole, each) for each in lanes)))

    def updates(self, value: Expr) -> tuple[str, ...]:
        return super().updates(value) if value.lanes == 1 else ()

    def lanewise(self, expr: Expr) -> tuple[str, int]:
        """CUDA's vectors have no arithmetic, so each operation that is used is overloaded."""
        if expr.op in ("min", "max") and all((e.dtype, e.lanes) == (U16, 4) for e in expr.args):
            self.overload(expr.op, _paired_extreme(expr.op))
            return self.call(expr.op, *expr.args), ATOM
        if symbol := self.operator(expr):
            self.define_lanewise(f"operator{symbol}", expr, expr.args)
            return self._plain_text(expr)
        is_conversion = expr.op in ("cast", "saturate", "bitcast")
        verb = {"cast": "to", "saturate": "round_to", "bitcast": "as"}.get(expr.op, expr.op)
        name = f"{verb}_{self.type(expr.dtype, expr.lanes)}" if is_conversion else verb
        name = expr.attr.name if expr.op == HELPER_CALL else name
        name = f"simd_{expr.attr}{expr.lanes}" if expr.op == "simd" else name
        self.define_lanewise(name, expr, expr.args)
        return self.call(name, *expr.args), ATOM

    def is_logical(self, expr: Expr) -> bool:
        return expr.lanes == 1

    def prefixed(self, text: str, helpers: Iterable[str]) -> str:
        """In a namespace, as overloaded operators cannot be renamed."""
        hidden = (each for each in helpers if each in {*MATHS, "abs", "min", "max", "fma", "isnan"})
        opening = f"namespace {identifier(self.prefix)}_export {{"
        return "\n".join((opening, *(f"using ::{each};" for each in hidden), "", text, "", "}"))

    def declarations(self) -> None:
        for table in self.embedded_tables():
            kind = f"Table<{self.type(table.dtype)}, {table.length}>"
            self.line(f"__constant__ {kind} {self.name(table)} = {{{{\n{self.listed(table)}}}}};")

    def heading(self) -> None:
        self.starts_early = starts_early(self.kernel, self.limits)
        has_tables = any(getattr(each, "space", 0) == "constant" for each in self.kernel.parameters)
        self._scattered = differing_between_threads(self.kernel.body if has_tables else ())
        bounds = filter(None, (math.prod(self.kernel.threads), self.kernel.resident))
        self.line(f'extern "C" __global__ void __launch_bounds__({", ".join(map(str, bounds))})')
        self.line(f"{self.entry}(")
        # Arrays sized at launch share one block of memory; last come the offsets into it.
        offsets = {
            buffer: build.variable(f"{buffer.name}_offset", I32)
            for buffer in self.kernel.sized_at_launch
        }
        parameters = (*self.kernel.parameters, *offsets.values())
        listed = (f"    {self._parameter(each)}" for each in parameters)
        self.line(",\n".join(listed) + ") {")
        self.depth = 1
        if offsets:
            self.line("extern __shared__ __align__(16) uchar launch_memory[];")
        for buffer in self.kernel.scratch:
            kind, name = self.type(buffer.dtype, buffer.lanes), self.name(buffer)
            if buffer in offsets:
                self.line(
                    f"{kind}* {name} = ({kind}*)&launch_memory[{self.name(offsets[buffer])}];"
                )
            else:
                space = "__shared__ __align__(16) " if buffer.space == "threadgroup" else ""
                self.line(f"{space}{kind} {name}{self.axes(buffer)};")
        if self.starts_early:
            self.line('asm volatile("griddepcontrol.wait;" ::: "memory");')

    def _parameter(self, parameter: Parameter) -> str:
        kind, name = self.type(parameter.dtype, parameter.lanes), self.name(parameter)
        if not isinstance(parameter, Buffer):
            return f"const {kind} {name}"
        if parameter.space == "constant":
            return f"const __grid_constant__ Table<{kind}, {parameter.length}> {name}"
        pointer = f"{'' if parameter.writable else 'const '}{kind}*"
        # `__restrict__` lets accesses move ahead of the wait, or across barriers.
        if self.starts_early or (parameter.writable and self.orders_device_memory):
            return f"{pointer} {name}"
        return f"{pointer} __restrict__ {name}"

    def element(self, buffer: Buffer, index: Expr, dtype: DType, lanes: int) -> str:
        is_whole = (dtype, lanes) == (buffer.dtype, buffer.lanes)
        if self.is_export and is_whole and buffer.space != "constant":
            return self.subscripted(buffer, index)
        start = self.name(buffer)
        if buffer.space == "constant":
            start = f"in_memory({start}.at)" if index in self._scattered else f"{start}.at"
        element = start + self.subscripted(buffer, index).removeprefix(self.name(buffer))
        read_only = buffer.space == "device" and not buffer.writable and not self.starts_early
        if buffer.streamed and not buffer.writable:
            return f"__ldcs((const {self.type(dtype, lanes)}*)&{element})"
        if lanes == 1 and dtype is buffer.dtype:
            return f"__ldg(&{element})" if read_only else element
        kind = self.type(dtype, lanes)
        return f"__ldg((const {kind}*)&{element})" if read_only else f"(*({kind}*)&{element})"

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        if not buffer.streamed:
            super().store(buffer, index, value)
            return
        address = f"({self.type(value.dtype, value.lanes)}*)&{self.subscripted(buffer, index)}"
        self.line(f"{self.call('__stcs', address, value)};")

    def atomic(self, operation: str, buffer: Buffer, index: Expr, value: Expr) -> str:
        address = f"&{self.subscripted(buffer, index)}"
        if operation == "load":
            return f"*(volatile {self.type(buffer.dtype)}*){address}"
        if operation == "add" and buffer.dtype is I64:  # only the unsigned type has this one
            return self.call("atomicAdd", f"({self.type(U64)}*){address}", build.cast(value, U64))
        return super().atomic(operation, buffer, index, value)

    def prefetch(self, buffer: Buffer, index: Expr) -> None:
        self.line(f"{self.call('prefetch', f'&{self.subscripted(buffer, index)}')};")

    def literal(self, value: float, dtype: DType) -> str:
        if dtype is F16:
            return f"half_bits({np.float16(value).view(np.uint16):#06x})"
        return super().literal(value, dtype)

    def not_finite(self, value: float, dtype: DType) -> str:
        bits = dtype.numpy.type(value).view(dtype.unsigned.numpy)
        return (
            f"__uint_as_float({bits:#x}u)"
            if dtype is F32
            else f"__longlong_as_double({bits:#x}ull)"
        )

    def special(self, expr: Expr) -> str | None:
        args, dtype = expr.args, expr.dtype
        match expr.op:
            case "min" | "max" if dtype.is_float:
                return self.call(f"{expr.op}_nan", *args)
            case "div" | "sqrt" if expr.lanes > 1 and not self.is_export:
                return self.call(f"{expr.op}{expr.lanes}", *args)
            case "saturate":
                return self.call(f"round_{args[0].dtype}_to_{dtype}", *args)
            case "cast":
                return self._cast(args[0], dtype)
            case "bitcast" if args[0].dtype is BF16:
                return self.atom(args[0])
            case "bitcast":
                names = [self.type(I64 if each is U64 else each) for each in (args[0].dtype, dtype)]
                bits = self.call(f"__{names[0]}_as_{names[1]}", *args)
                return self.call(self.type(dtype), bits) if dtype is U64 else bits
            case "popcount":
                count = self.call("__popcll" if dtype.size == 8 else "__popc", *args)
                return self.call(self.type(dtype), count)
            case "exp2" if dtype is F32 and _at_least(args[0], -126):
                return self.call("normal_exp2", *args)
            case "paired":
                for inner, other in (args, args[::-1]):
                    if (inner.op, inner.attr) == ("paired", expr.attr):
                        return self.call(f"__vi{expr.attr}3_u16x2", *inner.args, other)
                return self.call(f"__v{expr.attr}u2", *args)
            case "pack" if len(args) == 2 and _are_unpacked(args, U8):
                (low, a), (high, b) = (
                    (each.args[0].args[0], each.args[0].attr[1]) for each in args
                )
                if low is high:
                    return self.call("__byte_perm", low, "0", f"{0x4040 | a | b << 8:#06x}")
                return self.call("pair_bytes", low, high, f"{a | b + 4 << 8:#06x}")
            case "pack" if len(args) == 4 and _are_unpacked(args, U16):
                words = list(dict.fromkeys(each.args[0].args[0] for each in args))
                if len(words) > 2:
                    return self.call("pack_bytes", *args)
                picks = [4 * words.index(e.args[0].args[0]) + 2 * e.args[0].attr[1] for e in args]
                which = sum(pick << 4 * slot for slot, pick in enumerate(picks))
                return self.call("__byte_perm", words[0], words[-1], f"{which:#06x}")
            case "vector" if self.is_export:
                return f"{self.type(dtype, expr.lanes)}{{{', '.join(map(self._in_braces, args))}}}"
            case "vector":
                return self.call(f"make_{self.type(dtype, expr.lanes)}", *args)
            case "unpack":
                shift = expr.attr[1] * dtype.bits
                word = self.text(args[0], 7)
                return self.call(self.type(dtype), f"{word} >> {shift}" if shift else word)
            case "pack" if len(args) == 4:
                return self.call("pack_bytes", *args)
            case "pack":
                return self.call("__byte_perm", *args, "0x5410")
        return None

    def _in_braces(self, value: Expr) -> str:
        """Braces refuse to narrow, and C++ widens the arithmetic of narrow integers."""
        is_widened = value.dtype.size < 4 and value.op in (
            "min",
            "max",
            "select",
            "and",
            "or",
            "xor",
            "not",
        )
        return self.call(self.type(value.dtype), value) if is_widened else self.text(value)

    def _cast(self, value: Expr, target: DType) -> str | None:
        if value.dtype is F16:
            single = self.call("from_half", value)
            return single if target is F32 else self.call(self.type(target), single)
        if target is BF16:
            return self.call("to_bfloat16", value)
        if target is F16:
            return self.call(f"{F64 if value.dtype is F64 else F32}_to_half", value)
        if target is F32 and value.dtype in (U8, U16):
            word, slot = (value.args[0], value.attr[1]) if value.op == "unpack" else (value, 0)
            which = 0x7650 + slot if value.dtype is U8 else 0x7610 + 0x22 * slot
            return self.call("bytes_to_float", word, f"{which:#x}")
        return None


def source(kernel: Kernel, limits: GpuLimits) -> str:
    return CudaPrinter(limits, legalize(kernel, "cuda", limits)).source()
