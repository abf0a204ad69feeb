"""A CPU that shows what its kernels touch, whatever the threads' timing would have been.

Each launch runs twice on copies of its memory, one task at a time: first with every array's last
byte against a guard page, then backwards with every first byte against one. A stray access is a
segmentation fault. Each task also marks the elements that it writes, and reads of written arrays.

A task's own elements are those that no other task touches. The one exception is a block that moves
back from an image's edge: it may store again what a neighbour does, if the bits are the same and
neither reads them.
"""

import ctypes
import dataclasses
import itertools
import mmap
import threading
import weakref

import numpy as np

from tilewise.dtypes import I32, as_dtype
from tilewise.errors import OutOfMemoryError
from tilewise.ir import build
from tilewise.ir.expr import node
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Buffer, Store, operands
from tilewise.ir.statements import map_statements, replaced
from tilewise.ir.traverse import walk
from tilewise.plan.steps import source_of
from tilewise.runtime.array import Array, reach
from tilewise.runtime.cpu import llvm
from tilewise.runtime.cpu.device import CpuDevice
from tilewise.runtime.cpu.memory import address_of, aligned
from tilewise.runtime.device import Dispatch, Loadable, Memory, Program

_GUARD = 1 << 24
"""In bytes. One page would let an access that is a row out jump over it."""
_LARGEST = 1 << 26
"""In bytes. An array's copies and marks take up to 18 times as much."""
_TASK = build.variable("task", I32)
"""Counted from 1, so that 0 marks an element that none has touched."""
_POSITION = tuple(build.variable(f"task_{axis}", I32) for axis in "xyz")

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Trespass(AssertionError):
    """A task wrote an element that is not its own."""


def _fenced(size, at_end):
    """Zeroed bytes that end, or else start, where memory that cannot be touched begins."""
    room = round_up(size, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD, mmap.MAP_PRIVATE), np.uint8)
    for guard in (0, _GUARD + room):
        assert _mprotect(address_of(memory) + guard, _GUARD, 0) == 0
    return memory[_GUARD + (room - size) * at_end :][:size]


class _Allocation:
    def __init__(self, size):
        self.size, (self.address, self._owner) = size, aligned(size + 1)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        self.gaps = None
        """Of a strided array, which elements are not its own."""


