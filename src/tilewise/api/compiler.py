"""The passes, in order.

`specialize` traces a stage graph. `plans.planner` orders its operations, fuses its stages into
groups, and schedules each. A step then lowers to a kernel, is printed as source, and is loaded.
"""

from tilewise.api import remembered
from tilewise.api.keywords import Request
from tilewise.api.plans.planner import Planner
from tilewise.api.plans.steps import Plan
from tilewise.api.plans.transposing import straighten_inputs
from tilewise.api.specialize import Specialization
from tilewise.ir.limits import Limits


def plan(made: Specialization, limits: Limits, request: Request = None) -> Plan:
    def with_schedule(wanted: Request) -> Plan:
        planner = Planner(made.traced.graph, made.placements, made.shapes(), limits, wanted)
        straighten_inputs(planner)
        return planner.plan()

    planned = with_schedule(request)
    tuned = remembered.tuned(planned.key) if request is None else None
    return with_schedule(tuned) if tuned else planned
