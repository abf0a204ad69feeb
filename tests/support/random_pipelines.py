"""Seeded random fused functions, with arguments of any type, layout and strides.

Each is one text that runs twice: compiled, and on NumPy arrays. Values stay small multiples of a
power of two, so every device must give exactly the reference's result.
"""

import functools
import random
import types
from typing import NamedTuple

import numpy as np

import tilewise as tw
from tests.support import random_programs, reference
from tests.support.reference import MODES

_TYPES = "u1 u1 u1 f4 f4 f4 bool i1 u2 i2 i4 i8 f2 f8".split()
_LAYOUTS = "HW HW HW HW HWC HWC HWC CHW NHW NHWC NCHW HWN W NW WC DHW DHWC".split()
_WIDTHS = 1, 2, 3, 7, 16, 31, 64, 67, 130, 260, 515
_UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_ASIDE = -2, -1, 0, 1
_MOST_PIXELS = 12_000
_MOST_PIXELS_IN_PYTHON = 600


class _Shifted:
    """An image of shape ([channels,] batch, *spatial), read at every pixel at once."""

    def __init__(self, array, rank, mode, cval):
        self.array, self.mode, self.cval = array, mode, cval
        self.shape = array.shape[-rank:]
        self.here = np.indices((array.shape[-rank - 1], *self.shape))

    def at(self, *position):
        index, inside = [self.here[0]], True
        for place, extent in zip(position, self.shape, strict=True):
            place = np.asarray(place, int)
            reach = np.abs(place).max() + 1
            mode = "wrap" if self.mode == "constant" else self.mode
            index.append(reference.pad(np.arange(extent), [(reach, reach)], mode)[place + reach])
            inside = inside & (place >= 0) & (place < extent)
        found = self.array[..., *index]
        return np.where(inside, found, self.cval) if self.mode == "constant" else found

    def __getitem__(self, offsets):
        return self.at(*map(np.add, self.here[1:], offsets))


def _stored(values, dtype):
    if dtype is None or np.dtype(dtype).kind == "f":
        return values
    return np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)


