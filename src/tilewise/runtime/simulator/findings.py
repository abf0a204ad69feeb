"""What the simulator has to say about a kernel."""

import linecache
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewise.errors import DeviceError
from tilewise.ir.kernel import Line

FindingKind = Literal[
    "race",
    "divergent barrier",
    "divergent SIMD operation",
    "unset read",
    "out of range",
    "misaligned access",
    "bank conflict",
]


class Thread(NamedTuple):
    """Positions are in array order, as the kernel itself sees them."""

    group: tuple[int, ...]
    position: tuple[int, ...]

    def __str__(self) -> str:
        group, position = (each[0] if len(each) == 1 else each for each in self)
        return f"thread {position} of group {group}"


@dataclass(frozen=True)
class Finding:
    """The first case of one problem at one place in the code."""

    kind: FindingKind
    message: str
    lines: tuple[Line, ...]
    """The Python lines involved, in the order in which `message` speaks of them."""
    threads: tuple[Thread, ...]

    def __str__(self) -> str:
        parts = [f"{self.kind}: {self.message}"]
        for line in dict.fromkeys(self.lines):
            parts.append(f'  File "{line.filename}", line {line.number}')
            if text := linecache.getline(line.filename, line.number).strip():
                parts.append(f"    {text}")
        return "\n".join(parts)


class KernelError(DeviceError):
    """A kernel did something in the simulator whose outcome on a GPU is undefined."""

    def __init__(self, message: str, faults: tuple[Finding, ...] = ()) -> None:
        super().__init__(message)
        self.faults = faults
