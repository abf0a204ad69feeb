"""What the CPU's and the GPU's sweeps share: the parts of the group, and the band in hand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewise.dtypes import I32, DType
from tilewise.ir import build, stages
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Let, Parameter
from tilewise.ir.stages import Access, Image
from tilewise.ir.sweeps import Neighbour
from tilewise.ir.traverse import walk
from tilewise.lower.blocks import enter_layer
from tilewise.lower.builder import Builder
from tilewise.lower.direct import Planes
from tilewise.lower.signature import Signature
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import Halo

BAND = build.variable("band", I32, bounds=(0, I32.limits[1] // 2))
SIZES = tuple(
    build.variable(name, I32, bounds=(0, I32.limits[1] // 2))
    for name in ("band_rows", "tile_width", "tile_margin")
)
"""A `schedule.sweep.Bands`."""


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A sweep down the rows of a direct group.

    The group's outputs are those to store, and then three runs of `carries`: the rows that are
    carried, those before the first, and what lies outside them. Its targets go with the first two.
    A carried row's target is two rows high: a band reads one and writes the other, and the last
    band writes row 0.
    """

    group: Group
    carries: int
    above: Mapping[Expr, Neighbour]
    reverse: bool

    @property
    def stored(self) -> int:
        return len(self.group.targets) - self.carries

    @property
    def edges(self) -> tuple[Image, ...]:
        return self.group.targets[self.stored :]

    def part(self, outputs: Sequence[Image], targets: Sequence[Image] = ()) -> Group:
        group = self.group
        return Group(group.name, group.rank, tuple(outputs), tuple(targets), group.names)

    @cached_property
    def body(self) -> Group:
        """Its values are those to store, then those to carry."""
        group = self.group
        return self.part(group.outputs[: len(group.targets)], group.targets[: self.stored])

    @cached_property
    def firsts(self) -> Group:
        return self.part(self.group.outputs[-2 * self.carries : -self.carries])

    @cached_property
    def outsides(self) -> Group:
        return self.part(self.group.outputs[-self.carries :])

    @cached_property
    def handed_on(self) -> Group:
        """Reads the row that the band before left."""
        return self.part([self._with(edge, stages.read) for edge in self.edges])

    def storing(self, targets: Sequence[Image]) -> Group:
        """A group whose only use is `DirectBlock.stores`."""
        return self.part([self._with(t, lambda _, dtype: build.const(0)) for t in targets], targets)

    @staticmethod
    def _with(array: Image, value: Callable[[Access, DType], Expr]) -> Image:
        values = (value(Access(array, c, None), array.dtype) for c in range(array.planes))
        return Image(array.name, array.dtype, array.channels, tuple(values))

    @cached_property
    def neighbours(self) -> dict[Expr, Neighbour]:
        """Those that the body uses."""
        return {e: self.above[e] for e in walk(self.body.phases[0].values) if e in self.above}

    @property
    def reach(self) -> Halo:
        offsets = [0, *(each.offset for each in self.neighbours.values())]
        return Halo(0, 0, -min(offsets), max(offsets))

    @property
    def text(self) -> str:
        return f"{self.carries} {self.reverse} {[*self.neighbours.values()]}\n{self.group.text}"


def parameters_of(signature: Signature) -> tuple[Parameter, ...]:
    return (*signature.sources, BAND, *signature.sizes, *SIZES)


def settled(builder: Builder, values: Planes, names: Mapping[Expr, str]) -> Planes:
    """Variables that hold `values`, which are computed together so that they share their work."""
    held = {
        value: build.variable(names.get(value, "value"), value.dtype, value.lanes, value.bounds)
        for plane in values
        for value in plane
    }
    others = {expr: name for expr, name in names.items() if expr not in held}
    builder.add(*(Let(variable, value) for value, variable in held.items()), names=others)
    return [[held[value] for value in plane] for plane in values]


class Band:
    """Where a tile lies."""

    def __init__(
        self, builder: Builder, signature: Signature, reverse: bool, tile: Expr, layer: Expr
    ) -> None:
        self._height, self._reverse = signature.height, reverse
        band, rows, width, margin = (build.cast(e, signature.index) for e in (BAND, *SIZES))
        self.layer = enter_layer(builder, signature, layer)
        self.left = builder.let("left", build.mul(tile, width))
        right = build.minimum(build.add(self.left, width), signature.row_length)
        self.right = builder.let("right", right)
        self.origin = builder.let("origin", build.sub(self.left, margin))
        self._done = builder.let("rows_done", build.mul(band, rows))
        to_do = build.sub(signature.height, self._done)
        self.rows = builder.let("rows", build.minimum(to_do, rows))
        self.is_first = build.eq(BAND, 0)
        later = build.quot(build.sub(to_do, 1), build.maximum(rows, 1))
        self.writes = builder.let("edge_row", build.bit_and(later, 1))
        self.reads = build.bit_xor(self.writes, 1)

    def row(self, number: Expr | int) -> Expr:
        """The image's row that the band takes `number`th."""
        done = build.add(self._done, number)
        return build.sub(build.sub(self._height, 1), done) if self._reverse else done
