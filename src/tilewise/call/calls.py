"""A call with all decided but the addresses and numbers: allocate, pack, launch."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewise.call.arguments import out_name
from tilewise.call.launching import (
    Streams,
    any_overlap,
    any_overlap_in_files,
    clashes_of,
    overflow_float32,
)
from tilewise.call.progress import Watcher, watchers_of
from tilewise.call.specialize import Specialization
from tilewise.call.transfers import view_of
from tilewise.dtypes import F32, U8
from tilewise.ir.graph import Image, Table, Uniform
from tilewise.language.intrinsics import require_finite
from tilewise.plan.arena import lay_out
from tilewise.plan.steps import HostLoop, KernelLaunch
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cpu.memory import contiguous, lease
from tilewise.runtime.device import Device
from tilewise.runtime.interop.frameworks import FRAMEWORKS, NUMPY, Allocator
from tilewise.schedule.schedules import Request

_Bound = tuple[Callable[[int, Any], None], Callable[[list[Any]], Sequence[Any]]]
"""A launch, and what picks its values from the call's."""


class OutputOverlaps(Exception):
    """`out=` shares memory with something else in the call. Nothing has been run."""


class NeedsMutableArrays(Exception):
    """The device makes each array once, and the plan needs more. Nothing has been run."""


class Call:
    """Valid for any arguments whose keys equal those it was made with.

    `values` holds, for each argument, its address or number. The call appends those of its
    results, temporaries and constants, and each launch picks its own from the list.
    """

    def __init__(
        self,
        made: Specialization,
        device: Device,
        request: Request,
        given: Sequence[Any],
        places: Mapping[str, int],
        defaults: Mapping[str, Any],
    ) -> None:
        """`places` says where in `given` each argument is, and each output."""
        traced, graph = made.traced, made.traced.graph
        self.guard = made.guard if made.guard.is_needed else None
        self.device, self.several = device, traced.several
        self.layouts = made.layouts
        inputs = {each: places[name] for each, name in traced.sources.items() if name in places}
        self._outs = [places.get(out_name(place)) for place in range(len(graph.outputs))]
        outs = {
            o: place
            for o, place in zip(graph.outputs, self._outs, strict=True)
            if place is not None
        }
        self._states = [places[name] for name in traced.states]
        arrays = {each: p for each, p in (inputs | outs).items() if not isinstance(each, Uniform)}
        images = (place for each, place in arrays.items() if isinstance(each, Image))
        first = min(images, key=self._states.__contains__)
        lead, framework = given[first], FRAMEWORKS[type(given[first])]
        views = {place: view_of(given[place]) for place in (first, *arrays.values())}
        here = {place: view for place, view in views.items() if view.device is device}
        libraries = {FRAMEWORKS[type(given[place])]: given[place] for place in here}
        self._streams = Streams(device, libraries)
        self._stream, self._is_mixed = self._streams.current, bool(self._streams.others)
        owner = self._streams.framework

        def allocator_of_bytes(size: int) -> Allocator:
            """From the library whose stream it is, which knows when they can be used again."""
            return owner.allocator(libraries[owner], (size,), U8)

        written = [place for place in (*self._outs, *self._states) if place is not None]
        holders = {place: FRAMEWORKS[type(given[place])] for place in written}
        self._written = [(p, each.written) for p, each in holders.items() if each is not NUMPY]
        self._clashes = clashes_of(here, written)

        slots: dict[Any, int] = {**inputs, **outs}
        count = len(given)
        self._allocators: list[Allocator] = []
        self._constants: list[Any] = []
        self._kept: list[object] = []
        self._converters: list[tuple[int, Callable[[Any, int], tuple[Any, Any]]]] = []
        self._floats = [
            p for each, p in inputs.items() if isinstance(each, Uniform) and each.dtype is F32
        ]
        self._finite = [(each.name, inputs[each]) for each in traced.finite if each in inputs]
        plan = made.plan(device.limits, request)
        if device.language == "mlx" and plan.writes_again:
            raise NeedsMutableArrays
        wanted = {o: (made.views[o].shape, o.dtype) for o in graph.outputs if o not in outs}
        has_addresses = device.language in ("llvm", "cuda")
        for temporary, size in () if has_addresses else plan.temporaries.items():
            wanted[temporary] = (max(size, 1) * temporary.dtype.size,), U8
        for image, (shape, dtype) in wanted.items():
            slots[image] = count + len(self._allocators)
            self._allocators.append(framework.allocator(lead, shape, dtype))
        made_at = itertools.count(count)
        results = [next(made_at) if place is None else place for place in self._outs]
        self._pick_results = _picker(results) if self.several else operator.itemgetter(*results)
        self._makes_one = not (self.several or written or self._is_mixed)
        known: dict[object, Any] = {
            each: defaults[name] for each, name in traced.sources.items() if name in defaults
        }
        used = dict.fromkeys(source for step in plan.kernels for source in step.sources)
        for table in (each for each in used if isinstance(each, Table)):
            self._add_table(table, given, slots.get(table), known, allocator_of_bytes)

        def slot_for(value: Any) -> int:
            self._constants.append(value)
            return count + len(self._allocators) + len(self._constants) - 1

        slots.update({each: slot_for(value) for each, value in (known | plan.numbers).items()})

        starts, size = lay_out(plan) if has_addresses else ({}, 0)
        slots.update({each: slot_for(None) for each in starts})
        self._starts = [(slots[each], start) for each, start in starts.items()]
        if device.language == "llvm":
            self._block: Allocator = functools.partial(lease, size)
        elif starts:
            self._block = allocator_of_bytes(size)

        watchers = watchers_of(plan.steps, device)

        def bound(step: KernelLaunch | HostLoop) -> _Bound:
            if isinstance(step, HostLoop):
                slots[step.counter] = slot_for(0)
                swaps = [(slots[a], slots[b]) for a, b in step.swaps]
                body, watch = [*map(bound, step.steps)], watchers.get(step)
                return _repeated(step.count, slots[step.counter], body, swaps, watch)
            return step.bind(device), _picker([slots[source] for source in step.sources])

        self._launches = [*map(bound, plan.steps)]

    def _add_table(
        self,
        table: Table,
        given: Sequence[Any],
        place: int | None,
        known: dict[object, Any],
        allocator_of_bytes: Callable[[int], Allocator],
    ) -> None:
        device, dtype = self.device, table.dtype.numpy
        room: Allocator | None = None

        def convert(contents: Any, stream: int | None = None) -> tuple[Any, Any]:
            """Without a stream, it is for every call to come."""
            array = contiguous(contents, dtype)
            if table.by_value:
                return None, array.tobytes()
            if device is CPU:
                return array, array.ctypes.data
            if stream is None or device.is_capturing(stream):
                address, owner = device.constant(array)
            elif stream and room:
                owner, address = room()
                device.write(address, array, stream)
            else:
                address, owner = device.copy_of(array)
            return owner, address

        if place is None:
            owner, known[table] = convert(table.data)
            self._kept.append(owner)
            return
        view = view_of(given[place])
        if view.device is CPU:
            self._converters.append((place, convert))
            if device.language == "cuda" and not table.by_value:
                room = allocator_of_bytes(math.prod(view.shape) * dtype.itemsize)
        for extent, size in zip(table.shape, view.shape, strict=True):
            if extent.op == "uniform":
                known[extent.attr] = size

    def __call__(self, given: Sequence[Any], values: list[Any]) -> Any:
        if (clashes := self._clashes) and (
            any_overlap(clashes, values)
            or (self.device is CPU and any_overlap_in_files(clashes, given, values, self._states))
        ):
            raise OutputOverlaps
        for name, place in self._finite:
            require_finite(name, values[place])
        stream = self._stream()
        arrays = []
        for allocate in self._allocators:
            array, address = allocate()
            arrays.append(array)
            values.append(address)
        values += self._constants
        if self._starts:
            block, address = self._block()
            arrays.append(block)
            for slot, start in self._starts:
                values[slot] = address + start
        for place, convert in self._converters:
            owner, values[place] = convert(given[place], stream)
            arrays.append(owner)
        if self._floats:
            overflow_float32(values, self._floats)
        if self._makes_one:
            for launch, pick in self._launches:
                launch(stream, pick(values))
            return arrays[0]
        for place, note_written in self._written:  # first, as the launches may be interrupted
            note_written(given[place])
        others = self._is_mixed and self._streams.enter(stream)
        for launch, pick in self._launches:
            launch(stream, pick(values))
        if others:
            self._streams.leave(stream, others)
        return self._pick_results((*given, *arrays))


def _picker(places: list[int]) -> Callable[[Sequence[Any]], Any]:
    """It gives the items at those places as a sequence, or None if there are no places."""
    if len(places) == 1:
        return operator.itemgetter(slice(places[0], places[0] + 1))
    return operator.itemgetter(*places) if places else lambda items: None


def _repeated(
    count: int,
    counter: int,
    body: list[_Bound],
    swaps: list[tuple[int, int]],
    watch: Watcher | None,
) -> _Bound:
    def run(stream: int, values: list[Any]) -> None:
        for values[counter] in watch(stream) if watch else range(count):
            for launch, pick in body:
                launch(stream, pick(values))
            for a, b in swaps:
                values[a], values[b] = values[b], values[a]

    return run, lambda values: values
