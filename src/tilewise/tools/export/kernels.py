"""An explicit kernel's program."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tilewise.call.kernels import Launcher
from tilewise.call.transfers import view_of
from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer
from tilewise.ir.traverse import rewrite, walk
from tilewise.language.explicit.tracing import extent_name
from tilewise.targets.limits import GpuLimits
from tilewise.tools.export.program import Program, Step, product, substitute

_AXIS_NAMES = {1: ("length",), 2: ("height", "width")}


def program_of(
    launcher: Launcher, args: Sequence[Any], options: Mapping[str, Any], limits: GpuLimits
) -> Program:
    plan = launcher.plan(limits, *args, **options)
    program = Program(launcher.definition.name)
    program.notes += [
        f"It is compiled for {name} = {value}." for name, value in plan.pinned.items()
    ]
    values: dict[Expr, Expr] = {}
    buffers: dict[Buffer, Buffer] = {}
    sizes: dict[str, Expr] = {}
    for each, value in plan.values.items():
        if not isinstance(each, Buffer):
            values[each] = program.parameter(each, each.attr.name, value, each.dtype, each.bounds)
        elif each not in plan.arguments:
            buffers[each] = program.table(each, each, value.shape, value)
        else:
            name, view = plan.arguments[each], view_of(value)
            rank = len(view.shape)
            labels = _AXIS_NAMES.get(rank) or [f"extent{axis}" for axis in range(rank)]
            shape = [
                build.const(extent)
                if extent_name(name, axis) in plan.pinned
                else program.size(f"{name}_{labels[axis]}", extent)
                for axis, extent in enumerate(view.shape)
            ]
            for axis in range(rank):
                sizes[f"{name}_extent{axis}"] = shape[axis]
                sizes[f"{name}_stride{axis}"] = product(shape[axis + 1 :])
            role = "input and output" if each.writable else "input"
            called = program.array(each, name, role, view.dtype, shape)
            buffers[each] = dataclasses.replace(each, name=called)
    rank = len(launcher.groups) if isinstance(launcher.groups, tuple) else 1
    for axis, (letter, count) in enumerate(zip("xyz", plan.dispatch.groups, strict=True)):
        name = f"groups_{letter}"
        sizes[name] = program.size(name, count) if axis < rank else build.const(1)
    lengths = [product(build.cast(n, I32) for n in each) for each in plan.scratch_shapes.values()]
    for each in walk([*(p for p in plan.kernel.parameters if isinstance(p, Expr)), *lengths]):
        if each.op == "var" and each not in values and each.attr.name in sizes:
            values[each] = build.cast(sizes[each.attr.name], each.dtype)
    groups = tuple(sizes[f"groups_{letter}"] for letter in "xyz")
    kernel = substitute(plan.kernel, values, buffers)
    program.steps.append(Step(kernel, groups, rewrite(lengths, replacements=dict(values))))
    return program
