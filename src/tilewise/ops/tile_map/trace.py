"""Tracing `tw.map_tiles`."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.dtypes import DType
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir.graph import AXES, Border, Image
from tilewise.ir.operations import TileMap
from tilewise.ir.routine import Step, written
from tilewise.language.context import current
from tilewise.language.explicit.tiles import type_holding
from tilewise.language.images import image_of, value_of, window_on
from tilewise.language.operations import record, require_image
from tilewise.language.parallel import TileArray
from tilewise.language.python.evaluator import traceable
from tilewise.language.state import leaves_of
from tilewise.language.values import Vector, as_stored, is_sequence, result_type, stating, unified


def map_tiles(function: Callable[..., Any], image: Any, tile: Any, halo: Any) -> Any:
    require_image("map_tiles", image)
    if not callable(function):
        raise ArgumentTypeError(f"map_tiles takes a function and then an array, not {function!r}")
    trace, image = current(), as_stored(image)  # a tile is memory, and has the image's type
    sizes = tuple(_whole("tile", each, 1) for each in _per_axis("tile", tile, trace.rank))
    pairs = (_per_axis("a halo", each, 2) for each in _per_axis("halo", halo, trace.rank))
    halos = tuple((_whole("halo", a, 0), _whole("halo", b, 0)) for a, b in pairs)
    mode = trace.border.mode
    border = Border(mode, trace.border.cval if mode == "constant" else 0)
    dtype = type_holding(_narrowest(image), border.cval)
    window_on("map_tiles' image", image, border)  # refuses one that lacks an axis

    name = getattr(function, "__name__", "tiles").strip("<>_") or "tiles"
    given = TileArray.new([n + sum(h) for n, h in zip(sizes, halos, strict=True)], dtype, "tile")
    body: list[Step] = []
    with trace.having(
        tile="whole", effects=True, in_stencil=True, stencils=1, conditions=(), steps=body
    ):
        returned = traceable(function)(given)
    if not (isinstance(returned, TileArray) and returned.shape == sizes) or (
        returned.size != returned.element.array.length
    ):
        raise LanguageError(
            f"{name} must return a whole tw.local array of the tile's shape, {sizes}"
        )
    if returned.element.array not in {given.element.array, *written(body)}:
        raise LanguageError(f"{name} returns an array that it never writes")
    leaves = leaves_of(body)
    if any(each.op not in ("uniform", "table") for each in leaves):
        raise LanguageError(f"{name} sees only its tile, numbers and tables: no image or position")
    values, absent = tuple(leaves.values()), len(AXES) - trace.rank
    arrays = given.element.array, returned.element.array

    def mapped(plane: Any) -> Any:
        operand = image_of("pixels", plane)
        like = operand.like or frozenset([operand])
        captured = [Image(name, values[0].dtype, len(values), values, like)] if values else []
        geometry = (1,) * absent + sizes, ((0, 0),) * absent + halos
        operation = TileMap((operand, *captured), name, *geometry, border, *arrays, body, leaves)
        return value_of(record(operation).add_result(name, arrays[1].dtype, operand.channels))

    if is_sequence(image) and not trace.alike:
        return stating(Vector([*map(mapped, unified(image))], False), arrays[1].dtype)
    return mapped(image)


def _narrowest(image: Any) -> DType:
    """The image's own type, unless it is an intermediate that has not been rounded to that."""
    stated, exprs = result_type(image), [each.expr for each in unified(image)]
    if exprs[0].dtype.is_float:
        is_stored = all(e.op == "read" and not e.attr.image.values for e in exprs)
        return exprs[0].attr.image.dtype if is_stored and len(exprs) == 1 else exprs[0].dtype
    fits = not stated.is_float and all(stated.holds(each.bounds) for each in exprs)
    return stated if fits else exprs[0].dtype


def _per_axis(name: str, given: Any, count: int) -> list[Any]:
    values = list(given) if np.iterable(given) and not isinstance(given, str) else [given] * count
    if len(values) != count:
        raise ArgumentError(f"map_tiles: {name} is a number, or {count} of them, not {given!r}")
    return values


def _whole(name: str, given: Any, least: int) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral):
        raise ArgumentTypeError(f"map_tiles: {name} is made of integers, not {given!r}")
    if int(given) < least:
        raise ArgumentError(f"map_tiles: {name} is at least {least} on each axis, not {given}")
    return int(given)
