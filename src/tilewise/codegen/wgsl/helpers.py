"""WGSL text that kernels share: reserved words, and a check on loops."""

import math
from collections.abc import Sequence

from tilewise.ir.expr import Expr
from tilewise.ir.kernel import For, Forever, Statement, operands
from tilewise.ir.statements import blocks
from tilewise.ir.traverse import walk
from tilewise.targets.abi import CUT_SHORT, OVERRAN, PROBED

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
    rg32float rg32sint rg32uint rgba32float rgba32sint rgba32uint
    abs all clamp fma max min round select unpack2x16float params zero""".split()
)


# Mesa's software driver counts the iterations of all of a thread's loops together. Once the count
# is used up, every loop ends after one. So a last loop of two tells whether any was cut short.
CUT_SHORT_DECLARATION = f"@group(1) @binding(0) var<storage, read_write> {CUT_SHORT}: u32;"
OVERRUN = f"{CUT_SHORT} = {OVERRAN}u"
# A test for zero would tell the compiler its value in the rest of the kernel.
PROBE = f"if (params.zero == {PROBED}u) {{ {CUT_SHORT} = {PROBED}u; return; }}"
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
