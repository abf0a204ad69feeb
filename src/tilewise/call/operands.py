"""A call's arrays on their way to the device that runs it, and its results on their way back."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.call import transfers
from tilewise.call.arguments import Keywords, as_scalar, holds_pixels, out_name
from tilewise.call.launching import refuse_copies_in_capture
from tilewise.call.transfers import Copy, address_of, share_memory, view_of
from tilewise.dtypes import DType
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.language.definition import Definition
from tilewise.runtime.array import Array
from tilewise.runtime.cpu.device import CPU, CpuDevice
from tilewise.runtime.device import Device
from tilewise.runtime.devices import each_device, find_device
from tilewise.runtime.interop.frameworks import FRAMEWORKS, View, exposes_memory, require_plain
from tilewise.runtime.interop.importing import import_array

_METAL = ("metal", "metal:0", "mps", "mps:0")


class BaseOperands:
    """Imports the arrays among a call's arguments, and writes back those that the call changed."""

    def __init__(
        self, definition: Definition, arguments: Mapping[str, Any], outs: Mapping[str, Any]
    ) -> None:
        self.name = definition.name
        self.arguments = {name: as_scalar(value) for name, value in arguments.items()}
        inputs = {n: v for n, v in self.arguments.items() if holds_pixels(v, definition.role(n))}
        self._originals = {**inputs, **outs}
        self.imported = {name: import_array(value) for name, value in self._originals.items()}
        self.arrays = {name: each.array for name, each in self.imported.items()}
        """The inputs and outputs as kernels will see them."""

    @property
    def named(self) -> dict[str, Any]:
        return {**self.arguments, **self.arrays}

    @property
    def inputs(self) -> dict[str, Any]:
        """`named`, without the outputs."""
        return {name: self.arrays.get(name, value) for name, value in self.arguments.items()}

    @property
    def views(self) -> dict[str, View]:
        return {name: view_of(array) for name, array in self.arrays.items()}

    def _refuse_traced(self) -> None:
        """Raises if a library is tracing an array, since it cannot follow a write in place."""
        require_plain([each.traceable for each in self.imported.values()])

    def _first_gpu(self, names: Iterable[str]) -> Device:
        """Returns the device of the first of these arrays that is not on the CPU, else the CPU."""
        devices = (view_of(self.arrays[name]).device for name in names)
        return next((each for each in devices if each is not CPU), CPU)

    def _deliver(self, name: str, result: Any, layout: str, copy: Copy) -> None:
        transfers.deliver(result, self._originals[name], self.imported[name], layout, copy)

    def _write_back(self, written: Iterable[str], copy: Copy) -> None:
        for name in written:
            self._deliver(name, self.arrays[name], "...W", copy)


