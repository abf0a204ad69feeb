"""Plans scans and integral images.

A scan is one launch, with decoupled look-back if it is cut into pieces. Where threadgroups may not
wait for each other, it is reduce-then-scan: the pieces' totals, a scan of those, and a scan that
starts from them.

An integral image is cut into bands of rows, and written once. A first pass sums each band's
columns, a small scan gives the sums above each band, and the last pass adds a band's own rows to
those and scans along them.

An export takes the same steps with the simpler kernels of `plain.py`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.dtypes import BOOL, F32, F64, I64, U32
from tilewise.errors import DeviceError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import AXES, CHANNEL, COLUMN, ROW, Image, Shape
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Buffer
from tilewise.ir.monoids import Monoid, built_in
from tilewise.ir.operations import Integral, Scan
from tilewise.lower.builder import KernelBody
from tilewise.lower.signature import Signature
from tilewise.ops.scan import cpu, gpu, gpu_totals, plain, plain_schedule, schedule
from tilewise.ops.scan.common import FusedScan, ScanParameters
from tilewise.ops.scan.plain_schedule import PlainSchedule
from tilewise.ops.scan.schedule import ScanConfig, ScanProblem
from tilewise.plan.materialize import (
    epilogue_storing,
    is_pointwise,
    prologue_reading,
    uses_positions,
    variables_for,
)
from tilewise.plan.placements import Arranged, Placement, arrange
from tilewise.plan.planner import Planner
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule.bindings import usage_of_arrays
from tilewise.schedule.geometry import Geometry
from tilewise.schedule.groups import Group
from tilewise.schedule.reductions import lanes_of, on_integers
from tilewise.targets.limits import CpuLimits, GpuLimits

_LINKS = {
    "none": "each is scanned from start to end",
    "totals": "only their totals are kept",
    "carried": "each starts from the totals before it",
    "look back": "each collects the totals before it, in the same launch",
}


class _SumsArray(NamedTuple):
    """An integral's column sums above each band, and the strides of bands and layers."""

    array: Image
    band_stride: int
    layer_stride: int


def plan_scan(planner: Planner, operation: Scan) -> None:
    grid = planner.shapes.grid(operation.results[0])
    keeps_axes = operation.axis in (ROW, COLUMN) and _channels_interleave(planner)
    if scan := _fused_scan(planner, operation, grid[operation.axis], keeps_axes):
        scan = dataclasses.replace(scan, exclusive=operation.exclusive)
        _scan_axis(planner, scan, grid, operation.axis)


def _channels_interleave(planner: Planner) -> bool:
    return planner.interleave <= planner.limits.most_interleaved


def _fused_scan(
    planner: Planner, operation: Scan | Integral, count: int, keeps_axes: bool
) -> FusedScan | None:
    """Fuses the prologue and epilogue, or returns None if the result is empty.

    Work that uses positions is fused only if the kernel `keeps_axes`.
    """
    (operand,), (result,) = operation.operands, operation.results
    grid = planner.shapes.grid(result)
    if 0 in grid:
        planner.allocate(result)
        return None

    can_fuse = functools.partial(is_pointwise, may_use_positions=keeps_axes)
    budget = planner.budget.less(usage_of_arrays(read=1, written=1))  # for the totals of pieces
    image = operand if can_fuse(planner.remaining_work(operand)) else planner.materialize(operand)
    for_loads = budget.less(usage_of_arrays(written=1))
    prologue = planner.fuse([image], grid, budget=for_loads, single_phase=True)
    variables = variables_for(result)
    monoid = _quickest(planner, operation.monoid, prologue.phases[0].values, count)
    epilogue = planner.fuse_epilogue(result, variables, can_fuse, budget.after(prologue))
    return FusedScan(prologue, monoid, False, epilogue, variables)


def _quickest(planner: Planner, monoid: Monoid, values: Sequence[Expr], count: int) -> Monoid:
    """Returns a monoid that is as exact as `monoid` for up to `count` of `values`, but quicker."""
    planes, is_cpu = len(monoid.identity), isinstance(planner.limits, CpuLimits)
    if monoid.dtype is BOOL:
        return on_integers(monoid)
    if monoid.name == "sum" and monoid.dtype is F32 and is_cpu:  # memory is slower than float64
        return built_in("sum", F64, planes)
    if monoid.name == "sum" and monoid.dtype.is_integer:
        if planner.target.is_export:  # any count may come, and unsigned sums wrap without casts
            return built_in("sum", monoid.dtype.unsigned, planes)
        fits = all(U32.holds((v.bounds[0], count * v.bounds[1])) for v in values)
        return built_in("sum", U32, planes) if fits else monoid
    return monoid


