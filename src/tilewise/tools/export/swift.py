"""The Swift function that encodes an export's launches."""

from collections.abc import Iterator, Sequence

import numpy as np

from tilewise.codegen.names import identifier
from tilewise.tools.export.result import Export, Launch, Loop

RESERVED = frozenset(
    """associatedtype deinit extension fileprivate func import in init inout internal is let nil
    open precedencegroup protocol repeat rethrows self subscript throws typealias defer guard
    encoder pipelines pixel colors swap""".split()
)
_PARAMETERS = "&params, length: MemoryLayout<Parameters>.stride, index: 0"


def _type(dtype: np.dtype[np.generic]) -> str:
    spelt = dtype.name.capitalize().replace("Ui", "UI")
    return "Float" if spelt == "Float32" else spelt


def _loops(launches: Sequence[Launch | Loop]) -> Iterator[Loop]:
    for each in launches:
        if isinstance(each, Loop):
            yield each
            yield from _loops(each.launches)


def _launches(exported: Export, launches: Sequence[Launch | Loop]) -> Iterator[str]:
    for each in launches:
        if isinstance(each, Launch):
            yield from _launch(exported, exported.kernels.index(each), each)
            continue
        is_read = each.counter in exported.uniforms
        yield f"for {each.counter if is_read else '_'} in 0..<{each.count} {{"
        if is_read:
            yield f"    params.{each.counter} = Int32({each.counter})"
            yield f"    encoder.setBytes({_PARAMETERS})"
        yield from (f"    {line}" for line in _launches(exported, each.launches))
        yield from (f"    swap(&{a}, &{b})" for a, b in each.swaps)
        yield "}"


def _launch(exported: Export, number: int, launch: Launch) -> Iterator[str]:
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
    yield f"    threadsPerThreadgroup: MTLSize(width: {launch.threads}, height: 1, depth: 1))"


def host_function(exported: Export) -> str:
    computes, loops = bool(exported.kernels[0].groups), [*_loops(exported.launches)]
    counters = {each.counter for each in loops}
    kind = "Compute" if computes else "Render"
    bound = (
        each for each in exported.buffers if computes or each.role == "input" or not each.format
    )
    arguments = [f"_ encoder: MTL{kind}CommandEncoder", f"pipelines: [MTL{kind}PipelineState]"]
    arguments += [f"{each.name}: MTL{'Texture' if each.format else 'Buffer'}" for each in bound]
    types = {name: _type(dtype.numpy) for name, dtype in exported.uniforms.items()}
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
        given = (f"{name}: {value}" for name, value in values.items())
        body.append("var params = Parameters(\n        " + ",\n        ".join(given) + ")")
        body.append(f"encoder.set{'' if computes else 'Fragment'}Bytes({_PARAMETERS})")
    body += (f"var {a} = {a}, {b} = {b}" for each in loops for a, b in each.swaps)
    body += _launches(exported, exported.launches)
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
