"""Interval evaluation: the values that an expression can take while its positions stay in a box.

Many boxes are evaluated at once, as arrays. The intervals hold on every device, so floats are
rounded outwards. A float of which nothing is known, or that may be NaN, has NaN at both ends.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tilewise.dtypes import BOOL, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Table, Uniform
from tilewise.ir.shapes import Shapes
from tilewise.ir.traverse import walk

Ends = tuple[Any, Any]
"""The least and the greatest value in each box, as float64."""

_UNKNOWN: Ends = np.nan, np.nan
_EXACT_INTEGERS = float(1 << 53)
_MOST_OPEN_TRIPS = 4096
"""If a loop may stop early, a count above this is only a limit, and says nothing of its reach."""
_ULPS = 64
"""The most by which a device's division or function is taken to be off."""
_WAVE_ERROR = 2.0**-10
"""WGSL promises sines only to within half of this."""


class Knowns:
    """What the host knows of a call before it runs: sizes, numbers and the tables that it holds."""

    def __init__(self, shapes: Shapes, arguments: Mapping[Any, Any], tables: Iterable[Table]):
        """`arguments` has the values of uniforms and of tables on the host."""
        self.shapes, self._arguments = shapes, arguments
        self.sizes: dict[Uniform, int] = dict(shapes.numbers)
        """The uniforms that only a plan gives values to."""
        for table in tables:
            assert table.image is not None
            self.sizes.update(_extents_of(table, (shapes(table.image)[a] for a in table.axes)))
        self._numbers: dict[Uniform, Any] = dict(self.sizes)
        for source, value in arguments.items():
            is_table = isinstance(source, Table)
            self._numbers.update(_extents_of(source, value.shape) if is_table else {source: value})
        self._loops: dict[object, Expr] = {}
        self._axes: dict[Expr, frozenset[int] | None] = {}

    def note_loops(self, nodes: Iterable[Expr]) -> None:
        for loop in (each for each in nodes if each.op == "loop"):
            self._loops.setdefault(loop.attr.index, loop)

    def contents(self, table: Table) -> Any:
        return self._arguments.get(table) if table.data is None else table.data

    def number(self, leaf: Expr) -> Any:
        if leaf.op == "extent":
            return self.shapes.like(leaf.attr.like)[leaf.attr.number]
        return leaf.attr if leaf.op == "const" else self._numbers[leaf.attr]

    def count_of(self, index: Expr) -> Expr:
        return self._loops[index].args[0]

    def axes_of(self, expr: Expr) -> frozenset[int] | None:
        """The axes whose positions `expr` depends on, or None if it depends on pixels too."""
        for each in walk([expr], self._axes):
            parts = [self._axes[arg] for arg in each.args]
            own = frozenset([each.attr.number] if each.op == "position" else [])
            is_known = None not in parts and self._is_known(each)
            self._axes[each] = own.union(*filter(None, parts)) if is_known else None
        return self._axes[expr]

    def _is_known(self, expr: Expr) -> bool:
        if expr.op == "var" and expr in self._loops:
            count, going = self._loops[expr].args[:2]
            is_counted = going is build.TRUE or count.bounds[1] <= _MOST_OPEN_TRIPS
            return is_counted and self.axes_of(count) == frozenset()
        if expr.op == "table":
            return self.contents(expr.attr) is not None
        if expr.op == "uniform":
            return expr.attr in self._numbers
        return not expr.is_read and expr.op not in ("var", "loop")


def _extents_of(table: Table, shape: Iterable[int]) -> dict[Uniform, int]:
    pairs = zip(table.shape, shape, strict=True)
    return {extent.attr: size for extent, size in pairs if extent.op == "uniform"}


