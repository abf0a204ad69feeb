"""`Export.swift`: one function, for a program that keeps its own pipelines and arrays."""

from tilewise.codegen.names import identifier
from tilewise.tools.export.result import Export
from tilewise.tools.export.swift.encoding import Encoding, swapped
from tilewise.tools.export.swift.syntax import block, declaration, documentation, type_of


def swift_function(exported: Export) -> str:
    kernels, kind = exported.kernels, "Render" if exported.draws else "Compute"
    has_passes = exported.draws and len(kernels) > 1  # each draw needs an encoder of its own
    drawn = () if has_passes else kernels[0].attachments
    first = "commandBuffer: MTLCommandBuffer" if has_passes else f"encoder: MTL{kind}CommandEncoder"
    first = "commandQueue: MTLCommandQueue" if exported.waits else first
    parameters = [f"_ {first}", f"pipelines: [MTL{kind}PipelineState]"]
    for each in exported.buffers:
        if each.name not in drawn:
            parameters.append(f"{each.name}: MTL{'Texture' if each.format else 'Buffer'}")
    for name in exported.chosen:
        spelt = type_of(exported.uniforms[name]) if name in exported.uniforms else "Int"
        parameters.append(f"{name}: {'Int' if spelt in ('Int32', 'Int64') else spelt}")
    encoding = Encoding(
        exported,
        lambda launch: f"pipelines[{kernels.index(launch)}]",
        "{}!".format if has_passes or exported.waits else None,
    )
    body = [f"var {each} = {each}" for each in swapped(exported)]
    body += *encoding.opening(), *encoding.statements()
    name = identifier(exported.name).title().replace("_", "")
    entries = ", ".join(each.entry for each in kernels)
    text = f"`pipelines` are those of {entries}, made once."
    heading = declaration(f"func encode{name}", parameters)
    if exported.waits:
        flags = ", ".join(f"`{each.name}`" for each in exported.buffers if each.is_read_back)
        text += f" It waits for the GPU, and reads {flags}, whose storage must be shared."
        heading = declaration(f"func run{name}", parameters, "throws")
    lines = ["import Metal\n", *documentation(text), *block(heading, body)]
    return "\n".join(lines) + "\n"
