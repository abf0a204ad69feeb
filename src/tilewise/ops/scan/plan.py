"""A scan as launches: one, or totals, their own scan, and then the scan that starts from them.

An integral image as launches that write it once.

The image is cut into bands of rows. A first pass sums each band's columns, a small scan gives the
sums above each band, and the last pass adds a band's own rows to those and scans along them.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.dtypes import BOOL, F32, F64, I32, I64, U32
from tilewise.errors import DeviceError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import AXES, CHANNEL, COLUMN, ROW, Image, Shape
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Buffer
from tilewise.ir.monoids import Monoid, built_in
from tilewise.ir.operations import Integral, Scan
from tilewise.lower.signature import Signature
from tilewise.ops.scan import cpu, gpu, gpu_totals
from tilewise.ops.scan import schedule as schedules
from tilewise.ops.scan.common import Flow, ScanParameters
from tilewise.ops.scan.schedule import Choice, Problem, band_totals
from tilewise.plan.merge_axes import Arranged, arrange
from tilewise.plan.placements import Placement
from tilewise.plan.planner import Planner
from tilewise.plan.pointwise import (
    epilogue_storing,
    flat_temporary,
    is_placed,
    is_pointwise,
    line,
    prologue_reading,
    variables_for,
    variant_for,
)
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule.bindings import usage_of_arrays
from tilewise.schedule.geometry import Geometry
from tilewise.schedule.groups import Group
from tilewise.targets.limits import CpuLimits, GpuLimits

_LINKS = {
    "none": "each is scanned from start to end",
    "totals": "only their totals are kept",
    "carried": "each starts from the totals before it",
    "look back": "each collects the totals before it, in the same launch",
}


class Sums(NamedTuple):
    """For an integral: the columns' sums above each band, and the strides of bands and layers."""

    array: Image
    band_stride: int
    layer_stride: int


def plan_scan(planner: Planner, scan: Scan) -> None:
    grid = planner.shapes.grid(scan.results[0])
    keeps_axes = (
        scan.axis in (ROW, COLUMN) and planner.interleave <= planner.limits.most_interleaved
    )
    if flow := flow_of(planner, scan, grid[scan.axis], keeps_axes):
        flow = dataclasses.replace(flow, exclusive=scan.exclusive)
        scan_axis(planner, flow, grid, scan.axis)


def flow_of(
    planner: Planner, operation: Scan | Integral, count: int, keeps_axes: bool
) -> Flow | None:
    """None if it is empty. Work that needs positions joins it only if it `keeps_axes`."""
    (operand,), (result,) = operation.operands, operation.results
    grid = planner.shapes.grid(result)
    if 0 in grid:
        planner.place(result)
        return None

    can_join = functools.partial(is_pointwise, may_be_placed=keeps_axes)
    left = planner.budget.less(usage_of_arrays(read=1, written=1))  # for the totals of pieces
    image = operand if can_join(planner.remainder(operand)) else planner.array(operand)
    source = planner.group([image], grid, budget=left.less(usage_of_arrays(written=1)), direct=True)
    variables = variables_for(result)
    monoid = _quickest(planner, operation.monoid, source.phases[0].values, count)
    epilogue = planner.epilogue(result, variables, can_join, left.after(source))
    return Flow(source, monoid, False, epilogue, variables)


def _quickest(planner: Planner, monoid: Monoid, values: Sequence[Expr], count: int) -> Monoid:
    """One that gives the same results as `monoid`, or closer ones, for up to `count` `values`."""
    planes, on_the_cpu = len(monoid.identity), isinstance(planner.limits, CpuLimits)
    if monoid.dtype is BOOL:  # which memory cannot hold
        left, right = (tuple(build.variable(n, I32) for _ in values) for n in ("left", "right"))
        combined = monoid(*([build.cast(each, BOOL) for each in side] for side in (left, right)))
        as_numbers = (
            tuple(build.cast(e, I32) for e in each) for each in (combined, monoid.identity)
        )
        return Monoid(monoid.name, left, right, *as_numbers)
    if monoid.name == "sum" and monoid.dtype is F32 and on_the_cpu:  # memory is slower still
        return built_in("sum", F64, planes)
    if monoid.name == "sum" and monoid.dtype.is_integer and not planner.target.is_export:
        fits = all(U32.holds((v.bounds[0], count * v.bounds[1])) for v in values)
        return built_in("sum", U32, planes) if fits else monoid
    return monoid


