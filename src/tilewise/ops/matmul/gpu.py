"""Matrix products on a GPU: a tiled kernel, a dot-product kernel, and the sum after split-K.

In the tiled kernel a threadgroup computes one tile, a K-slab (a slice of the inner axis) at a time.
Slabs are double-buffered: while one pair is multiplied from threadgroup memory, the next is
prefetched into registers, and then stored in the other half. So there is one barrier a slab.

Only the first slab can be short, and rows or columns past the edge repeat the last ones, so the
loop has no bounds checks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.dtypes import DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Barrier, Buffer, For, Store
from tilewise.ir.monoids import MonoidElement, built_in
from tilewise.ir.traverse import rewrite, walk
from tilewise.lower.blocks import Layer, enter_layer
from tilewise.lower.builder import Builder, KernelBody
from tilewise.lower.gpu import wide_access
from tilewise.lower.gpu.threadgroup_reduce import Partials
from tilewise.lower.gpu.tiling import group_position, thread_divmod, thread_number
from tilewise.lower.pointwise import GpuSinglePhase, VariableValues
from tilewise.lower.signature import Signature
from tilewise.ops.matmul.schedule import SUMMING_THREADS, MatmulTiling, pitch
from tilewise.schedule.geometry import CHUNK
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block

_BANKS = 32
_NEIGHBOURS = 8
"""The elements along the inner axis that neighbouring threads load: one sector of memory, and few
enough that storing them down a column of the slab has no bank conflict."""
_THREAD_BITS = (1, 0, 1, 1, 0)
"""The axis of the tile that each low bit of a thread's number moves along. Near threads then read
few addresses on both, which threadgroup memory serves at once."""
_DOTS_SIDE = 16
"""The threads' sums are reduced in columns of this height, and then along one row."""


class Prologue(NamedTuple):
    """An operand, with the pointwise work that is fused into its loads."""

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
        """Returns `count` neighbours in a row of the geometry, which must all be inside it."""
        y, x = (inner, outer) if self.inner_is_rows else (outer, inner)
        block = GpuSinglePhase(self.group, self.signature, layer, y, x, Block(1, count))
        return block.known_inside().values()[0]


class Epilogue(NamedTuple):
    """The pointwise work that is fused into the stores. `variable` stands for the sum."""

    group: Group
    signature: Signature
    variable: Expr

    def bindings(self, sums: Sequence[Expr]) -> VariableValues:
        return {self.variable: [build.cast(each, self.variable.dtype) for each in sums]}

    def block(self, layer: Layer, y: Expr, x: Expr, shape: Block) -> GpuSinglePhase:
        return GpuSinglePhase(self.group, self.signature, layer, y, x, shape)

    def store_one(self, builder: Builder, layer: Expr, y: Expr, x: Expr, total: Expr) -> None:
        block = self.block(enter_layer(builder, self.signature, layer), y, x, Block(1, 1))
        block.known_inside().store(builder, self.bindings([total]))


class SplitK(NamedTuple):
    """The parameters of split-K, which cuts the inner axis into splits of `span` elements."""

    layers: Expr
    span: Expr


def _k_range(
    builder: Builder, layer: Expr, inner: Expr, split_k: SplitK | None
) -> tuple[Expr, Expr, Expr]:
    """Returns the operands' layer for a layer of the result, and its range of the inner axis."""
    if split_k is None:
        return layer, build.const(0, inner.dtype), inner
    split, item = build.floor_divmod(layer, split_k.layers)
    start = builder.let("start", build.mul(split, split_k.span))
    return item, start, builder.let("end", build.minimum(build.add(start, split_k.span), inner))


def multiply_add(a: Expr, b: Expr, total: Expr) -> Expr:
    if total.dtype.is_float:
        return build.call("fma", a, b, total)
    return build.add(build.mul(a, b), total)


def _zero_like(value: Expr) -> Expr:
    return kernel.vector(*[build.const(0, value.dtype)] * value.lanes)


