"""From `kernel[groups, threads]` and its arguments to a GPU kernel, and to its warm launch."""

import functools
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewise.call.arguments import key_of, kind_of_scalar
from tilewise.call.caches import TraceCache
from tilewise.call.guards import Guard
from tilewise.call.launching import Streams, clashes_of, overflow_float32
from tilewise.call.operands import KernelOperands
from tilewise.codegen.names import entry_name
from tilewise.dtypes import F32, I32
from tilewise.errors import ArgumentError, LimitError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel, Parameter
from tilewise.ir.routine import Routine, RoutineArray, written
from tilewise.ir.traverse import rewrite, walk
from tilewise.language import kernel_tracing
from tilewise.language.definition import Definition
from tilewise.language.kernel_tracing import ArrayKind, KernelArgumentKind, LaunchKind, SameAs
from tilewise.lower.gpu.explicit import Lowered, lower
from tilewise.plan.steps import source_of
from tilewise.runtime.array import reach
from tilewise.runtime.cpu.memory import contiguous
from tilewise.runtime.device import Device, Dispatch, HostArray, Memory, Program, Source
from tilewise.runtime.interop.frameworks import FRAMEWORKS, View
from tilewise.targets.limits import GpuLimits, Limits
from tilewise.targets.verify import check_limits, verify

Counts = int | tuple[int, ...]
_AXIS_BOUNDS = (1 << 20, 1 << 30, 1 << 40)
_programs: dict[int, dict[Device, Program]] = {}
"""The loaded programs, by the identity of their kernel, for as long as that lives."""


@dataclass(frozen=True, eq=False)
class KernelPlan:
    kernel: Kernel
    dispatch: Dispatch
    values: dict[Parameter, Any]
    """The array or number for each leading parameter, in order."""
    arguments: dict[Parameter, str]
    """The argument that each parameter comes from. Captured tables have none."""
    scratch_shapes: dict[Buffer, tuple[Expr, ...]]
    """The shapes of the threadgroup buffers that are sized at launch."""
    written: frozenset[str]
    depends_on: frozenset[str]
    """The number arguments whose values, and not only kinds, the plan depends on."""
    pinned: dict[str, Any]
    """The numbers, extents and counts of threadgroups that are compiled in."""
    guard: Guard


@dataclass(eq=False)
class _TracedKernel:
    routine: Routine
    lowered: dict[tuple[GpuLimits, bool], Lowered] = field(default_factory=dict)


class KernelPlanner:
    def __init__(self, definition: Definition, checked: bool) -> None:
        self.definition, self.checked = definition, checked
        self._traces: TraceCache[_TracedKernel] = TraceCache(definition)

    def plan(
        self,
        operands: KernelOperands,
        groups: Counts,
        threads: Counts,
        limits: GpuLimits,
        annotated: bool = False,
        pictures: Collection[str] = (),
        is_export: bool = False,
    ) -> KernelPlan:
        """The arrays among `pictures` have a variable for each stride, and their channels fixed."""
        named, views = operands.named, operands.views
        quantities = {**operands.arguments, **_sizes(views, groups)}
        kinds = {name: self._kind(name, operands, views) for name in named}
        kinds |= {
            name: kind._replace(dense_rows=False)
            for name, kind in kinds.items()
            if name in pictures and isinstance(kind, ArrayKind)
        }
        coloured = (name for name in pictures if len(views[name].shape) > 2)
        settled = _empty_axes(views) | {kernel_tracing.extent_name(name, 2) for name in coloured}
        launch = LaunchKind(
            threads,
            len(groups) if isinstance(groups, tuple) else None,
            _longest_axis(views, groups, threads),
            limits.has_float64,
            is_export,
        )

        def pin(pinned: frozenset[str]) -> tuple[Hashable, Callable[[], _TracedKernel]]:
            values = {name: quantities[name] for name in sorted(pinned | settled)}
            trace = functools.partial(kernel_tracing.trace, self.definition, kinds, launch, values)
            return key_of(values), lambda: _TracedKernel(trace())

        traced, guard, pinned = self._traces.fetch(kinds, launch, pin)
        routine = traced.routine
        if (limits, annotated) not in traced.lowered:
            lowered = lower(routine, limits, self.checked, annotated)
            if not is_export:  # whose constants, and arrays with axes, no device takes
                verify(lowered.kernel, limits)
            traced.lowered[limits, annotated] = lowered
        kernel, arrays, tables = traced.lowered[limits, annotated]
        names = {**routine.numbers, **routine.sizes}
        sized = {b: arrays[b] for b in kernel.scratch if not b.length}
        needed = [each for a in sized.values() for each in walk(a.shape) if each in names]
        known = {each: build.const(quantities[names[each]], each.dtype) for each in needed}
        lengths = tuple(_length(array, known) for array in sized.values())
        check_limits(kernel, limits, lengths)
        sizes = tuple(n * each.dtype.size for n, each in zip(lengths, sized, strict=True))
        sources: dict[Parameter, str] = {b: array.name for b, array in arrays.items()}
        sources.update(routine.numbers.items())
        captured: dict[Parameter, HostArray | None] = {b: t.data for b, t in tables.items()}
        leading = [each for each in kernel.parameters if each in sources or each in captured]
        fixed = tuple(quantities[routine.sizes[p]] for p in kernel.parameters if p in routine.sizes)
        x, y, z = _on_three_axes(groups)[::-1]
        return KernelPlan(
            kernel,
            Dispatch(
                kernel.parameters, fixed, (x, y, z), math.prod(kernel.threads), lengths, sizes
            ),
            {p: captured[p] if p in captured else named[sources[p]] for p in leading},
            {each: sources[each] for each in leading if each in sources},
            {buffer: array.shape for buffer, array in sized.items()},
            frozenset(each.name for each in written(routine.body) if each.space == "device"),
            frozenset(named.keys() & {*pinned, *(names[each] for each in needed)}),
            {name: quantities[name] for name in sorted(pinned | settled)},
            guard,
        )

    def _kind(
        self, name: str, operands: KernelOperands, views: Mapping[str, View]
    ) -> KernelArgumentKind:
        if name not in views:
            return kind_of_scalar(operands.arguments[name], self.definition.role(name))
        if name in operands.same_as:
            return SameAs(operands.same_as[name])
        view = views[name]
        low, high = reach(view.shape, view.strides)
        dense = view.strides[-1] == 1 or view.shape[-1] <= 1
        return ArrayKind(view.dtype, len(view.shape), dense, not I32.holds((0, high - low)))


