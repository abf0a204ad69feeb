"""Plans a matrix product: BLAS on the CPU; on a GPU, tiles with prologues, epilogue and split-K."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.dtypes import I32, I64
from tilewise.ir import build
from tilewise.ir.bounds import magnitude
from tilewise.ir.expr import Expr
from tilewise.ir.graph import COLUMN, ROW, Image, copy_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.kernel import Buffer, Parameter
from tilewise.ir.operations import Matrices, Product
from tilewise.lower.signature import LaunchArgument, Signature
from tilewise.ops.matmul import cpu, gpu, schedule
from tilewise.ops.matmul.schedule import DOTS, MatmulProblem, MatmulTiling
from tilewise.ops.matmul.tiles import lower_tiles
from tilewise.plan.materialize import epilogue_storing, is_pointwise, uses_positions, variables_for
from tilewise.plan.placements import JointAxis, geometry_from
from tilewise.plan.planner import Planner
from tilewise.schedule.bindings import BindingBudget, usage_of_arrays
from tilewise.schedule.cost import work_of
from tilewise.schedule.geometry import CHUNK, Geometry, Strides
from tilewise.schedule.groups import Group, Phase
from tilewise.schedule.halos import stages_behind
from tilewise.schedule.schedules import Block
from tilewise.targets.limits import GpuLimits

_MOST_REPEATED = 6
"""The operations on an operand's element that are worth doing again for each tile that loads it."""


class _Side(NamedTuple):
    """An operand or the result, as a stack of matrices."""

    group: Group
    geometry: Geometry


def plan_product(planner: Planner, product: Product) -> None:
    (result,) = product.results
    grid = planner.shapes.grid(result)
    assert product.left.columns is not None
    inner = planner.shapes(product.operands[0])[product.left.columns]
    if 0 in grid:
        planner.allocate(result)
        return
    if inner == 0:
        planner.launch_group(planner.fuse_epilogue(result, [build.const(0, result.dtype)]), grid)
        return
    largest = None
    if result.dtype.is_integer and not planner.target.is_export:
        values = (copy_of(each).values[0] for each in product.operands)
        largest = inner * math.prod(max(magnitude(value.bounds), 1) for value in values)
    if isinstance(planner.limits, GpuLimits):
        _on_a_gpu(planner, planner.limits, product, largest)
    else:
        cpu.plan(planner, product, largest)


def _prologue(planner: Planner, operand: Image, budget: BindingBudget) -> Group:
    """Returns an operand's prologue. Work that is expensive or not pointwise is materialized."""
    left = planner.remaining_work(operand)
    work = work_of(Phase(tuple(stages_behind([left])))).operations
    joins = is_pointwise(left) and work <= _MOST_REPEATED
    image = operand if joins else planner.materialize(operand)
    group = planner.fuse([image], planner.shapes.grid(operand), budget=budget, single_phase=True)
    return dataclasses.replace(group, destinations=())


def _axes(
    planner: Planner, group: Group, image: Image, matrices: Matrices, rank: int
) -> list[JointAxis]:
    """Returns `rank` batch axes, then the rows and the columns."""
    placements = [planner.placement(each) for each in (*group.inputs, *group.destinations)]
    numbers = *[None] * (rank - len(matrices.batch)), *matrices.batch, *matrices[1:]
    return [
        JointAxis(1, (0,) * len(placements))
        if axis is None
        else JointAxis(
            planner.shapes(image)[axis], tuple(each.strides[axis] for each in placements)
        )
        for axis in numbers
    ]


def _sides(planner: Planner, product: Product, groups: Sequence[Group]) -> list[_Side]:
    rank = len(product.product.batch)
    images = *product.operands, *product.results
    stacks = product.left, product.right, product.product
    a, b, c = map(functools.partial(_axes, planner, rank=rank), groups, images, stacks)
    for axis in reversed(range(rank)):
        extent = c[axis].extent
        a[axis], b[axis] = (each[axis]._replace(extent=extent) for each in (a, b))
        # Matrices that share their second operand, and follow each other, are one tall matrix.
        stacked = all(each[-2].extent == 1 or each[axis].continues(each[-2]) for each in (a, c))
        stacked &= not (any(b[axis].strides) or uses_positions(groups[2].outputs))
        for each in (a, c) if stacked else ():
            rows = each[axis] if each[-2].extent == 1 else each[-2]
            each[-2] = rows._replace(extent=each[-2].extent * extent)
        if stacked or extent == 1:
            del a[axis], b[axis], c[axis]
    sides = []
    for group, (*batch, rows, columns) in zip(groups, (a, b, c), strict=True):
        arrays = planner.placements((*group.inputs, *group.destinations))
        is_transposed = group is not groups[2] and _reads_better(rows, columns)
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        geometry = geometry_from(arrays, columns, None, rows, *batch[::-1])
        geometry = dataclasses.replace(geometry, is_transposed=is_transposed)
        sides.append(_Side(dataclasses.replace(group, rank=2), geometry))
    return sides


def _reads_better(axis: JointAxis, other: JointAxis) -> bool:
    """Whether neighbours along `axis` lie closer in memory than those along `other`."""

    def distance(each: JointAxis) -> float:
        return math.inf if each.extent == 1 else sum(map(abs, each.strides))

    return distance(axis) < distance(other)


