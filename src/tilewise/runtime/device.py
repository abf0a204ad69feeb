"""What every back end provides."""

import abc
from collections.abc import Callable, Sequence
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
    """Whether its indices are the compiler's own, so that a back end need not check them."""
    starts_early: bool = False
    """Whether it waits by itself for the kernel before it."""


Generate = Callable[..., Source]
"""Prints a kernel for the device's limits, or for other limits given as its one argument."""


@dataclass(frozen=True)
class Dispatch:
    """All of a launch that stays the same from call to call."""

    parameters: tuple[Parameter, ...]
    fixed: tuple[int, ...]
    """The values of the trailing parameters."""
    groups: tuple[int, int, int]
    threads: int
    """In a GPU's threadgroup; on the CPU, how many workers are worth waking."""
    scratch_lengths: tuple[int, ...] = ()
    """In elements, of each threadgroup buffer whose length is given at launch."""
    scratch_bytes: tuple[int, ...] = ()
    """The same in bytes."""

    @property
    def arrays(self) -> dict[int, Buffer]:
        """The parameters that are passed by address, by their place."""
        return {
            place: each
            for place, each in enumerate(self.parameters)
            if isinstance(each, Buffer) and each.space == "device"
        }


class Memory(NamedTuple):
    address: Any
    """What a kernel takes for it: an integer, unless the back end has no addresses."""
    owner: object
    """Frees it when dropped."""


class Program(abc.ABC):
    @abc.abstractmethod
    def bind(self, dispatch: Dispatch) -> Launch: ...


class Device(abc.ABC):
    """A place to run kernels. `str()` of it is a valid `device=`."""

    name: str
    model: str
    language: str
    """The source it compiles."""
    limits: Limits
    is_software = False
    """Whether it is a GPU imitated on the CPU."""
    defect = ""
    """Why it cannot be used, if it cannot."""

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<tilewise device {self.name}: {self.model}>"

    @abc.abstractmethod
    def load(self, key: str, entry: str, generate: Generate) -> Program:
        """Calls `generate` only if nothing was compiled for `key` before."""

    @abc.abstractmethod
    def allocate(self, size: int, stream: Stream = 0) -> Memory: ...

    @abc.abstractmethod
    def write(self, address: Any, source: HostArray, stream: Stream = 0) -> None:
        """Copies a contiguous array in. `source` may change as soon as this returns."""

    @abc.abstractmethod
    def read(self, address: Any, target: HostArray, stream: Stream = 0) -> None:
        """Copies out to a contiguous array, once the work queued on `stream` is done."""

    def copy_of(self, source: HostArray, stream: Stream = 0) -> Memory:
        """New memory that holds a contiguous array."""
        memory = self.allocate(source.nbytes, stream)
        self.write(memory.address, source, stream)
        return memory

    def zeros(self, size: int) -> Memory:
        return self.copy_of(np.zeros(size, np.uint8))

    def constant(self, source: HostArray) -> Memory:
        """`copy_of`, for an array that is only read, on any stream and by any captured graph."""
        return self.copy_of(source)

    def is_capturing(self, stream: Stream) -> bool:
        """Whether launches on `stream` are being recorded, to be run later."""
        return False

    def order(self, first: Stream, then: Stream) -> bool:
        """Makes later work on `then` follow that on `first`. Tells whether it linked the two."""
        return False

    def wait(self, stream: Stream = 0) -> None:  # noqa: B027
        """Returns once the work queued on `stream` is done."""
