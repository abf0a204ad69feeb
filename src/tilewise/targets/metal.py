"""What the Metal printers and the launchers for PyTorch and MLX agree on."""

from tilewise.targets.limits import GpuLimits

MOST_BUFFERS = 31
APPLE = GpuLimits(
    threadgroup_bytes=32 << 10,
    threads=1024,
    simd_width=32,
    cores=16,
    has_float64=False,
    least_simd_width=32,
    bindings=MOST_BUFFERS - 1,  # one holds the parameters
)
"""What every Apple silicon GPU allows, with a middling core count."""

MLX_BODY = "// The kernel's body."
"""The line that parts the header from the body."""
MLX_PARAMETERS = "PackedParameters"


def mlx_array_name(number: int) -> str:
    return f"Array{number}"


def length_macro(number: int) -> str:
    """Stands for the length of a threadgroup array that is given at launch."""
    return f"THREADGROUP_LENGTH_{number}"
