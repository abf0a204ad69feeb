"""`tw.map_tiles`: a routine that runs once for each tile, in arrays of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tilewise.dtypes import BOOL
from tilewise.ir import routine
from tilewise.ir.expr import Expr
from tilewise.ir.routine import Array, Step
from tilewise.ir.stages import Border, Image, Operation, Shape
from tilewise.ir.text import describe

Extents = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TileMap(Operation):
    """Its first operand has one plane. A second has a value for each of `leaves`."""

    form = "tile_map"

    name: str
    tile: Extents
    """In depth, rows and columns."""
    halo: tuple[tuple[int, int], ...]
    """Before and after, on those axes."""
    border: Border
    given: Array
    """Holds the tile and its halo at the start. Every array of the routine is flat."""
    returned: Array
    body: list[Step]
    leaves: dict[Expr, Expr]
    """As for `StateUpdate`: the numbers and tables that the function captured."""

    def shape_of(self, result: Image, shapes: Callable[[Image], Shape]) -> Shape:
        return shapes(self.operands[0])

    @property
    def padded(self) -> Extents:
        return tuple(size + sum(halo) for size, halo in zip(self.tile, self.halo, strict=True))

    @cached_property
    def lifetimes(self) -> dict[Array, range]:
        """The outermost steps during which each array holds something."""
        found = {self.given: range(-1, 0)}
        for place, outer in enumerate(self.body):
            for step in routine.steps([outer]):
                if element := getattr(step, "element", None):
                    first = found.get(element.array, range(place, place)).start
                    found[element.array] = range(first, place + 1)
        end = len(self.body)
        found[self.returned] = range(found.get(self.returned, range(end, end)).start, end + 1)
        return found

    @cached_property
    def text(self) -> str:
        """Equal texts mean equal routines, in any process."""
        labels = {a: f"{n}[{a.length}]{a.dtype}" for n, a in enumerate(self.lifetimes)}
        values = (*self.leaves, *routine.expressions(self.body))
        heading = f"{self.tile} {self.halo} {self.border} {labels[self.returned]}"
        outline = routine.outline([self.given, self.body], labels)
        return f"{heading}\n{outline}\n{describe([Image(self.name, BOOL, None, values)])}"
