"""The sizes that an export's host chooses, and the conditions that the function puts on them.

Every size starts free. Each time that the function turns out to need more, the need is noted here,
and the call is planned again.
"""

import bisect
import math
from collections import defaultdict
from fractions import Fraction

from tilewise.dtypes import I32, Interval
from tilewise.errors import ArgumentError
from tilewise.ir.expr import Expr
from tilewise.ir.symbolic_int import Formula, formula_of, range_of
from tilewise.ir.traverse import walk
from tilewise.tools.export.collect import ANY_SIZE, ExportBuilder


class FreeSizes:
    def __init__(self, builder: ExportBuilder) -> None:
        self._builder = builder
        self._keys: dict[Expr, object] = {}
        self._made: dict[object, tuple[str, int, Interval]] = {}
        """How each parameter was asked for."""
        self._ties: dict[object, object] = {}
        """For a size that is no parameter, the key of the one that it equals, or its value."""
        self._least: dict[object, int] = {}
        self._primary: set[object] = set()
        self.same: dict[int, int] = {}
        """Formulas that the function needs to equal simpler ones, as in `Shapes`."""

    def size(self, name: str, example: int, is_secondary: bool = False) -> int:
        """An array's extent. Of two that must be equal, one that `is_secondary` gives way."""
        if not is_secondary:
            self._primary.add(("size", name))
        return self.number(("size", name), name, example, ANY_SIZE)

    def number(self, key: object, name: str, example: int, bounds: Interval) -> int:
        if not I32.holds((example, example)):
            raise ArgumentError(f"an export's sizes have 32 bits, and {name} is {example:,}")
        self._made.setdefault(key, (name, example, bounds))
        while key in self._ties:
            key = self._ties[key]
        if isinstance(key, int):
            return key
        name, example, (low, high) = self._made[key]
        bounds = self._least.get(key, max(low, I32.limits[0])), min(high, I32.limits[1])
        variable = self._builder.parameter(key, name, example, bounds=bounds)
        self._keys[variable] = key
        return Formula.of(variable, example)

    def _begin_again(self) -> None:
        self._builder.forget_parameters()
        self.same.clear()

    def _key_of(self, size: int) -> object:
        return self._keys.get(formula_of(size)) if isinstance(size, Formula) else size

    def tie(self, kept: int, tied: int) -> bool:
        """Makes one parameter stand for another, or a constant for it. Returns whether it could."""
        if not isinstance(tied, Formula):
            kept, tied = tied, kept
        first, second = self._key_of(kept), self._key_of(tied)
        if first is None or second is None or first == second or isinstance(second, int):
            return False
        if second in self._primary and first not in self._primary and isinstance(kept, Formula):
            first, second = second, first
        self._ties[second] = first
        self._least.clear()
        self._begin_again()
        return True

    def equate(self, a: int, b: int) -> bool:
        """Requires two sizes to be equal, as they are in the example. Returns whether it is new."""
        if self.tie(a, b):
            return True
        # Replacing only by what is simpler cannot go round in a circle.
        kept, replaced = sorted((a, b), key=_complexity)
        if replaced in self.same or not isinstance(replaced, Formula):
            return False
        kept = self.same.get(kept, kept)
        self.same.update({size: kept for size, to in self.same.items() if to == replaced})
        self.same[replaced] = kept
        return True

    def narrow(self, extent: int) -> bool:
        """Rules out the low values of a parameter that leave `extent` at 0, if there are any.

        What is clamped for their sake, such as `max(height - 2, 0)`, is then a plain polynomial.
        """
        formula = formula_of(extent)
        for variable in (each for each in walk([formula]) if each in self._keys):
            low, example = variable.bounds[0], self._builder.parameters[variable]

            def has_pixels(most: int, variable: Expr = variable) -> bool:
                return range_of(formula, {variable: (variable.bounds[0], most)})[1] > 0

            if count := bisect.bisect_left(range(low, example), True, key=has_pixels):
                self._least[self._keys[variable]] = low + count
                self._begin_again()
                return True
        return False

    @property
    def conditions(self) -> list[tuple[int, str, int]]:
        """The comparisons that the sizes must satisfy."""
        least = ((self.number(key, *self._made[key]), ">=", n) for key, n in self._least.items())
        return [*least, *((size, "==", kept) for size, kept in self.same.items())]


def span_of(number: int) -> Interval:
    """Like `range_of`, but what cancels does: `n - n // 2 * 2` is from 0 to 1."""
    ranges: dict[object, Interval] = {None: (1, 1)}

    def linear(expr: Expr) -> list[tuple[object, Fraction]]:
        """`expr` as a weighted sum of unknowns. A quotient's remainder is one of those."""
        if expr.op == "const":
            return [(None, Fraction(expr.attr))]
        if expr.op == "add":
            return [term for each in expr.args for term in linear(each)]
        if expr.op in ("mul", "quot", "shr") and expr.args[1].op == "const":
            first, by = expr.args[0], expr.args[1].attr
            if expr.op == "mul":
                return [(each, weight * by) for each, weight in linear(first)]
            if expr.op == "shr" or range_of(first)[0] >= 0:
                by = 1 << by if expr.op == "shr" else by
                ranges[first, by] = 0, by - 1
                terms = *linear(first), ((first, by), Fraction(-1))
                return [(each, weight / by) for each, weight in terms]
        ranges[expr] = range_of(expr)
        return [(expr, Fraction(1))]

    weights: dict[object, Fraction] = defaultdict(Fraction)
    for unknown, weight in linear(formula := formula_of(number)):
        weights[unknown] += weight
    ends = [[weight * end for end in ranges[each]] for each, weight in weights.items()]
    low, high = range_of(formula)
    return max(low, math.ceil(sum(map(min, ends)))), min(high, math.floor(sum(map(max, ends))))


def is_settled(a: int, relation: str, b: int) -> bool:
    """Whether a comparison has one outcome at every size."""
    low, high = span_of(a - b)
    return low == high or high < (relation == "<=") or low > -(relation == "<")


def _complexity(size: int) -> int:
    return len(walk([formula_of(size)])) if isinstance(size, Formula) else 0