def scan_axis(planner: Planner, flow: Flow, grid: Shape, axis: int) -> None:
    arrays = (*flow.whole.inputs, *flow.whole.targets)
    if is_placed(flow.whole.outputs):
        scan_arranged(
            planner, flow, Arranged(planner.geometry(arrays, grid, flow.whole.inputs), axis == ROW)
        )
    else:
        placed = {each: planner.placement(each) for each in arrays}
        scan_arranged(planner, _in_a_plane(flow), arrange(grid, axis, placed, planner.limits))


def _in_a_plane(flow: Flow) -> Flow:
    source, epilogue = (
        each and dataclasses.replace(each, rank=2) for each in (flow.source, flow.epilogue)
    )
    assert source is not None
    return dataclasses.replace(flow, source=source, epilogue=epilogue)


def problem_of(planner: Planner, flow: Flow, arranged: Arranged) -> Problem:
    patterns = variant_for(planner, flow.whole, arranged.geometry).patterns[
        len(flow.whole.inputs) :
    ]
    planes, size = len(flow.monoid.identity), flow.monoid.dtype.size
    aligned = all(pattern.aligned for pattern in patterns)
    stored = max(each.dtype.size for each in flow.whole.targets)
    geometry, down, joined = arranged
    return Problem(geometry, down, planes, size, aligned, joined, stored_size=stored)


def choose(planner: Planner, flow: Flow, problem: Problem, is_small: bool = False) -> Choice:
    limits = planner.limits
    if isinstance(limits, CpuLimits):
        return schedules.on_the_cpu(problem, limits, 1 if is_small else thread_count())
    usual = schedules.on_a_gpu(problem, limits, planner.target.is_export, is_small)
    others = functools.partial(
        schedules.gpu_alternatives, problem, usual, limits, flow.monoid.is_exact, is_small
    )
    return planner.choices.choose("scan", usual, others, Choice.in_words)


def scan_arranged(planner: Planner, flow: Flow, arranged: Arranged, is_small: bool = False) -> None:
    choice = choose(planner, flow, problem_of(planner, flow, arranged), is_small)
    is_joined = arranged.joined and choice.schedule.segmented
    run(planner, flow, arranged.joined if is_joined else arranged.geometry, choice)  # type: ignore[arg-type]


def run(
    planner: Planner, flow: Flow, geometry: Geometry, choice: Choice, above: Sums | None = None
) -> None:
    schedule, division, _ = choice
    links = None
    if schedule.link == "carried":
        first = choice._replace(schedule=schedule._replace(link="totals"))
        links = carries(planner, flow, geometry, first, above, is_small=True)
    elif schedule.link == "look back":
        values = _side_by_side(geometry, choice) * len(flow.monoid.identity)
        size = flow.monoid.dtype.size
        links = _zeros(
            planner, gpu_totals.words_needed(division.pieces, schedule.along, values, size)
        )
    _launch(planner, flow, geometry, choice, links, above)


def _side_by_side(geometry: Geometry, choice: Choice) -> int:
    """The totals of one plane of one piece."""
    schedule, division, _ = choice
    return division.chains * division.breadth * (1 if schedule.down else geometry.interleave)


def _zeros(planner: Planner, length: int) -> Image:
    array, zero = flat_temporary(planner, "mailboxes", U32, length), build.const(0, U32)
    group = Group("clear", 1, (Image("zero", U32, None, (zero,)),), (array,), {})
    planner.run(group, line(planner, length))
    return array


def carries(
    planner: Planner,
    flow: Flow,
    geometry: Geometry,
    first: Choice,
    above: Sums | None = None,
    is_small: bool = False,
) -> Image:
    """For each piece, the total of those before it. `first` is the pass that finds their totals."""
    monoid, planes = flow.monoid, len(flow.monoid.identity)
    pieces, columns = first.division.pieces, _side_by_side(geometry, first)
    shape, placed = (1, pieces, columns, planes), {}
    for name in ("totals", "carries"):
        array = Image(name, monoid.dtype, planes if planes > 1 else None)
        planner.alias(array, flat_temporary(planner, name, monoid.dtype, math.prod(shape)))
        placed[array] = Placement.of(shape, (0, columns, 1, pieces * columns))
    totals, scanned = placed
    _launch(planner, Flow(flow.source, monoid), geometry, first, totals, above)
    like = dataclasses.replace(flow.source, name=f"{flow.source.name}_carries")
    inner = Flow(prologue_reading(totals, like), monoid, True, *epilogue_storing(scanned, like))
    arranged = arrange((*shape[:3], 1), ROW, placed, planner.limits)
    scan_arranged(planner, _in_a_plane(inner), arranged, is_small)
    return scanned


