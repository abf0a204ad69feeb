"""A plan: the launches of one call, in order, and the memory between them."""

import functools
import importlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self

from tilewise.codegen.names import entry_name
from tilewise.ir.graph import Image, Table, Uniform
from tilewise.ir.kernel import Buffer, Kernel, Parameter
from tilewise.ir.passes import Pass
from tilewise.lower.builder import KernelBody
from tilewise.lower.gpu.tiling import FIRST_GROUP
from tilewise.lower.signature import LaunchArgument
from tilewise.plan.choices import Choice
from tilewise.plan.launch_key import key_of, without_names
from tilewise.runtime.cache import remember
from tilewise.runtime.cpu.threads import thread_count
from tilewise.runtime.device import Device, Dispatch, Launch, Loadable, Program, Source
from tilewise.schedule.schedules import Schedule
from tilewise.targets.abi import scratch_offsets
from tilewise.targets.limits import CpuLimits, GpuLimits, Limits, starts_early

LaunchSource = Image | Table | Uniform
Swaps = tuple[tuple[Image, Image], ...]

_MOST_PROGRAMS = 2048
_MOST_COMPILERS = 12
_programs: dict[tuple[Device, str], Program] = {}


@Pass.PRINT(lambda source: source.text)
def source_of(kernel: Kernel, language: str, limits: Limits) -> Source:
    """Prints a kernel. Each language's module of `codegen` is imported only when it is needed."""
    printer = importlib.import_module(f"tilewise.codegen.{language}")
    scratch = scratch_offsets(kernel.scratch)[-1] if isinstance(limits, CpuLimits) else 0
    return Source(
        printer.source(kernel, limits), scratch, starts_early=starts_early(kernel, limits)
    )


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    name: str
    key: str
    """Equal for launches that lower to the same kernel under the same limits."""
    lower: Callable[[], Kernel]
    sources: tuple[LaunchSource, ...]
    """What each of the leading parameters is given. `dispatch.fixed` holds the others."""
    dispatch: Dispatch
    limits: Limits
    facts: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """What `tw.explain` says of how the kernel works."""

    @classmethod
    def of(
        cls,
        name: str,
        lowering: functools.partial[KernelBody],
        arguments: Mapping[Parameter, LaunchArgument],
        groups: tuple[int, int, int],
        threads: int,
        limits: Limits,
        **fields: Any,
    ) -> Self:
        """Builds a launch, and derives its key. On the CPU, `threads` are the workers to wake.

        The kernel takes the parameters in the order of `arguments`, but those with fixed values
        last. A GPU kernel then takes `FIRST_GROUP`, which its device supplies.
        """
        sources = {p: each for p, each in arguments.items() if not isinstance(each, int)}
        fixed = {p: each for p, each in arguments.items() if isinstance(each, int)}
        on_a_gpu = isinstance(limits, GpuLimits)
        parameters = (*sources, *fixed, *(FIRST_GROUP if on_a_gpu else ()))

        @Pass.LOWER()
        def lower() -> Kernel:
            body, scratch, resident, loads_ahead, replaced, threadgroup = lowering()
            declared = tuple(replaced.get(each, each) for each in parameters)
            shape = threadgroup or (threads if on_a_gpu else 1, 1, 1)
            return Kernel(name, declared, scratch, shape, body, resident, loads_ahead)

        dispatch = Dispatch(parameters, tuple(fixed.values()), groups, threads)
        key = key_of(lowering)
        return cls(name, key, lower, tuple(sources.values()), dispatch, limits, **fields)

    @property
    def identity(self) -> str:
        return f"{self.name} {self.limits}\n{self.key}"

    def source(self, language: str, limits: Limits | None = None) -> Source:
        return source_of(self.lower(), language, limits or self.limits)

    def load(self, device: Device) -> Program:
        return load_all([self], device)[self]


@dataclass(frozen=True, eq=False)
class LibraryCall(KernelLaunch):
    """A step that a library such as BLAS runs on the call's stream, in place of a kernel.

    A stream's capture records it, but it has no kernel to make the node of a graph from.
    """

    prepare: Callable[[Device], Launch]

    @classmethod
    def to(
        cls,
        library: str,
        name: str,
        prepare: Callable[[Device], Launch],
        sources: Sequence[LaunchSource],
        limits: Limits,
        facts: Mapping[str, str],
        tasks: int = 1,
        threads: int = 1,
    ) -> Self:
        def lower() -> NoReturn:
            raise AssertionError(f"{library} is called, not compiled")

        dispatch = Dispatch((), (), (tasks, 1, 1), threads)
        return cls(name, library, lower, tuple(sources), dispatch, limits, prepare, facts=facts)


