"""How a kernel's parameters lie in memory: in order, each at its natural alignment."""

import itertools
import struct
from collections.abc import Sequence

from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Buffer, Parameter
from tilewise.targets.limits import CACHE_LINE


def _code(parameter: Parameter) -> tuple[str, int]:
    """Its `struct` format and its size. A table is given as bytes."""
    if not isinstance(parameter, Buffer):
        return parameter.dtype.code, parameter.dtype.size
    if parameter.space == "device":
        return "Q", 8
    size = parameter.length * parameter.dtype.size
    return f"0{parameter.dtype.code}{size}s", size


def packing(parameters: Sequence[Parameter]) -> tuple[str, list[int]]:
    """The `struct` format of `parameters`, and the offset of each."""
    packed, offsets = "", []
    for parameter in parameters:
        code, size = _code(parameter)
        packed += code
        offsets.append(struct.calcsize(packed) - size)
    return packed, offsets


def scratch_offsets(buffers: Sequence[Buffer]) -> list[int]:
    """Where each buffer starts in a CPU worker's memory, and last where they end."""
    sizes = (round_up(each.length * each.dtype.size, CACHE_LINE) for each in buffers)
    return list(itertools.accumulate(sizes, initial=0))