def _launch(
    planner: Planner,
    flow: Flow,
    geometry: Geometry,
    choice: Choice,
    links: Image | None,
    above: Sums | None,
) -> None:
    schedule, division, threads = choice
    on_the_cpu, link = isinstance(planner.limits, CpuLimits), schedule.link
    variant = variant_for(planner, flow.whole, geometry)
    arrays = [each for each in (links, above and above.array) if each]
    if not planner.target.is_export and any(planner.length_of(a) >> 30 for a in arrays):
        variant = variant._replace(index_type=I64)
    signature = Signature(flow.whole, variant)
    uses = {"writable": link != "carried", "atomic": link == "look back"}
    parameters = ScanParameters.of(
        signature,
        Buffer(links.name, links.dtype, "device", **uses) if links else None,
        Buffer("above", above.array.dtype, "device", writable=on_the_cpu) if above else None,
    )
    arguments = signature.arguments(geometry)
    arguments.update(zip(parameters.division, division, strict=True))  # type: ignore[arg-type]
    if links and parameters.links:
        arguments[parameters.links] = links
    if above and parameters.above:
        arguments.update(zip(parameters.above, above, strict=True))
    if on_the_cpu:
        lower, groups = cpu.lower, (ceiling(division.chains, division.share), division.pieces, 1)
    else:
        lower, groups = gpu.lower, (ceiling(division.chains, schedule.side) * division.pieces, 1, 1)
    name = flow.source.name + "_totals" * (link == "totals")
    way = "down columns" if schedule.down else "along rows"
    facts = {
        "scan": f"{way}{', laid end to end' * schedule.segmented}, in {flow.monoid.dtype}",
        "pieces": f"{division.pieces:,} of {division.span:,} positions; {_LINKS[link]}",
    }
    lowering = functools.partial(lower, flow, schedule, parameters)
    planner.launch(name, lowering, arguments, groups, threads, facts)


def plan_integral(planner: Planner, integral: Integral) -> None:
    (result,) = integral.results
    grid, rank = planner.shapes.grid(result), planner.graph.rank
    if result.dtype is F64 and not getattr(planner.limits, "has_float64", True):
        raise DeviceError(
            "the integral of a float image is float64, which this device does not have; pass a "
            "float32 image and dtype=np.float32"
        )
    in_bands = rank > 1 and planner.interleave <= planner.limits.most_interleaved
    flow = flow_of(planner, integral, math.prod(grid[:CHANNEL]), in_bands and rank == 2)
    if flow is None:
        return
    *singly, last = AXES[-rank:]
    for axis in singly[: -1 if in_bands else None]:
        partial = planner.temporary("partial", flow.monoid.dtype, result.channels, grid)
        first = Flow(flow.source, flow.monoid, False, *epilogue_storing(partial, flow.source))
        scan_axis(planner, first, grid, axis)
        flow = dataclasses.replace(flow, source=prologue_reading(partial, flow.source))
    if in_bands:
        _in_bands(planner, flow, grid)
    else:
        scan_axis(planner, flow, grid, last)


def _in_bands(planner: Planner, flow: Flow, grid: Shape) -> None:
    geometry = planner.geometry((*flow.whole.inputs, *flow.whole.targets), grid, flow.whole.inputs)
    problem = problem_of(planner, flow, Arranged(geometry, False))._replace(is_integral=True)
    main = choose(planner, flow, problem)
    first = band_totals(problem, main, planner.limits, planner.target.is_export)
    pitch = first.division.across * first.division.breadth
    if main.division.across == 1 and not isinstance(planner.limits, GpuLimits):
        # The CPU clears the first band's sums itself.
        length = pitch * geometry.layers * problem.planes
        sums = flat_temporary(planner, "sums", flow.monoid.dtype, length)
    else:
        sums = carries(planner, flow, geometry, first)
    run(planner, flow, geometry, main, Sums(sums, pitch * geometry.layers, pitch))
