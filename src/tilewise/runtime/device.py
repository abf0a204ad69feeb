"""What every back end provides."""

import abc
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewise.ir.kernel import Buffer, Parameter
from tilewise.targets.limits import Limits

HostArray = np.ndarray[Any, Any]
Stream = int
"""A back end's queue of work. 0 is its default one."""
Launch = Callable[[Stream, Sequence[Any]], None]
"""Runs a kernel, given the values of its leading parameters."""


class Source(NamedTuple):
    text: str
    scratch_bytes: int = 0
    """For a CPU kernel, the memory that each worker needs."""
    trusted: bool = True
    """Whether the kernel's indices are the compiler's, so that a back end need not check them."""
    starts_early: bool = False
    """Whether the kernel waits by itself for the one before it."""


Generate = Callable[..., Source]
"""Prints a kernel for the device's limits, or for other limits given as its one argument."""


class Loadable(NamedTuple):
    """A kernel to load. `generate` is called only if nothing was compiled for `key` before."""

    key: str
    entry: str
    generate: Generate
    dispatch: "Dispatch | None" = None
    """One that the program will be bound to."""


@dataclass(frozen=True)
class Dispatch:
    """The part of a launch that stays the same from call to call."""

    parameters: tuple[Parameter, ...]
    fixed: tuple[int, ...]
    """The values of the trailing parameters."""
    groups: tuple[int, int, int]
    threads: int
    """In a GPU's threadgroup; on the CPU, how many workers are worth waking."""
    scratch_lengths: tuple[int, ...] = ()
    """The length in elements of each threadgroup buffer that is sized at launch."""
    scratch_bytes: tuple[int, ...] = ()
    """The sizes of those buffers in bytes."""

    @property
    def arrays(self) -> dict[int, Buffer]:
        """The parameters that are passed by address, by their index."""
        return {
            index: each
            for index, each in enumerate(self.parameters)
            if isinstance(each, Buffer) and each.space == "device"
        }

    def subgrids(self, most: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """Splits the grid to fit `most` threadgroups an axis. Yields each origin and size."""
        starts = (range(0, n, step) for n, step in zip(self.groups, most, strict=True))
        for first in itertools.product(*starts):
            axes = zip(self.groups, first, most, strict=True)
            yield first, tuple(min(n - at, step) for n, at, step in axes)


class Memory(NamedTuple):
    address: Any
    """What a kernel is passed: an integer, unless the back end has no addresses."""
    owner: object
    """Frees the memory when it is dropped."""


class Program(abc.ABC):
    @abc.abstractmethod
    def bind(self, dispatch: Dispatch) -> Launch: ...


class BatchedLaunch(NamedTuple):
    program: Program
    dispatch: Dispatch
    slots: list[int]
    """Where its leading arguments are among a call's values."""
    counters: tuple[tuple[int, int], ...] = ()
    """The slot of each loop's counter, and what it holds at this launch."""


RunAll = Callable[[Stream, list[Any]], None]
"""Runs launches, given all of a call's values, which it may change."""


class Batch(NamedTuple):
    """The launches of one call, for a device that can take them together."""

    one_by_one: RunAll
    length: int
    unroll: Callable[[], Iterator[BatchedLaunch]]
    """Yields every launch in order, with the host's loops unrolled."""
    varying: list[int]
    """The slots whose values may differ between calls, but for addresses in the arena."""
    arena: dict[int, range]
    """By slot, the bytes of the arena that each temporary takes."""


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """Returns a function that gives the items at `indices` as a sequence."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Device(abc.ABC):
    """A place to run kernels. `str()` of it is a valid `device=`."""

    name: str
    model: str
    language: str
    """The language of the source that the device compiles."""
    limits: Limits
    is_software = False
    """Whether it is a GPU imitated on the CPU."""
    unshared_bytes = 0
    """How much memory a call's smallest temporaries may take so as to share none."""
    defect = ""
    """Why the device cannot be used, if it cannot."""

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<tilewise device {self.name}: {self.model}>"

    @abc.abstractmethod
    def load_all(self, kernels: Sequence[Loadable], threads: int) -> list[Program]:
        """Loads kernels with different keys. Only the caller's thread generates them."""

    def load(self, key: str, entry: str, generate: Generate) -> Program:
        return self.load_all([Loadable(key, entry, generate)], 1)[0]

    def joined(self, batch: Batch) -> RunAll | None:
        """Returns what runs several launches as one piece of work, if the device gains by that."""
        return None

    @abc.abstractmethod
    def allocate(self, size: int, stream: Stream = 0) -> Memory: ...

    @abc.abstractmethod
    def write(self, address: Any, source: HostArray, stream: Stream = 0) -> None:
        """Copies a contiguous array in. `source` may change as soon as this returns."""

    @abc.abstractmethod
    def read(self, address: Any, target: HostArray, stream: Stream = 0) -> None:
        """Copies out to a contiguous array, once the work queued on `stream` is done."""

    def copy_of(self, source: HostArray, stream: Stream = 0) -> Memory:
        """Allocates memory, and copies a contiguous array into it."""
        memory = self.allocate(source.nbytes, stream)
        self.write(memory.address, source, stream)
        return memory

    def zeros(self, size: int) -> Memory:
        return self.copy_of(np.zeros(size, np.uint8))

    def constant(self, source: HostArray) -> Memory:
        """Like `copy_of`, for an array that is only read, on any stream and by any graph."""
        return self.copy_of(source)

    def is_capturing(self, stream: Stream) -> bool:
        """Whether launches on `stream` are being recorded, to be run later."""
        return False

    def order(self, first: Stream, then: Stream) -> bool:
        """Makes later work on `then` follow that on `first`. Tells whether it linked the two."""
        return False

    def wait(self, stream: Stream = 0) -> None:  # noqa: B027
        """Returns once the work queued on `stream` is done."""
