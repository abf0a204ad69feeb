"""What the WGSL printer and the WebGPU back end agree on.

Binding 0 is a uniform struct of the numbers and small tables, in order, and last a zero. The
arrays follow from binding 1, each taking one binding for each of its pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewise.dtypes import I64, U64, DType
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Buffer, Kernel, Parameter
from tilewise.targets.limits import GpuLimits

VECTOR_BYTES = 16
CUT_SHORT = "loopsWereCutShort"
"""A word at binding 0 of group 1, which a kernel sets if it ran past `most_iterations`."""
OVERRAN = 2
"""What it sets that word to if a loop ran into its own limit."""


@dataclass(frozen=True)
class WgslLimits(GpuLimits):
    has_int64: bool = False
    has_lane_stores: bool = False
    """Whether two threads may store to different lanes of one vector."""
    has_fma: bool = False
    """Whether `fma` rounds once, and so can correct a rough quotient or square root."""
    core_bytes: int = 48 << 10
    """The threadgroup memory that a core seems to share out: fitted to an H100 through Vulkan."""
    most_iterations: int = 0
    """If not 0, the driver silently ends a thread's loops once they add up to this many turns."""
    page_bytes: int = 0
    pages: tuple[int, ...] = ()
    """The bindings that each array takes, if one of them needs more than 1."""
    native_maths: bool = field(default=False, repr=False)
    """Whether to use WGSL's less accurate functions, and let it contract multiply-adds."""

    def pages_of(self, kernel: Kernel, buffer: Buffer) -> int:
        is_paged = self.pages and buffer.space == "device"
        return self.pages[kernel.arrays.index(buffer)] if is_paged else 1

    def is_pair(self, dtype: DType) -> bool:
        """Whether `dtype` is emulated by a pair of 32-bit words."""
        return dtype in (I64, U64) and not self.has_int64


BASELINE = WgslLimits(
    threadgroup_bytes=16 << 10,
    threads=256,
    simd_width=32,
    cores=32,
    has_float64=False,
    has_simd_operations=False,
    bindings=8,
)
"""What every WebGPU device allows."""
STORAGE_TEXTURES = 4
"""How many textures every WebGPU device lets one kernel write."""


def uniform_format(parameters: Sequence[Parameter]) -> str:
    """The `struct` format of binding 0. Arrays among `parameters` take no value."""
    packed, size = "<", 0
    for each in parameters:
        if not isinstance(each, Buffer):
            length = alignment = max(each.dtype.size, 4)
            narrow = {"f": "e2x", "i": "i"}.get(each.dtype.kind, "I")
            code = each.dtype.code if each.dtype.size >= 4 else narrow
        elif each.space == "constant":
            alignment = VECTOR_BYTES
            length = round_up(each.length * each.dtype.size, alignment)
            code = f"{length}s"
        else:
            continue
        packed += f"{-size % alignment}x{code}"
        size += -size % alignment + length
    return f"{packed}{4 + -(size + 4) % VECTOR_BYTES}x"
