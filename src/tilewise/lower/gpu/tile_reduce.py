"""The sink of a GPU stencil kernel: from each thread's block to one value for each cell."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

from tilewise.dtypes import U32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Atomic, Parameter, Store
from tilewise.ir.monoids import Element
from tilewise.lower.gpu.partials import Partials
from tilewise.lower.gpu.tiling import Tiling
from tilewise.lower.reduce import Results, Totals, entering, real_pixels
from tilewise.lower.shared_windows import Place
from tilewise.schedule.reductions import funnel_for


class Cells:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.results = tiling, Results(tiling.group, tiling.signature)
        self.reduction = reduction = self.results.reduction
        block = tiling.schedule.blocks[-1]
        self.grain, lanes, stages = funnel_for(reduction, tiling.schedule.tile, block)
        self.channels = reduction.channels
        rows, elements = block.rows // self.grain.rows, block.columns // self.grain.columns
        self.places = list(itertools.product(range(rows), range(elements)))
        self.partials = Partials(
            tiling.builder,
            reduction.monoid,
            tiling.thread,
            self.channels,
            lanes,
            stages,
            self._write,
        )

    def begin(self) -> None:
        """Declares a block's partial results. A block outside the image leaves them as they are."""
        self.totals = Totals(self.tiling.builder, self.reduction.monoid, len(self.places))

    def take(
        self, planes: Sequence[Mapping[Place, Expr]], is_real: Callable[[Place], Expr]
    ) -> list[Assign]:
        monoid, (rows, pixels) = self.reduction.monoid, self.grain

        def total(row: int, element: int) -> Element:
            pixel, channel = divmod(element, self.channels)
            columns = [(pixel * pixels + each) * self.channels + channel for each in range(pixels)]
            lines = [[(row * rows + down, each) for each in columns] for down in range(rows)]
            grain = [
                [entering(monoid, [p[at] for p in planes], is_real(at)) for at in line]
                for line in lines
            ]
            return monoid.tree([*map(monoid.tree, grain)])

        return self.totals.assignments(list(itertools.starmap(total, self.places)))

    def end(self, down: Expr, across: Expr, takes_part: Expr) -> None:
        """Hands on the partial results of the block at this place among the tile's blocks."""
        row = build.mul(down, self.places[-1][0] + 1)
        values = dict(zip(self.places, self.totals.elements, strict=True))
        self.partials.put(row, across, values, takes_part)

    def _write(self, row: Expr, element: Expr, totals: Element) -> None:
        tiling, reduction, results = self.tiling, self.reduction, self.results
        builder, signature, tile = tiling.builder, tiling.signature, tiling.schedule.tile
        row, element = (
            builder.let(name, build.add(build.mul(group, cells), build.cast(own, signature.index)))
            for name, group, cells, own in (
                ("cell_y", tiling.down, tile.rows // reduction.rows, row),
                ("cell_x", tiling.across, tile.columns // reduction.columns, element),
            )
        )
        column = build.floor_divmod(element, reduction.interleave)[0]
        inside = (
            build.lt(build.mul(row, reduction.rows), signature.height),
            build.lt(build.mul(column, reduction.columns), signature.width),
        )
        count = build.mul(
            real_pixels(row, reduction.rows, signature.height),
            real_pixels(column, reduction.columns, signature.width),
        )
        with builder.when(build.all_of(inside)):
            builder.add(
                *(
                    Store(results.array.buffer, results.index(tiling.layer, row, element, c), value)
                    for c, value in enumerate(results.finished(totals, count))
                )
            )


class Flags:
    """The sink of a kernel whose threadgroup is one pixel, as a fragment is."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.results = tiling, Results(tiling.group, tiling.signature)

    def begin(self) -> None:
        self.totals = Totals(self.tiling.builder, self.results.reduction.monoid, 1)

    def take(
        self, planes: Sequence[Mapping[Place, Expr]], is_real: Callable[[Place], Expr]
    ) -> list[Assign]:
        return self.totals.assignments([entering(self.totals.monoid, [p[0, 0] for p in planes])])

    def end(self) -> dict[Parameter, Parameter]:
        """Gives the buffer of words that takes the place of the target's."""
        tiling, results, builder = self.tiling, self.results, self.tiling.builder
        own = results.array.buffer
        words = dataclasses.replace(own, dtype=U32, atomic=True)
        row = build.floor_divmod(tiling.top, results.reduction.rows)[0]
        column = build.floor_divmod(tiling.left, results.reduction.columns)[0]
        builder.comment("OR the pixel into its tile. Once the bits are set, no atomic is needed.")
        for channel, value in enumerate(self.totals.elements[0]):
            index = builder.let("flag", results.index(tiling.layer, row, column, channel))
            word, place = build.floor_divmod(index, 4 // own.dtype.size)
            bits = build.bit_and(build.cast(value, U32), own.dtype.unsigned.limits[1])
            bits = builder.let(
                "bits", build.shl(bits, build.cast(build.mul(place, own.dtype.bits), U32))
            )
            missing = build.bit_and(bits, build.invert(kernel.load(words, word)))
            with builder.when(build.ne(bits, 0)), builder.when(build.ne(missing, 0)):
                builder.add(Atomic("or", words, word, bits))
        return {own: words}
