"""Limits on a function's size, so that what would compile for hours is refused quickly."""

from typing import NamedTuple

from tilewise.errors import LimitError


class Limit(NamedTuple):
    most: int
    complaint: str
    """The error message, with `{}` where `most` goes."""

    @property
    def error(self) -> LimitError:
        return LimitError(self.complaint.format(f"{self.most:,}"))

    def check(self, count: int) -> None:
        if count > self.most:
            raise self.error


_KEEP_LOOPS = (
    "; if a loop must be unrolled here and does end, write it as `for i in range(n)`, and keep a "
    "running total rather than a list"
)
OPERATIONS = Limit(100_000, "this function comes to more than {} operations a pixel" + _KEEP_LOOPS)
STEPS = Limit(
    500_000,
    "compiling this function runs more than {} statements and iterations" + _KEEP_LOOPS,
)
STENCILS = Limit(1000, "this function applies more than {} stencils; tw.iterate repeats one")
CALL_DEPTH = Limit(
    32,
    "calls nest more than {} deep; recursion must end without looking at pixels, so write one "
    "that does as a `while` loop",
)
TRIPS = Limit(
    (1 << 31) - 1, "a `for` loop has at most {} iterations; if this one ends early, use `while`"
)
SORTED = Limit(1024, "sorted() takes at most {} run-time values")
CHANNELS = Limit(
    1024,
    "a function that tells channels apart takes or gives at most {} of them; if this axis holds "
    "something else, say so with layout=",
)
OUTPUTS = Limit(256, "a function has at most {} outputs; a list gives channels, a tuple outputs")
LOCAL_ELEMENTS = Limit(1 << 16, "a tw.local array has at most {} elements")
TILE_ELEMENTS = Limit(1 << 24, "an array or loop of tw.map_tiles has at most {} elements")
