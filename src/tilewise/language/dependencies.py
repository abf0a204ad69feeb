"""What a value can depend on, beside arguments by name and the arrays that give it a size."""

from collections.abc import Hashable
from typing import NamedTuple

PIXEL = object()
"""It differs from pixel to pixel."""
SHAPE = "#shape"
"""It depends on the image's size, which is pinned as an argument is, by this name."""
TURN = object()
"""It differs from one step of `tw.iterate` to the next."""


class LoopIndex(NamedTuple):
    """It depends on the index of the loop at `site`."""

    site: Hashable


def zeros_of(table: str) -> str:
    """The name by which a table is pinned only as to whether it holds a zero."""
    return f"zeros of {table}"
