"""The simulator as a device. A launch that goes wrong raises `KernelError`."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewise.errors import OutOfMemoryError
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel, Let, Line, Unprinted, statements
from tilewise.runtime.device import (
    Device,
    Dispatch,
    HostArray,
    Launch,
    Loadable,
    Memory,
    Program,
    Stream,
)
from tilewise.runtime.simulator.execution import Execution
from tilewise.runtime.simulator.findings import Finding, KernelError
from tilewise.runtime.simulator.grid import Batch, Grid
from tilewise.runtime.simulator.memory import Region, Storage
from tilewise.runtime.simulator.operations import ThreadValues
from tilewise.runtime.simulator.reporter import Reporter
from tilewise.targets.limits import H100, GpuLimits
from tilewise.targets.verify import check_limits, verify

_MOST_THREADS = 1 << 15
_MOST_VALUES = 1 << 24
"""The most variables and scratch elements, over all threads that run in lockstep."""
_OFFSET_BITS = 40
_storages: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


@dataclass
class Inspection:
    line: Line | None
    """What to blame for generated code."""
    findings: list[Finding] = field(default_factory=list)
    launches: int = 0
    threads: int = 0


_inspection: ContextVar[Inspection | None] = ContextVar("tilewise inspection", default=None)


@contextlib.contextmanager
def inspecting(line: Line | None = None) -> Iterator[Inspection]:
    """Inside, faults are collected rather than raised, and so are bank conflicts."""
    inspection = Inspection(line)
    token = _inspection.set(inspection)
    try:
        yield inspection
    finally:
        _inspection.reset(token)


def _find(address: int) -> tuple[Storage, int]:
    number, offset = divmod(address, 1 << _OFFSET_BITS)
    return _storages[number], offset


class _Program(Program):
    def __init__(self, kernel: Kernel, limits: GpuLimits) -> None:
        verify(kernel, limits)
        self.kernel, self.limits = kernel, limits
        self.variables = sum(isinstance(each, Let) for each in statements(kernel.body))

    def bind(self, dispatch: Dispatch) -> Launch:
        check_limits(self.kernel, self.limits, dispatch.scratch_lengths)
        return lambda stream, values: self._launch(dispatch, (*values, *dispatch.fixed, 0, 0, 0))

    def _launch(self, dispatch: Dispatch, values: Sequence[Any]) -> None:
        kernel, inspection = self.kernel, _inspection.get()
        grid = Grid(dispatch.groups, kernel.threads)
        reporter = Reporter(kernel.name, grid, inspection.line if inspection else None)
        numbers, regions = _arguments(kernel, values, reporter)
        launch_lengths = iter(dispatch.scratch_lengths)
        lengths = {each: each.length or next(launch_lengths) for each in kernel.scratch}
        for batch in self._batches(grid, lengths):
            scratch = {
                b: Region.scratch(b, reporter, length, batch) for b, length in lengths.items()
            }
            for buffer, region in scratch.items():
                if inspection and buffer.space == "threadgroup" and not batch.first:
                    region.conflicts = {}
            Execution(batch, numbers, {**regions, **scratch}, reporter).run(kernel.body)
        for region in regions.values():
            region.report_races(region.earlier)
        findings = tuple(reporter.findings.values())
        if inspection:
            inspection.findings += findings
            inspection.launches += 1
            inspection.threads += grid.group_count * grid.group_size
        elif findings:
            raise KernelError(
                "\n".join([f"{kernel.name} is faulty", *map(str, findings)]), findings
            )

    def _batches(self, grid: Grid, lengths: dict[Buffer, int]) -> Iterator[Batch]:
        size = grid.group_size
        in_a_group = self.variables * size + sum(
            8 * length * (size if buffer.space == "thread" else 1)
            for buffer, length in lengths.items()
        )
        step = max(min(_MOST_THREADS // size, _MOST_VALUES // max(in_a_group, 1)), 1)
        groups = range(grid.group_count)
        for first in groups[::step]:
            yield Batch(grid, groups[first : first + step], self.limits.simd_width)


def _arguments(
    kernel: Kernel, values: Sequence[Any], reporter: Reporter
) -> tuple[dict[Expr, ThreadValues], dict[Buffer, Region]]:
    numbers, regions = {}, {}
    for parameter, value in zip(kernel.parameters, values, strict=True):
        if not isinstance(parameter, Buffer):
            numbers[parameter] = ThreadValues(parameter.dtype.numpy.type(value))
        elif parameter.space == "device":
            regions[parameter] = Region(parameter, reporter, *_find(value))
        else:
            storage = Storage(len(value))
            storage.write(0, np.frombuffer(value, np.uint8))
            regions[parameter] = Region(parameter, reporter, storage)
    return numbers, regions


class Simulator(Device):
    name, model, language = "simulator", "a GPU imitated on the CPU, for checking", "simulator"
    is_software = True
    limits: GpuLimits

    def __init__(self, limits: GpuLimits = H100) -> None:
        self.limits = limits

    def load_all(self, kernels: Sequence[Loadable], threads: int) -> list[Program]:
        def program(each: Loadable) -> Program:
            text = each.generate().text
            assert isinstance(text, Unprinted)
            return _Program(text.kernel, self.limits)

        return [*map(program, kernels)]

    def allocate(self, size: int, stream: Stream = 0) -> Memory:
        number = next(_numbers)
        try:
            storage = _storages[number] = Storage(size)
        except MemoryError as error:
            raise OutOfMemoryError(str(error)) from None
        return Memory(number << _OFFSET_BITS, storage)

    def write(self, address: int, source: HostArray, stream: Stream = 0) -> None:
        storage, offset = _find(address)
        storage.write(offset, source.reshape(-1).view(np.uint8))

    def read(self, address: int, target: HostArray, stream: Stream = 0) -> None:
        storage, offset = _find(address)
        target.reshape(-1).view(np.uint8)[:] = storage.bytes[offset : offset + target.nbytes]


SIMULATOR = Simulator()
