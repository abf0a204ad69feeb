"""Seeded random fused functions whose images differ in size.

Each is one text that runs twice: compiled, and on NumPy arrays. Values stay small integers, so
every device must give exactly NumPy's result.
"""

import math
import random
import re
import types

import numpy as np

import tilewise as tw
from tests.support import random_programs
from tests.support.numpy_stencils import in_numpy, letters_of, size_of
from tests.support.reference import MODES

_TYPES = "u1 u1 u1 f4 f4 f4 bool i2 i4 f2 f8".split()
_LAYOUTS = "HW HW HW HW HWC HWC HWC HWC CHW NHW NHWC NCHW W NW WC DHW DHWC".split()
_EXTENTS = {
    "N": (1, 2, 3), "C": (1, 2, 3, 3, 3, 4, 4, 5, 9), "D": (1, 2, 5),
    "H": (1, 2, 3, 5, 9, 9, 14, 21, 37), "W": (1, 2, 3, 17, 40, 64, 67, 131, 131, 200, 260, 515),
}  # fmt: skip
_STEPS = 1, 1, 1, 2, 2, 3, -1, -1, -2, 5, 19
_MOST_VALUES = 30_000
LEVEL = 3
"""The value of each function's integer argument."""


_COMPILED = types.SimpleNamespace(
    **vars(tw)
    | {
        "size": lambda img: img.shape,
        "whole": lambda value: int(value),
        "ranked": lambda values, rank: sorted(values)[rank],
    }
)


