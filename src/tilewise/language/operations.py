"""What tracing any operation on whole images needs."""

import numbers
from typing import Any, TypeVar

from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir.stages import Operation
from tilewise.language.context import NeedsAnyShapes, current
from tilewise.language.extents import array_axes, like_of
from tilewise.language.values import Symbolic

Traced = TypeVar("Traced", bound=Operation)


def record(operation: Traced) -> Traced:
    """Adds it to the trace. `images.image_of` makes operands, and `value_of` reads results."""
    trace = current()
    if trace.stencils:
        raise LanguageError(
            f"a {operation.form} works on whole images, and cannot be done inside a stencil; do it "
            "in a @tw.fuse function, and pass its result to the stencil"
        )
    if operation.takes_any_shapes and not trace.any_shapes:
        raise NeedsAnyShapes
    trace.ordered.append(operation)
    return operation


def axis_number(name: str, operand: Any, axis: Any) -> int:
    """The graph's number for a whole image's `axis`, which counts as NumPy's does."""
    axes = array_axes(operand)
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise ArgumentTypeError(f"{name}: axis must be an integer, not {axis!r}")
    if not -len(axes) <= int(axis) < len(axes):
        raise ArgumentError(f"{name}: an array with {len(axes)} axes has no axis {axis}")
    return axes[int(axis)]


def require_image(name: str, operand: Any) -> None:
    if not (isinstance(operand, Symbolic) and like_of(operand)):
        raise ArgumentTypeError(f"{name} takes a whole array, not {operand!r}")
