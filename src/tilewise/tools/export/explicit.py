"""From an explicit kernel's plan to the launch of an export."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tilewise.call.kernel_plans import KernelPlan
from tilewise.call.kernels import Launcher
from tilewise.call.operands import KernelOperands
from tilewise.call.transfers import view_of
from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Break, Buffer, For, Let, Statement, Store, statements
from tilewise.ir.statements import map_statements, substituted, variable_declared
from tilewise.ir.traverse import rewrite, walk
from tilewise.language.kernel_tracing import extent_name
from tilewise.plan.target import not_a_fragment
from tilewise.plan.textures import TEXEL_CHANNELS, has_format
from tilewise.runtime.interop.frameworks import View
from tilewise.tools.export import polish
from tilewise.tools.export.collect import ANY_SIZE, ExportBuilder, limits_of
from tilewise.tools.export.header_lines import listed
from tilewise.tools.export.options import Options
from tilewise.tools.export.pixels import InTexels, Unaddressable, use_pixels
from tilewise.tools.export.result import Condition, Export, Size
from tilewise.tools.export.textures import picture_format, texture_for

_AXIS_NAMES = {1: ("length",), 2: ("height", "width")}
_TEXTURE_STRIDES = [build.coordinates(*each) for each in ((0, 1, 0, 0), (1, 0, 0, 0), (0, 0, 0, 1))]
_STAYS_A_BUFFER = (
    "{} stays a buffer: a texture is only read, or only written a whole pixel at a time, and has "
    "at most 32 bits a channel."
)


def export_kernel(
    launcher: Launcher, args: Sequence[Any], keywords: Mapping[str, Any], options: Options
) -> Export:
    name = launcher.definition.name
    if options.fragment:
        raise not_a_fragment(name, "is an explicit kernel, and has threadgroups")
    operands = KernelOperands(launcher.definition, launcher.definition.bind(tuple(args), keywords))
    pictures = {
        name
        for name, view in operands.views.items()
        if _is_picture(view) and launcher.definition.role(name) != "table"
    }
    textures = {name for name in pictures if has_format(operands.views[name].dtype)}
    textures = textures if options.textures else set()
    rank = len(launcher.groups) if isinstance(launcher.groups, tuple) else 1
    while True:
        plan = launcher.readable_plan(limits_of(options), operands, textures)
        try:
            return _exported(plan, ExportBuilder(name, options), rank, pictures, textures)
        except Unaddressable as error:
            textures -= {plan.arguments[each] for each in error.buffers}


def _is_picture(view: View) -> bool:
    has_pixels = len(view.shape) > 1 and 0 < math.prod(view.shape) <= ANY_SIZE[1]
    return has_pixels and view.shape[2:] in [(), *zip(range(1, TEXEL_CHANNELS + 1))]


def _exported(
    plan: KernelPlan,
    builder: ExportBuilder,
    rank: int,
    pictures: Collection[str],
    textures: Collection[str],
) -> Export:
    """`rank` is that of the grid. Raises `Unaddressable` if one of `textures` cannot be one."""
    if fixed := listed(f"{name} = {value}" for name, value in plan.pinned.items()):
        builder.notes.append(f"Compiled in: {fixed}.")
    values: dict[Expr, Expr] = {}
    buffers: dict[Buffer, Buffer] = {}
    sizes: dict[str, Expr] = {}
    in_texels: dict[Buffer, InTexels] = {}
    for each, value in plan.values.items():
        if not isinstance(each, Buffer):
            values[each] = builder.parameter(each, each.attr.name, value, each.dtype, each.bounds)
        elif each not in plan.arguments:
            buffers[each] = builder.table(each, each, value.shape, value)
        else:
            name, view = plan.arguments[each], view_of(value)
            shape = _shape(plan, builder, name, view, name in textures)
            described: dict[str, Any] = {}
            strides = [_product(shape[axis + 1 :]) for axis in range(len(shape))]
            if name in textures:
                channels = math.prod(view.shape[2:])
                described = {
                    "format": picture_format(name, view.dtype, channels),
                    "channels": channels,
                }
                strides = [*_TEXTURE_STRIDES]
            elif name in pictures and builder.options.row_strides:
                packed = Size(strides[0])
                strides[0] = builder.size(f"{name}_row_stride", math.prod(view.shape[1:]))
                described = {"row_stride": Size(strides[0]), "row_length": packed}
                builder.require(Condition(Size(strides[0]), ">=", packed))
            if name in pictures and name not in textures and builder.options.textures:
                builder.notes.append(_STAYS_A_BUFFER.format(name))
            for axis, extent in enumerate(shape):
                sizes[f"{name}_extent{axis}"], sizes[f"{name}_stride{axis}"] = extent, strides[axis]
            role = "input and output" if each.writable else "input"
            shape = shape[:2] if name in textures else shape
            called = builder.array(each, name, role, view.dtype, shape, **described)
            buffers[each] = dataclasses.replace(each, name=called)
            if name in textures:
                texture = texture_for(buffers[each], described["format"], builder.limits)
                in_texels[buffers[each]] = InTexels(texture, view.dtype, channels)
    for axis, (letter, count) in enumerate(zip("xyz", plan.dispatch.groups, strict=True)):
        name = f"groups_{letter}"
        sizes[name] = builder.size(name, count) if axis < rank else build.const(1)
    lengths = [_product(build.cast(n, I32) for n in each) for each in plan.scratch_shapes.values()]
    for each in walk([*(p for p in plan.kernel.parameters if isinstance(p, Expr)), *lengths]):
        if each.op == "var" and each not in values and each.attr.name in sizes:
            values[each] = build.cast(sizes[each.attr.name], each.dtype)
    groups = tuple(sizes[f"groups_{letter}"] for letter in "xyz")
    steps = {each: values.pop(each) for each in [*values] if values[each].op == "coordinates"}
    coloured = {
        old for old, new in buffers.items() if new in in_texels and in_texels[new].channels > 1
    }
    body = map_statements(plan.kernel.body, functools.partial(_channel_by_channel, coloured))
    kernel = polish.substitute(dataclasses.replace(plan.kernel, body=body), values, buffers)
    try:
        kernel = use_pixels(kernel, in_texels, builder.limits, steps) if in_texels else kernel
    except Unaddressable as error:
        raise Unaddressable(old for old, new in buffers.items() if new in error.buffers) from None
    kernel = polish.outline_border_maps(kernel, [], [])
    launch = builder.launch(kernel, groups, rewrite(lengths, replacements=dict(values)))
    return builder.finish([launch])


def _channel_by_channel(textures: Collection[Buffer], loop: Statement) -> list[Statement]:
    """Unrolls a loop that may store a texel's channels, so that the stores can be joined."""
    if not isinstance(loop, For) or any(
        e.op != "const" for e in (loop.start, loop.stop, loop.step)
    ):
        return [loop]
    turns, inside = range(loop.start.attr, loop.stop.attr, loop.step.attr), [*statements(loop.body)]
    stores = any(isinstance(each, Store) and each.buffer in textures for each in inside)
    if not stores or len(turns) > TEXEL_CHANNELS or any(isinstance(e, Break) for e in inside):
        return [loop]

    def copy(turn: int) -> list[Statement]:
        declared = loop.variable, *filter(None, map(variable_declared, inside))
        fresh = {e: build.variable(e.attr.name, e.dtype, e.lanes, e.bounds) for e in declared}
        first = Let(fresh[loop.variable], build.const(turn, loop.variable.dtype))
        return [first, *map_statements(loop.body, lambda each: [substituted(each, fresh)])]

    return [each for turn in turns for each in copy(turn)]


def _shape(
    plan: KernelPlan, builder: ExportBuilder, name: str, view: View, is_texture: bool
) -> list[Expr]:
    rank = len(view.shape)
    labels = _AXIS_NAMES.get(2 if is_texture else rank) or [f"extent{axis}" for axis in range(rank)]
    return [
        build.const(extent)
        if extent_name(name, axis) in plan.pinned
        else builder.size(f"{name}_{labels[axis]}", extent)
        for axis, extent in enumerate(view.shape)
    ]


def _product(factors: Iterable[Expr | int]) -> Expr:
    exprs = sorted(map(build.as_expr, factors), key=lambda each: each.op == "const")
    return functools.reduce(build.mul, exprs, build.const(1))
