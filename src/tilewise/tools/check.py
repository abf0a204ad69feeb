"""`tw.check`: runs GPU code in the simulator, and reports what a GPU would let pass."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewise.call.kernels import KernelFunction
from tilewise.call.wrappers import unwrap
from tilewise.errors import ArgumentError, ArgumentTypeError
from tilewise.runtime.devices import find_device
from tilewise.runtime.simulator.device import SIMULATOR, Simulator, inspecting
from tilewise.runtime.simulator.findings import Finding
from tilewise.targets.limits import GpuLimits

_WIDEST_SIMD = 128


@dataclass(frozen=True, repr=False, eq=False)
class CheckReport:
    """True if there is no fault, so that a test can say `assert tw.check(...)`."""

    name: str
    faults: tuple[Finding, ...]
    bank_conflicts: tuple[Finding, ...]
    """These cost time, and change no result."""
    launches: int
    threads: int
    result: Any
    """What the function returned."""

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        count = len(self.faults)
        faults = f"{count or 'no'} fault{'s' * (count != 1)}"
        launches = f"{self.launches} launch{'es' * (self.launches != 1)}"
        summary = f"{self.name}: {faults} in {launches} of {self.threads:,} threads"
        return "\n\n".join([summary, *map(str, self.faults + self.bank_conflicts)])


@functools.cache
def _simulator(limits: GpuLimits) -> Simulator:
    return SIMULATOR if limits == SIMULATOR.limits else Simulator(limits)


def check(
    function: Callable[..., Any],
    /,
    *args: Any,
    device: Any = None,
    simd_width: int | None = None,
    **options: Any,
) -> CheckReport:
    """Runs `kernel[groups, threads]`, or the GPU code made for a function, on the CPU.

    The other arguments are those of a call, and a kernel writes its arrays as usual. `device`
    names a GPU whose limits to take, and `simd_width` tries another width than that GPU's.

    >>> import numpy as np, tilewise as tw
    >>> @tw.kernel
    ... def shift(values):
    ...     values[tw.position()] = values[(tw.position() + 1) % 4]
    >>> report = tw.check(shift[1, 4], np.zeros(4))
    >>> report.ok, report.faults[0].kind
    (False, 'race')
    """
    function, arguments, keywords, finish = unwrap(function, args, options)
    if isinstance(function, KernelFunction):
        name = function.definition.name
        raise ArgumentTypeError(f"give the launch too: tw.check({name}[groups, threads], ...)")
    definition = getattr(function, "definition", None)
    if definition is None and not _takes_device(function):
        raise ArgumentTypeError(
            "tw.check takes kernel[groups, threads], a stencil, or a fused or library function, "
            f"not {function!r}"
        )
    limits = SIMULATOR.limits if device in (None, "auto") else find_device(device).limits
    limits = limits if isinstance(limits, GpuLimits) else SIMULATOR.limits
    if simd_width is not None:
        widths = [1 << power for power in range(_WIDEST_SIMD.bit_length())]
        if not isinstance(simd_width, numbers.Integral) or simd_width not in widths:
            raise ArgumentError(
                f"simd_width must be a power of two up to {_WIDEST_SIMD}, not {simd_width!r}"
            )
        limits = dataclasses.replace(limits, simd_width=int(simd_width))
    with inspecting(definition and definition.line) as inspection:
        result = finish(function(*arguments, **{**keywords, "device": _simulator(limits)}))
    findings = list(dict.fromkeys(inspection.findings))
    return CheckReport(
        definition.name if definition else getattr(function, "__name__", "function"),
        tuple(each for each in findings if each.kind != "bank conflict"),
        tuple(each for each in findings if each.kind == "bank conflict"),
        inspection.launches,
        inspection.threads,
        result,
    )


def _takes_device(function: Any) -> bool:
    try:
        inspect.signature(function).bind_partial(device=None)
    except (TypeError, ValueError):
        return False
    return True
