"""A call's geometry as formulas in the image's size.

The compiler works on numbers. So it is given arrays whose sizes are distinct primes, and each
stride that comes back is factorised.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping

from tilewise.api.layouts import temporary_strides
from tilewise.api.specialize import Specialization
from tilewise.errors import ArgumentError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.stages import Image
from tilewise.language.values import SHAPE
from tilewise.runtime.array import c_strides
from tilewise.runtime.frameworks import View
from tilewise.schedule.geometry import Geometry, Strides
from tilewise.schedule.halos import stages_behind
from tilewise.tools.export.program import Program, product
from tilewise.tools.export.result import ceiling

_SPATIAL_NAMES = ("depth", "height", "width")
TEXEL_CHANNELS = 4


def _primes_not_dividing(number: int) -> Iterator[int]:
    candidates = (each for each in itertools.count(11) if number % each)
    return (each for each in candidates if all(each % factor for factor in range(2, each)))


class Sizes:
    def __init__(self, made: Specialization, program: Program, textures: bool) -> None:
        self.made, self.textures = made, textures
        arrangement, graph = made.arrangement, made.traced.graph
        if any(0 in view.shape for view in made.views.values()):
            raise ArgumentError("the example arrays cannot be empty")
        if textures and graph.alike and 1 < arrangement.most_channels <= TEXEL_CHANNELS:
            raise ArgumentError("for textures, give an example that is more than one pixel wide")
        self.letters = {image: self._letters(image) for image in made.views}
        fixed = math.prod(n for view in made.views.values() for n in view.shape)
        fixed *= math.prod(stage.planes for stage in stages_behind(graph.outputs))
        primes, self.symbols = _primes_not_dividing(fixed), dict[int, Expr]()

        def vary(name: str, example: int) -> int:
            prime = next(primes)
            self.symbols[prime] = program.size(name, example)
            return prime

        batch, spatial = arrangement.batch, arrangement.spatial
        if SHAPE in made.pinned:
            size = " x ".join(map(str, reversed(spatial)))
            program.notes.append(
                f"The function uses the image's size in Python, so it is fixed at {size}."
            )
        else:
            names = _SPATIAL_NAMES[-len(spatial) :]
            spatial = tuple(map(vary, names[::-1], spatial[::-1]))[::-1]
        batches = {
            v.shape[self.letters[i].find("N")]
            for i, v in made.views.items()
            if "N" in self.letters[i]
        }
        if len(batch) == len(batches) == 1 and SHAPE not in made.pinned:
            batch = (vary("batch", batch[0]),)
        self.views = {
            image: self._view(image, view, batch, spatial) for image, view in made.views.items()
        }
        varied = dataclasses.replace(arrangement, batch=batch, spatial=spatial)
        self.geometry = varied.geometry(self.views, graph.outputs, graph.alike)

    def _letters(self, image: Image) -> str:
        arrangement, sources = self.made.arrangement, self.made.traced.sources
        channels = arrangement.channels[sources[image]] if image in sources else image.channels
        letters = arrangement.letters_of_result(channels)
        return (
            letters
            if len(letters) == len(self.made.views[image].shape)
            else letters.replace("N", "")
        )

    def components(self, image: Image) -> int:
        """The channels in one texel. Others take a slice each."""
        return image.planes if image.planes <= TEXEL_CHANNELS else 1

    def _slice_axes(self, image: Image) -> list[int]:
        letters, shape = self.letters[image], self.made.views[image].shape
        spatial = [axis for axis, letter in enumerate(letters) if letter in "DHW"]
        in_texel = [
            a for a, x in enumerate(letters) if x == "C" and shape[a] == self.components(image)
        ]
        return [axis for axis in range(len(letters)) if axis not in (*spatial[-2:], *in_texel)]

    def _view(
        self, image: Image, view: View, batch: tuple[int, ...], spatial: tuple[int, ...]
    ) -> View:
        extents = iter(spatial)
        varies = batch != self.made.arrangement.batch
        shape = tuple(
            next(extents) if letter in "DHW" else batch[0] if letter == "N" and varies else extent
            for letter, extent in zip(self.letters[image], view.shape, strict=True)
        )
        strides = c_strides(shape)
        if self.textures:  # counted in slices
            axes = self._slice_axes(image)
            steps = dict(zip(axes, c_strides(tuple(shape[axis] for axis in axes)), strict=True))
            strides = tuple(steps.get(axis, 0) for axis in range(len(shape)))
        return view._replace(shape=shape, strides=strides, skew=0)

    def formula(self, number: int, symbols: Mapping[int, Expr] | None = None) -> Expr:
        factors = []
        for value, symbol in (symbols or self.symbols).items():
            if number and number % value == 0:
                number //= value
                factors.append(symbol)
        return product((*factors, number))

    def shape(self, image: Image) -> list[Expr]:
        shape = self.views[image].shape
        if not self.textures:
            return [*map(self.formula, shape)]
        slices = [shape[axis] for axis in self._slice_axes(image)]
        extents = [math.prod(slices)] * bool(slices) + [self.geometry.height, self.geometry.width]
        return [*map(self.formula, extents)]

    def _strides(self, strides: Strides, symbols: Mapping[int, Expr]) -> Strides:
        batch = tuple(self.formula(each, symbols) for each in strides.batch)
        others = (self.formula(each, symbols) for each in strides[1:-1])
        return Strides(batch, *others)  # type: ignore[arg-type]

    def temporary(self, image: Image) -> tuple[Strides, Expr]:
        """Its strides and its length. Its rows are padded, so their length is a symbol too."""
        strides, length = temporary_strides(image, self.geometry)
        symbols = self.symbols
        if self.geometry.width in symbols:
            one_wide = dataclasses.replace(self.geometry, width=1, interleave=1)
            multiple = temporary_strides(image, one_wide)[0].row
            pitch = build.mul(ceiling(self.formula(self.geometry.row_length), multiple), multiple)
            symbols = {strides.row: pitch, **symbols}
        return self._strides(strides, symbols), self.formula(length, symbols)

    def in_formulas(self, arrays: Mapping[Image, Image | None]) -> Geometry:
        """With expressions for its numbers. Each array stands for an argument or a temporary."""
        numbers = self.geometry
        strides = {
            image: self._strides(numbers.strides[own], self.symbols)
            if own
            else self.temporary(image)[0]
            for image, own in arrays.items()
        }
        batch, extents = tuple(map(self.formula, numbers.batch)), map(self.formula, numbers.extents)
        return Geometry(batch, *extents, numbers.interleave, strides)  # type: ignore[arg-type, call-arg]