class Operands(BaseOperands):
    """The operands of a stencil or fused function: images, tables, state and `out=`."""

    def __init__(
        self, definition: Definition, arguments: Mapping[str, Any], keywords: Keywords
    ) -> None:
        outs = keywords.out if isinstance(keywords.out, tuple) else (keywords.out,)
        self.outs = {out_name(p): out for p, out in enumerate(outs) if out is not None}
        for out in self.outs.values():
            if not exposes_memory(out):
                raise ArgumentTypeError(f"out= must be an array, not {type(out).__name__}")
        self.states = {n: value for n, value in arguments.items() if definition.role(n) == "state"}
        for name, value in self.states.items():
            _check_state(name, value)
        super().__init__(definition, arguments, self.outs)
        self.tables = {n for n in arguments if n in self.arrays and definition.role(n) == "table"}
        images = [name for name in self.arrays if name not in self.tables]
        self._has_images = bool(images)
        if not images and arguments.get("shape") is None:
            is_path = isinstance(next(iter(arguments.values()), None), str | os.PathLike)
            raise ArgumentError(
                f"{definition.name} needs an image, shape= or out= to give it a size"
                + "; tw.imread(path) reads one from a file" * is_path
            )
        images = images or [*self.arrays]
        first = min(images, key=self.states.__contains__, default=None)
        self.lead = import_array(np.empty(0)) if first is None else self.imported[first]
        """The first image, or else table. Results are its kind of array, on its device."""
        if self.outs or self.states:
            self._refuse_traced()
        self._return = transfers.result_converter(self.lead, self.imported.values())
        self.images_device = self._first_gpu((*self.states, *images))
        self.keywords = keywords._replace(dtype=self._result_types(keywords.dtype, len(outs)))
        if self.images_device.name == "metal" and str(keywords.device) in _METAL:
            # The library that holds the data runs the kernels, so that nothing is copied.
            self.keywords = self.keywords._replace(device=self.images_device)

    def _result_types(self, asked: Any, count: int) -> tuple[DType | None, ...] | DType | None:
        if not self.outs:
            return asked  # type: ignore[no-any-return]
        dtypes = list(asked) if isinstance(asked, tuple) else [asked] * count
        if len(dtypes) != count:
            raise ArgumentError(f"out= has {count} array(s) but dtype= has {len(dtypes)} types")
        for index, dtype in enumerate(dtypes):
            if (name := out_name(index)) in self.outs:
                transfers.check_writable(self.outs[name], self.imported[name], "out=")
                view = view_of(self.arrays[name])
                if dtype not in (None, view.dtype):
                    raise ArgumentError(f"dtype= asks for {dtype}, but out= holds {view.dtype}")
                dtypes[index] = view.dtype
        return tuple(dtypes)

    def move_to(self, device: Device, copy: Copy) -> None:
        images = [array for name, array in self.arrays.items() if name not in self.tables]
        refuse_copies_in_capture(device, images)
        for name, array in self.arrays.items():
            view = view_of(array)
            if name in self.outs:
                out = self.outs[name]
                converted = isinstance(out, np.ndarray) and not np.may_share_memory(out, array)
                if view.device is not device or converted or self.imported[name].assign:
                    self._stand_in_for(name, device)
            elif name not in self.tables:
                self.arrays[name] = transfers.to_device(array, device)
            elif view.device is not device or device is CPU:
                self.arrays[name] = transfers.to_host(array)  # the call sends it on
            elif not transfers.is_contiguous(view):
                self.arrays[name] = copy(array, layout="...W")

    def _stand_in_for(self, name: str, device: Device) -> None:
        view = view_of(self.arrays[name])
        others = (each for each in self.arrays.values() if view_of(each).device is device)
        # Another library's memory is preferred, since a graph that it captures keeps that alive.
        model = min(others, key=lambda each: isinstance(each, Array), default=None)
        if model is None or device is CPU:
            self.arrays[name] = Array.empty(device, view.shape, view.dtype)
        else:
            allocate = FRAMEWORKS[type(model)].allocator(model, view.shape, view.dtype)
            self.arrays[name], _ = allocate()

    def detach_outputs(self, device: Device) -> None:
        """Redirects the results to temporaries, because `out=` overlaps something."""
        for name in self.outs:
            self._stand_in_for(name, device)

    def are_as_passed(self, passed: Mapping[str, Any], by_value: Callable[[str], bool]) -> bool:
        """Whether no argument needed converting, so that the next such call can be warm."""
        if not self._has_images and self.keywords.device is not None:
            return False  # the result may have to be brought back
        arrays = (n for n, v in passed.items() if type(v) in FRAMEWORKS and not by_value(n))
        return all(self.arrays.get(name) is passed.get(name) for name in (*self.arrays, *arrays))

    def hand_back(self, results: Any, layouts: Sequence[str], copy: Copy) -> Any:
        finished, copies = [], []
        self._write_back(self.states, copy)
        several = isinstance(results, tuple | None)
        for index, result in enumerate(results or () if several else (results,)):
            name = out_name(index)
            if name in self.outs:
                self._deliver(name, result, layouts[index], copy)
                finished.append(self.outs[name])
            else:
                alike = transfers.like(result, self.lead.array, layouts[index])
                copies += [result] * (alike is not result)
                finished.append(self._return(alike))
        transfers.release(self.imported.values(), [*self.arrays.values(), *copies])
        return tuple(finished) or None if several else finished[0]


def _check_state(name: str, value: Any) -> None:
    imported = import_array(value) if exposes_memory(value) else None
    if (
        not imported
        or (isinstance(value, np.ndarray) and imported.array is not value)
        or not view_of(imported.array).writable
        or imported.assign
    ):
        raise ArgumentTypeError(
            f"{name} is a tw.State, and needs a writable array; make one with tw.state"
        )


class KernelOperands(BaseOperands):
    """The operands of an explicit kernel, which may write any array, and take one twice."""

    def __init__(self, definition: Definition, arguments: Mapping[str, Any]) -> None:
        super().__init__(definition, arguments, {})
        if not self.arrays:
            raise ArgumentError(f"{self.name} was given no array, and so has nowhere to write")
        self._refuse_traced()
        self.same_as: dict[str, str] = {}
        """For an array that is passed more than once, the parameter that got it first."""
        seen: dict[Hashable, str] = {}
        for name, array in self.arrays.items():
            # Importing may copy, and then only the objects passed can tell.
            first = seen.setdefault((view_of(array), address_of(array)), name)
            first = seen.setdefault(id(self.arguments[name]), first)
            if first != name:
                self.same_as[name] = first

    def choose_device(self, wanted: Any) -> Device:
        """Picks the arrays' device, or any real GPU. The simulator stands in for the CPU."""
        holder = self._first_gpu(self.arrays)
        if wanted is None or wanted == "auto":
            gpus = (each for each in each_device() if each is not CPU and not each.is_software)
            device = next(gpus, CPU) if holder is CPU else holder
        elif holder.name == "metal" and str(wanted).startswith(("metal", "mps")):
            device = holder  # the library that holds the data runs the kernel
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
            original, imported = self.arguments[name], self.imported[name]
            if not exposes_memory(original):
                raise ArgumentTypeError(
                    f"{self.name} writes {name} in place, so it must be an array, "
                    f"not a {type(original).__name__}"
                )
            transfers.check_writable(original, imported, f"{self.name} writes {name}, which")
            array = imported.array
            for other, each in self.imported.items():
                if self.same_as.get(other, other) != name and share_memory(array, each.array):
                    raise ArgumentError(
                        f"{self.name} writes {name}, which overlaps {other}; "
                        "pass the very same array for both, or a copy"
                    )

    def hand_back(self, written: Collection[str], copy: Copy) -> None:
        self._write_back(written, copy)
        transfers.release(self.imported.values(), self.arrays.values())
