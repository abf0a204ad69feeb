"""A kernel's arrays on their way to the device, and those it wrote on their way back."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

from tilewise.call import arguments, transfers
from tilewise.call.function import copy
from tilewise.call.launching import refuse_copies_in_capture
from tilewise.call.transfers import address_of, share_memory, view_of
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.language.definition import Definition
from tilewise.runtime.cpu.device import CPU, CpuDevice
from tilewise.runtime.device import Device
from tilewise.runtime.devices import each_device, find_device
from tilewise.runtime.interop.frameworks import lends_memory, require_plain
from tilewise.runtime.lending import borrow


class KernelOperands:
    def __init__(self, definition: Definition, given: Mapping[str, Any]) -> None:
        self.name = definition.name
        self.given = {name: arguments.as_scalar(value) for name, value in given.items()}
        self.borrowed = {
            name: borrow(value)
            for name, value in self.given.items()
            if arguments.holds_pixels(value, definition.role(name))
        }
        if not self.borrowed:
            raise ArgumentError(f"{self.name} was given no array, and so has nowhere to write")
        require_plain([each.traceable for each in self.borrowed.values()])
        self.arrays = {name: each.array for name, each in self.borrowed.items()}
        """As the kernel will see them."""
        self.same_as: dict[str, str] = {}
        """For an array that is passed more than once, the parameter that got it first."""
        seen: dict[Hashable, str] = {}
        for name, array in self.arrays.items():
            # Borrowing may copy, and then only the objects passed can tell.
            first = seen.setdefault((view_of(array), address_of(array)), name)
            first = seen.setdefault(id(self.given[name]), first)
            if first != name:
                self.same_as[name] = first

    @property
    def named(self) -> dict[str, Any]:
        return {**self.given, **self.arrays}

    def choose_device(self, wanted: Any) -> Device:
        """Where the arrays are, or any real GPU. The simulator stands in for the CPU."""
        places = (view_of(array).device for array in self.arrays.values())
        there = next((each for each in places if each is not CPU), None)
        if wanted is None or wanted == "auto":
            gpus = (each for each in each_device() if each is not CPU and not each.is_software)
            device = there or next(gpus, CPU)
        elif there and there.name == "metal" and str(wanted).startswith(("metal", "mps")):
            device = there  # the library that holds the data runs the kernel
        else:
            device = find_device(wanted)
        if device.language == "mlx":  # whose kernels cannot change an array
            return find_device("metal")
        return find_device("simulator") if isinstance(device, CpuDevice) else device

    def move_to(self, device: Device) -> None:
        refuse_copies_in_capture(device, self.arrays.values())
        for name, array in self.arrays.items():
            first = self.same_as.get(name)
            self.arrays[name] = self.arrays[first] if first else transfers.to_device(array, device)

    def check_written(self, written: Collection[str]) -> None:
        for name in written:
            given, array = self.given[name], self.borrowed[name].array
            if not lends_memory(given):
                raise ArgumentTypeError(
                    f"{self.name} writes {name} in place, so it must be an array, "
                    f"not a {type(given).__name__}"
                )
            transfers.check_writable(
                given, self.borrowed[name], f"{self.name} writes {name}, which"
            )
            for other, each in self.borrowed.items():
                if self.same_as.get(other, other) != name and share_memory(array, each.array):
                    raise ArgumentError(
                        f"{self.name} writes {name}, which overlaps {other}; "
                        "pass the very same array for both, or a copy"
                    )

    def hand_back(self, written: Collection[str]) -> None:
        for name in written:
            transfers.deliver(
                self.arrays[name], self.given[name], self.borrowed[name], "...W", copy
            )
        transfers.release(self.borrowed.values(), self.arrays.values())
