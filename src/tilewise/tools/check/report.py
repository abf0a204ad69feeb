"""What `tw.check` returns."""

from dataclasses import dataclass
from typing import Any

from tilewise.runtime.simulator.findings import Finding


@dataclass(frozen=True, repr=False, eq=False)
class Report:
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
