"""From a kernel's definition and the kinds of its arguments to a routine."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from tilewise.dtypes import F32, F64, I32, I64, DType, Interval
from tilewise.errors import LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Border
from tilewise.ir.routine import Element, Positions, Routine, RoutineArray, Step
from tilewise.language.core import arithmetic
from tilewise.language.core.context import LaunchContext, Trace
from tilewise.language.core.values import Value, as_value
from tilewise.language.definition import Definition
from tilewise.language.explicit.arrays import ArrayView
from tilewise.language.tracing import Known, NumberKind, attempt

WIDEST_SIMD = 1024


class ArrayKind(NamedTuple):
    dtype: DType
    rank: int
    dense_rows: bool
    """Whether the last axis has stride 1."""
    long: bool
    """Whether offsets into the array need 64 bits."""


class SameAs(NamedTuple):
    """The very array that was passed for an earlier parameter."""

    name: str


KernelArgumentKind = ArrayKind | SameAs | NumberKind | Known


class LaunchKind(NamedTuple):
    threads: int | tuple[int, ...]
    group_axes: int | None
    """The length of `groups`, or None if that is a number."""
    longest_axis: int
    """A bound on each extent of an array, and on the threads along each axis of the launch."""
    has_float64: bool
    is_export: bool = False


def extent_name(array: str, axis: int) -> str:
    return f"{array}.shape[{axis}]"


def stride_name(array: str, axis: int) -> str:
    return f"{array}.strides[{axis}]"


def groups_name(axis: int) -> str:
    return f"groups[{axis}]"


def trace(
    definition: Definition,
    kinds: Mapping[str, KernelArgumentKind],
    launch: LaunchKind,
    pinned: Mapping[str, Any],
) -> Routine:
    """Traces a kernel with the `pinned` numbers compiled in. `NeedsValues` asks for more."""
    wide = any(isinstance(kind, ArrayKind) and kind.dtype.size == 8 for kind in kinds.values())

    def begin(unrolled: frozenset[Hashable]) -> Trace:
        working = F64 if wide else F32
        return Trace(
            "W",
            working,
            launch.longest_axis,
            False,
            Border(),
            unrolled=unrolled,
            in_stencil=True,
            has_float64=launch.has_float64,
        )

    return attempt(begin, lambda state: _Tracer(state, pinned).run(definition, kinds, launch))


class _Tracer:
    def __init__(self, state: Trace, pinned: Mapping[str, Any]) -> None:
        self.state, self.pinned = state, pinned
        self.numbers: dict[Expr, str] = {}
        self.sizes: dict[Expr, str] = {}
        self.arrays: list[RoutineArray] = []

    def run(
        self, definition: Definition, kinds: Mapping[str, KernelArgumentKind], kind: LaunchKind
    ) -> Routine:
        arguments: dict[str, Any] = {}
        for name, each in kinds.items():
            if isinstance(each, Known):
                arguments[name] = each.value
            elif isinstance(each, NumberKind):
                arguments[name] = self._parameter(self.numbers, name, name, each.bounds)
            else:
                view = arguments[each.name] if isinstance(each, SameAs) else self._array(name, each)
                is_table = definition.role(name) == "table"
                arguments[name] = ArrayView(view.element, view.shape, is_table)
        threads = kind.threads if isinstance(kind.threads, tuple) else (kind.threads,)
        launch = self._launch(kind, threads)
        body: list[Step] = []
        self.state.launch, self.state.steps, self.state.line = launch, body, definition.line
        self.state.effects = True
        if definition.call(arguments) is not None:
            raise LanguageError(
                f"{definition.name} is a kernel, and returns nothing; write results into an array"
            )
        parameters = tuple(self.arrays), self.numbers, self.sizes
        return Routine(definition.name, *parameters, launch.positions, threads, body)

    def _parameter(
        self, among: dict[Expr, str], quantity: str, name: str, bounds: Interval | None
    ) -> Any:
        if quantity in self.pinned:
            return self.pinned[quantity]
        dtype = self.state.working if bounds is None else arithmetic.exact_type(bounds) or F64
        variable = build.variable(name, dtype, bounds=bounds)
        among[variable] = quantity
        return Value(arithmetic.Scalar(variable), frozenset([quantity]))

    def _array(self, name: str, kind: ArrayKind) -> ArrayView:
        bounds, index = (1, self.state.longest_axis), I64 if kind.long else I32
        shape = tuple(
            self._parameter(self.sizes, extent_name(name, axis), f"{name}_extent{axis}", bounds)
            for axis in range(kind.rank)
        )
        strides = [build.const(1, index)] * kind.rank
        for axis in range(kind.rank - kind.dense_rows):
            strides[axis] = build.variable(f"{name}_stride{axis}", index)
            self.sizes[strides[axis]] = stride_name(name, axis)
        extents = tuple(as_value(extent).expr for extent in shape)
        self.arrays.append(RoutineArray(name, kind.dtype, "device", extents, tuple(strides)))
        return ArrayView(Element(self.arrays[-1]), shape)

    def _launch(self, kind: LaunchKind, threads: tuple[int, ...]) -> LaunchContext:
        axes = kind.group_axes or 1
        rank, last = max(axes, len(threads)), math.prod(threads) - 1
        most = [kind.longest_axis // size for size in (1,) * (rank - len(threads)) + threads]
        group, counts = [build.const(0)] * (rank - axes), []
        for axis, (letter, limit) in enumerate(zip("zyx"[-axes:], most[-axes:], strict=True)):
            limit = min(limit, I32.limits[1])
            group.append(build.variable(f"group_{letter}", I32, bounds=(0, limit - 1)))
            counts.append(
                self._parameter(self.sizes, groups_name(axis), f"groups_{letter}", (1, limit))
            )
        positions = Positions(
            build.variable("thread_index", I32, bounds=(0, last)),
            tuple(group),
            build.variable("simd_lane", I32, bounds=(0, last)),
            build.variable("simd_group", I32, bounds=(0, last)),
            build.variable("simd_width", I32, bounds=(1, max(WIDEST_SIMD, 2 * last))),
            tuple(
                build.variable(f"$thread_{letter}", I32, bounds=(0, count - 1))
                for letter, count in zip("zyx"[-len(threads) :], threads, strict=True)
                if kind.is_export
            ),
        )
        groups = tuple(counts) if kind.group_axes else counts[0]
        return LaunchContext(positions, groups, kind.threads)
