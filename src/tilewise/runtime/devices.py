"""Finding devices by name."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewise.errors import ArgumentError, DeviceError
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cuda.device import cuda_devices
from tilewise.runtime.device import Device


@functools.cache
def _wgpu_devices(kind: str) -> tuple[Device, ...]:
    if kind == "metal" and sys.platform != "darwin":
        raise DeviceError(
            'Metal needs macOS; use device="webgpu" here, or tw.export(..., target="metal")'
        )
    try:
        from tilewise.runtime.webgpu import device as webgpu
    except ImportError as error:
        raise DeviceError(
            f'{kind} needs the webgpu extra: pip install "tilewise[webgpu]" ({error})'
        ) from None
    found = [a for a in webgpu.adapters() if kind == "webgpu" or a.info["backend_type"] == "Metal"]
    if not found:
        raise DeviceError(
            f"there is no {kind} adapter; install a Vulkan, Metal or Direct3D 12 driver "
            "(on Debian and Ubuntu, mesa-vulkan-drivers)"
        )
    names = (f"{kind}:{number}" if number else kind for number in range(len(found)))
    return tuple(map(webgpu.WebGpuDevice, names, found))


_BACK_ENDS: dict[str, Callable[[], Sequence[Device]]] = {
    "cpu": lambda: (CPU,),
    "cuda": cuda_devices,
    "metal": functools.partial(_wgpu_devices, "metal"),
    "webgpu": functools.partial(_wgpu_devices, "webgpu"),
}


def each_device() -> Iterator[Device]:
    """Yields the usable devices, and starts each back end only when it is reached."""
    for list_devices in _BACK_ENDS.values():
        with contextlib.suppress(DeviceError):
            yield from (each for each in list_devices() if not each.defect)


def devices() -> list[Device]:
    """The usable devices, the CPU first. `str()` of each is a valid `device=`."""
    return list(each_device())


def find_device(name: Any) -> Device:
    """The device called `name`, which may also be a `torch.device`."""
    if isinstance(name, Device):
        return name
    if str(name) == "simulator":  # it checks kernels, and is too slow to be listed for work
        from tilewise.runtime.simulator.device import SIMULATOR

        return SIMULATOR
    kind, _, number = str(name).partition(":")
    kind = "metal" if kind == "mps" else kind
    if kind not in _BACK_ENDS or not (number or "0").isdecimal():
        choices = ", ".join(f'"{each}"' for each in (*_BACK_ENDS, "cuda:1", "auto"))
        raise ArgumentError(f"there is no device called {name!r}; choose from {choices}")
    found = _BACK_ENDS[kind]()
    if int(number or 0) >= len(found):
        raise DeviceError(f"there is no {name}; the devices are {', '.join(map(str, devices()))}")
    device = found[int(number or 0)]
    if device.defect:
        raise DeviceError(f"{device} ({device.model}) cannot be used: {device.defect}")
    return device
