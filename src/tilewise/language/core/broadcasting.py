"""Lining up the operands of arithmetic on whole images, and calling ufuncs on them.

NumPy lines axes up from the last. Here they line up by name, so that a grey image goes with each
channel of a colour one. Where the two differ, the shapes must be ones that NumPy refuses. Images
that have lost, gained or moved axes are first renumbered, so that names and positions agree.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.ir.graph import AXES, BATCH, CHANNEL, Image
from tilewise.language.core import hooks
from tilewise.language.core.axes import (
    array_axes,
    axes_like,
    decide,
    describe,
    like_of,
    spatial_value,
    spelled_for_channels,
)
from tilewise.language.core.context import SHAPE, current, need_symbolic_arrays
from tilewise.language.core.ufuncs import UFUNCS
from tilewise.language.core.values import (
    Symbolic,
    Vector,
    elementwise,
    is_sequence,
    is_whole,
    items_of,
    leaves,
    power,
)


def lined_up(*operands: Any) -> Sequence[Any]:
    """Broadcasts `operands`, so that each is one value or has a value for each channel."""
    if not is_whole(operands):
        return operands
    if goes_by_position(operands):
        plain = [hooks.in_usual_order(each) if _is_image(each) else each for each in operands]
        operands = (*hooks.by_position(plain),) if goes_by_position(plain) else (*plain,)
    images = [each for each in operands if is_whole(each)]
    has_channels = any(map(is_sequence, images))
    axes = axes_like(like_of(images), has_channels)
    if error := _ambiguity(images, axes):
        if not _only_gained_an_axis(images, axes):
            raise error
        return lined_up(*hooks.by_position(operands))
    are_alike = any(getattr(each, "alike", False) for each in images)

    def lined(operand: Any) -> Any:
        if not is_sequence(operand):
            return operand
        if not is_whole(operand):
            return _along_channels(operand, axes, images[0])
        is_one = not getattr(operand, "alike", False) and len(items_of(operand)) == 1
        return items_of(operand)[0] if is_one and are_alike else operand  # so that they stay so

    return [*map(lined, operands)]


def _is_image(operand: Any) -> bool:
    return isinstance(operand, Symbolic) and operand.is_whole


def goes_by_position(operands: Sequence[Any]) -> bool:
    """Whether the images among `operands` must be renumbered to line up as in NumPy."""
    listed = (each if isinstance(each, list | tuple) else [each] for each in operands)
    images = [each for items in listed for each in items if _is_image(each)]
    likes = [*map(like_of, images)] if len(images) > 1 else []
    every = frozenset[Image]().union(*likes)
    if not any(each.order or (each.dropped and (each.producer or each.domain)) for each in every):
        return False

    def are_last_axes(has_channels: Sequence[bool]) -> bool:
        axes, own = axes_like(every, any(has_channels)), [*map(axes_like, likes, has_channels)]
        return axes in own and all(each == axes[len(axes) - len(each) :] for each in own)

    if are_last_axes([*map(is_sequence, images)]):
        return False
    is_moved = any(each.order or (each.domain and each.dropped & set(AXES)) for each in every)
    return is_moved or not are_last_axes([False] * len(images))


def axes_in_numpy(image: Any) -> tuple[int, ...] | None:
    """The axes that NumPy would see, with a list's items first. None if the list is ragged."""
    if isinstance(image, Symbolic):
        return array_axes(image)
    if any(map(is_sequence, image)):
        raise LanguageError(
            "a list of images stands for their channels, so they can have none of their own; "
            "work on each in turn"
        )
    axes, *others = {array_axes(each) if is_whole(each) else () for each in image}
    return None if others else (CHANNEL, *axes)


def extent_of(image: Any, axis: int) -> Any:
    """The length of an axis: a Python integer, or a run-time integer for `tw.decide`."""
    if axis == CHANNEL and not getattr(image, "alike", False):
        return len(items_of(image))
    return spatial_value("extent", axis, SHAPE, like_of(image))


def _ambiguity(images: Sequence[Any], axes: tuple[int, ...]) -> LanguageError | None:
    """The error for images that NumPy would accept, but line up otherwise than by name."""
    views = [(each, seen) for each in images if (seen := axes_in_numpy(each)) is not None]
    if len(views) < len(images):
        return None
    misplaced = [
        (image, axis)
        for image, seen in views
        for axis, proper in zip(seen[::-1], axes[::-1], strict=False)
        if axis != proper
    ]
    if not misplaced:
        return None
    shapes = [[extent_of(image, axis) for axis in seen[::-1]] for image, seen in views]
    meeting = (
        pair for two in itertools.combinations(shapes, 2) for pair in zip(*two, strict=False)
    )
    if any(decide(a != b) and decide(a != 1) and decide(b != 1) for a, b in meeting):
        return None
    if max(map(len, shapes)) == len(axes) and all(decide(extent_of(*e) == 1) for e in misplaced):
        return None
    lists = [image for image, _ in misplaced if not isinstance(image, Symbolic)]
    return _misplaced([*lists, misplaced[0][0]][0], CHANNEL in axes)