class _Writer:
    """Writes a stage at a time, and runs it in NumPy to learn its shape and range."""

    def __init__(self, seed, has_float64):
        self.random, self.seed = random.Random(seed), seed
        self.layout = self.pick(*_LAYOUTS)
        self.spatial = [each for each in self.layout if each in "DHW"]
        self.axes = range(len(self.spatial))
        self.border = {"mode": self.mode(), "cval": self.pick(0, 7, -3)}
        self.scope = {"np": np, "tw": in_numpy(self.layout, **self.border), "level": LEVEL}
        first, second = self.extents(), self.extents()
        second = self.pick(first, second) | {"C": first["C"], "N": self.pick(first["N"], 1)}
        self.inputs, rng = {}, np.random.default_rng(seed)
        layouts = self.layout, self.pick(self.layout, self.layout, self.layout.replace("C", ""))
        for name, extents, letters in zip("ab", (first, second), layouts, strict=True):
            dtype = self.pick(*_TYPES)
            dtype = dtype if has_float64 else dtype.replace("f8", "f4")
            array = self.inputs[name] = self.in_memory([extents[each] for each in letters], dtype)
            low, high = {"b": (0, 2), "u": (0, 256)}.get(array.dtype.kind, (-128, 128))
            array[...] = rng.integers(low, high, array.shape)
            self.scope[name] = array.astype(float)
        self.names, self.stencils, self.stages = ["b", "a"], [], {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def sometimes(self, share):
        return self.random.random() < share

    def extents(self):
        while True:
            extents = {letter: self.pick(*choices) for letter, choices in _EXTENTS.items()}
            if math.prod(extents[each] for each in self.layout) <= _MOST_VALUES // 2:
                return extents

    def in_memory(self, shape, dtype):
        """An unset array: whole, a crop, strided, reversed or transposed."""
        kind = self.pick(*["whole"] * 5, "crop", "crop", "strided", "reversed", "turned")
        if kind == "turned":
            return np.ones(shape[::-1], dtype).T
        steps = [self.pick(1, {"strided": 2, "reversed": -1}.get(kind, 1)) for _ in shape]
        starts = [self.pick(0, 1, 3) * (kind == "crop") for _ in shape]
        room = np.ones(np.multiply(shape, np.abs(steps)) + starts, dtype)
        return room[tuple(slice(a or None, None, b) for a, b in zip(starts, steps, strict=True))]

    def mode(self):
        modes = tuple(self.pick(*MODES) for _ in self.axes)
        return modes if self.sometimes(0.25) else modes[0]

    # The images so far.

    def recent(self):
        return self.pick(*self.names[-1:] * 3 * len(self.names), *self.names)

    def shape(self, name):
        array = self.scope[name]
        return dict(zip(letters_of(self.layout, array), array.shape, strict=True))

    def partner(self, name, fits=lambda shape: True):
        """An image whose channels and batch go with those of `name`."""
        own = self.shape(name)
        shapes = ((each, self.shape(each)) for each in self.names)
        found = [
            each
            for each, shape in shapes
            if shape.get("C") in (None, own.get("C")) and shape.get("N") in (1, own.get("N"))
            if fits(shape)
        ]
        return self.pick(*found) if found else name

    def axis(self, name):
        """The number and extent of an axis, most often a spatial one."""
        shape = self.shape(name)
        letter = self.pick(*shape, *self.spatial * 2, "W")
        return [*shape].index(letter), shape[letter]

    def number(self, value):
        """`value`, perhaps as a run-time number."""
        return self.pick(f"{value}", f"{value}", f"(level + {value - LEVEL})")

    # Movement.

    def run(self, extent, letter):
        """A slice that is not empty."""
        if self.sometimes(0.2 if letter in "DHW" else 0.8):
            return ":"
        step, margin = self.pick(*_STEPS), self.pick(extent // 8, extent // 8, extent // 2)
        low = self.random.randint(0, min(margin, extent - 1))
        high = self.random.randint(max(extent - 1 - margin, low), extent - 1)
        first, last = (low, high + 1) if step > 0 else (high, low - 1 - extent)
        return f"{self.pick('', self.number(first))}:{self.pick('', self.number(last))}:{step}"

    def sliced(self, name):
        return f"{name}[{', '.join(self.run(n, each) for each, n in self.shape(name).items())}]"

    def cropped(self, name):
        runs = []
        for letter, extent in self.shape(name).items():
            length = min(self.pick(2, 5, extent // 3 + 1), extent) if letter in "DHW" else extent
            start = self.pick(0, extent - length, (extent - length) // 2)
            runs.append(f"{self.number(start)}:{self.number(start + length)}")
        return f"{name}[{', '.join(runs)}]"

    def indexed(self, name):
        axis, extent = self.axis(name)
        before, index = ":, " * axis, self.random.randrange(-extent, extent)
        if [*self.shape(name)][axis] == "C":
            return f"{name}[{before}{index}]"
        return f"{name}[{before}{self.number(index)}][{before}None]"

    def padded(self, name):
        widths = [
            (self.pick(0, 1, 2, 5), self.pick(0, 1, 4, 4, 45)) if letter in "DHW" else (0, 0)
            for letter in self.shape(name)
        ]
        widths[self.axis(name)[0]] = self.pick(0, 1, 3), self.pick(0, 2)
        modes = "'edge'", "'reflect'", "'symmetric'", "'wrap'", "'constant'", "constant_values=1"
        return f"np.pad({name}, {widths}, {self.pick(*modes)})"

    def along_an_axis(self, name):
        axis, extent = self.axis(name)
        return self.pick(
            f"np.flip({name}, {axis})",
            f"np.roll({name}, {self.number(self.pick(1, -2, 7, extent // 2, -70))}, {axis})",
            f"np.repeat({name}, {self.pick(2, 2, 3, 4, 9)}, {axis})",
            f"np.diff({name} * 1, axis={axis})",
        )

    def fitted(self, name, shape):
        """`name` cut to no more than `shape`."""
        runs = (f":{shape[k]}" if shape.get(k, n) < n else ":" for k, n in self.shape(name).items())
        return f"{name}[{', '.join(runs)}]"

    def joined(self, name):
        own, (axis, _) = self.shape(name), self.axis(name)
        other = self.partner(name, lambda shape: len(shape) == len(own))
        common = {k: min(n, self.shape(other)[k]) for k, n in own.items() if k != [*own][axis]}
        parts = [self.fitted(each, common) for each in (name, other, name)]
        parts[2] = f"np.flip({parts[2]}, {axis})"
        return f"np.concatenate([{', '.join(parts[: self.pick(2, 2, 3)])}], {axis})"

    def combined(self, name):
        own = self.shape(name)
        other = self.partner(name, lambda shape: len(shape) == len(own))
        pairs = ((k, min(n, self.shape(other)[k])) for k, n in own.items())
        common = {k: n for k, n in pairs if n > 1}
        first, second = self.fitted(name, common), self.fitted(other, common)
        flipped = f"np.flip({first}, {self.axis(name)[0]})"
        return self.pick(f"{first} * level - {second}", f"{flipped} * 2 + {second} - {first}")

    def turned(self, name):
        letters = [*self.shape(name)]
        if len(self.spatial) > 1 and self.sometimes(0.7):
            first, second = map(letters.index, self.random.sample(self.spatial, 2))
            return f"np.swapaxes({name}, {first}, {second})"
        source, to = self.axis(name)[0], self.random.randrange(len(letters))
        moved = f"np.moveaxis({name}, {source}, {to})[..., ::{self.pick(*_STEPS)}]"
        return f"np.moveaxis({moved} + 1, {to}, {source})"

    # Stencils.

    def define(self, parameters, *lines):
        name = f"stencil{len(self.stencils)}"
        body = "".join(f"    {each}\n" for each in ("p = tw.position()", *lines))
        self.stencils.append(f"@tw.stencil\ndef {name}({parameters}):\n{body}")
        random_programs.run(self.stencils[-1], f"<stencil {self.seed}>", self.scope)
        return name

    def call(self, stencil, *args):
        own = [f"mode={self.mode()!r}, cval={self.pick(0, 5, -40)}"] * self.sometimes(0.25)
        return f"{stencil}({', '.join((*args, *own))})"

    def mixed(self, name, reads):
        """An expression of `reads`, which are of the image `name`."""
        channels = self.shape(name).get("C")
        if channels is None and len(reads) > 2 and self.sometimes(0.2):
            return f"tw.ranked([{', '.join(reads)}], 1)"
        if channels and self.sometimes(0.12):
            parts = [f"{each}[{self.random.randrange(channels)}]" for each in reads]
            return self.pick(" - ".join(parts), f"[{', '.join(parts)}]")
        total = " + ".join(f"{self.pick(1, 2, 3, -1)} * {each}" for each in reads)
        extras = f"p[{self.pick(*self.axes)}] % 9", "5 * tw.position('N')", "u.shape[-1] % 7"
        return f"{total} + {self.pick(*extras)}" if self.sometimes(0.25) else total

    def taps(self):
        """The offsets of a filter: along one axis, or scattered."""
        offsets = 0, 1, -1, 1, -1, 2, -2, 3, self.pick(-5, 4, 9, -70)
        moving = self.pick(self.axes, [self.pick(*self.axes)], self.axes[-1:])
        return [
            tuple(self.pick(*offsets) * (axis in moving) for axis in self.axes)
            for _ in range(self.pick(1, 2, 3, 3, 5))
        ]

    def filtered(self, name):
        own = self.shape(name)
        other = self.partner(name, lambda shape: all(shape[k] in (1, own[k]) for k in self.spatial))
        if self.sometimes(0.15):
            along, reach = self.pick(*self.axes), self.pick(3, 9, 40)
            offset = "".join("k, " if axis == along else "0, " for axis in self.axes)
            value = f"sum(u[{offset}] * (k % 3) for k in range(-{reach}, {self.pick(2, reach)}))"
        else:
            value = self.mixed(name, [f"u[{each}]" for each in self.taps()])
        if value.startswith("[") or self.sometimes(0.7):
            return self.call(self.define("u", f"return {value}"), name)
        return self.call(self.define("u, v", f"return {value} - v[{self.taps()[0]}]"), name, other)

    def separable(self, name):
        for along in self.random.sample(self.axes, len(self.axes)):
            offsets = (tuple(k * (axis == along) for axis in self.axes) for k in (-1, 0, 2))
            name = self.call(
                self.define("u", "return u[{}] + 2 * u[{}] - u[{}]".format(*offsets)), name
            )
        return name

    def place(self, axis, image, extent):
        """A position in `image` along `axis`, and a size to suit it: as text, and as a number."""
        p, own = f"p[{axis}]", f"{image}.shape[{axis}]"
        kind = self.pick(*["map"] * 5, "same", "formula", "formula", "number")
        if kind == "same":
            return p, "{}"
        if kind == "formula":
            length = max(int(extent * self.pick(0.05, 0.3, 0.45, 0.77, 1.3, 2.6)), 1)
            return f"(2 * {p} + 1) * {own} // {2 * length}", self.number(length)
        if kind == "number":
            return self.pick(
                (f"{p} * level - 2", "({} + 2) // 3"), (f"{p} // level", "{} * 2"),
                (f"{p} + level", "{}"), (f"tw.whole({p} * level / 4)", "{}"),
                (f"({p} + level) // 2", "{} * 2"), (f"{p} * {p} // 64", "{}"), ("level", "3"),
            )  # fmt: skip
        scale, divisor = self.pick(
            *[(2, 1), (1, 2)] * 3, (1, 1), (3, 1), (4, 1), (1, 3), (1, 4), (2, 3), (3, 2), (-1, 1),
            (-2, 1), (-1, 2), (17, 1), (1, 9), (5, 7),
        )  # fmt: skip
        offset = f"{self.pick(0, 0, 0, 1, -1, -3, 6, -30)}" + f" + {own} * {divisor}" * (scale < 0)
        size = f"{{}} * {divisor} // {abs(scale)} + {self.pick(1, 1, 2, 9)}"
        return f"({scale} * {p} + {offset}) // {divisor}", size

    def places(self, name, image="u"):
        """Where to read `name`, and the `shape=` for that."""
        extents = size_of(self.layout, self.scope[name])
        found = [self.place(axis, image, extents[axis]) for axis in self.axes]
        if self.sometimes(0.3):  # one pass of a separable filter
            along = self.pick(*self.axes)
            found = [e if axis == along else (f"p[{axis}]", "{}") for axis, e in enumerate(found)]
        sizes = (size.format(f"tw.size({name})[{axis}]") for axis, (_, size) in enumerate(found))
        return [place for place, _ in found], f"shape=({', '.join(sizes)},)"

    def reads_round(self, places, image="u"):
        shifted = (map("{} + {}".format, places, each) for each in self.taps())
        return [f"{image}.at({', '.join(each)})" for each in shifted]

    def resampled(self, name):
        places, shape = self.places(name)
        value = self.mixed(name, self.reads_round(places))
        if value.startswith("[") or self.sometimes(0.75):
            return self.call(self.define("u, level", f"return {value}"), name, "level", shape)
        other = self.partner(name)
        places = self.pick(places, self.places(other, "v")[0])
        value = " + ".join([value, *self.reads_round(places, "v")])
        return self.call(self.define("u, v, level", f"return {value}"), name, other, "level", shape)

    def resized(self, name):
        """A pass along each of some axes, whose taps and weights follow from the sizes."""
        sizes = [*size_of(self.layout, self.scope[name])]
        for along in self.pick(self.axes, self.axes[::-1], [self.pick(*self.axes)]):
            sizes[along] = max(int(sizes[along] * self.pick(0.04, 0.3, 0.5, 0.8, 1.4, 2)), 1)
            at = ", ".join("first + k" if axis == along else f"p[{axis}]" for axis in self.axes)
            stencil = self.define(
                "u, n",
                f"first, total = (2 * p[{along}] + 1) * u.shape[{along}] // (2 * n) - 1, 0.0",
                f"for k in range(min(u.shape[{along}] // n + {self.pick(0, 2, 3)}, 20)):",
                f"    total = total + u.at({at}) * (((first + k) * 7 + p[{along}] * n) % 3 - 1)",
                f"return total + u.at({at.replace(' + k', '')})",
            )
            length = self.pick(f"{sizes[along]}", f"level + {sizes[along] - LEVEL}")
            name = self.call(stencil, name, length, f"shape={tuple(sizes)}")
        return name

    def beside(self, name):
        """A stencil on the grid of `name` that samples another image, as up a pyramid."""
        other, own = self.partner(name), size_of(self.layout, self.scope[name])
        places = [
            self.pick(f"p[{k}] * v.shape[{k}] // u.shape[{k}]", f"p[{k}] // {-(-own[k] // n)}")
            for k, n in enumerate(size_of(self.layout, self.scope[other]))
        ]
        value = " - ".join([f"u[{self.taps()[0]}] * 2", *self.reads_round(places, "v")])
        return self.call(self.define("u, v", f"return {value}"), name, other)

    def warped(self, name):
        if self.sometimes(0.5):
            places = [f"p[{k}] + (p[{k - 1}] * level - 20) // 16" for k in self.axes]
            value = self.mixed(name, self.reads_round(places))
            stencil = self.define("u, level", f"return {value}")
            return self.call(stencil, name, "level", self.places(name)[1])
        flow = f"u[{self.taps()[0]}]" + "[0]" * ("C" in self.shape(name))
        places = [f"p[{k}] + tw.whole({flow}) % {self.pick(1, 3, 40)} - 1" for k in self.axes]
        value = " + ".join(self.reads_round(places, "v"))
        return self.call(
            self.define("u, v", f"return {value} + u[{self.taps()[0]}]"), name, self.partner(name)
        )

    def looked_up(self, name):
        table, (places, shape) = self.pick(*self.names), self.places(name)
        extents = self.scope[table].shape
        if "N" not in self.layout:  # else a table's shape is that of one sample
            extents = [f"t.shape[{k}]" for k in range(len(extents))]
        index = ", ".join(f"(p[{self.pick(*self.axes)}] + level) % {each}" for each in extents)
        value = f"{self.reads_round(places)[0]} + t[{index}]"
        stencil = self.define("u, t: tw.Table, level", f"return {value}")
        return self.call(stencil, name, table, "level", shape)

    # Operations.

    def totalled(self, name):
        axis, total = self.axis(name)[0], self.pick("sum", "max", "min")
        name = f"{name}.astype(np.float32)"
        reduced = f"{name}.{total}(axis={axis}, keepdims=True)"
        return self.pick(f"np.cumsum({name}, axis={axis})", reduced, f"{name} - {reduced}")

    def iterated(self, name):
        other = self.partner(name)
        reads = self.reads_round(self.places(other, "v")[0], "v")
        value = f"(u[{self.taps()[0]}] + {' + '.join(reads)}) % 256".replace("level", f"{LEVEL}")
        step, count = self.define("u, v", f"return {value}"), self.pick(0, 1, 2, 5)
        return f"tw.iterate({step}, {count}, {name}.astype(np.float32), {other})"

    def cycled(self, name):
        """An iteration whose step moves its state, and takes it to another size and back."""
        axis, extent = self.axis(name)
        before, blurred = ":, " * axis, self.separable("state")
        moved = self.pick(
            f"np.flip({blurred}, {axis})",
            f"np.repeat({blurred}[{before}::2], 2, {axis})[{before}:{extent}]",
            self.separable(f"np.flip(state, {axis})"),
            f"np.cumsum(state[{before}::-1], {axis})",
            f"np.flip(state, {axis})",
        )
        value = self.pick(f"({moved}) % 256", f"(state + np.roll({moved}, 1, {axis})) % 256")
        count = self.pick(1, 2, 3)
        return f"tw.iterate(lambda state: {value}, {count}, {name}.astype(np.float32))"

    def accumulated(self, name):
        """A running total, which is no stage."""
        total = name
        for _ in range(self.pick(2, 5)):
            rolled = f"np.roll({total}, {self.pick(1, -3)}, {self.axis(name)[0]})"
            total = self.record(
                f"({total} * 1 + {self.pick(rolled, self.separable(rolled))}) % 251"
            )
        return f"{total} - {name}"

    def assigned(self, name):
        runs = self.sliced(name).removeprefix(name)
        self.stencils.append(
            f"def changed{len(self.stencils)}(u, level):\n"
            f"    v = u * 2\n    v{runs} -= np.flip(u{runs}, {self.axis(name)[0]})\n    return v\n"
        )
        random_programs.run(self.stencils[-1], f"<stencil {self.seed}>", self.scope)
        return f"changed{len(self.stencils) - 1}({name}, level)"

    def ranked(self, name):
        """The library's filters, the largest of which are operations."""
        size = tuple(self.pick(1, 3, 3, 5 if axis else 3) for axis in self.axes)
        size = (*size[:-1], self.pick(size[-1], size[-1], 9, 25))
        return f"tw.{self.pick('median', 'erode')}({name}.astype(np.float32), {size})"

    def multiplied(self, name):
        if [*self.shape(name)] not in (["H", "W"], ["N", "H", "W"]):
            return self.totalled(name)
        name = f"{name}.astype(np.float32)"
        return f"({name} % 5) @ np.swapaxes({name}, -1, -2)[..., ::{self.pick(*_STEPS)}]"

    def add_stage(self, kinds):
        while True:
            count, value = len(self.stencils), getattr(self, self.pick(*kinds))(self.recent())
            exact = eval(value, self.scope)
            channels = dict(zip(letters_of(self.layout, exact), exact.shape, strict=True)).get(
                "C", 1
            )
            if 0 < exact.size <= _MOST_VALUES and channels <= max(_EXTENTS["C"]):
                break
            del self.stencils[count:]
        if np.abs(exact).max() > 256:
            stored = self.pick("", "", ".astype(np.uint8)", ".astype(np.float16)")
            value = f"(({value}) % 251){stored}" + self.pick("", " - 100")
        self.record(value)

    def record(self, value):
        """Makes `value` a stage, and returns its name."""
        name = f"stage{len(self.stages)}"
        self.names.append(name)
        self.stages[name] = value
        # NumPy's bytes would wrap round below 0.
        self.scope[name] = eval(value.replace("uint8", "int16"), self.scope).astype(float)
        return name

    def add_last_stage(self):
        """A movement after which the axes need not be the layout's."""
        name = self.names[-1]
        axis, extent = self.axis(name)
        value = self.pick(
            f"np.moveaxis({name}, {axis}, {self.pick(0, -1)})",
            f"{name}.T",
            f"np.stack([{name}, np.flip({name}, {axis})], {self.pick(0, -1, axis)})",
            f"{name}[None, ..., ::2]",
            f"{name}[{':, ' * axis}{extent // 2}, ..., None]",
        )
        self.record(value)

    def write(self):
        moves = "sliced sliced sliced cropped indexed padded along_an_axis along_an_axis joined "
        moves += "combined turned"
        filters = "filtered filtered separable"
        samplers = "resampled resampled resampled resized resized beside beside warped looked_up"
        operations = "totalled totalled iterated cycled multiplied ranked"
        anything = f"{moves} {filters} {filters} {samplers} {operations} assigned accumulated"
        recipe = self.pick(
            *([anything] * count for count in (1, 2, 3, 3, 4, 5, 7)),
            [filters, samplers],
            [filters, moves, anything],
            [moves, moves, filters, moves],
            [anything, filters, filters, "cropped resampled"],
            ["separable", "sliced", "separable", "sliced", "beside", "beside"],
        )
        for kinds in recipe:
            self.add_stage(kinds.split())
        if self.sometimes(0.15):
            self.add_last_stage()
        return [self.names[-1], *self.random.choices(self.names, k=self.pick(0, 0, 0, 1, 1, 2))]


class Case:
    """A random call, and what it must give."""

    def __init__(self, seed, has_float64=True):
        self._writer = writer = _Writer(seed, has_float64)
        outputs = writer.write()
        self._results = [writer.scope[each] for each in outputs]
        types = tuple(writer.pick("f4", "f4", "f4", "u1", "i2", "i4", "f2") for _ in outputs)
        self.args = (*writer.inputs.values(), LEVEL)
        self.options = {"layout": writer.layout, **writer.border, "dtype": types}
        self.out = tuple(
            writer.pick(None, writer.in_memory(each.shape, dtype))
            for each, dtype in zip(self._results, types, strict=True)
        )
        body = "".join(f"    {name} = {value}\n" for name, value in writer.stages.items())
        text = "".join(writer.stencils)
        text += f"def pipeline(a, b, level):\n{body}    return {', '.join(outputs)},\n"
        described = (f"{each.dtype}{each.shape} by {each.strides}" for each in self.args[:2])
        self.description = f"seed {seed}: {', '.join(described)}, {self.options}\n{text}"
        for name, value in writer.stages.items():
            text += f"def {name}_alone({', '.join(self._operands(name))}, level):\n"
            text += f"    return {value}\n"
        self._scope = random_programs.run(text, f"<sizes {seed}>", {"np": np, "tw": _COMPILED})
        self.function = tw.fuse(self._scope["pipeline"])

    def _operands(self, name):
        return sorted({*re.findall(r"\b(?:a|b|stage\d+)\b", self._writer.stages[name])})

    def verify(self, **options):
        for each in self.out:
            if each is not None:
                each[...] = 77
        results = self.function(*self.args, **self.options, out=self.out, **options)
        for result, exact in zip(results, self._results, strict=True):
            self._compare(result, np.clip(exact, 0, 255) if result.dtype == "u1" else exact)

    def verify_steps(self, **options):
        """Runs each stage as a call of its own."""
        known, options = dict(self._writer.inputs), self.options | {"dtype": "f4"} | options
        for name in self._writer.stages:
            operands = [known[each] for each in self._operands(name)]
            if all(each.ndim < len(self._writer.layout) for each in operands):
                layout = self._writer.layout.replace("C", "")
            else:
                layout = self._writer.layout
            step = tw.fuse(self._scope[f"{name}_alone"])
            known[name] = step(*operands, LEVEL, **options | {"layout": layout})
            self._compare(known[name], self._writer.scope[name])

    def _compare(self, result, exact):
        np.testing.assert_array_equal(result.astype(float), exact, self.description, strict=True)
