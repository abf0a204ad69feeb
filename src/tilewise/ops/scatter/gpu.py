"""A scatter on a GPU. Contributions to one bin meet as early as they can.

A thread walks down a strip, and keeps a total for as long as the bin stays the same. Lanes that end
in the same bin combine by shuffles. A threadgroup has private bins, or if those would not fit, a
direct-mapped cache of them. Only what is left goes to device memory.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise.dtypes import I32
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Assign, Atomic, Barrier, Buffer, Store
from tilewise.lower.blocks import Planes, enter_layer
from tilewise.lower.builder import Builder, KernelBody, assignments
from tilewise.lower.gpu import simd
from tilewise.lower.gpu.tiling import distributed, group_position, thread_number
from tilewise.lower.pointwise import GpuSinglePhase
from tilewise.lower.signature import Signature
from tilewise.ops.scatter import union_find
from tilewise.ops.scatter.common import Field, repeating
from tilewise.ops.scatter.schedule import GpuScatter
from tilewise.targets.limits import GpuLimits

_CLAIMED = -1 << 31
"""A slot's tag has this bit once a thread has claimed it, and then gains its bin's number + 1."""


class Region(NamedTuple):
    """The parameters that say which pixels a threadgroup takes."""

    columns: Expr
    thread_rows: Expr
    across_bits: Expr
    """The logarithm of the number of threads that lie side by side."""

    @classmethod
    def of(cls, signature: Signature) -> "Region":
        across_bits = build.variable("across_bits", I32, bounds=(0, 10))
        columns, thread_rows = signature.counts("group_columns", "thread_rows")
        return cls(columns, thread_rows, across_bits)


class _Run(NamedTuple):
    """The variables in which a thread adds up consecutive contributions to one bin."""

    bin: Expr
    totals: list[Expr]


def lower(
    signature: Signature,
    fields: Sequence[Field],
    schedule: GpuScatter,
    region: Region,
    limits: GpuLimits,
) -> KernelBody:
    lowering = _Lowering(signature, fields, schedule)
    lowering.clear()
    lowering.walk(region)
    lowering.end_runs()
    lowering.flush()
    body, more = lowering.builder.body, tuple[Buffer, ...]()
    if schedule.lanes > 1:
        body, more = simd.for_device(body, schedule.threads, limits)
    return KernelBody(body, (*lowering.scratch, *more))


def loaded(
    builder: Builder, block: GpuSinglePhase, fields: int
) -> Iterator[tuple[int, Sequence[Expr]]]:
    """Yields each contribution of a block: its plane, and its bin and values."""
    planes = block.group.outputs[0].planes

    def contributions(held: Planes) -> Iterator[tuple[int, Sequence[Expr]]]:
        for pixel in zip(*held, strict=True):
            yield from ((plane, pixel[plane::planes]) for plane in range(planes))

    def named(values: Planes) -> Planes:
        return [[builder.let("value", each) for each in plane] for plane in values]

    if block.shape != (1, 1):
        yield from contributions(_in_variables(builder, block, planes))
        return
    values = (block if any(block.reach) else block.known_inside()).values()
    if len(block.group.outputs) == 1 + fields:
        yield from contributions(named(values))
        return
    with repeating(builder, block.group, values.pop()[0]):
        yield from contributions(named(values))


def _in_variables(builder: Builder, block: GpuSinglePhase, planes: int) -> Planes:
    """Computes the bins and values of a block. A pixel outside the image has no bin."""
    values = block.phase.values
    varying = [at for at, each in enumerate(values) if each.op != "const" or at < planes]
    held = [[each] * len(block.positions) for each in values]
    for at in varying:
        held[at] = [builder.mutable("value", build.const(0, each.dtype)) for each in held[at]]
    for version in block.versions(builder):
        found, needed = version.values(), [*map(version.is_needed, block.positions)]
        for plane in range(planes):
            found[plane] = [build.select(*p, -1) for p in zip(needed, found[plane], strict=True)]
        builder.add(*assignments([held[at] for at in varying], [found[at] for at in varying]))
    return held


class _Lowering:
    def __init__(self, signature: Signature, fields: Sequence[Field], schedule: GpuScatter) -> None:
        self.signature, self.fields, self.schedule = signature, fields, schedule
        self.builder = builder = Builder(is_readable=schedule.is_readable)
        self.thread, slots = thread_number(builder, schedule.threads), schedule.slots
        self.planes = signature.group.outputs[0].planes
        self.private = [
            Field(
                each,
                Buffer("private_bins", each.word, "threadgroup", slots * each.words, True, True),
            )
            for each in schedule.private
            if slots
        ]
        self.tags = Buffer("tags", I32, "threadgroup", slots, True, True)
        self.scratch = [*(each.buffer for each in self.private), *[self.tags] * schedule.is_tagged]
        self.runs = [
            _Run(
                builder.mutable("run_bin", build.const(-1)),
                [builder.mutable("run_total", each.identity) for each in schedule.private],
            )
            for _ in range(self.planes * schedule.has_runs)
        ]

    def clear(self) -> None:
        builder = self.builder
        if not self.private:
            return
        builder.comment("Empty the threadgroup's own bins.")
        with distributed(builder, "slot", self.thread, self.schedule.slots) as slot:
            for accumulator, buffer in self.private:
                empty = accumulator.empty_word
                builder.add(*(Store(buffer, at, empty) for at in accumulator.addresses(slot)))
            if self.schedule.is_tagged:
                builder.add(Store(self.tags, slot, build.const(0)))
        builder.add(Barrier(threadgroup_only=True))

    def walk(self, region: Region) -> None:
        builder, signature, shape = self.builder, self.signature, self.schedule.block
        across, down, number = group_position(signature.index)
        layer, bits = enter_layer(builder, signature, number), region.across_bits

        def wide(value: Expr) -> Expr:
            return build.cast(value, signature.index)

        beside = builder.let("beside", build.shl(1, bits))
        column = wide(build.bit_and(self.thread, build.sub(beside, 1)))
        above = build.mul(down, wide(build.shr(self.schedule.threads, bits)))
        strip = build.add(above, wide(build.shr(self.thread, bits)))
        top = builder.let("top", build.mul(strip, region.thread_rows))
        bottom = build.minimum(build.add(top, region.thread_rows), signature.height)
        left = builder.let("left", build.mul(across, region.columns))
        right = build.minimum(build.add(left, region.columns), signature.row_length)
        first, step = (build.mul(each, shape.columns) for each in (column, wide(beside)))
        with (
            builder.loop("x", build.add(left, first), right, step) as x,
            builder.loop("y", top, bottom, shape.rows) as y,
        ):
            block = GpuSinglePhase(signature.group, signature, layer, y, x, shape)
            for plane, contribution in loaded(builder, block, len(self.fields)):
                self._contribute(plane, *contribution)

    def _contribute(self, plane: int, number: Expr, *values: Expr) -> None:
        builder = self.builder
        with builder.when(build.le(0, number)):
            if self.schedule.is_union:
                link = union_find.hook if self.schedule.only_hooks else union_find.join
                link(builder, self.fields[0].buffer, number, values[0])
            elif not self.runs:
                self._update(number, values)
            else:
                run = self.runs[plane]
                with builder.when(build.ne(number, run.bin)):
                    self._end(run)
                    builder.add(Assign(run.bin, number))
                    empty = (each.identity for each in self.schedule.private)
                    builder.add(*map(Assign, run.totals, empty))
                self._extend(run, values)

    def _extend(self, run: _Run, values: Sequence[Expr]) -> None:
        for each, total, value in zip(self.schedule.private, run.totals, values, strict=True):
            self.builder.add(Assign(total, each.combine(total, build.cast(value, total.dtype))))

    def _end(self, run: _Run) -> None:
        with self.builder.when(build.le(0, run.bin)):
            self._update(run.bin, run.totals)

    def end_runs(self) -> None:
        builder, lane = self.builder, node("builtin", I32, attr=("simd_lane", 0))
        for run in self.runs:
            for level in range((self.schedule.lanes - 1).bit_length()):
                partner = build.bit_xor(lane, 1 << level)
                their_bin, *theirs = (
                    builder.let("theirs", node("simd", each.dtype, (each, partner), "shuffle"))
                    for each in (run.bin, *run.totals)
                )
                with builder.when(build.eq(their_bin, run.bin)):
                    self._extend(run, theirs)
                    builder.add(Assign(run.bin, build.select(build.lt(lane, partner), run.bin, -1)))
            self._end(run)

    def _update(self, number: Expr, values: Sequence[Expr]) -> None:
        builder = self.builder
        if not self.schedule.is_tagged:
            self._update_all(self.private or self.fields, number, values)
            return
        slots = self.schedule.slots
        # Each lap is shifted, so that bins a power of two apart, as tiles' are, seldom clash.
        shift = build.mul(build.shr(number, slots.bit_length() - 1), slots * 3 // 8)
        mixed = build.add(build.bit_and(number, slots - 1), shift)
        slot = builder.let("slot", build.bit_and(mixed, slots - 1))
        with builder.when(self._holds(slot, number)) as otherwise:
            self._update_all(self.private, slot, values)
        with builder.inside(otherwise):
            self._update_all(self.fields, number, values)

    def _holds(self, slot: Expr, number: Expr) -> Expr:
        """Whether `slot` holds the bin `number`."""
        builder, zero = self.builder, build.const(0)
        seen, before = build.variable("seen", I32), build.variable("before", I32)
        wanted = builder.let("wanted", build.bit_or(build.add(number, 1), _CLAIMED))
        builder.comment("The first bin that asks for a slot keeps it; others go to device memory.")
        builder.add(Atomic("load", self.tags, slot, zero, seen))
        tag = builder.mutable("tag", seen)
        with builder.when(build.eq(seen, 0)):
            builder.add(Atomic("or", self.tags, slot, build.const(_CLAIMED), before))
            builder.add(Assign(tag, build.select(build.eq(before, 0), wanted, before)))
            with builder.when(build.eq(before, 0)):
                builder.add(Atomic("or", self.tags, slot, wanted))
        return build.eq(tag, wanted)

    def _update_all(self, fields: Sequence[Field], number: Expr, values: Sequence[Expr]) -> None:
        for (accumulator, buffer), value in zip(fields, values, strict=True):
            at = build.cast(number, self.schedule.address) if buffer.space == "device" else number
            accumulator.update(self.builder, buffer, at, value)

    def flush(self) -> None:
        """Combines the private bins that hold anything into those in device memory."""
        builder = self.builder
        if not self.private:
            return
        builder.add(Barrier(threadgroup_only=True))
        builder.comment("Combine the threadgroup's bins into everyone's.")
        with distributed(builder, "slot", self.thread, self.schedule.slots) as slot:
            number = slot
            if self.schedule.is_tagged:
                number = build.sub(build.bit_and(kernel.load(self.tags, slot), ~_CLAIMED), 1)
            for (accumulator, buffer), field in zip(self.private, self.fields, strict=True):
                addresses = accumulator.addresses(slot)
                words = [builder.let("word", kernel.load(buffer, at)) for at in addresses]
                with builder.when(build.any_of(build.ne(w, accumulator.empty_word) for w in words)):
                    self._update_all([field], number, [accumulator.total(words)])
