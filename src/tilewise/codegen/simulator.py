"""The simulator executes a kernel's statements, so there is nothing to print."""

from tilewise.ir.annotations import Unprinted
from tilewise.ir.kernel import Kernel
from tilewise.ir.limits import GpuLimits


def source(kernel: Kernel, limits: GpuLimits) -> str:
    text = Unprinted(kernel.name)
    text.kernel = kernel
    return text