def _scan_axis(planner: Planner, scan: FusedScan, grid: Shape, axis: int) -> None:
    arrays = (*scan.whole.inputs, *scan.whole.destinations)
    if uses_positions(scan.whole.outputs):
        arranged = Arranged(planner.geometry(arrays, grid, scan.whole.inputs), axis == ROW)
        _scan_arranged(planner, scan, arranged)
    else:
        placed = planner.placements(arrays)
        _scan_arranged(planner, _in_a_plane(scan), arrange(grid, axis, placed, planner.limits))


def _in_a_plane(scan: FusedScan) -> FusedScan:
    prologue, epilogue = (
        each and dataclasses.replace(each, rank=2) for each in (scan.prologue, scan.epilogue)
    )
    assert prologue is not None
    return dataclasses.replace(scan, prologue=prologue, epilogue=epilogue)


def _problem_of(planner: Planner, scan: FusedScan, arranged: Arranged) -> ScanProblem:
    variant = planner.target.variant(scan.whole, arranged.geometry)
    planes, size = len(scan.monoid.identity), scan.monoid.dtype.size
    aligned = all(pattern.aligned for pattern in variant.patterns[len(scan.whole.inputs) :])
    stored = max(each.dtype.size for each in scan.whole.destinations)
    geometry, down, joined = arranged
    return ScanProblem(geometry, down, planes, size, aligned, joined, stored_size=stored)


def _choose(
    planner: Planner, scan: FusedScan, problem: ScanProblem, is_small: bool = False
) -> ScanConfig:
    limits = planner.limits
    if isinstance(limits, CpuLimits):
        return schedule.on_the_cpu(problem, limits, 1 if is_small else thread_count())
    usual = schedule.on_a_gpu(problem, limits, is_small)
    others = functools.partial(
        schedule.gpu_alternatives, problem, usual, limits, scan.monoid.is_exact, is_small
    )
    return planner.choices.choose("scan", usual, others, ScanConfig.in_words)


def _scan_arranged(
    planner: Planner, scan: FusedScan, arranged: Arranged, is_small: bool = False
) -> None:
    if planner.target.is_export:
        _export_scan(planner, scan, arranged)
        return
    config = _choose(planner, scan, _problem_of(planner, scan, arranged), is_small)
    joined = arranged.joined if config.schedule.segmented else None
    _launch_linked(planner, scan, joined or arranged.geometry, config)


def _launch_linked(
    planner: Planner,
    scan: FusedScan,
    geometry: Geometry,
    config: ScanConfig,
    above: _SumsArray | None = None,
) -> None:
    kernel, division, _ = config
    links = None
    if kernel.link == "carried":
        first = config._replace(schedule=kernel._replace(link="totals"))
        links = _carries(planner, scan, geometry, first, above, is_small=True)
    elif kernel.link == "look back":
        values = _side_by_side(geometry, config) * len(scan.monoid.identity)
        size = scan.monoid.dtype.size
        words = gpu_totals.words_needed(division.pieces, kernel.along, values, size)
        links = _zeros(planner, words)
    _launch(planner, scan, geometry, config, links, above)


def _side_by_side(geometry: Geometry, config: ScanConfig) -> int:
    """The number of totals in one plane of one piece."""
    kernel, division, _ = config
    return division.chains * division.breadth * (1 if kernel.down else geometry.interleave)


def _zeros(planner: Planner, length: int) -> Image:
    array, zero = planner.flat_temporary("mailboxes", U32, length), build.const(0, U32)
    group = Group("clear", 1, (Image("zero", U32, None, (zero,)),), (array,), {})
    planner.launch_group(group, planner.flat_grid(length))
    return array


def _carries(
    planner: Planner,
    scan: FusedScan,
    geometry: Geometry,
    first: ScanConfig,
    above: _SumsArray | None = None,
    is_small: bool = False,
) -> Image:
    """Plans the total before each piece, for reduce-then-scan. `first` is the reducing pass."""
    reducing = FusedScan(scan.prologue, scan.monoid)
    size = first.division.pieces, _side_by_side(geometry, first)

    def fill(totals: Image) -> None:
        _launch(planner, reducing, geometry, first, totals, above)

    return _scanned_totals(planner, reducing, size, fill, is_small)


