"""Images as a stencil sees them, and adding stages and operations to the graph."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewise.dtypes import I32, I64, DType
from tilewise.errors import ArgumentTypeError, LanguageError
from tilewise.ir import bounds, build, graph, routine
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import AXES, BATCH, CENTRE, Access, Border, Image, Indexing, Operation
from tilewise.ir.routine import Step
from tilewise.ir.traverse import walk
from tilewise.language.core import arithmetic, cvals, limits, metadata
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.axes import axes_like, dropped_by, extents_like, like_of, pixel_position
from tilewise.language.core.context import (
    ITERATION,
    PIXEL,
    SHAPE,
    ChannelsMix,
    NeedsAnyShapes,
    current,
)
from tilewise.language.core.protocols import Operators
from tilewise.language.core.sampling import interpolate, sampled
from tilewise.language.core.small_arrays import from_objects
from tilewise.language.core.values import (
    Symbolic,
    Value,
    Vector,
    as_index,
    as_objects,
    concrete,
    is_sequence,
    items_of,
    result_type,
    stating,
    unified,
)

WIDEST_HALO = 4096
"""A neighbour further away than this is read from device memory, as `at` is."""

_ANY_FRACTION = 0.5
_EXAMPLES = {1: "0", 2: "0, 0", 3: "0, 0, 0"}


class Window(Operators):
    """An image argument of a stencil, indexed by offset from the pixel being computed."""

    def __init__(
        self, name: str, image: Image, border: Border, dtype: DType, pixel: Scalar
    ) -> None:
        """`pixel` is any scalar with the type and metadata of the image's pixels."""
        self._name, self._image, self._dtype, self._pixel = name, image, dtype, pixel
        self.like = image.like or frozenset([] if image.values else [image])
        self._pixel_type = image.values[0].dtype if image.values else image.dtype.arithmetic
        self._border, self._padded_type = self._fit(border)
        self._cval = border.cval
        self._uses: set[str] = set()

    def __repr__(self) -> str:
        return f"<image {self._name}>"

    def _fit(self, border: Border) -> tuple[Border, DType]:
        """The border in canonical form, and a type that holds both its value and the pixels."""
        pixel_type, mode = self._pixel_type, border.for_rank(current().rank).mode
        cval = border.cval
        if not border.has_constant:
            return Border(mode), pixel_type
        if pixel_type.is_float:
            return Border(mode, cvals.held(cval, pixel_type)), pixel_type
        pixels = Access(self._image, 0, None).bounds
        if whole := cvals.range_of(cval, pixels):
            both = bounds.hull(pixels, whole)
            for dtype in (pixel_type, I32, I64):
                if dtype.holds(both):
                    return Border(mode, cvals.held(cval, dtype, whole)), dtype
        working = current().working
        return Border(mode, cvals.held(cval, working)), working

    @property
    def hint_for_arithmetic(self) -> str:
        centre = _EXAMPLES[current().rank]
        return f"{self._name} is a whole image; this pixel is {self._name}[{centre}]"

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise LanguageError(self.hint_for_arithmetic)

    _apply = __mul__ = __rmul__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _refuse
    __iter__ = __bool__ = __float__ = __array__ = __array_ufunc__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"an image argument has no attribute {name!r}; index it by offset first: "
            "img[0, 0] is this pixel, and img[-1:2, -1:2] the window round it"
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        raise LanguageError("a stencil cannot change its input; return the new value instead")

    @property
    def shape(self) -> tuple[Any, ...]:
        """The spatial size."""
        return extents_like(self.like)

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return current().rank

    @property
    def dtype(self) -> Any:
        return self._dtype.numpy

    @property
    def is_sampled(self) -> bool:
        """Whether the image has been read only by `at` and `sample`, and so may have any size."""
        return self._uses == {"at"}

    @property
    def is_read_by_offset(self) -> bool:
        return "offset" in self._uses

    def whole(self) -> Any:
        """The image as one value, which is how a fused function holds it."""
        self._uses.add("offset")
        return stating(self._read("read", CENTRE, None), self._dtype)

    def __getitem__(self, offsets: Any) -> Any:
        self._uses.add("offset")
        offsets = offsets if isinstance(offsets, tuple) else (offsets,)
        if any(isinstance(each, slice) for each in offsets):
            return from_objects(as_objects(self._pixels(offsets)))
        values = self._integers(offsets, "[{}]")
        if not any(each.varies or {SHAPE, ITERATION} & each.deps for each in values):
            for each in values:
                if any(isinstance(dep, str) for dep in each.deps):
                    each.concrete("")  # it sets the window's extent
            if all(bounds.magnitude(each.expr.bounds) <= WIDEST_HALO for each in values):
                exprs = _on_three_axes([build.cast(each.expr, I32) for each in values])
                return self._read("read", exprs, None if exprs == CENTRE else self._border)
        return self.at(*map(operator.add, pixel_position(), values))

    def _pixels(self, offsets: tuple[Any, ...]) -> Any:
        """The pixels at `offsets`, as nested lists with a level for each slice."""
        self._check_rank(offsets, "[{}]")
        for axis, each in enumerate(offsets):
            if isinstance(each, slice):
                before, after = offsets[:axis], offsets[axis + 1 :]
                return [self._pixels((*before, at, *after)) for at in self._offsets_in(each)]
        return self[offsets]

    def _offsets_in(self, span: slice) -> range:
        complaint = (
            f"a window of {self._name} needs both ends, the same for every pixel and in rising "
            f"order: -1:2 is the offsets -1, 0 and 1"
        )
        if span.start is None or span.stop is None:
            raise LanguageError(complaint)
        ends = span.start, span.stop, 1 if span.step is None else span.step
        if not (offsets := range(*concrete(ends, complaint))):
            raise LanguageError(complaint)
        return offsets

    def at(self, *where: Any) -> Any:
        """The pixel at an absolute position."""
        positions = self._integers(where, ".at({})")
        return self.gather(dict(zip(AXES[-len(where) :], positions, strict=True)))

    def gather(self, positions: Mapping[int, Any], is_inside: bool = False) -> Any:
        """The pixel at positions by axis: 0 on other spatial axes, and this sample on the rest."""
        self._uses.add("at")
        exprs = {axis: as_index(each).expr for axis, each in positions.items()}
        exprs = {axis: build.convert(e, self._position_type(e, axis)) for axis, e in exprs.items()}
        batch = tuple(sorted(axis for axis in exprs if axis >= BATCH))
        indexing: Indexing = "inside" if is_inside else "own" if current().any_shapes else "grid"
        args = tuple(exprs.get(axis, CENTRE[0]) for axis in (*AXES, *batch))
        return self._read("read_at", args, self._border, indexing, batch)

    def _position_type(self, position: Expr, axis: int) -> DType:
        """The type for a position: 32 bits wherever saturating to them loses nothing."""
        if I32.holds(position.bounds):
            return I32
        is_periodic = self._border.along(axis) not in ("nearest", "constant")
        is_short = I32.holds((0, current().longest_axis))
        return I32 if is_short and (not is_periodic or _has_saturated(position)) else I64

    def sample(self, *position: Any, method: str = "linear") -> Any:
        """The value at a position, with pixel centres at integers.

        `method` is "nearest", "linear", "cubic" (Keys, a = -0.5) or "lanczos" (3 lobes).
        """
        require_named_method(position)
        self._check_rank(position, ".sample({})")
        if current().has_samplers and not self._image.values:
            return sampled(self.at, position, method, self._border)
        return interpolate(self.at, position, method)

    def _check_rank(self, indices: tuple[Any, ...], template: str) -> None:
        trace = current()
        if len(indices) != trace.rank:
            right = self._name + template.format(_EXAMPLES[trace.rank])
            raise LanguageError(
                f"{self._name} has layout {trace.layout} and takes one index for each of its "
                f"{trace.rank} spatial axes, as in {right}, not {len(indices)}; a channel is "
                f"{right}[0], and layout= says which axes are spatial"
            )

    def _integers(self, indices: tuple[Any, ...], template: str) -> list[Value]:
        self._check_rank(indices, template)
        if any(isinstance(each, slice) or is_sequence(each) for each in indices):
            raise LanguageError(
                f"{self._name} takes one integer for each axis, not a list or an array; for a "
                f"window, write {self._name}[-1:2, -1:2] or a loop"
            )
        values = [as_index(each) for each in indices]
        if any(each.expr.dtype.is_float for each in values):
            raise LanguageError(
                f"offsets and positions are integers; use int(...), or {self._name}.sample(...) "
                "to interpolate between pixels"
            )
        return values

    def _read(
        self,
        op: Any,
        indices: tuple[Expr, ...],
        border: Border | None,
        indexing: Indexing = "grid",
        batch: tuple[int, ...] = (),
    ) -> Any:
        image, trace = self._image, current()
        dtype = self._pixel_type if border is None else self._padded_type
        limits.CHANNELS.check(image.planes)
        channels, pixel = [], self._pixel
        if pixel.rounded and border and border.has_constant:
            ends = cvals.range_of(self._cval, pixel.rounded.expr.bounds) or [_ANY_FRACTION]
            pixel = functools.reduce(metadata.join, ends, pixel)
        deps = frozenset[object]([PIXEL, *(self.like if op == "read" else ())])
        for channel in range(image.planes):
            expr = node(op, dtype, indices, Access(image, channel, border, indexing, batch))
            channels.append(Value(metadata.like(pixel, expr), deps))
        trace.count_nodes(len(channels))
        return channels[0] if image.channels is None else Vector(channels, trace.alike)


