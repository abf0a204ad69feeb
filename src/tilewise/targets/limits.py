"""What a device can do. Schedules and lowerings read these records, never a back end's name."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tilewise.ir.kernel import Kernel

CACHE_LINE = 64
"""Of a CPU, in bytes."""
NO_LIMIT = 1 << 30


@dataclass(frozen=True)
class CpuLimits:
    vector_bytes: int
    vector_registers: int
    narrowest_permuted: int = 0
    """The bytes in the narrowest elements that it can `permute`; 0 if it cannot."""
    has_scaling: bool = False
    """Whether `scale` is one instruction."""
    most_interleaved: ClassVar[int] = 8
    """Scans and reductions take more channels than this as they would take columns."""


@dataclass(frozen=True)
class GpuLimits:
    threadgroup_bytes: int
    """The most that one threadgroup may declare."""
    threads: int
    """The most in one threadgroup."""
    simd_width: int
    """A guide for tile shapes only; no result depends on it."""
    cores: int
    """How many threadgroups it takes to put every core to work."""
    has_float64: bool = True
    has_simd_operations: bool = True
    has_paired_extremes: bool = False
    """Whether one instruction takes the minima or maxima of two pairs of 16-bit integers."""
    least_simd_width: int = 4
    """A promise: this many threads in a row, from a multiple of it on, share a SIMD group."""
    started_groups_progress: bool = False
    """A promise: a threadgroup that has started gets to run, so another may wait for it."""
    has_early_starts: bool = False
    """Whether a kernel can be set going while the one before it ends, and wait for that itself."""
    bindings: int = NO_LIMIT
    """The most arrays, and tables in device memory, that one kernel may take."""
    targets: int = NO_LIMIT
    """The most of those that it may write."""
    parameter_bytes: int = 32764
    """The most that its addresses, numbers and small tables may add up to."""
    binds_given_tables: bool = False
    """Whether even a small table takes a binding, if it is an argument of the call."""
    most_interleaved: ClassVar[int] = 4

    @property
    def sure_lanes(self) -> int:
        """How many neighbouring threads can always exchange values without memory."""
        return min(self.least_simd_width, self.simd_width) if self.has_simd_operations else 1


Limits = CpuLimits | GpuLimits


def starts_early(kernel: Kernel, limits: Limits) -> bool:
    """An early start saves about a microsecond, but the kernel's loads must keep their order."""
    return isinstance(limits, GpuLimits) and limits.has_early_starts and not kernel.loads_ahead


AVX512 = CpuLimits(vector_bytes=64, vector_registers=32, narrowest_permuted=2, has_scaling=True)
AVX512_VBMI = replace(AVX512, narrowest_permuted=1)
AVX2 = CpuLimits(vector_bytes=32, vector_registers=16)
NEON = CpuLimits(vector_bytes=16, vector_registers=32)
SSE = CpuLimits(vector_bytes=16, vector_registers=16)
H100 = GpuLimits(
    threadgroup_bytes=48 << 10,
    threads=1024,
    simd_width=32,
    cores=132,
    has_paired_extremes=True,
    least_simd_width=32,
    started_groups_progress=True,
)
