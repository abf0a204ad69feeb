"""What a device can do. Schedules and lowerings read these records, never a back end's name."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tilewise.dtypes import I64, U64, DType
from tilewise.ir.kernel import Buffer, Kernel

CACHE_LINE = 64
"""The bytes in a CPU's cache line."""
NO_LIMIT = 1 << 30


@dataclass(frozen=True)
class CpuLimits:
    vector_bytes: int
    vector_registers: int
    narrowest_permuted: int = 0
    """The bytes in the narrowest elements that the CPU can `permute`; 0 if it cannot."""
    has_scaling: bool = False
    """Whether `scale` is one instruction."""
    most_interleaved: ClassVar[int] = 8
    """Scans and reductions take more channels than this as they would take columns."""


@dataclass(frozen=True)
class GpuLimits:
    threadgroup_bytes: int
    """The most memory that one threadgroup may declare."""
    threads: int
    """The most threads in one threadgroup."""
    simd_width: int
    """A guide for tile shapes only; no result depends on it."""
    cores: int
    """How many threadgroups it takes to put every core to work."""
    has_float64: bool = True
    has_simd_operations: bool = True
    has_simd_reductions: bool = True
    """If not, the only SIMD-group operation is the shuffle."""
    has_paired_extremes: bool = False
    """Whether one instruction takes the minima or maxima of two pairs of 16-bit integers."""
    has_branching_division: bool = False
    """Whether exact quotients and roots branch for rare operands, which a vector can do once."""
    has_wide_atomics: bool = False
    """Whether atomics also take int64, and add float64."""
    has_prefetch: bool = False
    """Whether a kernel can ask for memory to be brought into the cache."""
    registers: int = 128
    """The most words that one thread can keep in registers."""
    least_simd_width: int = 4
    """A guarantee: each aligned run of this many threads shares a SIMD group."""
    started_groups_progress: bool = False
    """A forward-progress guarantee: a threadgroup may wait for one that has started."""
    has_early_starts: bool = False
    """Programmatic dependent launch: a kernel may start before the last ends, and wait for it."""
    bindings: int = NO_LIMIT
    """The most arrays, and tables in device memory, that one kernel may take."""
    destinations: int = NO_LIMIT
    """The most arrays that one kernel may write."""
    attachment_bytes: int = NO_LIMIT
    """The most bytes of tile memory that a draw's attachments may take for one pixel."""
    parameter_bytes: int = 32764
    """The most bytes of addresses, numbers and small tables that one kernel may take."""
    binds_table_arguments: bool = False
    """Whether even a small table takes a binding, if it is an argument of the call."""
    unsure_threads: int = 0
    """Past `threads`, a threadgroup of up to this many may run, if it needs few registers."""
    narrowest_tile: int = 64
    """Stages fuse only if threadgroup memory holds a tile with this many columns."""
    most_interleaved: ClassVar[int] = 4
    has_narrow_types: ClassVar[bool] = True
    """Whether a variable can have 8 or 16 bits."""

    @property
    def sure_lanes(self) -> int:
        """How many neighbouring threads can always exchange values without memory."""
        return min(self.least_simd_width, self.simd_width) if self.has_simd_operations else 1


@dataclass(frozen=True)
class WgslLimits(GpuLimits):
    has_narrow_types: ClassVar[bool] = False
    has_int64: bool = False
    has_lane_stores: bool = False
    """Whether two threads may store to different lanes of one vector."""
    has_fma: bool = False
    """Whether `fma` rounds once, and so can correct a rough quotient or square root."""
    core_bytes: int = 48 << 10
    """The threadgroup memory that a core seems to share out: fitted to an H100 through Vulkan."""
    most_iterations: int = 0
    """If not 0, the driver silently ends a thread's loops after this many iterations in all."""
    page_bytes: int = 0
    pages: tuple[int, ...] = ()
    """The bindings that each array takes, if one of them needs more than 1."""
    native_maths: bool = False
    """Whether to use WGSL's less accurate functions, and let it contract multiply-adds."""
    has_fast_maths: bool = False
    """Whether the compiler reorders arithmetic as it likes, and assumes that floats are finite."""
    has_precise: bool = False
    """Whether the language can itself keep arithmetic in the order written."""
    threadgroup_arrays: int = NO_LIMIT
    """The most variables that one kernel may have in threadgroup memory."""

    def pages_of(self, kernel: Kernel, buffer: Buffer) -> int:
        is_paged = self.pages and buffer.space == "device"
        return self.pages[kernel.arrays.index(buffer)] if is_paged else 1

    def is_pair(self, dtype: DType) -> bool:
        """Whether `dtype` is emulated by a pair of 32-bit words."""
        return dtype in (I64, U64) and not self.has_int64


Limits = CpuLimits | GpuLimits


def starts_early(kernel: Kernel, limits: Limits) -> bool:
    """Whether to launch `kernel` early. That saves a microsecond, but its loads must keep order."""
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
    has_branching_division=True,
    has_wide_atomics=True,
    has_prefetch=True,
    registers=255,
    least_simd_width=32,
    started_groups_progress=True,
)
MOST_BUFFERS = 31
"""The most buffers that a Metal kernel can take, and the most threadgroup arguments."""
APPLE = GpuLimits(
    threadgroup_bytes=32 << 10,
    threads=1024,
    simd_width=32,
    cores=16,
    has_float64=False,
    least_simd_width=32,
    bindings=MOST_BUFFERS - 1,  # one holds the parameters
    attachment_bytes=64,
)
"""What every Apple silicon GPU allows, with a middling core count."""


BASELINE = WgslLimits(
    threadgroup_bytes=16 << 10,
    threads=256,
    simd_width=32,
    cores=32,
    has_float64=False,
    has_simd_operations=False,
    bindings=8,
    attachment_bytes=32,
    threadgroup_arrays=MOST_BUFFERS,
)
"""What every WebGPU device allows."""
OPENGL_ES = replace(
    BASELINE, native_maths=True, bindings=16, destinations=4, attachment_bytes=NO_LIMIT
)
"""What every OpenGL ES 3.0 device allows a pixel shader."""
DIRECT3D = replace(
    BASELINE,
    native_maths=True,
    has_precise=True,
    threadgroup_bytes=32 << 10,
    threads=1024,
    bindings=64,
    destinations=8,
    attachment_bytes=NO_LIMIT,
)
"""What Shader Model 5.0 allows."""
STORAGE_TEXTURES = 4
"""How many textures every WebGPU device lets one kernel write."""


def through_metal(limits: WgslLimits) -> WgslLimits:
    """What is left of the `limits` that `wgpu` reports, once it has translated WGSL to Metal."""
    return replace(
        limits,
        # It states no threadgroup's size, so the registers that a kernel takes set the limit.
        threads=min(limits.threads, BASELINE.threads),
        unsure_threads=limits.threads,
        bindings=min(limits.bindings, MOST_BUFFERS - 3),  # parameters, lengths and `CUT_SHORT`
        threadgroup_arrays=MOST_BUFFERS,
        has_fast_maths=True,
    )
