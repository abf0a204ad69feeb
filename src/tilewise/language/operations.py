"""What tracing any operation on whole images needs."""

from typing import Any, TypeVar

from tilewise.errors import ArgumentTypeError, LanguageError
from tilewise.ir.graph import Operation
from tilewise.language.context import NeedsAnyShapes, current
from tilewise.language.extents import like_of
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


def require_image(name: str, operand: Any) -> None:
    if not (isinstance(operand, Symbolic) and like_of(operand)):
        raise ArgumentTypeError(f"{name} takes a whole array, not {operand!r}")
