"""What the CPU's and the GPU's sweeps and backtracking share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewise.dtypes import I32, I64, DType
from tilewise.ir import build, graph, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Access, Image
from tilewise.ir.kernel import Assign, Let, Store
from tilewise.ir.operations import Neighbour
from tilewise.ir.traverse import walk
from tilewise.lower.blocks import Planes, enter_layer
from tilewise.lower.builder import Builder
from tilewise.lower.signature import Signature
from tilewise.ops.sweep.trace import LAST_ROW
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import Halo

BAND = build.variable("band", I32, bounds=(0, I32.limits[1] // 2))
SIZES = tuple(
    build.variable(name, I32, bounds=(0, I32.limits[1] // 2))
    for name in ("band_rows", "tile_width", "tile_margin")
)
"""The parameters that take the fields of `Bands`."""


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A sweep down the rows of a single-phase group.

    The group's outputs are those to store, and then three runs of `carries`: the rows that are
    carried, those before the first, and what lies outside them. Its destinations go with the first
    two. A carried row's destination is two rows high: a band reads one and writes the other, and
    the last band writes row 0.
    """

    group: Group
    carries: int
    above: Mapping[Expr, Neighbour]
    reverse: bool

    @property
    def stored(self) -> int:
        return len(self.group.destinations) - self.carries

    @property
    def edges(self) -> tuple[Image, ...]:
        return self.group.destinations[self.stored :]

    def part(self, outputs: Sequence[Image], destinations: Sequence[Image] = ()) -> Group:
        return replace(self.group, outputs=tuple(outputs), destinations=tuple(destinations))

    @cached_property
    def body(self) -> Group:
        """The group that computes a row: the values to store, and then those to carry."""
        group = self.group
        return self.part(
            group.outputs[: len(group.destinations)], group.destinations[: self.stored]
        )

    @cached_property
    def firsts(self) -> Group:
        return self.part(self.group.outputs[-2 * self.carries : -self.carries])

    @cached_property
    def outsides(self) -> Group:
        return self.part(self.group.outputs[-self.carries :])

    @cached_property
    def handed_on(self) -> Group:
        """The group that reads the last row of the band before."""
        return self.part([self._with(edge, graph.read) for edge in self.edges])

    def storing(self, destinations: Sequence[Image]) -> Group:
        """Returns a group whose only use is `SinglePhaseBlock.stores`."""
        return self.part(
            [self._with(t, lambda _, dtype: build.const(0)) for t in destinations], destinations
        )

    @staticmethod
    def _with(array: Image, value: Callable[[Access, DType], Expr]) -> Image:
        values = (value(Access(array, c, None), array.dtype) for c in range(array.planes))
        return Image(array.name, array.dtype, array.channels, tuple(values))

    @cached_property
    def neighbours(self) -> dict[Expr, Neighbour]:
        """The values of the previous row that the body uses."""
        return {e: self.above[e] for e in walk(self.body.phases[0].values) if e in self.above}

    @property
    def loads(self) -> list[Expr]:
        """The body's reads that can be loaded before their row is computed."""
        return [read for read in self.body.phases[0].array_reads if not read.scopes]

    @property
    def carried_names(self) -> list[str]:
        return [each.name.removesuffix(LAST_ROW) for each in self.edges]

    @property
    def reach(self) -> Halo:
        offsets = [0, *(each.offset for each in self.neighbours.values())]
        return Halo(0, 0, -min(offsets), max(offsets))

    @property
    def text(self) -> str:
        return f"{self.carries} {self.reverse} {[*self.neighbours.values()]}\n{self.group.text}"


def let_planes(builder: Builder, values: Planes, names: Mapping[Expr, str]) -> Planes:
    """Binds `values` to variables, computing them together so that they share their work."""
    held = {
        value: build.variable(names.get(value, "value"), value.dtype, value.lanes, value.bounds)
        for plane in values
        for value in plane
    }
    others = {expr: name for expr, name in names.items() if expr not in held}
    builder.add(*(Let(variable, value) for value, variable in held.items()), names=others)
    return [[held[value] for value in plane] for plane in values]


class Band:
    """The position of one tile of the current band."""

    def __init__(
        self,
        builder: Builder,
        signature: Signature,
        reverse: bool,
        tile: Expr,
        layer: Expr,
        sizes: Sequence[Expr] = (BAND, *SIZES),
    ) -> None:
        """`sizes` are the band's number, and the fields of `Bands`."""
        self._height, self._reverse = signature.height, reverse
        band, rows, width, margin = (build.cast(e, signature.index) for e in sizes)
        self.layer = enter_layer(builder, signature, layer)
        self.left = builder.let("left", build.mul(tile, width))
        right = build.minimum(build.add(self.left, width), signature.row_length)
        self.right = builder.let("right", right)
        self.origin = builder.let("origin", build.sub(self.left, margin))
        self._done = builder.let("rows_done", build.mul(band, rows))
        to_do = builder.let("rows_to_do", build.sub(signature.height, self._done))
        self.rows = builder.let("rows", build.minimum(to_do, rows))
        self.is_first = build.eq(sizes[0], 0)
        later = build.quot(build.sub(to_do, 1), build.maximum(rows, 1))
        self._later = build.const(0, later.dtype) if rows is signature.height else later

    def edge_rows(self, builder: Builder) -> tuple[Expr, Expr]:
        """The row of the edges that the band reads, and the one that it writes."""
        writes = builder.let("edge_row", build.bit_and(self._later, 1))
        return build.bit_xor(writes, 1), writes

    def row(self, number: Expr | int) -> Expr:
        """The image's row that the band takes `number`th."""
        done = build.add(self._done, number)
        return build.sub(build.sub(self._height, 1), done) if self._reverse else done


