"""Tracing `tw.backtrack` and sweeps, whose body is a stencil that also sees the row before."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import BOOL, I32, I64, U32, DType, Interval
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import AXES, Image
from tilewise.ir.operations import Backtrack, Neighbour, Sweep, SweepDirection
from tilewise.ir.traverse import walk
from tilewise.language import intrinsics
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.axes import array_axes, axis_number, like_of, spatial_value
from tilewise.language.core.context import PIXEL, ChannelsMix, current
from tilewise.language.core.images import (
    channels_of,
    dropped_together,
    image_of,
    record,
    value_of,
    window_on,
)
from tilewise.language.core.tables import TableView
from tilewise.language.core.values import (
    Value,
    Vector,
    as_index,
    as_value,
    concrete,
    is_sequence,
    is_symbolic,
    leaves,
    result_type,
    stating,
    unified,
    values_in,
    where,
)
from tilewise.language.definition import KEYWORDS, Definition

LAST_ROW = "_last_row"
"""What the name of a carried output's last row ends in."""
WIDEST_REACH = 64
"""How far along the row before a sweep may look."""


class Carried(NamedTuple):
    """What the next row sees of one output."""

    dtype: DType
    channels: int | None
    reach: Interval | None = None
    """The range of an integer that is known not to wrap."""

    @property
    def held_as(self) -> DType:
        return I32 if self.dtype is BOOL else self.dtype


class PreviousRow:
    hint_for_arithmetic = "this is the whole row before; the value straight above is above[0]"

    def __init__(self, carried: Sequence[Carried], several: bool) -> None:
        self._carried, self._several = carried, several
        self.variables: dict[Neighbour, Expr] = {}

    def __repr__(self) -> str:
        return "<the row before>"

    def __iter__(self) -> Any:
        raise LanguageError("the row before is read one value at a time, as in above[0]")

    @property
    def reads_sideways(self) -> bool:
        return any(each.offset for each in self.variables)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or is_sequence(index) or as_index(index).expr.dtype.is_float:
            raise LanguageError("the row before takes one integer, an offset along it: above[-1]")
        if isinstance(index, Value) and index.varies:
            index = as_index(index)
            low, high = index.expr.bounds
        else:
            low = high = int(concrete(index, "this offset must be known while compiling"))
        if max(-low, high) > WIDEST_REACH:
            raise LanguageError(
                f"a sweep sees {WIDEST_REACH} pixels each way along the row before, and this "
                f"offset may be {max(low, high, key=abs)}; bound one that varies with tw.clip"
            )
        pixels = self._pixels(low)
        for offset in range(low + 1, high + 1):
            pairs = zip(self._pixels(offset), pixels, strict=True)
            pixels = [where(index == offset, there, otherwise) for there, otherwise in pairs]
        return tuple(pixels) if self._several else pixels[0]

    def _pixels(self, offset: int) -> list[Any]:
        pixels, start = [], 0
        for each in self._carried:
            planes = range(start, start + (each.channels or 1))
            values = [self._value(Neighbour(plane, offset), each) for plane in planes]
            pixels.append(Vector(values, current().alike) if each.channels else values[0])
            start = planes.stop
        return pixels

    def _value(self, neighbour: Neighbour, carried: Carried) -> Value:
        bounds = carried.reach
        if neighbour not in self.variables:
            self.variables[neighbour] = build.variable("above", carried.held_as, bounds=bounds)
        expr = build.cast(self.variables[neighbour], carried.dtype)
        return Value(Scalar(expr, carried.dtype.is_integer and not bounds), frozenset([PIXEL]))


_Body = Callable[[PreviousRow], Any]
OPTIONS = {"first": 0.0, "outside": math.inf, "axis": None, "reverse": False}
_FIRST_ROW = "first_row"
"""The name of `first` when it is a row of values, and so a table rather than an image."""
_PROBE = 1 << 30
"""A trial range for the row before, which shows how much an integer can grow in one row."""


