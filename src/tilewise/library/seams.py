"""Finding and removing seams (Avidan and Shamir; forward energy by Rubinstein, Shamir and Avidan).

A seam is a path from top to bottom that moves at most one column a row. A sweep finds the cheapest
way to every pixel, a walk back gives the seam, and the pixels to its right move over. The arrays
keep their size meanwhile: only the first `live` columns count.
"""

import math
from typing import Any

import numpy as np

from tilewise import api as tw

_MOST_ENERGY = 1e30
"""The energy beside a NaN or an infinity, so that seams can still be compared."""
_WALL = (2**31 - 1, math.inf)
"""The cost of leaving the image: in marks, and in energy."""


@tw.sweep(mode="nearest")
def cheapest(above: Any, grey: Any, marks: Any, live: Any, energy: tw.Const) -> Any:
    """The least that a seam down to this pixel costs, and from which side that seam came.

    A cost is a tuple: the sum of the `marks` crossed, if there are any, and then the energy.
    """
    ways = {dx: above[dx] for dx in (-1, 0, 1)}
    if energy == "forward":
        ways = {dx: _plus(cost, _edges_made(grey, dx)) for dx, cost in ways.items()}
    best, step = ways[-1], -1
    for dx in (0, 1):
        is_cheaper = ways[dx] < best
        if is_cheaper:
            best, step = ways[dx], dx
    if energy == "backward":
        edges = _edges_held(grey)
        best = _plus(best, edges)
    if marks is not None:
        mark = marks[0, 0].astype(np.int32)
        best = best[0] + mark, best[1]
    if tw.position()[1] >= live:
        best = _WALL[-len(best) :]
    cost = best[-1]
    step = tw.cast(step, np.int8)
    if marks is None:
        return cost, step
    crossed = best[0]
    return crossed, cost, step


def _edges_held(grey: Any) -> Any:
    """The backward energy: the magnitudes of Sobel's two derivatives, which share the diagonals."""
    falling = grey[1, 1] - grey[-1, -1]
    rising = grey[-1, 1] - grey[1, -1]
    across = falling + rising + 2 * (grey[0, 1] - grey[0, -1])
    down = falling - rising + 2 * (grey[1, 0] - grey[-1, 0])
    return abs(across) + abs(down)


def _edges_made(grey: Any, dx: int) -> Any:
    """The forward energy: the steps between pixels that meet if a seam comes from `dx` aside."""
    in_the_row = abs(grey[0, 1] - grey[0, -1])
    return in_the_row + abs(grey[-1, 0] - grey[0, dx]) if dx else in_the_row


def _plus(cost: Any, energy: Any) -> Any:
    if energy.dtype.kind == "f":
        energy = tw.where(energy < _MOST_ENERGY, energy, _MOST_ENERGY)
    return *cost[:-1], cost[-1] + energy


@tw.stencil(mode="nearest")
def without(img: Any, seam: Any, live: Any) -> Any:
    """Removes a seam. The first dead column then repeats the last live one, as a border does."""
    stays = tw.position()[1] < seam[0, 0]
    seam_is_last = seam[0, 0] == live - 1
    moved = tw.where(seam_is_last, img[0, -1], img[0, 1])
    kept = tw.where(stays, img[0, 0], moved)
    return tw.stored_as(kept, img.dtype)


def remove_seams(count: Any, energy: str, grey: Any, marks: Any, *columns: Any) -> Any:
    """Gives `grey`, and `marks` and `columns` if there are any, each without the same seams."""
    first = (0.0,) if marks is None else (0, 0.0)
    wall = _WALL[-len(first) :]

    def remove_marked_seam(grey: Any, marks: Any, columns: Any = None) -> Any:
        live = grey.shape[1] - tw.iteration()
        *cost, step = cheapest(grey, marks, live, energy, first=first, outside=wall)
        seam = tw.backtrack(step, *cost)
        imgs = (each for each in (grey, marks, columns) if each is not None)
        return tuple(without(each, seam, live) for each in imgs)

    def remove_seam(grey: Any, columns: Any = None) -> Any:
        return remove_marked_seam(grey, None, columns)

    if marks is None:
        return tw.iterate(remove_seam, count, (grey, *columns))
    return tw.iterate(remove_marked_seam, count, (grey, marks, *columns))
