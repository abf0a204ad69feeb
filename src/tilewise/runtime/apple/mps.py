"""PyTorch's MPS tensors, read and written in place through `torch.mps.compile_shader`."""

import collections
import functools
import itertools
import sys
from typing import Any

import numpy as np

from tilewise.errors import DeviceError, OutOfMemoryError
from tilewise.ir.kernel import Buffer
from tilewise.runtime.apple.metal import MetalDevice, Run, Triple
from tilewise.runtime.device import HostArray, Memory, Stream

_MOST_INLINE_BYTES = 4096
"""What Metal lets a command carry with it."""
_BUFFER_NUMBERS: dict[int, int] = collections.defaultdict(itertools.count(1).__next__)


class Address(int):
    """A tensor, and a number by which overlaps can be found: `data_ptr` is no true address."""

    tensor: Any

    def __new__(cls, tensor: Any) -> "Address":
        start = _BUFFER_NUMBERS[tensor.untyped_storage().data_ptr()] << 38
        address = super().__new__(cls, start + tensor.storage_offset() * tensor.element_size())
        address.tensor = tensor
        return address


class MpsDevice(MetalDevice):
    model = "the GPU, through PyTorch"

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]

    def compile(self, text: str, entry: str, arrays: list[Buffer]) -> Run:
        if not hasattr(self.torch.mps, "compile_shader"):
            raise DeviceError("MPS tensors need PyTorch 2.7 or later")
        try:
            kernel = getattr(self.torch.mps.compile_shader(text), entry)
        except (RuntimeError, SyntaxError) as error:
            raise DeviceError(f"Metal did not compile {entry}: {error}") from None

        def run(packed: bytes, addresses: list[Address], grid: Triple, group: Triple) -> None:
            words = np.frombuffer(packed, np.int64)  # a list of ints arrives as int64s
            inline = len(packed) <= _MOST_INLINE_BYTES
            parameters = words.tolist() if inline else self.torch.tensor(words, device="mps")
            kernel(parameters, *(each.tensor for each in addresses), threads=grid, group_size=group)

        return run

    def allocate(self, size: int, stream: Stream = 0) -> Memory:
        try:
            tensor = self.torch.empty(max(size, 1), dtype=self.torch.uint8, device="mps")
        except RuntimeError as error:
            raise OutOfMemoryError(str(error)) from None
        return Memory(Address(tensor), tensor)

    def _bytes(self, address: Address, size: int) -> Any:
        tensor = address.tensor.detach()
        return tensor.as_strided((size // tensor.element_size(),), (1,)).view(self.torch.uint8)

    def write(self, address: Address, source: HostArray, stream: Stream = 0) -> None:
        if source.size:
            contents = self.torch.tensor(source.reshape(-1).view(np.uint8))
            self._bytes(address, source.nbytes).copy_(contents)

    def read(self, address: Address, target: HostArray, stream: Stream = 0) -> None:
        if target.size:
            target.reshape(-1).view(np.uint8)[:] = self._bytes(address, target.nbytes).cpu().numpy()

    def wait(self, stream: Stream = 0) -> None:
        self.torch.mps.synchronize()


@functools.cache
def mps_device() -> MpsDevice:
    return MpsDevice()
