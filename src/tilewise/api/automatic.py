"""`device="auto"` for data on the host: the quickest for the job, with start-up counted."""

import math

from tilewise.api import compiler
from tilewise.api.plans.stencil import StencilStep
from tilewise.api.plans.steps import launches
from tilewise.api.specialize import Specialization
from tilewise.dtypes import F64
from tilewise.ir.limits import GpuLimits
from tilewise.ir.traverse import walk
from tilewise.runtime.cpu import CPU
from tilewise.runtime.device import Device
from tilewise.runtime.devices import each_device
from tilewise.runtime.workers import thread_count
from tilewise.schedule.cost import work_of
from tilewise.schedule.needs import behind

_GPU_START_SECONDS = 1.0
_TRANSFER_BYTES_A_SECOND = 7e9
_VECTOR_OPERATIONS_A_SECOND = 3e9


def quickest_device(made: Specialization) -> Device:
    views = made.views.values()
    if any(0 in view.shape for view in views):
        return CPU
    steps = [*launches(compiler.plan(made, CPU.limits).steps)]
    stencils = [(step, times) for step, times in steps if isinstance(step, StencilStep)]
    operations = sum(
        times
        * step.geometry.layers
        * step.geometry.height
        * step.geometry.row_length
        * work_of(phase).operations
        for step, times in stencils
        for phase in step.group.phases
    )
    on_cpu = operations * 4 / CPU.limits.vector_bytes / _VECTOR_OPERATIONS_A_SECOND / thread_count()
    moved = sum(math.prod(view.shape) * view.dtype.size for view in views)
    if on_cpu < _GPU_START_SECONDS + moved / _TRANSFER_BYTES_A_SECOND:
        return CPU
    values = (value for image in behind(made.traced.graph.outputs) for value in image.values)
    needs_float64 = F64 in {view.dtype for view in views} | {each.dtype for each in walk(values)}
    for device in each_device():
        is_gpu = isinstance(device.limits, GpuLimits) and not device.is_software
        if is_gpu and (not needs_float64 or getattr(device.limits, "has_float64", False)):
            return device
    return CPU
