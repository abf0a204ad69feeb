"""MLX's arrays, through `mx.fast.metal_kernel`. Kernels join its lazy graph."""

import functools
import sys
import zlib
from typing import Any

import numpy as np

from tilewise.dtypes import BF16, U16, DType, as_dtype
from tilewise.errors import DeviceError
from tilewise.ir.kernel import Buffer
from tilewise.runtime.apple.metal import MetalDevice, Run, Triple
from tilewise.runtime.array import Array
from tilewise.runtime.device import HostArray, Memory, Stream
from tilewise.targets.abi import MLX_BODY, MLX_PARAMETERS, mlx_array_name

_LEAST_IN_DEVICE_SPACE = 8
"""MLX passes a shorter input in the constant address space."""


def _as_bits(dtype: DType) -> DType:
    """Neither a kernel's source nor the buffer protocol has bfloat16."""
    return U16 if dtype is BF16 else dtype


class Slot:
    """Stands for an address. An MLX kernel makes its outputs, so a launch fills their slots."""

    def __init__(self, size: int, array: Any = None) -> None:
        self.size, self.array = size, array


class MlxDevice(MetalDevice):
    language, model = "mlx", "the GPU, through MLX"

    def __init__(self) -> None:
        self.mx = sys.modules["mlx.core"]

    def _type(self, dtype: DType) -> Any:
        return getattr(self.mx, "bool_" if dtype.kind == "b" else dtype.name)

    def contents(self, slot: Slot, dtype: DType) -> Any:
        wanted = self._type(dtype)
        if slot.array is None:
            return self.mx.zeros((slot.size // dtype.size,), wanted)
        return slot.array if slot.array.dtype == wanted else slot.array.reshape(-1).view(wanted)

    def compile(self, text: str, entry: str, arrays: list[Buffer]) -> Run:
        header, _, body = text.partition(MLX_BODY)
        inputs = {n: _as_bits(each.dtype) for n, each in enumerate(arrays) if not each.writable}
        outputs = {n: _as_bits(each.dtype) for n, each in enumerate(arrays) if each.writable}
        kernel = self.mx.fast.metal_kernel(
            name=f"{entry}_{zlib.crc32(text.encode()):08x}",  # MLX caches by name
            input_names=[MLX_PARAMETERS, *map(mlx_array_name, inputs)],
            output_names=[*map(mlx_array_name, outputs)],
            header=header,
            source=body,
        )

        def run(packed: bytes, slots: list[Slot], grid: Triple, group: Triple) -> None:
            if any(slots[number].array is not None for number in outputs):
                raise DeviceError(
                    f"{entry} updates an array in place, which MLX cannot do; "
                    'use tw.asarray(array, "metal")'
                )
            words = np.frombuffer(packed.ljust(8 * _LEAST_IN_DEVICE_SPACE, b"\0"), np.int64)
            results = kernel(
                inputs=[
                    self.mx.array(words),
                    *(self.contents(slots[n], t) for n, t in inputs.items()),
                ],
                output_shapes=[(slots[n].size // dtype.size,) for n, dtype in outputs.items()],
                output_dtypes=[*map(self._type, outputs.values())],
                grid=grid,
                threadgroup=group,
                stream=self.mx.gpu,
            )
            for number, array in zip(outputs, results, strict=True):
                slots[number].array = array

        return run

    def allocate(self, size: int, stream: Stream = 0) -> Memory:
        return Memory(Slot(size), None)

    def write(self, address: Slot, source: HostArray, stream: Stream = 0) -> None:
        address.array = self.mx.array(source.reshape(-1).view(np.uint8))

    def read(self, address: Slot, target: HostArray, stream: Stream = 0) -> None:
        if target.size:
            dtype = _as_bits(as_dtype(target.dtype))
            held = np.asarray(self.contents(address, dtype))
            target.reshape(-1).view(dtype.host)[:] = held.reshape(-1)

    def wrap(self, array: Any) -> Array:
        """Wraps an MLX array as a C-ordered `tw.Array`: MLX copies an input that is not."""
        memory = Memory(Slot(array.nbytes, array), None)
        wrapped = Array(self, memory, tuple(array.shape), as_dtype(array.dtype))
        wrapped.writable = False
        return wrapped

    def hand_back(self, result: Array) -> Any:
        return self.contents(result.memory.address, result.element).reshape(result.shape)


@functools.cache
def mlx_device() -> MlxDevice:
    return MlxDevice()
