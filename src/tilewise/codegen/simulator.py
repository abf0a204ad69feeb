"""The simulator executes a kernel's statements, so there is nothing to print."""

from tilewise.codegen.legalize import legalize
from tilewise.ir.kernel import Kernel, Unprinted
from tilewise.targets.limits import GpuLimits


def source(kernel: Kernel, limits: GpuLimits) -> str:
    text = Unprinted(kernel.name)
    text.kernel = legalize(kernel, "simulator", limits)
    return text
