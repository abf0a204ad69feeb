"""An integral image as launches that write it once.

The image is cut into bands of rows. A first pass sums each band's columns, a small scan gives the
sums above each band, and the last pass adds a band's own rows to those and scans along them.
"""

import dataclasses
import math

from tilewise.api.plans import scan
from tilewise.api.plans.chains import Arranged
from tilewise.api.plans.planner import Planner
from tilewise.api.plans.pointwise import room, sink_into, source_from
from tilewise.dtypes import F64
from tilewise.errors import DeviceError
from tilewise.ir.limits import GpuLimits
from tilewise.ir.scans import Integral
from tilewise.ir.stages import AXES, CHANNEL, Shape
from tilewise.lower.scan import Flow
from tilewise.schedule.scan import band_totals


def plan(planner: Planner, integral: Integral) -> None:
    (result,) = integral.results
    grid, rank = planner.shapes.grid(result), planner.graph.rank
    if result.dtype is F64 and not getattr(planner.limits, "has_float64", True):
        raise DeviceError(
            "the integral of a float image is float64, which this device does not have; pass a "
            "float32 image and dtype=np.float32"
        )
    in_bands = rank > 1 and planner.interleave <= planner.limits.most_interleaved
    flow = scan.flow_of(planner, integral, math.prod(grid[:CHANNEL]), in_bands and rank == 2)
    if flow is None:
        return
    *singly, last = AXES[-rank:]
    for axis in singly[: -1 if in_bands else None]:
        partial = planner.temporary("partial", flow.monoid.dtype, result.channels, grid)
        first = Flow(flow.source, flow.monoid, False, *sink_into(partial, flow.source))
        scan.scan_axis(planner, first, grid, axis)
        flow = dataclasses.replace(flow, source=source_from(partial, flow.source))
    if in_bands:
        _in_bands(planner, flow, grid)
    else:
        scan.scan_axis(planner, flow, grid, last)


def _in_bands(planner: Planner, flow: Flow, grid: Shape) -> None:
    geometry = planner.geometry((*flow.whole.inputs, *flow.whole.targets), grid, flow.whole.inputs)
    problem = scan.problem_of(planner, flow, Arranged(geometry, False))._replace(is_integral=True)
    main = scan.choose(planner, flow, problem)
    first = band_totals(problem, main, planner.limits, planner.general)
    pitch = first.division.across * first.division.breadth
    if main.division.across == 1 and not isinstance(planner.limits, GpuLimits):
        # The CPU clears the first band's sums itself.
        length = pitch * geometry.layers * problem.planes
        sums = room(planner, "sums", flow.monoid.dtype, length)
    else:
        sums = scan.carries(planner, flow, geometry, first)
    scan.run(planner, flow, geometry, main, scan.Sums(sums, pitch * geometry.layers, pitch))
