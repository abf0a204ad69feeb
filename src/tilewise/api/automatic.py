"""`device="auto"` for data on the host: the quickest for the job, with start-up counted."""

import math

from tilewise.api.specialize import Specialization
from tilewise.api.workload import expressions_in, operations_in, parts_of
from tilewise.dtypes import F64
from tilewise.ir.limits import GpuLimits
from tilewise.ir.stages import Image
from tilewise.runtime.cpu import CPU
from tilewise.runtime.device import Device
from tilewise.runtime.devices import each_device
from tilewise.runtime.workers import thread_count

_GPU_START_SECONDS = 1.0
_TRANSFER_BYTES_A_SECOND = 7e9
_VECTOR_OPERATIONS_A_SECOND = 3e9


def seconds_on_the_cpu(made: Specialization) -> float:
    graph, shapes = made.traced.graph, made.shapes()
    parts = parts_of(graph.outputs, graph.operations, shapes)
    operations = sum(times * operations_in(part, shapes) for part, times in parts)
    return operations * 4 / CPU.limits.vector_bytes / _VECTOR_OPERATIONS_A_SECOND / thread_count()


def _bytes_moved(made: Specialization) -> int:
    """State goes there and comes back."""
    states = {each for each, name in made.traced.sources.items() if name in made.traced.states}
    return sum(
        math.prod(view.shape) * view.dtype.size * (2 if image in states else 1)
        for image, view in made.views.items()
    )


def _needs_float64(made: Specialization) -> bool:
    graph = made.traced.graph
    parts = [part for part, _ in parts_of(graph.outputs, graph.operations, made.shapes())]
    arrays = (each for part in parts if not isinstance(part, Image) for each in part.results)
    values = (each for part in parts for each in expressions_in(part))
    return any(each.dtype is F64 for some in (made.views, arrays, values) for each in some)


def quickest_device(made: Specialization) -> Device:
    on_a_gpu = _GPU_START_SECONDS + _bytes_moved(made) / _TRANSFER_BYTES_A_SECOND
    if seconds_on_the_cpu(made) <= on_a_gpu:
        return CPU
    needs_float64 = _needs_float64(made)
    for device in each_device():
        is_gpu = isinstance(device.limits, GpuLimits) and not device.is_software
        if is_gpu and (not needs_float64 or getattr(device.limits, "has_float64", False)):
            return device
    return CPU