def _in_numpy(rank, mode, cval):
    """What the text uses, for float64 arrays of shape ([channels,] batch, *spatial)."""
    scope = types.SimpleNamespace()

    def stencil(body):
        def call(*images, mode=mode, cval=cval, dtype=None):
            windows = [_Shifted(each, rank, mode, cval) for each in images]
            scope.position = lambda: windows[0].here[1:]
            result = body(*windows)
            result = np.stack(np.broadcast_arrays(*result)) if type(result) is list else result
            return _stored(result * 1.0, dtype)

        return call

    def windowed(combine):
        def call(img, size, mode=mode, cval=cval, origin=0):
            layout = "N" * (img.ndim - rank) + "DHW"[-rank:]
            shape = np.shape(size) if type(size) is list else size
            shifted = reference.windows(img, shape, origin, mode, cval, layout)
            return combine(np.stack([each for _, each in shifted], -1), size)

        return call

    def dilate(img, size, mode=mode, cval=cval):
        return -scope.erode(-img, size, mode, -cval, origin=[each % 2 - 1 for each in size])

    def iterate(step, count, state, *fixed):
        return functools.reduce(lambda state, _: step(state, *fixed), range(count), state)

    def sweep(body):
        def call(img, first, outside, reverse):
            """After as many passes as there are rows, each has seen its right row before."""
            result, window = img, _Shifted(img, rank, mode, cval)
            for _ in range(window.shape[0]):
                step = (1 if reverse else -1, *[0] * (rank - 1))
                before = _Shifted(result, rank, "constant", first)[step]
                beside = _Shifted(before, rank, "constant", outside)
                result = body({dx: beside[*[0] * (rank - 1), dx] for dx in _ASIDE}, window)
            return result

        return call

    def tile_reduce(img, tile, op):
        for axis, size in enumerate(tile, -rank):
            img = _UFUNCS[op].reduceat(img, range(0, img.shape[axis], size), axis)
        return img

    vars(scope).update(
        axis=lambda in_arrays, here: here,
        scan=lambda img, op, axis: _UFUNCS[op].accumulate(img, axis),
        reduce=lambda img, op, axis, keepdims: _UFUNCS[op].reduce(img, axis, keepdims=keepdims),
        integral=lambda img: functools.reduce(np.cumsum, range(-rank, 0), img),
        iterate=iterate,
        sweep=sweep,
        tile_reduce=tile_reduce,
        stencil=stencil,
        correlate=windowed(lambda values, weights: values @ np.ravel(weights)),
        box=windowed(lambda values, _: values.mean(-1)),
        median=windowed(lambda values, _: np.sort(values)[..., values.shape[-1] // 2]),
        erode=windowed(lambda values, _: values.min(-1)),
        dilate=dilate,
        cast=_stored,
        each=lambda body, *values: np.vectorize(lambda *some: body(*map(int, some)))(*values),
    )
    return scope


_COMPILED = types.SimpleNamespace(
    **vars(tw),
    axis=lambda here, in_reference: here,
    each=lambda body, *values: body(*map(int, values)),
)


class _Image(NamedTuple):
    """Its values are integers from -256 to 255."""

    name: str
    channels: int | None


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layout = self.pick(*_LAYOUTS)
        self.rank = sum(letter in "DHW" for letter in self.layout)
        while True:
            self.sizes = {
                "N": self.pick(1, 2, 3), "C": self.pick(1, 2, 3, 3, 4, 5, 11),
                "D": self.pick(1, 2, 6),
                "H": self.pick(1, 2, 5, 9, 33, 70), "W": self.pick(*_WIDTHS),
            }  # fmt: skip
            self.pixels = np.prod([self.sizes[letter] for letter in self.layout])
            if self.pixels <= _MOST_PIXELS:
                break
        self.mode, self.cval = self.pick(*MODES), self.pick(0, 7, -3)
        channels = self.sizes["C"] if "C" in self.layout else None
        self.inputs = [_Image("a", channels), _Image("b", self.pick(channels, channels, None))]
        self.images, self.stencils, self.lines = list(self.inputs), [], []

    def pick(self, *choices):
        return self.random.choice(choices)

    def per_axis(self, *choices):
        """Modest along the depth, where windows multiply."""
        options = (choices[:2], choices, choices)[-self.rank :]
        return tuple(self.pick(*each) for each in options)

    def offset(self):
        offsets = self.per_axis(0, 1, 0, 0, -1, -1, 1, 2, -2, 3, -5)
        return (*offsets[:-1], self.pick(*offsets[-1:] * 15, 9, -17, 70, -600))

    def read(self, names):
        name, kind = self.pick(*names), self.random.random()
        if kind < 0.06:
            places = (
                self.pick(f"p[{k}] * 2 - 3", f"{name}.shape[{k}] - p[{k}]")
                for k in range(self.rank)
            )
            return f"{name}.at({', '.join(places)})"
        if kind < 0.1:
            return f"{name}[{'0, ' * (self.rank - 1)}p[0] % 5 - 2,]"
        return f"{name}[{self.offset()}]"

    def expression(self, leaf, depth=2):
        if depth == 0:
            return leaf()
        x, y = self.expression(leaf, depth - 1), self.expression(leaf, self.pick(0, depth - 1))
        return self.pick(
            f"({x} + {y})", f"({x} - {y})", f"({x} * {self.pick(3, -2, 0.5)} + {y})",
            f"({x} % 61 * ({y} % 7))", f"np.{self.pick('minimum', 'maximum')}({x}, {y})",
            f"np.where({x} > {y}, {leaf()}, {self.pick('-9', leaf())})", f"abs({x} - {y})",
            f"({x} + p[{self.random.randrange(self.rank)}] % 9)",
        )  # fmt: skip

    def recent(self):
        return self.pick(*self.images[-1:] * 5, *self.images)

    def border(self):
        own = f"mode={self.pick(*MODES)!r}, cval={self.pick(0, 5, -40)}, "
        return own * (self.random.random() < 0.2)

    def define(self, result, images):
        name = f"stencil{len(self.stencils)}"
        lines = "@tw.stencil", f"def {name}({', '.join('uv'[:images])}):", "    p = tw.position()"
        self.stencils.append("\n".join((*lines, f"    return {result}")))
        return name

    def apply(self, result, *images):
        name = self.define(result, len(images))
        dtype = self.pick(*[None] * 6, "u1", "i2", "f4")
        return f"{name}({', '.join(each.name for each in images)}, {self.border()}{dtype=})"

    def pair(self):
        first = self.recent()
        return first, self.pick(*(e for e in self.images if e.channels in (first.channels, None)))

    def stencil(self):
        first, second = self.pair()
        result = f"{self.expression(lambda: self.read('uuv'))} + u[{self.offset()}]"
        return self.apply(result, first, second), first.channels

    def mixing(self):
        image, count = self.recent(), self.pick(None, 2, 3)
        if "C" not in self.layout or image.channels is None:
            return self.stencil()

        def leaf():
            channel = self.random.randrange(image.channels)
            return self.read("u") + self.pick(f"[{channel}]", f"[{channel}]", ".max(0)")

        parts = ", ".join(self.expression(leaf, 1) for _ in range(count or 1))
        return self.apply(f"[{parts}]" if count else parts, image), count

    def long_sum(self):
        image, reach = self.recent(), self.pick(9, 40, 150)
        zeros = "0, " * (self.rank - 1)
        offset = self.pick(f"{zeros}k,", f"k, {zeros}")
        result = f"sum(u[{offset}] * (k % 3) for k in range(-{reach}, {self.pick(2, reach)}))"
        return self.apply(result, image), image.channels

    def branching(self):
        """A random function of branches and loops, which Python runs on each pixel."""
        image = self.recent()
        if self.pixels > _MOST_PIXELS_IN_PYTHON or image.channels:
            return self.stencil()
        values = ", ".join(f"u[{self.offset()}] % 256" for _ in range(3))
        return self.apply(f"tw.each(branching, {values})", image), None

    def library(self):
        image = self.recent()
        shape = self.per_axis(1, 2, 3, 3, 4, 5)
        weights = np.reshape([self.random.randint(-3, 3) for _ in range(np.prod(shape))], shape)
        name, argument = self.pick(
            ("correlate", weights.tolist()),
            ("box", self.per_axis(1, 2, 4, 8, 16)),
            ("median", self.per_axis(1, 2, 3, 3, 4)),
            (self.pick("erode", "dilate"), self.per_axis(1, 2, 3, 6, 13)),
        )
        # The reference has only floats, so no stage may saturate or be rounded to its type.
        border = self.border()
        may_leave_type = name == "box" or "constant" in border + self.mode
        source = f"tw.cast({image.name}, 'i2')" if may_leave_type else image.name
        value = f"tw.{name}({source}, {argument}, {border})"
        return f"{value} * 1.0" if name == "box" else value, image.channels

    def reused(self):
        """The work behind the last image is needed both before a tile and after it."""
        image = self.images[-1]
        tiled = self.apply(self.read("u"), image._replace(name=f"{image.name} // 3"))
        return f"{tiled} * {image.name}", image.channels

    def axis_of(self, image):
        """A spatial one, as it is counted in the arrays and in the reference's."""
        letter = self.pick(*"DHW"[-self.rank :])
        return f"tw.axis({self.letters(image).index(letter)}, {'DHW'.index(letter) - 3})"

    def iteration(self):
        image, other = self.pair()
        value = f"{self.expression(lambda: self.read('uuv'), 1)} + u[{self.offset()}]"
        step, count = self.define(f"({value}) // 1 % 256", 2), self.pick(0, 1, 2, 5, 11)
        state = f"tw.cast({image.name}, {self.pick('u1', 'i2', 'f4')!r})"
        return f"tw.iterate({step}, {count}, {state}, {other.name})", image.channels

    def sweep(self):
        image, name = self.recent(), f"sweep{len(self.stencils)}"
        if self.rank == 1:
            return self.stencil()
        a, b, c = (f"above[{self.pick(*_ASIDE)}]" for _ in range(3))
        value = f"(u[{self.offset()}] + np.minimum({a}, {b}) + 2 * {c}) % 256"
        self.stencils.append(f"@tw.sweep\ndef {name}(above, u):\n    return {value}")
        options = f"first=3, outside=200, reverse={self.pick(False, False, True)}"
        return f"{name}({image.name}, {options})", image.channels

    def totals(self):
        image = self.recent()
        along = f"{image.name}, {self.pick('sum', 'sum', 'min', 'max')!r}, {self.axis_of(image)}"
        totals = self.pick(
            f"scan({along})", f"reduce({along}, keepdims=True)", f"integral({image.name})"
        )
        # Signed, since unsigned 64-bit totals would wrap below 0.
        return f"tw.cast(tw.{totals}, {self.pick('i4', 'f4')!r}) - {image.name}", image.channels

    def arithmetic(self):
        first, second = self.pair()
        return f"{first.name} * level - {second.name}", first.channels

    def add_stage(self):
        kinds = """stencil stencil library library mixing long_sum branching arithmetic reused
            totals totals iteration sweep"""
        value, channels = getattr(self, self.pick(*kinds.split()))()
        narrowed = self.pick(
            f"({value}) // 1 % 256",
            f"({value}) // 2 % 255 - 128",
            f"tw.cast(({value}) % 300 - 20, {self.pick('u1', 'i1')!r})",
        )
        self.images.append(_Image(f"stage{len(self.lines)}", channels))
        self.lines.append(f"    {self.images[-1].name} = {narrowed}")

    def text(self):
        for _ in range(self.pick(1, 2, 2, 3, 3, 4, 6)):
            self.add_stage()
        self.outputs = [self.images[-1], self.pick(*self.images)][: self.pick(1, 1, 2)]
        results = [each.name for each in self.outputs]
        self.is_tiled = self.random.random() < 0.15
        if self.is_tiled:
            tile, op = self.per_axis(1, 2, 3, 8, 32, 100), self.pick("sum", "min", "max")
            results[0] = f"tw.tile_reduce({results[0]} + 0, {tile}, {op!r}) % 256"
        returned = f"    return {', '.join(results)},"
        return "\n".join([*self.stencils, "def pipeline(a, b, level):", *self.lines, returned, ""])

    def letters(self, image):
        return self.layout if image.channels else self.layout.replace("C", "")

    def in_memory(self, shape, dtype):
        """An unset array: whole, a crop, strided, reversed or transposed."""
        kind = self.pick("whole", "whole", "whole", "crop", "crop", "strided", "reversed", "turned")
        if kind == "turned":
            return np.full(shape[::-1], 1, dtype).T
        step = {"strided": 2, "reversed": -1}.get(kind, 1)
        starts = [self.pick(0, 1, 3) * (kind == "crop") for _ in shape]
        room = np.full(
            [n * abs(step) + start for n, start in zip(shape, starts, strict=True)], 1, dtype
        )
        return room[tuple(slice(start or None, None, step) for start in starts)]

    def array(self, image, dtype):
        sizes = self.sizes | {"C": image.channels}
        return self.in_memory([sizes[letter] for letter in self.letters(image)], dtype)

    def canonical(self, image, array):
        letters = self.letters(image)
        if "N" not in letters:
            letters, array = "N" + letters, array[None]
        return array.transpose([letters.index(each) for each in "CNDHW" if each in letters])


class Case:
    """A random call, and what it must give."""

    def __init__(self, seed):
        self._writer = writer = _Writer(seed)
        text, rng = writer.text(), np.random.default_rng(seed)
        images = [writer.array(each, writer.pick(*_TYPES)) for each in writer.inputs]
        for image in images:
            low, high = {"b": (0, 2), "u": (0, 256)}.get(image.dtype.kind, (-128, 128))
            image[...] = rng.integers(low, high, image.shape)
        self.args = (*images, writer.pick(3, -2, 0.5))
        types = tuple(writer.pick("f4", "f4", "u1", "i2", "f2") for _ in writer.outputs)
        self.options = {
            "layout": writer.layout, "mode": writer.mode, "cval": writer.cval, "dtype": types,
            "schedule": writer.pick(None, None, "direct", "staged"),
        }  # fmt: skip
        self.out = tuple(
            None if writer.is_tiled else writer.pick(None, writer.array(*each))
            for each in zip(writer.outputs, types, strict=True)
        )
        body = random_programs.program(seed)[0]

        def branching(*values):
            return body(lambda dx: values[dx % 3], 3, lambda value: None)

        def made_with(tw):
            scope = {"np": np, "tw": tw, "branching": branching}
            return random_programs.run(text, f"<pipeline {seed}>", scope)["pipeline"]

        self.function = tw.fuse(made_with(_COMPILED))
        given = (writer.canonical(*each) for each in zip(writer.inputs, images, strict=True))
        exact = made_with(_in_numpy(writer.rank, writer.mode, writer.cval))(
            *(each.astype(float) for each in given), self.args[-1]
        )
        self._exact = list(map(_stored, exact, types))
        described = (f"{each.dtype}{each.shape} by {each.strides}" for each in images)
        self.description = f"seed {seed}: {', '.join(described)}, {self.options}\n{text}"

    def verify(self, results):
        for image, result, exact in zip(self._writer.outputs, results, self._exact, strict=True):
            result = self._writer.canonical(image, result).astype(float)
            np.testing.assert_array_equal(result, exact, self.description, strict=True)
