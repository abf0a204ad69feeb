"""Materialization: which stages are read from memory, and which are fused into their consumers."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from tilewise.ir import build, graph
from tilewise.ir.expr import Expr
from tilewise.ir.graph import CHANNEL, Access, Image, Shape, copy_of
from tilewise.ir.shapes import Shapes
from tilewise.ir.traverse import in_post_order, redirected, rewrite_stages, walk
from tilewise.schedule.bindings import argument_of, arguments_in
from tilewise.schedule.cost import weight_of
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import stages_behind
from tilewise.schedule.staging import FREE_TO_REPEAT

_Work = Expr | Image

_COST_OF_AN_IMAGE = 16
"""The cost of reading an image from memory or from a tile, in operations a pixel."""
_MOST_REPEATED = 48
"""The operations a pixel that may be recomputed although two kernels have computed them."""


class MaterializedStages:
    """The stages that earlier launches have left in memory."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._arrays: dict[Image, Image] = {}
        self._reads: dict[tuple[Shape, Expr], Expr] = {}
        """The read that replaces a materialized stage's value, on that stage's grid."""
        self._times: Counter[tuple[Shape, _Work]] = Counter()
        """How many operations have computed each node or stage on each grid."""

    def copy(self) -> "MaterializedStages":
        other = copy.copy(self)
        other._arrays, other._reads = dict(self._arrays), dict(self._reads)
        other._times = self._times.copy()
        return other

    def __contains__(self, stage: object) -> bool:
        return stage in self._arrays

    def get(self, image: Image) -> Image:
        """Returns the array that holds `image`, or else `image` itself."""
        return self._arrays.get(image, image)

    def add(self, stage: Image, array: Image) -> None:
        self._arrays[stage], grid = array, self._shapes.grid(stage)
        for channel, value in enumerate(stage.values):
            if value.op not in FREE_TO_REPEAT:
                self._reads[grid, value] = graph.read(Access(array, channel, None), value.dtype)

    def is_on_grid(self, image: Image, grid: Shape) -> bool:
        """Whether `image` has the pixels of `grid`, so that a kernel on `grid` can compute it."""
        return self._shapes(image)[:CHANNEL] == grid[:CHANNEL]

    def can_fuse(self, read: Expr, grid: Shape) -> bool:
        """Whether a stencil kernel on `grid` can compute the image that `read` reads."""
        return read.attr.indexing == "grid" and self.is_on_grid(read.attr.image, grid)

    def holds(self, value: Expr, grid: Shape) -> bool:
        return (grid, value) in self._reads

    def operands(self, part: _Work, grid: Shape) -> Sequence[_Work]:
        if isinstance(part, Image):
            return part.values
        if (grid, part) in self._reads:
            return ()
        image = argument_of(part)
        if isinstance(image, Image) and self.get(image).values and self.can_fuse(part, grid):
            return (*part.args, image)
        return part.args

    def remaining(self, images: Sequence[Image], grid: Shape) -> list[_Work]:
        """The nodes and stages that a kernel on `grid` has still to compute, operands first."""
        return in_post_order(images, lambda part: self.operands(part, grid))

    def rewritten(
        self,
        images: Sequence[Image],
        grid: Shape,
        rule: Callable[[Expr], Expr] = lambda expr: expr,
        became: dict[Expr, Expr] | None = None,
    ) -> tuple[Image, ...]:
        """Copies `images` to read what is materialized, applying `rule` on the way.

        `rule` sees every node except the reads of stages that are still to be computed.
        """
        became = {} if became is None else became
        copies: dict[Image, Image] = {}

        def from_memory(expr: Expr) -> Expr:
            if not expr.is_read:
                return rule(expr)
            image = expr.attr.image
            is_fused = image in copies and self.can_fuse(expr, grid)
            return expr if is_fused else rule(redirected(expr, self.get(image)))

        for part in self.remaining(images, grid):
            if isinstance(part, Image):
                rewrite_stages([part], copies, became, from_memory)
            elif (grid, part) in self._reads:
                became[part] = self._reads[grid, part]
        return tuple(dataclasses.replace(copies[each]) for each in images)

    def worth_materializing(self, images: Sequence[Image], grid: Shape) -> list[_Work]:
        """Records that an operation computes `images`, and returns what to materialize first.

        Without that, each operation along a chain would recompute the whole chain before it.
        """
        parts = [each for each in self.remaining(images, grid) if each not in self._arrays]
        again = {each for each in parts if self._times[grid, each]}
        often = [each for each in again if self._times[grid, each] > 1]
        self._times.update((grid, each) for each in parts)
        if not often:
            return []
        used = (each for part in parts if part not in again for each in self.operands(part, grid))
        last = (self._candidate(each, again, grid) for each in used if each in again)
        worth = [*dict.fromkeys(filter(None, last))]
        return worth if self._cost(often, grid) > _MOST_REPEATED * len(worth) else []

    def deep_stencil(self, images: Sequence[Image], grid: Shape) -> list[_Work]:
        """The one value through which `images` read unstored stages by offset, if there is one."""
        found: dict[_Work, _Work] = {}
        for part in self.remaining(images, grid):
            operands = self.operands(part, grid)
            behind = {found[each] for each in operands if each in found}
            is_tap = isinstance(part, Expr) and part.is_read and part.attr.border
            if len(behind) > 1 or (is_tap and any(isinstance(each, Image) for each in operands)):
                found[part] = part
            elif behind:
                (found[part],) = behind
        last = [*dict.fromkeys(found[each] for each in images if each in found)]
        return last if len(last) == 1 and self._candidate(last[0], set(), grid) else []

    def extends_a_chain(self, stage: Image) -> bool:
        """Whether only one operation has computed `stage`, from a stage that several have."""
        grid = self._shapes.grid(stage)
        behind = (each for each in self.remaining([stage], grid) if isinstance(each, Image))
        return self._times[grid, stage] == 1 and any(self._times[grid, each] > 1 for each in behind)

    def _cost(self, parts: Sequence[_Work], grid: Shape) -> int:
        nodes = [self._reads.get((grid, each), each) for each in parts if isinstance(each, Expr)]
        images = sum(isinstance(each, Image) for each in arguments_in(nodes))
        return sum(map(weight_of, nodes)) + _COST_OF_AN_IMAGE * images

    def _candidate(self, part: _Work, again: set[_Work], grid: Shape) -> _Work | None:
        if isinstance(part, Image):
            return part
        if isinstance(image := argument_of(part), Image) and part.op == "read":
            return image if image in again else None
        is_free = part.op in (*FREE_TO_REPEAT, "table", "loop") or (grid, part) in self._reads
        return None if is_free or part.scopes else part


