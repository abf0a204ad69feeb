"""Tracks where in the code a launch is, and turns what goes wrong there into findings."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tilewise.ir.kernel import Buffer, Line
from tilewise.runtime.simulator.findings import Finding, FindingKind
from tilewise.runtime.simulator.grid import Grid, Running, unravel
from tilewise.runtime.simulator.operations import BYTES, Numbers

_INDEX_SHIFT, _READ_SHIFT = 8, 48


class SourceSite(NamedTuple):
    line: Line | None
    phase: str
    """In generated code, which has no lines, the last comment at the top level."""


class Reporter:
    def __init__(self, name: str, grid: Grid, line: Line | None) -> None:
        """`line` stands for code that has none of its own."""
        self.name, self.grid, self._line = name, grid, line
        self.site = SourceSite(None, "")
        self.findings: dict[Hashable, Finding] = {}
        self.extents: dict[Buffer, dict[int, int]] = {}
        """What subscripts have shown of each buffer's shape."""
        self._unset_reads: dict[tuple[SourceSite, Buffer], int] = {}

    def report(
        self,
        kind: FindingKind,
        message: str,
        threads: Sequence[Any],
        sites: Sequence[Any] = (),
        buffer: Buffer | None = None,
    ) -> None:
        """`message` has `{}` for each of the threads, which are numbered through the launch."""
        sites = sites or [self.site]
        key = kind, frozenset(sites), buffer
        if key not in self.findings:
            named = tuple(map(self.grid.thread, threads))
            lines = tuple(line for site in sites if (line := site.line or self._line))
            message = message.format(*named)
            if sites[0].line is None:
                message += f' (in the code generated for {self.name}, at "{sites[0].phase}")'
            self.findings[key] = Finding(kind, message, lines, named)

    def forget(self, kind: FindingKind, buffer: Buffer) -> None:
        """Drops the finding of this kind at this site, so that a worse case can replace it."""
        self.findings.pop((kind, frozenset([self.site]), buffer), None)

    def element(self, buffer: Buffer, index: Any) -> str:
        shape = tuple(self.extents.get(buffer, {}).values())
        indices = unravel(index, shape) if 0 <= index < math.prod(shape) and shape else (index,)
        return f"{buffer.name}[{', '.join(map(str, indices))}]"

    def taint(self, buffer: Buffer, indices: Numbers) -> Numbers:
        """Returns the taints for unset elements that are being read."""
        read = self._unset_reads.setdefault((self.site, buffer), len(self._unset_reads) + 1)
        return read << _READ_SHIFT | indices << _INDEX_SHIFT & (1 << _READ_SHIFT) - 1 | BYTES

    def used(self, taint: Numbers | None, running: Running, use: str) -> bool:
        """Whether a running thread is using an unset value, which is then reported."""
        if taint is None or not (taints := running.select(taint)).any():
            return False
        which = int(taints.astype(bool).argmax())
        read, rest = divmod(int(taints[which]), 1 << _READ_SHIFT)
        site, buffer = list(self._unset_reads)[read - 1]
        self.report(
            "unset read",
            f"{self.element(buffer, rest >> _INDEX_SHIFT)} is read before anything sets it, "
            f"and in {{}} the value {use}",
            [running.batch.first + running.threads[which]],
            [site, self.site],
            buffer,
        )
        return True
