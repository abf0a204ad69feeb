"""The arrays and loops of a function that `tw.map_tiles` runs."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewise.dtypes import I32, DType
from tilewise.errors import LanguageError
from tilewise.ir import build
from tilewise.ir.routine import Element, Name, Parallel, flat_array
from tilewise.language import limits
from tilewise.language.context import Frame, current
from tilewise.language.explicit.arrays import ArrayView, allocate, element_type, extents_of
from tilewise.language.explicit.threads import of_thread
from tilewise.language.python.branches import BROKE, CONTINUED, EXITS, RETURNED
from tilewise.language.python.snapshots import ABSENT, Snapshot
from tilewise.language.python.syntax import name_of_item
from tilewise.language.values import concrete


class TileArray(ArrayView):
    """Its element has one index, into the flat array. Indices are clamped to their axes."""

    @classmethod
    def new(cls, shape: Sequence[int], dtype: DType, name: str = "") -> "TileArray":
        limits.TILE_ELEMENTS.check(math.prod(shape))
        array = flat_array(name, dtype, math.prod(shape))
        return cls(Element(array, (build.const(0),)), tuple(shape))

    def part(self, index: Any) -> "TileArray":
        inner = super().part(index)
        place, *indices = inner.element.indices
        for axis, each in enumerate(indices):
            inside = build.clamp(each, 0, min(self.shape[axis] - 1, each.dtype.limits[1]))
            stride = math.prod(self.shape[axis + 1 :])
            place = build.add(place, build.mul(build.cast(inside, I32), stride))
        if inner.ndim:  # so that a loop over the rest does not work it out again and again
            current().record(Name("$start", place))
        return TileArray(Element(self.element.array, (place,)), inner.shape)

    def writable_part(self, index: Any) -> ArrayView:
        if current().tile != "parallel":
            raise LanguageError(
                f"{self.name} is shared by the whole tile, and is written only inside "
                "`for ... in tw.parallel(...)`; for work that cannot be shared, use tw.parallel(1)"
            )
        return self.part(index)

    def reshape(self, *shape: Any) -> "TileArray":
        """The same elements in another shape, as in NumPy."""
        given = [*map(int, shape[0] if isinstance(shape[0], tuple | list) else shape)]
        rest = math.prod(each for each in given if each != -1) or 1
        extents = tuple(self.size // rest if each == -1 else each for each in given)
        if math.prod(extents) != self.size or min(extents) < 1 or given.count(-1) > 1:
            raise LanguageError(f"{self.name} has shape {self.shape}, and cannot take {(*given,)}")
        return TileArray(self.element, extents)


def local(shape: Any, dtype: Any = float) -> Any:
    """An array for indices known only at run time. It starts unset.

    In a kernel it is the thread's own. In a function that `tw.map_tiles` runs, it is the tile's.
    """
    if current().tile == "parallel":
        raise LanguageError("make tw.local arrays before the tw.parallel loop, with an axis for it")
    if current().tile:
        return TileArray.new(extents_of(shape, "thread"), element_type(dtype))
    return allocate(shape, dtype, "thread")


@dataclass(frozen=True)
class ParallelRange:
    extents: tuple[int, ...]

    def __iter__(self) -> Iterator[Any]:
        raise LanguageError(
            "tw.parallel works only in a `for` statement, in a function whose source can be read"
        )


def parallel(*extents: Any) -> Any:
    """Loops over a `range`, or every combination of several, in no order and many at a time.

    It belongs in a function that `tw.map_tiles` runs. No iteration may touch an element that
    another writes, except with atomics. All are done before the code after the loop starts.
    """
    if current().tile != "whole":
        raise LanguageError(
            "tw.parallel loops do not nest; give one loop several extents, or use range() inside"
            if current().tile
            else "tw.parallel has a meaning only in a function that tw.map_tiles runs"
        )
    known = concrete(extents, "the extents of tw.parallel must be known while compiling")
    if not known or not all(
        isinstance(each, numbers.Integral) and int(each) >= 0 for each in known
    ):
        raise LanguageError(f"tw.parallel takes one or more whole numbers, not {extents!r}")
    limits.TILE_ELEMENTS.check(math.prod(known))
    return ParallelRange(tuple(map(int, known)))


def run_parallel(
    frame: Frame, site: Hashable, items: ParallelRange, body: Callable[[Any], None]
) -> None:
    trace, extents = current(), items.extents
    if 0 in extents:
        return
    parallel(*extents)  # it may have been made outside the loop that this one is in
    names = name_of_item(site).strip("()").split(", ")
    names = names if len(names) == len(extents) else ["i"] * len(extents)
    indices = tuple(
        build.variable(name, I32, 1, (0, extent - 1)) if extent > 1 else build.const(0)
        for name, extent in zip(names, extents, strict=True)
    )
    step, before = Parallel(indices, []), Snapshot()
    frame.variables.update(dict.fromkeys(EXITS, False))
    with trace.having(steps=step.body, tile="parallel", rolling=trace.rolling + 1):
        values = tuple(map(of_thread, indices))
        body(values if values[1:] else values[0])
    if any(frame.variables[flag] is not False for flag in (BROKE, RETURNED)):
        raise LanguageError("a tw.parallel loop has no order, and so no `break` or `return`")
    frame.variables[CONTINUED] = False
    changes = [slot for slot in before.changes(before.now()) if slot.key not in EXITS]
    before.restore()
    for slot in changes:
        error = LanguageError(
            f"{before.name_of(slot)} is set in a tw.parallel loop, where each iteration has its "
            "own; to keep a value, write it to a tw.local array"
        )
        if slot.container not in before.frames:
            raise error
        before.write(slot, ABSENT)
        before.frames[slot.container].missing[slot.key] = error
    trace.record(step)
