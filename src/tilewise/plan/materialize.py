"""The stages that earlier launches have left in memory, and the work that is left without them.

Rewriting stages of one grid to read from memory whatever is there, or has another grid.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tilewise.errors import ArgumentError
from tilewise.ir import build, graph
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import CHANNEL, Access, Graph, Image, Shape, Table, Uniform, copy_of
from tilewise.ir.shapes import Shapes
from tilewise.ir.traverse import in_post_order, redirected, rewrite_stages
from tilewise.plan.placements import packed
from tilewise.schedule.bindings import argument_of, arguments_in
from tilewise.schedule.cost import weight_of
from tilewise.schedule.staging import FREE_TO_REPEAT

if TYPE_CHECKING:
    from tilewise.plan.planner import Planner

Part = Expr | Image

_COST_OF_AN_IMAGE = 16
"""In operations a pixel, for reading it from memory or from a tile."""
_MOST_REPEATED = 48
"""Operations a pixel, that an operation may do although two others have done them already."""


class Stored:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._arrays: dict[Image, Image] = {}
        self._reads: dict[tuple[Shape, Expr], Expr] = {}
        """What to read in place of a stored stage's value, on that stage's grid."""
        self._times: Counter[tuple[Shape, Part]] = Counter()
        """How many operations have computed it on that grid."""

    def copy(self) -> "Stored":
        other = copy.copy(self)
        other._arrays, other._reads = dict(self._arrays), dict(self._reads)
        other._times = self._times.copy()
        return other

    def __contains__(self, stage: object) -> bool:
        return stage in self._arrays

    def get(self, image: Image) -> Image:
        """The array that holds it, or else the image itself."""
        return self._arrays.get(image, image)

    def add(self, stage: Image, array: Image) -> None:
        self._arrays[stage], grid = array, self._shapes.grid(stage)
        for channel, value in enumerate(stage.values):
            if value.op not in FREE_TO_REPEAT:
                self._reads[grid, value] = graph.read(Access(array, channel, None), value.dtype)

    def is_near(self, image: Image, grid: Shape) -> bool:
        """Whether its pixels are those of `grid`, so that a kernel on that can compute it."""
        return self._shapes(image)[:CHANNEL] == grid[:CHANNEL]

    def _operands(self, part: Part, grid: Shape) -> Sequence[Part]:
        if isinstance(part, Image):
            return part.values
        if (grid, part) in self._reads:
            return ()
        image = argument_of(part)
        if isinstance(image, Image) and self.get(image).values and self.is_near(image, grid):
            return (*part.args, image)
        return part.args

    def left_of(self, images: Sequence[Image], grid: Shape) -> list[Part]:
        """The nodes and stages that a kernel on `grid` has still to compute, operands first."""
        return in_post_order(images, lambda part: self._operands(part, grid))

    def rewritten(
        self,
        images: Sequence[Image],
        grid: Shape,
        rule: Callable[[Expr], Expr] = lambda expr: expr,
        became: dict[Expr, Expr] | None = None,
    ) -> tuple[Image, ...]:
        """Stages like `images` that read what is stored. `rule` sees all but reads of the rest."""
        became = {} if became is None else became
        copies: dict[Image, Image] = {}

        def from_memory(expr: Expr) -> Expr:
            if not expr.is_read:
                return rule(expr)
            image = expr.attr.image
            return expr if image in copies else rule(redirected(expr, self.get(image)))

        for part in self.left_of(images, grid):
            if isinstance(part, Image):
                rewrite_stages([part], copies, became, from_memory)
            elif (grid, part) in self._reads:
                became[part] = self._reads[grid, part]
        return tuple(dataclasses.replace(copies[each]) for each in images)

    def worth_storing(self, images: Sequence[Image], grid: Shape) -> list[Part]:
        """Notes that an operation computes `images`, and gives the parts to store before it does.

        Without these, each operation along a chain would compute the whole chain before it.
        """
        parts = [each for each in self.left_of(images, grid) if each not in self._arrays]
        again = {each for each in parts if self._times[grid, each]}
        often = [each for each in again if self._times[grid, each] > 1]
        self._times.update((grid, each) for each in parts)
        used = (each for part in parts if part not in again for each in self._operands(part, grid))
        last = (self._to_store(each, again, grid) for each in used if each in again)
        worth = [*dict.fromkeys(filter(None, last))]
        return worth if self._cost(often, grid) > _MOST_REPEATED * len(worth) else []

    def extends_a_chain(self, stage: Image) -> bool:
        """Whether one operation alone has computed it, from a stage that others computed too."""
        grid = self._shapes.grid(stage)
        behind = (each for each in self.left_of([stage], grid) if isinstance(each, Image))
        return self._times[grid, stage] == 1 and any(self._times[grid, each] > 1 for each in behind)

    def _cost(self, parts: Sequence[Part], grid: Shape) -> int:
        nodes = [self._reads.get((grid, each), each) for each in parts if isinstance(each, Expr)]
        images = sum(isinstance(each, Image) for each in arguments_in(nodes))
        return sum(map(weight_of, nodes)) + _COST_OF_AN_IMAGE * images

    def _to_store(self, part: Part, again: set[Part], grid: Shape) -> Part | None:
        if isinstance(part, Image):
            return part
        if isinstance(image := argument_of(part), Image) and part.op == "read":
            return image if image in again else None
        is_free = part.op in (*FREE_TO_REPEAT, "table", "loop") or (grid, part) in self._reads
        return None if is_free or part.scopes else part


class Reading:
    def __init__(self, planner: "Planner", grid: Shape) -> None:
        self._planner, self._shapes, self._grid = planner, planner.shapes, grid
        self._numbers: dict[Image, Table] = {}

    def graph_of(self, images: Sequence[Image]) -> Graph:
        graph, became = self._planner.graph, dict[Expr, Expr]()
        stages = [each if each.values else copy_of(each) for each in images]
        outputs = self._planner.stored.rewritten(stages, self._grid, self._rule, became)
        names = {new: graph.names[old] for old, new in became.items() if old in graph.names}
        return dataclasses.replace(graph, outputs=outputs, names=names)

    def _rule(self, expr: Expr) -> Expr:
        if expr.is_read:
            return self._read(expr)
        if expr.op == "table" and expr.attr.image:
            self._fill(expr.attr)
        elif expr.op == "extent":
            axis = expr.attr.number
            extent = self._shapes.like(expr.attr.like)[axis]
            if extent != self._grid[axis]:
                return self._planner.number(Uniform("extent", expr.dtype, expr.bounds), extent)
        return expr

    def _read(self, read: Expr) -> Expr:
        planner, access = self._planner, read.attr
        source = planner.array(access.image)
        is_one_pixel = all(extent == 1 for extent in self._shapes.grid(source))
        is_near = planner.stored.is_near(source, self._grid)
        if is_one_pixel and not is_near and not access.border and self._is_packed(source):
            return node("table", read.dtype, (build.const(access.channel),), self._pixel(source))
        return redirected(read, source)

    def _is_packed(self, array: Image, axes: Sequence[int] = (CHANNEL,)) -> bool:
        placement = self._planner.placement(array)
        return placement[:2] == packed(placement.shape, axes)[0][:2]

    def _pixel(self, array: Image) -> Table:
        """One pixel is read as a table, whose elements are the same for all lanes."""
        if array not in self._numbers:
            table = Table(array.name, array.dtype, (build.const(array.planes),), by_value=False)
            self._numbers[array] = table
            self._planner.alias_table(table, array)
        return self._numbers[array]

    def _fill(self, table: Table) -> None:
        planner, image = self._planner, table.image
        assert image is not None
        if planner.has_buffer(table):
            return
        if 0 in self._shapes(image):
            raise ArgumentError(
                f"the table {table.name} is empty: its shape is {self._shapes.in_order(image)}"
            )
        array = planner.stored.get(image)
        if not (
            planner.has_buffer(array)
            and array.dtype is table.dtype
            and self._is_packed(array, table.axes)
        ):
            grid = self._shapes.grid(image)
            array = planner.temporary(table.name, table.dtype, image.channels, grid, table.axes)
            planner.store([image], [array])
        planner.alias_table(table, array)
