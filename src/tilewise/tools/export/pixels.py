"""Turns the loads and stores of single channels into those of whole pixels.

Until here, an index into a texture is a "coordinates" node, and so is one into a buffer of
interleaved channels, whose pixels count as slices.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewise.codegen.rewrites import Rewriter
from tilewise.codegen.rewrites.buffers import Vectors, from_bits, to_bits
from tilewise.codegen.shader import Texture
from tilewise.dtypes import F32, U32, DType
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import (
    Assign,
    Atomic,
    Break,
    Buffer,
    Comment,
    If,
    Kernel,
    Let,
    Statement,
    Store,
    lane,
    load,
    statements,
    vector,
)
from tilewise.ir.passes import Pass
from tilewise.ir.statements import expressions
from tilewise.lower.signature import Pixels
from tilewise.plan.textures import has_format
from tilewise.targets.limits import GpuLimits
from tilewise.tools.export import textures


class Unaddressable(Exception):
    """A kernel uses these buffers other than pixel by pixel."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.buffers = set(buffers)


@dataclass(frozen=True, eq=False)
class _Storage(abc.ABC):
    """How the pixels of an array are held."""

    buffer: Buffer
    dtype: DType
    channels: int

    def position(self, x: Expr, y: Expr, number: Expr) -> Expr:
        return number

    def read(self, position: Expr, into: "_WholePixels") -> Expr:
        """A vector with a lane for each channel."""
        return load(self.buffer, position, self.buffer.lanes)

    def value(self, component: Expr) -> Expr:
        """A channel, in the array's type or a wider one."""
        return component

    def held(self, value: Expr, definition: Callable[[Expr], Expr]) -> Expr:
        """The inverse of `value`."""
        return value

    @abc.abstractmethod
    def written(self, components: Sequence[Expr], into: "_WholePixels") -> Expr: ...


class _InVectors(_Storage):
    def written(self, components: Sequence[Expr], into: "_WholePixels") -> Expr:
        return vector(*components)


