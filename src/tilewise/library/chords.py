"""The extreme under a large footprint, from those of runs along the rows.

Runs of 3, 9, 27... pixels are each found from three shorter ones. A few overlapping runs then cover
each of the footprint's chords, as in the method of Urbach and Wilkinson (2008).
"""

import functools
from typing import Any

from tilewise import api as tw
from tilewise.library.windows import Window

Cover = tuple[tuple[int, tuple[int, ...]], ...]
"""Runs, each as its level and the offset of its centre. One of level n is 3 ** n long."""

_MOST_RUNS = 4096
_LEAST_SAVING = 3


def _cover(others: tuple[int, ...], span: range, longest: int) -> Cover:
    """Past the edge, a run is whatever the border makes of the runs inside.

    That is the true one under a border that mirrors or wraps. Under `nearest` it is the run at the
    edge, which the chord must hold. Under `constant` the pixels in it are lost, so the runs overlap
    by half, from one at the pixel itself.
    """
    mode, level = tw.border()[0], 0
    if mode in ("nearest", "constant"):
        longest = min(longest, 2 * min(-span[0], span[-1]) + 1)
    while 3 ** (level + 1) <= longest:
        level += 1
    half = 3**level // 2
    first, last = span[0] + half, span[-1] - half
    centres = {*range(first, last, 3**level), last}
    if mode == "constant" and level:
        centres = {*range(0, first, -half - 1), *range(0, last, half + 1), first, last}
    return tuple((level, (*others, centre)) for centre in sorted(centres))


def cover_of(window: Window) -> Cover | None:
    """None unless it takes far fewer reads than the footprint has pixels."""
    chords = window.chords
    if len(chords) > _MOST_RUNS:
        return None
    cover = tuple(run for others, span in chords for run in _cover(others, span, len(span)))
    return cover if len(cover) <= min(window.size // _LEAST_SAVING, _MOST_RUNS) else None


@tw.stencil
def _extreme_of_runs(extreme: tw.Const, cover: tw.Const, *runs: Any) -> Any:
    return functools.reduce(extreme, [runs[level][offset] for level, offset in cover])


def extreme_under(img: Any, extreme: Any, cover: Cover) -> Any:
    runs, here = [img], (0,) * (len(cover[0][1]) - 1)
    for level in range(1, 1 + max(level for level, _ in cover)):
        span = range(-(3**level // 2), 3**level // 2 + 1)
        runs.append(_extreme_of_runs(extreme, _cover(here, span, len(span) - 1), *runs))
    return _extreme_of_runs(extreme, cover, *runs)
