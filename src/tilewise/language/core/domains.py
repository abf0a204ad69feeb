"""Images of new sizes: domains, the size expressions that make them, and positions in a batch."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from tilewise.dtypes import BOOL, I64
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import AXES, BATCH, Domain, Image, order_of
from tilewise.ir.shapes import axes_of
from tilewise.language.core import hooks
from tilewise.language.core.axes import axes_like, dropped_by, in_sizes, spatial_value
from tilewise.language.core.broadcasting import call_ufunc
from tilewise.language.core.context import PIXEL, SHAPE, NeedsAnyShapes, current
from tilewise.language.core.values import Value, concrete, is_sequence


def require_any_shapes() -> None:
    """Makes every stencil's result a stage with a size of its own. It may have to retrace."""
    trace = current()
    if trace.applied and not trace.any_shapes:
        raise NeedsAnyShapes
    trace.any_shapes = True


def size_expression(name: str, value: Any) -> Expr:
    """A size as an expression. The extents and integer arguments in it are not compiled in."""
    expr = in_sizes(value)
    if expr is not None and expr.dtype is not BOOL:
        return expr
    number = concrete(value, f"{name} must be known before the launch, and cannot depend on pixels")
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        hint = "; divide with //, or use int()" if isinstance(number, float) else ""
        raise ArgumentTypeError(f"{name} must be an integer, not {number!r}{hint}")
    if not I64.holds((int(number), int(number))):
        raise ArgumentError(f"{name} cannot be {number}")
    return build.const(int(number), I64)


def extent_like(like: frozenset[Image], axis: int) -> Any:
    """The length of a spatial or batch axis of an image with the broadcast shape of `like`."""
    shapes = current().shapes
    return shapes.like(like)[axis] if shapes else spatial_value("extent", axis, SHAPE, like)


def position_on(axis: int) -> Value:
    """The position of the pixel being computed, on a spatial or batch axis."""
    current().has_samples |= axis >= BATCH
    return spatial_value("position", axis, PIXEL, frozenset())


def domain_like(
    name: str,
    like: frozenset[Image],
    extents: Mapping[int, Any],
    dropped: Iterable[int] | None = None,
    order: tuple[int, ...] | None = None,
) -> frozenset[Image]:
    """The `like` of an image that differs from those `like` only in what is given here."""
    trace = current()
    sizes = {axis: size_expression(f"{name}: a size", each) for axis, each in extents.items()}
    every_batch_axis = frozenset(axes_of(trace.layout, False)) - set(AXES)
    usual = dropped_by(like) if like else every_batch_axis
    lacked = usual if dropped is None else frozenset(dropped)
    order = order_of(like) if order is None else order
    key = like, tuple(sizes.items()), lacked, order
    if key not in trace.memo:
        domain = Domain(like, sizes, trace.longest_axis, hooks.line_being_traced())
        trace.memo[key] = Image(name, BOOL, 1, dropped=lacked, domain=domain, order=order)
        trace.domains.append(trace.memo[key])
    return frozenset([trace.memo[key]])


def samples_like(like: frozenset[Image], order: tuple[int, ...] | None = None) -> frozenset[Image]:
    """The `like` of one pixel of each sample of those images, which broadcasts to any size."""
    name = min((each.name for each in like), default="samples")
    return domain_like(name, like, dict.fromkeys(AXES, 1), order=order) if like else like


def shaped_like(name: str, like: frozenset[Image], shape: Any) -> frozenset[Image]:
    """The `like` of an image with the batch of `like`, and the spatial size of a `shape=`."""
    require_any_shapes()
    axes = AXES[-current().rank :]
    if isinstance(shape, Value) and shape.varies:
        raise ArgumentTypeError(
            f"{name}: shape takes sizes, not an image, which is what a list or an array becomes as "
            "the argument of a fused function; pass a tuple, or annotate the parameter as tw.Shape"
        )
    sizes = list(shape) if is_sequence(shape) else [shape]
    if len(sizes) != len(axes):
        raise ArgumentError(
            f"{name}: shape takes a size for each of the {len(axes)} spatial axes of layout "
            f"{current().layout}, not {len(sizes)}"
        )
    given = {a: n for a, n in zip(axes, sizes, strict=True) if n is not None or not like}
    for size in given.values():
        size_expression(f"{name}: a size in shape", size)
    return domain_like(name, like, given)


def sample_on(like: frozenset[Image], axis: int) -> Any:
    """This sample's position on a batch axis of the images `like`, which may be broadcast."""
    last = extent_like(like, axis) - 1
    return call_ufunc("minimum", position_on(axis), last)


def sample_number() -> Any:
    """This sample's number in the batch of the stencil's images, counted in C order."""
    trace = current()
    if not trace.stencil_depth:
        raise LanguageError('tw.position("N") has a meaning only inside a @tw.stencil')
    batched = [each for each in trace.batch_like if max(axes_like(each, False)) >= BATCH]
    like = frozenset[Image]().union(*map(samples_like, batched))
    number = 0
    for axis in axes_like(like, False) if batched or not trace.batch_like else ():
        if axis >= BATCH:
            trace.has_samples = True
            number = number * extent_like(like, axis) + sample_on(like, axis)
    return number