def _scanned_totals(
    planner: Planner,
    scan: FusedScan,
    size: tuple[int, int],
    fill: Callable[[Image], None],
    is_small: bool = False,
) -> Image:
    """Has `fill` plan totals, with a row for each piece, and returns those before each piece."""
    monoid, planes, (pieces, columns) = scan.monoid, len(scan.monoid.identity), size
    shape, placed = (1, pieces, columns, planes), {}
    for name in ("totals", "carries"):
        array = Image(name, monoid.dtype, planes if planes > 1 else None)
        planner.alias(array, planner.flat_temporary(name, monoid.dtype, math.prod(shape)))
        placed[array] = Placement.of(shape, (0, columns, 1, pieces * columns))
    totals, scanned = placed
    fill(totals)
    like = dataclasses.replace(scan.prologue, name=f"{scan.prologue.name}_carries")
    prologue = prologue_reading(totals, like)
    inner = FusedScan(prologue, monoid, True, *epilogue_storing(scanned, like))
    arranged = arrange((*shape[:3], 1), ROW, placed, planner.limits)
    _scan_arranged(planner, _in_a_plane(inner), arranged, is_small)
    return scanned


def _launch(
    planner: Planner,
    scan: FusedScan,
    geometry: Geometry,
    config: ScanConfig,
    links: Image | None,
    above: _SumsArray | None,
) -> None:
    kernel, division, threads = config
    is_cpu, link = isinstance(planner.limits, CpuLimits), kernel.link
    variant = planner.target.variant(scan.whole, geometry)
    arrays = [each for each in (links, above and above.array) if each]
    if any(planner.length_of(a) >> 30 for a in arrays):
        variant = variant._replace(index_type=I64)
    signature = Signature(scan.whole, variant)
    uses = {"writable": link != "carried", "atomic": link == "look back"}
    parameters = ScanParameters.of(
        signature,
        Buffer(links.name, links.dtype, "device", **uses) if links else None,
        Buffer("above", above.array.dtype, "device", writable=is_cpu) if above else None,
    )
    arguments = signature.arguments(geometry)
    arguments.update(zip(parameters.division, division, strict=True))  # type: ignore[arg-type]
    if links and parameters.links:
        arguments[parameters.links] = links
    if above and parameters.above:
        arguments.update(zip(parameters.above, above, strict=True))
    if is_cpu:
        lower, groups = cpu.lower, (ceiling(division.chains, division.share), division.pieces, 1)
    else:
        lower, groups = gpu.lower, (ceiling(division.chains, kernel.side) * division.pieces, 1, 1)
    name = scan.prologue.name + "_totals" * (link == "totals")
    direction = "down columns" if kernel.down else "along rows"
    facts = {
        "scan": f"{direction}{', laid end to end' * kernel.segmented}, in {scan.monoid.dtype}",
        "pieces": f"{division.pieces:,} of {division.span:,} positions; {_LINKS[link]}",
    }
    lowering = functools.partial(lower, scan, kernel, parameters)
    planner.launch(name, lowering, arguments, groups, threads, facts)


def plan_integral(planner: Planner, integral: Integral) -> None:
    (result,) = integral.results
    grid, rank = planner.shapes.grid(result), planner.graph.rank
    if result.dtype is F64 and not getattr(planner.limits, "has_float64", True):
        raise DeviceError(
            "the integral of a float image is float64, which this device does not have; pass a "
            "float32 image and dtype=np.float32"
        )
    in_bands = rank > 1 and _channels_interleave(planner)
    scan = _fused_scan(planner, integral, math.prod(grid[:CHANNEL]), in_bands and rank == 2)
    if scan is None:
        return
    *singly, last = AXES[-rank:]
    for axis in singly[: -1 if in_bands else None]:
        partial = planner.temporary("partial", scan.monoid.dtype, result.channels, grid)
        storing = epilogue_storing(partial, scan.prologue)
        _scan_axis(planner, FusedScan(scan.prologue, scan.monoid, False, *storing), grid, axis)
        scan = dataclasses.replace(scan, prologue=prologue_reading(partial, scan.prologue))
    if in_bands:
        _in_bands(planner, scan, grid)
    else:
        _scan_axis(planner, scan, grid, last)


