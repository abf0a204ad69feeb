"""A kernel launch with all decided but the addresses and numbers."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.api.kernel_operands import KernelOperands
from tilewise.api.kernel_plans import KernelPlan
from tilewise.api.plans.steps import source_of
from tilewise.api.transfers import view_of
from tilewise.codegen.names import entry_name
from tilewise.dtypes import F32
from tilewise.ir.kernel import Buffer, Kernel
from tilewise.ir.limits import Limits
from tilewise.runtime.array import Array, reach
from tilewise.runtime.device import Device, Program, Source
from tilewise.runtime.frameworks import FRAMEWORKS

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_programs: dict[int, dict[Device, Program]] = {}
"""By the identity of a kernel, for as long as that lives."""


def _program(kernel: Kernel, device: Device) -> Program:
    def generate(limits: Limits = device.limits) -> Source:
        return source_of(kernel, device.language, limits)._replace(trusted=False)

    if id(kernel) not in _programs:
        _programs[id(kernel)] = {}
        weakref.finalize(kernel, _programs.pop, id(kernel))
    loaded = _programs[id(kernel)]
    if device not in loaded:
        loaded[device] = device.load(generate().text, entry_name(kernel.name), generate)
    return loaded[device]


class KernelCall:
    """Valid for any arguments whose keys equal those it was made with."""

    def __init__(self, plan: KernelPlan, device: Device, operands: KernelOperands) -> None:
        places = {name: place for place, name in enumerate(operands.given)}
        self.guard, self.written, self.device = plan.guard, plan.written, device
        empty = 0 in plan.dispatch.groups
        self._launch = None if empty else _program(plan.kernel, device).bind(plan.dispatch)
        self._kept: list[Array] = []
        self._tables: list[Any] = []
        self._picked = [
            places[plan.arguments[each]] if each in plan.arguments else self._table(each, value)
            for each, value in plan.values.items()
        ]
        self._floats = [
            places[name]
            for each, name in plan.arguments.items()
            if not isinstance(each, Buffer) and each.dtype is F32
        ]
        frameworks = {name: FRAMEWORKS[type(array)] for name, array in operands.arrays.items()}
        self._stream, *self._other_streams = (
            each.stream_getter(device) for each in dict.fromkeys(frameworks.values())
        )
        self._note_written = [(places[name], frameworks[name].written) for name in plan.written]
        spans = _spans({n: a for n, a in operands.arrays.items() if n not in operands.same_as})
        self._apart = [
            (places[name], places[other], spans[other][0] - high, spans[other][1] - low)
            for name, (low, high) in spans.items()
            for other in spans
            if name in plan.written and other != name
        ]

    def _table(self, buffer: Any, contents: Any) -> int:
        """Where its value will be, counted back from the end of a call's values."""
        if buffer.space == "constant":
            self._tables.insert(0, contents.tobytes())
        else:
            self._kept.append(Array.from_host(self.device, contents))
            self._tables.insert(0, self._kept[-1].memory.address)
        return -len(self._tables)

    def may_overlap(self, values: Sequence[Any]) -> bool:
        for one, other, least, most in self._apart:
            a, b = values[one], values[other]
            if least < a - b < most if isinstance(a, int) else a is b:
                return True
        return False

    def __call__(self, given: Sequence[Any], values: list[Any]) -> None:
        if self._launch is None:
            return
        for place in self._floats:
            if abs(values[place]) > _FLOAT32_MAX:
                values[place] *= np.inf  # `struct` would refuse it
        values += self._tables
        stream = self._stream()
        for other_stream in self._other_streams:
            self.device.order(other_stream(), stream)
        self._launch(stream, [values[place] for place in self._picked])
        for other_stream in self._other_streams:
            self.device.order(stream, other_stream())
        for place, note_written in self._note_written:
            note_written(given[place])


def _spans(arrays: Mapping[str, Any]) -> dict[str, list[int]]:
    """In bytes from each array's address."""
    views = {name: view_of(array) for name, array in arrays.items()}
    return {n: [end * v.dtype.size for end in reach(v.shape, v.strides)] for n, v in views.items()}
