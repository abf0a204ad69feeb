"""A model of WGSL on an Apple GPU, which `wgpu` translates to Metal and compiles with fast maths.

WGSL's float arithmetic, with its rewrites and its functions, is printed as Metal. g++ then
optimizes that under the same freedoms. Division multiplies by a reciprocal that has no subnormals.
"""

import dataclasses
import sys

from tests.support import msl
from tilewise.codegen.metal import MetalPrinter
from tilewise.codegen.rewrites.arithmetic import propagate_nan, round_as_written
from tilewise.codegen.terms import ZERO
from tilewise.codegen.wgsl import WgslPrinter
from tilewise.runtime.apple.metal import MetalProgram
from tilewise.targets.limits import APPLE, WgslLimits, through_metal
from tilewise.targets.verify import check_shader

# `-ffast-math` itself would link code that turns off subnormals for the whole process.
FLAGS = (
    *("-O2", "-fassociative-math", "-freciprocal-math", "-ffinite-math-only"),
    *("-fno-signed-zeros", "-fno-trapping-math", "-fno-math-errno", "-fno-strict-aliasing"),
)
_PREAMBLE = """#include <metal_stdlib>
using namespace metal;
uint Zero = 0;
static bool IsNan(float x) { return (as_type<uint>(x) & 0x7fffffffu) > 0x7f800000u; }
static float Divide(float x, float y) {
  const uint bits = as_type<uint>(1.0f / y);
  return x * as_type<float>(bits & 0x7f800000u ? bits : bits & 0x80000000u);
}"""


class _Printer(MetalPrinter):
    language = "wgsl"  # which chooses how its functions are rewritten

    def preamble(self):
        return _PREAMBLE

    def formula(self, expr):
        own = expr.dtype.is_float and expr.op not in ("cast", "fmod")
        return (WgslPrinter(self.limits, self.kernel) if own else super()).formula(expr)

    def not_finite(self, value, dtype):
        return f"as_type<float>(as_type<uint>({super().not_finite(value, dtype)}) ^ Zero)"

    def special(self, expr):
        if expr is ZERO:
            return "Zero"
        called = {"isnan": "IsNan", "div": "Divide"}.get(expr.op)
        return super().special(expr) or (called and self.call(called, *expr.args))


def source(kernel, limits):
    for rewrite in (check_shader, propagate_nan, round_as_written):
        kernel = rewrite(kernel, limits)
    return _Printer(limits, kernel).source()


sys.modules["tilewise.codegen.fast_maths"] = sys.modules[__name__]


class FastMathsDevice(msl.MslDevice):
    language, flags = "fast_maths", FLAGS

    def __init__(self, is_known=True):
        """Unless it `is_known` to use fast maths, it is given the WGSL of other GPUs."""
        super().__init__()
        limits = WgslLimits(**dataclasses.asdict(APPLE), has_int64=True, has_fma=True)
        self.limits = through_metal(limits) if is_known else limits

    def load_all(self, kernels, threads):
        return [MetalProgram(self, each.generate().text, each.entry) for each in kernels]
