"""Interpolating between the elements of an image or a table, whose centres are at integers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise.dtypes import F32, F64, I32, I64
from tilewise.errors import ArgumentError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import COLUMN, ROW, Border, Table
from tilewise.language.core import arithmetic
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import current
from tilewise.language.core.values import converted, elementwise, unified, values_in, where

METHODS = ("nearest", "linear", "cubic", "lanczos")

ElementAt = Callable[..., Any]
Weights = dict[int, Any]
"""The weight of each tap on one axis, by its offset from the cell."""


def interpolate(
    element_at: ElementAt, position: Sequence[Any], method: str, is_table: bool = False
) -> Any:
    """The value at `position`. `element_at` takes an integer for each axis."""
    if not isinstance(method, str) or method not in METHODS:
        raise ArgumentError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    position = [_with_fraction(each) for each in position]
    if method == "nearest":
        return element_at(*map(_nearest, position))
    if method == "linear":
        return _linear(element_at, position, is_lean=is_table or current().any_shapes)
    return _convolved(element_at, position, _cubic if method == "cubic" else _lanczos)


def sampled(element_at: ElementAt, position: Sequence[Any], method: str, border: Border) -> Any:
    """Like `interpolate`, but marks a value that a texture's sampler could give."""
    value = interpolate(element_at, position, method)
    if len(position) != 2 or method not in ("nearest", "linear") or border.has_constant:
        return value
    if not any(map(_is_float, position)):
        return value
    sampler = method, border.along(COLUMN), border.along(ROW)

    def marked(*operands: arithmetic.Number) -> arithmetic.Scalar:
        exact, tap, *where = map(arithmetic.as_scalar, operands)
        args = exact.expr, tap.expr, *(build.cast(each.expr, F32) for each in where)
        return exact._replace(expr=node("sampled", exact.expr.dtype, args, sampler))

    y, x = position
    return elementwise(marked, value, element_at(0, 0), x, y)


def _with_fraction(coordinate: Any) -> Any:
    """`coordinate` as a true float if it is a stage's, whose floor would be its stored value."""
    has_rounded = any(each.scalar.rounded for each in values_in(coordinate))
    return converted(arithmetic.to_float, coordinate) if has_rounded else coordinate


def _suggest_name(name: str, value: Any) -> None:
    for each in values_in(value):
        current().names.setdefault(each.expr, name)


def _is_float(coordinate: Any) -> bool:
    return unified(coordinate)[0].expr.dtype.is_float


def _cell(coordinate: Any) -> Any:
    return elementwise(arithmetic.to_integer("floor"), coordinate)


def _fraction(coordinate: Any) -> Any:
    return coordinate - call_ufunc("floor", coordinate)


def _with_room(cell: Any, offsets: Sequence[int]) -> Any:
    """`cell`, kept so far from the ends of its type that no tap needs a wider one."""
    low, high = unified(cell)[0].expr.dtype.limits
    cell = elementwise(arithmetic.maximum, cell, low - min(offsets))
    return elementwise(arithmetic.minimum, cell, high - max(offsets))


def _nearest(coordinate: Any) -> Any:
    """`floor(coordinate + 0.5)`, without the rounding of that sum."""
    if not _is_float(coordinate):
        return coordinate
    below = call_ufunc("floor", coordinate)
    return converted(_as_integer, where(coordinate - below >= 0.5, below + 1, below))


def _as_integer(whole: arithmetic.Number) -> arithmetic.Scalar:
    return arithmetic.convert(whole, I64 if arithmetic.as_floats(whole)[0].dtype is F64 else I32)


def _linear(element_at: ElementAt, position: Sequence[Any], is_lean: bool) -> Any:
    """The lean form has the same bits, with 32-bit taps and no needless guard for NaN."""
    cells, fractions = list(map(_cell, position)), list(map(_fraction, position))
    is_finite = is_lean
    if is_lean:
        pairs = zip(cells, position, strict=True)
        cells = [_with_room(cell, (0, 1)) if _is_float(each) else cell for cell, each in pairs]
    for letter, *parts in zip("xyz", position[::-1], cells[::-1], fractions[::-1], strict=False):
        for name, part in zip(("source", "cell", "fraction"), parts, strict=True):
            _suggest_name(f"{name}_{letter}", part)

    def blend(corner: tuple[Any, ...]) -> Any:
        nonlocal is_finite
        axis = len(corner)
        if axis == len(cells):
            element = element_at(*corner)
            is_finite = is_finite and _is_finite(element)
            return element * 1.0
        near, far = blend((*corner, cells[axis])), blend((*corner, cells[axis] + 1))
        weight = fractions[axis]
        mixed = near * (1 - weight) + far * weight
        _suggest_name("mixed", mixed)
        # A NaN or infinity with no weight must not spread.
        return mixed if is_finite and _is_float(weight) else where(weight == 0, near, mixed)

    return blend(())