class SweepDefinition(Definition):
    """A sweep's definition. Its parameters are the body's without the first, then `OPTIONS`."""

    def __init__(self, function: Callable[..., Any], defaults: Mapping[str, Any]) -> None:
        super().__init__(function, is_stencil=False, keywords=(*KEYWORDS, *OPTIONS))
        self._body = Definition(function, is_stencil=True)
        parameters = list(self.signature.parameters.values())
        if len(parameters) < 2 or parameters[0].kind > parameters[0].POSITIONAL_OR_KEYWORD:
            raise LanguageError(
                f"the sweep {self.name} takes the row before and then its images, as in "
                f"def {self.name}(above, img)"
            )
        self._above = parameters[0].name
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
            for name, value in {**OPTIONS, **defaults}.items()
        ]
        self.signature = inspect.Signature([*parameters[1:], *options])
        self.roles |= {_FIRST_ROW: "table", "axis": "const", "reverse": "const"}

    def bind(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
        bound = super().bind(args, options)
        first = bound["first"]
        if isinstance(first, TableView) or (
            not isinstance(first, tuple)
            and not is_symbolic(first)
            and (np.ndim(first) if isinstance(first, list) else getattr(first, "ndim", 0)) == 1
        ):
            bound[_FIRST_ROW] = bound.pop("first")
        return bound

    def _prepare(self, name: str, value: Any, *context: Any) -> Any:
        is_several = name == "first" and isinstance(value, tuple)  # and not channels
        return value if is_several else super()._prepare(name, value, *context)

    def call(self, arguments: Mapping[str, Any]) -> Any:
        inputs = dict(arguments)
        row, first = inputs.pop(_FIRST_ROW, None), inputs.pop("first", 0)
        outside, axis, reverse = map(inputs.pop, ("outside", "axis", "reverse"))
        images = {n: v for n, v in inputs.items() if self.role(n) == "any" and _is_image(v)}
        if not images:
            raise ArgumentError(f"{self.name} needs an image to sweep over")
        lead = max(images.values(), key=lambda image: len(array_axes(image)))
        direction = _direction_of(self.name, lead, axis, reverse)
        if row is not None:
            if row.ndim != 1:
                raise ArgumentError(f"{self.name}: a table for first= must have one axis")
            first = row[spatial_value("position", direction.across, PIXEL, frozenset())]
        inputs |= {name: window_on(name, image, current().border) for name, image in images.items()}

        def body(above: PreviousRow) -> Any:
            trace = current()
            with trace.having(in_stencil=True, stencil_depth=trace.stencil_depth + 1):
                return self._body.call({self._above: above, **inputs})

        recurrence = _Recurrence(self.name, body, first, outside, list(images.values()))
        return recurrence.record(direction, () if row is None else (len(row),))


def _is_image(value: Any) -> bool:
    return any(each.varies for each in values_in(value)) and bool(array_axes(value))


def _direction_of(name: str, image: Any, axis: Any, reverse: Any) -> SweepDirection:
    spatial = AXES[-current().rank :]
    along = spatial[0] if axis is None else axis_number(name, image, axis)
    if along not in spatial:
        raise ArgumentError(
            f"{name}: axis {axis} of layout {image.layout} is not spatial; layout= says which are"
        )
    if not isinstance(reverse, bool | np.bool_):
        raise ArgumentTypeError(f"{name}: reverse must be True or False, not {reverse!r}")
    return SweepDirection(along, max(each for each in AXES if each != along), bool(reverse))


class _Recurrence:
    """Traces the body until the types and channels of its loop-carried values stop changing."""

    def __init__(self, name: str, body: _Body, first: Any, outside: Any, images: list[Any]) -> None:
        self.name, self._body, self._several = name, body, isinstance(first, tuple)
        self.firsts = list(first) if self._several else [first]
        self.outsides = (
            list(outside) if isinstance(outside, tuple) else [outside] * len(self.firsts)
        )
        self._check_edges()
        self.like = like_of([*images, *self.firsts])
        self.carried = [self._start(*each) for each in enumerate(self.firsts)]
        try:
            self._find_fixed_point()
        except LanguageError as error:  # the body may take the row before to have channels
            channels = max((channels_of(each) or 0 for each in images), default=0)
            if not channels or all(each.channels for each in self.carried):
                raise
            self.carried = [c._replace(channels=c.channels or channels) for c in self.carried]
            try:
                self._find_fixed_point()
            except LanguageError:
                raise error from None
        while self._widen_integers():
            self._find_fixed_point()

    def _check_edges(self) -> None:
        if not self.firsts or len(self.outsides) != len(self.firsts):
            raise ArgumentError(
                f"{self.name}: first= has {len(self.firsts)} value(s) and outside= has "
                f"{len(self.outsides)}; give one for each output that the next row sees"
            )
        for name, values in (("first", self.firsts), ("outside", self.outsides)):
            for each in leaves(values):
                if not isinstance(each, Value | int | float | np.number | np.bool_):
                    raise ArgumentTypeError(f"{self.name}: {name}= takes numbers, not {each!r}")
        if any(each.varies for each in values_in(self.outsides)):
            raise ArgumentError(f"{self.name}: outside= is a number, not an image")

    def _start(self, index: int, first: Any) -> Carried:
        dtype, asked = unified(first)[0].expr.dtype, _dtype_asked(index)
        wide = asked is not None and asked.size == 8 and not dtype.is_float
        return Carried(asked if asked and wide else dtype, channels_of(first))

    def _run(self, above: PreviousRow) -> list[Any]:
        result = self._body(above)
        self.returns_several = isinstance(result, tuple)
        outputs = list(result) if self.returns_several else [result]
        if len(outputs) < len(self.carried) or any(each is None for each in outputs):
            raise LanguageError(
                f"{self.name} must return at least {len(self.carried)} value(s): one for each "
                "that first= gives"
            )
        return outputs

    def _find_fixed_point(self) -> None:
        while True:
            self.above = PreviousRow(self.carried, self._several)
            self.outputs = self._run(self.above)
            edges = self.outsides if self.above.reads_sideways else self.firsts
            joined = [*map(self._join, self.carried, self.outputs, edges)]
            if joined == self.carried:
                return
            self.carried = joined

    def _join(self, carried: Carried, *values: Any) -> Carried:
        counts = {each for each in (carried.channels, *map(channels_of, values)) if each}
        if len(counts) > 1:
            raise LanguageError(
                f"the rows of {self.name} must all have the same channels, not "
                + " and ".join(map(str, sorted(counts)))
            )
        held = PreviousRow([carried._replace(channels=None)], several=False)[0]
        return Carried(unified([held, *leaves(values)])[0].expr.dtype, max(counts, default=None))

    def _widen_integers(self) -> bool:
        """Keeps 32-bit integers exact: they take 64 bits if a long sum could need it."""
        narrow = [index for index, each in enumerate(self.carried) if each.dtype in (I32, U32)]
        if not narrow:
            return False

        def within(reaches: Mapping[int, Interval | None]) -> PreviousRow:
            carried = [c._replace(reach=reaches.get(p)) for p, c in enumerate(self.carried)]
            return PreviousRow(carried, self._several)

        limits = {index: self.carried[index].dtype.limits for index in narrow}
        widest = self._run(within(limits))
        probed = self._run(within({p: (max(limits[p][0], -_PROBE), _PROBE) for p in narrow}))
        reaches = {index: self._reach(index, widest[index], probed[index]) for index in narrow}
        grown = [p for p, r in reaches.items() if r and not self.carried[p].dtype.holds(r)]
        for index in grown:
            self.carried[index] = self.carried[index]._replace(dtype=I64)
        if not grown:
            self.above = within(reaches)
            self.outputs = self._run(self.above)
            for index in (index for index in narrow if reaches[index]):
                row = self.outputs[index]  # its range counts one row more than there can be
                if result_type(row) is I64 and getattr(row, "stated", None) is None:
                    self.outputs[index] = intrinsics.cast(row, self.carried[index].dtype)
        return bool(grown)

    def _reach(self, index: int, widest: Any, probed: Any) -> Interval | None:
        """The range of a carried integer, from the rows that two trials gave. None if it wraps."""
        edges = self.firsts[index], self.outsides[index] if self.above.reads_sideways else 0
        if unified([*leaves(probed), *leaves(edges)])[0].scalar.wraps:
            return None
        dtype, growth = self.carried[index].dtype, max(_magnitude(probed) - _PROBE, 0)
        reach = _magnitude(edges) + growth * current().longest_axis
        reach = max(reach, _magnitude(probed) * (not growth))
        linear = -reach if intrinsics.bounds(probed)[0] < 0 or dtype is I32 else 0, reach
        low, high = intrinsics.bounds(widest)
        is_closed = dtype.limits[0] <= low and high <= dtype.limits[1]
        return dtype.limits if is_closed and not dtype.holds(linear) else linear

    def _stage(self, name: str, value: Any, dtype: DType, channels: int | None) -> Image:
        exprs = tuple(build.convert(as_value(each).expr, dtype) for each in leaves(value))
        exprs *= (channels or 1) // len(exprs)
        self._check_reads(exprs)
        return Image(name, dtype, channels, exprs, self.like, dropped_together(self.like))

    def _check_reads(self, exprs: Sequence[Expr]) -> None:
        variables = set(self.above.variables.values())
        for each in walk(exprs):
            if each.is_read and variables & {*walk(each.attr.image.values)}:
                raise LanguageError(
                    f"{self.name} passes a value from the row before to a stencil, which needs "
                    "whole images; use a helper without a decorator"
                )

    def _names(self) -> list[str]:
        """A lone output has the sweep's name, and one of several has its variable's, if any."""
        if len(self.outputs) == 1:
            return [self.name]
        exprs = (as_value(leaves(each)[0]).expr for each in self.outputs)
        return [
            name_of(each, current().names) or f"{self.name}{index or ''}"
            for index, each in enumerate(exprs)
        ]

    def record(self, direction: SweepDirection, first_lengths: tuple[int, ...]) -> Any:
        outputs = [
            each if (asked := _dtype_asked(index)) is None else intrinsics.cast(each, asked)
            for index, each in enumerate(self.outputs)
        ]
        if current().alike and len({is_sequence(each) for each in outputs}) > 1:
            raise ChannelsMix
        stored = [
            self._stage(name, each, _exact_type(each), channels_of(each))
            for name, each in zip(self._names(), outputs, strict=True)
        ]
        outsides = self.outsides if self.above.reads_sideways else [0] * len(self.carried)
        named = {"row": self.outputs, "first": self.firsts, "outside": outsides}
        rows = [
            self._stage(name, value, carried.held_as, carried.channels)
            for name, values in named.items()
            for value, carried in zip(values, self.carried, strict=False)
        ]
        above = {variable: where for where, variable in self.above.variables.items()}
        sweep = Sweep(
            (*stored, *rows), self.name, direction, len(self.carried), above, first_lengths
        )
        for each in stored:
            sweep.add_result(each.name, each.dtype, each.channels, each.dropped)
        for output, row in zip(stored, rows[: len(self.carried)], strict=False):
            sweep.add_result(output.name + LAST_ROW, row.dtype, row.channels, row.dropped)
        results = [
            stating(value_of(result), result_type(each))
            for result, each in zip(record(sweep).outputs, outputs, strict=True)
        ]
        return tuple(results) if self.returns_several else results[0]


def name_of(value: Expr, names: Mapping[Expr, str]) -> str | None:
    """The user's variable that holds `value`, perhaps in another type."""
    while value not in names and value.op in ("cast", "saturate"):
        value = value.args[0]
    return names.get(value)


def _dtype_asked(index: int) -> DType | None:
    """The `dtype=` for the output at `index`. A single type stands for every output."""
    asked = current().asked
    if len(asked) == 1:
        return asked[0]
    return asked[index] if index < len(asked) else None


def _magnitude(value: Any) -> int:
    exprs = [as_value(each).expr for each in leaves(value)]
    if any(each.dtype.is_float for each in exprs):  # it has outgrown 64 bits
        return I64.limits[1]
    return max(bounds.magnitude(each.bounds) for each in exprs)


def _exact_type(value: Any) -> DType:
    """The stated type of `value`, unless storing it as that would round it."""
    stated, exprs = result_type(value), [each.expr for each in unified(value)]
    return stated if all(build.convert(each, stated) is each for each in exprs) else exprs[0].dtype


def backtrack(step: Any, costs: Sequence[Any], axis: Any, reverse: Any) -> Any:
    if not costs or not all(_is_image(each) and not is_sequence(each) for each in (step, *costs)):
        raise ArgumentError("backtrack takes steps and then costs, all images without channels")
    if current().rank < 2:
        raise ArgumentError("backtrack needs two spatial axes: one to go along, one to choose on")
    if step.dtype.kind not in "iu":
        raise ArgumentTypeError(f"backtrack: step must hold integers, not {step.dtype}")
    direction = _direction_of("backtrack", step, axis, concrete(reverse, ""))
    steps = image_of("step", step)
    ends = [_last_row(image_of("cost", each), direction) for each in costs]
    operation = record(Backtrack((steps, *ends), direction))
    return value_of(operation.add_result("path", I32, None, steps.dropped))


def _last_row(cost: Image, direction: SweepDirection) -> Image:
    """The sweep's last row in place of `cost`, if possible, so that other rows need no storing."""
    sweep = cost.producer
    if (
        isinstance(sweep, Sweep)
        and sweep.direction == direction
        and cost in sweep.outputs[: sweep.carries]
    ):
        index = sweep.outputs.index(cost)
        if sweep.operands[index].values == sweep.operands[len(sweep.outputs) + index].values:
            return sweep.last_rows[index]
    return cost
