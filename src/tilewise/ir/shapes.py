"""Shape inference: the shapes of a graph's images, and sizes computed from their extents."""

import itertools
import operator
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

from tilewise.errors import ArgumentError, LimitError
from tilewise.ir.expr import Expr
from tilewise.ir.graph import AXES, BATCH, CHANNEL, Domain, Image, Shape, Uniform
from tilewise.ir.symbolic_int import least, most
from tilewise.ir.traverse import in_post_order, walk


class ShapeMismatch(ArgumentError):
    """Two extents that must be equal are not."""

    def __init__(self, message: str, *extents: int) -> None:
        super().__init__(message)
        self.extents = extents


class AxisTooLong(LimitError):
    """A domain is longer than the trace assumed any axis to be."""

    def __init__(self, extent: int, longest: int) -> None:
        super().__init__(f"an axis has at most {longest:,} elements, not {extent:,}")
        self.extent = extent


def axes_of(
    layout: str, has_channels: bool, dropped: Collection[int] = (), order: Sequence[int] = ()
) -> tuple[int, ...]:
    """The numbers of an image's axes, in the array's order. The last two are as in `Image`."""
    spatial = iter(AXES[-sum(letter in "DHW" for letter in layout) :])
    numbers = {"N": itertools.count(BATCH), "C": itertools.repeat(CHANNEL)}
    letters = layout if "C" in layout else layout + "C"
    axes = order or (next(numbers.get(letter, spatial)) for letter in letters)
    return tuple(a for a in axes if a not in dropped and (has_channels or a != CHANNEL))


def changed(shape: Shape, extents: Mapping[int, int]) -> Shape:
    return tuple(extents.get(axis, extent) for axis, extent in enumerate(shape))


def widened(by_axis: Sequence[int], count: int, fill: int = 1) -> Shape:
    """Extents or strides, with `fill` for further axes up to `count`."""
    return (*by_axis, *[fill] * (count - len(by_axis)))


def permuted(by_axis: Sequence[int], order: Sequence[int]) -> Shape:
    """Extents or strides, with axis `order[n]` as axis `n`. Later axes stay where they are."""
    return (*(by_axis[axis] for axis in order), *by_axis[len(order) :])


def _by_name(images: Iterable[Image]) -> list[Image]:
    return sorted(images, key=operator.attrgetter("name"))


def _sized_by(image: Image) -> Sequence[Image]:
    if image.domain:
        extents = (each for each in walk(image.domain.extents.values()) if each.op == "extent")
        return _by_name(image.domain.like.union(*(each.attr.like for each in extents)))
    return image.producer.operands if image.producer else _by_name(image.like)


