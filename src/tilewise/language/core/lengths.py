"""The lengths of a whole image's axes, and arithmetic and checks on them.

A size here is a Python integer, or a run-time integer that is not compiled in.
"""

from collections.abc import Callable, Hashable
from typing import Any

from tilewise.errors import Error
from tilewise.ir.expr import Expr
from tilewise.ir.graph import CHANNEL, Image
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.axes import array_axes, is_true_of_sizes, like_of
from tilewise.language.core.broadcasting import call_ufunc, extent_of
from tilewise.language.core.context import current
from tilewise.language.core.domains import extent_like, size_expression
from tilewise.language.core.values import Value


def as_size(name: str, value: Any) -> Any:
    expr = size_expression(name, value)
    return expr.attr if expr.op == "const" else Value(Scalar(expr), value.deps)


def least(a: Any, b: Any) -> Any:
    return call_ufunc("minimum", a, b) if Value in (type(a), type(b)) else min(a, b)


def most(a: Any, b: Any) -> Any:
    return call_ufunc("maximum", a, b) if Value in (type(a), type(b)) else max(a, b)


def range_of(size: Any) -> tuple[Any, Any]:
    return size.expr.bounds if isinstance(size, Value) else (size, size)


def is_exactly(size: Any, number: int) -> bool:
    """Whether `size` is `number` in every call."""
    return range_of(size) == (number, number)


def length_of(image: Any, axis: int) -> Any:
    """The length of an axis. Lengths that have one origin are the same expression."""
    if axis == CHANNEL:
        return extent_of(image, axis)
    like = like_of(image)
    origins = _origins(like, axis)
    if len(origins) > 1 or not like:
        return extent_like(like, axis)
    for origin, holder in origins.items():
        if isinstance(origin, Expr) and origin.op == "const":
            return origin.attr
        first = current().memo.setdefault(("length", axis, origin), holder)
        return extent_like(frozenset([first]), axis)
    return 1


def _origins(like: frozenset[Image], axis: int) -> dict[Hashable, Image]:
    """The arrays and size expressions that set an axis's length, with an image that has each."""
    origins: dict[Hashable, Image] = {}
    pending, seen = list(like), set(like)
    while pending:
        image = pending.pop()
        if axis in image.dropped:
            continue
        if not image.domain:
            origins[image] = image
        elif (size := image.domain.extents.get(axis)) is None:
            pending += image.domain.like - seen
            seen |= image.domain.like
        elif size.bounds != (1, 1):
            origins[size] = image
    return origins


def in_this_call(size: Any) -> int:
    """The value of `size` in the call being traced. Other calls may reuse the trace."""
    example = current().example
    assert example is not None
    return int(example.size(size_expression("a size", size)))


def shape_in_this_call(image: Any) -> tuple[int, ...]:
    return tuple(in_this_call(length_of(image, axis)) for axis in array_axes(image))


def compiled_in(size: Any) -> int:
    """`size` as a Python integer. Each value takes a trace, but other sizes stay free."""
    number = in_this_call(size)
    is_true_of_sizes(size == number)
    return number


def are_equal(a: Any, b: Any) -> bool:
    is_one_expression = isinstance(a, Value) and isinstance(b, Value) and a.expr is b.expr
    return is_one_expression or is_true_of_sizes(a == b)


def have_same_shape(a: Any, b: Any) -> bool:
    axes = array_axes(a)
    sized = axes if current().any_shapes else ()
    return axes == array_axes(b) and all(are_equal(length_of(a, n), length_of(b, n)) for n in sized)


def require(condition: Any, error: Callable[[], Error]) -> None:
    """Raises `error()` in every call whose sizes fail `condition`."""
    if not is_true_of_sizes(condition):
        raise error()
