"""What the kernels of a product of matrices share: its operands, its ending and its pieces.

A product of matrices on a GPU: two loaders, the multiplication, and an epilogue.

A threadgroup computes one tile, a slab of the inner axis at a time. While it multiplies one pair of
slabs from threadgroup memory, the next is on its way to registers, and then goes to the other half
of that memory. So there is one barrier a slab.

Only the first slab can be short, and rows or columns past the edge repeat the last ones, so the
loop has no tests of bounds.

Long sums on a GPU: products with too few outputs for tiles, and the total of some pieces.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.dtypes import DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Assign, Barrier, Buffer, For, Store
from tilewise.ir.monoids import Element, built_in
from tilewise.ir.traverse import rewrite, walk
from tilewise.lower.blocks import Layer, enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu import wide_access
from tilewise.lower.gpu.partials import Partials, divided
from tilewise.lower.gpu.tiling import group_position, thread_number
from tilewise.lower.pointwise import Given, GpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.matmul.schedule import SUMMING_THREADS, Tiles, pitch
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block


class Operand(NamedTuple):
    group: Group
    signature: Signature
    inner_is_rows: bool
    """Whether the inner axis runs down the rows of its geometry, rather than along them."""
    wide: bool

    @property
    def inner(self) -> Expr:
        return self.signature.height if self.inner_is_rows else self.signature.width

    @property
    def outer(self) -> Expr:
        return self.signature.width if self.inner_is_rows else self.signature.height

    def values(self, layer: Layer, inner: Expr, outer: Expr, count: int) -> list[Expr]:
        """Neighbours in a row of its geometry, all inside it."""
        y, x = (inner, outer) if self.inner_is_rows else (outer, inner)
        block = GpuSinglePhase(self.group, self.signature, layer, y, x, Block(1, count))
        return block.known_inside().values()[0]


class Ending(NamedTuple):
    group: Group
    signature: Signature
    variable: Expr

    def given(self, sums: Sequence[Expr]) -> Given:
        return {self.variable: [build.cast(each, self.variable.dtype) for each in sums]}

    def store_one(self, builder: Builder, layer: Expr, y: Expr, x: Expr, total: Expr) -> None:
        place = enter_layer(builder, self.signature, layer)
        block = GpuSinglePhase(self.group, self.signature, place, y, x, Block(1, 1))
        block.known_inside().store(builder, self.given([total]))


class Cut(NamedTuple):
    """The parameters that cut the inner axis into pieces, each with a product of its own."""

    layers: Expr
    span: Expr


def piece_of(
    builder: Builder, layer: Expr, inner: Expr, cut: Cut | None
) -> tuple[Expr, Expr, Expr]:
    """For a layer of the result: that of the operands, and its part of the inner axis."""
    if cut is None:
        return layer, build.const(0, inner.dtype), inner
    piece, item = build.floor_divmod(layer, cut.layers)
    start = builder.let("start", build.mul(piece, cut.span))
    return item, start, builder.let("end", build.minimum(build.add(start, cut.span), inner))


def multiply_add(a: Expr, b: Expr, total: Expr) -> Expr:
    return (
        build.call("fma", a, b, total)
        if total.dtype.is_float
        else build.add(build.mul(a, b), total)
    )


_BANKS = 32
_NEIGHBOURS = 8
"""The elements along the inner axis that neighbouring threads load: one sector of memory, and few
enough that storing them down a column of the slab meets no bank twice."""
_THREAD_BITS = (1, 0, 1, 1, 0)
"""The axis of the tile that each low bit of a thread's number moves along. Near threads then read
few addresses on both, which threadgroup memory serves at once."""


def _zero_like(value: Expr) -> Expr:
    zero, lanes = build.const(0, value.dtype), value.lanes
    return node("vector", value.dtype, (zero,) * lanes, lanes=lanes) if lanes > 1 else zero


class _Loader:
    """Takes slabs of one operand to threadgroup memory, where the inner axis runs down the rows."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        operand: Operand,
        dtype: DType,
        tiles: Tiles,
        extent: int,
    ) -> None:
        self.builder, self.name, self.operand, self.dtype = builder, name, operand, dtype
        self.threads, self.slab, self.extent = tiles.threads, tiles.slab, extent
        # Short rows that are stored whole go several at a time, and padding would make them meet.
        is_packed = operand.inner_is_rows and extent < _BANKS
        self.pitch = extent if is_packed else pitch(extent, dtype.size)
        self.half = tiles.slab * self.pitch
        self.buffer = Buffer(f"{name}_slabs", dtype, "threadgroup", 2 * self.half)
        self.width = CHUNK if operand.wide and extent * tiles.slab >= CHUNK * tiles.threads else 1

    def _place(self, number: Expr) -> tuple[Expr, Expr]:
        """Where in the slab the `number`th access lies, along the inner axis and the other."""
        if self.operand.inner_is_rows:
            inner, outer = build.floor_divmod(number, self.extent // self.width)
            return inner, build.mul(outer, self.width)
        rest, near = build.floor_divmod(number, _NEIGHBOURS // self.width)
        far, outer = divided(rest, self.extent)
        return build.add(build.mul(far, _NEIGHBOURS), build.mul(near, self.width)), outer

    def locate(self, thread: Expr, layer: Expr, first: Expr) -> None:
        builder, signature = self.builder, self.operand.signature
        self.layer = enter_layer(builder, signature, layer)
        own = [
            builder.let(f"{self.name}_{n}", at)
            for n, at in zip("ki", self._place(thread), strict=True)
        ]
        count = self.extent * self.slab // self.width
        self.places = [
            tuple(map(build.add, own, self._place(build.const(number))))
            for number in range(0, count, self.threads)
        ]
        last = build.sub(self.operand.outer, self.width if self.operand.inner_is_rows else 1)
        self.positions = {
            outer: builder.let(
                f"{self.name}_at",
                build.minimum(build.add(first, build.cast(outer, last.dtype)), last),
            )
            for outer in dict.fromkeys(outer for _, outer in self.places)
        }

    def _values(self, start: Expr, end: Expr | None = None) -> list[list[Expr]]:
        """A thread's share of the slab from `start` on. From `end` on it is 0."""
        share = []
        for inner, outer in self.places:
            k = build.add(start, build.cast(inner, start.dtype))
            exists = build.lt(k, end) if end else build.TRUE
            at = build.select(exists, k, start), self.positions[outer]
            values = self.operand.values(self.layer, *at, self.width)
            share.append([build.select(exists, build.cast(v, self.dtype), 0) for v in values])
        return share

    def _stores(self, side: Expr, share: Sequence[Sequence[Expr]]) -> list[Store]:
        made: list[Store] = []
        for (inner, outer), values in zip(self.places, share, strict=True):
            start = build.add(build.mul(side, self.half), build.mul(inner, self.pitch))
            start = build.add(start, outer)
            if self.operand.inner_is_rows:
                made += wide_access.stores(self.buffer, start, values, self.width > 1)
            else:
                down = (build.add(start, step * self.pitch) for step in range(self.width))
                made += map(Store, [self.buffer] * self.width, down, values)
        return made

    def copy_first(self, start: Expr, end: Expr) -> list[Store]:
        return self._stores(build.const(0), self._values(start, end))

    def copy_slowly(self, start: Expr, side: Expr) -> tuple[list[Assign], list[Store]]:
        """The loads, and apart from them all that has to wait for their values."""
        share = self._values(start)
        arrays = {each.buffer for each in self.operand.signature.arrays.values()}
        held = {
            each: self.builder.mutable(f"{self.name}_next", _zero_like(each))
            for each in walk(value for values in share for value in values)
            if each.op == "load" and each.attr in arrays
        }
        loads = [Assign(variable, load) for load, variable in held.items()]
        return loads, self._stores(side, [rewrite(each, replacements=held) for each in share])

    def fragment(self, side: Expr, k: Expr, first: Expr, offsets: Sequence[int]) -> list[Expr]:
        """A thread's values from one row of a slab."""
        start = build.add(build.add(build.mul(side, self.half), first), build.mul(k, self.pitch))
        places = (build.const(offset + lane) for offset in offsets for lane in range(CHUNK))
        return [wide_access.element(self.buffer, start, place, True) for place in places]


def _corner(builder: Builder, thread: Expr, tiles: Tiles) -> list[Expr]:
    """A thread's first row and column in the tile."""
    left = [(t // b).bit_length() - 1 for t, b in zip(tiles.tile, tiles.block, strict=True)]
    corner, units, bit = [build.const(0)] * 2, [CHUNK, CHUNK], 0
    for axis in (*_THREAD_BITS, *[1] * left[1], *[0] * left[0]):
        if left[axis]:
            step = build.mul(build.bit_and(build.shr(thread, bit), 1), units[axis])
            corner[axis] = build.add(corner[axis], step)
            left[axis], units[axis], bit = left[axis] - 1, 2 * units[axis], bit + 1
    return [*map(builder.let, ("first_row", "first_column"), corner)]


def lower_tiles(
    operands: Sequence[Operand], ending: Ending, dtype: DType, tiles: Tiles, cut: Cut | None
) -> KernelBody:
    builder, index = Builder(), ending.signature.index
    thread, (across, down, layer) = thread_number(builder, tiles.threads), group_position(index)
    origin = [
        builder.let(label, build.mul(number, extent))
        for label, number, extent in zip(("top", "left"), (down, across), tiles.tile, strict=True)
    ]
    loaders = [
        _Loader(builder, label, operand, dtype, tiles, extent)
        for label, operand, extent in zip("ab", operands, tiles.tile, strict=True)
    ]
    item, start, end = piece_of(builder, layer, operands[0].inner, cut)
    for loader, first in zip(loaders, origin, strict=True):
        loader.locate(thread, item, first)
    corner = _corner(builder, thread, tiles)
    # A thread's rows and columns come in chunks that are spread over the tile.
    offsets = [range(0, t, t * CHUNK // b) for t, b in zip(tiles.tile, tiles.block, strict=True)]
    zero = build.const(0, dtype)
    sums = [
        [builder.mutable("sum", zero) for _ in range(tiles.block.columns)]
        for _ in range(tiles.block.rows)
    ]

    builder.comment("Fetch the first slabs, which take what is left over from whole ones.")
    short = build.bit_and(build.sub(build.sub(end, start), 1), tiles.slab - 1)
    second = builder.let("second", build.add(build.add(start, short), 1))
    builder.add(*(each for loader in loaders for each in loader.copy_first(start, second)))
    side, following = builder.mutable("side", build.const(0)), build.variable("next", index)
    copies = [loader.copy_slowly(following, build.sub(1, side)) for loader in loaders]
    slabs = For(following, second, build.add(end, 1), build.const(tiles.slab, index))
    builder.add(slabs)
    with builder.inside(slabs.body):
        # Before the barrier, or a compiler would put them off to save registers.
        builder.comment("Fetch the next slabs while these are multiplied.")
        with builder.when(build.lt(following, end)):
            builder.add(*(each for loads, _ in copies for each in loads))
        builder.add(Barrier())
        with builder.loop("k", 0, tiles.slab, unrolled=True) as k:
            a, b = (
                loader.fragment(side, k, first, spread)
                for loader, first, spread in zip(loaders, corner, offsets, strict=True)
            )
            builder.add(
                *(
                    Assign(total, multiply_add(left, right, total))
                    for left, row in zip(a, sums, strict=True)
                    for right, total in zip(b, row, strict=True)
                )
            )
        builder.add(*(each for _, stores in copies for each in stores))
        builder.add(Assign(side, build.sub(1, side)))

    builder.comment("Finish the sums, and store them.")
    place = enter_layer(builder, ending.signature, layer)
    y, x = map(builder.let, "yx", map(build.add, origin, (build.cast(c, index) for c in corner)))
    for r, below in enumerate(offsets[0]):
        for c, beyond in enumerate(offsets[1]):
            at = build.add(y, below), build.add(x, beyond)
            block = GpuSinglePhase(ending.group, ending.signature, place, *at, Block(CHUNK, CHUNK))
            values = [sums[r * CHUNK + row][c * CHUNK + column] for row, column in block.places]
            block.store(builder, ending.given(values))
    scratch = tuple(loader.buffer for loader in loaders)
    return KernelBody(builder.body, scratch, tiles.resident(dtype.size), loads_ahead=True)


_DOTS_SIDE = 16
"""The threads' sums are added up as columns of so many, and then as one row."""


def lower_dots(
    operands: Sequence[Operand], ending: Ending, dtype: DType, tiles: Tiles, cut: Cut | None
) -> KernelBody:
    """A threadgroup to an output, whose threads share out the inner axis."""
    builder, index, threads = Builder(), ending.signature.index, tiles.threads
    thread, (x, y, layer) = thread_number(builder, threads), group_position(index)
    item, start, end = piece_of(builder, layer, operands[0].inner, cut)
    layers = [enter_layer(builder, each.signature, item) for each in operands]
    width = CHUNK if all(each.wide and not each.inner_is_rows for each in operands) else 1
    sums = [builder.mutable("sum", build.const(0, dtype)) for _ in range(width)]
    first = build.add(start, build.cast(build.mul(thread, width), index))
    with builder.loop("k", first, end, threads * width) as k:
        a, b = (
            [build.cast(value, dtype) for value in operand.values(place, k, outer, width)]
            for operand, place, outer in zip(operands, layers, (y, x), strict=True)
        )
        builder.add(*map(Assign, sums, map(multiply_add, a, b, sums)))

    def write(row: Expr, column: Expr, total: Element) -> None:
        ending.store_one(builder, layer, y, x, total[0])

    monoid, row = built_in("sum", dtype, 1), Block(1, threads // _DOTS_SIDE)
    stages = (Block(_DOTS_SIDE, row.columns), Block(_DOTS_SIDE, 1)), (row, row)
    partials = Partials(builder, monoid, thread, 1, 1, stages, write)
    total = monoid.tree([(each,) for each in sums])
    partials.put(*build.floor_divmod(thread, row.columns), {(0, 0): total})
    partials.finish()
    return KernelBody(builder.body, partials.scratch)


def lower_sum(partial: Buffer, pieces: Expr, layers: Expr, ending: Ending) -> KernelBody:
    """Adds up the pieces' products, which are packed, with a thread for each output."""
    builder, signature, threads = Builder(), ending.signature, SUMMING_THREADS
    thread = build.cast(thread_number(builder, threads), signature.index)
    number = build.add(build.mul(group_position(signature.index)[0], threads), thread)
    number = builder.let("number", number)
    count = builder.let("count", build.mul(build.mul(layers, signature.height), signature.width))
    with builder.when(build.lt(number, count)):
        total = builder.mutable("sum", build.const(0, partial.dtype))
        with builder.loop("piece", 0, pieces) as piece:
            term = kernel.load(partial, build.add(build.mul(piece, count), number))
            builder.add(Assign(total, build.add(total, term)))
        row, x = build.quot(number, signature.width), build.rem(number, signature.width)
        layer, y = build.quot(row, signature.height), build.rem(row, signature.height)
        ending.store_one(builder, layer, y, x, total)
    return KernelBody(builder.body)