def _on_a_gpu(planner: Planner, limits: GpuLimits, product: Product, largest: int | None) -> None:
    (result,) = product.results
    keeps_axes = product.product[1:] == (ROW, COLUMN) and planner.graph.rank == 2
    left, right = product.operands
    prologues = [_prologue(planner, left, planner.budget.less(usage_of_arrays(2, written=1)))]
    budget = planner.budget.after(*prologues).less(usage_of_arrays(written=1))
    prologues.append(_prologue(planner, right, budget))
    # Integers are added up unsigned, which wraps.
    dtype = result.dtype if result.dtype.is_float else result.dtype.unsigned
    dtype = I32 if largest is not None and largest <= I32.limits[1] else dtype
    (variable,) = variables = variables_for(result)
    can_fuse = functools.partial(is_pointwise, may_use_positions=keeps_axes)
    stores = planner.fuse_epilogue(result, variables, can_fuse, planner.budget.after(*prologues))
    a, b, c = _sides(planner, product, [*prologues, stores])
    height, width, layers = c.geometry.height, c.geometry.width, c.geometry.layers
    inner = a.geometry.height if a.geometry.is_transposed else a.geometry.width
    outputs = Block(int(height), int(width))
    is_dense = b.geometry.is_transposed > a.geometry.is_transposed
    problem = MatmulProblem(outputs, int(inner), int(layers), dtype.size, is_dense)
    tiles, splits = schedule.choose(problem, limits, may_split=not planner.target.is_export)
    others = functools.partial(schedule.alternatives, tiles, splits, problem, limits)
    tiles = planner.choices.choose("matmul", tiles, others, MatmulTiling.in_words)
    span = ceiling(inner, splits * tiles.slab) * tiles.slab
    splits = ceiling(inner, span) if splits > 1 else 1
    first, first_variable = c, variable
    if splits > 1:
        partial = planner.flat_temporary("partial", dtype, splits * layers * height * width)
        stores, (first_variable,) = epilogue_storing(partial, c.group)
        strides = {partial: Strides((height * width,), 0, width, 1, 0)}
        first = _Side(stores, Geometry((splits * layers,), 1, height, width, 1, strides))
    signatures = _signatures(planner, (a, b, first))
    operands = [
        gpu.Prologue(
            side.group,
            signature,
            side.geometry.is_transposed == (side is a),
            side.geometry.width % CHUNK == 0
            and all(each.aligned or each.period for each in signature.variant.patterns),
        )
        for side, signature in zip((a, b), signatures, strict=False)
    ]
    epilogue = gpu.Epilogue(first.group, signatures[2], first_variable)
    sizes = {"layers": layers, "span": span} if splits > 1 else {}
    counts = [build.variable(name, signatures[0].index) for name in sizes]
    name, split_k = planner.graph.name, gpu.SplitK(*counts) if counts else None
    facts = {
        "tile": f"{tiles.tile}{f', {tiles.block} for each thread' * (tiles != DOTS)}, in {dtype}",
        "inner axis": f"{splits} piece(s), in slabs of {tiles.slab}",
    }
    arguments: dict[Parameter, LaunchArgument] = dict(zip(counts, sizes.values(), strict=True))
    for side, signature in zip((a, b, first), signatures, strict=True):
        arguments |= signature.arguments(side.geometry)
    lower = gpu.lower_dots if tiles == DOTS else lower_tiles
    is_plain = planner.target.is_export
    lowering = functools.partial(lower, operands, epilogue, dtype, tiles, split_k, is_plain)
    groups = ceiling(width, tiles.tile.columns), ceiling(height, tiles.tile.rows), layers * splits
    planner.launch(name, lowering, arguments, groups, tiles.threads, facts)
    if splits > 1:
        _sum_splits(planner, partial, splits, c, variable)


def _sum_splits(planner: Planner, partial: Image, splits: int, c: _Side, variable: Expr) -> None:
    (signature,), geometry = _signatures(planner, [c]), c.geometry
    buffer = Buffer(partial.name, partial.dtype, "device")
    counts = build.variable("pieces", signature.index), build.variable("layers", signature.index)
    epilogue = gpu.Epilogue(c.group, signature, variable)
    outputs = geometry.layers * geometry.height * geometry.width
    arguments: dict[Parameter, LaunchArgument] = {buffer: partial}
    arguments.update(zip(counts, (splits, geometry.layers), strict=True))
    planner.launch(
        planner.graph.name,
        functools.partial(gpu.lower_sum, buffer, *counts, epilogue),
        arguments | signature.arguments(geometry),
        (ceiling(outputs, schedule.SUMMING_THREADS), 1, 1),
        schedule.SUMMING_THREADS,
        {"inner axis": f"adds up its {splits} pieces"},
    )


def _signatures(planner: Planner, sides: Sequence[_Side]) -> list[Signature]:
    """Returns a signature for each of `sides`, all with the same index type."""
    variants = [planner.target.portable_variant(*side) for side in sides]
    index = I64 if any(each.index_type is I64 for each in variants) else I32
    pairs = zip(sides, variants, strict=True)
    return [Signature(side.group, variant._replace(index_type=index)) for side, variant in pairs]
