"""Borders for a plane held in registers: past the image's edge, a choice among neighbours."""

from collections.abc import Callable

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import Access
from tilewise.lower.blocks import BlockEvaluator
from tilewise.lower.borders import border_shifts, map_border, map_element
from tilewise.lower.shared_windows import Place
from tilewise.schedule.halos import Halo


def read_with_border(
    block: BlockEvaluator,
    access: Access,
    place: Place,
    reach: Halo,
    value_at: Callable[[Place], Expr | None],
) -> Expr:
    """For a block that starts inside the image, and reads up to `reach` pixels away.

    `value_at` gives None where it holds nothing. Under `wrap` it holds the wrapped pixels.
    """
    border, signature, once = access.border, block.signature, block.folds_once
    value = value_at(place)
    assert value is not None
    if border is None or border.mode == "wrap":
        return value
    y, x = block.row_at(place[0]), block.element_at(place[1])
    if border.mode == "constant":
        inside = build.within(y, 0, signature.height), build.within(x, 0, signature.row_length)
        return block.padded(access, value, inside)
    down = build.sub(map_border(y, signature.height, border.mode, once), y)
    along = build.sub(map_element(x, signature.width, block.interleave, border.mode, once), x)

    def in_row(row: int) -> Expr | None:
        shifts = [each * block.interleave for each in border_shifts(border.mode, reach.left, once)]
        return _choose(place[1], along, shifts, lambda column: value_at((row, column)))

    chosen = _choose(place[0], down, border_shifts(border.mode, reach.top, once), in_row)
    assert chosen is not None
    return chosen


def _choose(
    offset: int, moved: Expr, shifts: list[int], value_at: Callable[[int], Expr | None]
) -> Expr | None:
    """The value `moved` from `offset`. What lies before the block folds forwards, the rest back."""
    value = value_at(offset)
    if value is None or not offset:
        return value
    for shift in shifts if offset < 0 else [-each for each in shifts]:
        if (other := value_at(offset + shift)) is not None:
            value = build.select(build.eq(moved, shift), other, value)
    return value
