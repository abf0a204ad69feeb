"""Telling the host how to run an export: in its opening comment, and in Swift for Metal."""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from tilewise.codegen.names import comment, identifier
from tilewise.codegen.shader import vertex_entry
from tilewise.targets.limits import BASELINE
from tilewise.tools.export.dialects import DIALECTS, Dialect
from tilewise.tools.export.result import Buffer, Export, Launch, Loop, flattened

SWIFT_RESERVED = frozenset(
    """associatedtype deinit extension fileprivate func import in init inout internal is let nil
    open precedencegroup protocol repeat rethrows self subscript throws typealias defer guard
    encoder pipelines pixel colors swap""".split()
)
_PARAMETERS = "&params, length: MemoryLayout<Parameters>.stride, index: 0"


def _describe_buffer(buffer: Buffer, dialect: Dialect) -> str:
    shape = "".join(f"[{size}]" for size in buffer.shape)
    held = f"{dialect.format_name(buffer.format)} texture" if buffer.format else str(buffer.dtype)
    if buffer.table_shape is not None:
        own = "".join(f"[{size}]" for size in buffer.table_shape)
        shape += f" that holds the table {buffer.dtype} {own}, row after row"
    filled = ", filled from this export's `contents`" * (buffer.contents is not None)
    filled += ", rounded up to 4 bytes and zeroed before each draw" * buffer.is_zeroed
    return f"{buffer.role}, {held} {shape}{filled}"


def _describe_all(exported: Export, launches: Sequence[Launch | Loop]) -> list[str]:
    return [f"  {line}" for each in launches for line in _describe_launch(exported, each)]


def _describe_launch(exported: Export, launch: Launch | Loop) -> Iterator[str]:
    if isinstance(launch, Loop):
        yield f"{launch.count} times, with {launch.counter} = 0, 1, ...:"
        yield from _describe_all(exported, launch.launches)
        yield from (f"  swap the buffers {a} and {b}" for a, b in launch.swaps)
        return
    grid = ", ".join(map(str, launch.groups))
    if exported.target == "cuda":
        shared = " + ".join(map(str, launch.threadgroup_sizes))
        yield f"{launch.entry}<<<dim3({grid}), {launch.threads}{', ' * bool(shared)}{shared}>>>("
        yield f"    {', '.join(launch.arguments)});"
        return
    if (dialect := DIALECTS[exported.target]).launch:
        yield from dialect.launch(exported, launch)
        return
    group = "threadgroup" if exported.target == "metal" else "workgroup"
    buffers = {each.name: each for each in exported.buffers}
    bound = list(launch.arguments)
    if launch.groups:
        yield f"{launch.entry}: {' x '.join(map(str, launch.threadgroup))} threads in a {group}"
        yield f"  {group}s: {grid}"
    else:
        drawn = [name for name in bound if buffers[name].role == "output" and buffers[name].format]
        bound = [name for name in bound if name not in drawn]
        yield f"{vertex_entry(launch.entry)} and {launch.entry}: draw 3 vertices"
        yield f"  to: {', '.join(drawn)}"
    parameters = ["0 params"] * (bool(exported.packing) and launch.reads_parameters)
    yield "  bindings: " + ", ".join(
        (*parameters, *(f"{n} {each}" for n, each in enumerate(bound, 1)))
    )
    if launch.threadgroup_bytes:
        yield f"  {group} memory: {launch.threadgroup_bytes} bytes"
    for number, (size, kind) in enumerate(launch.threadgroup_lengths):
        attribute = "threadgroup({})" if exported.target == "metal" else "override @id({})"
        yield f"  {attribute.format(number)}: {size} values of {kind}"


def with_instructions(exported: Export, notes: Sequence[str]) -> str:
    """The source, between a comment that says how to run it and any Swift function."""
    width, dialect = max(len(each.name) for each in exported.buffers), DIALECTS[exported.target]
    lines = [
        f"{exported.name}, exported by tilewise.",
        *notes,
        *dialect.notes(exported),
        "",
        "Arrays, in C order, of at most 2^20 along an axis and 2^30 values:",
    ]
    lines += [
        f"  {each.name:{width}}  {_describe_buffer(each, dialect)}" for each in exported.buffers
    ]
    if exported.target == "wgsl" and any(
        b.dtype.itemsize < 4 and not b.format for b in exported.buffers
    ):
        lines.append("  Round each buffer's size up to a multiple of 4 bytes.")
    most = max(len(launch.arguments) for launch in exported.kernels)
    if exported.target == "wgsl" and most > BASELINE.bindings:
        lines.append(f"  Ask the device for maxStorageBuffersPerShaderStage: {most}.")
    if any(each.format for each in exported.buffers):
        lines.append("  Up to 4 channels share a texel; any other axis counts slices.")
    examples = ", ".join(f"{name} = {value}" for name, value in exported.parameters.items())
    lines += ["", f"Parameters, as in the example: {examples}"] * bool(examples)
    order = " in this order" if exported.kernels[1:] else ""
    lines += ["", f"Launch{order} (/ rounds down):", *_describe_all(exported, exported.launches)]
    lines = [
        part
        for line in lines
        for part in textwrap.wrap(line, 96, subsequent_indent=" " * 8) or [""]
    ]
    heading = "".join(f"// {comment(line)}".rstrip() + "\n" for line in lines)
    host = f"\n/* The host's side, in Swift:\n\n{exported.swift}*/\n" if exported.swift else ""
    return f"{heading}\n{exported.source}{host}"


