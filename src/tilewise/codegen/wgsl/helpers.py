"""WGSL text that kernels share: reserved words, helper functions, and a check on loops."""

import math
from collections.abc import Sequence

from tilewise.ir.expr import Expr
from tilewise.ir.kernel import For, Forever, Statement, operands
from tilewise.ir.statements import blocks
from tilewise.ir.traverse import walk
from tilewise.targets.abi import CUT_SHORT, OVERRAN

RESERVED = frozenset(
    """alias break case const const_assert continue continuing default diagnostic discard else
    enable false fn for if let loop override requires return struct switch true var while
    abstract active alignas alignof as asm asm_fragment async attribute auto await become
    binding_array cast catch class co_await co_return co_yield coherent column_major common compile
    compile_fragment concept const_cast consteval constexpr constinit crate debugger decltype delete
    demote demote_to_helper do dynamic_cast enum explicit export extends extern external fallthrough
    filter final finally friend from fxgroup get goto groupshared highp impl implements import
    inline instanceof interface layout lowp macro macro_rules match mediump meta mod module move mut
    mutable namespace new nil noexcept noinline nointerpolation non_coherent noncoherent
    noperspective null nullptr of operator package packoffset partition pass patch pixelfragment
    precise precision premerge priv protected pub public readonly ref regardless register
    reinterpret_cast require resource restrict self set shared sizeof smooth snorm static
    static_assert static_cast std subroutine super target template this thread_local throw trait try
    type typedef typeid typename typeof union unless unorm unsafe unsized use using varying virtual
    volatile wgsl where with writeonly yield
    array atomic bitcast bool f16 f32 f64 i16 i32 i64 u16 u32 u64 ptr sampler vec2 vec3 vec4
    function private workgroup uniform storage read write read_write
    texture_2d texture_2d_array texture_storage_2d texture_storage_2d_array
    r32float r32sint r32uint rgba8unorm rgba8sint rgba8uint rgba16float rgba16sint rgba16uint
    rgba32float rgba32sint rgba32uint
    abs all clamp fma max min round select unpack2x16float params zero""".split()
)


def _remainder(width: int, fraction_bits: int, suffix: str) -> str:
    kind, bits = f"f{width}", f"u{width}"
    size, fraction = (1 << width - 1) - 1, (1 << fraction_bits) - 1
    mask, mantissa, infinity = (f"{each:#x}{suffix}" for each in (size, fraction, size - fraction))
    return f"""
// Exact, unlike the % operator: long division. A subnormal divisor counts as 0.
fn fmodFloat{width}(x: {kind}, y: {kind}) -> {kind} {{
  let dividend = bitcast<{bits}>(x) & {mask};
  let divisor = bitcast<{bits}>(y) & {mask};
  let undefined = (dividend >= {infinity}) | (divisor > {infinity}) | (divisor <= {mantissa});
  let gap = i32(dividend >> {fraction_bits}u) - i32(divisor >> {fraction_bits}u);
  let digits = select(gap + 1, 0, undefined);
  var rest = abs(x);
  var part = bitcast<{kind}>((dividend & {infinity}) | (divisor & {mantissa}));
  for (var digit = 0; digit < digits; digit++) {{
    rest = select(rest, rest - part, part <= rest);
    part *= 0.5;
  }}
  let nan = {kind}(bitcast<f32>(0x7fc00000u ^ params.zero));
  return select(select(rest, -rest, x < 0), nan, undefined);
}}"""


