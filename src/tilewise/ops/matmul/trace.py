"""Tracing `matmul`, `@` and `np.dot` of whole images, and their type rules."""

from typing import Any

import numpy as np

from tilewise.dtypes import BF16, BOOL, F16, I64, U32, U64, DType
from tilewise.errors import ArgumentError, LanguageError
from tilewise.ir.bounds import magnitude
from tilewise.ir.graph import CHANNEL, order_of
from tilewise.ir.operations import Matrices, Product
from tilewise.ir.shapes import axes_of
from tilewise.language.core import arithmetic, hooks
from tilewise.language.core.axes import array_axes, decide, like_of
from tilewise.language.core.broadcasting import (
    axes_in_numpy,
    call_ufunc,
    dot,
    extent_of,
    shape_of_constant,
)
from tilewise.language.core.context import NeedsLayout, current
from tilewise.language.core.images import image_of, record, require_image, value_of
from tilewise.language.core.rearranging import renumbered
from tilewise.language.core.values import (
    Symbolic,
    depth_of,
    is_sequence,
    is_whole,
    result_type,
    stating,
)
from tilewise.language.core.whole_images import on_pixels
from tilewise.language.numpy.on_images import ON_WHOLE_IMAGES


class NeedsMatrices(NeedsLayout):
    """What was taken for an image with channels is multiplied as a batch of matrices."""


def product(a: Any, b: Any, is_dot: bool = False) -> Any:
    """`a @ b`, or `np.dot(a, b)`, where one of them at least is a whole image."""
    ranks = [len(array_axes(each)) if is_whole(each) else depth_of(each) for each in (a, b)]
    if is_dot and 0 in ranks:
        return call_ufunc("multiply", a, b)
    if is_sequence(a) and is_sequence(b) and _is_product_of_channels(a, b):
        return on_pixels(lambda pair: dot(*pair), [a, b])
    are_images = all(isinstance(each, Symbolic) and is_whole(each) for each in (a, b))
    are_colours = is_sequence(a) and is_sequence(b) and current().layout_confirmed
    if not are_images or are_colours or (is_dot and (ranks[1] > 2 or is_sequence(b))):
        raise LanguageError(
            "in NumPy this product sums across pixels, which can be compiled only as a @ b of two "
            'arguments or results; to sum over channels, write (a * b).sum(axis="C")'
        )
    return matmul(a, b)


def _is_product_of_channels(a: Any, b: Any) -> bool:
    """Whether `a @ b` sums over channels: as in NumPy, or for shapes that NumPy would refuse."""
    left, right = (axes_in_numpy(each) if is_whole(each) else (CHANNEL,) for each in (a, b))
    if left is None or right is None:
        return True
    if left[-1] == CHANNEL and right == (CHANNEL,):
        return max(depth_of(a), depth_of(b)) <= 2
    images = [each for each in (a, b) if is_whole(each)]
    if len(images) == 1 and isinstance(images[0], Symbolic):
        return False

    def inner(operand: Any, axes: tuple[int, ...], last: int) -> Any:
        if is_whole(operand):
            return extent_of(operand, axes[-last:][0])
        return shape_of_constant(operand)[-last:][0]

    return decide(inner(a, left, 1) != inner(b, right, 2))


def _as_matrices(operand: Any) -> Any:
    """An image whose axes were added or moved, on the call's last axes as a product will be."""
    if not (is_whole(operand) and order_of(like_of(operand))):
        return operand
    axes = axes_of(current().layout, False)
    if len(array_axes(operand)) > len(axes):
        raise LanguageError(
            "matmul takes no more axes than its call's arguments have; multiply first, and stack "
            "the products"
        )
    return renumbered(operand, axes)


def matmul(a: Any, b: Any) -> Any:
    trace, a, b = current(), _as_matrices(a), _as_matrices(b)
    for operand in (a, b):
        require_image("matmul", operand)
        if is_sequence(operand):
            plain = "HW".rjust(len(trace.layout), "N")
            if not trace.layout_confirmed and plain != trace.layout:
                raise NeedsMatrices(plain)
            raise ArgumentError(
                f"matmul takes matrices, and with layout {trace.layout} these have channels; "
                f'for a batch of matrices, use layout="{plain}"'
            )
        if not array_axes(operand):
            raise ArgumentError("matmul takes vectors and matrices; multiply by a number with *")
    (*a_rest, a_inner), b_axes = array_axes(a), array_axes(b)
    left = Matrices(tuple(a_rest[:-1]), a_rest[-1] if a_rest else None, a_inner)
    right = Matrices(b_axes[:-2], *b_axes[-2:]) if b_axes[1:] else Matrices((), b_axes[0], None)
    # The result takes the call's last axes, so that it broadcasts as it does in NumPy.
    free = list(axes_of(trace.layout, False))
    columns, rows = (None if each is None else free.pop() for each in (right.columns, left.rows))
    batch = [free.pop() for _ in range(max(len(left.batch), len(right.batch)))]
    result = Matrices(tuple(batch[::-1]), rows, columns)
    operation = record(Product((image_of("a", a), image_of("b", b)), left, right, result))
    value = value_of(operation.add_result("product", _type_of(a, b), None, free))
    stated = {result_type(a), result_type(b)}
    if stated == {BOOL}:
        return value != 0
    return stating(value, *stated) if stated in ({F16}, {BF16}) else value


def _type_of(a: Any, b: Any) -> DType:
    """The type of `a * b`, but 64 bits for integers, so that sums of narrow ones stay exact."""
    term, asked = arithmetic.multiply(a.scalar, b.scalar), current().asked[0]
    if term.expr.dtype.is_float:
        return term.expr.dtype
    if asked is not None and asked.is_float and magnitude(term.expr.bounds) > U32.limits[1]:
        return current().working
    if asked is not None and asked.is_integer and asked.size == 8:
        return asked
    return U64 if term.expr.dtype is U64 else I64


hooks.product = ON_WHOLE_IMAGES[np.matmul] = product
ON_WHOLE_IMAGES[np.dot] = lambda a, b: product(a, b, is_dot=True)