@dataclass(frozen=True)
class _Prepared(Program):
    launch: Launch

    def bind(self, dispatch: Dispatch) -> Launch:
        return self.launch


def load_all(steps: Sequence[KernelLaunch], device: Device) -> dict[KernelLaunch, Program]:
    """Compiles side by side. Of kernels that differ only in names, the first serves for all."""
    called = {s: _Prepared(s.prepare(device)) for s in steps if isinstance(s, LibraryCall)}
    identities = {step: step.identity for step in steps if step not in called}
    distinct = {identity: step for step, identity in identities.items()}
    firsts: dict[object, str] = {}
    served_by = {
        identity: firsts.setdefault((step.limits, without_names(step.key)), identity)
        if len(distinct) > 1
        else identity
        for identity, step in distinct.items()
    }
    loaded = {key: _programs[device, key] for key in served_by if (device, key) in _programs}
    missing = [
        Loadable(
            key,
            entry_name(step.name),
            functools.partial(step.source, device.language),
            step.dispatch,
        )
        for key, step in distinct.items()
        if served_by[key] == key and key not in loaded
    ]
    if missing:
        programs = device.load_all(missing, min(thread_count(), _MOST_COMPILERS))
        for each, program in zip(missing, programs, strict=True):
            loaded[each.key] = program
            remember(_programs, (device, each.key), program, _MOST_PROGRAMS)
    compiled = {step: loaded[served_by[identity]] for step, identity in identities.items()}
    return dict([*compiled.items(), *called.items()])


class LoopExit(NamedTuple):
    """The host leaves its loop if it finds, after the swaps, that `flag` is not 0."""

    flag: Image
    """A temporary of one int32."""
    every: int
    """The iterations from one reading to the next. Those past the last change nothing."""
    has_cap: bool
    """If not, it is an error to reach the loop's count."""
    at_first: bool
    """Whether the flag is also read before the first iteration."""


@dataclass(frozen=True, eq=False)
class HostLoop:
    """`for counter in range(count)`, run by the host. It waits for the device only for `until`."""

    count: int
    counter: Uniform
    steps: tuple["KernelLaunch | HostLoop", ...]
    swaps: Swaps = ()
    """Pairs of like temporaries that trade their memory after each iteration, and keep it."""
    until: LoopExit | None = None


def launches(
    steps: Sequence[KernelLaunch | HostLoop], times: int = 1
) -> Iterator[tuple[KernelLaunch, int]]:
    """Yields each launch, with how often it runs. A loop with a test counts as one iteration."""
    for step in steps:
        if isinstance(step, HostLoop):
            yield from launches(step.steps, times if step.until else times * step.count)
        else:
            yield step, times


def tested_loops(steps: Sequence[KernelLaunch | HostLoop]) -> Iterator[HostLoop]:
    """Yields the loops that the host may leave early, nested ones too."""
    for step in (each for each in steps if isinstance(each, HostLoop)):
        yield from [step] * bool(step.until)
        yield from tested_loops(step.steps)


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[KernelLaunch | HostLoop, ...]
    temporaries: dict[Image, int]
    """The length of each, in elements."""
    numbers: dict[Uniform, int]
    """The uniforms whose values follow from the arrays' shapes."""
    schedule: Schedule
    choices: tuple[Choice, ...]
    """The choice behind each part of `schedule`."""
    key: str
    """Equal for the calls that one tuned schedule serves."""
    textures: Mapping[Image, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the temporaries that are textures."""

    def __str__(self) -> str:
        lines = (
            f"{times} x {each.name}{[source.name for source in each.sources]}: "
            f"{each.dispatch.groups} groups, {each.dispatch.threads} threads {dict(each.facts)}"
            for each, times in launches(self.steps)
        )
        return "\n".join((*lines, f"temporaries {self.temporaries}", repr(self.schedule)))

    @property
    def kernels(self) -> list[KernelLaunch]:
        return [step for step, _ in launches(self.steps)]

    @property
    def writes_again(self) -> bool:
        """Whether several launches write to one array."""
        writers: Counter[LaunchSource] = Counter()
        for step, times in launches(self.steps):
            for parameter, source in zip(step.dispatch.parameters, step.sources, strict=False):
                writers[source] += times * (isinstance(parameter, Buffer) and parameter.writable)
        return self.waits or any(count > 1 for count in writers.values())

    @property
    def waits(self) -> bool:
        """Whether the host waits for the device, to learn if a loop has ended."""
        return any(tested_loops(self.steps))