class _Loader:
    """Copies an operand's K-slabs to threadgroup memory, with the inner axis down the rows."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        operand: Prologue,
        dtype: DType,
        tiles: MatmulTiling,
        extent: int,
    ) -> None:
        self.builder, self.name, self.operand, self.dtype = builder, name, operand, dtype
        self.threads, self.slab, self.extent = tiles.threads, tiles.slab, extent
        # Short rows that are stored whole go several at a time, and padding would cause conflicts.
        is_packed = operand.inner_is_rows and extent < _BANKS
        self.pitch = extent if is_packed else pitch(extent, dtype.size)
        self.half = tiles.slab * self.pitch
        self.buffer = Buffer(f"{name}_slabs", dtype, "threadgroup", 2 * self.half)
        self.width = CHUNK if operand.wide and extent * tiles.slab >= CHUNK * tiles.threads else 1

    def _position(self, number: Expr) -> tuple[Expr, Expr]:
        """Where in the slab the `number`th access lies, along the inner axis and the other."""
        if self.operand.inner_is_rows:
            inner, outer = build.floor_divmod(number, self.extent // self.width)
            return inner, build.mul(outer, self.width)
        rest, near = build.floor_divmod(number, _NEIGHBOURS // self.width)
        far, outer = thread_divmod(rest, self.extent)
        return build.add(build.mul(far, _NEIGHBOURS), build.mul(near, self.width)), outer

    def locate(self, thread: Expr, layer: Expr, first: Expr) -> None:
        builder, signature = self.builder, self.operand.signature
        self.layer = enter_layer(builder, signature, layer)
        first_access = [
            builder.let(f"{self.name}_{n}", at)
            for n, at in zip("ki", self._position(thread), strict=True)
        ]
        count = self.extent * self.slab // self.width
        self.accesses = [
            tuple(map(build.add, first_access, self._position(build.const(number))))
            for number in range(0, count, self.threads)
        ]
        last = build.sub(self.operand.outer, self.width if self.operand.inner_is_rows else 1)
        self.positions = {
            outer: builder.let(
                f"{self.name}_at",
                build.minimum(build.add(first, build.cast(outer, last.dtype)), last),
            )
            for outer in dict.fromkeys(outer for _, outer in self.accesses)
        }

    def _values(self, start: Expr, end: Expr | None = None) -> list[list[Expr]]:
        """Returns a thread's share of the slab that begins at `start`, padded with 0 from `end`."""
        share = []
        for inner, outer in self.accesses:
            k = build.add(start, build.cast(inner, start.dtype))
            exists = build.lt(k, end) if end else build.TRUE
            at = build.select(exists, k, start), self.positions[outer]
            values = self.operand.values(self.layer, *at, self.width)
            share.append([build.select(exists, build.cast(v, self.dtype), 0) for v in values])
        return share

    def _stores(self, side: Expr, share: Sequence[Sequence[Expr]]) -> list[Store]:
        stores: list[Store] = []
        for (inner, outer), values in zip(self.accesses, share, strict=True):
            start = build.add(build.mul(side, self.half), build.mul(inner, self.pitch))
            start = build.add(start, outer)
            if self.operand.inner_is_rows:
                stores += wide_access.stores(self.buffer, start, values, self.width > 1)
            else:
                down = (build.add(start, step * self.pitch) for step in range(self.width))
                stores += map(Store, [self.buffer] * self.width, down, values)
        return stores

    def copy_first(self, start: Expr, end: Expr) -> list[Store]:
        return self._stores(build.const(0), self._values(start, end))

    def prefetch(self, start: Expr, side: Expr) -> tuple[list[Assign], list[Store]]:
        """Returns the loads into registers, and separately the stores that wait for them."""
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
        columns = (build.const(offset + lane) for offset in offsets for lane in range(CHUNK))
        return [wide_access.element(self.buffer, start, column, True) for column in columns]


