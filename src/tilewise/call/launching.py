"""What a function's call and a kernel's launch both see to: streams, overlaps and numbers."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.errors import DeviceError
from tilewise.runtime.device import Device, Stream
from tilewise.runtime.interop.frameworks import FRAMEWORKS, TILEWISE, Framework, View
from tilewise.runtime.mapped_files import distance

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Streams:
    """Kernels run on one library's current stream, in order with those of any others."""

    def __init__(self, device: Device, frameworks: Iterable[Framework]) -> None:
        # Ours comes last, since a graph is captured on a stream of the user's.
        self.framework, *others = sorted(dict.fromkeys(frameworks), key=lambda f: f is TILEWISE)
        self.device, self.current = device, self.framework.stream_getter(device)
        self.others = [each.stream_getter(device) for each in others if device.language == "cuda"]

    def enter(self, stream: Stream) -> set[Stream]:
        """Has `stream` wait for the others. Gives those that must wait for it afterwards."""
        others = {current() for current in self.others} - {stream}
        return {other for other in others if self.device.order(other, stream)}

    def leave(self, stream: Stream, others: set[Stream]) -> None:
        for other in others:
            self.device.order(stream, other)


def refuse_copies_in_capture(device: Device, arrays: Collection[Any]) -> None:
    """A graph would go on using a copy on the device long after the call had dropped it."""
    if device.language != "cuda":
        return
    frameworks = [(FRAMEWORKS[type(each)], each) for each in arrays]
    here = [each for each, array in frameworks if each.view(array).device is device]
    if len(here) < len(arrays) and any(
        device.is_capturing(each.stream_getter(device)()) for each in here
    ):
        raise DeviceError(
            f"a call that is captured in a CUDA graph needs all of its images on {device}"
        )


Clash = tuple[int, int, int, int]
"""The places of two arrays, which overlap if their addresses differ by between two numbers."""


def clashes_of(views: Mapping[int, View], written: Collection[int]) -> list[Clash]:
    """`views` are by the arrays' places among a call's arguments."""
    spans = {place: view.byte_range for place, view in views.items() if 0 not in view.shape}
    return [
        (one, other, low - spans[one][1], high - spans[one][0])
        for one in written
        if one in spans
        for other, (low, high) in spans.items()
        if other != one
    ]


def any_overlap(clashes: Iterable[Clash], addresses: Sequence[Any]) -> bool:
    for one, other, least, most in clashes:
        a, b = addresses[one], addresses[other]
        if least < a - b < most if isinstance(a, int) else a is b:
            return True
    return False


def any_overlap_in_files(
    clashes: Iterable[Clash], arrays: Sequence[Any], addresses: Sequence[int], states: list[int]
) -> bool:
    """For host arrays. A doubt about `states` is no overlap, since that would refuse the call."""
    for one, other, least, most in clashes:
        apart = distance(
            arrays[one], addresses[one], arrays[other], addresses[other], one not in states
        )
        if apart is not None and least < apart < most:
            return True
    return False


def overflow_float32(values: list[Any], places: Iterable[int]) -> None:
    """Makes infinite those that `struct` would refuse."""
    for place in places:
        if not -_FLOAT32_MAX <= values[place] <= _FLOAT32_MAX:
            values[place] *= math.inf