def require_named_method(position: tuple[Any, ...]) -> None:
    for method in (each for each in position if isinstance(each, str)):
        raise LanguageError(f".sample takes its method by name; write method={method!r}")


def _has_saturated(position: Expr) -> bool:
    """Whether `position` is a float's `int()`, which saturates at 32 bits, plus a short offset."""
    while position.op in ("add", "sub", "cast"):
        *nearer, position = sorted(position.args, key=lambda each: bounds.magnitude(each.bounds))
        if any(bounds.magnitude(each.bounds) > 2 * current().longest_axis for each in nearer):
            return False
    return position.op == "saturate" and position.dtype is I32


def _on_three_axes(indices: list[Expr]) -> tuple[Expr, ...]:
    return (*CENTRE[len(indices) :], *indices)


def value_of(image: Image) -> Any:
    """An array or a stage, as a whole image."""
    pixel = arithmetic.stored(build.variable("pixel", image.dtype.arithmetic), image.dtype)
    return Window(image.name, image, Border(), image.dtype, pixel).whole()


def channels_of(operand: Any) -> int | None:
    """The `channels` of the image whose pixels are `operand`."""
    if not is_sequence(operand):
        return None
    if isinstance(operand, Vector) and operand.alike:
        return 1
    if current().alike:
        raise ChannelsMix
    channels = items_of(operand)
    limits.CHANNELS.check(len(channels))
    if not channels or any(map(is_sequence, channels)):
        raise LanguageError("the channels of a pixel are a flat, non-empty list of numbers")
    return len(channels)


