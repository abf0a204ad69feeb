"""A `cval` that is not compiled in, so that one trace serves many.

Traced code takes it for a Python number. It can be compared, and multiplied by an integer: the
host does both again at each call, so the results have the bits that a constant would give. Any
other use needs the value itself.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tilewise.dtypes import BOOL, I32, DType, Interval
from tilewise.ir.graph import Uniform
from tilewise.ir.int_math import round_up
from tilewise.language.core.context import Retrace

_Factors = tuple[int, ...]
_BITS_IN_A_CLASS, _MOST_BITS = 4, 60


class NeedsCval(Retrace):
    """The function does something with `cval` for which it must be compiled in."""


@dataclass(eq=False)
class CvalUses:
    """What a trace has learnt of `cval`, and the uniforms that follow from it."""

    example: Any
    answers: dict[tuple[_Factors, Callable[..., Any], tuple[Any, ...]], Any] = field(
        default_factory=dict
    )
    uniforms: dict[tuple[_Factors, DType, Interval | None], Uniform] = field(default_factory=dict)
    least: int | None = None
    """If it widens the ranges of pixels, the `cval` served that would widen them least."""

    def serves(self, cval: Any) -> bool:
        for (factors, question, others), answer in self.answers.items():
            if question(_scaled(cval, factors), *others) != answer:
                return False
        return True

    def values(self, cval: Any) -> dict[Uniform, Any]:
        return {
            uniform: (float if dtype.is_float else int)(_scaled(cval, factors))
            for (factors, dtype, _), uniform in self.uniforms.items()
        }


def _scaled(cval: Any, factors: _Factors) -> Any:
    return math.prod(factors, start=cval)


def _needs_value(*_: Any, **__: Any) -> NoReturn:
    raise NeedsCval


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: "OpenCval", other: Any) -> Any:
        return self.ask(compare, other) if type(other) in (int, float) else _needs_value()

    return method


class OpenCval:
    """The call's `cval` times some integers."""

    def __init__(self, uses: CvalUses, factors: _Factors = ()) -> None:
        self._uses, self._factors = uses, factors

    def ask(self, question: Callable[..., Any], *others: Any) -> Any:
        """`question(cval, *others)`. The trace serves only the values with the same answer."""
        answer = question(_scaled(self._uses.example, self._factors), *others)
        self._uses.answers[self._factors, question, others] = answer
        return answer

    def range_beside(self, pixels: Interval) -> Interval | None:
        """A range that holds it, which is that of the `pixels` if that will do; or None."""
        if self.ask(_is_within, *pixels):
            return pixels
        if not self.ask(_is_whole):
            return None
        ends = OpenCval(self._uses).ask(_class_of) or _needs_value()
        self._uses.least = ends[0]
        low, high = sorted(_scaled(each, self._factors) for each in ends)
        return low, high

    def uniform(self, dtype: DType, bounds: Interval | None = None) -> Uniform:
        dtype = I32 if dtype is BOOL else dtype
        key = self._factors, dtype, bounds
        return self._uses.uniforms.setdefault(key, Uniform("cval", dtype, bounds))

    def stored_in(self, dtype: DType) -> Uniform:
        """A uniform that elements of `dtype` can be set to. Needs the value if they may not."""
        if dtype.is_float and dtype is dtype.arithmetic:
            return self.uniform(dtype)
        if dtype.is_float or not self.ask(_is_within, *dtype.limits):
            raise NeedsCval
        return self.uniform(dtype.arithmetic, dtype.limits)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` sees. An integer and a float never share a trace."""
        return type(self._uses.example)

    def __mul__(self, factor: Any) -> "OpenCval":
        if type(factor) is not int:
            raise NeedsCval
        return OpenCval(self._uses, (*self._factors, factor))

    __rmul__ = __mul__
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._uses.example, name):
            raise NeedsCval
        raise AttributeError(name)


_OPERATORS = "add sub truediv floordiv mod divmod pow and or xor lshift rshift".split()
_CONVERSIONS = "abs neg pos invert bool int float index round floor ceil trunc".split()
_PROTOCOLS = "hash repr format array array_ufunc array_function reduce_ex".split()
for _name in (*_OPERATORS, *(f"r{each}" for each in _OPERATORS), *_CONVERSIONS, *_PROTOCOLS):
    setattr(OpenCval, f"__{_name}__", _needs_value)


def _is_whole(number: Any) -> bool:
    return bool(number % 1 == 0)


def _is_within(number: Any, low: int, high: int) -> bool:
    return bool(low <= number <= high and number % 1 == 0)


def _class_of(number: Any) -> tuple[int, int] | None:
    """The ends of a run of integers of about the same size, the one nearer to 0 first."""
    if not _is_whole(number) or (bits := int(number).bit_length()) > _MOST_BITS:
        return None
    top, sign = 1 << round_up(bits, _BITS_IN_A_CLASS), -1 if number < 0 else 1
    return sign * (top >> _BITS_IN_A_CLASS), sign * (top - 1)


def range_of(cval: Any, pixels: Interval) -> Interval | None:
    """The range of a `cval` that is an integer, as it lies beside `pixels`. None for another."""
    if isinstance(cval, OpenCval):
        return cval.range_beside(pixels)
    return (int(cval), int(cval)) if float(cval).is_integer() else None


def held(cval: Any, dtype: DType, bounds: Interval | None = None) -> Any:
    """`cval` as a border in a graph holds it: a number of the kind of `dtype`, or a uniform."""
    if isinstance(cval, OpenCval):
        return cval.uniform(dtype, bounds)
    return float(cval) if dtype.is_float else int(cval)
