"""The axes and extents of whole images, and what an `axis=` or an index names.

Axes and extents follow from the arrays that an image was computed from. An image is held as one
value for each channel, wherever its layout puts them. Every `axis=`, index and iteration on a whole
image is read here, so that none is taken for the channels by mistake.
"""

import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tilewise.dtypes import I64
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import AXES, CHANNEL, Axis, Image, order_of
from tilewise.ir.shapes import COMPARISONS, axes_of, is_size
from tilewise.ir.traverse import rewrite, union_of, walk
from tilewise.language.core import arithmetic, hooks
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.context import PIXEL, SHAPE, current
from tilewise.language.core.values import Value, concrete, is_sequence, values_in


def like_of(operand: Any) -> frozenset[Image]:
    """The arrays whose shapes broadcast to that of a whole image."""
    values = values_in(operand)
    like = frozenset(each for value in values for each in value.deps if isinstance(each, Image))
    # Dependencies are not enough: a run-time loop drops those of its loop-carried values.
    likes = current().likes
    for expr in walk((value.expr for value in values), likes):
        parts = [likes[arg] for arg in expr.args]
        if expr.op == "read":  # an image that is sampled gives no size
            parts.append(expr.attr.image.like or frozenset([expr.attr.image]))
        likes[expr] = union_of(parts)
    return union_of([like, *(likes[value.expr] for value in values)])


def dropped_by(like: Iterable[Image]) -> frozenset[int]:
    """The axes that all the images in `like` lack."""
    images = list(like)
    lacking = [image.dropped for image in images]
    if order := order_of(images):  # an image also lacks the spare axes that are not in its order
        spare = set(order).difference(axes_of(current().layout, True))
        lacking = [image.dropped | spare.difference(image.order) for image in images]
    return frozenset.intersection(*lacking) if lacking else frozenset()


def is_in_order(axes: Iterable[int], order: Iterable[int]) -> bool:
    """Whether `axes` are some of `order`, in that order."""
    remaining = iter(order)
    return all(axis in remaining for axis in axes)


def axes_like(like: Collection[Image], has_channels: bool) -> tuple[int, ...]:
    """The numbers of the axes of an image with the broadcast shape of `like`, in its order."""
    return axes_of(current().layout, has_channels, dropped_by(like), order_of(like))


def array_axes(operand: Any) -> tuple[int, ...]:
    """The numbers of a whole image's axes, in the array's order."""
    return axes_like(like_of(operand), is_sequence(operand))


def layout_of(operand: Any) -> str:
    layout = current().layout
    letters = dict(zip(axes_of(layout, True), layout + "C", strict=False))
    return "".join(letters.get(axis, "N") for axis in array_axes(operand))


def has_own_size(like: Iterable[Image]) -> bool:
    """Whether an image with the broadcast shape of `like` may differ in size from the call's."""
    are_new = all(image.producer or image.domain for image in like)
    return bool(like) and (current().any_shapes or are_new)


def spatial_value(op: Any, axis: int, dep: object, like: frozenset[Image]) -> Value:
    """This pixel's position, or an image's extent."""
    trace = current()
    dtype = arithmetic.exact_type((0, trace.longest_axis))
    assert dtype is not None
    bounds = int(op == "extent" and not like), trace.longest_axis
    return Value(Scalar(node(op, dtype, attr=Axis(axis, bounds, like))), frozenset((dep,)))


def pixel_position() -> tuple[Value, ...]:
    return tuple(spatial_value("position", a, PIXEL, frozenset()) for a in AXES[-current().rank :])


def extents_like(like: frozenset[Image]) -> tuple[Any, ...]:
    trace = current()
    axes = [axis for axis in AXES[-trace.rank :] if axis not in dropped_by(like)]
    if trace.shapes is not None:
        return tuple(trace.shapes.like(like)[axis] for axis in axes)
    like = like if has_own_size(like) else frozenset()
    return tuple(spatial_value("extent", axis, SHAPE, like) for axis in axes)


def size_of(name: str, value: Any) -> Expr:
    """A size or count as an expression that may use images' extents without pinning them."""
    if isinstance(value, Value) and not value.varies:
        _pin_numbers(value)
        if (expr := in_sizes(value)) is not None and expr.op not in COMPARISONS:
            return expr
    number = concrete(value, f"{name} must be known before the launch, and cannot depend on pixels")
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {number!r}")
    return build.const(int(number), I64)


def in_sizes(value: Any) -> Expr | None:
    """`value` in terms of extents and integer arguments, if it is a size or compares two."""
    trace = current()
    if not isinstance(value, Value) or value.varies or trace.shapes or not trace.example:
        return None
    (expr,) = rewrite([value.expr], replacements=dict(trace.table_extents))
    parts = expr.args if expr.op in COMPARISONS else [expr]
    if not all(is_size(each, trace.example.numbers) for each in parts):
        return None
    trace.sizes.update(each.attr for each in walk([expr]) if each.op == "uniform")
    return expr


def _pin_numbers(value: Value) -> None:
    if others := value.deps - {SHAPE}:
        Value(value.scalar, others).concrete("")


def decide(condition: Any, *, checked: bool = False) -> bool:
    """A comparison of sizes as a Python bool, for an `if` or `while` round whole operations.

    The function is traced once for each outcome, and the sizes stay run-time values. An export
    states the example's outcome. If that is `checked`, its host also refuses the other.

    >>> import numpy as np, tilewise as tw
    >>> @tw.fuse
    ... def upright(img):
    ...     height, width = img.shape
    ...     return tw.transpose(img) if tw.decide(width > height) else img
    >>> upright(np.zeros((2, 5))).shape, upright(np.zeros((4, 3))).shape
    ((5, 2), (4, 3))
    """
    is_uniform = isinstance(condition, Value) and not condition.varies
    if is_uniform and any(each in current().numbers for each in walk([condition.expr])):
        _pin_numbers(condition)
    if checked and (expr := in_sizes(condition)) is not None:
        current().checked.add(expr)
    return is_true_of_sizes(condition)


