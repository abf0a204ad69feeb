"""Cropping and transposing, which only rename memory; and extending, which copies."""

from tilewise.api.plans.placements import Placement
from tilewise.api.plans.planner import Planner
from tilewise.ir import build
from tilewise.ir.frames import Reframing, transposed
from tilewise.ir.stages import Image


def plan(planner: Planner, operation: Reframing) -> None:
    (image,), (result,) = operation.operands, operation.results
    if operation.how == "extend":
        _extend(planner, image, planner.place(result))
        return
    array = planner.array(image)
    shape, strides, skew = placement = planner.placement(array)
    if operation.how == "transpose":
        planner.view(result, array, Placement(transposed(shape), transposed(strides), skew))
    else:
        planner.view(result, array, placement.cut_to(planner.shapes(result)))


def _extend(planner: Planner, image: Image, result: Image) -> None:
    zeros = (build.const(0, result.dtype.arithmetic),) * result.planes
    planner.store([Image("zeros", result.dtype, result.channels, zeros)], [result])
    corner = Image(result.name, result.dtype, result.channels)
    planner.view(corner, result, planner.placement(result).cut_to(planner.shapes(image)))
    planner.store([image], [corner])
