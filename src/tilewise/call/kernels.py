"""Launching an explicit kernel, as `kernel[groups, threads](*args)`."""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.call.arguments import holds_arrays, key_of, key_of_scalar
from tilewise.call.caches import CallCache
from tilewise.call.function import copy
from tilewise.call.launching import any_overlap
from tilewise.call.operands import KernelOperands
from tilewise.call.pickling import Picklable
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.language.core.context import ACTIVE
from tilewise.language.definition import Definition
from tilewise.runtime.cache import Compiling
from tilewise.runtime.interop.frameworks import FRAMEWORKS
from tilewise.targets.limits import GpuLimits

if TYPE_CHECKING:  # the rest of the compiler is imported at the first launch
    from tilewise.call.kernel_plans import Counts, KernelCall, KernelPlan, KernelPlanner


class KernelFunction(Picklable):
    """A function that every thread of a launch runs. Index it with `[groups, threads]`."""

    def __init__(self, function: Callable[..., Any], checked: bool = True) -> None:
        if not isinstance(checked, bool):
            raise ArgumentTypeError(f"checked is True or False, not {checked!r}")
        self.checked = checked
        self.definition = Definition(function, is_stencil=True, keywords=("device",))
        functools.update_wrapper(self, function, updated=())
        parameters = self.definition.signature.parameters.values()
        plain = all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        self.positional = len(parameters) if plain else None
        self.constants = [role == "const" for role in self.definition.roles.values()]
        self.calls: CallCache[KernelCall] = CallCache()

    def __repr__(self) -> str:
        return f"<tilewise kernel {self.definition.name}>"

    def init_arguments(self) -> tuple[Any, ...]:
        return self.definition.function, self.checked

    @functools.cached_property
    def planner(self) -> "KernelPlanner":
        from tilewise.call.kernel_plans import KernelPlanner

        return KernelPlanner(self.definition, self.checked)

    def __call__(self, *args: Any, **named: Any) -> None:
        name = self.definition.name
        raise ArgumentTypeError(f"{name} is a kernel; launch it as {name}[groups, threads](...)")

    def __getitem__(self, geometry: Any) -> "Launcher":
        if not isinstance(geometry, tuple) or len(geometry) != 2:
            raise ArgumentError(
                f"write {self.definition.name}[groups, threads], where each is an integer or a "
                "tuple of up to three, y before x"
            )
        return Launcher(self, _counts("groups", geometry[0], 0), _counts("threads", geometry[1], 1))


def _counts(name: str, value: Any, least: int) -> "Counts":
    several = isinstance(value, tuple | list)
    try:
        counts = tuple(map(operator.index, value if several else (value,)))
    except TypeError:
        raise ArgumentTypeError(
            f"{name} must be an integer or a tuple of integers, not {value!r}; "
            "to round a quotient up, write -(-size // threads)"
        ) from None
    if not 1 <= len(counts) <= 3 or min(counts) < least:
        raise ArgumentError(f"{name} must be one to three integers from {least} up, not {value!r}")
    return counts if several else counts[0]


class Launcher:
    """`kernel[groups, threads]`. Call it, or give it to `tw.check` or `tw.export`."""

    def __init__(self, function: KernelFunction, groups: "Counts", threads: "Counts") -> None:
        self.function, self.groups, self.threads = function, groups, threads
        self.definition = function.definition

    def __repr__(self) -> str:
        return f"<tilewise kernel {self.definition.name}[{self.groups}, {self.threads}]>"

    def __reduce__(self) -> Any:
        return Launcher, (self.function, self.groups, self.threads)

    def plan(self, limits: GpuLimits, /, *args: Any, **named: Any) -> "KernelPlan":
        """Plans the launch for a device with these limits, which need not be present."""
        operands = KernelOperands(self.definition, self.definition.bind(args, named))
        with Compiling.lock:
            return self.function.planner.plan(operands, self.groups, self.threads, limits)

    def readable_plan(
        self, limits: GpuLimits, operands: KernelOperands, pictures: Collection[str]
    ) -> "KernelPlan":
        """Plans the launch for an export, in which `pictures` are to be textures."""
        planner = self.function.planner
        with Compiling.lock:
            return planner.plan(
                operands, self.groups, self.threads, limits, pictures=pictures, is_export=True
            )

    def __call__(self, /, *args: Any, device: Any = None, **named: Any) -> None:
        if not named and len(args) == self.function.positional:
            key, values = self._probe(device, args, self.function.constants)
            call = self.function.calls.find(key, args)
            if call is not None and not any_overlap(call.clashes, values):
                call(args, values)
                return
        self._launch_slowly(self.definition.bind(args, named), device)

    def _probe(
        self, device: Any, passed: Sequence[Any], constants: Sequence[bool]
    ) -> tuple[Hashable, list[Any]]:
        """Returns the key, or None if an argument needs converting; and addresses and numbers.

        Unlike a function's key, it records which arrays are passed more than once.
        """
        key: list[Any] = [self.groups, self.threads, key_of(device)]
        values: list[Any] = []
        addresses = []
        for value, constant in zip(passed, constants, strict=True):
            value = value.item() if isinstance(value, np.generic) else value
            if constant:
                key.append(key_of(value))
            elif type(value) in FRAMEWORKS:
                described, value = FRAMEWORKS[type(value)].probe(value)
                addresses.append(value)
                key.append((described, addresses.index(value)))
            elif type(value) in (float, int):
                key.append(key_of_scalar(value))
            elif holds_arrays(value) and not isinstance(value, tuple):
                return None, values
            else:
                key.append(key_of_scalar(value))
            values.append(value)
        return tuple(key), values

    def _launch_slowly(self, arguments: dict[str, Any], wanted: Any) -> None:
        from tilewise.call.kernel_plans import KernelCall

        if ACTIVE.get():
            raise LanguageError(
                f"{self.definition.name} cannot be launched from a function being compiled"
            )
        operands = KernelOperands(self.definition, arguments)
        device = operands.choose_device(wanted)
        operands.move_to(device)
        passed = list(operands.named.values())
        constants = [self.definition.role(name) == "const" for name in arguments]
        key, values = self._probe(wanted, passed, constants)
        call = self.function.calls.find(key, passed)
        if call is None:
            assert isinstance(device.limits, GpuLimits)
            with Compiling.lock:
                annotated = device.language == "simulator"
                plan = self.function.planner.plan(
                    operands, self.groups, self.threads, device.limits, annotated
                )
                operands.check_written(plan.written)
                call = KernelCall(plan, device, operands)
                pinned = [at for at, name in enumerate(arguments) if name in plan.depends_on]
                self.function.calls.add(key, passed, pinned, call)
        else:
            operands.check_written(call.written)
        call(passed, values)
        operands.hand_back(call.written, copy)
