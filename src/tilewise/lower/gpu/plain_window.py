"""An export's sliding window: a thread loads a column once, for a run of pixels down it.

Left to the target's compiler, the pixels share their loads only if it unrolls both loops, and it
gives up when each load maps a border.
"""

from collections.abc import Callable, Sequence

from tilewise.dtypes import F32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import ROW, Access, Image
from tilewise.ir.traverse import walk
from tilewise.lower.builder import Builder
from tilewise.schedule.groups import Phase
from tilewise.schedule.halos import halo_of, leaves_plane, union

_LONGEST = 32
"""The most rows beside a pixel's own. More would not stay in registers."""
_LANES = 4


def sliding_reads(reads: Sequence[Expr]) -> list[list[Expr]]:
    """The reads of each array that a loop walks down a column, and that is read no other way."""
    by_image: dict[Image, list[Expr]] = {}
    for each in reads:
        by_image.setdefault(each.attr.image, []).append(each)
    return [*filter(_can_slide, by_image.values())]


def _can_slide(reads: Sequence[Expr]) -> bool:
    halo = union(map(halo_of, reads))
    return (
        0 < halo.rows <= _LONGEST
        and not (halo.columns or any(map(leaves_plane, reads)))
        and any(each.args[ROW].op != "const" for each in reads)
        and len({each.attr.border for each in reads} - {None}) == 1
        and len({each.dtype for each in reads}) == 1
        and len({each.attr.channel for each in reads}) <= _LANES
        and reads[0].dtype.size == 4
    )


class SlidingWindow:
    def __init__(self, builder: Builder, phase: Phase, reads: Sequence[Expr], run: Expr) -> None:
        self._builder, self._halo = builder, union(map(halo_of, reads))
        self.image, self._dtype = reads[0].attr.image, reads[0].dtype
        self._border = next(each.attr.border for each in reads if each.attr.border)
        self._channels = sorted({each.attr.channel for each in reads})
        self._length = build.add(run, self._halo.rows)
        shape, lanes = [self._length], len(self._channels)
        users = (each for each in walk(phase.values) if any(arg in reads for arg in each.args))
        is_converted = all((each.op, each.dtype) == ("cast", F32) for each in users)
        held = F32 if is_converted and {*reads}.isdisjoint(phase.values) else self._dtype
        self.array = builder.array("window", held, "thread", shape, lanes)

    def load(self, first: Expr, read: Callable[[Access, DType, Expr], Expr]) -> None:
        """`first` is the row of the run's first pixel. `read` takes a row that may be outside."""
        with self._builder.loop("i", 0, self._length, unrolled=True) as place:
            row = build.add(build.sub(first, self._halo.top), place)
            accesses = (Access(self.image, each, self._border) for each in self._channels)
            values = (read(each, self._dtype, row) for each in accesses)
            held = (build.cast(each, self.array.buffer.dtype) for each in values)
            self._builder.add(self.array.store([place], kernel.vector(*held)))

    def read(self, access: Access, row: Expr) -> Expr:
        """`row` counts from the run's first pixel. If every use wants a float, this is one."""
        pixel = self.array[(build.add(row, self._halo.top),)]
        return kernel.lane(pixel, self._channels.index(access.channel))