def image_of(name: str, operand: Any) -> Image:
    """The image whose pixels are `operand`: a new stage, unless it only reads an existing image."""
    channels, exprs = channels_of(operand), tuple(each.expr for each in unified(operand))
    if any(expr.scopes for expr in exprs):
        raise LanguageError("a value made in a run-time loop cannot be used as a whole image")
    trace, like = current(), like_of(operand)
    image = _read_whole(exprs, channels)
    if image is not None and like <= (image.like or {image}):
        return image
    name = trace.image_names.get(exprs[0]) or trace.names.get(exprs[0], name)
    stage = Image(name, exprs[0].dtype, channels, exprs, like, dropped_together(like))
    unique: Image = trace.memo.setdefault((exprs, channels, like), stage)
    return unique


def dropped_together(like: frozenset[Image]) -> frozenset[int]:
    """The axes that all of `like` lack. Refuses images that NumPy would line up otherwise."""
    dropped = dropped_by(like)
    axes = axes_like(like, False)
    for image in like:
        kept = tuple(axis for axis in axes if axis not in image.dropped)
        if image.producer and kept != axes[len(axes) - len(kept) :]:
            raise LanguageError(
                f"{image.name} lacks an axis of the image that it is combined with, and so would "
                "not line up with it; reduce with keepdims=True"
            )
    return dropped


