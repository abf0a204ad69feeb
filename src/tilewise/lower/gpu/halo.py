"""Giving a tile's cells past the image's edge the values that the border asks for."""

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Barrier, Store
from tilewise.lower.borders import map_border, map_element
from tilewise.lower.gpu.tiling import Tiling
from tilewise.schedule.groups import Phase
from tilewise.schedule.halos import union


def fill_border(tiling: Tiling, phase: Phase) -> None:
    builder, signature, region = tiling.builder, tiling.signature, tiling.regions[phase]
    halo = union(tiling.group.consumers[phase].values()).in_elements(tiling.interleave)
    if phase.periodic or not any(halo):
        return
    index, height, length = signature.index, signature.height, signature.row_length
    top, left = build.sub(tiling.top, region.top), build.sub(tiling.left, region.left)
    bottom, right = build.add(top, region.height), build.add(left, region.width)
    at_side = build.bit_or(build.lt(left, 0), build.lt(length, right))
    at_end = build.bit_or(build.lt(top, 0), build.lt(height, bottom))
    at_side = builder.let("at_side", at_side) if halo.columns else build.FALSE
    at_end = builder.let("at_end", at_end) if halo.rows else build.FALSE

    def outside(number: Expr, before: int, extent: Expr) -> Expr:
        offset = build.cast(build.sub(number, before), index)
        return build.select(build.lt(offset, 0), offset, build.add(extent, offset))

    with builder.when(build.bit_or(at_side, at_end)):
        builder.comment("Past the image's edge, the halo takes its values from the border.")
        builder.add(Barrier())
        if cells := region.height * halo.columns:
            with builder.when(at_side), tiling.shared_out("cell", cells) as cell:
                row, number = build.floor_divmod(cell, halo.columns)
                y = builder.let("y", build.add(top, build.cast(row, index)))
                x = builder.let("x", outside(number, halo.left, length))
                with builder.when(
                    build.bit_and(build.within(x, left, right), build.within(y, 0, height))
                ):
                    _copy_inwards(tiling, phase, y, x, fold_rows=False)
        if cells := region.width * halo.rows:
            with builder.when(at_end), tiling.shared_out("cell", cells) as cell:
                number, column = build.floor_divmod(cell, region.width)
                y = builder.let("y", outside(number, halo.top, height))
                x = builder.let("x", build.add(left, build.cast(column, index)))
                near = build.within(x, -halo.left, build.add(length, halo.right))
                with builder.when(build.bit_and(build.within(y, top, bottom), near)):
                    _copy_inwards(tiling, phase, y, x, fold_rows=True)


def _copy_inwards(tiling: Tiling, phase: Phase, y: Expr, x: Expr, fold_rows: bool) -> None:
    signature, region, once = (
        tiling.signature,
        tiling.regions[phase],
        not tiling.schedule.wraps_often,
    )

    def cell(y: Expr, x: Expr) -> tuple[Expr, Expr]:
        row = build.cast(build.add(build.sub(y, tiling.top), region.top), I32)
        return row, build.cast(build.add(build.sub(x, tiling.left), region.left), I32)

    def index(row: Expr, column: Expr) -> Expr:
        return build.add(build.mul(row, region.pitch), column)

    for image in (each for each in phase.images if each in tiling.group.borders):
        border, tile = tiling.group.borders[image], tiling.tiles[image]
        if border.mode == "constant":
            tiling.builder.add(
                Store(tile, index(*cell(y, x)), build.const(border.cval, tile.dtype))
            )
            continue
        source_y = map_border(y, signature.height, border.mode, once) if fold_rows else y
        source_x = map_element(x, signature.width, tiling.interleave, border.mode, once)
        row, column = cell(source_y, source_x)
        # A cell whose source lies outside the tile is one that no pixel reads.
        held = build.bit_and(
            build.within(row, 0, region.height), build.within(column, 0, region.width)
        )
        with tiling.builder.when(held):
            tiling.builder.add(
                Store(tile, index(*cell(y, x)), kernel.load(tile, index(row, column)))
            )