def _convolved(
    element_at: ElementAt, position: Sequence[Any], kernel: Callable[[Any], Weights]
) -> Any:
    """The sum of the taps round `position`, along the last axis first."""
    axes: list[tuple[Any, Any, Weights]] = []
    for coordinate in position:
        if _is_float(coordinate):
            fraction = elementwise(arithmetic.to_float, _fraction(coordinate))
            weights = kernel(fraction)
            axes.append((_with_room(_cell(coordinate), list(weights)), fraction == 0, weights))
        else:
            axes.append((coordinate, True, {}))
    is_finite = True

    def total(corner: tuple[Any, ...]) -> Any:
        nonlocal is_finite
        if len(corner) == len(axes):
            element = element_at(*corner)
            is_finite = is_finite and _is_finite(element)
            return element * 1.0
        cell, is_centred, weights = axes[len(corner)]
        if not weights:
            return total((*corner, cell))
        taps = {offset: total((*corner, cell + offset)) for offset in weights}
        mixed = sum(taps[offset] * weight for offset, weight in weights.items())
        return mixed if is_finite else where(is_centred, taps[0], mixed)

    return total(())


def _cubic(t: Any) -> Weights:
    """Keys's kernel with a = -0.5: a straight line, bent by the second difference at each end."""
    s = 1 - t
    bend = -0.5 * t * s
    first, last = bend * s, bend * t
    return {-1: first, 0: s + last - 2 * first, 1: t + first - 2 * last, 2: last}


def _lanczos(t: Any) -> Weights:
    """Three lobes, normalised, with one division and no sine.

    Tap k weighs sin(pi d) sin(pi d / 3) / d**2, where d = t - k. The first sine is the same for
    every tap but for its sign, so normalising cancels it. With that sign, the second repeats every
    three taps, and its three values add up to 0. Multiplying through by t (1 - t) and by the outer
    taps' (d / k)**2 leaves no quotient, and a total of exactly 1 where t is 0.
    """
    s = 1 - t
    near, far = _sinc_of_a_third(t), _sinc_of_a_third(s)
    both = t * s
    sines = [near * t * both, far * s * both]
    sines.append(-sines[0] - sines[1])
    squares = {k: (1 - t * (1 / k)) ** 2 for k in (-2, -1, 2, 3)}
    inner, outer = squares[-1] * squares[2], squares[-2] * squares[3]
    weights = {0: near * s * (inner * outer), 1: far * t * (inner * outer)}
    for k in squares:
        others = squares[1 - k] * (outer if k in (-1, 2) else inner)
        weights[k] = sines[k % 3] * others * (1 / k**2)
    scale = 1 / sum(weights.values())
    return {k: weights[k] * scale for k in sorted(weights)}


def _sinc_of_a_third(t: Any) -> Any:
    """sin(x) / x for x = pi t / 3 and t from 0 to 1, by as much of its series as the type needs."""
    terms = 10 if unified(t)[0].expr.dtype is F64 else 6
    series = [(-((math.pi / 3) ** 2)) ** n / math.factorial(2 * n + 1) for n in range(terms)]
    square, value = t * t, series.pop()
    for coefficient in reversed(series):
        value = value * square + coefficient
    return value


def _is_finite(element: Any) -> bool:
    """Whether an element is known to be neither NaN nor infinite."""
    values = values_in(element)
    return bool(values) and all(_reads_finite(each.expr) for each in values)


def _reads_finite(read: Expr) -> bool:
    if not read.dtype.is_float:
        return True
    if read.op == "table":
        return read.attr.data is not None and _is_all_finite(read.attr)
    if read.op != "read_at" or read.attr.image.dtype.is_float:
        return False
    outside = read.attr.border.value(read.dtype)
    return outside.op == "const" and math.isfinite(outside.attr)


def _is_all_finite(table: Table) -> bool:
    memo, key = current().memo, (_is_all_finite, table)
    if key not in memo:
        memo[key] = np.isfinite(np.asarray(table.data)).all()
    return bool(memo[key])
