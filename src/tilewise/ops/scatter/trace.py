"""Tracing `tw.scatter`: indices become one flat index, and values a type that atomics can take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import BOOL, F32, F64, I32, I64, U32, U64, DType
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import AXES, BATCH, CHANNEL, SPARE_AXES, Image
from tilewise.ir.monoids import identity_of
from tilewise.ir.operations import Scatter, TileSizes
from tilewise.ir.shapes import axes_of
from tilewise.ir.traverse import walk
from tilewise.language.core.arithmetic import Scalar, stored
from tilewise.language.core.axes import array_axes, axis_numbers, like_of, tile_sizes
from tilewise.language.core.broadcasting import lined_up
from tilewise.language.core.context import ITERATION, SHAPE, ChannelsMix, current
from tilewise.language.core.domains import domain_like, extent_like, position_on, require_any_shapes
from tilewise.language.core.images import dropped_together, record, require_image, value_of
from tilewise.language.core.rearranging import order_for
from tilewise.language.core.values import (
    Value,
    Vector,
    as_stored,
    as_value,
    broadcast,
    is_sequence,
    is_whole,
    leaves,
    result_type,
    stating,
    unified,
    values_in,
)
from tilewise.language.monoid_tracing import operand_for
from tilewise.language.python.evaluator import traceable
from tilewise.schedule.halos import stages_behind

_OPS = "sum", "mean", "min", "max", "or", "and", "xor", "union"
_SIGN = 1 << 63
_MOST_AS_CHANNELS = 32


class _Encoded(NamedTuple):
    """One result's values, as the operation combines them."""

    values: list[Expr]
    combined: DType
    decode: Callable[[Expr], Expr]
    dtype: DType
    """The type that the user gets."""


def scatter(
    values: Sequence[Any],
    index: Sequence[Any],
    shape: Any,
    op: Any,
    axis: Any,
    tile: Any,
    repeats: Any,
) -> Any:
    ops = op if isinstance(op, tuple) else (op,)
    require_any_shapes()
    if repeats is not None:
        index, values = _at_a_repetition(repeats, index, values)
    _check(values, index, shape, ops, repeats)
    counted = [1] * ("mean" in ops)
    *operands, repeats = lined_up(*index, *values, *counted, repeats)
    bins = _Bins(operands, repeats, shape, axis, tile)
    index, values = operands[: len(index)], operands[len(index) :]
    if ops == ("union",):
        results = bins.joined(index, values[0])
    else:
        sums = [*("sum" if each == "mean" else each for each in ops), *["sum"] * len(counted)]
        totals = bins.combined(index, values, tuple(sums))
        results = [t / totals[-1] if o == "mean" else t for t, o in zip(totals, ops, strict=False)]
    return tuple(results) if isinstance(op, tuple) else results[0]


def _at_a_repetition(repeats: Any, *parts: Sequence[Any]) -> list[list[Any]]:
    """Calls the functions among `parts` on a number that the kernel counts up to `repeats`."""
    counts = _whole_numbers("repeats", repeats)
    if counts[1:]:
        raise ArgumentError("scatter: repeats has one count for a pixel, and so no channels")
    last = min(max(counts[0].bounds[1], 2), I32.limits[1]) - 1
    variable = build.variable("repetition", I32, bounds=(0, last))
    number, earlier = Value(Scalar(variable), frozenset([ITERATION])), len(current().operations)

    def called(each: Any) -> Any:
        found = traceable(each)(number) if callable(each) else each
        return found if isinstance(found, tuple) else (found,)

    found = [[each for given in part for each in called(given)] for part in parts]
    stages = (each.attr.image for each in walk(v.expr for v in values_in(found)) if each.is_read)
    behind = (value for stage in stages_behind(stages) for value in stage.values)
    if current().operations[earlier:] or variable in walk(behind):
        raise LanguageError(
            "scatter: the number of a repetition goes only into arithmetic on whole images; call "
            "stencils and operations beforehand"
        )
    return found


