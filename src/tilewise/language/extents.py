"""The axes and extents of whole images, which follow from the arrays that they were made from."""

from collections.abc import Iterable
from typing import Any

from tilewise.ir.expr import node
from tilewise.ir.graph import AXES, Axis, Image
from tilewise.ir.shapes import axes_of
from tilewise.ir.traverse import union_of, walk
from tilewise.language import arithmetic
from tilewise.language.arithmetic import Scalar
from tilewise.language.context import current
from tilewise.language.dependencies import SHAPE
from tilewise.language.values import Value, is_sequence, values_in


def like_of(operand: Any) -> frozenset[Image]:
    """The arrays whose shapes broadcast to that of a whole image."""
    values = values_in(operand)
    like = frozenset(each for value in values for each in value.sources if isinstance(each, Image))
    # The sources are not all: a run-time loop forgets those of what it carries.
    likes = current().likes
    for expr in walk((value.expr for value in values), likes):
        parts = [likes[arg] for arg in expr.args]
        if expr.op in ("read", "read_at"):
            parts.append(expr.attr.image.like or frozenset([expr.attr.image]))
        likes[expr] = union_of(parts)
    return union_of([like, *(likes[value.expr] for value in values)])


def dropped_by(like: Iterable[Image]) -> frozenset[int]:
    """The axes that all of them lack."""
    lacking = [image.dropped for image in like]
    return frozenset.intersection(*lacking) if lacking else frozenset()


def array_axes(operand: Any) -> tuple[int, ...]:
    """The numbers of a whole image's axes, in the array's order."""
    return axes_of(current().layout, is_sequence(operand), dropped_by(like_of(operand)))


def layout_of(operand: Any) -> str:
    layout = current().layout
    letters = dict(zip(axes_of(layout, True), layout + "C", strict=False))
    return "".join(letters[axis] for axis in array_axes(operand))


def has_own_size(like: Iterable[Image]) -> bool:
    """Whether an image like these may differ in size from the call's."""
    return bool(like) and (current().any_shapes or all(image.maker for image in like))


def spatial_value(op: Any, axis: int, source: object, like: frozenset[Image]) -> Value:
    """This pixel's position, or an image's extent."""
    trace = current()
    dtype = arithmetic.exact_type((0, trace.longest_axis))
    assert dtype is not None
    bounds = int(op == "extent" and not like), trace.longest_axis
    return Value(Scalar(node(op, dtype, attr=Axis(axis, bounds, like))), frozenset((source,)))


def extents_like(like: frozenset[Image]) -> tuple[Any, ...]:
    trace = current()
    axes = [axis for axis in AXES[-trace.rank :] if axis not in dropped_by(like)]
    if trace.shapes is not None:
        return tuple(trace.shapes.like(like)[axis] for axis in axes)
    like = like if has_own_size(like) else frozenset()
    return tuple(spatial_value("extent", axis, SHAPE, like) for axis in axes)