class Intervals:
    """Evaluates expressions that depend on no pixel. `boxes` has the positions, by axis."""

    def __init__(self, knowns: Knowns, boxes: Mapping[int, Ends]) -> None:
        self._knowns, self._boxes = knowns, boxes
        self._found: dict[Expr, Ends] = {}

    def __call__(self, expr: Expr) -> Ends:
        with np.errstate(all="ignore"):
            for each in walk([expr], self._found):
                low, high = self._of(each, [self._found[arg] for arg in each.args])
                if each.dtype.is_float:
                    self._found[each] = _rounded_outwards(low, high, each.dtype)
                else:
                    self._found[each] = _as_integers(low, high, each)
        return self._found[expr]

    def _of(self, expr: Expr, args: list[Ends]) -> Ends:
        op, dtype = expr.op, expr.dtype
        match op:
            case "const" | "uniform" | "extent":
                return (np.float64(self._knowns.number(expr)),) * 2
            case "position":
                return self._boxes[expr.attr.number]
            case "var":
                return 0.0, np.maximum(self(self._knowns.count_of(expr))[1] - 1, 0)
            case "table":
                return _entries(self._knowns.contents(expr.attr), args)
            case "select":
                (surely, maybe), a, b = args
                either = np.minimum(a[0], b[0]), np.maximum(a[1], b[1])
                low, high = (
                    np.where(surely, a[end], np.where(maybe, either[end], b[end])) for end in (0, 1)
                )
                return low, high
            case "fma":  # which a device may round twice
                product = _rounded_outwards(*_at_corners(np.multiply, *args[:2]), dtype)
                low, high = _widened(product, np.finfo(np.float64).eps)
                return low + args[2][0], high + args[2][1]
            case "saturate":
                least, most = map(float, dtype.limits)
                return _rising(lambda value: np.clip(np.rint(value), least, most), *args)
            case "and" | "or" if dtype is BOOL:
                return _rising(np.minimum if op == "and" else np.maximum, *args)
            case "not":
                ones = 1 if dtype is BOOL else float(dtype.wrap(-1))
                return ones - args[0][1], ones - args[0][0]
            case "shl" | "shr":
                bits = (np.where((n >= 0) & (n < 8 * dtype.size), n, np.nan) for n in args[1])
                scale = np.multiply if op == "shl" else np.floor_divide
                return _at_corners(scale, args[0], _rising(np.exp2, (next(bits), next(bits))))
        if op in _APPROXIMATE:
            return _widened(_APPROXIMATE[op](*args), _ULPS * np.finfo(f"f{max(dtype.size, 4)}").eps)
        return _EXACT[op](*args) if op in _EXACT else _UNKNOWN


def _rounded_outwards(low: Any, high: Any, dtype: DType) -> Ends:
    if dtype.size < 4:
        low, high = _widened((low, high), 2.0**-7, 2.0**-14)
    kind: Any = np.float64 if dtype.size == 8 else np.float32
    below, above = np.asarray(low).astype(kind), np.asarray(high).astype(kind)
    below = np.where(below > low, np.nextafter(below, kind(-np.inf)), below)
    above = np.where(above < high, np.nextafter(above, kind(np.inf)), above)
    tiny = np.finfo(kind).tiny  # a GPU flushes anything smaller to 0
    below = np.where((below > 0) & (below < tiny), 0, below)
    above = np.where((above < 0) & (above > -tiny), 0, above)
    largest = float(np.finfo(f"f{dtype.size}").max)
    unknown = np.where((below >= -largest) & (above <= largest), 0.0, np.nan)
    return below + unknown, above + unknown


def _as_integers(low: Any, high: Any, expr: Expr) -> Ends:
    """Falls back on the node's own range where a value is unknown, inexact or may have wrapped."""
    least, most = expr.dtype.limits
    holds = (low >= max(least, 1 - _EXACT_INTEGERS)) & (high <= min(most, _EXACT_INTEGERS - 1))
    least, most = expr.bounds
    if max(-least, most) >= _EXACT_INTEGERS:
        return np.where(holds, low, 0.0 if least >= 0 else -np.inf), np.where(holds, high, np.inf)
    return np.where(holds, low, float(least)), np.where(holds, high, float(most))


def _widened(ends: Ends, relative: Any, absolute: Any = 0.0) -> Ends:
    low, high = ends
    return low - abs(low) * relative - absolute, high + abs(high) * relative + absolute


def _rising(function: Callable[..., Any], *args: Ends) -> Ends:
    return function(*(each[0] for each in args)), function(*(each[1] for each in args))


def _at_corners(function: Callable[[Any, Any], Any], left: Ends, right: Ends) -> Ends:
    corners = [function(a, b) for a in left for b in right]
    return functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)


def _without_zero(divisor: Ends) -> Ends:
    unknown = np.where((divisor[0] > 0) | (divisor[1] < 0), 0.0, np.nan)
    return divisor[0] + unknown, divisor[1] + unknown


