"""Running totals: along one axis, or over all the spatial ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewise.dtypes import Interval
from tilewise.errors import ArgumentError
from tilewise.ir.monoids import Monoid
from tilewise.ir.stages import CHANNEL, Image, Operation, Shape


@dataclass(frozen=True, eq=False)
class Scan(Operation):
    """Its operand is cast to the monoid's type, and the running totals to its result's."""

    form = "scan"
    monoid: Monoid
    axis: int
    exclusive: bool

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        return shapes(self.operands[0])


@dataclass(frozen=True, eq=False)
class Integral(Operation):
    form = "integral"
    monoid: Monoid
    guarded: tuple[str, Interval, Interval] | None
    """An integer type that must not overflow: its name, its limits, and those of a pixel."""

    @property
    def size_limit(self) -> str | None:
        if not self.guarded or not any(self.guarded[2]):
            return None
        name, limits, pixel = self.guarded
        ends = zip(limits, pixel, strict=True)
        most = min(limit // each for limit, each in ends if limit * each > 0)
        return f"It is for images of at most {most} pixels, whose sums fit {name}."

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        shape = shapes(self.operands[0])
        if self.guarded:
            name, (low, high), (darkest, brightest) = self.guarded
            count = math.prod(map(int, shape[:CHANNEL]))
            if count * darkest < low or count * brightest > high:
                reach = count * (darkest if count * darkest < low else brightest)
                raise ArgumentError(
                    f"integral: the sum of {count:,} pixels could reach {reach:,}, which overflows "
                    f"{name}; leave dtype= out for 64 bits, or ask for a float"
                )
        return shape
