"""Rewrites a kernel for what its target's language lacks."""

import functools
from collections.abc import Callable
from typing import Any

from tilewise.codegen.rewrites.arithmetic import propagate_nan, round_as_written
from tilewise.codegen.rewrites.bfloat16 import lower_bfloat16
from tilewise.codegen.rewrites.buffers import use_vectors, use_words
from tilewise.codegen.rewrites.precise import mark_precise
from tilewise.codegen.rewrites.products import expand_fma
from tilewise.codegen.rewrites.scalars import use_scalars
from tilewise.ir.kernel import Kernel
from tilewise.targets.verify import check_shader

_FOR_SHADERS = lower_bfloat16, check_shader, propagate_nan
_FOR_KERNELS: dict[str, tuple[Callable[[Kernel, Any], Kernel], ...]] = {
    "llvm": (lower_bfloat16,),
    "simulator": (lower_bfloat16,),
    "cuda": (functools.partial(lower_bfloat16, has_conversion=True),),
    "metal": _FOR_SHADERS,
    "wgsl": (*_FOR_SHADERS, use_words, use_vectors, round_as_written),
    "glsl": (*_FOR_SHADERS, round_as_written, expand_fma),
    "hlsl": (*_FOR_SHADERS, use_words, use_scalars, round_as_written),
}
_FOR_HELPERS = {
    "wgsl": (use_vectors, round_as_written),
    "glsl": (round_as_written, expand_fma),
    "hlsl": (round_as_written,),
}
"""For the functions that a printer generates, which touch no buffer of the kernel's."""


def as_declared(kernel: Kernel, language: str, limits: Any) -> Kernel:
    """The last rewrite of an export, once its variables are settled."""
    return mark_precise(kernel, limits) if language == "hlsl" else kernel


def legalize(kernel: Kernel, language: str, limits: Any, is_helper: bool = False) -> Kernel:
    for rewrite in (_FOR_HELPERS if is_helper else _FOR_KERNELS).get(language, ()):
        kernel = rewrite(kernel, limits)
    return kernel
