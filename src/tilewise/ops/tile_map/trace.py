"""Tracing `tw.map_tiles`, and the arrays and parallel loops of the function that it runs."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.dtypes import I32, DType
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import build
from tilewise.ir.graph import AXES, Border, Image
from tilewise.ir.operations import TileMap
from tilewise.ir.routine import Element, Name, Parallel, Step, flat_array, written
from tilewise.ir.traverse import walk
from tilewise.language.core import hooks, limits
from tilewise.language.core.context import Frame, current
from tilewise.language.core.cvals import OpenCval
from tilewise.language.core.images import (
    image_of,
    record,
    require_image,
    stage_inputs,
    value_of,
    window_on,
)
from tilewise.language.core.values import (
    Vector,
    as_stored,
    concrete,
    is_sequence,
    lossless_type,
    stating,
    unified,
)
from tilewise.language.explicit.arrays import ArrayView
from tilewise.language.explicit.threads import per_thread
from tilewise.language.explicit.tiles import type_holding
from tilewise.language.python.branches import BROKE, CONTINUED, EXITS, RETURNED
from tilewise.language.python.evaluator import traceable
from tilewise.language.python.loops import Body, CustomLoop
from tilewise.language.python.snapshots import ABSENT, Snapshot
from tilewise.language.python.syntax import name_of_item


def map_tiles(function: Callable[..., Any], image: Any, tile: Any, halo: Any) -> Any:
    require_image("map_tiles", image)
    if not callable(function):
        raise ArgumentTypeError(f"map_tiles takes a function and then an array, not {function!r}")
    trace, image = current(), as_stored(image)  # a tile is memory, and has the image's type
    sizes = tuple(_whole("tile", each, 1) for each in _per_axis("tile", tile, trace.rank))
    pairs = (_per_axis("a halo", each, 2) for each in _per_axis("halo", halo, trace.rank))
    halos = tuple((_whole("halo", a, 0), _whole("halo", b, 0)) for a, b in pairs)
    border = trace.border.for_rank(trace.rank)
    border = border if border.has_constant else Border(border.mode)
    window_on("map_tiles' image", image, border)  # refuses one that lacks an axis
    dtype = _narrowest(image)
    if isinstance(border.cval, OpenCval):
        border = Border(border.mode, border.cval.stored_in(dtype))
    else:
        dtype = type_holding(dtype, border.cval)

    name = getattr(function, "__name__", "tiles").strip("<>_") or "tiles"
    padded = TileArray.new([n + sum(h) for n, h in zip(sizes, halos, strict=True)], dtype, "tile")
    body: list[Step] = []
    with trace.having(
        tile="whole", effects=True, in_stencil=True, stencil_depth=1, conditions=(), steps=body
    ):
        returned = traceable(function)(padded)
    if not (isinstance(returned, TileArray) and returned.shape == sizes) or (
        returned.size != returned.element.array.length
    ):
        raise LanguageError(
            f"{name} must return a whole tw.local array of the tile's shape, {sizes}"
        )
    if returned.element.array not in {padded.element.array, *written(body)}:
        raise LanguageError(f"{name} returns an array that it never writes")
    leaves = stage_inputs(body)
    if any(each.op not in ("uniform", "table", "extent") for each in leaves):
        raise LanguageError(
            f"{name} sees only its tile, numbers, sizes and tables: no image or position"
        )
    if (cval := border.value(dtype.arithmetic)).op != "const":
        leaves |= {each: each for each in walk([cval]) if each.op == "uniform"}
    values, absent = tuple(leaves.values()), len(AXES) - trace.rank
    arrays = padded.element.array, returned.element.array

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
    """The image's stated type, unless it is an intermediate that has not been rounded to that."""
    first, *others = (each.expr for each in unified(image))
    is_stored = first.op == "read" and not first.attr.image.values and not others
    return first.attr.image.dtype if first.dtype.is_float and is_stored else lossless_type(image)


def _per_axis(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if np.iterable(value) and not isinstance(value, str) else [value] * count
    if len(values) != count:
        raise ArgumentError(f"map_tiles: {name} is a number, or {count} of them, not {value!r}")
    return values


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"map_tiles: {name} is made of integers, not {value!r}")
    if int(value) < least:
        raise ArgumentError(f"map_tiles: {name} is at least {least} on each axis, not {value}")
    return int(value)


