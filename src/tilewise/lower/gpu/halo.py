"""Applies the border to a staged image, whose halo may lie past the image's edge.

A tile in threadgroup memory is padded by copying. A plane in registers selects among neighbours.
"""

from collections.abc import Callable

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN, ROW, Access, Mode
from tilewise.ir.kernel import Barrier, Store
from tilewise.ir.passes.reassociation import BlockPosition
from tilewise.lower.blocks import BlockEvaluator
from tilewise.lower.borders import border_shifts, map_border, map_element
from tilewise.lower.gpu.tiling import Tiling
from tilewise.schedule.groups import Phase
from tilewise.schedule.halos import Halo, union


def fill_border(tiling: Tiling, phase: Phase) -> None:
    """Fills the part of a phase's tiles that lies past the image's edge."""
    builder, signature, region = tiling.builder, tiling.signature, tiling.regions[phase]
    halo = union(tiling.group.consumers[phase].values()).in_elements(tiling.interleave)
    halo = halo.on({ROW, COLUMN} - phase.periodic)
    if not any(halo):
        return
    computed = tiling.group.margins[phase].in_elements(tiling.interleave).on(phase.periodic)
    filled = halo.plus(computed)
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
        if count := region.height * halo.columns:
            with builder.when(at_side), tiling.distributed("cell", count) as element:
                row, number = build.floor_divmod(element, halo.columns)
                y = builder.let("y", build.add(top, build.cast(row, index)))
                x = builder.let("x", outside(number, halo.left, length))
                near = build.within(y, -computed.top, build.add(height, computed.bottom))
                with builder.when(build.bit_and(build.within(x, left, right), near)):
                    _copy_inwards(tiling, phase, y, x, maps_rows=False)
        if count := region.width * halo.rows:
            with builder.when(at_end), tiling.distributed("cell", count) as element:
                number, column = build.floor_divmod(element, region.width)
                y = builder.let("y", outside(number, halo.top, height))
                x = builder.let("x", build.add(left, build.cast(column, index)))
                near = build.within(x, -filled.left, build.add(length, filled.right))
                with builder.when(build.bit_and(build.within(y, top, bottom), near)):
                    _copy_inwards(tiling, phase, y, x, maps_rows=True)


def _copy_inwards(tiling: Tiling, phase: Phase, y: Expr, x: Expr, maps_rows: bool) -> None:
    signature, region = tiling.signature, tiling.regions[phase]
    once = not tiling.schedule.wraps_often

    def in_tile(y: Expr, x: Expr) -> tuple[Expr, Expr]:
        row = build.cast(build.add(build.sub(y, tiling.top), region.top), I32)
        return row, build.cast(build.add(build.sub(x, tiling.left), region.left), I32)

    def index(row: Expr, column: Expr) -> Expr:
        return build.add(build.mul(row, region.pitch), column)

    destination = index(*in_tile(y, x))
    for image in (each for each in phase.images if each in tiling.group.borders):
        border, tile = tiling.group.borders[image], tiling.tiles[image]
        down, along = border.along(ROW), border.along(COLUMN)
        cval = signature.border_value(border, tile.dtype)
        if (down if maps_rows else along) == "constant":
            tiling.builder.add(Store(tile, destination, cval))
            continue
        source_y = map_border(y, signature.height, down, once) if maps_rows else y
        source_x = x
        if COLUMN not in phase.periodic:
            source_x = map_element(x, signature.width, tiling.interleave, along, once)
        row, column = in_tile(source_y, source_x)
        # An element whose source lies outside the tile is one that no pixel reads.
        held = build.bit_and(
            build.within(row, 0, region.height), build.within(column, 0, region.width)
        )
        with tiling.builder.when(held):
            value = kernel.load(tile, index(row, column))
            if along == "constant":
                value = build.select(build.within(x, 0, signature.row_length), value, cval)
            tiling.builder.add(Store(tile, destination, value))


def read_with_border(
    block: BlockEvaluator,
    access: Access,
    position: BlockPosition,
    reach: Halo,
    value_at: Callable[[BlockPosition], Expr | None],
) -> Expr:
    """Reads a plane that is held in registers, applying the border by selecting a neighbour.

    The block starts inside the image, and reads up to `reach` pixels away. `value_at` gives None
    where the plane holds nothing. Under `wrap` it holds the wrapped pixels.
    """
    border, signature, once = access.border, block.signature, block.maps_once
    value = value_at(position)
    assert value is not None
    if border is None:
        return value
    y, x = block.row_at(position[0]), block.element_at(position[1])
    down = build.sub(map_border(y, signature.height, border.along(ROW), once), y)
    along = map_element(x, signature.width, block.interleave, border.along(COLUMN), once)
    along = build.sub(along, x)

    def shifts(mode: Mode, radius: int) -> list[int]:
        return [] if mode in ("wrap", "constant") else border_shifts(mode, radius, once)

    sideways = [each * block.interleave for each in shifts(border.along(COLUMN), reach.left)]

    def in_row(row: int) -> Expr | None:
        return _choose(position[1], along, sideways, lambda column: value_at((row, column)))

    chosen = _choose(position[0], down, shifts(border.along(ROW), reach.top), in_row)
    assert chosen is not None
    return block.padded(access, chosen, block.in_plane(y, x))


def _choose(
    offset: int, moved: Expr, shifts: list[int], value_at: Callable[[int], Expr | None]
) -> Expr | None:
    """Selects the value `moved` from `offset`: forwards from before the block, or else back."""
    value = value_at(offset)
    if value is None or not offset:
        return value
    for shift in shifts if offset < 0 else [-each for each in shifts]:
        if (other := value_at(offset + shift)) is not None:
            value = build.select(build.eq(moved, shift), other, value)
    return value
