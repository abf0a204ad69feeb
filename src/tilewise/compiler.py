"""The passes, in order.

`specialize` traces a stage graph. `plans.planner` orders its operations, fuses its stages into
groups, and schedules each. A step then lowers to a kernel, is printed as source, and is loaded.
"""

from collections.abc import Mapping

from tilewise.ir.graph import Graph, Image
from tilewise.ir.shapes import Shapes
from tilewise.ops import plan_operation
from tilewise.plan import choices
from tilewise.plan.placements import Placement
from tilewise.plan.planner import Planner
from tilewise.plan.steps import Plan
from tilewise.plan.target import Target
from tilewise.plan.transpose import straighten_inputs
from tilewise.schedule.schedules import Request


def plan(
    graph: Graph,
    arrays: Mapping[Image, Placement],
    shapes: Shapes,
    target: Target,
    request: Request,
) -> Plan:
    def with_schedule(wanted: Request) -> Plan:
        planner = Planner(graph, arrays, shapes.copy(), target, wanted, plan_operation)
        straighten_inputs(planner)
        return planner.plan()

    planned = with_schedule(request)
    tuned = choices.tuned(planned.key) if request is None and not target.is_export else None
    return with_schedule(tuned) if tuned else planned
