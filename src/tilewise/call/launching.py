"""What calls of functions and launches of kernels share: streams, overlaps and float32s."""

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
        """Makes `stream` wait for the others. Returns those that must wait for it afterwards."""
        others = {current() for current in self.others} - {stream}
        return {other for other in others if self.device.order(other, stream)}

    def leave(self, stream: Stream, others: set[Stream]) -> None:
        for other in others:
            self.device.order(stream, other)


def refuse_copies_in_capture(device: Device, arrays: Collection[Any]) -> None:
    """Raises if a CUDA graph would capture a copy on the device, which the call then frees."""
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
"""The indices of two arrays, and the differences of address between which they overlap."""


def clashes_of(views: Mapping[int, View], written: Collection[int]) -> list[Clash]:
    """Pairs each written array with every other. `views` are by index among the arguments."""
    spans = {index: view.byte_range for index, view in views.items() if 0 not in view.shape}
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
    """Whether host arrays overlap through two mappings of one file.

    A doubt about one of `states` counts as no overlap, since an overlap would refuse the call.
    """
    for one, other, least, most in clashes:
        apart = distance(
            arrays[one], addresses[one], arrays[other], addresses[other], one not in states
        )
        if apart is not None and least < apart < most:
            return True
    return False


def overflow_float32(values: list[Any], indices: Iterable[int]) -> None:
    """Replaces the values past float32's range, which `struct` would refuse, by infinities."""
    for index in indices:
        if not -_FLOAT32_MAX <= values[index] <= _FLOAT32_MAX:
            values[index] *= math.inf