class Backtracker:
    """Emits the steps of backtracking. Rows are counted from the one at which the path ends."""

    def __init__(self, builder: Builder, signature: Signature, layer: Expr, reverse: bool) -> None:
        self.builder, self.signature, self._reverse = builder, signature, reverse
        self.layer = enter_layer(builder, signature, layer)

    def index(self, image: Image, y: Expr, x: Expr | int) -> Expr:
        array = self.signature.arrays[image]
        start = build.add(self.layer.starts[image], build.mul(self.layer.depth, array.depth))
        return build.add(build.add(start, build.mul(y, array.row)), build.mul(array.column, x))

    def load(self, image: Image, y: Expr, x: Expr) -> Expr:
        element = kernel.load(self.signature.arrays[image].buffer, self.index(image, y, x))
        return build.cast(element, element.dtype.arithmetic)

    def store(self, image: Image, y: Expr, x: Expr | int, column: Expr) -> None:
        buffer = self.signature.arrays[image].buffer
        self.builder.add(Store(buffer, self.index(image, y, x), build.cast(column, buffer.dtype)))

    def _row(self, number: Expr | int) -> Expr:
        last = build.sub(self.signature.height, 1)
        return build.as_expr(number, last.dtype) if self._reverse else build.sub(last, number)

    def candidate(self, costs: Sequence[Image], x: Expr) -> list[Expr]:
        """Returns the key by which the path's end is chosen: the costs, and then the column."""
        return [*(self.load(cost, self._row(0), x) for cost in costs), x]

    def keep_least(self, best: Sequence[Expr], other: Sequence[Expr], is_later: bool) -> None:
        """Assigns `other` to `best` if it is less, as tuples compare, with NaN after numbers.

        If its column `is_later`, that need not be compared.
        """
        let = self.builder.let
        other = [*map(let, _key_names("other", len(other)), other)]
        is_less = build.FALSE if is_later else build.lt(other[-1], best[-1])
        for a, b in reversed(list(zip(other[:-1], best[:-1], strict=True))):
            if is_less is build.FALSE:
                is_less = _precedes(a, b, build.isnan(a), build.isnan(b))
                continue
            nans = let("other_is_nan", build.isnan(a)), let("best_is_nan", build.isnan(b))
            is_tied = let("is_tied", build.bit_or(build.eq(a, b), build.bit_and(*nans)))
            is_better = let("is_better", _precedes(a, b, *nans))
            is_less = build.bit_or(is_better, build.bit_and(is_tied, is_less))
        with self.builder.when(is_less):
            self.builder.add(*map(Assign, best, other))

    def least(self, costs: Sequence[Image], start: Expr, stride: Expr) -> list[Expr]:
        """Returns the best of every `stride`th column from `start`; if none, the last column."""
        builder, width = self.builder, self.signature.width
        first = builder.let("first_column", build.minimum(start, build.sub(width, 1)))
        key = self.candidate(costs, first)
        best = [*map(builder.mutable, _key_names("best", len(key)), key)]
        with builder.loop("x", build.add(start, stride), width, stride) as x:
            self.keep_least(best, self.candidate(costs, x), is_later=True)
        return best

    def follow(
        self, steps: Image, column: Expr, start: Expr, stop: Expr, path: Image | None = None
    ) -> None:
        """Moves the variable `column` from row `start` to `stop`, and records it in `path`."""
        builder, last = self.builder, build.sub(self.signature.width, 1)
        with builder.loop("row", start, stop) as row:
            y = builder.let("y", self._row(row))
            if path is not None:
                self.store(path, y, 0, column)
            step = self.load(steps, y, column)
            # Bounded first, so that the sum cannot overflow.
            far = (I32 if column.dtype is I32 or step.dtype.size == 4 else I64).limits[1] // 2
            step = build.cast(build.clamp(step, max(-far, step.dtype.limits[0]), far), column.dtype)
            builder.add(Assign(column, build.clamp(build.add(column, step), 0, last)))


def _key_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_cost"] * (count - 1) + [f"{prefix}_column"]


def _precedes(a: Expr, b: Expr, a_is_nan: Expr, b_is_nan: Expr) -> Expr:
    return build.bit_or(build.lt(a, b), build.bit_and(b_is_nan, build.invert(a_is_nan)))