class Shapes:
    """Infers and caches shapes: called with an image, it gives that image's shape."""

    def __init__(
        self,
        known: Mapping[Image, Shape],
        call: Shape,
        layout: str,
        channels_alike: bool,
        numbers: Mapping[Uniform, int] | None = None,
    ) -> None:
        """`call` is the shape of any image that depends on no array.

        `numbers` are the values of the uniforms that sizes depend on.
        """
        self._known = {image: widened(shape, len(call)) for image, shape in known.items()}
        self.call, self.numbers = call, dict(numbers or {})
        self.layout, self.channels_alike = layout, channels_alike
        self.same: Mapping[int, int] = {}
        """In an export, what stands for each formula that is required to equal it."""

    def __call__(self, image: Image) -> Shape:
        if image not in self._known:
            for each in in_post_order([image], _sized_by, self._known):  # a chain can be long
                if each.domain:
                    shape = self._of_domain(each.name, each.domain)
                elif each.producer:
                    shape = each.producer.shape_of(each, self)
                else:
                    shape = self.like(each.like)
                if not (self.channels_alike and each.channels):
                    shape = changed(shape, {CHANNEL: each.planes})
                self._known[each] = (
                    tuple(self.same.get(n, n) for n in shape) if self.same else shape
                )
        return self._known[image]

    def _of_domain(self, name: str, domain: Domain) -> Shape:
        extents = {axis: self.size(each) for axis, each in domain.extents.items()}
        for extent in extents.values():
            if extent < 0:
                raise ArgumentError(f"{name}: a size cannot be {int(extent)}")
            if extent > domain.longest:
                raise AxisTooLong(extent, domain.longest)
        return changed(self.like(domain.like) if domain.like else (1,) * len(self.call), extents)

    def size(self, size: Expr) -> int:
        """The value of a size expression: a `Formula` if the extents are."""
        values: dict[Expr, int] = {}
        for each in walk([size]):
            if each.op == "const":
                values[each] = each.attr
            elif each.op == "uniform":
                values[each] = self.numbers[each.attr]
            elif each.op == "extent":
                values[each] = self.like(each.attr.like)[each.attr.number]
            else:
                values[each] = _OPERATIONS[each.op](*(values[arg] for arg in each.args))
        return values[size]

    def holds(self, comparison: Expr) -> bool:
        """Whether a comparison of two sizes is true."""
        return bool(getattr(operator, comparison.op)(*map(self.size, comparison.args)))

    def copy(self) -> "Shapes":
        other = Shapes(self._known, self.call, self.layout, self.channels_alike, self.numbers)
        other.same = self.same
        return other

    def note(self, array: Image, shape: Shape) -> None:
        self._known[array] = shape

    def axes_of(self, image: Image) -> tuple[int, ...]:
        return axes_of(self.layout, image.channels is not None, image.dropped, image.order)

    def in_order(self, image: Image) -> tuple[int, ...]:
        """The image's shape as NumPy would give it."""
        shape = self(image)  # which checks its operands, even if it has no axes
        return tuple(shape[axis] for axis in self.axes_of(image))

    def grid(self, image: Image) -> Shape:
        """The points at which an image is evaluated. Channels count only if they are alike."""
        return self(image) if self.channels_alike else changed(self(image), {CHANNEL: 1})

    def like(self, images: Iterable[Image]) -> Shape:
        """The grid that the grids of `images` broadcast to."""
        grids = {self.grid(image): image for image in _by_name(images)}
        if not grids:
            return self.call if self.channels_alike else changed(self.call, {CHANNEL: 1})
        shape = []
        for axis in range(len(self.call)):
            extents = {grid[axis]: image for grid, image in grids.items()}
            (extent, first), *others = [e for e in extents.items() if e[0] != 1] or extents.items()
            for other_extent, other in others:
                lines = (each.domain.line for each in (first, other) if each.domain)
                raise ShapeMismatch(
                    f"{self._described(first, 'shape ')} and {self._described(other)}, so they "
                    "cannot be combined pixel by pixel; a stencil can read one of them with .at or "
                    ".sample alone, or take it as a tw.Table"
                    + "".join(f"\n{line}" for line in lines if line),
                    extent,
                    other_extent,
                )
            shape.append(extent)
        return tuple(shape)

    def _described(self, image: Image, word: str = "") -> str:
        if not image.domain:
            return f"{image} has {word}{self.in_order(image)}"
        sizes = tuple(self(image)[axis] for axis in self.axes_of(image) if axis != CHANNEL)
        return f"one image ({image}) has {' x '.join(map(repr, sizes))} pixels"


_OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": least,
    "max": most,
    "quot": operator.floordiv,
    "shr": lambda number, bits: number // (1 << bits),
    "cast": lambda number: number,
}
COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def is_size(expr: Expr, numbers: Container[Uniform] = ()) -> bool:
    """Whether `expr` is a function of extents and `numbers` that `Shapes.size` supports."""

    def is_followed(each: Expr) -> bool:
        if each.op in ("quot", "shr"):
            dividend, divisor = each.args
            return divisor.op == "const" and (each.op == "shr" or dividend.bounds[0] >= 0)
        if each.op == "uniform":
            return each.attr in numbers
        return each.op in (*_OPERATIONS, "const", "extent")

    return all(each.dtype.is_integer and is_followed(each) for each in walk([expr]))