def _check(
    values: Sequence[Any], index: Sequence[Any], shape: Any, ops: Sequence[Any], repeats: Any
) -> None:
    for op in ops:
        if not (isinstance(op, str) and op in _OPS):
            raise ArgumentError(f"scatter: op must be one of {', '.join(_OPS)}, not {op!r}")
    if len(ops) != len(values) or not values:
        raise ArgumentError(f"scatter has {len(values)} of values, and {len(ops)} of op")
    if "union" in ops and ops[1:]:
        raise ArgumentError('scatter: "union" takes one image of values, and no other op')
    if len(index) != len(shape) or not index or any(each is None for each in shape):
        raise ArgumentError(
            f"scatter takes an index and a size for each axis of the bins, but has {len(index)} "
            f"in index, and {sum(each is not None for each in shape)} in shape; several "
            "indices go in a tuple, not a list"
        )
    for each in (*index, *values):
        if each is None or isinstance(each, str | tuple) or callable(each):
            raise ArgumentTypeError(
                f"scatter takes arrays, numbers, or with repeats= functions, not {each!r}"
            )
    require_image("scatter", next(filter(is_whole, (*index, *values, repeats)), index[0]))


def _whole_numbers(name: str, operand: Any) -> list[Expr]:
    exprs = [each.expr for each in unified(as_stored(operand))]
    if not exprs[0].dtype.is_integer:
        raise ArgumentTypeError(
            f"scatter: {name} must hold integers, not {exprs[0].dtype}; convert it with .astype()"
        )
    return exprs


def _is_below(index: Expr, extent: Expr) -> Expr:
    dtype = I32 if I32.holds(index.bounds) and I32.holds(extent.bounds) else I64
    return build.within(build.cast(index, dtype), 0, build.cast(extent, dtype))