def _corner(builder: Builder, thread: Expr, tiles: MatmulTiling) -> list[Expr]:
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
    operands: Sequence[Prologue],
    epilogue: Epilogue,
    dtype: DType,
    tiles: MatmulTiling,
    split_k: SplitK | None,
) -> KernelBody:
    builder, index = Builder(), epilogue.signature.index
    thread, (across, down, layer) = thread_number(builder, tiles.threads), group_position(index)
    origin = [
        builder.let(label, build.mul(number, extent))
        for label, number, extent in zip(("top", "left"), (down, across), tiles.tile, strict=True)
    ]
    loaders = [
        _Loader(builder, label, operand, dtype, tiles, extent)
        for label, operand, extent in zip("ab", operands, tiles.tile, strict=True)
    ]
    operand_layer, start, end = _k_range(builder, layer, operands[0].inner, split_k)
    for loader, first in zip(loaders, origin, strict=True):
        loader.locate(thread, operand_layer, first)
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
    copies = [loader.prefetch(following, build.sub(1, side)) for loader in loaders]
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
    entered = enter_layer(builder, epilogue.signature, layer)
    y, x = map(builder.let, "yx", map(build.add, origin, (build.cast(c, index) for c in corner)))
    for r, below in enumerate(offsets[0]):
        for c, beyond in enumerate(offsets[1]):
            at = build.add(y, below), build.add(x, beyond)
            block = epilogue.block(entered, *at, Block(CHUNK, CHUNK))
            values = [sums[r * CHUNK + row][c * CHUNK + column] for row, column in block.positions]
            block.store(builder, epilogue.bindings(values))
    scratch = tuple(loader.buffer for loader in loaders)
    return KernelBody(builder.body, scratch, tiles.resident(dtype.size), loads_ahead=True)


def lower_dots(
    operands: Sequence[Prologue],
    epilogue: Epilogue,
    dtype: DType,
    tiles: MatmulTiling,
    split_k: SplitK | None,
) -> KernelBody:
    """Lowers a threadgroup to each output, whose threads share the inner axis."""
    builder, index, threads = Builder(), epilogue.signature.index, tiles.threads
    thread, (x, y, layer) = thread_number(builder, threads), group_position(index)
    operand_layer, start, end = _k_range(builder, layer, operands[0].inner, split_k)
    layers = [enter_layer(builder, each.signature, operand_layer) for each in operands]
    width = CHUNK if all(each.wide and not each.inner_is_rows for each in operands) else 1
    sums = [builder.mutable("sum", build.const(0, dtype)) for _ in range(width)]
    first = build.add(start, build.cast(build.mul(thread, width), index))
    with builder.loop("k", first, end, threads * width) as k:
        a, b = (
            [build.cast(value, dtype) for value in operand.values(entered, k, outer, width)]
            for operand, entered, outer in zip(operands, layers, (y, x), strict=True)
        )
        builder.add(*map(Assign, sums, map(multiply_add, a, b, sums)))

    def write(row: Expr, column: Expr, total: MonoidElement) -> None:
        epilogue.store_one(builder, layer, y, x, total[0])

    monoid, row = built_in("sum", dtype, 1), Block(1, threads // _DOTS_SIDE)
    stages = (Block(_DOTS_SIDE, row.columns), Block(_DOTS_SIDE, 1)), (row, row)
    partials = Partials(builder, monoid, thread, 1, 1, stages, write)
    total = monoid.tree([(each,) for each in sums])
    partials.put(*build.floor_divmod(thread, row.columns), {(0, 0): total})
    partials.finish()
    return KernelBody(builder.body, partials.scratch)


def lower_sum(partial: Buffer, splits: Expr, layers: Expr, epilogue: Epilogue) -> KernelBody:
    """Lowers the sum of split-K's packed partial products, with a thread for each output."""
    builder, signature, threads = Builder(), epilogue.signature, SUMMING_THREADS
    thread = build.cast(thread_number(builder, threads), signature.index)
    number = build.add(build.mul(group_position(signature.index)[0], threads), thread)
    number = builder.let("number", number)
    count = builder.let("count", build.mul(build.mul(layers, signature.height), signature.width))
    with builder.when(build.lt(number, count)):
        total = builder.mutable("sum", build.const(0, partial.dtype))
        with builder.loop("piece", 0, splits) as split:
            term = kernel.load(partial, build.add(build.mul(split, count), number))
            builder.add(Assign(total, build.add(total, term)))
        row, x = build.quot(number, signature.width), build.rem(number, signature.width)
        layer, y = build.quot(row, signature.height), build.rem(row, signature.height)
        epilogue.store_one(builder, layer, y, x, total)
    return KernelBody(builder.body)
