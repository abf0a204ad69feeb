"""`tw.map_tiles`."""

from typing import Any

from tilewise.api.function import fuse
from tilewise.language import tile_maps
from tilewise.language.definition import Const


@fuse
def map_tiles(function: Const, img: Any, tile: Const, halo: Const = 0) -> Any:
    """Calls `function` on each tile of each channel, for work that a tile's pixels do together.

    `function` is given the tile and its halo as an array, and returns a `tw.local` array of the
    tile's shape. It writes arrays in `tw.parallel` loops. `tile` and `halo` are a number, or one
    for each spatial axis; a halo can be a pair (before, after).

    >>> import numpy as np, tilewise as tw
    >>> def mirrored(tile):
    ...     result = tw.local(3, tile.dtype)
    ...     for x in tw.parallel(3):
    ...         result[x] = tile[2 - x]
    ...     return result
    >>> tw.map_tiles(mirrored, np.arange(6, dtype=np.uint8), 3)
    array([2, 1, 0, 5, 4, 3], dtype=uint8)
    """
    return tile_maps.map_tiles(function, img, tile, halo)