def _flattened(places: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """The place in C order. It is unsigned on the way, as an index out of range may overflow."""
    flat = build.const(0, U32)
    for place, extent in zip(places, extents, strict=True):
        flat = build.add(build.mul(flat, build.cast(extent, U32)), build.cast(place, U32))
    return build.cast(flat, I32)


class _Bins:
    """The axes of a scatter's results: those of its pixels that are kept, then those of `shape`."""

    def __init__(
        self, operands: Sequence[Any], repeats: Any, shape: Any, axis: Any, tile: Any
    ) -> None:
        self.repeats = [] if repeats is None else _whole_numbers("repeats", repeats)
        operands = [*operands, *[repeats] * len(self.repeats)]
        counts = {len(leaves(each)) for each in operands if is_sequence(each)}
        if counts and current().alike:
            raise ChannelsMix
        self.like, self.planes = like_of([*operands]), max(counts, default=1)
        if counts - {1, self.planes}:
            raise ArgumentError(f"scatter: {min(counts - {1})} and {self.planes} channels differ")
        whole = Value(
            as_value(0).scalar, self.like.union(*(v.deps for v in values_in([*operands])))
        )
        model = Vector([whole] * self.planes, False) if counts else whole
        self.tiles = self._tiles(model, axis, tile)
        self.kept = [each for each in array_axes(model) if self.tiles.get(each, 1)]
        self.channels = self.planes if CHANNEL in self.kept else None
        self.shape = [as_value(each).expr for each in shape]
        self.axes = self._free_axes(len(shape))
        self.extents: dict[int, Any] = dict.fromkeys(self.tiles.keys() - {CHANNEL}, 1)
        for each in (each for each in self.kept if each != CHANNEL):
            side = self.tiles.get(each) or 1
            self.extents[each] = (extent_like(self.like, each) + (side - 1)) // side
        self.extents.update(zip(self.axes, shape, strict=True))
        self.bin_channels = self.extents.pop(CHANNEL, None) and self.shape[0].attr
        order = order_for([*self.kept, *self.axes])
        dropped = set(axes_of(current().layout, False, (), order)) - {*self.kept, *self.axes}
        (self.domain,) = domain_like("bins", self.like, self.extents, dropped, order)

    @staticmethod
    def _tiles(model: Any, axis: Any, tile: Any) -> TileSizes:
        if tile is None:
            return dict.fromkeys(axis_numbers("scatter", model, axis))
        if axis is not None:
            raise ArgumentError("scatter takes axis= or tile=, not both")
        return tile_sizes("scatter", model, tile)

    def _free_axes(self, count: int) -> list[int]:
        """Numbers for the axes of `shape`: spatial ones, as far as those stay in order."""
        trace, last = current(), max((each for each in self.kept if each in AXES), default=-1)
        spatial = [each for each in AXES[-trace.rank :] if each > last][-count:]
        is_few = self.shape[0].op == "const" and 0 < self.shape[0].attr <= _MOST_AS_CHANNELS
        if count == 1 and is_few and any(self.tiles.values()) and not (spatial or self.channels):
            if trace.alike:
                raise ChannelsMix
            return [CHANNEL]  # so that stencils can go on with the tiles' bins
        batch = range(BATCH, BATCH + trace.layout.count("N") + SPARE_AXES)
        others = [each for each in batch if each not in self.kept]
        if count > len(spatial) + len(others):
            raise LanguageError(
                f"scatter: under layout {trace.layout}, shape has at most "
                f"{len(spatial) + len(others)} axes here; join two indices, as in i * n + j"
            )
        return [*others[: count - len(spatial)], *spatial]

    def _each_plane(self, exprs: list[Expr]) -> list[Expr]:
        return exprs * (self.planes // len(exprs))

    def _places(self, index: Sequence[Any]) -> list[tuple[Expr, ...]]:
        """For each plane, its index on each axis of `shape`."""
        return [*zip(*(self._each_plane(_whole_numbers("index", e)) for e in index), strict=True)]

    def _bin(self, plane: int, number: Expr) -> Expr:
        """The flat index of a pixel's bin, given its `number` among those of `shape`."""
        places, extents = [], []
        for axis in self.kept:
            place = plane if axis == CHANNEL else position_on(axis) // (self.tiles.get(axis) or 1)
            places.append(as_value(place).expr)
            extents.append(as_value(self.extents.get(axis, self.planes)).expr)
        return _flattened([*places, number], [*extents, self._count])

    @property
    def _count(self) -> Expr:
        return functools.reduce(build.mul, (build.cast(each, U32) for each in self.shape))

    def _stage(self, name: str, exprs: Sequence[Expr]) -> Image:
        channels = len(exprs) if exprs[1:] else None
        dropped = dropped_together(self.like)
        return Image(name, exprs[0].dtype, channels, (*exprs,), self.like, dropped)

    def _record(
        self, index: Sequence[Expr], fields: Sequence[_Encoded], ops: tuple[str, ...]
    ) -> list[Any]:
        stages = (self._stage("value", self._each_plane(each.values)) for each in fields)
        counts = (self._stage("repeats", [build.convert(each, I32)]) for each in self.repeats)
        operands = self._stage("bin", index), *stages, *counts
        operation = record(Scatter(operands, ops, self.domain, self.tiles))
        lacked, order, decoded = self.domain.dropped, self.domain.order, []
        for each in fields:
            result = Image(
                "bins",
                each.combined,
                self.channels or self.bin_channels,
                dropped=lacked,
                producer=operation,
                order=order,
            )
            operation.results.append(result)
            decode = functools.partial(_decoded, each)
            decoded.append(stating(broadcast(decode, value_of(result)), each.dtype))
        return decoded

    def combined(self, index: Sequence[Any], values: Sequence[Any], ops: Any) -> list[Any]:
        bins = []
        for plane, places in enumerate(self._places(index)):
            is_inside = build.all_of(map(_is_below, places, self.shape))
            flat = self._bin(plane, _flattened(places, self.shape))
            bins.append(build.select(is_inside, flat, -1))
        return self._record(bins, [*map(_encoded, values, ops)], ops)

    def joined(self, index: Sequence[Any], others: Any) -> list[Any]:
        bins, partners = [], []
        numbers = self._each_plane(_whole_numbers('a value of "union"', others))
        for plane, (places, other) in enumerate(zip(self._places(index), numbers, strict=True)):
            ends = _flattened(places, self.shape), build.cast(other, I32)
            are_inside = *map(_is_below, places, self.shape), _is_below(other, self._count)
            is_edge = build.all_of((*are_inside, build.ne(*ends)))
            bins.append(build.select(is_edge, self._bin(plane, ends[0]), -1))
            partners.append(self._bin(plane, ends[1]))
        (sets,) = self._record(
            bins, [_Encoded(partners, I32, lambda first: first, I32)], ("union",)
        )
        # The operation numbers the bins of all the samples through.
        count = Value(Scalar(build.maximum(build.cast(self._count, I32), 1)), frozenset([SHAPE]))
        return [(sets % count).astype(np.int32) if self.kept else sets]


def _decoded(field: _Encoded, total: Value) -> Value:
    return Value(stored(field.decode(total.expr), field.dtype), total.deps)


def _encoded(values: Any, op: str) -> _Encoded:
    values = operand_for(op, values if is_sequence(values) else as_value(values))
    exprs, stated = [each.expr for each in unified(values)], result_type(values)
    pixel = exprs[0].dtype
    if pixel.is_float and op in ("or", "and", "xor"):
        raise ArgumentTypeError(f'scatter: "{op}" is bitwise, and cannot take {stated}')
    if pixel.is_float and op == "sum":
        return _Encoded(exprs, pixel, lambda total: total, stated if stated.is_float else pixel)
    if pixel.is_float:
        return _float_extremes(exprs, op, stated if stated.is_float else pixel)
    if op == "sum":
        dtype = U64 if stated.kind == "u" else I64
        terms = [build.cast(each, I32 if I32.holds(each.bounds) else I64) for each in exprs]
        return _Encoded(terms, I64, lambda total: build.cast(total, dtype), dtype)
    is_held = not stated.is_float and all(stated.holds(each.bounds) for each in exprs)
    dtype = stated if is_held and pixel is not BOOL else pixel
    combined = I32 if dtype.size < 4 else I64 if dtype is U64 else dtype
    flip = _SIGN if dtype is U64 and op in ("min", "max") else 0

    def decode(total: Expr) -> Expr:
        if dtype.size < 4:  # an empty bin holds the identity of the wider type
            is_masked = op == "and" and dtype.kind != "i"
            total = build.bit_and(total, dtype.limits[1]) if is_masked else total
            total = build.clamp(total, *dtype.limits)
        return build.cast(build.bit_xor(total, flip), dtype.arithmetic)

    keys = [build.bit_xor(build.cast(each, combined), flip) for each in exprs]
    return _Encoded(keys, combined, decode, dtype)


def _float_extremes(exprs: list[Expr], op: str, dtype: DType) -> _Encoded:
    """Encodes floats as integers in the same order, with NaN at the end that wins."""
    pixel = exprs[0].dtype
    integer = {F32: I32, F64: I64}[pixel]

    def reordered(bits: Expr) -> Expr:
        negative = build.shr(bits, integer.bits - 1)
        return build.bit_xor(bits, build.bit_and(negative, integer.limits[1]))

    def key(value: Expr) -> Expr:
        winner = integer.limits[op == "max"]
        return build.select(build.isnan(value), winner, reordered(build.bitcast(value, integer)))

    def decode(total: Expr) -> Expr:
        is_empty = build.eq(total, identity_of(op, integer))
        return build.select(
            is_empty, identity_of(op, pixel), build.bitcast(reordered(total), pixel)
        )

    return _Encoded([*map(key, exprs)], integer, decode, dtype)
