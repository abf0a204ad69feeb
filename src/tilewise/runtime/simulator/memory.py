"""Buffers as running threads see them, with every access checked."""

from typing import Any

import numpy as np

from tilewise.dtypes import DType
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Buffer
from tilewise.runtime.simulator import operations
from tilewise.runtime.simulator.grid import Batch, Running
from tilewise.runtime.simulator.operations import Numbers, ThreadValues, bytes_of, word_of
from tilewise.runtime.simulator.races import Accesses, Action, Log
from tilewise.runtime.simulator.reporter import Reporter, SourceSite

_NEVER_SET = -1
_POISON = 0x7B
"""In every byte of unset memory: a huge number of any type, but neither NaN nor infinite."""
_WIDEST_ACCESS = 16
_BANKS, _BANK_BYTES = 32, 4


class Storage:
    """Bytes, and for each whether it was ever set."""

    def __init__(self, size: int, shadow: Any = np.int8) -> None:
        self.size = size
        self.bytes = np.full(_padded(size), _POISON, np.uint8)
        self.shadow = np.full(len(self.bytes), _NEVER_SET, shadow)
        """At an element's first byte: 0 if it is set, and a taint if a tainted value is there."""

    def write(self, offset: int, contents: Numbers) -> None:
        self.bytes[offset : offset + len(contents)] = contents
        self.shadow[offset : offset + len(contents)] = 0


def _padded(size: int) -> int:
    return round_up(max(size, 1), _WIDEST_ACCESS)


