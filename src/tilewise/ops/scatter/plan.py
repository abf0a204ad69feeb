"""Plans a scatter: fill the bins, combine the pixels into them, and finish them if need be."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise.dtypes import F32, F64, I32, I64, DType
from tilewise.ir import build
from tilewise.ir.bounds import magnitude
from tilewise.ir.expr import node
from tilewise.ir.graph import BATCH, CHANNEL, COLUMN, ROW, Image, Table, copy_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Buffer, Parameter
from tilewise.ir.operations import Scatter
from tilewise.ir.symbolic_int import Formula
from tilewise.lower.builder import KernelBody
from tilewise.lower.signature import LaunchArgument, Signature
from tilewise.ops.scatter import bins, cpu, gpu, gpu_tiles, in_parts, schedule
from tilewise.ops.scatter.accumulators import Accumulator
from tilewise.ops.scatter.bins import Walk
from tilewise.ops.scatter.common import Field
from tilewise.plan.placements import SHORT_ROW, in_long_rows, packed
from tilewise.plan.planner import Planner
from tilewise.plan.target import not_a_fragment
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule.bindings import usage_of_arrays
from tilewise.schedule.geometry import Geometry
from tilewise.schedule.groups import Group
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import CpuLimits, GpuLimits

_MOST_FIELDS = 12
_LONGEST_32_BIT = 1 << 29


class _Total(NamedTuple):
    """What one pass combines into one buffer: a result, or a part of one."""

    result: Image
    op: str
    values: Image
    dtype: DType


def plan_scatter(planner: Planner, operation: Scatter) -> None:
    if planner.target.fragment:
        raise not_a_fragment(planner.graph.name, "scatters")
    _Passes(planner, operation).run()


class _Passes:
    def __init__(self, planner: Planner, operation: Scatter) -> None:
        self.planner, self.operation, self.limits = planner, operation, planner.limits
        self.grid = planner.shapes.grid(operation.operands[0])
        self.shape = planner.shapes(operation.results[0])
        self.count = math.prod(self.shape)
        self.repeats = operation.operands[len(operation.ops) + 1 :]
        """The counts of repetitions, if there are any."""
        self.is_union = operation.ops == ("union",)
        self.is_narrow = isinstance(self.limits, GpuLimits) and not self.limits.has_wide_atomics
        self.parts: dict[Image, list[tuple[Accumulator, Image]]] = {}
        """For a result that is combined in parts, the totals of those that are done."""

    def run(self) -> None:
        operation, first, in_two_passes = self.operation, [], []
        for result, op, values in zip(
            operation.results, operation.ops, operation.operands[1:], strict=False
        ):
            self._allocate(result)
            if not self.planner.is_live(result) or self.count == 0:
                continue
            total = _Total(result, op, values, result.dtype)
            if self.is_narrow and in_parts.takes_parts(op, result.dtype):
                in_two_passes.append(total)
                total = _part_of(total, [in_parts.first_part(op, each) for each in values.values])
            first.append(total)
        most = min(self.planner.budget.most.bindings // 2, _MOST_FIELDS)
        for start in range(0, len(first), most):
            self._pass(first[start : start + most])
        for total in in_two_passes:
            self._pass(self._later_parts(total))
            self._finish(total.result, self.parts[total.result], self._walk(), None)

    def _allocate(self, result: Image) -> None:
        """Gives `result` a buffer in C order: that of an output which copies it, if it can."""
        planner, shape = self.planner, self.planner.shapes(result)
        axes = planner.shapes.axes_of(result)

        def is_packed(array: Image) -> bool:
            placement = planner.placement(array)
            return not placement.start and placement[:2] == packed(shape, axes)[0][:2]

        copies = [each for each in planner.graph.outputs if each.values == copy_of(result).values]
        if not (copies and all(map(is_packed, copies)) and is_packed(planner.allocate(result))):
            grid = planner.shapes.grid(result)
            array = planner.temporary(result.name, result.dtype, result.channels, grid, axes, True)
            planner.alias(result, array)

    def _later_parts(self, total: _Total) -> list[_Total]:
        length = self.planner.add_size("bins", self.count, I32, (1, I32.limits[1]))
        table = Table("first_parts", I32, (length,), by_value=False)
        self.planner.alias_table(table, self.parts[total.result][0][1])
        firsts = (node("table", I32, (each,), table) for each in self.operation.operands[0].values)
        later = functools.partial(in_parts.later_parts, total.op)
        by_plane = map(later, total.values.values, firsts)
        return [_part_of(total, planes) for planes in zip(*by_plane, strict=True)]

    @property
    def _in_a_tile(self) -> int:
        """The most pixels that can share a bin."""
        return math.prod(n or self.grid[axis] for axis, n in self.operation.tiles.items())

    def _accumulator(self, total: _Total, pixels: int, is_atomic: bool) -> Accumulator:
        """The narrowest that holds the contributions of so many pixels."""
        is_narrow = self.is_narrow and is_atomic
        is_short = not (is_atomic or self.repeats) and pixels <= schedule.LARGEST_OWN_TILE
        if total.op != "sum" or (total.dtype.is_float and is_short):
            return Accumulator(total.op, total.dtype)
        if total.dtype.is_float:
            return Accumulator("sum", F32, True) if is_narrow else Accumulator("sum", F64)
        largest = sum(magnitude(each.bounds) for each in total.values.values)
        largest *= math.prod(each.values[0].bounds[1] for each in self.repeats)
        if not isinstance(pixels, Formula) and largest * pixels <= I32.limits[1]:
            return Accumulator("sum", I32)
        return Accumulator("sum", I64, is_narrow)

    def _pass(self, totals: Sequence[_Total]) -> None:
        planner, limits = self.planner, self.limits
        group, geometry = self._prologue(totals)
        if self._in_own_tiles(group, geometry, totals):
            return
        planes = self.operation.operands[0].planes
        problem = schedule.Problem(geometry, planes, self.count, self.is_union, bool(self.repeats))
        shares, length = None, self.count
        if isinstance(limits, CpuLimits) and 0 not in self.grid:
            is_exact = not any(each.dtype.is_float for each in totals)
            tiles = self.operation.tiles
            shares = schedule.on_the_cpu(problem, self.grid, tiles, is_exact, thread_count())
            length = shares.copies * shares.pitch or length
        problem = problem._replace(address=_address_type(length))
        has_copies = shares is not None and shares.copies > 1
        arrays: dict[Field, Image] = {}
        for total in totals:
            is_final = not (has_copies or self.is_narrow or total.dtype.is_float)
            accumulator = self._accumulator(total, self._in_a_tile, isinstance(limits, GpuLimits))
            accumulator = Accumulator(total.op, total.dtype) if is_final else accumulator
            word, array = accumulator.word, total.result
            if has_copies or accumulator != (total.op, array.dtype, False):
                array = planner.flat_temporary("totals", word, length * accumulator.words)
            is_shared = self.is_union or isinstance(limits, GpuLimits)
            buffer = Buffer("totals", word, "device", writable=True, atomic=is_shared)
            arrays[Field(accumulator, buffer)] = array
        given: dict[Parameter, LaunchArgument] = {f.buffer: array for f, array in arrays.items()}
        walk = self._walk(problem.address)
        plain = [Field(a, dataclasses.replace(b, atomic=False)) for a, b in arrays]
        filled = {each.buffer: array for each, array in zip(plain, arrays.values(), strict=True)}
        self._visit("clear", functools.partial(bins.fill, walk, plain), filled, length)
        if shares:
            self._on_the_cpu(group, problem, [*arrays], given, shares)
        elif 0 not in self.grid:
            self._on_a_gpu(group, problem, [*arrays], given, totals)
        for total, (field, array) in zip(totals, arrays.items(), strict=True):
            if self.is_union:
                self._flatten(field, given)
            elif total.dtype is not total.result.dtype:
                self.parts.setdefault(total.result, []).append((field.accumulator, array))
            elif array is not total.result:
                sources = [(field.accumulator, array)]
                self._finish(total.result, sources, walk, shares if has_copies else None)

    def _prologue(self, totals: Sequence[_Total]) -> tuple[Group, Geometry]:
        planner, grid = self.planner, self.grid
        images = [self.operation.operands[0], *(each.values for each in totals), *self.repeats]
        if 0 in grid:
            return Group("", 1, (), (), {}), planner.geometry((), grid)
        budget = planner.budget.less(usage_of_arrays(written=len(totals)))
        group = planner.fuse(images, grid, budget=budget, single_phase=True)
        group = dataclasses.replace(group, destinations=())
        geometry = planner.geometry(group.inputs, grid, group.centred)
        is_short = not planner.target.is_export and geometry.row_length < SHORT_ROW
        if is_short and group.is_pointwise and group.inputs:
            joined = in_long_rows(grid, planner.placements(group.inputs), self.limits)
            if joined.row_length > geometry.row_length:
                return dataclasses.replace(group, rank=1 if joined.height == 1 else 2), joined
        return group, geometry

    def _in_own_tiles(self, group: Group, geometry: Geometry, totals: Sequence[_Total]) -> bool:
        """Launches a kernel in which each thread takes a small tile, if there are such."""
        limits, tiles, grid = self.limits, self.operation.tiles, self.grid
        is_tiled = tiles and tiles.keys() <= {ROW, COLUMN} and None not in tiles.values()
        is_whole = all(each.dtype is each.result.dtype for each in totals)
        if not (isinstance(limits, GpuLimits) and is_tiled and is_whole) or 0 in grid:
            return False
        tile, shape = Block(tiles.get(ROW) or 1, tiles.get(COLUMN) or 1), self.shape
        axes = self.planner.shapes.axes_of(totals[0].result)
        pixels = [
            a for a in self.planner.shapes.axes_of(self.operation.operands[0]) if a != CHANNEL
        ]
        outer, inner = axes[: len(pixels)], axes[len(pixels) :]
        bins_in_a_tile = math.prod(shape[axis] for axis in inner)
        in_order = sorted(pixels, key=lambda axis: (axis < BATCH, axis))
        if self.is_union or self.repeats or [*outer] != in_order or group.is_pointwise:
            return False
        is_export = self.planner.target.is_export
        private = [self._accumulator(each, math.prod(tile), False) for each in totals]
        chosen = schedule.own_tiles(tile, bins_in_a_tile, private, limits, is_export)
        if chosen is None or isinstance(bins_in_a_tile, Formula):
            return False
        signature, count = self._signature(group, geometry), math.prod(shape[a] for a in outer)
        results = [Buffer(e.result.name, e.dtype, "device", writable=True) for e in totals]
        variable = build.variable("tiles", I32)
        arguments = signature.arguments(geometry) | {variable: count}
        arguments.update(zip(results, (each.result for each in totals), strict=True))
        lowering = functools.partial(gpu_tiles.lower, signature, results, chosen, variable)
        groups, facts = (ceiling(count, chosen.threads), 1, 1), {"bins": "a thread has its tile's"}
        self.planner.launch(group.name, lowering, arguments, groups, chosen.threads, facts)
        return True

    def _signature(self, group: Group, geometry: Geometry) -> Signature:
        target = self.planner.target
        variant_of = target.plain_variant if target.is_export else target.variant
        return Signature(group, variant_of(group, geometry))

    def _on_the_cpu(
        self,
        group: Group,
        problem: schedule.Problem,
        fields: Sequence[Field],
        given: Mapping[Parameter, LaunchArgument],
        shares: schedule.CpuShares,
    ) -> None:
        assert isinstance(self.limits, CpuLimits)
        geometry = problem.geometry
        only_counts = all(v.op == "const" for each in group.outputs[1:] for v in each.values)
        lanes = schedule.lanes_for(problem, only_counts, self.limits)
        chosen = schedule.CpuScatter(lanes, shares.ways, self.is_union, problem.address)
        signature = self._signature(group, geometry)
        bands = cpu.Bands.of(signature, chosen)
        sizes = shares.layers, shares.rows, geometry.layers, shares.parts, shares.pitch
        arguments = {**given, **signature.arguments(geometry)}
        arguments.update(zip(bands, sizes, strict=True))
        lowering = functools.partial(cpu.lower, signature, fields, chosen, bands)
        facts = {"bins": f"{self.count:,}, in {shares.copies} copies" if shares.pitch else "shared"}
        tasks = shares.tasks(geometry)
        self.planner.launch(group.name, lowering, arguments, tasks, shares.threads, facts)

    def _on_a_gpu(
        self,
        group: Group,
        problem: schedule.Problem,
        fields: Sequence[Field],
        given: Mapping[Parameter, LaunchArgument],
        totals: Sequence[_Total],
    ) -> None:
        limits, target, geometry = self.limits, self.planner.target, problem.geometry
        assert isinstance(limits, GpuLimits)
        private = [self._accumulator(each, schedule.MOST_IN_A_GROUP, True) for each in totals]
        chosen = schedule.on_a_gpu(problem, private, limits, target.is_export)
        signature = self._signature(group, geometry)
        region, sizes = gpu.Region.of(signature), schedule.region_for(problem, chosen, limits)
        arguments = {**given, **signature.arguments(geometry)}
        arguments.update(zip(region, sizes, strict=True))
        columns, thread_rows, across_bits = sizes
        down = ceiling(geometry.height, thread_rows * (chosen.threads >> across_bits))
        groups = ceiling(geometry.row_length, columns), down, geometry.layers
        held = (
            f"a cache of {chosen.slots}" if chosen.is_tagged else "all" if chosen.slots else "none"
        )
        facts = {"bins": f"{held} in threadgroup memory"}
        # Most links of a union need no search. Their chains are then shortened all at once.
        for each in [chosen._replace(only_hooks=True)] * self.is_union + [chosen]:
            lowering = functools.partial(gpu.lower, signature, fields, each, region, limits)
            self.planner.launch(group.name, lowering, arguments, groups, chosen.threads, facts)
            if each.only_hooks:
                self._flatten(fields[0], given)

    def _flatten(self, forest: Field, given: Mapping[Parameter, LaunchArgument]) -> None:
        lowering = functools.partial(bins.flatten, self._walk(), forest.buffer)
        self._visit("flatten", lowering, given, self.count)

    def _finish(
        self,
        image: Image,
        sources: Sequence[tuple[Accumulator, Image]],
        walk: Walk,
        shares: schedule.CpuShares | None,
    ) -> None:
        fields = [Field(each, Buffer("totals", each.word, "device")) for each, _ in sources]
        result = Buffer(image.name, image.dtype, "device", writable=True)
        arguments: dict[Parameter, LaunchArgument] = {result: image}
        arguments.update((f.buffer, each) for f, (_, each) in zip(fields, sources, strict=True))
        copies = None
        if shares:
            copies = (
                build.variable("copies", walk.bins.dtype),
                build.variable("pitch", walk.bins.dtype),
            )
            arguments.update(zip(copies, (shares.copies, shares.pitch), strict=True))
        lowering = functools.partial(bins.finish, walk, fields, result, copies)
        self._visit("finish", lowering, arguments, self.count)

    def _walk(self, index: DType | None = None) -> Walk:
        index = index or _address_type(self.count)
        count = build.variable("bins", index, bounds=(1, index.limits[1] // 2))
        return Walk.of(count, self.limits, self.planner.target.is_export)

    def _visit(
        self,
        name: str,
        lowering: functools.partial[KernelBody],
        arguments: Mapping[Buffer, LaunchArgument] | Mapping[Parameter, LaunchArgument],
        count: int,
    ) -> None:
        """Launches one of the kernels in `bins`, whose first argument is a `Walk`."""
        walk: Walk = lowering.args[0]
        groups = walk.groups(count)
        threads = walk.threads or min(thread_count(), groups[0])
        given = dict([*arguments.items(), (walk.bins, count)])
        self.planner.launch(f"{self.planner.graph.name}_{name}", lowering, given, groups, threads)


def _address_type(bins: int) -> DType:
    return I64 if int(bins) > _LONGEST_32_BIT else I32


def _part_of(total: _Total, planes: Sequence[in_parts.Part]) -> _Total:
    (op, dtype, first), values = planes[0], tuple(value for _, _, value in planes)
    stage = dataclasses.replace(total.values, dtype=first.dtype, values=values)
    return _Total(total.result, op, stage, dtype)
