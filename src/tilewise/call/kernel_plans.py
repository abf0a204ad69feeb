"""From `kernel[groups, threads]` and arguments to a GPU kernel and its dispatch."""

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewise.call import arguments
from tilewise.call.guards import Guard, guarded
from tilewise.call.kernel_operands import KernelOperands
from tilewise.call.transfers import view_of
from tilewise.dtypes import I32
from tilewise.errors import ArgumentError, LimitError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel, Parameter
from tilewise.ir.routine import Array, Routine, written
from tilewise.ir.traverse import rewrite, walk
from tilewise.language.context import NeedsValues
from tilewise.language.definition import Definition
from tilewise.language.explicit import tracing
from tilewise.language.explicit.tracing import ArrayKind, Kind, LaunchKind, SameAs
from tilewise.lower.gpu.explicit import Lowered, lower
from tilewise.runtime.array import reach
from tilewise.runtime.device import Dispatch, HostArray
from tilewise.runtime.interop.frameworks import View
from tilewise.runtime.memo import remember
from tilewise.targets.limits import GpuLimits
from tilewise.targets.verify import check_limits, verify

Counts = int | tuple[int, ...]
_MOST_TRACES = 256
_AXIS_BOUNDS = (1 << 20, 1 << 30, 1 << 40)


@dataclass(frozen=True, eq=False)
class KernelPlan:
    kernel: Kernel
    dispatch: Dispatch
    values: dict[Parameter, Any]
    """Of each leading parameter, in order: an array or a number."""
    arguments: dict[Parameter, str]
    """The argument that each comes from, but for tables that the function captured."""
    scratch_shapes: dict[Buffer, tuple[Expr, ...]]
    """Of the threadgroup buffers that are sized at launch."""
    written: frozenset[str]
    depends_on: frozenset[str]
    """The number arguments whose values, and not only kinds, it was made for."""
    pinned: dict[str, Any]
    """The numbers, extents and counts of threadgroups that are compiled in."""
    guard: Guard


@dataclass(eq=False)
class _Traced:
    routine: Routine
    guard: Guard
    lowered: dict[tuple[GpuLimits, bool], Lowered] = field(default_factory=dict)


class Planner:
    def __init__(self, definition: Definition, checked: bool) -> None:
        self.definition, self.checked = definition, checked
        self._traces: dict[Hashable, _Traced] = {}
        self._pinned: dict[Hashable, frozenset[str]] = {}

    def plan(
        self,
        operands: KernelOperands,
        groups: Counts,
        threads: Counts,
        limits: GpuLimits,
        annotated: bool = False,
    ) -> KernelPlan:
        named = operands.named
        views = {name: view_of(array) for name, array in operands.arrays.items()}
        quantities = {**operands.given, **_sizes(views, groups)}
        kinds = {name: self._kind(name, operands, views) for name in named}
        launch = LaunchKind(
            threads,
            len(groups) if isinstance(groups, tuple) else None,
            _longest_axis(views, groups, threads),
            limits.has_float64,
        )
        traced, pinned = self._trace(kinds, launch, quantities, _empty_axes(views))
        routine = traced.routine
        if (limits, annotated) not in traced.lowered:
            lowered = lower(routine, limits, self.checked, annotated)
            verify(lowered.kernel, limits)
            traced.lowered[limits, annotated] = lowered
        kernel, arrays, tables = traced.lowered[limits, annotated]
        given = {**routine.numbers, **routine.sizes}
        sized = {b: arrays[b] for b in kernel.scratch if not b.length}
        needed = [each for a in sized.values() for each in walk(a.shape) if each in given]
        known = {each: build.const(quantities[given[each]], each.dtype) for each in needed}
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
            Dispatch(kernel.parameters, fixed, (x, y, z), kernel.threads[0], lengths, sizes),
            {
                each: captured[each] if each in captured else named[sources[each]]
                for each in leading
            },
            {each: sources[each] for each in leading if each in sources},
            {buffer: array.shape for buffer, array in sized.items()},
            frozenset(each.name for each in written(routine.body) if each.space == "device"),
            frozenset(named.keys() & {*pinned, *(given[each] for each in needed)}),
            {name: quantities[name] for name in sorted(pinned | _empty_axes(views))},
            traced.guard,
        )

    def _kind(self, name: str, operands: KernelOperands, views: Mapping[str, View]) -> Kind:
        if name not in views:
            return arguments.kind_of_scalar(operands.given[name], self.definition.role(name))
        if name in operands.same_as:
            return SameAs(operands.same_as[name])
        view = views[name]
        low, high = reach(view.shape, view.strides)
        dense = view.strides[-1] == 1 or view.shape[-1] <= 1
        return ArrayKind(view.dtype, len(view.shape), dense, not I32.holds((0, high - low)))

    def _trace(
        self,
        kinds: dict[str, Kind],
        launch: LaunchKind,
        quantities: Mapping[str, Any],
        always_pinned: frozenset[str],
    ) -> tuple[_Traced, frozenset[str]]:
        family = (*kinds.items(), launch)
        while True:
            pinned = self._pinned.get(family, frozenset())
            values = {name: quantities[name] for name in sorted(pinned | always_pinned)}
            key = family, arguments.key_of(values)
            if key in self._traces and self._traces[key].guard.holds():
                return self._traces[key], pinned
            run = functools.partial(tracing.trace, self.definition, kinds, launch, values)
            try:
                routine, guard = guarded(run, self.definition, kinds)
            except NeedsValues as signal:
                assert not signal.names <= pinned
                remember(self._pinned, family, pinned | signal.names, _MOST_TRACES)
                continue
            remember(self._traces, key, _Traced(routine, guard), _MOST_TRACES)
            return self._traces[key], pinned


def _on_three_axes(counts: Counts) -> tuple[int, ...]:
    return (1, 1, *(counts if isinstance(counts, tuple) else (counts,)))[-3:]


def _sizes(views: Mapping[str, View], groups: Counts) -> dict[str, int]:
    counts = groups if isinstance(groups, tuple) else (groups,)
    sizes = {tracing.groups_name(axis): count for axis, count in enumerate(counts)}
    for name, view in views.items():
        for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            sizes[tracing.extent_name(name, axis)] = extent
            sizes[tracing.stride_name(name, axis)] = stride if extent > 1 else 0
    return sizes


def _empty_axes(views: Mapping[str, View]) -> frozenset[str]:
    """Run-time extents are taken to be positive, so these are compiled in."""
    return frozenset(
        tracing.extent_name(name, axis)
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


def _length(array: Array, known: Mapping[Expr, Expr]) -> int:
    shape = tuple(int(each.attr) for each in rewrite(array.shape, replacements=dict(known)))
    if min(shape) < 0:
        raise ArgumentError(f"with these arguments, {array.name} would have the shape {shape}")
    return max(math.prod(shape), 1)