def _in_bands(planner: Planner, scan: FusedScan, grid: Shape) -> None:
    geometry = planner.geometry(
        (*scan.whole.inputs, *scan.whole.destinations), grid, scan.whole.inputs
    )
    if planner.target.is_export:
        _export_integral(planner, scan, geometry)
        return
    problem = _problem_of(planner, scan, Arranged(geometry, False))._replace(is_integral=True)
    main = _choose(planner, scan, problem)
    first = schedule.band_totals(problem, main, planner.limits)
    pitch = first.division.across * first.division.breadth
    if main.division.across == 1 and not isinstance(planner.limits, GpuLimits):
        # The CPU clears the first band's sums itself.
        length = pitch * geometry.layers * problem.planes
        sums = planner.flat_temporary("sums", scan.monoid.dtype, length)
    else:
        sums = _carries(planner, scan, geometry, first)
    _launch_linked(planner, scan, geometry, main, _SumsArray(sums, pitch * geometry.layers, pitch))


def _export_scan(planner: Planner, scan: FusedScan, arranged: Arranged) -> None:
    geometry, down, _ = arranged
    assert isinstance(planner.limits, GpuLimits)
    kernel = plain_schedule.for_a_scan(geometry, down, scan.monoid, planner.limits)
    chains, totals = plain_schedule.chains_of(geometry, down), None
    pieces = kernel.pieces(geometry.height if down else geometry.width)
    groups = (pieces, 1, 1) if kernel.is_alone else (ceiling(chains, kernel.side), pieces, 1)
    if kernel.most_pieces > 1:
        length = pieces * chains * geometry.interleave * len(scan.monoid.identity)
        totals = planner.flat_temporary("totals", scan.monoid.dtype, length)
        reducing = FusedScan(scan.prologue, scan.monoid)
        _export(planner, plain.lower_totals, reducing, geometry, kernel, groups, totals)
    _export(planner, plain.lower_scan, scan, geometry, kernel, groups, totals)


def _export_integral(planner: Planner, scan: FusedScan, geometry: Geometry) -> None:
    assert isinstance(planner.limits, GpuLimits)
    first, last = plain_schedule.for_an_integral(geometry, scan.monoid, planner.limits)
    bands, columns = first.pieces(geometry.height), plain_schedule.chains_of(geometry, True)
    reducing, groups = (
        FusedScan(scan.prologue, scan.monoid),
        (ceiling(columns, first.side), bands, 1),
    )
    fill = functools.partial(
        _export, planner, plain.lower_totals, reducing, geometry, first, groups
    )
    # Sums keep channels apart, so the totals' channels are so many more columns.
    singly = FusedScan(scan.prologue, built_in("sum", scan.monoid.dtype, 1))
    size = bands, columns * geometry.interleave * len(scan.monoid.identity)
    above = _scanned_totals(planner, singly, size, fill)
    groups = bands * geometry.layers, 1, 1
    _export(planner, plain.lower_integral, scan, geometry, last, groups, above)


def _export(
    planner: Planner,
    lower: Callable[[plain.PlainScan], KernelBody],
    scan: FusedScan,
    geometry: Geometry,
    kernel: PlainSchedule,
    groups: tuple[int, int, int],
    totals: Image | None,
) -> None:
    """Launches one of an export's kernels. One without an epilogue writes the `totals`."""
    assert isinstance(planner.limits, GpuLimits)
    signature = Signature(scan.whole, planner.target.plain_variant(scan.whole, geometry))
    (layers,), buffer = signature.counts("layers"), None
    arguments = {**signature.arguments(geometry), layers: geometry.layers}
    if totals:
        lanes = lanes_of(totals.dtype, len(scan.monoid.identity) * geometry.interleave)
        lanes = 1 if lanes == 3 else lanes  # a vector of three would take the space of four
        buffer = Buffer(
            totals.name, totals.dtype, "device", writable=not scan.epilogue, lanes=lanes
        )
        arguments[buffer] = totals
    parameters = plain.PlainParameters(signature, layers, buffer)
    lowering = functools.partial(lower, plain.PlainScan(scan, kernel, parameters, planner.limits))
    name = scan.prologue.name + "_totals" * (not scan.epilogue)
    planner.launch(name, lowering, arguments, groups, kernel.along * kernel.side)
