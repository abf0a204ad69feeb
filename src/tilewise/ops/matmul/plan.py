"""A product of matrices as launches."""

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
from tilewise.ops.matmul import cpu, gpu
from tilewise.ops.matmul.schedule import DOTS, SUMMING_THREADS, Problem, Tiles, alternatives, choose
from tilewise.plan import pointwise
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
        planner.place(result)
        return
    if inner == 0:
        planner.run(planner.epilogue(result, [build.const(0, result.dtype)]), grid)
        return
    largest = None
    if result.dtype.is_integer and not planner.target.is_export:
        values = (copy_of(each).values[0] for each in product.operands)
        largest = inner * math.prod(max(magnitude(value.bounds), 1) for value in values)
    if isinstance(planner.limits, GpuLimits):
        _on_a_gpu(planner, planner.limits, product, largest)
    else:
        cpu.plan(planner, product, largest)


def _source(planner: Planner, operand: Image, room: BindingBudget) -> Group:
    left = planner.remainder(operand)
    work = work_of(Phase(tuple(stages_behind([left])), False)).operations
    joins = pointwise.is_pointwise(left) and work <= _MOST_REPEATED
    image = operand if joins else planner.array(operand)
    group = planner.group([image], planner.shapes.grid(operand), budget=room, direct=True)
    return dataclasses.replace(group, targets=())


def _axes(
    planner: Planner, group: Group, image: Image, matrices: Matrices, rank: int
) -> list[JointAxis]:
    """`rank` batch axes, then the rows and the columns."""
    placements = [planner.placement(each) for each in (*group.inputs, *group.targets)]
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
    for place in reversed(range(rank)):
        extent = c[place].extent
        a[place], b[place] = (each[place]._replace(extent=extent) for each in (a, b))
        # Matrices that share their second operand, and follow each other, are one tall matrix.
        stacked = all(each[-2].extent == 1 or each[place].continues(each[-2]) for each in (a, c))
        stacked &= not (any(b[place].strides) or pointwise.is_placed(groups[2].outputs))
        for each in (a, c) if stacked else ():
            rows = each[place] if each[-2].extent == 1 else each[-2]
            each[-2] = rows._replace(extent=each[-2].extent * extent)
        if stacked or extent == 1:
            del a[place], b[place], c[place]
    sides = []
    for group, (*batch, rows, columns) in zip(groups, (a, b, c), strict=True):
        arrays = {each: planner.placement(each) for each in (*group.inputs, *group.targets)}
        is_transposed = group is not groups[2] and _reads_better(rows, columns)
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        geometry = geometry_from(arrays, columns, None, rows, *batch[::-1])
        geometry = dataclasses.replace(geometry, is_transposed=is_transposed)
        sides.append(_Side(dataclasses.replace(group, rank=2), geometry))
    return sides


def _reads_better(axis: JointAxis, other: JointAxis) -> bool:
    """Whether neighbours along it lie closer in memory."""

    def distance(each: JointAxis) -> float:
        return math.inf if each.extent == 1 else sum(map(abs, each.strides))

    return distance(axis) < distance(other)


