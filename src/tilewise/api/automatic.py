"""`device="auto"` for data on the host: the quickest for the job, with start-up counted."""

import math

from tilewise.api import compiler
from tilewise.api.specialize import Specialization
from tilewise.dtypes import F64
from tilewise.ir.limits import GpuLimits
from tilewise.ir.traverse import walk
from tilewise.runtime.cpu import CPU
from tilewise.runtime.device import Device
from tilewise.runtime.devices import each_device
from tilewise.runtime.workers import thread_count
from tilewise.schedule.cost import work_of

_GPU_START_SECONDS = 1.0
_TRANSFER_BYTES_A_SECOND = 7e9
_VECTOR_OPERATIONS_A_SECOND = 3e9


def quickest_device(made: Specialization) -> Device:
    views = made.views.values()
    if any(0 in view.shape for view in views):
        return CPU
    geometry = made.geometry
    groups = compiler.groups_of(made.traced.graph, CPU.limits, geometry.interleave)
    operations = sum(work_of(phase).operations for group in groups for phase in group.phases)
    vectors = geometry.layers * geometry.height * geometry.row_length * 4 / CPU.limits.vector_bytes
    on_cpu = operations * vectors / _VECTOR_OPERATIONS_A_SECOND / thread_count()
    moved = sum(math.prod(view.shape) * view.dtype.size for view in views)
    if on_cpu < _GPU_START_SECONDS + moved / _TRANSFER_BYTES_A_SECOND:
        return CPU
    values = (value for group in groups for phase in group.phases for value in phase.values)
    needs_float64 = F64 in {view.dtype for view in views} | {each.dtype for each in walk(values)}
    for device in each_device():
        is_gpu = isinstance(device.limits, GpuLimits) and not device.is_software
        if is_gpu and (not needs_float64 or getattr(device.limits, "has_float64", False)):
            return device
    return CPU
