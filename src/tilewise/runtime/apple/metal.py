"""Running our own Metal source through another library, on that library's arrays."""

import abc
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tilewise.errors import LimitError
from tilewise.ir.kernel import Buffer
from tilewise.runtime import cache
from tilewise.runtime.device import Device, Dispatch, Launch, Loadable, Program, Stream
from tilewise.targets.abi import length_macro, packing
from tilewise.targets.limits import APPLE

Triple = tuple[int, int, int]
Run = Callable[[bytes, list[Any], Triple, Triple], None]
"""Takes the parameters' struct, the arrays' addresses, and the threads in the grid and a group."""
_MOST_ALONG_AN_AXIS = (1 << 31) - 1


class MetalProgram(Program):
    def __init__(self, device: "MetalDevice", text: str, entry: str) -> None:
        self.device, self.text, self.entry = device, text, entry
        self._compiled: dict[tuple[int, ...], Run] = {}

    def bind(self, dispatch: Dispatch) -> Launch:
        arrays, lengths = dispatch.arrays, dispatch.scratch_lengths
        if lengths not in self._compiled:
            macros = (
                f"#define {length_macro(n)} {max(size, 1)}\n" for n, size in enumerate(lengths)
            )
            text = "".join((*macros, self.text))
            self._compiled[lengths] = self.device.compile(text, self.entry, [*arrays.values()])
        run = self._compiled[lengths]
        members = [each for index, each in enumerate(dispatch.parameters) if index not in arrays]
        pack = struct.Struct(f"{packing(members)[0]}0q").pack
        across, down, layers = dispatch.groups
        grid, group = (across * dispatch.threads, down, layers), (dispatch.threads, 1, 1)
        if max(grid) > _MOST_ALONG_AN_AXIS:
            raise LimitError(f"a grid of {grid} threads is past Metal's limit; use smaller arrays")

        def launch(stream: Stream, values: Sequence[Any]) -> None:
            numbers = [value for index, value in enumerate(values) if index not in arrays]
            if 0 not in grid:
                packed = pack(*numbers, *dispatch.fixed, 0, 0, 0)
                run(packed, [values[index] for index in arrays], grid, group)

        return launch


class MetalDevice(Device):
    name, language, limits = "metal", "metal", APPLE

    @abc.abstractmethod
    def compile(self, text: str, entry: str, arrays: list[Buffer]) -> Run: ...

    def load_all(self, kernels: Sequence[Loadable], threads: int) -> list[Program]:
        def program(each: Loadable) -> Program:
            key = f"{self.language}\n{each.key}"
            text = cache.fetch(key, lambda: each.generate().text.encode())
            return MetalProgram(self, text.decode(), each.entry)

        return [*map(program, kernels)]
