"""An export's arrays, parameters and launches as JSON, for a host in any language."""

import dataclasses
import json
import math
import re
import struct
from typing import Any

import numpy as np

from tilewise.codegen.names import identifier
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.targets.abi import PARAMETERS_BINDING
from tilewise.tools.export.dialects import DIALECTS
from tilewise.tools.export.result import SYMBOLS, Buffer, Condition, Export, Launch, Loop, Size

_FORMULAS = (
    "A size is a number, a parameter's name, or [operator, operand, ...]. The operators are C's, "
    'on 64-bit integers, and "min", "max" and "abs".'
)
_OPERATORS = {**SYMBOLS, "select": "?:", "neg": "-", "not": "!"}


def _tree(expr: Expr) -> Any:
    if expr.op in ("const", "var"):
        return int(expr.attr) if expr.op == "const" else expr.attr.name
    if expr.op == "cast":
        return _tree(expr.args[0])
    return [_OPERATORS.get(expr.op, expr.op), *map(_tree, expr.args)]


def _size(size: Size) -> Any:
    return _tree(size.formula)


def _given(**fields: Any) -> dict[str, Any]:
    """The fields that say something."""
    return {name: value for name, value in fields.items() if value}


def _table_file(exported: Export, buffer: Buffer) -> str:
    return f"{identifier(exported.name)}-{buffer.name}.bin"


def _buffer(exported: Export, buffer: Buffer) -> dict[str, Any]:
    return {
        "name": buffer.name,
        "role": buffer.role,
        "dtype": str(buffer.dtype),
        "shape": [*map(_size, buffer.shape)],
        **_given(
            format=buffer.format,
            native_format=buffer.format and DIALECTS[exported.target].format_name(buffer.format),
            stride=buffer.stride,
            table_shape=[*map(_size, buffer.table_shape or ())],
            channels=buffer.format and buffer.channels,
            row_stride=buffer.row_stride and _size(buffer.row_stride),
            row_length=buffer.row_length and _size(buffer.row_length),
            sampler=buffer.sampler and dict(buffer.sampler),
            contents=buffer.contents is not None and _table_file(exported, buffer),
            is_zeroed=buffer.is_zeroed,
            is_read_back=buffer.is_read_back,
            is_state=buffer.is_state,
            replaces=buffer.replaces,
        ),
    }


def _parameters(exported: Export) -> list[dict[str, Any]]:
    described = {}
    for name, example in exported.parameters.items():
        value = np.asarray(example).item()
        described[name] = {"name": name, "example": value if math.isfinite(value) else str(value)}
        described[name] |= _given(range=exported.ranges.get(name))
    # The fields are the codes that have no count: the others are padding.
    fields = re.finditer(r"(?<!\d)[^\dx<]", exported.packing)
    for (name, dtype), field in zip(exported.uniforms.items(), fields, strict=True):
        if exported.target == "cuda":  # they are the kernels' own arguments
            described[name]["dtype"] = str(dtype.numpy)
            continue
        stored = np.dtype(field[0])
        offset = struct.calcsize(exported.packing[: field.end()]) - stored.itemsize
        described[name] |= {"dtype": str(stored), "offset": offset}
    return [*described.values()]


def _condition(condition: Condition) -> dict[str, Any]:
    test = [condition.relation, _size(condition.left), _size(condition.right)]
    holds = test if condition.outcome else ["!", test]
    return {"text": str(condition), "holds": holds, **_given(is_decision=condition.is_decision)}


def _cuda_launch(launch: Launch) -> dict[str, Any]:
    """Its last arguments are the offsets of its threadgroup arrays, in one block of memory."""
    offsets = [build.const(0)]
    for size in launch.threadgroup_sizes:
        offsets.append(build.add(offsets[-1], size.formula))
    named = launch.arguments[: len(launch.arguments) - len(offsets) + 1]
    return {"arguments": [*named, *map(_tree, offsets[:-1])], "shared_bytes": _tree(offsets[-1])}


def _launch(exported: Export, launch: Launch | Loop) -> dict[str, Any]:
    if isinstance(launch, Loop):
        return {
            "count": _size(launch.count),
            "counter": launch.counter,
            "launches": [_launch(exported, each) for each in launch.launches],
            "swaps": launch.swaps,
            **_given(until=launch.until and dataclasses.asdict(launch.until)),
        }
    described: dict[str, Any] = {"entry": launch.entry}
    if launch.groups:
        described |= {"groups": [*map(_size, launch.groups)], "threadgroup": launch.threadgroup}
    else:
        described |= {"vertex": launch.vertex, "vertices": 3, "attachments": launch.attachments}
    if exported.target == "cuda":
        return described | _cuda_launch(launch)
    described["bindings"] = [{"buffer": name, "binding": n} for name, n in launch.bindings]
    for each in described["bindings"] if launch.slots else ():
        slot = launch.slots[launch.arguments.index(each["buffer"])]
        each |= {"kind": slot.kind, "variable": slot.name}
    if launch.samplers and exported.target == "wgsl":
        described["samplers"] = [{"buffer": b, "binding": n} for b, n in launch.sampler_bindings]
    if exported.shaders:
        described |= {"source": f"{launch.entry}.frag", "vertex_source": f"{launch.vertex}.vert"}
    if exported.packing and launch.reads_parameters:
        described["parameters_binding"] = PARAMETERS_BINDING
    lengths = [_size(size) for size, _ in launch.threadgroup_lengths]
    return described | _given(threadgroup_lengths=lengths)


def _laid_out(value: Any, indent: str = "") -> str:
    """JSON with a line for each field, but for what is short or is a formula."""
    text, inner = json.dumps(value), indent + "  "
    if len(text) > 80 and isinstance(value, dict):
        fields = (f"{inner}{json.dumps(k)}: {_laid_out(v, inner)}" for k, v in value.items())
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}"
    if len(text) > 80 and isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _laid_out(each, inner) for each in value) + f"\n{indent}]"
    return text


def files_of(exported: Export) -> dict[str, bytes]:
    stem = identifier(exported.name)
    source = stem + DIALECTS[exported.target].suffix
    described = {
        "version": 1,
        "name": exported.name,
        "target": exported.target,
        "source": source,
        "notes": [_FORMULAS, *DIALECTS[exported.target].notes(exported)],
        "parameters": _parameters(exported),
        **_given(parameter_bytes=exported.target != "cuda" and struct.calcsize(exported.packing)),
        "conditions": [*map(_condition, exported.conditions)],
        "buffers": [_buffer(exported, each) for each in exported.buffers],
        "launches": [_launch(exported, each) for each in exported.launches],
    }
    texts = {source: exported.source, f"{stem}.json": _laid_out(described) + "\n"}
    for entry, shader in exported.shaders.items():
        texts[f"{exported.kernels[0].vertex}.vert" if entry == "vertex" else f"{entry}.frag"] = (
            shader
        )
    files = {name: text.encode() for name, text in texts.items()}
    for each in (each for each in exported.buffers if each.contents is not None):
        length = math.prod(size(**exported.parameters) for size in each.shape) * each.dtype.itemsize
        values = np.asarray(each.contents, each.dtype).tobytes()
        files[_table_file(exported, each)] = values.ljust(length, b"\0")  # a texture's last row
    return files
