"""Launching a resampling kernel."""

import dataclasses
import functools

from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import CHANNEL, COLUMN, Image, Shape
from tilewise.ir.index_maps import instance_of
from tilewise.ir.int_math import ceiling
from tilewise.ir.shapes import changed
from tilewise.lower import resampling as common
from tilewise.lower.cpu import resampling as cpu
from tilewise.lower.cpu.stencil import STRIP_ROWS
from tilewise.lower.gpu import plain_resampling
from tilewise.lower.gpu import resampling as gpu
from tilewise.lower.signature import Signature
from tilewise.plan.placements import geometry_of
from tilewise.plan.planner import Planner
from tilewise.plan.size_tables import HostEvaluator
from tilewise.plan.stencil import GroupLaunch
from tilewise.runtime.cpu.threads import thread_count
from tilewise.schedule import resampling as schedules
from tilewise.schedule.geometry import Geometry, variant_of
from tilewise.schedule.groups import Group
from tilewise.schedule.interior import Reads
from tilewise.schedule.resampling import Footprint, Problem
from tilewise.targets.limits import CpuLimits

_MOST_CHANNELS_APART = 4


def launch(planner: Planner, group: Group, grid: Shape, footprint: Footprint | None) -> None:
    """Schedules and launches a group whose reads are all "mapped", or of its tile."""
    target, limits = planner.target, planner.limits

    def laid_out() -> Geometry:
        arrays = planner.placements((*group.inputs, *group.destinations))
        return geometry_of(grid, arrays, grid[CHANNEL] > 1 and not target.textures)

    geometry = laid_out()
    if 1 < grid[CHANNEL] <= _MOST_CHANNELS_APART and _is_better_apart(planner, group, geometry):
        group, grid = (
            _with_channels_apart(planner, group, grid[CHANNEL]),
            changed(grid, {CHANNEL: 1}),
        )
        geometry = laid_out()
    if target.is_export:
        variant = target.plain_variant(group, geometry)
    else:
        variant = variant_of(group, geometry, not isinstance(limits, CpuLimits), apart=True)
    problem = Problem(group, geometry, footprint, limits, _outside(planner, group, geometry))
    if target.is_export:
        schedule = schedules.for_export(problem, target.fragment)
    else:
        others = functools.partial(schedules.alternatives, problem)
        schedule = planner.choices.choose("resample", schedules.choose(problem), others, str)
    signature, columns = Signature(group, variant), schedules.tile_width(problem, schedule)
    arguments = signature.arguments(geometry)
    arguments[common.TILE_WIDTH] = columns
    if footprint:
        arguments |= {common.BEFORE: footprint.before, common.AFTER: footprint.after}
    across = ceiling(geometry.row_length, columns)
    if isinstance(limits, CpuLimits):
        rows, threads = schedules.split_rows(problem, schedule, across, thread_count())
        arguments[STRIP_ROWS] = rows
        lowering = functools.partial(cpu.lower, group, schedule, signature, limits)
    else:
        rows, threads = schedule.tile.rows, schedule.threads
        lowering = functools.partial(gpu.lower, group, schedule, signature)
        if target.is_export:
            form = columns, signature, limits, target.fragment
            plain = functools.partial(plain_resampling.lower, group, schedule, *form)
            # Its tile holds vectors, which may be padded.
            held = sum(each.length * max(each.dtype.size, 4) for each in plain().scratch)
            lowering = plain if held <= limits.threadgroup_bytes else lowering
    groups = across, ceiling(geometry.height, rows), geometry.layers
    facts = {"resampling": schedules.in_words(problem, schedule)}
    step = group.name, lowering, arguments, groups, threads, limits
    planner.add_launch(GroupLaunch.of(*step, facts=facts, signature=signature, geometry=geometry))


def _outside(planner: Planner, group: Group, geometry: Geometry) -> int:
    """At how many of the outputs' columns some index map leads past an image's edge."""
    reads, width = Reads(group.phases[-1]), int(geometry.width)
    host, ends = HostEvaluator(planner, reads.depends), reads.interior(COLUMN).ends
    if not (ends and all(map(host.can_evaluate, ends))):
        return 0
    first, last = (int(host.value(each, {})) for each in ends)
    return width - max(min(last + 1, width) - max(first, 0), 0)


def _is_better_apart(planner: Planner, group: Group, geometry: Geometry) -> bool:
    """Whether channels that are treated alike should each have their own expressions.

    They then share a gather's positions, and arrays need not agree on where their channels lie.
    """
    arrays = planner.placements((*group.inputs, *group.destinations)).values()
    are_mixed = geometry.interleave == 1 and any(each.strides[CHANNEL] == 1 for each in arrays)
    return are_mixed or any(Reads(phase).gathers for phase in group.phases)


def _with_channels_apart(planner: Planner, group: Group, count: int) -> Group:
    arrays: dict[Image, Image] = {}
    for array in (*group.inputs, *group.destinations):
        is_grey = planner.placement(array).shape[CHANNEL] == 1
        arrays[array] = Image(array.name, array.dtype, None if is_grey else count)
        planner.alias(arrays[array], array)
    planes: dict[tuple[Image, int], Image] = {}

    def for_channel(values: tuple[Expr, ...], channel: int) -> tuple[Expr, ...]:
        def rule(expr: Expr) -> Expr:
            if expr.op != "read_at":
                return expr
            image = planes.get((expr.attr.image, channel)) or arrays[expr.attr.image]
            access = dataclasses.replace(expr.attr, image=image, channel=channel % image.planes)
            return node(expr.op, expr.dtype, expr.args, access)

        return instance_of(values, rule, {})

    for channel in range(count):
        for plane in (each for each in group.stages if each not in group.outputs):
            planes[plane, channel] = dataclasses.replace(
                plane, values=for_channel(plane.values, channel)
            )
    destinations = tuple(arrays[each] for each in group.destinations)
    outputs = tuple(
        Image(
            output.name,
            output.dtype,
            array.channels,
            tuple(for_channel(output.values, channel)[0] for channel in range(array.planes)),
        )
        for output, array in zip(group.outputs, destinations, strict=True)
    )
    return dataclasses.replace(group, outputs=outputs, destinations=destinations)