class _Run:
    """The memory of one pass over a launch's tasks."""

    def __init__(self, forwards):
        self.forwards, self.copies, self.marks, self._others = forwards, {}, {}, []

    def array(self, allocation, offset):
        if allocation not in self.copies:
            self.copies[allocation] = _fenced(allocation.size, self.forwards)
            self.copies[allocation][:] = allocation.bytes
        return address_of(self.copies[allocation]) + offset

    def marks_on(self, allocation, offset, size, verb):
        if (allocation, verb) not in self.marks:
            marks = _fenced(allocation.size // size * I32.size, self.forwards)
            self.marks[allocation, verb] = marks.view(np.int32)
        return address_of(self.marks[allocation, verb]) + offset // size * I32.size

    def own(self, buffer, contents=None):
        """A table, or scratch memory, which holds anything at first."""
        self._others.append(_fenced(buffer.length * buffer.dtype.size, self.forwards))
        junk = 0x7B if self.forwards else 0xC5
        self._others[-1][:] = junk if contents is None else np.frombuffer(contents, np.uint8)
        return address_of(self._others[-1])


def _instrumented(kernel):
    """One task of `kernel`, with all of its memory passed by address, and marks to keep."""
    buffers = [each for each in (*kernel.parameters, *kernel.scratch) if isinstance(each, Buffer)]
    moved = {each: dataclasses.replace(each, space="device") for each in buffers}
    marks = {
        (each, verb): Buffer(verb, I32, "device", writable=True)
        for each in buffers
        if each.space == "device" and each.writable
        for verb in ("writes", "reads")
    }

    def mark(buffer, verb, index, lanes, mask=None):
        found = marks.get((buffer, verb))
        return [Store(found, index, build.spread(_TASK, lanes), mask)] if found else []

    def change(statement):
        became, before = {}, []
        for expr in walk(operands(statement).values()):
            args, attr = tuple(became[arg] for arg in expr.args), expr.attr
            if expr.op == "load":
                before += mark(attr, "reads", args[0], expr.lanes, *args[1:])
                attr = moved[attr]
            became[expr] = node(expr.op, expr.dtype, args, attr, expr.lanes)
            if expr.op == "builtin":
                became[expr] = build.cast(_POSITION[attr[1]], expr.dtype)
        fields = {name: became[each] for name, each in operands(statement).items()}
        if hasattr(statement, "buffer"):
            fields["buffer"] = moved[statement.buffer]
        new = replaced(statement, **fields)
        if isinstance(new, Store):
            assert statement.buffer.writable or statement.buffer in kernel.scratch
            assert new.value.dtype.size == new.buffer.dtype.size
            before += mark(statement.buffer, "writes", new.index, new.value.lanes, new.mask)
        return [*before, new]

    parameters = [moved.get(each, each) for each in (*kernel.parameters, *kernel.scratch)]
    return marks, dataclasses.replace(
        kernel,
        parameters=(*parameters, *marks.values(), _TASK, *_POSITION),
        scratch=(),
        body=map_statements(kernel.body, change),
    )


class _Program(Program):
    def __init__(self, device, kernel, entry):
        self.device, self.kernel = device, kernel
        self.marks, one_task = _instrumented(kernel)
        source = source_of(one_task, "llvm", device.limits)
        program = CpuDevice.load_all(device, [Loadable(source.text, entry, lambda: source)], 1)[0]
        self.task = program.bind(Dispatch(one_task.parameters, (), (1, 1, 1), 1))

    def bind(self, dispatch):
        return lambda stream, values: self._launch(dispatch.groups, (*values, *dispatch.fixed))

    def _launch(self, groups, values):
        given = dict(zip(self.kernel.parameters, values, strict=True))
        places = {
            each: self.device.find(value)
            for each, value in given.items()
            if isinstance(each, Buffer) and each.space == "device"
        }
        tasks = [*enumerate(itertools.product(*map(range, groups[::-1])), 1)]
        runs = _Run(forwards=True), _Run(forwards=False)
        for run in runs:
            passed = [
                run.array(*places[each])
                if each in places
                else run.own(each, value)
                if isinstance(each, Buffer)
                else value
                for each, value in given.items()
            ]
            passed += map(run.own, self.kernel.scratch)
            passed += (run.marks_on(*places[b], b.dtype.size, verb) for b, verb in self.marks)
            for number, (z, y, x) in tasks if run.forwards else tasks[::-1]:
                self.task(0, (*passed, number, x, y, z))
        for buffer in (each for each in places if each.writable):
            allocation = places[buffer][0]
            if not buffer.atomic:
                self._check(buffer, allocation, runs)
            allocation.bytes[:] = runs[0].copies[allocation]

    def _check(self, buffer, allocation, runs):
        """The two runs' marks name the last and the first task to touch each element."""

        def refuse(wrong, complaint):
            if wrong.any():
                at = wrong.argmax()
                element = f"element {at} of {buffer.name} (and {wrong.sum() - 1} more)"
                raise Trespass(f"in {self.kernel.name}, task {last[at]} {complaint % element}")

        (last, first), readers = (
            [run.marks[allocation, verb] for run in runs] for verb in ("writes", "reads")
        )
        if allocation.gaps is not None:
            refuse(allocation.gaps & (last > 0), "writes %s, which lies in a gap of the array")
        is_shared = (first != last) | (readers[0] != last) | (readers[1] != last)
        refuse(
            (last > 0) & (readers[0] > 0) & is_shared,
            "writes %s, which is read, and which another task touches too",
        )
        one, other = (run.copies[allocation].view(f"u{buffer.dtype.size}") for run in runs)
        refuse(one != other, "writes %s, whose value depends on unset memory or the tasks' order")


class GuardedCpu(CpuDevice):
    language = "simulator"  # for which kernels are not printed, and temporaries not packed together

    def __init__(self, target=None):
        super().__init__(target)
        self._allocations, self._lock = weakref.WeakSet(), threading.Lock()

    def load_all(self, kernels, threads):
        return [_Program(self, each.generate().text.kernel, each.entry) for each in kernels]

    def allocate(self, size, stream=0):
        if size > _LARGEST:
            raise OutOfMemoryError(f"{size:,} bytes are too many to guard")
        with self._lock:
            self._allocations.add(allocation := _Allocation(size))
        return Memory(allocation.address, allocation)

    def zeros(self, size):
        return self.copy_of(np.zeros(size, np.uint8))

    def find(self, address):
        """The allocation that `address` lies in, and how far in."""
        with self._lock:
            (found,) = (e for e in self._allocations if 0 <= address - e.address <= e.size)
        return found, address - found.address

    def holding(self, view):
        """A copy with the strides of `view`, in memory that spans its elements and no more."""
        strides = tuple(each // view.itemsize for each in view.strides)
        start, stop = reach(view.shape, strides)
        address, allocation = self.allocate((stop - start) * view.itemsize)
        allocation.gaps = np.ones(stop - start, bool)
        np.ndarray(view.shape, bool, allocation.gaps, -start, strides)[...] = False
        offset = -start * view.itemsize
        np.ndarray(view.shape, view.dtype, allocation.bytes, offset, view.strides)[...] = view
        memory = Memory(address + offset, allocation)
        return Array(self, memory, view.shape, as_dtype(view.dtype), strides)


NATIVE = GuardedCpu()
DEVICES = {"guarded": NATIVE, "guarded-avx2": NATIVE}
"""By their names in `TILEWISE_TEST_DEVICES`."""
if NATIVE.limits.vector_bytes > llvm.AVX2.limits.vector_bytes:
    DEVICES["guarded-avx2"] = GuardedCpu(llvm.AVX2._replace(triple=llvm.host().triple))
