"""The passes from kernel to kernel that run between lowering and printing, in order.

CUDA and LLVM IR can say all that a lowered kernel does, and so have none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewise.codegen.rewrites.arithmetic import propagate_nan, round_as_written
from tilewise.codegen.rewrites.buffers import use_vectors, use_words
from tilewise.ir.kernel import Kernel
from tilewise.targets.limits import Limits
from tilewise.targets.verify import check_shader


class KernelPass(NamedTuple):
    name: str
    run: Callable[[Kernel, Any], Kernel]
    """Takes a kernel, and the limits record of one of `languages`."""
    languages: tuple[str, ...]
    on_helpers: bool = False
    """Whether it also runs on the helper functions that a printer generates."""


_SHADERS, _WGSL = ("metal", "mlx", "wgsl"), ("wgsl",)
PASSES = (
    # A shader compiler's own complaints would not tell the user what to change.
    KernelPass("check limits", check_shader, _SHADERS),
    # A shader's `min` and `max` may drop NaN, where NumPy's propagate it.
    KernelPass("propagate NaN", propagate_nan, _SHADERS),
    # WGSL has no 8- or 16-bit types.
    KernelPass("use words", use_words, _WGSL),
    # WGSL cannot cast a pointer, so a buffer has one element type for all of its accesses.
    KernelPass("use vectors", use_vectors, _WGSL, on_helpers=True),
    # A WGSL compiler may contract multiply-adds, and rejects a constant that overflows.
    KernelPass("round as written", round_as_written, _WGSL, on_helpers=True),
)


def run_passes(kernel: Kernel, language: str, limits: Limits, is_helper: bool = False) -> Kernel:
    for each in PASSES:
        if language in each.languages and (each.on_helpers or not is_helper):
            kernel = each.run(kernel, limits)
    return kernel