def _on_a_gpu(planner: Planner, limits: GpuLimits, product: Product, largest: int | None) -> None:
    (result,) = product.results
    keeps_axes = product.product[1:] == (ROW, COLUMN) and planner.graph.rank == 2
    (first_operand, second_operand), written = product.operands, usage_of_arrays(written=1)
    sources = [_source(planner, first_operand, planner.budget.less(usage_of_arrays(2, written=1)))]
    sources.append(_source(planner, second_operand, planner.budget.after(*sources).less(written)))
    # Integers are added up unsigned, which wraps.
    dtype = result.dtype if result.dtype.is_float else result.dtype.unsigned
    dtype = I32 if largest is not None and largest <= I32.limits[1] else dtype
    (variable,) = variables = pointwise.variables_for(result)
    joins = functools.partial(pointwise.is_pointwise, may_be_placed=keeps_axes)
    epilogue = planner.epilogue(result, variables, joins, planner.budget.after(*sources))
    a, b, c = _sides(planner, product, [*sources, epilogue])
    height, width, layers = c.geometry.height, c.geometry.width, c.geometry.layers
    inner = a.geometry.height if a.geometry.is_transposed else a.geometry.width
    outputs, is_dense = (
        Block(int(height), int(width)),
        b.geometry.is_transposed > a.geometry.is_transposed,
    )
    problem = Problem(outputs, int(inner), int(layers), dtype.size, is_dense)
    tiles, pieces = choose(problem, limits, may_cut=not planner.target.is_export)
    others = functools.partial(alternatives, tiles, pieces, problem, limits)
    tiles = planner.choices.choose("matmul", tiles, others, Tiles.in_words)
    span = ceiling(inner, pieces * tiles.slab) * tiles.slab
    pieces = ceiling(inner, span) if pieces > 1 else 1
    first, first_variable = c, variable
    if pieces > 1:
        partial = pointwise.flat_temporary(
            planner, "partial", dtype, pieces * layers * height * width
        )
        epilogue, (first_variable,) = pointwise.epilogue_storing(partial, c.group)
        strides = {partial: Strides((height * width,), 0, width, 1, 0)}
        first = _Side(epilogue, Geometry((pieces * layers,), 1, height, width, 1, strides))
    signatures = _signatures(planner, (a, b, first))
    operands = [
        gpu.Operand(
            side.group,
            signature,
            side.geometry.is_transposed == (side is a),
            side.geometry.width % CHUNK == 0
            and all(f.aligned or f.period for f in signature.variant.patterns),
        )
        for side, signature in zip((a, b), signatures, strict=False)
    ]
    ending = gpu.Ending(first.group, signatures[2], first_variable)
    sizes = {"layers": layers, "span": span} if pieces > 1 else {}
    counts = [build.variable(name, signatures[0].index) for name in sizes]
    name, cut = planner.graph.name, gpu.Cut(*counts) if counts else None
    facts = {
        "tile": f"{tiles.tile}{f', {tiles.block} for each thread' * (tiles != DOTS)}, in {dtype}",
        "inner axis": f"{pieces} piece(s), in slabs of {tiles.slab}",
    }
    arguments: dict[Parameter, LaunchArgument] = dict(zip(counts, sizes.values(), strict=True))
    for side, signature in zip((a, b, first), signatures, strict=True):
        arguments |= signature.arguments(side.geometry)
    lower = gpu.lower_dots if tiles == DOTS else gpu.lower_tiles
    lowering = functools.partial(lower, operands, ending, dtype, tiles, cut)
    groups = ceiling(width, tiles.tile.columns), ceiling(height, tiles.tile.rows), layers * pieces
    planner.launch(name, lowering, arguments, groups, tiles.threads, facts)
    if pieces > 1:
        _add_pieces(planner, partial, pieces, c, variable)


def _add_pieces(planner: Planner, partial: Image, pieces: int, c: _Side, variable: Expr) -> None:
    (signature,), geometry = _signatures(planner, [c]), c.geometry
    buffer = Buffer(partial.name, partial.dtype, "device")
    counts = build.variable("pieces", signature.index), build.variable("layers", signature.index)
    ending = gpu.Ending(c.group, signature, variable)
    outputs = geometry.layers * geometry.height * geometry.width
    arguments: dict[Parameter, LaunchArgument] = {buffer: partial}
    arguments.update(zip(counts, (pieces, geometry.layers), strict=True))
    planner.launch(
        planner.graph.name,
        functools.partial(gpu.lower_sum, buffer, *counts, ending),
        arguments | signature.arguments(geometry),
        (ceiling(outputs, SUMMING_THREADS), 1, 1),
        SUMMING_THREADS,
        {"inner axis": f"adds up its {pieces} pieces"},
    )


def _signatures(planner: Planner, sides: Sequence[_Side]) -> list[Signature]:
    """With one type of index."""
    variants = [pointwise.variant_for(planner, *side) for side in sides]
    index = I64 if any(each.index_type is I64 for each in variants) else I32
    pairs = zip(sides, variants, strict=True)
    return [Signature(side.group, variant._replace(index_type=index)) for side, variant in pairs]
