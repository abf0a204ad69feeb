"""A kernel launch with all decided but the addresses and numbers."""

import weakref
from collections.abc import Sequence
from typing import Any

from tilewise.call.kernel_operands import KernelOperands
from tilewise.call.kernel_plans import KernelPlan
from tilewise.call.launching import Streams, clashes_of, overflow_float32
from tilewise.call.transfers import view_of
from tilewise.codegen.names import entry_name
from tilewise.dtypes import F32
from tilewise.ir.kernel import Buffer, Kernel
from tilewise.plan.steps import source_of
from tilewise.runtime.cpu.memory import contiguous
from tilewise.runtime.device import Device, Memory, Program, Source
from tilewise.runtime.interop.frameworks import FRAMEWORKS
from tilewise.targets.limits import Limits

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
        self._kept: list[Memory] = []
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
        self._streams = Streams(device, frameworks.values())
        self._note_written = [(places[name], frameworks[name].written) for name in plan.written]
        views = {
            places[name]: view_of(array)
            for name, array in operands.arrays.items()
            if name not in operands.same_as
        }
        self.clashes = clashes_of(views, views.keys() & {places[name] for name in plan.written})

    def _table(self, buffer: Any, contents: Any) -> int:
        """Where its value will be, counted back from the end of a call's values."""
        if buffer.space == "constant":
            self._tables.insert(0, contents.tobytes())
        else:
            self._kept.append(self.device.constant(contiguous(contents)))
            self._tables.insert(0, self._kept[-1].address)
        return -len(self._tables)

    def __call__(self, given: Sequence[Any], values: list[Any]) -> None:
        if self._launch is None:
            return
        overflow_float32(values, self._floats)
        values += self._tables
        stream = self._streams.current()
        others = self._streams.others and self._streams.enter(stream)
        self._launch(stream, [values[place] for place in self._picked])
        if others:
            self._streams.leave(stream, others)
        for place, note_written in self._note_written:
            note_written(given[place])