class Region:
    """One buffer. Threadgroups or threads that each have their own lie `pitch` elements apart."""

    def __init__(
        self, buffer: Buffer, reporter: Reporter, storage: Storage, offset: int = 0, length: int = 0
    ) -> None:
        self.buffer, self.reporter, self.storage = buffer, reporter, storage
        size = self.size = buffer.dtype.size
        self.origin, self.length = offset // size, length or storage.size // size
        self.pitch = _padded(length * size) // size if length else 0
        self.shadow = storage.shadow[::size]
        self.all_set = not length and not self.shadow[: round_up(storage.size, 4) // size].any()
        shared = buffer.space == "threadgroup" or (buffer.writable and buffer.space == "device")
        self.log = Log(len(self.shadow), 1) if shared else None
        """The accesses since each threadgroup's last barrier."""
        self.earlier = Log(len(self.shadow), reporter.grid.group_size)
        """The earlier accesses to device memory: barriers put no order between threadgroups."""
        self.conflicts: dict[SourceSite, int] | None = None
        """If bank conflicts are wanted, the worst at each site."""

    @classmethod
    def scratch(cls, buffer: Buffer, reporter: Reporter, length: int, batch: Batch) -> "Region":
        owners = len(batch.groups) if buffer.space == "threadgroup" else batch.size
        storage = Storage(owners * _padded(length * buffer.dtype.size), np.int64)
        return cls(buffer, reporter, storage, length=length)

    def _locate(
        self, verb: Any, index: ThreadValues, count: int, running: Running, in_words: bool = False
    ) -> tuple[Numbers, Running]:
        """Returns the first of `count` elements for each legal access, and those threads."""
        batch, reporter = running.batch, self.reporter
        elements = running.select(index.data).astype(np.int64) + self.origin
        # The word that holds an array's last byte may be read whole.
        end = round_up(self.length, count) if in_words else self.length
        outside = (elements < 0) | (elements > end - count)
        illegal = outside | (elements % count != 0) if count > 1 else outside
        if illegal.any():
            which = illegal.argmax()
            element = f"{self.buffer.name}[{elements[which] - self.origin}]"
            span = f"whose elements go from {-self.origin} to {self.length - self.origin - 1}"
            reporter.report(
                "out of range" if outside[which] else "misaligned access",
                f"{{}} {verb} {count * self.size} bytes at {element}, "
                + (span if outside[which] else "whose address is no multiple of that"),
                [batch.first + running.threads[which]],
                buffer=self.buffer,
            )
            elements, running = elements[~illegal], running.where(~running.spread(illegal))
        if self.conflicts is not None and running.count:
            self._note_conflicts(verb, elements, count, running)
        if self.buffer.space == "threadgroup":
            elements += running.select(batch.group_of) * self.pitch
        elif self.buffer.space == "thread":
            elements += running.threads * self.pitch
        if self.log:
            threads = running.threads + batch.first
            addresses = elements if count == 1 else (elements + np.arange(count)[:, None]).ravel()
            threads = threads if count == 1 else np.tile(threads, count)
            self.log.add(Action(verb, reporter.site), Accesses(addresses, threads))
        return elements, running

    def load(
        self, index: ThreadValues, dtype: DType, lanes: int, running: Running
    ) -> list[ThreadValues]:
        per_lane = dtype.size // self.size
        one_word = per_lane > 1 and lanes == 1
        addresses, running = self._locate("reads", index, per_lane * lanes, running, one_word)
        values, loaded = self.storage.bytes.view(dtype.numpy), []
        for lane in range(lanes):
            first = addresses + lane * per_lane
            taint = None if self.all_set else self._taint(first, per_lane, running)
            if index.taint is not None:
                taint = index.taint if taint is None else np.maximum(taint, index.taint)
            loaded.append(ThreadValues(running.spread(values[first // per_lane]), taint))
        return loaded

    def _taint(self, addresses: Numbers, count: int, running: Running) -> Numbers | None:
        shadows = [self.shadow[addresses + each] for each in range(count)]
        if not any(each.any() for each in shadows):
            return None
        parts = [
            np.where(
                shadow < 0, self.reporter.taint(self.buffer, self._index(addresses + at)), shadow
            )
            for at, shadow in enumerate(shadows)
        ]
        return running.spread(parts[0] if count == 1 else word_of(parts, self.size))

    def _index(self, addresses: Numbers) -> Numbers:
        return addresses % self.pitch if self.pitch else addresses - self.origin

    def store(
        self, index: ThreadValues, values: list[ThreadValues], dtype: DType, running: Running
    ) -> None:
        per_lane, name = dtype.size // self.size, self.buffer.name
        self.reporter.used(index.taint, running, f"chooses which element of {name} is written")
        addresses, running = self._locate("writes", index, per_lane * len(values), running)
        for lane, (data, taint) in enumerate(values):
            first = addresses + lane * per_lane
            self.storage.bytes.view(dtype.numpy)[first // per_lane] = running.select(data)
            if self.buffer.space == "device":
                self.reporter.used(taint, running, f"reaches {name}")
                taint = None
            for at in range(per_lane):
                part = None if taint is None else bytes_of(taint, at * self.size, self.size)
                self.shadow[first + at] = 0 if part is None else running.select(part)

    def update(
        self, operation: str, index: ThreadValues, value: ThreadValues, running: Running
    ) -> ThreadValues:
        reporter = self.reporter
        for taint in (index.taint, value.taint):
            reporter.used(taint, running, f"goes into an atomic update of {self.buffer.name}")
        addresses, running = self._locate("atomically updates", index, 1, running)
        reporter.used(self._taint(addresses, 1, running), running, "is updated atomically")
        self.shadow[addresses] = 0
        memory = self.storage.bytes.view(self.buffer.dtype.numpy)
        found = operations.atomic(operation, memory, addresses, running.select(value.data))
        return ThreadValues(running.spread(found))

    def synchronize(self, batch: Batch, threads: Numbers | None = None) -> None:
        """Reports races. What `threads` of the batch do from now on comes after what they did."""
        if self.log:
            self.report_races(self.log)
            done = self.log.take(threads, batch.first)
            for action, entries in done.items() if self.buffer.space == "device" else ():
                for accesses in entries:
                    self.earlier.add(action, accesses)

    def report_races(self, log: Log) -> None:
        size = self.reporter.grid.group_size
        for address, (one, other), threads in log.races():
            apart = threads[0] // size != threads[1] // size
            self.reporter.report(
                "race",
                f"{{}} {one.verb} {self.reporter.element(self.buffer, self._index(address))} and "
                f"{{}} {other.verb} it, "
                + ("and threadgroups run in no order" if apart else "with no barrier between"),
                threads,
                (one.site, other.site),
                self.buffer,
            )

    def _note_conflicts(self, verb: str, elements: Numbers, count: int, running: Running) -> None:
        assert self.conflicts is not None
        batch, reporter = running.batch, self.reporter
        groups, threads = running.select(batch.group_of), running.select(batch.index_of)
        ways, which = _worst_conflict(elements * self.size, count * self.size, groups, threads)
        if ways > self.conflicts.get(reporter.site, 1):
            self.conflicts[reporter.site] = ways
            one, other = (reporter.element(self.buffer, elements[each]) for each in which[:2])
            reporter.forget("bank conflict", self.buffer)
            reporter.report(
                "bank conflict",
                f"{ways}-way: {{}} {verb} {one} while {{}} {verb} {other}, in the same bank",
                batch.first + running.threads[which[:2]],
                buffer=self.buffer,
            )


def _worst_conflict(
    offsets: Numbers, size: int, groups: Numbers, threads: Numbers
) -> tuple[int, Numbers]:
    """Finds the worst bank conflict among accesses of `size` bytes at byte `offsets`.

    Returns how many cycles that request takes, where one would do, and the accesses that take them.
    It assumes 32 banks of 4 bytes, as NVIDIA documents them. Apple documents none.
    """
    # Wide accesses are served a half or a quarter of the threads at a time.
    unit = max(size, _BANK_BYTES)
    slots = _BANKS * _BANK_BYTES // unit
    requests = groups * (int(threads.max()) // slots + 1) + threads // slots
    words = offsets // unit
    # Threads that want the same word share one cycle.
    distinct = np.unique(requests * (int(words.max()) + 1) + words, return_index=True)[1]
    queues = (requests * slots + words % slots)[distinct]
    lengths = np.bincount(queues)
    return int(lengths.max()), distinct[queues == lengths.argmax()]
