"""Finding devices by name."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tilewise.errors import ArgumentError, DeviceError
from tilewise.runtime.cpu import CPU
from tilewise.runtime.cuda import cuda_devices
from tilewise.runtime.device import Device

_BACK_ENDS: dict[str, Callable[[], Sequence[Device]]] = {
    "cpu": lambda: (CPU,),
    "cuda": cuda_devices,
}


def devices() -> list[Device]:
    """The usable devices, the CPU first. `str()` of each is a valid `device=`."""
    found: list[Device] = []
    for list_devices in _BACK_ENDS.values():
        with contextlib.suppress(DeviceError):
            found.extend(list_devices())
    return found


def find_device(name: Any) -> Device:
    """The device called `name`, which may also be a `torch.device`."""
    if isinstance(name, Device):
        return name
    kind, _, number = str(name).partition(":")
    if kind not in _BACK_ENDS or not (number or "0").isdecimal():
        choices = ", ".join(f'"{each}"' for each in (*_BACK_ENDS, "cuda:1", "auto"))
        raise ArgumentError(f"there is no device called {name!r}; choose from {choices}")
    found = _BACK_ENDS[kind]()
    if int(number or 0) >= len(found):
        raise DeviceError(f"there is no {name}; the devices are {', '.join(map(str, devices()))}")
    return found[int(number or 0)]
