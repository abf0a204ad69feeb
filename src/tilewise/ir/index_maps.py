"""Index maps: the positions of reads that are `(scale * position + offset) // divisor`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewise.dtypes import BOOL
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import COLUMN, ROW
from tilewise.ir.traverse import loop_parts, rewrite, union_of, walk

DATA = "data"
"""The dependency of a value that may differ between pixels in a way that only the run shows."""
SIZE = "size"
"""The dependency on an image's extent."""
_WIDEST_WINDOW = 1 << 13


class Dependencies:
    """Called with a node, gives what it depends on.

    That is any of: the axes of positions, `Uniform`s, `Table`s, the variables of the loops round
    it, `SIZE` and `DATA`.
    """

    def __init__(self, roots: Iterable[Expr]) -> None:
        self.loops = {e.attr.index: e for e in walk(roots) if e.op == "loop"}
        """Each loop behind `roots`, by its index."""
        self.carried = {each for loop in self.loops.values() for each in loop.attr.carried}
        self._found: dict[Expr, frozenset[object]] = {}

    def __call__(self, expr: Expr) -> frozenset[object]:
        if expr not in self._found:
            for each in walk([expr], self._found):
                self._found[each] = self._of(each)
        return self._found[expr]

    def _of(self, expr: Expr) -> frozenset[object]:
        found = union_of([self._found[each] for each in expr.args])
        match expr.op:
            case "position":
                return frozenset([expr.attr.number])
            case "extent":
                return frozenset([SIZE])
            case "uniform" | "table":
                return found | {expr.attr}
            case "var":
                return frozenset([expr if expr in self.loops or expr in self.carried else DATA])
            case "read" | "read_at" | "rank":
                return found | {DATA}
            case "loop":
                ends_early = loop_parts(expr)[1] is not build.TRUE
                found -= {expr.attr.index, *expr.attr.carried}
                return found | {DATA} if ends_early else found
        return found

    def is_irregular(self, expr: Expr) -> bool:
        """Whether `expr` depends on more of a pixel than its position."""
        return DATA in self(expr) or not self.carried.isdisjoint(self(expr))

    def follows_only(self, expr: Expr, axis: int) -> bool:
        """Whether `expr` is the same for all the pixels of a plane that agree on `axis`."""
        return not self.is_irregular(expr) and self(expr) & {ROW, COLUMN} <= {axis}


class IndexMap(NamedTuple):
    """`(scale * position + base + local) // divisor`, in the type of `base` and `local`."""

    scale: int
    base: Expr
    """The part of the offset that is the same throughout a plane."""
    local: Expr
    """The part that is a constant, or follows from loop indices, and so has a known range."""
    divisor: int = 1

    def times(self, factor: int) -> "IndexMap":
        base, local = build.mul(self.base, factor), build.mul(self.local, factor)
        return IndexMap(self.scale * factor, base, local, self.divisor)

    @property
    def is_shift(self) -> bool:
        return self.scale == self.divisor == 1


def index_map(index: Expr, axis: int, depends: Dependencies) -> IndexMap | None:
    """`index` as a map of the position on `axis`, if it is one."""
    zero = build.const(0, index.dtype)

    def parsed(expr: Expr) -> IndexMap | None:
        on = depends(expr)
        if on <= depends.loops.keys():
            return IndexMap(0, zero, build.cast(expr, index.dtype))
        if axis not in on and not expr.scopes:
            base, constant = build.split_constant(build.cast(expr, index.dtype))
            return IndexMap(0, base or zero, build.const(constant, index.dtype))
        if expr.op == "position":
            return IndexMap(1, zero, zero)
        if quotient := _as_quotient(expr):
            inner = parsed(quotient[0])
            return inner and inner._replace(divisor=inner.divisor * quotient[1])
        if (
            expr.op not in ("cast", "neg", "add", "sub", "mul", "shl")
            or expr.args[0].dtype.is_float
        ):
            return None
        first, second = parsed(expr.args[0]), expr.args[-1]
        if first is None or expr.op == "cast":
            return first if expr.dtype.holds(second.bounds) else None
        if expr.op in ("add", "sub"):
            other = parsed(second)
            if other is None or (expr.op == "sub" and other.divisor > 1):
                return None
            return _sum(first, other.times(-1) if expr.op == "sub" else other)
        if first.divisor > 1 or (expr.op != "neg" and second.op != "const"):
            return None
        if expr.op == "neg":
            return first.times(-1)
        return first.times(second.attr if expr.op == "mul" else 1 << second.attr)

    is_signed = all(each.dtype.kind != "u" for each in walk([index]) if axis in depends(each))
    found = parsed(index) if is_signed and depends.follows_only(index, axis) else None
    return (
        found if found and found.local.bounds[1] - found.local.bounds[0] < _WIDEST_WINDOW else None
    )


def _as_quotient(expr: Expr) -> tuple[Expr, int] | None:
    """The dividend and divisor, if `expr` is a floor division by a positive constant."""
    division = expr.args[0] if expr.op == "sub" else expr
    if division.op not in ("quot", "shr") or division.args[1].op != "const":
        return None
    dividend, by = division.args
    divisor = 1 << by.attr if division.op == "shr" else by.attr
    is_floor = 0 < divisor < _WIDEST_WINDOW and build.floor_divmod(dividend, divisor)[0] is expr
    return (dividend, divisor) if is_floor else None


def _sum(first: IndexMap, second: IndexMap) -> IndexMap | None:
    first, second = sorted((first, second), key=lambda each: -each.divisor)
    if second.divisor > 1:
        return None
    second = second.times(first.divisor)
    base, local = build.add(first.base, second.base), build.add(first.local, second.local)
    return IndexMap(first.scale + second.scale, base, local, first.divisor)


def instance_of(
    values: Sequence[Expr], rule: Callable[[Expr], Expr], became: dict[Expr, Expr]
) -> tuple[Expr, ...]:
    """Like `rewrite`, with new variables for the loops, so that instances can stand together."""
    renewed = {}
    for loop in (each.attr for each in walk(values, became) if each.op == "loop"):
        scope = object()
        for each in (loop.index, *loop.carried):
            became[each] = node(
                "var", each.dtype, attr=replace(each.attr, scope=scope), lanes=each.lanes
            )
        carried = tuple(became[each] for each in loop.carried)
        renewed[loop] = replace(loop, index=became[loop.index], carried=carried)

    def renew(expr: Expr) -> Expr:
        if expr.op == "loop":
            return node("loop", BOOL, expr.args, renewed[expr.attr], lanes=1)
        return rule(expr)

    return rewrite(values, renew, became)
