"""Plans cropping, transposing and extending, as views of a buffer where possible."""

from tilewise.ir import build
from tilewise.ir.graph import COLUMN, ROW, Image
from tilewise.ir.operations import TRANSPOSED, Reframing
from tilewise.plan.planner import Planner
from tilewise.plan.transpose import copy_transposed
from tilewise.targets.limits import CpuLimits


def plan_reframing(planner: Planner, operation: Reframing) -> None:
    (image,), (result,) = operation.operands, operation.results
    if operation.how == "extend":
        _extend(planner, image, planner.allocate(result))
        return
    array = planner.materialize(image)
    _, strides, _ = placement = planner.placement(array)
    if operation.how == "crop":
        planner.view(result, array, placement.cut_to(planner.shapes(result)))
        return
    is_copied = isinstance(planner.limits, CpuLimits) and abs(strides[COLUMN]) < abs(strides[ROW])
    view = Image(result.name, result.dtype, result.channels) if is_copied else result
    planner.view(view, array, placement.permuted(TRANSPOSED))
    if is_copied:  # shuffles are quicker than the gathers that its readers would need
        copy_transposed(planner, view, planner.allocate(result), ROW, COLUMN)


def _extend(planner: Planner, image: Image, result: Image) -> None:
    zeros = (build.const(0, result.dtype.arithmetic),) * result.planes
    planner.compute_into([Image("zeros", result.dtype, result.channels, zeros)], [result])
    corner = Image(result.name, result.dtype, result.channels)
    planner.view(corner, result, planner.placement(result).cut_to(planner.shapes(image)))
    planner.compute_into([image], [corner])