def _swift_type(dtype: np.dtype[np.generic]) -> str:
    spelt = dtype.name.capitalize().replace("Ui", "UI")
    return "Float" if spelt == "Float32" else spelt


def _encode_launches(exported: Export, launches: Sequence[Launch | Loop]) -> Iterator[str]:
    for each in launches:
        if isinstance(each, Launch):
            yield from _encode_launch(exported, exported.kernels.index(each), each)
            continue
        is_read = each.counter in exported.uniforms
        yield f"for {each.counter if is_read else '_'} in 0..<{each.count} {{"
        if is_read:
            yield f"    params.{each.counter} = Int32({each.counter})"
            yield f"    encoder.setBytes({_PARAMETERS})"
        yield from (f"    {line}" for line in _encode_launches(exported, each.launches))
        yield from (f"    swap(&{a}, &{b})" for a, b in each.swaps)
        yield "}"


def _encode_launch(exported: Export, number: int, launch: Launch) -> Iterator[str]:
    buffers = {each.name: each for each in exported.buffers}
    stage = "" if launch.groups else "Fragment"
    yield f"encoder.set{'Render' if stage else 'Compute'}PipelineState(pipelines[{number}])"
    for index, name in enumerate(launch.arguments, 1):
        if not buffers[name].format:
            yield f"encoder.set{stage}Buffer({name}, offset: 0, index: {index})"
        elif not stage or buffers[name].role == "input":
            yield f"encoder.set{stage}Texture({name}, index: {index})"
    for index, size in enumerate(launch.threadgroup_sizes):
        yield f"encoder.setThreadgroupMemoryLength({size}, index: {index})"
    if stage:
        yield "encoder.drawPrimitives(type: .triangle, vertexStart: 0, vertexCount: 3)"
        return
    yield "encoder.dispatchThreadgroups("
    yield "    MTLSize(width: {}, height: {}, depth: {}),".format(*launch.groups)
    yield "    threadsPerThreadgroup: MTLSize(width: {}, height: {}, depth: {}))".format(
        *launch.threadgroup
    )


def swift_function(exported: Export) -> str:
    computes = bool(exported.kernels[0].groups)
    loops = [each for each in flattened(exported.launches) if isinstance(each, Loop)]
    counters = {each.counter for each in loops}
    kind = "Compute" if computes else "Render"
    bound = (
        each for each in exported.buffers if computes or each.role == "input" or not each.format
    )
    arguments = [f"_ encoder: MTL{kind}CommandEncoder", f"pipelines: [MTL{kind}PipelineState]"]
    arguments += [f"{each.name}: MTL{'Texture' if each.format else 'Buffer'}" for each in bound]
    types = {name: _swift_type(dtype.numpy) for name, dtype in exported.uniforms.items()}
    for name in (each for each in exported.parameters if each not in counters):
        arguments.append(
            f"{name}: {'Int' if types.get(name, 'Int32') in ('Int32', 'Int64') else types[name]}"
        )
    body = []
    if types:
        body += ["struct Parameters {", *(f"    var {n}: {t}" for n, t in types.items()), "}"]
        values = {
            n: "0" if n in counters else f"{t}({n})" if "Int" in t else n for n, t in types.items()
        }
        fields = (f"{name}: {value}" for name, value in values.items())
        body.append("var params = Parameters(\n        " + ",\n        ".join(fields) + ")")
        body.append(f"encoder.set{'' if computes else 'Fragment'}Bytes({_PARAMETERS})")
    body += (f"var {a} = {a}, {b} = {b}" for each in loops for a, b in each.swaps)
    body += _encode_launches(exported, exported.launches)
    name = identifier(exported.name).title().replace("_", "")
    entries = ", ".join(each.entry for each in exported.kernels)
    lines = [
        "import Metal\n",
        f"/// `pipelines` are those of {entries}, made once.",
        f"func encode{name}(",
        ",\n".join(f"    {each}" for each in arguments),
        ") {",
        *(f"    {line}" for line in body),
        "}\n",
    ]
    return "\n".join(lines)
