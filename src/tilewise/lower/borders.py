"""Border mapping: the position inside an image that supplies the value at a position outside."""

import functools

from tilewise.dtypes import BOOL, I32
from tilewise.ir import build
from tilewise.ir.expr import Expr, Loop, node
from tilewise.ir.graph import Mode
from tilewise.ir.traverse import loop_result


def map_border(position: Expr, extent: Expr, mode: Mode, once: bool = False) -> Expr:
    """Maps `position` into the image. Under `constant`, the result is merely safe to read.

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


def map_element(
    element: Expr, width: Expr, interleave: int, mode: Mode, once: bool = False
) -> Expr:
    """`map_border` for an element of a row of `width * interleave` values. The channel is kept."""
    pixel, channel = build.floor_divmod(element, interleave)
    return build.add(build.mul(map_border(pixel, width, mode, once), interleave), channel)


def map_near_edge(position: Expr, extent: Expr, mode: Mode, distance: int) -> Expr:
    """`map_border(once=True)` at `distance` from a position inside, so only one edge is near."""
    last, repeats = build.sub(extent, 1), int(mode == "reflect")
    if distance == 0:
        return position
    if mode not in ("reflect", "mirror"):
        return map_border(position, extent, mode, once=True)
    if distance < 0:
        return build.maximum(position, build.sub(-repeats, position))
    back = build.sub(build.add(build.mul(last, 2), repeats), position)
    return build.maximum(build.minimum(position, back), 0)


@functools.cache
def border_shifts(mode: Mode, radius: int, once: bool) -> list[int]:
    """The distances that `map_border` can move a position at most `radius` past an edge."""
    extents = [radius + 1] if once else range(1, radius + 2)
    return sorted(
        {
            map_border(build.const(-past), build.const(extent), mode).attr + past
            for extent in extents
            for past in range(1, radius + 1)
        }
    )


def map_if_outside(position: Expr, extent: Expr, mode: Mode) -> Expr:
    """`map_border` behind a branch, so that a position inside the image skips the division."""
    if mode in ("nearest", "constant"):
        return map_border(position, extent, mode)
    # A loop that runs at most once is the IR's way to branch.
    scope = object()
    index = build.variable("once", I32, bounds=(0, 0), scope=scope)
    held = build.variable("position", position.dtype, position.lanes, scope=scope)
    outside = build.invert(build.within(held, 0, extent))
    args = build.const(1), outside, position, map_border(held, extent, mode)
    return loop_result(node("loop", BOOL, args, Loop(index, (held,)), lanes=1), 0)
