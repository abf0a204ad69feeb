"""Where a position past an image's edge takes its value from."""

from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.stages import Mode


def fold(position: Expr, extent: Expr, mode: Mode, once: bool = False) -> Expr:
    """A position inside the image. For `constant`, any that is safe to read.

    `once` is cheaper, and right only up to `extent - 1` past the edge; beyond, it is merely safe.
    """
    last = build.sub(extent, 1)
    if mode in ("nearest", "constant"):
        return build.clamp(position, 0, last)
    if mode == "wrap":
        if not once:
            return build.floor_divmod(position, extent)[1]
        below = build.select(build.lt(position, 0), build.add(position, extent), position)
        wrapped = build.select(build.lt(position, extent), below, build.sub(position, extent))
        return build.clamp(wrapped, 0, last)
    repeats = int(mode == "reflect")  # whether the edge pixel appears twice
    period = build.mul(build.add(last, repeats), 2)
    flipped = build.maximum(position, build.sub(-repeats, position))
    if not once:
        flipped = build.rem(flipped, build.maximum(period, 1))
    return build.maximum(build.minimum(flipped, build.sub(build.sub(period, repeats), flipped)), 0)


def fold_element(
    element: Expr, width: Expr, interleave: int, mode: Mode, once: bool = False
) -> Expr:
    """`fold` for a place in a row of `width * interleave` values: the channel is kept."""
    pixel, channel = build.floor_divmod(element, interleave)
    return build.add(build.mul(fold(pixel, width, mode, once), interleave), channel)
