"""The operations that no stencil can do, each in a folder of its own.

| file | job |
| --- | --- |
| `trace.py` | Checks the user's arguments, and adds a node of `ir/operations.py` to the graph. |
| `plan.py` | Turns that node into launches, through the `Planner`. |
| `schedule.py` | Chooses the tiles and threads of those launches. |
| `cpu.py`, `gpu.py` | Lower a launch to statements. `common.py` has what the two share. |

A long file has a second part, such as `scan/gpu_totals.py`. No operation imports another.
"""

from typing import TYPE_CHECKING

from tilewise.ir import operations
from tilewise.ir.graph import Operation

if TYPE_CHECKING:
    from tilewise.plan.planner import Planner


def plan_operation(planner: "Planner", operation: Operation) -> None:
    """Adds an operation's launches. Its code is imported here, since most programs use few."""
    match operation:
        case operations.Reduction():
            from tilewise.ops.reduce.plan import plan_reduction

            plan_reduction(planner, operation)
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
        case operations.Reframing():
            from tilewise.ops.reshape.plan import plan_reframing

            plan_reframing(planner, operation)
        case _:
            raise NotImplementedError(f"{type(operation).__name__} has no plan")
