"""The pointwise work that joins a scan's or a product's kernel, and the arrays between kernels."""

from collections.abc import Iterable

from tilewise.dtypes import DType
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN, Image, Shape, copy_of
from tilewise.ir.shapes import changed
from tilewise.ir.traverse import walk
from tilewise.plan.planner import Planner
from tilewise.schedule.geometry import Geometry, Variant
from tilewise.schedule.groups import Group
from tilewise.schedule.halos import stages_behind


def is_placed(images: Iterable[Image]) -> bool:
    """Whether they depend on which axis is which."""
    nodes = walk(value for image in images for value in image.values)
    return any(each.op in ("position", "extent") for each in nodes)


def is_pointwise(image: Image, may_be_placed: bool = False) -> bool:
    stages = stages_behind([image])
    reads = (read for each in stages.values() for read in each)
    return not any(read.attr.border for read in reads) and (may_be_placed or not is_placed(stages))


def variables_for(array: Image) -> tuple[Expr, ...]:
    """To stand for the channels of one of its pixels."""
    dtype = array.dtype
    bounds = None if dtype.is_float else dtype.limits
    names = (f"{array.name}{plane}" for plane in range(array.planes))
    return tuple(build.variable(name, dtype.arithmetic, bounds=bounds) for name in names)


def epilogue_storing(array: Image, like: Group) -> tuple[Group, tuple[Expr, ...]]:
    """A tail that only stores, and its variables."""
    variables = variables_for(array)
    output = Image(array.name, array.dtype, array.channels, variables)
    return Group(like.name, like.rank, (output,), (array,), {}), variables


def prologue_reading(array: Image, like: Group) -> Group:
    return Group(like.name, like.rank, (copy_of(array),), (), {})


def variant_for(planner: Planner, group: Group, geometry: Geometry) -> Variant:
    """An exported kernel assumes nothing of where its rows start."""
    return planner.target.variant(group, geometry, may_align=not planner.target.is_export)


def line(planner: Planner, length: int) -> Shape:
    return changed((1,) * len(planner.shapes.call), {COLUMN: length})


def flat_temporary(planner: Planner, name: str, dtype: DType, length: int) -> Image:
    """A temporary whose users lay it out themselves."""
    return planner.temporary(name, dtype, None, line(planner, length), (COLUMN,))
