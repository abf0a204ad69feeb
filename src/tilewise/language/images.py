"""Images as a stencil sees them, and the step from a value to a stage."""

from typing import Any

from tilewise.dtypes import I32, I64, DType
from tilewise.errors import LanguageError
from tilewise.ir import bounds, build, graph
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import AXES, CENTRE, Access, Border, Image
from tilewise.ir.shapes import axes_of
from tilewise.language import arithmetic, limits, shadows
from tilewise.language.arithmetic import Scalar
from tilewise.language.context import ChannelsMix, current
from tilewise.language.dependencies import PIXEL, SHAPE, TURN
from tilewise.language.explicit.threads import grid_position
from tilewise.language.extents import dropped_by, extents_like, like_of, spatial_value
from tilewise.language.numpy.operators import Operators
from tilewise.language.numpy.small_arrays import as_objects, from_objects
from tilewise.language.numpy.ufunc_calls import call_ufunc
from tilewise.language.values import (
    Value,
    Vector,
    as_index,
    concrete,
    elementwise,
    is_sequence,
    items_of,
    result_type,
    stating,
    unified,
    where,
)

WIDEST_HALO = 4096
"""A neighbour further away than this is read from device memory, as `at` is."""

_EXAMPLES = {1: "0", 2: "0, 0", 3: "0, 0, 0"}


def position() -> Any:
    """This pixel's position: one integer for each spatial axis, y before x.

    In a kernel, this thread's position among all threads of the launch.
    """
    trace = current()
    if trace.launch:
        return grid_position()
    return tuple(spatial_value("position", a, PIXEL, frozenset()) for a in AXES[-trace.rank :])


class Window(Operators):
    """An image argument of a stencil, indexed by offset from the pixel being computed."""

    def __init__(
        self, name: str, image: Image, border: Border, dtype: DType, pixel: Scalar
    ) -> None:
        """`pixel` is any that has the type of the image's."""
        self._name, self._image, self._dtype, self._pixel = name, image, dtype, pixel
        self.like = image.like or frozenset([] if image.values else [image])
        self._own_type = image.values[0].dtype if image.values else image.dtype.arithmetic
        self._border, self._padded_type = self._fit(border)

    def __repr__(self) -> str:
        return f"<image {self._name}>"

    def _fit(self, border: Border) -> tuple[Border, DType]:
        """The border in canonical form, and a type that holds both its value and the pixels."""
        own, cval = self._own_type, float(border.cval)
        if border.mode != "constant":
            return Border(border.mode), own
        if own.is_float:
            return Border("constant", cval), own
        if cval.is_integer():
            whole = int(border.cval)
            both = bounds.hull(Access(self._image, 0, None).bounds, (whole, whole))
            for dtype in (own, I32, I64):
                if dtype.holds(both):
                    return Border("constant", whole), dtype
        return Border("constant", cval), current().working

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

    def whole(self) -> Any:
        """The image as one value, as a fused function has it."""
        return stating(self._read("read", CENTRE, None), self._dtype)

    def __getitem__(self, offsets: Any) -> Any:
        offsets = offsets if isinstance(offsets, tuple) else (offsets,)
        if any(isinstance(each, slice) for each in offsets):
            return from_objects(as_objects(self._pixels(offsets)))
        values = self._integers(offsets, "[{}]")
        if not any(each.varies or {SHAPE, TURN} & each.sources for each in values):
            for each in values:
                if any(isinstance(source, str) for source in each.sources):
                    each.concrete("")  # it sets the window's extent
            if all(bounds.magnitude(each.expr.bounds) <= WIDEST_HALO for each in values):
                exprs = _on_three_axes([build.cast(each.expr, I32) for each in values])
                return self._read("read", exprs, None if exprs == CENTRE else self._border)
        return self.at(*(here + offset for here, offset in zip(position(), values, strict=True)))

    def _pixels(self, offsets: tuple[Any, ...]) -> Any:
        """Nested lists, with a level for each slice."""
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
        exprs = [each.expr for each in self._integers(where, ".at({})")]
        exprs = [build.convert(each, self._position_type(each)) for each in exprs]
        return self._read("read_at", _on_three_axes(exprs), self._border)

    def _position_type(self, position: Expr) -> DType:
        """32 bits wherever saturating to them loses nothing."""
        if I32.holds(position.bounds):
            return I32
        is_periodic = self._border.mode not in ("nearest", "constant")
        is_short = I32.holds((0, current().longest_axis))
        return I32 if is_short and (not is_periodic or _has_saturated(position)) else I64

    def sample(self, *where_at: Any) -> Any:
        """The linear interpolation at a position, with pixel centres at integers."""
        self._check_rank(where_at, ".sample({})")
        cells = [elementwise(arithmetic.to_integer("floor"), each) for each in where_at]
        fractions = [each - call_ufunc("floor", each) for each in where_at]

        def blend(corner: tuple[Any, ...]) -> Any:
            axis = len(corner)
            if axis == len(cells):
                return self.at(*corner) * 1.0
            near, far = blend((*corner, cells[axis])), blend((*corner, cells[axis] + 1))
            weight = fractions[axis]
            # A NaN or infinity with no weight must not spread.
            return where(weight == 0, near, near * (1 - weight) + far * weight)

        return blend(())

    def _check_rank(self, indices: tuple[Any, ...], form: str) -> None:
        trace = current()
        if len(indices) != trace.rank:
            right = self._name + form.format(_EXAMPLES[trace.rank])
            raise LanguageError(
                f"{self._name} has layout {trace.layout} and takes one index for each of its "
                f"{trace.rank} spatial axes, as in {right}, not {len(indices)}; a channel is "
                f"{right}[0], and layout= says which axes are spatial"
            )

    def _integers(self, indices: tuple[Any, ...], form: str) -> list[Value]:
        self._check_rank(indices, form)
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

    def _read(self, op: Any, indices: tuple[Expr, ...], border: Border | None) -> Any:
        image, trace = self._image, current()
        dtype = self._own_type if border is None else self._padded_type
        limits.CHANNELS.check(image.planes)
        channels, pixel = [], self._pixel
        if pixel.rounded and border and border.mode == "constant":
            cval = int(border.cval) if float(border.cval).is_integer() else border.cval
            pixel = shadows.either(pixel, cval)
        for channel in range(image.planes):
            expr = node(op, dtype, indices, Access(image, channel, border))
            channels.append(Value(shadows.like(pixel, expr), self.like | {PIXEL}))
        trace.count_operations(len(channels))
        return channels[0] if image.channels is None else Vector(channels, trace.alike)