def _on_three_axes(counts: Counts) -> tuple[int, ...]:
    return (1, 1, *(counts if isinstance(counts, tuple) else (counts,)))[-3:]


def _sizes(views: Mapping[str, View], groups: Counts) -> dict[str, int]:
    counts = groups if isinstance(groups, tuple) else (groups,)
    sizes = {kernel_tracing.groups_name(axis): count for axis, count in enumerate(counts)}
    for name, view in views.items():
        for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            sizes[kernel_tracing.extent_name(name, axis)] = extent
            sizes[kernel_tracing.stride_name(name, axis)] = stride if extent > 1 else 0
    return sizes


def _empty_axes(views: Mapping[str, View]) -> frozenset[str]:
    """Names the extents of 0, which are compiled in: run-time ones are taken to be positive."""
    return frozenset(
        kernel_tracing.extent_name(name, axis)
        for name, view in views.items()
        for axis, extent in enumerate(view.shape)
        if not extent
    )


def _longest_axis(views: Mapping[str, View], groups: Counts, threads: Counts) -> int:
    spans = map(math.prod, zip(_on_three_axes(groups), _on_three_axes(threads), strict=True))
    longest = max(*spans, *(extent for view in views.values() for extent in view.shape))
    if longest > _AXIS_BOUNDS[-1] or max(_on_three_axes(groups)) > I32.limits[1]:
        raise LimitError(
            f"one axis of a launch takes at most {I32.limits[1]:,} threadgroups, "
            f"and {_AXIS_BOUNDS[-1]:,} threads or elements"
        )
    return next(bound for bound in _AXIS_BOUNDS if bound >= longest)


def _length(array: RoutineArray, known: Mapping[Expr, Expr]) -> int:
    shape = tuple(int(each.attr) for each in rewrite(array.shape, replacements=dict(known)))
    if min(shape) < 0:
        raise ArgumentError(f"with these arguments, {array.name} would have the shape {shape}")
    return max(math.prod(shape), 1)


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
    """A `KernelPlan` bound to a device, for any arguments with the same key."""

    def __init__(self, plan: KernelPlan, device: Device, operands: KernelOperands) -> None:
        indices = {name: index for index, name in enumerate(operands.arguments)}
        self.guard, self.written, self.device = plan.guard, plan.written, device
        empty = 0 in plan.dispatch.groups
        self._launch = None if empty else _program(plan.kernel, device).bind(plan.dispatch)
        self._kept: list[Memory] = []
        self._tables: list[Any] = []
        self._picked = [
            indices[plan.arguments[each]] if each in plan.arguments else self._table(each, value)
            for each, value in plan.values.items()
        ]
        self._floats = [
            indices[name]
            for each, name in plan.arguments.items()
            if not isinstance(each, Buffer) and each.dtype is F32
        ]
        frameworks = {name: FRAMEWORKS[type(array)] for name, array in operands.arrays.items()}
        self._streams = Streams(device, frameworks.values())
        self._note_written = [(indices[name], frameworks[name].written) for name in plan.written]
        views = {indices[n]: v for n, v in operands.views.items() if n not in operands.same_as}
        self.clashes = clashes_of(views, views.keys() & {indices[name] for name in plan.written})

    def _table(self, buffer: Any, contents: Any) -> int:
        """Adds a captured table. Returns its index from the end of a call's values."""
        if buffer.space == "constant":
            self._tables.insert(0, contents.tobytes())
        else:
            self._kept.append(self.device.constant(contiguous(contents)))
            self._tables.insert(0, self._kept[-1].address)
        return -len(self._tables)

    def __call__(self, passed: Sequence[Any], values: list[Any]) -> None:
        if self._launch is None:
            return
        overflow_float32(values, self._floats)
        values += self._tables
        stream = self._streams.current()
        others = self._streams.others and self._streams.enter(stream)
        self._launch(stream, [values[index] for index in self._picked])
        if others:
            self._streams.leave(stream, others)
        for index, note_written in self._note_written:
            note_written(passed[index])