def _only_gained_an_axis(images: Sequence[Any], axes: tuple[int, ...]) -> bool:
    """Whether the only channels are the `None` of `row[:, None]`, and not a colour image's."""
    if not all(map(_is_image, images)):
        return False
    return all(
        not each.alike and len(each.held) == 1 and len(array_axes(each)) < max(len(axes), 3)
        for each in images
        if is_sequence(each)
    ) and any(map(is_sequence, images))


def _misplaced(image: Any, wants_channels: bool) -> LanguageError:
    if not isinstance(image, Symbolic):
        return LanguageError(
            "NumPy would put the images of this list on a new first axis; to make them channels, "
            'write np.stack(images, axis="C")'
        )
    advice = "reduce with keepdims=True, or give the arguments the same axes"
    if wants_channels and not is_sequence(image):
        advice = (
            f"give it a channel axis, as in grey{spelled_for_channels(image, 'None')}, {advice}"
        )
    return LanguageError(
        f"at these sizes NumPy would line {describe(image)} up with the last axes of what it is "
        f"combined with, which are other ones; {advice}"
    )


def shape_of_constant(constant: Any) -> tuple[Any, ...]:
    return (constant if isinstance(constant, np.ndarray | Vector) else Vector(constant)).shape


def _along_channels(constant: Any, axes: tuple[int, ...], image: Any) -> Any:
    """Lines up a list, an array or a table, which may differ only from channel to channel."""
    shape = shape_of_constant(constant)
    axes = axes or (CHANNEL,)  # with a single value, it makes a pixel
    met = dict(zip(axes[::-1], shape[::-1], strict=False))
    if len(shape) > len(axes) or any(n != 1 for axis, n in met.items() if axis != CHANNEL):
        if any(n != 1 and axis >= BATCH for axis, n in met.items()):
            raise LanguageError(
                f"a constant or a tw.Table of shape {shape} cannot differ from sample to sample "
                "here; pass an array of that shape to a parameter without an annotation, or index "
                'the table by tw.position("N") in a @tw.stencil'
            )
        remedies = []
        if CHANNEL not in axes:
            remedies.append(f"give it channels, as in grey{spelled_for_channels(image, 'None')}")
        if (spread := spelled_for_channels(image, ":", "None")) != "[:]":
            remedies.append(f"write np.array(values){spread}")
        raise LanguageError(
            f"NumPy lines an array of shape {shape} up with the last axes of {describe(image)}, "
            "but a constant can differ only from channel to channel; "
            + (f"for that, {' and '.join(remedies)}; " if remedies else "")
            + "pass anything else as an argument of the image's size"
        )
    return leaves(constant) if CHANNEL in met else leaves(constant)[0]


def call_ufunc(
    name: str, *operands: Any, dtype: Any = None, out: Any = None, **options: Any
) -> Any:
    for keyword in options:
        advice = "write tw.where(condition, result, other)" if keyword == "where" else "omit it"
        raise LanguageError(f"np.{name} cannot be compiled with {keyword}=; {advice}")
    if out is not None:
        return _into(out[0] if isinstance(out, tuple) else out, call_ufunc(name, *operands))
    if name == "matmul":
        return hooks.product(*operands) if is_whole(operands) else dot(*operands)
    if name == "divmod":
        return call_ufunc("floor_divide", *operands), call_ufunc("remainder", *operands)
    if name not in UFUNCS:
        raise LanguageError(f"{name} cannot be compiled; these can: {', '.join(sorted(UFUNCS))}")
    result = (
        power(*operands) if name == "power" else elementwise(UFUNCS[name], *lined_up(*operands))
    )
    return result if dtype is None else result.astype(dtype)


def _into(target: Any, result: Any) -> Any:
    """Stores `result` in a ufunc's `out=`, which is also how NumPy does `array += value`."""
    if is_whole(target):
        target[...] = result
        return target
    if is_whole(result):
        raise LanguageError(
            "a NumPy array cannot take a whole image in place; write total = total + img, or "
            "start from np.zeros_like(img)"
        )
    if isinstance(target, np.ndarray) and not current().in_stencil:
        return result  # in a fused function, the array becomes a run-time value
    if isinstance(target, np.ndarray):
        need_symbolic_arrays()
    if not isinstance(target, Vector) or type(target) is Vector:
        raise LanguageError("out= needs an array made with np.zeros or np.array; assign instead")
    target[...] = result
    return target


def dot(left: Any, right: Any) -> Any:
    """The product of vectors and matrices, or of two scalars."""
    if is_sequence(left) and is_sequence(next(iter(left))):
        return Vector(dot(row, right) for row in left)
    if not is_sequence(left) and not is_sequence(right):
        return call_ufunc("multiply", left, right)
    a, b = (list(each) if is_sequence(each) else [each] for each in (left, right))
    if len(a) != len(b):
        raise LanguageError(f"a dot product needs equal lengths, not {len(a)} and {len(b)}")
    terms = map(functools.partial(call_ufunc, "multiply"), a, b)
    return functools.reduce(functools.partial(call_ufunc, "add"), terms)


hooks.lined_up, hooks.call_ufunc = lined_up, call_ufunc