def is_true_of_sizes(condition: Any) -> bool:
    """Like `tw.decide`, but an integer argument in the comparison is not compiled in."""
    if isinstance(condition, Value) and not condition.varies:
        trace, expr = current(), in_sizes(condition)
        if expr is not None and trace.example and expr.op in COMPARISONS:
            return trace.decisions.setdefault(expr, trace.example.holds(expr))
        if condition.expr.op == "const":  # as it is throughout the numbers' ranges
            return bool(condition.expr.attr)
        _pin_numbers(condition)
    return bool(concrete(condition, "tw.decide compares sizes, not pixels; use `if` or tw.where"))


_OPTIONAL = "NC"
"""The letters that name nothing, rather than being a mistake, where an image lacks them."""


def describe(image: Any) -> str:
    layout = layout_of(image)
    return f"an image of layout {layout}" if layout else "a single value"


def has_letters(axis: Any) -> bool:
    return any(isinstance(each, str) for each in _listed(axis))


def _listed(axis: Any) -> list[Any]:
    return list(axis) if isinstance(axis, tuple | list) else [axis]


def axis_numbers(caller: str, image: Any, axis: Any) -> tuple[int, ...]:
    """The graph's numbers for `axis`: None for all, an integer, layout letters, or a tuple."""
    if axis is None:
        return array_axes(image)
    found = [number for each in _listed(axis) for number in _named_by(caller, image, each)]
    if len(set(found)) < len(found):
        raise ArgumentError(f"{caller}: axis={axis!r} names an axis twice")
    return tuple(found)


def axis_number(caller: str, image: Any, axis: Any) -> int:
    """The graph's number for the one axis that an integer or a layout letter names."""
    found = _named_by(caller, image, axis)
    if len(found) != 1:
        raise ArgumentError(
            f"{caller} takes one axis, but {axis!r} names {len(found)} of {describe(image)}"
        )
    return found[0]


def tile_sizes(caller: str, image: Any, tile: Any) -> dict[int, int]:
    """For a `tile=`, its size on each spatial axis on which that is more than 1."""
    axes = [axis for axis in array_axes(image) if axis in AXES]
    sizes = list(tile) if np.iterable(tile) and not isinstance(tile, str) else [tile] * len(axes)
    if len(sizes) != len(axes):
        raise ArgumentError(
            f"{caller}: tile is a number, or one for each of the {len(axes)} spatial axes of "
            f"layout {layout_of(image)}, not {tile!r}"
        )
    if any(isinstance(each, bool) or not isinstance(each, numbers.Integral) for each in sizes):
        raise ArgumentTypeError(f"{caller}: a tile's sizes are integers, not {tile!r}")
    if min(sizes, default=1) < 1:
        raise ArgumentError(f"{caller}: a tile's sizes are at least 1, not {tile!r}")
    longest = current().longest_axis
    return {a: min(int(n), longest) for a, n in zip(axes, sizes, strict=True) if n > 1}


def _named_by(caller: str, image: Any, axis: Any) -> list[int]:
    axes, layout = array_axes(image), layout_of(image)
    if isinstance(axis, str):
        if not axis or not set(axis) <= set(layout + _OPTIONAL):
            raise ArgumentError(f"{caller}: {describe(image)} has no axis {axis!r}")
        lettered = list(zip(axes, layout, strict=True))
        return [number for wanted in axis for number, letter in lettered if letter == wanted]
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise ArgumentTypeError(
            f"{caller}: axis must be an integer or a layout letter, not {axis!r}"
        )
    if not -len(axes) <= int(axis) < len(axes):
        raise ArgumentError(
            f'{caller}: an array with {len(axes)} axes has no axis {axis}; axis="C" is the '
            "channels, if it has any"
        )
    return [axes[int(axis)]]


def axes_with_channels(image: Any) -> tuple[int, ...]:
    """The axes that `image` has if it is given channels."""
    return axes_like(like_of(image), True)


def is_channel_position(image: Any, axis: Any) -> bool:
    """Whether a new axis at `axis`, as in `np.stack`, lies where the layout has its channels."""
    axes = axes_with_channels(image)
    position = axes.index(CHANNEL)
    return CHANNEL not in array_axes(image) and axis in ("C", position, position - len(axes))


def spelled_for_channels(image: Any, part: str, others: str = ":") -> str:
    """The text of an index that has `part` on the channel axis, such as `[..., 0]`."""
    axes = axes_with_channels(image)
    position = axes.index(CHANNEL)
    if others != ":":
        return f"[{', '.join([part, *[others] * (len(axes) - position - 1)])}]"
    before = ["..."] if 0 < position == len(axes) - 1 else [others] * position
    return f"[{', '.join([*before, part])}]"


def require_channels_first(image: Any) -> None:
    """Refuses `len`, iteration and unpacking unless the first axis holds the channels."""
    if array_axes(image)[:1] != (CHANNEL,):
        raise LanguageError(
            f"len(), loops and unpacking take an array's first axis, which is not the channels "
            f'for {describe(image)}; np.unstack(img, axis="C") gives the channels, img.shape the '
            "spatial size, and img.sum() and its kin combine pixels"
        )


hooks.layout_of = layout_of
hooks.spatial_shape = lambda image: extents_like(like_of(image))