class TileArray(ArrayView):
    """An array that a tile shares. It is stored flat, and indices are clamped to their axes."""

    @classmethod
    def new(cls, shape: Sequence[int], dtype: DType, name: str = "") -> "TileArray":
        limits.TILE_ELEMENTS.check(math.prod(shape))
        array = flat_array(name, dtype, math.prod(shape))
        array.axes = tuple(shape)
        return cls(Element(array, (build.const(0),)), tuple(shape))

    def part(self, index: Any) -> "TileArray":
        inner = super().part(index)
        offset, *indices = inner.element.indices
        for axis, each in enumerate(indices):
            inside = build.clamp(each, 0, min(self.shape[axis] - 1, each.dtype.limits[1]))
            stride = math.prod(self.shape[axis + 1 :])
            offset = build.add(offset, build.mul(build.cast(inside, I32), stride))
        if inner.ndim:  # so that a loop over the rest does not work it out again and again
            current().record(Name("$start", offset))
        return TileArray(Element(self.element.array, (offset,)), inner.shape)

    def writable_part(self, index: Any) -> ArrayView:
        if current().tile != "parallel":
            raise LanguageError(
                f"{self.name} is shared by the whole tile, and is written only inside "
                "`for ... in tw.parallel(...)`; for work that cannot be shared, use tw.parallel(1)"
            )
        return self.part(index)

    def reshape(self, *shape: Any) -> "TileArray":
        """The same elements in another shape, as in NumPy."""
        asked = [*map(int, shape[0] if isinstance(shape[0], tuple | list) else shape)]
        rest = math.prod(each for each in asked if each != -1) or 1
        extents = tuple(self.size // rest if each == -1 else each for each in asked)
        if math.prod(extents) != self.size or min(extents) < 1 or asked.count(-1) > 1:
            raise LanguageError(f"{self.name} has shape {self.shape}, and cannot take {(*asked,)}")
        return TileArray(self.element, extents)


@dataclass(frozen=True)
class ParallelRange(CustomLoop):
    extents: tuple[int, ...]

    def __iter__(self) -> Iterator[Any]:
        raise LanguageError(
            "tw.parallel works only in a `for` statement, in a function whose source can be read"
        )

    def run(self, frame: Frame, site: Hashable, body: Body) -> None:
        trace, extents = current(), self.extents
        if 0 in extents:
            return
        parallel(*extents)  # the range may come from outside an enclosing parallel loop
        names = name_of_item(site).strip("()").split(", ")
        names = names if len(names) == len(extents) else ["i"] * len(extents)
        indices = tuple(
            build.variable(name, I32, 1, (0, extent - 1)) if extent > 1 else build.const(0)
            for name, extent in zip(names, extents, strict=True)
        )
        step, before = Parallel(indices, []), Snapshot()
        frame.variables.update(dict.fromkeys(EXITS, False))
        with trace.having(steps=step.body, tile="parallel", loop_depth=trace.loop_depth + 1):
            values = tuple(map(per_thread, indices))
            body(values if values[1:] else values[0])
        if any(frame.variables[flag] is not False for flag in (BROKE, RETURNED)):
            raise LanguageError("a tw.parallel loop has no order, and so no `break` or `return`")
        frame.variables[CONTINUED] = False
        changes = [each for each in before.changes(before.now()) if each.key not in EXITS]
        before.restore()
        for slot in changes:
            error = LanguageError(
                f"{before.name_of(slot)} is set in a tw.parallel loop, where each iteration "
                "has its own; to keep a value, write it to a tw.local array"
            )
            if slot.container not in before.frames:
                raise error
            before.write(slot, ABSENT)
            before.frames[slot.container].missing[slot.key] = error
        trace.record(step)


def parallel(*extents: Any) -> Any:
    """Loops over a `range`, or every combination of several, in no order and many at a time.

    It belongs in a function that `tw.map_tiles` runs. No iteration may touch an element that
    another writes, except with atomics. All are done before the code after the loop starts.
    """
    if current().tile != "whole":
        raise LanguageError(
            "tw.parallel loops do not nest; give one loop several extents, or use range() inside"
            if current().tile
            else "tw.parallel has a meaning only in a function that tw.map_tiles runs"
        )
    known = concrete(extents, "the extents of tw.parallel must be known while compiling")
    if not known or not all(
        isinstance(each, numbers.Integral) and int(each) >= 0 for each in known
    ):
        raise LanguageError(f"tw.parallel takes one or more whole numbers, not {extents!r}")
    limits.TILE_ELEMENTS.check(math.prod(known))
    return ParallelRange(tuple(map(int, known)))


hooks.tile_array = TileArray.new