HELPERS = {
    "isNanFloat32": """
// By its bits: a shader compiler may assume that no float is NaN.
fn isNanFloat32(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}""",
    "isNanFloat64": """
fn isNanFloat64(x: f64) -> bool {
  return (bitcast<u64>(x) & 0x7ffffffffffffffflu) > 0x7ff0000000000000lu;
}""",
    "fmodFloat32": _remainder(32, 23, "u"),
    "fmodFloat64": _remainder(64, 52, "lu"),
    "toHalfBits": """
// Rounds to nearest even and overflows to infinity, which pack2x16float does not promise.
fn toHalfBits(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffffu;
  let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let finite = select(normal, u32(round(abs(x) * 16777216.0f)), size < 0x38800000u);
  return select(finite, 0x7e00u, size > 0x7f800000u) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}""",
    # 64-bit integers, where the device has none, are pairs of words with the low one first.
    "widen64": """
fn widen64(x: i32) -> vec2<u32> {
  return vec2(u32(x), u32(x >> 31u));
}""",
    "add64": """
fn add64(x: vec2<u32>, y: vec2<u32>) -> vec2<u32> {
  return x + y + vec2(0u, u32(x.x + y.x < x.x));
}""",
    "sub64": """
fn sub64(x: vec2<u32>, y: vec2<u32>) -> vec2<u32> {
  return x - y - vec2(0u, u32(x.x < y.x));
}""",
    "mul64": """
fn mul64(x: vec2<u32>, y: vec2<u32>) -> vec2<u32> {
  let a = vec2(x.x & 0xffffu, x.x >> 16u);
  let b = vec2(y.x & 0xffffu, y.x >> 16u);
  let first = a.y * b.x + ((a.x * b.x) >> 16u);
  let second = a.x * b.y + (first & 0xffffu);
  let carry = a.y * b.y + (first >> 16u) + (second >> 16u);
  return vec2(x.x * y.x, carry + x.x * y.y + x.y * y.x);
}""",
    "shl64": """
fn shl64(x: vec2<u32>, count: vec2<u32>) -> vec2<u32> {
  let n = count.x & 31u;
  let near = vec2(x.x << n, (x.y << n) | ((x.x >> 1u) >> (31u - n)));
  return select(vec2(0u, near.x), near, count.x < 32u);
}""",
    "shrUint64": """
fn shrUint64(x: vec2<u32>, count: vec2<u32>) -> vec2<u32> {
  let n = count.x & 31u;
  let near = vec2((x.x >> n) | ((x.y << 1u) << (31u - n)), x.y >> n);
  return select(vec2(near.y, 0u), near, count.x < 32u);
}""",
    "shrInt64": """
fn shrInt64(x: vec2<u32>, count: vec2<u32>) -> vec2<u32> {
  let flip = vec2(u32(i32(x.y) >> 31u));
  return shrUint64(x ^ flip, count) ^ flip;
}""",
    "ltUint64": """
fn ltUint64(x: vec2<u32>, y: vec2<u32>) -> bool {
  return select(x.y < y.y, x.x < y.x, x.y == y.y);
}""",
    "ltInt64": """
fn ltInt64(x: vec2<u32>, y: vec2<u32>) -> bool {
  return select(i32(x.y) < i32(y.y), x.x < y.x, x.y == y.y);
}""",
    "quotUint64": """
fn quotUint64(x: vec2<u32>, y: vec2<u32>) -> vec2<u32> {
  if ((x.y | y.y) == 0u) {
    return vec2(x.x / y.x, 0u);
  }
  var rest = x;
  var quotient = vec2(0u);
  for (var place = 63; place >= 0; place--) {
    let count = vec2(u32(place), 0u);
    if (!ltUint64(shrUint64(rest, count), y)) {
      rest = sub64(rest, shl64(y, count));
      quotient |= shl64(vec2(1u, 0u), count);
    }
  }
  return quotient;
}""",
    "floatFromUint64": """
fn floatFromUint64(x: vec2<u32>) -> f32 {
  // The top 32 bits, made odd if any below them is set, so that the result is rounded once.
  let extra = vec2(32u - countLeadingZeros(x.y), 0u);
  let top = shrUint64(x, extra);
  let odd = u32(!all(shl64(top, extra) == x));
  return f32(top.x | odd) * bitcast<f32>((127u + extra.x) << 23u);
}""",
    "uint64FromFloat": """
fn uint64FromFloat(x: f32) -> vec2<u32> {
  let high = floor(x * 0x1p-32f);
  return vec2(u32(x - high * 0x1p32f), u32(high));
}""",
}


# Mesa's software driver counts the iterations of all of a thread's loops together. Once the count
# is used up, every loop ends after one. So a last loop of two tells whether any was cut short.
CUT_SHORT_DECLARATION = f"@group(1) @binding(0) var<storage, read_write> {CUT_SHORT}: u32;"
OVERRUN = f"{CUT_SHORT} = {OVERRAN}u"
LOOP_CHECK = f"""\
var Turns = 0u;
while (Turns < 2u + params.zero) {{ Turns++; }}
if (Turns < 2u) {{ {CUT_SHORT} = 1u; }}"""
_THROUGH_FMOD = frozenset(("fmod", "sin", "cos", "tan", "lgamma", "tgamma"))


def most_iterations(body: Sequence[Statement]) -> float:
    """A bound on the iterations that the loops in `body` take in all."""
    total = 0.0
    for statement in body:
        in_helpers = sum(map(_iterations_in_helpers, walk(operands(statement).values())))
        inner = sum(map(most_iterations, blocks(statement).values()))
        total += _executions(statement) * (
            in_helpers + inner + isinstance(statement, For | Forever)
        )
    return total


def _executions(statement: Statement) -> float:
    if not isinstance(statement, For):
        return math.inf if isinstance(statement, Forever) else 1
    distance = max(statement.stop.bounds[1] - statement.start.bounds[0], 0)
    return distance // max(statement.step.bounds[0], 1) + 2  # the last one only tests


def _iterations_in_helpers(expr: Expr) -> int:
    if expr.op in _THROUGH_FMOD:  # two long divisions at most, with an iteration for each exponent
        return 2 * (2100 if expr.dtype.size == 8 else 280)
    return 65 * (expr.op in ("quot", "rem") and expr.dtype.size == 8)