def _has_saturated(position: Expr) -> bool:
    """Whether it is a float's `int()`, which stops at 32 bits, plus a short distance."""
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
    """The image whose pixels are `operand`, which becomes a stage if it is not one."""
    channels, exprs = channels_of(operand), tuple(each.expr for each in unified(operand))
    if any(expr.scopes for expr in exprs):
        raise LanguageError("a value made in a run-time loop cannot be used as a whole image")
    trace, like = current(), like_of(operand)
    image = _read_whole(exprs, channels)
    if image is not None and like <= (image.like or {image}):
        return image
    name = trace.names.get(exprs[0], name)
    stage = Image(name, exprs[0].dtype, channels, exprs, like, dropped_together(like))
    made: Image = trace.made.setdefault((exprs, channels, like), stage)
    return made


def dropped_together(like: frozenset[Image]) -> frozenset[int]:
    """Refuses to mix images whose axes NumPy would not line up as the layout does."""
    dropped = dropped_by(like)
    axes = axes_of(current().layout, False, dropped)
    for image in like:
        own = tuple(axis for axis in axes if axis not in image.dropped)
        if image.maker and own != axes[len(axes) - len(own) :]:
            raise LanguageError(
                f"{image.name} lacks an axis of the image that it is combined with, and so would "
                "not line up with it; reduce with keepdims=True"
            )
    return dropped


def window_on(name: str, operand: Any, border: Border) -> Window:
    image = image_of(name, operand)
    if image.dropped & set(AXES):
        raise LanguageError(
            f"{name} lacks a spatial axis of the call, and so is not an image here; reduce with "
            "keepdims=True, or annotate the parameter as tw.Table"
        )
    pixel = unified(operand)[0].scalar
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
