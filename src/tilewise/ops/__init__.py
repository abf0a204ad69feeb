"""The operations that no stencil can do, each in a folder of its own.

| file | job |
| --- | --- |
| `trace.py` | Checks the user's arguments, and adds a node of `ir/operations.py` to the graph. |
| `plan.py` | Turns that node into launches, through the `Planner`. |
| `schedule.py` | Chooses the tiles and threads of those launches. |
| `cpu.py`, `gpu.py` | Lower a launch to statements. `common.py` has what the two share. |

A long file has a second part, such as `scan/gpu_totals.py`. No operation imports another.
"""

from collections.abc import Mapping

from tilewise.ir import operations
from tilewise.ir.graph import Graph, Image, Operation
from tilewise.ir.shapes import Shapes
from tilewise.plan import choices
from tilewise.plan.placements import Placement
from tilewise.plan.planner import Planner
from tilewise.plan.steps import Plan
from tilewise.plan.target import Target
from tilewise.plan.transpose import make_inputs_row_major
from tilewise.schedule.schedules import Request


def _plan_operation(planner: Planner, operation: Operation) -> None:
    """Adds an operation's launches. Its code is imported here, since most programs use few."""
    match operation:
        case operations.Reduction():
            from tilewise.ops.reduce.plan import plan_reduction

            plan_reduction(planner, operation)
        case operations.Scatter():
            from tilewise.ops.scatter.plan import plan_scatter

            plan_scatter(planner, operation)
        case operations.Scan():
            from tilewise.ops.scan.plan import plan_scan

            plan_scan(planner, operation)
        case operations.Integral():
            from tilewise.ops.scan.plan import plan_integral

            plan_integral(planner, operation)
        case operations.Sweep():
            from tilewise.ops.sweep.plan import plan_sweep

            plan_sweep(planner, operation)
        case operations.Backtrack():
            from tilewise.ops.sweep.plan import plan_backtrack

            plan_backtrack(planner, operation)
        case operations.Iteration():
            from tilewise.ops.iterate.plan import plan_iteration

            plan_iteration(planner, operation)
        case operations.Product():
            from tilewise.ops.matmul.plan import plan_product

            plan_product(planner, operation)
        case operations.StateUpdate():
            from tilewise.ops.state.plan import plan_state_update

            plan_state_update(planner, operation)
        case operations.TileMap():
            from tilewise.ops.tile_map.plan import plan_tile_map

            plan_tile_map(planner, operation)
        case operations.Correlation():
            from tilewise.ops.correlation.plan import plan_correlation

            plan_correlation(planner, operation)
        case _:
            raise NotImplementedError(f"{type(operation).__name__} has no plan")


def _planner_of(graph: Graph) -> type[Planner]:
    if not graph.domains and not graph.any_shapes:
        return Planner
    from tilewise.plan.sizes import SizePlanner

    return SizePlanner


def plan_graph(
    graph: Graph,
    arrays: Mapping[Image, Placement],
    shapes: Shapes,
    target: Target,
    request: Request,
) -> Plan:
    """Plans a call. Unless a schedule is requested, it takes any that `tw.tune` has saved."""

    def with_schedule(wanted: Request) -> Plan:
        planner = _planner_of(graph)(graph, arrays, shapes.copy(), target, wanted, _plan_operation)
        make_inputs_row_major(planner)
        return planner.plan()

    planned = with_schedule(request)
    tuned = choices.tuned(planned.key) if request is None and not target.is_export else None
    return with_schedule(tuned) if tuned else planned
