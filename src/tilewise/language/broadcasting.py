"""Lining up the operands of arithmetic on whole images.

NumPy lines axes up from the last. Here they line up by name, so that a grey image goes with each
channel of a colour one. Where the two differ, the shapes must be ones that NumPy refuses.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.errors import LanguageError
from tilewise.ir.graph import CHANNEL
from tilewise.ir.shapes import axes_of
from tilewise.language.axes import describe, spelled_for_channels
from tilewise.language.context import current
from tilewise.language.dependencies import SHAPE
from tilewise.language.extents import array_axes, dropped_by, like_of, spatial_value
from tilewise.language.sizes import decide
from tilewise.language.values import (
    Symbolic,
    Vector,
    is_sequence,
    is_whole,
    items_of,
    leaves,
)


def lined_up(*operands: Any) -> Sequence[Any]:
    """`operands`, each as one value or as one for each channel."""
    if not is_whole(operands):
        return operands
    images = [each for each in operands if is_whole(each)]
    has_channels = any(map(is_sequence, images))
    axes = axes_of(current().layout, has_channels, dropped_by(like_of(images)))
    _check_images(images, axes)
    are_alike = any(getattr(each, "alike", False) for each in images)

    def lined(operand: Any) -> Any:
        if not is_sequence(operand):
            return operand
        if not is_whole(operand):
            return _along_channels(operand, axes, images[0])
        is_one = not getattr(operand, "alike", False) and len(items_of(operand)) == 1
        return items_of(operand)[0] if is_one and are_alike else operand  # so that they stay so

    return [*map(lined, operands)]


def axes_in_numpy(image: Any) -> tuple[int, ...] | None:
    """NumPy puts a list's items on the first axis. None if it would make no array of them."""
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
    """An integer, or a run-time one for `tw.decide`."""
    if axis == CHANNEL and not getattr(image, "alike", False):
        return len(items_of(image))
    return spatial_value("extent", axis, SHAPE, like_of(image))


def _check_images(images: Sequence[Any], axes: tuple[int, ...]) -> None:
    views = [(each, own) for each in images if (own := axes_in_numpy(each)) is not None]
    if len(views) < len(images):
        return
    misplaced = [
        (image, axis)
        for image, own in views
        for axis, proper in zip(own[::-1], axes[::-1], strict=False)
        if axis != proper
    ]
    if not misplaced:
        return
    shapes = [[extent_of(image, axis) for axis in own[::-1]] for image, own in views]
    meeting = (
        pair for two in itertools.combinations(shapes, 2) for pair in zip(*two, strict=False)
    )
    if any(decide(a != b) and decide(a != 1) and decide(b != 1) for a, b in meeting):
        return
    if max(map(len, shapes)) == len(axes) and all(decide(extent_of(*e) == 1) for e in misplaced):
        return
    lists = [image for image, _ in misplaced if not isinstance(image, Symbolic)]
    raise _misplaced([*lists, misplaced[0][0]][0], CHANNEL in axes)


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
    """A list, an array or a table, which may differ only from channel to channel."""
    shape = shape_of_constant(constant)
    axes = axes or (CHANNEL,)  # with a single value, it makes a pixel
    met = dict(zip(axes[::-1], shape[::-1], strict=False))
    if len(shape) > len(axes) or any(n != 1 for axis, n in met.items() if axis != CHANNEL):
        ways = []
        if CHANNEL not in axes:
            ways.append(f"give it channels, as in grey{spelled_for_channels(image, 'None')}")
        if (spread := spelled_for_channels(image, ":", "None")) != "[:]":
            ways.append(f"write np.array(values){spread}")
        raise LanguageError(
            f"NumPy lines an array of shape {shape} up with the last axes of {describe(image)}, "
            "but a constant can differ only from channel to channel; "
            + (f"for that, {' and '.join(ways)}; " if ways else "")
            + "pass anything else as an argument of the image's size"
        )
    return leaves(constant) if CHANNEL in met else leaves(constant)[0]
