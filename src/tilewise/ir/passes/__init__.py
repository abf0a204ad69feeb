"""Every pass of the compiler, in order. `TILEWISE_DUMP=folder` writes the result of each.

A pass's function is decorated with its entry, so a search for `Pass.FUSE` finds it. This package
holds the rewrites that depend on no target.
"""

import contextlib
import enum
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tilewise.errors import ArgumentError
from tilewise.ir.printer import describe_code

Inputs = ParamSpec("Inputs")
Output = TypeVar("Output")


def dump_folder() -> str:
    return os.path.expanduser(os.environ.get("TILEWISE_DUMP", ""))


class Pass(enum.Enum):
    # From a function to a plan. The planner fuses and schedules as each operation asks it to.
    TRACE = "Runs a stencil or fused function on symbolic values, and records its graph."
    FUSE = "Partitions the stages into groups, each of which is one kernel."
    SCHEDULE = "Stages and narrows a group's values, and picks its tiles and register blocks."
    PLAN = "Orders the launches, and gives every array a buffer."
    # From each launch to statements. A lowering runs those of the first three that it needs.
    EXPAND_SIMD = "Builds SIMD-group operations from what the GPU has."
    TIDY = "Removes the dead code and copies that tracing a routine leaves."
    VECTORIZE = "Runs one pixel's branches and loops on a CPU vector, under masks."
    LOWER = "Evaluates a schedule into the statements of a kernel."
    # Only in exports, which are for people to read.
    SUBSTITUTE = "Replaces strides by formulas in the image's size."
    USE_PIXELS = "Joins the loads and stores of channels into those of texels and whole pixels."
    OUTLINE_BORDERS = "Moves the border arithmetic into named functions."
    SIMPLIFY = "Propagates copies, and drops the tests that always hold."
    DROP_UNUSED = "Removes the variables that nothing reads."
    REWORD_COMMENTS = "Suits the comments to the export's form."
    # For what a target lacks: see `codegen/legalize.py`. All but the first are for shaders.
    LOWER_BFLOAT16 = "Holds each bfloat16 as a 16-bit integer, and converts it by shifts."
    CHECK_LIMITS = "Refuses what a shader compiler would, and says what to change."
    PROPAGATE_NAN = "Makes `min` and `max` pass NaN on, as NumPy's do."
    USE_WORDS = "Packs 8- and 16-bit elements into the 32-bit words that WGSL has."
    USE_VECTORS = "Gives each buffer one element type, as WGSL cannot cast a pointer."
    USE_SCALARS = "Splits wide accesses, as a structured buffer has one stride."
    ROUND_AS_WRITTEN = "Keeps a WGSL compiler from contracting or folding float arithmetic."
    EXPAND_FMA = "Writes each `fma` as a product and a sum, for GLSL ES."
    MARK_PRECISE = "Chooses the variables that HLSL declares `precise`."
    # The last steps of an export.
    PACK_CHANNELS = "Turns the like work on a pixel's channels into work on vectors."
    NARROW_EXTREMES = "Keeps a network of minima and maxima on small integers in 16 bits."
    INLINE = "Writes temporaries where they are used, and names the rest."
    JAM = "Moves the loop over a thread's pixels inside the loops over their windows."
    PRINT = "Writes the kernel as LLVM IR, CUDA, or a shading language."

    def __call__(
        self, show: Callable[[Any], str] = describe_code
    ) -> Callable[[Callable[Inputs, Output]], Callable[Inputs, Output]]:
        """Marks a function as this pass. `show` turns its result into text."""

        def decorate(function: Callable[Inputs, Output]) -> Callable[Inputs, Output]:
            @functools.wraps(function)
            def run(*args: Inputs.args, **options: Inputs.kwargs) -> Output:
                result = function(*args, **options)
                if folder := dump_folder():
                    self._write(folder, f"// {self.value}\n{show(result)}")
                return result

            return run

        return decorate

    def _write(self, folder: str, text: str) -> None:
        try:
            os.makedirs(folder, exist_ok=True)
            for number in itertools.count(len(os.listdir(folder)) + 1):  # after earlier runs' files
                path = os.path.join(folder, f"{number:04}-{self.name.lower()}.txt")
                with contextlib.suppress(FileExistsError), open(path, "xb") as file:
                    file.write(f"{text}\n".encode(errors="backslashreplace"))
                    return
        except OSError as error:
            raise ArgumentError(f"TILEWISE_DUMP must name a folder to write in: {error}") from None