def uses_positions(images: Iterable[Image]) -> bool:
    """Whether any of `images` uses positions or extents, and so cannot have its axes permuted."""
    nodes = walk(value for image in images for value in image.values)
    return any(each.op in ("position", "extent") for each in nodes)


def is_pointwise(image: Image, may_use_positions: bool = False) -> bool:
    stages = stages_behind([image])
    reads = (read for each in stages.values() for read in each)
    has_halo = any(read.attr.border for read in reads)
    return not has_halo and (may_use_positions or not uses_positions(stages))


def variables_for(array: Image) -> tuple[Expr, ...]:
    """Returns a variable for each channel of a pixel of `array`."""
    dtype = array.dtype
    bounds = None if dtype.is_float else dtype.limits
    names = (f"{array.name}{plane}" for plane in range(array.planes))
    return tuple(build.variable(name, dtype.arithmetic, bounds=bounds) for name in names)


def epilogue_storing(array: Image, like: Group) -> tuple[Group, tuple[Expr, ...]]:
    """Returns an epilogue that only stores to `array`, and its variables."""
    variables = variables_for(array)
    output = Image(array.name, array.dtype, array.channels, variables)
    return Group(like.name, like.rank, (output,), (array,), {}), variables


def prologue_reading(array: Image, like: Group) -> Group:
    return Group(like.name, like.rank, (copy_of(array),), (), {})