class _InWords(_Storage):
    """Narrow channels that fill one or two words, for a language with no narrow types."""

    @property
    def _shifts(self) -> Expr:
        offsets = (each * self.dtype.bits % U32.bits for each in range(self.channels))
        return vector(*(build.const(each, U32) for each in offsets))

    def read(self, position: Expr, into: "_WholePixels") -> Expr:
        words, each = into.let("word", super().read(position, into)), 4 // self.dtype.size
        spread = (
            node("swizzle", U32, (words,), tuple(c // each for c in range(self.channels)), 4)
            if words.lanes > 1
            else build.spread(words, self.channels)
        )
        return build.bit_and(build.shr(spread, self._shifts), self.dtype.unsigned.limits[1])

    def value(self, component: Expr) -> Expr:
        return from_bits(component, self.dtype)

    def held(self, value: Expr, definition: Callable[[Expr], Expr]) -> Expr:
        return to_bits(value)

    def written(self, components: Sequence[Expr], into: "_WholePixels") -> Expr:
        fields = into.let("fields", build.shl(vector(*components), self._shifts))
        parts, each = [lane(fields, c) for c in range(self.channels)], 4 // self.dtype.size
        starts = range(0, self.channels, each)
        return vector(*(functools.reduce(build.bit_or, parts[at : at + each]) for at in starts))


@dataclass(frozen=True, eq=False)
class InTexels(_Storage):
    buffer: Texture
    bound_sampler: Mapping[str, str] | None = None
    """The sampler that another kernel has given the texture. It has only one."""

    def position(self, x: Expr, y: Expr, number: Expr) -> Expr:
        return vector(x, y, *[number] * self.buffer.layered)

    def read(self, position: Expr, into: "_WholePixels") -> Expr:
        return load(self.buffer, position, 4)

    def value(self, component: Expr) -> Expr:
        return textures.from_component(self.buffer, component)

    def held(self, value: Expr, definition: Callable[[Expr], Expr]) -> Expr:
        return textures.to_component(self.buffer, self.dtype, value, definition)

    def written(self, components: Sequence[Expr], into: "_WholePixels") -> Expr:
        """One channel is grey, where the format has colours, and a missing alpha is opaque."""
        if self.channels == 1 and self.buffer.format.startswith("rgba"):
            components = [into.let("grey", components[0])] * 3
        others = (build.const(each, self.buffer.dtype) for each in (0, 0, 0, 1)[len(components) :])
        return vector(*components, *others)


def _storage_of(buffer: Pixels, limits: GpuLimits) -> _Storage | None:
    """None if the target has no type for the pixels."""
    words, rest = divmod(buffer.lanes * buffer.dtype.size, 4)
    if not has_format(buffer.dtype) or not (limits.has_narrow_types or buffer.lanes != 3):
        return None
    if limits.has_narrow_types or buffer.dtype.size == 4:
        return _InVectors(Vectors(**vars(buffer)), buffer.dtype, buffer.lanes)
    packed = dataclasses.replace(Vectors(**vars(buffer)), dtype=U32, lanes=words)
    return None if rest else _InWords(packed, buffer.dtype, buffer.lanes)


class _WholePixels(Rewriter):
    def __init__(
        self,
        storages: Mapping[Buffer, _Storage],
        flat: Iterable[Buffer],
        strides: Mapping[Expr, Expr],
    ) -> None:
        super().__init__()
        self.storages = storages
        self.sampled: dict[Buffer, _Storage] = {}
        """The textures that want a sampler, each as it would be with one."""
        self.buffers = {each: dataclasses.replace(Buffer(**vars(each)), lanes=1) for each in flat}
        self.buffers |= {buffer: each.buffer for buffer, each in storages.items()}
        self.keeps_order = bool(strides)
        """Whether two positions that are stored to may turn out the same, as a user's may."""
        self.values = dict(strides)
        self.wide: dict[Expr, Expr] = {}
        """For a narrow value, the same in the type in which it was read."""
        self.origins: dict[Expr, tuple[Buffer, Expr, Expr]] = {}
        """The texture, slice and channel that a value was read from."""
        self.reads: dict[tuple[_Storage, Expr], Expr] = {}
        """The pixels that have been read, and are in scope."""
        self.recent: dict[Expr, Expr] = {}
        """The `definitions` that nothing can have changed since."""
        self.unfinished: dict[tuple[Buffer, Expr, Expr | None], dict[int, Expr]] = {}
        """The channels stored so far in this block, by array, position and mask."""
        self.unfit: set[Buffer] = set()

    def block(self, body: Sequence[Statement]) -> list[Statement]:
        reads, unfinished = self.reads, self.unfinished
        self.reads, self.unfinished = dict(reads), {}
        rewritten: list[Statement] = []
        for statement in map(self._with_mask, body):
            outer, self.body = self.body, rewritten
            if not isinstance(statement, Let | Comment) and not self._stores_pixels(statement):
                self._before_effect(statement)
            self.body = outer
            rewritten += super().block([statement])
        self.unfit.update(buffer for buffer, *_ in self.unfinished)
        self.reads, self.unfinished = (
            {k: v for k, v in reads.items() if k in self.reads},
            unfinished,
        )
        return rewritten

    def _stores_pixels(self, statement: Statement) -> bool:
        return isinstance(statement, Store) and statement.buffer in self.storages

    def _with_mask(self, statement: Statement) -> Statement:
        """Each channel of a pixel may have an `if` of its own."""
        match statement:
            case If(condition, [Store(buffer) as store], []) if buffer in self.storages:
                if self.storages[buffer].channels > 1:
                    return dataclasses.replace(store, mask=condition)
        return statement

    def _before_effect(self, statement: Statement) -> None:
        """Keeps what is yet to be stored from a statement that may change variables or memory."""
        leaves = any(isinstance(each, Break) for each in statements([statement]))
        for (buffer, *where), channels in self.unfinished.items():
            if leaves or not all(map(self.is_invariant, filter(None, where))):
                self.unfit.add(buffer)
            channels.update({c: self._snapshot(each) for c, each in channels.items()})
        if not isinstance(statement, If | Assign | Store):  # a loop's effects precede its body too
            self._forget()

    def _forget(self) -> None:
        self.recent = {}
        self.reads = {k: v for k, v in self.reads.items() if self.is_invariant(k[1])}

    def _lasting(self, variable: Expr) -> Expr:
        """What a variable stands for, so that two with one definition are seen to be the same."""
        value = self.definitions.get(variable, variable)
        return value if self.is_invariant(value) else variable

    def _snapshot(self, value: Expr) -> Expr:
        return value if self.is_invariant(value) else self.let("t", value)

    def _definition(self, value: Expr) -> Expr:
        return self.recent.get(value, value)

    def rule(self, expr: Expr) -> Expr:
        match expr.op:
            case "var":
                return self.values.get(expr, expr)
            case "coordinates":  # a variable that stood for coordinates has counted as slices
                x, y, number, channel = expr.args
                return build.add(build.coordinates(x, y, 0, channel), number)
            case "cast" if (source := expr.args[0]) in self.origins:
                is_wider = source in self.wide and expr.dtype.size >= 4
                cast = _converted(self.wide[source], expr.dtype) if is_wider else expr
                self.origins[cast] = self.origins[source]
                return cast
            case "sampled":
                return self._sample(expr) or expr.args[0]
            case "load" if expr.attr in self.storages:
                return self._load(expr)
            case "load" if expr.attr in self.buffers:
                return load(self.buffers[expr.attr], _flat_index(expr.attr, expr.args[0]))
        return expr

    def _locate(self, buffer: Buffer, index: Expr, value: Expr) -> tuple[Expr, Expr]:
        """A pixel's position, and the channel."""
        storage, (*position, channel) = self.storages[buffer], build.coordinates_of(index)
        is_flat = index.op != "coordinates" and index.bounds != (0, 0)
        if (is_flat and not isinstance(buffer, Pixels)) or value.lanes > 1:
            self.unfit.add(buffer)
        return storage.position(*position), channel if storage.channels > 1 else build.const(0)

    def _shared(self, storage: _Storage, position: Expr) -> Expr:
        if storage.channels == 1:
            return storage.read(position, self)
        if (storage, position) not in self.reads:
            self.reads[storage, position] = self.let("texel", storage.read(position, self))
        return self.reads[storage, position]

    def _load(self, element: Expr) -> Expr:
        buffer, storage = element.attr, self.storages[element.attr]
        position, channel = self._locate(buffer, element.args[0], element)
        if buffer.writable or (channel.op != "const" and isinstance(buffer, Pixels)):
            self.unfit.add(buffer)
        wide = storage.value(_component(self._shared(storage, position), channel, storage.channels))
        value = _converted(wide, element.dtype)
        self.wide[value] = wide
        self.origins[value] = buffer, build.coordinates_of(element.args[0])[2], channel
        return value

    def _sample(self, sampled: Expr) -> Expr | None:
        _, tap, x, y = sampled.args
        buffer, number, channel = self.origins.get(tap) or (None, tap, tap)
        storage = self.storages[buffer] if buffer else None
        if not isinstance(storage, InTexels):
            return None
        texture, wanted = storage.buffer, textures.sampler_for(storage.buffer, *sampled.attr)
        if buffer and wanted and not texture.sampler and storage.bound_sampler in (None, wanted):
            with_one = dataclasses.replace(texture, sampler=wanted)
            self.sampled.setdefault(buffer, dataclasses.replace(storage, buffer=with_one))
        if not wanted or texture.sampler != wanted:
            return None
        texel = self._shared(storage, storage.position(x, y, build.cast(number, F32)))
        component = build.cast(_component(texel, channel, storage.channels), F32)
        value = textures.from_component(texture, component, sampled.attr[0] == "nearest")
        return _converted(value, sampled.dtype)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(variable, value, False) if value.op == "coordinates":
                self.values[variable] = build.coordinates(*(self.let("t", e) for e in value.args))
            case Let(variable, value, False):
                self._let(variable, value)
            case Store(buffer) if buffer in self.storages:
                self._store(statement)
            case Store(buffer, index, value) if buffer in self.buffers:
                self.emit(Store(self.buffers[buffer], _flat_index(buffer, index), value))
                self._forget()
            case _:
                if isinstance(statement, Atomic) and statement.buffer in self.buffers:
                    self.unfit.add(statement.buffer)
                self.emit(statement)
                if isinstance(statement, Assign | Store | Atomic):
                    self._forget()

    def _let(self, variable: Expr, value: Expr) -> None:
        """A narrow value stays in the type in which it was read."""
        stands_for = variable
        if value in self.wide and self.wide[value].dtype.size > value.dtype.size:
            wide = self.let(variable.attr.name, self.wide[value])
            stands_for = self.values[variable] = _converted(wide, value.dtype)
            self.wide[stands_for] = wide
        else:
            self.emit(Let(variable, value))
            self.recent[variable] = self.definitions[variable]
        if value in self.origins and all(map(self.is_invariant, self.origins[value][1:])):
            self.origins[stands_for] = self.origins[value]

    def _store(self, store: Store) -> None:
        buffer, storage = store.buffer, self.storages[store.buffer]
        position, channel = self._locate(buffer, store.index, store.value)
        key = buffer, position, store.mask and self._lasting(store.mask)
        is_interrupted = any(each[0] is buffer and each != key for each in self.unfinished)
        if channel.op != "const" or (self.keeps_order and is_interrupted):
            self.unfit.add(buffer)
            return
        channels = self.unfinished.setdefault(key, {})
        channels[channel.attr] = self._widened(storage.held(store.value, self._definition))
        if channels.keys() == set(range(storage.channels)):
            del self.unfinished[key]
            pixel = storage.written([channels[each] for each in sorted(channels)], self)
            written = Store(storage.buffer, position, pixel)
            outer, self.body = self.body, []
            self.emit(written)
            self.body = [*outer, If(store.mask, self.body)] if store.mask else outer + self.body

    def _widened(self, value: Expr) -> Expr:
        """`value`, without a narrowing of what was read that its last conversion undoes."""
        if value.op == "div":
            return build.with_args(value, (self._widened(value.args[0]), value.args[1]))
        return self.rule(value) if value.op == "cast" else value


def _converted(value: Expr, dtype: DType) -> Expr:
    """`value`, which `dtype` holds exactly."""
    is_truncated = value.dtype.is_float and not dtype.is_float
    return node("cast", dtype, (value,)) if is_truncated else build.cast(value, dtype)


def _component(pixel: Expr, channel: Expr, count: int) -> Expr:
    chosen = lane(pixel, 0)
    for each in range(1, count):
        chosen = build.select(build.eq(channel, each), lane(pixel, each), chosen)
    return chosen


def _flat_index(buffer: Buffer, index: Expr) -> Expr:
    *_, number, channel = build.coordinates_of(index)
    return build.add(build.mul(number, buffer.lanes), channel)


@Pass.USE_PIXELS()
def use_pixels(
    kernel: Kernel,
    in_texels: Mapping[Buffer, InTexels],
    limits: GpuLimits,
    strides: Mapping[Expr, Expr] | None = None,
) -> Kernel:
    """Accesses textures by texel, and buffers of interleaved channels by pixel where it can.

    An explicit kernel's `strides` are yet to be replaced by coordinates.
    """
    pixels = [each for each in kernel.arrays if isinstance(each, Pixels)]
    storages: dict[Buffer, _Storage] = {
        each: storage for each in pixels if (storage := _storage_of(each, limits))
    }
    storages.update(in_texels)
    while True:
        flat = [each for each in pixels if each not in storages]
        rewriter = _WholePixels(storages, flat, strides or {})
        rewritten = rewriter.rewrite(kernel)
        if unfit := rewriter.unfit.intersection((*in_texels, *flat)):
            raise Unaddressable(unfit)
        if not (rewriter.unfit or rewriter.sampled):
            break
        storages |= rewriter.sampled
        storages = {each: held for each, held in storages.items() if each not in rewriter.unfit}
    if any(each.op == "coordinates" for each in expressions(rewritten.body)):
        raise Unaddressable((*in_texels, *pixels))
    return rewritten