def _quotient(dividend: Ends, divisor: Ends) -> Ends:
    def truncated(a: Any, b: Any) -> Any:
        return np.sign(a) * np.sign(b) * np.floor_divide(abs(a), abs(b))

    return _at_corners(truncated, dividend, _without_zero(divisor))


def _remainder(dividend: Ends, divisor: Ends) -> Ends:
    (low, high), (first, last) = dividend, _quotient(dividend, divisor)
    is_rising = (first == last) & (divisor[0] == divisor[1])
    most = _absolute(_without_zero(divisor))[1] - 1
    return (
        np.where(is_rising, np.fmod(low, divisor[0]), np.clip(low, -most, 0)),
        np.where(is_rising, np.fmod(high, divisor[0]), np.clip(high, 0, most)),
    )


def _masked(value: Ends, mask: Ends) -> Ends:
    """`value & mask`, where the mask's bits make that a remainder."""
    period = np.where((mask[0] == mask[1]) & (np.frexp(mask[0] + 1)[0] == 0.5), mask[0] + 1, np.nan)
    period = np.where(value[0] // period == value[1] // period, period, np.nan)
    return value[0] % period, value[1] % period


def _absolute(ends: Ends) -> Ends:
    low, high = ends
    return np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high)


def _truth(surely: Any, never: Any) -> Ends:
    return surely * 1.0, 1.0 - never


def _equal(a: Ends, b: Ends) -> tuple[Any, Any]:
    is_one_value = (a[0] == b[1]) & (a[1] == b[0]) & (abs(a[0]) < np.inf)
    return is_one_value, (a[1] < b[0]) | (b[1] < a[0])


def _wave(function: Callable[[Any], Any], angle: Ends) -> Ends:
    """A sine or cosine, whose slope is at most 1. A device's error grows with the angle."""
    middle, spread = (angle[0] + angle[1]) / 2, (angle[1] - angle[0]) / 2
    ends = np.maximum(function(middle) - spread, -1), np.minimum(function(middle) + spread, 1)
    return _widened(ends, 0, _WAVE_ERROR + _absolute(angle)[1] * 2.0**-20)


def _entries(table: Any, indices: list[Ends]) -> Ends:
    clamped = [
        [np.clip(end, 0, extent - 1).astype(np.intp) for end in ends]
        for ends, extent in zip(indices, table.shape, strict=True)
    ]
    if all(np.array_equal(*ends) for ends in clamped):
        return (np.asarray(table[tuple(low for low, _ in clamped)], np.float64),) * 2
    part = table[tuple(slice(low.min(), high.max() + 1) for low, high in clamped)]
    return np.float64(part.min()), np.float64(part.max())


_EXACT: dict[str, Callable[..., Ends]] = {
    "add": functools.partial(_rising, np.add),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": functools.partial(_at_corners, np.multiply),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": _absolute,
    "min": functools.partial(_rising, np.minimum),
    "max": functools.partial(_rising, np.maximum),
    "quot": _quotient,
    "rem": _remainder,
    "and": _masked,
    "cast": lambda a: a,
    "lt": lambda a, b: _truth(a[1] < b[0], a[0] >= b[1]),
    "le": lambda a, b: _truth(a[1] <= b[0], a[0] > b[1]),
    "eq": lambda a, b: _truth(*_equal(a, b)),
    "ne": lambda a, b: _truth(*_equal(a, b)[::-1]),
    "isnan": lambda a: (0.0, np.isnan(a[0]) * 1.0),
    **{
        op: functools.partial(_rising, getattr(np, op)) for op in ("floor", "ceil", "trunc", "rint")
    },
}
_APPROXIMATE: dict[str, Callable[..., Ends]] = {
    "div": lambda a, b: _at_corners(np.divide, a, _without_zero(b)),
    "sqrt": functools.partial(_rising, np.sqrt),
    "exp": lambda a: _widened(_rising(np.exp, a), 2.0**-14),
    "exp2": lambda a: _widened(_rising(np.exp2, a), 2.0**-14),
    "log": lambda a: _widened(_rising(np.log, a), 0, 2.0**-20),
    "log2": lambda a: _widened(_rising(np.log2, a), 0, 2.0**-20),
    "sin": functools.partial(_wave, np.sin),
    "cos": functools.partial(_wave, np.cos),
    "tanh": lambda a: _widened(_rising(np.tanh, a), 0, _WAVE_ERROR),
    "atan": lambda a: _widened(_rising(np.arctan, a), 0, _WAVE_ERROR),
}
