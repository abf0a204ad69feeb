"""Cropping, transposing and extending: as views of memory where that will do."""

from tilewise.ir import build
from tilewise.ir.graph import COLUMN, ROW, Image
from tilewise.ir.operations import TRANSPOSED, Reframing
from tilewise.plan.planner import Planner
from tilewise.plan.transpose import copy_across
from tilewise.targets.limits import CpuLimits


def plan_reframing(planner: Planner, operation: Reframing) -> None:
    (image,), (result,) = operation.operands, operation.results
    if operation.how == "extend":
        _extend(planner, image, planner.place(result))
        return
    array = planner.array(image)
    _, strides, _ = placement = planner.placement(array)
    if operation.how == "crop":
        planner.view(result, array, placement.cut_to(planner.shapes(result)))
        return
    is_copied = isinstance(planner.limits, CpuLimits) and abs(strides[COLUMN]) < abs(strides[ROW])
    turned = Image(result.name, result.dtype, result.channels) if is_copied else result
    planner.view(turned, array, placement.permuted(TRANSPOSED))
    if is_copied:  # shuffles do it sooner than its readers' gathers would
        copy_across(planner, turned, planner.place(result), ROW, COLUMN)


def _extend(planner: Planner, image: Image, result: Image) -> None:
    zeros = (build.const(0, result.dtype.arithmetic),) * result.planes
    planner.store([Image("zeros", result.dtype, result.channels, zeros)], [result])
    corner = Image(result.name, result.dtype, result.channels)
    planner.view(corner, result, planner.placement(result).cut_to(planner.shapes(image)))
    planner.store([image], [corner])
