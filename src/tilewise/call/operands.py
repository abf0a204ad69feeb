"""A call's arguments on their way to the device that runs it, and its results on their way back."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.call import arguments, transfers
from tilewise.call.keywords import Keywords
from tilewise.call.launching import refuse_copies_in_capture
from tilewise.call.transfers import Copy, view_of
from tilewise.dtypes import DType
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.language.definition import Definition
from tilewise.runtime.array import Array
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.device import Device
from tilewise.runtime.interop.frameworks import FRAMEWORKS, View, lends_memory, require_plain
from tilewise.runtime.lending import borrow

_METAL = ("metal", "metal:0", "mps", "mps:0")


class Operands:
    def __init__(
        self, definition: Definition, given: Mapping[str, Any], keywords: Keywords
    ) -> None:
        self.given = {name: arguments.as_scalar(value) for name, value in given.items()}
        roles = {name: definition.role(name) for name in given}
        lent = {n: v for n, v in self.given.items() if arguments.holds_pixels(v, roles[n])}
        outs = keywords.out if isinstance(keywords.out, tuple) else (keywords.out,)
        self.outs = {arguments.out_name(p): out for p, out in enumerate(outs) if out is not None}
        for out in self.outs.values():
            if not lends_memory(out):
                raise ArgumentTypeError(f"out= must be an array, not {type(out).__name__}")
        self.states = {name: value for name, value in given.items() if roles[name] == "state"}
        for name, value in self.states.items():
            _check_state(name, value)
        self.borrowed = {name: borrow(value) for name, value in {**lent, **self.outs}.items()}
        self.arrays = {name: each.array for name, each in self.borrowed.items()}
        """Inputs and outputs as kernels will see them."""
        self.tables = {name for name in lent if roles[name] == "table"}
        images = sorted(
            (n for n in self.arrays if n not in self.tables), key=self.states.__contains__
        )
        if not images:
            is_path = isinstance(next(iter(given.values()), None), str | os.PathLike)
            raise ArgumentError(
                f"{definition.name} needs an image, or out=, to give it a size"
                + "; tw.imread(path) reads one from a file" * is_path
            )
        self.lead = self.borrowed[images[0]]
        """Results are of its kind, on its device."""
        if self.outs or self.states:  # what they hold afterwards cannot be tied to its sources
            require_plain([each.traceable for each in self.borrowed.values()])
        self._return = transfers.returner(self.lead, self.borrowed.values())
        self.images_device = next(
            (
                d
                for n in (*self.states, *images)
                if (d := view_of(self.arrays[n]).device) is not CPU
            ),
            CPU,
        )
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
        for place, dtype in enumerate(dtypes):
            if (name := arguments.out_name(place)) in self.outs:
                transfers.check_writable(self.outs[name], self.borrowed[name], "out=")
                view = view_of(self.arrays[name])
                if dtype not in (None, view.dtype):
                    raise ArgumentError(f"dtype= asks for {dtype}, but out= holds {view.dtype}")
                dtypes[place] = view.dtype
        return tuple(dtypes)

    @property
    def named(self) -> dict[str, Any]:
        return {**self.given, **self.arrays}

    @property
    def views(self) -> dict[str, View]:
        return {name: view_of(array) for name, array in self.arrays.items()}

    def move_to(self, device: Device, copy: Copy) -> None:
        refuse_copies_in_capture(
            device, [a for n, a in self.arrays.items() if n not in self.tables]
        )
        for name, array in self.arrays.items():
            view = view_of(array)
            if name in self.outs:
                out = self.outs[name]
                converted = isinstance(out, np.ndarray) and not np.may_share_memory(out, array)
                if view.device is not device or converted or self.borrowed[name].assign:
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
        # Another library's memory, if there is any, since a graph that it captures keeps that.
        by_library = sorted(others, key=lambda each: isinstance(each, Array))
        model = by_library[0] if by_library and device is not CPU else None
        if model is None:
            self.arrays[name] = Array.empty(device, view.shape, view.dtype)
        else:
            allocate = FRAMEWORKS[type(model)].allocator(model, view.shape, view.dtype)
            self.arrays[name], _ = allocate()

    def detach_outputs(self, device: Device) -> None:
        """Has the results written elsewhere first, because `out=` overlaps something."""
        for name in self.outs:
            self._stand_in_for(name, device)

    def are_as_passed(self, passed: Mapping[str, Any], by_value: Callable[[str], bool]) -> bool:
        """Whether no argument needed converting, so that the next such call need not come here."""
        arrays = (n for n, v in passed.items() if type(v) in FRAMEWORKS and not by_value(n))
        return all(self.arrays.get(name) is passed.get(name) for name in (*self.arrays, *arrays))

    def hand_back(self, results: Any, layouts: Sequence[str], copy: Copy) -> Any:
        finished, copies = [], [*self.arrays.values()]
        for name, state in self.states.items():
            transfers.deliver(self.arrays[name], state, self.borrowed[name], "...W", copy)
        several = isinstance(results, tuple | None)
        for place, result in enumerate(results or () if several else (results,)):
            name = arguments.out_name(place)
            if name in self.outs:
                transfers.deliver(
                    result, self.outs[name], self.borrowed[name], layouts[place], copy
                )
                finished.append(self.outs[name])
            else:
                alike = transfers.like(result, self.lead.array)
                copies += [result] * (alike is not result)
                finished.append(self._return(alike))
        transfers.release(self.borrowed.values(), copies)
        return tuple(finished) or None if several else finished[0]


def _check_state(name: str, value: Any) -> None:
    borrowed = borrow(value) if lends_memory(value) else None
    if (
        not borrowed
        or (isinstance(value, np.ndarray) and borrowed.array is not value)
        or not view_of(borrowed.array).writable
        or borrowed.assign
    ):
        raise ArgumentTypeError(
            f"{name} is a tw.State, and needs a writable array; make one with tw.state"
        )