def window_on(name: str, operand: Any, border: Border) -> Window:
    if dropped_by(like_of(operand)) & set(AXES):
        raise LanguageError(
            f"{name} lacks a spatial axis of the call, and so is not an image here; reduce with "
            "keepdims=True, or annotate the parameter as tw.Table"
        )
    return source_of(name, operand, border)


def source_of(name: str, operand: Any, border: Border) -> Window:
    """A window on a whole image that may lack spatial axes, to gather from."""
    image, pixel = image_of(name, operand), unified(operand)[0].scalar
    pixel = pixel._replace(wraps=pixel.wraps and pixel.expr.dtype.size == 8)  # as if stored
    return Window(name, image, border, result_type(operand), pixel)


def _read_whole(exprs: tuple[Expr, ...], channels: int | None) -> Image | None:
    """The image that `exprs` only copy, if there is one."""
    if exprs[0].op != "read":
        return None
    image: Image = exprs[0].attr.image
    copies = (
        graph.read(Access(image, channel, None), exprs[0].dtype) for channel in range(image.planes)
    )
    return image if image.channels == channels and tuple(copies) == exprs else None


AnyOperation = TypeVar("AnyOperation", bound=Operation)


def record(operation: AnyOperation) -> AnyOperation:
    """Adds `operation` to the trace. `image_of` gives operands, and `value_of` reads results."""
    trace = current()
    if trace.stencil_depth:
        raise LanguageError(
            f"a {operation.kind} works on whole images, and cannot be done inside a stencil; do it "
            "in a @tw.fuse function, and pass its result to the stencil"
        )
    if operation.takes_any_shapes and not trace.any_shapes:
        raise NeedsAnyShapes
    trace.operations.append(operation)
    return operation


def require_image(name: str, operand: Any) -> None:
    if not (isinstance(operand, Symbolic) and like_of(operand)):
        raise ArgumentTypeError(f"{name} takes a whole array, not {operand!r}")


_STAGE_ONLY = ("read", "read_at", "table", "uniform", "position", "extent")


def stage_inputs(body: Sequence[Step]) -> dict[Expr, Expr]:
    """Maps each node that only a stage can evaluate to a copy with variables as operands."""
    nodes = walk(routine.expressions(body))
    return {each: _with_variables(each) for each in nodes if each.op in _STAGE_ONLY}


def _with_variables(leaf: Expr) -> Expr:
    args = (
        each if each.op == "const" else build.variable("at", each.dtype, bounds=each.bounds)
        for each in leaf.args
    )
    return node(leaf.op, leaf.dtype, tuple(args), leaf.attr)


@dataclass(frozen=True)
class WholeState:
    """A `tw.State` as a fused function holds it."""

    image: Image
    shape: tuple[int, ...]
    """The shape of one pixel's state."""

    @property
    def hint_for_arithmetic(self) -> str:
        return (
            f"{self.image.name} is a tw.State, which only a stencil can read or assign; pass it to "
            "a parameter that is annotated as tw.State"
        )

    def _refuse(self, *_: Any) -> Any:
        raise LanguageError(self.hint_for_arithmetic)

    __getitem__ = __setitem__ = _refuse
