"""`tw.export`: a function or kernel as source to read, and to build into another program.

The call is planned for symbolic sizes (`symbolic_sizes`). Each kernel of the plan is lowered and
rewritten (`exporters`). All are printed as one file (`collect`) that says how to run them (`host`).
"""

import inspect
from typing import Any

from tilewise.call.function import Function
from tilewise.call.kernels import KernelFunction, Launcher
from tilewise.call.operands import Operands
from tilewise.call.wrappers import unwrap
from tilewise.errors import ArgumentTypeError
from tilewise.tools.export import families
from tilewise.tools.export.explicit import export_kernel
from tilewise.tools.export.exporters import export_function
from tilewise.tools.export.options import Options, check_choice
from tilewise.tools.export.result import Buffer, Condition, Export, Launch, Loop, Size, Until

__all__ = ["Buffer", "Condition", "Export", "Launch", "Loop", "Size", "Until", "export"]


def export(
    function: Any,
    /,
    *args: Any,
    target: str,
    textures: bool = False,
    stage: str | None = None,
    name: str | None = None,
    family: str | None = None,
    sampler: bool = False,
    row_strides: bool = False,
    **options: Any,
) -> Export:
    """The source that computes `function(*args, **options)`, for images of any size.

    `target` is "metal", "cuda", "wgsl", "hlsl" or "glsl"; no such device is needed. The arrays
    are examples: their types, layout and channels are compiled in. Numbers stay parameters. `name`
    prefixes all that the source defines. `family` is the least Apple GPU, "apple4" to "apple9".

    >>> import numpy as np, tilewise as tw
    >>> exported = tw.export(tw.sobel, np.zeros((480, 640), np.float32), target="metal")
    >>> "kernel void sobel_kernel(" in str(exported)
    True
    >>> [size(width=1920, height=1080) for size in exported.launches[0].groups]
    [60, 34, 1]
    """
    if stage is None:
        stage = "fragment" if target == "glsl" else "compute"
    check_choice("stage", stage, ("compute", "fragment"))
    textures = textures or stage == "fragment"
    keeps = getattr(function, "keeps", ())
    function, arguments, keywords, _ = unwrap(function, args, options)
    if target == "metal" and family is None:
        # Only an explicit kernel asks for SIMD-group operations, which are slow to emulate.
        family = families.WITH_REDUCTIONS if isinstance(function, Launcher) else families.OLDEST
    form = Options(target, textures, stage == "fragment", name, family, sampler, row_strides)
    if isinstance(function, Function):
        operands = Operands(function.definition, *function.bind(arguments, keywords))
        return export_function(function, operands, form, keeps)
    if not isinstance(function, Launcher):
        found = f"a value of type {type(function).__name__}; give the function, then its arguments"
        if isinstance(function, KernelFunction):
            found = f"{function!r}; give it as kernel[groups, threads]"
        elif inspect.isfunction(function):
            found = f"the plain function {function.__name__}; put @tw.stencil or @tw.fuse above it"
        raise ArgumentTypeError(
            f"tw.export takes a stencil, a fused function or a launch, not {found}"
        )
    return export_kernel(function, arguments, keywords, form)
