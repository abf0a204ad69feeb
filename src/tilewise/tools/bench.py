"""Running one call again and again on its device, on copies of its arguments, to time it."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.api.methods import unwrap
from tilewise.call import transfers
from tilewise.call.calls import Call
from tilewise.call.function import Function, copy
from tilewise.call.operands import Operands
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.ir.int_math import ceiling
from tilewise.plan.steps import Plan
from tilewise.runtime.array import Array
from tilewise.runtime.cpu.device import CPU
from tilewise.runtime.cuda.device import CudaDevice
from tilewise.runtime.interop.frameworks import FRAMEWORKS
from tilewise.runtime.memo import Compiling
from tilewise.schedule.schedules import Request

_CACHE_BYTES = 150 << 20
"""Enough data in rotation that a GPU's cache cannot hold it."""
_MOST_COPIES = 6
_ROUND_SECONDS = 0.004
_MOST_CALLS = 32


class Bench:
    """It never writes to an argument: `out=` gives only the results' types."""

    def __init__(self, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        function, args, options, _ = unwrap(function, args, options)
        if not isinstance(function, Function):
            raise ArgumentTypeError(
                f"expected a stencil, or a fused or library function, not {function!r}"
            )
        self.function = function
        operands = Operands(function.definition, *function.bind(args, options))
        self.device = function.choose_device(operands)
        self.request = operands.keywords.schedule
        operands.move_to(self.device, copy)
        operands.detach_outputs(self.device)
        self._states = {name: transfers.asarray(operands.arrays[name]) for name in operands.states}
        self.made = function.specialize(operands, self.device.limits)
        views = self.made.views.values()
        if any(0 in view.shape for view in views):
            raise ArgumentError("the image is empty, so there is nothing to time")
        self.bytes_moved = sum(math.prod(view.shape) * view.dtype.size for view in views)
        """The least there can be: each input read once, and each output written once."""
        self._copies = (
            1 if self.device is CPU else min(ceiling(_CACHE_BYTES, self.bytes_moved), _MOST_COPIES)
        )
        images = operands.arrays.keys() - operands.tables
        self._places = {name: place for place, name in enumerate(operands.named)}
        self._sets = [
            [
                self._scratch(each, fresh) if name in images else each
                for name, each in operands.named.items()
            ]
            for fresh in range(self._copies)
        ]

    def _scratch(self, array: Any, fresh: int) -> Any:
        """A `tw.Array` laid out alike, so that it runs on the device's own stream."""
        view = transfers.view_of(array)
        if fresh and transfers.is_contiguous(view) and not view.skew:
            array = copy(array, layout="N" * (len(view.shape) - 1) + "W")
        return transfers.asarray(array)

    def plan(self, request: Request) -> Plan:
        with Compiling.lock:
            return self.made.plan(self.device.limits, request)

    def _runner(self, request: Request) -> Callable[[], Any]:
        for given, (name, state) in itertools.product(self._sets, self._states.items()):
            alike = Array.empty(state.device, state.shape, state.element, strides=state.strides)
            given[self._places[name]] = copy(state, out=alike, layout="...W")
        with Compiling.lock:
            call = Call(self.made, self.device, request, self._sets[0], self._places, {})
        values = [
            [FRAMEWORKS[type(v)].probe(v)[1] if type(v) in FRAMEWORKS else v for v in each]
            for each in self._sets
        ]
        turns = itertools.cycle(zip(self._sets, values, strict=True))

        def run() -> Any:
            given, probed = next(turns)
            return call(given, list(probed))

        return run

    def results(self, request: Request) -> list[bytes]:
        made = self._runner(request)()
        results = made if isinstance(made, tuple) else () if made is None else (made,)
        states = (self._sets[0][self._places[name]] for name in self._states)
        return [each.to_host().tobytes() for each in (*results, *states)]

    def seconds(self, request: Request, rounds: int = 3) -> float:
        return self._time(self._runner(request), rounds)

    def copy_seconds(self) -> float:
        """The floor: a plain copy that reads and writes as many bytes in all."""
        source = Array.from_host(self.device, np.ones(max(self.bytes_moved // 8, 1), np.float32))
        sources = itertools.cycle([copy(source) for _ in range(self._copies)])
        return self._time(lambda: copy(next(sources)), 5)

    def _time(self, run: Callable[[], Any], rounds: int) -> float:
        held: list[Any] = [None] * self._copies  # so that the results rotate too

        def timed(calls: int) -> float:
            def queue() -> None:
                for turn in range(calls):
                    held[turn % len(held)] = run()

            if isinstance(self.device, CudaDevice):
                return self.device.seconds_taken(queue, calls) / calls
            self.device.wait()
            start = time.perf_counter()
            queue()
            self.device.wait()
            return (time.perf_counter() - start) / calls

        first = timed(1)
        if first > 100 * _ROUND_SECONDS:
            return first
        calls = max(1, min(int(_ROUND_SECONDS / timed(len(held))), _MOST_CALLS))
        return min(timed(calls) for _ in range(rounds))
